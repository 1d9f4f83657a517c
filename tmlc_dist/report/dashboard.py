"""The live page of a sweep. Its charts are inline SVG and CSS, since matplotlib is too slow to run every second."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle
from statistics import fmean
from typing import Any, Literal, NamedTuple

from tmlc_dist.members.registry import MEMBERS
from tmlc_dist.report.charts import COLOURS
from tmlc_dist.report.formatting import format_count
from tmlc_dist.report.leaderboard import Candidate, Leaderboard
from tmlc_dist.report.page import TEMPLATES

type TrialState = Literal["finished", "failed", "running", "pending", "skipped"]
MAX_CANDIDATES, MAX_CURVES, MAX_SEEDS = 40, 8, 50  # that the page lists
PLOT_WIDTH, PLOT_HEIGHT = 100, 40  # in SVG units


class TrialStatus(NamedTuple):
    seed: int
    state: TrialState
    curve: Sequence[Sequence[Any]] = ()  # points of seconds, member name and balanced accuracy
    start_index: int = -1  # in the order in which this command started its trials


@dataclass(frozen=True)
class SweepStatus:
    leaderboard: Leaderboard
    trials: list[list[TrialStatus]]  # of each of the leaderboard's candidates
    stage: Literal["Starting", "Searching", "Refitting", "Finished"]
    fraction: float
    remaining_seconds: float | None
    directory: str


def render_dashboard(status: SweepStatus) -> str:
    leaderboard = status.leaderboard
    trials = dict(zip(leaderboard.candidates, status.trials, strict=True))
    states = [trial.state for candidate_trials in status.trials for trial in candidate_trials]
    return TEMPLATES.get_template("dashboard.html").render(
        status=status,
        board=leaderboard,
        counts={state: states.count(state) for state in ("finished", "running", "failed")} | {"total": len(states)},
        time_left=_format_duration(status.remaining_seconds) if status.stage in ("Starting", "Searching") else "–",
        candidates=_build_candidate_rows(leaderboard, trials),
        curves=_build_trial_curves(leaderboard, trials),
        effects=_compute_setting_effects(leaderboard),
        colours=dict(zip(["ensemble", *MEMBERS], cycle(COLOURS), strict=False)),
        view_box=f"0 0 {PLOT_WIDTH} {PLOT_HEIGHT}",
        format_count=format_count,
    )


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def _format_points(points: Sequence[tuple[float, float]], max_x: float, low: float, high: float) -> list[str]:
    """Return "x,y" in SVG units, for axes from 0 to `max_x` and from `low` to `high`."""
    fractions = ((x / (max_x or 1), (high - y) / (high - low) if high > low else 0.5) for x, y in points)
    return [f"{PLOT_WIDTH * x:.1f},{PLOT_HEIGHT * y:.1f}" for x, y in fractions]


def _build_candidate_rows(leaderboard: Leaderboard, trials: dict[Candidate, list[TrialStatus]]) -> list[dict[str, Any]]:
    """Each row has a curve of the candidate's mean score over its first 1, 2, … seeds. All share their axes."""
    ranked = leaderboard.rank_candidates()
    running = [candidate for candidate in ranked if any(trial.state == "running" for trial in trials[candidate])]
    listed = list(dict.fromkeys([*ranked[:MAX_CANDIDATES], *running]))
    means = {
        candidate: [
            (index, total / (index + 1))
            for index, total in enumerate(accumulate(candidate.get_metric_values(leaderboard.metric_name)))
        ]
        for candidate in listed
    }
    values = [value for points in means.values() for _, value in points] or [0]
    axes = leaderboard.seeds - 1, min(values), max(values)
    return [
        {"candidate": item, "trials": trials[item][:MAX_SEEDS], "points": _format_points(means[item], *axes)}
        for item in listed
    ]


def _build_trial_curves(leaderboard: Leaderboard, trials: dict[Candidate, list[TrialStatus]]) -> list[dict[str, Any]]:
    """The curves of all running trials, and of the latest finished ones up to MAX_CURVES in all."""
    pairs = [
        (candidate, trial)
        for candidate, candidate_trials in trials.items()
        for trial in candidate_trials
        if trial.state == "running" or trial.curve
    ]
    pairs.sort(key=lambda pair: (pair[1].state != "running", -pair[1].start_index))
    running_count = sum(trial.state == "running" for _, trial in pairs)
    pairs = pairs[: max(running_count, MAX_CURVES)]
    scores = [score for _, trial in pairs for _, _, score in trial.curve] or [0]
    low, high = min(scores), max(scores)
    return [
        {
            "title": leaderboard.describe_changes(candidate),
            "trial": trial,
            "range": (low, high),
            "points": _format_points(
                [(x, y) for x, _, y in trial.curve], trial.curve[-1][0] if trial.curve else 0, low, high
            ),
            "members": [name for _, name, _ in trial.curve],
        }
        for candidate, trial in pairs
    ]


def _compute_setting_effects(leaderboard: Leaderboard) -> dict[str, list[dict[str, Any]]]:
    """For each value of each varied setting, the mean gain over the default of the candidates that have the value."""
    gains = {candidate: comparison.gain for candidate, comparison in leaderboard.comparisons.items()}
    gains[leaderboard.default], metric, effects = 0.0, leaderboard.metric, {}
    for name, default_value in leaderboard.default.settings.items():
        by_value: dict[Any, list[float]] = {}
        for candidate, gain in gains.items():
            by_value.setdefault(candidate.settings[name], []).append(gain)
        if len(by_value) > 1:
            values = sorted(by_value, key=lambda v: (1, v, "") if isinstance(v, int | float) else (0, 0, str(v)))
            effects["R (neighbors)" if name == "neighbors" else name] = [
                {"value": v, "is_default": v == default_value, "gain": fmean(by_value[v]), "count": len(by_value[v])}
                for v in values
            ]
    rows = [row for setting_rows in effects.values() for row in setting_rows]
    max_gain = max((abs(row["gain"]) for row in rows), default=0) or 1
    for row in rows:
        row |= {"text": f"{metric.scale * row['gain']:+.{metric.digits}f}", "width": 50 * abs(row["gain"]) / max_gain}
    return effects
