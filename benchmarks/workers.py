"""Training time on two Ray workers and on one single-threaded one."""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.support import (
    ANIMAL_VIEW_WIDTHS,
    TINY,
    make_long_tailed_labels,
    measure_seconds,
    run_tmlc,
    select_size,
    write_gaussian,
)
from tmlc_dist.config import resolve_config
from tmlc_dist.data import open_source
from tmlc_dist.data.shards import Shard
from tmlc_dist.support.process_group import ProcessGroup
from tmlc_dist.workflows import worker
from tmlc_dist.workflows.job import make_job

EPOCHS = select_size(8, 1)
# name: rows, widths, settings, and the stage that is timed
CASES: dict[str, tuple[int, tuple[int, ...], dict[str, Any], str]] = {
    "perceptrons": (
        10_240,
        ANIMAL_VIEW_WIDTHS,
        {"recipe": "paper", "hidden": [256], "batch_size": 1024, "epochs": [EPOCHS, 0]},
        "phase 1",
    ),
    "joint": (600_000, (384, 128, 64), {}, "phase 3"),
}
SINGLE_WORKER, WITHOUT_RAY = "1 worker, 1 thread", "2 ranks without Ray"
# label: threads, and flags. Ranks without Ray isolate the cost of Ray's processes when no core is idle.
SETUPS = {
    SINGLE_WORKER: (1, ["--workers=1"]),
    "2 workers": (1, ["--workers=2"]),
    WITHOUT_RAY: (1, []),
    "no flags": (None, []),
}
if TINY:  # each setup with workers starts a cluster
    SETUPS = {SINGLE_WORKER: (1, ["--local"]), WITHOUT_RAY: (1, [])}


def run_rank(rank: int, data: Path, settings: dict[str, Any], run: Path) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{run}.rendezvous", rank=rank, world_size=2)
    group, job = ProcessGroup(rank, 2, 2), make_job(str(run), resolve_config(settings), open_source(str(data)))
    worker.run_rank(job, partial(Shard.from_source, group=group), group, torch.device("cpu"))
    torch.distributed.destroy_process_group()


def measure_case(case: str, round_count: int, directory: Path) -> None:
    row_count, widths, settings, stage = CASES[case]
    data = write_gaussian(
        directory / "rows.parquet", make_long_tailed_labels(select_size(row_count, 300), 20, 10), widths
    )
    times: dict[str, list[tuple[float, float]]] = {label: [] for label in SETUPS}
    for round_index, (label, (threads, flags)) in product(range(round_count), SETUPS.items()):
        run, run_settings = (
            directory / f"run{round_index}-{list(SETUPS).index(label)}",
            settings | {"holdout": 0, "threads": threads},
        )
        (config := directory / "config.yaml").write_text(json.dumps(run_settings))
        if label == WITHOUT_RAY:
            total_seconds = measure_seconds(
                partial(torch.multiprocessing.spawn, run_rank, (data, run_settings, run), nprocs=2)
            )
        else:
            total_seconds = run_tmlc("train", "--data", data, "--out", run, "--config", config, *flags).seconds
        times[label].append(
            (json.loads((run / "metrics.json").read_text())["training"]["seconds"][stage], total_seconds)
        )
    for label, setup_times in times.items():
        ratios, (elapsed, total_seconds) = (
            np.array(times[SINGLE_WORKER])[:, 0] / np.array(setup_times)[:, 0],
            np.median(setup_times, 0),
        )
        spread = f"{np.median(ratios):.2f}x, from {ratios.min():.2f} to {ratios.max():.2f}"
        print(f"{case}, {label:20} {elapsed:.2f} s for {stage} ({spread}), {total_seconds:.0f} s in all", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=select_size(list(CASES), ["perceptrons"]), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=select_size(5, 1))
    arguments = parser.parse_args()
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as directory:
            measure_case(case, arguments.rounds, Path(directory))


if __name__ == "__main__":
    main()
