"""Runs OneFlow's published programs, unchanged, on tiny data: `python -m tools.programs`."""
