"""The default recipe on extreme shapes, each in a separate process: CPU time, peak memory and the model's size."""

import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks.support import run_python, select_size
from tmlc_dist import TMLCClassifier

Case = tuple[list[Any], np.ndarray, int]  # views, labels, and the number of leading training rows


def make_many_class_case(class_count: int) -> Case:
    """Three training rows and one test row of each class, in two views of 16 features."""
    rng, labels = np.random.default_rng(11), np.tile(np.arange(class_count), 4)
    views = [1.5 * rng.normal(size=(class_count, 16))[labels] + rng.normal(size=(len(labels), 16)) for _ in range(2)]
    return views, labels, 3 * class_count


def make_sparse_case(row_count: int, width: int) -> Case:
    """50 non-zeros in each row, of which five are among 200 columns of its class. There are ten classes."""
    rng, labels = np.random.default_rng(11), np.arange(row_count + 500) % 10
    columns = rng.integers(width, size=(len(labels), 50))
    columns[:, :5] = 200 * labels[:, None] + rng.integers(200, size=(len(labels), 5))
    cells = np.repeat(np.arange(len(labels)), 50), columns.ravel()
    return [sparse.csr_array((np.ones(columns.size, np.float32), cells), (len(labels), width))], labels, row_count


CASES = {
    "3,000 classes": lambda: make_many_class_case(select_size(3000, 410)),
    "10,000 classes": lambda: make_many_class_case(10_000),
    "a million sparse features": lambda: make_sparse_case(select_size(2000, 200), 1_000_000),
}


def measure_case(name: str) -> None:
    views, labels, train_count = CASES[name]()
    start = time.process_time()
    model = TMLCClassifier().fit([x[:train_count] for x in views], labels[:train_count])
    elapsed, accuracy = time.process_time() - start, model.score([x[train_count:] for x in views], labels[train_count:])
    with tempfile.TemporaryDirectory() as directory:
        model.save(directory)
        size = sum(file.stat().st_size for file in Path(directory).iterdir())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{name}: {elapsed:.1f} CPU s, {peak:.2f} GiB, a model of {size / 1e6:.1f} MB, accuracy {accuracy:.1%}")


def main() -> None:
    if sys.argv[1:]:
        return measure_case(sys.argv[1])
    for name in select_size(list(CASES), list(CASES)[::2]):
        print(run_python("-m", "benchmarks.shapes", name).output.splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
