"""`tmlc reproduce`."""

import argparse
import logging
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from tmlc_dist.cli import common
from tmlc_dist.cli.data import add_read_flags, build_read_options
from tmlc_dist.cli.parsers import add_command, make_bounded_parser, parse_integers
from tmlc_dist.errors import ConfigError

if TYPE_CHECKING:
    from tmlc_dist.data import Source

log = logging.getLogger(__name__)


def add_commands(commands: argparse._SubParsersAction) -> None:
    help_text = "compare methods as the paper does, on its data or yours, with Ray Tune"
    parser = add_command(commands, "reproduce", help_text, run_reproduce)
    add = parser.add_argument
    add(
        "--data",
        nargs="+",
        metavar="SRC",
        help="one file, directory or name for each data set (default: the paper's cached sets)",
    )
    add(
        "--methods",
        nargs="+",
        metavar="A,B",
        help="tmlc, tmlc-paper, tmlc-v1, tmlc-v2, comparison methods, or package.module:Name; write Title=METHOD to "
        "rename one in the tables (default: all)",
    )
    add(
        "--experiments",
        nargs="+",
        metavar="A,B",
        help="table1 to table3, figure2 to figure6 (default: all; with --methods, table1)",
    )
    add("--trials", type=make_bounded_parser(int, 1), metavar="N", help="random splits (default: 10)")
    add("--long-tail", type=float, metavar="DECAY", help="0 keeps the natural class sizes (default: the paper's 0.3)")
    add("--holdout", type=float, metavar="SHARE", help="test fraction, unless the data is pre-split (default: 0.2)")
    add("--test-data", nargs="+", metavar="SRC", help="the test rows of a single data set, instead of a holdout")
    add("--epochs", type=parse_integers, metavar="A,B", help="of TMLC's variants, before and after balancing")
    add("--config", metavar="FILE.yaml", help="any other settings of TMLC's variants")
    add("--out", metavar="DIR", help="a new directory or s3:// URI (default: runs/<timestamp>)")
    add("--local", action="store_true", help="run the fits in this process, without Ray")
    add("--resume", action="store_true", help="add to --out the fits that it lacks, also of new methods or sets")
    add_read_flags(parser)


def _split_names(values: list[str] | None) -> list[str] | None:
    return values and list(dict.fromkeys(name.strip() for value in values for name in value.split(",")))


def _parse_methods(values: list[str] | None) -> tuple[list[str] | None, dict[str, str]]:
    """Return the methods, and the display names of those given as Title=METHOD."""
    methods, titles = [], {}
    for value in _split_names(values) or ():
        title, _, method = value.rpartition("=")
        methods.append(method if ":" in method else method.lower())
        if title:
            titles[methods[-1]] = title
    return list(dict.fromkeys(methods)) or None, titles


def _open_split_dataset(arguments: argparse.Namespace) -> dict[str, Source]:
    from tmlc_dist.data.joining.derived_sources import StackedSource

    if len(arguments.data or ()) != 1:
        raise ConfigError("--test-data belongs to one data set. Give that set alone as --data.")
    if arguments.read_time not in (None, "none"):
        raise ConfigError(
            "reproduce averages over random splits, so it takes no --time. Give later rows as --test-data."
        )
    arguments.read_time = "none"
    source, test = common.open_training_data(arguments)
    assert test is not None
    return {_get_dataset_name(arguments.data[0]): StackedSource(source.name, [("train", source), ("test", test)])}


def _get_dataset_name(location: str) -> str:
    from tmlc_dist.support import storage

    return PurePosixPath(storage.to_absolute(location)).stem


def _open_datasets(arguments: argparse.Namespace) -> dict[str, Source]:
    from tmlc_dist.data import PAPER_SETS, is_cached, open_source
    from tmlc_dist.data.datasets.paper import get_cache_path
    from tmlc_dist.support import storage

    locations = arguments.data or [name for name in PAPER_SETS if is_cached(name)]
    if not locations:
        from tmlc_dist.data.datasets.digits import load_digits_source

        log.info(f"Using the embedded digits. To download the paper's sets, give --data any of: {' '.join(PAPER_SETS)}")
        return {"digits": load_digits_source()}
    sources: dict[str, Source] = {}
    for location in locations:
        # A directory of the paper's files expands to one data set per file.
        paper_files = {name: f"{location}/{get_cache_path(name).name}" for name in PAPER_SETS}
        existing = {name: file for name, file in paper_files.items() if storage.has_entry(file)}
        for name, file in (existing or {_get_dataset_name(location): location}).items():
            if name in sources:
                raise ConfigError(f"Two data sets are called {name!r}. Rename one, or give it once.")
            sources[name] = open_source(file, build_read_options(arguments))
    return sources


def run_reproduce(arguments: argparse.Namespace) -> None:
    from tmlc_dist.config import read_settings

    directory = common.resolve_output_directory(arguments)
    settings = read_settings(arguments.config) if arguments.config else {}
    settings |= {"epochs": arguments.epochs} if arguments.epochs else {}

    from tmlc_dist.workflows.reproduce import Reproduction, ReproductionRequest, read_previous_request

    sources = _open_split_dataset(arguments) if arguments.test_data else _open_datasets(arguments)
    request: dict[str, Any] = {"experiments": None, "methods": None, "trials": 10, "settings": {}}
    if arguments.resume:
        request, datasets = read_previous_request(directory)
        if not arguments.data and not sources.keys() <= datasets:
            raise ConfigError(f"{directory} contains fits on {', '.join(sorted(datasets))}. Give --data again.")
    if arguments.experiments or arguments.methods:
        methods, titles = _parse_methods(arguments.methods)
        request |= {"experiments": _split_names(arguments.experiments), "methods": methods}
        request["names"] = request.get("names", {}) | titles
    for name in ("long_tail", "holdout"):  # they apply to every method, unlike the other settings
        in_file, flag = settings.pop(name, None), getattr(arguments, name)
        if (value := in_file if flag is None else flag) is not None:
            request[name] = value
    request |= {"trials": arguments.trials or request["trials"], "settings": request["settings"] | settings}
    for table in Reproduction(directory, sources, ReproductionRequest(**request), arguments.resume).run(
        arguments.local
    ):
        print(f"{table.to_text()}\n")
    print(f"Saved in {directory}")
