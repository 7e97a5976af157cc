"""`tf-flowext train`."""
