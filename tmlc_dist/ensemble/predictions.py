"""The table of predictions that `tmlc predict` writes and the server returns."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmlc_dist.ensemble.model import Model
from tmlc_dist.metrics.outcomes import build_reason_column
from tmlc_dist.uncertainty.opinion import Opinion


def build_prediction_table(model: Model, opinion: Opinion, as_text: bool = False) -> pa.Table:
    """Return every prediction column except `id`. With `as_text`, each candidate set is a JSON list."""
    columns = {
        "prediction": pa.array(model.classes).take(opinion.choice),
        **{name: getattr(opinion, name) for name in ("confidence", "uncertainty", "conflict", "abstain")},
        **{f"p_{label}": p for label, p in zip(model.classes.tolist(), opinion.probability.T, strict=True)},
        **{f"u_{view.name}": u for view, u in zip(model.schema, opinion.view_uncertainty.T, strict=True)},
        "reason": build_reason_column(opinion),
    }
    if opinion.candidates is not None:
        rows, classes = opinion.candidates.nonzero()
        classes = classes[np.lexsort((-opinion.probability[rows, classes], rows))]  # by descending probability
        labels = [json.dumps(x, ensure_ascii=False) for x in model.classes.tolist()] if as_text else model.classes
        offsets = np.r_[0, opinion.candidates.sum(1).cumsum()].astype(np.int32)
        candidate_sets = pa.ListArray.from_arrays(offsets, pa.array(labels).take(classes))
        if as_text:
            candidate_sets = pc.binary_join_element_wise("[", pc.binary_join(candidate_sets, ", "), "]", "")
        columns["candidates"] = candidate_sets
    columns["expected_precision"] = opinion.expected_precision
    columns["familiarity"] = pa.array(opinion.familiarity, from_pandas=True)  # NaN becomes null
    return pa.table(columns)
