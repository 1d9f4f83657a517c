"""The importance section: the accuracy lost by ablating each view, and each class's most important features."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.axes import Axes

from tmlc_dist.report import charts
from tmlc_dist.report.charts import GREY, Chart, ChartData
from tmlc_dist.report.formatting import MISSING, format_count, format_percent, format_points, join_phrases, quote_label
from tmlc_dist.report.page import Block, Section, WarningBlock, write_page
from tmlc_dist.report.run.results import Metrics, RunResults
from tmlc_dist.report.tables import Cell, Table

MAX_PLOTTED_ITEMS, MAX_LISTED_FEATURES = 15, 60  # the listed features are divided among the classes, 3 to 10 each
MAX_LISTED_CLASSES = 200
DIRECTION_NAMES = {1: "high", -1: "low", 0: MISSING}
DEFINITION = (
    "A feature's importance to a class is how much it raised the log odds of that class against the runner-up, on "
    "average over the rows that the model gave that class. It shows what the model uses, and not what causes the class."
)


def build_blocks(run: RunResults) -> list[Block]:
    views = [view for view in run.metrics.get("views", ()) if view["without"]]
    views.sort(key=lambda view: -view["without"]["loss"])
    blocks: list[Block] = []
    if views:
        blocks += [_describe_view_ablation(views), _build_view_table(views), _plot_view_losses(views)]
    if run.importance is None or not len(run.importance):
        return [*blocks, "To learn which features matter, run tmlc explain on this model."]
    source = "It is measured on a sample of the training rows. For each row's own reasons, run tmlc explain."
    return [*blocks, f"{DEFINITION} {source}", _plot_top_features(run.importance), _build_feature_table(run.importance)]


def write_explanation(
    directory: str, source: str, row_count: int, importance: pa.Table, view_means: dict[str, float], warnings: list[str]
) -> None:
    """Write the report of `tmlc explain`."""
    features: list[Block] = [*map(WarningBlock, warnings), DEFINITION]
    features += [_plot_top_features(importance), _build_feature_table(importance)] if len(importance) else []
    lines = [[name, f"{mean:.3g}"] for name, mean in sorted(view_means.items(), key=lambda pair: -pair[1])]
    caption = (
        "What each view added to the log odds of the answer, on average over the rows. The model may still do as well "
        "without a view that adds much, if the others hold the same information: tmlc evaluate measures that."
    )
    views = Table(caption, ["View", "Mean contribution"], lines)
    sections = [Section("Which features matter?", features)]
    sections += [Section("Which views are used?", [views])] if len(lines) > 1 else []
    write_page(directory, "Explanation", f"{source} · {format_count(row_count, 'row')}", sections)


def rank_features(importance: pa.Table) -> ChartData:
    """Return the top features by mean importance over the classes."""
    by_feature = _merge_text_views(importance).group_by(["view", "feature"], use_threads=False)
    totals = by_feature.aggregate([("importance", "sum")])
    class_count = len(importance["class"].unique())
    return [
        {"view": row["view"], "feature": row["feature"], "importance": row["importance_sum"] / class_count}
        for row in totals.sort_by([("importance_sum", "descending")])[:MAX_PLOTTED_ITEMS].to_pylist()
    ]


def _describe_view_ablation(views: list[Metrics]) -> str:
    def format_views(selected: list[Metrics]) -> str:
        losses = [(view["name"], abs(view["without"]["loss"])) for view in selected]
        return join_phrases([f"{quote_label(name)} ({format_points(loss)} points)" for name, loss in losses])

    needed = [view for view in views if view["without"]["loss_interval"][0] > 0]
    harmful = [view for view in views if view["without"]["loss_interval"][1] < 0]
    lines = [f"Balanced accuracy falls when the model has to do without {format_views(needed)}."] if needed else []
    lines += [f"It is higher without {format_views(harmful)}."] if harmful else []
    if inconclusive := [quote_label(view["name"]) for view in views if view not in needed and view not in harmful]:
        lines.append(
            f"These rows cannot tell whether the model needs {join_phrases(inconclusive, conjunction='or')}. "
            "A view may also add little only because the others hold the same information."
        )
    return " ".join(lines)


def _build_view_table(views: list[Metrics]) -> Table:
    rows = [
        [
            view["name"],
            format_points(view["without"]["loss"]),
            " to ".join(map(format_points, view["without"]["loss_interval"])),
            f"{view['without']['newly_wrong']:,}",
            f"{view['without']['newly_right']:,}",
            format_percent(view["present"]),
        ]
        for view in views
    ]
    header = ["View", "Points lost without it", "95% interval", "Rows that turn wrong", "Rows that turn right"]
    caption = f"The model, not retrained, on {views[0]['without']['rows']:,} test rows with one view absent."
    return Table(caption, [*header, "Rows that have it"], rows)


def _plot_view_losses(views: list[Metrics]) -> Chart:
    def draw_panel(rows: ChartData, axes: Axes) -> None:
        charts.draw_intervals(axes, rows[:MAX_PLOTTED_ITEMS], "view", "loss")
        axes.axvline(0, color=GREY, linewidth=1)
        charts.format_percent_axes(axes.xaxis)
        axes.locator_params("x", nbins=5)
        axes.set(title="Loss when a view is left out", xlabel="balanced accuracy lost")

    plot_data = [
        {"view": view["name"], "loss": view["without"]["loss"]}
        | dict(zip(("low", "high"), view["without"]["loss_interval"], strict=True))
        for view in views
    ]
    caption = "Lines are 95% intervals."
    caption += f" These are the {MAX_PLOTTED_ITEMS} largest losses." * (len(views) > MAX_PLOTTED_ITEMS)
    return charts.make_chart("view_loss", caption, draw_panel, plot_data, height=min(3.5, 1.4 + 0.35 * len(views)))


def _plot_top_features(importance: pa.Table) -> Chart:
    def draw_panel(rows: ChartData, axes: Axes) -> None:
        axes.barh(range(len(rows)), [row["importance"] for row in rows], color=charts.BLUE)
        names = [row["feature"] for row in rows]
        is_ambiguous = len(set(names)) < len(names) or all(name.isdigit() for name in names)
        charts.set_y_labels(axes, [f"{row['feature']} ({row['view']})" for row in rows] if is_ambiguous else names)
        axes.locator_params("x", nbins=4)
        axes.set(title="The most important features", xlabel="importance")

    return charts.make_chart("features", "The mean over the classes.", draw_panel, rank_features(importance))


def _merge_text_views(importance: pa.Table) -> pa.Table:
    """Merge the word and character views of each text column, so that a word is listed once."""
    names = importance["view"].unique().to_pylist()
    stems = [name.removesuffix("_words") for name in names if name.endswith("_words")]
    stems = [stem for stem in stems if f"{stem}_characters" in names]
    merged = {f"{stem}_{kind}": stem for stem in stems for kind in ("words", "characters")}
    if not merged:
        return importance
    views = pa.array([merged.get(name, name) for name in names]).take(pc.index_in(importance["view"], pa.array(names)))
    aggregations = [("importance", "sum")]
    aggregations += [(name, "max") for name in ("stability", "direction") if name in importance.column_names]
    grouped = importance.drop_columns("view").append_column("view", views)
    grouped = grouped.group_by(["class", "view", "feature"], use_threads=False).aggregate(aggregations)
    grouped = grouped.rename_columns({f"{name}_{function}": name for name, function in aggregations})
    return grouped.take(pc.sort_indices(pc.index_in(grouped["class"], importance["class"].unique())))


def _build_compact_feature_table(top_features: list[Metrics]) -> Table:
    """Return a table with one row per class, for data with many classes."""
    names: dict[str, list[str]] = {}
    for row in top_features:
        name = f"{row['feature']} ({row['view']})" if row["feature"].isdigit() else row["feature"]
        names.setdefault(str(row["class"]), []).append(name + " (low)" * (row.get("direction") == -1))
    rows = [[label, ", ".join(features)] for label, features in list(names.items())[:MAX_LISTED_CLASSES]]
    subject = f"the first {MAX_LISTED_CLASSES} classes" if len(names) > MAX_LISTED_CLASSES else "each class"
    caption = f"The most important features of {subject}, from importance.csv"
    return Table(caption, ["Class", "Features"], rows, labels=2, folded=True)


def _build_feature_table(importance: pa.Table) -> Table:
    importance = _merge_text_views(importance).filter(pc.field("importance") > 0)
    classes = pc.index_in(importance["class"], importance["class"].unique()).to_numpy()
    order = np.lexsort((-importance["importance"].to_numpy(), classes))
    rank = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    if classes.max(initial=0) >= MAX_LISTED_FEATURES // 3:
        return _build_compact_feature_table(importance.take(order[rank < 5]).to_pylist())
    per_class = int(np.clip(MAX_LISTED_FEATURES // (classes.max(initial=0) + 1), 3, 10))
    has_stability = "stability" in importance.column_names and importance["stability"].null_count < len(importance)
    rows: list[list[str | Cell]] = []
    for row, position in zip(importance.take(order[rank < per_class]).to_pylist(), rank[rank < per_class], strict=True):
        name = Cell("" if position else str(row["class"]), strong=not position)
        rows.append(
            [name, row["feature"], row["view"], DIRECTION_NAMES[row.get("direction", 0)], f"{row['importance']:.3g}"]
        )
        if has_stability:
            rows[-1].append(MISSING if row["stability"] is None else f"{row['stability']:.2f}")
    caption = f"Up to {per_class} of each class's most important features, from importance.csv."
    caption += (
        " Stability is the share of the folds' models that also rank the feature near the top for that class. "
        "The folds share most of their rows, so even 1.00 does not rule out chance." * has_stability
    )
    return Table(
        caption,
        ["Class", "Feature", "View", "Values that favour it", "Importance", *["Stability"] * has_stability],
        rows,
        labels=4,
    )
