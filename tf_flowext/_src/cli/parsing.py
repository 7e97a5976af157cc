"""What the commands' parsers share."""

import argparse
from collections.abc import Callable
from typing import Any

Action = Callable[[argparse.Namespace], None]


def command(commands: Any, name: str, summary: str, action: Action) -> Any:
    """Adds a subcommand, and gives the function that adds its arguments."""
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(action=action)
    return parser.add_argument


def group(commands: Any, name: str, summary: str) -> Any:
    """Adds a subcommand that has its own, and gives what `command` adds those to."""
    parser = commands.add_parser(name, help=summary, description=summary)
    return parser.add_subparsers(required=True, metavar="ACTION")


def at_least(minimum: int) -> Callable[[str], int]:
    """The type of an integer argument."""

    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, got {text}")
        return int(text)

    return integer
