"""Blobs, variables and the trace that ops record into."""
