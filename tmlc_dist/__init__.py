"""Trusted multi-view classification of long-tailed data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tmlc_dist.data import load_views
    from tmlc_dist.estimator import TMLCClassifier

__all__ = ["TMLCClassifier", "load_views"]
_HOMES = {"TMLCClassifier": "estimator", "load_views": "data"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `tmlc --help` and the readers do not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
