import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tmlc_dist import opinions

cases = st.tuples(st.integers(1, 5), st.integers(2, 6), st.integers(0, 1000))


def make_evidence(views, classes, seed):
    return torch.tensor(np.random.default_rng(seed).gamma(0.7, 10, (views, classes, 3)))


def make_full_discount(evidence):
    return torch.ones(len(evidence), evidence.shape[2], dtype=evidence.dtype)


def test_worked_opinion():
    evidence = torch.tensor([[6.0], [1.0], [0.0]])
    assert opinions.belief(evidence).flatten().tolist() == pytest.approx([0.6, 0.1, 0])
    assert opinions.uncertainty(evidence).item() == pytest.approx(0.3)
    assert opinions.probability(evidence).flatten().tolist() == pytest.approx([0.7, 0.2, 0.1])


@given(cases)
def test_consensus_equals_the_papers_fold_in_any_order(case):
    evidence = make_evidence(*case)
    joint = opinions.consensus(evidence, make_full_discount(evidence))
    for order in itertools.islice(itertools.permutations(evidence), 0, None, 7):
        belief, u = opinions.belief(order[0]), opinions.uncertainty(order[0])
        for count, view in enumerate(order[1:], 2):  # Eqs. 6 to 8
            group, single, view_u = (count - 1) / count, 1 / count, opinions.uncertainty(view)
            norm = single * u + group * view_u
            belief, u = (group * belief * view_u + single * opinions.belief(view) * u) / norm, u * view_u / norm
        torch.testing.assert_close(opinions.belief(joint), belief)
        torch.testing.assert_close(opinions.uncertainty(joint), u)


def test_dempster_on_a_worked_example():
    # b = (.6, .2), u = .2 and b = (.2, .4), u = .4 conflict by .28, leaving (.40, .24) and .08 out of .72.
    evidence = torch.tensor([[[6.0], [2.0]], [[1.0], [2.0]]])
    joint = opinions.dempster(evidence, make_full_discount(evidence))
    assert opinions.belief(joint).flatten().tolist() == pytest.approx([0.40 / 0.72, 0.24 / 0.72])
    assert opinions.uncertainty(joint).item() == pytest.approx(0.08 / 0.72)


def test_pairwise_gives_the_last_view_half():
    evidence = torch.eye(3)[:, :, None]
    assert opinions.pairwise(evidence, make_full_discount(evidence)).flatten().tolist() == [0.25, 0.25, 0.5]


@pytest.mark.parametrize("rule", [opinions.consensus, opinions.dempster, opinions.pairwise, opinions.conflict])
@given(case=cases, index=st.integers(0, 5))
def test_an_absent_view_changes_nothing(rule, case, index):
    evidence = make_evidence(*case)
    padded = torch.cat([evidence[:index], torch.zeros_like(evidence[:1]), evidence[index:]])
    torch.testing.assert_close(rule(padded, (padded.sum(1) > 0).double()), rule(evidence, make_full_discount(evidence)))


def test_conflict_on_a_worked_example():
    evidence = torch.tensor([[[8.0], [0.0]], [[0.0], [2.0]]])  # p = (.9, .1), u = .2 and p = (.25, .75), u = .5
    assert opinions.conflict(evidence, make_full_discount(evidence)).item() == pytest.approx(0.65 * 0.8 * 0.5)
