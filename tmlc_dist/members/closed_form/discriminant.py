"""Linear heads for very many classes, where the kernel sample is too small for one row of each.

The head of a view scores a class by the distance to its centroid, in the metric of the within-class scatter:
linear discriminant analysis. Its cost is linear in the rows and in the classes.
"""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from tmlc_dist.features import ViewFeatures, ViewTransform
from tmlc_dist.features.sparse import BIAS

MAX_SCATTER_WIDTH = 2048  # a wider view uses only the diagonal of the scatter matrix


def fit_centroid_head(transform: ViewTransform, features: ViewFeatures, labels: np.ndarray, class_count: int) -> Tensor:
    """Fit a head (K, inputs) to the rows of `features`. Its logits have mean 0, and it includes any bias."""
    present = features.discount.numpy() > 0
    values, labels = features.values.numpy()[present], labels[present]
    class_sizes = np.bincount(labels, minlength=class_count)
    averaging = sparse.csr_array(
        (1 / class_sizes[labels], (labels, np.arange(len(labels)))), (class_count, len(labels)), np.float32
    )
    if features.sparse:  # rows have unit norm, so the score is the cosine
        rows = features.sparse.to_csr(transform.input_count)[present]
        head = (averaging @ rows).toarray()
        head[:, 0] = 0
        head /= np.maximum(np.linalg.norm(head, axis=1, keepdims=True), 1e-6)
        head[:, 0] = -head @ rows.mean(0) / BIAS
        return torch.from_numpy(head)

    means = torch.from_numpy(averaging @ values)
    residuals, degrees_of_freedom = (
        torch.from_numpy(values) - means[labels],
        len(labels) - np.count_nonzero(class_sizes),
    )
    width = values.shape[1]
    # Shrink the scatter towards a multiple of the identity, with a prior of one pseudo-row per dimension.
    shrinkage = width * (
        float(residuals.square().sum()) / degrees_of_freedom / width + 1e-3 if degrees_of_freedom else 1
    )
    if width <= MAX_SCATTER_WIDTH:
        scatter = (residuals.T @ residuals + shrinkage * torch.eye(width)) / (degrees_of_freedom + width)
        weights = torch.linalg.solve(scatter, means.T).T
    else:
        weights = means * (degrees_of_freedom + width) / (residuals.square().sum(0) + shrinkage)
    bias, has_rows = -(weights * means).sum(1) / 2, torch.from_numpy(class_sizes > 0)
    return (
        torch.column_stack([weights, (bias - bias[has_rows].mean()) * has_rows])
        if has_rows.any()
        else torch.zeros(class_count, width + 1)
    )
