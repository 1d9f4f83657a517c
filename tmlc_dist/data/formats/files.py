"""Listing and opening the files at a path or URI, with errors that name the cause of a failure."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
from pyarrow import fs

from tmlc_dist.data.images.cells import has_image_suffix
from tmlc_dist.data.names import get_natural_sort_key
from tmlc_dist.errors import DataError, StorageError, TMLCError
from tmlc_dist.support import storage

_FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".parquet", ".pq", ".parq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), "text"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "excel"),
    **dict.fromkeys((".h5ad", ".h5mu", ".zarr"), "anndata"),
    **{".mat": "matlab", ".npz": "npz", ".npy": "npy", ".mtx": "tenx"},
}
FORMAT_NAMES = "parquet, CSV, TSV, Excel, .h5ad, .h5mu, .zarr, .mtx, .mat, .npz or .npy"
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".zst")
# These table formats keep deleted and replaced rows in their parquet files.
_TRANSACTION_LOG_PATTERNS = {
    "Delta": r"(^|/)_delta_log/",
    "Iceberg": r"(^|/)metadata/.*\.metadata\.json$",
    "Hudi": r"(^|/)\.hoodie/",
}
_ZARR_CONTENT = re.compile(r"(?<=\.zarr)/.*")  # a Zarr directory counts as one file
_HIDDEN_PATH = re.compile(r"(^|/)(\.|~\$|_(?![^/]*=[^/]*/))")  # _SUCCESS is hidden, but not the partition _year=2020/
_HIDDEN_IMAGE = re.compile(r"(^|/)(\.|__MACOSX/)")  # cameras write names such as _DSC0001.JPG


@dataclass(frozen=True)
class File:
    root: str  # the absolute path or URI that the user gave
    relative_path: str  # relative to `root` if that is a directory, otherwise empty
    name: str  # display name for messages
    sheet: str | None = None  # the sheet or modality, if the file has several tables

    def resolve_path(self) -> tuple[fs.FileSystem, str]:
        filesystem, path = storage.resolve_location(self.root)
        return filesystem, posixpath.join(path, self.relative_path) if self.relative_path else path

    @property
    def location(self) -> str:
        root, options = storage.split_options(self.root)
        return (f"{root.rstrip('/')}/{self.relative_path}" if self.relative_path else root) + options

    @property
    def base_name(self) -> str:
        return posixpath.basename(storage.split_options(self.location)[0])

    @property
    def is_compressed(self) -> bool:
        return self.base_name.endswith(_COMPRESSION_SUFFIXES)

    def _split_extension(self) -> tuple[str, str]:
        return posixpath.splitext(posixpath.splitext(self.base_name)[0] if self.is_compressed else self.base_name)

    @property
    def stem(self) -> str:
        stem, suffix = self._split_extension()
        if suffix == ".mtx":  # sample/matrix.mtx and sample_matrix.mtx are both named after the sample
            return stem.removesuffix("matrix").rstrip("_-.") or posixpath.basename(posixpath.dirname(self.location))
        return self.sheet or stem

    @property
    def format(self) -> str | None:
        suffix = self._split_extension()[1].lower()
        return _FORMAT_BY_SUFFIX.get(suffix) if suffix else "parquet" if self.read_prefix(4) == b"PAR1" else None

    def read_prefix(self, size: int) -> bytes:
        filesystem, path = self.resolve_path()
        with storage.translate_errors(self.name), filesystem.open_input_file(path) as stream:
            return bytes(stream.read(size))

    def require_data(self) -> None:
        """Raise DataError if the file is a Git LFS pointer, an HTML page, or empty."""
        prefix = self.read_prefix(64).lstrip().lower()
        if prefix.startswith(b"version https://git-lfs"):
            raise DataError(f"{self.name} is a Git LFS pointer, not the data. Fetch the file with `git lfs pull`.")
        if prefix.startswith((b"<!doctype html", b"<html")):
            raise DataError(f"{self.name} is a web page, not the data. Download the raw file instead.")
        if not self.read_prefix(1):
            raise DataError(f"{self.name} is empty. Copy or download it again.")


@contextmanager
def open_input(file: File) -> Iterator[pa.NativeFile]:
    filesystem, path = file.resolve_path()
    open_stream = filesystem.open_input_stream if file.is_compressed else filesystem.open_input_file
    with translate_read_errors(file), open_stream(path) as stream:
        yield stream


@contextmanager
def translate_read_errors(file: File) -> Iterator[None]:
    """Decoders raise many exception types on corrupt input, so any becomes a DataError."""
    try:
        with storage.translate_errors(file.name):
            yield
    except TMLCError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise DataError(f"Cannot open {file.name}: {error}. Check the path and its permissions.") from error
    except Exception as error:
        if not file.base_name.endswith(".zarr"):
            file.require_data()
        raise DataError(
            f"{file.name} cannot be read: it is truncated, damaged or of another format ({str(error).strip()}). "
            "Copy or download it again."
        ) from error


def list_tenx_companions(matrix_path: str, stems: tuple[str, ...]) -> list[str]:
    """Return the paths that the barcodes or features of a 10x matrix can have. They share its prefix."""
    prefix = re.sub(r"(matrix)?\.mtx(\.\w+)?$", "", matrix_path)
    return [f"{prefix}{stem}.tsv{suffix}" for stem in stems for suffix in ("", ".gz")]


def list_files(location: str) -> list[File]:
    """Return the file at `location`, or the non-hidden files below that directory in natural order."""
    root = storage.to_absolute(location)
    try:
        filesystem, path = storage.resolve_location(root)
        file_type = storage.get_file_type(filesystem, path)
        is_directory = file_type == fs.FileType.Directory
        with storage.translate_errors(location):
            entries = filesystem.get_file_info(fs.FileSelector(path, recursive=True)) if is_directory else []
    except StorageError:
        raise
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot open {location}: {error}. Check the address and your access to it.") from error
    if file_type == fs.FileType.NotFound:
        raise DataError(f"{location} does not exist. Check the path.")
    if not is_directory or path.rstrip("/").endswith(".zarr"):
        return [File(root, "", location)]
    relative_paths = {_ZARR_CONTENT.sub("", posixpath.relpath(info.path, path)) for info in entries if info.is_file}
    for name in [name for name in relative_paths if ".mtx" in name]:
        relative_paths.difference_update(list_tenx_companions(name, ("barcodes", "features", "genes")))
    for table_format, pattern in _TRANSACTION_LOG_PATTERNS.items():
        if any(re.search(pattern, name) for name in relative_paths):
            raise DataError(
                f"{location} holds a {table_format} table, whose parquet files include deleted and replaced rows. "
                "Export its current rows to a new directory of plain parquet, and give that."
            )
    visible = [
        name for name in relative_paths if not (_HIDDEN_IMAGE if has_image_suffix(name) else _HIDDEN_PATH).search(name)
    ]
    display_name = storage.split_options(location)[0].rstrip("/")
    return [File(root, name, f"{display_name}/{name}") for name in sorted(sorted(visible), key=get_natural_sort_key)]
