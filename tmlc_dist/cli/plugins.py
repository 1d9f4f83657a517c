"""`--plugin`: custom fusion rules. Only this flag imports one; a model file stores just the rule's name."""

import argparse
import importlib
import os
import runpy
import sys

from tmlc_dist.errors import ConfigError, format_error


def add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    help_text = "a module or .py file that registers a fusion rule; may be repeated"
    parser.add_argument("--plugin", action="append", default=[], metavar="MODULE", help=help_text)


def load_plugin(name: str) -> None:
    """Execute a module that adds to `opinions.FUSIONS`.

    The module is then removed from `sys.modules`, so that Ray pickles the rule by value and the workers need no copy.
    """
    from tmlc_dist.opinions import FUSIONS

    previous_rules = dict(FUSIONS)
    sys.path.append(os.getcwd())  # last, so that a local file cannot shadow an installed package
    try:
        if name.endswith(".py"):
            runpy.run_path(name)
        else:
            importlib.import_module(name)
    except Exception as error:
        raise ConfigError(
            f"Cannot load --plugin {name}. {format_error(error)}. Give an executable .py file or an importable module."
        ) from error
    if previous_rules == FUSIONS:
        raise ConfigError(f"--plugin {name} registers no fusion rule. Add one to `tmlc_dist.opinions.FUSIONS` in it.")
    sys.modules.pop(name, None)
