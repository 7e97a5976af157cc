"""The type of a blob's shape."""

import math
from typing import Any


class Size(tuple[Any, ...]):
    """A tuple of sizes."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Size(found) if isinstance(key, slice) else found

    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self)

    def index(self, value: Any, start: Any = 0, end: Any = None) -> int:
        """The first axis from `start` up to `end` whose size is `value`."""
        return super().index(value, start, len(self) if end is None else end)

    # TensorFlow's functions ask these of an argument before they convert it.
    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self)

    ndims = rank

    def as_list(self) -> list[Any]:
        """The sizes."""
        return list(self)
