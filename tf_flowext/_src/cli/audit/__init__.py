"""`tf-flowext audit`."""
