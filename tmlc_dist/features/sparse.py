"""The default recipe's features for a wide view that is mostly zeros, such as the n-grams of a text."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.cpu_kernels.rows import compute_discounts
from tmlc_dist.cpu_kernels.sparse import compute_tfidf
from tmlc_dist.data.matrices import Matrix, as_sparse, create_csr
from tmlc_dist.features.base import ViewTransform
from tmlc_dist.features.landmarks import compute_discount
from tmlc_dist.features.moments import Moments
from tmlc_dist.features.paths import FeaturePath
from tmlc_dist.features.records import SparseRows, ViewFeatures

MIN_WIDTH, MAX_DENSITY = 1000, 0.05  # other views are treated as dense, however they are stored
MAX_HEAD_FLOATS, MIN_COLUMN_COUNT = 2**22, 2**13
IDF_POWER = 0.5
BIAS = 0.1  # the value of input 0 in every present row. It is small, so that the bias moves no faster than a weight


def is_mostly_zero(moments: Moments) -> bool:
    return len(moments.count) >= MIN_WIDTH and moments.nonzero.sum() <= MAX_DENSITY * moments.count.sum()


class SparseFeatures(ViewTransform):
    """TF-IDF: the square root of each value times its column's weight, with the row at unit length.

    Input 0 of a head is the bias, and input i + 1 is `columns[i]`.
    """

    name, has_bias, is_sparse = "sparse", False, True

    column_count: Tensor  # () the width of the view
    columns: Tensor  # (c,) the columns that have weights, the most frequent first
    idf: Tensor  # (c + 1,) the first is for all other columns
    max_nonzeros: Tensor  # () a row keeps this many of its largest values: all of them, except in models of format 2
    radius: Tensor  # () the number of non-zeros at which the discount is 1/2

    @staticmethod
    def fit(moments: Moments, max_sampled_nonzeros: int, class_count: int) -> SparseFeatures:
        row_count, order = max(moments.count.max(), 1), np.argsort(-moments.nonzero, kind="stable")
        # The weights of a column that occurs in one row alone would disclose that row.
        columns = order[: min((moments.nonzero > 1).sum(), max(MIN_COLUMN_COUNT, MAX_HEAD_FLOATS // class_count))]
        idf = (1 + np.log((1 + row_count) / (1 + np.r_[1, moments.nonzero[columns]]))) ** IDF_POWER
        return SparseFeatures(
            column_count=len(order),
            columns=columns.copy(),
            idf=idf.astype(np.float32),
            max_nonzeros=len(columns),
            radius=np.array(4 * max(max_sampled_nonzeros, 8), np.float32),
        )

    @property
    def width(self) -> int:
        return 0

    @property
    def input_count(self) -> int:
        return len(self.idf)

    @cached_property
    def _input_by_column(self) -> np.ndarray:
        inputs = np.zeros(self.arrays.column_count, np.int32)
        inputs[self.arrays.columns] = np.arange(1, self.input_count)
        return inputs

    def forward(self, view: Tensor) -> ViewFeatures:
        is_complete, view = (view == view).float().amin(1), torch.where(view == view, view, 0)
        nonzeros = (view != 0).float().sum(1)
        present = (is_complete + nonzeros).clamp(max=1)  # as in a CSR matrix, a row that stores only NaN is absent
        idf = self.idf[:1].expand(view.shape[1]).scatter(0, self.columns, self.idf[1:])
        values = view * view.abs().clamp(min=1e-30).rsqrt() * idf
        values = values * values.square().sum(1, keepdim=True).clamp(min=1e-30).rsqrt()
        known = values.index_select(1, self.columns)
        distance = nonzeros / self.radius + (values.square().sum(1) - known.square().sum(1)) / 2
        if (limit := int(self.arrays.max_nonzeros)) < len(self.columns):
            order = torch.from_numpy(np.argsort(self.arrays.columns))  # of equal values, the first columns are kept
            largest = order[known[:, order].abs().topk(limit).indices]
            known = torch.zeros_like(known).scatter(1, largest, known.gather(1, largest))
        rows = _DenseRows(self.columns, self.columns, torch.cat([present[:, None] * BIAS, known], 1))
        return ViewFeatures(view[:, :0], view[:, :0], compute_discount(distance, present), distance, rows)

    def transform_rows(self, view: Matrix) -> ViewFeatures:
        view, state = as_sparse(view), self.arrays
        rows = view.indptr.astype(np.int64), self._input_by_column[view.indices], view.data
        *entries, distance, present = compute_tfidf(
            *rows, state.idf, int(state.max_nonzeros), BIAS, state.radius.item()
        )
        empty, discount = torch.empty(len(present), 0, dtype=torch.float32), compute_discounts(distance, present, 1)
        sparse = SparseRows(*map(torch.from_numpy, entries))
        return ViewFeatures(empty, empty, torch.from_numpy(discount), torch.from_numpy(distance), sparse)

    def create_path(self, view: Matrix, is_text: bool) -> FeaturePath:
        features = self.transform_rows(view)
        return SparsePath(features, features.cleaned, self)


@dataclass(frozen=True)
class _DenseRows(SparseRows):
    """`values` is a dense (B, inputs) matrix, which unlike a CSR layout can be exported."""

    def multiply_table(self, table: Tensor) -> Tensor:
        return self.values[:, : len(table)] @ table


@dataclass(frozen=True)
class _InterpolatedRows(SparseRows):
    """T · B rows: the bias, plus each step times the other entries. One sparse product serves all the steps."""

    steps: Tensor  # (T, 1, 1)

    def multiply_table(self, table: Tensor) -> Tensor:
        words = SparseRows(self.offsets, self.indices, self.values * (self.indices > 0)).multiply_table(table)
        return torch.addcmul(BIAS * (self.lengths > 0)[:, None] * table[0], self.steps, words).flatten(0, 1)


@dataclass(frozen=True)
class SparsePath(FeaturePath):
    """From an empty row, with a share for each entry."""

    transform: SparseFeatures

    @property
    def rows(self) -> SparseRows:
        assert self.features.sparse is not None
        return self.features.sparse

    def interpolate_values(self, shares: Tensor, steps: Tensor) -> Tensor:
        return self.baseline.repeat(len(steps), 1)

    def interpolate_features(self, shares: Tensor, steps: Tensor) -> ViewFeatures:
        sparse = _InterpolatedRows(self.rows.offsets, self.rows.indices, self.rows.values * shares, steps)
        return super().interpolate_features(self.baseline, steps)._replace(sparse=sparse)

    def create_shares(self) -> Tensor:
        return torch.ones_like(self.rows.values)

    def compute_signs(self) -> Tensor:
        return self.rows.values.sign() * (self.rows.indices > 0)

    def locate_shares(self, rows: Tensor) -> Tensor:
        return self.rows.locate_entries(rows)

    def sum_by_row(self, contributions: Tensor) -> Tensor:
        return torch.segment_reduce(contributions.double(), "sum", offsets=self.rows.offsets)

    def broadcast_rows(self, row_values: Tensor) -> Tensor:
        return row_values.repeat_interleave(self.rows.lengths)

    def to_matrix(self, contributions: Tensor) -> Matrix:
        row_count, state, is_used = len(self.baseline), self.transform.arrays, contributions != 0
        rows = self.broadcast_rows(torch.arange(row_count))[is_used].numpy()
        columns = state.columns[self.rows.indices[is_used].numpy() - 1]
        return create_csr((contributions[is_used].numpy(), (rows, columns)), shape=(row_count, int(state.column_count)))
