"""Drift statistics over the most recently scored rows, for GET /health."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tmlc_dist.data.matrices import Matrix
from tmlc_dist.ensemble.model import Model
from tmlc_dist.ensemble.rate_drift import RateDriftDetector
from tmlc_dist.uncertainty.drift import DRIFT_FIELDS, DriftDetector
from tmlc_dist.uncertainty.opinion import Opinion
from tmlc_dist.uncertainty.policy import Policy

RECENT_ROWS, BLOCK_ROWS = 1000, 50


class DriftMonitor:
    def __init__(self, model: Model, policy: Policy) -> None:
        self._schema, self._policy, self._rate_drift = model.schema, policy, RateDriftDetector(model, policy)
        # The rate counts of the recent rows, in blocks of whole requests. A block's first count is its row count.
        self._count_blocks = [self._rate_drift.create_counts()]
        # The total row count, and the last RECENT_ROWS values of some `Opinion` fields. The scoring thread replaces
        # the tuple atomically, so a reader needs no lock.
        self._state: tuple[int, dict[str, np.ndarray]] = 0, {}

    def record_batch(self, views: Sequence[Matrix], opinion: Opinion) -> None:
        counts, blocks = self._rate_drift.count_batch(views, opinion.choice), self._count_blocks
        blocks = [*blocks, counts] if blocks[-1][0] >= BLOCK_ROWS else [*blocks[:-1], blocks[-1] + counts]
        while sum(block[0] for block in blocks[1:]) >= RECENT_ROWS:
            del blocks[0]
        self._count_blocks = blocks
        row_count, previous = self._state
        window = {name: getattr(opinion, name) for name in ("reason", *DRIFT_FIELDS)}
        if previous:
            window = {name: np.concatenate([previous[name], values]) for name, values in window.items()}
        self._state = row_count + len(opinion.reason), {name: rows[-RECENT_ROWS:] for name, rows in window.items()}

    def get_summary(self) -> dict[str, Any]:
        (row_count, window), drift = self._state, DriftDetector(self._schema, self._policy)
        if row_count:
            drift.add_batch(*(window[name] for name in DRIFT_FIELDS))
        return {
            "rows": row_count,
            "recent_rows": min(row_count, RECENT_ROWS),
            "unfamiliar_share": float(np.mean(window["reason"] == "unfamiliar")) if row_count else None,
            "abstained_share": float(np.mean(window["reason"] != "")) if row_count else None,
            "warnings": drift.format_warnings() + self._rate_drift.format_warnings(np.sum(self._count_blocks, 0)),
        }
