"""Finds the Python code of a job that chooses by the batch size, though no trace takes the choice.

A size that is read from a blob's shape is followed through arithmetic, as its value at every batch
size, so a comparison shows whether it can come out otherwise. A size from `int()` or from a
`tf.Tensor` cannot be followed. For those, the job is traced at the numbers that its code compares with.
"""

import collections
import dis
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np

from tf_flowext._src.storage.size import Size

_BATCHES = np.array([*range(1, 2048), *(2**power for power in range(11, 31))], np.float64)
# A trace may build constants that grow with the square of the size.
_LARGEST_PROBE = 2**14
# What these choose by a size, they choose for the same result.
_LIBRARIES = {
    *("tf_flowext", "tensorflow", "keras", "tf_keras", "numpy", "absl", "google", "opt_einsum"),
    *sys.stdlib_module_names,
}
_NUMBERS = (int, float, np.integer, np.floating)
_ROUNDING: dict[str, Callable[..., Any]] = {
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "rshift": lambda a, b: a // 2**b,
    "and": lambda a, b: np.float64(np.int64(a) & np.int64(b)),
}
_ARITHMETIC = _ROUNDING | {x: getattr(operator, x) for x in ("add", "sub", "mul", "truediv", "pow")}


class Branches:
    """Watches the shapes that a job's own code reads in two traces, the `small` one first.

    Attributes:
        choice: Where the code first chose by the batch size, as a clause.
    """

    def __init__(self, function: Any, small: int, large: int) -> None:
        self.choice: str | None = None
        self._position = (_BATCHES - small) / (large - small)
        self._codes = set(_reachable(function))
        self._small: dict[Any, collections.deque[Size]] = collections.defaultdict(collections.deque)

    def remember(self, shape: Size, reader: FrameType) -> Size:
        """The watcher of the small trace."""
        if _is_own(reader.f_globals):
            self._codes.add(reader.f_code)
            self._small[reader.f_code, reader.f_lineno].append(shape)
        return shape

    def follow(self, shape: Size, reader: FrameType) -> Size:
        """The watcher of the large trace. It marks the sizes that differ from the small one's."""
        earlier = self._small.get((reader.f_code, reader.f_lineno))
        if not earlier or len(small := earlier.popleft()) != len(shape):
            return shape
        return Size(
            new
            if new == old or None in (old, new)
            else _followed(int(new), np.rint(int(old) + (int(new) - old) * self._position), self)
            for old, new in zip(small, shape, strict=True)
        )

    def note(self, frame: FrameType, what: str) -> None:
        """Records a choice that depends on the batch size, if it is the job's own."""
        if self.choice is None and _is_own(frame.f_globals):
            self.choice = f"line {frame.f_lineno} of {frame.f_code.co_filename} {what}"

    def probes(self) -> list[int]:
        """The batch sizes that code which reads shapes may be comparing with."""
        readers = [code for code in self._codes if "shape" in code.co_names]
        sizes = {size for code in readers for size in _compared(code)}
        return sorted(size for size in sizes if 1 <= size <= _LARGEST_PROBE)


def _is_own(names: dict[str, Any]) -> bool:
    return str(names.get("__name__")).partition(".")[0] not in _LIBRARIES


def _reachable(job: Any) -> Iterator[CodeType]:
    """The code of a function, and of the user's functions that it names."""
    seen, waiting = set(), [job]
    for function in waiting:
        function = function.__func__ if inspect.ismethod(function) else function
        if (
            not inspect.isfunction(function)
            or function in seen
            or not _is_own(function.__globals__)
        ):
            continue
        seen.add(function)
        codes = [function.__code__]
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
            waiting += map(function.__globals__.get, code.co_names)
        for cell in function.__closure__ or ():
            try:
                waiting.append(cell.cell_contents)
            except ValueError:  # The variable has no value yet.
                continue
        yield from codes


def _compared(code: CodeType) -> Iterator[int]:
    for load, use in itertools.pairwise(dis.get_instructions(code)):
        if load.opname == "LOAD_CONST" and use.opname in ("COMPARE_OP", "CONTAINS_OP"):
            values = load.argval if isinstance(load.argval, tuple | frozenset) else [load.argval]
            steps = (-1, 0, 1) if use.argval in ("<", "<=", ">", ">=") else (0,)
            yield from (x + step for x in values if type(x) is int for step in steps)


class _Followed:
    """A number that follows the batch size. `values` has it for each of `_BATCHES`."""

    values: np.ndarray
    branches: Branches

    def __bool__(self) -> bool:
        if not _is_settled(operator.ne, self.values, 0):
            self.branches.note(sys._getframe(1), "branches on the batch size")
        return bool(_plain(self))

    def __hash__(self) -> int:
        self.branches.note(sys._getframe(1), "looks something up by the batch size")
        return hash(_plain(self))

    def __neg__(self) -> Any:
        return _followed(-_plain(self), -self.values, self.branches)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(_plain(self)), (_plain(self),)

    def __deepcopy__(self, memo: Any) -> Any:
        return self


class _Integer(_Followed, int):
    pass


class _Real(_Followed, float):
    pass


def _plain(number: Any) -> Any:
    if isinstance(number, _Followed):
        return int(number) if isinstance(number, _Integer) else float(number)  # type: ignore[arg-type]
    return number


def _followed(number: Any, values: np.ndarray, branches: Branches) -> Any:
    if type(number) not in (int, float):
        return number
    followed = _Integer(number) if isinstance(number, int) else _Real(number)
    followed.values, followed.branches = values, branches
    return followed


def _is_settled(compare: Callable[..., Any], left: Any, right: Any) -> bool:
    """Whether a comparison has one result at all batch sizes, even between those in `_BATCHES`."""
    signs = np.sign(left - right)
    return len(np.unique(compare(signs, 0))) == 1 and not signs.min() < 0 < signs.max()


def _comparison(compare: Callable[..., Any]) -> Any:
    def method(self: _Followed, other: Any) -> Any:
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        if not _is_settled(compare, self.values, _values(other)):
            self.branches.note(sys._getframe(1), "branches on the batch size")
        return compare(_plain(self), _plain(other))

    return method


def _arithmetic(name: str, is_reflected: bool) -> Any:
    def method(self: _Followed, other: Any) -> Any:
        if not isinstance(other, _NUMBERS):
            return NotImplemented
        pair = (other, self) if is_reflected else (self, other)
        result = getattr(operator, f"__{name}__")(*map(_plain, pair))
        with np.errstate(all="ignore"):
            values = _ARITHMETIC[name](*map(_values, pair))
            # Three traces can agree on `n // 2000`, which is no constant.
            slopes = np.diff(values) / np.diff(_BATCHES)
        if name in _ROUNDING and not np.allclose(slopes, slopes[0]):
            self.branches.note(sys._getframe(1), "rounds a number that follows the batch size")
        return _followed(result, values, self.branches)

    return method


def _values(number: Any) -> Any:
    return number.values if isinstance(number, _Followed) else np.float64(number)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Followed, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in _ARITHMETIC:
    setattr(_Followed, f"__{_name}__", _arithmetic(_name, False))
    setattr(_Followed, f"__r{_name}__", _arithmetic(_name, True))
