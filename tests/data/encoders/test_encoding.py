"""Categories and text: files, frames and requests give the same features."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer

from tmlc_dist.data import View, from_arrays, from_rows, load_views, open_source, read_all_rows, write_parquet
from tmlc_dist.data.matrices import find_absent_rows
from tmlc_dist.errors import DataError

N, NAN = 30, np.nan
TOPICS = ["my parcel is late", "please refund the order", "cannot log in today"]
FRAME = pd.DataFrame(
    {
        "age": np.arange(N) + 20.5,
        "colour": ["red", "blue", "green", "red", "None"] * 6,
        "message": [f"{TOPICS[i % 3]}, ticket {i}" for i in range(N)],
        "label": np.arange(N) % 3,
    }
)
NEW = pd.DataFrame({"message": ["late parcel", None, "?!"], "colour": ["blue", "mauve", None], "age": [1.0, None, 3]})


def concatenate_dense(views):
    return np.hstack([view.toarray() if sparse.issparse(view) else view for view in views])


@pytest.fixture
def schema(write):
    return open_source(write("shop.csv", FRAME.to_csv(index=False))).schema


def test_categories_are_one_hot_and_text_is_hashed(schema, tmp_path):
    assert [view.name for view in schema] == ["shop", "message_words", "message_characters"]
    assert schema[0].features == ("age", "colour=None", "colour=blue", "colour=green", "colour=red")
    table, words, characters = load_views(tmp_path / "shop.csv").views.values()
    assert table[:2].tolist() == [[20.5, 0, 0, 0, 1], [21.5, 0, 1, 0, 0]]
    hashing_options = {"n_features": words.shape[1], "alternate_sign": False, "norm": None}
    for actual, options in (
        (words, {"ngram_range": (1, 2), "token_pattern": r"\w+"}),
        (characters, {"ngram_range": (3, 5), "analyzer": "char_wb"}),
    ):
        assert (actual != HashingVectorizer(**hashing_options, **options).transform(FRAME.message)).nnz == 0
    stored = json.dumps([view.to_json() for view in schema])
    assert tuple(map(View.from_json, json.loads(stored))) == schema and "parcel" not in stored


def test_files_frames_and_requests_are_encoded_alike(schema, write, tmp_path):
    views = read_all_rows(open_source(write("new.csv", NEW.to_csv(index=False)), schema=schema))
    assert_array_equal(views[0], [[1, 0, 1, 0, 0], [NAN] * 5, [3, NAN, NAN, NAN, NAN]])
    assert find_absent_rows(views[1]).tolist() == [False, True, False]
    NEW.to_parquet(tmp_path / "new.parquet")
    rows = json.loads(NEW.to_json(orient="records"))
    for equivalent in (
        read_all_rows(open_source(tmp_path / "new.parquet", schema=schema)),
        read_all_rows(from_arrays(NEW, schema=schema)),
        load_views(NEW, like=load_views(tmp_path / "shop.csv")).views.values(),
        from_rows(rows, schema),
    ):
        assert_array_equal(concatenate_dense(equivalent), concatenate_dense(views))
    for i, row in enumerate(rows):
        single_row = open_source(write("one.csv", NEW[i : i + 1].assign(id=7).to_csv(index=False)), schema=schema)
        for equivalent in (
            from_rows([row], schema),
            read_all_rows(from_arrays(NEW[i : i + 1], schema=schema)),
            read_all_rows(single_row),
        ):
            assert_array_equal(concatenate_dense(equivalent), concatenate_dense(views)[i : i + 1])


def test_converted_files_keep_the_encoding_and_align_to_a_model_with_other_levels(schema, write, tmp_path):
    write_parquet(open_source(tmp_path / "shop.csv"), tmp_path / "shop.parquet")
    assert open_source(tmp_path / "shop.parquet").schema == schema
    other = FRAME.replace({"green": "teal", "blue": "red"})
    other.loc[3, "message"] = None
    write_parquet(open_source(write("new/shop.csv", other.to_csv(index=False))), tmp_path / "other.parquet")
    actual = read_all_rows(open_source(tmp_path / "other.parquet", schema=schema))
    assert_array_equal(concatenate_dense(actual), concatenate_dense(read_all_rows(from_arrays(other, schema=schema))))


def test_a_level_of_test_rows_only_is_a_missing_cell():
    train = (FRAME.colour != "green").to_numpy()
    fitted = from_arrays(FRAME[["age", "colour"]]).fit_encoders(train)
    assert fitted.schema == from_arrays(FRAME[train][["age", "colour"]]).schema
    assert np.isnan(read_all_rows(fitted)[0][~train, 1:]).all()


@pytest.mark.parametrize(
    ("cells", "options", "width"),
    [
        ([f"2020-01-{i + 1:02}" for i in range(N)], {}, 8),
        ([f"scan_{i}.png" for i in range(N)], {}, 1),
        (["Infiltrating ductal carcinoma", "Infiltrating lobular carcinoma"] * 15, {}, 3),
        ([1, 2, 5, 2, 1] * 6, {}, 2),
        ([1, 2, 5, 2, 1] * 6, {"categories": "extra"}, 4),
        (["1", "2", "X", "2", "1"] * 6, {}, 4),
        (["1st", "2nd"] * 15, {}, 3),
    ],
)
def test_column_type_inference(write, cells, options, width):
    data = load_views(write("t.csv", FRAME[["age", "label"]].assign(extra=cells).to_csv(index=False)), **options)
    assert sum(view.shape[1] for view in data.views.values()) == width and ("extra" in data.ignored) == (width == 1)


@pytest.mark.parametrize("format_amount", ["${}.50".format, "{}%".format, "{} mg".format])
def test_amounts_are_not_inferred_as_categories(write, format_amount):
    data = load_views(write("t.csv", FRAME.assign(dose=[format_amount(i) for i in range(N)]).to_csv(index=False)))
    assert data.views["t"][:, -1].astype(int).tolist() == list(range(N))


def test_levels_are_collected_from_late_rows_of_every_shard(write, tmp_path):
    for i, level in enumerate(("x", "y")):
        write(f"part-{i}.csv", "a_1,a_2,label\n" + "1.5,,0\n2.5,,1\n" * 200 + f"3.5,{level},1\n")
    assert load_views(tmp_path).features == {"a": ("a_1", "a_2=x", "a_2=y")}


def test_a_table_without_a_header(write):
    text = FRAME.drop(columns="message").to_csv(index=False, header=False)
    trained = load_views(write("t.csv", text), label=-1)
    new = load_views(write("new.csv", "20.5,red\n21.5,blue\n"), like=trained)
    assert_array_equal(new.views["view0"], trained.views["view0"][:2])


def test_text_and_categories_among_named_views():
    views = {"mail": FRAME.message.tolist(), "site": FRAME.label.astype("category").to_frame("site"), "x": np.eye(N)}
    schema = from_arrays(views).schema
    assert [(v.name, v.width) for v in schema if not v.dedicated_encoder] == [("site", 3), ("x", N)]
    single_row = from_arrays({"x": np.eye(N)[:1], "site": pd.DataFrame({"site": [2.0]}), "mail": ["hi"]}, schema=schema)
    assert read_all_rows(single_row)[2].tolist() == [[0, 0, 1]]


def test_groups_follow_their_rows_when_frames_are_joined():
    a, b = pd.DataFrame({"p": [1.0, 2, 3]}, list("xyz")), pd.DataFrame({"q": [3.0, 1]}, list("zx"))
    y, groups = pd.Series([0, 1, 0], list("xyz")), pd.Series(["c", "b", "a"], list("zyx"))
    for views in (a, [a, b]):
        assert from_arrays(views, y, groups=groups).get_groups().tolist() == ["a", "b", "c"]
    assert from_arrays(a.assign(patient_id=[5, 5, 6]), y).get_groups().tolist() == [5, 5, 6]


MODEL = (View("rna", 2, ("g1", "g2")), View("image", 3))
ROW = {"g2": "2", "G1": 1, "image": [4, None, 6.5], "id": "s1"}


def test_requests_with_lists_and_absent_views():
    actual = concatenate_dense(
        from_rows([ROW, {"rna": None, "image": [1, 2, 3]}, {"rna": [7, 8], "image": None}], MODEL)
    )
    assert_array_equal(actual, [[1, 2, 4, NAN, 6.5], [NAN, NAN, 1, 2, 3], [7, 8, NAN, NAN, NAN]])
    overlapping_schema = (MODEL[0], View("cna", 1, ("g1",)))
    assert concatenate_dense(
        from_rows([{"rna": {"g1": 1, "g2": 2}, "cna": {"g1": 3}}], overlapping_schema)
    ).tolist() == [[1, 2, 3]]
    with pytest.raises(DataError, match="share column names"):
        from_rows([{"g1": 1, "g2": 2}], overlapping_schema)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"g1": 1, "image": None}, "Row 1 lacks 1 of the model's columns: 'g2'"),
        (ROW | {"g2": "high"}, "Row 1, column 'g2': 'high' is text"),
        (ROW | {"g2": [1]}, "Row 1, column 'g2'"),
        (ROW | {"g2": 10**400}, "Row 1: view 'rna', feature 'g2' is infinite"),
        (ROW | {"image": [1, 2]}, "Row 1: 'image' has 2 values"),
        ({"g1": 1, "g2": 2}, "Row 1 lacks the view 'image'"),
        (5, "list of one or more objects"),
    ],
)
def test_a_bad_request_names_the_row_and_the_column(row, message):
    with pytest.raises(DataError, match=message):
        from_rows([ROW, row], MODEL)


def test_a_stray_quotation_mark_drops_no_rows(write):
    lines = ["label\ttext", *(f"{i % 2}\t{chr(34) * (i % 9 == 4)}it went well {i}" for i in range(N))]
    assert len(load_views(write("t.tsv", "\n".join(lines))).ids) == N
    with pytest.raises(DataError, match="line 6 opens a quotation mark"):
        load_views(write("t.csv", "\n".join(lines).replace("\t", ",")))
    quoted = FRAME.assign(message=FRAME.message + '\nand "more"').to_csv(sep="\t", index=False)
    assert len(load_views(write("t.tsv", quoted)).ids) == N


def test_a_column_with_an_explicit_type_is_a_feature_even_outside_the_views(write):
    data = load_views(write("t.csv", FRAME.to_csv(index=False)), views="a=age", text="message", categories="colour")
    assert list(data.views) == ["a", "message_words", "message_characters", "other"]
