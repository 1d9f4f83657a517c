"""A training run: its output directory, its cross-validation folds, and its resumption."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tmlc_dist.config import RESOURCE_SETTINGS, Config, read_settings, write_settings
from tmlc_dist.metrics.classification import Metrics
from tmlc_dist.support import storage
from tmlc_dist.workflows import execution, folds, resuming
from tmlc_dist.workflows.job import METRICS_FILE, Job
from tmlc_dist.workflows.launchers import Launcher, create_launcher, run_parallel_trials
from tmlc_dist.workflows.trial_results import TrialResult, TrialResultStore
from tmlc_dist.workflows.worker import CHECKPOINT_FILE

log = logging.getLogger(__name__)
CONFIG_FILE = "config.yaml"


def run_training(job: Job, local: bool = True, workers: int | None = None, resume: bool = False) -> Metrics:
    """Create or resume `job.directory`, and return the run's metrics."""
    invariants = {"the data": job.fingerprint, "--folds": job.fold_count} | job.config.model_dump(
        mode="json", exclude=RESOURCE_SETTINGS
    )
    fold_jobs = folds.make_fold_jobs(job)

    def has_saved_progress() -> bool:
        return any(
            storage.has_entry(f"{fold_job.directory}/{name}")
            for fold_job in (job, *fold_jobs[:1])
            for name in (CHECKPOINT_FILE, "model")
        )

    with resuming.open_output_directory(job.directory, "train", invariants, resume, has_saved_progress):
        if job.folds is None:
            return complete_job(job, create_launcher(local, workers))
        with run_cross_validation(job, fold_jobs, local, workers) as launch:
            return complete_job(job, launch)


def complete_job(job: Job, launch: Launcher) -> Metrics:
    """Run `job` with `launch` unless it has finished, and return its metrics."""
    if not job.is_finished:
        write_settings(f"{job.directory}/{CONFIG_FILE}", job.config)
        if job.role == "run" and (spec := job.source.spec):
            storage.write_bytes(f"{job.directory}/data.yaml", spec.encode())
        if job.training_rows:
            job.training_rows.write(job.directory)
        holdout_jobs = folds.make_fold_jobs(job) if job.task.is_refitted else []
        for holdout_job in holdout_jobs:
            log.info(f"Holding out the latest {job.task.test.sum():,} rows by {job.holdout_time_column}.")
            complete_job(holdout_job, launch)
            log.info("Refitting on all rows, including the latest.")
        launch(job)
        for holdout_job in holdout_jobs:
            storage.remove_path(f"{holdout_job.directory}/{folds.OUTCOMES_FILE}")
    elif job.role == "run":
        log.warning(f"{job.directory} has already finished. Nothing is trained, and these are its stored metrics.")
    storage.remove_path(f"{job.directory}/{CHECKPOINT_FILE}")
    return dict(storage.read_json(f"{job.directory}/{METRICS_FILE}"))


def read_saved_settings(directory: str) -> tuple[dict[str, Any], int | None]:
    """Return the settings and the fold count of the run in `directory`."""
    invariants = resuming.read_manifest(directory, "train")["facts"]
    if storage.has_entry(f"{directory}/{CONFIG_FILE}"):
        return read_settings(f"{directory}/{CONFIG_FILE}"), invariants["--folds"]
    return {name: value for name, value in invariants.items() if name in Config.model_fields}, invariants["--folds"]


@contextmanager
def run_cross_validation(job: Job, fold_jobs: list[Job], local: bool, workers: int | None) -> Iterator[Launcher]:
    """Run the unfinished folds, and yield the launcher for the final fit on all rows."""
    pending = {f"Fold {number}": fold_job for number, fold_job in enumerate(fold_jobs, 1) if not fold_job.is_finished}
    store = TrialResultStore(f"{job.directory}/folds", pending, lambda _: None, persist=False)

    def create_runner(launch: Launcher) -> Callable[[str], TrialResult]:
        return partial(_run_fold, pending, launch)

    log.info(f"{len(fold_jobs)} folds, {len(pending)} to run.")
    if pending and execution.uses_ray(local, workers):
        from tmlc_dist.distributed import cluster

        with cluster.open_session():
            run_parallel_trials(pending, create_runner, store, job, workers, job.is_small)
            store.require_success("folds")
            yield create_launcher(local, workers)
    else:
        store.run_sequentially(pending, create_runner(create_launcher(local, workers)))
        store.require_success("folds")
        yield create_launcher(local, workers)
    for fold_job in fold_jobs:
        storage.remove_path(f"{fold_job.directory}/{folds.OUTCOMES_FILE}")


def _run_fold(fold_jobs: dict[str, Job], launch: Launcher, name: str) -> TrialResult:
    return {"balanced_accuracy": complete_job(fold_jobs[name], launch)["balanced_accuracy"]}
