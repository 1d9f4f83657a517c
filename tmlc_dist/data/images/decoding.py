"""Decoding an image file to upright 8-bit RGB, with Pillow."""

import io

import numpy as np
from PIL import Image, ImageOps

from tmlc_dist.errors import DataError

MAX_PIXELS = 80_000_000
# Raster formats only: Pillow runs Ghostscript for some others.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM")
_THUMBNAIL_SIZE = 160
_BIT_DEPTHS = (8, 12, 16)


def decode_image(content: bytes, min_size: int) -> Image.Image:
    """Return the first frame. A large JPEG is decoded at a reduced scale, with at least `min_size` pixels per side.

    The message of a DataError continues a sentence that names the image.
    """
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.draft(None, (min_size, min_size))
        ImageOps.exif_transpose(image, in_place=True)
        return _convert_to_rgb(image)
    except Image.DecompressionBombError:
        raise DataError(
            f"has more than {MAX_PIXELS:,} pixels, the limit. Downscale it, or cut it into tiles."
        ) from None
    except Exception as error:  # the decoders raise many exception types
        cause = f"it is not {', '.join(_FORMATS)}" if isinstance(error, Image.UnidentifiedImageError) else error
        raise DataError(f"cannot be read as an image ({cause}). Replace or remove it.") from None


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return Image.fromarray(_scale_to_uint8(np.asarray(image))).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")


def _scale_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Scale by the smallest usual range that holds the values, since 16-bit files often hold 12-bit measurements.

    Pillow's own conversion clips at 255. Values outside every usual range are scaled by their minimum and maximum.
    """
    limits = [1] * (pixels.dtype.kind == "f") + [2**depth - 1 for depth in _BIT_DEPTHS]
    values = np.nan_to_num(pixels.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = min(float(values.min()), 0), float(values.max())
    high = next((limit for limit in limits if high <= limit), high) if low == 0 else high
    values -= low
    values *= 255 / (high - low or 1)
    return np.asarray(values.round().astype(np.uint8))


def create_thumbnail(content: bytes) -> bytes:
    """Return a small JPEG without the original's metadata."""
    image, buffer = decode_image(content, _THUMBNAIL_SIZE), io.BytesIO()
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    image.info.clear()
    image.save(buffer, "JPEG", quality=88)
    return buffer.getvalue()


def encode_image(image: Image.Image) -> bytes:
    """Return an in-memory image as a lossless file."""
    buffer = io.BytesIO()
    ImageOps.exif_transpose(image).save(buffer, "PNG" if image.has_transparency_data or image.mode == "RGB" else "TIFF")
    return buffer.getvalue()
