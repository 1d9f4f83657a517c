"""Per-row feature attributions, under the column and word names of the input."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from torch import Tensor

from tmlc_dist.data import Batch, Source, View
from tmlc_dist.data.joining.view_matching import ViewSelection
from tmlc_dist.data.matrices import Matrix, convert_matrix, create_csr, is_sparse, stack_rows
from tmlc_dist.ensemble.explain.attribution import TOLERANCE, compute_attributions
from tmlc_dist.ensemble.model import Model
from tmlc_dist.support.memory import iter_row_chunks

if TYPE_CHECKING:
    import pandas as pd

_PER_ROW_FIELDS = ("choice", "prediction", "runner_up", "score", "base")


@dataclass(frozen=True)
class Explanation:
    """The attributions of N rows. A row's base and contributions sum to its score, within 0.001."""

    choice: np.ndarray  # (N,) the index of the predicted class
    prediction: np.ndarray  # (N,) its label
    runner_up: np.ndarray  # (N,) the label of the second most probable class
    score: np.ndarray  # (N,) the natural logarithm of the ratio of their probabilities
    base: np.ndarray  # (N,) the score with every feature at its training mean, and every text empty
    features: dict[str, np.ndarray]  # for each view, the names of its F features
    contributions: dict[str, Matrix]  # for each view, (N, F); a CSR matrix for text and other sparse views
    signs: dict[str, Matrix]  # for each view of columns, (N, F): 1 above the baseline, −1 below it, 0 for a category

    @property
    def view_contributions(self) -> np.ndarray:
        """(N, V): the sum over each view's features."""
        return np.stack([values.sum(1) for values in self.contributions.values()], 1)

    @property
    def inexact(self) -> np.ndarray:
        """A mask of the rows whose contributions do not sum to the score, as with a non-differentiable encoder."""
        residual = np.abs(self.score - self.base - self.view_contributions.sum(1))
        return np.asarray(residual > TOLERANCE + 1e-5 * (np.abs(self.score) + np.abs(self.base)))  # float32 rounding

    def to_frame(self, top: int | None = None) -> pd.DataFrame:
        """`row`, `view`, `feature` and `contribution`: each row's `top` largest in magnitude, or all non-zeros."""
        return self.to_arrow(top).to_pandas()

    def to_arrow(self, top: int | None = None) -> pa.Table:
        view_cells = [_select_largest_cells(values, top) for values in self.contributions.values()]
        views = np.repeat(np.arange(len(view_cells)), [len(rows) for rows, _, _ in view_cells])
        names = [
            view_names[columns] for view_names, (_, columns, _) in zip(self.features.values(), view_cells, strict=True)
        ]
        rows, _, values = map(np.concatenate, zip(*view_cells, strict=True))
        order = np.lexsort((-np.abs(values), rows))
        if top is not None:
            order = order[np.arange(len(order)) - np.searchsorted(rows[order], rows[order]) < top]
        columns = {
            "row": rows[order].astype(np.int64),
            "view": pa.array(list(self.features)).take(views[order]),
            "feature": pa.array(np.concatenate(names)[order], pa.string()),
            "contribution": values[order],
        }
        return pa.table(columns)

    @staticmethod
    def concatenate_parts(parts: Sequence[Explanation]) -> Explanation:
        features, contributions = {}, {}
        for view in parts[0].features:
            names, matrices = [part.features[view] for part in parts], [part.contributions[view] for part in parts]
            features[view] = names[0]
            if not all(
                view_names is names[0] or np.array_equal(view_names, names[0]) for view_names in names
            ):  # text views differ in words
                features[view] = words = np.unique(np.concatenate(names))
                matrices = [
                    create_csr(
                        (matrix.data, np.searchsorted(words, view_names)[matrix.indices], matrix.indptr),
                        shape=(matrix.shape[0], len(words)),
                    )
                    for view_names, matrix in zip(names, matrices, strict=True)
                ]
            contributions[view] = stack_rows(matrices)
        signs = {view: stack_rows([part.signs[view] for part in parts]) for view in parts[0].signs}
        per_row = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _PER_ROW_FIELDS}
        return Explanation(**per_row, features=features, contributions=contributions, signs=signs)


def format_inexact_warning(row_count: int) -> str:
    return (
        f"For {row_count:,} row(s), the contributions miss the score by more than {TOLERANCE}, so they are incomplete. "
        "This happens with values far outside the training range, or an encoder or fusion rule that is discontinuous."
    )


def _select_largest_cells(values: Matrix, top: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows, columns and values of non-zero cells, including each row's `top` largest in magnitude."""
    if top and not is_sparse(values) and top < values.shape[1]:
        magnitudes = np.abs(values)
        values = values * (magnitudes >= np.partition(magnitudes, -top, axis=1)[:, -top, None])
    cells = convert_matrix(values, sparse=True).tocoo()
    return cells.row, cells.col, cells.data


def append_value_views(source: Source) -> Source:
    """Return `source` with a further view, of the parsed cells, for each view whose attributions are named by token."""
    selections = [ViewSelection(index, view) for index, view in enumerate(source.schema)]
    selections += [s._replace(view=s.view.to_value_view(s.view.encoders)) for s in selections if s.view.holds_counts]
    return source.select_views(selections)


def explain_batch(model: Model, batch: Batch, prior: Tensor | None = None) -> Iterator[Explanation]:
    """Explain a batch of `append_value_views`, in chunks of a few MB of contributions."""
    view_count = len(model.schema)
    floats_per_row = model.estimate_footprint(batch.views[: len(model.schema)])
    for rows in iter_row_chunks(batch.stop - batch.start, floats_per_row):
        matrices, value_views = [matrix[rows] for matrix in batch.views[:view_count]], iter(batch.views[view_count:])
        class_pairs, score, base, attributions, feature_signs = compute_attributions(model, matrices, prior)
        names, contributions = {}, {}
        for view, matrix, view_attributions in zip(model.schema, matrices, attributions, strict=True):
            values = next(value_views)[rows, 0] if view.holds_counts else np.empty(0, object)
            names[view.name], contributions[view.name] = view.sum_attributions(matrix, view_attributions, values)
        pairs = zip(model.schema, feature_signs, strict=True)
        signs = {view.name: _select_column_signs(view, matrix) for view, matrix in pairs if not view.dedicated_encoder}
        prediction, runner_up = model.classes[class_pairs]
        yield Explanation(class_pairs[0], prediction, runner_up, score, base, names, contributions, signs)


def _select_column_signs(view: View, signs: Matrix) -> Matrix:
    """Only a column that is encoded as one number has higher and lower values."""
    if not view.encoders:
        return signs.astype(np.int8)
    is_numeric = [encoder.width == 1 and not encoder.requires_fit for encoder in view.encoders]
    offsets = [block.start for block in view.encoder_slices]
    return (convert_matrix(signs, sparse=False)[:, offsets] * is_numeric).astype(np.int8)


def explain_source(model: Model, source: Source, prior: Tensor | None = None) -> Iterator[Explanation]:
    """Explain every row of `source`, which has the model's schema, in order."""
    inexact_count = 0
    for batch in append_value_views(source).iter_batches():
        for explanation in explain_batch(model, batch, prior):
            inexact_count += int(explanation.inexact.sum())
            yield explanation
    if inexact_count:
        warnings.warn(format_inexact_warning(inexact_count), stacklevel=3)
