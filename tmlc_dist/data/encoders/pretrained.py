"""The base class of the encoders that run a frozen pretrained model."""

import hashlib
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import batched
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from tmlc_dist.data.embedding.cache import EmbeddingCache, get_cache_root
from tmlc_dist.data.embedding.pinning import locate_model, normalize_model_name, resolve_revision
from tmlc_dist.data.encoders.base import Cells, ColumnEncoder
from tmlc_dist.data.validation import RowDescriber
from tmlc_dist.errors import ConfigError, DataError, TMLCError, require_extra

_LOADING_LOCK = threading.Lock()


class Backbone(Protocol):
    def prepare_input(self, content: bytes) -> Any:
        """Decode one cell. It is thread-safe, and its DataError continues a sentence that names the cell."""

    def embed_inputs(self, inputs: Sequence[Any]) -> np.ndarray:
        """Return one row for each result of `prepare_input`."""


@dataclass(frozen=True)
class PretrainedEncoder(ColumnEncoder):
    model: str  # a name on the Hugging Face Hub, or a directory
    dimension: int
    revision: str | None = None  # None in format 2 models, which use the current one

    has_dedicated_view = True
    extra: ClassVar[str]  # that installs the model's libraries
    flag: ClassVar[str]  # that names the model
    batch_size: ClassVar[int]  # inputs per call of `embed_inputs`
    reads_in_threads: ClassVar[bool] = False  # `read_content` and `prepare_input` are slow, and release the GIL

    def pin_model(self) -> Self:
        """Return the encoder with the current revision and the dimension of `model`."""
        encoder = replace(self, model=normalize_model_name(self.model))
        encoder = replace(encoder, revision=encoder._get_revision())
        width = encoder.open_cache(get_cache_root()).width  # avoids loading the model if every row is cached
        return replace(encoder, dimension=width or encoder._embed_example().shape[1])

    @property
    def feature_names(self) -> None:
        return None

    @property
    def width(self) -> int:
        return self.dimension

    @property
    def pretrained_model(self) -> str:
        return self.model

    @property
    @abstractmethod
    def method_version(self) -> int:
        """Part of the cache key. It must change whenever the same content and revision give another embedding."""

    @abstractmethod
    def read_content(self, value: Any) -> bytes | None:
        """Return the bytes of a parsed value, or None if it names a file that does not exist."""

    def _list_repositories(self) -> list[str]:
        """Return the Hub repositories that `model` may name."""
        return [self.model]

    @abstractmethod
    def _create_backbone(self, name: str, revision: str | None, device: str | None) -> Backbone: ...

    def load_backbone(self, device: str | None = None) -> Backbone:
        """Load the model once per process. By default it runs on a GPU if there is one."""
        with _LOADING_LOCK:
            return _load_backbone(replace(self, column="", dimension=0), device)

    def open_cache(self, root: str) -> EmbeddingCache:
        digest = hashlib.sha256(f"{self._get_revision()} {self.method_version}".encode()).hexdigest()
        return EmbeddingCache(f"{root}/{self.kind}-{digest[:24]}")

    @contextmanager
    def name_cell_in_errors(self, value: Any, row: int, describe_row: RowDescriber) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise DataError(f"{describe_row(row)}, column {self.column!r}: {self._name_value(value)} {error}") from None

    def _name_value(self, value: Any) -> str:
        return "the cell"

    def transform(self, cells: Cells, describe_row: RowDescriber = str) -> np.ndarray:
        """Embed `cells` without the cache, as for a request. Files and data frames use `embedding/streaming.py`."""
        values = self.parse_values(cells)

        def iter_inputs() -> Iterator[tuple[int, Any]]:
            for row, value in enumerate(values):
                with self.name_cell_in_errors(value, row, describe_row):
                    if value and (content := self.read_content(value)) is not None:
                        yield row, self.load_backbone().prepare_input(content)

        matrix = np.full((len(values), self.dimension), np.nan, np.float32)
        for batch in batched(iter_inputs(), self.batch_size, strict=False):
            rows, inputs = zip(*batch, strict=True)
            matrix[list(rows)] = self.load_backbone().embed_inputs(inputs)
        return matrix

    def describe_transform(self) -> dict[str, Any]:
        return self.describe_input() | {"model": self.model, "revision": self.revision}

    def _embed_example(self) -> np.ndarray:
        backbone, content = self.load_backbone(), self.read_content(self.example_value) or b""
        with self._translate_loading_errors():
            return backbone.embed_inputs([backbone.prepare_input(content)])

    def _get_revision(self) -> str:
        with self._translate_loading_errors():
            return self.revision or resolve_revision(self.model, self._list_repositories())

    @contextmanager
    def _translate_loading_errors(self) -> Iterator[None]:
        """The libraries raise many exception types for a model that is absent, damaged or of another kind."""
        try:
            with require_extra(self.extra, f"The model {self.model!r}"):
                yield
        except TMLCError:
            raise
        except Exception as error:
            cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise ConfigError(
                f"Cannot load the model {self.model!r}: {cause.rstrip('.')}. "
                f"{self.flag} takes a model's name on the Hugging Face Hub, or a directory."
            ) from error


@cache
def _load_backbone(encoder: PretrainedEncoder, device: str | None) -> Backbone:
    with encoder._translate_loading_errors():
        name, revision = locate_model(encoder.model, encoder.revision) if encoder.revision else (encoder.model, None)
        return encoder._create_backbone(name, revision, device)
