"""Categorical columns, one-hot encoded."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from tmlc_dist.data.encoders.base import MIN_GROUP_COUNT, Cells, ColumnEncoder, ValueStatistics, factorize_strings
from tmlc_dist.data.formats.table import Table
from tmlc_dist.data.matrices import Matrix, create_csr, find_present_rows, insert_absent_rows
from tmlc_dist.data.spec import Dialect
from tmlc_dist.data.validation import RowDescriber
from tmlc_dist.data.values import MISSING_TOKENS, NUMERIC_MISSING_TOKENS

INFREQUENT_LEVEL = "(infrequent)"
MAX_DENSE_LEVELS = 256
_MIN_ROWS_PER_CODE = 5
_MATCHING_RULE = (
    "Convert the value to text, apply Unicode NFKC and strip whitespace. If it is in `missing_values`, set all the "
    "column's features to NaN. Write a boolean as True or False, and a whole number without a plus sign or decimals "
    "(3.0 is 3). Find the result in `levels`, or else its case-folded form in `aliases`, or else use `default_level`. "
    "Set that level's feature to 1 and the others to 0, or all to NaN if the level is null."
)


@dataclass(frozen=True)
class CategoryEncoder(ColumnEncoder):
    """One feature per level. An unknown value maps to INFREQUENT_LEVEL if that is a level, and is otherwise missing."""

    levels: tuple[str, ...] = ()
    infrequent_rate: float = 0.0  # the fraction of the training values that map to INFREQUENT_LEVEL

    kind = "category"
    description = "categories (--text changes it)"
    spec_key = "categories"
    requires_fit = True
    max_level_count: ClassVar[int] = MAX_DENSE_LEVELS  # only the most frequent values are levels

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(f"{self.column}={level}" for level in self.levels)

    @property
    def width(self) -> int:
        return len(self.levels)

    @cached_property
    def _level_indices(self) -> dict[str, int]:
        return {level: index for index, level in enumerate(self.levels)}

    @cached_property
    def _aliases(self) -> dict[str, str]:
        """The case-folded levels, and the zero-padded ones without their padding, where that is unambiguous."""
        pairs = [(level.casefold(), level) for level in self.levels]
        pairs += [(level.lstrip("0") or "0", level) for level in self.levels if level.isdigit() and level[0] == "0"]
        counts = Counter(alias for alias, _ in set(pairs))
        return {alias: level for alias, level in pairs if counts[alias] == 1}

    def _find_level(self, value: str) -> str | None:
        return value if value in self._level_indices else self._aliases.get(value.casefold())

    def _find_level_index(self, value: str | None) -> int:
        """Return -1 for a missing cell, and for an unknown value unless INFREQUENT_LEVEL is a level."""
        return -1 if value is None else self._level_indices.get(self._find_level(value) or INFREQUENT_LEVEL, -1)

    def _find_level_indices(self, cells: Cells) -> np.ndarray:
        values, codes = factorize_strings(cells)
        return np.asarray(np.array(list(map(self._find_level_index, values)))[codes])

    def is_known_value(self, value: Any) -> bool:
        return self._find_level(value) is not None

    @property
    def unknown_value_rate(self) -> float:
        return self.infrequent_rate

    def fit(self, statistics: Mapping[Any, ValueStatistics]) -> Self:
        """Keep the values of at least MIN_GROUP_COUNT groups as levels, since a rarer one could identify a person."""
        frequent = {value for value, entry in statistics.items() if len(entry.groups) >= MIN_GROUP_COUNT}
        frequent = set(sorted(frequent, key=lambda v: (-statistics[v].row_count, v))[: self.max_level_count])
        encoder = replace(self, levels=tuple(sorted(frequent - {INFREQUENT_LEVEL})), infrequent_rate=0.0)
        infrequent_count = sum(entry.row_count for v, entry in statistics.items() if not encoder.is_known_value(v))
        if not infrequent_count:
            return replace(encoder, levels=encoder.levels or ("",))  # a view needs at least one feature
        rate = infrequent_count / sum(entry.row_count for entry in statistics.values())
        return replace(encoder, levels=(*encoder.levels, INFREQUENT_LEVEL), infrequent_rate=rate)

    def transform(self, cells: Cells, describe_row: RowDescriber = str) -> np.ndarray:
        indices = self._find_level_indices(cells)
        return np.where(indices < 0, np.float32(np.nan), np.arange(self.width)[:, None] == indices).T

    def inverse_transform(self, features: np.ndarray) -> np.ndarray:
        is_set = features == 1
        indices = np.where(is_set.any(axis=1), is_set.argmax(axis=1), -1)
        return np.asarray(np.array([*self.levels, None], object)[indices])

    def describe_input(self) -> dict[str, Any]:
        return super().describe_input() | {"levels": self.levels}

    def describe_transform(self) -> dict[str, Any]:
        return self.describe_input() | {
            "aliases": self._aliases,
            "default_level": INFREQUENT_LEVEL if INFREQUENT_LEVEL in self.levels else None,
            "missing_values": sorted(MISSING_TOKENS),
            "rule": _MATCHING_RULE,
        }


@dataclass(frozen=True)
class SparseCategoryEncoder(CategoryEncoder):
    """A category with more than MAX_DENSE_LEVELS levels, as a sparse view of its own. A missing cell is absent."""

    kind = "sparse_category"
    description = "sparse categories (--text changes it)"
    has_dedicated_view = is_sparse = True
    max_level_count = 100_000

    def inspect_column(self, batches: Iterable[Cells], dialect: Dialect) -> Self:
        counts = Counter[str]()
        for cells in batches:
            counts.update(count_values(cells))
        return replace(self, levels=tuple(sorted(dict(counts.most_common(self.max_level_count)))))

    def transform(self, cells: Cells, describe_row: RowDescriber = str) -> Matrix:
        indices = self._find_level_indices(cells)
        known = indices[indices >= 0]
        matrix = create_csr((np.ones(len(known)), known, np.arange(len(known) + 1)), shape=(len(known), self.width))
        return insert_absent_rows(matrix, indices >= 0)

    def inverse_transform(self, features: Matrix) -> np.ndarray:
        indices = np.where(find_present_rows(features), features.indices[features.indptr[:-1]], -1)
        return np.asarray(np.array([*self.levels, None], object)[indices])

    def describe_input(self) -> dict[str, Any]:
        return super().describe_input() | {"kind": CategoryEncoder.kind}


def count_values(cells: Cells) -> dict[str, int]:
    """Count the normalized, non-missing `cells`."""
    counts, (values, codes) = Counter[str](), factorize_strings(cells)
    for value, count in zip(values, np.bincount(codes, minlength=len(values)).tolist(), strict=True):
        if value is not None:
            counts[value] += count
    return counts


def count_column_values(table: Table, columns: list[str]) -> dict[str, Counter[str]]:
    """Count each column's values, until it has too many to be a dense category."""
    counts: dict[str, Counter[str]] = {column: Counter() for column in columns}
    for batch in table.read_batches(columns, 0, table.n_rows, 16384, set(columns)) if columns else ():
        for column in columns:
            counts[column].update(count_values(batch[column]))
        columns = [column for column in columns if len(counts[column]) <= MAX_DENSE_LEVELS]
        if not columns:
            break
    return counts


def is_code_column(counts: Counter[str]) -> bool:
    """Return whether a zero-padded column with these value `counts` holds codes rather than padded measurements.

    It does if parsing would merge distinct values (0236 and 236), or if at most MAX_DENSE_LEVELS values repeat often.
    """
    values = [value for value in counts if value not in NUMERIC_MISSING_TOKENS]
    if not all(map(str.isdecimal, values)):
        return False
    has_collision = len({value.lstrip("0") for value in values}) < len(values)
    return has_collision or len(values) <= min(MAX_DENSE_LEVELS, counts.total() / _MIN_ROWS_PER_CODE)
