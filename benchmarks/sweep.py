"""The default sweep of the paper's recipe, from the command's start to its end, against as many plain fits."""

import argparse
import tempfile
from functools import partial

import numpy as np
import psutil
import torch

from benchmarks.plain import PlainTMLC
from benchmarks.support import PAPER_SETS, TINY, measure_seconds, run_tmlc, select_size, split_long_tailed
from benchmarks.training import measure_matmuls
from tmlc_dist.config import resolve_config
from tmlc_dist.data.splitting.splits import sample_holdout
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.workflows.tuning.search_space import NEIGHBOR_COUNTS

CORE_COUNT = psutil.cpu_count()
SEED_COUNT, EPOCHS = select_size(10, 1), select_size(resolve_config({"recipe": "paper"}).epochs, (2, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default=PAPER_SETS[0], help="a file, or a set by name")
    parser.add_argument("--plain-fits", type=int, default=3, help="how many to time; their median is scaled")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        flags = ["--long-tail", 0.3, "--recipe", "paper", "--trials", SEED_COUNT]
        flags += [] if arguments.data == "digits" else ["--data", arguments.data]  # the digits are the default
        sweep_seconds = run_tmlc(
            "tune", *flags, "--epochs", "{},{}".format(*EPOCHS), "--out", f"{directory}/sweep"
        ).seconds
        overhead_seconds = (
            sweep_seconds if TINY else run_tmlc("tune", *flags, "--epochs", "1,1", "--out", f"{directory}/idle").seconds
        )

    # A plain fit gets the rows that a trial trains on: fewer than the refit, which the sweep's time includes.
    views, labels = split_long_tailed(arguments.data, 0)[0]
    train_rows = np.flatnonzero(~sample_holdout(labels, 0.2, create_rng(0, "validation")))
    rows = [x[train_rows] for x in views], labels[train_rows]
    torch.set_num_threads(1)
    PlainTMLC((1, 1)).fit(*rows)  # torch's optimisers import on first use
    plain_seconds = measure_seconds(partial(PlainTMLC(EPOCHS).fit, *rows), arguments.plain_fits)
    trial_count = SEED_COUNT * len(NEIGHBOR_COUNTS)
    lower_bound = (
        overhead_seconds
        + SEED_COUNT
        * (measure_matmuls(rows, (EPOCHS[0], 0)) + len(NEIGHBOR_COUNTS) * measure_matmuls(rows, (0, EPOCHS[1])))
        / CORE_COUNT
    )
    print(f"{trial_count} trials and the refit: {sweep_seconds:.1f} s")
    print(
        f"With one epoch a phase: {overhead_seconds:.1f} s, "
        f"and with the matrix products of the other epochs {lower_bound:.1f} s"
    )
    print(
        f"{trial_count} plain fits of {plain_seconds:.1f} s: "
        f"{trial_count * plain_seconds:.0f} s ({trial_count * plain_seconds / sweep_seconds:.1f}x)"
    )


if __name__ == "__main__":
    main()
