"""Launchers, which run all ranks of a training job in this process or on Ray. Ray is imported lazily."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

import torch

from tmlc_dist.workflows import worker
from tmlc_dist.workflows.execution import uses_ray
from tmlc_dist.workflows.job import Job

if TYPE_CHECKING:
    from tmlc_dist.distributed.tuning import TrialFunction, TrialObserver

type Launcher = Callable[[Job], None]


def create_launcher(local: bool, workers: int | None = None) -> Launcher:
    return partial(_launch_job, local, workers)


def _launch_job(local: bool, workers: int | None, job: Job) -> None:
    if uses_ray(local, workers, is_beneficial=job.gpu and _can_use_multiple_gpus(job)):
        from tmlc_dist.distributed import training

        training.launch_training(job, worker.run_rank, workers)
    else:
        worker.launch_locally(job)


def _can_use_multiple_gpus(job: Job) -> bool:
    from tmlc_dist.distributed.sizing import choose_worker_count

    return choose_worker_count(job, torch.cuda.device_count()) > 1


def run_parallel_trials(
    trials: Iterable[object],
    create_runner: Callable[[Launcher], TrialFunction],
    observer: TrialObserver,
    job: Job,
    workers: int | None,
    is_small: bool,
    deadline: float | None = None,
) -> None:
    """Run fits concurrently on Ray. `trials` and `deadline` are those of `tuning.run_trials`.

    `create_runner` takes a launcher and returns the function from a trial to its result. If `is_small`, a fit
    reserves one core. Otherwise it reserves a node, because its memory budget assumes a whole node.
    """
    from tmlc_dist.distributed import cluster, nodes, tuning

    with cluster.open_session():
        if workers and workers > 1:
            # CPU workers occupy the whole cluster. GPU workers leave capacity for other fits.
            max_concurrency = max(1, tuning.compute_trial_capacity({"GPU": 1}) // workers) if job.gpu else 1
            nodes.require_shared_directory(job.directory)
            tuning.run_trials(
                trials,
                create_runner(create_launcher(False, workers)),
                observer,
                tuning.LAUNCHER_RESOURCES,
                max_concurrency,
                deadline,
            )
            return
        cpu_count = 1.0 if is_small else min(nodes.get_max_resources(), default=1.0)
        resources = {"CPU": 1.0, "GPU": 1.0} if job.gpu else {"CPU": cpu_count}
        max_concurrency = tuning.compute_trial_capacity(resources)
        nodes.wait_for_resources(resources, 1)  # an autoscaling cluster may have no node to check yet
        nodes.require_shared_directory(job.directory)
        tuning.run_trials(trials, create_runner(create_launcher(True)), observer, resources, max_concurrency, deadline)
