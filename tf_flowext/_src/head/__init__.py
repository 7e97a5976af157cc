"""The Partial FC head's engine, which knows neither Keras nor jobs."""
