"""Uncertainty-guided oversampling (Eqs. 9 to 13). Ids are indices into the training rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from tmlc_dist.config import Config
from tmlc_dist.cpu_kernels.rows import mix_rows
from tmlc_dist.data.splitting.splits import compute_class_cap, group_rows_by_class
from tmlc_dist.oversampling.neighbor_search import find_nearest_neighbors
from tmlc_dist.support.memory import get_memory_budget, iter_row_chunks
from tmlc_dist.support.process_group import ProcessGroup
from tmlc_dist.support.row_store import RowStore
from tmlc_dist.support.seeds import create_rng

DEFAULT_MAX_PSEUDO_ROWS = 1_000_000  # raised to the number of real rows if that is larger
# A search over all classes scans a fixed fraction of the rows per centre. Sampling the centres from at most this many
# rows keeps the total cost linear in the row count.
MAX_CENTRES = 2**17

# A pass over this rank's rows: ids (B,), the views' evidence (V, K, B), discounts (V, B), joint evidence (K, B).
type EvidencePass = Callable[[], Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]]


@dataclass(frozen=True)
class CentreSample:
    """The centres of the pseudo-rows. It depends only on the labels, so its size is known before training.

    Eq. 13 is a function of the centre, so pseudo-rows with one centre are copies of one mixture, computed once.
    """

    centres: np.ndarray  # (M,) the centre of each mixture
    copies: np.ndarray  # (M,) the number of pseudo-rows that are copies of it


EMPTY_CENTRE_SAMPLE = CentreSample(np.zeros(0, int), np.zeros(0, int))


@dataclass(frozen=True)
class MixturePlan:
    """Each mixture's parents and weights, which are also its provenance."""

    parents: np.ndarray  # (M, R + 1) the centre, then its neighbours
    weights: np.ndarray  # (M, V, R + 1) summing to 1 for each view the centre has, and 0 for the others
    copies: np.ndarray  # (M,)
    recall: float  # of the neighbour search


@dataclass(frozen=True)
class InterpolationOversampler:
    """The paper's oversampler: a pseudo-row is a weighted mean of a row and its neighbours in joint evidence."""

    config: Config

    def sample_centres(self, labels: np.ndarray) -> CentreSample:
        return draw_centres(labels, self.config)

    def plan_mixtures(
        self,
        centre_sample: CentreSample,
        labels: np.ndarray,
        is_local: np.ndarray,
        shape: tuple[int, int],
        iter_evidence: EvidencePass,
        group: ProcessGroup,
    ) -> MixturePlan:
        return make_plan(centre_sample, labels, is_local, shape, iter_evidence, self.config, group)


def count_pseudo_rows(class_sizes: np.ndarray, config: Config) -> np.ndarray:
    """Return the pseudo-rows per class that reach the largest class's size, or the largest size within the limits."""
    max_count = (
        max(DEFAULT_MAX_PSEUDO_ROWS, class_sizes.sum()) if config.max_pseudo_rows is None else config.max_pseudo_rows
    )
    if config.max_pseudo_ratio is not None:
        max_count = min(max_count, int(config.max_pseudo_ratio * class_sizes.sum()))
    if config.oversampling == "none" or not config.epochs[1]:
        max_count = 0
    ascending = np.sort(class_sizes[class_sizes > 0])
    target_size = min(ascending[-1], ((max_count + ascending.cumsum()) // np.arange(1, len(ascending) + 1)).min())
    return np.where(class_sizes > 0, np.maximum(target_size - class_sizes, 0), 0)


def draw_centres(labels: np.ndarray, config: Config) -> CentreSample:
    rng = create_rng(config.seed, "centres")
    pseudo_counts, pools = count_pseudo_rows(np.bincount(labels), config), group_rows_by_class(labels)
    if config.neighbor_scope == "any" and (sizes := np.bincount(labels) * (pseudo_counts > 0)).sum() > MAX_CENTRES:
        max_pool_size = compute_class_cap(sizes, MAX_CENTRES)
        pools = [rng.permutation(rows)[:max_pool_size] for rows in pools]
    class_centres = [
        np.sort(rng.choice(rows, count) if config.centres == "random" else np.resize(rng.permutation(rows), count))
        for rows, count in zip(pools, pseudo_counts, strict=True)
    ]
    centres = np.concatenate(class_centres)
    if config.oversampling == "random":
        return CentreSample(centres, np.ones_like(centres))
    run_starts = np.flatnonzero(np.diff(centres, prepend=-1))
    return CentreSample(centres[run_starts], np.diff(run_starts, append=len(centres)))


def compute_entropy_weights(class_evidence: np.ndarray, total_evidence: np.ndarray, class_count: int) -> np.ndarray:
    """Eqs. 11 to 13 before normalising, from each parent's evidence for the centre's class and its total evidence.

    The last axis is the parents, with the centre first.
    """
    class_evidence, total_evidence = class_evidence.astype(np.float64), total_evidence.astype(np.float64)
    alpha = (class_evidence + class_evidence[..., :1]) / 2 + 1
    strength = (total_evidence + total_evidence[..., :1]) / 2 + class_count
    return 1 / np.maximum(np.exp(class_count / strength) * np.log(strength / alpha), 1e-12)


def make_plan(
    centre_sample: CentreSample,
    labels: np.ndarray,
    is_local: np.ndarray,
    shape: tuple[int, int],
    iter_evidence: EvidencePass,
    config: Config,
    group: ProcessGroup,
) -> MixturePlan:
    """Find each centre's neighbours and their weights. `is_local` marks this rank's rows, and `shape` is (V, K)."""
    view_count, class_count = shape
    parents, recall = _find_parents(centre_sample.centres, labels, is_local, class_count, iter_evidence, config, group)
    # Three numbers per parent and view are stored, instead of the full evidence of every row.
    parent_statistics = np.zeros((3, view_count, parents.size), np.float32)
    parent_slots = sparse.csr_array(
        (np.ones(parents.size, bool), (parents.ravel(), np.arange(parents.size))), shape=(len(labels), parents.size)
    )
    for ids, view_evidence, discount, _ in iter_evidence():
        row, slot = parent_slots[ids].nonzero()
        label = labels[centre_sample.centres[slot // parents.shape[1]]]
        parent_statistics[:, :, slot] = view_evidence[:, label, row], view_evidence.sum(1)[:, row], discount[:, row] > 0
    parent_statistics = group.sum_across_ranks(parent_statistics).reshape(3, view_count, *parents.shape).swapaxes(1, 2)

    rng = create_rng(config.seed, "weights")
    weights = np.empty((len(parents), view_count, parents.shape[1]), np.float32)
    for part in iter_row_chunks(len(parents), 8 * weights[0].size):
        class_evidence, total_evidence, present = parent_statistics[:, part]
        raw_weights = (
            1 - rng.random(class_evidence.shape)
            if config.oversampling == "random"
            else compute_entropy_weights(class_evidence, total_evidence, class_count)
        )
        raw_weights *= present * present[..., :1]
        raw_weights[..., 1:] *= (parents[part, 1:] != parents[part, :1])[:, None]
        weights[part] = raw_weights / np.maximum(raw_weights.sum(-1, keepdims=True), np.finfo(float).tiny)
    return MixturePlan(parents, weights, centre_sample.copies, recall)


def _find_parents(
    centres: np.ndarray,
    labels: np.ndarray,
    is_local: np.ndarray,
    class_count: int,
    iter_evidence: EvidencePass,
    config: Config,
    group: ProcessGroup,
) -> tuple[np.ndarray, float]:
    pool_ids = labels if config.neighbor_scope == "same" else np.zeros_like(labels)
    # An eighth of the budget, since the FAISS index copies these vectors and the features are in memory too.
    joint = group.run_on_all_ranks(
        lambda: RowStore(
            pool_ids, is_local, class_count, get_memory_budget(config.memory_gb, group) / 8, config.scratch
        )
    )

    def store_evidence() -> None:
        for ids, _, _, vectors in iter_evidence():
            joint.write(ids, vectors.T)

    group.run_on_all_ranks(store_evidence)
    queries, inverse = np.unique(centres, return_inverse=True)
    neighbors = np.empty((len(queries), config.neighbors), np.int64)
    rng, hit_count = create_rng(config.seed, "neighbors"), 0.0
    pools = group_rows_by_class(pool_ids)
    for block, query_indices in enumerate(group_rows_by_class(pool_ids[queries])):
        if len(query_indices):
            neighbors[query_indices], recall = find_nearest_neighbors(
                joint, block, pools[block], queries[query_indices], config.neighbors, group, rng
            )
            hit_count += recall * len(query_indices)
    joint.close()
    return np.column_stack([centres, neighbors[inverse]]), hit_count / len(queries)


def mix_parents(table: np.ndarray, parents: np.ndarray, weights: np.ndarray, spans: list[int]) -> np.ndarray:
    """Apply Eq. 10 to the packed rows of `table`. A parent of −1 is skipped."""
    rows = np.zeros((len(parents), table.shape[1]), np.float32)
    mix_rows(table, parents, weights, np.cumsum([0, *spans]), rows)
    return rows


def iter_mixtures(
    plan: MixturePlan, real_rows: RowStore, spans: list[int], group: ProcessGroup
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield the mixtures of `plan` in chunks. Each rank contributes its local parents."""
    for part in iter_row_chunks(len(plan.parents), real_rows.width):
        yield (
            part,
            group.sum_across_ranks(mix_parents(*real_rows.fetch_rows(plan.parents[part]), plan.weights[part], spans)),
        )
