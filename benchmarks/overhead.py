"""A small Ray training job against an empty Ray Train job and the same run with --local."""

import sys
import tempfile
from pathlib import Path

from benchmarks import select_size


def run_empty_job(directory: str) -> None:
    from tmlc_dist.distributed import cluster  # first, for Ray's settings

    with cluster.open_session():
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        TorchTrainer(
            lambda: None, scaling_config=ScalingConfig(num_workers=1), run_config=RunConfig(storage_path=directory)
        ).fit()


def main() -> None:
    if sys.argv[1:]:
        run_empty_job(sys.argv[1])
        return
    from benchmarks.support import make_long_tailed_labels, run_python, run_tmlc, write_gaussian  # not in the empty job

    with tempfile.TemporaryDirectory() as directory:
        empty_seconds = run_python("-m", "benchmarks.overhead", directory).seconds
        data = write_gaussian(
            Path(directory, "rows.parquet"), make_long_tailed_labels(select_size(1000, 200), 10, 15), (200, 80, 40)
        )
        cases: dict[str, list[object]] = {
            "digits": [],
            "parquet": ["--data", data],
            "paper": ["--data", data, "--recipe=paper"],
        }
        for name in select_size(list(cases), ["parquet"]):
            flags = cases[name]
            local_seconds = run_tmlc("train", *flags, "--out", f"{directory}/{name}-local", "--local").seconds
            ray_seconds = run_tmlc("train", *flags, "--out", f"{directory}/{name}", "--workers=1").seconds
            print(
                f"{name}: empty {empty_seconds:.1f} s, local {local_seconds:.1f} s, "
                f"Ray {ray_seconds:.1f} s ({ray_seconds / (empty_seconds + local_seconds):.2f}x)"
            )


if __name__ == "__main__":
    main()
