"""From the user's views to the features that members read. Each view has one transform, fitted to training rows."""

from tmlc_dist.features.base import ViewTransform, clean_views, transform_views
from tmlc_dist.features.kernels import KernelFeatures
from tmlc_dist.features.landmarks import StandardizedFeatures
from tmlc_dist.features.records import MultiViewFeatures, SparseRows, ViewFeatures
from tmlc_dist.features.scaling import Scaler
from tmlc_dist.features.sparse import SparseFeatures

__all__ = [
    "TRANSFORMS",
    "KernelFeatures",
    "MultiViewFeatures",
    "Scaler",
    "SparseFeatures",
    "SparseRows",
    "StandardizedFeatures",
    "ViewFeatures",
    "ViewTransform",
    "clean_views",
    "transform_views",
]
TRANSFORMS: dict[str, type[ViewTransform]] = {
    transform.name: transform for transform in (Scaler, StandardizedFeatures, KernelFeatures, SparseFeatures)
}
