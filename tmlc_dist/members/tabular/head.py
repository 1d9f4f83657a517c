"""From a classifier's scores to evidence. Shapes: V views, K classes, C learnt classes, B rows."""

import math

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.cpu_kernels.evidence import convert_scores
from tmlc_dist.features import MultiViewFeatures
from tmlc_dist.support.buffer_module import BufferModule

EVIDENCE_GAIN = math.exp(3)  # a class that is this many times less likely than the average has almost no evidence


class EvidenceHead(BufferModule):
    """A class of probability p gets the evidence log(1 + `gain` · p), so no member can veto a class.

    A class that was too small to learn gets the expected evidence of the others, and so is left to the other members.
    """

    are_logits: Tensor  # () whether the scores are logits, or else proportional to the probabilities
    gain: Tensor  # ()
    class_columns: Tensor  # (K,) each class's column of the scores; C for a class that was not learnt
    absence_factors: Tensor  # (V,) on the evidence of a row that lacks the view

    @staticmethod
    def create(are_logits: bool, is_learnt: np.ndarray, view_count: int) -> EvidenceHead:
        return EvidenceHead(
            are_logits=are_logits,
            gain=np.array(EVIDENCE_GAIN * is_learnt.sum(), np.float32),
            class_columns=np.where(is_learnt, is_learnt.cumsum() - 1, is_learnt.sum()),
            absence_factors=np.ones(view_count, np.float32),
        )

    def forward(self, scores: Tensor, features: MultiViewFeatures) -> Tensor:
        """From (..., B, C) scores, the (..., K, B) evidence."""
        probability = scores.softmax(-1) if self.arrays.are_logits else scores / scores.sum(-1, keepdim=True)
        evidence = (1 + self.gain * probability).log()
        if len(self.arrays.class_columns) > scores.shape[-1]:
            expected = (probability * evidence).sum(-1, keepdim=True)
            evidence = torch.cat([evidence, expected], -1).index_select(-1, self.class_columns)
        presence = (self.absence_factors + (1 - self.absence_factors) * features.gates).prod(1)
        return evidence.mT * (features.discount.mean(0) * presence)

    def convert_rows(self, scores: np.ndarray, features: MultiViewFeatures) -> Tensor:
        """`forward` through a CPU kernel."""
        state, masks = self.arrays, (features.discount.numpy(), features.gates.numpy())
        constants = bool(state.are_logits), state.gain.item(), state.class_columns
        return torch.from_numpy(convert_scores(scores, *constants, *masks, state.absence_factors))
