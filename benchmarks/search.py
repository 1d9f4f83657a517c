"""`tune --time-budget`: its gain over the default on test rows, and the CPU time that pruning saves."""

import argparse
import json
import resource
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from benchmarks.support import TINY, run_tmlc, select_size
from tmlc_dist.config import read_settings

PRUNING_SPACE = select_size(["sharpness=0.08,0.25,0.7,2,6", "boosting_depth=2,4,7"], ["sharpness=0.7,2"])
UNLIMITED_SECONDS = 10**6


def read_json(location: str) -> Any:
    return json.loads(Path(location).read_text())


def write_rings(path: Path, row_count: int) -> Path:
    """Write points whose class alternates between narrow concentric rings."""
    points = np.random.default_rng(0).uniform(-1, 1, (row_count, 2))
    labels = (7 * np.linalg.norm(points, axis=1)).astype(int) % 2
    pd.DataFrame({"x": points[:, 0], "y": points[:, 1], "label": labels}).to_parquet(path)
    return path


def measure_gain(data: Path, budget: float, flags: list[str], directory: str) -> float:
    """Print the test accuracies of the default and of the winner, and return their difference in points."""
    run_tmlc("train", "--data", data, "--local", "--out", f"{directory}/default")
    usage = run_tmlc("tune", "--data", data, "--time-budget", budget, *flags, "--out", f"{directory}/tuned")
    default, tuned = (
        100 * read_json(f"{directory}/{run}/metrics.json")["balanced_accuracy"] for run in ("default", "tuned")
    )
    state, trial_count = read_json(f"{directory}/tuned/search.json"), len(pd.read_csv(f"{directory}/tuned/results.csv"))
    settings, defaults = (read_settings(f"{directory}/{run}/config.yaml") for run in ("tuned", "default"))
    changes = {name: value for name, value in settings.items() if name != "chosen" and value != defaults[name]}
    print(
        f"{data.stem}: default {default:.2f}, winner {tuned:.2f} ({changes or 'the default'}); {trial_count} trials of "
        f"{len(state['points']) + 1} candidates; search {state['seconds']:.0f} s, command {usage.seconds:.0f} s",
        flush=True,
    )
    return float(tuned - default)


def measure_pruning(data: Path, space: list[str], seed_count: int, metric: str, directory: str) -> None:
    """Both sweeps run in one process, whose CPU time includes the imports and the refit."""
    names, flags = [item.partition("=")[0] for item in space], [f"--search={item}" for item in space]
    flags += ["--local", f"--data={data}", f"--trials={seed_count}", f"--metric={metric}"]
    for run, extra_flags in (("grid", []), ("pruned", [f"--time-budget={UNLIMITED_SECONDS}"])):
        start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        output = run_tmlc("tune", *flags, *extra_flags, "--out", f"{directory}/{run}").output
        cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start
        winner = next(line for line in output.splitlines() if line.startswith("Best: "))
        trial_count = len(pd.read_csv(f"{directory}/{run}/results.csv"))
        print(f"{data.stem}, {run}: {trial_count} trials, {cpu_seconds:.0f} CPU seconds. {winner}", flush=True)
    print(pd.read_csv(f"{directory}/grid/results.csv").groupby(names)[metric].mean().sort_values().to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "tables",
        nargs="*",
        type=Path,
        help="parquet files (default: generated rings, which need a higher `sharpness`)",
    )
    add("--largest", type=int, default=10, help="how many of the tables to tune, by their number of rows")
    add("--time-budget", type=float, default=select_size(120, 5))
    add("--local", action="store_true", help="tune without Ray")
    add("--only", choices=("gain", "pruning"), help="pruning is measured on the smallest table")
    add("--search", action="append", help="the space for pruning, as in `tmlc tune`")
    add("--trials", type=int, default=select_size(10, 2), help="seeds for pruning")
    add("--metric", default="balanced_accuracy", help="for pruning")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        tables = arguments.tables or [write_rings(Path(directory, "rings.parquet"), select_size(700, 150))]
        tables = sorted(tables, key=lambda path: -pq.read_metadata(path).num_rows)[: arguments.largest]
        if arguments.only != "pruning":
            flags = ["--local"] * (arguments.local or TINY)
            gains = [
                measure_gain(path, arguments.time_budget, flags, f"{directory}/{i}") for i, path in enumerate(tables)
            ]
            print(f"Mean gain in balanced accuracy on {len(gains)} table(s): {fmean(gains):+.2f} points")
        if arguments.only != "gain":
            space = arguments.search or PRUNING_SPACE
            measure_pruning(tables[-1], space, arguments.trials, arguments.metric, directory)


if __name__ == "__main__":
    main()
