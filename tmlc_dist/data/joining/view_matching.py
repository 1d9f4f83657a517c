"""Matching the views and features of new data to those of a model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tmlc_dist.data.matrices import MISSING_COLUMN, compute_block_slices
from tmlc_dist.data.names import find_name_indices, format_list, generate_view_names
from tmlc_dist.data.schema import Schema, View
from tmlc_dist.errors import DataError

ALL_FEATURES = slice(None)
_DEFAULT_VIEW_NAME = generate_view_names(1)[0]


class ViewSelection(NamedTuple):
    """How to obtain `view` from a source."""

    view_index: int | None  # in the source's schema; None if the view is absent from every row
    view: View
    features: slice | np.ndarray = ALL_FEATURES  # MISSING_COLUMN for a feature that the source lacks
    missing_columns: tuple[str, ...] = ()

    def get_requested_view(self, current: View) -> View:
        """Return the encoding and the offsets with which the columns of the source's view `current` are read."""
        view = self.view
        if view.requires_reencoding(current):
            return view.select_columns(current.columns) if self.missing_columns else view
        if current.expected_counts not in ((), view.expected_counts):
            current = replace(current, expected_counts=())
        if not (view.offsets or current.offsets):
            return current
        offsets = np.zeros(current.width + 1)  # the last entry receives those of MISSING_COLUMN
        offsets[np.arange(current.width)[self.features] if isinstance(self.features, slice) else self.features] = (
            view.feature_offsets
        )
        offsets = offsets[[block.start for block in current.encoder_slices] or slice(-1)]
        requested = replace(
            current, offsets=tuple(offsets.tolist()) if offsets.any() else (), sparse=current.sparse and view.sparse
        )
        return current if requested == current else requested


def match_views(actual: Schema, expected: Schema, subject: str) -> list[ViewSelection]:
    """Find each of the `expected` views among the `actual` ones, or raise an error that names what is missing."""
    names = [view.name for view in actual]
    is_single_matrix = len(actual) == 1 and (len(expected) > 1 or names == [_DEFAULT_VIEW_NAME])
    if is_single_matrix and not actual[0].encoders and not any(has_origin_conflict(actual[0], v) for v in expected):
        return _split_single_view(actual[0], expected, subject)
    indices = [
        None if index is None or _is_displaced(actual[index], view, actual) else index
        for view, index in zip(expected, find_name_indices([view.name for view in expected], names), strict=True)
    ]
    unmatched = {index: view for index, view in enumerate(actual) if index not in indices}
    indices = [
        _find_renamed_view(view, actual, unmatched, expected) if index is None else index
        for view, index in zip(expected, indices, strict=True)
    ]
    if None in indices and _can_match_by_position(actual, expected, indices):
        indices = list(range(len(actual)))
    pairs = list(zip(expected, indices, strict=True))
    if None in indices:
        raise create_missing_views_error([view for view, index in pairs if index is None], actual, subject)
    return [_select_features(i, actual[i], view, subject) for view, i in pairs if i is not None]


def has_origin_conflict(actual: View, expected: View) -> bool:
    """Whether they are different elements of AnnData. `X` and the layers have the same features but other values."""
    origins = {actual.anndata_element, expected.anndata_element}
    return None not in origins and len(origins) > 1


def _is_displaced(namesake: View, expected: View, actual: Schema) -> bool:
    """Whether the origins rule out `namesake`, which has the name of `expected`."""
    if None in (namesake.origin, expected.origin) or namesake.origin == expected.origin:
        return False
    return has_origin_conflict(namesake, expected) or any(view.origin == expected.origin for view in actual)


def _find_renamed_view(view: View, actual: Schema, unmatched: dict[int, View], expected: Schema) -> int | None:
    """Return the index of the only actual view with the features or the origin of `view`.

    A view that has enough of the features also matches, as does one with most, so that the error can name the rest.
    """
    features = view.features or ()
    rivals = [other for other in expected if other is not view]
    # Feature names such as f1, f2 do not identify a view if another view of the model has them too.
    if features and not any(set(features) <= set(other.features or ()) for other in rivals):
        missing_counts = {
            index: find_name_indices(features, other.features).count(None)
            for index, other in enumerate(actual)
            if other.features and not has_origin_conflict(other, view)
        }
        matches = [index for index, count in missing_counts.items() if not count]
        max_missing = max((len(features) - 1) // 2, len(view.columns) - view.min_column_count)
        matches = matches or [i for i, count in missing_counts.items() if i in unmatched and count <= max_missing]
        if len(matches) == 1:
            return matches[0]
    if view.origin is None or any(other.origin == view.origin for other in rivals):
        return None
    matches = [index for index, other in unmatched.items() if other.origin == view.origin]
    return matches[0] if len(matches) == 1 else None


def _can_match_by_position(actual: Schema, expected: Schema, indices: list[int | None]) -> bool:
    """Whether one side has default names. Names on the actual side alone also need widths that fix the order."""
    if len(actual) != len(expected) or any(index not in (None, i) for i, index in enumerate(indices)):
        return False
    if any(map(has_origin_conflict, actual, expected, strict=True)):
        return False
    default_names = generate_view_names(len(expected))
    has_distinct_widths = len({view.width for view in expected}) == len(expected)
    return all(indices[i] == i or view.name == default_names[i] for i, view in enumerate(actual)) or (
        has_distinct_widths and [view.name for view in expected] == default_names
    )


def _split_single_view(actual: View, expected: Schema, subject: str) -> list[ViewSelection]:
    """Split one matrix into the `expected` views: by feature name if both sides have names, otherwise by width."""
    features = tuple(feature for view in expected for feature in view.features or ())
    blocks, width = compute_block_slices(view.width for view in expected), sum(view.width for view in expected)
    is_named = actual.name != _DEFAULT_VIEW_NAME
    if is_named and actual.name in (view.name for view in expected):
        raise create_missing_views_error([view for view in expected if view.name != actual.name], (actual,), subject)
    if actual.features and len(set(features)) == width:
        narrow_views = [view for view in expected if not view.encoders and not view.allows_missing_columns]
        if missing := [column for view in narrow_views for column in list_missing_columns(view, actual.features)]:
            raise create_missing_columns_error(missing, f"{subject}: view {actual.name!r}")
        return [_select_features(0, actual, view, subject) for view in expected]
    if actual.width != width:
        widths = ", ".join(f"{view.name!r} {view.width}" for view in expected)
        raise DataError(
            f"{subject} has {actual.width} features, but TMLCClassifier is expecting {width} features as input "
            f"(by view: {widths}). Pass every view that the model was trained on."
        )
    if is_named or (actual.features and features and actual.features != features):
        raise create_missing_views_error(list(expected), (actual,), subject)
    return [ViewSelection(0, view, block) for view, block in zip(expected, blocks, strict=True)]


def _select_features(view_index: int, actual: View, expected: View, subject: str) -> ViewSelection:
    """Find the `expected` features in `actual`. Views with encoders are matched by column instead."""
    if expected.requires_reencoding(actual):
        types = {encoder.column: (encoder.kind, encoder.pretrained_model) for encoder in actual.encoders}
        missing = [e.column for e in expected.encoders if types.get(e.column) != (e.kind, e.pretrained_model)]
        subject = f"{subject}: view {actual.name!r}, as it is encoded,"
        if not types.keys().isdisjoint(missing):  # present, but of another type
            raise create_missing_columns_error(missing, subject)
        check_missing_columns(expected, missing, subject)
        return ViewSelection(view_index, expected, ALL_FEATURES, tuple(missing))
    if actual.features and expected.features and actual.features != expected.features:
        indices = find_name_indices(expected.features, actual.features)
        missing = [feature for feature, index in zip(expected.features, indices, strict=True) if index is None]
        subject = f"{subject}: view {actual.name!r}"
        if missing and expected.encoders:
            blocks = zip(expected.columns, expected.encoder_slices, strict=True)
            missing = [column for column, block in blocks if None in indices[block]]
            if not set(actual.features).isdisjoint(missing):  # present, but of another type
                raise create_missing_columns_error(missing, subject)
        check_missing_columns(expected, missing, subject)
        features = np.array([MISSING_COLUMN if index is None else index for index in indices])
        return ViewSelection(view_index, expected, features, tuple(missing))
    if actual.width != expected.width:
        raise DataError(
            f"{subject}: view {expected.name!r} has {actual.width} features, but the model is expecting "
            f"{expected.width}. Pass the features that it was trained on."
        )
    return ViewSelection(view_index, expected)


def list_missing_columns(view: View, available: Sequence[str]) -> list[str]:
    indices = find_name_indices(view.columns, available)
    return [column for column, index in zip(view.columns, indices, strict=True) if index is None]


def check_missing_columns(view: View, missing: list[str], subject: str) -> None:
    """Raise an error if `view` has fewer than its `min_column_count` columns without `missing`."""
    if (present_count := len(view.columns) - len(missing)) >= view.min_column_count:
        return
    if not view.allows_missing_columns:
        raise create_missing_columns_error(missing, subject)
    raise DataError(
        f"{subject} has only {present_count:,} of the {len(view.columns):,} features of the model's view "
        f"{view.name!r}, and at least {view.min_column_count:,} are needed. It lacks {format_list(missing)}. Check "
        "that both use the same identifiers, such as gene symbols, or train on the features that they share."
    )


def format_missing_columns(selections: Sequence[ViewSelection], subject: str) -> tuple[str, ...]:
    """Return a message for each view of which some columns are read as missing cells."""
    return tuple(
        f"{subject} lacks {len(missing):,} of the {len(view.columns):,} features of view {view.name!r}: "
        f"{format_list(missing, 5)}. They are read as missing cells."
        for _, view, _, missing in selections
        if missing
    )


def create_missing_views_error(missing: list[View], actual: Schema, subject: str) -> DataError:
    """Name the element or the columns that each missing view was read from, since users may not know its name."""
    causes = []
    for view in missing[:8]:
        if origin := view.anndata_element:
            causes.append(f"View {view.name!r} was read from {origin!r}; --view {view.name}=KEY selects another.")
        elif view.columns:
            causes.append(f"View {view.name!r} needs these columns: {format_list(view.columns)}.")
    return DataError(
        f"{subject} lacks the model's views {format_list((view.name for view in missing), 64)}; it has "
        f"{format_list(view.name for view in actual)}. {' '.join(causes)}{' ' * bool(causes)}"
        "A table's view is named after its file, or by `views` in a spec. "
        "To predict without a view, pass --absent VIEW or rows of NaN."
    )


def create_missing_columns_error(missing: list[str], subject: str) -> DataError:
    return DataError(
        f"{subject} lacks {len(missing):,} of the model's columns: {format_list(missing, 20)}. "
        "Add them; empty cells are imputed from the training rows."
    )
