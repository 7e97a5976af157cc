"""The program behind `make cuda-check`, with the real kernels on an emulated device."""

import re
import shutil

import pytest

from tests.cuda.building import BUILD, ROOT, emulated, run

PARTS = ["fused_scale_tril", "combined_margin_loss", "causal_softmax", "partial_fc_sample", "head"]
PARTS += ["class_scores", "row_update"]


@pytest.fixture(scope="module")
def program():
    return emulated(BUILD / "emulated" / "cuda-check")


@pytest.mark.parametrize("part", PARTS)
def test_a_kernel_agrees_with_the_cpus(program, part):
    done = run(program, "--small", part)
    assert done.returncode == 0, done.stdout
    assert int(re.search(rf"{part} +(\d+) cases, 0 failures", done.stdout)[1]) >= 30
    assert "unchecked" not in done.stdout


def test_it_times_every_kernel(program):
    done = run(program, "--small", "timings")
    assert done.returncode == 0, done.stdout
    rows = re.findall(r"^(.+?) +(b?float\d\d|int64) ", done.stdout, re.M)
    assert len(set(rows)) == 3 * 5 + 1 + 2 * 6


def test_an_unknown_argument_is_named(program):
    done = run(program, "softmax")
    assert done.returncode == 2 and "unknown argument 'softmax'" in done.stderr


# The part that must notice, the file, its text, and the faulty text.
FAULTS = {
    "no barrier before reading": (
        "head",
        "threads.cuh",
        "__syncthreads();  // Every warp has written.",
        "",
    ),
    "no barrier after reading": (
        "causal_softmax",
        "threads.cuh",
        "__syncthreads();  // Every warp has read",
        "//",
    ),
    "a barrier that one warp skips": (
        "head",
        "threads.cuh",
        "__syncthreads();  // Every warp has read",
        "if (rank >= kWarp) __syncthreads();  //",
    ),
    "a whole vector at the tail": ("fused_scale_tril", "packs.cuh", "j + N <= size", "j < size"),
    "a dropped tail": (
        "fused_scale_tril",
        "fused_scale_tril.cu",
        "at < size;",
        "at + N <= size;",
    ),
    "a misaligned vector": ("fused_scale_tril", "packs.cuh", "(N * sizeof(S)) == 0", "1 == 0"),
    "no outer loop": (
        "combined_margin_loss",
        "combined_margin_loss.cu",
        "i += team.stride",
        "i = args.batch",
    ),
    "a 32-bit index": (
        "combined_margin_loss",
        "combined_margin_loss.cu",
        "(args.out) + i * args.classes",
        "(args.out) + (i * args.classes & INT32_MAX)",
    ),
    "a race between draws": (
        "partial_fc_sample",
        "partial_fc_sample.cu",
        "atomicMin(&table_[at], step);",
        "",
    ),
    "a mask out of step": ("causal_softmax", "philox.cuh", "bits >> skipped", "bits"),
    "padding left as it was": ("class_scores", "margin_softmax.cu", "j < args.columns", "j < 0"),
    "a 32-bit row": (
        "row_update",
        "row_update.cu",
        "(update.centers) + center.offset",
        "(update.centers) + (center.offset & INT32_MAX)",
    ),
    "one noise for two arrays": ("row_update", "row_update.cu", "low + high", "high"),
}


@pytest.mark.quick("no barrier before reading")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(fault, tmp_path):
    part, name, right, wrong = FAULTS[fault]
    shutil.copytree(ROOT / "custom_ops" / "cuda", tmp_path / "cuda")
    source = tmp_path / "cuda" / name
    assert source.read_text().count(right) == 1
    source.write_text(source.read_text().replace(right, wrong))
    kernel = "margin_softmax" if part in ("head", "class_scores") else part
    done = run(emulated(tmp_path / "cuda-check", MUTANT=tmp_path, KERNEL=kernel), "--small", part)
    if fault == "a misaligned vector":
        assert done.returncode < 0  # A trap, as on a GPU.
    else:
        assert done.returncode == 1 and "FAILED" in done.stdout
