"""The default recipe's oversampler, which transfers within-class variation from common classes to rare rows.

A pseudo-row is centre + λ (donor − partner). The donor is a common-class row near the centre in joint evidence, so its
class resembles the centre's. The partner is a row of the donor's class near it in joint evidence, so their difference
carries little class information. Ids are indices into the training rows.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from tmlc_dist.config import Config
from tmlc_dist.data.splitting.splits import compute_class_cap, group_rows_by_class, sample_per_class
from tmlc_dist.oversampling.interpolation import CentreSample, MixturePlan, count_pseudo_rows
from tmlc_dist.oversampling.neighbor_search import find_nearest_neighbors
from tmlc_dist.support.memory import get_memory_budget
from tmlc_dist.support.process_group import SINGLE_PROCESS
from tmlc_dist.support.row_store import RowStore
from tmlc_dist.support.seeds import create_rng

RARE_CLASS_RATIO = 0.1  # a class is rare below this fraction of the largest class's size
MAX_PSEUDO_ROWS_PER_CENTRE, MAX_PSEUDO_ROWS, MAX_DONORS = 30, 50_000, 10_000
DONORS_PER_NEIGHBOR = 4  # a centre has many pseudo-rows, so it needs more donors than a donor needs partners
TRANSFER_STRENGTH = 0.5  # λ for a centre of uncertainty 0; it falls to half at uncertainty 1

# A pass over the rows of a mask: ids (B,), the presence of the views (V, B), and joint evidence (K, B).
type EvidencePass = Callable[[np.ndarray], Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]]


@dataclass(frozen=True)
class FeatureTransferOversampler:
    config: Config

    def sample_centres(self, labels: np.ndarray) -> CentreSample:
        """Cycle through the rows of each rare class as centres."""
        class_sizes, rng = np.bincount(labels), create_rng(self.config.seed, "centres")
        pseudo_counts = np.minimum(
            count_pseudo_rows(class_sizes, self.config), MAX_PSEUDO_ROWS_PER_CENTRE * class_sizes
        ) * (class_sizes < RARE_CLASS_RATIO * class_sizes.max())
        pseudo_counts = np.minimum(pseudo_counts, compute_class_cap(pseudo_counts, MAX_PSEUDO_ROWS))
        centres = [
            np.resize(rng.permutation(rows), count)
            for rows, count in zip(group_rows_by_class(labels), pseudo_counts, strict=True)
        ]
        return CentreSample(np.concatenate(centres), np.ones(pseudo_counts.sum(), int))

    def plan_mixtures(
        self, centre_sample: CentreSample, labels: np.ndarray, is_mixable: np.ndarray, iter_evidence: EvidencePass
    ) -> MixturePlan:
        """Select each centre's donor and partner. Rows of label −1 are excluded. `is_mixable` is a mask of views."""
        config, rng, is_labeled = self.config, create_rng(self.config.seed, "lending"), labels >= 0
        class_sizes = np.bincount(labels[is_labeled])
        donor_counts = class_sizes * (class_sizes >= RARE_CLASS_RATIO * class_sizes.max())
        is_donor = np.zeros(len(labels), bool)
        is_donor[is_labeled] = sample_per_class(
            labels[is_labeled], np.minimum(donor_counts, compute_class_cap(donor_counts, MAX_DONORS)), rng
        )
        is_required = is_donor | np.isin(np.arange(len(labels)), centre_sample.centres)
        present, uncertainty = np.zeros((len(labels), len(is_mixable)), np.uint8), np.zeros(len(labels), np.float32)
        memory_budget = get_memory_budget(config.memory_gb, SINGLE_PROCESS) / 8
        with closing(
            RowStore(np.where(is_donor, 0, 1), is_required, len(class_sizes), memory_budget, config.scratch)
        ) as vectors:
            for ids, discount, joint in iter_evidence(is_required):
                vectors.write(ids, joint.T)
                present[ids] = discount.T > 0
                uncertainty[ids] = 1 - np.exp(joint[labels[ids], np.arange(len(ids))] - np.logaddexp.reduce(joint))
            pool, (centres, centre_indices) = (
                np.flatnonzero(is_donor),
                np.unique(centre_sample.centres, return_inverse=True),
            )
            neighbors, recall = find_nearest_neighbors(
                vectors, 0, pool, centres, DONORS_PER_NEIGHBOR * config.neighbors, SINGLE_PROCESS, rng
            )
            donors = neighbors[centre_indices, rng.integers(neighbors.shape[1], size=len(centre_indices))]
            unique_donors, donor_indices = np.unique(donors, return_inverse=True)
            neighbors, _ = find_nearest_neighbors(
                vectors, 0, pool, unique_donors, config.neighbors, SINGLE_PROCESS, rng
            )
        partners = neighbors[donor_indices, rng.integers(neighbors.shape[1], size=len(donor_indices))]
        parents = np.column_stack([centre_sample.centres, donors, partners])

        strength = (
            TRANSFER_STRENGTH * (1 - uncertainty[centre_sample.centres] / 2) * (labels[donors] == labels[partners])
        )
        transfer_weights = strength[:, None] * (present[parents].all(1) & is_mixable)
        weights = np.stack([present[centre_sample.centres], transfer_weights, -transfer_weights], 2).astype(np.float32)
        return MixturePlan(parents, weights, centre_sample.copies, recall)
