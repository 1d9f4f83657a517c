"""What each view and feature added to a row's answer, and over many rows how important it is to each class."""

from tmlc_dist.ensemble.explain.explanation import (
    Explanation,
    append_value_views,
    explain_batch,
    explain_source,
    format_inexact_warning,
)
from tmlc_dist.ensemble.explain.importance import Importance, sum_contributions

__all__ = [
    "Explanation",
    "Importance",
    "append_value_views",
    "explain_batch",
    "explain_source",
    "format_inexact_warning",
    "sum_contributions",
]
