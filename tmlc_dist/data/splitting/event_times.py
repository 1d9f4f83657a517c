"""Hashes of a table's date and time columns. Rows with equal features and different times are different events."""

from collections.abc import Iterable, Iterator

import numpy as np

from tmlc_dist.data.formats.cells import Cells
from tmlc_dist.data.formats.table import Table
from tmlc_dist.data.spec import DateOrder
from tmlc_dist.data.times import infer_date_order, is_time_column, parse_times
from tmlc_dist.data.values import NUMERIC_MISSING_TOKENS
from tmlc_dist.errors import DataError

SAMPLE_ROWS = 256
_BATCH_ROWS = 2**16
_PERIOD_PATTERN = r"^(\d{4})(?:[-/ ]|[-/ ]?[QqWwMm])(\d\d?)$"


def find_time_columns(table: Table, columns: Iterable[str]) -> list[str]:
    """Return those of `columns` that hold dates or times."""
    if not (candidates := [name for name in columns if table.kinds.get(name, "number") not in ("number", "vector")]):
        return []
    sample = next(table.read_batches(candidates, 0, table.n_rows, SAMPLE_ROWS, candidates))
    return [name for name in candidates if is_time_column(sample[name])]


def read_times(table: Table, column: str, order: DateOrder | None = None, strict: bool = True) -> np.ndarray:
    """Return `column` as float64 UTC seconds since 1970, with NaN for a missing cell. `order` is inferred if None.

    If `strict`, an invalid or ambiguous date is an error. Otherwise the first is NaN, and the second is day first.
    """

    def iter_cells() -> Iterator[Cells]:
        return (batch[column] for batch in table.read_batches([column], 0, table.n_rows, _BATCH_ROWS, [column]))

    order = order or infer_date_order(iter_cells()) or (None if strict else "dmy")
    parts: list[np.ndarray] = []
    for cells in iter_cells():
        times = parse_times(cells, order, column, lambda row: table.describe_row(sum(map(len, parts)) + row), strict)
        parts.append(times.utc)
    return np.concatenate(parts)


def read_ordering_times(table: Table, column: str, order: DateOrder | None = None, strict: bool = True) -> np.ndarray:
    """`read_times` for a column that may also hold numbers, or periods that start with the year, such as 2024-Q1."""
    if find_time_columns(table, [column]):
        return read_times(table, column, order, strict)
    import pandas as pd  # slow to import

    cells = pd.Series(table.read_column(column))
    if not pd.api.types.is_numeric_dtype(cells):
        cells = cells.astype("string").str.strip()
        cells = cells.mask(cells.isin(NUMERIC_MISSING_TOKENS))
        cells = cells.str.replace(_PERIOD_PATTERN, lambda match: f"{match[1]}{match[2]:0>2}", regex=True)
    times = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    if strict and (is_invalid := ~np.isfinite(times) & cells.notna().to_numpy()).any():
        raise DataError(
            f"{table.describe_row(row := int(is_invalid.argmax()))}: the time column {column!r} holds {cells[row]!r}, "
            "which is not a date or a number. Correct it, or name another column with --time."
        )
    return np.asarray(times)


def hash_event_times(table: Table, columns: Iterable[str]) -> np.ndarray | None:
    """Return one int64 per row for those `columns` that hold dates or times, or None if none does.

    Values are parsed, so a CSV file and a parquet file of the same rows give the same hashes.
    """
    if not (time_columns := find_time_columns(table, columns)):
        return None
    from pandas.util import hash_array  # slow to import

    seconds = (np.nan_to_num(read_times(table, column, strict=False), nan=-1e12) for column in time_columns)
    hashes = [hash_array(np.round(values * 1e6).astype(np.int64)) for values in seconds]
    return np.sum(hashes, axis=0, dtype=np.uint64).view(np.int64)
