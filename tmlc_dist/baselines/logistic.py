"""Class-balanced logistic regression on the standardised, concatenated views."""

from dataclasses import dataclass

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from tmlc_dist.baselines.base import Baseline, ScaledRows


@dataclass(kw_only=True, eq=False, repr=False)
class Logistic(Baseline):
    """`C` is the inverse strength of the L2 penalty, as in scikit-learn."""

    C: PositiveFloat = 1.0
    max_iter: PositiveInt = 1000

    def _resample_rows(self, x: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return x, labels

    def _fit_rows(self, rows: ScaledRows, labels: Tensor) -> None:
        regression = LogisticRegression(class_weight="balanced", max_iter=self.max_iter)
        x, y = self._resample_rows(rows.matrix, labels.numpy())
        # Scaling the loss by C divides the penalty by it. scikit-learn 1.9 and 1.10 name that parameter differently.
        self.regression_ = regression.fit(x, y, sample_weight=np.full(len(y), self.C))

    def _predict_probabilities(self, rows: ScaledRows) -> Tensor:
        return self._predict_with_classifier(self.regression_, rows.matrix)
