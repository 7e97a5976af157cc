"""Errors that a command reports in one line, with no traceback."""

import importlib.util

_PIP_NAMES = {"PIL": "pillow", "sklearn": "scikit-learn"}


class CommandError(Exception):
    """Something that the user can put right."""


def require_modules(who: str, *modules: str) -> None:
    """Names the missing packages, not an extra: pip would add `tensorflow` to `tensorflow-cpu`."""
    if missing := [_PIP_NAMES.get(x, x) for x in modules if importlib.util.find_spec(x) is None]:
        raise CommandError(f"{who} needs more packages; run pip install {' '.join(missing)}")
