import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from tmlc_dist.data import View, describe_source, from_arrays, load_views, open_source, write_parquet
from tmlc_dist.errors import DataError

A = np.arange(60, dtype=np.float32).reshape(20, 3)
B = -np.arange(40, dtype=np.float32).reshape(20, 2)
Y = np.arange(20) % 3


@pytest.fixture
def save_parquet(tmp_path):
    def save_parquet(name="data.parquet", rows=slice(None), row_group_size=None, **columns):
        columns = {"label": Y, "a": A.tolist(), "b": B.tolist()} | columns
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        table = pa.table({name: column[rows] for name, column in columns.items() if column is not None})
        pq.write_table(table, path, row_group_size=row_group_size)
        return path

    return save_parquet


@pytest.mark.parametrize(
    "dtype", [pa.list_(pa.float32()), pa.large_list(pa.float64()), pa.list_(pa.float32(), 3), pa.list_(pa.int16())]
)
def test_every_list_type_is_a_matrix_and_null_is_an_absent_view(save_parquet, dtype):
    rows = [None, *A[1:].astype(int).tolist()]
    rows[7], rows[5][1] = None, None
    expected = A.copy()
    expected[[0, 7]] = expected[5, 1] = np.nan
    assert_array_equal(load_views(save_parquet(a=pa.array(rows, dtype))).views["a"], expected)


def test_tensor_columns_of_arrow_and_ray(save_parquet):
    from ray.data.extensions import ArrowTensorArray

    path = save_parquet(
        a=ArrowTensorArray.from_numpy(A.reshape(20, 3, 1)), b=pa.FixedShapeTensorArray.from_numpy_ndarray(B)
    )
    data = load_views(path)
    assert_array_equal(data.views["a"], A)
    assert_array_equal(data.views["b"], B)
    code = (
        "import sys; from tmlc_dist.data import open_source;"
        "print(sum(batch.views[0].sum() for batch in open_source(sys.argv[1]).iter_batches()),"
        "{'ray', 'torch', 'pandas', 'scipy', 'h5py', 'pooch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).split() == ["1770.0", "set()"]
    ragged = ArrowTensorArray.from_numpy([np.ones(3 + (row == 4)) for row in range(20)])
    with pytest.raises(DataError, match="row 4: view 'a' is ragged"):
        load_views(save_parquet(a=ragged))


@pytest.mark.parametrize(
    ("row", "value", "message"),
    [(13, [1.0], "is ragged"), (0, [1.0], "is ragged"), (2, [], "is ragged"), (13, [1, np.inf, 1], "is infinite")],
)
def test_bad_row_is_named_with_its_file_and_view(save_parquet, small_batches, row, value, message):
    rows = A.tolist()
    rows[row] = value
    with pytest.raises(DataError, match=f"data.parquet, row {row}: view 'a'.* {message}"):
        load_views(save_parquet(a=rows))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [["x"]] * 20}, "view 'a' is not numeric"),
        ({"a": [[1e300]] * 20}, "too large for float32"),
        ({"a": pa.nulls(20, pa.list_(pa.float32()))}, "no values in any row"),
        ({"label": np.linspace(0, 1, 20)}, "continuous"),
        ({"id": [*range(19), 4]}, "row 19 has the duplicate id 4, first seen at .*row 4"),
        ({"split": ["train"] * 19 + ["tset"]}, "row 19: column 'split' holds 'tset'"),
        ({"a": None, "b": None}, "has no view"),
    ],
)
def test_errors(save_parquet, columns, message):
    with pytest.raises(DataError, match=message):
        load_views(save_parquet(**columns))


def test_labels_are_required_only_when_requested(save_parquet):
    source = open_source(save_parquet(label=None))
    assert source.n_rows == 20 and "Labels: none" in describe_source(source)
    with pytest.raises(DataError, match=r"no label column.*--label"):
        source.get_labels()


def test_any_range_of_a_directory_after_pickling(save_parquet, tmp_path, read, small_batches, monkeypatch):
    for name, rows in (("part-10", slice(13, 20)), ("part-2", slice(13)), ("part-3", slice(0))):
        save_parquet(f"set/{name}.parquet", rows, row_group_size=6)
    (tmp_path / "set/_SUCCESS").touch()
    monkeypatch.chdir(tmp_path)
    source = pickle.loads(pickle.dumps(open_source("set")))
    monkeypatch.chdir("/")
    assert source.get_boundaries() == [0, 6, 12, 13, 19, 20]
    assert_array_equal(source.get_labels(), Y)
    for start, stop in ((0, 20), (5, 7), (6, 12), (11, 19), (19, 20)):
        assert_array_equal(read(source, start, stop)[0], A[start:stop])


def test_shards_must_have_the_same_views(save_parquet, tmp_path):
    save_parquet("set/part-0.parquet")
    save_parquet("set/part-1.parquet", b=None)
    with pytest.raises(DataError, match="differ in the columns 'b'"):
        open_source(tmp_path / "set")


def test_hive_partitions_supply_labels_and_the_split(save_parquet, tmp_path):
    save_parquet("set/split=train/label=007/0.parquet", slice(12), label=None)
    save_parquet("set/split=test/label=a%20b/0.parquet", slice(12, 20), label=None)
    data = load_views(tmp_path / "set")
    assert data.labels.tolist() == ["a b"] * 8 + ["007"] * 12
    assert data.test_rows.tolist() == [True] * 8 + [False] * 12


def test_files_named_train_and_test_are_a_split(save_parquet, tmp_path):
    save_parquet("set/train-00000-of-00001.parquet", slice(15))
    save_parquet("set/test-00000-of-00001.parquet", slice(15, 20))
    data = load_views(tmp_path / "set")
    assert_array_equal(data.views["a"], A)
    assert_array_equal(data.test_rows, np.arange(20) >= 15)


def test_one_parquet_file_per_view_is_joined_by_id(save_parquet, tmp_path):
    save_parquet("set/image.parquet", id=np.arange(100, 120), a=None, b=None, embedding=A.tolist())
    save_parquet(
        "set/text.parquet", slice(None, None, -1), id=np.arange(100, 120), a=None, b=None, embedding=B.tolist()
    )
    data = load_views(tmp_path / "set")
    assert list(data.views) == ["image", "text"]
    assert_array_equal(data.views["text"], B)


def test_other_columns_are_reported_and_never_features(tmp_path):
    frame = pd.DataFrame({"rna_a": A[:, 0], "rna_b": A[:, 1], "ecg_1": B[:, 0], "ecg_2": B[:, 1], "label": Y})
    frame.assign(fold=Y, batch_id=Y).set_axis([5, 3] * 10).to_parquet(tmp_path / "wide.parquet")
    data = load_views(tmp_path / "wide.parquet")
    assert data.features == {"rna": ("rna_a", "rna_b"), "ecg": ("ecg_1", "ecg_2")}
    assert set(data.ignored) == {"fold", "batch_id", "__index_level_0__"}
    assert_array_equal(load_views(frame).views["ecg"], B)


def test_view_that_is_null_throughout_takes_the_models_width(save_parquet, read):
    for absent in (pa.nulls(20, pa.list_(pa.float32())), pa.nulls(20)):
        b, a = read(open_source(save_parquet(b=absent, tags=[["x"]] * 20), schema=(View("b", 2), View("a", 3))))
        assert np.isnan(b).all()
        assert_array_equal(a, A)


def test_write_parquet_round_trip(tmp_path, read, small_batches):
    a = pd.DataFrame(A.copy(), columns=["x", "y", "é"])
    a.iloc[3] = a.iloc[4, 0] = np.nan
    source = from_arrays({"a": a, "b": B * np.nan}, ["007", "NA"] * 10, ids=[f"s{i}" for i in range(20)])
    source.get_test_mask = lambda: Y == 0
    write_parquet(source, tmp_path / "out.parquet")
    reopened = open_source(tmp_path / "out.parquet")
    assert reopened.schema == source.schema
    for method in ("get_labels", "get_ids", "get_test_mask"):
        assert_array_equal(getattr(reopened, method)(), getattr(source, method)())
    assert_array_equal(np.hstack(read(reopened)), np.hstack(read(source)))
    assert pq.read_table(tmp_path / "out.parquet")["a"].null_count == 1


def test_failed_conversion_leaves_no_file(tmp_path, small_batches):
    with pytest.raises(DataError, match="row 19"):
        write_parquet(from_arrays(np.where(A == 59, np.inf, A), Y), tmp_path / "out.parquet")
    assert not list(tmp_path.iterdir())


def test_s3_round_trip(monkeypatch, read):
    from moto.server import ThreadedMotoServer

    from tmlc_dist.support import storage

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        settings = {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "EC2_METADATA_DISABLED": "true"}
        for name, value in settings.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        query = f"?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{server.get_host_and_port()[1]}"
        write_parquet(from_arrays([A, B], Y), f"s3://bucket/set/part-0.parquet{query}&allow_bucket_creation=true")
        storage.write_bytes(f"s3://bucket/wide.csv{query}", b"a_1,a_2,label\n1,2,x\n3,4,y\n")
        assert_array_equal(read(pickle.loads(pickle.dumps(open_source(f"s3://bucket/set{query}"))))[1], B)
        assert load_views(f"s3://bucket/wide.csv{query}").views["a"].tolist() == [[1, 2], [3, 4]]
    finally:
        server.stop()
