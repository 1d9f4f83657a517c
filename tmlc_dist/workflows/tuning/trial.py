"""One trial of a sweep: a training run that is scored on a validation subset of the training rows."""

import time
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tmlc_dist.config import Config
from tmlc_dist.data.splitting.splits import UNKNOWN_CLASS, Task, sample_holdout
from tmlc_dist.data.splitting.time_order import select_latest_rows
from tmlc_dist.optimization.checkpoints import CheckpointStore, TrainingState
from tmlc_dist.support import storage
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.workflows import train
from tmlc_dist.workflows.job import Job
from tmlc_dist.workflows.launchers import Launcher
from tmlc_dist.workflows.trial_results import TrialResult, to_file_name
from tmlc_dist.workflows.tuning.reuse import hash_member_stage, locate_shared_stage
from tmlc_dist.workflows.tuning.search_space import Search
from tmlc_dist.workflows.tuning.validation_curve import ENSEMBLE, ValidationCurve, read_curve
from tmlc_dist.workflows.worker import CHECKPOINT_FILE

WORKING_DIRECTORY = "working"  # for running trials and what they share; removed at the end
TRIAL_METRICS = (
    "balanced_accuracy",
    "accuracy",
    "head_accuracy",
    "medium_accuracy",
    "tail_accuracy",
    "ece",
    "error_auroc",
    "coverage",
    "uncertainty",
    "macro_f1",
    "log_loss",
)


class DeadlineExceeded(BaseException):
    """Cancels a trial that runs in the driver's process. It is no `Exception`, so it does not count as a failure."""


@dataclass(frozen=True)
class Trial:
    config: Config
    searched_settings: dict[str, Any]  # as table cells, with the seed

    @cached_property
    def name(self) -> str:
        return ",".join(f"{setting}={value}" for setting, value in self.searched_settings.items())

    def __str__(self) -> str:
        return self.name

    def get_directory(self, sweep_directory: str) -> str:
        return f"{sweep_directory}/{WORKING_DIRECTORY}/{to_file_name(self.name)}"


def make_validation_task(task: Task, fraction: float, seed: int) -> Task:
    """Return the training rows of `task`, with a stratified `fraction` of them, or the latest, as the test rows."""
    if task.times is not None:
        rows, validation_mask = task.train & ~task.test, np.zeros_like(task.train)
        validation_mask[rows] = select_latest_rows(task.times[rows], fraction)
        task = task.select_split(rows & ~validation_mask, validation_mask)
        return replace(task, test=validation_mask & (task.codes != UNKNOWN_CLASS))  # no candidate can predict those
    validation_mask = task.train.copy()
    validation_mask[task.train] = sample_holdout(
        task.codes[task.train], fraction, create_rng(seed, "validation"), task.groups[task.train]
    )
    return replace(task, train=task.train & ~validation_mask, test=validation_mask)


class TrialCheckpoints(CheckpointStore):
    """A trial's checkpoints. Its `SharedStage` and its members are shared, and its validation curve receives states."""

    def __init__(self, job: Job, working_directory: str, is_exact: bool, deadline: float | None) -> None:
        super().__init__(f"{job.directory}/{CHECKPOINT_FILE}", job.checkpoint_every)
        key, *self.shared_stage = locate_shared_stage(job.config)
        self.shared_store = CheckpointStore(f"{working_directory}/{key}.safetensors", self.interval)
        self.curve, self.deadline = ValidationCurve(job), deadline
        self.config, self.working_directory, self.is_exact = job.config, working_directory, is_exact

    def get_member_store(self, member: str, stage: str) -> CheckpointStore:
        key = hash_member_stage(self.config, member, self.is_exact)
        return CheckpointStore(f"{self.working_directory}/{member}-{stage}-{key}.safetensors", self.interval)

    def restore(self) -> TrainingState | None:
        return super().restore() or self.shared_store.restore()

    def is_due(self, stage: str, epoch: int) -> bool:
        if self.deadline and time.monotonic() > self.deadline:
            raise DeadlineExceeded
        return self.curve.is_due() or [stage, epoch] == self.shared_stage or super().is_due(stage, epoch)

    def save(self, state: TrainingState) -> None:
        self.curve.add_point(state)
        if [state.stage, state.epoch] == self.shared_stage:
            self.shared_store.save(state)
            storage.remove_path(self.location)  # superseded by the shared checkpoint
        elif super().is_due(state.stage, state.epoch):
            super().save(state)


@dataclass(frozen=True)
class TrialRunner:
    """A picklable callable that runs a trial."""

    job: Job  # of the whole sweep
    search: Search
    launch: Launcher
    deadline: float | None = None  # a value of time.monotonic, so only for trials in this process

    def __call__(self, trial: Trial) -> TrialResult:
        working_directory = f"{self.job.directory}/{WORKING_DIRECTORY}"
        task = make_validation_task(self.job.task, self.search.validation, trial.config.seed)
        source = self.job.source.fit_encoders(task.train)  # a category seen only in validation rows is unknown
        job = replace(
            self.job,
            source=source,
            directory=trial.get_directory(self.job.directory),
            config=trial.config,
            task=replace(task, schema=source.schema),
            external_tests=None,
            training_rows=None,
            role="trial",
            events_directory=f"{self.job.directory}/tensorboard/{to_file_name(trial.name)}",
            hyperparameters=trial.searched_settings,
        )
        if not job.is_finished:
            storage.remove_path(str(job.events_directory))  # left by an interrupted attempt
        checkpoints = TrialCheckpoints(job, working_directory, self.search.time_budget is None, self.deadline)
        has_shared_checkpoint = storage.has_entry(checkpoints.shared_store.location)
        metrics = train.complete_job(replace(job, checkpoints=checkpoints), self.launch)
        last_point = round(time.time() - checkpoints.curve.start_time, 2), ENSEMBLE, metrics["balanced_accuracy"]
        curve = [*(read_curve(job.directory) or ()), last_point]
        storage.remove_path(job.directory)
        return (
            {metric: metrics[metric] for metric in TRIAL_METRICS}
            | {key: metrics["training"][key] for key in ("seconds", "workers")}
            | {"shared_phase_1": has_shared_checkpoint, "curve": curve}
            | {"residuals": metrics["residuals"][self.search.metric]}
        )
