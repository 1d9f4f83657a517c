"""The `tmlc` command line. Each subcommand imports its dependencies only when it runs."""

import argparse
import atexit
import gc
import io
import sys
from collections.abc import Sequence

from tmlc_dist.cli import data, explain, labelling, plugins, reproduce, scoring, serving, train, tune
from tmlc_dist.errors import TMLCError
from tmlc_dist.support.progress import show_progress


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tmlc", description="Trusted multi-view classification of long-tailed data.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (train, scoring, explain, labelling, data, serving, tune, reproduce):
        module.add_commands(commands)
    for name, command in commands.choices.items():
        if name not in ("convert", "inspect"):  # all other commands train or load a model
            plugins.add_plugin_flag(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    # Importing torch creates many long-lived objects, whose garbage collection costs a second, at import and at exit.
    gc.set_threshold(50_000, 100)
    atexit.register(gc.freeze)
    show_progress()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may not cover a label
    try:
        for name in getattr(arguments, "plugin", ()):
            plugins.load_plugin(name)
        arguments.run(arguments)
    except (TMLCError, OSError) as error:
        print(f"tmlc: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        hint = " Repeat the command with --resume to continue." if hasattr(arguments, "resume") else ""
        print(f"tmlc: interrupted.{hint}", file=sys.stderr)
        return 130
    return 0
