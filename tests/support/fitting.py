"""Fitting without the estimator, and data on which every member is useful."""

import numpy as np
import torch
from scipy import sparse

from tests.support import make_views
from tmlc_dist.config import resolve_config
from tmlc_dist.data import from_arrays
from tmlc_dist.data.shards import Shard
from tmlc_dist.data.splitting.splits import make_task
from tmlc_dist.ensemble.serialization import export_tensors
from tmlc_dist.features import MultiViewFeatures
from tmlc_dist.support.process_group import SINGLE_PROCESS
from tmlc_dist.training.fit import CPU, fit_model

SHORT = {"joint_epochs": 30, "landmarks": 100, "epochs": (1, 1), "batch_size": 200, "members": ()}


def fit(data=None, checkpoints=None, on_epoch=None, device=CPU, **settings):
    config = resolve_config({"epochs": (6, 6), "batch_size": 16, "holdout": 0}, settings)
    source = from_arrays(*(data or make_views([60, 30, 11])))
    task, shard = make_task(source, config), Shard.from_source(source)
    return fit_model(task, shard, config, SINGLE_PROCESS, device, checkpoints=checkpoints, on_epoch=on_epoch)


def assert_identical(first, second):
    torch.testing.assert_close(export_tensors(first.model), export_tensors(second.model), rtol=0, atol=0)


def interrupt_at(stage_number, stop_epoch):
    def on_epoch(phase, epoch, point):
        if (phase.stage.number, epoch) == (stage_number, stop_epoch):
            raise KeyboardInterrupt

    return on_epoch


def make_xor_views(row_count, seed):
    """The class is whether the signs in views a and b differ, which neither shows alone. View c is noise."""
    a, b, c = np.random.default_rng(seed).normal(size=(3, row_count, 3)).astype(np.float32)
    return {"a": a, "b": b, "c": c}, ((a[:, 0] > 0) ^ (b[:, 0] > 0)).astype(int)


def make_xor_with_rare_class(row_count=1200, with_sparse_view=False):
    views, labels = make_xor_views(row_count, 0)
    views |= {"words": make_sparse_noise(row_count)} if with_sparse_view else {}
    return views, np.where((labels == 1) & (views["c"][:, 0] > 1.7), 2, labels)


def make_sparse_noise(row_count):
    return sparse.random_array((row_count, 1000), density=0.004, format="csr", dtype=np.float32, rng=0)


def apply_transforms(model, tensors):
    """The features of `ViewTransform.forward`, which is the reference for the CPU kernels."""
    return MultiViewFeatures([transform(view) for transform, view in zip(model.transforms, tensors, strict=True)])
