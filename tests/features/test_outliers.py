"""Extreme values in fitted models: out-of-range cells, missing-value codes and class markers."""

import numpy as np
import pytest
import torch

from tmlc_dist import TMLCClassifier
from tmlc_dist.features.cleaning import fit_cleaner
from tmlc_dist.features.moments import Moments


def make_transactions(row_count, width, seed):
    """Feature 0 is an amount, which is higher in class 1."""
    rng = np.random.default_rng(seed)
    x, labels = rng.normal(size=(row_count, width)), (rng.random(row_count) < 0.15).astype(int)
    x[:, 0] = rng.normal(50 + 300 * labels, 20)
    return x.astype(np.float32), labels


def fit_sample(x, labels, groups=None):
    return fit_cleaner(x, labels, np.arange(len(x)) if groups is None else groups, Moments.from_matrix(x))


@pytest.mark.parametrize("width", [3, 500])
def test_one_out_of_range_cell_keeps_its_direction_and_abstains(width):
    model = TMLCClassifier().fit(*make_transactions(300, width, seed=0))
    x, _ = make_transactions(100, width, seed=1)
    assert model.predict_opinion(x).abstain.mean() < 0.15
    x[:, 0] = 1e6
    opinion = model.predict_opinion(x)
    assert (opinion.choice == 1).all() and (opinion.reason == "unfamiliar").all()


def test_a_code_seen_in_training_is_imputed_and_hides_no_other_outlier():
    x, labels = make_transactions(300, 5, seed=0)
    x[::40, 0], x[7, 0] = -99999, 1e9
    model, (rows, _) = TMLCClassifier().fit(x, labels), make_transactions(100, 5, seed=1)
    coded, missing, extreme = (
        model.predict_opinion(np.where(np.arange(5) == 0, value, rows)) for value in (-99999, np.nan, 1e6)
    )
    np.testing.assert_array_equal(coded.probability, missing.probability)
    np.testing.assert_array_equal(coded.familiarity, missing.familiarity)
    assert (extreme.choice == 1).all()


def test_in_distribution_rows_of_a_wide_heavy_tailed_view_are_not_out_of_range():
    x = np.random.default_rng(0).lognormal(sigma=2.5, size=(400, 3000)).astype(np.float32)
    cleaner = fit_sample(x[:100], np.arange(100) % 2)
    assert cleaner.find_replaced_cells(x[100:]).any()
    assert cleaner.find_out_of_range_rows(torch.tensor(x[100:])).float().mean() < 0.02


def test_compiled_cleaning_equals_the_tensor_operations():
    x, labels = make_transactions(300, 4, seed=0)
    x[::40, 1] = -9999
    cleaner, rows = fit_sample(x, labels), x[1:6].copy()
    rows[:4, 2] = np.nan, -9999, -9998, 1e30
    torch.testing.assert_close(cleaner.forward(torch.tensor(rows)), tuple(map(torch.tensor, cleaner.clean_rows(rows))))
    assert cleaner.clean_rows(rows)[0][:4, 2] == pytest.approx(np.array([0, 0, -1, 1]) * np.abs(x[:, 2]).max(), abs=0.2)
    assert cleaner.find_replaced_cells(rows).sum(0).tolist() == [0, 0, 4, 0]
    assert cleaner.find_imputed_cells(rows).any(1).tolist() == [True, True, False, False, False]
    assert cleaner.find_out_of_range_rows(torch.tensor(rows)).tolist() == [False, False, True, True, False]


def test_a_cleaner_stored_without_clipping_imputes_outliers_and_flags_them():
    x, labels = make_transactions(300, 4, seed=0)
    fitted = fit_sample(x, labels)
    stored = fitted.replace_buffers(clip_fraction=0.0, min_familiar=np.inf, max_familiar=-np.inf)  # as in format 2
    rows = np.stack([x[0], x[0]])
    rows[:, 1] = np.nan, 1e6
    np.testing.assert_array_equal(*stored.clean_rows(rows)[0])
    assert stored.find_out_of_range_rows(torch.tensor(rows)).tolist() == [False, True]
    assert (
        not stored.replace_buffers(max_familiar=np.array(1e6, np.float32))
        .find_out_of_range_rows(torch.tensor(rows))
        .any()
    )


@pytest.mark.parametrize("marked_classes", [[2], [1, 2]])
def test_a_repeated_value_concentrated_in_rare_classes_is_learnt(marked_classes):
    rng, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [300, 30, 30])
    x, rows = rng.normal(size=(360, 6)), rng.normal(size=(50, 6))
    x[np.isin(labels, marked_classes) & (np.arange(360) % 5 < 2), 0] = rows[:, 0] = 9999
    opinion = TMLCClassifier().fit(x, labels).predict_opinion(rows)
    assert np.isin(opinion.choice, marked_classes).all() and opinion.abstain.mean() < 0.2


def test_codes_scattered_over_classes_or_confined_to_one_group_are_no_markers():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [800, 170, 30])
    x = rng.normal(size=(1000, 200)).astype(np.float32)
    x[:, 1:][rng.random((1000, 199)) < 0.01] = -9999
    x[-5:, 0] = -9999
    assert (fit_sample(x, labels, np.arange(1000) // 5).find_imputed_cells(x) == (x == -9999)).all()
