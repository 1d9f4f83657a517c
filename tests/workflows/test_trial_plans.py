"""The search logic, on simulated scores."""

import time
from itertools import islice

import numpy as np
import pytest

from tmlc_dist.workflows.trial_results import TrialResultStore
from tmlc_dist.workflows.tuning.plans import BudgetPlan
from tmlc_dist.workflows.tuning.search_space import Search

SPACE = {"sharpness": [0.08, 0.25, 0.7, 2.0, 6.0], "boosting_depth": [2, 4, 7]}


def create_plan(directory, elapsed=0):
    store = TrialResultStore(str(directory), (), lambda store: None)
    return BudgetPlan(Search({}, SPACE, time_budget=3600), store, str(directory), time.monotonic() - elapsed)


def simulate_trial(trial):
    config = trial.config
    split_effect = 0.1 * np.random.default_rng(config.seed).random()
    return {
        "balanced_accuracy": 0.8 + split_effect - 0.05 * abs(np.log(config.sharpness / 2)) + config.boosting_depth / 500
    }


@pytest.mark.parametrize("concurrency", [1, 4])
def test_pruning_gives_the_best_candidate_every_seed_in_half_the_trials(tmp_path, concurrency):
    plan, running = create_plan(tmp_path), []
    for trial in plan.iter_trials():
        running += [trial] * bool(trial)
        if trial is None or len(running) == concurrency:
            finished = running.pop(0)
            plan.store.on_trial_finished(finished.name, simulate_trial(finished))
    results = plan.store.results
    assert not running and len(plan.candidates) == 15 and len(results) <= 15 * 10 / 2
    for settings in ("sharpness=2.0,boosting_depth=7", "sharpness=0.7,boosting_depth=4"):  # the best and the default
        assert all(f"neighbors=5,{settings},seed={seed}" in results for seed in range(10))


def test_a_resumed_plan_has_the_same_candidates_and_decisions_and_the_remaining_budget(tmp_path):
    plan = create_plan(tmp_path, elapsed=1000)
    plan.store.run_sequentially(islice(plan.iter_trials(), 20), simulate_trial)
    resumed = create_plan(tmp_path)
    assert plan.pruned and resumed.store.results == plan.store.results and resumed.estimate_progress()[1] <= 2600
    assert (resumed.candidates, resumed.pruned, resumed.seed_limits) == (plan.candidates, plan.pruned, plan.seed_limits)
    assert next(resumed.iter_trials()).name not in plan.store.results
    assert not list(create_plan(tmp_path, elapsed=2600).iter_trials())
