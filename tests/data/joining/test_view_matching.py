"""Views are matched to a model's by origin and feature names, not by file name or position."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from tmlc_dist.data import ReadOptions, View, open_source, read_all_rows
from tmlc_dist.errors import DataError

X = np.arange(12, dtype=np.float32).reshape(4, 3)
COUNTS = 10 * X
PROTEIN = pd.DataFrame({"CD3": [1.0, 2, 3, 4], "CD19": [5.0, 6, 7, 8]}, list("abcd"))


@pytest.fixture
def write_anndata(tmp_path):
    anndata = pytest.importorskip("anndata")

    def write_file(name, **elements):
        obs, var = pd.DataFrame({"label": [0, 1, 0, 1]}, list("abcd")), pd.DataFrame(index=["g1", "g2", "g3"])
        anndata.AnnData(X, obs, var, **elements).write_h5ad(tmp_path / name)
        return tmp_path / name

    return write_file


def read_saved_schema(path, views=()):
    return tuple(View.from_json(view.to_json()) for view in open_source(path, ReadOptions(views=views)).schema)


@pytest.mark.parametrize("name", ["query.h5ad", "rna.h5ad", "counts.h5ad"])
def test_a_renamed_layer_is_read_again(write_anndata, name):
    schema = read_saved_schema(write_anndata("reference.h5ad", layers={"counts": COUNTS}), ["rna=counts"])
    query = write_anndata(name, layers={"counts": COUNTS, "rna": -X})
    assert_array_equal(read_all_rows(open_source(query, schema=schema)), [COUNTS])
    query = write_anndata(name, layers={"raw": 2 * COUNTS})
    with pytest.raises(DataError, match="'rna' was read from 'layers/counts'"):
        open_source(query, schema=schema)
    assert_array_equal(read_all_rows(open_source(query, ReadOptions(views=["rna=raw"]), schema)), [2 * COUNTS])


def test_x_is_not_confused_with_a_layer(write_anndata):
    reference = write_anndata("reference.h5ad", layers={"counts": COUNTS})
    query = write_anndata("query.h5ad", layers={"counts": COUNTS, "reference": -X})
    for views, expected in (([], [X]), (["reference", "counts"], [X, COUNTS])):
        assert_array_equal(read_all_rows(open_source(query, schema=read_saved_schema(reference, views))), expected)


def test_a_layer_model_accepts_a_table_of_its_features(write_anndata, write):
    schema = read_saved_schema(write_anndata("reference.h5ad", layers={"counts": COUNTS}), ["rna=counts"])
    assert read_all_rows(open_source(write("new.csv", "g3,g1,g2\n3,1,2\n"), schema=schema))[0].tolist() == [[1, 2, 3]]


def test_obsm_columns_are_matched_by_name(write_anndata):
    schema = read_saved_schema(write_anndata("reference.h5ad", obsm={"protein": PROTEIN}), ["protein"])
    query = write_anndata("query.h5ad", obsm={"protein": PROTEIN[["CD19", "CD3"]]})
    assert_array_equal(read_all_rows(open_source(query, schema=schema)), [PROTEIN])
    source = open_source(
        write_anndata("other.h5ad", obsm={"protein": PROTEIN.rename(columns={"CD19": "B"})}), schema=schema
    )
    assert "lacks 1 of the 2 features of view 'protein': 'CD19'" in source.notes[-1]


@pytest.mark.parametrize("views", [["image=a", "sound=b"], ["b=a", "a=b"]])
def test_renamed_vector_columns_need_no_flag_at_prediction(tmp_path, views):
    path = tmp_path / "vectors.parquet"
    pd.DataFrame({"a": list(X), "b": list(COUNTS), "label": [0, 1, 0, 1]}).to_parquet(path)
    schema = read_saved_schema(path, views)
    for options in (ReadOptions(), ReadOptions(views=views)):
        assert_array_equal(read_all_rows(open_source(path, options, schema)), [X, COUNTS])


def test_a_renamed_column_is_named_in_the_error(write):
    rows = "\n0.5,1.5,2.5,3.5,40.5,0\n4.5,5.5,6.5,7.5,50.5,1\n"
    schema = read_saved_schema(write("fit.csv", "rna_1,rna_2,ecg_1,ecg_2,age,label" + rows))
    with pytest.raises(DataError, match="columns: 'age'"):
        open_source(write("new.csv", "rna_1,rna_2,ecg_1,ecg_2,years,label" + rows), schema=schema)


def test_a_missing_feature_is_named_whatever_the_file_is_called(write_anndata):
    schema = (View("reference", 3, ("g1", "g2", "g4"), origin="X"), View("protein", 2, origin="obsm/protein"))
    source = open_source(write_anndata("query.h5ad", obsm={"protein": PROTEIN}), schema=schema)
    assert "features of view 'reference': 'g4'" in source.notes[-1]
