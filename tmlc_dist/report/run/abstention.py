"""The section on confidence, abstention and calibration. It states only findings that are significant."""

from matplotlib.axes import Axes
from scipy.stats import fisher_exact

from tmlc_dist.report import charts
from tmlc_dist.report.charts import BLUE, GREY, RED, ChartData
from tmlc_dist.report.comparison import SIGNIFICANCE_LEVEL
from tmlc_dist.report.formatting import format_count, join_phrases
from tmlc_dist.report.page import Block
from tmlc_dist.report.run.results import Metrics

MAX_THRESHOLD = 0.995  # a higher threshold would be printed as "under 100%"
REVIEW_FRACTION, MIN_CALIBRATION_GAP = 0.2, 0.03
_REASON_PHRASES = {
    "no_view": "for lack of any view",
    "unfamiliar": "as unfamiliar",
    "low_confidence": "for low confidence",
}


def build_blocks(metrics: Metrics) -> list[Block]:
    blocks: list[Block] = [_describe_review_threshold(metrics), _describe_abstentions(metrics)]
    blocks.append(_describe_calibration(metrics))
    if metrics["errors"]:
        weighting = "Classes count alike" if metrics["class_frequencies"] == "equal" else "Classes count as given"
        diagonal = "Points above the diagonal are right more often than they claim. Larger points hold more rows."
        order = "Rows are answered from the most confident down."
        for name, caption, draw in (("reliability", diagonal, _draw_reliability), ("risk_coverage", order, _draw_risk)):
            blocks.append(charts.make_chart(name, f"{caption} {weighting}.", draw, metrics[name]))
    return blocks


def _describe_review_threshold(metrics: Metrics) -> str:
    row_count, error_count, curve = metrics["rows"], metrics["errors"], metrics["risk_coverage"]
    if not error_count:
        return "The test rows hold no error, so they cannot show where the model fails."
    points = [point for point in curve if point["confidence"] < MAX_THRESHOLD and point["rows"] < row_count]
    cutoff = min(points, key=lambda point: abs(1 - point["rows"] / row_count - REVIEW_FRACTION), default=None)
    # Fisher's test assumes independent rows, so also require the AUROC's interval, which accounts for groups.
    if cutoff and (metrics["error_auroc_interval"] or [0])[0] > 0.5:
        rows_above, errors_above = cutoff["rows"], cutoff["errors"]
        rows_below, errors_below = row_count - rows_above, error_count - errors_above
        table = [[errors_below, rows_below - errors_below], [errors_above, rows_above - errors_above]]
        if fisher_exact(table, alternative="greater").pvalue < SIGNIFICANCE_LEVEL / 2:
            return (
                f"Check predictions with a confidence under {cutoff['confidence']:.1%}. Of the {rows_below:,} such "
                f"test rows, {errors_below:,} are wrong ({errors_below / rows_below:.1%}), against {errors_above:,} "
                f"of the other {rows_above:,} ({errors_above / rows_above:.1%})."
            )
    errors = format_count(error_count, "error")
    return f"With {errors} in {row_count:,} rows, the test shows no confidence below which to be wary."


def _describe_abstentions(metrics: Metrics) -> str:
    row_count, answered = metrics["rows"], metrics["answered_rows"]
    text = f"The model answers all {row_count:,} test rows, and abstains on none."
    if answered < row_count:
        counts = {name: item["rows"] for name, item in metrics["abstentions"].items() if item["rows"]}
        reasons = [f"{count:,} " * (len(counts) > 1) + _REASON_PHRASES[name] for name, count in counts.items()]
        text = (
            f"The model abstains on {row_count - answered:,} of the {row_count:,} test rows, {join_phrases(reasons)}. "
            f"It would have got {metrics['errors'] - metrics['answered_errors']:,} of them wrong."
        )
        text += f" Of the {answered:,} that it answers, it gets {metrics['answered_errors']:,} wrong." * bool(answered)
    if metrics["unknown_label_rows"]:
        subject = format_count(metrics["unknown_label_rows"], "further row")
        text += f" Of {subject} of classes that it never saw, it abstains on {metrics['unknown_label_abstained']:,}."
    return text


def _describe_calibration(metrics: Metrics) -> str:
    bins, (low, high) = metrics["reliability"], metrics["ece_interval"]
    confidence, accuracy = (sum(item["weight"] * item[key] for item in bins) for key in ("confidence", "accuracy"))
    text = (
        f"Over the classes, confidence averages {confidence:.1%} where {accuracy:.1%} are right. The calibration "
        f"error is {metrics['ece']:.3f} (95% interval: {low:.3f} to {high:.3f}), and 0 would be perfect."
    )
    if low > 0 and abs(confidence - accuracy) >= MIN_CALIBRATION_GAP:
        text += f" Confidence {'overstates' if confidence > accuracy else 'understates'} the chance of being right."
    return text


def _draw_reliability(bins: ChartData, axes: Axes) -> None:
    confidence, accuracy, row_counts = ([item[name] for item in bins] for name in ("confidence", "accuracy", "rows"))
    axes.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1)
    marker_sizes = [12 + 160 * count / max(row_counts) for count in row_counts]
    axes.scatter(confidence, accuracy, marker_sizes, BLUE, alpha=0.8, clip_on=False)
    charts.format_percent_axes(axes.xaxis, axes.yaxis)
    axes.set(title="Reliability", xlabel="confidence", ylabel="rows right")


def _draw_risk(curve: ChartData, axes: Axes) -> None:
    coverage, risk = ([point[name] for point in curve] for name in ("coverage", "risk"))
    axes.plot(coverage, risk, ".-", color=RED, clip_on=False)
    charts.format_percent_axes(axes.xaxis, axes.yaxis)
    axes.set(title="Errors as more rows are answered", xlabel="rows answered", ylabel="answers wrong")
    axes.set(xlim=(0, 1), ylim=(0, max(0.05, 1.1 * max(risk))))
