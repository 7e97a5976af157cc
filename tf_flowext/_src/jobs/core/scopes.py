"""`flow.scope`: blocks that set the placement, the view and the namespace of the ops in them."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any

from tf_flowext._src.jobs.core import trace as tracing
from tf_flowext._src.sharding.resources import Request, Resources


class _Block(abc.ABC):
    """Reusable. Outside a job it does nothing, and is only a value for `FunctionConfig`."""

    @abc.abstractmethod
    def entered(self, outer: tracing.Scope, resources: Resources) -> tracing.Scope:
        """The scope inside the block."""

    def __enter__(self) -> None:
        if trace := tracing.current():
            trace.scopes.append(self.entered(trace.scope, trace.session.resources))

    def __exit__(self, *exception: object) -> None:
        if trace := tracing.current():
            trace.scopes.pop()


@dataclasses.dataclass(frozen=True)
class PlacementScope(_Block):
    """The result of `placement`."""

    request: Request

    def entered(self, outer: tracing.Scope, resources: Resources) -> tracing.Scope:
        return dataclasses.replace(outer, placement=resources.place(self.request))


@dataclasses.dataclass(frozen=True)
class ViewScope(_Block):
    """The result of `consistent_view` or `mirrored_view`."""

    is_mirrored: bool

    def entered(self, outer: tracing.Scope, resources: Resources) -> tracing.Scope:
        return dataclasses.replace(outer, is_mirrored=self.is_mirrored)


@dataclasses.dataclass(frozen=True)
class NameScope(_Block):
    """The result of `namespace`."""

    name: str

    def entered(self, outer: tracing.Scope, resources: Resources) -> tracing.Scope:
        return dataclasses.replace(outer, namespace=(*outer.namespace, self.name))


@dataclasses.dataclass(frozen=True)
class QatScope(_Block):
    """Whether `enable_qat` acts on the block's ops."""

    is_allowed: bool

    def entered(self, outer: tracing.Scope, resources: Resources) -> tracing.Scope:
        return dataclasses.replace(outer, allows_qat=self.is_allowed)


@dataclasses.dataclass(frozen=True)
class Exactly(_Block):
    """A given scope, whatever encloses the block."""

    scope: tracing.Scope

    def entered(self, outer: tracing.Scope, resources: Resources) -> tracing.Scope:
        return self.scope


def placement(
    device_tag: str, machine_device_ids: str | Sequence[str], hierarchy: Sequence[int] | None = None
) -> PlacementScope:
    """Runs the block's ops, and keeps its new variables, on these devices.

    Args:
        device_tag: `"cpu"` or `"gpu"`. Without a GPU, `"gpu"` runs on the CPU with a warning.
        machine_device_ids: `"0:1"`, `"0:0-3"` with both ends included, or a list of those.
        hierarchy: Arranges the devices as a grid, with a layout for each of its levels.
    """
    return PlacementScope(Request.parse(device_tag, machine_device_ids, hierarchy))


def consistent_view() -> ViewScope:
    """In this view, the default, a blob is one logical tensor, however many devices hold it."""
    return ViewScope(is_mirrored=False)


def mirrored_view() -> ViewScope:
    """In this view each device runs each op alone, and a shape is that of one device's tensor."""
    return ViewScope(is_mirrored=True)


def mirrored_view_enabled() -> bool:
    """Whether the job being traced is in the mirrored view here."""
    trace = tracing.current()
    return trace is not None and trace.scope.is_mirrored


def consistent_view_enabled() -> bool:
    """Whether the job being traced is in the consistent view here."""
    return tracing.current() is not None and not mirrored_view_enabled()


def namespace(name: Any) -> NameScope:
    """Puts `name` and a hyphen in front of the names of the block's variables."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"scope.namespace: name must be a non-empty string, got {name!r}")
    return NameScope(name)
