"""A `Source` of in-memory matrices, and the validation of the arrays that it takes."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

import numpy as np

from tmlc_dist.data.encoders.encoding import encode_vectors
from tmlc_dist.data.matrices import Matrix, is_sparse
from tmlc_dist.data.schema import Schema, check_schema
from tmlc_dist.data.source import Batch, KeyRole, Source, ViewRequest
from tmlc_dist.errors import DataError

_ZERO_COPY_DTYPES = (np.float64, np.float32, np.float16, np.int64, np.int32, np.int16, np.int8, np.uint8, np.bool_)


class NotNumbersError(DataError, TypeError):
    """scikit-learn expects a TypeError for cells that are neither numbers nor text."""


class MemorySource(Source):
    """Keeps each matrix in its original dtype, dense or CSR, and converts one batch at a time to float32."""

    in_memory = True

    def __init__(
        self,
        name: str,
        schema: Schema,
        matrices: Sequence[Matrix],
        labels: np.ndarray | None = None,
        ids: np.ndarray | None = None,
        groups: np.ndarray | None = None,
    ) -> None:
        check_schema(schema, name)
        self.name, self.schema, self.n_rows, self._matrices = name, schema, matrices[0].shape[0], matrices
        self._stored_views = schema  # the preprocessing that `matrices` have
        self._keys = {"label": labels, "id": ids, "group": groups}
        self.has_labels, self.has_ids = labels is not None, ids is not None
        row_counts = {f"view {view.name!r}": matrix.shape[0] for view, matrix in zip(schema, matrices, strict=True)}
        row_counts |= {f"the {role}s": len(values) for role, values in self._keys.items() if values is not None}
        for subject, row_count in row_counts.items():
            if row_count != self.n_rows:
                raise DataError(
                    f"{name} has inconsistent numbers of samples: {self.n_rows:,} rows in view {schema[0].name!r} and "
                    f"{row_count:,} in {subject}. Pass one row per sample, and a row of NaN where a view is absent."
                )

    def _read_key(self, role: KeyRole) -> np.ndarray | None:
        return self._keys.get(role)

    def reencode_views(self, requests: Sequence[ViewRequest]) -> Source:
        """Apply other offsets to the original matrices, which may be more precise than float32."""
        if any(view.requires_reencoding(self.schema[index]) for index, view in requests):
            return super().reencode_views(requests)
        source = copy(self)
        source.schema, source._matrices = tuple(view for _, view in requests), [self._matrices[i] for i, _ in requests]
        source._stored_views = tuple(self._stored_views[index] for index, _ in requests)
        return source

    def iter_batches(self, start: int = 0, stop: int | None = None) -> Iterator[Batch]:
        for low, high in self.iter_batch_ranges(start, stop):

            def describe_row(row: int, offset: int = low) -> str:
                return self.describe_row(offset + row)

            triples = zip(self.schema, self._matrices, self._stored_views, strict=True)
            yield Batch(low, [encode_vectors(view, x[low:high], describe_row, stored) for view, x, stored in triples])


def check_view_sizes(sizes: Sequence[int], width: int) -> None:
    if not all(isinstance(size, int | np.integer) and size > 0 for size in sizes) or sum(sizes) != width:
        raise DataError(
            f"X has {width} features, but view_sizes is {list(sizes)}. "
            "It must contain positive integers that sum to the number of features."
        )


def as_matrix(view: Any, name: str) -> Matrix:
    """Return `view` as a real (rows, width) ndarray or CSR matrix, without a copy if it is one already."""
    if type(view) is np.ndarray and view.ndim == 2 and view.size and view.dtype.kind in "fiub":
        return view  # `check_array` takes longer than predicting a row
    from sklearn.utils import check_array

    if view is None:
        raise DataError(f"View {name!r} is None. Pass an absent view as rows of NaN.")
    if isinstance(view, np.ma.MaskedArray | np.matrix):
        view = np.asarray(np.ma.filled(view.astype(np.float64), np.nan))
    try:
        return check_array(view, accept_sparse="csr", dtype=_ZERO_COPY_DTYPES, ensure_all_finite=False)
    except (TypeError, ValueError) as error:
        hint = " Categories and text need a data frame." if _contains_strings(view) else ""
        raise NotNumbersError(f"View {name!r}: {error}{hint}") from error


def _contains_strings(values: Any) -> bool:
    if isinstance(values, np.ndarray):
        return values.dtype.kind in "SU" or (values.dtype == object and any(map(_contains_strings, values.flat)))
    return any(map(_contains_strings, values)) if isinstance(values, list | tuple) else isinstance(values, str)


def as_vector(values: Any) -> np.ndarray:
    """Return labels, groups or ids as a 1-D array, with their values unchanged."""
    if is_sparse(values):
        raise DataError("y is a sparse matrix. Pass a dense vector with one class per row.")
    vector = np.asarray(values)
    if vector.dtype.kind == "U" and isinstance(values, list | tuple) and not all(isinstance(v, str) for v in values):
        vector = np.array(values, dtype=object)  # NumPy would convert NaN to the class "nan"
    if vector.ndim == 1:
        return vector
    from sklearn.utils import column_or_1d

    try:
        return np.asarray(column_or_1d(vector, warn=True))
    except ValueError as error:
        raise DataError(f"{error} Pass one value per row.") from error
