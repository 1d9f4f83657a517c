"""Inference on clinical tables, where an error would drop a column, misalign samples or leak a patient."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from tmlc_dist.data import ReadOptions, from_arrays, load_views, open_source, read_all_rows
from tmlc_dist.data.joining import table_source
from tmlc_dist.errors import ConfigError, DataError

ROW_COUNT = 24
ROWS = np.arange(ROW_COUNT)
COHORT = pd.DataFrame(
    {
        "m1": ROWS + 0.5,
        "m2": ROWS * -0.25,
        "age": 40 + ROWS % 7,
        "grade": 1 + ROWS % 3,
        "story": [f"felt well on day {i}" for i in ROWS],
        "label": np.array(["a", "b"])[ROWS // 3 % 2],
    }
)


@pytest.fixture
def write_frame(write):
    return lambda name, frame: write(name, frame.to_csv(index=False))


def test_column_with_a_specified_type_is_a_feature_without_a_view(write_frame, write):
    path = write_frame("t.csv", COHORT)
    flagged = load_views(path, views={"m": "m1,m2"}, text="sto*", categories="gr*")
    spec = "files:\n- {path: t.csv, views: {m: [m1, m2]}, text: story, categories: grade, numbers: age}"
    assert list(flagged.views) == ["m", "story_words", "story_characters", "other"]
    assert load_views(write("data.yaml", spec)).features["other"] == ("age", "grade=1", "grade=2", "grade=3")
    with pytest.raises(DataError, match=r"nothing named 'stage\*'"):
        load_views(path, categories="stage*")


@pytest.mark.parametrize(
    ("names", "values"),
    [
        (("tube", "specimen"), [f"T-{i}" for i in ROWS]),
        (("eid", "eid"), ROWS * 37 % 101),
        (("sample_id", "sample_id"), [f"{i // 3}.{1 + i % 3}" for i in ROWS]),
        (("visit", "visit"), ["first", "second", "third"] * 8),
    ],
)
def test_tables_in_different_row_orders_are_not_aligned_by_position(write_frame, names, values):
    first, second = COHORT[["m1", "m2"]].copy(), COHORT[["m2", "m1", "label"]].copy()
    first.insert(1, names[0], values)
    second.insert(1, names[1], values)
    assert (
        load_views([write_frame("a.csv", first), write_frame("b.csv", second)]).labels.tolist() == COHORT.label.tolist()
    )
    paths = [write_frame("a.csv", first), write_frame("b.csv", second[::-1])]
    with pytest.raises(DataError, match=r"different orders.*--id none"):
        load_views(paths)
    assert load_views(paths, id="none").labels.tolist() == COHORT.label.tolist()[::-1]


def test_foreign_key_to_the_labels_is_the_group(write_frame):
    cages = np.array([f"C{i // 3}" for i in ROWS])
    samples = COHORT[["m1", "m2"]].assign(sample_id=[f"S{i}" for i in ROWS], cage=cages)
    paths = [
        write_frame("a.csv", samples),
        write_frame("labels.csv", pd.DataFrame({"cage": cages, "label": COHORT.label})[::3]),
    ]
    assert_array_equal(load_views(paths).groups, cages)
    assert load_views(paths, group="none").groups is None


@pytest.mark.parametrize("name", ["Patient #", "subject_num", "pt_id", "pat_no", "mouse_no", "PATNO", "USUBJID"])
def test_patient_column_is_recognized_by_name(write_frame, name):
    assert_array_equal(load_views(write_frame("t.csv", COHORT.assign(**{name: ROWS // 2}))).groups, ROWS // 2)


@pytest.mark.parametrize("word", ["Null", "N/a", "#DIV/0!", "#REF!", "[not available]"])
def test_missing_tokens_include_any_case_and_spreadsheet_errors(write_frame, word):
    table = COHORT[["m1", "m2", "label"]].astype(object)
    table.loc[0, "m1"] = table.loc[1, "label"] = word
    data = load_views(write_frame("t.csv", table))
    assert np.isnan(data.views["m"][0, 0]) and len(data.labels) == ROW_COUNT - 1


def test_category_matches_case_insensitively_unless_levels_differ_in_case():
    schema = from_arrays(pd.DataFrame({"sex": ["F", "M"] * 2, "allele": ["Aa", "aA"] * 2})).schema
    (view,) = read_all_rows(from_arrays(pd.DataFrame({"sex": ["m"], "allele": ["AA"]}), schema=schema))
    assert_array_equal(view, [[0, 1, np.nan, np.nan]])


@pytest.mark.parametrize(("limit", "calls"), [(table_source.MAX_COUNT_CACHE_BYTES, 2), (0, 4)])
def test_text_is_hashed_once_if_counts_fit_the_cache(write_frame, monkeypatch, limit, calls):
    encode, encoded_views = table_source.encode_view, []
    monkeypatch.setattr(
        table_source, "encode_view", lambda view, *rest: encoded_views.append(view) or encode(view, *rest)
    )
    monkeypatch.setattr(table_source, "MAX_COUNT_CACHE_BYTES", limit)
    source = open_source(write_frame("t.csv", COHORT[["story", "label"]]), ReadOptions())
    first, second = read_all_rows(source), read_all_rows(source)
    assert len(encoded_views) == calls and not (first[1] != second[1]).nnz


@pytest.mark.parametrize("columns", [["m1", "m2", "age"], ["age", "m2", "m1"]])
def test_prediction_frame_accepts_any_column_order(columns):
    schema = from_arrays({"m": COHORT[["m1", "m2"]], "clinic": COHORT[["age"]]}).schema
    source = from_arrays(COHORT.loc[[5, 2], columns], schema=schema)
    assert [view.tolist() for view in read_all_rows(source)] == [[[5.5, -1.25], [2.5, -0.5]], [[45], [42]]]
    assert source.get_ids().tolist() == [5, 2]


@pytest.mark.parametrize("column", ["age", "grade", "story"])
def test_column_added_to_spec_ignore_is_excluded(write_frame, write, column):
    spec = open_source(write_frame("t.csv", COHORT), ReadOptions(categories="grade")).spec
    data = load_views(write("data.yaml", spec.replace("ignore: []", f"ignore: [{column}]")))
    assert {name for view in data.schema for name in view.columns} == set(COHORT) - {"label", column}


def test_duplicate_spec_key_is_rejected(write):
    with pytest.raises(ConfigError, match="line 4 repeats 'ignore'"):
        load_views(write("data.yaml", "files:\n- path: t.csv\n  ignore: [age]\n  ignore: []\n"))


def test_id_prefix_defines_groups_in_a_single_table(write_frame):
    data = load_views(write_frame("t.csv", COHORT.assign(id=[f"P{i // 2:03}-{i % 2}" for i in ROWS])), id_prefix=4)
    assert data.groups.tolist() == [f"P{i // 2:03}" for i in ROWS]


def test_repeated_header_is_rejected(write):
    with pytest.raises(DataError, match=f"line {ROW_COUNT + 2} repeats the header"):
        load_views(write("t.csv", COHORT[["story", "label"]].to_csv(index=False) * 2))


MICE = np.array([f"M{i // 3}" for i in ROWS])  # each has one label


@pytest.mark.parametrize(("name", "values"), [("mouse", MICE), ("user", ROWS // 2), ("PID", ROWS % 5), ("Rat", MICE)])
def test_entity_name_is_the_group_unless_disabled(write_frame, tmp_path, caplog, name, values):
    frame = COHORT.assign(**{name: values})
    data = load_views(path := write_frame("t.csv", frame))
    assert_array_equal(data.groups, values)
    assert f"{name!r} is taken as the group" in caplog.text and not any(name in view.columns for view in data.schema)
    assert any(name in view.columns for view in load_views(path, group="none").schema)
    assert_array_equal(from_arrays(frame.drop(columns="label"), frame.label).get_groups(), values)
    np.savez(tmp_path / "t.npz", x=frame[["m1", "m2"]], y=ROWS % 2, **{name: values})
    assert_array_equal(load_views(tmp_path / "t.npz").groups, values)


def test_entity_name_is_not_the_group_if_categorical_or_the_label(write_frame):
    assert load_views(write_frame("t.csv", COHORT.assign(animal=["cat", "dog"] * 12))).groups is None
    paths = [write_frame("a.csv", COHORT[["m1", "m2"]]), write_frame("labels.csv", pd.DataFrame({"animal": ROWS % 12}))]
    data = load_views(paths)
    assert data.groups is None and data.labels.tolist() == (ROWS % 12).tolist()


def test_category_that_determines_the_class_requires_a_flag(write_frame):
    with pytest.raises(DataError, match=r"--group 'ear_tag'.*--group none"):
        load_views(path := write_frame("t.csv", COHORT.assign(ear_tag=MICE)))
    assert_array_equal(load_views(path, group="ear_tag").groups, MICE)
    assert load_views(path, group="none").groups is load_views(path, categories="ear_tag").groups is None


@pytest.mark.parametrize(
    ("values", "has_note"),
    [(ROWS // 3 * 2 + (ROWS % 6 == 0), True), ([f"V{i % 11}" for i in ROWS], True), (ROWS % 11, False)],
)
def test_column_that_repeats_like_entity_ids_adds_a_note(write_frame, values, has_note):
    source = open_source(write_frame("t.csv", COHORT.assign(tag=values)))
    assert source.get_groups() is None and any("--group 'tag'" in note for note in source.notes) == has_note


def test_foreign_key_to_an_entity_table_is_the_group(write_frame):
    mice = pd.DataFrame({"mouse": MICE[::3], "weight": np.arange(8) + 20.5})
    samples = COHORT[["m1", "m2", "label"]].assign(sample_id=[f"S{i}" for i in ROWS], mouse=MICE)
    assert_array_equal(load_views([write_frame("a.csv", samples), write_frame("b.csv", mice)]).groups, MICE)


def test_excluded_id_that_repeats_is_the_group(write_frame):
    assert_array_equal(load_views(write_frame("t.csv", COHORT.assign(dog_id=MICE))).groups, MICE)
