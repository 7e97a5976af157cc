"""Building a job's step, accelerating it and calling it."""
