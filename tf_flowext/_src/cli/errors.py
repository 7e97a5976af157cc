"""Errors that a command reports in one line, with no traceback."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator

import tensorflow as tf

from tf_flowext._src.data import faults

_LONGEST = 800
_PIP_NAMES = {"PIL": "pillow", "sklearn": "scikit-learn"}


class CommandError(Exception):
    """Something that the user can put right."""


@contextlib.contextmanager
def reporting(command: str = "") -> Iterator[None]:
    """Turns a fault in the user's files or arguments into one line, after any `command`'s name."""
    try:
        yield
    except (OSError, ValueError, TypeError, ModuleNotFoundError, tf.errors.OpError) as error:
        text = faults.cause(error) if isinstance(error, tf.errors.OpError) else str(error)
        if isinstance(error, tf.errors.ResourceExhaustedError) and "OOM" in text:
            text = f"out of memory; try a smaller --batch-size. {text}"
        if command:
            # The command's name takes the place of the Python function's.
            text = re.sub(r"^(evaluation\.|load_)\w+: ", "", " ".join(text.split()))
            text = f"{command}: {text:.{_LONGEST}}"
        raise CommandError(text) from error


def require_modules(who: str, *modules: str) -> None:
    """Names the missing packages, not an extra: pip would add `tensorflow` to `tensorflow-cpu`."""
    if missing := [_PIP_NAMES.get(x, x) for x in modules if importlib.util.find_spec(x) is None]:
        raise CommandError(f"{who} needs more packages; run pip install {' '.join(missing)}")
