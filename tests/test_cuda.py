"""Training on a GPU, against the same training on the CPU."""

import json
import pickle

import numpy as np
import pytest
import torch
from scipy import sparse
from torch import nn

from tests.support import make_views, run_tmlc
from tests.support.fitting import (
    SHORT,
    assert_identical,
    fit,
    interrupt_at,
    make_xor_views,
    make_xor_with_rare_class,
)
from tmlc_dist import TMLCClassifier
from tmlc_dist.ensemble import serialization
from tmlc_dist.members.joint_network import training
from tmlc_dist.optimization import batches
from tmlc_dist.optimization.checkpoints import CheckpointStore

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
CUDA = torch.device("cuda")
TRAIN, TEST = make_views([60, 30, 11]), make_views([20, 20, 20], seed=1)
TRAIN[0]["b"][::7] = np.nan  # some rows lack a view


def make_words(labels, seed):
    """Five of 1,500 words in each row, the first of which tells its class."""
    rng = np.random.default_rng(seed)
    columns = np.c_[10 * labels + rng.integers(10, size=len(labels)), rng.integers(100, 1500, size=(len(labels), 4))]
    rows = np.repeat(np.arange(len(labels)), 5)
    return sparse.csr_array((np.ones(columns.size), (rows, columns.ravel())), (len(labels), 1500))


@pytest.mark.parametrize(
    ("choice", "settings"),
    [
        ({"recipe": "paper"}, {}),
        ({"recipe": "paper"}, {"hidden": [16]}),
        ({"recipe": "paper"}, {"fusion": "dempster", "oversampling": "random"}),
        ({"method": "ecml"}, {}),
        ({}, {}),
        ({}, {"hidden": [16]}),
        ({}, {"oversampling": "uncertainty"}),
    ],
    ids=str,
)
def test_the_model_is_that_of_the_cpu_and_is_saved_from_there(tmp_path, choice, settings):
    arguments = choice | {"config": settings | {"epochs": (10, 4), "batch_size": 32}}
    model = TMLCClassifier(**arguments, device="cuda").fit(*TRAIN)
    assert all(tensor.is_cpu for tensor in model.model_.members["view_networks"].network.state_dict().values())
    model.save(tmp_path)
    expected = TMLCClassifier(**arguments).fit(*TRAIN).predict_proba(TEST[0])
    np.testing.assert_allclose(TMLCClassifier.load(tmp_path).predict_proba(TEST[0]), expected, atol=1e-3)


def test_a_sparse_view_gives_the_model_of_the_cpu():
    views, labels = make_xor_with_rare_class()
    views |= {"words": make_words(labels, 0)}
    config = {"joint": "never", "landmarks": 100}
    results = [TMLCClassifier(config=config, device=device).fit(views, labels) for device in ("cuda", "cpu")]
    np.testing.assert_allclose(*(model.predict_proba(views) for model in results), atol=1e-3)


@pytest.mark.parametrize("sparse_view", [False, True])
def test_the_joint_network_follows_the_cpu(monkeypatch, sparse_view):
    monkeypatch.setattr(training, "is_improvement", lambda *_: True)
    views, labels = make_xor_with_rare_class()
    views |= {"words": make_words(0 * labels, 0)} if sparse_view else {}
    on_gpu, on_cpu = (fit((views, labels), device=device, **SHORT) for device in (CUDA, torch.device("cpu")))
    assert on_gpu.model.members.get("joint_network") and on_gpu.pseudo_counts.any()
    # Later, the steps have magnified the differences in rounding.
    early = [[point.loss for point in result.history if point.phase == 3][:3] for result in (on_gpu, on_cpu)]
    np.testing.assert_allclose(*early, rtol=0.02)
    assert on_gpu.history[-1].accuracy > 0.85


def test_what_only_the_joint_network_can_learn_is_learnt_and_pickled():
    model = TMLCClassifier(device="cuda", config={"members": ()}).fit(*make_xor_views(1500, 0))
    assert all(tensor.is_cpu for tensor in model.model_.members["joint_network"].network.buffers())
    assert pickle.loads(pickle.dumps(model)).score(*make_xor_views(1000, 1)) > 0.95


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_own_encoders_stay_where_they_are_and_a_seed_gives_one_model(device):
    encoders = [nn.Sequential(nn.Linear(n, 9), nn.BatchNorm1d(9), nn.Dropout(0.1)).to(device) for n in (8, 5)]
    random_state = torch.cuda.get_rng_state()
    first, second = (TMLCClassifier(encoders=encoders, device="cuda").fit(*TRAIN) for _ in range(2))
    assert encoders[0][0].weight.device.type == device and torch.equal(torch.cuda.get_rng_state(), random_state)
    np.testing.assert_array_equal(first.predict_proba(TEST[0]), second.predict_proba(TEST[0]))
    assert first.score(*TEST) > 0.9


@pytest.mark.parametrize(("recipe", "interruption"), [("paper", (2, 1)), ("default", (3, 4)), ("default", (5, 3))])
def test_resuming_gives_the_uninterrupted_model(tmp_path, recipe, interruption):
    settings = SHORT if recipe == "default" else {"recipe": recipe, "batch_size": 200}
    checkpoints, data = CheckpointStore(f"{tmp_path}/state", 0), make_xor_with_rare_class()
    with pytest.raises(KeyboardInterrupt):
        fit(data, checkpoints, interrupt_at(*interruption), CUDA, **settings)
    assert_identical(fit(data, checkpoints, device=CUDA, **settings), fit(data, device=CUDA, **settings))


def test_a_run_begun_on_a_gpu_can_end_on_the_cpu(tmp_path):
    checkpoints = CheckpointStore(f"{tmp_path}/state", 0)
    with pytest.raises(KeyboardInterrupt):
        fit(None, checkpoints, interrupt_at(1, 3), CUDA, recipe="paper")
    resumed, uninterrupted = fit(None, checkpoints, recipe="paper"), fit(recipe="paper")
    torch.testing.assert_close(
        serialization.export_tensors(resumed.model),
        serialization.export_tensors(uninterrupted.model),
        atol=1e-3,
        rtol=1e-3,
    )


@pytest.mark.parametrize("settings", [SHORT, {"recipe": "paper", "batch_size": 200}], ids=["default", "paper"])
def test_rows_that_do_not_fit_on_the_gpu_give_the_same_model(monkeypatch, settings):
    monkeypatch.setattr(batches, "BLOCK_BYTES", 30_000)
    resident = fit(make_xor_with_rare_class(), device=CUDA, **settings)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    assert_identical(resident, fit(make_xor_with_rare_class(), device=CUDA, memory_gb=0, **settings))


def test_the_commands_train_and_tune_on_the_gpu(tmp_path):
    run_tmlc("train", "--gpu", "--out", tmp_path / "run")
    assert json.loads((tmp_path / "run/metrics.json").read_text())["balanced_accuracy"] > 0.9
    run_tmlc("tune", "--gpu", "--local", "--search", "pull=0.7,0.07", "--trials", 1, "--out", tmp_path / "sweep")
    assert list((tmp_path / "sweep").rglob("weights.safetensors"))
