"""Argument types and helpers for the subcommands' parsers."""

import argparse
from collections.abc import Callable
from typing import Any


def add_command(
    commands: argparse._SubParsersAction, name: str, help_text: str, run: Callable[[argparse.Namespace], None]
) -> argparse.ArgumentParser:
    description = f"{help_text[0].upper()}{help_text[1:]}."
    parser: argparse.ArgumentParser = commands.add_parser(name, help=help_text, description=description)
    parser.set_defaults(run=run)
    return parser


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="RUN", help="the directory that `tmlc train` or `save` wrote")


def parse_integers(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(","))


def make_bounded_parser(number_type: type, minimum: float) -> Callable[[str], Any]:
    def parse_number(text: str) -> Any:
        if not number_type(text) >= minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, not {text}")
        return number_type(text)

    parse_number.__name__ = "number"  # argparse prints it in "invalid number value"
    return parse_number
