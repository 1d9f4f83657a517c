"""Chooses the number of workers for a job and the CPUs of each. This module does not import Ray."""

import math
from typing import Protocol

from tmlc_dist.config import Config
from tmlc_dist.data.splitting.splits import Task
from tmlc_dist.members.joint_network.schedule import MIN_RANK_BATCH_SIZE
from tmlc_dist.members.recipes import make_recipe

# Exchanging gradients costs per parameter and computing them per parameter and row, so a worker needs enough of both.
ROWS_PER_WORKER, OPERATIONS_PER_WORKER = 1024, {"CPU": 2e8, "GPU": 2e10}
# The multiplications of a whole fit that outweigh a worker's start, and those that take as long as reading one cell.
FIT_OPERATIONS_PER_WORKER, OPERATIONS_PER_CELL = 2e11, 300


class Job(Protocol):
    """The job attributes that the launcher reads. The whole job is passed to the workers."""

    @property
    def directory(self) -> str: ...
    @property
    def config(self) -> Config: ...
    @property
    def task(self) -> Task: ...
    @property
    def gpu(self) -> bool: ...


def choose_worker_count(job: Job, available: int) -> int:
    widths = [view.width for view in job.task.schema]
    return compute_worker_count(
        job.config, int(job.task.train.sum()), widths, len(job.task.classes), "GPU" if job.gpu else "CPU", available
    )


def compute_worker_count(
    config: Config, row_count: int, widths: list[int], class_count: int, resource: str, available: int
) -> int:
    """Return how many of the `available` nodes or GPUs shorten the fit."""
    recipe, feature_count = make_recipe(config), sum(widths)
    if (joint := recipe.joint) and joint.is_applicable(row_count, class_count, feature_count):
        width = joint.choose_width(row_count)
        parameter_count = width * (feature_count + 2 * width + class_count)
        schedule = joint.plan_schedule(row_count, feature_count, parameter_count, max(available, 1))
        # On a GPU the steps are short, and more workers mainly divide the reading.
        operations = OPERATIONS_PER_CELL * row_count * feature_count
        operations += schedule.sample_count * parameter_count * (resource == "CPU" and schedule.microbatch_count > 1)
        limit = min(schedule.batch_size / MIN_RANK_BATCH_SIZE, operations / FIT_OPERATIONS_PER_WORKER)
    else:
        parameter_count = sum(width * (*config.hidden, class_count)[0] for width in widths)
        batch_size = recipe.plan_phase(1, row_count, class_count)[1]
        limit = min(batch_size / ROWS_PER_WORKER, batch_size * parameter_count / OPERATIONS_PER_WORKER[resource])
    return max(1, min(available, int(limit)))


def compute_cpus_per_worker(node_cpus: list[float], worker_count: int) -> float:
    """Return the largest CPU count that fits every worker, which is fractional if workers outnumber CPUs."""
    for cpus in range(int(max(node_cpus)), 0, -1):
        if sum(node // cpus for node in node_cpus) >= worker_count:
            return cpus
    return math.floor(1e4 / math.ceil(worker_count / sum(node_cpus))) / 1e4
