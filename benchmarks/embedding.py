"""Embedding a directory of images: time against the backbone's bare forward passes, and memory at ten times as many.

The backbones have random weights, so nothing is downloaded. The timed one has the architecture of dinov2-small.
"""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.support import TINY, run_python, select_size
from tmlc_dist.data import ReadOptions, open_source
from tmlc_dist.data.embedding.cache import CACHE_VARIABLE
from tmlc_dist.data.embedding.streaming import embed_locally
from tmlc_dist.data.encoders.image import ImageEncoder
from tmlc_dist.data.images.backbone import ImageBackbone

TIMED_COUNT, MEMORY_COUNT, IMAGE_SIZE = select_size(128, 4), select_size(300, 4), (640, 480)
EMBED_SCRIPT = """
import sys
from tmlc_dist.data import ReadOptions, open_source
for _ in open_source(sys.argv[1], ReadOptions(image_models=sys.argv[2])).iter_batches(): pass
"""


def save_backbone(directory: Path, layer_count: int, patch_size: int) -> str:
    config = transformers.Dinov2Config(
        hidden_size=384, num_attention_heads=6, num_hidden_layers=layer_count, patch_size=patch_size
    )
    transformers.Dinov2Model(config).save_pretrained(directory)
    transformers.BitImageProcessor().save_pretrained(directory)
    return str(directory)


def write_images(directory: Path, count: int) -> Path:
    rng = np.random.default_rng(count)
    for index in range(count):
        (class_directory := directory / str(index % 2)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(0, 256, (48, 64, 3), np.uint8))
        image.resize(IMAGE_SIZE, Image.Resampling.NEAREST).save(class_directory / f"{index}.jpg")
    return directory


def measure_time(images: Path, model: str) -> None:
    """Time the forward passes inside the run itself, so that both figures see the same load on the machine."""
    backbone, durations = ImageEncoder("image", model, 0).pin_model().load_backbone(), []
    assert isinstance(backbone, ImageBackbone)

    def read_clock() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    backbone.model.register_forward_pre_hook(lambda *_: durations.append(-read_clock()))
    backbone.model.register_forward_hook(lambda *_: durations.append(durations.pop() + read_clock()))
    for name in ("First run", "Second run"):
        source = open_source(images, ReadOptions(image_models=[model]))
        durations.clear()
        start = time.perf_counter()
        source.precompute_embeddings(embed_locally)
        seconds = time.perf_counter() - start
        ratio = f", {seconds / sum(durations):.2f}x their time" if durations else ""
        print(f"{name}, {source.n_rows} images: {seconds:.2f} s, {len(durations)} forward passes{ratio}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        os.environ[CACHE_VARIABLE] = str(directory / "cache")
        shallow_model = save_backbone(directory / "shallow", 1, 32)
        timed_model = shallow_model if TINY else save_backbone(directory / "small", 12, 14)
        measure_time(write_images(directory / "timed", TIMED_COUNT), timed_model)
        for count in (MEMORY_COUNT, 10 * MEMORY_COUNT):
            usage = run_python(
                "-c", EMBED_SCRIPT, write_images(directory / str(count), count), shallow_model, memory=True
            )
            print(f"{count:,} images through a one-layer backbone: peak memory {usage.gib:.2f} GiB")


if __name__ == "__main__":
    main()
