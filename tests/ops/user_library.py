"""Compiles a user's own op library."""

import functools
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


def build_times():
    """Leaves `times.so` in the working folder: a link, as a process can load only one copy."""
    Path("times.so").symlink_to(Path(_built().name, "times.so"))


@functools.cache
def _built():
    folder = tempfile.TemporaryDirectory()
    # An empty library under the framework's name links at once, and the real one takes seconds.
    stub = ["-xc++", "/dev/null", "-Wl,-soname,libtensorflow_framework.so.2", "-o", "stub.so"]
    source = [f"-I{HERE.parent.parent}/custom_ops", HERE / "vector_times.cc", "-o", "times.so"]
    for flags in (stub, [*source, "-Wl,--no-as-needed", "stub.so"]):
        subprocess.run(["g++", "-shared", "-fPIC", *flags], check=True, cwd=folder.name)
    return folder
