"""Predefined train/test splits, from a column or from variables of a file."""

import re
from typing import Any

import numpy as np

from tmlc_dist.data.formats.matlab import flatten_vector
from tmlc_dist.data.names import (
    PART_BY_ALIAS,
    PART_ORDER,
    SPLIT,
    SPLIT_IF_TEXT,
    filter_by_role,
    format_list,
    normalize_name,
    split_part_name,
)
from tmlc_dist.data.validation import RowDescriber
from tmlc_dist.errors import DataError

ROW_INDEX_PATTERN = re.compile(r".*(mask|missing|idx|index|indices).*|(.*[_. -])?inds?")
_ROW_LIST_PATTERN = re.compile(rf"{ROW_INDEX_PATTERN.pattern}|(.*[_. -])?(ids?|rows|samples|set|split|)")


def parse_split_column(cells: np.ndarray, column: str, describe_row: RowDescriber) -> np.ndarray | None:
    """Return the test mask, or None unless the column marks both training and test rows."""
    values = cells.tolist()
    part_by_alias = dict(PART_BY_ALIAS)
    if normalize_name(column).startswith(("is", "holdout")) or normalize_name(column) == "train":
        true_part, false_part = (
            ("test", "train") if normalize_name(column).endswith(("test", "holdout")) else ("train", "test")
        )
        part_by_alias |= dict.fromkeys(("true", "1", "1.0", "yes"), true_part) | dict.fromkeys(
            ("false", "0", "0.0", "no"), false_part
        )
    parts = {value: part_by_alias.get(normalize_name(str(value))) for value in set(values)}
    if not any(parts.values()):
        return None
    if unknown := [value for value, part in parts.items() if part is None]:
        raise DataError(
            f"{describe_row(values.index(unknown[0]))}: column {column!r} holds {unknown[0]!r}, which is not train, "
            f"validation or test. Correct it, or ignore the split with --ignore {column}."
        )
    mask = np.array([parts[value] == "test" for value in values])
    return mask if 0 < mask.sum() < len(mask) else None


def describe_unused_split(names: list[str]) -> str:
    return f"The split in {format_list(names)} is not used: it does not mark one set of rows as train and one as test."


def find_predefined_split(
    name: str, variables: dict[str, Any], ids: np.ndarray | None, row_count: int, index_base: int
) -> tuple[np.ndarray | None, list[str], list[str]]:
    """Return the test mask that a file's `variables` define, the names of those variables, and notes."""
    leaf_names = {key: key.rpartition(".")[2] for key in variables}
    columns = [
        key
        for key in variables
        if filter_by_role(SPLIT, [leaf_names[key]]) or filter_by_role(SPLIT_IF_TEXT, [leaf_names[key]])
    ]
    row_list_keys = [
        key
        for key in variables
        if split_part_name(key)[1] and filter_by_role(_ROW_LIST_PATTERN, [split_part_name(key)[0]])
    ]
    vectors = {
        key: flatten_vector(variables[key])
        for key in row_list_keys + columns
        if not isinstance(variables[key], str | None)
    }
    # A scalar is a count or a fraction. A matrix or cell array (None here) contains several splits.
    vectors = {key: vector for key, vector in vectors.items() if vector is None or len(vector) > 1}
    row_lists = {key: vector for key, vector in vectors.items() if key in row_list_keys and vector is not None}
    for key in columns:
        if (cells := vectors.get(key)) is not None and len(cells) == row_count and row_lists.keys() <= {key}:
            test = parse_split_column(cells, leaf_names[key], lambda row: f"{name}, row {row}")
            if test is not None:
                return test, [key], []
    if not row_lists:
        return None, [], [describe_unused_split(list(vectors))] if vectors else []
    test, note = _parse_row_lists(name, row_lists, ids, row_count, index_base)
    return test, list(row_lists), [note]


def _parse_row_lists(
    name: str, row_lists: dict[str, np.ndarray], ids: np.ndarray | None, row_count: int, index_base: int
) -> tuple[np.ndarray | None, str]:
    """Return the test mask from variables such as train_idx and test_mask, and a note. `index_base` is 0 or 1."""
    boolean_masks = {
        key: rows == 1 for key, rows in row_lists.items() if len(rows) == row_count and set(rows.tolist()) <= {0, 1}
    }
    index_lists = [rows for key, rows in row_lists.items() if key not in boolean_masks]
    index_base_note = ""
    if ids is None or not all(split_part_name(key)[0].lower().endswith(("id", "ids")) for key in row_lists):
        # Files are converted between MATLAB and Python, so the values override the format's index base.
        index_base = (
            0
            if any(0 in rows for rows in index_lists)
            else 1
            if any(row_count in rows for rows in index_lists)
            else index_base
        )
        ids, index_base_note = (
            np.arange(row_count) + index_base,
            f", with rows counted from {index_base}" if index_lists else "",
        )
    masks = {part: np.zeros(row_count, bool) for part in PART_ORDER}
    remedy = f"Correct it, or ignore the split with --ignore for each of {format_list(row_lists)}."
    for key, rows in row_lists.items():
        if key not in boolean_masks and len(unknown_rows := rows[~np.isin(rows, ids)]):
            raise DataError(
                f"{name}: {key!r} lists {format_list(unknown_rows, 3)}, which the {row_count:,} "
                f"rows lack{index_base_note}. {remedy}"
            )
        masks[split_part_name(key)[1] or ""] |= boolean_masks[key] if key in boolean_masks else np.isin(ids, rows)
    train, test = masks["train"] | masks["validation"], masks["test"]
    if (train & test).any():
        raise DataError(f"{name}, row {(train & test).argmax()} is both a training and a test row. {remedy}")
    if not test.any() and masks["train"].any():
        test = ~train
    if not 0 < test.sum() < row_count:
        return None, describe_unused_split(list(row_lists))
    return test, f"The test rows follow from {format_list(row_lists)}{index_base_note}. All others are training rows."
