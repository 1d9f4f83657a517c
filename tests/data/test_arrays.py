import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.exceptions import DataConversionWarning

from tmlc_dist.data import View, from_arrays
from tmlc_dist.errors import DataError

A = np.arange(12, dtype=np.float32).reshape(4, 3)
B = -np.arange(8, dtype=np.float32).reshape(4, 2)
BOTH = np.hstack([A, B])
MODEL = (View("a", 3, ("p", "q", "r")), View("b", 2, ("s", "t")))
FRAME = pd.DataFrame(BOTH, columns=list("pqrst"))


@pytest.mark.parametrize(
    "x",
    [
        {"b": B, "a": A, "more": B},
        [A, sparse.coo_matrix(B)],
        (A.tolist(), B.astype(int)),
        BOTH,
        BOTH.tolist(),
        list(BOTH),
        sparse.csr_array(BOTH),
        FRAME[list("tsrqp")].assign(label=1, extra=2),
        FRAME.astype("Float64"),
        {"b": FRAME[["t", "s"]], "a": FRAME[["r", "p", "q"]].rename(columns=str.upper)},
        [FRAME[["s", "t"]], FRAME[["p", "q", "r"]]],
    ],
)
def test_every_form_of_the_same_rows_aligns_to_a_model(x, read):
    assert_array_equal(np.hstack(read(from_arrays(x).align_to(MODEL))), BOTH)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({"a": A}, "lacks the model's views 'b'"),
        ({"a": A, "c": B}, "lacks the model's views 'b'"),
        ([B, A], "view 'a' has 2 features, but the model is expecting 3"),
        (A, "X has 3 features, but TMLCClassifier is expecting 5"),
        (FRAME[["p", "q", "s"]], "columns: 'r', 't'"),
        ({"a": FRAME[["p", "q", "s"]], "b": B}, "view 'a' lacks 1 of the model's columns: 'r'"),
    ],
)
def test_missing_views_and_columns_are_listed(x, message):
    with pytest.raises(DataError, match=message):
        from_arrays(x).align_to(MODEL)


def test_named_views_match_an_unnamed_model_only_if_their_widths_fix_the_order():
    assert from_arrays({"a": A, "b": B}).align_to(from_arrays([A, B]).schema).n_rows == 4
    with pytest.raises(DataError, match="lacks the model's views"):
        from_arrays({"a": A, "b": A}).align_to(from_arrays([A, A]).schema)


def test_float32_is_not_copied():
    (batch,) = from_arrays(BOTH, view_sizes=[3, 2]).iter_batches()
    assert [view.shape[1] for view in batch.views] == [3, 2]
    assert all(np.shares_memory(view, BOTH) for view in batch.views)


def test_frames_are_joined_by_their_indexes(read):
    a, b = pd.DataFrame(A, list("wxyz")), pd.DataFrame(B[:3], list("zwv"))
    source = from_arrays([a, b], pd.Series([1, 2, 3, 4, 5], list("vwxyz")))
    assert (source.get_ids().tolist(), source.get_labels().tolist()) == (list("wxyzv"), [2, 3, 4, 5, 1])
    assert_array_equal(read(source)[1][:, 0], [-2, np.nan, np.nan, 0, -4])


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (A[0], None, "Reshape your data"),
        (A[:0], None, r"0 sample\(s\)"),
        (A[:, :0], None, r"0 feature\(s\) \(shape=\(4, 0\)\) while a minimum of 1 is required"),
        ({}, None, "no view"),
        (A * 1j, None, "Complex data not supported"),
        ([[1, 2], [3]], None, "inhomogeneous"),
        ([[1, 2], [3, "x"]], None, "could not convert.*need a data frame"),
        ([A, B[:3]], None, "inconsistent numbers of samples"),
        (A, [0, 1], "inconsistent numbers of samples"),
        (A, None, "requires y to be passed"),
        (A, [0, 1, np.nan, 1], "row 2 has no label"),
        (A, ["a", np.nan, "b", "b"], "row 1 has no label"),
        (A, [0.5, 1, 2, 3], "Unknown label type: continuous"),
        (A, np.array([1, "1", 2, 2], object), "all integers or all text"),
        (A, np.eye(4), "1d array"),
        ([FRAME, FRAME[::-1]], [0, 1, 0, 1], "different indexes"),
        (FRAME[::-1], pd.Series([0, 1, 0, 1]), "another order"),
        (FRAME.set_axis(list("wxyz")), pd.Series([0, 1, 0, 1], list("WXYZ")), "Use the same ids"),
        ([FRAME.assign(id=list("wxyz")), FRAME.assign(id=list("zyxw"))], pd.Series([0, 1, 0, 1]), "different indexes"),
        (np.zeros((10_001, 1)), np.arange(10_001), "limit is 10,000"),
    ],
)
def test_invalid_input_raises_data_error(x, y, message):
    with pytest.raises(DataError, match=message):
        from_arrays(x, y).get_labels()


FIRST = FRAME.assign(patient_id=list("wxyz"), outcome=[1, 2, 3, 4])
LABELS = FIRST[["patient_id", "outcome"]]


@pytest.mark.parametrize(
    ("first", "y"),
    [
        (FIRST, FIRST.outcome),
        (FIRST.rename(columns={"outcome": "target"}), None),
        (FIRST.drop(columns="outcome"), LABELS[::-1]),
        (FIRST.drop(columns="outcome"), LABELS.set_index("patient_id")[::-1]),
    ],
)
def test_id_and_label_columns_align_frames_and_are_not_features(read, first, y):
    source = from_arrays([first, FRAME[::-1].reset_index(drop=True).assign(patient_id=list("zyxw"))], y)
    assert source.get_labels().tolist() == [1, 2, 3, 4]
    assert_array_equal(read(source), [BOTH, BOTH])


def test_view_sizes_must_sum_to_the_width():
    with pytest.raises(DataError, match=r"5 features, but view_sizes is \[3, 3\]"):
        from_arrays(BOTH, view_sizes=[3, 3])


def test_a_column_of_labels_warns_as_scikit_learn_does():
    with pytest.warns(DataConversionWarning):
        assert from_arrays(A, [[0], [1], [0], [1]]).get_labels().tolist() == [0, 1, 0, 1]


def test_a_view_is_not_replaced_by_another_with_the_same_feature_names():
    schema = from_arrays({"a": FRAME, "b": FRAME}).schema
    with pytest.raises(DataError, match="lacks the model's views 'b'"):
        from_arrays({"a": FRAME, "c": A}).align_to(schema)
