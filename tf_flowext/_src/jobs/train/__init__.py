"""A job's backward pass, optimizers and updates."""
