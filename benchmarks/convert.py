"""Time and peak memory of `tmlc convert` on a generated wide table, against pyarrow reading and writing it.

python -m benchmarks.convert [--gb 2] [--format csv|parquet] [--columns 512] [--directory DIR]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import select_size

PYARROW_SCRIPT = """
import sys, pyarrow.csv, pyarrow.parquet
read = pyarrow.csv.read_csv if sys.argv[1].endswith(".csv") else pyarrow.parquet.ParquetFile
table = read(sys.argv[1])
pyarrow.parquet.write_table(table if sys.argv[1].endswith(".csv") else table.read(), sys.argv[2])
"""


def generate_table(path: Path, byte_count: float, column_count: int) -> None:
    """Write two views of normal values with five decimals, an id and a text label."""
    import numpy as np
    import pyarrow as pa
    from pyarrow import csv, parquet

    rng = np.random.default_rng(0)
    names = [f"{'image' if i % 2 else 'text'}_{i}" for i in range(column_count)]
    block_rows = select_size(1 << 23, 1 << 13) // column_count

    def make_block(start_id: int) -> pa.Table:
        keys = {
            "id": np.arange(start_id, start_id + block_rows),
            "label": rng.choice(["cat", "dog", "fox"], block_rows),
        }
        return pa.table(keys | dict(zip(names, rng.normal(size=(column_count, block_rows)).round(5), strict=True)))

    with (csv.CSVWriter if path.suffix == ".csv" else parquet.ParquetWriter)(str(path), make_block(0).schema) as writer:
        start_id = 0
        while path.stat().st_size < byte_count:
            writer.write_table(make_block(start_id))
            start_id += block_rows


def measure_process(*arguments: str | Path) -> tuple[float, float, float]:
    """Return the wall seconds, CPU seconds and peak GiB of a new Python process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    peak = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=select_size(2, 0.0001))
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    parser.add_argument("--columns", type=int, default=512)
    parser.add_argument("--directory", type=Path, help="keep the generated table here, and reuse it")
    parser.add_argument("--generate-only", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        directory = args.directory or Path(scratch)
        table = directory / f"table-{args.gb:g}gb-{args.columns}.{args.format}"
        if args.generate_only:
            directory.mkdir(parents=True, exist_ok=True)
            generate_table(table, args.gb * 1e9, args.columns)
            return
        if not table.exists():  # in a child, because children inherit their parent's peak memory
            measure_process("-m", "benchmarks.convert", *sys.argv[1:], "--directory", directory, "--generate-only")
        pyarrow_usage = measure_process("-c", PYARROW_SCRIPT, table, Path(scratch, "pyarrow.parquet"))
        tmlc_usage = measure_process("-m", "tmlc_dist", "convert", table, "--out", Path(scratch, "tmlc.parquet"))
        print(f"{table.stat().st_size / 1e9:.2f} GB of {args.format}, {args.columns} columns")
        for name, (wall, cpu, peak) in (("pyarrow", pyarrow_usage), ("tmlc convert", tmlc_usage)):
            print(f"{name:<13} {wall:6.1f} s  {cpu:6.1f} s of CPU  {peak:5.2f} GiB")


if __name__ == "__main__":
    main()
