"""Tensor operations keep to their module's device. Fake CUDA tensors check that on a machine without a GPU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tests.support.fitting import make_xor_with_rare_class
from tmlc_dist import TMLCClassifier
from tmlc_dist.features import MultiViewFeatures

VIEWS, LABELS = make_xor_with_rare_class(with_sparse_view=True)
VIEWS["c"] = (4 * VIEWS["c"]) ** 5  # heavy tails


@pytest.mark.parametrize(
    "settings",
    [{"recipe": "paper"}, {"hidden": (4,)}, {"config": {"members": (), "joint_epochs": 60, "landmarks": 100}}],
    ids=["paper", "perceptrons", "joint network"],
)
def test_transforms_and_networks_compute_evidence_on_the_gpu(settings):
    model = TMLCClassifier(epochs=(1, 1), **settings).fit(VIEWS, LABELS).model_
    assert ("joint_network" in model.members) == ("config" in settings)
    model.patterns = None  # fitted after training, on the CPU
    modules = torch.nn.ModuleList([*model.transforms, *model.members.values()])
    with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
        for module in modules.modules():
            for tensors in (module._parameters, module._buffers):
                for name, tensor in tensors.items():
                    if tensor is not None:
                        tensors[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
        views = [torch.empty(5, view.shape[1], device="cuda") for view in VIEWS.values()]
        output = model.combine_members(MultiViewFeatures([t(x) for t, x in zip(model.transforms, views, strict=True)]))
    assert all(tensor.is_cuda for tensor in output if tensor is not None) and output.consensus.shape == (3, 5)
