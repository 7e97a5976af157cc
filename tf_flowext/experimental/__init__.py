"""The ops that OneFlow calls experimental."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.compat.op_modules import CustomOpModule as custom_op_module
from tf_flowext._src.jobs.core.scopes import namespace as name_scope
from tf_flowext._src.ops.counting import indexed_slices_reduce_sum, square_sum, unique_with_counts
from tf_flowext._src.ops.slicing import logical_slice, logical_slice_assign
from tf_flowext.experimental import scope

__all__ = [
    "custom_op_module",
    "indexed_slices_reduce_sum",
    "logical_slice",
    "logical_slice_assign",
    "name_scope",
    "scope",
    "square_sum",
    "unique_with_counts",
]
__getattr__ = _fallback(__name__, __all__)
