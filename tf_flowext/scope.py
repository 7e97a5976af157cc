"""Blocks that set the placement, the view and the namespace."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.jobs.core.scopes import (
    consistent_view,
    consistent_view_enabled,
    mirrored_view,
    mirrored_view_enabled,
    namespace,
    placement,
)

__all__ = [
    "consistent_view",
    "consistent_view_enabled",
    "mirrored_view",
    "mirrored_view_enabled",
    "namespace",
    "placement",
]
__getattr__ = _fallback(__name__, __all__)
