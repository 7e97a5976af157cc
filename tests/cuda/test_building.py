"""`make cuda-check` and `tf-flowext build-cuda` with the real nvcc, and a library that is refused."""

import dataclasses
import os
import re
import shutil
import struct
import sys
import types

import pytest
import tensorflow as tf

from tests.cuda.building import BUILD, ROOT, make, needs_nvcc, run
from tf_flowext._src.cli.main import main
from tf_flowext._src.native import cuda_library
from tf_flowext._src.native.cuda_library import Stamp

STAGES = ["FusedScaleTril", "PartialFcSample", "UpdateCenters"] + [
    name + suffix
    for name in ("CausalSoftmax", "CombinedMarginLoss", "UnitCenters", "ClassScores")
    for suffix in ("", "Grad")
]
FATBIN, PTX, MACHINE_CODE = struct.pack("<IHH", 0xBA55ED50, 1, 16), 1, 2
needs_cuda_build = pytest.mark.skipif(
    not tf.test.is_built_with_cuda(), reason="this TensorFlow has no CUDA"
)


def assert_has_device_code(file, architectures=(80, 90)):
    """Each `.cu` file leaves a fat binary, whose entries name their kind and architecture."""
    contents, complete = file.read_bytes(), 0
    for found in re.finditer(re.escape(FATBIN), contents):
        at, entries = found.end() + 8, set()
        end = at + struct.unpack_from("<Q", contents, found.end())[0]
        while at < min(end, len(contents) - 32):
            kind, header, size, architecture = struct.unpack_from("<H2xIQ12xI", contents, at)
            entries.add((kind, architecture))
            at += max(header + size, 1)
        complete += entries == {(PTX, 90), *((MACHINE_CODE, each) for each in architectures)}
    assert complete >= len(list(ROOT.glob("custom_ops/cuda/*.cu")))


@needs_nvcc
@pytest.mark.quick("90")
@pytest.mark.parametrize("settings", [{}, {"ARCH": "90"}], ids=["80_90", "90"])
def test_make_cuda_check(settings):
    done = make(ROOT, "cuda-check", ARGS="--small", **settings)
    if done.returncode:
        assert "nothing was checked: there is no GPU" in done.stderr, done.stdout + done.stderr
    assert ("PASSED" in done.stdout) == (done.returncode == 0)
    folder, architectures = ("sm_90", [90]) if settings else ("sm_80_90", [80, 90])
    assert_has_device_code(BUILD / folder / "cuda-check", architectures)


def test_make_cuda_check_without_nvcc():
    done = make(ROOT, "cuda-check", NVCC="no-such-nvcc")
    assert done.returncode and "no-such-nvcc does not run" in done.stderr


@pytest.mark.thorough
@needs_nvcc
@needs_cuda_build
def test_an_installed_package_builds_and_registers_its_gpu_kernels(tmp_path):
    source, built = tmp_path / "source", tmp_path / "built"
    for folder in ("tf_flowext", "custom_ops"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md", "MANIFEST.in"):
        shutil.copy(ROOT / name, source)
    done = run(sys.executable, "setup.py", "-q", "build_py", f"--build-lib={built}", cwd=source)
    assert done.returncode == 0, done.stderr
    shutil.rmtree(source)

    code = """
from tensorflow.python.framework import kernels
from tf_flowext._src.cli.main import main
main(["build-cuda", "--arch", "80", "sm_90"])
main(["info"])
for kernel in kernels.get_all_registered_kernels().kernel:
    if kernel.op.startswith("Flowext"):
        print("kernel", kernel.op, kernel.device_type, *kernel.host_memory_arg)
"""
    environment = os.environ | {"PYTHONPATH": str(built), cuda_library.VARIABLE: ""}
    done = run(sys.executable, "-c", code, cwd=built, env=environment)
    assert done.returncode == 0, done.stderr
    library = built / "tf_flowext/_src/native/libflowext_cuda.so"
    assert f"CUDA library:     loaded from {library}, for sm_80, sm_90" in done.stdout
    registered = re.findall(r"^kernel (.*)", done.stdout, re.M)
    on_the_host = {"UpdateCenters": " variables"}
    wanted = [f"FlowextCuda{name} GPU{on_the_host.get(name, '')}" for name in STAGES]
    assert sorted(registered) == sorted(wanted)
    assert Stamp.found_in(library.read_bytes()) == Stamp.current("sm_80, sm_90")
    assert_has_device_code(library)
    assert not list(library.parent.glob(".*-partial"))


@pytest.fixture
def file(tmp_path, monkeypatch):
    """Where this test's library is looked for."""
    path = tmp_path / "cuda.so"
    monkeypatch.setenv(cuda_library.VARIABLE, str(path))
    cuda_library._outcome.cache_clear()
    yield path
    cuda_library._outcome.cache_clear()


def stamped(file, **changes):
    source = dataclasses.replace(Stamp.current("sm_80"), **changes).as_source()
    done = run("c++", "-shared", "-fPIC", "-xc++", "-", "-o", file, input=source)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensorflow": "2.3.0"}, f"built for TensorFlow 2.3.0, and this is {tf.__version__}. Run"),
        ({"tensorflow_build": "mine"}, r"another build of TensorFlow .* \(mine\)"),
        ({"sources": "0"}, "another release of tf_flowext"),
    ],
)
def test_a_library_for_something_else_is_never_opened(file, changes, message, monkeypatch, capsys):
    stamped(file, **changes)
    monkeypatch.setattr(tf, "load_op_library", None)
    assert cuda_library.load() is None and cuda_library.is_expected()
    assert re.search(message, cuda_library.failure())
    main(["info"])
    assert re.search(f"CUDA library: +not loaded, because .*{message}", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "does not exist"),
        (b"", "is not a library that"),
        (b'flowext-cuda-stamp:{"a": 1}\0', "is not a library that"),
    ],
)
def test_a_missing_or_foreign_file(file, contents, message):
    if contents is not None:
        file.write_bytes(contents)
    with pytest.raises(RuntimeError, match=f"{file} {message}"):
        cuda_library.require()


def test_a_damaged_library(file):
    stamped(file)
    file.write_bytes(b"junk" + file.read_bytes())
    assert "could not be loaded" in cuda_library.failure()


@pytest.mark.parametrize(("driver", "usable"), [(0, True), (12080, False), (13000, True)])
def test_a_driver_older_than_the_toolkit(file, driver, usable, monkeypatch):
    stamped(file)
    versions = types.SimpleNamespace(
        flowext_cuda_runtime_version=lambda: 13010, flowext_cuda_driver_version=lambda: driver
    )
    monkeypatch.setattr(tf, "load_op_library", lambda _: None)
    monkeypatch.setattr(cuda_library.ctypes, "CDLL", lambda _: versions)
    assert (cuda_library.load() is not None) == usable
    assert usable or "with CUDA 13, and the driver is for CUDA 12" in cuda_library.failure()


@needs_cuda_build
def test_a_failed_build_says_why_and_keeps_the_old_library(file, capsys):
    file.write_bytes(b"old")
    with pytest.raises(SystemExit, match=r"nvcc was not found \(looked for no-such-nvcc\)"):
        main(["build-cuda", "--nvcc", "no-such-nvcc"])
    with pytest.raises(SystemExit, match=r"false .*sm_86.* failed"):
        main(["build-cuda", "--nvcc", "false", "--arch", "8.6"])
    with pytest.raises(SystemExit):
        main(["build-cuda", "--arch", "ampere"])
    assert "got 'ampere'" in capsys.readouterr().err
    assert [(path, path.read_bytes()) for path in file.parent.iterdir()] == [(file, b"old")]


@needs_cuda_build
def test_a_place_that_cannot_be_written(file):
    file.mkdir()
    with pytest.raises(SystemExit, match=f"cannot write .*Set {cuda_library.VARIABLE}"):
        main(["build-cuda", "--nvcc", "false"])


def test_a_tensorflow_without_cuda(monkeypatch):
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: False)
    with pytest.raises(SystemExit, match="built without CUDA"):
        main(["build-cuda"])
