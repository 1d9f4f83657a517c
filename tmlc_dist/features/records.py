"""The features that transforms produce and members read. Shapes: V views, B rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

MASKED_DISCOUNT, VISIBLE_DISCOUNT = 0.05, 0.3  # between these, a view's gate rises from 0 to 1


@dataclass(frozen=True)
class SparseRows:
    """Rows in CSR layout: row b has the entries `offsets[b]` to `offsets[b + 1]`, in any order of `indices`."""

    offsets: Tensor  # (B + 1,) int64
    indices: Tensor  # (entries,) int32
    values: Tensor  # (entries,)

    @staticmethod
    def from_lengths(lengths: Tensor, indices: Tensor, values: Tensor) -> SparseRows:
        return SparseRows(pad(lengths.cumsum(0), (1, 0)), indices, values)

    @property
    def lengths(self) -> Tensor:
        return self.offsets.diff()

    def multiply_table(self, table: Tensor) -> Tensor:
        """The product with a (C, n) table, (B, n). Entries whose index is C or more are ignored."""
        indices, values = self.indices.clamp(max=len(table) - 1), self.values * (self.indices < len(table))
        return embedding_bag(indices, table, self.offsets[:-1], mode="sum", per_sample_weights=values)

    def locate_entries(self, rows: Tensor) -> Tensor:
        """The indices of the entries of `rows`, in row order."""
        return expand_ranges(self.offsets[rows], self.lengths[rows])

    def select_rows(self, rows: Tensor) -> SparseRows:
        entries = self.locate_entries(rows)
        return SparseRows.from_lengths(self.lengths[rows], self.indices[entries], self.values[entries])

    def to_device(self, device: torch.device) -> SparseRows:
        return SparseRows(self.offsets.to(device), self.indices.to(device), self.values.to(device))

    def to_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.offsets.numpy(), self.indices.numpy(), self.values.numpy()

    def to_csr(self, width: int) -> csr_array:
        return csr_array(self.to_arrays()[::-1], shape=(len(self.offsets) - 1, width)).sorted_indices()


def expand_ranges(starts: Tensor, lengths: Tensor) -> Tensor:
    """The concatenation of `arange(start, start + length)` over the pairs."""
    shifts = (starts - lengths.cumsum(0) + lengths).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts), device=shifts.device)


class ViewFeatures(NamedTuple):
    """One view of B rows. A sparse view has `sparse`, and its `values` and `cleaned` have no columns."""

    values: Tensor  # (B, width) the inputs of the view's own network; 0 where the view is absent
    cleaned: Tensor  # (B, d) the view's columns, imputed and centred: the inputs of the other members
    discount: Tensor  # (B,) 0 for an absent view, and up to 1 for a familiar one
    distance: Tensor  # (B,) from the training rows, on a scale where 1 halves the discount
    sparse: SparseRows | None = None

    def select_rows(self, rows: Tensor) -> ViewFeatures:
        dense = self.values[rows], self.cleaned[rows], self.discount[rows], self.distance[rows]
        return ViewFeatures(*dense, self.sparse and self.sparse.select_rows(rows))


def compute_gates(discount: Tensor) -> Tensor:
    """(B, V) factors that mask absent and broken views, from the discounts (V, B)."""
    return ((discount.T - MASKED_DISCOUNT) / (VISIBLE_DISCOUNT - MASKED_DISCOUNT)).clamp(0, 1)


class MultiViewFeatures:
    """Every view of B rows."""

    def __init__(self, views: Sequence[ViewFeatures]) -> None:
        self.views = views

    @cached_property
    def discount(self) -> Tensor:
        """(V, B). Input near the float32 limit overflows to NaN, which counts as an absent view."""
        return torch.stack([view.discount for view in self.views]).nan_to_num(0)

    @cached_property
    def distance(self) -> Tensor:
        """(V, B)."""
        return torch.stack([view.distance for view in self.views])

    @cached_property
    def gates(self) -> Tensor:
        """(B, V)."""
        return compute_gates(self.discount)

    @cached_property
    def visible_columns(self) -> Tensor:
        """(B, D) the cleaned columns of all dense views. An absent or broken view is at its training mean, 0."""
        columns = [view.cleaned for view in self.views]
        if torch.compiler.is_exporting() or self.gates.numpy().min(initial=1) < 1:
            columns = [(x * gate).nan_to_num(0) for x, gate in zip(columns, self.gates.split(1, 1), strict=True)]
        return columns[0].contiguous() if len(columns) == 1 else torch.cat(columns, 1)

    def split_columns(self, columns: Tensor) -> list[Tensor]:
        """A tensor like `visible_columns` by view. A sparse view gets a zero for each of its entries."""
        parts = zip(self.views, columns.split([view.cleaned.shape[1] for view in self.views], 1), strict=True)
        return [torch.zeros_like(view.sparse.values) if view.sparse else part for view, part in parts]

    def select_rows(self, rows: Tensor) -> MultiViewFeatures:
        return MultiViewFeatures([view.select_rows(rows) for view in self.views])

    def replace_discount(self, discount: Tensor) -> MultiViewFeatures:
        return MultiViewFeatures([view._replace(discount=row) for view, row in zip(self.views, discount, strict=True)])
