"""Helpers for OneFlow-style tests."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.compat.testing import (
    TestCase,
    num_nodes_required,
    register_test_cases,
    skip_unless_1n1d,
    skip_unless_1n2d,
    skip_unless_1n4d,
    skip_unless_2n1d,
    skip_unless_2n2d,
    skip_unless_2n4d,
)
from tf_flowext.unittest import env

__all__ = [
    "TestCase",
    "env",
    "num_nodes_required",
    "register_test_cases",
    "skip_unless_1n1d",
    "skip_unless_1n2d",
    "skip_unless_1n4d",
    "skip_unless_2n1d",
    "skip_unless_2n2d",
    "skip_unless_2n4d",
]
__getattr__ = _fallback(__name__, __all__)
