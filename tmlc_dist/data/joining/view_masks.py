"""Presence masks: one 0 or 1 per sample and view."""

import numpy as np

from tmlc_dist.data.joining.derived_sources import read_all_rows
from tmlc_dist.data.joining.row_alignment import RowAlignment
from tmlc_dist.data.joining.table_source import TableSource
from tmlc_dist.data.names import format_list, match_patterns
from tmlc_dist.data.schema import Schema, View
from tmlc_dist.errors import DataError


def infer_presence_mask(mask: np.ndarray, names: list[str]) -> np.ndarray:
    """Return `mask` or its inverse, whichever leaves every sample a present view. Column `names` break a tie."""
    is_valid, is_inverse_valid = mask.any(axis=1).all(), (~mask).any(axis=1).all()
    return (
        ~mask
        if (is_inverse_valid if is_valid != is_inverse_valid else match_patterns(["*miss*", "*absent*"], names))
        else mask
    )


def read_presence_mask(alignment: RowAlignment, schema: Schema, notes: list[str]) -> np.ndarray | None:
    """Return the (samples, views) mask of present views, if a table contains one."""
    annotated = next((annotated for annotated in alignment if annotated.mask), None)
    if annotated is None:
        return None
    table, columns, names = annotated.table, annotated.mask, [view.name for view in schema]
    matches_per_view = [match_patterns([name, f"*[_. -]{name}", f"{name}[_. -]*"], columns) for name in names]
    if all(len(matches) == 1 for matches in matches_per_view):
        columns = [matches[0] for matches in matches_per_view]
    view = table.get_vector_view(columns[0]) if table.kinds[columns[0]] == "vector" else View("mask", len(columns))
    (mask,) = read_all_rows(TableSource(table, {view: columns}))
    if view.width != len(schema) or not np.isin(mask, (0, 1)).all() or (alignment[annotated] < 0).any():
        raise DataError(
            f"{table.name}: the mask {format_list(columns)} must contain a 0 or a 1 for every sample and for each of "
            f"the views {format_list(names)}. Check --mask."
        )
    present: np.ndarray = mask[alignment[annotated]] == 1
    present = present if "mask" in table.roles else infer_presence_mask(present, columns)
    counts = ", ".join(f"{name!r} in {count:,}" for name, count in zip(names, (~present).sum(axis=0), strict=True))
    notes.append(f"The mask {format_list(columns, 3)} of {table.name} marks views as absent: {counts} rows.")
    return present
