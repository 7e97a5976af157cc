"""Writes a Keras model's file so that a failure leaves the older one whole."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tf_flowext._src.base import drafts


def write(
    save: Callable[..., Any], ending: str, filepath: Any, overwrite: bool, *args: Any, **kwargs: Any
) -> None:
    """Has Keras's `save` write a draft, if `filepath` is one local file with this `ending`.

    To a URL, Keras copies the file once it is whole.
    """
    if not str(filepath).endswith(ending) or "://" in str(filepath):
        save(filepath, overwrite, *args, **kwargs)
        return
    path = Path(filepath)
    question = f"{path} already exists. Overwrite? [y/n] "
    if overwrite or not path.exists() or input(question).strip().lower() == "y":
        with drafts.replacing(path) as draft:
            save(str(draft), True, *args, **kwargs)
