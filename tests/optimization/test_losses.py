import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Dirichlet, kl_divergence
from torch.nn.functional import cross_entropy, softplus

from benchmarks import plain
from tmlc_dist.config import resolve_config
from tmlc_dist.members.recipes import make_recipe
from tmlc_dist.optimization.losses import Objective, compute_evidential_loss

PAPER = make_recipe(resolve_config({"recipe": "paper"})).objective


@st.composite
def draw_batches(draw):
    views, classes, rows = draw(st.integers(1, 4)), draw(st.integers(2, 12)), draw(st.integers(1, 40))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    logits = torch.tensor(rng.normal(0, draw(st.sampled_from([0.5, 5, 100])), (views, classes, rows))).float()
    return logits, torch.tensor(rng.integers(classes, size=rows)), draw(st.sampled_from([0, 15, 50]))


def compute_gradient(objective, logits, present, labels, epoch, method=None):
    out = torch.empty_like(logits)
    (method or type(objective).compute_gradient)(objective, logits, present, labels, epoch, 1 / len(labels), out)
    return out


def test_worked_loss():
    evidence, label = torch.tensor([[2.0], [1.0], [3.0]]), torch.tensor([0])
    fit = sum(1 / n for n in range(3, 9))  # ψ(9) − ψ(3)
    penalty = kl_divergence(Dirichlet(torch.tensor([1.0, 2, 4])), Dirichlet(torch.ones(3))).item()
    assert compute_evidential_loss(evidence, label, 0.5).item() == pytest.approx(fit + 0.5 * penalty, rel=1e-5)


@given(draw_batches())
def test_loss_and_gradient_equal_the_plain_baselines(batch):
    logits, labels, epoch = batch
    exact = logits.double().requires_grad_()
    expected = plain.compute_total_loss([softplus(view.T) for view in exact], labels, epoch / 50)
    expected.backward()
    present, objective = torch.ones_like(logits[:, 0]), PAPER
    torch.testing.assert_close(objective(logits.double(), present.double(), labels, epoch).mean(), expected.detach())
    torch.testing.assert_close(
        compute_gradient(objective, logits, present, labels, epoch), exact.grad.float(), atol=1e-5, rtol=1e-3
    )


@given(draw_batches())
def test_closed_form_equals_autograd_with_absent_views(batch):
    logits, labels, epoch = batch
    present = (logits[:, 0] > 0).float()
    actual = compute_gradient(PAPER, logits, present, labels, epoch)
    expected = compute_gradient(PAPER, logits.double(), present.double(), labels, epoch, Objective.compute_gradient)
    torch.testing.assert_close(actual, expected.float(), atol=1e-5, rtol=1e-3)
    assert not (actual * (1 - present[:, None])).any()


@given(draw_batches())
def test_calibrated_gradient_equals_that_of_torchs_cross_entropy(batch):
    logits, labels, _ = batch
    discounts, objective = logits[:, 0].tanh().relu(), make_recipe(resolve_config({})).objective
    objective = objective.with_class_sizes(torch.arange(1, logits.shape[1] + 1), beta=0.7)
    exact = logits.double().requires_grad_()
    scores = 0.7 * (softplus(exact + 2) * discounts[:, None]).mean(0) + objective.log_sizes
    cross_entropy(scores.T, labels).backward()
    actual = compute_gradient(objective, logits, discounts, labels, 0)
    torch.testing.assert_close(actual, exact.grad.float(), atol=1e-5, rtol=1e-3)


def test_annealing():
    assert [PAPER.compute_kl_weight(epoch) for epoch in (1, 25, 50, 400)] == [0.02, 0.5, 1, 1]
