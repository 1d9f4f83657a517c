"""The defining property of each method, against independently computed values."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from tests.baselines.tiny import make_tiny_baseline
from tests.support import make_views
from tmlc_dist.baselines import dcp, dmvls, h2t, tlc, uimc
from tmlc_dist.baselines.layers import make_hidden_layers, minimize_loss
from tmlc_dist.errors import DataError, TrainingError

VIEWS, LABELS = make_views([30, 15, 6])


def sample_normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def keep_single_view(views, name):
    return {key: view if key == name else np.full_like(view, np.nan) for key, view in views.items()}


def test_grouped_networks_are_independent():
    layers, x = make_hidden_layers(2, (3, 4, 4)), sample_normal(2, 3, 9)
    changed = torch.stack([x[0], x[1].square()])
    assert torch.equal(layers(x)[0], layers(changed)[0])
    assert not torch.equal(layers(x)[1], layers(changed)[1])


def test_an_epoch_visits_each_row_once_without_single_row_batches():
    weight, batches = torch.zeros((), requires_grad=True), []
    optimizer = torch.optim.SGD([weight], 0.1)
    minimize_loss(lambda index, _: batches.append(index) or weight + 1, optimizer, row_count=7, epochs=1, batch_size=2)
    assert sorted(torch.cat(batches).tolist()) == list(range(7))
    assert min(map(len, batches)) == 2
    with pytest.raises(TrainingError, match="learning rate"):
        minimize_loss(lambda *_: weight / 0, optimizer, row_count=7, epochs=1, batch_size=2)


@pytest.mark.parametrize("name", ["tlc", "h2t"])
def test_a_single_view_method_finds_the_informative_view_and_reads_no_other(name):
    model = make_tiny_baseline(name).fit({"noise": sample_normal(51, 30).numpy(), "a": VIEWS["a"]}, LABELS)
    assert model.view_ == "a"
    first, second = (model.predict_proba({"noise": np.full((51, 30), fill), "a": VIEWS["a"]}) for fill in (0, np.nan))
    np.testing.assert_array_equal(first, second)
    assert make_tiny_baseline(name, view="b").fit(VIEWS, LABELS).view_ == "b"


def test_tlc_weights_an_expert_by_the_uncertainty_of_earlier_ones():
    # b¹ = (.6, .2), u¹ = .2; b² = (.125, .625), u² = .25; so C² = .6 · .625 + .2 · .125 = .4.
    logits = torch.tensor([[6.0, 2.0], [1.0, 5.0], [1.0, 1.0]]).log()[..., None]
    np.testing.assert_allclose(tlc.compute_prefix_weights(logits)[:, 0], [1, 0.2, 0.2 * 0.25 / 0.6], rtol=1e-5)
    confident_and_opposed = torch.tensor([[30.0, -30.0], [-30.0, 30.0], [0.0, 0.0]])[..., None]
    assert tlc.compute_prefix_weights(confident_and_opposed)[1:].max() < 1e-10


def test_tlc_trains_a_later_expert_on_the_hard_row_only():
    logits = torch.tensor([[[9.0, 0.0], [0.0, 0.0]], [[1.0, 1.0], [0.0, 0.0]]], requires_grad=True)
    tlc.compute_expert_loss(logits, torch.tensor([0, 1]), torch.tensor([9, 1]), 0.01, True).backward()
    assert (logits.grad.abs().sum(1) > 0).tolist() == [[True, True], [False, True]]


def test_tlc_requires_a_wider_margin_for_a_rare_class():
    # With logits 0 the wrong class has α = 2, and KL(Dir(1, 2) ‖ Dir(1, 1)) = ln 2 − ½.
    for label, margin in ((0, 7.5), (1, 15)):
        loss = tlc.compute_expert_loss(torch.zeros(1, 2, 1), torch.tensor([label]), torch.tensor([16, 1]), 1, False)
        assert loss == pytest.approx(math.log1p(math.exp(margin)) + math.log(2) - 0.5)


def test_h2t_replaces_the_same_channels_in_every_row():
    mixed = h2t.replace_channels(torch.zeros(5, 10), torch.ones(5, 10), 0.25)
    assert sorted(mixed.sum(0).tolist()) == [0] * 8 + [5] * 2


def test_h2t_second_stage_updates_only_the_classifier_and_favours_the_tail():
    views, labels = make_views([100, 4], widths=(3,), spread=0.3)
    before, after = (make_tiny_baseline("h2t", fusion_epochs=epochs).fit(views, labels) for epochs in (0, 30))
    assert all(map(torch.equal, before.network_[0].parameters(), after.network_[0].parameters(), strict=True))
    assert after.predict_proba(views)[:, 1].mean() > 2 * before.predict_proba(views)[:, 1].mean()


@pytest.mark.parametrize(
    ("name", "rule"), [("tmc", lambda a, b, c: a + b + c + (a * b + a * c + b * c) / 3 + a * b * c / 9),
                       ("ecml", lambda a, b, c: ((a + b) / 2 + c) / 2)],
)  # fmt: skip
def test_tmc_and_ecml_use_their_published_fusion_rules(name, rule):
    views, labels = make_views([30, 15, 6], widths=(4, 3, 2))
    model = make_tiny_baseline(name).fit(views, labels)
    view_evidence = [model.predict_opinion(keep_single_view(views, view)).evidence for view in views]
    np.testing.assert_allclose(model.predict_opinion(views).evidence, rule(*view_evidence), rtol=1e-4, atol=1e-6)
    assert model.plan_ is None


def test_uimc_draws_from_the_gaussian_of_its_donors():
    donors, rng = torch.tensor([[0.0, 1.0], [2.0, 2.0], [1.0, 3.0]]), torch.Generator().manual_seed(0)
    samples = uimc.sample_gaussian(donors, 50_000, rng).numpy()
    np.testing.assert_allclose(samples.mean(0), [1, 2], atol=0.02)
    np.testing.assert_allclose(np.cov(samples.T), [[1, 0.5], [0.5, 1]], atol=0.03)
    assert uimc.sample_gaussian(donors[:1], 5_000, rng).var(0).mean() == pytest.approx(1e-3, rel=0.1)


def test_uimc_imputes_incomplete_rows_repeatedly_and_predicts_by_vote():
    views = VIEWS | {"b": np.where(np.arange(51)[:, None] < 2, np.nan, VIEWS["b"])}
    model = make_tiny_baseline("uimc").fit(views, LABELS)
    assert model.network_.model_.class_counts.tolist() == [28 + 2 * 5, 15, 6]
    votes = 5 * model.predict_proba(keep_single_view(VIEWS, "a"))
    np.testing.assert_allclose(votes, votes.round())
    assert (votes.argmax(1) == model.predict(VIEWS)).mean() > 0.9


def test_uimc_completes_a_row_from_neighbours_that_have_the_view():
    a, b = np.arange(6.0)[:, None], np.array([[np.nan], [1], [2], [3], [4], [5]])
    model = make_tiny_baseline("uimc", n_neighbors=2).fit([a, b], [0, 0, 0, 1, 1, 1])
    assert model._find_neighbors(model.rows_[[0]], absent_view=1).nonzero().ravel().tolist() == [1, 2]


def test_dua_nets_learns_without_labels_that_a_noisy_view_is_noisy():
    views = {
        "clean": (sample_normal(200, 2) @ sample_normal(2, 12)).numpy(),
        "noisy": np.random.default_rng(0).normal(size=(200, 12)),
    }
    model = make_tiny_baseline("dua-nets", code_size=2, hidden=(8,), epochs=(60, 40), learning_rates=(0.02, 0.02))
    codes = model.fit(views, np.arange(200) % 2).codes_
    clean, noisy = model.decoders_.compute_log_variance(codes).exp().median(0).values
    assert noisy > 5 * clean
    assert torch.equal(model.fit(views, np.arange(200) % 3).codes_, codes)


def test_dcp_instance_loss_is_mutual_information_plus_entropy():
    codes, expected = sample_normal(3, 4, 9).double().softmax(1), 0
    for v, w in itertools.combinations(range(3), 2):
        joint = np.mean([np.outer(codes[v, :, row].numpy(), codes[w, :, row].numpy()) for row in range(9)], axis=0)
        joint = (joint + joint.T) / 2
        information = special.rel_entr(joint, np.outer(joint.sum(1), joint.sum(0))).sum()
        expected -= (1 if w == 1 else 0.1) * (information + 18 * stats.entropy(joint.sum(0))) / 3
    assert dcp.compute_instance_loss(codes) == pytest.approx(expected)


def test_dcp_class_loss_compares_each_row_with_the_others():
    # Row 0 has similarity 0 to row 1 of its class and 1 to row 2; row 2 is a singleton with similarity ½ to class 0.
    codes = torch.tensor([[[1.0, 0.0, 1.0], [0.0, 1.0, 0.0]]])
    assert dcp.compute_class_loss(codes, torch.tensor([0, 0, 1])) == 1.5


def test_dcp_predicts_the_code_of_an_absent_view():
    model = make_tiny_baseline("dcp", epochs=60).fit(VIEWS, LABELS)
    true_codes, predicted_codes = (
        model.network_(model._scale_views([*views.values()]))[:, 8:] for views in (VIEWS, keep_single_view(VIEWS, "a"))
    )
    assert (predicted_codes - true_codes).square().mean() < 0.5 * true_codes.var(0).mean()
    with pytest.raises(DataError, match="two or more views"):
        model.fit(VIEWS["a"], LABELS)


def test_dmvls_view_loss():
    p = torch.tensor([[0.8, 0.2], [0.4, 0.6], [0.9, 0.1]])[..., None]
    expected = -math.log(0.8 * 0.6) + stats.entropy([0.9, 0.1], [0.5, 0.5])
    assert dmvls.compute_view_loss(p.log()) == pytest.approx(expected)


def test_dmvls_decouples_its_codes_and_uses_the_more_confident_classifier():
    model = make_tiny_baseline("dmvls", epochs=60).fit(VIEWS, LABELS)
    codes, _ = model.network_(model._scale_views([*VIEWS.values()]))
    first_view = model.network_.discriminator(codes).softmax(1)[:, 0].mean(1).tolist()
    assert first_view == pytest.approx([1, 0, 0.5], abs=0.15)
    ambiguous_views = {name: (view + view[::-1]) / 2 for name, view in VIEWS.items()}
    _, logits = model.network_(model._scale_views([*ambiguous_views.values()]))
    np.testing.assert_array_equal(model.predict(ambiguous_views), logits.softmax(1).flatten(0, 1).argmax(0) % 3)


def test_logistic_is_scikit_learns_balanced_regression():
    x = scale(np.hstack([*VIEWS.values()]).astype(float))
    expected = LogisticRegression(class_weight="balanced").fit(x, LABELS).predict_proba(x)
    np.testing.assert_allclose(
        make_tiny_baseline("logistic").fit(VIEWS, LABELS).predict_proba(VIEWS), expected, atol=1e-4
    )


def test_smote_interpolates_within_a_small_class_and_copies_a_single_row():
    x, labels = np.r_[np.arange(8.0), 20, 21, 50][:, None], np.repeat([0, 1, 2], [8, 2, 1])
    x, labels = make_tiny_baseline("smote-logistic").fit(x, labels)._resample_rows(x, labels)
    assert np.bincount(labels).tolist() == [8, 8, 8]
    assert (len(np.unique(x[labels == 1])), x[labels == 1].min(), x[labels == 1].max()) == (8, 20, 21)
    assert (x[labels == 2] == 50).all()
