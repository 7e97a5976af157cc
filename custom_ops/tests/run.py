"""Builds the kernel tests as `build.py` builds the library, and runs them. No TensorFlow is needed.

    python custom_ops/tests/run.py FOLDER [--library] [--emulator COMMAND] [--only TEXT]

CXX, CXXFLAGS and LDFLAGS choose a sanitizer or another target; the Makefile has both.
"""

import argparse
import os
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
native = runpy.run_path(str(HERE.parent / "build.py"))


def build(folder: Path, with_library: bool) -> Path:
    """The program that holds all the tests. The library shares its kernels' object files."""
    compiler = native["find_compiler"]()
    sources = native["sources_in"](*(native["FOLDERS"] if with_library else ["cpu"]), "tests")
    objects = native["compile_objects"](compiler, sources, folder)

    def from_folders(*names: str) -> list[str]:
        return [each for each in objects if Path(each).name.partition("_")[0] in names]

    if with_library:
        own = from_folders("simd", *native["FOLDERS"])
        native["link_library"](compiler, own, folder / "libflowext.so", folder)
    program = folder.resolve() / "kernel_tests"
    link = ["-pthread", *shlex.split(os.environ.get("LDFLAGS", "")), "-o", str(program)]
    subprocess.run([*compiler, *from_folders("simd", "cpu", "tests"), *link], check=True)
    return program


def main() -> int | str:
    parser = argparse.ArgumentParser(description="Builds and runs the C++ kernel tests.")
    parser.add_argument("folder", type=Path, help="where to build")
    parser.add_argument("--library", action="store_true", help="build libflowext.so there too")
    parser.add_argument("--emulator", default="", help="the command that runs the program")
    parser.add_argument("--only", default="", help="run the tests whose names hold this text")
    given = parser.parse_args()
    try:
        program = build(given.folder, given.library)
        subprocess.run([*shlex.split(given.emulator), program, given.only], check=True)
    except (native["BuildError"], OSError, subprocess.CalledProcessError) as failure:
        return str(failure)
    return 0


if __name__ == "__main__":
    sys.exit(main())
