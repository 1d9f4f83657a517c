import numpy as np
import pytest
from scipy.spatial.distance import cdist

from tests.oversampling.stores import create_store
from tmlc_dist.oversampling import neighbor_search
from tmlc_dist.support.process_group import SINGLE_PROCESS


def search_neighbors(rows, k):
    ids = np.arange(len(rows))
    return neighbor_search.find_nearest_neighbors(
        create_store(rows), 0, ids, ids, k, SINGLE_PROCESS, np.random.default_rng(0)
    )


def test_too_few_rows_never_yield_id_minus_one():
    neighbors, _ = search_neighbors(np.array([[0.0], [1], [3]]), 10)
    assert neighbors.tolist() == [[1, 2] + [0] * 8, [0, 2] + [1] * 8, [1, 0] + [2] * 8]


def test_duplicates_far_from_the_origin_match_float64_brute_force():
    rows = np.random.default_rng(0).normal(size=(3000, 12)) + np.repeat([[1e4], [-1e4]], 1500, axis=0)
    rows = np.vstack([rows, rows[:50], rows[:50]]).astype(np.float32)
    distance = cdist(rows, rows)
    np.fill_diagonal(distance, np.inf)
    neighbors, recall = search_neighbors(rows, 5)
    np.testing.assert_allclose(np.take_along_axis(distance, neighbors, 1), np.sort(distance)[:, :5], rtol=1e-6)
    assert recall == 1


@pytest.mark.parametrize(("width", "cluster_offset"), [(10, 0), (40, 0), (40, 100)])
def test_approximate_search_keeps_its_recall(monkeypatch, width, cluster_offset):
    rng = np.random.default_rng(0)
    rows = (
        rng.gamma(0.5, 3, size=(4000, width)) * 0.8 ** np.arange(width)
        + 1000
        + cluster_offset * rng.integers(3, size=(4000, 1))
    )
    exact, _ = search_neighbors(rows, 5)
    monkeypatch.setattr(neighbor_search, "MAX_EXACT_PAIRS", 0)
    neighbors, estimate = search_neighbors(rows, 5)
    recall = (neighbors[:, :, None] == exact[:, None]).any(2).mean()
    assert 0.95 <= recall < 1
    assert estimate == pytest.approx(recall, abs=0.02)
