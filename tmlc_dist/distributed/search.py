"""Ray Tune's Optuna searcher and ASHA scheduler, called directly, so that a search also runs without a cluster."""

import copy
from collections.abc import Mapping
from types import SimpleNamespace

import optuna
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

type Point = dict[str, int]  # the index of each setting's value


class PointSampler:
    """Suggests points by the tree-structured Parzen estimator. Neighbouring indices are assumed to score alike."""

    def __init__(self, value_counts: Mapping[str, int], seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        space = OptunaSearch.convert_search_space({name: tune.randint(0, n) for name, n in value_counts.items()})
        self.searcher, self.suggestion_count = OptunaSearch(space, metric="score", mode="max", seed=seed), 0

    def suggest_point(self) -> Point:
        self.suggestion_count += 1
        point = self.searcher.suggest(trial_id := str(self.suggestion_count))
        self.searcher.on_trial_complete(trial_id, error=True)  # the caller may reject it, so scores come separately
        return dict(point)

    def record_score(self, point: Point, score: float) -> None:
        self.searcher.add_evaluated_point(point, score)


class SeedPruner:
    """ASHA with seeds as the resource: at each rung, only the best 1/`reduction_factor` of the candidates continue."""

    def __init__(self, seed_count: int, reduction_factor: int) -> None:
        self.scheduler = ASHAScheduler(
            "seeds", "score", "max", max_t=seed_count, grace_period=1, reduction_factor=reduction_factor
        )

    def select_survivors(self, seed_count: int, scores: Mapping[int, float]) -> set[int]:
        """Record the candidates' `scores` over their first `seed_count` seeds, and return those that continue.

        ASHA compares a score only with earlier ones. So all are recorded first, and each is then put to a copy.
        """
        for candidate, score in scores.items():
            _report_score(self.scheduler, str(candidate), seed_count, score)
        return {c for c, score in scores.items() if _report_score(copy.deepcopy(self.scheduler), "", seed_count, score)}


def _report_score(scheduler: ASHAScheduler, trial_id: str, seed_count: int, score: float) -> bool:
    """Return whether the trial continues."""
    scheduler.on_trial_add(None, trial := SimpleNamespace(trial_id=trial_id))
    return bool(scheduler.on_trial_result(None, trial, {"seeds": seed_count, "score": score}) == scheduler.CONTINUE)
