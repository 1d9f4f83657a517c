"""Generation of a run's report from the files in its directory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.csv

from tmlc_dist.config import read_settings, resolve_config
from tmlc_dist.data import read_table
from tmlc_dist.data.splitting.splits import encode_labels
from tmlc_dist.errors import format_error
from tmlc_dist.report.page import Gallery
from tmlc_dist.report.run import write_run_report
from tmlc_dist.report.run.results import RunResults
from tmlc_dist.support import spreadsheet, storage
from tmlc_dist.workflows.explain import IMPORTANCE_FILE, write_run_importance
from tmlc_dist.workflows.job import METRICS_FILE, Job
from tmlc_dist.workflows.labelling import LABEL_ISSUES_FILE, write_run_label_issues
from tmlc_dist.workflows.thumbnails import create_galleries, has_images
from tmlc_dist.workflows.train import CONFIG_FILE
from tmlc_dist.workflows.trial_results import RESULTS_FILE
from tmlc_dist.workflows.worker import HOLDOUT_FILE

log = logging.getLogger(__name__)
BASELINE_FILE, THUMBNAILS_FILE = "baseline.json", "thumbnails.json"


@contextmanager
def _warn_on_error(message: str) -> Iterator[None]:
    """Log `message` and the error instead of raising it, since an optional section must not prevent the report."""
    try:
        yield
    except Exception as error:
        log.warning(f"{message} {format_error(error)}")


def add_baseline(job: Job) -> None:
    """Fit the logistic baseline of a finished job, unless it has one or has no test rows."""
    from tmlc_dist.workflows.baseline import evaluate_logistic_baseline

    if (
        storage.has_entry(f"{job.directory}/{BASELINE_FILE}")
        or not storage.read_json(f"{job.directory}/{METRICS_FILE}")["rows"]
    ):
        return
    try:
        holdout = read_table(f"{job.directory}/{HOLDOUT_FILE}")
        predicted = encode_labels(holdout["prediction"].to_numpy(), job.task.classes)
        baseline = evaluate_logistic_baseline(job, holdout["row"].to_numpy(), predicted)
    except Exception as error:  # a failed baseline must not prevent the report
        log.warning(f"The report has no logistic baseline. {format_error(error)}")
    else:
        storage.write_json(f"{job.directory}/{BASELINE_FILE}", baseline)


def add_importance(job: Job) -> None:
    """Write importance.csv for a finished job, unless it exists."""
    with _warn_on_error("The report has no feature importance."):
        if not storage.has_entry(f"{job.directory}/{IMPORTANCE_FILE}"):
            write_run_importance(job)


def add_label_issues(job: Job) -> None:
    """Write label_issues.csv for a finished job, unless it exists."""
    with _warn_on_error("The report lists no label issues."):
        if not storage.has_entry(f"{job.directory}/{LABEL_ISSUES_FILE}"):
            write_run_label_issues(job)


def add_thumbnails(job: Job) -> None:
    """Write thumbnails.json for a finished job that has images and held-out rows."""
    with _warn_on_error("The report has no thumbnails."):
        if storage.has_entry(holdout := f"{job.directory}/{HOLDOUT_FILE}") and has_images(job.source):
            galleries = create_galleries(job.evaluation_set.source, read_table(holdout))
            storage.write_json(f"{job.directory}/{THUMBNAILS_FILE}", list(map(asdict, galleries)))


def write_report(directory: str) -> None:
    """Write a run's report, including the baseline and the feature importance if they exist."""
    if not storage.has_entry(f"{directory}/{RESULTS_FILE}"):  # a sweep's report covers all candidates, and is kept
        write_run_report(directory, read_results(directory))


def read_results(directory: str) -> RunResults:
    def read_optional(name: str, read: Any) -> Any:
        return read(f"{directory}/{name}") if storage.has_entry(f"{directory}/{name}") else None

    return RunResults(
        storage.read_json(f"{directory}/{METRICS_FILE}"),
        resolve_config(read_settings(f"{directory}/{CONFIG_FILE}")).model_dump(mode="json"),
        read_optional(BASELINE_FILE, storage.read_json),
        read_optional(IMPORTANCE_FILE, partial(_read_csv, ("view", "feature", "class"), ("importance", "stability"))),
        read_optional(LABEL_ISSUES_FILE, partial(_read_csv, ("id", "label", "suggested_label"), ("score",))),
        [Gallery(**fields) for fields in read_optional(THUMBNAILS_FILE, storage.read_json) or ()],
    )


def _read_csv(text_columns: tuple[str, ...], float_columns: tuple[str, ...], location: str) -> pa.Table:
    types = dict.fromkeys(text_columns, pa.string()) | dict.fromkeys(float_columns, pa.float64())
    table = pa.csv.read_csv(
        pa.BufferReader(storage.read_bytes(location)),
        parse_options=pa.csv.ParseOptions(newlines_in_values=True),
        convert_options=pa.csv.ConvertOptions(column_types=types),
    )
    return pa.table(
        {
            name: spreadsheet.unescape_formulas(table[name]) if name in text_columns else table[name]
            for name in table.column_names
        }
    )
