"""Fitting the levels of a category, and matching new values to them."""

import json
import unicodedata

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from tmlc_dist import TMLCClassifier
from tmlc_dist.data import MemorySource, View, from_arrays, from_rows, open_source, read_all_rows, write_parquet
from tmlc_dist.data.encoders.category import INFREQUENT_LEVEL, CategoryEncoder
from tmlc_dist.data.encoders.number import NumberEncoder
from tmlc_dist.data.schema import describe_encoders
from tmlc_dist.errors import DataError


def fit_levels(values, groups=None, train_mask=None):
    source = from_arrays(pd.DataFrame({"site": pd.Categorical(values)}), groups=groups)
    fitted = source.fit_encoders(np.ones(len(values), bool) if train_mask is None else np.array(train_mask, bool))
    return fitted.schema[0].encoders[0].levels


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ("aaabbb", {}, ("a", "b")),
        ("aaabbc", {}, ("a", INFREQUENT_LEVEL)),
        ("aaaA", {}, ("a",)),
        ("aaabbb", {"groups": [1, 2, 3, 1, 1, 2]}, ("a", INFREQUENT_LEVEL)),
        ("aaabbbc", {"groups": [1, 1, 2, 1, 1, 2, 2]}, ("a", "b", INFREQUENT_LEVEL)),  # too few groups: rows count
        ("aaabbb", {"train_mask": [1, 1, 1, 1, 1, 0]}, ("a", INFREQUENT_LEVEL)),
        ("aaabbb", {"train_mask": [1, 1, 1, 0, 0, 0]}, ("a",)),
    ],
)
def test_a_level_needs_three_training_groups(values, options, expected):
    assert fit_levels(list(values), **options) == expected


def test_a_saved_model_has_no_rare_level(tmp_path):
    emails = [f"person{i}@example.org" for i in range(20)] + ["desk@example.org"] * 20
    frame = pd.DataFrame({"contact": pd.Categorical(emails), "amount": np.random.default_rng(0).normal(size=40)})
    model = TMLCClassifier().fit(frame, np.repeat(["private", "office"], 20), groups=np.arange(40))
    model.save(tmp_path / "model")
    assert not any(b"person" in path.read_bytes() for path in (tmp_path / "model").iterdir())
    new_rows = frame[:12].assign(contact=[f"new{i}@example.org" for i in range(11)] + ["desk@example.org"])
    assert model.predict(new_rows).tolist() == ["private"] * 11 + ["office"]


def test_fitting_is_the_same_for_joined_stacked_and_encoded_data(write, tmp_path, small_batches):
    sites = ["north", "south", "north", "rare", "north", "south", "south", None, "test only", "north"]
    frame = pd.DataFrame({"id": list("abcdefghij"), "site": sites, "age": np.arange(10) + 0.5})
    other = frame[["id"]].assign(dose=np.arange(10) / 4, label=[0, 1] * 5)
    for part, rows in (("train", slice(8)), ("test", slice(8, 10))):
        write(f"study/{part}/a.csv", other[rows].to_csv(index=False))
        write(f"study/{part}/b.csv", frame[rows][::-1].to_csv(index=False))
    source = open_source(tmp_path / "study")
    write_parquet(source, tmp_path / "converted.parquet")
    north, south, infrequent = np.eye(3)
    expected = [north, south, north, infrequent, north, south, south, [np.nan] * 3]
    for candidate in (
        source,
        open_source(tmp_path / "converted.parquet"),
        MemorySource("memory", source.schema, read_all_rows(source)),
    ):
        fitted = candidate.fit_encoders(np.arange(10) < 8)
        assert fitted.schema[1].features == ("site=north", "site=south", f"site={INFREQUENT_LEVEL}", "age")
        assert_array_equal(read_all_rows(fitted)[1][:8], np.c_[expected, frame.age[:8]])
    assert_array_equal(read_all_rows(source.fit_encoders(np.arange(10) < 8))[1][8:, :3], [infrequent, north])


SCHEMA = (View.from_encoders("clinic", [NumberEncoder("age"), CategoryEncoder("smoker", ("No", "Yes"))]),)


def create_frame(values):
    return pd.DataFrame({"age": np.arange(len(values)) + 0.5, "smoker": values})


@pytest.mark.parametrize("values", [[1, 0] * 3, ["Y"] * 10, [None] * 300 + [1, 0] * 3])
def test_a_column_with_only_unknown_values_is_an_error(values, write, small_batches):
    with pytest.raises(DataError, match=r"column 'smoker' has only values.*'smoker=No'"):
        from_arrays(create_frame(values), schema=SCHEMA)
    with pytest.raises(DataError, match=r"new\.csv: column 'smoker'"):
        open_source(write("new.csv", create_frame(values).to_csv(index=False)), schema=SCHEMA)


@pytest.mark.parametrize("values", [["Ex"], ["Ex"] * 9, ["Ex", "Pipe"], [None] * 20, ["Ex"] * 300 + ["yes"]])
def test_few_or_mixed_unknown_values_are_missing_cells(values, small_batches):
    (matrix,) = read_all_rows(from_arrays(create_frame(values), schema=SCHEMA))
    assert np.isnan(matrix[:, 1]).tolist() == [value != "yes" for value in values]


def test_unknown_values_are_accepted_if_they_were_common_in_training():
    encoder = CategoryEncoder("smoker", ("No", INFREQUENT_LEVEL), infrequent_rate=0.7)
    schema = (View.from_encoders("clinic", [encoder]),)
    assert read_all_rows(from_arrays(create_frame(list("abcdef")), schema=schema))[0].tolist() == [[0, 1]] * 6


def test_each_request_is_checked_separately():
    recoded, valid = (create_frame(values).to_dict("records") for values in ([1, 0] * 3, ["Yes"]))
    with pytest.raises(DataError, match="column 'smoker' has only values"):
        from_rows(recoded + valid, SCHEMA, [6, 1])
    assert from_rows(recoded, SCHEMA, [1] * 6)[0].shape == (6, 3)
    assert from_rows(create_frame(["Ex"] * 50).to_dict("records"), SCHEMA)[0].shape == (50, 3)


@pytest.mark.parametrize("extra_levels", [(), (INFREQUENT_LEVEL,)])
def test_the_exported_rule_reproduces_the_encoder(extra_levels):
    encoder = CategoryEncoder("stage", ("01", "DEVELOPMENT", "Test", "test", *extra_levels))
    schema = (View.from_encoders("plan", [NumberEncoder("age"), encoder]),)
    rule = json.loads(json.dumps(describe_encoders(schema)))["plan"][1]

    def apply_rule(value):
        text = unicodedata.normalize("NFKC", str(value)).strip()
        level = text if text in rule["levels"] else rule["aliases"].get(text.casefold(), rule["default_level"])
        is_missing = level is None or text in rule["missing_values"]
        return [np.nan if is_missing else level == other for other in rule["levels"]]

    values = ["Development", " test", "TEST", 1, "01", "other", "N/A", ""]
    assert_array_equal(encoder.transform(values), list(map(apply_rule, values)))
    assert encoder.transform(values)[[0, 1, 3]].argmax(axis=1).tolist() == [1, 3, 0] and rule["offset"] == 1
