"""Size limits, and the validation of labels and ids that all readers share."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tmlc_dist.data.names import format_list, has_wildcard, normalize_name
from tmlc_dist.errors import DataError

MAX_VIEWS = 64
MAX_WIDTH = 1_000_000
MAX_CLASSES = 10_000

type RowDescriber = Callable[[int], str]  # formats a row index for an error message


def check_unique_names(names: Sequence[str], subject: str) -> None:
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise DataError(f"{subject} named {format_list(repeated)}. Make the names unique.")


def require_matches(flag: str, patterns: Sequence[str], names: Sequence[str], subject: str) -> None:
    """Raise DataError if one of `patterns` has no wildcard and is not in `names`, which indicates a misspelling."""
    known = set(map(normalize_name, names)) if patterns else ()
    if unknown := [name for name in patterns if name and normalize_name(name) not in known and not has_wildcard(name)]:
        raise DataError(f"{subject} has nothing named {format_list(unknown)} for {flag}. Check the spelling.")


def check_memory_available(n_bytes: int, subject: str) -> None:
    import psutil

    from tmlc_dist.support.memory import iter_cgroup_limits

    available_bytes = min([psutil.virtual_memory().available, *iter_cgroup_limits()])
    if n_bytes > available_bytes:
        raise DataError(
            f"{subject} needs {n_bytes / 2**30:,.1f} GiB as dense numbers, and {available_bytes / 2**30:,.1f} "
            "GiB of memory is free. Use fewer features, or store the rows as parquet and give that to `tmlc train`, "
            "which streams it."
        )


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or type(value).__name__ in ("NAType", "NaTType") or bool(value != value)


def get_missing_mask(values: np.ndarray) -> np.ndarray:
    """Return a mask of the labels or ids in `values` that are None, NaN or blank."""
    if values.dtype.kind == "f":
        return ~np.isfinite(values)
    if values.dtype.kind == "U":
        return (values == "") | np.strings.isspace(values)
    if values.dtype.kind == "O":
        return np.fromiter(map(_is_missing, values), bool, len(values))
    return np.zeros(len(values), bool)


def validate_labels(labels: np.ndarray, describe_row: RowDescriber) -> np.ndarray:
    unlabelled = np.flatnonzero(get_missing_mask(labels))
    if len(unlabelled):
        raise DataError(
            f"{describe_row(int(unlabelled[0]))} has no label: it is empty, NaN or infinite ({len(unlabelled):,} of "
            f"{len(labels):,} rows are unlabelled). Label these rows or remove them."
        )
    if labels.dtype.kind == "O" and not all(isinstance(label, str) for label in labels):
        converted = np.array(labels.tolist())
        if converted.dtype.kind not in "biuf" or converted.ndim != 1:
            type_names = sorted({type(label).__name__ for label in labels})
            raise DataError(f"Unknown label type: {format_list(type_names)}. Labels must be all integers or all text.")
        labels = converted
    if labels.dtype.kind == "c":
        raise DataError("Complex data not supported: labels must be integers or text.")
    if labels.dtype.kind == "f" and (labels % 1).any():
        row = int(np.argmax(labels % 1 != 0))
        raise DataError(
            f"Unknown label type: continuous. {describe_row(row)} has the label {labels[row]}; classes are "
            "integers or text."
        )
    if len(labels) > MAX_CLASSES and (count := len(set(labels.tolist()))) > MAX_CLASSES:
        raise DataError(f"The labels have {count:,} classes, and the limit is {MAX_CLASSES:,}. Check --label.")
    return labels


def validate_ids(ids: np.ndarray, describe_row: RowDescriber) -> np.ndarray:
    is_missing = get_missing_mask(ids)
    if is_missing.any():
        raise DataError(
            f"{describe_row(int(is_missing.argmax()))} has no id. Give it one, or number the rows with --id none."
        )
    if len(set(ids.tolist()) if ids.dtype.kind == "O" else np.unique(ids, return_index=True)[0]) < len(ids):
        first_rows: dict[Any, int] = {}
        for row, value in enumerate(ids.tolist()):
            if first_rows.setdefault(value, row) != row:
                raise DataError(
                    f"{describe_row(row)} has the duplicate id {value!r}, first seen at "
                    f"{describe_row(first_rows[value])}. Remove one, name another column with --id, or pass --group "
                    "for a column that may repeat."
                )
    return ids
