"""The order of a sweep's trials: the whole grid, or a pruned search within a time budget."""

import time
from collections.abc import Iterator
from statistics import fmean

from tmlc_dist.config import Config
from tmlc_dist.metrics.selection import SELECTION_METRICS
from tmlc_dist.support import storage
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.workflows.trial_results import TrialResultStore
from tmlc_dist.workflows.tuning.reuse import group_settings, locate_shared_stage
from tmlc_dist.workflows.tuning.search_space import MAX_TRIALS, Search
from tmlc_dist.workflows.tuning.trial import Trial

STATE_FILE = "search.json"
REDUCTION_FACTOR = 3
FIRST_RUNG_BATCH_SIZE = 6  # a candidate on the first seed reuses most members, while a new seed reuses none
EXPLORATION_FRACTION = 0.75  # of the budget; after it, new candidates start only if no other needs more seeds
MAX_SUGGESTIONS, MAX_RANDOM_DRAWS = 10, 1000  # per new candidate


class TrialPlan:
    """The candidates so far. `trials[c][s]` is candidate c with seed number s."""

    deadline: float | None = None  # a value of time.monotonic

    def __init__(self, search: Search, store: TrialResultStore) -> None:
        self.search, self.store, self.default_index = search, store, 0
        self.candidates: list[Config] = []
        self.trials: list[list[Trial]] = []
        self.indices: dict[str, int] = {}  # by `_get_key`
        self.pruned: set[int] = set()
        self.started: dict[str, Trial] = {}  # by this command, in order
        store.metric = search.metric

    def iter_trials(self) -> Iterator[Trial | None]:
        """Yield the trials to run, or None while the next one depends on a running one."""
        raise NotImplementedError

    def estimate_progress(self) -> tuple[float, float | None]:
        """Return the completed fraction, and the remaining seconds if they can be estimated."""
        raise NotImplementedError

    def require_success(self) -> None:
        self.store.require_success()

    def list_running_trials(self) -> list[Trial]:
        return [trial for name, trial in list(self.started.items()) if not self.store.is_complete(name)]

    def _get_key(self, config: Config) -> str:
        return repr(self.search.format_searched_settings(config))

    def _add_candidate(self, config: Config) -> int:
        """Return the index of `config`, which is appended unless it is present."""
        if (key := self._get_key(config)) not in self.indices:
            settings = self.search.format_searched_settings(config)
            seeds = [(config.seed + offset) % 2**32 for offset in range(self.search.trials)]
            trials = [Trial(config.model_copy(update={"seed": seed}), settings | {"seed": seed}) for seed in seeds]
            self.store.add_trials(trial.name for trial in trials)
            self.indices[key] = len(self.candidates)
            self.trials.append(trials)
            self.candidates.append(config)  # last, since the dashboard's thread iterates over it
        return self.indices[key]


class GridPlan(TrialPlan):
    """Every candidate with every seed. The default is appended if the grid lacks it."""

    def __init__(self, search: Search, store: TrialResultStore) -> None:
        super().__init__(search, store)
        for config in search.list_candidates():
            self._add_candidate(config)
        self.default_index = self._add_candidate(search.resolve_candidate({}))
        self.restored_count = len(store.results)
        self.first_result: tuple[float, int] | None = None  # its time, and the number of results by then

    def iter_trials(self) -> Iterator[Trial | None]:
        """A trial waits for the first one with the same shared stage, whose checkpoint it reuses."""
        first_trials: dict[str, Trial] = {}
        pending = [
            (trial, first_trials.setdefault(locate_shared_stage(trial.config).key, trial))
            for trials in self.trials
            for trial in trials
            if trial.name not in self.store.results
        ]
        while pending:
            if self.first_result is None and len(self.store.results) > self.restored_count:
                self.first_result = time.monotonic(), len(self.store.results)
            is_ready = (first is trial or self.store.is_complete(first.name) for trial, first in pending)
            if (index := next((index for index, flag in enumerate(is_ready) if flag), None)) is None:
                yield None
            else:
                trial = pending.pop(index)[0]
                yield self.started.setdefault(trial.name, trial)

    def estimate_progress(self) -> tuple[float, float | None]:
        """The rate is measured from the first result, which excludes the start of the cluster."""
        completed_count, total = len(self.store.results) + len(self.store.failures), len(self.store.names)
        if self.first_result is None or completed_count <= self.first_result[1]:
            return completed_count / total, None
        start_time, start_count = self.first_result
        seconds_per_trial = (time.monotonic() - start_time) / (completed_count - start_count)
        return completed_count / total, seconds_per_trial * (total - completed_count)


class BudgetPlan(TrialPlan):
    """Optuna suggests candidates, and ASHA decides after 1, 3, 9, … seeds which of them get more.

    The default is candidate 0. It is ranked with the others but never pruned, and runs each seed that any of them
    runs. STATE_FILE holds the points, the reports to ASHA in their order and the time spent, which are replayed on
    resumption.
    """

    def __init__(self, search: Search, store: TrialResultStore, directory: str, start_time: float) -> None:
        from tmlc_dist.distributed.search import PointSampler, SeedPruner

        assert search.time_budget is not None
        super().__init__(search, store)
        store.has_fixed_count = False
        self.location, self.budget = f"{directory}/{STATE_FILE}", search.time_budget
        state = storage.read_json(self.location) if storage.has_entry(self.location) else {}
        self.start_time = start_time - state.get("seconds", 0)
        self.deadline = self.start_time + self.budget
        self.rungs = [REDUCTION_FACTOR**k for k in range(9) if 2 * REDUCTION_FACTOR**k <= search.trials]
        self.points: list[dict[str, int]] = []  # of the candidates after the default
        self.reports: list[tuple[int, list[int]]] = []  # (rung, candidates)
        self.seed_limits: dict[int, int] = {}  # of the candidates that are neither the default nor pruned
        self.unscored: list[tuple[int, dict[str, int]]] = []  # points whose score the sampler still lacks
        self.is_exhausted = not search.space
        self._add_candidate(default := search.resolve_candidate({}))
        self.default_point = {
            name: index
            for name, values in search.space.items()
            for index, value in enumerate(values)
            if value == default.model_dump(mode="json")[name]
        }
        self.rng = create_rng(default.seed, "search", len(state.get("points", ())))
        value_counts = {name: len(values) for name, values in search.space.items()}
        self.sampler = PointSampler(value_counts, int(self.rng.integers(2**31)))
        self.pruner = SeedPruner(search.trials, REDUCTION_FACTOR)
        for point in state.get("points", ()):
            self._add_point(point)
        for rung, candidates in state.get("reports", ()):
            self._report_rung(rung, candidates)

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def estimate_progress(self) -> tuple[float, float | None]:
        return min(self.elapsed_seconds / self.budget, 1), max(self.budget - self.elapsed_seconds, 0)

    def require_success(self) -> None:
        """A failure only removes its candidate, unless that is the default."""
        if self._has_failed(0):
            super().require_success()

    def save_state(self) -> None:
        state = {"seconds": round(self.elapsed_seconds, 3), "points": self.points, "reports": self.reports}
        storage.write_json(self.location, state)

    def iter_trials(self) -> Iterator[Trial | None]:
        while self.elapsed_seconds < self.budget and len(self.store.results) < MAX_TRIALS and not self._has_failed(0):
            if trial := self._select_trial():
                self.started[trial.name] = trial
                self.save_state()
            elif not self.list_running_trials():
                return
            yield trial

    def _select_trial(self) -> Trial | None:
        self._prune_candidates(waits_for_batch=True)
        trial = self._find_pending_trial()
        if not trial and self.elapsed_seconds < EXPLORATION_FRACTION * self.budget:
            trial = self._start_candidate()
        if not trial:
            self._prune_candidates(waits_for_batch=False)
            trial = self._find_pending_trial() or self._start_candidate()
        return trial

    def _find_pending_trial(self) -> Trial | None:
        """Return the allowed trial with the lowest seed number. Later seeds wait for the default's members."""
        limits = {0: max(self.seed_limits.values(), default=1)} | self.seed_limits
        allowed = sorted((seed, candidate) for candidate, limit in limits.items() for seed in range(limit))
        trials = (
            self.trials[candidate][seed]
            for seed, candidate in allowed
            if not (seed and candidate) or self.trials[0][seed].name in self.store.results
        )
        return next((t for t in trials if t.name not in self.started and t.name not in self.store.results), None)

    def _start_candidate(self) -> Trial | None:
        if self.is_exhausted:
            return None
        for candidate, point in list(self.unscored):
            if (score := self._compute_score(candidate, 1)) is not None:
                self.sampler.record_score(point, score)
                self.unscored.remove((candidate, point))
        for attempt in range(MAX_SUGGESTIONS + MAX_RANDOM_DRAWS):
            if attempt < MAX_SUGGESTIONS:
                point = self._suggest_point()
            else:  # the sampler keeps suggesting known points
                point = {name: int(self.rng.integers(len(values))) for name, values in self.search.space.items()}
            if self._add_point(point):
                return self._find_pending_trial() or self._select_trial()
        self.is_exhausted = True
        return None

    def _suggest_point(self) -> dict[str, int]:
        """Return the best point so far with the sampler's values for one member, so that the others are reused."""
        points, groups = [self.default_point, *self.points], group_settings(self.search.space)
        scores = {c: score for c in range(len(points)) if (score := self._compute_score(c, 1)) is not None}
        best = points[max(scores, key=scores.__getitem__, default=0)]
        group = groups[self.sampler.suggestion_count % len(groups)]
        return self.sampler.suggest_point() | {name: index for name, index in best.items() if name not in group}

    def _add_point(self, point: dict[str, int]) -> bool:
        """Return whether `point` is a new candidate."""
        count, values = len(self.candidates), {name: self.search.space[name][index] for name, index in point.items()}
        if self._add_candidate(self.search.resolve_candidate(values)) < count:
            return False
        self.points.append(point)
        self.unscored.append((count, point))
        self.seed_limits[count] = 1
        return True

    def _prune_candidates(self, waits_for_batch: bool) -> None:
        """Report the candidates at each rung in batches, since ASHA would promote most of the first single ones."""
        for candidate in [candidate for candidate in self.seed_limits if self._has_failed(candidate)]:
            del self.seed_limits[candidate]
            self.pruned.add(candidate)
        for rung in self.rungs:
            at_rung = [candidate for candidate, limit in self.seed_limits.items() if limit == rung]
            at_rung += [0] * all(reported_rung != rung for reported_rung, _ in self.reports)
            scores = {c: score for c in at_rung if (score := self._compute_score(c, rung)) is not None}
            batch_size = 1 if not waits_for_batch else FIRST_RUNG_BATCH_SIZE if rung == 1 else REDUCTION_FACTOR
            if len(scores.keys() - {0}) >= batch_size and self._compute_score(0, rung) is not None:
                self._report_rung(rung, list(scores))

    def _report_rung(self, rung: int, candidates: list[int]) -> None:
        self.reports.append((rung, candidates))
        scores = {c: score for c in candidates if (score := self._compute_score(c, rung)) is not None}
        survivors = self.pruner.select_survivors(rung, scores)
        for candidate in scores.keys() - {0}:
            if candidate in survivors:
                self.seed_limits[candidate] = next((later for later in self.rungs if later > rung), self.search.trials)
            else:
                del self.seed_limits[candidate]
                self.pruned.add(candidate)

    def _compute_score(self, candidate: int, seed_count: int) -> float | None:
        """Return the mean over the first seeds, or None if one is missing. Higher is better; the earlier wins a tie."""
        metric, results = self.search.metric, self.store.results
        names = [trial.name for trial in self.trials[candidate][:seed_count]]
        if not all(name in results for name in names):
            return None
        return SELECTION_METRICS[metric].sign * fmean(results[name][metric] for name in names) - 1e-12 * candidate

    def _has_failed(self, candidate: int) -> bool:
        return any(trial.name in self.store.failures for trial in self.trials[candidate])
