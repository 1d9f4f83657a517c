"""`tmlc audit` and `tmlc select`, and the label issues of a run."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from tmlc_dist.config import Config
from tmlc_dist.data import Batch, Source
from tmlc_dist.data.source import DerivedSource, KeyRole
from tmlc_dist.data.splitting.fingerprints import combine_view_hashes
from tmlc_dist.data.validation import get_missing_mask
from tmlc_dist.ensemble import serialization
from tmlc_dist.ensemble.model import Model
from tmlc_dist.labelling.audit import Fold, assign_audit_folds, audit_held_out_rows, audit_labels
from tmlc_dist.labelling.selection import SampleSelector
from tmlc_dist.support import storage
from tmlc_dist.workflows import execution, folds, train
from tmlc_dist.workflows.job import Job, make_job
from tmlc_dist.workflows.scoring import Mapper, open_table_writer
from tmlc_dist.workflows.training_rows import TrainingRowIndex

LABEL_ISSUES_FILE = "label_issues.csv"
MAX_AUDITED_TEST_ROWS = 2000


class _UnsplitSource(DerivedSource):
    """All rows of a source, without its predefined split."""

    def iter_batches(self, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        return self._source.iter_batches(start, stop)

    def _read_key(self, role: KeyRole) -> np.ndarray | None:
        return None if role == "test" else self._source.get_key(role)


def write_audit(config: Config, source: Source, fold_count: int, local: bool, location: str) -> pa.Table:
    """Write and return every row's label score, the highest first."""
    config = config.model_copy(update={"holdout": 0, "long_tail": 0})
    directory = storage.make_partial_path(location)  # beside the output, so that every node can write to it
    job = make_job(directory, config, _UnsplitSource(source), local=local)
    task = replace(job.task, times=None)  # folds in time order would leave the earliest rows unscored
    job = replace(job, task=task, folds=assign_audit_folds(task, fold_count, config.seed))
    fold_jobs = folds.make_fold_jobs(job)
    try:
        with train.run_cross_validation(job, fold_jobs, local, None), execution.open_mapper(local) as mapper:
            fitted_folds = [
                Fold(
                    serialization.load_model(fold.directory),
                    fold.source,
                    replace(task, train=fold.task.train, test=fold.task.test),
                )
                for fold in fold_jobs
            ]
            table = audit_labels(fitted_folds, mapper)
    finally:
        storage.remove_path(directory)
    return _write_ranked_rows(table, source, np.arange(source.n_rows), location)


def write_run_label_issues(job: Job) -> None:
    """Write a finished run's label_issues.csv, without training again."""
    # On large data, reading the test rows would take another pass.
    test_rows = np.flatnonzero(job.task.test & ~job.task.train & (job.task.codes >= 0) & job.is_small)
    test_rows = test_rows[:: max(1, -(-len(test_rows) // MAX_AUDITED_TEST_ROWS))]
    rows, table = audit_held_out_rows(Fold(serialization.load_model(job.directory), job.source, job.task), test_rows)
    _write_ranked_rows(table, job.source, rows, f"{job.directory}/{LABEL_ISSUES_FILE}")


def _write_ranked_rows(table: pa.Table, source: Source, rows: np.ndarray, location: str) -> pa.Table:
    table = table.add_column(0, "id", pa.array(source.get_ids()[rows])).append_column("row", [rows])
    table = table.sort_by([("score", "descending"), ("row", "ascending")])
    with open_table_writer(location) as write_table:
        write_table(table)
    return table


def write_selection(
    model: Model, source: Source, count: int, training_rows: TrainingRowIndex | None, mapper: Mapper, location: str
) -> pa.Table:
    """Write and return the `count` most useful rows. If only some rows have a label, those are skipped."""
    is_candidate = np.ones(source.n_rows, bool)
    if (labels := source.get_key("label")) is not None and (is_unlabelled := get_missing_mask(labels)).any():
        is_candidate = is_unlabelled
    hashes = np.zeros(0, np.uint64)
    if training_rows and not training_rows.coarse:
        hashes = np.sort(combine_view_hashes(training_rows.hashes))
    table = SampleSelector(model, model.policy(), count, is_candidate, hashes).select_rows(partial(mapper, source))
    ids = pa.array(source.get_ids()[table["row"].to_numpy()])
    table = table.drop_columns("row").add_column(0, "id", ids).append_column("row", table["row"])
    with open_table_writer(location) as write_table:
        write_table(table)
    return table
