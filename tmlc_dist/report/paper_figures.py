"""The paper's Figures 2 to 6, from the records of finished fits."""

import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from tmlc_dist.report import charts
from tmlc_dist.report.charts import BLUE, GREY, ORANGE, RED, Chart, truncate_label
from tmlc_dist.report.findings import FitRecords, format_trial_counts, group_records


def _build_panel_chart(
    caption: str,
    records: FitRecords,
    keys: tuple[str, ...],
    compute_data: Callable[[FitRecords], FitRecords],
    draw_panel: Callable[[FitRecords, Axes], None],
    legend: bool = True,
) -> Chart:
    """Return a chart with one panel per combination of `keys`, the last varying fastest.

    `compute_data` converts the records of one panel into the data that `draw_panel` plots.
    """

    def draw_titled_panel(title: str, data: FitRecords, axes: Axes) -> None:
        draw_panel(data, axes)
        axes.set_title(title)

    outer_groups = group_records(records, keys[0]).values()
    subsets = [subset for outer in outer_groups for subset in group_records(outer, *keys).values()]
    column_count = len(group_records(records, "dataset"))
    column_count = 3 if column_count > 2 else min(2, len(subsets))
    titles = [", ".join(truncate_label(subset[0][key], 20) for key in reversed(keys)) for subset in subsets]
    panel_data = [[{key: subset[0][key] for key in keys} | row for row in compute_data(subset)] for subset in subsets]
    panels = [partial(draw_titled_panel, *pair) for pair in zip(titles, panel_data, strict=True)]
    return Chart(caption, panels, [row for data in panel_data for row in data], columns=column_count, legend=legend)


def plot_noise_uncertainty(records: FitRecords) -> Chart:
    def compute_data(subset: FitRecords) -> FitRecords:
        return [
            {"sigma": level[0]["sigma"], "uncertainty_from": index / len(level[0]["histogram"]), "rows": int(count)}
            for level in zip(*(row["noise"] for row in subset), strict=True)
            for index, count in enumerate(np.sum([entry["histogram"] for entry in level], axis=0))
        ]

    def draw_panel(data: FitRecords, axes: Axes) -> None:
        for (sigma, bins), colour in zip(group_records(data, "sigma").items(), (GREY, BLUE, ORANGE, RED), strict=True):
            counts, edges = np.array([row["rows"] for row in bins]), np.linspace(0, 1, len(bins) + 1)
            if sigma:
                axes.stairs(counts / counts.max(), edges, color=colour, label=f"σ = {sigma:g}", linewidth=1.5)
            else:
                axes.stairs(counts / counts.max(), edges, color=colour, label="clean", fill=True, alpha=0.45)
        axes.set(xlabel="uncertainty", ylabel="density, peak at 1", yticks=[])

    caption = (
        "Uncertainty of the test rows, pooled over trials, with Gaussian noise of σ times each feature's training "
        "range on every view that is not sparse."
    )
    return _build_panel_chart(caption, records, ("name", "dataset"), compute_data, draw_panel)


def _plot_accuracy_curves(description: str, records: FitRecords, key: str, label: str) -> Chart:
    """Plot mean balanced accuracy against `key`, over the seeds that a method has at all values of `key`."""
    complete: FitRecords = []
    for subset in group_records(records, "dataset", "name").values():
        seeds = set.intersection(*({row["seed"] for row in point} for point in group_records(subset, key).values()))
        complete += [row for row in subset if row["seed"] in seeds]
    records = complete or records
    # Reverse the order, so that TMLC's variants, which come last, get the first colours.
    methods = list(group_records(records, "name"))[::-1]

    def compute_data(subset: FitRecords) -> FitRecords:
        return [
            {"name": name, key: x, "balanced_accuracy": statistics.fmean(row["balanced_accuracy"] for row in point)}
            for name, method_records in group_records(subset, "name").items()
            for x, point in sorted(group_records(method_records, key).items())
        ]

    def draw_panel(subset: FitRecords, axes: Axes) -> None:
        for name, method_records in reversed(group_records(subset, "name").items()):
            x, y = ([row[column] for row in method_records] for column in (key, "balanced_accuracy"))
            axes.plot(x, y, label=truncate_label(name, 20), **charts.get_line_style(methods.index(name)))
        charts.format_percent_axes(axes.yaxis)
        axes.set(xlabel=label, ylabel="balanced accuracy", xticks=sorted(group_records(subset, key)))

    caption = f"{description} Means of {format_trial_counts(group_records(records, 'dataset', 'method', key))}."
    return _build_panel_chart(caption, records, ("dataset",), compute_data, draw_panel)


def plot_decay_rates(records: FitRecords) -> Chart:
    description = "The training rows are thinned more as the rate grows; 0 keeps all."
    return _plot_accuracy_curves(description, records, "long_tail", "decay rate")


def plot_neighbor_counts(records: FitRecords) -> Chart:
    description = "Test accuracy by R. No result here is chosen from it."
    return _plot_accuracy_curves(description, records, "neighbors", "neighbours R")


def plot_evidence_embeddings(records: FitRecords) -> Chart:
    def compute_data(subset: FitRecords) -> FitRecords:
        embedding = subset[0].get("map", {"points": [], "classes": []})
        points = zip(embedding["points"], embedding["classes"], strict=True)
        return [{"x": x, "y": y, "class_number": k} for (x, y), k in points]

    def draw_panel(data: FitRecords, axes: Axes) -> None:
        x, y, classes = (np.array([row[name] for row in data]) for name in ("x", "y", "class_number"))
        colours = colormaps["tab10" if classes.max(initial=0) < 10 else "tab20"]
        axes.scatter(x, y, 7, colours(classes.astype(int) % colours.N), linewidths=0)
        axes.set(xticks=[], yticks=[])

    caption = "t-SNE of the joint evidence of the first trial's test rows. Colours are classes, and repeat after 20."
    return _build_panel_chart(caption, records, ("name", "dataset"), compute_data, draw_panel, legend=False)


def plot_class_counts(records: FitRecords) -> Chart:
    def compute_data(subset: FitRecords) -> FitRecords:
        counts = zip(subset[0]["training_rows"], subset[0]["test_rows"], strict=True)
        return [{"class_number": k, "training_rows": n, "test_rows": m} for k, (n, m) in enumerate(counts)]

    def draw_panel(data: FitRecords, axes: Axes) -> None:
        training, test = ([row[name] for row in data] for name in ("training_rows", "test_rows"))
        charts.draw_bars(axes, training, BLUE, "training rows")
        axes.plot(range(1, len(test) + 1), test, ".-", color=ORANGE, label="test rows")
        axes.locator_params(integer=True)
        axes.set(xlabel="classes, in the order of their labels", ylabel="rows")

    caption = "Rows per class after the split and any thinning."
    return _build_panel_chart(caption, records, ("dataset",), compute_data, draw_panel)
