"""An open table annotated with the role of each column."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tmlc_dist.data.formats.files import File
from tmlc_dist.data.formats.table import Table
from tmlc_dist.data.schema import View
from tmlc_dist.data.spec import Dialect, FileSpec, ReadOptions

ROLES = ("id", "label", "group", "split")
TOKEN_SLICE = re.compile(r"(.+)(\[(?:-?\d+)?:(?:-?\d+)?\])")  # a group such as sample_id[:-1]
_find_id_tokens = re.compile(r"[\W_]*(?:[^\W\d_]+\d*|\d+)").findall  # each with its leading separator


def slice_id_tokens(ids: np.ndarray, token_slice: str) -> np.ndarray:
    """Apply a slice such as "[:-1]" to the tokens of each id: P3_rep2 and P3b give P3. An empty result gives the id."""
    bounds = slice(*(int(bound) if bound else None for bound in token_slice[1:-1].split(":")))
    parts = [value and ("".join(_find_id_tokens(str(value))[bounds]).lstrip("_-. ") or str(value)) for value in ids]
    return np.array(parts, object)


@dataclass(eq=False)
class AnnotatedTable:
    stem: str  # the default name of its view
    table: Table
    spec: FileSpec = field(default_factory=FileSpec)  # as specified by the user
    files: list[File] = field(default_factory=list)
    id: str | None = None
    joins_on: str | None = None
    label: str | None = None
    group: str | None = None
    split: str | None = None
    time: str | None = None  # it can be a feature too
    mask: list[str] = field(default_factory=list)
    views: dict[View, list[str]] = field(default_factory=dict)
    image_columns: list[str] = field(default_factory=list)  # a column of paths may also be the id
    ignored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The remaining fields are used only during inference.
    fixed_roles: set[str] = field(default_factory=set)  # roles that were specified, possibly as `none`
    explicit_features: set[str] = field(default_factory=set)  # named by the user or the model; they take no role
    requested_features: set[str] = field(default_factory=set)  # those and pattern matches; never excluded by inference
    excluded_ids: list[str] = field(default_factory=list)  # columns excluded as ids whose names do not indicate it
    view_columns: dict[str, list[str]] = field(default_factory=dict)  # before text columns become separate views
    column_cache: dict[str, np.ndarray] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "column_cache": {}}

    def get_dialect(self, options: ReadOptions) -> Dialect:
        """Return the notation of the cells. The `spec` of a data frame does not include `options`."""
        spec = self.spec
        return replace(spec, date_order=options.date_order or spec.date_order, decimal=options.decimal or spec.decimal)

    def get_values(self, column: str) -> np.ndarray:
        """Return a whole key column, or a `TOKEN_SLICE` of one."""
        if column not in self.column_cache:
            match = column not in self.table.kinds and TOKEN_SLICE.fullmatch(column)
            values = slice_id_tokens(self.get_values(match[1]), match[2]) if match else self.table.read_column(column)
            self.column_cache[column] = values
        return self.column_cache[column]

    def get_unassigned_columns(self) -> list[str]:
        """Return the columns that have no role and are not ignored."""
        group = self.group if self.group not in self.explicit_features else None
        id_column = self.id if self.id not in self.image_columns else None
        taken = {id_column, self.label, group, self.split, *self.mask, *self.ignored}
        return [column for column in self.table.kinds if column not in taken]

    def get_role_candidates(self) -> list[str]:
        """Return the unassigned scalar columns that are not explicit features."""
        return [
            c
            for c in self.get_unassigned_columns()
            if c not in self.explicit_features and self.table.kinds[c] != "vector"
        ]

    def filter_non_fractional(self, columns: list[str]) -> list[str]:
        """Drop columns of fractions, which are measurements regardless of their name."""
        return [column for column in columns if not self.table.has_fractions(column)]

    def exclude_columns(self, columns: list[str]) -> list[str]:
        """Ignore and return those of `columns` that are not requested features, or none if `spec.ignore` is set."""
        columns = [c for c in dict.fromkeys(columns) if c not in self.requested_features and self.spec.ignore is None]
        self.ignored += columns
        return columns


def format_sheet_hint(tables: list[AnnotatedTable]) -> str:
    """Return a suffix for join errors if a table is a sheet, since workbooks often have sheets without samples."""
    return " --sheet reads one sheet alone, and --ignore leaves one out." * any(table.spec.sheet for table in tables)
