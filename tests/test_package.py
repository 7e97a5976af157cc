"""What the package promises the project that installs it."""

import doctest
import importlib
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tf_flowext as flow
from tests.support import run_python

ROOT = Path(__file__).parent.parent
PYPROJECT = (ROOT / "pyproject.toml").read_text()
SOURCES = sorted((ROOT / "tf_flowext").rglob("*.py"))
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in SOURCES
    if ">>>" in path.read_text()
]


def test_importing_changes_nothing_in_tensorflow():
    done = run_python("""
import os, re, sys
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_registry, ops

def state():
    spaces = [dict(vars(x)) for x in (tf, tf.math, tf.nn, tf.Tensor, tf.Variable)]
    return spaces, dict(os.environ), set(ops._gradient_registry.list())

def mark(text):
    for stream in (sys.stdout, sys.stderr):
        print(text, end="", file=stream, flush=True)

before = state()
mark("<import>")
import tf_flowext
mark("</import>")
assert state() == before
assert not context.context()._initialized
assert op_def_registry.get("FlowextMarginSoftmax") is None and "oneflow" not in sys.modules
assert not {"onnx", "tf2onnx"} & sys.modules.keys()

# A job's config holds TF-TRT's settings, which are plain data.
lazy = [name for name in sys.modules if re.match(r"tf_flowext.*\\.(keras|onnx|tf_trt|tensorrt\\.)", name)]
assert lazy == ["tf_flowext._src.tensorrt.settings"], lazy
assert tf_flowext.keras.PartialFC and tf_flowext.onnx.export and tf_flowext.tensorrt.analyze
assert not context.context()._initialized
""")
    for printed in (done.stdout, done.stderr):
        assert printed.partition("<import>")[2].startswith("</import>"), printed


def test_an_older_tensorflow_is_refused_by_its_version(monkeypatch):
    monkeypatch.setattr("tensorflow.__version__", "2.9.3")
    with pytest.raises(ImportError, match=r"2\.15 or newer, but found 2\.9\.3"):
        runpy.run_path(flow._src.__file__)


def test_no_requirement_can_move_a_working_projects_frameworks():
    bounded = re.findall(r'"((?:tensorflow|keras|numpy) *[<>=~!][^"]*)', PYPROJECT)
    assert bounded == ["tensorflow<3", "numpy<2.6"]


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_docstring_examples(module):
    failed, tried = doctest.testmod(importlib.import_module(module), extraglobs={"flow": flow})
    assert tried and not failed


def test_without_a_compiler_it_builds_works_and_says_so_once(tmp_path):
    source, built = tmp_path / "source", tmp_path / "built"
    for folder in ("tf_flowext", "custom_ops"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE", "NOTICE"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "setup.py", "--quiet", "build", f"--build-lib={built}"]
    lenient = os.environ | {"CXX": "no-such-compiler", "TF_FLOWEXT_REQUIRE_NATIVE": ""}
    subprocess.run(command, cwd=source, env=lenient, check=True, capture_output=True)

    code = """
import tf_flowext as flow
from tf_flowext._src.cli import main
print(flow.ops.fused_scale_tril([[1, 2], [3, 4]], scale=2).numpy().tolist())
print(flow.ops.combined_margin_loss([[0.5, 0.75]], [1], m3=0.25).numpy().tolist())
main.main(["info"])
"""
    done = run_python(code, cwd=built, PYTHONPATH=str(built))
    assert done.stdout.startswith("[[2, 0], [6, 8]]\n[[0.5, 0.5]]\n")
    assert re.search(r"native library: +not loaded.*no-such-compiler", done.stdout)
    assert done.stderr.count("using slower stock TensorFlow ops") == 1

    strict = lenient | {"TF_FLOWEXT_REQUIRE_NATIVE": "1"}
    refused = subprocess.run(command, cwd=source, env=strict, capture_output=True, text=True)
    assert refused.returncode and "no-such-compiler" in refused.stderr
