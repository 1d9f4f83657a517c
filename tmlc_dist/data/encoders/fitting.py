"""Fitting encoders to the values of the training rows, and checking the values of new rows against them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tmlc_dist.data.encoders.base import MIN_GROUP_COUNT, ColumnEncoder, ValueStatistics
from tmlc_dist.data.names import format_list
from tmlc_dist.errors import DataError

# A column without any known value is rejected from this many values on, or from twice as many if they are all equal.
MIN_UNKNOWN_VALUE_COUNT = 5
_SIGNIFICANCE_LEVEL = 0.01


def fit_column_encoders(
    encoders: Sequence[ColumnEncoder], batches: Iterable[tuple[np.ndarray, np.ndarray]]
) -> list[ColumnEncoder]:
    """Fit `encoders` in one pass. Each batch holds the (rows, encoders) parsed values and the rows' groups."""
    statistics = [defaultdict[Any, ValueStatistics](ValueStatistics) for _ in encoders]
    for columns, groups in batches:
        for entries, values in zip(statistics, columns.T.tolist(), strict=True):
            _update_statistics(entries, values, groups)
    return [encoder.fit(dict(entries)) for encoder, entries in zip(encoders, statistics, strict=True)]


def _update_statistics(statistics: defaultdict[Any, ValueStatistics], values: list[Any], groups: np.ndarray) -> None:
    counts = Counter(values)
    del counts[None]
    for value, count in counts.items():
        statistics[value].row_count += count
    incomplete = {value for value in counts if len(statistics[value].groups) < MIN_GROUP_COUNT}
    for row, value in enumerate(values):
        if not incomplete:
            break
        if value in incomplete:
            statistics[value].groups.add(groups[row])
            if len(statistics[value].groups) == MIN_GROUP_COUNT:
                incomplete.remove(value)


def reject_recoded_columns(
    encoders: Sequence[ColumnEncoder], batches: Iterable[np.ndarray], subject: str, allow_constant: bool = False
) -> None:
    """Raise if a column has only values that its encoder does not know, as when Yes/No is given as 1/0.

    Each batch holds the (rows, encoders) parsed values. Reading stops once every column has had a known value.
    With `allow_constant`, a column with a single distinct value passes.
    """
    unknown = {index: Counter[Any]() for index in range(len(encoders))}
    for columns in batches:
        for index, counts in list(unknown.items()):
            batch_counts = Counter(columns[:, index].tolist())
            del batch_counts[None]
            counts.update(batch_counts)
            is_plausible = encoders[index].unknown_value_rate >= 1  # every training value was unknown too
            if is_plausible or any(map(encoders[index].is_known_value, batch_counts)):
                del unknown[index]
        if not unknown:
            return
    for index, counts in unknown.items():
        encoder, is_constant = encoders[index], len(counts) == 1
        if counts.total() < MIN_UNKNOWN_VALUE_COUNT * (2 if is_constant else 1) or (is_constant and allow_constant):
            continue
        # Rows with equal values may be one entity, so only distinct values count as independent observations.
        if encoder.unknown_value_rate ** len(counts) < _SIGNIFICANCE_LEVEL:
            raise DataError(
                f"{subject}: column {encoder.column!r} has only values that the model does not know "
                f"({format_list(counts, 4)}). Its features are {format_list(encoder.feature_names or (), 4)}. "
                "Code the values as in the training data, or empty the cells to predict without this column."
            )
