"""The per-class section. Above MAX_LABELLED_CLASSES, classes are summarized as head, medium and tail."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from tmlc_dist.report import charts, formatting
from tmlc_dist.report.charts import BLUE, GREEN, ORANGE, RED, Chart, ChartData
from tmlc_dist.report.formatting import MISSING, format_count, format_percent, join_phrases, quote_label
from tmlc_dist.report.page import Block, Tiles
from tmlc_dist.report.run.accuracy import build_tile
from tmlc_dist.report.run.results import Metrics, RunResults
from tmlc_dist.report.tables import Cell, Table

MAX_LABELLED_CLASSES, MAX_LISTED_CONFUSIONS, MIN_RELIABLE_ROWS = 20, 15, 10
MAX_LABELLED_CURVES, MAX_CURVES = 6, 200


def build_blocks(run: RunResults) -> list[Block]:
    metrics = run.metrics
    recalls = run.fitted_baseline["recalls"] if run.fitted_baseline else [None] * len(metrics["classes"])
    classes = [item | {"baseline": recall} for item, recall in zip(metrics["classes"], recalls, strict=True)]
    classes.sort(key=lambda item: -item["training_rows"])
    tested = [item for item in classes if item["rows"]]
    curves, confusions = _plot_precision_recall(tested), metrics["confusions"]
    summary = _describe_weakest_classes(classes, metrics)
    if len(classes) <= MAX_LABELLED_CLASSES:
        matrix = _build_confusion_matrix(classes, confusions)
        return [*summary, _build_class_table(classes), _plot_recall_by_class(tested), curves, matrix]
    tables = [*_build_confusion_list(classes, confusions), _build_class_table(classes, folded=True)]
    return [_build_tercile_tiles(metrics), *summary, _plot_recall_by_size(tested), curves, *tables]


def _build_tercile_tiles(metrics: Metrics) -> Tiles:
    tiles = []
    for name, group in metrics["groups"].items():
        if group["accuracy"] is not None:
            sizes = [item["training_rows"] for item in metrics["classes"] if item["group"] == name]
            span = format_count(max(sizes), "training row")
            span = span if min(sizes) == max(sizes) else f"{min(sizes):,} to {span}"
            title = f"recall in the {name}: {len(sizes):,} classes of {span}"
            tiles.append(build_tile(metrics, f"{name}_accuracy", title))
    return Tiles(tiles)


def _describe_weakest_classes(classes: list[Metrics], metrics: Metrics) -> list[str]:
    tested = [item for item in classes if item["rows"]]
    # Sorting by the upper bound ranks a class with many errors before one with a single wrong row.
    weak = [item for item in tested if item["recall_interval"][1] < metrics["balanced_accuracy"]]
    weak.sort(key=lambda item: item["recall_interval"][1])
    descriptions = [
        f"{quote_label(item['label'])} ({item['rows'] - item['errors']:,} of {item['rows']:,} right)" for item in weak
    ]
    if descriptions:
        lines = [f"Recall is clearly below the average for {join_phrases(descriptions, 5)}."]
    else:
        lines = ["No class is clearly below the average." if metrics["errors"] else "Every test row is right."]
    if zero_recall := [quote_label(item["label"]) for item in tested if not item["recall"]]:
        lines.append(f"No test row of {join_phrases(zero_recall)} was recognised.")
    if low_support := [quote_label(item["label"]) for item in tested if item["rows"] < MIN_RELIABLE_ROWS]:
        subject = join_phrases(low_support) if len(low_support) <= 3 else format_count(len(low_support), "class")
        lines.append(f"Recall is rough for {subject}, with fewer than {MIN_RELIABLE_ROWS} test rows.")
    if untested := [quote_label(item["label"]) for item in classes if not item["rows"]]:
        lines.append(f"There is no test row of {join_phrases(untested)}, which every average leaves out.")
    return [" ".join(lines)]


def _build_class_table(classes: list[Metrics], folded: bool = False) -> Table:
    def format_fraction(count: int, total: int) -> str:
        return f"{count:,} of {total:,}" if total else MISSING

    def build_cells(item: Metrics) -> dict[str, str | Cell]:
        return {
            "Class": str(item["label"]),
            "Recall": Cell(format_percent(item["recall"]), shade=item["recall"] or 0),
            "95% interval": formatting.format_interval(item["recall_interval"]),
            "Test rows right": format_fraction(item["rows"] - item["errors"], item["rows"]),
            "Baseline's recall": format_percent(item["baseline"]),
            "Precision": format_percent(item["precision"]),
            "Average precision": formatting.format_number(item["average_precision"]),
            "Wrong when answered": format_fraction(item["answered_errors"], item["answered_rows"]),
            "Training rows": f"{item['training_rows']:,}",
        }

    rows = [build_cells(item) for item in classes]
    header = [name for name in rows[0] if any(row[name] != MISSING for row in rows)]
    if all(item["answered_rows"] == item["rows"] for item in classes):
        header.remove("Wrong when answered")  # redundant with the recall
    caption = "Recall is the share of a class's rows that are found, and precision the share of its predictions that"
    caption = "Every class, from the largest" if folded else f"{caption} are right."
    return Table(caption, header, [[row[name] for name in header] for row in rows], folded=folded)


def _build_recall_data(tested: list[Metrics]) -> ChartData:
    return [
        {"class": item["label"], "third": item["group"], "training_rows": item["training_rows"], "rows": item["rows"]}
        | {"recall": item["recall"], "low": item["recall_interval"][0], "high": item["recall_interval"][1]}
        | {"baseline_recall": item["baseline"]}
        for item in tested
    ]


def _plot_recall_by_class(tested: list[Metrics]) -> Chart:
    def draw_panel(rows: ChartData, axes: Axes) -> None:
        charts.draw_intervals(axes, rows, "class", "recall", "model")
        if rows[0]["baseline_recall"] is not None:
            recalls = [row["baseline_recall"] for row in rows]
            axes.plot(recalls, range(len(rows)), "x", color=ORANGE, markersize=6, label="logistic baseline")
            charts.add_bottom_legend(axes, 2)
        charts.format_percent_axes(axes.xaxis)
        axes.set(title="Recall of each class", xlabel="recall", xlim=(-0.03, 1.03))

    caption = "Lines are 95% intervals. The largest class is at the top."
    return charts.make_chart("recall", caption, draw_panel, _build_recall_data(tested), max(3.9, len(tested) / 4))


def _plot_recall_by_size(tested: list[Metrics]) -> Chart:
    def draw_panel(rows: ChartData, axes: Axes) -> None:
        for tercile, colour in (("head", BLUE), ("medium", GREEN), ("tail", RED)):
            tercile_rows = [row for row in rows if row["third"] == tercile]
            sizes = [max(row["training_rows"], 1) for row in tercile_rows]
            axes.plot(sizes, [row["recall"] for row in tercile_rows], "o", color=colour, alpha=0.6, label=tercile)
        charts.set_log_scale(axes, "x", max(row["training_rows"] for row in rows) or 1)
        charts.format_percent_axes(axes.yaxis)
        charts.add_bottom_legend(axes, 3)
        axes.set(title="Recall against class size", xlabel="training rows", ylabel="recall", ylim=(-0.04, 1.04))

    caption = "Each point is a class. Head, medium and tail are thirds of the classes, by their training rows."
    return charts.make_chart("recall", caption, draw_panel, _build_recall_data(tested), height=3.9)


def _plot_precision_recall(tested: list[Metrics]) -> Chart:
    data = [
        {"class": item["label"], "threshold": threshold, "predicted_rows": rows, "correct_rows": correct_count}
        | {"recall": correct_count / item["rows"], "precision": correct_count / rows}
        for item in tested
        for threshold, rows, correct_count in zip(
            *(item["curve"][key] for key in ("threshold", "predicted_rows", "correct_rows")), strict=True
        )
    ]
    plotted = [item for item in tested if any(item["curve"]["correct_rows"])]
    if len(plotted) > MAX_LABELLED_CURVES:
        plotted.sort(key=lambda item: (item["rows"] < MIN_RELIABLE_ROWS, item["average_precision"]))
    labels = [item["label"] for item in plotted]

    def draw_panel(rows: ChartData, axes: Axes) -> None:
        curves: dict[Any, list[tuple[float, float]]] = {label: [] for label in labels[:MAX_CURVES]}
        for row in rows:
            if row["correct_rows"] and row["class"] in curves:
                curves[row["class"]].append((row["recall"], row["precision"]))
        lines = list(curves.values())
        axes.add_collection(LineCollection(lines[MAX_LABELLED_CURVES:], colors="#c5ccd3", linewidths=0.7))
        names = charts.truncate_labels(labels[:MAX_LABELLED_CURVES], 14)
        for line, name, colour in zip(lines, names, charts.COLOURS, strict=False):
            axes.plot(*zip(*line, strict=True), ".-", color=colour, label=f" {name}")  # legends hide labels like "_a"
        charts.format_percent_axes(axes.xaxis, axes.yaxis)
        charts.add_bottom_legend(axes, 3)
        axes.set(title="Precision against recall", xlabel="recall", ylabel="precision")
        axes.set(xlim=(-0.03, 1.03), ylim=(-0.04, 1.04))

    caption = "Each curve follows one class as the probability needed to predict it falls."
    if len(labels) > MAX_LABELLED_CURVES:
        caption += f" In colour are the {MAX_LABELLED_CURVES} weakest,"
        caption += f" where possible of {MIN_RELIABLE_ROWS} or more test rows."
    return charts.make_chart("precision_recall", caption, draw_panel, data, height=3.9)


def _build_confusion_list(classes: list[Metrics], confusions: list[Metrics]) -> list[Table]:
    support = {item["label"]: item["rows"] for item in classes}
    pairs = [
        [str(pair["true"]), str(pair["predicted"]), f"{pair['rows']:,} of {support[pair['true']]:,}"]
        for pair in confusions[:MAX_LISTED_CONFUSIONS]
    ]
    header = ["True class", "Predicted as", "Rows"]
    return [Table("The most frequent confusions.", header, pairs, labels=2)] if pairs else []


def _build_confusion_matrix(classes: list[Metrics], confusions: list[Metrics]) -> Table:
    support = {item["label"]: item["rows"] for item in classes}
    counts = {(pair["true"], pair["predicted"]): pair["rows"] for pair in confusions}
    counts |= {(item["label"],) * 2: item["rows"] - item["errors"] for item in classes}

    def build_cell(true: Any, predicted: Any) -> Cell:
        count = counts.get((true, predicted))
        return Cell(f"{count:,}", true == predicted, count / support[true]) if count else Cell("·")

    matrix = [[Cell(str(true)), *(build_cell(true, other) for other in support)] for true in support]
    caption = "Confusions: test rows by true class (down) and predicted class (across)."
    return Table(caption, ["", *charts.truncate_labels(list(support), 20 if len(support) < 6 else 12)], matrix)
