"""A running trial's validation curve, measured on its training states and written to a file for the dashboard."""

import time
from contextlib import suppress
from functools import cached_property

import numpy as np
import torch

from tmlc_dist.data.matrices import Matrix
from tmlc_dist.data.shards import Shard
from tmlc_dist.ensemble.serialization import assemble_model
from tmlc_dist.features import transform_views
from tmlc_dist.metrics.classification import compute_macro_mean
from tmlc_dist.optimization.checkpoints import TrainingState
from tmlc_dist.support import storage
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.training.split_masks import sample_class_balanced
from tmlc_dist.workflows.job import Job

CURVE_FILE = "curve.json"
ENSEMBLE = "ensemble"
MAX_ROWS = 500
MIN_INTERVAL_SECONDS, MAX_TIME_FRACTION = 0.25, 0.04  # of the trial's time


class ValidationCurve:
    """Each point is [seconds since the start, a member's name or ENSEMBLE, balanced accuracy]."""

    def __init__(self, job: Job) -> None:
        self.job, self.location = job, f"{job.directory}/{CURVE_FILE}"
        self.start_time = time.time()  # not monotonic, since the points may be measured on another node
        self.next_time = self.check_time = self.start_time + MIN_INTERVAL_SECONDS
        self.points: list[tuple[float, str, float | None]] = []
        storage.write_json(self.location, self.points)  # marks the trial as running

    def is_due(self) -> bool:
        self.check_time = time.time()
        return self.check_time >= self.next_time

    def add_point(self, state: TrainingState) -> None:
        """Score the member that trained last or, once the members have weights, the ensemble."""
        if self.check_time < self.next_time:
            return
        task, (rows, chunks) = self.job.task, self._sample
        counts = np.bincount(task.codes[task.train], minlength=len(task.classes))
        model = assemble_model(state.tensors, self.job.config, task.schema, task.classes, counts, None)
        name = ENSEMBLE if "weights" in state.completed_stages else list(model.members)[-1]
        with torch.no_grad():
            features = (transform_views(model.transforms, views) for views in chunks)
            evidence = [
                model.combine_members(chunk).consensus
                if name == ENSEMBLE
                else model.members[name].compute_evidence(chunk)
                for chunk in features
            ]
        truth, elapsed = task.codes[rows], self.check_time - self.start_time
        score = compute_macro_mean(torch.cat(evidence, 1).argmax(0).numpy() == truth, truth)
        self.points.append((round(elapsed, 2), name, score))
        storage.write_json(self.location, self.points)
        now = time.time()
        self.next_time = now + max(MIN_INTERVAL_SECONDS, elapsed / 15, (now - self.check_time) / MAX_TIME_FRACTION)

    @cached_property
    def _sample(self) -> tuple[np.ndarray, list[list[Matrix]]]:
        """A mask of at most MAX_ROWS validation rows, and their views in chunks."""
        task, rows = self.job.task, self.job.task.test.copy()
        rows[task.test] = sample_class_balanced(task.codes[task.test], MAX_ROWS, create_rng(0, "validation curve"))
        return rows, [views for _, views in Shard.from_source(self.job.source).iter_rows(rows)]


def read_curve(trial_directory: str) -> list[list] | None:
    """Return the points so far, or None if the trial is not running."""
    with suppress(OSError):
        return list(storage.read_json(f"{trial_directory}/{CURVE_FILE}"))
    return None
