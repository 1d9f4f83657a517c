"""The `ColumnEncoder` interface and the registry of its implementations."""

import importlib
import pkgutil
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmlc_dist.data.matrices import Matrix
from tmlc_dist.data.spec import Dialect, ReadOptions
from tmlc_dist.data.validation import RowDescriber
from tmlc_dist.data.values import MISSING_TOKENS, NUMERIC_MISSING_TOKENS, normalize_token
from tmlc_dist.errors import ModelError

type Cells = Any  # one batch of a column: an Arrow array, a NumPy vector or a list
MIN_GROUP_COUNT = 3  # an encoder may store a value only if it occurs in this many training groups

ENCODER_TYPES: dict[str, type[ColumnEncoder]] = {}


@dataclass
class ValueStatistics:
    """The occurrences of one distinct value in the training rows."""

    row_count: int = 0
    groups: set[Any] = field(default_factory=set)  # at most MIN_GROUP_COUNT of them


@dataclass(frozen=True)
class ColumnEncoder(ABC):
    """Converts one column to features. Subclasses are frozen dataclasses, and defining `kind` registers them.

    The fields are the state that the model stores as JSON. They must be scalars or tuples of scalars.
    """

    column: str

    kind: ClassVar[str]  # the registry key, which the model stores
    description: ClassVar[str]  # completes the note "Read as ..."
    spec_key: ClassVar[str | None] = None  # the key of `FileSpec` that selects this encoder
    example_value: ClassVar[Any] = None  # a valid cell, for warming up a server
    value_bytes: ClassVar[int] = 64  # the size of a parsed value, which only sets the batch size
    is_identity: ClassVar[bool] = False  # the column is numeric, and is its own feature
    requires_fit: ClassVar[bool] = False
    has_dedicated_view: ClassVar[bool] = False  # otherwise its features share a view with other columns
    is_sparse: ClassVar[bool] = False  # `transform` returns a CSR matrix; requires `has_dedicated_view`
    outputs_token_counts: ClassVar[bool] = False  # the features are hashed counts, which attributions name by token
    accepts_lists: ClassVar[bool] = False  # a cell of a request may be a JSON array
    detection_priority: ClassVar[int] = 0  # higher values are offered a column first
    view_suffix: ClassVar[str | None] = None  # columns with the same suffix leave their view for a common one

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            ENCODER_TYPES[cls.kind] = cls

    @classmethod
    def detect_column(cls, column: str, sample: Cells) -> Self | None:
        """Return an unfitted encoder if `sample`, the first cells of a non-numeric column, has this type."""
        return None

    def inspect_column(self, batches: Iterable[Cells], dialect: Dialect) -> Self:
        """Return the encoder with the state that describes the column's type. `batches` can be iterated repeatedly."""
        return self

    def adapt_format(self, batches: Iterable[Cells], dialect: Dialect) -> Self:
        """Return an equal encoder that reads the notation of a new file. Only fields with `compare=False` change."""
        return self

    def link_columns(self, preceding: Sequence[ColumnEncoder]) -> Self:
        """Return the encoder with any features that combine its column with the `preceding` ones of its view."""
        return self

    def expand_views(self, view_name: str, options: ReadOptions) -> dict[str, ColumnEncoder]:
        """With `has_dedicated_view`, return the name and the encoder of each view that the column becomes."""
        return {view_name: self}

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """None, for unnamed features, requires `has_dedicated_view` and an override of `width`."""
        return (self.column,)

    @property
    def width(self) -> int:
        return len(self.feature_names or ())

    @property
    def pretrained_model(self) -> str | None:
        """The model that `transform` runs, if any. Its output is computed once before training."""
        return None

    def parse_values(self, cells: Cells) -> np.ndarray:
        """Return an object array of hashable values that `transform` accepts, with None for a missing cell."""
        values, codes = factorize_strings(cells)
        return np.asarray(np.array(values, object)[codes])

    def fit(self, statistics: Mapping[Any, ValueStatistics]) -> Self:
        """With `requires_fit`, return the encoder fitted to the distinct parsed values of the training rows."""
        return self

    @abstractmethod
    def transform(self, cells: Cells, describe_row: RowDescriber = str) -> Matrix:
        """Return the (rows, width) features. Each row depends on its cell alone, and a missing cell gives NaN."""

    def transform_in_view(self, columns: Mapping[str, tuple[Any, Cells]], describe_row: RowDescriber) -> Matrix:
        """`transform`, given the encoder and the cells of each column of the view."""
        return self.transform(columns[self.column][1], describe_row)

    def inverse_transform(self, features: Matrix) -> np.ndarray | None:
        """Recover the parsed values of data that was stored as features, or return None if that is impossible."""
        return None

    def convert_features(self, features: Matrix, stored: ColumnEncoder) -> Matrix | None:
        """Convert the `features` of the encoder `stored` to this one's, or return None if that is impossible."""
        values = stored.inverse_transform(features)
        return None if values is None else self.transform(values.tolist())

    def widen_features(self) -> Self:
        """Return the encoder for a converted file, whose features `convert_features` can convert for any model."""
        return self

    def narrow_features(self) -> Self:
        """Undo `widen_features`."""
        return self

    def is_known_value(self, value: Any) -> bool:
        """With `requires_fit`, whether the fitted state covers this parsed value."""
        return True

    @property
    def unknown_value_rate(self) -> float:
        """The fraction of the training values for which `is_known_value` is false."""
        return 0.0

    def sum_attributions(self, features: Matrix, attributions: Matrix, values: np.ndarray) -> tuple[np.ndarray, Matrix]:
        """With `has_dedicated_view`, return the names to report and the (rows, names) sums of `attributions`.

        `values` holds the parsed cells if `outputs_token_counts` is set, and is otherwise empty.
        """
        return np.array([self.column], object), attributions.sum(1)[:, None]

    def describe_input(self) -> dict[str, Any]:
        """Describe the column for a client of the server."""
        return {"name": self.column, "kind": self.kind}

    def describe_transform(self) -> dict[str, Any]:
        """Describe `transform` for a client that encodes the column itself, as for an ONNX model."""
        return self.describe_input()

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}

    @staticmethod
    def from_json(description: dict[str, Any]) -> ColumnEncoder:
        state: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in description.items()
        }
        kind = state.pop("kind")
        if kind not in get_encoder_types():
            raise ModelError(
                f"Column {state['column']!r} has the unknown encoder {kind!r}. "
                "Import the module that defines it, or upgrade tmlc-dist."
            )
        return ENCODER_TYPES[kind](**state)


def get_encoder_types() -> Mapping[str, type[ColumnEncoder]]:
    """Return the encoders of this package and any other that has been imported, by `kind`."""
    _import_encoder_modules()
    return ENCODER_TYPES


@cache
def _import_encoder_modules() -> None:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")


def detect_encoder(column: str, sample: Cells) -> ColumnEncoder | None:
    """Return the result of the first `detect_column` that accepts `sample`."""
    encoder_types = sorted(get_encoder_types().values(), key=lambda encoder_type: -encoder_type.detection_priority)
    encoders = (encoder_type.detect_column(column, sample) for encoder_type in encoder_types)
    return next(filter(None, encoders), None)


def factorize_strings(cells: Cells) -> tuple[list[str | None], np.ndarray]:
    """Return the distinct cells as normalized strings, and each row's index among them."""
    if isinstance(cells, list):
        indices: dict[str | None, int] = {}
        codes = [indices.setdefault(None if cell is None else str(cell), len(indices)) for cell in cells]
        return list(map(normalize_token, indices)), np.array(codes, np.intp)
    array = pa.array(cells) if isinstance(cells, np.ndarray) else cells
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    encoded = pc.dictionary_encode(array.cast(pa.large_string()), null_encoding="encode")
    return list(map(normalize_token, encoded.dictionary.to_pylist())), np.from_dlpack(encoded.indices)


def factorize_cells(cells: Cells, missing_tokens: Collection[str] = MISSING_TOKENS) -> tuple[list[Any], np.ndarray]:
    """Like `factorize_strings`, but a float stays a float, a list becomes a tuple, and digits are not rewritten."""

    def normalize_cell(cell: Any) -> Any:
        if isinstance(cell, list | tuple):
            return tuple(item if isinstance(item, float | None) else str(item) for item in cell)
        if cell is None or isinstance(cell, float):
            return cell if cell == cell else None
        text = unicodedata.normalize("NFKC", str(cell)).strip()
        return None if text in missing_tokens else text

    indices: dict[Any, int] = {}
    values = cells.to_pylist() if isinstance(cells, pa.Array) else cells.tolist() if hasattr(cells, "tolist") else cells
    codes = np.array([indices.setdefault(normalize_cell(cell), len(indices)) for cell in values], np.intp)
    return list(indices), codes


def list_sample_texts(sample: Cells) -> list[str]:
    """Return the distinct non-missing strings of `sample`."""
    if isinstance(sample, pa.Array) and (pa.types.is_nested(sample.type) or "binary" in str(sample.type)):
        return []
    return [value for value in factorize_cells(sample, NUMERIC_MISSING_TOKENS)[0] if isinstance(value, str)]
