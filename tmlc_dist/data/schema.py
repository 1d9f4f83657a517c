"""The description of a data set's views, which a model stores and new data is matched to."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from tmlc_dist.data.counts import scale_counts
from tmlc_dist.data.encoders.base import ColumnEncoder
from tmlc_dist.data.matrices import Matrix, compute_block_slices, convert_matrix, create_absent_view
from tmlc_dist.data.validation import MAX_VIEWS, MAX_WIDTH, check_unique_names
from tmlc_dist.errors import DataError

COLUMN_ORIGIN_PREFIX = "columns/"
MIN_WIDE_COLUMN_COUNT = 100  # from this many named columns, new data may lack some of them
MIN_PRESENT_PERCENT = 10


@dataclass(frozen=True)
class View:
    name: str
    width: int
    features: tuple[str, ...] | None = None
    sparse: bool = False  # its batches are CSR matrices
    encoders: tuple[ColumnEncoder, ...] = ()  # one per column; empty if every column is numeric
    # The element that it was read from: "X", "layers/KEY" or "obsm/KEY" of AnnData, or "columns/NAME" for vectors.
    origin: str | None = field(default=None, compare=False)
    holds_values: bool = False  # its batches are object arrays of parsed values, with one column per encoder
    # Preprocessing, which a source's batches already have. Each is empty or has one entry per column.
    offsets: tuple[float, ...] = ()  # subtracted before the conversion to float32
    expected_counts: tuple[float, ...] = ()  # each row of raw counts is scaled to their sum

    @classmethod
    def from_encoders(cls, name: str, encoders: Sequence[ColumnEncoder], origin: str | None = None) -> View:
        return cls(
            name,
            width=sum(encoder.width for encoder in encoders),
            features=tuple(feature for encoder in encoders for feature in encoder.feature_names or ()) or None,
            sparse=encoders[0].is_sparse,
            encoders=() if all(encoder.is_identity for encoder in encoders) else tuple(encoders),
            origin=origin,
        )

    def replace_encoders(self, encoders: Sequence[ColumnEncoder]) -> View:
        return replace(View.from_encoders(self.name, encoders, self.origin), offsets=self.offsets)

    def to_value_view(self, encoders: Sequence[ColumnEncoder]) -> View:
        """Return the view of the parsed values of `encoders`, a subset of this view's."""
        return View(self.name, len(encoders), encoders=tuple(encoders), holds_values=True)

    def select_columns(self, names: Collection[str]) -> View:
        """Return the view of those of its columns that are in `names`, or this view if that is all of them."""
        names = set(names)
        if names.issuperset(self.columns):
            return self
        is_kept = [column in names for column in self.columns]
        if self.encoders:
            view = View.from_encoders(self.name, list(compress(self.encoders, is_kept)), self.origin)
        else:
            view = replace(self, width=sum(is_kept), features=tuple(compress(self.columns, is_kept)))
        return replace(view, offsets=tuple(compress(self.offsets, is_kept)), expected_counts=())

    @cached_property
    def raw(self) -> View:
        """This view without its preprocessing."""
        return replace(self, offsets=(), expected_counts=()) if self.offsets or self.expected_counts else self

    @cached_property
    def feature_offsets(self) -> np.ndarray:
        """`offsets` as a (width,) float64 vector."""
        widths = [encoder.width for encoder in self.encoders] or 1
        return np.repeat(np.array(self.offsets, np.float64), widths) if self.offsets else np.zeros(self.width)

    def shift_matrix(self, matrix: Matrix, current: View) -> Matrix:
        """Convert `matrix` from the offsets of `current`, which has the same features, to this view's, in float64."""
        if self.offsets == current.offsets:
            return matrix
        return convert_matrix(matrix, sparse=False) - (self.feature_offsets - current.feature_offsets)

    def scale_matrix(self, matrix: Matrix, current: View) -> Matrix:
        """Apply `expected_counts` to the float32 `matrix`, unless `current` has done so."""
        if self.expected_counts in ((), current.expected_counts):
            return matrix
        return scale_counts(matrix, self._expected_count_array)

    @cached_property
    def _expected_count_array(self) -> np.ndarray:
        return np.array(self.expected_counts)

    @property
    def allows_missing_columns(self) -> bool:
        return self.min_column_count < len(self.columns)

    @property
    def min_column_count(self) -> int:
        """The number of its columns that new data must have. The others are read as missing cells."""
        column_count = len(self.columns)
        is_wide = column_count >= MIN_WIDE_COLUMN_COUNT or self.anndata_element
        return -(-column_count * MIN_PRESENT_PERCENT // 100) if is_wide else column_count

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The table columns that the view is encoded from, or () if they have no names."""
        return tuple(encoder.column for encoder in self.encoders) or self.features or ()

    @cached_property
    def encoder_slices(self) -> list[slice]:
        """The features of each encoder."""
        return compute_block_slices(encoder.width for encoder in self.encoders)

    @property
    def dedicated_encoder(self) -> ColumnEncoder | None:
        """The encoder of a view that cannot be shared with other columns, as for a text."""
        return self.encoders[0] if self.encoders and self.encoders[0].has_dedicated_view else None

    @property
    def anndata_element(self) -> str | None:
        return None if self.origin is None or self.origin.startswith(COLUMN_ORIGIN_PREFIX) else self.origin

    @property
    def holds_counts(self) -> bool:
        """Whether the features are hashed token counts."""
        return bool(self.encoders) and self.encoders[0].outputs_token_counts and not self.holds_values

    def create_absent_rows(self, row_count: int) -> Matrix:
        if self.holds_values:
            return np.full((row_count, self.width), None)
        return create_absent_view(row_count, self.width, self.sparse)

    def requires_reencoding(self, current: View) -> bool:
        """Whether this view needs the columns of `current` in another encoding."""
        has_other_encoders = bool(self.encoders and current.encoders) and self.encoders != current.encoders
        return has_other_encoders or self.holds_values != current.holds_values

    def reencode_matrix(self, matrix: Matrix, current: View) -> Matrix:
        """Convert `matrix` from `current` to this view, for data that is stored as features and has no cells."""
        stored = dict(zip(current.columns, zip(current.encoders, current.encoder_slices, strict=True), strict=True))
        blocks = []
        for encoder, own_features in zip(self.encoders, self.encoder_slices, strict=True):
            if encoder.column not in stored:
                blocks.append(np.full((len(matrix), encoder.width), np.nan, np.float32))
                continue
            stored_encoder, features = stored[encoder.column]
            block = matrix if current.dedicated_encoder else matrix[:, features]
            if self.holds_values:
                values = stored_encoder.inverse_transform(block)
                block = np.full((matrix.shape[0], 1), None) if values is None else values[:, None]
            elif encoder != stored_encoder:
                if (converted := encoder.convert_features(block, stored_encoder)) is None:
                    raise DataError(f"Column {encoder.column!r} is stored in another encoding. Use the original file.")
                block = converted.astype(np.float32)
            elif self.offsets or current.offsets:
                block = (block - (self.feature_offsets[own_features] - current.feature_offsets[features])).astype(
                    np.float32
                )
            blocks.append(block)
        return blocks[0] if self.sparse else np.hstack(blocks)

    def sum_attributions(self, features: Matrix, attributions: Matrix, values: np.ndarray) -> tuple[np.ndarray, Matrix]:
        """Return the names to report, and `attributions` summed from features to those names."""
        if encoder := self.dedicated_encoder:
            return encoder.sum_attributions(features, attributions, values)
        if self.encoders:
            offsets = [block.start for block in self.encoder_slices]
            attributions = np.add.reduceat(convert_matrix(attributions, sparse=False), offsets, axis=1)
        return self._column_names, attributions

    @cached_property
    def _column_names(self) -> np.ndarray:
        return np.array(self.columns or list(map(str, range(self.width))), object)

    def to_json(self) -> dict[str, Any]:
        description = {key: getattr(self, key) for key in ("name", "width", "features", "sparse", "origin")}
        description |= {key: values for key in ("offsets", "expected_counts") if (values := getattr(self, key))}
        return description | {"encoders": [encoder.to_json() for encoder in self.encoders]}

    @classmethod
    def from_json(cls, description: dict[str, Any]) -> View:
        description = upgrade_view_description(description)
        return cls(
            description["name"],
            description["width"],
            description["features"] and tuple(description["features"]),
            description["sparse"],
            tuple(map(ColumnEncoder.from_json, description["encoders"])),
            description["origin"],
            offsets=tuple(description.get("offsets", ())),
            expected_counts=tuple(description.get("expected_counts", ())),
        )


type Schema = tuple[View, ...]


def check_schema(schema: Schema, name: str) -> None:
    if not schema:
        raise DataError(f"{name} has no view. At least one matrix or column of features is needed.")
    if len(schema) > MAX_VIEWS:
        raise DataError(f"{name} has {len(schema):,} views, and the limit is {MAX_VIEWS}. Merge or drop some.")
    for view in schema:
        if view.width > MAX_WIDTH:
            raise DataError(
                f"{name}: view {view.name!r} has {view.width:,} features, and the limit is {MAX_WIDTH:,}. "
                "Select features or reduce the view first."
            )
    check_unique_names([view.name for view in schema], f"{name} has several views")


def upgrade_view_description(description: dict[str, Any]) -> dict[str, Any]:
    """Convert the view of a format 1 or 2 model, or of a parquet file of that time. Later ones are returned as is."""
    if "encoders" in description:
        return description
    encoders = [
        {"kind": entry["kind"], "column": entry["name"]}
        | ({"levels": entry["levels"]} if entry["levels"] else {})
        | ({"model": entry["model"], "dimension": description["width"]} if entry.get("model") else {})
        for entry in description.get("inputs", ())
    ]
    return {"sparse": False, "origin": None, "encoders": encoders} | description


def describe_encoders(schema: Schema) -> dict[str, list[dict[str, Any]]]:
    """For each view with encoders, describe how each column becomes the features from index `offset` on."""
    return {
        view.name: [
            encoder.describe_transform() | {"offset": block.start}
            for encoder, block in zip(view.encoders, view.encoder_slices, strict=True)
        ]
        for view in schema
        if view.encoders
    }
