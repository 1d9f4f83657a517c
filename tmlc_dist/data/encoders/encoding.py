"""Encoding the cells of a table as the matrix of a view. The `View` holds all the state, so nothing is inferred."""

from collections.abc import Sequence

import numpy as np

from tmlc_dist.data.encoders.base import Cells
from tmlc_dist.data.formats.cells import to_matrix, to_numeric_array
from tmlc_dist.data.matrices import Matrix, convert_matrix, create_csr, is_sparse
from tmlc_dist.data.schema import View
from tmlc_dist.data.validation import RowDescriber
from tmlc_dist.errors import DataError


def encode_view(view: View, columns: Sequence[Cells], describe_row: RowDescriber) -> Matrix:
    """Encode `columns`, which correspond to `view.columns`."""
    if view.holds_values:
        return np.stack([e.parse_values(cells) for e, cells in zip(view.encoders, columns, strict=True)], axis=1)
    if encoder := view.dedicated_encoder:
        return _validate_matrix(encoder.transform(columns[0], describe_row), view, view.raw, describe_row)
    if not view.encoders and all(type(cells) is np.ndarray for cells in columns):  # fast path for data frames
        return _validate_matrix(np.ascontiguousarray(np.array(columns).T), view, view.raw, describe_row)
    features = np.empty((view.width, len(columns[0])), np.float64 if view.offsets else np.float32)
    with np.errstate(over="ignore"):
        if view.encoders:
            by_name = {encoder.column: (encoder, cells) for encoder, cells in zip(view.encoders, columns, strict=True)}
            for encoder, block in zip(view.encoders, view.encoder_slices, strict=True):
                features[block] = encoder.transform_in_view(by_name, describe_row).T
        else:
            for index, (name, cells) in enumerate(zip(view.columns or range(view.width), columns, strict=True)):
                features[index] = to_numeric_array(cells, str(name), describe_row)
    return _validate_matrix(np.ascontiguousarray(features.T), view, view.raw, describe_row)


def encode_vectors(view: View, cells: Cells, describe_row: RowDescriber, stored: View | None = None) -> Matrix:
    """Convert a column that holds one feature vector per row. It has the preprocessing of `stored`, or of `view`."""
    return _validate_matrix(to_matrix(cells, view, describe_row), view, stored or view, describe_row)


def _validate_matrix(matrix: Matrix, view: View, stored: View, describe_row: RowDescriber) -> Matrix:
    """Return `matrix` as float32 in the view's layout, copied only if necessary. An infinite value is an error."""
    matrix = view.shift_matrix(matrix, stored)
    sparse = is_sparse(matrix)
    if sparse or matrix.dtype != np.float32:
        with np.errstate(over="ignore"):
            matrix = create_csr(matrix) if sparse else matrix.astype(np.float32, order="C")
    is_infinite = np.isinf(matrix.data if sparse else matrix)
    if np.count_nonzero(is_infinite):
        rows, columns = [axis[is_infinite] for axis in matrix.tocoo().coords] if sparse else np.nonzero(is_infinite)
        feature = repr(view.features[columns[0]]) if view.features else columns[0]
        raise DataError(
            f"{describe_row(int(rows[0]))}: view {view.name!r}, feature {feature} is infinite (inf) or too large for "
            "float32. Correct it, or leave it empty (NaN) to have it imputed."
        )
    return view.scale_matrix(convert_matrix(matrix, view.sparse), stored)
