import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse

from tests.support import make_views
from tmlc_dist.data import from_arrays
from tmlc_dist.data.splitting.fingerprints import combine_view_hashes, compute_fingerprint, hash_views

CELLS = st.sampled_from([0.0, -0.0, 1.0, -1.0, 2.0, 0.375, 2.0**127])


@given(arrays(np.float32, (12, 3), elements=CELLS), arrays(np.float32, (12, 2), elements=CELLS))
def test_hashes_are_equal_iff_rows_are_equal_dense_or_sparse(first, second):
    hashes, joined = combine_view_hashes(hash_views([first, second])), np.hstack([first, second])
    assert ((hashes[:, None] == hashes) == (joined[:, None] == joined).all(2)).all()
    assert (combine_view_hashes(hash_views([sparse.csr_array(first), second])) == hashes).all()


def test_missing_cells_absent_views_and_zeros_have_distinct_hashes():
    nan = np.nan
    dense = np.array([[nan, 1], [-nan, 1], [0, 1], [0, 0], [nan, nan]], np.float32)
    hashes = hash_views([dense])[:, 0]
    assert hashes[0] == hashes[1] and len(set(hashes.tolist())) == 4
    dense[4, 1] = 0  # one stored NaN marks an absent sparse view
    assert (hash_views([sparse.csr_array(dense)])[:, 0] == hashes).all()


def test_a_million_rows_of_signs_do_not_collide():
    signs = (np.arange(2**20)[:, None] >> np.arange(20) & 1).astype(np.float32) * 2 - 1
    assert len(np.unique(hash_views([signs]))) == 2**20


def test_the_hashes_that_runs_store_never_change():
    assert combine_view_hashes(hash_views([np.array([[1, 0.5]], np.float32)] * 2)).tolist() == [5507049035065317794]


def test_the_fingerprint_follows_values_labels_and_order():
    views, labels = make_views([5, 5])
    changed = views | {"b": np.nextafter(views["b"], 9)}
    swapped = {name: x[[1, 0, *range(2, 10)]] for name, x in views.items()}
    cases = [(views, labels), (changed, labels), (swapped, labels), (views, labels[::-1])]
    assert len({compute_fingerprint(from_arrays(*case)) for case in cases}) == 4
    assert compute_fingerprint(from_arrays(views, labels)) == compute_fingerprint(from_arrays(*make_views([5, 5])))
