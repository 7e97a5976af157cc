"""Tests one wheel on each supported TensorFlow and Python: `python -m tools.matrix [LANE...]`."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from tools.environments import HOME, ROOT, Project, built, check_each, run

LANES = {
    "2.15": ("3.10", "tensorflow==2.15.1"),
    # The Keras of its day. Keras 3.16 can save no model on the NumPy 1 that this TensorFlow needs.
    "2.17": ("3.12", "tensorflow==2.17.1 keras==3.6.0"),
    "2.21": ("3.11", "tensorflow==2.21.*"),
    # Left alone, these would take a NumPy that they cannot be imported with.
    "newest": ("3.13", "tensorflow numpy<2.6"),
    "cpu": ("3.12", "tensorflow-cpu numpy<2.6"),
}
TESTS = ["tests/kernels", "tests/test_installed.py"]
VARIABLES = {
    "TF_FLOWEXT_TEST_WHEEL": "1",
    # Every test runs, on fewer random shapes than in `make test`: those vary with no version.
    "TF_FLOWEXT_TEST_EXAMPLES": os.environ.get("TF_FLOWEXT_TEST_EXAMPLES", "5"),
}
EXTRAS_BY_HAND = ["matplotlib", "pillow", "scikit-learn", "tf2onnx"]


def furnish(lane: str) -> Project:
    """Makes the lane's environment, with its TensorFlow and without tf_flowext."""
    python, frameworks = LANES[lane]
    project = Project.having(HOME / lane, python, f"{frameworks} hypothesis pytest scipy".split())
    project.pip("uninstall", "--yes", "tf-flowext")
    return project


def install(project: Project, lane: str) -> None:
    """Installs the wheel as docs/install.md says, and asks pip what the extras would do."""
    wheel = built("*.whl")
    if lane == "cpu":
        project.rehearse("--constraint", project.constraints(), *EXTRAS_BY_HAND)
        project.install("--no-deps", wheel, "tqdm")
    else:
        # Addons has no release for a Python after 3.11.
        addons = ",addons" if LANES[lane][0] in ("3.10", "3.11") else ""
        project.rehearse(f"{wheel}[demo,onnx{addons}]")
        project.install(wheel)


def check(lane: str) -> str:
    """Runs the tests from a folder that has them, and not the package."""
    project = furnish(lane)
    install(project, lane)
    with tempfile.TemporaryDirectory() as scratch:
        outside = Path(scratch)
        shutil.copytree(ROOT / "tests", outside / "tests", ignore=shutil.ignore_patterns("*.pyc"))
        shutil.copy(ROOT / "pyproject.toml", outside)
        pytest = [project.python, "-m", "pytest", "-q", "--tb=short"]
        result = run(*pytest, *TESTS, cwd=outside, **VARIABLES).splitlines()[-1]
    return f"Python {LANES[lane][0]}, {project.frameworks()}: {result}"


if __name__ == "__main__":
    check_each(check, list(LANES), sys.argv[1:])
