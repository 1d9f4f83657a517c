"""Detection of absent-view masks among the variables of a MATLAB or NumPy file."""

from typing import Any

import numpy as np

from tmlc_dist.data.joining.view_masks import infer_presence_mask
from tmlc_dist.data.matrices import is_sparse
from tmlc_dist.data.names import MASK, filter_by_role, format_list
from tmlc_dist.errors import DataError


def _find_mask_candidates(variables: dict[str, Any], views: dict[str, Any]) -> dict[str, np.ndarray]:
    """Return every 0/1 matrix of shape (samples, views). A cell array of them gives keys such as folds[0]."""
    row_count, candidates = next(iter(views.values())).shape[0], {}
    for key, value in variables.items():
        items = value if isinstance(value, list) else [value]
        if len(items) > 1 and all(isinstance(item, np.ndarray) and item.size == row_count for item in items):
            items = [np.column_stack([item.ravel() for item in items])]  # a cell with one vector per view
        shape = (row_count, len(views) - (key in views))
        for i, item in enumerate(items):
            if isinstance(item, np.ndarray) and item.shape in (shape, shape[::-1]) and np.isin(item, (0, 1)).all():
                candidates[f"{key}[{i}]" if len(items) > 1 else key] = (item if item.shape == shape else item.T) == 1
    return candidates


def _find_blank_rows(views: dict[str, Any], excluded_key: str) -> np.ndarray:
    """Return a (samples, views) mask of the rows with only zeros or NaN, omitting the view `excluded_key`."""
    nonzero_counts = [
        (abs(matrix) > 0).sum(axis=1) if is_sparse(matrix) else (np.abs(matrix) > 0).any(axis=1)
        for key, matrix in views.items()
        if key != excluded_key
    ]
    return np.column_stack(nonzero_counts) == 0


def find_mask(
    name: str, variables: dict[str, Any], views: dict[str, Any], notes: list[str], is_required: bool
) -> tuple[str | None, np.ndarray | None]:
    """Return the key and presence mask of a matrix that marks exactly the blank rows of `views`, if there is one.

    Another candidate adds a note, or raises DataError if `is_required`.
    """
    masks = _find_mask_candidates(variables, views) if len(views) > 1 else {}
    for key, mask in masks.items():
        blank = _find_blank_rows(views, key)
        if blank.any() and ((mask == blank).all() or (mask != blank).all()):
            return key, ~blank
    unused = [
        key for key in masks if key not in views and (is_required or filter_by_role(MASK, [key.partition("[")[0]]))
    ]
    if unused:
        subject = f"{name}: {format_list(unused, 3)} looks like a mask of absent views."
        advice = f"{subject} To apply it, pass --mask '{unused[0]}'"
        if is_required:  # the user passed a separate file for it
            raise DataError(f"{advice}; otherwise leave it out with --ignore.")
        notes.append(f"{advice}.")
    return None, None


def get_named_mask(name: str, variables: dict[str, Any], mask_key: str, views: dict[str, Any]) -> np.ndarray:
    """Return the presence mask (True is present) stored in the variable `mask_key`."""
    masks = _find_mask_candidates(variables, views)
    if mask_key not in masks:
        raise DataError(
            f"{name}: --mask {mask_key} is not one 0/1 matrix of the samples by the {len(views)} views. "
            f"The candidates are: {format_list(masks)}."
        )
    mask = masks[mask_key]
    return ~mask if (mask == _find_blank_rows(views, mask_key)).all() else infer_presence_mask(mask, [mask_key])
