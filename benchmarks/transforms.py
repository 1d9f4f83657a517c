"""Each transform's CPU kernels against its `forward` in tensor operations, for one row and for a batch."""

import numpy as np
import torch
from scipy import sparse

from benchmarks.support import measure_seconds, select_size
from tmlc_dist import TMLCClassifier
from tmlc_dist.features import ViewTransform

ROW_COUNT, REPEAT_COUNT = select_size(2000, 200), select_size(20, 1)


@torch.inference_mode()
def measure_speedup(transform: ViewTransform, view: np.ndarray | sparse.csr_array) -> float:
    tensor = torch.from_numpy(view if isinstance(view, np.ndarray) else view.toarray())
    reference_seconds = measure_seconds(lambda: transform(tensor), REPEAT_COUNT)
    return reference_seconds / measure_seconds(lambda: transform.transform_rows(view), REPEAT_COUNT)


def main() -> None:
    dense = np.random.default_rng(0).normal(size=(ROW_COUNT, 128)).astype(np.float32)
    words = sparse.random_array((ROW_COUNT, 5000), density=0.01, format="csr", dtype=np.float32, rng=0)
    cases: list[tuple[dict, np.ndarray | sparse.csr_array]] = [
        ({"recipe": "paper"}, dense),
        ({"hidden": (4,)}, dense),
        ({"config": {"joint": "never"}}, dense),
        ({"config": {"joint": "never"}}, words),
    ]
    for settings, view in cases:
        (transform,) = TMLCClassifier(epochs=(0, 0), **settings).fit([view], np.arange(ROW_COUNT) % 4).model_.transforms
        one_row, batch = (measure_speedup(transform, view[:count]) for count in (1, ROW_COUNT))
        print(f"{transform.name}: the kernels are {one_row:.1f}x as fast for one row, {batch:.1f}x for {ROW_COUNT:,}")


if __name__ == "__main__":
    main()
