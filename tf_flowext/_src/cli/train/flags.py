"""The command line of `tf-flowext train`."""

import argparse
from pathlib import Path
from typing import Any

from tf_flowext._src.cli import parsing
from tf_flowext._src.cli.errors import require_modules
from tf_flowext._src.cli.train import settings


def add_to(commands: Any) -> None:
    """Adds the command. A flag that is not given is None, and its default follows the data."""
    add = parsing.command(commands, "train", "train an embedding network on identities", _run)
    add("data", type=Path, help="RecordIO, a folder for each identity, a list, or packed records")
    add(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the run; the same command resumes it",
    )
    add(
        "--backbone",
        help="r18, r34, r50, r100, r200, mbf, small or a .keras file (default: by the data)",
    )
    add(
        "--init",
        metavar="PATH",
        help="first weights and centers: a run, a .keras file, or arcface_torch's",
    )
    add("--epochs", type=int, help="(default: 20, and more for a small set)")
    add(
        "--batch-size",
        type=int,
        help="over all devices (default: 128 for each; less for a small set)",
    )
    add("--size", type=int, help="the images' side in pixels (default: 112; 32 for small)")
    add(
        "--sample-rate",
        type=float,
        help="share of the classes in a step (default: 1; 0.2 above 400,000)",
    )
    add(
        "--margin",
        help=f"{', '.join(settings.MARGINS)}; with a size as in cosface:0.35 (default: arcface)",
    )
    add("--label-smoothing", type=float, metavar="SHARE", help="from 0 to below 1 (default: 0)")
    add("--sub-centers", type=int, metavar="K", help="the centers of each identity (default: 1)")
    add("--precision", help="the head's arithmetic: fast or exact (default: fast)")
    add(
        "--centers-dtype", help="float32, or bfloat16 for half the head's memory (default: float32)"
    )
    add(
        "--exclude",
        metavar="CSV",
        help="leave out the images in its column path, as audit lists them",
    )
    switch = {"action": argparse.BooleanOptionalAction, "default": None}
    add("--mirror", **switch, help="mirror images in training and scoring (default: on)")
    add("--augment", **switch, help="vary crops, colour and blur (default: on for a small set)")
    add(
        "--validate",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="pair files or sets of identities (default: the .bin files beside train.rec, or else "
        "held-out identities)",
    )
    add("--seed", type=int, help="fixes the weights, the batches and the samples (default: 0)")
    add("--config", type=Path, metavar="JSON", help="these settings and more; a flag comes first")


def _run(options: argparse.Namespace) -> None:
    require_modules("train", "matplotlib", "PIL")
    from tf_flowext._src.cli.train import command

    command.run(options)
