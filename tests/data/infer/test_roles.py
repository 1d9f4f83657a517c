"""Inference of splits, ids and label copies in files as other tools write them."""

import csv

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from scipy.io import savemat

from tmlc_dist.data import ReadOptions, describe_source, load_views, open_source
from tmlc_dist.data.names import split_part_name
from tmlc_dist.errors import DataError

ROW_COUNT = 24
A, B = np.arange(ROW_COUNT * 4).reshape(ROW_COUNT, 4) + 0.5, -np.arange(ROW_COUNT * 2).reshape(ROW_COUNT, 2) - 0.25
Y = np.arange(ROW_COUNT) % 3
TEST_MASK = np.arange(ROW_COUNT) >= 18
TRAIN_ROWS, TEST_ROWS = np.flatnonzero(~TEST_MASK), np.flatnonzero(TEST_MASK)
ORDER = np.random.default_rng(0).permutation(ROW_COUNT)
IDS = 1000 + 7 * ORDER
RNA, ECG = pd.DataFrame(A, columns=list("pqrs")), pd.DataFrame(B, columns=list("tu"))
VARIABLES = {"x1": A, "x2": B, "gt": Y}


def make_list_table(**columns):
    return pa.table({"a": A.tolist(), "b": B.tolist(), "label": Y} | columns)


@pytest.fixture
def write_files(tmp_path):
    def write_all(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                path.write_text(content)
            elif isinstance(content, dict):
                savemat(path, content) if name.endswith(".mat") else np.savez(path, **content)
            elif isinstance(content, np.ndarray):
                np.save(path, content)
            else:
                pq.write_table(pa.table(content), path)
        return tmp_path

    return write_all


def assert_expected_data(data, test=None):
    assert_array_equal(np.hstack(list(data.views.values())), np.hstack([A, B]))
    assert data.labels.tolist() == Y.tolist()
    assert_array_equal(data.test_rows, test)


def split_arrays(pattern, arrays):
    parts = (("train", TRAIN_ROWS), ("test", TEST_ROWS))
    return {pattern.format(key, part, part.title()): arrays[key][rows] for key in arrays for part, rows in parts}


SPLIT_LAYOUTS = {
    "indices from 1": {
        "d.mat": VARIABLES | {"train_idx": TRAIN_ROWS + 1.0, "test_idx": TEST_ROWS + 1.0, "test_samples": 6}
    },
    "indices from 0 in MATLAB": {"d.mat": VARIABLES | {"train": TRAIN_ROWS, "test": TEST_ROWS}},
    "no test indices": {"d.mat": VARIABLES | {"trainInd": TRAIN_ROWS[:9] + 1, "valInd": TRAIN_ROWS[9:] + 1}},
    "test indices only": {"d.npz": VARIABLES | {"idx_test": TEST_ROWS}},
    "masks": {"d.npz": VARIABLES | {"train_mask": ~TEST_MASK, "test_mask": TEST_MASK}},
    "a flag": {"d.mat": VARIABLES | {"isTrain": ~TEST_MASK}},
    "ids": {"d.npz": VARIABLES | {"ids": IDS, "test_ids": IDS[TEST_ROWS]}},
    "camel-case variable names": {"d.mat": split_arrays("{2}{0}", {"Data1": A, "Data2": B, "Label": Y})},
    "only the test part named": {
        "d.mat": {
            key + affix: rows[part]
            for key, rows in VARIABLES.items()
            for affix, part in (("", TRAIN_ROWS), ("_test", TEST_ROWS))
        }
    },
    "npy parts": split_arrays("{0}_{1}.npy", VARIABLES),
    "npy indices": {
        f"{key}.npy": array for key, array in (VARIABLES | {"train_idx": TRAIN_ROWS, "test_idx": TEST_ROWS}).items()
    },
    "file names": {
        "trainSet.parquet": make_list_table().take(TRAIN_ROWS),
        "testSet.parquet": make_list_table().take(TEST_ROWS),
    },
    "column train": {"d.parquet": make_list_table(train=~TEST_MASK)},
    "column of doubles": {"d.parquet": make_list_table(is_test=TEST_MASK * 1.0)},
    "column usage": {"d.parquet": make_list_table(Usage=np.where(TEST_MASK, "Holdout", "Training"))},
    "column holdout": {"d.parquet": make_list_table(holdout=TEST_MASK * 1)},
    "any name in a file of labels": {
        "a.csv": RNA.to_csv(index=False),
        "b.csv": ECG.to_csv(index=False),
        "labels.csv": pd.DataFrame({"cohort": np.where(TEST_MASK, "test", "train"), "kind": Y}).to_csv(index=False),
    },
    "Spark's CSV": {"split=test/part-1.csv": "a_0,a_1,a_2,a_3,b_0,b_1,label\n", "_SUCCESS": ""}
    | {
        f"split={part}/part-0.csv": pd.concat(
            [pd.DataFrame(A).add_prefix("a_"), pd.DataFrame(B).add_prefix("b_")], axis=1
        )
        .assign(label=Y)
        .iloc[rows]
        .to_csv(index=False)
        for part, rows in (("train", TRAIN_ROWS), ("test", TEST_ROWS))
    },
}


@pytest.mark.parametrize("layout", SPLIT_LAYOUTS)
def test_predefined_split_is_kept(write_files, layout):
    assert_expected_data(load_views(write_files(SPLIT_LAYOUTS[layout])), TEST_MASK)


def test_train_and_test_directories_passed_separately_define_the_split(write_files):
    root = (
        write_files(
            {
                "test/train/0.parquet": make_list_table().take(TRAIN_ROWS),
                "test/test/0.parquet": make_list_table().take(TEST_ROWS),
            }
        )
        / "test"
    )
    assert_expected_data(load_views([root / "test", root / "train"]), TEST_MASK)


@pytest.mark.parametrize("name", ["testosterone", "pretest", "TESTS", "trees", "trainer", "values"])
def test_name_containing_a_part_name_is_not_split(name):
    assert split_part_name(name) == (name, None)


@pytest.mark.parametrize(
    "files",
    [
        {
            "d.mat": VARIABLES
            | {"trainIdx": np.stack([TRAIN_ROWS, TRAIN_ROWS]), "testIdx": np.stack([TEST_ROWS, TEST_ROWS])}
        },
        {"d.parquet": make_list_table(split=TEST_MASK * 1)},
    ],
)
def test_unused_split_is_reported(write_files, files):
    assert_expected_data(load_views(write_files(files)))
    assert "is not used" in describe_source(open_source(write_files(files)), brief=True)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"d.mat": VARIABLES | {"train_idx": TRAIN_ROWS, "test_idx": TEST_ROWS - 1}}, "row 17 is both"),
        ({"a.csv": "id,p,label\n0999,1,x\n1000,2,y\n", "b.csv": "id,q\n999,1\n1000,2\n"}, "'0999', and .* '999'"),
        ({"d.mat": VARIABLES | {"test_idx": TEST_ROWS + 2}}, "'test_idx' lists '25'"),
    ],
)
def test_inconsistent_split_or_ids_raise(write_files, files, message):
    with pytest.raises(DataError, match=message):
        load_views(write_files(files))


def make_keyed_files(name, first, index):
    def to_csv(frame):
        columns = [name, *frame.columns.drop(name)] if first else list(frame)
        return frame[columns].reset_index(drop=True).to_csv(index=index)

    return {"a.csv": to_csv(RNA.assign(label=Y, **{name: IDS})), "b.csv": to_csv(ECG.assign(**{name: IDS}).iloc[ORDER])}


def format_r_table(frame):
    return frame.set_axis([f"s {i}" for i in frame.index]).to_csv(
        sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC
    )


EQUIVALENT_LAYOUTS = {
    "an id after row numbers": make_keyed_files("donor", first=True, index=True),
    "an id in the last column": make_keyed_files("eid", first=False, index=False),
    "an id in camel case": make_keyed_files("DonorID", first=False, index=True),
    "row numbers twice": {"a.csv": RNA.assign(label=Y).rename_axis("X").reset_index().to_csv(), "b.csv": ECG.to_csv()},
    "pandas' index": {"a.parquet": RNA.assign(label=Y).set_axis(IDS), "b.parquet": ECG.set_axis(IDS).iloc[ORDER]},
    "an index repeated by concat": {"a.parquet": RNA.assign(label=Y).set_axis(Y), "b.parquet": ECG.set_axis(Y)},
    "a named range": {
        "a.parquet": RNA.assign(label=Y).rename_axis("id"),
        "b.parquet": ECG.rename_axis("id").iloc[ORDER],
    },
    "R's write.table": {"a.txt": format_r_table(RNA.assign(label=Y)), "b.txt": format_r_table(ECG.iloc[ORDER])},
    "a directory per view": {
        "image/part-0.parquet": pa.table(
            {"id": IDS[TRAIN_ROWS], "embedding": A[TRAIN_ROWS].tolist(), "label": Y[TRAIN_ROWS]}
        ),
        "image/part-1.parquet": pa.table(
            {"id": IDS[TEST_ROWS], "embedding": A[TEST_ROWS].tolist(), "label": Y[TEST_ROWS]}
        ),
        "text/part-0.parquet": pa.table({"id": IDS, "embedding": B.tolist()}).take(ORDER),
    },
    "measurements with reserved names": {
        "a.csv": RNA.set_axis(["y", "index", "fold", "s"], axis=1).to_csv(index=False),
        "b.csv": ECG.assign(label=Y).to_csv(index=False),
    },
    "a matrix named index": {"d.mat": {"colour": A, "veg_index": B, "gt": Y, "index": np.ones((ROW_COUNT, 2))}},
    "recoded labels": {
        "a.csv": RNA.assign(label=Y, label_code=2 - Y, label_0=Y == 0).to_csv(index=False),
        "b.csv": ECG.to_csv(index=False),
    },
    "labels under another name in another table": {
        "a.csv": RNA.assign(id=IDS, label=Y).to_csv(index=False),
        "b.csv": ECG.assign(diagnosis=7 - Y, id=IDS).iloc[ORDER, [3, 0, 2, 1]].to_csv(index=False),
    },
    "ids under two names": {
        "a.csv": RNA.assign(label=Y).set_axis(IDS).to_csv(index_label="eid"),
        "b.csv": ECG.set_axis(IDS).iloc[ORDER].to_csv(index_label="donor"),
    },
    "recoded labels inside a matrix": {"d.mat": VARIABLES | {"x1": np.c_[A, Y + 1]}},
    "training and validation variables": {
        "d.mat": {
            key + affix: x[part]
            for key, x in VARIABLES.items()
            for affix, part in (("_train", TRAIN_ROWS), ("_val", TEST_ROWS))
        }
    },
    "lists that are no views": {
        "d.parquet": make_list_table(label_onehot=np.eye(3)[Y].tolist(), input_ids=[[5, 7]] * ROW_COUNT)
    },
    "Spark's vectors": {
        "d.parquet": make_list_table(
            b=[{"type": 1, "size": None, "indices": None, "values": row} for row in B.tolist()]
        )
    },
    "one-hot under any name": {"d.mat": VARIABLES | {"Ymat": np.eye(3)[2 - Y]}},
    "one-hot alone": {"d.mat": {"x1": A, "x2": B, "L": np.eye(3)[Y]}},
    "labels inside a matrix": {"d.mat": VARIABLES | {"x1": np.c_[A, Y], "x2": np.c_[Y, B]}},
}


@pytest.mark.parametrize("layout", EQUIVALENT_LAYOUTS | SPLIT_LAYOUTS)
def test_written_spec_reads_the_same_data(write_files, tmp_path_factory, layout):
    root, spec = (
        write_files((EQUIVALENT_LAYOUTS | SPLIT_LAYOUTS)[layout]),
        tmp_path_factory.mktemp("spec") / "data.yaml",
    )
    first = open_source(root)
    spec.write_text(first.spec)
    assert_expected_data(load_views(spec), TEST_MASK if layout in SPLIT_LAYOUTS else None)
    reopened = open_source(spec)
    assert reopened.schema == first.schema and reopened.get_ids().tolist() == first.get_ids().tolist()


@pytest.mark.parametrize("layout", EQUIVALENT_LAYOUTS)
def test_rows_are_aligned_and_role_columns_are_excluded(write_files, read, layout):
    root = write_files(EQUIVALENT_LAYOUTS[layout])
    assert_expected_data(load_views(root))
    assert_array_equal(np.hstack(read(open_source(root, schema=open_source(root).schema))), np.hstack([A, B]))


def test_feature_named_like_the_label_is_kept(write_files):
    root = write_files({"d.csv": RNA.assign(target=Y, target_size=np.arange(ROW_COUNT)).to_csv(index=False)})
    assert load_views(root, views="all=*").features["all"] == (*"pqrs", "target_size")


def test_prediction_rows_are_joined_like_training_rows(write_files, read):
    root = write_files(make_keyed_files("eid", first=False, index=False))
    schema = open_source(root).schema
    write_files({"a.csv": "p,q,r,s,eid\n1,1,1,1,7\n2,2,2,2,5\n", "b.csv": "t,u,eid\n2,2,5\n1,1,7\n"})
    assert np.hstack(read(open_source(root, schema=schema))).tolist() == [[1] * 6, [2] * 6]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_shuffled_index_beside_default_index_is_ambiguous(write_files, suffix):
    frames = {"a": RNA.assign(label=Y), "b": ECG.iloc[ORDER]}
    root = write_files(
        {f"{name}.{suffix}": frame.to_csv() if suffix == "csv" else frame for name, frame in frames.items()}
    )
    with pytest.raises(DataError, match=r"--id none.*--id index"):
        load_views(root)
    assert_expected_data(load_views(root, id="index"))
    assert_array_equal(load_views(root, id="none").views["b"], B[ORDER])


def test_last_position_skips_the_parquet_index(write_files):
    root = write_files({"d.parquet": RNA.assign(kind=Y).set_axis(IDS)})
    assert load_views(root, label=-1, views="all=*").labels.tolist() == Y.tolist()


def test_scalar_view_beside_list_columns_needs_no_flag_in_prediction(write_files, read):
    root = write_files({"d.parquet": make_list_table(t=B[:, 0], u=B[:, 1])})
    schema = open_source(root, ReadOptions(views=("a", "scalars=t,u"))).schema
    assert_array_equal(read(open_source(root, schema=schema))[1], B)


def test_pickled_variable_can_be_ignored(write_files):
    assert_expected_data(
        load_views(write_files({"d.npz": VARIABLES | {"names": np.array(["p"], object)}}), ignore="names")
    )


@pytest.mark.parametrize("options", [{"views": "a=p,qq"}, {"views": "a=*", "ignore": "qq"}])
def test_unknown_column_name_is_rejected(write_files, options):
    with pytest.raises(DataError, match="nothing named 'qq'"):
        load_views(write_files({"d.csv": RNA.assign(label=Y).to_csv(index=False)}), **options)


def test_feature_annotations_can_be_ignored(write_files):
    genes = RNA.rename(index=lambda i: f"s{i}").T.assign(symbol=list("abcd"), Length=900)
    data = load_views(
        write_files({"d.csv": genes.to_csv()}), samples="columns", views="a=*", ignore=["symbol", "length"]
    )
    assert_array_equal(data.views["a"], A)


def test_single_sample_npz_is_read_for_prediction(write_files, read):
    schema = open_source(write_files({"d.npz": VARIABLES})).schema
    root = write_files({"d.npz": {"x1": A[:1], "x2": B[:1]}})
    assert_array_equal(np.hstack(read(open_source(root, schema=schema))), np.hstack([A, B])[:1])
