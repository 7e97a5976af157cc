"""A job's inputs, results and watchers."""
