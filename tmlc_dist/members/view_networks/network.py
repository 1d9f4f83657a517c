"""One evidential network for each view. The result is logits (V, K, B)."""

import copy
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from tmlc_dist.config import Config
from tmlc_dist.errors import ConfigError
from tmlc_dist.features import MultiViewFeatures, ViewFeatures, ViewTransform
from tmlc_dist.support.torch_state import fork_seeded_rng

MAX_STACKED_WEIGHTS = 2**15  # above this, copying the heads into one tensor takes longer than it saves


class ViewNetworks(nn.Module):
    """For each view, an optional encoder and a linear head.

    `heads[v]` is (K, inputs), followed by a column for the bias if there is one. The bias's input is the discount.
    """

    def __init__(
        self, transforms: Sequence[ViewTransform], class_count: int, config: Config, encoders: list[nn.Module] | None
    ) -> None:
        super().__init__()
        widths = [transform.width for transform in transforms]
        self.transforms, self.spans = list(transforms), [width + 1 for width in widths]
        self.has_custom_encoders = encoders is not None
        with fork_seeded_rng(config.seed):
            if encoders is None and config.hidden:
                encoders = [_build_perceptron(width, config) for width in widths]
            self.encoders = nn.ModuleList(encoders).float()
            input_counts = [transform.input_count for transform in transforms]
            if encoders:
                input_counts = list(map(_measure_output_width, encoders, widths, strict=True))
            # A constant view has no kernel features, and torch warns of an empty layer.
            layers = [nn.Linear(max(count, 1), class_count, dtype=torch.float32) for count in input_counts]
        heads = [
            torch.column_stack([layer.weight, layer.bias])
            if encoders or transform.has_bias
            else layer.weight[:, :count]
            for layer, count, transform in zip(layers, input_counts, transforms, strict=True)
        ]
        self.heads = nn.ParameterList(head.detach() for head in heads)
        self.is_dense_linear = not encoders and not any(transform.is_sparse for transform in transforms)
        is_uniform = len(set(widths)) == len({head.shape for head in heads}) == 1
        self._stacks_heads = self.is_dense_linear and is_uniform and sum(map(torch.numel, heads)) <= MAX_STACKED_WEIGHTS

    def forward(self, features: MultiViewFeatures) -> Tensor:
        heads, views = list(self.heads.parameters()), features.views
        if self._stacks_heads and not self.transforms[0].has_bias:  # a small batch's time is mostly dispatch overhead
            values = torch.cat([view.values for view in views], 1)
            return torch.stack([*heads]) @ values.T.unflatten(0, (len(heads), heads[0].shape[1]))
        if not self.encoders:
            return torch.stack(list(map(apply_head, self.transforms, heads, views, strict=True)))
        logits = []
        for encoder, head, view in zip(self.encoders, heads, views, strict=True):
            encoded = encoder(view.values.clone() if self.has_custom_encoders else view.values)  # it may work in place
            logits.append(head.mm(torch.column_stack([encoded, view.discount]).t()))
        return torch.stack(logits)


def apply_head(transform: ViewTransform, head: Tensor, view: ViewFeatures) -> Tensor:
    """The logits (K, B) of a linear head."""
    if view.sparse:
        return view.sparse.multiply_table(head.T).T
    if transform.has_bias:
        return head.mm(torch.cat([view.values, view.discount[:, None]], 1).t())
    return head.mm(view.values.t())


def _build_perceptron(width: int, config: Config) -> nn.Module:
    activation = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid}[config.hidden_activation]
    sizes = pairwise((width, *config.hidden))
    return nn.Sequential(*(layer for size in sizes for layer in (nn.Linear(*size), activation())))


def _measure_output_width(encoder: nn.Module, width: int) -> int:
    try:
        with torch.no_grad():
            _, output_width = encoder.cpu().eval()(torch.zeros(2, width, dtype=torch.float32)).shape
    except (RuntimeError, ValueError, AttributeError) as error:
        raise ConfigError(
            f"The encoder of a view of width {width} must map float32 (rows, {width}) to (rows, any width): {error}"
        ) from error
    return int(output_width)


def copy_encoders(
    view_names: Sequence[str], encoders: Sequence[nn.Module] | Mapping[str, nn.Module]
) -> list[nn.Module]:
    """Copies of the user's modules, in the order of the views, so that training does not change the originals."""
    modules: list = [encoders.get(name) for name in view_names] if isinstance(encoders, Mapping) else list(encoders)
    if len(encoders) != len(view_names) or not all(isinstance(module, nn.Module) for module in modules):
        raise ConfigError(f"`encoders` must hold one torch.nn.Module for each view: {', '.join(view_names)}.")
    return copy.deepcopy(modules)
