"""`tmlc predict`, `tmlc evaluate` and `tmlc calibrate`."""

import argparse
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from tmlc_dist.cli import common, printing
from tmlc_dist.cli.data import add_read_flags, build_read_options
from tmlc_dist.cli.parsers import add_command, add_model_argument

if TYPE_CHECKING:
    from tmlc_dist.data import ReadOptions, Source
    from tmlc_dist.ensemble.model import Model
    from tmlc_dist.uncertainty.policy import Policy
    from tmlc_dist.workflows.scoring import Mapper

log = logging.getLogger(__name__)


def add_commands(commands: argparse._SubParsersAction) -> None:
    predict_parser = add_command(commands, "predict", "write a prediction for each row", run_predict)
    evaluate_parser = add_command(commands, "evaluate", "measure a model on labelled rows", run_evaluate)
    for parser in (predict_parser, evaluate_parser):
        add_model_and_data_arguments(parser)
        add_policy_flags(parser)
    predict_parser.add_argument(
        "--out",
        required=True,
        metavar="FILE",
        help="a .parquet or .csv file or URI; or .h5ad or .h5mu, for a copy of the input",
    )
    predict_parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")
    evaluate_parser.add_argument("--json", action="store_true", help="print every metric as JSON")
    evaluate_parser.add_argument("--out", metavar="DIRECTORY", help="a new directory for metrics.json and report.html")
    help_text = "refit the temperature and all thresholds on new labelled rows"
    calibrate_parser = add_command(commands, "calibrate", help_text, run_calibrate)
    add_model_and_data_arguments(calibrate_parser)
    calibrate_parser.add_argument("--out", required=True, metavar="NEW_RUN", help="a new directory or s3:// URI")


def add_model_and_data_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add = parser.add_argument
    add("--data", nargs="+", required=True, metavar="SRC", help="files, directory or URI")
    add("--local", action="store_true", help="run in this process, even with RAY_ADDRESS set")
    add("--absent", action="append", default=[], metavar="VIEW", help="a view that no row has; may be repeated")
    add_read_flags(parser)


def add_policy_flags(parser: argparse.ArgumentParser) -> None:
    """Add the prediction-time options, which `build_policy` reads."""
    add = parser.add_argument
    add("--target-error", type=float, metavar="RATE", help="also abstain where needed to keep errors to this rate")
    add(
        "--false-alarm-rate",
        type=float,
        metavar="RATE",
        help="the fraction of in-distribution rows that abstain as unfamiliar (default: 0.02; 0 turns that off)",
    )
    add("--coverage", type=float, metavar="RATE", help="add candidate sets with this coverage, such as 0.9")
    add(
        "--class-frequencies",
        type=parse_frequencies,
        metavar="A=90,B=10",
        help="the frequency of each class, 'training' for those of the training rows, or 'macro-f1' for those with the "
        "best macro F1 on held-out rows (default: uniform)",
    )


def parse_frequencies(text: str) -> dict[str, float] | str:
    if text in ("training", "macro-f1"):
        return text
    return {label: float(count) for label, count in (item.rsplit("=", 1) for item in text.split(","))}


def build_policy(model: Model, arguments: argparse.Namespace) -> Policy:
    option_names = ("class_frequencies", "target_error", "false_alarm_rate", "coverage")
    return model.policy(**{name: value for name in option_names if (value := getattr(arguments, name)) is not None})


def resolve_model_location(arguments: argparse.Namespace) -> str:
    from tmlc_dist.support import storage

    return str(arguments.model) if storage.has_entry(arguments.model) else common.resolve_output_path(arguments.model)


def _apply_training_roles(arguments: argparse.Namespace, options: ReadOptions, source: Source) -> ReadOptions:
    """Set the label and group columns to those of the training spec, unless a flag or a spec names them."""
    from tmlc_dist.data import list_input_paths
    from tmlc_dist.data.spec import read_spec
    from tmlc_dist.support import storage

    location = f"{resolve_model_location(arguments)}/data.yaml"
    if list_input_paths(arguments.data) != arguments.data or not storage.has_entry(location):
        return options
    spec = read_spec(location)
    label = None if options.label or options.label_file else spec.get_role_column("label")
    if label and (label in source.ignored or not source.has_labels):
        log.info(f"The label is taken to be {label!r}, as in training (--label changes it).")
        options = replace(options, label=label)
    return common.apply_training_group(options, spec, source)


@contextmanager
def _open_scoring_inputs(
    arguments: argparse.Namespace, requires_labels: bool = False
) -> Iterator[tuple[Model, Source, Policy, Mapper]]:
    from tmlc_dist.ensemble import serialization
    from tmlc_dist.workflows import execution

    model = serialization.load_model(resolve_model_location(arguments))
    policy = build_policy(model, arguments)
    source = open_source_for_model(arguments, model, requires_labels)
    with execution.open_mapper(arguments.local) as mapper:
        yield model, source, policy, mapper


def open_source_for_model(arguments: argparse.Namespace, model: Model, requires_labels: bool) -> Source:
    from tmlc_dist.data import open_with_absent_views

    options = build_read_options(arguments)
    if options.class_names is None and model.classes.dtype.kind in "iu":  # it was trained on class indices
        options = replace(options, class_names=False)
    source = open_with_absent_views(arguments.data, options, model.schema, arguments.absent)
    if requires_labels and (training_options := _apply_training_roles(arguments, options, source)) != options:
        source = open_with_absent_views(arguments.data, training_options, model.schema, arguments.absent)
    source = source.drop_unlabelled_rows() if requires_labels else source
    common.log_notes(source)
    return source


def run_predict(arguments: argparse.Namespace) -> None:
    from tmlc_dist.workflows import scoring

    location = common.resolve_output_path(arguments.out)
    scoring.check_destination(location, arguments.overwrite, common.list_input_paths(arguments))
    with _open_scoring_inputs(arguments) as (model, source, policy, mapper):
        summary = scoring.write_predictions(model, source, policy, mapper, location)
    reasons = {reason: rows for reason, rows in summary.reasons.items() if reason}
    print(f"Wrote {source.n_rows:,} predictions to {location}; {printing.format_abstentions(reasons)}.")
    printing.print_imputed_count(summary.filled_cells)
    printing.log_warnings(summary.drift.format_warnings())
    printing.log_warnings(summary.rate_drift.format_warnings(summary.rate_counts, arguments.absent))


def run_evaluate(arguments: argparse.Namespace) -> None:
    from tmlc_dist.workflows import evaluation
    from tmlc_dist.workflows.training_rows import CALIBRATION_ROWS_FILE, TrainingRowIndex

    run_directory, output_directory = (
        resolve_model_location(arguments),
        arguments.out and _resolve_new_directory(arguments.out),
    )
    with _open_scoring_inputs(arguments, requires_labels=True) as inputs:
        training_rows = TrainingRowIndex.read(run_directory)
        if training_rows is None:
            log.info("This model has no record of its training rows. If any are among these, the metrics are too high.")
        calibration_rows = TrainingRowIndex.read(run_directory, CALIBRATION_ROWS_FILE)
        metrics = evaluation.evaluate_model(*inputs, training_rows, calibration_rows)
    if arguments.json:
        print(json.dumps(metrics, indent=1))
        printing.log_warnings(metrics["warnings"])
    else:
        printing.print_metrics(metrics)
    if output_directory:
        from tmlc_dist.report.run import write_evaluation_report
        from tmlc_dist.support import storage

        storage.write_json(f"{output_directory}/metrics.json", metrics)
        write_evaluation_report(output_directory, f"{arguments.model} on {inputs[1].name}", metrics)
        log.info(f"Saved in {output_directory}")


def run_calibrate(arguments: argparse.Namespace) -> None:
    from tmlc_dist.ensemble import serialization
    from tmlc_dist.workflows.calibrate import calibrate_run
    from tmlc_dist.workflows.training_rows import TrainingRowIndex

    run_directory, output_directory = resolve_model_location(arguments), _resolve_new_directory(arguments.out)
    model = serialization.load_model(run_directory)
    source = open_source_for_model(arguments, model, requires_labels=True)
    if (training_rows := TrainingRowIndex.read(run_directory)) is None:
        log.info("This model has no record of its training rows. If any are among these, the rates will not hold.")
    calibrated, excluded_counts = calibrate_run(model, source, training_rows, run_directory, output_directory)
    before, after = model.calibration, calibrated.calibration
    assert before is not None and after is not None
    print(
        f"Calibrated on {len(after.truth):,} rows of {len(after.truth.unique()):,} classes. The temperature went from "
        f"{1 / before.beta:.3g} to {1 / after.beta:.3g}, and every threshold now comes from these rows."
    )
    printing.print_excluded_counts(excluded_counts)
    print(f"Saved in {output_directory}")


def _resolve_new_directory(path: str) -> str:
    from tmlc_dist.support import storage

    storage.require_new(directory := common.resolve_output_path(path))
    return directory
