"""Choosing the `offsets` and `expected_counts` of views. Every source applies them while it reads."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tmlc_dist.data.counts import fit_expected_counts, has_count_values
from tmlc_dist.data.encoders.base import ColumnEncoder
from tmlc_dist.data.joining.derived_sources import read_rows
from tmlc_dist.data.joining.view_matching import ViewSelection
from tmlc_dist.data.schema import View
from tmlc_dist.data.source import Source

log = logging.getLogger(__name__)
_PROBE_ROWS = 256
_MAX_OFFSET_WIDTH = 10_000  # a wider view is not probed, since parsing it again is slow
_MIN_FLOAT32_STEPS = 1024  # that a column's spread must cover to need no offset
_OFFSET_STEP_SPREADS = 16  # an offset is a multiple of a power of two that is at least this many spreads
_MIN_COUNT_WIDTH, _MIN_COUNT_ROWS, _MAX_COUNT_ROWS = 20, 30, 1000


def subtract_large_offsets(source: Source) -> Source:
    """Centre the columns whose spread float32 cannot resolve at their magnitude, such as 1e9 plus noise.

    The offset is subtracted before the conversion to float32. It changes nothing but the rounding.
    """
    views = {
        index: view
        for index, view in enumerate(source.schema)
        if not (view.sparse or view.offsets or view.expected_counts or view.dedicated_encoder)
        and view.width <= _MAX_OFFSET_WIDTH
    }
    medians = {}
    for index, (median, spread) in _probe_columns(source, views).items():
        is_unresolved = (np.spacing(np.abs(median)) * _MIN_FLOAT32_STEPS > spread) & ~np.isin(median, (0, 1))
        if is_unresolved.any():
            medians[index] = np.where(is_unresolved, median, 0)
    centred = {index: replace(views[index], offsets=tuple(median.tolist())) for index, median in medians.items()}
    offsets = {}
    for index, (residual, spread) in _probe_columns(source, centred).items():
        # The model stores the offset, so it is rounded too coarsely to be the value of the median's row.
        step = np.ldexp(float(_OFFSET_STEP_SPREADS), np.frexp(spread)[1])
        rounded = np.round((medians[index].astype(np.float64) + residual) / step) * step
        # A column that is constant after the subtraction too has lost nothing.
        offsets[index] = np.where((spread > 0) & (medians[index] != 0), rounded, 0)
    return _replace_views(
        source, {i: replace(views[i], offsets=tuple(v.tolist())) for i, v in offsets.items() if v.any()}
    )


def map_encoders(source: Source, function: Callable[[ColumnEncoder], ColumnEncoder]) -> Source:
    """Return the same rows, with each encoder replaced by the result of `function`."""
    mapped = ((index, view, tuple(map(function, view.encoders))) for index, view in enumerate(source.schema))
    return _replace_views(source, {i: view.replace_encoders(new) for i, view, new in mapped if new != view.encoders})


def fit_source(source: Source, train_mask: np.ndarray, normalize_counts: bool) -> Source:
    """Fit the encoders and, with `normalize_counts`, the normalization of raw counts, on the rows of `train_mask`."""
    source, train_rows = source.fit_encoders(train_mask), np.flatnonzero(train_mask)
    if not normalize_counts or len(train_rows) < _MIN_COUNT_ROWS:
        return source
    views = {
        index: replace(view, expected_counts=())
        for index, view in enumerate(source.schema)
        if view.width >= _MIN_COUNT_WIDTH and not view.offsets and not view.encoders
    }
    first_rows = train_rows[train_rows < train_rows[0] + _PROBE_ROWS]
    views = {i: views[i] for i, x in _read_views(source, views, first_rows).items() if has_count_values(x)}
    rows = train_rows[np.linspace(0, len(train_rows) - 1, min(len(train_rows), _MAX_COUNT_ROWS)).astype(int)]
    fitted, groups = {}, source.get_groups()
    for index, counts in _read_views(source, views, rows).items():
        if has_count_values(counts):
            # Without groups, the folds are random, since the labels may repeat with a period.
            row_groups = np.random.default_rng(0).permutation(len(rows)) if groups is None else groups[rows]
            # Sequencing depth differs between experiments, which rows of one experiment cannot show.
            is_sequenced = views[index].anndata_element is not None
            expected = fit_expected_counts(counts, source.get_labels()[rows], row_groups, accept_tie=is_sequenced)
            fitted[index] = replace(views[index], expected_counts=expected)
            if expected and not source.schema[index].expected_counts:
                log.warning(
                    f"View {views[index].name!r} holds raw counts. Each row is scaled to a total of "
                    f"{sum(expected):,.0f}, which held-out training rows support."
                )
    return _replace_views(source, {index: view for index, view in fitted.items() if view != source.schema[index]})


def _read_views(source: Source, views: dict[int, View], rows: np.ndarray) -> dict[int, np.ndarray]:
    if not views:
        return {}
    selected = source.select_views([ViewSelection(*pair) for pair in views.items()])
    return dict(zip(views, read_rows(selected, rows), strict=True))


def _probe_columns(source: Source, views: dict[int, View]) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Return the median and the 5% to 95% range of each column in the first rows. Both are 0 for an encoded one."""
    statistics = {}
    for index, matrix in _read_views(source, views, np.arange(min(source.n_rows, _PROBE_ROWS))).items():
        if encoders := views[index].encoders:
            is_scalar = [encoder.width == 1 and not encoder.requires_fit for encoder in encoders]
            matrix = np.where(is_scalar, matrix[:, [block.start for block in views[index].encoder_slices]], 0)
        ranks = np.outer([0.05, 0.5, 0.95], np.count_nonzero(~np.isnan(matrix), axis=0)).astype(int)
        low, median, high = np.nan_to_num(np.take_along_axis(np.sort(matrix, axis=0), ranks, 0))  # NaN sorts last
        statistics[index] = median, high.astype(np.float64) - low
    return statistics


def _replace_views(source: Source, views: dict[int, View]) -> Source:
    if not views:
        return source
    return source.select_views([ViewSelection(i, views.get(i, view)) for i, view in enumerate(source.schema)])
