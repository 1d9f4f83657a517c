"""Date and time columns: their position in each cycle, and the intervals between them. The year is never a feature."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self

import numpy as np

from tmlc_dist.data.encoders.base import Cells, ColumnEncoder
from tmlc_dist.data.spec import DateOrder, Dialect
from tmlc_dist.data.times import SECONDS_PER_DAY, convert_to_strings, infer_date_order, is_time_column, parse_times
from tmlc_dist.data.validation import RowDescriber

_FEATURES_BY_CYCLE = {
    "weekday": tuple(f"weekday={name}" for name in ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")),
    "month": tuple(f"month={number}" for number in range(1, 13)),
    "hour": ("hour", "hour_sin", "hour_cos"),
}
_MIN_DAYS_BY_CYCLE = {"weekday": 6, "month": 330}  # over a shorter span, new rows would have only unseen values
_MAX_REFERENCE_COUNT = 3
_RULE = (
    "In the value's own time zone: one-hot weekday and month; hour is fractional, and hour_sin and hour_cos have a "
    "period of 24. days_since_COLUMN is this value minus that column's, in days. A missing value gives NaN."
)


@dataclass(frozen=True)
class DateEncoder(ColumnEncoder):
    cycles: tuple[str, ...] = ()
    references: tuple[str, ...] = ()  # other date columns of the view, each of which adds an interval
    order: DateOrder | None = field(default=None, compare=False)  # describes the file, not the features
    spanned_cycles: tuple[str, ...] = field(default=(), compare=False)  # `cycles` before `widen_features`

    kind = "date"
    description = "dates, by weekday, month, hour and the intervals between them"
    spec_key = "dates"
    example_value = "2024-05-17"
    detection_priority = 4
    view_suffix = "dates"

    @classmethod
    def detect_column(cls, column: str, sample: Cells) -> Self | None:
        return cls(column) if is_time_column(sample) else None

    def inspect_column(self, batches: Iterable[Cells], dialect: Dialect) -> Self:
        """Select the cycles that the column spans."""
        encoder, low, high, has_hours, first_second = self.adapt_format(batches, dialect), np.inf, -np.inf, False, None
        for cells in batches:
            seconds = parse_times(cells, encoder.order or "dmy", strict=False).local
            if len(seconds := seconds[~np.isnan(seconds)]):
                first_second = seconds[0] if first_second is None else first_second
                low, high = min(low, seconds.min()), max(high, seconds.max())
                has_hours |= bool(((seconds - first_second) % SECONDS_PER_DAY).any())
        cycles = [cycle for cycle, days in _MIN_DAYS_BY_CYCLE.items() if high - low >= days * SECONDS_PER_DAY]
        return replace(encoder, cycles=tuple(cycles + ["hour"] * has_hours or ["weekday"]))

    def adapt_format(self, batches: Iterable[Cells], dialect: Dialect) -> Self:
        return replace(self, order=dialect.date_order or infer_date_order(batches) or self.order)

    def link_columns(self, preceding: Sequence[ColumnEncoder]) -> Self:
        """Refer to the first date column and the nearest ones. A bare time of day pairs only with another."""
        is_time_of_day = self.cycles == ("hour",)
        columns = [
            e.column for e in preceding if isinstance(e, DateEncoder) and (e.cycles == ("hour",)) == is_time_of_day
        ]
        return replace(self, references=tuple(dict.fromkeys(columns[:1] + columns[1 - _MAX_REFERENCE_COUNT :])))

    @property
    def feature_names(self) -> tuple[str, ...]:
        names = chain(*map(_FEATURES_BY_CYCLE.__getitem__, self.cycles), (f"days_since_{c}" for c in self.references))
        return tuple(f"{self.column}.{name}" for name in names)

    def parse_values(self, cells: Cells) -> np.ndarray:
        return np.array(convert_to_strings(cells).to_pylist(), object)

    def transform(self, cells: Cells, describe_row: RowDescriber = str) -> np.ndarray:
        return self.transform_in_view({self.column: (self, cells)}, describe_row)

    def transform_in_view(self, columns: Mapping[str, tuple[Any, Cells]], describe_row: RowDescriber) -> np.ndarray:
        local, utc = parse_times(columns[self.column][1], self.order, self.column, describe_row)
        days, seconds = np.divmod(np.nan_to_num(local)[:, None], SECONDS_PER_DAY)
        angles = 2 * np.pi * seconds / SECONDS_PER_DAY
        blocks = {
            "weekday": (days + 3) % 7 == np.arange(7),  # 1970-01-01 was a Thursday
            "month": days.astype(int).astype("datetime64[D]").astype("datetime64[M]").astype(int) % 12 == np.arange(12),
            "hour": np.hstack([seconds / 3600, np.sin(angles), np.cos(angles)]),
        }
        intervals = [
            (utc - parse_times(columns[c][1], columns[c][0].order, c, describe_row).utc)[:, None] / SECONDS_PER_DAY
            for c in self.references
        ]
        return np.where(np.isnan(local)[:, None], np.nan, np.hstack([blocks[c] for c in self.cycles] + intervals))

    def widen_features(self) -> Self:
        return replace(self, cycles=tuple(_FEATURES_BY_CYCLE), spanned_cycles=self.cycles)

    def narrow_features(self) -> Self:
        return replace(self, cycles=self.spanned_cycles or self.cycles, spanned_cycles=())

    def convert_features(self, features: np.ndarray, stored: ColumnEncoder) -> np.ndarray | None:
        indices = {name: index for index, name in enumerate(stored.feature_names or ())}
        is_stored = indices.keys() >= set(self.feature_names)
        return features[:, [indices[name] for name in self.feature_names]] if is_stored else None

    def describe_transform(self) -> dict[str, Any]:
        return self.describe_input() | {"features": self.feature_names, "rule": _RULE}
