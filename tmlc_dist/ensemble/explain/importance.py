"""A feature's importance to a class: its mean support for that class, over the rows predicted as that class.

Support is a contribution that is positive, and otherwise 0. Counting the negative ones by their magnitude would reward
noise, which has either sign. Letting them cancel would hide a feature that helps in some rows and hurts in others.

Its direction is 1 if most of that support comes from values above the feature's baseline, and −1 if from values below.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmlc_dist.data.matrices import create_csr, is_sparse
from tmlc_dist.ensemble.explain.explanation import Explanation
from tmlc_dist.ensemble.model import Model

KEYS = ["view", "feature", "class"]
TOP_FEATURE_COUNT = 20  # features of a class count as its top ones, or a quarter of them if that is fewer
MIN_DIRECTION_SHARE = 0.75  # of the support, on one side of the baseline
_SUMS = ["total", "uses", "signed_total"]
_MERGE_ROW_COUNT = 2**18


def sum_contributions(explanation: Explanation) -> pa.Table:
    """Sums that can be added across batches. `view` and `class` are indices; `uses` counts contributing rows."""
    classes, rows = np.unique(explanation.choice, return_inverse=True)
    membership, tables = create_csr((np.ones(len(rows)), (rows, np.arange(len(rows))))), []
    for v, (name, values) in enumerate(explanation.contributions.items()):
        support = values * (values > 0)
        totals, uses = membership @ support, membership @ (values != 0).astype(np.float32)
        signed_totals = membership @ (support * explanation.signs.get(name, 0))
        # A dense view lists every feature, even one that never contributes.
        class_rows, columns = totals.nonzero() if is_sparse(totals) else np.indices(totals.shape).reshape(2, -1)
        sums = (
            np.asarray(x[class_rows, columns] if len(class_rows) else [], np.float64)
            for x in (totals, uses, signed_totals)
        )
        keys = (
            np.full(len(class_rows), v),
            pa.array(explanation.features[name][columns], pa.string()),
            classes[class_rows],
        )
        tables.append(pa.table([*keys, *sums], [*KEYS, *_SUMS]))
    return pa.concat_tables(tables)


class Importance:
    """Accumulates `sum_contributions` in memory that grows with the vocabulary and not with the rows."""

    def __init__(self, model: Model) -> None:
        self.model, self.row_counts = model, np.zeros(len(model.classes), int)  # by predicted class
        self._partial_sums: list[pa.Table] = []

    @staticmethod
    def from_explanations(model: Model, explanations: Iterable[Explanation]) -> Importance:
        importance = Importance(model)
        for explanation in explanations:
            importance.add_batch(explanation.choice, sum_contributions(explanation))
        return importance

    def add_batch(self, choice: np.ndarray, sums: pa.Table) -> None:
        self.row_counts += np.bincount(choice, minlength=len(self.row_counts))
        self._partial_sums.append(sums)
        if sum(map(len, self._partial_sums[1:])) > max(len(self._partial_sums[0]), _MERGE_ROW_COUNT):
            self._partial_sums = [_sum_by_keys(pa.concat_tables(self._partial_sums), KEYS)]

    def to_table(self, min_row_count: int = 0) -> pa.Table:
        """As importance.csv: each class, the most important first. Words of under `min_row_count` rows are dropped."""
        sums = _sum_by_keys(pa.concat_tables(self._partial_sums), KEYS)
        is_text = pa.array([view.holds_counts for view in self.model.schema])
        if min_row_count:
            uses = _sum_by_keys(sums, KEYS[:2]).select([*KEYS[:2], "uses"])
            rare = uses.filter(pc.and_(is_text.take(uses["view"]), pc.less(uses["uses"], min_row_count)))
            sums = sums.join(rare, KEYS[:2], join_type="left anti", use_threads=False)
        means = sums["total"].to_numpy() / self.row_counts[sums["class"].to_numpy()]
        sums = sums.append_column("importance", pa.array(means))
        sums = sums.sort_by(
            [("class", "ascending"), ("importance", "descending"), *((k, "ascending") for k in KEYS[:2])]
        )
        views = pa.array([view.name for view in self.model.schema]).take(sums["view"])
        classes = pa.array(self.model.classes).take(sums["class"])
        totals, is_word = sums["total"].to_numpy(), is_text.take(sums["view"]).to_numpy(zero_copy_only=False)
        signed_totals = np.where(is_word, totals, sums["signed_total"].to_numpy())  # a word acts only where it occurs
        direction = np.sign(signed_totals) * (np.abs(signed_totals) >= (2 * MIN_DIRECTION_SHARE - 1) * totals)
        columns = [views, sums["feature"], classes, sums["importance"], direction.astype(np.int64)]
        return pa.table(columns, [*KEYS, "importance", "direction"])


def _sum_by_keys(sums: pa.Table, keys: list[str]) -> pa.Table:
    grouped = sums.group_by(keys, use_threads=False).aggregate([(name, "sum") for name in _SUMS])
    return grouped.rename_columns({f"{name}_sum": name for name in _SUMS})


def compute_ranks(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `Importance.to_table`, its rank in its class from 0, and the row count of that class."""
    codes = pc.index_in(table["class"], table["class"].unique()).to_numpy()
    return np.arange(len(codes)) - np.searchsorted(codes, codes), np.bincount(codes)[codes]


def add_stability(table: pa.Table, folds: Sequence[pa.Table]) -> pa.Table:
    """Add the fraction of the folds' tables in which the feature is a top one, among those that have the class.

    The folds share most of their rows, so a feature that fits the labels by chance can rank high in all of them.
    """
    keyed = table.select(KEYS).append_column("index", pa.array(np.arange(len(table))))
    top_counts, fold_counts = np.zeros((2, len(table)))
    for fold in folds:
        rank, size = compute_ranks(fold)
        is_top = (rank < np.minimum(TOP_FEATURE_COUNT, np.ceil(size / 4))) & (fold["importance"].to_numpy() > 0)
        top_counts[keyed.join(fold.filter(is_top), KEYS, join_type="left semi")["index"].to_numpy()] += 1
        fold_counts += pc.is_in(table["class"], fold["class"].unique()).to_numpy()
    stability = pa.array(top_counts / np.maximum(fold_counts, 1), mask=fold_counts == 0)
    return table.add_column(len(KEYS) + 1, "stability", stability)
