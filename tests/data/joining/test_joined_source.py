import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tmlc_dist.data import describe_source, load_views, open_source
from tmlc_dist.errors import DataError

NAN = np.nan
RNA = "id,g1,g2\nb,1.5,2\na,3.5,4\nc,5.5,6\n"


def test_tables_of_different_samples_are_joined_by_id(write, tmp_path):
    write("rna.csv", RNA)
    write("protein.tsv", "p1\tSample_ID\n9.5\td\n8.5\ta\n7.5\tb\n")
    write("labels.csv", "patient,diagnosis\na,x\nb,y\nc,x\nd,z\ne,z\n")
    write("README.txt", "About these files")
    data = load_views(tmp_path)
    assert (data.ids.tolist(), data.labels.tolist()) == (["d", "a", "b", "c"], ["z", "x", "y", "x"])
    assert_array_equal(data.views["rna"], [[NAN, NAN], [3.5, 4], [1.5, 2], [5.5, 6]])
    assert_array_equal(data.views["protein"], [[9.5], [8.5], [7.5], [NAN]])
    report = describe_source(open_source(tmp_path))
    assert "rna.csv lacks 1 of the samples" in report and "1 ids belong to no sample" in report and "README" in report


@settings(derandomize=True, max_examples=25, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.integers(1, 30), unique=True), min_size=2, max_size=3), st.booleans(), st.data())
def test_a_join_equals_pandas_outer_join(write, read, small_batches, tables, in_order, data):
    frames = [
        pd.DataFrame({f"f{i}": np.array([0, *ids]) + i / 4}, [f"s{k}" for k in [0, *ids]])
        for i, ids in enumerate(map(sorted, tables) if in_order else tables)
    ]
    paths = [write(f"v{i}.csv", frame.to_csv(index_label="id")) for i, frame in enumerate(frames)]
    source = pickle.loads(pickle.dumps(open_source(paths)))
    expected = pd.concat(frames, axis=1, sort=False)
    start = data.draw(st.integers(0, len(expected) - 1))
    assert source.get_ids().tolist() == expected.index.tolist()
    assert_array_equal(np.hstack(read(source, start)), expected.to_numpy()[start:])


@pytest.mark.parametrize("labels", ["x\ny\nx\n", "Label\nx\ny\nx\n", "diagnosis\nx\ny\nx\n", "a,y\nc,x\nb,x\n"])
def test_label_file_layouts(write, labels):
    data = load_views(
        [write("rna.csv", RNA), write("b.csv", "id,h\nb,1\na,2\nc,3\n")], label_file=write("y.txt", labels)
    )
    assert data.labels.tolist() == ["x", "y", "x"]


@pytest.mark.parametrize("header", ["", "0,1,0\n", "f1,f2,outcome\n"])
def test_a_last_column_that_every_table_repeats_is_the_label(write, header, read):
    paths = [write(f"{name}.csv", f"{header}{x},2,0\n3.5,{x},1\n5.5,6,1\n") for name, x in (("a", 0.5), ("b", 1.5))]
    source = open_source(paths)
    assert [view.width for view in source.schema] == [2, 2] and source.get_labels().tolist() == [0, 1, 1]
    assert "so it is the label" in describe_source(source)
    one_row = [write(f"new/{name}.csv", f"{header}{x},2.5,1\n") for name, x in (("b", 1.5), ("a", 0.5))]
    assert np.hstack(read(open_source(one_row, schema=source.schema))).tolist() == [[0.5, 2.5, 1.5, 2.5]]


def test_the_labels_column_is_not_a_feature_in_any_table(write):
    rna = write("rna.csv", "id,stage,g1\na,1,0.5\nb,2,1.5\n")
    data = load_views([rna, write("ecg.csv", "id,e1\na,2.5\nb,3.5\n"), write("labels.csv", "id,stage\nb,2\na,1\n")])
    assert data.features == {"rna": ("g1",), "ecg": ("e1",)}


@pytest.mark.parametrize("name", ["donor", "donor_id", ""])
def test_a_numeric_id_under_any_name_is_not_a_feature(write, name):
    paths = [write("a.csv", f"{name},f\n17,0.5\n42,1.5\n8,2.5\n"), write("b.csv", f"{name},g\n8,5.5\n17,3.5\n42,4.5\n")]
    assert load_views(paths).views["b"].tolist() == [[3.5], [4.5], [5.5]]


def test_an_empty_row_among_tables_aligned_by_position_is_an_absent_view(write):
    data = load_views([write("a.csv", "f,g\n1.5,2\n,\n5.5,6\n"), write("b.csv", "h,i\n,\n3.5,4\n7.5,8\n")])
    assert_array_equal(np.hstack(list(data.views.values()))[:, ::2], [[1.5, NAN], [NAN, 3.5], [5.5, 7.5]])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (RNA, "id,p\nx,1\ny,2\n", "no id in common"),
        (RNA, "id,p\na,1\na,2\n", "b.csv, line 3 has the duplicate id 'a'"),
        (RNA, "p\n1.5\n2.5\n", "a.csv has 3, .*b.csv has 2.*--id"),
        (",f\n0,1.5\n1,2.5\n2,3.5\n", ",g\n0,1.5\n1,2.5\n", "differ in their number of rows"),
        ("f,label\n1,x\n2,y\n", "g,label\n1,x\n2,z\n", "b.csv, line 3 has the label 'z', but another table has 'y'"),
    ],
)
def test_unjoinable_tables_raise_data_error(write, first, second, message):
    with pytest.raises(DataError, match=message):
        load_views([write("a.csv", first), write("b.csv", second)])


def test_a_directory_split_by_file_names_with_feature_name_files(write, tmp_path, read):
    for view in "12":
        write(f"{view}_tr.csv", f"{view}.5,2.5\n3.5,4.5\n")
        write(f"{view}_te.csv", f"5.5,{view}.25\n")
        write(f"{view}_featname.csv", f"a{view}\nb{view}\n")
    write("labels_tr.csv", "0.000000000000000000e+00\n1.000000000000000000e+00\n")
    write("labels_te.csv", "1.000000000000000000e+00\n")
    data = load_views(tmp_path)
    assert data.features == {"1": ("a1", "b1"), "2": ("a2", "b2")}
    assert (data.labels.tolist(), data.test_rows.tolist()) == ([0, 1, 1], [False, False, True])
    new = open_source([tmp_path / "2_te.csv", tmp_path / "1_te.csv"], schema=open_source(tmp_path).schema)
    assert np.hstack(read(new)).tolist() == [[5.5, 1.25, 5.5, 2.25]]
    write("3.csv", "1,2\n")
    with pytest.raises(DataError, match="neither train nor test"):
        open_source(tmp_path)
    assert load_views(tmp_path, ignore="3.csv").ignored == ("3.csv",)


def test_shards_of_one_table_are_rows_and_not_views(write, tmp_path):
    write("part-0.csv", "a_1,a_2,label\n1,2,7\n")
    write("part-1.csv", "a_2,a_1,label\n4,3,x\n")
    data = load_views(tmp_path)
    assert (data.views["a"].tolist(), data.labels.tolist()) == ([[1, 2], [3, 4]], ["7", "x"])


def test_samples_in_columns(write, tmp_path):
    write("rna.csv", "gene,s1,s2,s3\nTP53,1,2,3\nEGFR,4,5,6\n")
    write("protein.csv", ",s3,s1\nP1,7,8\nP2,9,10\n")
    write("labels.csv", "id,label\ns1,x\ns2,y\ns3,x\n")
    with pytest.raises(DataError, match="--samples columns"):
        load_views(tmp_path)
    data = load_views(tmp_path, samples="columns")
    assert data.features["rna"] == ("TP53", "EGFR") and data.ids.tolist() == ["s3", "s1", "s2"]
    assert data.views["rna"].tolist() == [[3, 6], [1, 4], [2, 5]]


def test_view_files_under_other_names_are_matched_by_their_features(write, read):
    trained = open_source([write("rna.csv", RNA), write("ecg.csv", "id,e1\nb,7.5\na,8.5\nc,9.5\n")])
    new = [write("x.csv", "id,e1\nq,1\n"), write("z.csv", "g2,g1,id\n3,2,q\n")]
    assert np.hstack(read(open_source(new, schema=trained.schema))).tolist() == [[2, 3, 1]]
    with pytest.raises(DataError, match=r"views 'ecg'.*--absent"):
        open_source(new[1], schema=trained.schema)


def test_a_copy_of_the_labels_in_every_table_is_not_a_feature(write):
    paths = [write(f"{name}.csv", f"1,{x},2\n0,3.5,{x}\n1,5.5,6\n") for name, x in (("a", 0.5), ("b", 1.5))]
    assert load_views(paths).labels.tolist() == [1, 0, 1]
    data = load_views([*paths, write("labels.csv", "cat\ndog\ncat\n")])
    assert data.labels.tolist() == ["cat", "dog", "cat"] and data.views["a"].shape == (3, 2)


def test_files_as_pandas_writes_them_by_default(write, tmp_path):
    a, b = pd.DataFrame([[0.5, 1], [2.5, 3], [4.5, 5]]), pd.DataFrame([6.5, 7.5, 8.5])
    for name, table in (("a", a), ("b", b), ("y", pd.Series([2, 1, 2]))):
        table.to_csv(tmp_path / f"{name}.csv")
    write("c.txt", "   1.5   -2.0 \n -10.5  300.0\n   0.0    4.0\n")
    data = load_views(tmp_path)
    assert np.hstack(list(data.views.values()))[1].tolist() == [2.5, 3, 7.5, -10.5, 300]
    assert data.labels.tolist() == [2, 1, 2]
