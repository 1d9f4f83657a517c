"""Operations on dense and sparse view matrices. SciPy is imported only for a sparse one."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

Matrix = Any  # a float32 ndarray, or a float32 scipy.sparse.csr_array with sorted indices
MISSING_COLUMN = -1  # in `select_columns`, the index of a column of NaN


def is_sparse(matrix: Matrix) -> bool:
    return hasattr(matrix, "tocsr")


def create_csr(*arguments: Any, **options: Any) -> Matrix:
    from scipy.sparse import csr_array

    matrix = csr_array(*arguments, dtype=np.float32, **options)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()  # it may share its arrays with the caller
        matrix.sum_duplicates()
    return matrix


def count_missing(matrix: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's NaN count, and a mask of the absent rows."""
    if not is_sparse(matrix):
        counts = np.isnan(matrix).sum(axis=1)
        return counts, counts == matrix.shape[1]
    counts = np.diff(np.searchsorted(np.flatnonzero(np.isnan(matrix.data)), matrix.indptr))
    return counts, (counts > 0) & (counts == np.diff(matrix.indptr))


def find_absent_rows(matrix: Matrix) -> np.ndarray:
    if is_sparse(matrix):
        return count_missing(matrix)[1]
    absent = np.isnan(matrix[:, 0])
    absent[absent] = np.isnan(matrix[absent]).all(axis=1)
    return absent


def compute_block_slices(widths: Iterable[int]) -> list[slice]:
    """Return the slices of consecutive blocks with these `widths`."""
    return [slice(*edges) for edges in pairwise(accumulate(widths, initial=0))]


def stack_rows(matrices: Sequence[Matrix]) -> Matrix:
    """Concatenate `matrices` vertically."""
    if len(matrices) == 1:
        return matrices[0]
    if not is_sparse(matrices[0]):
        return np.concatenate(matrices)
    from scipy.sparse import vstack

    return create_csr(vstack(matrices, format="csr"))


def insert_absent_rows(matrix: Matrix, present: np.ndarray) -> Matrix:
    """Scatter the rows of `matrix` to the true entries of `present`, and fill the other rows as absent."""
    if present.all():
        return matrix
    if is_sparse(matrix):
        absent = create_csr(([np.nan], [0], [0, 1]), shape=(1, matrix.shape[1]))
        return stack_rows([matrix, absent])[np.where(present, np.cumsum(present) - 1, matrix.shape[0])]
    missing_value = None if matrix.dtype == object else np.nan
    filled = np.full((len(present), matrix.shape[1]), missing_value, np.result_type(matrix, np.float32))
    filled[present] = matrix
    return filled


def create_absent_view(row_count: int, width: int, sparse: bool) -> Matrix:
    return insert_absent_rows(
        create_csr((0, width)) if sparse else np.empty((0, width), np.float32), np.zeros(row_count, bool)
    )


def convert_matrix(matrix: Matrix, sparse: bool, columns: slice | np.ndarray = slice(None)) -> Matrix:
    """Return `columns` of `matrix`, as CSR if `sparse` and otherwise dense. Absent rows stay absent."""
    selects_all = isinstance(columns, slice) and columns == slice(None)
    if sparse == is_sparse(matrix) and (selects_all or not sparse):
        return matrix if selects_all else matrix[:, columns]
    present = ~find_absent_rows(matrix)
    rows = matrix[present][:, columns]
    return insert_absent_rows(create_csr(rows) if sparse else rows.toarray(), present)


def select_columns(matrix: Matrix, sparse: bool, columns: slice | np.ndarray) -> Matrix:
    """`convert_matrix`, where `columns` may contain `MISSING_COLUMN`."""
    if isinstance(columns, slice) or (is_present := columns != MISSING_COLUMN).all():
        return convert_matrix(matrix, sparse, columns)
    selected, shape = convert_matrix(matrix, sparse, columns[is_present]), (matrix.shape[0], len(columns))
    if not sparse:
        padded = np.full(shape, np.nan, np.float32)
        padded[:, is_present] = selected
        return padded
    missing_row = create_csr(np.where(is_present, 0, np.nan)[None])
    scattered = create_csr((selected.data, np.flatnonzero(is_present)[selected.indices], selected.indptr), shape=shape)
    return create_csr(scattered + missing_row[np.zeros(shape[0], int)])


def find_present_rows(matrix: Matrix) -> np.ndarray:
    return ~find_absent_rows(matrix)


def as_dense(matrix: Matrix) -> np.ndarray:
    return np.ascontiguousarray(convert_matrix(matrix, sparse=False) if is_sparse(matrix) else matrix)


def as_sparse(matrix: Matrix) -> Matrix:
    return convert_matrix(matrix, sparse=True)


def estimate_floats_per_row(matrix: Matrix) -> int:
    return int(2 * matrix.nnz // max(matrix.shape[0], 1) + 1 if is_sparse(matrix) else matrix.shape[1])
