"""Logistic regression after imbalanced-learn's SMOTE."""

from dataclasses import dataclass

import numpy as np
from pydantic import PositiveInt

from tmlc_dist.baselines.logistic import Logistic
from tmlc_dist.errors import require_extra

with require_extra("baselines", "smote-logistic"):
    from imblearn.over_sampling import SMOTE, RandomOverSampler


@dataclass(kw_only=True, eq=False, repr=False)
class SmoteLogistic(Logistic):
    """Oversamples each class to the largest's size. A small class uses fewer neighbours; a single row is copied."""

    n_neighbors: PositiveInt = 5

    def _resample_rows(self, x: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        classes, class_sizes = np.unique(labels, return_counts=True)
        neighbor_counts, rng = np.minimum(class_sizes - 1, self.n_neighbors), np.random.RandomState(self.seed_)
        for k in np.unique(neighbor_counts).tolist():
            sampler = SMOTE(k_neighbors=k) if k else RandomOverSampler()
            sampler.set_params(
                sampling_strategy=dict.fromkeys(classes[neighbor_counts == k], class_sizes.max()), random_state=rng
            )
            x, labels = sampler.fit_resample(x, labels)
        return x, labels
