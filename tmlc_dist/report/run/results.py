"""The stored results of a finished run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tmlc_dist.report.page import Gallery

type Metrics = dict[str, Any]


@dataclass(frozen=True)
class RunResults:
    metrics: Metrics  # as in metrics.json
    settings: dict[str, Any]
    baseline: Metrics | None = None  # as in baseline.json
    importance: pa.Table | None = None  # as in importance.csv: view, feature, class, importance, optionally stability
    label_scores: pa.Table | None = None  # as in label_issues.csv
    galleries: Sequence[Gallery] = ()  # thumbnails of held-out rows

    @property
    def fitted_baseline(self) -> Metrics | None:
        """The baseline's metrics, or None if it was skipped."""
        return self.baseline if self.baseline and "skipped" not in self.baseline else None
