"""The contract that every registered `ColumnEncoder` must satisfy."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.images import make_png
from tmlc_dist.data import View
from tmlc_dist.data.encoders.amount import AmountEncoder
from tmlc_dist.data.encoders.base import ColumnEncoder, get_encoder_types
from tmlc_dist.data.encoders.category import CategoryEncoder, SparseCategoryEncoder
from tmlc_dist.data.encoders.choices import ChoicesEncoder
from tmlc_dist.data.encoders.date import DateEncoder
from tmlc_dist.data.encoders.duration import DurationEncoder
from tmlc_dist.data.encoders.embedding import EmbeddingEncoder
from tmlc_dist.data.encoders.fitting import fit_column_encoders
from tmlc_dist.data.encoders.image import ImageEncoder
from tmlc_dist.data.encoders.number import NumberEncoder
from tmlc_dist.data.encoders.pretrained import PretrainedEncoder
from tmlc_dist.data.encoders.text import CharacterEncoder, WordEncoder
from tmlc_dist.data.encoders.vector import VectorEncoder
from tmlc_dist.data.matrices import as_dense, find_absent_rows, is_sparse
from tmlc_dist.data.schema import upgrade_view_description
from tmlc_dist.errors import ModelError

TEXTS = ["late parcel", None, "Refund, please refund", "late parcel"]
# An unfitted encoder and its cells, of which only the second is missing.
CASES = [
    (NumberEncoder("x"), [1.5, None, -2.0, 1.5]),
    (CategoryEncoder("x", ()), ["red", None, "blue", "red", "red", "green", "green", "green"]),
    (SparseCategoryEncoder("x"), ["red", None, "blue", "red", "red", "green", "green", "green"]),
    (ChoicesEncoder("x"), ["a,b", None, "a", "b,c", "a,b"]),
    (DateEncoder("x", ("weekday", "month", "hour")), ["2024-05-17 09:30", None, "18 May 2024"]),
    (DurationEncoder("x"), ["2h 5min", None, "0:00:30"]),
    (AmountEncoder("x", "$", "."), ["$1,200.50", None, "3"]),
    (VectorEncoder("x", 2), ["[0.5, 1]", None, "[2 3]"]),
    (WordEncoder("x", splits_characters=True), ["快递太慢 late", None, "退款"]),
    (WordEncoder("x"), TEXTS),
    (CharacterEncoder("x"), TEXTS),
    (EmbeddingEncoder("x", "letter-counts", 2), TEXTS),
    (ImageEncoder("x", "letter-counts", 2), [make_png("red"), None, make_png("blue")]),
]


class LetterCountModel:
    def prepare_input(self, content):
        return content

    def embed_inputs(self, inputs):
        return np.array([[content.count(b"e"), content.count(b"l")] for content in inputs], np.float32)


@pytest.fixture(params=CASES, ids=lambda case: case[0].kind)
def case(request, monkeypatch):
    monkeypatch.setattr(PretrainedEncoder, "load_backbone", lambda self: LetterCountModel())
    encoder, cells = request.param
    (fitted,) = fit_column_encoders([encoder], [(encoder.parse_values(cells)[:, None], np.arange(len(cells)))])
    return fitted, cells


def test_every_builtin_encoder_has_a_case():
    builtin = {cls for cls in get_encoder_types().values() if cls.__module__.startswith("tmlc_dist.")}
    assert builtin == {type(encoder) for encoder, _ in CASES}


def test_output_matches_the_declared_shape_and_marks_missing_cells(case):
    encoder, cells = case
    features = encoder.transform(cells)
    assert features.shape == (len(cells), encoder.width) and is_sparse(features) == encoder.is_sparse
    assert find_absent_rows(features).tolist() == [cell is None for cell in cells]
    assert encoder.has_dedicated_view or (len(set(encoder.feature_names)) == encoder.width and not encoder.is_sparse)
    assert encoder.transform([encoder.example_value]).shape == (1, encoder.width)


def test_output_is_independent_of_the_batch_and_the_cell_container(case):
    encoder, cells = case
    expected = as_dense(encoder.transform(cells))
    assert_array_equal(np.vstack([as_dense(encoder.transform([cell])) for cell in cells]), expected)
    assert_array_equal(as_dense(encoder.transform(pa.array(cells))), expected)
    assert_array_equal(as_dense(encoder.transform(encoder.parse_values(cells).tolist())), expected)


def test_state_survives_json_and_pickle(case):
    encoder, _ = case
    view = View.from_encoders("view", [encoder], "columns/x")
    restored = View.from_json(json.loads(json.dumps(view.to_json())))
    assert (restored, restored.origin, hash(restored)) == (view, view.origin, hash(view))
    assert ColumnEncoder.from_json(json.loads(json.dumps(encoder.to_json()))) == encoder
    assert pickle.loads(pickle.dumps(encoder)) == encoder
    assert json.loads(json.dumps(encoder.describe_transform()))["name"] == "x"


def test_fitted_encoders_are_invertible(case):
    encoder, cells = case
    features = encoder.transform(cells)
    if (values := encoder.inverse_transform(features)) is None:
        assert not encoder.requires_fit
    else:
        assert_array_equal(as_dense(encoder.transform(values.tolist())), as_dense(features))


def test_summing_attributions_preserves_each_row_total(case):
    encoder, cells = case
    cells = [cell for cell in cells if cell is not None]
    features = encoder.transform(cells)
    attributions = features * 0.5
    view = View.from_encoders("view", [encoder])
    names, sums = view.sum_attributions(features, attributions, encoder.parse_values(cells))
    assert sums.shape == (len(cells), len(names))
    assert_allclose(sums.sum(1), attributions.sum(1), rtol=1e-5)


@pytest.mark.parametrize(
    ("width", "inputs", "expected"),
    [
        (3, [("age", "number", [], None), ("sex", "category", ["F", "M"], None)],
         (NumberEncoder("age"), CategoryEncoder("sex", ("F", "M")))),
        (2**16, [("note", "words", [], None)], (WordEncoder("note"),)),
        (2**16, [("note", "characters", [], None)], (CharacterEncoder("note"),)),
        (384, [("note", "embedding", [], "minilm")], (EmbeddingEncoder("note", "minilm", 384),)),
    ],
)  # fmt: skip
def test_format_2_views_are_upgraded(width, inputs, expected):
    entries = [dict(zip(("name", "kind", "levels", "model"), entry, strict=True)) for entry in inputs]
    description = {"name": "view", "width": width, "features": None, "sparse": False, "inputs": entries}
    assert View.from_json(description) == View("view", width, encoders=expected)


def test_format_1_views_are_upgraded():
    description = upgrade_view_description({"name": "view", "width": 2, "features": ["a", "b"]})
    assert View.from_json(description) == View("view", 2, ("a", "b"))


def test_an_unregistered_encoder_is_reported():
    with pytest.raises(ModelError, match="'photo' has the unknown encoder 'hologram'"):
        ColumnEncoder.from_json({"kind": "hologram", "column": "photo"})
