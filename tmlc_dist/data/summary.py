"""The text summary of how a data set was read."""

import logging

import numpy as np

from tmlc_dist.data.matrices import count_missing
from tmlc_dist.data.names import format_list
from tmlc_dist.data.source import Source
from tmlc_dist.data.values import MISSING_TOKENS, NUMERIC_MISSING_TOKENS
from tmlc_dist.errors import DataError

log = logging.getLogger(__name__)
_MAX_LISTED_CLASSES = 30


def describe_source(source: Source, brief: bool = False) -> str:
    """With `brief`, no features are read. Otherwise every row is read, which also validates it."""
    lines = [f"{source.name}: {_format_count(source.n_rows, 'row')}, {_format_count(len(source.schema), 'view')}"]
    if brief:
        views = (f"{_escape_control_characters(view.name)} ({view.width:,})" for view in source.schema)
        lines.append(f"Views: {', '.join(views)}")
    else:
        lines += _format_view_table(source)
    labelled = source.drop_unlabelled_rows()
    lines += _describe_classes(labelled, brief)
    if source.has_ids:
        lines.append(f"Ids: {format_list(source.get_ids(), 3)}{_describe_role_origin(source, 'id')}")
    else:
        lines.append("Ids: none, so rows are numbered from 0")
    if (groups := source.get_groups()) is None:
        lines.append("Groups: none (--group keeps the samples of one patient or device together)")
    else:
        lines.append(
            f"Groups: {len(set(groups.tolist())):,}{_describe_role_origin(source, 'group')}. "
            "Each stays on one side of every split (--group changes it)"
        )
    if "time" in source.roles:
        lines.append(
            f"Time: {source.roles['time']}. Rows are held out in time order, the latest first (--time changes it)"
        )
    if (test_mask := source.get_test_mask()) is not None:
        lines.append(f"Split: {(~test_mask).sum():,} training rows and {test_mask.sum():,} test rows")
    if source.ignored:
        lines.append(f"Ignored: {format_list(source.ignored, 8 if brief else 40)}")
    return "\n  ".join([*lines, *labelled.notes])


def log_source_summary(source: Source) -> None:
    """Log the brief summary, at the default-visible WARNING level if anything was inferred or excluded."""
    level = logging.WARNING if source.notes or source.ignored or "group" in source.roles else logging.INFO
    if log.isEnabledFor(level):
        log.log(level, describe_source(source, brief=True))


def _describe_role_origin(source: Source, role: str) -> str:
    return f", from {source.roles[role]}" if role in source.roles else ""


def _format_count(count: int, noun: str, plural_suffix: str = "s") -> str:
    return f"{count:,} {noun}{plural_suffix * (count != 1)}"


def _escape_control_characters(value: object) -> str:
    """Return `value` as text, with the control characters escaped for a terminal."""
    return str(value) if str(value).isprintable() else repr(str(value))


def _format_view_table(source: Source) -> list[str]:
    absent_counts, missing_counts = np.zeros((2, len(source.schema)), np.int64)
    empty_row_count = 0
    for batch in source.iter_batches():
        nan_counts, is_absent = map(np.array, zip(*map(count_missing, batch.views), strict=True))
        absent_counts += is_absent.sum(axis=1)
        missing_counts += np.where(is_absent, 0, nan_counts).sum(axis=1)
        empty_row_count += int(is_absent.all(axis=0).sum())
    names = [_escape_control_characters(view.name) for view in source.schema]
    name_width = max(4, *map(len, names))
    lines = [f"{'View':<{name_width}}  {'Width':>7}  Absent rows  Missing cells  Features"]
    for view, name, absent, missing in zip(source.schema, names, absent_counts, missing_counts, strict=True):
        if (encoder := view.dedicated_encoder) and not view.features:
            features = f"from the {encoder.describe_input()['kind']} of {encoder.column!r}"
        else:
            features = (format_list(view.features, 3) if view.features else "unnamed") + " (sparse)" * view.sparse
        lines.append(f"{name:<{name_width}}  {view.width:>7,}  {absent:>11,}  {missing:>13,}  {features}")
    return [*lines, f"Rows with no view at all: {empty_row_count:,}"] if empty_row_count else lines


def _describe_classes(source: Source, brief: bool) -> list[str]:
    if not source.has_labels:
        return ["Labels: none found (name them with --label or --label-file)"]
    try:
        labels = source.get_labels()
    except DataError as error:  # such rows can still be predicted
        source.get_ids()
        return [f"Labels: not usable for training. {error}"]
    classes, counts = np.unique(labels, return_counts=True)
    kind = "text" if labels.dtype.kind in "OU" else "integer"
    sizes = f"{counts.min():,} to {counts.max():,}" if counts.min() < counts.max() else f"{counts.max():,}"
    class_count = _format_count(len(classes), f"{kind} class", "es")
    lines = [f"Labels: {class_count} of {sizes} rows{_describe_role_origin(source, 'label')}"]
    if placeholders := [name for name in classes.tolist() if name in NUMERIC_MISSING_TOKENS - MISSING_TOKENS]:
        lines.append(f"{format_list(placeholders)} is a class here. If it means no label, pass it to --missing-label.")
    if not brief:
        entries = [
            f"{_escape_control_characters(classes[i])}: {counts[i]:,}" for i in np.argsort(-counts, kind="stable")
        ]
        if len(entries) > _MAX_LISTED_CLASSES:
            entries[_MAX_LISTED_CLASSES // 2 : -_MAX_LISTED_CLASSES // 2] = [
                f"({len(entries) - _MAX_LISTED_CLASSES:,} more)"
            ]
        lines.append("Rows per class: " + ", ".join(entries))
    return lines
