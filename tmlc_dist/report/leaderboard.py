"""The candidates of a sweep, their comparison with the default, and the choice of the winner."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from tmlc_dist.metrics.selection import SELECTION_METRICS, Comparison, SelectionMetric, compare_trials
from tmlc_dist.report.formatting import format_count
from tmlc_dist.report.run.results import Metrics
from tmlc_dist.report.tables import Cell, Table, format_mean_std

MIN_WINNER_SEEDS = 3  # unless no other candidate has that many


@dataclass(frozen=True, eq=False)
class Candidate:
    settings: dict[str, Any]
    trials: dict[int, Metrics]  # finished trials, by seed
    is_default: bool = False
    is_pruned: bool = False

    @property
    def name(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.settings.items())

    def get_metric_values(self, metric: str) -> list[float]:
        return [trial[metric] for trial in self.trials.values() if trial.get(metric) is not None]

    def format_metric(self, metric: str, scale: float = 100, digits: int = 2) -> str:
        return format_mean_std(self.get_metric_values(metric), scale, digits)


@dataclass(frozen=True)
class Leaderboard:
    data: str
    candidates: list[Candidate]
    seeds: int
    validation_rows: int
    unvalidated_classes: int
    failures: dict[str, str]
    metric_name: str = "balanced_accuracy"
    time_budget: float | None = None
    refitted: Candidate | None = None  # of a finished sweep, whose winner is final

    @property
    def metric(self) -> SelectionMetric:
        return SELECTION_METRICS[self.metric_name]

    @cached_property
    def default(self) -> Candidate:
        return next(candidate for candidate in self.candidates if candidate.is_default)

    @cached_property
    def comparisons(self) -> dict[Candidate, Comparison]:
        """Of the candidates that share a seed with the default: by number of seeds, then by gain, both descending."""
        reference = self.default.trials
        comparisons = {
            candidate: comparison
            for candidate in self.candidates
            if not candidate.is_default
            and (comparison := compare_trials(candidate.trials, reference, self.metric_name))
        }
        return dict(sorted(comparisons.items(), key=lambda item: (-self._count_paired_seeds(item[0]), -item[1].gain)))

    def _count_paired_seeds(self, candidate: Candidate) -> int:
        return len(candidate.trials.keys() & self.default.trials.keys())

    @cached_property
    def best(self) -> Candidate:
        """The first of `comparisons` whose gain is significant, or else the default."""
        seed_count = min(MIN_WINNER_SEEDS, max(map(self._count_paired_seeds, self.comparisons), default=0))
        supported = (
            candidate
            for candidate, comparison in self.comparisons.items()
            if comparison.is_significant and not candidate.is_pruned
            if self._count_paired_seeds(candidate) >= seed_count
        )
        return self.refitted or next(supported, self.default)

    @property
    def challenger(self) -> Candidate | None:
        """The best candidate other than the default."""
        return self.best if self.best in self.comparisons else next(iter(self.comparisons), None)

    @property
    def finished_count(self) -> int:
        return sum(len(candidate.trials) for candidate in self.candidates)

    def rank_candidates(self) -> list[Candidate]:
        return list(dict.fromkeys([self.best, self.default, *self.comparisons, *self.candidates]))

    def format_score(self, candidate: Candidate) -> str:
        values = candidate.get_metric_values(self.metric_name)
        return self.metric.format_value(fmean(values)) if values else "–"

    def format_gain(self, candidate: Candidate) -> str:
        if (comparison := self.comparisons.get(candidate)) is None:
            return "default" if candidate.is_default else "–"
        (gain, margin), digits = (self.metric.scale * value for value in comparison), self.metric.digits
        return f"{gain:+.{digits}f}" + (f" ± {margin:.{digits}f}" if math.isfinite(margin) else "")

    def describe_changes(self, candidate: Candidate) -> str:
        """Return the settings in which `candidate` differs from the default."""
        changes = (item for item in candidate.settings.items() if item not in self.default.settings.items())
        return ", ".join(f"{name}={value}" for name, value in changes) or "default"

    def describe_choice(self) -> str:
        if (challenger := self.challenger) is None:
            return "No other candidate has been compared with the default."
        gain = f"{self.format_gain(challenger)} on {format_count(self._count_paired_seeds(challenger), 'seed')}"
        if challenger is self.best:
            return f"Its gain over the default is {gain} (95% interval of the paired difference)."
        return (
            "The default stays, since the paired test supports no other candidate. "
            f"The closest is {self.describe_changes(challenger)}, with a gain of {gain}."
        )

    def build_table(self, max_rows: int | None = None) -> Table:
        """A grid is listed whole and in its order. Under a time budget, the first `max_rows` by rank are listed."""
        metric, best = self.metric, self.best
        rows: list[list[str | Cell]] = [
            [
                *map(str, candidate.settings.values()),
                f"{len(candidate.trials)}/{self.seeds}{' pruned' * candidate.is_pruned}",
                Cell(
                    candidate.format_metric(self.metric_name, metric.scale, metric.digits),
                    strong=candidate is best and bool(best.trials),
                ),
                self.format_gain(candidate),
                *(candidate.format_metric(f"{tercile}_accuracy") for tercile in ("head", "medium", "tail")),
                candidate.format_metric("ece", scale=1, digits=3),
            ]
            for candidate in (self.rank_candidates()[:max_rows] if self.time_budget else self.candidates)
        ]
        header = [*best.settings, "Trials", metric.title, "Gain", "Head", "Medium", "Tail", "Calibration error"]
        caption = (
            "Validation rows: accuracy in %, mean ± standard deviation over seeds. "
            "The gain over the default has its 95% interval."
        )
        return Table(caption, header, rows, labels=len(best.settings))
