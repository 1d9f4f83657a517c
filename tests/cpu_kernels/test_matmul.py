"""The oneDNN path, forced on whatever the processor, against torch's public operators."""

import pytest
import torch

from tmlc_dist.cpu_kernels import matmul

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch lacks oneDNN")


@pytest.fixture(autouse=True)
def require_onednn(monkeypatch):
    monkeypatch.setattr(matmul, "USE_ONEDNN", True)
    for module, fallback in ((torch, "mm"), (matmul, "linear")):
        monkeypatch.setattr(module, fallback, lambda *_, **__: pytest.fail("oneDNN was not used"))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        yield


def test_the_private_operator_multiplies_matrices_in_any_layout():
    left, right = torch.randn(300, 201), torch.randn(200, 151)
    for a in (left[:, :200], left[:, :200].T.contiguous().T):
        for b in (right, right[:, :150], right.T.contiguous().T):
            torch.testing.assert_close(matmul.multiply_tensors(a, b), a @ b, atol=1e-4, rtol=1e-4)


def test_apply_linear_adds_the_bias():
    layer, rows = torch.nn.Linear(200, 150), torch.randn(300, 200)
    torch.testing.assert_close(matmul.apply_linear(layer, rows), layer(rows), atol=1e-4, rtol=1e-4)


def test_a_prepared_product_reads_the_current_buffers():
    left, right, out = torch.zeros(300, 200), torch.randn(200, 150), torch.empty(300, 150)
    multiply = matmul.prepare_matmul(left, right, out)
    left.normal_()
    multiply()
    torch.testing.assert_close(out, left @ right, atol=1e-4, rtol=1e-4)
