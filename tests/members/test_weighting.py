"""The members' weights, and the verdict on an oversampling trial."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot

from tmlc_dist.members.weighting import Blend, fit_blend, fit_member_weights, fit_pool, is_improvement
from tmlc_dist.uncertainty.calibration import Calibration
from tmlc_dist.uncertainty.held_out import HeldOutCases


def make_cases(consensus, truth):
    rows, ones = torch.arange(len(truth)), torch.ones(1, len(truth))
    return HeldOutCases(consensus, ones, ones, ones, truth, ones[0] / len(truth), rows, rows, rows < 0)


def make_evidence(truth, strengths, seed=0):
    """Independent log likelihoods, each divided by its strength, which is therefore its best factor."""
    generator = torch.Generator().manual_seed(seed)
    return [strength * one_hot(truth).T + torch.randn(3, len(truth), generator=generator) for strength in strengths]


@pytest.mark.parametrize("row_count", [3000, 2000], ids=["on all cases", "on validation rows"])
def test_an_informative_member_is_weighted_and_noise_is_not(row_count):
    truth, rows = torch.arange(3000) % 3, torch.arange(row_count)
    base, noise, informative = make_evidence(truth, (1, 0, 1))
    cases = make_cases(base, truth)
    members = {
        name: replace(cases, consensus=evidence).select_cases(rows if row_count == 3000 else rows.flip(0))
        for name, evidence in (("noise", noise), ("informative", informative))
    }
    stages = fit_member_weights(Calibration.fit(cases), members)
    weights = {name: weight for names, blend in stages for name, weight in zip(names, blend.weights, strict=True)}
    assert weights["noise"] == 0 and weights["informative"] == pytest.approx(1, abs=0.15)
    expected = (base + weights["informative"] * informative)[:, rows]
    torch.testing.assert_close(stages[-1][1].cases.consensus, expected, rtol=0, atol=0.05)  # without its own group


def test_a_case_is_scored_as_by_a_pool_that_was_fitted_without_it():
    truth = torch.arange(60) % 3
    base, member = make_evidence(truth, (0.7, 1))
    cases = Calibration.fit(make_cases(base, truth))
    blend = fit_pool(cases, [member])

    def refit_without(index):
        weights = cases.weights.index_fill(0, torch.tensor(index), 0)
        return base[:, index] + fit_pool(replace(cases, weights=weights), [member]).weights[0] * member[:, index]

    expected = torch.stack([refit_without(index) for index in range(60)], 1)
    exact, estimated, in_sample = (
        (logits := evidence - evidence.mean(0)) / logits.norm(dim=0)  # a refit also changes the temperature
        for evidence in (expected, blend.cases.consensus, base + blend.weights[0] * member)
    )
    assert (estimated - exact).norm() < 0.3 * (in_sample - exact).norm()


def test_weights_are_shrunk_towards_equal_where_cases_are_few():
    def fit_ratio(case_count, seed):
        truth = torch.arange(case_count) % 3
        base, weak, strong = make_evidence(truth, (0.5, 0.25, 1), seed)
        weak_weight, strong_weight = fit_pool(Calibration.fit(make_cases(base, truth)), [weak, strong]).weights
        return weak_weight / strong_weight

    assert fit_ratio(6000, 0) == pytest.approx(0.25, abs=0.05)
    assert np.median([fit_ratio(9, seed) for seed in range(15)]) > 0.35


def test_a_member_is_not_weighted_for_luck_on_four_rows_of_a_rare_class():
    truth = (torch.arange(404) < 4).long()
    evidence = torch.stack([torch.full((404,), 0.5), torch.zeros(404)])
    evidence[1, :3] = 3
    assert fit_blend(make_cases(torch.zeros(2, 404), truth), evidence).weights == [0]
    assert fit_blend(make_cases(torch.zeros(2, 4040), truth.repeat(10)), evidence.repeat(1, 10)).weights[0] > 0


def test_a_few_new_cases_do_not_replace_all_the_cases_of_their_class():
    truth = torch.arange(200) % 2
    new_truth = (torch.arange(53) < 3).long()
    joined = make_cases(torch.zeros(2, 200), truth).replace_classes(make_cases(torch.zeros(2, 53), new_truth))
    assert joined.truth.bincount().tolist() == [50, 103]
    assert joined.truth.bincount(joined.weights).tolist() == pytest.approx([0.5, 0.5], abs=1e-5)


@pytest.mark.parametrize(
    ("rare_gain", "common_gain", "noise", "expected"),
    [(0.2, 0, 0.1, True), (0.02, 0, 1, False), (0.2, -0.3, 0.1, False), (0, 0.2, 0.1, False)],
    ids=["rare classes gain", "within the standard error", "common classes lose more", "only common classes gain"],
)
def test_a_trial_must_help_the_rare_classes_significantly_and_cost_nothing(rare_gain, common_gain, noise, expected):
    truth = torch.arange(200) % 2
    cases, before = make_cases(torch.zeros(2, 200), truth), torch.full((200,), 2.0, dtype=torch.float64)
    after = before - torch.where(truth == 1, rare_gain, common_gain) + noise * torch.tensor([1, 1, -1, -1]).repeat(50)
    baseline, trial = (Blend([1], cases, losses, 3, float(losses.mean())) for losses in (before, after))
    assert is_improvement(baseline, trial, torch.tensor([1])) == expected
