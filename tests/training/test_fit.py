"""The loop, its batches, and stopping and resuming it."""

import copy
import resource
import signal

import numpy as np
import pytest
import torch

from benchmarks.plain import PlainTMLC
from tests.support import make_views
from tests.support.fitting import (
    assert_identical,
    fit,
    interrupt_at,
)
from tmlc_dist.config import resolve_config
from tmlc_dist.data import from_arrays
from tmlc_dist.data.splitting.splits import make_task
from tmlc_dist.errors import ModelError, OutputError, TrainingError
from tmlc_dist.optimization import batches
from tmlc_dist.optimization.adam import Adam
from tmlc_dist.optimization.batches import Batches, TrainingRows
from tmlc_dist.optimization.checkpoints import CheckpointStore
from tmlc_dist.optimization.feature_store import FeatureBlock, FeatureLayout
from tmlc_dist.oversampling.interpolation import draw_centres
from tmlc_dist.support.process_group import SINGLE_PROCESS, ProcessGroup
from tmlc_dist.training.fit import CPU

recipes = pytest.mark.parametrize("recipe", ["paper", "default"])


def test_full_batch_training_follows_the_plain_baseline():
    views, labels = make_views([30, 30, 30])  # one batch and no pseudo-row, so no draw can differ
    baseline = PlainTMLC(epochs=(60, 20))
    actual = fit((views, labels), recipe="paper", epochs=(60, 20), batch_size=100)
    baseline.fit(list(views.values()), labels)
    for head, layer in zip(actual.model.members["view_networks"].network.heads, baseline.layers, strict=True):
        torch.testing.assert_close(head, torch.column_stack([layer.weight, layer.bias]), atol=2e-3, rtol=0)


@pytest.mark.parametrize("block_bytes", [2**28, 100])
def test_ranks_take_equal_steps_that_cover_each_row_once(monkeypatch, block_bytes):
    monkeypatch.setattr(batches, "BLOCK_BYTES", block_bytes)
    labels, config = np.repeat([0, 1], [30, 10]), resolve_config({"recipe": "paper"})

    def list_batches(group):
        rows = TrainingRows(labels, labels, 2, draw_centres(labels, config), FeatureLayout([1], {}), config, group)
        ids = rows.store.dense.ids
        rows.store.write_rows(ids, FeatureBlock(torch.tensor(ids)[:, None].float(), {}))
        steps = Batches(rows, True, 8, CPU).iter_epoch(np.random.default_rng(0))
        return [(block.dense[index, 0].tolist(), size) for block, index, _, size in steps]

    alone = list_batches(SINGLE_PROCESS)
    shared = list_batches(ProcessGroup(0, 2)), list_batches(ProcessGroup(1, 2))
    for (uninterrupted, size), (first, first_size), (second, second_size) in zip(alone, *shared, strict=True):
        assert sorted(uninterrupted) == sorted(first + second)
        assert len(uninterrupted) == size == first_size == second_size
    seen = sorted(row for part, _ in alone for row in part)
    assert seen[:40] == list(range(40))
    assert len(seen) == 60


@recipes
def test_streaming_gives_the_cached_model(monkeypatch, recipe):
    monkeypatch.setattr(batches, "BLOCK_BYTES", 3000)
    cached, streamed = fit(recipe=recipe), fit(recipe=recipe, memory_gb=0)
    assert streamed.streamed and not cached.streamed
    assert_identical(cached, streamed)


@recipes
@pytest.mark.parametrize("interruption", [(1, 3), (2, 1), (2, 4)])
def test_resuming_gives_the_uninterrupted_model(tmp_path, recipe, interruption):
    checkpoints, visited = CheckpointStore(f"{tmp_path}/state", 0), []
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoints=checkpoints, on_epoch=interrupt_at(*interruption), recipe=recipe)
    resumed = fit(
        checkpoints=checkpoints,
        on_epoch=lambda phase, epoch, _: visited.append((phase.stage.number, epoch)),
        recipe=recipe,
    )
    uninterrupted = fit(recipe=recipe)
    assert visited[0] == interruption
    assert resumed.history == uninterrupted.history
    assert_identical(resumed, uninterrupted)


def test_a_full_disk_leaves_the_last_checkpoint_usable(tmp_path):
    checkpoints = CheckpointStore(f"{tmp_path}/state", 0)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def limit_file_size(phase, epoch, point):
        if epoch == 4:
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))

    try:
        with pytest.raises(OutputError, match="free space"):
            fit(checkpoints=checkpoints, on_epoch=limit_file_size)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.name for path in tmp_path.iterdir()] == ["state"]
    assert checkpoints.restore().epoch == 3
    assert_identical(fit(checkpoints=checkpoints), fit())


@pytest.mark.parametrize("fraction", [0, 0.3, 0.9])
def test_a_damaged_checkpoint_is_an_error(tmp_path, fraction):
    checkpoints = CheckpointStore(f"{tmp_path}/state", 0)
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoints=checkpoints, on_epoch=interrupt_at(1, 3))
    content = bytearray((tmp_path / "state").read_bytes())
    start = int(fraction * (len(content) - 4096))
    content[start : start + 4096] = bytes(4096)
    (tmp_path / "state").write_bytes(content)
    with pytest.raises(ModelError, match="Remove it to start the run again"):
        fit(checkpoints=checkpoints)


def test_the_fused_kernels_that_torch_keeps_private_still_give_its_adam():
    for reference, decoupled in ((torch.optim.Adam, False), (torch.optim.AdamW, True)):
        actual = torch.nn.Linear(3, 2)
        expected = copy.deepcopy(actual)
        adam, optimiser = Adam(actual, 0.1, 0, decoupled), reference(expected.parameters(), 0.05, weight_decay=0.1)
        for step in range(3):
            for parameter in (*actual.parameters(), *expected.parameters()):
                (parameter.sin().sum() * step).backward()
            adam.step(0.05)
            optimiser.step()
        torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_non_finite_weights_stop_training():
    with pytest.raises(TrainingError, match="non-finite in phase 1"):
        fit(learning_rates=(1e38, 1e38))


@recipes
def test_test_rows_influence_nothing(recipe):
    views, labels = make_views([60, 30, 11])
    test = make_task(from_arrays(views, labels), resolve_config()).test
    changed = {name: np.where(test[:, None], 1e6 * view, view) for name, view in views.items()}
    fitted = fit((views, labels), recipe=recipe, holdout=0.2, oversampling="uncertainty")
    assert_identical(fitted, fit((changed, labels), recipe=recipe, holdout=0.2, oversampling="uncertainty"))
    assert test.sum() == 20
    assert not test[fitted.plan.parents].any()
