"""The comparison methods' view scalers, which are fitted to the training rows."""

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from tmlc_dist.data.matrices import Matrix, convert_matrix

# At unit norm, a TF-IDF row is too small relative to the default penalties and to standardised views.
SPARSE_ROW_NORM = 3.0


class DenseScaler:
    """Scales to [0, 1] if `kind` is "range", and otherwise standardizes. A missing cell takes its feature's mean."""

    def __init__(self, view: np.ndarray, kind: str) -> None:
        self.is_observed = ~np.isnan(view).all(0)
        view = np.where(self.is_observed, view, 0)
        standard = StandardScaler().fit(view)
        self.mean = standard.mean_.astype(np.float32)
        self.scaler = MinMaxScaler().fit(view) if kind == "range" else standard

    def __call__(self, view: Matrix) -> np.ndarray:
        view = convert_matrix(view, sparse=False)
        return self.scaler.transform(np.where(np.isnan(view) | ~self.is_observed, self.mean, view))


class SparseScaler:
    """Sublinear TF-IDF on the columns that a training row uses, which preserves sparsity. A missing cell is 0."""

    def __init__(self, view: sparse.csr_array) -> None:
        self.columns = np.union1d(view.indices, [0])
        self.weights = TfidfTransformer().fit(self._apply_sublinear_scaling(view))

    def _apply_sublinear_scaling(self, view: Matrix) -> sparse.csr_array:
        selected = sparse.csr_array(view)[:, self.columns]
        values = np.nan_to_num(selected.data)
        selected.data = np.sign(values) * np.log1p(np.abs(values))
        return selected

    def __call__(self, view: Matrix) -> sparse.csr_array:
        return SPARSE_ROW_NORM * sparse.csr_array(
            self.weights.transform(self._apply_sublinear_scaling(view)), dtype=np.float32
        )


def make_scaler(view: Matrix, kind: str) -> DenseScaler | SparseScaler:
    return SparseScaler(view) if sparse.issparse(view) else DenseScaler(view, kind)
