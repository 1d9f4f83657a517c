"""From logits to non-negative evidence."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import softplus

type Activation = Callable[[Tensor], Tensor]
SOFTPLUS_SHIFT = 2  # makes softplus nearly linear around 0, so that the views' logits add up


def apply_squared_softplus(logits: Tensor) -> Tensor:
    return softplus(logits).square()


def apply_shifted_softplus(logits: Tensor) -> Tensor:
    return softplus(logits + SOFTPLUS_SHIFT)


ACTIVATIONS: dict[str, Activation] = {  # by the values of the setting `evidence`
    "softplus": softplus,
    "softplus-squared": apply_squared_softplus,
    "softplus-raised": apply_shifted_softplus,
}


def compute_view_evidence(activation: Activation, logits: Tensor, discount: Tensor) -> Tensor:
    """Evidence (V, K, B) from logits of that shape and discounts (V, B). An absent view gives none."""
    return activation(logits) * discount.unsqueeze(1)
