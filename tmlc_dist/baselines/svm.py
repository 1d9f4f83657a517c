"""A class-balanced support vector machine with an RBF kernel, on the standardised, concatenated views."""

from dataclasses import dataclass

import torch
from pydantic import PositiveFloat
from sklearn.svm import SVC
from torch import Tensor

from tmlc_dist.baselines.base import Baseline, ScaledRows


@dataclass(kw_only=True, eq=False, repr=False)
class SVM(Baseline):
    """The probabilities are a softmax of the classes' votes. They rank the classes, but are not calibrated."""

    C: PositiveFloat = 10.0

    def _fit_rows(self, rows: ScaledRows, labels: Tensor) -> None:
        self.machine_ = SVC(C=self.C, class_weight="balanced").fit(rows.matrix, labels.numpy())

    def _predict_probabilities(self, rows: ScaledRows) -> Tensor:
        votes = torch.from_numpy(self.machine_.decision_function(rows.matrix))
        if votes.ndim == 1:  # two classes have one score, in favour of the second
            votes = torch.stack([-votes, votes], dim=1)
        return self._expand_to_all_classes(votes.softmax(1).numpy(), self.machine_.classes_)
