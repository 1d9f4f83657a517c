"""The same fits on the CPU and on a GPU: their time by stage, and their accuracy on new rows."""

import argparse
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.support import ANIMAL_VIEW_WIDTHS, TINY, make_gaussian_views, make_long_tailed_labels, measure_seconds
from tmlc_dist.config import resolve_config
from tmlc_dist.data import from_arrays
from tmlc_dist.data.shards import Shard
from tmlc_dist.data.splitting.splits import make_task
from tmlc_dist.support.process_group import SINGLE_PROCESS
from tmlc_dist.training.fit import FitResult, fit_model

CLASS_COUNT, EMBEDDING_WIDTHS = 20, (384, 128, 64)
# name: rows, widths, settings
CASES: dict[str, tuple[int, tuple[int, ...], dict[str, Any]]] = {
    "paper-small": (1000, (200, 80, 40), {"recipe": "paper"}),
    "default-small": (2000, (200, 80, 40), {}),
    "default-50k": (50_000, EMBEDDING_WIDTHS, {}),
    "default-1m": (1_000_000, EMBEDDING_WIDTHS, {}),
    "perceptrons": (
        10_240,
        ANIMAL_VIEW_WIDTHS,
        {"recipe": "paper", "hidden": [256], "batch_size": 1024, "epochs": [50, 20]},
    ),
}
if TINY:
    CASES = {"tiny": (300, (8, 4), {"recipe": "paper", "epochs": [1, 1]})}


def measure_case(name: str, devices: list[str]) -> None:
    row_count, widths, settings = CASES[name]
    labels, test_labels = make_long_tailed_labels(row_count, CLASS_COUNT, 30), np.arange(4000) % CLASS_COUNT
    source, test_views = (
        from_arrays(make_gaussian_views(labels, widths), labels),
        make_gaussian_views(test_labels, widths, seed=1),
    )
    config = resolve_config(settings | {"holdout": 0})
    task, results = make_task(source, config), list[FitResult]()

    def fit_on_device(device: str) -> None:
        results.append(fit_model(task, Shard.from_source(source), config, SINGLE_PROCESS, torch.device(device)))

    for device in devices:
        elapsed, model = measure_seconds(partial(fit_on_device, device)), results[-1].model
        accuracy = (model.predict_probability(test_views, model.policy()).argmax(1) == test_labels).mean()
        stages = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in results[-1].seconds.items())
        print(f"{name}, {device}: {elapsed:.2f} s, accuracy {accuracy:.1%} ({stages})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--devices", nargs="+", default=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
    arguments = parser.parse_args()
    print(f"{torch.get_num_threads()} threads. The first fit on a GPU includes CUDA initialization.")
    for name in arguments.cases:
        measure_case(name, arguments.devices)


if __name__ == "__main__":
    main()
