"""Parsing of dates, timestamps and times of day, as text or as Arrow's temporal types."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmlc_dist.data.formats.cells import get_column_kind
from tmlc_dist.data.spec import DateOrder
from tmlc_dist.data.validation import RowDescriber
from tmlc_dist.data.values import NUMERIC_MISSING_TOKENS
from tmlc_dist.errors import DataError

SECONDS_PER_DAY = 86_400
_MISSING_TOKENS = sorted(NUMERIC_MISSING_TOKENS | {"NaT", "0000-00-00", "0000-00-00 00:00:00"})
_CELL_PATTERN = (
    r"(?is)^(?:(?P<date>.*?)(?:[T\s\pZ,]+|$))??(?:(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d(?:[.,]\d+)?|60))?[\s\pZ]*(?:(?P<meridiem>[AP])\.?M\.?)?\s*(?:Z|UTC|GMT)?"
    r"(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_NUMERIC_DATE = re.compile(r"\d\d?([-/])\d\d?\1(\d\d|\d{4})|\d\d?\. ?\d\d?\. ?\d{4}|\d\d\.\d\d\.\d\d")  # not 1.2.10
_DECORATION = re.compile(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b|(?<=\d)(st|nd|rd|th)\b|(?<=sep)t\b")
_FORMATS_BY_ORDER = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%y %m %d",)}
_UNAMBIGUOUS_FORMATS = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%b %d %y")
_MIN_CLOCK_FRACTION = 0.95  # a majority is not enough, since ratios such as 1:20 and 1:80 partly parse as times
_ORDER_REMEDY = "Pass --date-order dmy or mdy, or write the dates as YYYY-MM-DD (in Python, pass a datetime column)."


class Times(NamedTuple):
    """float64 seconds since 1970, with NaN for a missing cell. A time of day without a date lies on 1970-01-01."""

    local: np.ndarray  # as on the clock of the cell's time zone
    utc: np.ndarray  # equal to `local` for a cell without a time zone


def is_time_column(cells: Any) -> bool:
    """Return whether `cells` have a date or time type, or most of their non-missing values parse as one."""
    if _is_temporal(cells):
        return True
    if isinstance(cells, pa.Array) and get_column_kind(cells.type) != "text":
        return False
    fields = pc.extract_regex(convert_to_strings(cells).drop_null(), _CELL_PATTERN).to_pylist()
    date_count = sum(bool(f["date"] and _list_day_numbers(f["date"], None)) for f in fields)
    clock_count = sum(bool(f["hour"] and not f["date"]) for f in fields)
    return 2 * date_count > len(fields) or date_count + clock_count > _MIN_CLOCK_FRACTION * len(fields)


def infer_date_order(batches: Iterable[Any]) -> DateOrder | None:
    """Return the order of day and month that the first decisive cell in `batches` implies, such as 17/05/2024."""
    for cells in batches:
        if _is_temporal(cells):
            break
        dates = pc.struct_field(pc.extract_regex(convert_to_strings(cells), _CELL_PATTERN), "date")
        texts = dates.drop_null().unique().to_pylist()
        if texts and not any(map(_NUMERIC_DATE.fullmatch, texts)):
            break
        for text in filter(_NUMERIC_DATE.fullmatch, texts):
            if bool(is_day_first := _list_day_numbers(text, "dmy")) != bool(_list_day_numbers(text, "mdy")):
                return "dmy" if is_day_first else "mdy"
    return None


def parse_times(
    cells: Any, order: DateOrder | None, column: str = "", describe_row: RowDescriber = str, strict: bool = True
) -> Times:
    """Parse `cells`. If `strict`, a cell that is invalid, or ambiguous without `order`, is an error; else it is NaN."""
    if _is_temporal(cells):
        return _convert_temporal(cells)
    texts = convert_to_strings(cells)
    fields = pc.extract_regex(texts, _CELL_PATTERN)

    def get_number(name: str) -> np.ndarray:
        digits = pc.replace_substring(pc.struct_field(fields, name).fill_null(""), ",", ".")
        return np.from_dlpack(pc.utf8_lpad(digits, 1, "0").cast(pa.float64()))

    def has_value(name: str, value: str) -> np.ndarray:
        return _convert_mask(pc.equal(pc.utf8_upper(pc.struct_field(fields, name).fill_null("")), value))

    dates = pc.dictionary_encode(pc.struct_field(fields, "date").fill_null(""))
    candidates = [_list_day_numbers(text, order) if text else (0,) for text in dates.dictionary.to_pylist()]
    codes: np.ndarray = np.from_dlpack(dates.indices)
    days = np.array([numbers[0] if len(numbers) == 1 else np.nan for numbers in candidates])[codes]
    if strict and np.isnan(days).any():
        row = int(np.isnan(days).argmax())
        subject = f"{describe_row(row)}, column {column!r}: {texts[row].as_py()[:60]!r}"
        if candidates[codes[row]]:
            raise DataError(f"{subject} is ambiguous, as either the day or the month may come first. {_ORDER_REMEDY}")
        raise DataError(
            f"{subject} is not a date or a time{f' in the order {order} (--date-order)' * bool(order)}. Write it as "
            "YYYY-MM-DD HH:MM:SS or empty it. For training, the column can also be left out with --ignore."
        )
    hours, is_afternoon = get_number("hour"), has_value("meridiem", "P")
    hours = np.where(is_afternoon | has_value("meridiem", "A"), hours % 12 + 12 * is_afternoon, hours)
    local = days * SECONDS_PER_DAY + hours * 3600 + get_number("minute") * 60 + get_number("second")
    local[_convert_mask(texts.is_null())] = np.nan
    offsets = get_number("zone_hour") * 3600 + get_number("zone_minute") * 60
    return Times(local, local - np.where(has_value("sign", "-"), -offsets, offsets))


def convert_to_strings(cells: Any) -> pa.Array:
    """Return `cells`, in any container, as trimmed strings with null for a missing cell."""
    if not isinstance(cells, pa.Array) or pa.types.is_nested(cells.type):
        cells = pa.array([None if cell is None else str(cell) for cell in cells], pa.string())
    texts = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    return pc.if_else(pc.is_in(texts, pa.array(_MISSING_TOKENS)), None, texts)


def _convert_mask(mask: pa.Array) -> np.ndarray:
    return np.from_dlpack(mask.cast(pa.uint8())).view(bool)


def _is_temporal(cells: Any) -> bool:
    predicates = (pa.types.is_timestamp, pa.types.is_date, pa.types.is_time)
    return isinstance(cells, pa.Array) and any(predicate(cells.type) for predicate in predicates)


def _convert_temporal(cells: pa.Array) -> Times:
    def convert_to_seconds(values: pa.Array) -> np.ndarray:
        dtype = pa.time64("us") if pa.types.is_time(values.type) else pa.timestamp("us")
        microseconds = values.cast(dtype, safe=False).cast(pa.int64()).cast(pa.float64(), safe=False)
        return np.from_dlpack(pc.divide(microseconds, 1e6).fill_null(np.nan))

    has_zone = pa.types.is_timestamp(cells.type) and cells.type.tz
    return Times(convert_to_seconds(pc.local_timestamp(cells) if has_zone else cells), convert_to_seconds(cells))


@lru_cache(maxsize=2**16)
def _list_day_numbers(text: str, order: DateOrder | None) -> tuple[int, ...]:
    """Return the distinct readings of the date `text`, as days since 1970."""
    formats: tuple[str, ...] = _UNAMBIGUOUS_FORMATS
    if _NUMERIC_DATE.fullmatch(text):
        formats = _FORMATS_BY_ORDER[order] if order else _FORMATS_BY_ORDER["dmy"] + _FORMATS_BY_ORDER["mdy"]
    elif len(text) > 40 or re.fullmatch(r"[\d\s]*", text):  # numbers between spaces are a list
        return ()
    tokens = re.findall(r"\d+|[^\W\d年月日]+", _DECORATION.sub("", text))
    numbers = set()
    for date_format in formats if len(tokens) == 3 else ():
        with suppress(ValueError):
            numbers.add((datetime.strptime(" ".join(tokens), date_format).date() - date(1970, 1, 1)).days)
    return tuple(numbers)
