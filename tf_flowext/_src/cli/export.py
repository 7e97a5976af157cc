"""`tf-flowext export`."""

import argparse
from pathlib import Path
from typing import Any

from tf_flowext._src.cli import models, parsing
from tf_flowext._src.cli.errors import CommandError


def add_to(commands: Any) -> None:
    """Adds the command to a parser's."""
    summary = "write a network as ONNX, a SavedModel or TensorFlow Lite"
    add = parsing.command(commands, "export", summary, _run)
    models.add_model(add, runs_it=False)
    add(
        "--onnx",
        type=Path,
        metavar="FILE",
        help="channels first, as the insightface package loads it",
    )
    add("--saved-model", type=Path, metavar="DIR", help="add the next numbered version there")
    add("--tflite", type=Path, metavar="FILE", help="for TensorFlow Lite (LiteRT)")
    add("--normalize", action="store_true", help="give embeddings of length 1")


def _run(options: argparse.Namespace) -> None:
    paths = {kind: vars(options)[kind] for kind in ("onnx", "saved_model", "tflite")}
    if not any(paths.values()):
        raise CommandError("export: give at least one of --onnx, --saved-model and --tflite")
    with models.reporting("export"):
        from tf_flowext._src.evaluation import exporting
        from tf_flowext._src.evaluation.models import load_model

        # A large model takes a while to load.
        exporting.checked_targets(**paths)
        model = load_model(options.model, options.backbone, options.size)
        written = exporting.export(model, **paths, normalize=options.normalize)
    models.show("\n".join(f"exported and checked: {path}" for path in written.values()))
