"""Reads a pickle without running any of its code."""

import pickle
from collections.abc import Callable, Mapping
from typing import IO, Any


class Unpickler(pickle.Unpickler):
    """An unpickler that knows only the given stand-ins, and refuses any other global by name.

    Args:
        stand_ins: What to use for each allowed global, by its `"module.name"`.
    """

    def __init__(
        self, file: IO[bytes], stand_ins: Mapping[str, Callable[..., Any]], encoding: str = "ASCII"
    ) -> None:
        super().__init__(file, encoding=encoding)
        self._stand_ins = stand_ins

    def find_class(self, module: str, name: str) -> Any:
        if (found := self._stand_ins.get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which could run code")
        return found
