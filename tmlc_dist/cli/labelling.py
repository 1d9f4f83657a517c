"""`tmlc audit` and `tmlc select`."""

import argparse
import logging
from collections import Counter

from tmlc_dist.cli import common, printing
from tmlc_dist.cli.data import add_read_flags, build_read_options
from tmlc_dist.cli.parsers import add_command, make_bounded_parser
from tmlc_dist.cli.scoring import add_model_and_data_arguments, open_source_for_model, resolve_model_location

log = logging.getLogger(__name__)
MAX_PRINTED_ROWS = 10


def add_commands(commands: argparse._SubParsersAction) -> None:
    audit_parser = add_command(commands, "audit", "rank the rows whose label is probably wrong", run_audit)
    add = audit_parser.add_argument
    add("--data", nargs="+", required=True, metavar="SRC", help="files, directory, URI or name of a paper's set")
    add("--folds", type=make_bounded_parser(int, 2), default=5, metavar="K", help="models to train (default: 5)")
    add("--recipe", help="default, or paper for the method exactly as published")
    add("--seed", type=int, help="random seed of the folds and of training (default: 0)")
    add("--config", metavar="FILE.yaml", help="any other settings; flags take precedence")
    add("--local", action="store_true", help="run in this process, even with RAY_ADDRESS set")
    add_read_flags(audit_parser)
    select_parser = add_command(commands, "select", "select the rows that are most useful to label", run_select)
    add_model_and_data_arguments(select_parser)
    select_parser.add_argument(
        "--count", type=make_bounded_parser(int, 1), required=True, metavar="N", help="rows to select"
    )
    for parser in (audit_parser, select_parser):
        parser.add_argument("--out", required=True, metavar="FILE", help="a .csv or .parquet file, or such a URI")
        parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")


def _resolve_output_file(arguments: argparse.Namespace) -> str:
    from tmlc_dist.workflows import scoring

    location = common.resolve_output_path(arguments.out)
    scoring.check_destination(location, arguments.overwrite, common.list_input_paths(arguments), scoring.TABLE_SUFFIXES)
    return location


def run_audit(arguments: argparse.Namespace) -> None:
    from tmlc_dist.config import resolve_config
    from tmlc_dist.data import open_source
    from tmlc_dist.workflows.labelling import write_audit

    location, config = _resolve_output_file(arguments), resolve_config(common.collect_settings(arguments))
    source = open_source(arguments.data, build_read_options(arguments))
    table = write_audit(config, source, arguments.folds, arguments.local, location)
    issues = table.filter(table["is_issue"])
    print(f"{len(issues):,} of {len(table):,} labels are probably wrong.")
    lines = [
        [*(printing.format_label(row[name]) for name in ("id", "label", "suggested_label")), f"{row['score']:.3f}"]
        for row in issues.slice(0, MAX_PRINTED_ROWS).to_pylist()
    ]
    if lines:
        printing.print_table(["id", "label", "suggested", "score"], lines)
    for view, row_count in Counter(table["contradicting_view"].drop_null().to_pylist()).most_common():
        print(f"View {view!r} contradicts the others in {row_count:,} row(s), as a swapped sample would.")
    print(f"Wrote all rows to {location}, the most suspect first.")


def run_select(arguments: argparse.Namespace) -> None:
    from tmlc_dist.ensemble import serialization
    from tmlc_dist.workflows import execution
    from tmlc_dist.workflows.labelling import write_selection
    from tmlc_dist.workflows.training_rows import TrainingRowIndex

    location, run_directory = _resolve_output_file(arguments), resolve_model_location(arguments)
    model, training_rows = serialization.load_model(run_directory), TrainingRowIndex.read(run_directory)
    source = open_source_for_model(arguments, model, requires_labels=False)
    with execution.open_mapper(arguments.local) as mapper:
        table = write_selection(model, source, arguments.count, training_rows, mapper, location)
    if len(table) < arguments.count:
        log.warning(f"--count is {arguments.count:,}, but only {len(table):,} rows are unlabelled and have a view.")
    reasons = Counter(table["reason"].to_pylist()).most_common()
    details = ", ".join(f"{row_count:,} {reason.replace('_', ' ')}" for reason, row_count in reasons)
    print(f"Wrote {len(table):,} of {source.n_rows:,} rows to {location}, the most useful first ({details}).")
