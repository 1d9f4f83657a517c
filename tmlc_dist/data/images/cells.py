"""The forms that an image takes in a cell: bytes, base64, a path, or Hugging Face's struct of bytes and path."""

import os
import posixpath
import re
from dataclasses import dataclass
from typing import Any

from pyarrow import fs

from tmlc_dist.data.values import MISSING_TOKENS
from tmlc_dist.errors import DataError
from tmlc_dist.support import storage

# HEIC cannot be decoded. It is listed so that such a file is reported rather than skipped.
IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|gif|bmp|tiff?|webp|avif|jp2|p[pgb]m|hei[cf])(?![\w.])", re.IGNORECASE)
_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|BM....\0\0\0\0|II\*\0|MM\0\*|RIFF....WEBP|....ftypavif", re.DOTALL)
MAX_FILE_BYTES = 1 << 29

type ImageValue = bytes | str | ImageFile  # a string is base64


@dataclass(frozen=True)
class ImageFile:
    """A path from a table that the user opened. A relative path is looked up in each of `directories` in turn."""

    path: str
    directories: tuple[str, ...]

    @property
    def display_path(self) -> str:
        return self.path if "://" in self.path else self.find_location() or self.path

    def find_location(self) -> str | None:
        if re.match("https?://", self.path):
            raise DataError("is a URL, and images are not downloaded. Save the files, and list their paths.")
        for path in dict.fromkeys([self.path, self.path.replace("\\", "/")]):
            is_absolute = "://" in path or os.path.isabs(os.path.expanduser(path))
            for location in [path] if is_absolute else [f"{directory}/{path}" for directory in self.directories]:
                is_remote = "://" in location
                if storage.has_entry(location) if is_remote else os.path.isfile(os.path.expanduser(location)):
                    return location
        return None

    def read_bytes(self) -> bytes | None:
        """Return None if the file does not exist."""
        if (location := self.find_location()) is None:
            return None
        filesystem, path = storage.resolve_location(location)
        with storage.translate_errors(location):
            info = filesystem.get_file_info(path)
        if info.type != fs.FileType.File or info.size > MAX_FILE_BYTES:
            raise DataError(f"is not a file of at most {MAX_FILE_BYTES >> 20} MiB, the limit. Downscale or remove it.")
        return storage.read_bytes(location)


def parse_image_cell(cell: Any, directories: tuple[str, ...] = ()) -> ImageValue | None:
    """Return None for an empty cell. With `directories`, a string is a path unless it is a data URI."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if cell is None or isinstance(cell, bytes | ImageFile):
        return cell or None
    if (text := str(cell).strip()) in MISSING_TOKENS:
        return None
    return ImageFile(text, directories) if directories and not text.startswith("data:") else text


def has_image_suffix(path: str) -> bool:
    return bool(IMAGE_SUFFIX.fullmatch(posixpath.splitext(path)[1]))


def resembles_image(value: ImageValue) -> bool:
    """Whether `value` has the signature or the suffix of an image. No file is opened."""
    if isinstance(value, ImageFile):
        return has_image_suffix(value.path)
    return bool(_SIGNATURE.match(value)) if isinstance(value, bytes) else value.startswith("data:image/")
