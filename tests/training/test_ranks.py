"""Three ranks of a real process group, on shards of 400, 401 and 401 rows of a file that is sorted by class."""

import pickle
import shutil
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from tests.support.fitting import (
    SHORT,
    assert_identical,
    interrupt_at,
    make_xor_with_rare_class,
)
from tmlc_dist.config import resolve_config
from tmlc_dist.data import from_arrays
from tmlc_dist.data.shards import Shard
from tmlc_dist.data.splitting.splits import make_task
from tmlc_dist.members.joint_network import schedule, training
from tmlc_dist.optimization.checkpoints import CheckpointStore
from tmlc_dist.support.process_group import SINGLE_PROCESS, ProcessGroup
from tmlc_dist.training.fit import fit_model

VIEWS, LABELS = make_xor_with_rare_class(1202, with_sparse_view=True)


def train_model(group, is_large, **options):
    order = np.argsort(LABELS, kind="stable")  # so that each rank's shard lacks a class
    source = from_arrays({name: view[order] for name, view in VIEWS.items()}, LABELS[order])
    config = resolve_config(SHORT, {"holdout": 0, "joint_epochs": 30})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "is_improvement", lambda *_: True)
        if is_large:  # divide a step that would otherwise be too small
            patch.setattr(schedule, "MICROBATCH_SIZE", 21)
            patch.setattr(schedule, "MIN_PARALLEL_WORK", 0)
        return fit_model(make_task(source, config), Shard.from_source(source, group), config, group, **options)


def run_rank(rank, directory):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{directory}/rendezvous", rank=rank, world_size=3)
    group, checkpoints = ProcessGroup(rank, 3, 3), CheckpointStore(f"{directory}/state", 0)
    results = {"small": train_model(group, False), "large": train_model(group, True)}
    with pytest.raises(KeyboardInterrupt):
        train_model(group, True, checkpoints=checkpoints, on_epoch=interrupt_at(3, 6))
    group.run_on_rank_zero(lambda: shutil.copy(directory / "state", directory / "interrupted"))
    results["resumed"] = train_model(group, True, checkpoints=checkpoints)
    (directory / f"rank{rank}").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        torch.multiprocessing.spawn(run_rank, (directory := tmp_path_factory.mktemp("ranks"),), nprocs=3)
    return directory


def load_results(directory, name):
    return [pickle.loads((directory / f"rank{rank}").read_bytes())[name] for rank in range(3)]


def predict(result, views=VIEWS):
    return result.model.predict_probability(list(views.values()), result.model.policy())


def test_small_data_gives_the_model_of_one_process(directory):
    expected = train_model(SINGLE_PROCESS, False)
    for result in load_results(directory, "small"):
        states = (each.model.members["joint_network"].state_dict() for each in (result, expected))
        torch.testing.assert_close(*states, atol=0, rtol=0)
        np.testing.assert_array_equal(result.plan.parents, expected.plan.parents)
        np.testing.assert_allclose(predict(result), predict(expected), atol=1e-4)


def test_every_rank_ends_with_one_model_also_after_resuming(directory):
    first, *others = load_results(directory, "large") + load_results(directory, "resumed")
    assert "joint_network" in first.model.members
    for other in others:
        assert_identical(first, other)


def test_large_data_is_as_accurate_on_any_number_of_ranks_and_resumes_on_another(directory):
    resumed = train_model(SINGLE_PROCESS, True, checkpoints=CheckpointStore(f"{directory}/interrupted", 1000))
    results = load_results(directory, "large")[0], train_model(SINGLE_PROCESS, True), resumed
    accuracies = [(predict(result).argmax(1) == LABELS).mean() for result in results]
    assert min(accuracies) > 0.9 and np.ptp(accuracies) < 0.03


@pytest.mark.parametrize("rank_count", [1, 2, 3, 8, 64])
def test_every_rank_gets_an_equal_part_of_a_large_batch(rank_count):
    plan = schedule.JointRecipe(resolve_config({}), None).plan_schedule(600_000, 579, 190_000, rank_count)
    assert plan.microbatch_count % rank_count == 0 and plan.batch_size % plan.microbatch_count == 0
    assert plan.sample_count / plan.batch_size > 0.95 * schedule.MIN_STEP_COUNT
