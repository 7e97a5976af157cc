"""Large variables: their chunks, initializers and stores."""
