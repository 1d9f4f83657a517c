"""Detection of numeric columns that leak the label through bookkeeping: row counters and per-class weights."""

import math

import numpy as np

from tmlc_dist.data.annotated_table import AnnotatedTable
from tmlc_dist.data.formats.cells import to_numeric_array
from tmlc_dist.data.formats.table import ColumnBatch, Table
from tmlc_dist.data.infer.ids import MIN_EVIDENCE_ROWS, select_outer_columns
from tmlc_dist.data.infer.labels import encode_row_labels
from tmlc_dist.data.names import format_list
from tmlc_dist.errors import DataError

_OUTER_COLUMN_COUNT = 500  # columns searched at each end of a table
_BATCH_ROWS = 1024
# A measurement has no repeated value with probability exp(-expected collisions), so this bounds false positives.
_MIN_EXPECTED_COLLISIONS = 12
_MAX_COUNTER_COUNT = 3  # a table with more such columns holds rank-transformed features


def exclude_leaking_columns(annotated: AnnotatedTable, label_table: AnnotatedTable) -> None:
    """Exclude the row counters and class weights of `annotated`, unless they are requested or are its only columns."""
    table, unassigned = annotated.table, annotated.get_unassigned_columns()
    columns = [
        column
        for column in select_outer_columns(unassigned, _OUTER_COLUMN_COUNT)
        if table.kinds[column] == "number"
        and column not in annotated.requested_features
        and column not in table.untyped_columns
    ]
    if not columns or table.n_rows < MIN_EVIDENCE_ROWS or annotated.spec.ignore is not None:
        return
    classes = encode_row_labels(annotated, label_table)
    counter_candidates, weights = _screen_columns(table, columns, classes)
    counters = _find_row_counters(table, counter_candidates, classes)
    if len({*counters, *weights}) == len(unassigned):
        return
    for leaking, reason in ((counters, "it numbers the rows"), (weights, "it has one value per class, like a weight")):
        if leaking and not table.has_names:  # excluding a position would not carry over to prediction
            raise DataError(
                f"{table.name}: column {leaking[0]} can leak the label, because {reason}. Pass --ignore {leaking[0]} "
                "in training and prediction, or name the column in --view to keep it."
            )
        if annotated.exclude_columns(leaking):
            annotated.notes.append(f"Left out {format_list(leaking)}: {reason}. Name a column in --view to keep it.")


def _stack_columns(table: Table, batch: ColumnBatch, columns: list[str], start: int = 0) -> np.ndarray:
    """Return `columns` of the batch that begins at row `start` as a float64 matrix of shape (columns, rows)."""
    arrays = [to_numeric_array(batch[name], name, lambda row: table.describe_row(start + row)) for name in columns]
    return np.array(arrays, np.float64)


def _screen_columns(table: Table, columns: list[str], classes: np.ndarray) -> tuple[list[str], list[str]]:
    """Return the columns whose first batch could belong to a row counter, and the columns that are class weights.

    A weight is positive and constant within each class, and is either fractional or never larger for a larger class.
    A 0/1 marker fails the first test. Reading stops once no column can be a weight, usually after one batch.
    """
    class_sizes = np.bincount(classes[classes >= 0])
    names, start, counter_candidates = np.array(columns, object), 0, []
    if not 1 < len(class_sizes) <= class_sizes.sum() / 2:
        classes, class_sizes = np.zeros_like(classes), np.array([len(classes)])
    lower, upper = np.full((2, len(columns), len(class_sizes)), np.nan)
    missing_counts = np.zeros(len(columns))
    for batch in table.read_batches(columns, 0, table.n_rows, _BATCH_ROWS):
        values = _stack_columns(table, batch, names.tolist(), start)
        codes = classes[start : start + values.shape[1]]
        if start == 0:
            is_integer = np.isfinite(values).all(axis=1) & (values == np.round(values)).all(axis=1)
            counter_candidates = [names[i] for i in np.flatnonzero(is_integer) if _is_distinct(values[i], codes)]
        start += len(codes)
        for code in np.unique(codes[codes >= 0]):
            class_values = values[:, codes == code]
            lower[:, code] = np.fmin(lower[:, code], np.fmin.reduce(class_values, axis=1))
            upper[:, code] = np.fmax(upper[:, code], np.fmax.reduce(class_values, axis=1))
        missing_counts += np.isnan(values[:, codes >= 0]).sum(axis=1)
        keep = ~((lower < upper) | (lower <= 0)).any(axis=1) & (2 * missing_counts <= start)
        names, lower, upper, missing_counts = names[keep], lower[keep], upper[keep], missing_counts[keep]
        if not len(names):
            break
    weights = [name for name, values in zip(names, lower, strict=True) if _are_class_weights(values, class_sizes)]
    return counter_candidates, weights


def _are_class_weights(values: np.ndarray, class_sizes: np.ndarray) -> bool:
    values, class_sizes = values[np.isfinite(values)], class_sizes[np.isfinite(values)]
    steps = np.diff(values[np.lexsort((-values, class_sizes))])
    return bool(steps.any() and ((values % 1).any() or (steps <= 0).all()))


def _is_distinct(values: np.ndarray, classes: np.ndarray) -> bool:
    """Whether no value occurs twice within a class."""
    order = np.lexsort((values, classes))
    return bool(((np.diff(values[order]) != 0) | (np.diff(classes[order]) != 0)).all())


def _count_avoided_collisions(values: np.ndarray) -> float:
    """Return 0 if an integer repeats, or else the equal pairs expected of as many uniform draws from their range."""
    steps = np.diff(np.sort(values))
    if not len(steps) or not np.isfinite(steps).all() or not steps.all() or (steps % 1).any() or steps.sum() > 2**53:
        return 0
    value_count = steps.sum() / np.gcd.reduce(steps.astype(np.int64)) + 1
    return float(len(values) * len(steps) / (2 * value_count))


def _find_row_counters(table: Table, columns: list[str], classes: np.ndarray) -> list[str]:
    """Return the columns of integers that are distinct although their range is too dense for that to be chance.

    This also holds for a counter that was shuffled, subsampled or has a stride, and for one that restarts in each
    class. The latter leaks only if the classes differ in size.
    """
    if not columns:
        return []
    batches = table.read_batches(columns, 0, table.n_rows, 64 * _BATCH_ROWS)
    matrix = np.hstack([_stack_columns(table, batch, columns) for batch in batches])
    class_sizes = np.bincount(classes + 1)
    class_rows = np.split(np.argsort(classes, kind="stable"), class_sizes.cumsum()[:-1])[1:]
    threshold = _MIN_EXPECTED_COLLISIONS + math.log(len(columns))

    def is_counter(values: np.ndarray) -> bool:
        if _count_avoided_collisions(values) >= threshold:
            return True
        can_restart = len(set(class_sizes[1:])) > 1 and _is_distinct(values, classes)
        return can_restart and sum(_count_avoided_collisions(values[rows]) for rows in class_rows) >= threshold

    counters = [column for column, values in zip(columns, matrix, strict=True) if is_counter(values)]
    return counters if len(counters) <= _MAX_COUNTER_COUNT else []
