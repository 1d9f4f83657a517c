"""A training job: its settings, data, split and evaluation rows."""

import logging
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from tmlc_dist.config import Config
from tmlc_dist.data import Batch, Source, describe_source
from tmlc_dist.data.preprocessing import fit_source
from tmlc_dist.data.splitting.fingerprints import compute_fingerprint
from tmlc_dist.data.splitting.grouping import (
    RowSignatures,
    compute_batch_signatures,
    detach_rows,
    find_copy_groups,
    find_groups,
    find_near_copies,
)
from tmlc_dist.data.splitting.near_duplicates import RowSketcher
from tmlc_dist.data.splitting.splits import UNKNOWN_CLASS, Task, apply_long_tail, assign_folds, make_task
from tmlc_dist.data.splitting.time_order import NEVER_TESTED, assign_time_folds, find_group_times
from tmlc_dist.errors import ConfigError, DataError
from tmlc_dist.metrics.outcomes import get_outcome_column, to_list_array
from tmlc_dist.opinions import fusion_rule
from tmlc_dist.optimization.checkpoints import CheckpointStore
from tmlc_dist.support import storage
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.workflows import execution
from tmlc_dist.workflows.evaluation import select_rows_to_score
from tmlc_dist.workflows.training_rows import TrainingOverlap, TrainingRowIndex

log = logging.getLogger(__name__)
METRICS_FILE = "metrics.json"  # written last, so it marks a job as finished
MAX_SMALL_DATA_BYTES = 2**28  # a fit on at most this much data uses one core, so that many can run in parallel
MAX_ACCIDENTAL_COPY_FRACTION = 0.02  # fraction of --test-data that may repeat training rows by accident


class EvaluationSet(NamedTuple):
    """The rows that a model is scored on."""

    source: Source
    rows: np.ndarray  # a mask
    codes: np.ndarray  # of all the source's rows
    groups: np.ndarray  # of all the source's rows


@dataclass(frozen=True)
class Job:
    """The inputs of every rank. `external_tests` is None if the test rows are those of `task.test`."""

    directory: str
    config: Config
    source: Source
    task: Task
    external_tests: EvaluationSet | None = None
    gpu: bool = False
    checkpoint_every: float = 60.0
    checkpoints: CheckpointStore | None = None  # by default, one file in the directory
    folds: np.ndarray | None = None  # each row's zero-based fold. If set, all rows are trained on
    role: Literal["run", "fold", "trial"] = "run"  # folds and trials write only what their parent run needs
    excluded_counts: dict[str, int] = field(default_factory=dict)  # test rows that are not scored, by cause
    fingerprint: str = ""  # of the training and the test data
    training_rows: TrainingRowIndex | None = None
    events_directory: str | None = None  # for TensorBoard; by default, `tensorboard` in the directory
    hyperparameters: dict[str, Any] = field(default_factory=dict)  # of a trial, for TensorBoard

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"training_rows": None}  # large, and only the driver writes it

    @property
    def evaluation_set(self) -> EvaluationSet:
        """The rows that the metrics are computed on."""
        rows = self.task.test if self.folds is None else self.folds != NEVER_TESTED
        return self.external_tests or EvaluationSet(self.source, rows, self.task.codes, self.task.groups)

    @property
    def is_finished(self) -> bool:
        return storage.has_entry(f"{self.directory}/{METRICS_FILE}")

    @property
    def is_small(self) -> bool:
        return _is_small(self.source)

    @property
    def fold_count(self) -> int | None:
        return None if self.folds is None else int(self.folds.max()) + 1

    @property
    def has_fold_jobs(self) -> bool:
        """Whether the test rows are scored by other models than the saved one."""
        return self.folds is not None or self.task.is_refitted

    @property
    def holdout_time_column(self) -> str | None:
        """A description of the time column, if it determined the test rows."""
        return self.source.roles["time"] if self.task.times is not None and self.has_fold_jobs else None

    def compute_split_masks(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the training mask and the test mask of each scored fit."""
        if self.folds is None:
            return [(self.task.train & ~self.task.test, self.task.test)]
        folds, is_ordered = self.folds, self.task.times is not None
        masks = ((folds < fold if is_ordered else folds != fold, folds == fold) for fold in range(self.fold_count or 0))
        return [(apply_long_tail(self.task.codes, train, self.config), test) for train, test in masks]


def make_job(
    directory: str,
    config: Config,
    source: Source,
    test_source: Source | None = None,
    fold_count: int | None = None,
    local: bool = True,
    **options: Any,
) -> Job:
    """Read and split the data, and validate everything that does not require training.

    Unless `local` is set, large data is read on the Ray cluster, if there is one.
    """
    fusion_rule(config.fusion)
    log.info(describe_source(source, brief=True))
    predefined_test = source.get_test_mask()
    if fold_count and (test_source or predefined_test is not None):
        remedy = "--test-data" if test_source else f"the split of {source.name} with --ignore"
        raise ConfigError(f"--folds chooses the test rows itself. Omit --folds, or omit {remedy}.")
    for data_source in filter(None, (source, test_source)):
        execution.compute_embeddings(data_source, local, directory)
    sketcher = RowSketcher.fit(source)
    signatures = _compute_signatures(source, sketcher, local)
    groups = find_groups(source, signatures)
    if predefined_test is not None:
        groups = detach_rows(groups, _find_new_events(source, signatures, groups, predefined_test))
    split_config = config.model_copy(update={"holdout": 0}) if test_source or fold_count else config
    task = make_task(source, split_config, groups, find_group_times(source, groups))
    fitted_source = fit_source(source, task.train, normalize_counts=config.recipe == "default")
    if fitted_source is not source:  # counts are normalized, or some categories occur in test rows only
        source, task = fitted_source, replace(task, schema=fitted_source.schema)
        sketcher = RowSketcher.fit(source) if test_source else None
        signatures = _compute_signatures(source, sketcher, local)
    hashes = signatures.hashes
    is_indexed = ~task.test | task.is_refitted if predefined_test is None else ~predefined_test
    training_rows = TrainingRowIndex.from_source(source, hashes, is_indexed)
    if training_rows.coarse:
        log.info("The features take so few values that different samples coincide, so equal rows are not grouped.")
    elif copies := round(training_rows.duplicate_fraction * len(training_rows.hashes)):
        log.info(f"{copies:,} training row(s) are exact copies of others. Copies stay on one side of every split.")
    job = Job(
        directory,
        config,
        source,
        task,
        fingerprint=compute_fingerprint(source, hashes),
        training_rows=training_rows,
        **options,
    )
    if fold_count:
        return _add_folds(job, fold_count)
    if test_source:
        test_source = test_source.align_to(source.schema)
        return _add_test_source(
            job, training_rows, signatures, test_source, _compute_signatures(test_source, sketcher, local)
        )
    if predefined_test is not None and (dropped := predefined_test & ~task.test).any():
        overlap = training_rows.find_overlap(source, hashes)
        same_group = int((overlap.same_group & dropped).sum())
        # `evaluate` has hashes only, so it can exclude the near-duplicates of training rows only if they are listed.
        training_rows = TrainingRowIndex.from_source(
            source, hashes, ~task.test & ~(predefined_test & overlap.same_group)
        )
        excluded_counts = {"copies": int(dropped.sum()) - same_group, "same_group": same_group}
        return replace(job, training_rows=training_rows, excluded_counts=excluded_counts)
    return job


def _find_new_events(source: Source, signatures: RowSignatures, groups: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Return a mask of the `test` rows in a training row's group that their id or time shows to be new events."""
    if not (is_linked := test & np.isin(groups, groups[~test])).any():
        return is_linked
    training_rows = TrainingRowIndex.from_source(source, signatures.hashes, ~test)
    overlap = training_rows.find_overlap(source, signatures.hashes)
    is_new, is_near_copy = is_linked & ~overlap.copies & ~overlap.same_group, np.zeros_like(test)
    if (is_new & ~(is_later := training_rows.find_later_rows(source, test))).any():
        parts = (RowSignatures(*(None if x is None else x[mask] for x in signatures)) for mask in (~test, test))  # type: ignore[arg-type]
        codes = np.unique(source.get_labels(), return_inverse=True)[1]
        is_near_copy[test] = find_near_copies(next(parts), next(parts), np.r_[codes[~test], codes[test]])
    return is_new & (is_later | ~is_near_copy)


def _is_small(source: Source) -> bool:
    return source.n_rows * source.row_bytes <= MAX_SMALL_DATA_BYTES


def _compute_signatures(source: Source, sketcher: RowSketcher | None, local: bool) -> RowSignatures:
    with execution.open_mapper(local or _is_small(source)) as mapper:
        table = pa.concat_tables(mapper(source, partial(_compute_signature_table, sketcher)))
    return RowSignatures(*(get_outcome_column(table, name) for name in table.column_names))


def _compute_signature_table(sketcher: RowSketcher | None, batch: Batch) -> pa.Table:
    fields = zip(RowSignatures._fields, compute_batch_signatures(sketcher, batch.views), strict=False)
    return pa.table({name: to_list_array(values) if values.ndim > 1 else values for name, values in fields})


def _add_folds(job: Job, fold_count: int) -> Job:
    task = job.task
    if fold_count > (group_count := len(np.unique(task.groups))):
        raise DataError(
            f"{job.source.name} has {group_count:,} rows or groups, too few for {fold_count} folds. Lower --folds."
        )
    if task.times is None:
        folds = assign_folds(task.codes, fold_count, create_rng(job.config.seed, "folds"), task.groups)
        job = replace(job, folds=np.unique(folds, return_inverse=True)[1].astype(np.int32))  # none is left empty
    else:
        job = replace(job, folds=assign_time_folds(task.times, fold_count))
    if any(len(np.unique(task.codes[train])) < 2 for train, _ in job.compute_split_masks()):
        raise DataError(
            f"Without one of its folds, {job.source.name} has fewer than two classes to train on. "
            "Cross-validation needs two classes that each have several rows, from several groups."
            + " With a time column, the earliest period must have both; or pass --time none."
            * (task.times is not None)
        )
    return job


def _add_test_source(
    job: Job, training_rows: TrainingRowIndex, signatures: RowSignatures, source: Source, test_signatures: RowSignatures
) -> Job:
    """Exclude the rows of `source` that overlap with the training rows. Many exact copies indicate the wrong file."""
    rows, codes = select_rows_to_score(source, job.task.classes)
    hashes = test_signatures.hashes
    overlap = training_rows.find_overlap(source, hashes)
    copies = overlap.copies & rows
    same_id = (training_rows.match_ids(source) >= 0) & rows & (job.source.has_ids and source.has_ids)
    max_copy_fraction = min(MAX_ACCIDENTAL_COPY_FRACTION + 2 * training_rows.duplicate_fraction, 0.5)
    if (copies & same_id).any() or copies.sum() > max_copy_fraction * rows.sum():
        raise DataError(
            f"{copies.sum():,} rows of {source.name}, such as id {source.get_ids()[copies.argmax()]}, are training "
            f"rows of {job.source.name} too. Remove them from one of the two, or omit --test-data."
        )
    if same_id.any():
        log.warning(
            f"{same_id.sum():,} test ids are training ids too. If the samples are the same, the metrics are optimistic."
        )
    near_copies = find_near_copies(signatures, test_signatures, np.r_[job.task.codes, codes] - UNKNOWN_CLASS)
    near_copies &= ~training_rows.find_later_rows(source, rows)
    overlap = TrainingOverlap(overlap.copies | (near_copies & ~overlap.same_group), overlap.same_group)
    groups = find_copy_groups(source, hashes, training_rows.coarse)
    external_tests = EvaluationSet(source, overlap.select_unseen_rows(rows, source.name), codes, groups)
    fingerprint = job.fingerprint + compute_fingerprint(source, hashes)
    return replace(
        job, external_tests=external_tests, excluded_counts=overlap.count_by_cause(rows), fingerprint=fingerprint
    )
