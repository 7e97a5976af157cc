"""Gives blobs their operators."""

from tf_flowext._src.jobs.core import blob
from tf_flowext._src.ops import arithmetic, linalg, unary

blob.OPERATORS.update(
    (function.__name__, function)
    for function in (
        *(arithmetic.add, arithmetic.subtract, arithmetic.multiply, arithmetic.divide),
        *(arithmetic.floordiv, arithmetic.mod, arithmetic.pow, linalg.matmul),
        *(arithmetic.equal, arithmetic.not_equal, arithmetic.less, arithmetic.less_equal),
        *(arithmetic.greater, arithmetic.greater_equal, unary.negative, unary.abs),
    )
)
