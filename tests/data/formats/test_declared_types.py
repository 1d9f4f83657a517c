"""Types that a file declares, or shows by its spelling, survive reading. Stored specs and models read as before."""

import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from tmlc_dist.cli import main
from tmlc_dist.data import ReadOptions, load_views, open_source
from tmlc_dist.data.formats import text
from tmlc_dist.errors import DataError

ROW_COUNT = 60
HEIGHTS = np.random.default_rng(0).normal(size=ROW_COUNT).round(3)
LABELS = np.arange(ROW_COUNT) % 2
PADDED_AMOUNTS = [f"{i * 7 % 53:04}" for i in range(53)]
COMPLETE_SPEC = (
    "files:\n- {{path: {}, id: none, label: label, group: none, split: none, views: {{all: '*'}}, ignore: []}}"
)


def get_features(loaded):
    return [feature for features in loaded.features.values() for feature in features]


def write_codes(path, codes, **options):
    codes = np.resize(codes, max(ROW_COUNT, len(codes)))
    columns = {"height": np.resize(HEIGHTS, len(codes)), "code": codes, "label": np.resize(LABELS, len(codes))}
    pd.DataFrame(columns).to_csv(path, index=False, **options)
    return path


def write_class_labels(path, names, **columns):
    features = {column: {"names": column_names, "_type": "ClassLabel"} for column, column_names in names.items()}
    table = pa.table({"height": HEIGHTS, **columns})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path)
    return path


@pytest.mark.parametrize("options", [{}, {"sep": "\t"}, {"sep": "|", "quoting": 1}])
@pytest.mark.parametrize("codes", [["00236", "0236", "236"], ["02134", "10001", "94110"]])
def test_codes_with_leading_zeros_are_categories(tmp_path, codes, options):
    loaded = load_views(write_codes(tmp_path / "fit.csv", codes, **options))
    assert get_features(loaded) == ["height", *(f"code={code}" for code in codes)]


def test_leading_zeros_are_found_after_the_sniffed_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1000)
    loaded = load_views(write_codes(tmp_path / "fit.csv", ["236"] * 300 + ["0236"] * 20))
    assert get_features(loaded) == ["height", "code=0236", "code=236"]


@pytest.mark.parametrize("values", [["0", "10", "200"], ["00.5", "01.5", "02.5"], PADDED_AMOUNTS])
def test_counts_and_padded_measurements_stay_numbers(tmp_path, values):
    loaded = load_views(write_codes(tmp_path / "fit.csv", values), views="all=*")
    assert_array_equal(loaded.views["all"][:, 1], np.resize(np.array(values, np.float32), ROW_COUNT))


@pytest.mark.parametrize("levels", [["10", "2", "7"], [10, 2, 7]])
def test_parquet_categories_of_digits_match_the_data_frame(tmp_path, levels):
    frame = pd.DataFrame({"height": HEIGHTS, "ward": pd.Categorical(levels * 20), "age": levels * 20, "label": LABELS})
    frame.to_parquet(tmp_path / "fit.parquet")
    expected = ["height", "ward=10", "ward=2", "ward=7", "age"]
    assert get_features(load_views(tmp_path / "fit.parquet")) == get_features(load_views(frame)) == expected


@pytest.mark.parametrize(("name", "code"), [("fit.csv", "0236"), ("fit.parquet", "17")])
def test_stored_spec_and_model_keep_reading_codes_as_numbers(tmp_path, write, name, code):
    frame = pd.read_csv(write_codes(tmp_path / "fit.csv", [code, "236", "236"]), dtype={"code": str})
    frame.astype({"code": "category"}).to_parquet(tmp_path / "fit.parquet")
    stored = load_views(write("stored.yaml", COMPLETE_SPEC.format(name)))
    for loaded in (stored, *(load_views(tmp_path / name, like=stored, views=views) for views in ((), "all=*"))):
        assert loaded.views["all"][:2, 1].tolist() == [int(code), 236]
    rewritten = load_views(write("new.yaml", open_source(tmp_path / name).spec))
    assert get_features(rewritten) == ["height", f"code={code}", "code=236"]


def test_class_labels_keep_names_and_minus_one_is_unlabelled(tmp_path, write):
    names = {"label": ["neg", "pos"], "genre": ["rock", "jazz"]}
    path = write_class_labels(tmp_path / "fit.parquet", names, label=[1, 0, -1] * 20, genre=[0] * 30 + [1] * 30)
    loaded = load_views(path)
    for result in (loaded, load_views(write("new.yaml", open_source(path).spec))):
        assert result.labels.tolist() == ["pos", "neg"] * 20
        assert get_features(result) == ["height", "genre=jazz", "genre=rock"]
    assert_array_equal(*(next(iter(v.views.values()))[0] for v in (loaded, load_views(path, like=loaded))))
    stored = load_views(write("stored.yaml", COMPLETE_SPEC.format(path)))
    assert stored.labels.tolist() == [1, 0] * 20 and get_features(stored) == ["height", "genre"]
    by_index = load_views(path, class_names=False, views="all=*")
    assert load_views(path, like=by_index).views["all"][0, 1:].tolist() == [1, 0]


def test_class_label_names_are_not_normalized(tmp_path):
    path = write_class_labels(tmp_path / "fit.parquet", {"label": ["a", "A", "NA"]}, label=[0, 1, 2, -1] * 15)
    assert load_views(path).labels.tolist() == ["a", "A", "NA"] * 15


def test_class_index_without_a_name_is_an_error(tmp_path):
    with pytest.raises(DataError, match="'label' has the class index 2"):
        load_views(write_class_labels(tmp_path / "fit.parquet", {"label": ["a", "b"]}, label=[0, 1, 2] * 20))


def test_model_of_class_indices_is_evaluated_on_class_labels(tmp_path, capsys):
    path = str(write_class_labels(tmp_path / "fit.parquet", {"label": ["neg", "pos"]}, label=(HEIGHTS > 0) * 1))
    run = str(tmp_path / "run")
    assert not main(["train", "--data", path, "--no-class-names", "--local", "--out", run])
    new = write_class_labels(tmp_path / "new.parquet", {"label": ["neg", "pos"]}, label=(HEIGHTS > 0) * 1)
    table = pq.read_table(new)
    pq.write_table(table.set_column(0, "height", pa.array(HEIGHTS * 1.01)), new)
    assert not main(["evaluate", run, "--data", str(new), "--local"])
    assert "never saw" not in capsys.readouterr().out


@pytest.fixture
def partitions(tmp_path):
    directory = tmp_path / "version=1"
    frame = pd.DataFrame({"height": HEIGHTS, "label": LABELS, "split": ["train"] * 40 + ["test"] * 20})
    frame.to_parquet(directory, partition_cols=["split"])
    return [directory / "split=train", directory / "split=test"]


def test_partition_directories_given_separately_keep_their_column(partitions, write):
    files = [file for directory in partitions for file in directory.iterdir()]
    for src in (partitions, files, write("new.yaml", open_source(partitions).spec)):
        loaded = load_views(src)
        assert loaded.test_rows.tolist() == [False] * 40 + [True] * 20 and get_features(loaded) == ["height"]
    stored = load_views(write("stored.yaml", COMPLETE_SPEC.format(list(map(str, files)))))
    assert stored.test_rows is None and get_features(stored) == ["height"]
    assert not load_views(partitions[0]).ignored


def test_partition_key_may_start_with_an_underscore(tmp_path):
    frame = pd.DataFrame({"height": HEIGHTS, "label": LABELS, "_year": [2020, 2021, 2022] * 20})
    frame.to_parquet(tmp_path / "fit", partition_cols=["_year"])
    (tmp_path / "fit/_temporary").mkdir()
    frame.to_parquet(tmp_path / "fit/_temporary/part-0.parquet")
    assert open_source(tmp_path / "fit", ReadOptions(ignore="_year")).n_rows == ROW_COUNT


@pytest.mark.parametrize("first_id", [2**53, 10**30])
@pytest.mark.parametrize("scale", [0, 4])
def test_decimal_ids_are_exact_and_join_with_text(tmp_path, first_id, scale):
    ids = [first_id + i for i in range(ROW_COUNT)]
    column = pa.array(list(map(Decimal, ids)), pa.decimal128(38, scale))
    pq.write_table(pa.table({"id": column, "height": HEIGHTS}), tmp_path / "body.parquet")
    pd.DataFrame({"id": ids, "label": LABELS})[::-1].to_csv(tmp_path / "labels.csv", index=False)
    loaded = load_views([tmp_path / "body.parquet", tmp_path / "labels.csv"])
    assert list(map(str, loaded.ids)) == list(map(str, ids))
    assert_array_equal(loaded.labels, LABELS)


def test_wide_table_is_parsed_in_column_groups(write, monkeypatch):
    monkeypatch.setattr(text, "_MAX_COLUMNS_PER_PARSE", 2)
    monkeypatch.setattr(text, "_MAX_COLUMNS_WITH_ALL_TOKENS", 2)
    path = write("wide.csv", "a,b,c,d,e\n0.5,NA,2.5,3.5,4.5\n5.5,6.5,7.5,,[Not Available]\n1.5,1.5,1.5,1.5,1.5\n")
    expected = [[0.5, np.nan, 2.5, 3.5, 4.5], [5.5, 6.5, 7.5, np.nan, np.nan], [1.5] * 5]
    assert_array_equal(load_views(path, views="all=*").views["all"], expected)


def test_obsm_data_frame_is_matched_by_column_name(tmp_path):
    anndata = pytest.importorskip("anndata")
    obs = pd.DataFrame({"label": LABELS}, index=[f"cell{i}" for i in range(ROW_COUNT)])
    protein = pd.DataFrame({"CD3": HEIGHTS, "data": -HEIGHTS}, index=obs.index)
    for name, frame in (("reference", protein), ("query", protein[["data", "CD3"]])):
        anndata.AnnData(np.ones((ROW_COUNT, 3)), obs, obsm={"protein": frame}).write_h5ad(tmp_path / f"{name}.h5ad")
    reference = load_views(tmp_path / "reference.h5ad", views="protein")
    assert reference.features == {"protein": ("CD3", "data")}
    assert_array_equal(load_views(tmp_path / "query.h5ad", like=reference).views["protein"], reference.views["protein"])
