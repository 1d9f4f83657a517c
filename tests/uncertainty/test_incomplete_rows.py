"""Probabilities and thresholds hold for rows that lack views, or features of a wide view."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from scipy import sparse
from scipy.special import softmax

from tests.support import make_views
from tmlc_dist import TMLCClassifier
from tmlc_dist.data.memory_source import MemorySource
from tmlc_dist.data.schema import View
from tmlc_dist.ensemble.pattern_fitting import remove_training_gain
from tmlc_dist.errors import UnfamiliarDataWarning
from tmlc_dist.serving.export import to_onnx
from tmlc_dist.uncertainty.patterns import PatternTable, list_patterns
from tmlc_dist.uncertainty.pooling import fit_pooling_factors

DATA_OPTIONS = {"widths": (12, 9, 4), "spread": 0.7}
TRAINING_SET = make_views([200, 120, 80, 50], **DATA_OPTIONS)
TEST_VIEWS, TEST_LABELS = make_views([500] * 4, seed=1, **DATA_OPTIONS)
GENES = [f"G{i}x" for i in range(150)]


def make_cells(class_counts, seed):
    """Correlated features: noisy mixtures of eight factors, whose means depend on the class."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed)
    means, loadings = fixed.normal(size=(len(class_counts), 8)), fixed.normal(size=(8, len(GENES)))
    labels = np.arange(len(class_counts)).repeat(class_counts)
    factors = means[labels] + rng.normal(size=(len(labels), 8))
    values = 10 + factors @ loadings + 3 * rng.normal(size=(len(labels), len(GENES)))
    return pd.DataFrame(values.astype(np.float32), columns=GENES), labels


CELLS, CELL_LABELS = make_cells([500] * 4, seed=2)


@pytest.fixture(scope="module")
def view_model():
    return TMLCClassifier().fit(*TRAINING_SET)


@pytest.fixture(scope="module")
def cell_model():
    return TMLCClassifier().fit(*make_cells([200, 120, 80, 50], seed=1))


def keep_views(names, views=TEST_VIEWS):
    return {name: x if name in names else x * np.nan for name, x in views.items()}


def assert_rates_hold(model, views, labels):
    """Within about two standard errors of thresholds that one fit estimates from a few hundred cases."""
    opinion = model.set_params(false_alarm_rate=0.05, target_error=None).predict_opinion(views)
    assert opinion.confidence.mean() == pytest.approx((opinion.choice == labels).mean(), abs=0.06)
    assert 0.865 < model.predict_set(views, coverage=0.9)[np.arange(len(labels)), labels].mean() < 0.98
    assert opinion.abstain.mean() < 0.08
    opinion = model.set_params(false_alarm_rate=0, target_error=0.15).predict_opinion(views)
    assert ((opinion.choice != labels) & ~opinion.abstain).sum() <= 0.17 * (~opinion.abstain).sum() + 1
    model.set_params(false_alarm_rate=0.02, target_error=None)
    return (~opinion.abstain).mean()


@pytest.mark.parametrize("names", ["a", "b", "c", "bc"])
def test_rates_hold_for_the_views_that_a_row_has(view_model, names):
    answered_share = assert_rates_hold(view_model, keep_views(names), TEST_LABELS)
    assert answered_share > 0.3 or names in ("b", "c")  # those views alone hardly reach the target


@pytest.mark.parametrize("name", "ac")
def test_one_view_is_nearly_as_accurate_as_a_model_of_that_view(view_model, name):
    retrained = TMLCClassifier(config={"members": ()}).fit(TRAINING_SET[0][name], TRAINING_SET[1])
    assert view_model.score(keep_views(name), TEST_LABELS) > retrained.score(TEST_VIEWS[name], TEST_LABELS) - 0.02


@pytest.mark.parametrize("gene_count", [18, 40, 100])
def test_rates_hold_for_the_features_that_a_row_has(cell_model, gene_count):
    assert assert_rates_hold(cell_model, CELLS[GENES[-gene_count:]], CELL_LABELS) > 0.2


def test_missing_features_cost_little_more_than_retraining_without_them(cell_model):
    genes, (table, labels) = GENES[:30], make_cells([200, 120, 80, 50], seed=1)
    retrained = TMLCClassifier(config={"members": ()}).fit(table[genes], labels)
    assert cell_model.score(CELLS[genes], CELL_LABELS) > retrained.score(CELLS[genes], CELL_LABELS) - 0.02
    assert (cell_model.predict_opinion(CELLS[genes]).filled_cells == 120).all()


def test_a_new_class_abstains_although_most_features_are_missing():
    profiles = np.random.default_rng(0).gamma(0.7, 3, (4, len(GENES))) + 1

    def make_table(class_counts, seed):
        labels = np.arange(4).repeat(class_counts)
        return pd.DataFrame(np.log1p(np.random.default_rng(seed).poisson(profiles[labels])), columns=GENES), labels

    model, (query, labels) = TMLCClassifier().fit(*make_table([150, 80, 15, 0], 1)), make_table([100] * 4, 2)
    with pytest.warns(UnfamiliarDataWarning):
        abstains = model.predict_opinion(query[GENES[:60]]).abstain
    assert abstains[labels == 3].mean() > 0.8 and abstains[labels < 3].mean() < 0.05


def test_a_row_with_almost_no_features_abstains(cell_model):
    rows = CELLS[:4].copy()
    rows.iloc[:, 5:] = np.nan
    assert (cell_model.predict_opinion(rows).reason == "unfamiliar").all()


def test_rates_hold_for_a_sparse_view_that_lacks_features():
    rates = 0.03 * np.random.default_rng(0).gamma(2, 0.5, (3, 1200))
    schema = (View("counts", 1200, tuple(f"G{i}" for i in range(1200)), sparse=True),)

    def make_source(class_counts, seed, width):
        labels = np.arange(3).repeat(class_counts)
        counts = sparse.csr_array(np.random.default_rng(seed).poisson(rates[labels])[:, :width], dtype=np.float32)
        return MemorySource("X", (schema[0].select_columns(schema[0].columns[:width]),), [counts], labels), labels

    model = TMLCClassifier(config={"members": ()}).fit(*make_source([250, 150, 80], 1, 1200))
    assert model.model_.transforms[0].is_sparse
    assert assert_rates_hold(model, *make_source([500] * 3, 2, 500)) > 0.2


def test_calibrating_on_a_cohort_without_a_view_keeps_the_other_patterns():
    model = TMLCClassifier(config={"members": ()}).fit(*TRAINING_SET)
    expected = model.predict(keep_views("a"))
    views, labels = make_views([150] * 4, seed=3, **DATA_OPTIONS)
    assert_rates_hold(model.calibrate(keep_views("bc", views), labels), keep_views("bc"), TEST_LABELS)
    assert_rates_hold(model, keep_views("b"), TEST_LABELS)
    assert (model.predict(keep_views("a")) == expected).mean() > 0.99


def test_mixed_patterns_agree_alone_in_a_batch_after_saving_and_in_onnx(tmp_path):
    def add_view(table, labels):
        return {"rna": table, "extra": labels[:, None] + np.random.default_rng(0).normal(size=(len(labels), 3))}

    table, labels = make_cells([90, 60, 40, 30], seed=1)
    model = TMLCClassifier(target_error=0.1, false_alarm_rate=0.2, config={"members": ["logistic_regression"]})
    model.fit(add_view(np.exp(table / 3), labels), labels).save(tmp_path / "model")
    views, rng = add_view(np.exp(CELLS[::20] / 3), CELL_LABELS[::20]), np.random.default_rng(0)
    views["rna"] = views["rna"].mask(rng.random((100, len(GENES))) > rng.choice([0, 0.15, 0.5, 1], (100, 1)))
    views["extra"][::3] = np.nan
    opinion = model.predict_opinion(views)
    for row in range(4):
        alone = model.predict_opinion({name: x[row : row + 1] for name, x in views.items()})
        np.testing.assert_allclose(alone.probability[0], opinion.probability[row], atol=1e-4)
        np.testing.assert_allclose(alone.familiarity[0], opinion.familiarity[row], atol=1e-3)
    np.testing.assert_array_equal(TMLCClassifier.load(tmp_path / "model").predict_proba(views), opinion.probability)

    policy = model.model_.policy(None, 0.1, 0.2, 0.9)
    session = onnxruntime.InferenceSession(to_onnx(model.model_, policy))
    inputs = {name: np.asarray(x, np.float32) for name, x in views.items()}
    probability, _, abstain, candidates = session.run(None, inputs)
    np.testing.assert_allclose(probability, opinion.probability, atol=1e-3)
    assert (abstain == opinion.abstain).all() and (candidates == model.predict_set(views, coverage=0.9)).all()
    is_complete = ~np.isnan(inputs["rna"]).any(1)
    probability = session.run(None, {name: x[is_complete] for name, x in inputs.items()})[0]
    np.testing.assert_allclose(probability, opinion.probability[is_complete], atol=1e-4)


@pytest.mark.parametrize("lacks_features", [False, True])
def test_explanations_of_incomplete_rows_add_up(view_model, cell_model, lacks_features):
    model = cell_model if lacks_features else view_model
    rows = CELLS[GENES[:40]][::200] if lacks_features else {name: x[::200] for name, x in keep_views("bc").items()}
    explanation, top_two = model.explain(rows), np.sort(model.predict_proba(rows))[:, -2:]
    np.testing.assert_allclose(explanation.score, np.log(top_two[:, 1] / top_two[:, 0]), atol=1e-3)
    total = explanation.base + sum(np.asarray(values.sum(1)) for values in explanation.contributions.values())
    np.testing.assert_allclose(total, explanation.score, atol=1e-2)
    first_view = np.asarray(next(iter(explanation.contributions.values())))
    assert not first_view[:, 40 * lacks_features :].any()


def test_pooling_recovers_the_factors_that_generated_the_labels():
    rng = np.random.default_rng(0)
    terms = torch.tensor(rng.normal(size=(1, 3, 4, 4000)), dtype=torch.float32)
    probability = softmax(np.einsum("j,jkq->qk", [2, 0.5, -1], terms[0].numpy()), axis=1)
    truth = torch.tensor((rng.random((4000, 1)) > probability.cumsum(1)).sum(1))
    weights = torch.stack([torch.full((4000,), 1 / 4000), torch.zeros(4000)])
    signed = terms * torch.tensor([1.0, 1, -1])[:, None, None]
    mean, precision = torch.ones(3, 3), torch.full((3, 3), 1e-4)
    factors = fit_pooling_factors(torch.cat([signed, terms, terms]), truth, weights[[0, 0, 1]], mean, precision)
    assert factors[0].tolist() == pytest.approx([2, 0.5, 1], abs=0.1)
    assert factors[1, 2] == 0  # at its bound
    assert factors[2].tolist() == pytest.approx([1, 1, 1])  # the prior, without cases


def test_training_gain_is_removed_from_masked_evidence():
    held_out, noise = 5 + torch.tensor(np.random.default_rng(0).normal(size=(2, 3, 2000)), dtype=torch.float32)
    gain, expected = 3 * torch.eye(3)[:, torch.arange(2000) % 3], 0.5 * held_out + 0.3 * noise
    estimate = remove_training_gain(expected + 0.4 * gain, held_out + gain, held_out, torch.full((2000,), 1 / 2000))
    torch.testing.assert_close(estimate, expected, atol=0.03, rtol=0)


def test_an_unlisted_subset_of_views_takes_a_pattern_with_no_more_information():
    importance = torch.arange(1.0, 9) / 36
    observed = list_patterns(importance.numpy(), [])
    table = PatternTable(observed, importance, *[torch.zeros(0)] * 7)
    assert table.assign_patterns(observed).tolist() == list(range(observed.shape[1]))
    subsets = (torch.arange(1, 256) >> torch.arange(8)[:, None] & 1).float()
    ratio = importance @ observed[:, table.assign_patterns(subsets)] / (importance @ subsets)
    assert ratio.min() > 0.55 and ratio.max() < 1.12
