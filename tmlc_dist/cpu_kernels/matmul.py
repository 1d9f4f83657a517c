"""Matrix products through MKL or oneDNN, whichever is faster."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

# Torch multiplies with MKL, which leaves AVX-512 unused on AMD processors. oneDNN uses it on any, and is twice as fast
# there (`benchmarks.products`), but torch exposes it for float32 matrices only through a private operator.
USE_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_ONEDNN_MULTIPLICATIONS = 2_000_000  # below this, oneDNN's call overhead exceeds its gain


def _should_use_onednn(left: Tensor, column_count: int) -> bool:
    return USE_ONEDNN and left.numel() * column_count >= MIN_ONEDNN_MULTIPLICATIONS and left.is_cpu


def multiply_tensors(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for float32 matrices, with no gradient."""
    if not _should_use_onednn(left, right.shape[1]):
        return torch.mm(left, right)
    weights = right.T
    if not (right.is_contiguous() or weights.is_contiguous()):  # oneDNN is 1,000 times slower on strided weights
        weights = weights.clone()
    return torch.ops.mkldnn._linear_pointwise(left, weights, None, "none", [], "")


def apply_linear(layer: Any, rows: Tensor) -> Tensor:
    """Apply the `nn.Linear` `layer` to `rows`. oneDNN's operator can be neither differentiated nor exported."""
    if torch.is_grad_enabled() or torch.compiler.is_exporting() or not _should_use_onednn(rows, layer.out_features):
        return linear(rows, layer.weight, layer.bias)
    return torch.ops.mkldnn._linear_pointwise(rows, layer.weight, layer.bias, "none", [], "")


def prepare_matmul(left: Tensor, right: Tensor, out: Tensor) -> Callable[[], Tensor]:
    """Return a function that writes `left @ right` to `out`, for buffers that are refilled before each call."""
    if _should_use_onednn(left, right.shape[1]):
        return lambda: out.copy_(multiply_tensors(left, right))
    return partial(torch.mm, left, right, out=out)


def multiply_arrays(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Multiply in torch, so that NumPy's BLAS threads do not compete with it. A single row is faster in NumPy."""
    return (
        left.dot(right) if len(left) == 1 else multiply_tensors(torch.from_numpy(left), torch.from_numpy(right)).numpy()
    )
