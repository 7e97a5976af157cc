"""Builds the sdist, and from it the wheel, tagged with the oldest Linux that can load it."""

import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from tools.environments import DIST, ROOT, UV, CheckError, built, run


def build() -> None:
    """Leaves the two files in `dist`, in place of earlier ones."""
    for old in DIST.glob("tf_flowext-*"):
        old.unlink()
    if sys.platform != "linux":
        run(*UV, "build", "--out-dir", DIST, ROOT)
        return
    header = shlex.quote(str(ROOT / "tools" / "old_symbols.h"))
    flags = f"-include {header} {os.environ.get('CXXFLAGS', '')}"
    with tempfile.TemporaryDirectory() as scratch:
        run(*UV, "build", "--out-dir", scratch, ROOT, CXXFLAGS=flags)
        (wheel,), (sdist,) = Path(scratch).glob("*.whl"), Path(scratch).glob("*.tar.gz")
        # TensorFlow has loaded its own library by the time that ours needs it.
        repair = ["repair", "--exclude", "libtensorflow_framework.so.2", "--wheel-dir", DIST, wheel]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # For patchelf.
        run(sys.executable, "-m", "auditwheel", *repair, PATH=path)
        shutil.move(sdist, DIST)


if __name__ == "__main__":
    try:
        build()
        print(built("*.tar.gz"), built("*.whl"), sep="\n")
    except CheckError as error:
        sys.exit(str(error))
