"""Selection of the unlabelled rows that are most useful to label.

One streaming pass keeps a bounded pool of the rows with the highest utility. Weighted k-means over their joint evidence
then picks one row per cluster, so that the selected rows differ from each other and are typical of their region.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import pyarrow as pa

from tmlc_dist.data import Batch
from tmlc_dist.data.splitting.fingerprints import combine_view_hashes, hash_views
from tmlc_dist.ensemble.model import Model
from tmlc_dist.errors import ConfigError
from tmlc_dist.metrics.outcomes import get_outcome_column, to_list_array
from tmlc_dist.support.faiss_index import create_faiss_index
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.uncertainty.policy import Policy

REASONS = ("unfamiliar", "likely_rare", "near_boundary", "diverse")  # the first that applies
_UNFAMILIAR = REASONS.index("unfamiliar")
POOL_ROWS_PER_SELECTION = 12
# In large data the most useful rows are nearly equal, so the pool also holds a fraction of all rows.
MIN_POOL_FRACTION, MAX_FRACTION_ROWS = 0.01, 10_000
MAX_UNFAMILIAR_FRACTION = 0.2  # of the pool, so that corrupt rows cannot fill it
MIN_UNFAMILIAR_UTILITY, MIN_BOUNDARY_RATIO, MAX_RARE_FRACTION = 0.5, 0.1, 0.25
RARITY_WEIGHT = 0.2  # the utility of a confident row of the smallest class. On its boundary, a row has up to 1
MAX_EMBEDDING_WIDTH, MAX_CLUSTERS = 64, 100


@dataclass(frozen=True)
class SampleSelector:
    """Picklable, so that `score_batch` runs in any process."""

    model: Model
    policy: Policy
    count: int
    is_candidate: np.ndarray  # (N,)
    training_hashes: np.ndarray  # sorted hashes of the rows that are already labelled

    def __post_init__(self) -> None:
        if isinstance(self.count, bool) or not isinstance(self.count, Integral) or self.count < 1:
            raise ConfigError(f"count must be a positive integer, not {self.count!r}.")

    @property
    def pool_size(self) -> int:
        fraction_rows = min(int(MIN_POOL_FRACTION * len(self.is_candidate)), MAX_FRACTION_ROWS)
        return max(POOL_ROWS_PER_SELECTION * self.count, fraction_rows)

    def score_batch(self, batch: Batch) -> pa.Table:
        """Return the rows of `batch` that may enter the pool."""
        opinion, class_counts = self.model.predict_opinion(batch.views, self.policy), self.model.class_counts
        ratio = np.partition(opinion.probability, -2, axis=1)[:, -2] / opinion.confidence
        # The expected size of the smallest class relative to the row's class, from 0 to 1.
        rarity = opinion.probability @ (class_counts.min().clip(1) / class_counts.clip(1)).astype(np.float32)
        is_unfamiliar = opinion.reason == "unfamiliar"
        utility = np.maximum((ratio + RARITY_WEIGHT * rarity) * np.sqrt(rarity), MIN_UNFAMILIAR_UTILITY * is_unfamiliar)
        is_rare = class_counts[opinion.choice] <= MAX_RARE_FRACTION * class_counts.max()
        reason = np.argmax([is_unfamiliar, is_rare, ratio >= MIN_BOUNDARY_RATIO, np.ones_like(is_rare)], axis=0)

        hashes = combine_view_hashes(hash_views(batch.views))
        is_trained = np.not_equal(*(np.searchsorted(self.training_hashes, hashes, side) for side in ("left", "right")))
        rows = np.flatnonzero(self.is_candidate[batch.start : batch.stop] & ~is_trained & (opinion.reason != "no_view"))
        rows = rows[self._find_pool_rows(utility[rows], reason[rows], hashes[rows])]
        columns = {"choice": opinion.choice, "confidence": opinion.confidence, "utility": utility, "reason": reason}
        table = {name: values[rows] for name, values in (columns | {"hash": hashes}).items()}
        return pa.table(table | {"row": batch.start + rows, "embedding": self._embed_evidence(opinion.evidence[rows])})

    def _embed_evidence(self, evidence: np.ndarray) -> pa.Array:
        embedding = np.log1p(evidence)
        if (class_count := evidence.shape[1]) > MAX_EMBEDDING_WIDTH:  # a random projection preserves distances
            rng = create_rng(self.model.config.seed, "selection")
            embedding = embedding @ rng.standard_normal((class_count, MAX_EMBEDDING_WIDTH), np.float32)
        return to_list_array(embedding)

    def _find_pool_rows(self, utility: np.ndarray, reason: np.ndarray, hashes: np.ndarray) -> np.ndarray:
        """Return the ascending indices of the most useful distinct rows. Other rows only make up `count`."""
        is_preferred = np.zeros(len(hashes), bool)
        is_preferred[np.unique(hashes, return_index=True)[1]] = True
        order = np.lexsort((-utility, ~is_preferred))
        is_unfamiliar = reason[order] == _UNFAMILIAR
        is_excess = is_unfamiliar & (is_unfamiliar.cumsum() > max(MAX_UNFAMILIAR_FRACTION * self.pool_size, self.count))
        order = order[~is_excess]
        return np.sort(order[: np.clip(is_preferred[order].sum(), self.count, self.pool_size)])

    def select_rows(self, map_batches: Callable[[Callable[[Batch], pa.Table]], Iterable[pa.Table]]) -> pa.Table:
        """Return `row`, `prediction`, `confidence`, `utility` and `reason` of up to `count` rows, most useful first."""
        tables: list[pa.Table] = []
        for table in map_batches(self.score_batch):
            tables += [table] if len(table) else []
            if sum(map(len, tables)) > 4 * self.pool_size:
                tables = [self._merge_tables(tables)]
        if not tables:
            raise ConfigError("No row can be selected: each has a label, is a training row, or has no view.")
        pool = self._merge_tables(tables)
        selected = pool.take(self._find_diverse_rows(pool)).sort_by([("utility", "descending"), ("row", "ascending")])
        return pa.table(
            {
                "row": selected["row"],
                "prediction": pa.array(self.model.classes).take(selected["choice"]),
                "confidence": selected["confidence"],
                "utility": selected["utility"],
                "reason": pa.array(REASONS).take(selected["reason"]),
            }
        )

    def _merge_tables(self, tables: list[pa.Table]) -> pa.Table:
        table = pa.concat_tables(tables)
        return table.take(self._find_pool_rows(*(table[name].to_numpy() for name in ("utility", "reason", "hash"))))

    def _find_diverse_rows(self, pool: pa.Table) -> np.ndarray:
        if len(pool) <= self.count:
            return np.arange(len(pool))
        embedding, utility = get_outcome_column(pool, "embedding"), pool["utility"].to_numpy()
        embedding, index = embedding - embedding.mean(0), create_faiss_index()
        # The cost of k-means is rows × clusters, so a large `count` is divided among runs of similar predictions.
        order = np.lexsort((np.sort(embedding, 1)[:, -1], pool["choice"].to_numpy()))
        parts = np.array_split(order, math.ceil(self.count / MAX_CLUSTERS))
        counts = map(len, np.array_split(np.arange(self.count), len(parts)))
        return np.concatenate(
            [
                rows[index.find_medoids(embedding[rows], utility[rows] + 1e-6, count)]
                for rows, count in zip(parts, counts, strict=True)
            ]
        )
