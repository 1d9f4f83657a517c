"""A training step of the joint network, against its matrix products alone and the same step in plain PyTorch."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, relu

from benchmarks.support import measure_seconds, select_size
from tmlc_dist import opinions
from tmlc_dist.cpu_kernels.matmul import multiply_tensors
from tmlc_dist.members.joint_network.network import DEPTH, JointNetwork
from tmlc_dist.members.joint_network.steps import NOISE_DEVIATION, CompiledStep, Dropout
from tmlc_dist.optimization.adam import Adam
from tmlc_dist.optimization.batches import TrainingBatch
from tmlc_dist.optimization.feature_store import FeatureBlock
from tmlc_dist.optimization.losses import CrossEntropy

SHAPES = ((20, 64, 128), (60, 128, 256), (60, 192, 512), (576, 192, 2048))  # inputs, width, batch
CLASS_COUNT = 20


def make_compiled_step(rows: Tensor, labels: Tensor, width: int) -> Callable[[], None]:
    network = JointNetwork([rows.shape[1]], {}, CLASS_COUNT, width, seed=0)
    adam, objective = Adam(network, 0.1, 0, decoupled=True), CrossEntropy(relu, opinions.consensus)
    step, index = CompiledStep(network, adam.gradient, Dropout.sample_tables(network, 0, 0)), torch.arange(len(rows))
    batch = TrainingBatch(FeatureBlock(rows, {}), torch.stack([index, index % 1000]), labels, len(rows))

    def run_step() -> None:
        step(batch, lambda logits, discount, y, out: objective.compute_gradient(logits, discount, y, 1, 1e-3, out))
        adam.step(1e-4)

    return run_step


def make_autograd_step(rows: Tensor, labels: Tensor, width: int) -> Callable[[], None]:
    layers = nn.ModuleList(
        map(nn.Linear, [rows.shape[1], *[width] * DEPTH], [*[width] * DEPTH, CLASS_COUNT], strict=True)
    )
    optimizer, index = torch.optim.AdamW(layers.parameters(), 1e-4), torch.arange(len(rows))

    def run_step() -> None:
        hidden = layers[0](rows[index])
        for i in range(1, DEPTH + 1):
            hidden = layers[i](nn.functional.hardswish(hidden) * (1 + NOISE_DEVIATION * torch.randn_like(hidden)))
        optimizer.zero_grad()
        cross_entropy(hidden, labels).backward()
        optimizer.step()

    return run_step


def make_matmul_step(rows: Tensor, width: int, multiply: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], object]:
    pairs = []
    for i, (input_size, output_size) in enumerate(
        zip([rows.shape[1], *[width] * DEPTH], [*[width] * DEPTH, CLASS_COUNT], strict=True)
    ):
        x, weight, delta = (
            torch.rand(len(rows), input_size),
            torch.rand(output_size, input_size),
            torch.rand(len(rows), output_size),
        )
        pairs += [(x, weight.T), (delta.T, x), (delta, weight)][: 3 if i else 2]
    return partial(_multiply_all, pairs, multiply)


def _multiply_all(pairs: list[tuple[Tensor, Tensor]], multiply: Callable[[Tensor, Tensor], Tensor]) -> None:
    for pair in pairs:
        multiply(*pair)


def main() -> None:
    torch.set_num_threads(1)
    for input_size, width, batch_size in SHAPES:
        rows, labels = torch.randn(batch_size, input_size), torch.randint(CLASS_COUNT, (batch_size,))
        calls = (
            make_compiled_step(rows, labels, width),
            make_autograd_step(rows, labels, width),
            make_matmul_step(rows, width, torch.mm),
            make_matmul_step(rows, width, multiply_tensors),
        )
        # Interleaved, so that timing noise affects all calls equally.
        step_seconds, autograd_seconds, mkl_seconds, fastest_seconds = np.median(
            [[measure_seconds(call, 20) for call in calls] for _ in range(select_size(9, 1))], 0
        )
        print(
            f"{input_size} inputs, width {width}, batch {batch_size}: {1e6 * step_seconds:.0f} µs; "
            f"plain PyTorch takes {autograd_seconds / step_seconds:.1f}x; "
            f"{step_seconds / mkl_seconds:.2f}x its products by torch.mm, "
            f"{step_seconds / fastest_seconds:.2f}x by the faster library"
        )


if __name__ == "__main__":
    main()
