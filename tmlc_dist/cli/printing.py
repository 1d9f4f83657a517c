"""Terminal output of metrics. Each line states what it averages over."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

log = logging.getLogger(__name__)
type Metrics = Mapping[str, Any]
MAX_PRINTED_CLASSES, WORST_CLASS_COUNT = 30, 5  # above the first, only the worst classes are listed
MAX_PRINTED_VIEWS = 12
WIDE_INTERVAL, MAX_ROWS_FOR_FOLDS = 0.05, 10_000
_REASON_PHRASES = {"no_view": "with no view", "unfamiliar": "as unfamiliar", "low_confidence": "for low confidence"}


def print_metrics(metrics: Metrics) -> None:
    if metrics["rows"]:
        _print_summary(metrics)
        if len(metrics["classes"]) >= 6:  # at least two per tercile
            _print_terciles(metrics)
        _print_classes(metrics)
        _print_views(metrics["views"])
        print_imputed_count(metrics.get("filled_cells_by_feature", {}))
    elif not metrics.get("unknown_label_rows"):
        print("No rows were held out, so there is no accuracy to report.")
    _print_omissions(metrics)
    log_warnings(metrics["warnings"])


def suggest_folds(metrics: Metrics, row_count: int) -> None:
    low, high = metrics["balanced_accuracy_interval"] or (0, 1)
    if high - low > WIDE_INTERVAL and not metrics.get("time") and row_count <= MAX_ROWS_FOR_FOLDS:
        print(
            f"Only {metrics['rows']:,} of {row_count:,} rows were tested. --folds 5 tests all, for a narrower interval."
        )


def print_imputed_count(counts: dict[str, int]) -> None:
    from tmlc_dist.ensemble.replaced_cells import format_replaced_counts  # imports torch

    if counts:
        print(format_replaced_counts(counts))


def log_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        log.warning(f"Warning: {warning}")


def format_abstentions(reasons: Mapping[str, int]) -> str:
    details = ", ".join(f"{reasons[name]:,} {phrase}" for name, phrase in _REASON_PHRASES.items() if reasons.get(name))
    return f"{sum(reasons.values()):,} abstain{f' ({details})' if details else ''}"


def _format_rate(metrics: Metrics, name: str, format_spec: str = ".1%") -> str:
    if metrics[name] is None:
        return "undefined"
    low, high = metrics[f"{name}_interval"]
    return f"{metrics[name]:{format_spec}} ({low:{format_spec}} to {high:{format_spec}})"


def _print_summary(metrics: Metrics) -> None:
    row_count, group_count = metrics["rows"], metrics["independent_groups"]
    scope = f"{row_count:,} rows{f' in {group_count:,} groups' if group_count < row_count else ''}"
    scope += f", each scored out of fold ({metrics['folds']} folds)" if metrics["folds"] else ""
    low, high = metrics["balanced_accuracy_interval"]
    if time_column := metrics.get("time"):
        print(
            f"The test rows are the latest by {time_column}, scored by a model of earlier rows. "
            "The saved model was then refitted on all rows."
        )
    print(f"Balanced accuracy {metrics['balanced_accuracy']:.2%} on {scope}; 95% interval {low:.1%} to {high:.1%}")
    print_table(
        ["", "every class alike", "every row alike"],
        [
            [title, _format_rate(metrics, f"balanced_{name}"), _format_rate(metrics, name)]
            for title, name in (
                ("right", "accuracy"),
                ("answered", "coverage"),
                ("right when answered", "answered_accuracy"),
            )
        ],
    )
    if "macro_f1" in metrics:  # absent when --resume reprints the metrics of a run from version 0.2
        print(f"Macro F1 {_format_rate(metrics, 'macro_f1')}")
    has_prior = metrics["class_frequencies"] == "given"
    weighting = "classes weighted by the given frequencies" if has_prior else "every class alike"
    if has_prior and metrics["answered_rows"]:
        low, high = metrics["answered_accuracy_interval"]
        print(
            f"Wrong when answered {1 - metrics['answered_accuracy']:.1%} ({1 - high:.1%} to {1 - low:.1%}) on these "
            f"rows, or {metrics['answered_errors']:,} of {metrics['answered_rows']:,}; "
            f"{_format_rate(metrics, 'answered_error')} with {weighting}"
        )
    print(f"Calibration error {_format_rate(metrics, 'ece', '.3f')}, with {weighting}")
    print(
        f"Of these rows, {format_abstentions({name: item['rows'] for name, item in metrics['abstentions'].items()})}."
    )
    if sets := metrics["candidates"]:
        print(
            f"The {sets['target']:.0%} candidate sets hold the truth for {_format_rate(sets, 'covered')} and have "
            f"{sets['size']:.2f} classes, with every class alike; the worst class has {sets['worst_covered']:.1%}."
        )


def _print_terciles(metrics: Metrics) -> None:
    rows = [
        [name, f"{tercile['classes']:,}", _format_rate(metrics, f"{name}_accuracy")]
        + ["undefined" if tercile[key] is None else f"{tercile[key]:.1%}" for key in ("coverage", "answered_accuracy")]
        for name, tercile in metrics["groups"].items()
    ]
    print_table(["every class alike", "classes", "right", "answered", "right when answered"], rows)


def _print_classes(metrics: Metrics) -> None:
    classes = [item for item in metrics["classes"] if item["rows"] or item["predicted_rows"]]
    if len(metrics["classes"]) <= MAX_PRINTED_CLASSES:
        _print_class_table("class", classes)
        return

    # Adding 1 to the denominators ranks 3 errors in 3 rows before 1 in 1.
    error_rates = [item["answered_errors"] / (item["answered_rows"] + 1) for item in classes]
    false_discovery_rates = [1 - (_count_correct(item) + 1) / (item["predicted_rows"] + 1) for item in classes]
    for title, rates in (("most wrong when answered", error_rates), ("lowest precision", false_discovery_rates)):
        ranked = sorted(zip(rates, classes, strict=True), key=lambda pair: -pair[0])
        _print_class_table(title, [item for rate, item in ranked[:WORST_CLASS_COUNT] if rate])
    print("Every class's recall and precision are in a run's report.html and metrics.json, and in evaluate --json.")


def _print_class_table(title: str, classes: list[Metrics]) -> None:
    rows = [
        [
            format_label(item["label"]),
            f"{item['rows']:,}",
            _format_rate(item, "recall"),
            _format_fraction(_count_correct(item), item["predicted_rows"]),
            _format_fraction(item["answered_errors"], item["answered_rows"]),
            *([] if item["covered_rows"] is None else [_format_fraction(item["covered_rows"], item["rows"])]),
        ]
        for item in classes
    ]
    if rows:
        print_table([title, "rows", "recall", "precision", "wrong when answered", "in the set"][: len(rows[0])], rows)


def _count_correct(class_metrics: Metrics) -> int:
    return int(class_metrics["rows"] - class_metrics["errors"])


def _print_views(views: list[Metrics]) -> None:
    rows = [
        [format_label(view["name"]), _format_rate(view["without"], "loss", "+.1%")] for view in views if view["without"]
    ]
    if rows and len(rows) <= MAX_PRINTED_VIEWS:
        print_table(["without the view", "balanced accuracy lost"], rows)


def _print_omissions(metrics: Metrics) -> None:
    if untested := [item["label"] for item in metrics.get("classes", ()) if not item["rows"]]:
        print(f"Recall is undefined, and left out, for {len(untested)} class(es) with no test row: {untested[:10]}")
    if unknown := metrics.get("unknown_label_rows"):
        model = "their fold's model" if metrics["folds"] else "the model"
        print(
            f"{unknown:,} row(s) are of classes that {model} never saw, and should abstain: "
            f"{metrics['unknown_label_abstained']:,} do, or {_format_rate(metrics, 'unknown_label_abstention')}. "
            "They enter no other metric."
        )
    print_excluded_counts(metrics["left_out"])


def print_excluded_counts(counts: Mapping[str, int]) -> None:
    if calibration_count := counts.get("calibration"):
        print(f"Left out: {calibration_count:,} row(s) that the model was calibrated on.")
    if copies := counts["copies"]:
        print(f"Left out: {copies:,} row(s) that are training rows, or exact copies of them.")
    if same_group := counts["same_group"]:
        print(f"Left out: {same_group:,} row(s) of groups that were trained on. With --group none they are used.")


def _format_fraction(count: int, total: int) -> str:
    return f"{count:,} of {total:,}{f' ({count / total:.1%})' if total else ''}"


def format_label(name: object) -> str:
    return str(name) if str(name).isprintable() else repr(name)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, cells)) for cells in zip(header, *rows, strict=True)]
    for first, *rest in (header, *rows):
        print(
            f"  {first:{widths[0]}}",
            *(cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)),
            sep="   ",
        )
