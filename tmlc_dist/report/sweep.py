"""The report of a sweep: the comparison of the candidates and, after the refit, the best candidate's run report."""

from dataclasses import replace
from functools import partial
from statistics import fmean

from matplotlib.axes import Axes

from tmlc_dist.report import charts
from tmlc_dist.report.charts import BLUE, GREY, RED, Chart
from tmlc_dist.report.formatting import format_count
from tmlc_dist.report.leaderboard import Leaderboard
from tmlc_dist.report.page import Block, Section, Tiles, write_page
from tmlc_dist.report.run import build_run_sections
from tmlc_dist.report.run.accuracy import build_tile
from tmlc_dist.report.run.results import RunResults
from tmlc_dist.report.tables import Table


def write_sweep_report(directory: str, leaderboard: Leaderboard, live: bool, run: RunResults | None) -> None:
    """`run` holds the results of the refitted best candidate, or None before the refit."""
    best, candidate_count, seed_count = leaderboard.best, len(leaderboard.candidates), leaderboard.seeds
    total = "" if leaderboard.time_budget else f" of {candidate_count * seed_count}"
    tiles = [(f"{leaderboard.finished_count}{total}", "trials finished", f"{len(leaderboard.failures)} failed")]
    blocks: list[Block] = []
    if best.trials:
        remark = f"mean over {format_count(len(best.trials), 'seed')}, {leaderboard.validation_rows:,} rows each"
        tiles.append((leaderboard.format_score(best), f"{leaderboard.metric.title.lower()} in validation", remark))
    if best.trials or run:
        blocks.append(f"The {'winner' if run else 'leader'} is {best.name}. {leaderboard.describe_choice()}")
    if run and run.metrics["rows"]:
        tiles.append(
            build_tile(run.metrics, "balanced_accuracy", "balanced accuracy of the refitted winner in the test")
        )
    if class_count := leaderboard.unvalidated_classes:
        blocks.append(
            f"The choice leaves out {format_count(class_count, 'class')} too small to give a validation "
            "row, so the accuracy in the test may be much lower."
        )
    blocks.append(leaderboard.build_table())
    if not live:  # charts would take processor time from the trials
        metrics = filter(best.get_metric_values, (leaderboard.metric_name, "tail_accuracy"))
        blocks += [_plot_scores(leaderboard, metric) for metric in metrics]
    sections = [Section("Choice", [Tiles(tiles), *blocks]), *build_failure_sections(leaderboard.failures)]
    for section in build_run_sections(run) if run else ():
        sections.append(replace(section, title=f"The winner: {section.title.lower()}"))
    extent = f"in a budget of {leaderboard.time_budget:g} s" if leaderboard.time_budget else f"× {seed_count} seeds"
    subtitle = f"{leaderboard.data} · {format_count(candidate_count, 'candidate')} {extent}{' · running' * live}"
    write_page(directory, "Sweep", subtitle, sections, live)


def build_failure_sections(failures: dict[str, str]) -> list[Section]:
    table = Table("With --resume, only these run again.", ["Trial", "Cause"], list(failures.items()), labels=2)
    return [Section("Failed trials", [table])] if failures else []


def _plot_scores(leaderboard: Leaderboard, metric: str) -> Chart:
    data = [
        {"candidate": candidate.name, "seed": seed, metric: trial[metric]}
        for candidate in leaderboard.candidates
        for seed, trial in candidate.trials.items()
    ]
    caption = "Each grey point is one seed; the larger point is their mean."
    panels = [partial(_draw_scores, leaderboard, metric)]
    return Chart(caption, panels, data, f"sweep_{metric}", size=(charts.NARROW_WIDTH, 3.5))


def _draw_scores(leaderboard: Leaderboard, metric: str, axes: Axes) -> None:
    best = leaderboard.best
    candidates = leaderboard.rank_candidates() if leaderboard.time_budget else leaderboard.candidates
    scored = [(x, item) for x, item in enumerate(candidates, 1) if item.get_metric_values(metric)]
    points = [(x, value) for x, candidate in scored for value in candidate.get_metric_values(metric)]
    axes.plot([x for x, _ in points], [value for _, value in points], "o", color=GREY, alpha=0.4)
    means = [fmean(candidate.get_metric_values(metric)) for _, candidate in scored]
    axes.scatter([x for x, _ in scored], means, 60, [RED if item is best else BLUE for _, item in scored], zorder=3)
    varied = [name for name in best.settings if len({item.settings[name] for item in candidates}) > 1]
    if len(candidates) <= charts.MAX_LABELLED_TICKS and len(varied) <= 3:
        setting_names = varied or list(best.settings)
        names = [", ".join(str(item.settings[name]) for name in setting_names) for item in candidates]
        charts.set_x_labels(axes, names, 24)
        axes.set_xlabel(", ".join(setting_names))
    else:
        axes.set_xlabel("row of the table")
    if metric != "log_loss":
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, -0.01), min(high, 1.01))
        charts.format_percent_axes(axes.yaxis)
    title = leaderboard.metric.title if metric == leaderboard.metric_name else "Recall of the tail"
    axes.set(title=title, xlim=(0.5, len(candidates) + 0.5))
