"""What the default recipe learns beyond its closed-form start."""

import logging

import numpy as np
import pytest
import torch
from scipy import sparse

from tests.support import make_views
from tests.support.fitting import (
    SHORT,
    assert_identical,
    fit,
    interrupt_at,
    make_sparse_noise,
    make_xor_views,
    make_xor_with_rare_class,
)
from tmlc_dist import TMLCClassifier
from tmlc_dist.config import resolve_config
from tmlc_dist.features import transform_views
from tmlc_dist.members.joint_network import training
from tmlc_dist.members.joint_network.network import JointNetwork
from tmlc_dist.members.joint_network.steps import Dropout, create_autograd_step, open_joint_step
from tmlc_dist.members.view_networks import steps
from tmlc_dist.optimization import batches
from tmlc_dist.optimization.adam import Adam
from tmlc_dist.optimization.batches import TrainingBatch
from tmlc_dist.optimization.checkpoints import CheckpointStore
from tmlc_dist.optimization.feature_store import FeatureBlock, collect_sparse_rows
from tmlc_dist.oversampling.feature_transfer import FeatureTransferOversampler
from tmlc_dist.support.process_group import SINGLE_PROCESS

TRAIN, TEST = make_xor_views(1500, 0), make_xor_views(1000, 1)


@pytest.fixture(scope="module")
def model():
    return TMLCClassifier(config={"members": ()}).fit(*TRAIN)


def test_training_is_what_learns_from_views_together(model):
    assert TMLCClassifier(config={"joint": "never", "members": ()}).fit(*TRAIN).score(*TEST) < 0.6
    assert model.score(*TEST) > 0.95


@pytest.mark.parametrize("corrupt", [lambda x: x * np.nan, lambda x: x * 40 + 20], ids=["absent", "broken"])
def test_a_masked_view_costs_only_its_own_information(model, corrupt):
    views, labels = TEST
    assert model.score(views | {"c": corrupt(views["c"])}, labels) > 0.94
    opinion = model.predict_opinion(views | {"a": corrupt(views["a"])})
    assert opinion.confidence.mean() < 0.6
    assert np.median(opinion.uncertainty) > np.median(model.predict_opinion(views).uncertainty)


def test_no_view_is_still_no_evidence(model):
    assert model.predict_opinion({name: view[:1] * np.nan for name, view in TEST[0].items()}).uncertainty == 1


def test_it_is_saved_with_the_model(model, tmp_path):
    model.save(tmp_path)
    np.testing.assert_array_equal(TMLCClassifier.load(tmp_path).predict_proba(TEST[0]), model.predict_proba(TEST[0]))


def test_it_is_left_out_where_it_does_not_help(caplog):
    with caplog.at_level(logging.INFO, "tmlc_dist"):
        model = TMLCClassifier(config={"joint_epochs": 5, "members": ()}).fit(TRAIN[0], np.arange(1500) % 2)
    assert (
        model.model_.members.get("joint_network") is None and "No gain on held-out rows from the joint" in caplog.text
    )


def run_step(step, gradient, block, rows):
    """Return the logits and the gradient of a step under an arbitrary loss that depends on the labels."""
    gradient.fill_(1)  # left by the previous step
    batch = TrainingBatch(block, rows, torch.arange(rows.shape[-1]), rows.shape[-1])
    logits, discount = step(batch, lambda logits, _, labels, out: out.copy_((logits + labels).cos()))
    return logits.clone(), discount.clone(), gradient.clone()


@pytest.fixture(scope="module")
def dense_and_sparse():
    views = [TRAIN[0]["a"][:300], make_sparse_noise(300), TRAIN[0]["b"][:300]]
    model = TMLCClassifier(epochs=(0, 0), config={"members": ()}).fit(views, np.arange(300) % 3).model_
    return model, transform_views(model.transforms, views)


@pytest.mark.parametrize("microbatch_count", [1, 4])
def test_the_compiled_step_gives_autograds_gradient(dense_and_sparse, microbatch_count):
    block = FeatureBlock(torch.randn(300, 9), collect_sparse_rows(dense_and_sparse[1].views))
    network = JointNetwork([4, 1, 4], {1: 200}, 4, 16, seed=0)  # the table covers only some of the sparse inputs
    gradient, dropout = Adam(network, 0, 0).gradient, Dropout.sample_tables(network, 0.5, seed=0)
    arguments = gradient, block, torch.arange(128).view(2, 64)
    with open_joint_step(network, gradient, dropout, microbatch_count, SINGLE_PROCESS) as step:
        actual = run_step(step, *arguments)
    expected = run_step(create_autograd_step(network, gradient, dropout, SINGLE_PROCESS), *arguments)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert network.tables[0].grad.any()


def test_the_step_of_linear_heads_gives_autograds_gradient_on_sparse_and_dense_views(dense_and_sparse):
    network, block = (
        dense_and_sparse[0].members["view_networks"].network,
        FeatureBlock.from_features(dense_and_sparse[1]),
    )
    gradient = Adam(network, 0, 0).gradient
    pair = steps.LinearStep(network), steps.create_autograd_step(network, gradient, SINGLE_PROCESS)
    torch.testing.assert_close(
        *(run_step(step, gradient, block, torch.arange(50, 0, -1)) for step in pair), atol=1e-4, rtol=1e-4
    )
    assert network.heads[1].grad.any()


@pytest.mark.parametrize("oversamples", [False, True])
@pytest.mark.parametrize("interruption", [(3, 4), (4, 1), (5, 3)])
def test_resuming_gives_the_uninterrupted_model(tmp_path, monkeypatch, interruption, oversamples):
    monkeypatch.setattr(training, "is_improvement", lambda *_: oversamples)
    checkpoints, data = CheckpointStore(f"{tmp_path}/state", 0), make_xor_with_rare_class()
    with pytest.raises(KeyboardInterrupt):
        fit(data, checkpoints, interrupt_at(*interruption), **SHORT)
    resumed, uninterrupted = fit(data, checkpoints, **SHORT), fit(data, **SHORT)
    assert_identical(resumed, uninterrupted)
    assert resumed.history == uninterrupted.history
    assert (
        resumed.pseudo_counts == uninterrupted.pseudo_counts
    ).all() and uninterrupted.pseudo_counts.any() == oversamples


def test_streaming_gives_the_cached_model(monkeypatch):
    monkeypatch.setattr(batches, "BLOCK_BYTES", 200_000)
    monkeypatch.setattr(training, "is_improvement", lambda *_: True)
    data = make_xor_with_rare_class(with_sparse_view=True)
    cached, streamed = fit(data, **SHORT), fit(data, memory_gb=0, **SHORT)
    assert streamed.streamed and cached.model.members.get("joint_network")
    assert_identical(cached, streamed)


def test_a_rare_row_receives_the_difference_of_two_rows_of_the_common_class_that_it_resembles():
    labels = np.repeat([0, 1, 2], [300, 300, 4])
    evidence = (5 * np.eye(3)[[0, 1, 1]][labels] + np.random.default_rng(0).random((604, 3))).astype(np.float32).T
    present = np.ones((2, 604), np.float32)
    present[1, ::2] = 0
    oversampler, ids = FeatureTransferOversampler(resolve_config({})), np.arange(604)
    draw, passes = oversampler.sample_centres(labels), lambda mask: [(ids[mask], present[:, mask], evidence[:, mask])]
    plan = oversampler.plan_mixtures(draw, labels, np.ones(2, bool), passes)
    assert np.bincount(plan.parents[:, 0])[600:].tolist() == [30] * 4
    assert (labels[plan.parents] == [2, 1, 1]).all() and (plan.parents[:, 1] != plan.parents[:, 2]).all()
    np.testing.assert_allclose(plan.weights.sum(2), present.T[plan.parents[:, 0]], atol=1e-6)
    assert ((plan.weights[:, 1, 1] > 0) == (plan.parents % 2).all(1)).all()  # an absent view is never transferred


def test_a_flag_that_the_sample_misses_is_learnt():
    rng, labels = np.random.default_rng(0), np.arange(4000) % 2
    flags = np.eye(120, dtype=np.float32)[2 * rng.integers(60, size=4000) + labels]
    model = TMLCClassifier(config={"landmarks": 30, "joint_epochs": 10}).fit([flags[:3000]], labels[:3000])
    assert model.score([flags[3000:]], labels[3000:]) > 0.98


def test_words_that_the_sample_misses_are_learnt_and_stay_sparse(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(4000) % 2
    columns = np.c_[2 * rng.integers(300, size=4000) + labels, rng.integers(1000, 1_000_000, size=(4000, 4))]
    x = sparse.csr_array((np.ones(20_000), (np.repeat(np.arange(4000), 5), columns.ravel())), (4000, 1_000_000))
    model = TMLCClassifier(config={"landmarks": 100, "joint": "never"}).fit([x[:3000]], labels[:3000])
    assert model.score([x[3000:]], labels[3000:]) > 0.95
    model.save(tmp_path)
    assert (tmp_path / "weights.safetensors").stat().st_size < 100_000


def test_a_long_document_keeps_all_its_words():
    """Five words with a count of 1 give the class. Most rows have 4 others with larger counts, and a few have 600."""
    rng, labels = np.random.default_rng(0), np.arange(1600) % 2
    x = np.zeros((1600, 3000), np.float32)
    for row, label in enumerate(labels):
        x[row, 10 + rng.choice(2990, 600 if row % 50 < 2 else 4, replace=False)], x[row, label:10:2] = 2, 1
    model = TMLCClassifier(config={"joint": "never", "landmarks": 200}).fit([sparse.csr_array(x[:1000])], labels[:1000])
    long_rows = np.flatnonzero(np.arange(1600) % 50 < 2)[40:]
    transform = model.model_.transforms[0]
    is_known = np.isin(np.arange(3000), transform.columns)
    assert (
        transform.transform_rows(x[long_rows]).sparse.lengths.tolist()
        == (1 + (x[long_rows] > 0) @ is_known.astype(int)).tolist()
    )
    assert model.score([x[long_rows]], labels[long_rows]) > 0.85


def test_no_class_is_lost_among_more_classes_than_the_sample_has_rows():
    shape = {"widths": (16, 16), "spread": 1.5}
    model = TMLCClassifier(config={"landmarks": 200}).fit(*make_views([3] * 600, **shape))
    assert model.score(*make_views([1] * 600, seed=1, **shape)) > 0.97


def test_groups_that_span_the_classes_still_validate_every_class():
    views, labels = make_xor_with_rare_class(1600)
    model = TMLCClassifier(config={"joint_epochs": 40}).fit(views, labels, groups=np.arange(1600) % 16).model_
    assert model.members.get("joint_network") and set(model.calibration.truth.tolist()) == {0, 1, 2}
    assert len(model.calibration.groups.unique()) < 8
