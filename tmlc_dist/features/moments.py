"""Statistics of each feature that can be gathered batch by batch."""

from dataclasses import dataclass

import numpy as np

from tmlc_dist.data.matrices import Matrix, find_present_rows, is_sparse


@dataclass
class Moments:
    """Per-feature statistics of one view, ignoring missing cells. Sums are kept so that ranks can be merged."""

    count: np.ndarray
    nonzero: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def from_matrix(x: Matrix) -> Moments:
        if is_sparse(x):
            return Moments._from_sparse(x)
        low, high = np.fmin.reduce(x, initial=np.inf), np.fmax.reduce(x, initial=-np.inf)
        count, total = np.full(x.shape[1], len(x)), x.sum(0, dtype=np.float64)
        if np.isnan(total).any():
            count, x = (~np.isnan(x)).sum(0), np.nan_to_num(x)
            total = x.sum(0, dtype=np.float64)
        nonzero = (x != 0).sum(0, dtype=np.int32).astype(int)
        return Moments(count, nonzero, total, np.einsum("ij,ij->j", x, x, dtype=np.float64), low, high)

    @staticmethod
    def _from_sparse(x: Matrix) -> Moments:
        x, width = x[find_present_rows(x)], x.shape[1]
        missing = np.isnan(x.data)
        stored = ~missing & (x.data != 0)
        columns, values = x.indices[stored], x.data[stored]
        count = x.shape[0] - np.bincount(x.indices[missing], minlength=width)
        nonzero = np.bincount(columns, minlength=width)
        low, high = (np.where(nonzero < count, 0, start).astype(np.float32) for start in (np.inf, -np.inf))
        np.minimum.at(low, columns, values)
        np.maximum.at(high, columns, values)
        total, squares = (np.bincount(columns, values.astype(np.float64) ** power, width) for power in (1, 2))
        return Moments(count, nonzero, total, squares, low, high)

    def __add__(self, other: Moments) -> Moments:
        counts = self.count + other.count, self.nonzero + other.nonzero
        sums = self.total + other.total, self.squares + other.squares
        return Moments(*counts, *sums, np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    @property
    def mean(self) -> np.ndarray:
        return self.total / np.maximum(self.count, 1)

    @property
    def standard_deviation(self) -> np.ndarray:
        variance = self.squares / np.maximum(self.count, 1) - self.mean**2
        return np.where(self.high > self.low, np.sqrt(variance.clip(min=0)), 0)
