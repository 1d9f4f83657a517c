"""`tmlc tune`."""

import argparse
import time
from typing import Any

from tmlc_dist.cli import common
from tmlc_dist.cli.parsers import add_command, make_bounded_parser, parse_integers
from tmlc_dist.cli.printing import print_metrics
from tmlc_dist.errors import ConfigError


def add_commands(commands: argparse._SubParsersAction) -> None:
    help_text = "compare settings on validation rows with Ray Tune, and refit the best"
    parser = add_command(commands, "tune", help_text, run_tune)
    common.add_training_flags(parser)
    add = parser.add_argument
    add(
        "--neighbors",
        dest="neighbor_counts",
        type=parse_integers,
        metavar="R,R",
        help="to try (default with the paper's oversampling: 1,2,3,5,7,9)",
    )
    add(
        "--search",
        action="append",
        default=[],
        metavar="NAME=A,B",
        help="values of any other setting, as in 'hidden=[],[64]'; once per setting",
    )
    add("--trials", type=make_bounded_parser(int, 1), metavar="N", help="seeds for each candidate (default: 10)")
    add("--validation", type=float, metavar="SHARE", help="fraction of the training rows (default: 0.2)")
    add(
        "--time-budget",
        type=make_bounded_parser(float, 1),
        metavar="SECONDS",
        help="search more settings with pruning for this long, then refit (default: run the whole grid)",
    )
    add(
        "--metric",
        choices=("balanced_accuracy", "macro_f1", "log_loss"),
        help="by which candidates are compared (default: balanced_accuracy)",
    )
    add(
        "--dashboard-port",
        type=_parse_port,
        default=8266,
        metavar="PORT",
        help="of the live page on 127.0.0.1; 0 or a port in use takes a free one (default: 8266)",
    )
    add("--out", metavar="DIR", help="a new directory or s3:// URI (default: runs/<timestamp>)")
    execution = parser.add_mutually_exclusive_group()
    execution.add_argument(
        "--workers", type=make_bounded_parser(int, 1), metavar="N", help="for each trial (default: 1)"
    )
    execution.add_argument("--local", action="store_true", help="run the trials in this process, without Ray")
    add("--gpu", action="store_true", help="train on CUDA, one GPU per worker")
    add("--resume", action="store_true", help="run only the trials that --out lacks")


def _parse_port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"must be a port number from 0 to 65535, not {text}")
    return int(text)


def _parse_search_space(arguments: argparse.Namespace) -> dict[str, list[Any]]:
    import yaml

    from tmlc_dist.support.yaml_loading import load_yaml

    space: dict[str, list[Any]] = {"neighbors": list(arguments.neighbor_counts)} if arguments.neighbor_counts else {}
    for item in arguments.search:
        name, _, values = item.partition("=")
        name = name.strip().replace("-", "_")
        if name in space:
            raise ConfigError(f"{name!r} is searched twice. List all its values once.")
        try:
            space[name] = list(load_yaml(f"[{values}]"))
        except yaml.YAMLError:
            raise ConfigError(f"Cannot read --search {item!r}. Write it as NAME=A,B, or NAME=[A,B],[C,D].") from None
    return space


def run_tune(arguments: argparse.Namespace) -> None:
    start_time = time.monotonic()
    directory = common.resolve_output_directory(arguments)
    settings, space = common.collect_settings(arguments), _parse_search_space(arguments)

    from tmlc_dist.workflows.tune import MAX_PRINTED_CANDIDATES, Sweep, read_saved_search
    from tmlc_dist.workflows.tuning.search_space import Search, build_default_space

    source, test_source = common.open_training_data(arguments)
    search: dict[str, Any] = read_saved_search(directory) if arguments.resume else {"settings": {}}
    search.setdefault("space", build_default_space(settings, source, bool(space), bool(arguments.time_budget)))
    search["settings"] |= settings
    search["space"] |= space
    flags = "trials", "validation", "metric", "time_budget"
    search |= {name: value for name in flags if (value := getattr(arguments, name)) is not None}
    sweep = Sweep(directory, Search(**search), source, test_source, arguments.gpu, arguments.local, start_time)
    leaderboard, metrics = sweep.run(arguments.resume, arguments.local, arguments.workers, arguments.dashboard_port)
    print(leaderboard.build_table(MAX_PRINTED_CANDIDATES).to_text())
    print(f"Best: {leaderboard.best.name}. {leaderboard.describe_choice()}")
    print("Refitted on all the training rows:")
    print_metrics(metrics)
    print(f"Saved in {directory}")
