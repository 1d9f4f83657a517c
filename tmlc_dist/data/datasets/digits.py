"""The embedded default: four views computed from scikit-learn's bundled digits (Alpaydin and Kaynak, UCI)."""

import numpy as np
from sklearn.datasets import load_digits

from tmlc_dist.data import Source, from_arrays

DIGITS_NAME = "the embedded digits"


def compute_image_views(images: np.ndarray, cell_size: int) -> dict[str, np.ndarray]:
    """Return four views of (N, S, S) `images`: pixels, projections, low frequencies, and gradient histograms."""
    images = images.astype(np.float32)
    image_count, size, _ = images.shape
    gradient_y, gradient_x = np.gradient(images, axis=(1, 2))
    direction, magnitude = (
        np.round(np.arctan2(gradient_y, gradient_x) / (np.pi / 4)) % 8,
        np.hypot(gradient_y, gradient_x),
    )
    cell_shape = (image_count, size // cell_size, cell_size, size // cell_size, cell_size)
    views = {
        "pixels": images,
        "profiles": np.hstack([images.sum(1), images.sum(2)]),
        "spectrum": np.abs(np.fft.rfft2(images))[:, np.r_[:4, -4:0], :8],
        "edges": np.stack([(magnitude * (direction == d)).reshape(cell_shape).sum((2, 4)) for d in range(8)], axis=1),
    }
    return {name: view.reshape(image_count, -1).astype(np.float32) for name, view in views.items()}


def load_digits_source() -> Source:
    dataset = load_digits()
    source = from_arrays(compute_image_views(dataset.images, cell_size=4), dataset.target)
    source.name = DIGITS_NAME
    return source
