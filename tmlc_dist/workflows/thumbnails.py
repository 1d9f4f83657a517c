"""Thumbnails of the held-out rows that are most worth looking at."""

import base64
from typing import Any

import numpy as np
import pyarrow as pa

from tmlc_dist.data import Source
from tmlc_dist.data.encoders.image import ImageEncoder
from tmlc_dist.data.images.decoding import create_thumbnail
from tmlc_dist.data.joining.derived_sources import read_rows
from tmlc_dist.data.joining.view_matching import ViewSelection
from tmlc_dist.report.page import Gallery

GALLERY_SIZE = 12


def has_images(source: Source) -> bool:
    return any(isinstance(view.dedicated_encoder, ImageEncoder) for view in source.schema)


def create_galleries(source: Source, holdout: pa.Table) -> list[Gallery]:
    """Return the most confident errors and the least familiar rows. Converted data has no images, so it gives none."""
    confidence, familiarity = holdout["confidence"].to_numpy(), holdout["familiarity"].to_numpy()
    errors = np.flatnonzero(holdout["label"].to_numpy() != holdout["prediction"].to_numpy())
    unfamiliar = np.lexsort((-holdout["uncertainty"].to_numpy(), familiarity))  # NaN without enough held-out rows
    selections = {
        "The most confident errors. Check whether their labels are right.": errors[np.argsort(-confidence[errors])],
        "The least familiar rows, which differ most from the training rows.": unfamiliar,
    }
    samples = {caption: holdout.take(indices[:GALLERY_SIZE]).to_pylist() for caption, indices in selections.items()}
    thumbnails = _create_thumbnails(source, np.unique([row["row"] for rows in samples.values() for row in rows]))
    galleries = [
        Gallery(caption, [(images, *_describe_row(row)) for row in rows if (images := thumbnails[row["row"]])])
        for caption, rows in samples.items()
    ]
    return [gallery for gallery in galleries if gallery.samples]


def _describe_row(row: dict[str, Any]) -> tuple[str, str]:
    scores = [f"{name} {row[name]:.0%}" for name in ("confidence", "familiarity") if row[name] is not None]
    return f"{row['label']}, predicted as {row['prediction']}", ", ".join([f"Id {row['id']}", *scores])


def _create_thumbnails(source: Source, rows: np.ndarray) -> dict[int, list[str]]:
    """Return each row's images in base64: one per column, however many backbones embed that column."""
    thumbnails: dict[int, list[str]] = {row: [] for row in rows.tolist()}
    encoders = {
        index: e for index, view in enumerate(source.schema) if isinstance(e := view.dedicated_encoder, ImageEncoder)
    }
    for index, encoder in encoders.items():
        if encoder.model == next(iter(encoders.values())).model:
            selection = ViewSelection(index, source.schema[index].to_value_view([encoder]))
            for row, value in zip(thumbnails, read_rows(source.select_views([selection]), rows)[0][:, 0], strict=True):
                if value and (content := encoder.read_content(value)):
                    thumbnails[row].append(base64.b64encode(create_thumbnail(content)).decode())
    return thumbnails
