"""New data may lack some features of an AnnData view or of a wide named view."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from tmlc_dist import load_views
from tmlc_dist.data.arrays import from_arrays
from tmlc_dist.data.joining.derived_sources import read_all_rows
from tmlc_dist.data.matrices import MISSING_COLUMN, as_dense, create_csr, insert_absent_rows, select_columns
from tmlc_dist.data.opening import open_source
from tmlc_dist.data.requests import from_rows
from tmlc_dist.errors import DataError

ROW_COUNT = 12
GENES = [f"{chr(65 + i % 26)}G{i}x" for i in range(120)]
VALUES = np.random.default_rng(0).poisson(3, (ROW_COUNT, len(GENES))).astype(np.float32)
TABLE = pd.DataFrame(VALUES, pd.Index([f"s{i}" for i in range(ROW_COUNT)], name="sample_id"), GENES)


def write_anndata(path, table, convert=np.asarray):
    obs, var = (pd.DataFrame(index=index) for index in (table.index, table.columns))
    anndata.AnnData(convert(table.to_numpy()), obs, var).write_h5ad(path)
    return path


def write_csv(path, table):
    table.to_csv(path)
    return path


def mask_columns(table, present):
    return np.where(table.columns.isin(present), table, np.nan)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
def test_anndata_of_any_width_may_lack_genes(tmp_path, convert):
    reference, present = TABLE.iloc[:, :20], GENES[17:12:-1]
    schema = open_source(write_anndata(tmp_path / "reference.h5ad", reference, convert)).schema
    query = write_anndata(tmp_path / "query.h5ad", TABLE[[*present, GENES[50]]], convert)
    source = open_source(query, schema=schema)
    np.testing.assert_array_equal(as_dense(read_all_rows(source)[0]), mask_columns(reference, present))
    assert "lacks 15 of the 20 features of view 'reference': 'AG0x'" in source.notes[-1]


@pytest.mark.parametrize("is_transposed", [False, True])
def test_wide_table_may_lack_columns(tmp_path, is_transposed):
    schema, query = open_source(write_csv(tmp_path / "rna.csv", TABLE)).schema, TABLE[GENES[::-4]]
    source = open_source(write_csv(tmp_path / "query.csv", query.T if is_transposed else query), schema=schema)
    np.testing.assert_array_equal(read_all_rows(source)[0], mask_columns(TABLE, query.columns))
    assert "lacks 90 of the 120 features" in source.notes[-1]


@pytest.mark.parametrize("missing", [["site"], GENES[:5], ["sex", *GENES[:5]], ["sex", "site"]])
def test_wide_view_with_categories_may_lack_columns(missing):
    table = TABLE.assign(sex=["F", "M"] * 6, site=["a", "b", "c"] * 4)
    schema = from_arrays(table).fit_encoders(np.ones(ROW_COUNT, bool)).schema
    (expected,) = read_all_rows(from_arrays(table, schema=schema))
    for encoder, block in zip(schema[0].encoders, schema[0].encoder_slices, strict=True):
        expected[:, block] *= np.nan if encoder.column in missing else 1
    query = table.drop(columns=missing)
    source = from_arrays(query, schema=schema)
    np.testing.assert_array_equal(read_all_rows(source)[0], expected)
    np.testing.assert_array_equal(from_rows(query.to_dict("records"), schema)[0], expected)
    assert f"lacks {len(missing)} of the 122 features" in source.notes[-1]


def test_one_of_several_tables_may_lack_columns(tmp_path):
    clinic = write_csv(tmp_path / "clinic.csv", pd.DataFrame({"age": np.arange(ROW_COUNT) + 40.5}, TABLE.index))
    training = load_views([write_csv(tmp_path / "rna.csv", TABLE), clinic])
    query = load_views([write_csv(tmp_path / "rna.csv", TABLE[GENES[:40]]), clinic], like=training)
    np.testing.assert_array_equal(query.views["rna"], mask_columns(TABLE, GENES[:40]))
    np.testing.assert_array_equal(query.views["clinic"], training.views["clinic"])


@pytest.mark.parametrize(("write_table", "suffix"), [(write_anndata, "h5ad"), (write_csv, "csv")])
def test_too_few_features_are_an_error(tmp_path, write_table, suffix):
    schema = open_source(write_table(tmp_path / f"reference.{suffix}", TABLE)).schema
    assert open_source(write_table(tmp_path / f"enough.{suffix}", TABLE[GENES[:12]]), schema=schema).n_rows == ROW_COUNT
    with pytest.raises(DataError, match=r"has only 11 of the 120 features .* at least 12 are needed"):
        open_source(write_table(tmp_path / f"query.{suffix}", TABLE[GENES[:11]]), schema=schema)


def test_narrow_table_needs_every_column():
    schema = from_arrays(TABLE[GENES[:99]]).schema
    with pytest.raises(DataError, match="lacks 1 of the model's columns: 'AG0x'"):
        from_arrays(TABLE[GENES[1:99]], schema=schema)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_absent_row_stays_absent_beside_missing_columns(is_sparse):
    matrix = insert_absent_rows(create_csr([[1, 0, 2]]), np.array([False, True]))
    selected = select_columns(matrix, is_sparse, np.array([2, MISSING_COLUMN, 1]))
    np.testing.assert_array_equal(as_dense(selected), [[np.nan] * 3, [2, np.nan, 0]])
