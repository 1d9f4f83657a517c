"""Groups, row counters, class weights and continuous labels, inferred alike from files and data frames."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from tmlc_dist.config import Config
from tmlc_dist.data import ReadOptions, from_arrays, open_source
from tmlc_dist.data.splitting.splits import make_task
from tmlc_dist.errors import DataError

ROW_COUNT = 240
RNG = np.random.default_rng(0)
ROWS = RNG.permutation(ROW_COUNT)  # each row's index before shuffling, when the rows were sorted by class
ENTITIES, REPLICATES = np.divmod(ROWS, 4)
LABELS = np.digitize(ROWS, [160, 200])
FEATURES = pd.DataFrame(RNG.normal(size=(ROW_COUNT, 3)), columns=list("pqr"))


def format_ids(template):
    return [template.format(e=e, r=r, y=y, c="abcd"[r]) for e, r, y in zip(ENTITIES, REPLICATES, LABELS, strict=True)]


def get_features(source):
    return {column for view in source.schema for column in view.columns}


def assert_grouped_by_entity(source):
    assert_array_equal(pd.factorize(source.get_groups())[0], pd.factorize(ENTITIES)[0])


@pytest.fixture
def write_csv(write):
    return lambda **columns: write("t.csv", FEATURES.assign(label=LABELS, **columns).to_csv(index=False))


@pytest.fixture(params=["csv", "parquet", "frame"])
def open_with_columns(request, write_csv, tmp_path):
    def open_with_columns(**columns):
        if request.param == "parquet":
            FEATURES.assign(label=LABELS, **columns).to_parquet(tmp_path / "t.parquet")
            return open_source(tmp_path / "t.parquet")
        if request.param == "csv":
            return open_source(write_csv(**columns))
        return from_arrays(FEATURES.assign(**columns), LABELS)

    return open_with_columns


@pytest.mark.parametrize(
    "columns",
    [
        {"customer_id": format_ids("C{e}")},
        {"deviceID": ENTITIES * 7},
        {"store_id": RNG.integers(12, size=ROW_COUNT), "order_id": ROWS // 2, "card_id": ENTITIES},
        {"sample_id": format_ids("P{e}_rep{r}")},
        {"sample_id": format_ids("P{e}{c}")},
        {"sample_id": format_ids("run{r}-P{e}")},
        {"id": format_ids("TCGA-A1-{e}-0{r}A")},
        {"file": format_ids("M{e}_{r}.png")},
    ],
    ids=lambda columns: str(next(iter(columns.values()))[0]),
)
def test_repeated_id_or_id_part_is_the_group(open_with_columns, columns):
    source = open_with_columns(**columns)
    assert_grouped_by_entity(source)
    assert get_features(source) == set("pqr")


@pytest.mark.parametrize(
    "columns",
    [
        {"order_id": ROWS},
        {"site_id": ROWS % 2},
        {"diagnosis_id": LABELS},
        {"sample_id": [f"S_{row}" for row in ROWS]},
        {"sample_id": [f"class{label}_{row}" for label, row in zip(LABELS, ROWS, strict=True)]},
        {"sample_id": [f"plate{i // 12}_{i % 12}" for i in range(ROW_COUNT)]},
        {"id": [RNG.bytes(8).hex() for _ in ROWS]},
    ],
)
def test_ids_of_independent_rows_give_no_group(open_with_columns, columns):
    assert open_with_columns(**columns).get_groups() is None


@pytest.mark.parametrize("columns", [{"shop_id": ENTITIES}, {"id": format_ids("P{e}_rep{r}")}])
@pytest.mark.parametrize("suffix", ["csv", "npz"])
def test_inferred_group_is_saved_in_the_spec_and_can_be_disabled(write_csv, write, columns, suffix):
    path = write_csv(**columns).with_suffix(f".{suffix}")
    np.savez(path.with_suffix(".npz"), x=FEATURES, y=LABELS, **columns)
    source = open_source(path)
    assert_grouped_by_entity(source)
    assert_grouped_by_entity(open_source(write("data.yaml", source.spec)))
    options = ReadOptions(group=source.resolved_spec.get_role_column("group"))  # as `evaluate` passes it
    assert_array_equal(open_source(path, options, source.schema).get_groups(), source.get_groups())
    assert open_source(path, ReadOptions(group="none")).get_groups() is None


def test_unused_group_column_beside_vectors_is_the_group(tmp_path):
    pd.DataFrame({"x": FEATURES.to_numpy().tolist(), "label": LABELS, "group": ENTITIES}).to_parquet(
        tmp_path / "t.parquet"
    )
    assert_grouped_by_entity(open_source(tmp_path / "t.parquet"))


def test_frame_category_that_determines_the_class_is_the_group_and_a_feature():
    frame = FEATURES.assign(client=format_ids("C{e}"))
    source = from_arrays(frame, LABELS)
    assert_grouped_by_entity(source)
    assert "client" in get_features(source)
    assert_array_equal(from_arrays(frame, LABELS, groups=ROWS).get_groups(), ROWS)
    assert from_arrays(frame, RNG.permutation(LABELS)).get_groups() is None


@pytest.mark.parametrize("template", ["C{e}", "P{e}_rep{r}"])
def test_frame_index_gives_the_group(template):
    assert_grouped_by_entity(from_arrays(FEATURES.set_axis(format_ids(template)), LABELS))
    assert from_arrays(FEATURES.set_axis(ENTITIES), LABELS).get_groups() is None  # as after pd.concat


@pytest.mark.parametrize(
    "values",
    [
        ROWS,
        1000.0 + 10 * ROWS,
        np.sort(RNG.permutation(2 * ROW_COUNT)[:ROW_COUNT])[ROWS],
        ROWS - np.array([0, 160, 200])[LABELS],
        np.array([0.5, 2.0, 2.0])[LABELS],
        np.array([1, 4, 4])[LABELS],
        np.where(ROWS % 9, np.array([0.3, 0.1, 0.6])[LABELS], np.nan),
    ],
    ids=["counter", "stride", "subsampled", "restarting", "weight", "integer weight", "weight with gaps"],
)
def test_row_counter_or_class_weight_is_excluded(open_with_columns, values):
    source = open_with_columns(extra=values, s=FEATURES.p * 2)
    assert get_features(source) == set("pqrs") and "extra" in source.ignored


def test_markers_and_measurements_stay_features(open_with_columns):
    columns = {
        "binary": (LABELS == 1) * 1,
        "standardized": np.where(LABELS == 1, 2.2, -0.4),
        "level": 5 * LABELS + 1 + RNG.random(ROW_COUNT),
        "reads": 10**6 * LABELS + RNG.permutation(10**5)[:ROW_COUNT],
        "age": RNG.integers(20, 90, ROW_COUNT),
        "constant": np.full(ROW_COUNT, 1.5),
    }
    assert get_features(open_with_columns(**columns)) == {*"pqr", *columns}


def test_rank_features_are_not_row_counters(open_with_columns):
    ranks = {f"rank{i}": RNG.permutation(ROW_COUNT) for i in range(5)}
    assert get_features(open_with_columns(**ranks)) == {*"pqr", *ranks}


def test_requested_columns_stay_features(write_csv):
    path = write_csv(row=ROWS, weight=LABELS + 0.5, shop_id=ENTITIES)
    source = open_source(path, ReadOptions(views="all=p,row,weight,shop_id"))
    assert get_features(source) == {"p", "row", "weight", "shop_id"} and source.get_groups() is None
    assert get_features(open_source(path, ReadOptions(views="all=*"))) == set("pqr")
    frame = FEATURES.assign(row=ROWS, shop_id=ENTITIES)
    assert from_arrays(frame, LABELS, view_sizes=[3, 2]).width == 5
    assert "region_id" in get_features(from_arrays(FEATURES.assign(region_id=ROWS % 5), LABELS))


def test_row_counter_in_a_headerless_file_requires_a_flag(write):
    path = write("t.csv", FEATURES.assign(row=ROWS, label=LABELS).to_csv(index=False, header=False))
    with pytest.raises(DataError, match=r"numbers the rows.*--ignore 3"):
        open_source(path, ReadOptions(label="-1"))
    assert open_source(path, ReadOptions(label="-1", ignore="3")).width == 3


@pytest.mark.parametrize(
    "labels", [RNG.integers(10**4, size=ROW_COUNT), RNG.normal(size=ROW_COUNT).round(2), format_ids("P{e}_{r}")]
)
def test_continuous_label_is_an_error(write, labels):
    source = open_source(write("t.csv", FEATURES.assign(label=labels).to_csv(index=False)))
    with pytest.raises(DataError, match=r"continuous.*distinct labels in 240 rows.*--label"):
        make_task(source, Config())


@pytest.mark.parametrize("labels", [ENTITIES, np.maximum(ROWS - 150, 0), np.maximum(ROWS - 10, 0), ROWS % 4 / 2])
def test_many_or_fractional_classes_are_accepted(write, labels):
    source = open_source(write("t.csv", FEATURES.assign(label=labels).to_csv(index=False)))
    assert len(make_task(source, Config()).classes) == len(set(labels))
