"""File access on local disks and object stores. Writes are atomic."""

import json
import os
import posixpath
import re
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa
from pyarrow import fs

from tmlc_dist.errors import ModelError, OutputError, StorageError, TMLCError

type Location = str | os.PathLike[str]
UPLOAD_BYTES = 2**26  # size of the in-memory upload buffer
_PARTIAL_FILE_NAME = re.compile(r"\.(?P<name>.*)\.[0-9a-f]{8}\.partial")
_OBJECT_URI = re.compile(r"((?:s3|gs|gcs)://[^/]*)(.*)", re.DOTALL | re.IGNORECASE)
# Arrow's connection options, as in `?region=us-east-1&scheme=http`. Any other "?" is part of the key.
_OPTION_NAME = r"region|scheme|endpoint_override|allow_\w+|tls_\w+|smart_defaults|location|retry_\w+|project_id"
_OPTIONS = re.compile(rf"\?(?:{_OPTION_NAME})=(?:tls_ca_\w+=[^&]*|://|[^/])*")
# Arrow raises a plain OSError for every failed request, so only its message identifies the status.
_STORAGE_FAILURES = {
    r"AWS Error (ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH)|HTTP status 403": (
        "access was denied (HTTP 403). Check the credentials and their permissions"
    ),
    r"AWS Error (SLOW_DOWN|SERVICE_UNAVAILABLE)|HTTP status 503": (
        "the service is unavailable or is throttling requests (HTTP 503). Try again later"
    ),
    # Arrow loses the status if the error response is longer than the requested byte range.
    r"Failed to flush response stream": (
        "the request was rejected, usually with HTTP 403 or 503. Check the credentials' permissions, or try again later"
    ),
    r"AWS Error [A-Z_]+ |google::cloud::Status": "the request failed. Check the URI and the network, and try again",
}


def to_absolute(location: Location) -> str:
    """Return a URI or an absolute path, which is independent of the working directory."""
    text = os.fspath(location)
    return text.rstrip("/") if "://" in text else Path(os.path.abspath(os.path.expanduser(text))).as_posix()


def get_cache_directory() -> Path:
    """Return $TMLC_CACHE, or else this package's directory in the user's cache."""
    import pooch

    return Path(os.environ.get("TMLC_CACHE") or pooch.os_cache("tmlc-dist")).expanduser().absolute()


def get_parent(location: str) -> str:
    path, options = split_options(to_absolute(location))
    return posixpath.dirname(path) + options


def split_options(location: str) -> tuple[str, str]:
    """Return `location` without Arrow's connection options, and the options with their leading "?".

    The options may precede a path that was appended, as in `s3://bucket/run?region=us-east-1/model.json`.
    """
    if "://" in location and (match := _OPTIONS.search(location)):
        return location[: match.start()] + location[match.end() :], match[0]
    return location, ""


def resolve_location(location: Location) -> tuple[fs.FileSystem, str]:
    """Return the file system and the path in it. Object keys are literal: `#`, `?` and `%` have no special meaning."""
    text = to_absolute(location)
    uri, options = split_options(text)
    try:
        if match := _OBJECT_URI.fullmatch(uri):
            with translate_errors(location):
                filesystem, bucket = fs.FileSystem.from_uri(match[1] + options)
            return filesystem, bucket + re.sub("/+", "/", match[2]).rstrip("/")
        return fs.FileSystem.from_uri(text) if "://" in text else (fs.LocalFileSystem(), text)
    except pa.ArrowInvalid as error:
        raise OutputError(f"Cannot use {location}: {error}. Give a path, or a URI such as s3://bucket/name.") from error


@contextmanager
def translate_errors(location: Location) -> Iterator[None]:
    """Raise StorageError if a denied or failed storage request caused an exception in the block."""
    try:
        yield
    except TMLCError:
        raise
    except Exception as error:
        if failure := _describe_failure(error):
            raise StorageError(f"Cannot access {location}: {failure}") from error
        raise


def _describe_failure(error: BaseException) -> str | None:
    """Decoders wrap I/O errors in their own exception types, so the whole exception chain is searched."""
    for pattern, description in _STORAGE_FAILURES.items():
        if re.search(pattern, str(error)):
            return f"{description}. ({error})"
    return _describe_failure(error.__context__) if error.__context__ else None


def get_file_type(filesystem: fs.FileSystem, path: str) -> fs.FileType:
    """Return File, Directory or NotFound."""
    with translate_errors(path):
        try:
            return filesystem.get_file_info(path).type
        except OSError as error:
            if "ACCESS_DENIED" not in str(error):
                raise
    # With credentials limited to a prefix, S3 returns 403 for an absent key. A listing distinguishes the two cases.
    if _list_entries(filesystem, path):
        return fs.FileType.Directory
    siblings = _list_entries(filesystem, posixpath.dirname(path))
    return next((info.type for info in siblings if info.path == path), fs.FileType.NotFound)


def _list_entries(filesystem: fs.FileSystem, directory: str) -> list[fs.FileInfo]:
    with translate_errors(directory):
        return list(filesystem.get_file_info(fs.FileSelector(directory, allow_not_found=True)))


def has_entry(location: Location) -> bool:
    return bool(get_file_type(*resolve_location(location)) != fs.FileType.NotFound)


def list_names(directory: Location) -> list[str]:
    return sorted(info.base_name for info in _list_entries(*resolve_location(directory)))


def is_empty_directory(location: Location) -> bool:
    return get_file_type(*resolve_location(location)) == fs.FileType.Directory and not list_names(location)


def is_contained_in(file: Location, other: Location) -> bool:
    """Whether an existing file is `other` or is under it, after resolving symbolic and hard links."""
    (filesystem, path), (other_filesystem, root) = resolve_location(file), resolve_location(other)
    if filesystem.type_name != other_filesystem.type_name:
        return False
    if filesystem.type_name != "local":
        return PurePosixPath(path).is_relative_to(root)
    descendants = (f"{directory}/{name}" for directory, _, names in os.walk(root, followlinks=True) for name in names)
    return any(os.path.exists(candidate) and os.path.samefile(candidate, path) for candidate in (root, *descendants))


def require_new(location: Location) -> None:
    if has_entry(location):
        raise OutputError(f"{location} already exists and is never overwritten. Choose another path, or remove it.")


def remove_path(location: Location) -> None:
    """Delete a file or a directory, if it exists."""
    filesystem, path = resolve_location(location)
    file_type = get_file_type(filesystem, path)
    if file_type != fs.FileType.NotFound:
        with translate_errors(location):
            (filesystem.delete_dir if file_type == fs.FileType.Directory else filesystem.delete_file)(path)


def make_partial_path(path: str) -> str:
    """Return a unique hidden path for a temporary file in the directory of `path`."""
    directory, name = posixpath.split(path)
    return f"{directory}/.{name}.{uuid.uuid4().hex[:8]}.partial"


def remove_partial_files(location: Location) -> None:
    """Delete the temporary files of interrupted writes to `location`, or to any file under it."""
    filesystem, path = resolve_location(location)
    if filesystem.type_name != "local":
        return
    target = Path(path)
    is_directory = target.is_dir()
    for file in target.rglob(".*.partial") if is_directory else target.parent.glob(".*.partial"):
        if (match := _PARTIAL_FILE_NAME.fullmatch(file.name)) and (is_directory or match["name"] == target.name):
            file.unlink(missing_ok=True)


@contextmanager
def open_atomic_writer(location: Location) -> Iterator[pa.NativeFile]:
    """Yield a stream that replaces `location` on success. After an exception, the previous content remains."""
    filesystem, path = resolve_location(location)
    try:
        if "allow_bucket_creation=true" in os.fspath(location):  # an option of Arrow's URIs
            filesystem.create_dir(path.partition("/")[0])
        with (
            _open_local_writer(path)
            if filesystem.type_name == "local"
            else _open_upload_writer(filesystem, path) as stream
        ):
            yield stream
    except OutputError, StorageError:
        raise
    except OSError as error:
        if failure := _describe_failure(error):
            raise OutputError(f"Cannot write {location}: {failure}") from error
        raise OutputError(f"Cannot write {location}: {error}. Check the free space and permissions.") from error


@contextmanager
def _open_local_writer(path: str) -> Iterator[pa.NativeFile]:
    """Write a temporary file and rename it. With O_TMPFILE, a killed process leaves no temporary file."""
    directory, partial_path = posixpath.dirname(path), make_partial_path(path)
    os.makedirs(directory, exist_ok=True)
    descriptor = _open_unnamed_file(directory)
    target = partial_path if descriptor is None else f"/proc/self/fd/{descriptor}"
    try:
        with pa.OSFile(target, "wb") as stream:
            yield stream
        if descriptor is not None:
            os.link(target, partial_path, src_dir_fd=descriptor)  # src_dir_fd makes Python follow the link in /proc
        os.replace(partial_path, path)
    finally:
        if descriptor is not None:
            os.close(descriptor)
        with suppress(OSError):
            os.remove(partial_path)


def _open_unnamed_file(directory: str) -> int | None:
    """Return an O_TMPFILE descriptor, or None where that is unsupported (macOS, NFS)."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


@contextmanager
def _open_upload_writer(filesystem: fs.FileSystem, path: str) -> Iterator[pa.NativeFile]:
    """Write to a local temporary file, and upload it straight to its final key.

    Arrow cannot abort an upload: its stream commits even after an exception. Renaming an object is a copy, which S3
    limits to 5 GB. No directory is created, since that requires permissions on the whole bucket.
    """
    with tempfile.TemporaryFile() as staging_file:
        with open(os.dup(staging_file.fileno()), "wb") as file, pa.PythonFile(file, "w") as stream:
            yield stream
        staging_file.seek(0)
        # KeyboardInterrupt is raised only in the main thread, where it would commit a truncated object.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(_upload_file, staging_file, filesystem, path).result()


def _upload_file(file: IO[bytes], filesystem: fs.FileSystem, path: str) -> None:
    with filesystem.open_output_stream(path, compression=None) as stream:
        while chunk := file.read(UPLOAD_BYTES):
            stream.flush()  # waits for the previous chunk, or Arrow would queue the whole file in memory
            stream.write(chunk)


def write_bytes(location: Location, content: bytes) -> None:
    with open_atomic_writer(location) as stream:
        stream.write(content)


def read_bytes(location: Location) -> bytes:
    filesystem, path = resolve_location(location)
    try:
        with translate_errors(location), filesystem.open_input_stream(path, compression=None) as stream:
            return bytes(stream.read())
    except PermissionError as error:
        raise StorageError(f"Cannot access {location}: permission was denied. Check the file's permissions.") from error


def write_json(location: Location, value: Any) -> None:
    write_bytes(location, json.dumps(value, indent=1, allow_nan=False).encode())


def read_json(location: Location) -> Any:
    content = read_bytes(location)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        cause = "nested too deeply" if isinstance(error, RecursionError) else error
        raise ModelError(f"{location} is damaged (invalid JSON: {cause}). Restore it from a copy.") from None
