"""The eigendecomposition of a kernel matrix."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Spectrum(NamedTuple):
    """A centred Gram matrix over the n sample rows, of rank r. A row that lacks the view is 0 in it."""

    values: Tensor  # (r,)
    vectors: Tensor  # (n, r)

    @staticmethod
    def from_gram(gram: Tensor, rank: int | None = None) -> Spectrum:
        values, vectors = torch.linalg.eigh(gram)
        indices = (values > 1e-3).nonzero()[-(rank or len(values)) :, 0]
        return Spectrum(values[indices], vectors[:, indices])

    @staticmethod
    def from_kernel(kernel: Tensor, present: np.ndarray, rank: int | None) -> tuple[Spectrum, Tensor]:
        """Return the spectrum of the centred `kernel` over the `present` rows at mean diagonal 1, and the divisor."""
        mean = kernel.mean(0)
        gram = kernel - mean - mean[:, None] + mean.mean()
        mean_diagonal = gram.diagonal().mean().clamp(min=1e-3)
        values, vectors = Spectrum.from_gram(gram / mean_diagonal, rank)
        spectrum = Spectrum(values, torch.zeros(len(present), len(values)))
        spectrum.vectors[present] = vectors
        return spectrum, mean_diagonal

    def to_gram(self) -> Tensor:
        return (self.vectors * self.values) @ self.vectors.T

    def compute_gain(self) -> Tensor:
        """Return a factor per component, which whitens the leading ones and gives rows a mean squared norm of 1."""
        gain = (self.values + 1).rsqrt()
        return gain / (self.values * gain**2).sum().div(len(self.vectors)).sqrt()

    def to_primal_weights(self, dual: Tensor) -> Tensor:
        """Return the feature weights (r, K) that give the same scores as the `dual` weights, (n, K)."""
        return (self.values.sqrt() / self.compute_gain())[:, None] * (self.vectors.T @ dual)
