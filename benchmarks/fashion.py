"""Long-tailed Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) in four computed views, cached and streamed."""

import argparse
import gzip
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.support import TINY, measure_seconds, select_size
from tmlc_dist import TMLCClassifier
from tmlc_dist.data.datasets.digits import compute_image_views
from tmlc_dist.data.splitting.splits import sample_long_tail


def read_images(directory: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    if TINY:  # the bundled digits, upscaled to the same size, replace the files
        digits, rows = load_digits(), slice(0, 400) if part == "train" else slice(400, 500)
        return np.kron(digits.images[rows], np.ones((1, 4, 4)))[:, 2:-2, 2:-2], digits.target[rows]
    images, labels = (
        np.frombuffer(gzip.decompress((directory / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 28, 28), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directory",
        nargs="?",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="the directory of the idx files",
    )
    directory = parser.parse_args().directory
    (images, labels), (test_images, test_labels) = read_images(directory, "train"), read_images(directory, "t10k")
    is_sampled = sample_long_tail(labels, np.log(100) / 9, np.random.default_rng(0))  # 6,000 rows down to 60
    train, test = (list(compute_image_views(x, cell_size=7).values()) for x in (images[is_sampled], test_images))
    widths = [x.shape[1] for x in train]
    print(f"{is_sampled.sum():,} training rows, views of {widths}")
    models = {
        "balanced logistic": make_pipeline(StandardScaler(), LogisticRegression(max_iter=300, class_weight="balanced"))
    }
    for recipe, epochs in (("default", None), ("paper", select_size((50, 20), (2, 1)))):
        for mode, memory in (("cached", None), ("streamed", 0)):
            models[f"{recipe}, {mode}"] = TMLCClassifier(
                recipe, epochs=epochs, view_sizes=widths, config={"memory_gb": memory}
            )
    for name, model in models.items():
        elapsed = measure_seconds(partial(model.fit, np.hstack(train), labels[is_sampled]))
        print(f"{name:18} {model.score(np.hstack(test), test_labels):.2%}  fit {elapsed:.1f} s", flush=True)


if __name__ == "__main__":
    main()
