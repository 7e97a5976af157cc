"""`tf-flowext evaluate`: its arguments, and how it shows the results."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tf_flowext._src.base.tables import table
from tf_flowext._src.cli import models, parsing
from tf_flowext._src.cli.errors import require_modules

_SHARES = {"precision_at_1": "precision@1", "map_at_r": "MAP@R", "auc": "AUC"}


def add_to(commands: Any) -> None:
    """Adds the command to a parser's."""
    add = parsing.command(commands, "evaluate", "score a network by the published protocols", _run)
    models.add_model(add, runs_it=True)
    add(
        "data",
        type=Path,
        nargs="+",
        metavar="DATA",
        help="a .bin file, a pair list, IJB-B's or IJB-C's folder, or a folder or list of identities",
    )
    add("--images", type=Path, metavar="DIR", help="where the images of a pair list or of IJB are")
    add(
        "--lists",
        choices=("pairs", "identities"),
        help='what the text files list (default: pairs, with --images or "pair" in the name)',
    )
    add("--json", action="store_true", help="print JSON in place of the table")


def _run(options: argparse.Namespace) -> None:
    require_modules("evaluate", "PIL")
    with models.reporting("evaluate"):
        from tf_flowext._src.cli import evaluate_sets

        report = evaluate_sets.report(options)
    models.show(json.dumps(report, indent=1) if options.json else _text(report))


def _text(report: dict[str, Any]) -> str:
    rows = [
        ("" if index else result["name"], *row)
        for result in report["results"]
        for index, row in enumerate(_figures(result))
    ]
    lines = [
        f"model: {report['model']}, {'with' if report['mirror'] else 'without'} mirrors",
        table(("data", "figure", "value"), rows),
    ]
    if kept := report["threshold"]:
        lines.append(f"the threshold of {kept['data']} is kept in {kept['path']}")
    return "\n".join(lines)


def _figures(result: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in result.items():
        if isinstance(value, int):
            yield key, f"{value:,}"
        elif key in _SHARES:
            yield _SHARES[key], f"{value:.2%}"
        elif key == "accuracy":
            yield key, f"{value:.2%} +- {result['deviation']:.2%}"
        elif key == "threshold":
            yield key, f"{value:.3f}"
        elif key == "tar_at_far":
            yield from ((f"TAR at FAR {far}", f"{tar:.2%}") for far, tar in value.items())
