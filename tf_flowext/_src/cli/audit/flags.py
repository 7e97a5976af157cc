"""The command line of `tf-flowext audit`."""

import argparse
from pathlib import Path
from typing import Any

from tf_flowext._src.cli import models, parsing
from tf_flowext._src.cli.errors import require_modules
from tf_flowext._src.cli.parsing import at_least


def add_to(commands: Any) -> None:
    """Adds the command."""
    summary = "list likely wrong labels, and identities under two names"
    add = parsing.command(commands, "audit", summary, _run)
    models.add_model(add, runs_it=True)
    add("data", type=Path, metavar="DATA", help="labelled images, in any form that train reads")
    add("--out", type=Path, metavar="DIR", help="the results (default: audit, beside the model)")
    add("--top", type=at_least(1), metavar="N", help="list the N worst images (default: suspects)")
    add(
        "--sheets",
        type=at_least(0),
        default=5,
        metavar="N",
        help="the most contact sheets for each table, of 20 rows each (default: %(default)s)",
    )


def _run(options: argparse.Namespace) -> None:
    require_modules("audit", "matplotlib", "PIL")
    from tf_flowext._src.cli.audit import command

    with models.reporting("audit"):
        lines = command.run(options)
    models.show("\n".join(lines))
