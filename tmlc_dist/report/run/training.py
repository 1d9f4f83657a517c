"""The training section: class sizes before and after balancing, and the learning curve."""

import numpy as np
from matplotlib.axes import Axes

from tmlc_dist.report import charts
from tmlc_dist.report.charts import BLUE, ChartData
from tmlc_dist.report.page import Block
from tmlc_dist.report.run.results import Metrics

PHASE_NAMES = {
    1: "views, real rows",
    2: "views, balanced",
    3: "joint network",
    4: "trial of pseudo-rows",
    5: "joint network, all rows",
}


def build_blocks(summary: Metrics) -> list[Block]:
    counts = [
        {"class": label, "real_rows": real, "pseudo_rows": pseudo}
        for label, real, pseudo in zip(summary["classes"], summary["rows"], summary["pseudo_rows"], strict=True)
    ]
    counts.sort(key=lambda row: -row["real_rows"])
    balancing = "Pseudo-rows fill the rare classes." if any(summary["pseudo_rows"]) else "No pseudo-rows were made."
    blocks: list[Block] = [charts.make_chart("class_sizes", balancing, _draw_class_sizes, counts, height=3.9)]
    if summary["history"]:
        caption = "Measured on a sample of each phase's training rows, so the phases' losses do not compare."
        blocks.append(
            charts.make_chart("learning_curve", caption, _draw_learning_curve, summary["history"], height=3.9)
        )
    return blocks


def _draw_class_sizes(rows: ChartData, axes: Axes) -> None:
    real, pseudo = (np.array([row[name] for row in rows]) for name in ("real_rows", "pseudo_rows"))
    balanced = real + pseudo
    if pseudo.any():
        charts.draw_bars(axes, balanced, "#bfdcec", "pseudo-rows")
    charts.draw_bars(axes, real, BLUE, "real rows")
    axes.set(title="Class sizes", ylabel="training rows", ylim=(0, 1.22 * balanced.max()))
    if real.max() > 100 * max(real.min(), 1):
        charts.set_log_scale(axes, "y", 4 * balanced.max())
    if len(real) <= charts.MAX_LABELLED_TICKS:
        charts.set_x_labels(axes, [row["class"] for row in rows])
    else:
        axes.set_xlabel("classes, from the largest")
    if pseudo.any():
        axes.legend(loc="upper right", ncols=2, reverse=True)


def _draw_learning_curve(history: ChartData, axes: Axes) -> None:
    epoch_offset = 0
    for (phase, name), colour in zip(PHASE_NAMES.items(), charts.COLOURS, strict=False):
        if points := [point for point in history if point["phase"] == phase]:
            epochs, losses = [epoch_offset + point["epoch"] for point in points], [point["loss"] for point in points]
            axes.plot(epochs, losses, ".-", color=colour, label=f"{phase}: {name}", clip_on=False)
            epoch_offset = epochs[-1]
    axes.set(title="Learning curve", xlabel="epoch", ylabel="loss", xlim=(0, epoch_offset + 1))
    axes.set_ylim(bottom=0)
    axes.ticklabel_format(axis="y", scilimits=(-3, 4))
    axes.locator_params("x", integer=True)
    charts.add_bottom_legend(axes, 2)
