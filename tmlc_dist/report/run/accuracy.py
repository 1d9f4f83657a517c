"""The accuracy section: aggregate metrics with intervals, compared with chance and a logistic baseline."""

from tmlc_dist.report.formatting import format_count, format_interval, format_percent, format_points
from tmlc_dist.report.page import Block, Tiles, WarningBlock
from tmlc_dist.report.run.results import Metrics, RunResults

WIDE_INTERVAL = 0.1  # interval width above which cross-validation is suggested


def build_blocks(run: RunResults) -> list[Block]:
    metrics, baseline = run.metrics, run.fitted_baseline
    tiles = [build_tile(metrics, "balanced_accuracy", "balanced accuracy")]
    if baseline:
        tiles.append(
            build_tile(baseline, "balanced_accuracy", f"logistic baseline{', on a sample' * _is_subsampled(baseline)}")
        )
    tiles.append(
        build_tile(
            metrics, "accuracy", f"accuracy: {metrics['rows'] - metrics['errors']:,} of {metrics['rows']:,} rows"
        )
    )
    warnings = [WarningBlock(text) for text in metrics.get("warnings", ())]
    return [
        Tiles(tiles),
        *warnings,
        _describe_balanced_accuracy(metrics),
        *_describe_baseline(run.baseline),
        *_describe_excluded_rows(metrics),
    ]


def build_tile(metrics: Metrics, key: str, name: str) -> tuple[str, str, str]:
    return format_percent(metrics[key]), name, f"95% interval: {format_interval(metrics[f'{key}_interval'])}"


def _describe_balanced_accuracy(metrics: Metrics) -> str:
    row_count, group_count, fold_count = metrics["rows"], metrics["independent_groups"], metrics.get("folds")
    chance, (low, high) = 1 / len(metrics["classes"]), metrics["balanced_accuracy_interval"]
    text = f"Balanced accuracy is the mean recall of the classes, and guessing would score {chance:.1%}. "
    if low <= chance:
        text += "These rows do not show that the model does better than that. "
    if time_column := metrics.get("time"):
        text += (
            f"It was measured on the latest {format_count(row_count, 'row')} by {time_column}, each scored by a model "
            "of earlier rows. The saved model was then refitted on all rows."
        )
    elif fold_count:
        text += f"Each of the {row_count:,} rows was scored by a model trained without it, in {fold_count} folds."
    else:
        text += f"It was measured on {format_count(row_count, 'test row')} that the model was not trained on."
    if group_count < row_count:
        text += f" They form {format_count(group_count, 'independent group')}, and the intervals count each group once."
    if high - low > WIDE_INTERVAL and not fold_count and "training" in metrics:
        text += " The interval is wide. Cross-validation (tmlc train --folds 5) would score every row, and narrow it."
    return text


def _is_subsampled(baseline: Metrics) -> bool:
    return bool(baseline["training_rows"] < baseline["all_training_rows"] or baseline["rows"] < baseline["all_rows"])


def _describe_baseline(baseline: Metrics | None) -> list[str]:
    if not baseline:
        return []
    if "skipped" in baseline:
        return [f"There is no logistic baseline: {baseline['skipped']}"]
    gain, (low, high) = baseline["gain"], baseline["gain_interval"]
    row_description = "the same rows"
    if baseline["rows"] < baseline["all_rows"]:
        row_description = (
            f"a sample of {baseline['rows']:,} test rows, where the model scores {format_percent(baseline['model'])}"
        )
    text = f"The baseline is class-balanced logistic regression, scored on {row_description}. "
    if low <= 0 <= high:
        text += f"These rows cannot tell the two apart: the model's gain is {format_points(gain)} points"
    else:
        text += f"The {'model' if gain > 0 else 'baseline'} is ahead by {format_points(abs(gain))} points"
        low, high = sorted((abs(low), abs(high)))
    text += f" (95% interval: {format_points(low)} to {format_points(high)})."
    limits = []
    if baseline["training_rows"] < baseline["all_training_rows"]:
        limits.append(
            f"learnt from {baseline['training_rows']:,} of the {baseline['all_training_rows']:,} training rows"
        )
    if baseline["dropped_columns"]:
        limits.append(f"left out the {baseline['dropped_columns']:,} rarest sparse columns")
    if not baseline["converged"]:
        limits.append("stopped before it had converged")
    if limits:
        text += f" To stay quick, the baseline {' and '.join(limits)}, so a full fit may do better."
    return [text]


def _describe_excluded_rows(metrics: Metrics) -> list[str]:
    excluded, lines = metrics.get("left_out") or {}, []
    causes = {
        "copies": "as copies of training rows",
        "same_group": "for sharing a group with training rows",
        "calibration": "as calibration rows",
    }
    if phrases := [
        f"{format_count(excluded[key], 'test row')} {cause}" for key, cause in causes.items() if excluded.get(key)
    ]:
        lines.append(f"Left out of every score: {', and '.join(phrases)}.")
    if unknown := metrics["unknown_label_rows"]:
        lines.append(f"The scores leave out {format_count(unknown, 'test row')} of classes that the model never saw.")
    return lines
