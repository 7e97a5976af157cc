"""`compat.install()`."""

import importlib
import sys
import types

import pytest

import tf_flowext as flow


@pytest.fixture(autouse=True)
def uninstall(monkeypatch):
    assert "oneflow" not in sys.modules, "importing the package must not install the alias"
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in ("compatible", "core", "python"):
        vars(flow).pop(name, None)
    for name in [name for name in sys.modules if name.partition(".")[0] == "oneflow"]:
        del sys.modules[name]


@pytest.mark.parametrize("root", ["oneflow", "oneflow.compatible.single_client"])
@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("import {} as found", flow),
        ("import {}.typing as found", flow.typing),
        ("import {}.experimental.scope as found", flow.experimental.scope),
        ("from {} import nn as found", flow.nn),
        ("from {}.optimizer.warmup import linear as found", flow.optimizer.warmup.linear),
        ("from oneflow.compatible import single_client as found", flow),
    ],
)
def test_each_spelling_gives_the_same_objects(root, statement, expected):
    flow.compat.install()
    names = {}
    exec(statement.format(root), names)
    assert names["found"] is expected


def test_a_second_call_changes_nothing():
    flow.compat.install()
    finders = list(sys.meta_path)
    flow.compat.install()
    assert sys.meta_path == finders
    assert importlib.import_module("oneflow") is flow


def test_it_leaves_an_imported_oneflow_alone():
    other = sys.modules["oneflow"] = types.ModuleType("oneflow")
    with pytest.raises(RuntimeError, match="before oneflow is imported"):
        flow.compat.install()
    assert sys.modules["oneflow"] is other


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("import oneflow.summary", "flow.summary is not provided by tf_flowext; use tf.summary"),
        ("from oneflow import Tensor", "flow.Tensor is not provided by tf_flowext; use tf.Tensor"),
        ("import oneflow.compatible.single_client.summary", "use tf.summary"),
        ("import oneflow.python.ops", "few of its internals"),
        ("import oneflow._src", "few of its internals"),
    ],
)
def test_a_failed_import_says_why(statement, message):
    flow.compat.install()
    with pytest.raises(ImportError, match=message):
        exec(statement, {})


def test_the_internals_that_published_programs_import():
    flow.compat.install()
    import oneflow.core.common.data_type_pb2 as data_types
    import oneflow.core.job.initializer_conf_pb2 as initializers
    import oneflow.core.operator.op_conf_pb2 as op_conf
    from oneflow.python.framework import distribute

    assert (op_conf.kNone, op_conf.kRelu) == (0, 3)
    assert flow.cast([1.5], data_types.kInt32).numpy().tolist() == [1]
    assert isinstance(flow.zeros_initializer(), initializers.InitializerConf)
    assert distribute.split(1) == flow.distribute.split(1)
