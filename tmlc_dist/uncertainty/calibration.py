"""The default recipe's calibration, fitted to held-out cases."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from tmlc_dist.uncertainty.held_out import HeldOutCases

MAX_LOG_EVIDENCE = 60  # its exponential, summed over the classes, stays within float32


@dataclass(frozen=True)
class Calibration(HeldOutCases):
    """Consensus c becomes evidence exp(βc) − 1: the Dirichlet's mean is softmax(βc), and c = 0 is no evidence."""

    beta: Tensor  # ()
    # () whether the cases come from `calibrate`, and so had no influence on the members
    is_external: Tensor = field(default_factory=lambda: torch.tensor(False))
    # () whether novelty compares a row's evidence with that of its predicted class; False in formats 1 and 2
    compares_class_support: Tensor = field(default_factory=lambda: torch.tensor(True))

    @staticmethod
    def fit(cases: HeldOutCases) -> Calibration:
        from scipy.optimize import minimize_scalar  # slow to import, and prediction does not need it

        # The loss is flat at its minimum, so float32's rounding would move β in its fourth digit.
        consensus, truth, weights = cases.consensus.double(), cases.truth, cases.weights / cases.weights.sum()
        penalty = weights.square().sum().item()  # towards β = 1, as strong as one case

        def compute_loss(log_beta: float) -> float:
            losses = cross_entropy(math.exp(log_beta) * consensus.T, truth, reduction="none")
            return float(losses @ weights.double()) + penalty * log_beta**2

        beta = torch.tensor(minimize_scalar(compute_loss, bounds=(-4, 4)).x if len(truth) else 0.0).exp().float()
        return Calibration(**vars(cases) | {"weights": weights, "beta": beta})

    def compute_evidence(self, consensus: Tensor) -> Tensor:
        """For any (..., K, B)."""
        log_alpha = self.beta * consensus
        excess = log_alpha.amax(-2, keepdim=True).sub_(MAX_LOG_EVIDENCE).relu_()
        return log_alpha.sub_(excess).relu_().exp_().sub_(1)
