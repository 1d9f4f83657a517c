"""The joint network: one perceptron over all the views, which can learn what no view shows alone."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import hardsigmoid, softplus

from tmlc_dist.cpu_kernels.matmul import apply_linear
from tmlc_dist.features.records import compute_gates
from tmlc_dist.members.weighting import compute_absence_factors
from tmlc_dist.optimization.feature_store import FeatureBlock
from tmlc_dist.support.torch_state import fork_seeded_rng

DEPTH = 3
MAX_TABLE_FLOATS = 2**20  # of the first layer for a sparse view, which reads the most frequent columns
LOG_EVIDENCE_RANGE = 9  # a class that is e⁻⁹ times as likely as the average class has almost no evidence


def convert_logits_to_evidence(logits: Tensor) -> Tensor:
    """Non-negative (K, B) evidence whose differences are those of the logits, except among very unlikely classes."""
    return softplus(logits.log_softmax(0) + (math.log(len(logits)) + LOG_EVIDENCE_RANGE))


class JointNetwork(nn.Module):
    """From encoded rows to logits (1, K, B).

    An absent view is read as its mean, with a flag of −1 where a present view has 0. The flags' weights start at 0, so
    an absence that never occurred in training has no effect of its own.
    """

    absence_factors: Tensor  # (V,) on the evidence of a row that lacks the view, fitted on held-out rows
    view_columns: Tensor  # (V, dense columns) 1 where the column belongs to the view
    is_flag: Tensor  # (dense columns,) 1 or 0

    def __init__(
        self, spans: Sequence[int], sparse_inputs: Mapping[int, int], class_count: int, width: int, seed: int
    ) -> None:
        """`spans` are the views' dense column counts, and `sparse_inputs` the input counts by sparse view."""
        super().__init__()
        self.spans, self.width, self.sparse_views = list(spans), width, list(sparse_inputs)
        views = torch.arange(len(spans)).repeat_interleave(torch.tensor(self.spans))
        self.register_buffer("absence_factors", torch.ones(len(spans)))
        self.register_buffer("view_columns", torch.eye(len(spans))[:, views], persistent=False)
        self.register_buffer("is_flag", torch.diff(views, append=views[-1:] + 1).float(), persistent=False)
        with fork_seeded_rng(seed):
            sizes = [len(views), *[width] * DEPTH, class_count]
            self.layers = nn.ModuleList(nn.Linear(*size, dtype=torch.float32) for size in pairwise(sizes))
            for layer, input_count in zip(self.layers, sizes, strict=False):
                nn.init.normal_(layer.get_parameter("weight"), std=(2 * max(input_count, 16)) ** -0.5)
            self.layers[0].get_parameter("weight").data.mul_(1 - self.is_flag)
            lengths = (min(count, MAX_TABLE_FLOATS // width) for count in sparse_inputs.values())
            self.tables = nn.ParameterList(0.02 * torch.randn(length, width, dtype=torch.float32) for length in lengths)

    def forward(self, block: FeatureBlock, gates: Tensor, noise: Tensor | None = None) -> Tensor:
        """`gates`, (B, V), scale the views. In training, `noise`, (depth, B, width), scales the hidden units."""
        first_layer, *later_layers = self.layers
        hidden = apply_linear(first_layer, (gates @ self.view_columns).mul_(block.dense).sub_(self.is_flag))
        for v, table in zip(self.sparse_views, self.tables, strict=True):
            hidden = hidden + block.sparse[v].multiply_table(table) * gates[:, v, None]
        for i, layer in enumerate(later_layers):
            hidden = hidden * hardsigmoid(2 * hidden)
            hidden = apply_linear(layer, hidden if noise is None else hidden * noise[i])
        return hidden.T[None]

    def compute_evidence(self, block: FeatureBlock, discount: Tensor) -> Tensor:
        """Evidence (K, B), which falls with the mean discount and with the absence factor of each masked view."""
        gates = compute_gates(discount)
        factor = (self.absence_factors + (1 - self.absence_factors) * gates).prod(1)
        return convert_logits_to_evidence(self(block, gates)[0]) * (discount.mean(0) * factor)

    @torch.no_grad()
    def fit_absence_factors(self, block: FeatureBlock, truth: Tensor, weights: Tensor) -> None:
        """From held-out rows."""
        masks = torch.cat([torch.ones(1, len(self.spans)), 1 - torch.eye(len(self.spans))]).to(truth.device)
        logits = [self(block, gates.expand(len(truth), -1))[0] for gates in masks]
        self.absence_factors.copy_(compute_absence_factors(logits, truth, weights))
