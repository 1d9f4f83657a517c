"""Conversion of a model's evidence into an `Opinion`.

Shapes: V views, K classes, B rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tmlc_dist import opinions
from tmlc_dist.uncertainty.calibration import Calibration
from tmlc_dist.uncertainty.held_out import compute_view_support
from tmlc_dist.uncertainty.novelty import Surprisals
from tmlc_dist.uncertainty.policy import Policy

REASONS = ("", "no_view", "unfamiliar", "low_confidence")  # abstention reasons, in order of precedence
_, _NO_VIEW, _UNFAMILIAR, _LOW_CONFIDENCE = range(len(REASONS))
_REASON_ARRAY = np.array(REASONS, object)


class EvidenceOutput(NamedTuple):
    """A model's output for B rows, before calibration."""

    evidence: Tensor  # (V, K, B) per view, multiplied by `discount`
    discount: Tensor  # (V, B) 0 for an absent view, up to 1 for an in-distribution one
    consensus: Tensor  # (K, B) evidence combined over the ensemble
    distance: Tensor  # (V, B) from the training rows, scaled so that 1 halves the discount
    pattern: Tensor | None = None  # (B,) each row's missingness pattern; None if all rows are complete
    centroid_distance: Tensor | None = None  # (2W, B) to the nearest class, in each of W wide views; 0 if absent


class Decision(NamedTuple):
    """The predictions for B rows under a policy."""

    joint: Tensor  # (K, B) calibrated evidence
    probability: Tensor  # (K, B)
    confidence: Tensor  # (B,)
    choice: Tensor  # (B,) index of the predicted class
    reason: Tensor  # (B,) index into REASONS; 0 if the row does not abstain
    candidates: Tensor | None  # (K, B); None unless the policy has a coverage
    surprisals: Surprisals | None  # None for a model without held-out cases


@dataclass(frozen=True)
class Opinion:
    """The joint opinion on N rows. Columns follow the model's K classes or V views."""

    choice: np.ndarray  # (N,) index of the most probable class
    confidence: np.ndarray  # (N,) probability of `choice`
    probability: np.ndarray  # (N, K)
    belief: np.ndarray  # (N, K) sums to 1 − `uncertainty`
    evidence: np.ndarray  # (N, K)
    uncertainty: np.ndarray  # (N,) 1 where there is no evidence
    conflict: np.ndarray  # (N,) 0 where the views agree or are uncertain, up to 1
    abstain: np.ndarray  # (N,)
    filled_cells: np.ndarray  # (N,) number of imputed cells in present views
    view_uncertainty: np.ndarray  # (N, V) 1 for an absent view
    view_choice: np.ndarray  # (N, V) index of the class with the most evidence in each view; -1 for an absent view
    reason: np.ndarray  # (N,) abstention reason, one of REASONS; "" if the row does not abstain
    familiarity: np.ndarray  # (N,) fraction of in-distribution rows with a higher novelty score; NaN if unknown
    view_familiarity: np.ndarray  # (N, V) `familiarity` per view; NaN for an absent view
    view_distance: np.ndarray  # (N, V) from the training rows, where 1 halves the evidence; NaN for an absent view
    expected_precision: np.ndarray  # (N,) probability that `choice` is correct at the given or training frequencies
    candidates: np.ndarray | None = None  # (N, K) mask of the candidate set; None unless a coverage was requested

    @staticmethod
    def concatenate_parts(parts: Sequence[Opinion]) -> Opinion:
        if len(parts) == 1:
            return parts[0]
        columns = ([getattr(part, field.name) for part in parts] for field in fields(Opinion))
        return Opinion(*(np.concatenate(column) for column in columns if column[0] is not None))


def split_by_pattern(
    output: EvidenceOutput, policy: Policy
) -> Iterator[tuple[np.ndarray | slice, EvidenceOutput, Policy]]:
    """Yield for each missingness pattern its rows, their outputs and its policy."""
    if output.pattern is None:
        yield slice(None), output, policy
        return
    for pattern in output.pattern.unique().tolist():
        rows = np.flatnonzero(output.pattern.numpy() == pattern)
        part = EvidenceOutput._make(None if values is None else values[..., rows] for values in output)
        yield rows, part._replace(pattern=None), policy.get_pattern_policy(pattern)


def compute_joint_evidence(consensus: Tensor, calibration: Calibration | None) -> Tensor:
    return calibration.compute_evidence(consensus) if calibration else consensus


def make_decision(output: EvidenceOutput, calibration: Calibration | None, policy: Policy) -> Decision:
    """Apply `policy`, using only tensor operations and no data-dependent branch, so that ONNX can trace it."""
    joint = compute_joint_evidence(output.consensus, calibration)
    probability = opinions.probability(joint, policy.prior)
    confidence, choice = probability.max(0)
    present = (output.discount > 0).float()
    view_count, surprisals = present.sum(0), compute_surprisals(output, present, policy)
    is_unfamiliar = output.discount.sum(0) <= policy.min_discount * view_count
    if surprisals:
        is_unfamiliar = is_unfamiliar | (surprisals.rows > policy.max_surprisal)
    reason = torch.where(is_unfamiliar, _UNFAMILIAR, _LOW_CONFIDENCE * (confidence < policy.min_confidence).long())
    reason = torch.where(view_count > 0, reason, _NO_VIEW)
    candidates = None
    if policy.min_probability is not None:  # coverage is per class, so the thresholds assume a uniform prior
        balanced_probability = probability if policy.prior is None else opinions.probability(joint)
        candidates = (balanced_probability >= policy.min_probability) | (probability >= confidence)
    return Decision(joint, probability, confidence, choice, reason, candidates, surprisals)


def compute_surprisals(output: EvidenceOutput, present: Tensor, policy: Policy) -> Surprisals | None:
    if policy.reference is None:
        return None
    scorer, support = policy.reference.scorer, compute_view_support(output.evidence)
    signals = scorer.compute_signals(
        support, output.distance, present, output.consensus.max(0).indices, output.centroid_distance
    )
    return scorer.compute_surprisals(signals, present)


def compute_familiarity(
    output: EvidenceOutput, in_input: np.ndarray, surprisals: Surprisals | None, policy: Policy
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `familiarity`, `view_familiarity` and `view_distance`. `in_input` (V, B) masks the supplied views."""
    discount, reference = output.discount.numpy(), policy.reference
    distance = np.where(discount > 0, output.distance.numpy(), np.nan).T
    if surprisals is None or reference is None:
        return np.full(len(distance), np.nan, np.float32), np.full_like(distance, np.nan), distance
    without_usable_view = np.where(in_input.any(0), 0, np.nan)
    familiarity = np.where(discount.any(0), reference.compute_familiarity(surprisals.rows.numpy()), without_usable_view)
    view_familiarity = reference.compute_view_familiarity(surprisals.views.numpy(), discount, in_input)
    return familiarity.astype(np.float32), view_familiarity.T, distance


def build_opinion(
    output: EvidenceOutput,
    in_input: np.ndarray,
    filled_cells: np.ndarray,
    calibration: Calibration | None,
    policy: Policy,
) -> Opinion:
    if output.pattern is not None:
        groups = list(split_by_pattern(output, policy))
        parts = [
            build_opinion(part, in_input[:, rows], filled_cells[rows], calibration, own) for rows, part, own in groups
        ]
        order, opinion = np.concatenate([rows for rows, _, _ in groups]).argsort(), Opinion.concatenate_parts(parts)
        return Opinion(**{name: values[order] for name, values in vars(opinion).items() if values is not None})
    decision, evidence = make_decision(output, calibration, policy), output.evidence
    view_choice = torch.where(output.discount > 0, evidence.max(1).indices, -1)
    if calibration:  # each view contributes 1 / V of its evidence to the consensus
        evidence = calibration.compute_evidence(evidence / len(evidence))
    familiarity, view_familiarity, view_distance = compute_familiarity(output, in_input, decision.surprisals, policy)
    reason = decision.reason.numpy()
    reason = np.where((reason == _NO_VIEW) & in_input.any(0), _UNFAMILIAR, reason)  # supplied, but all discounted to 0
    return Opinion(
        choice=decision.choice.numpy(),
        confidence=decision.confidence.numpy(),
        probability=decision.probability.T.numpy(),
        belief=opinions.belief(decision.joint).T.numpy(),
        evidence=decision.joint.T.numpy(),
        uncertainty=opinions.uncertainty(decision.joint).numpy(),
        conflict=opinions.conflict(evidence, output.discount).numpy(),
        abstain=reason > 0,
        filled_cells=filled_cells,
        view_uncertainty=opinions.uncertainty(evidence).T.numpy(),
        view_choice=view_choice.T.numpy(),
        reason=_REASON_ARRAY[reason],
        familiarity=familiarity,
        view_familiarity=view_familiarity,
        view_distance=view_distance,
        expected_precision=policy.precision_estimator.predict(decision.joint.numpy(), decision.choice.numpy()),
        candidates=None if decision.candidates is None else decision.candidates.T.numpy(),
    )
