import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import make_views
from tmlc_dist.config import resolve_config
from tmlc_dist.data import from_arrays
from tmlc_dist.data.splitting.grouping import merge_groups
from tmlc_dist.data.splitting.splits import assign_folds, encode_labels, make_task, sample_holdout


def count_split_rows(counts, **settings):
    task = make_task(from_arrays(*make_views(counts)), resolve_config(settings))
    assert not (task.train & task.test).any()
    return [np.bincount(task.codes[rows], minlength=len(counts)).tolist() for rows in (task.train, task.test)]


def test_a_class_too_small_to_split_stays_whole():
    assert count_split_rows([50, 3, 2, 1]) == [[40, 2, 2, 1], [10, 1, 0, 0]]
    assert count_split_rows([10, 1], holdout=0.99) == [[1, 1], [9, 0]]
    assert count_split_rows([10, 4], holdout=0) == [[10, 4], [0, 0]]


def test_long_tail_subsamples_training_rows_only():
    assert count_split_rows([200, 200, 200, 50], long_tail=0.3) == [[160, 118, 87, 40], [40, 40, 40, 10]]
    assert count_split_rows([5, 5, 5], long_tail=9, holdout=0)[0] == [5, 1, 1]


@pytest.mark.parametrize(
    ("labels", "classes", "codes"),
    [([7, 8], ["007", "7"], [1, -1]), (["2", "02"], [1, 2], [1, -1]), ([2.0], [1, 2], [1])],
)
def test_labels_match_by_value_or_exact_text(labels, classes, codes):
    assert encode_labels(np.array(labels), np.array(classes)).tolist() == codes


def test_copies_merge_their_groups():
    hashes = np.array([7, 8, 8, 9, 0, 0], np.uint64)  # the last two have no view
    assert merge_groups(None, hashes).tolist() == [0, 1, 1, 3, 4, 5]
    assert merge_groups(np.array(list("aabbcd"), object), hashes).tolist() == [0, 0, 0, 0, 4, 5]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=2, max_size=60), st.floats(0, 0.9))
def test_no_split_divides_a_group_or_holds_out_a_whole_class(rows, fraction):
    codes, groups = np.unique([row[0] for row in rows], return_inverse=True)[1], np.array([row[1] for row in rows])
    holdout = sample_holdout(codes, fraction, np.random.default_rng(0), groups)
    assert not set(groups[holdout]) & set(groups[~holdout])
    assert set(codes[~holdout]) == set(codes)
    folds = assign_folds(codes, 3, np.random.default_rng(0), groups)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups)) and set(folds) <= {0, 1, 2}


@pytest.mark.parametrize("mixed", [False, True])
def test_grouped_splits_are_stratified(mixed):
    groups = np.repeat(np.arange(50), 10)
    codes = np.tile([0] * 6 + [1] * 3 + [2], 50) if mixed else np.repeat([0, 1, 2], [300, 150, 50])
    assert np.bincount(codes[sample_holdout(codes, 0.2, np.random.default_rng(0), groups)]).tolist() == [60, 30, 10]
    folds = assign_folds(codes, 5, np.random.default_rng(0), groups)
    assert all(np.bincount(codes[folds == fold]).tolist() == [60, 30, 10] for fold in range(5))


def test_few_copies_keep_the_test_fraction_exact():
    views, labels = make_views([50, 20])
    for view in views.values():
        view[1:10:2] = view[0:10:2]
    task = make_task(from_arrays(views, labels), resolve_config({}))
    assert np.bincount(labels[task.test]).tolist() == [10, 4] and (task.test[1:10:2] == task.test[0:10:2]).all()
