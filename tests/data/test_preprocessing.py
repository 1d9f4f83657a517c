"""Large offsets and raw counts, from every kind of input."""

import json

import anndata
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from tmlc_dist import TMLCClassifier, load_views
from tmlc_dist.data import View, from_arrays, from_rows, open_source, read_all_rows
from tmlc_dist.data.matrices import as_dense
from tmlc_dist.data.memory_source import MemorySource
from tmlc_dist.data.parquet_io import write_parquet
from tmlc_dist.data.preprocessing import fit_source, subtract_large_offsets

RNG = np.random.default_rng(0)
N = 150
LABELS = RNG.integers(0, 3, N)
ALL_ROWS = np.ones(N, bool)
FRAME = pd.DataFrame(
    {
        "site": RNG.choice(["a", "b"], N),
        "noise": RNG.normal(size=N),
        "stamp": 1.7e9 + 3 * LABELS + RNG.normal(0, 0.3, N),
    }
)
PROFILES = RNG.dirichlet(np.full(60, 3.0), 3)
COUNTS = RNG.poisson(np.exp(RNG.normal(6, 1, (N, 1))) * PROFILES[LABELS]).astype(np.float32)
GENES = [f"g{i}" for i in range(60)]


def restore_schema(schema):
    return tuple(View.from_json(json.loads(json.dumps(view.to_json()))) for view in schema)


@pytest.mark.parametrize("columns", [["noise", "stamp"], ["site", "noise", "stamp"]])
def test_an_offset_is_subtracted_before_the_conversion_to_float32(write, tmp_path, columns):
    frame = FRAME[columns].copy()
    if "site" in frame:
        frame.loc[0, "site"] = "rare"  # fitting changes the encoders
    path = write("t.csv", frame.assign(label=LABELS).to_csv(index=False))
    source = fit_source(open_source(path), ALL_ROWS, normalize_counts=True)
    schema, (expected,) = restore_schema(source.schema), read_all_rows(source)
    assert_allclose(expected[:, -1] + np.float64(schema[0].offsets[-1]), FRAME.stamp, rtol=0, atol=1e-4)
    assert not any(schema[0].offsets[:-1])
    write_parquet(open_source(path), tmp_path / "converted.parquet")
    loaded = load_views(path, like=source).views
    for (actual,) in (
        read_all_rows(open_source(path, schema=schema)),
        read_all_rows(open_source(tmp_path / "converted.parquet", schema=schema)),
        read_all_rows(from_arrays(frame[columns[::-1]], schema=schema)),
        read_all_rows(from_arrays(frame, schema=schema)),
        read_all_rows(from_arrays(loaded, schema=schema)),
        from_rows(frame.to_dict("records"), schema),
    ):
        assert_allclose(actual, expected, atol=1e-4)


def test_an_offset_is_not_the_value_of_a_row():
    values = 8_000_000.0 + np.arange(N) % 50 * 4 + 1000
    (view,) = subtract_large_offsets(from_arrays(values[:, None])).schema
    assert view.offsets[0] not in values and abs(view.offsets[0] - values[0]) < 4096


def test_constant_and_ordinary_columns_get_no_offset():
    matrix = np.column_stack([np.full(N, 2024.1), np.ones(N), 1000 + RNG.normal(size=N), np.full(N, np.nan)])
    source = from_arrays(matrix)
    assert subtract_large_offsets(source) is source


def test_the_estimator_learns_from_a_column_with_a_large_offset():
    matrix = FRAME[["noise", "stamp"]].to_numpy()
    model = TMLCClassifier(view_sizes=[1, 1], random_state=0).fit(matrix[:100], LABELS[:100])
    assert model.score(matrix[100:], LABELS[100:]) > 0.95


@pytest.fixture
def fitted_counts(tmp_path, caplog):
    obs = pd.DataFrame({"label": LABELS}, [f"c{i}" for i in range(N)])
    anndata.AnnData(sparse.csr_matrix(COUNTS), obs, pd.DataFrame(index=GENES)).write_h5ad(tmp_path / "rna.h5ad")
    source = fit_source(open_source(tmp_path / "rna.h5ad"), ALL_ROWS, normalize_counts=True)
    assert "View 'rna' holds raw counts" in caplog.text
    return source


def test_counts_are_scaled_to_one_total_from_every_input(fitted_counts, tmp_path):
    schema, expected = restore_schema(fitted_counts.schema), as_dense(read_all_rows(fitted_counts)[0])
    assert_allclose(expected.sum(1), np.median(COUNTS.sum(1)), rtol=1e-3)
    frame = pd.DataFrame(COUNTS.astype(float) * 7, columns=GENES)
    for (actual,) in (
        read_all_rows(open_source(tmp_path / "rna.h5ad", schema=schema)),
        read_all_rows(from_arrays(frame, schema=schema)),
        read_all_rows(from_arrays(frame.iloc[:, ::-1].assign(other=1000), schema=schema)),
        read_all_rows(from_arrays(expected, schema=schema)),
        from_rows(frame.to_dict("records"), schema),
    ):
        assert_allclose(as_dense(actual), expected, rtol=1e-5)


def test_missing_features_do_not_inflate_the_others(fitted_counts):
    (partial,) = read_all_rows(
        from_arrays(pd.DataFrame(COUNTS[:, :30], columns=GENES[:30]), schema=fitted_counts.schema)
    )
    expected = as_dense(read_all_rows(fitted_counts)[0])
    assert as_dense(partial)[:, :30].mean() == pytest.approx(expected[:, :30].mean(), rel=0.01)


def test_each_fold_decides_on_its_own_rows(fitted_counts):
    mask = np.arange(N) % 3 > 0
    changed = np.where(mask[:, None], COUNTS, 0)
    other = MemorySource("rna", (fitted_counts.schema[0].raw,), [changed], LABELS)
    expected = fit_source(other, mask, normalize_counts=True).schema[0].expected_counts
    assert expected and fit_source(fitted_counts, mask, normalize_counts=True).schema[0].expected_counts == expected


def test_counts_of_any_origin_are_scaled_if_the_total_hides_the_signal():
    profiles = RNG.dirichlet(np.full(60, 300.0), 3)
    counts = RNG.poisson(np.exp(RNG.normal(9, 1, (N, 1))) * profiles[LABELS])
    assert fit_source(from_arrays(counts, LABELS), ALL_ROWS, normalize_counts=True).schema[0].expected_counts
    assert not fit_source(from_arrays(counts, LABELS), ALL_ROWS, normalize_counts=False).schema[0].expected_counts


@pytest.mark.parametrize("origin", [None, "X"])
def test_counts_stay_raw_if_the_total_is_the_signal(origin):
    counts = RNG.poisson(100 * 3.0 ** LABELS[:, None] * PROFILES[0])
    source = MemorySource("rna", (View("rna", 60, origin=origin),), [counts], LABELS)
    source = fit_source(source, ALL_ROWS, normalize_counts=True)
    assert_array_equal(read_all_rows(source)[0], counts)


@pytest.mark.parametrize("first_values", [FRAME.stamp, FRAME.noise], ids=["with an offset", "without"])
def test_converted_files_with_different_offsets_are_one_table(tmp_path, first_values):
    frames = [FRAME.assign(stamp=first_values), FRAME.assign(stamp=FRAME.stamp + 86_400)]
    for index, frame in enumerate(frames):
        write_parquet(subtract_large_offsets(from_arrays(frame, LABELS)), tmp_path / f"part-{index}.parquet")
    actual = load_views(tmp_path).views["view0"][:, -1]
    assert_allclose(actual, pd.concat(frames).stamp, rtol=1e-6, atol=1e-6)
