"""Warnings that are worth saying once."""

import functools

from absl import logging


@functools.cache
def warn_once(message: str) -> None:
    """Logs `message` the first time that this process meets it."""
    logging.warning("tf_flowext: %s", message)
