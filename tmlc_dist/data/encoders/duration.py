"""Duration columns, in seconds."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmlc_dist.data.encoders.base import Cells, ColumnEncoder, factorize_cells, list_sample_texts
from tmlc_dist.data.validation import RowDescriber
from tmlc_dist.data.values import NUMERIC_MISSING_TOKENS
from tmlc_dist.errors import DataError

_SECONDS_BY_UNIT = {
    **dict.fromkeys(("w", "wk", "wks", "week", "weeks"), 604_800.0),
    **dict.fromkeys(("d", "day", "days"), 86_400.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    "ms": 1e-3,
}
_NUMBER = r"\d{1,15}(?:\.\d+)?"
_TERM = re.compile(rf"({_NUMBER}) ?([a-z]+)")
# "1 day, 2:25:00" (Python), "-1 days +23:00:00" (pandas), "P1DT2H25M" (ISO 8601, without months) and "2h 25min".
_DURATION = re.compile(
    rf"(-?)(?:p(?![^t]*m)t?)?((?:{_NUMBER} ?[a-z]++,? ?)*)(?:\+?(\d{{1,9}}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?)?"
)
# A time of day, or one letter that can be another unit or a code, as in "5 m" or "12d".
_AMBIGUOUS = re.compile(rf"([01]?\d|2[0-3]):.*|{_NUMBER} ?[a-z]")


@dataclass(frozen=True)
class DurationEncoder(ColumnEncoder):
    kind = "duration"
    description = "durations, in seconds"
    spec_key = "durations"
    example_value = "PT1H"
    detection_priority = 5

    @classmethod
    def detect_column(cls, column: str, sample: Cells) -> Self | None:
        if _is_typed(sample):
            return cls(column)
        texts = list_sample_texts(sample)
        durations = [text for text in texts if _parse_duration(text) is not None]
        is_certain = not all(_AMBIGUOUS.fullmatch(text.lower()) for text in durations)
        return cls(column) if is_certain and len(durations) > 0.9 * len(texts) else None

    def parse_values(self, cells: Cells) -> np.ndarray:
        seconds = self.transform(cells)[:, 0]
        return np.where(np.isnan(seconds), None, seconds)  # type: ignore[call-overload,no-any-return]

    def transform(self, cells: Cells, describe_row: RowDescriber = str) -> np.ndarray:
        """A plain number is in seconds."""
        if _is_typed(cells):
            counts = cells.cast(pa.int64()).cast(pa.float64(), safe=False).fill_null(np.nan)
            return np.from_dlpack(pc.divide(counts, {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}[cells.type.unit]))[
                :, None
            ]
        values, codes = factorize_cells(cells, NUMERIC_MISSING_TOKENS)
        texts = (f"{v}s" if isinstance(v, str) and re.fullmatch(f"-?{_NUMBER}", v) else v for v in values)
        seconds = [
            np.nan if text is None else _parse_duration(text) if isinstance(text, str) else text for text in texts
        ]
        if None in seconds:
            index = seconds.index(None)
            raise DataError(
                f"{describe_row(int((codes == index).argmax()))}, column {self.column!r}: {values[index][:60]!r} is "
                "not a duration. Write it as seconds, as H:MM:SS or as PT2H30M, or empty it."
            )
        return np.array(seconds, np.float64)[codes, None]

    def describe_input(self) -> dict[str, Any]:
        return super().describe_input() | {"unit": "s"}


def _is_typed(cells: Cells) -> bool:
    return isinstance(cells, pa.Array) and bool(pa.types.is_duration(cells.type))


def _parse_duration(text: str) -> float | None:
    if len(text) > 60 or not (match := _DURATION.fullmatch(text.lower())) or not (match[2] or match[3]):
        return None
    terms = [(float(number), unit.removesuffix("t")) for number, unit in _TERM.findall(match[2])]
    if not all(unit in _SECONDS_BY_UNIT for _, unit in terms):
        return None
    total, sign = sum(number * _SECONDS_BY_UNIT[unit] for number, unit in terms), -1 if match[1] else 1
    clock = sum(float(part or 0) * factor for part, factor in zip(match.groups()[2:], (3600, 60, 1), strict=True))
    return sign * total + clock if terms else sign * clock  # after negative days, the clock counts forwards
