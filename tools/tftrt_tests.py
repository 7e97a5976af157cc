"""Runs TensorFlow's own TF-TRT tests, unedited: `python -m tools.tftrt_tests [PYTEST ARGS...]`.

It fails if a case fails, or if a file passes none and has no stated cause.
"""

import argparse
import collections
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

FOLDER = "tensorflow/python/compiler/tensorrt/test"
REPOSITORY, TAG = "https://github.com/tensorflow/tensorflow", "v2.15.1"
CLONE = Path(__file__).resolve().parent.parent / "build" / "tensorflow"
# Files whose expectations TensorFlow's own segmenter does not meet: how they fail, and why.
OUTDATED = {
    "combined_nms_test": (
        r"expected (0 engines, got 1|1 engines, got 0)",
        "it expects the op under an implicit batch only, and with TensorRT 8.2 or later TF-TRT "
        "converts it under dynamic shapes only",
    ),
}
_NO_BASE = "it does not use the base class"


def cloned() -> Path:
    """A checkout with only the tests' folder, which is kept for the next run."""
    if not CLONE.exists():
        CLONE.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CLONE.parent) as folder:
            draft = f"{folder}/draft"
            sparse = ["--depth=1", "--filter=blob:none", "--sparse", f"--branch={TAG}"]
            subprocess.run(["git", "clone", *sparse, REPOSITORY, draft], check=True)
            subprocess.run(["git", "-C", draft, "sparse-checkout", "set", FOLDER], check=True)
            Path(draft).rename(CLONE)
    return CLONE


def outcomes(files: Sequence[Path], options: Sequence[str]) -> dict[str, collections.Counter[str]]:
    """For each file, by its stem, how many cases passed, failed, skipped or are outdated."""
    counts: dict[str, collections.Counter[str]] = {x.stem: collections.Counter() for x in files}
    # Apart from their checkout, whose `tensorflow` folder could hide the installed one.
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            shutil.copy(file, folder)
        Path(folder, "pytest.ini").write_text("[pytest]\nfilterwarnings = ignore\n")
        results = Path(folder, "results.xml")
        pytest = [
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "tf_flowext.testing",
            "-q",
            "--tb=no",
            "-rN",
        ]
        status = subprocess.run([*pytest, f"--junitxml={results}", *options, folder]).returncode
        if status not in (0, 1, 2) or not results.exists():
            sys.exit(f"pytest exited with {status}")
        for case in ElementTree.parse(results).iter("testcase"):
            name = f"{case.get('classname')}.{case.get('name')}".lstrip(".")
            stem = name.partition(".")[0]
            faults = [x.get("message", "") for x in case if x.tag in ("failure", "error")]
            if not faults:
                outcome = "passed" if case.find("skipped") is None else "skipped"
            elif stem in OUTDATED and all(re.search(OUTDATED[stem][0], x) for x in faults):
                outcome = "outdated"
            else:
                outcome = "failed"
                print(name, *faults, sep="\n", end="\n\n")
            counts[stem][outcome] += 1
    return counts


def main(argv: Sequence[str] | None = None) -> None:
    """Prints a line for each file."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--checkout", type=Path, help=f"of TensorFlow (default: clones {TAG})")
    given, options = parser.parse_known_args(argv)
    folder = (given.checkout or cloned()) / FOLDER
    if not (files := sorted(folder.glob("*_test.py"))):
        sys.exit(f"there are no tests in {folder}")
    usable = [x for x in files if b"tf_trt_integration_test_base" in x.read_bytes()]
    counts, bad = outcomes(usable, options), []
    for stem in (file.stem for file in files):
        own = counts.get(stem, collections.Counter())
        cause = _NO_BASE if stem not in counts else OUTDATED[stem][1] if own["outdated"] else ""
        # Options may select only some of the files.
        is_selected = own.total() or not options
        if own["failed"] or (is_selected and not own["passed"] and not cause):
            bad.append(stem)
        print(f"{stem:40} {_listed(own) or 'not run'}{f': {cause}' if cause else ''}")
    print(f"{len(files)} files: {_listed(sum(counts.values(), collections.Counter()))}")
    if bad:
        sys.exit(f"not passing: {', '.join(bad)}")


def _listed(counts: collections.Counter[str]) -> str:
    return ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))


if __name__ == "__main__":
    main()
