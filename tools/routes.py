"""Installs by each route and runs the demo: `python -m tools.routes [ROUTE...]`."""

import sys
import tempfile
from pathlib import Path

from tools.environments import ROOT, CheckError, Project, built, check_each, run

# The Python and the packages of the project that each route installs into.
ROUTES = {
    # The newest SciPy wants a later NumPy than this, so pip has to be held back.
    "wheel": ("3.11", ["tensorflow==2.17.1", "numpy==1.24.4"]),
    "sdist": ("3.11", ["tensorflow==2.15.1"]),
    # With nothing installed, the newest Python gets the newest of everything.
    "git": ("3.13", []),
}
IMAGES = """
import os, numpy, PIL.Image
for index, pixels in enumerate(numpy.random.default_rng(0).integers(256, size=(48, 8, 8), dtype="u1")):
    os.makedirs(f"faces/{index % 8}", exist_ok=True)
    PIL.Image.fromarray(pixels).save(f"faces/{index % 8}/{index}.png")
"""
COMMANDS = (
    "train faces --out run --epochs 1",
    "evaluate run faces",
    "embed run faces --out faces.npz",
    "export run --onnx model.onnx",
)
# What mypy must find in a user's project.
MISTAKES = """
from typing import Annotated

import tf_flowext as flow
from tf_flowext.keras import PartialFC

flow.layers.dense([1.0], units="ten")  # type: ignore[arg-type]
flow.ops.fused_scale_tril([[1.0]], diagonal="main")  # type: ignore[arg-type]
flow.optimizer.SGD(0.1, momentum="much")  # type: ignore[arg-type]
flow.keras.PartialFC(num_classes="many")  # type: ignore[arg-type]
flow.tensorrt.analyze()  # type: ignore[call-arg]
flow.onnx.export()  # type: ignore[call-arg]
PartialFC(10, sample_rate=0.5)


@flow.global_function()
def job(
    x: Annotated[flow.Blob, flow.typing.Numpy.Placeholder((2,))],
) -> Annotated[flow.Blob, flow.typing.Numpy]:
    return x + x
"""


def _arguments(route: str, project: Project) -> list[object]:
    if route == "wheel":
        return ["--constraint", project.constraints(), f"{built('*.whl')}[demo]"]
    if route == "sdist":
        return [f"{built('*.tar.gz')}[demo,train]"]
    return [f"tf-flowext[demo] @ git+{ROOT.as_uri()}"]


def _check_types(project: Project, folder: Path) -> None:
    (folder / "user.py").write_text(MISTAKES)
    mypy = [sys.executable, "-m", "mypy", "--python-executable", project.python]
    # An ignore that silences nothing is an error, so each line's mistake has to be found.
    run(*mypy, "--warn-unused-ignores", "user.py", cwd=folder)


def _check_commands(project: Project, folder: Path) -> None:
    """Goes from images to an ONNX file. A command that fails raises."""
    run(project.python, "-c", IMAGES, cwd=folder)
    for command in COMMANDS:
        run(project.folder / "bin" / "tf-flowext", *command.split(), cwd=folder)


def check(route: str) -> str:
    """Installs into a new environment, and trains there for a few steps."""
    with tempfile.TemporaryDirectory() as scratch:
        outside = Path(scratch)
        project = Project.having(outside / "venv", *ROUTES[route])
        project.install(*_arguments(route, project))
        output = run(project.folder / "bin" / "tf-flowext", "demo", "--steps=20", cwd=outside)
        if "implementation: native" not in output:
            raise CheckError(f"the demo did not use the native kernels:\n{output}")
        if not (outside / "tf_flowext_demo.png").exists():
            raise CheckError(f"the demo left no figure:\n{output}")
        if route == "sdist":
            _check_commands(project, outside)
        if route == "wheel":
            _check_types(project, outside)
        return f"The demo ran on the native kernels, with {project.frameworks()}"


if __name__ == "__main__":
    check_each(check, list(ROUTES), sys.argv[1:])
