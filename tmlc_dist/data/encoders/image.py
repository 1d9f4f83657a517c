"""Image columns as the embeddings of a frozen pretrained backbone."""

import binascii
import posixpath
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from tmlc_dist.data.encoders.base import Cells, ColumnEncoder
from tmlc_dist.data.encoders.pretrained import Backbone, PretrainedEncoder
from tmlc_dist.data.images.cells import ImageFile, ImageValue, parse_image_cell
from tmlc_dist.data.images.decoding import MAX_PIXELS
from tmlc_dist.data.names import deduplicate_names
from tmlc_dist.data.spec import ReadOptions
from tmlc_dist.errors import DataError

DEFAULT_IMAGE_MODEL = "facebook/dinov2-small"


@dataclass(frozen=True)
class ImageEncoder(PretrainedEncoder):
    """A cell is an image's bytes, or those in base64. A string is never opened as a path: only a table's reader can
    name a file, by passing an `ImageFile`.
    """

    kind = "image"
    description = "images (--image changes it)"
    spec_key = "images"
    example_value = "R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw=="  # a GIF of one pixel
    value_bytes = 1 << 20
    extra, flag, batch_size, reads_in_threads = "images", "--image-model", 16, True

    def expand_views(self, view_name: str, options: ReadOptions) -> dict[str, ColumnEncoder]:
        models = list(dict.fromkeys(options.image_models)) or [DEFAULT_IMAGE_MODEL]
        names = [f"{view_name}_{posixpath.basename(model)}" for model in models] if len(models) > 1 else [view_name]
        encoders = [replace(self, model=model).pin_model() for model in models]
        return dict(zip(deduplicate_names(names, "--image-model", []), encoders, strict=True))

    @property
    def method_version(self) -> int:
        return 1

    def parse_values(self, cells: Cells, directories: tuple[str, ...] = ()) -> np.ndarray:
        cells = cells.to_pylist() if isinstance(cells, pa.Array) else cells
        return np.fromiter((parse_image_cell(cell, directories) for cell in cells), object, len(cells))

    def read_content(self, value: ImageValue) -> bytes | None:
        if isinstance(value, ImageFile):
            return value.read_bytes()
        if isinstance(value, bytes):
            return value
        text = value.partition(",")[2] if value.startswith("data:") else value
        try:
            return binascii.a2b_base64("".join(text.split()), strict_mode=True)
        except ValueError:
            raise DataError("is not base64. Send the bytes of the image file in base64, not a path or URL.") from None

    def _name_value(self, value: ImageValue) -> str:
        return value.display_path if isinstance(value, ImageFile) else "the cell"

    def _create_backbone(self, name: str, revision: str | None, device: str | None) -> Backbone:
        from tmlc_dist.data.images.backbone import ImageBackbone, download_backbone

        return ImageBackbone(download_backbone(name, revision) if revision else name, device)

    def describe_input(self) -> dict[str, Any]:
        return super().describe_input() | {"encoding": "base64", "max_pixels": MAX_PIXELS}
