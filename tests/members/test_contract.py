"""What every registered member must do."""

import pickle

import numpy as np
import pytest
import torch

from tests.support.fitting import SHORT, fit, make_xor_with_rare_class
from tmlc_dist.config import RECIPES
from tmlc_dist.features import transform_views
from tmlc_dist.members.attribution import subtract_pairs
from tmlc_dist.members.base import ModelSpec
from tmlc_dist.members.registry import MEMBERS
from tmlc_dist.training.ensemble_trainer import EnsembleTrainer

VIEWS, LABELS = make_xor_with_rare_class(with_sparse_view=True)
VIEWS["c"][:, 1] += LABELS  # so that a linear member has something to learn


@pytest.fixture(scope="module")
def model():
    def keep_all_members(trainer):
        trainer.model.weights = dict.fromkeys(trainer.model.members, 1.0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EnsembleTrainer, "_fit_weights", keep_all_members)
        return fit((VIEWS, LABELS), **SHORT | {"members": RECIPES["default"]["members"]}).model


@pytest.fixture(params=MEMBERS)
def member(request, model):
    return model.members[request.param]


def select_rows(rows):
    return [view[rows] for view in VIEWS.values()]


@torch.no_grad()
def compute_evidence(model, member, views):
    return member.compute_evidence(transform_views(model.transforms, views))


def test_evidence_is_non_negative_and_better_than_chance(model, member):
    evidence = compute_evidence(model, member, select_rows(slice(None)))
    assert evidence.shape == (3, len(LABELS)) and evidence.min() >= 0
    assert np.mean([(evidence.argmax(0).numpy()[k == LABELS] == k).mean() for k in range(3)]) > 0.6


def test_a_row_gets_the_same_evidence_alone_as_in_a_batch(model, member):
    batch = compute_evidence(model, member, select_rows(slice(50)))
    torch.testing.assert_close(compute_evidence(model, member, select_rows([7])), batch[:, 7:8], atol=1e-4, rtol=1e-4)


def test_a_row_without_views_has_no_evidence(model, member):
    absent = [np.full((2, view.shape[1]), np.nan, np.float32) for view in VIEWS.values()]
    assert not compute_evidence(model, member, absent).any()


def test_a_broken_view_counts_as_an_absent_one(model, member):
    first, *others = select_rows(slice(50))
    broken, absent = (compute_evidence(model, member, [view, *others]) for view in (first + 25, first * np.nan))
    torch.testing.assert_close(broken, absent, atol=1e-2, rtol=1e-2)


def test_values_near_the_float32_limit_give_finite_evidence(model, member):
    first, *others = select_rows(slice(5))
    assert compute_evidence(model, member, [np.sign(first) * np.float32(3e38), *others]).isfinite().all()


def test_the_state_dict_and_a_pickle_restore_it(model, member):
    spec, views = ModelSpec(model.config, list(VIEWS), 3, model.transforms, None), select_rows(slice(50))
    for restored in (type(member).from_state_dict(spec, member.state_dict()), pickle.loads(pickle.dumps(member))):
        assert torch.equal(compute_evidence(model, restored, views), compute_evidence(model, member, views))


def test_attributions_sum_to_the_difference_in_evidence(model, member):
    views, class_pairs = select_rows(slice(30)), torch.tensor([[0, 2] * 15, [1, 0] * 15])
    paths = [transform.create_path(view, False) for transform, view in zip(model.transforms, views, strict=True)]
    base, contributions = member.compute_attributions(paths, class_pairs)
    total = base + sum(path.sum_by_row(values) for path, values in zip(paths, contributions, strict=True))
    expected = subtract_pairs(compute_evidence(model, member, views), class_pairs)
    torch.testing.assert_close(total.float(), expected, atol=1e-3, rtol=0)
