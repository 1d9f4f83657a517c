"""A frozen image model of the transformers library."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from PIL import Image
from transformers import AutoImageProcessor, AutoModel
from transformers.utils import logging as transformers_logging

from tmlc_dist.data.images.decoding import decode_image


def download_backbone(repository: str, revision: str) -> str:
    """Return the directory of a Hub model's configuration and weights. Each file is downloaded once."""
    for weights in ("*.safetensors", "pytorch_model*.bin"):
        directory = snapshot_download(repository, revision=revision, allow_patterns=["*.json", weights])
        if any(Path(directory).glob(weights)):
            break
    return directory


class ImageBackbone:
    """Resizes the whole image to the model's input. The usual centre crop would discard whatever is near an edge."""

    def __init__(self, directory: str, device: str | None) -> None:
        self._device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        transformers_logging.disable_progress_bar()
        verbosity = transformers_logging.get_verbosity()
        transformers_logging.set_verbosity_error()  # it would list the unused weights of the classification head
        try:
            processor = AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
            model, report = AutoModel.from_pretrained(
                directory, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
            )
        finally:
            transformers_logging.set_verbosity(verbosity)
        # Missing weights are initialized at random. Those of a pooler are not needed, and ViT classifiers lack them.
        missing = [key for key in report["missing_keys"] if not key.endswith(("mask_token", "num_batches_tracked"))]
        if required := [key for key in missing if "pooler" not in key]:
            raise ValueError(f"its files lack weights such as {required[0]}.")
        self._has_pooler = not missing
        self.model = getattr(model, "vision_model", model).to(self._device).eval()
        # The processor maps colours affinely, so black and the three primaries determine its normalization.
        probes = [Image.new("RGB", (256, 256), color) for color in ("#000", "#f00", "#0f0", "#00f")]
        pixels = processor(probes, return_tensors="pt")["pixel_values"].float().to(self._device)
        height, width = pixels.shape[2:]
        colors = pixels[:, :, height // 2, width // 2]
        self._size, self._offset, self._color_matrix = (width, height), colors[0], (colors[1:] - colors[0]) / 255

    def prepare_input(self, content: bytes) -> np.ndarray:
        return np.asarray(decode_image(content, max(self._size)).resize(self._size, Image.Resampling.BICUBIC))

    @torch.inference_mode()
    def embed_inputs(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return the pooled output, or else the class token, or the mean of a feature map."""
        pixels = torch.from_numpy(np.stack(inputs)).to(self._device).float() @ self._color_matrix + self._offset
        output = self.model(pixel_values=pixels.permute(0, 3, 1, 2))
        if not self._has_pooler or (features := output.get("pooler_output")) is None:
            states = output.last_hidden_state
            features = states.mean((2, 3)) if states.ndim == 4 else states[:, 0]
        return np.array(features.flatten(1).cpu().numpy())  # a copy, since a view keeps every token in memory
