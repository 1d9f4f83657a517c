"""Inference of views and labels among the variables of MATLAB and NumPy files."""

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.io import savemat

from tmlc_dist.data import load_views
from tmlc_dist.errors import DataError

A = np.arange(18.0).reshape(6, 3)
B = np.arange(12.0).reshape(6, 2) / 4
Y = np.array([0, 1, 2, 0, 1, 1])
ONE_HOT = np.eye(3)[Y]


def make_cell(*items):
    cells = np.empty((1, len(items)), object)
    for i, item in enumerate(items):
        cells[0, i] = item
    return cells


@pytest.fixture
def load_variables(tmp_path):
    def load_variables(variables, **options):
        savemat(tmp_path / "data.mat", variables)
        return load_views(tmp_path / "data.mat", **options)

    return load_variables


def assert_expected_data(data, labels=Y):
    a, b = data.views.values()
    assert_array_equal(a, A)
    assert_array_equal(b, B)
    assert data.labels.tolist() == list(labels)


LAYOUTS = {
    "cell": {"X": make_cell(A, B), "Y": Y[:, None]},
    "transposed": {"X": make_cell(A.T, B.T).T, "gt": Y.astype(float)},
    "mixed orientation": {"X": make_cell(A, B.T), "y": Y},
    "sparse": {"fea": make_cell(sparse.csc_array(A), B), "gnd": Y},
    "labels per view": {"data": make_cell(A, B), "truelabel": make_cell(Y, Y[:, None])},
    "one-hot": {"X": make_cell(A, B), "Y": ONE_HOT},
    "one-hot of ±1 in columns": {"X": make_cell(A, B), "Y": 2 * ONE_HOT.T - 1},
    "labels twice": {"x1": A, "x2": B, "Y": ONE_HOT, "gt": Y, "classes": np.arange(3)},
    "keys": {"x10": B, "x2": A, "truth": Y, "confusion": np.ones((3, 4)), "author": "me", "k": 3},
    "a view called Y": {"X": A, "Y": B, "labels": Y},
    "struct": {"set": {"X": make_cell(A, B), "Y": Y}},
    "folds beside": {"X": make_cell(A, B), "Y": Y, "folds": make_cell(np.ones((6, 5))), "train_idx": np.arange(4)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_views(load_variables, layout):
    assert_expected_data(load_variables(LAYOUTS[layout]))


def test_one_based_and_text_labels_are_kept(load_variables):
    assert_expected_data(load_variables({"X": make_cell(A, B), "Y": Y + 1}), Y + 1)
    words = ["cat", "007", "ox", "cat", "007", "007"]
    assert_expected_data(load_variables({"X": make_cell(A, B), "Y": make_cell(*words)}), words)
    assert_expected_data(load_variables({"X": make_cell(A, B), "Y": words}), words)


@pytest.mark.parametrize("pattern", ["{}_{}", "{1}_{0}"])
def test_predefined_split_is_kept(load_variables, pattern):
    parts = {"train": slice(4), "test": slice(4, 6)}
    arrays = {"x1": A, "x2": B, "gt": Y}
    data = load_variables(
        {pattern.format(key, part): arrays[key][rows] for key in arrays for part, rows in parts.items()}
    )
    assert_expected_data(data)
    assert data.test_rows.tolist() == [False] * 4 + [True] * 2


def test_square_view_takes_the_orientation_of_other_views(load_variables):
    square = np.arange(36.0).reshape(6, 6)
    assert_array_equal(load_variables({"X": make_cell(square.T, A.T), "Y": Y}).views["view0"], square)
    with pytest.raises(DataError, match="--samples"):
        load_variables({"X": make_cell(square), "Y": Y})
    assert_array_equal(load_variables({"X": make_cell(square), "Y": Y}, samples="columns").views["view0"], square.T)


def test_flags_resolve_ambiguous_variables(load_variables):
    variables = {"raw": make_cell(A, B), "scaled": make_cell(A / 2, B / 2), "Y": Y, "gt": Y[::-1]}
    with pytest.raises(DataError, match="--label"):
        load_variables(variables)
    with pytest.raises(DataError, match="--view"):
        load_variables(variables, label="Y")
    assert_expected_data(load_variables(variables, label="Y", views="raw"))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"X": make_cell(A, B[:5]), "Y": Y}, "differ in their number of samples.*5×2"),
        ({"x1": A, "x2": B[:5], "Y": Y}, "differ in their number of samples"),
        ({"X": make_cell(A, B), "Y": make_cell(Y, Y[::-1])}, "not one label per sample"),
        ({"X": make_cell(A, B * 1j), "Y": Y}, "Complex"),
        ({"X": make_cell(A, sparse.csr_array((6, 1_000_001))), "Y": Y}, "limit is 1,000,000"),
        ({"X": make_cell(*[A] * 65), "Y": Y}, "limit is 64"),
        ({"Y": Y}, "no matrix"),
    ],
)
def test_invalid_variables_are_rejected(load_variables, variables, message):
    with pytest.raises(DataError, match=message):
        load_variables(variables)


def test_matlab_7_3_file_is_read(tmp_path):
    path = tmp_path / "data.mat"
    with h5py.File(path, "w", userblock_size=512) as file:
        file["#refs#/a"] = A.T
        columns, group = sparse.csc_array(B), file.create_group("#refs#/b")
        group.attrs["MATLAB_sparse"] = 6
        group.update(data=columns.data, ir=columns.indices, jc=columns.indptr)
        for name in ("rna", "ecg"):
            file[f"#refs#/{name}"] = np.array([[ord(letter)] for letter in name], np.uint16)
            file[f"#refs#/{name}"].attrs["MATLAB_class"] = np.bytes_("char")
        for key, references in (("X", "ab"), ("view_names", ("rna", "ecg"))):
            file.create_dataset(
                key, data=[[file[f"#refs#/{reference}"].ref for reference in references]], dtype=h5py.ref_dtype
            )
        file["Y"] = Y[None].astype(float)
    with path.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file")
    assert_expected_data(load_views(path))
    assert list(load_views(path).views) == ["rna", "ecg"]
    with h5py.File(path, "a") as file:
        file.create_dataset("huge", (10**7, 10**6), "f8", chunks=(100, 100))
    with pytest.raises(DataError, match="GiB as dense"):
        load_views(path)


def test_numpy_files_are_read(tmp_path):
    np.savez(tmp_path / "data.npz", a=A, b=B, labels=Y, ids=list("uvwxyz"), split=["train"] * 4 + ["test"] * 2)
    data = load_views(tmp_path / "data.npz")
    assert_expected_data(data)
    assert data.ids.tolist() == list("uvwxyz") and data.test_rows.sum() == 2
    (tmp_path / "set").mkdir()
    for name, array in (("a", A), ("b", B), ("y", Y)):
        np.save(tmp_path / "set" / name, array)
    assert_expected_data(load_views(tmp_path / "set"))
    np.savez(tmp_path / "data.npz", X=make_cell(A, B), y=Y)
    with pytest.raises(DataError, match="never unpickled"):
        load_views(tmp_path / "data.npz")
