"""Builds for the tests, in a folder that outlasts them: `make` then compiles only what changed."""

import contextlib
import fcntl
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import tensorflow as tf

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "cuda-tests"
EMULATION = Path(__file__).with_name("emulation")

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")


def run(*command, **options):
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=1500, **options
    )


@contextlib.contextmanager
def locked():
    """One build at a time, because pytest's workers share the folder."""
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def make(folder, target, **variables):
    settings = [f"{name}={value}" for name, value in ({"BUILD": BUILD} | variables).items()]
    with locked():
        return run("make", "-s", "-C", folder, target, *settings)


def emulated(target, **variables):
    done = make(EMULATION, target, **variables)
    assert done.returncode == 0, done.stderr
    return target


def emulated_library():
    """The real glue and kernels, registered for the CPU."""
    library = BUILD / "emulated" / f"tensorflow-{tf.__version__}.so"
    return emulated(
        library,
        TF_COMPILE_FLAGS=shlex.join(tf.sysconfig.get_compile_flags()),
        TF_LINK_FLAGS=shlex.join(tf.sysconfig.get_link_flags()),
    )
