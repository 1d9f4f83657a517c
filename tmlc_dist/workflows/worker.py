"""The work of one rank in a training job: fitting, scoring the test rows and writing the results."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from tmlc_dist.data import Source, create_parquet_writer, write_table
from tmlc_dist.data.shards import Shard
from tmlc_dist.ensemble import serialization
from tmlc_dist.ensemble.model import Model
from tmlc_dist.metrics.classification import EMPTY_METRICS, Metrics
from tmlc_dist.metrics.outcomes import select_ablation_rows
from tmlc_dist.metrics.selection import compute_validation_metrics
from tmlc_dist.optimization.checkpoints import CheckpointStore
from tmlc_dist.oversampling.interpolation import MixturePlan
from tmlc_dist.support import storage
from tmlc_dist.support.memory import iter_row_chunks
from tmlc_dist.support.process_group import SINGLE_PROCESS, ProcessGroup
from tmlc_dist.support.spool import spool_stream
from tmlc_dist.training.fit import FitResult, find_device, fit_model
from tmlc_dist.workflows import evaluation, folds
from tmlc_dist.workflows.job import METRICS_FILE, Job
from tmlc_dist.workflows.monitor import open_monitor
from tmlc_dist.workflows.training_rows import NO_EXCLUDED_ROWS

CHECKPOINT_FILE, HOLDOUT_FILE, PSEUDO_ROWS_FILE = "checkpoint.safetensors", "holdout.parquet", "pseudo_rows.parquet"


def launch_locally(job: Job) -> None:
    def create_shard(source: Source) -> Shard:
        shard = Shard.from_source(source)
        if source.is_parsed and not source.in_memory:
            return replace(shard, read=spool_stream(shard.read, source.n_rows * source.row_bytes, job.config.scratch))
        return shard

    run_rank(job, create_shard, SINGLE_PROCESS, find_device("cuda" if job.gpu else "cpu"))


def run_rank(
    job: Job, create_shard: Callable[[Source], Shard], process_group: ProcessGroup, device: torch.device
) -> None:
    """Run one rank of `job`. Rank 0 writes the results, `metrics.json` last."""
    shard = create_shard(job.source)
    test_shard = create_shard(job.external_tests.source) if job.external_tests else shard
    checkpoints = job.checkpoints or CheckpointStore(f"{job.directory}/{CHECKPOINT_FILE}", job.checkpoint_every)
    with ExitStack() as stack:
        monitor = stack.enter_context(open_monitor(job)) if process_group.rank == 0 else None
        on_progress = monitor.report_epoch if monitor else None
        result = fit_model(
            job.task, shard, job.config, process_group, device, checkpoints=checkpoints, on_epoch=on_progress
        )
        process_group.run_on_rank_zero(lambda: _save_model(job, result))
        outcome_tables = _score_test_rows(job, result.model, test_shard, process_group)
        metrics = process_group.run_on_rank_zero(
            lambda: (
                _finalize_metrics(job, result.model, outcome_tables)
                | {"training": _describe_training(job, result, process_group)}
            )
        )
        if monitor:
            monitor.report_metrics(metrics)
        process_group.run_on_all_ranks(stack.close)  # may upload
    process_group.run_on_rank_zero(lambda: storage.write_json(f"{job.directory}/{METRICS_FILE}", metrics))


def _score_test_rows(job: Job, model: Model, shard: Shard, process_group: ProcessGroup) -> list[pa.Table]:
    """Return the outcome tables of the test rows. Each rank scores the rows of its shard."""
    evaluation_set = job.evaluation_set
    if job.has_fold_jobs or not evaluation_set.rows.any():
        return []
    ablated = select_ablation_rows(evaluation_set.codes, evaluation_set.rows & (job.role != "trial"), len(model.schema))
    score_batch = partial(evaluation.score_rows, model, model.policy())
    local_tables = process_group.run_on_all_ranks(
        lambda: [
            score_batch(views, evaluation_set.codes[rows], ablated[rows])
            for rows, views in shard.iter_rows(evaluation_set.rows)
        ]
    )
    return [table for rank_tables in process_group.gather_objects(local_tables) for table in rank_tables]


def _finalize_metrics(job: Job, model: Model, outcome_tables: list[pa.Table]) -> Metrics:
    """Write the test or out-of-fold predictions, and return their metrics."""
    evaluation_set, split_summary = (
        job.evaluation_set,
        {"folds": job.fold_count, "time": job.holdout_time_column, "left_out": NO_EXCLUDED_ROWS | job.excluded_counts},
    )
    if not evaluation_set.rows.any():
        return EMPTY_METRICS | split_summary | {"warnings": []}
    table = folds.gather_outcomes(job) if job.has_fold_jobs else pa.concat_tables(outcome_tables)
    if job.role == "trial":
        return compute_validation_metrics(table, evaluation_set.groups[evaluation_set.rows], model.class_counts)
    if job.role == "fold":
        folds.write_outcomes(job, table)
    elif job.role == "run":
        _write_holdout(job, table)
    return (
        evaluation.summarize_with_drift(model, table, evaluation_set.groups[evaluation_set.rows], model.policy())
        | split_summary
    )


def _write_holdout(job: Job, table: pa.Table) -> None:
    source, rows = job.evaluation_set.source, np.flatnonzero(job.evaluation_set.rows)
    groups = source.get_groups()
    columns = {
        "id": source.get_ids()[rows],
        "label": source.get_labels()[rows],
        "prediction": pa.array(job.task.classes).take(table["class"]),
        **{name: table[name] for name in ("confidence", "uncertainty", "abstain", "reason")},
        "row": rows,
        "group": job.evaluation_set.groups[rows] if groups is None else groups[rows],
        **({} if job.folds is None else {"fold": job.folds[rows] + 1}),
        # Folds that version 0.2 finished before a --resume have no expected_precision.
        **{name: table[name] for name in ("expected_precision", "familiarity") if name in table.column_names},
    }
    with storage.open_atomic_writer(f"{job.directory}/{HOLDOUT_FILE}") as stream:
        write_table(pa.table(columns), stream)


def _save_model(job: Job, result: FitResult) -> None:
    if job.role == "trial":
        return
    storage.remove_path(f"{job.directory}/model")  # left by an interrupted attempt
    serialization.save_model(result.model, f"{job.directory}/model")
    if result.plan and job.role == "run":
        _write_pseudo_rows(result.plan, job)


def _write_pseudo_rows(plan: MixturePlan, job: Job) -> None:
    ids, labels = pa.array(job.source.get_ids()), pa.array(job.task.classes)
    width = plan.parents.shape[1]

    def build_table(chunk: slice) -> pa.Table:
        parents = plan.parents[chunk]
        lists = {"parents": ids.take(parents.ravel())}
        lists |= {
            f"w_{view.name}": pa.array(plan.weights[chunk, view_index].ravel())
            for view_index, view in enumerate(job.task.schema)
        }
        columns = {"label": labels.take(job.task.codes[parents[:, 0]]), "copies": plan.copies[chunk]}
        return pa.table(
            columns | {name: pa.FixedSizeListArray.from_arrays(flat, width) for name, flat in lists.items()}
        )

    with (
        storage.open_atomic_writer(f"{job.directory}/{PSEUDO_ROWS_FILE}") as stream,
        create_parquet_writer(stream, build_table(slice(1)).schema) as writer,
    ):
        for chunk in iter_row_chunks(len(plan.parents), plan.weights[0].size):
            writer.write_table(build_table(chunk))


def _describe_training(job: Job, result: FitResult, process_group: ProcessGroup) -> dict[str, Any]:
    return {
        "data": job.source.name,
        "classes": result.model.classes.tolist(),
        "rows": result.model.class_counts.tolist(),
        "member_weights": result.model.weights,
        "pseudo_rows": result.pseudo_counts.tolist(),
        "filled_cells": sum(result.filled_cells.values()),
        "filled_cells_by_feature": result.filled_cells,
        "neighbor_recall": result.plan.recall if result.plan else None,
        "workers": process_group.size,
        "streamed": result.streamed,
        "seconds": result.seconds,
        "history": [point._asdict() for point in result.history],
    }
