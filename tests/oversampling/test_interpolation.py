from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import plain
from tests.oversampling.stores import create_store
from tests.support import make_views
from tmlc_dist.config import resolve_config
from tmlc_dist.oversampling import interpolation
from tmlc_dist.oversampling.interpolation import count_pseudo_rows, draw_centres, iter_mixtures, make_plan
from tmlc_dist.support.process_group import SINGLE_PROCESS


def create_plan(labels, evidence, present, **settings):
    config, ids = resolve_config({"recipe": "paper"}, settings), np.arange(len(labels))
    batch = ids, evidence, present, evidence.sum(0) / present.sum(0)
    return make_plan(
        draw_centres(labels, config), labels, ids >= 0, evidence.shape[:2], lambda: [batch], config, SINGLE_PROCESS
    )


@pytest.fixture
def case():
    views, labels = make_views([30, 8, 1])
    evidence = np.random.default_rng(0).gamma(1, 5, (2, 3, len(labels))).astype(np.float32)
    return list(views.values()), labels, evidence, np.ones((2, len(labels)), np.float32)


@pytest.mark.parametrize("budget", [np.inf, 0])
def test_pseudo_rows_equal_the_plain_baselines(case, budget):
    views, labels, evidence, present = case
    plan = create_plan(labels, evidence, present)
    with closing(create_store(np.column_stack([views[0], present[0], views[1], present[1]]), budget)) as real_rows:
        rows = np.vstack([rows for _, rows in iter_mixtures(plan, real_rows, [9, 6], SINGLE_PROCESS)])
    tensors = [torch.tensor(view) for view in views], [torch.tensor(view.T) for view in evidence]
    expected = plain.make_pseudo_rows(*tensors, torch.tensor(labels), torch.tensor(plan.parents[:, 0]), 5)
    np.testing.assert_allclose(
        rows, np.column_stack([expected[0], [1] * len(rows), expected[1], [1] * len(rows)]), atol=1e-5
    )
    assert np.bincount(labels[plan.parents[:, 0]], plan.copies).tolist() == [0, 22, 29]


def test_random_weights_differ_between_pseudo_rows_of_one_centre(case):
    plan = create_plan(*case[1:], oversampling="random")
    assert len(np.unique(plan.weights[:, 0, 0])) == 22 + 29
    np.testing.assert_allclose(plan.weights.sum(2), 1, rtol=1e-6)


def test_same_class_search_stays_in_the_class(case):
    labels = case[1]
    plan = create_plan(*case[1:], neighbor_scope="same")
    assert (labels[plan.parents] == labels[plan.parents[:, :1]]).all()
    assert plan.weights[-1].tolist() == [[1, 0, 0, 0, 0, 0]] * 2  # a class of one row can only be copied


def test_an_absent_view_is_never_mixed_in(case):
    _, labels, evidence, present = case
    present[1, ::2] = 0
    plan = create_plan(labels, evidence * present[:, None], present)
    assert not plan.weights[:, 1][plan.parents % 2 == 0].any()
    np.testing.assert_allclose(plan.weights[:, 1].sum(1), plan.parents[:, 0] % 2, rtol=1e-6)


def test_the_default_recipe_cycles_through_the_centres():
    centre_sample = draw_centres(np.repeat([0, 1], [45, 10]), resolve_config())
    assert sorted(centre_sample.copies) == [3] * 5 + [4] * 5


@given(st.lists(st.integers(1, 200), min_size=2, max_size=8), st.integers(0, 1500))
def test_classes_are_oversampled_to_the_largest_size_within_the_cap(class_sizes, cap):
    class_sizes = np.array(class_sizes)
    target_size = max(n for n in range(class_sizes.max() + 1) if np.maximum(n - class_sizes, 0).sum() <= cap)
    assert (
        count_pseudo_rows(class_sizes, resolve_config({"max_pseudo_rows": cap})).tolist()
        == np.maximum(target_size - class_sizes, 0).tolist()
    )


def test_a_search_among_all_classes_has_a_bounded_number_of_centres(monkeypatch):
    monkeypatch.setattr(interpolation, "MAX_CENTRES", 25)
    labels = np.repeat([0, 1, 2], [900, 100, 5])
    centre_sample = draw_centres(labels, resolve_config({"recipe": "paper"}))
    assert np.bincount(labels[centre_sample.centres]).tolist() == [0, 20, 5]
    assert np.bincount(labels[centre_sample.centres], centre_sample.copies).tolist() == [0, 800, 895]
