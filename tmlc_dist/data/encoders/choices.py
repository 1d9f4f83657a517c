"""Columns that hold any number of options in a cell, such as the answers to a multiple-choice question."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from tmlc_dist.data.encoders.base import MIN_GROUP_COUNT, Cells, ValueStatistics, factorize_cells, list_sample_texts
from tmlc_dist.data.encoders.category import MAX_DENSE_LEVELS, CategoryEncoder
from tmlc_dist.data.spec import Dialect
from tmlc_dist.data.validation import RowDescriber
from tmlc_dist.data.values import normalize_token

_SEPARATORS = (";", "|", "\n", ",")  # the comma is last, since options can contain it
_LIST_ITEM = re.compile(r""""([^"]*)"|'([^']*)'|([^,\s][^,]*)""")
_RULE = (
    "Split the value at `separator`, and match each option to a level. Set those features to 1. To match an option: "
)


@dataclass(frozen=True)
class ChoicesEncoder(CategoryEncoder):
    """One 0/1 feature per option. An empty list selects none, and an empty cell is missing."""

    separator: str = field(default=",", compare=False)

    kind = "choices"
    description = "multiple choices (--category changes it)"
    spec_key = "choices"
    accepts_lists = True
    detection_priority = 1

    @classmethod
    def detect_column(cls, column: str, sample: Cells) -> Self | None:
        """Accept a few options that recur in many combinations. Fields, as in "Paris, France", keep their position."""
        if not list_sample_texts(sample):
            return None
        encoder = cls(column).adapt_format([sample], Dialect())
        values, codes = factorize_cells(sample)
        combinations = [() if value is None else encoder._split_options(value) for value in values]
        counts = Counter(option for code in codes for option in combinations[code])
        frequent = {option for option, count in counts.items() if count >= MIN_GROUP_COUNT}
        if (
            not 1 < len(frequent) <= MAX_DENSE_LEVELS
            or sum(counts[option] for option in frequent) < 0.8 * counts.total()
        ):
            return None
        positions = {pair for options in combinations for pair in enumerate(options) if pair[1] in frequent}
        has_decimal_commas = all(map(str.isdigit, frequent)) and max(map(len, combinations)) < 3
        has_repeats = sum(len(set(options)) < len(options) for options in combinations) > 0.1 * len(combinations)
        is_combined = len(set(combinations) - {()}) > len(frequent) and len(positions) > 1.3 * len(frequent)
        return (
            encoder
            if is_combined and not has_repeats and not (has_decimal_commas and encoder.separator == ",")
            else None
        )

    def adapt_format(self, batches: Iterable[Cells], dialect: Dialect) -> Self:
        texts = next(filter(None, map(list_sample_texts, batches)), [])
        is_in_option = {mark: any(mark in level for level in self.levels) for mark in _SEPARATORS}
        marks = (
            mark for mark in _SEPARATORS if not is_in_option[mark] and 10 * sum(mark in t for t in texts) > len(texts)
        )
        return replace(self, separator=next(marks, self.separator))

    def inspect_column(self, batches: Iterable[Cells], dialect: Dialect) -> Self:
        encoder, counts = self.adapt_format(batches, dialect), Counter[str]()
        for cells in batches:
            counts.update(option for options in encoder.parse_values(cells) for option in options or ())
        return replace(encoder, levels=tuple(sorted(dict(counts.most_common(self.max_level_count)))) or ("",))

    def _split_options(self, value: Any) -> tuple[str, ...]:
        if isinstance(value, str) and value[0] + value[-1] in ("[]", "{}"):
            value = tuple(map("".join, _LIST_ITEM.findall(value[1:-1])))
        options = value if isinstance(value, tuple) else str(value).split(self.separator)
        return tuple(filter(None, map(normalize_token, options)))

    def parse_values(self, cells: Cells) -> np.ndarray:
        values, codes = factorize_cells(cells)
        options = (None if value is None else tuple(sorted(set(self._split_options(value)))) for value in values)
        return np.asarray(np.fromiter(options, object, len(values))[codes])

    def is_known_value(self, value: Any) -> bool:
        options = self._split_options(value)
        return not options or any(map(self._find_level, options))

    def fit(self, statistics: Mapping[Any, ValueStatistics]) -> Self:
        by_option = defaultdict[str, ValueStatistics](ValueStatistics)
        for options, entry in statistics.items():
            for option in options:
                by_option[option].row_count += entry.row_count
                by_option[option].groups |= entry.groups
        return super().fit(by_option)

    def transform(self, cells: Cells, describe_row: RowDescriber = str) -> np.ndarray:
        values, codes = factorize_cells(cells)
        features = np.zeros((len(values), self.width), np.float32)
        for row, value in zip(features, values, strict=True):
            options = () if value is None else self._split_options(value)
            indices = [index for option in options if (index := self._find_level_index(option)) >= 0]
            row[indices] = 1
            if value is None or (options and not indices):
                row[:] = np.nan
        return features[codes]

    def inverse_transform(self, features: np.ndarray) -> np.ndarray:
        levels = np.array(self.levels, object)
        options = (None if np.isnan(row[0]) else tuple(levels[row == 1]) for row in features)
        return np.fromiter(options, object, len(features))

    def describe_transform(self) -> dict[str, Any]:
        description = super().describe_transform()
        return description | {"separator": self.separator, "rule": _RULE + description["rule"]}
