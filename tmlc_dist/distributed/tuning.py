"""Runs named trials with Ray Tune, reusing actors between trials."""

import json
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.experiment import Trial

from tmlc_dist.distributed import cluster, nodes
from tmlc_dist.errors import ConfigError, format_error
from tmlc_dist.opinions import FUSIONS

type TrialFunction = Callable[[Any], dict[str, Any]]  # maps a trial to a JSON-serializable result
CRASH_RETRIES = 2
# A trial that launches Ray Train must leave every CPU to its workers, and Tune rejects an empty resource request.
LAUNCHER_RESOURCES = {"CPU": 0.0, "memory": float(2**20)}


class TrialObserver(Protocol):
    def on_trial_finished(self, name: str, result: dict[str, Any]) -> None: ...
    def on_trial_failed(self, name: str, cause: str) -> None: ...
    def on_poll(self) -> None: ...


def compute_trial_capacity(resources: Mapping[str, float]) -> int:
    """Return how many trials with `resources` can run concurrently at the cluster's maximum size."""
    counts = []
    for name in ("CPU", "GPU"):
        if per_trial := resources.get(name):
            counts.append(int(sum(amount // per_trial for amount in nodes.get_max_resources(name))))
            if not counts[-1]:
                remedy = "Add one, or omit --gpu" if name == "GPU" else "Add a node that has CPUs"
                raise ConfigError(f"A trial needs {per_trial:g} {name}, and the cluster has none. {remedy}.")
    return min(counts, default=1)


def run_trials(
    trials: Iterable[object],
    run_trial: TrialFunction,
    observer: TrialObserver,
    resources: Mapping[str, float],
    concurrency: int,
    deadline: float | None = None,
) -> None:
    """Run `concurrency` of `trials` at a time. A trial is any picklable object whose `str` is its name.

    `trials` is read lazily, and yields None while it waits for a result. At `deadline`, a value of `time.monotonic`,
    the running trials are killed. `observer` persists the results, so Tune's files are discarded.
    """
    os.environ["TUNE_FORCE_TRIAL_CLEANUP_S"] = "1"  # seconds until a stopped trial's actor is killed
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = str(concurrency)  # otherwise actors start sequentially
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = os.environ["TUNE_DISABLE_SIGINT_HANDLER"] = "1"
    os.environ["RAY_AIR_NEW_OUTPUT"] = "0"  # the new reporter prints the scratch directory even with verbose=0
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    queue = _TrialQueue(trials, concurrency)
    with tempfile.TemporaryDirectory() as scratch:
        tune.Tuner(
            tune.with_resources(
                tune.with_parameters(TrialActor, run_trial=run_trial, fusions=FUSIONS, cpu_count=resources["CPU"]),
                tune.PlacementGroupFactory([dict(resources)]),
            ),
            tune_config=tune.TuneConfig(
                search_alg=queue,
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=_get_trial_name,
                trial_dirname_creator=_get_trial_directory,
            ),
            run_config=tune.RunConfig(
                name="tmlc",
                storage_path=scratch,
                verbose=0,
                stop=_DeadlineStopper(deadline) if deadline else None,
                callbacks=[_ObserverCallback(queue, observer)],
                failure_config=tune.FailureConfig(max_failures=CRASH_RETRIES),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()


def _get_trial_name(trial: Trial) -> str:
    return str(trial.config["trial"])


def _get_trial_directory(trial: Trial) -> str:
    return str(trial.trial_id)


class TrialActor(tune.Trainable):
    """The dashboard lists a reused actor under one name, so each trial runs as a named task on the actor."""

    def setup(self, config: dict[str, Any], run_trial: TrialFunction, fusions: dict, cpu_count: float) -> None:  # type: ignore[override]
        FUSIONS.update(fusions)  # custom rules are registered only in the driver
        cluster.set_thread_count(cpu_count)
        self.run_trial = run_trial
        self.task: ray.ObjectRef | None = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.task = None
        return True

    def run(self, trial: object) -> str:
        return json.dumps(self.run_trial(trial))

    def step(self) -> dict[str, Any]:
        if self.task is None:
            trial = self.config["trial"]
            self.task = ray.get_runtime_context().current_actor.run.options(name=str(trial)).remote(trial)
            return {"done": False}
        if not ray.wait([self.task], timeout=0.01)[0]:  # this call was scheduled before the task
            return {"done": False}
        try:
            return {"done": True, "outcome": ray.get(self.task)}
        except ray.exceptions.RayTaskError as error:
            # A raised exception would destroy the actor, and Tune would retry the trial like a crash.
            return {"done": True, "failure": format_error(error.cause)}


class _DeadlineStopper(tune.Stopper):
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return time.monotonic() >= self.deadline


class _TrialQueue(tune.search.Searcher):
    """Suggests the next of `trials`, and collects the results."""

    def __init__(self, trials: Iterable[object], concurrency: int) -> None:
        super().__init__()
        self.pending, self.concurrency = iter(trials), concurrency
        self.running: dict[str, str] = {}
        self.completed: list[tuple[str, dict[str, Any]]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its searcher

    def suggest(self, trial_id: str) -> dict[str, object] | str | None:
        # Allow one extra trial: Tune reuses an idle actor only if a trial is already pending.
        if len(self.running) > self.concurrency:
            return None
        if (trial := next(self.pending, self)) is self:
            return str(self.FINISHED)
        if trial is None:
            return None
        self.running[trial_id] = str(trial)
        return {"trial": trial}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        crash = {"failure": f"Its process died {CRASH_RETRIES + 1} times. Check the memory, and Ray's logs."}
        self.completed.append((self.running.pop(trial_id), crash if error or not result else result))

    def save(self, checkpoint_path: str) -> None:
        pass


class _ObserverCallback(tune.Callback):
    """Notifies the observer between Tune's steps, where its exceptions propagate to the caller unwrapped."""

    def __init__(self, queue: _TrialQueue, observer: TrialObserver) -> None:
        self.queue, self.observer = queue, observer

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        while self.queue.completed:
            name, result = self.queue.completed.pop(0)
            if "failure" in result:
                self.observer.on_trial_failed(name, result["failure"])
            else:
                self.observer.on_trial_finished(name, json.loads(result["outcome"]))
        self.observer.on_poll()
