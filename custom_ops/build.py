"""Compiles the native library. It needs a C++17 compiler, and no TensorFlow.

`setup.py` calls this. By hand: `python custom_ops/build.py OUTPUT`.
CXX, CXXFLAGS and LDFLAGS are honoured.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent
SIMD_SOURCE = ROOT / "cpu" / "simd" / "kernels.cc"
FRAMEWORK = "libtensorflow_framework.so.2"
# The library is the `.cc` files directly in these. Bazel reads this file too: `bazel/settings.py`.
FOLDERS = ["cpu", "glue", "ops"]

# Not -ffast-math: NaN must spread, and sums must keep their order.
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra"]
FLAGS += ["-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]

# For each architecture: name -> (vector bytes, vector registers, flags). `cpu/dispatch.cc` agrees.
BASELINE = {"baseline": (16, 16, "")}
INSTRUCTION_SETS = {
    "x86_64": {
        "avx512": (64, 32, "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma"),
        "avx2": (32, 16, "-mavx2 -mfma"),
    },
    "aarch64": {"neon": (16, 32, "")},
}


class BuildError(Exception):
    """The library could not be built; the message says why."""


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise BuildError(f"the C++ compiler {command[0]!r} could not be run: {error}") from error
    if done.returncode:
        raise BuildError(f"`{shlex.join(command)}` failed:\n{done.stderr[-3000:]}")
    sys.stderr.write(done.stderr)
    return done.stdout


def _environment(name: str) -> list[str]:
    return shlex.split(os.environ.get(name, ""))


def find_compiler() -> list[str]:
    """The command that compiles C++."""
    if chosen := _environment("CXX"):
        return chosen
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return [name]
    raise BuildError("no C++ compiler was found (looked for c++, g++ and clang++, and at CXX)")


def sources_in(*folders: str) -> list[Path]:
    """The C++ sources directly in `folders`."""
    return sorted(source for folder in folders for source in (ROOT / folder).glob("*.cc"))


def simd_flags(target: str) -> dict[str, list[str]]:
    """What the SIMD source is compiled with, for each instruction set of an architecture."""
    return {
        name: [
            *flags.split(),
            f"-DFLOWEXT_ISA={name}",
            f"-DFLOWEXT_VECTOR_BYTES={width}",
            f"-DFLOWEXT_VECTOR_REGISTERS={registers}",
        ]
        for name, (width, registers, flags) in (INSTRUCTION_SETS.get(target, {}) | BASELINE).items()
    }


def compile_objects(compiler: list[str], sources: list[Path], folder: Path) -> list[str]:
    """Compiles `sources`, and the SIMD source for each instruction set of the compiler's target."""
    target = _run([*compiler, "-dumpmachine"]).split("-")[0].replace("arm64", "aarch64")
    units = {f"simd_{isa}": [*flags, str(SIMD_SOURCE)] for isa, flags in simd_flags(target).items()}
    units |= {f"{source.parent.name}_{source.stem}": [str(source)] for source in sources}
    folder.mkdir(parents=True, exist_ok=True)
    objects = [str(folder / f"{name}.o") for name in units]
    common = [*compiler, *FLAGS, *_environment("CXXFLAGS"), f"-I{ROOT}", "-c"]
    commands = [[*common, *unit, "-o", o] for unit, o in zip(units.values(), objects, strict=True)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_run, commands))
    return objects


def _link_flags(compiler: list[str], folder: Path) -> list[str]:
    if sys.platform == "darwin":
        return ["-undefined", "dynamic_lookup"]
    # An empty library with TensorFlow's soname makes ours depend on that name. The loader then
    # finds the C API in the real one, which Python has loaded by then. The stub is not shipped.
    stub = str(folder / FRAMEWORK)
    _run([*compiler, "-shared", "-x", "c++", os.devnull, f"-Wl,-soname,{FRAMEWORK}", "-o", stub])
    return ["-Wl,--no-as-needed", stub, f"-Wl,--version-script={ROOT / 'exports.map'}"]


def build_library(output: Path, folder: Path) -> None:
    """Builds the library at `output`, with object files in `folder`."""
    if sys.platform == "win32":
        raise BuildError("the native library is not available on Windows")
    compiler = find_compiler()
    link_library(compiler, compile_objects(compiler, sources_in(*FOLDERS), folder), output, folder)


def link_library(compiler: list[str], objects: list[str], output: Path, folder: Path) -> None:
    """Links `objects` into the library at `output`."""
    output.parent.mkdir(parents=True, exist_ok=True)
    link = [*_link_flags(compiler, folder), *_environment("LDFLAGS")]
    _run([*compiler, "-shared", "-pthread", *objects, *link, "-o", str(output)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        try:
            build_library(Path(sys.argv[1]), Path(scratch))
        except BuildError as failure:
            sys.exit(str(failure))
