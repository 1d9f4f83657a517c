"""Cross-validation: every row is scored by a model that was trained without its fold.

A holdout of the latest rows is a single fold, since the saved model trains on those rows too.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from tmlc_dist.data import read_table, write_table
from tmlc_dist.data.preprocessing import fit_source
from tmlc_dist.metrics.outcomes import map_class_codes
from tmlc_dist.support import storage
from tmlc_dist.workflows.job import Job

OUTCOMES_FILE = "outcomes.parquet"  # in a fold's directory, until the run has finished


def make_fold_jobs(job: Job) -> list[Job]:
    """Return one job per fold, in `folds/1` and so on. A class with no training row is unknown to that fold's model."""
    if not job.has_fold_jobs:
        return []
    jobs = []
    for number, (train, test) in enumerate(job.compute_split_masks(), 1):
        task = job.task.select_split(train, test)
        source = fit_source(job.source, train, normalize_counts=job.config.recipe == "default")
        task, directory = replace(task, schema=source.schema), f"{job.directory}/folds/{number}"
        jobs.append(
            replace(job, directory=directory, source=source, task=task, folds=None, training_rows=None, role="fold")
        )
    return jobs


def write_outcomes(fold: Job, table: pa.Table) -> None:
    with storage.open_atomic_writer(f"{fold.directory}/{OUTCOMES_FILE}") as stream:
        write_table(table, stream)


def gather_outcomes(job: Job) -> pa.Table:
    """Return the outcome tables of all folds, concatenated in row order."""
    tables, rows = [], []
    for fold in make_fold_jobs(job):
        table = read_table(f"{fold.directory}/{OUTCOMES_FILE}")
        tables.append(map_class_codes(table, np.unique(job.task.codes[fold.task.train]), len(job.task.classes)))
        rows.append(np.flatnonzero(fold.task.test))
    return pa.concat_tables(tables, promote_options="default").take(np.argsort(np.concatenate(rows)))
