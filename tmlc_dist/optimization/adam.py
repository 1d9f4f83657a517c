"""The optimizer."""

import torch
from torch import Tensor, nn


def unflatten_parameters(flat: Tensor, parameters: list[nn.Parameter]) -> list[Tensor]:
    """A flat buffer as one view for each parameter."""
    parts = flat.split([parameter.numel() for parameter in parameters])
    return [part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)]


def release_parameters(network: nn.Module) -> None:
    """After training: move the parameters to the CPU, and out of the optimizer's flat buffer."""
    for parameter in network.cpu().parameters():
        parameter.data, parameter.grad = parameter.data.clone(), None


class Adam:
    """Fused Adam on one flat buffer, of which the network's parameters and gradients become views."""

    def __init__(
        self,
        network: nn.Module,
        weight_decay: float,
        proximal_weight: float,
        decoupled: bool = False,
        beta2: float = 0.999,
    ) -> None:
        """`proximal_weight` is a weight decay towards the initial weights, and `decoupled` selects AdamW."""
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.weights = torch.cat([parameter.detach().flatten() for parameter in parameters])
        self.gradient = torch.zeros_like(self.weights)
        views = unflatten_parameters(self.weights, parameters), unflatten_parameters(self.gradient, parameters)
        for parameter, value, gradient in zip(parameters, *views, strict=True):
            parameter.data, parameter.grad = value, gradient
        self.state = {name: torch.zeros_like(self.weights) for name in ("exp_avg", "exp_avg_sq")}
        self.state["step"] = self.weights.new_zeros(())
        self.state["initial_weights"] = self.weights.clone() if proximal_weight else self.weights.new_zeros(0)
        self.weight_decay, self.proximal_weight, self.beta2 = weight_decay, proximal_weight, beta2
        # The kernels behind `torch.optim.Adam(fused=True)`, whose wrapper costs as much as a whole small step.
        self.kernel = torch._fused_adamw_ if decoupled else torch._fused_adam_

    def reset_moments(self) -> None:
        for name in ("exp_avg", "exp_avg_sq", "step"):
            self.state[name].zero_()

    def step(self, learning_rate: float) -> None:
        exp_avg, exp_avg_sq, step, initial_weights = self.state.values()
        if self.proximal_weight:
            self.gradient.add_(self.weights - initial_weights, alpha=self.proximal_weight)
        self.kernel(
            [self.weights], [self.gradient], [exp_avg], [exp_avg_sq], [], [step.add_(1)],
            lr=learning_rate, beta1=0.9, beta2=self.beta2, weight_decay=self.weight_decay, eps=1e-8,
            amsgrad=False, maximize=False,
        )  # fmt: skip
