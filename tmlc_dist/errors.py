"""The package's exception types. Each takes a single message argument, so it can be pickled between workers."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class TMLCError(Exception):
    """Base class. The message names the location, the cause and the remedy."""


class DataError(TMLCError, ValueError):
    """The input rows cannot be used as they are."""


class ConfigError(TMLCError, ValueError):
    """A setting is unknown, out of range or in conflict with another."""


class ModelError(TMLCError, ValueError):
    """A stored model or checkpoint cannot be opened."""


class OutputError(TMLCError, OSError):
    """A result cannot be written to the requested location."""


class StorageError(TMLCError, OSError):
    """A file system or object store denied a request or was unavailable. The stored data may be intact."""


class TrainingError(TMLCError, RuntimeError):
    """Training started and could not finish."""


@contextmanager
def require_extra(extra: str, subject: str) -> Iterator[None]:
    """Convert an ImportError in the block to a ConfigError that names the `extra` to install."""
    try:
        yield
    except ImportError as error:
        raise ConfigError(f"{subject} needs {error.name}. Install it with: pip install 'tmlc-dist[{extra}]'") from error


class UnfamiliarDataWarning(UserWarning):
    """The rows to predict, or one view of them, are significantly less familiar than the training rows."""


def format_error(error: BaseException) -> str:
    """Return a TMLCError's message, or the type, message and source line of any other exception."""
    if isinstance(error, TMLCError):
        return str(error)
    frames = list(traceback.extract_tb(error.__traceback__))
    frames = [frame for frame in frames if "site-packages" not in frame.filename] or frames  # prefer user code
    location = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{location}"
