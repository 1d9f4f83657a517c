"""AnnData, MuData, Excel, Spark, Delta, masks, and corrupt files."""

import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.io import savemat

from tmlc_dist import TMLCClassifier
from tmlc_dist.cli import main
from tmlc_dist.data import ReadOptions, from_arrays, load_views, open_source, read_all_rows, write_parquet
from tmlc_dist.errors import ConfigError, DataError

ROW_COUNT = 24
A, B, Y = (
    np.arange(ROW_COUNT * 4).reshape(ROW_COUNT, 4) + 0.5,
    -np.arange(ROW_COUNT * 3).reshape(ROW_COUNT, 3) - 0.25,
    np.arange(ROW_COUNT) % 3,
)
IDS = [f"cell{i}" for i in range(ROW_COUNT)]
PRESENT = np.column_stack([np.arange(ROW_COUNT) % 4 != 0, np.arange(ROW_COUNT) % 4 != 1])


def assert_views(data, present=None):
    for i, (actual, view) in enumerate(zip(data.views.values(), (A, B), strict=True)):
        assert_array_equal(actual, view if present is None else np.where(present[:, [i]], view, np.nan))
    assert data.labels.tolist() == Y.tolist()


def load_and_check_spec(src, tmp_path, **options):
    """Return the result of `load_views`, after asserting that the resolved spec reproduces it."""
    spec = tmp_path / "resolved.yaml"
    spec.write_text(open_source(src, ReadOptions(**options)).spec)
    data, reloaded = load_views(src, **options), load_views(spec)
    assert data.schema == reloaded.schema and data.labels.tolist() == reloaded.labels.tolist()
    np.testing.assert_equal(data.views, reloaded.views)
    return data


@pytest.mark.filterwarnings("ignore")
def test_anndata_and_mudata(tmp_path):
    anndata, mudata = pytest.importorskip("anndata"), pytest.importorskip("mudata")
    with pd.option_context("future.infer_string", False):  # anndata cannot write pandas 3's strings
        obs = pd.DataFrame(
            {"cell_type": pd.Categorical(Y), "donor": np.arange(ROW_COUNT) // 6, "n_counts": A[:, 0]}, IDS
        )
        rna = anndata.AnnData(sparse.csr_matrix(A), obs, pd.DataFrame(index=list("pqrs")), obsm={"X_pca": B})
        rna.write_h5ad(tmp_path / "rna.h5ad")
        protein = anndata.AnnData(B, pd.DataFrame(index=IDS), pd.DataFrame(index=list("tuv")))[:0:-1].copy()
        multimodal = mudata.MuData({"rna": rna, "protein": protein})
        multimodal.obs["kind"] = pd.Series(Y, IDS)
        multimodal.write(tmp_path / "both.h5mu")
    data = load_and_check_spec(tmp_path / "rna.h5ad", tmp_path, label="cell_type")
    assert data.features == {"rna": tuple("pqrs")} and data.ids.tolist() == IDS and len(set(data.groups)) == 4
    (tmp_path / "donor.h5ad").write_bytes((tmp_path / "rna.h5ad").read_bytes())  # named like a column of obs
    assert (
        load_and_check_spec(tmp_path / "donor.h5ad", tmp_path, label="cell_type").groups.tolist() == obs.donor.tolist()
    )
    assert_views(load_and_check_spec(tmp_path / "rna.h5ad", tmp_path, label="cell_type", views=["rna", "X_pca"]))
    for label in ("kind", "cell_type"):
        data = load_and_check_spec(tmp_path / "both.h5mu", tmp_path, label=label)
        assert_views(data, np.column_stack([np.ones(ROW_COUNT, bool), np.arange(ROW_COUNT) > 0]))
    assert not main(
        ["train", "--data", f"{tmp_path}/both.h5mu", "--label", "kind", "--out", f"{tmp_path}/run", "--local"]
    )
    assert TMLCClassifier.load(tmp_path / "run").view_names_ == ["rna", "protein"]


def test_anndata_with_only_layers_and_embeddings(tmp_path):
    anndata, path = pytest.importorskip("anndata"), tmp_path / "cells.h5ad"
    with pd.option_context("future.infer_string", False):
        obs, var = pd.DataFrame({"label": Y}, IDS), pd.DataFrame(index=list("pqrs"))
        anndata.AnnData(None, obs, var, layers={"counts": A}, obsm={"cube": np.zeros((ROW_COUNT, 2, 2))}).write_h5ad(
            path
        )
    with pytest.raises(DataError, match="'counts', 'cube', which --view may name"):
        load_views(path)
    with pytest.raises(DataError, match=r"obsm/cube has the shape \(24, 2, 2\)"):
        load_views(path, views="cube")
    assert_array_equal(load_views(path, like=load_views(path, views="counts")).views["counts"], A)


def test_excel(tmp_path, monkeypatch):
    pytest.importorskip("python_calamine"), pytest.importorskip("openpyxl")
    path, frames = tmp_path / "book.xlsx", [pd.DataFrame(x, IDS).add_prefix("f") for x in (A, B)]
    with pd.ExcelWriter(path) as workbook:
        pd.DataFrame({"About": ["these sheets"]}).to_excel(workbook, sheet_name="README")
        frames[0].assign(label=Y).to_excel(workbook, sheet_name="rna", index_label="id", startrow=2, startcol=1)
        workbook.sheets["rna"]["B1"] = "Table S1"
        frames[1][::-1].to_excel(workbook, sheet_name="protein", index_label="id")
    assert_views(load_and_check_spec(path, tmp_path))
    assert list(load_and_check_spec(path, tmp_path, sheet="rna").views) == ["f"]
    with pytest.raises(DataError, match="no sheet 'dna' for --sheet"):
        load_views(path, sheet="dna")
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(ConfigError, match=r"pip install 'tmlc-dist\[excel\]'"):
        load_views(path)


def test_merged_cell_fills_all_its_rows(tmp_path):
    pytest.importorskip("python_calamine"), pytest.importorskip("openpyxl")
    rows = pd.DataFrame({"patient": [7, 7, 7, 9], "label": list("aaab"), "sample": list("stuv"), "m1": 0.5, "m2": 1.5})
    rows.set_index(["patient", "label", "sample"]).to_excel(tmp_path / "book.xlsx", startrow=2, startcol=1)
    data = load_views(tmp_path / "book.xlsx")
    assert data.groups.tolist() == [7, 7, 7, 9] and data.labels.tolist() == list("aaab")


def test_workbook_with_notes_and_with_decimal_commas_typed_as_text(tmp_path):
    pytest.importorskip("python_calamine"), pytest.importorskip("openpyxl")
    with pd.ExcelWriter(path := tmp_path / "book.xlsx") as workbook:
        pd.DataFrame({"id": ["s", "t"], "m1": ["1,5", 2.25], "m2": 3}).to_excel(
            workbook, sheet_name="data", index=False
        )
        for name in ("Read me", "History"):
            pd.DataFrame({"About": ["made on Monday"]}).to_excel(workbook, sheet_name=name, index=False)
    with pytest.raises(DataError, match=r"History.*--sheet"):
        load_views(path, decimal=",")
    assert load_views(path, decimal=",", ignore="History").views["m"].tolist() == [[1.5, 3], [2.25, 3]]


def test_sparks_sparse_vectors_mixed_with_dense_ones(tmp_path):
    rows = [{"type": 1, "size": None, "indices": None, "values": [1.0, 0, 2]}, None]
    rows += [{"type": 0, "size": 3, "indices": i, "values": [5.0] * len(i)} for i in ([1], [])]
    pq.write_table(pa.table({"v": rows}), tmp_path / "d.parquet")
    assert_array_equal(load_views(tmp_path / "d.parquet").views["v"], [[1, 0, 2], [np.nan] * 3, [0, 5, 0], [0, 0, 0]])
    pq.write_table(pa.table({"v": [rows[2] | {"indices": [3]}]}), tmp_path / "d.parquet")
    with pytest.raises(DataError, match="indices that do not fit"):
        load_views(tmp_path / "d.parquet")


def test_delta_table_is_not_read_with_its_deleted_rows(write, tmp_path):
    write_parquet(from_arrays(A, Y), tmp_path / "part-0.parquet")
    write("_delta_log/00000000000000000000.json", "{}")
    with pytest.raises(DataError, match="Delta table"):
        open_source(tmp_path)


def test_corrupt_page_is_an_error(tmp_path):
    write_parquet(from_arrays(A, Y), path := tmp_path / "d.parquet")
    chunk, content = pq.read_metadata(path).row_group(0).column(1), bytearray(path.read_bytes())
    content[chunk.data_page_offset + chunk.total_compressed_size - 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(DataError, match=r"damaged.*checksum"):
        load_views(path)


def test_matlab_7_3_under_an_older_header(tmp_path):
    with h5py.File(path := tmp_path / "d.mat", "w", userblock_size=512) as file:
        file.update(a=A.T, b=B.T, Y=Y[None] * 1.0)
    with path.open("r+b") as stream:
        stream.write(b"MATLAB 7.0 MAT-file".ljust(124) + b"\x00\x02IM")
    assert_views(load_views(path))


def test_pickled_npy_file(tmp_path):
    np.save(tmp_path / "d.npy", {"X": A})
    with pytest.raises(DataError, match=r"pickled.*np.savez"):
        load_views(tmp_path / "d.npy")


@pytest.mark.parametrize("style", ["distinct names", "one name", "ids"])
def test_one_matlab_file_per_view(tmp_path, style):
    files = {"z": {"z": A}, "b": {"b": B.T}, "y": {"labels": Y}}
    if style != "distinct names":
        files = {"z": {"X": A, "Y": Y}, "b": {"X": B, "Y": Y}}
    if style == "ids":
        files = {"z": files["z"] | {"ids": IDS}, "b": {"X": B[::-1], "ids": IDS[::-1]}}
    for name, variables in files.items():
        savemat(tmp_path / f"{name}.mat", variables)
    assert_views(load_and_check_spec([tmp_path / f"{name}.mat" for name in files], tmp_path))


@pytest.mark.parametrize("mask", [PRESENT, ~PRESENT, PRESENT.T])
def test_matrix_that_marks_the_zero_rows_is_a_mask(tmp_path, mask):
    savemat(tmp_path / "d.mat", {"a": A * PRESENT[:, :1], "b": B * PRESENT[:, 1:], "W": mask * 1, "Y": Y})
    assert_views(load_and_check_spec(tmp_path / "d.mat", tmp_path), PRESENT)


def test_other_masks_are_applied_on_request(tmp_path, write):
    folds = np.empty(2, object)
    folds[:] = [PRESENT[::-1] * 1, PRESENT * 1]
    savemat(data := tmp_path / "d.mat", {"a": A, "b": B, "Y": Y})
    savemat(masks := tmp_path / "m.mat", {"folds": folds})
    with pytest.raises(DataError, match=r"--mask 'folds\[0\]'"):
        load_views([data, masks])
    assert_views(load_and_check_spec([data, masks], tmp_path, mask="folds[1]"), PRESENT)
    tables = [
        write(f"{name}.csv", pd.DataFrame(x, IDS).add_prefix("f").assign(label=Y).to_csv())
        for name, x in (("a", A), ("b", B))
    ]
    mask = write("has.csv", pd.DataFrame(PRESENT * 1, IDS, ["a", "b"]).iloc[::-1, ::-1].to_csv())
    assert_views(load_and_check_spec(tables, tmp_path, mask=mask), PRESENT)


def test_sparse_views_stay_sparse_through_joins_parquet_and_alignment(tmp_path, small_batches):
    wide = sparse.random_array((ROW_COUNT, 900_000), density=1e-5, rng=0, dtype=np.float32).tolil()
    wide[3], wide[3, 5] = 0, np.nan
    source = from_arrays({"wide": wide, "a": A}, Y, ids=IDS)
    write_parquet(source, tmp_path / "wide.parquet")
    pd.DataFrame({"id": ["new", *IDS[::-1]], "p": 0.5}).to_parquet(tmp_path / "first.parquet")
    joined = open_source([tmp_path / "first.parquet", tmp_path / "wide.parquet"], schema=source.schema)
    actual = read_all_rows(joined)[0]
    assert isinstance(actual, sparse.csr_array) and actual.dtype == np.float32 and actual.has_sorted_indices
    assert np.isnan(actual[[0, ROW_COUNT - 3]].data).tolist() == [True, True]
    rows = np.delete(np.arange(ROW_COUNT), 3)
    assert (actual[ROW_COUNT - rows] != wide.tocsr()[rows]).nnz == 0
