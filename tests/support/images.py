"""Small images, and tiny randomly initialized models that need no download."""

import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image

COLORS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def save_image(image, file_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def make_png(color, seed=0):
    noise = np.random.default_rng([seed, *COLORS[color]]).integers(-40, 40, (12, 20, 3))
    return save_image(Image.fromarray(np.uint8(noise + COLORS[color])))


def write_images(directory, counts, first_seed=0):
    """Write `counts[color]` images to the subdirectory of each color, and return their paths in that order."""
    paths = []
    for color, count in counts.items():
        Path(directory, color).mkdir(parents=True)
        for seed in range(first_seed, first_seed + count):
            paths.append(Path(directory, color, f"{seed}.png"))
            paths[-1].write_bytes(make_png(color, seed))
    return paths


def save_backbone(directory, seed=0):
    """Save a ViT classifier, which like most published ones has no pooler."""
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = ViTConfig(image_size=16, patch_size=8, initializer_range=0.2, **sizes)
    ViTForImageClassification(config).save_pretrained(directory)
    ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.4, 0.5, 0.6]).save_pretrained(directory)
    return str(directory)
