"""`tmlc explain`."""

import argparse

from tmlc_dist.cli import common, printing
from tmlc_dist.cli.data import build_read_options
from tmlc_dist.cli.parsers import add_command, make_bounded_parser
from tmlc_dist.cli.scoring import add_model_and_data_arguments, parse_frequencies, resolve_model_location

MAX_PRINTED_FEATURES = 10


def add_commands(commands: argparse._SubParsersAction) -> None:
    help_text = "compute each view's and feature's contribution to each prediction, and importance to each class"
    parser = add_command(commands, "explain", help_text, run_explain)
    add_model_and_data_arguments(parser)
    add = parser.add_argument
    add("--out", required=True, metavar="DIR", help="a directory or URI for importance.csv and the other results")
    add(
        "--top",
        type=make_bounded_parser(int, 0),
        default=20,
        metavar="N",
        help="the largest contributions to write for each row; 0 writes all (default: 20)",
    )
    add("--format", choices=("parquet", "csv"), default="parquet", help="of the per-row files (default: parquet)")
    add("--overwrite", action="store_true", help="replace an earlier explanation in DIR")
    add("--class-frequencies", type=parse_frequencies, metavar="A=90,B=10", help="as for predict")


def run_explain(arguments: argparse.Namespace) -> None:
    from tmlc_dist.data import open_with_absent_views
    from tmlc_dist.ensemble import serialization
    from tmlc_dist.report.run import importance as report
    from tmlc_dist.workflows import execution, explain

    directory, location = common.resolve_output_path(arguments.out), resolve_model_location(arguments)
    explain.check_destination(directory, arguments.overwrite, common.list_input_paths(arguments))
    model = serialization.load_model(location)
    prior = model.policy(arguments.class_frequencies).prior
    source = open_with_absent_views(arguments.data, build_read_options(arguments), model.schema, arguments.absent)
    common.log_notes(source)
    with execution.open_mapper(arguments.local) as mapper:
        summary = explain.write_explanations(
            location, model, source, prior, mapper, directory, arguments.format, arguments.top or None
        )
    report.write_explanation(
        directory, source.name, source.n_rows, summary.importance, summary.view_means, summary.warnings
    )
    print("The most important features, on average over the classes:")
    features = report.rank_features(summary.importance)[:MAX_PRINTED_FEATURES]
    lines = [[row["feature"], row["view"], f"{row['importance']:.3g}"] for row in features]
    printing.print_table(["feature", "view", "importance"], [list(map(printing.format_label, line)) for line in lines])
    print(f"Explained {source.n_rows:,} rows in {directory}")
    printing.log_warnings(summary.warnings)
