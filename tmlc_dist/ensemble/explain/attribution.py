"""The log odds of each row's predicted class against its runner-up, as a sum of the members' attributions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tmlc_dist import opinions
from tmlc_dist.data.matrices import Matrix, as_dense, stack_rows
from tmlc_dist.ensemble.model import Model
from tmlc_dist.features import MultiViewFeatures
from tmlc_dist.members.attribution import STEP_COUNTS, subtract_pairs
from tmlc_dist.support.memory import iter_row_chunks
from tmlc_dist.uncertainty.opinion import compute_joint_evidence

TOLERANCE = 0.001  # in log odds, between a row's score and its base plus its contributions


class Attribution(NamedTuple):
    """Of B rows. The log odds are natural logarithms."""

    class_pairs: np.ndarray  # (2, B) the indices of the predicted class and of the runner-up
    score: np.ndarray  # (B,) the log odds of the first against the second
    base: np.ndarray  # (B,) the same for the baseline rows
    contributions: list[Matrix]  # for each view, (B, its width); sparse where the model reads the view as sparse
    signs: list[Matrix]  # with the same shapes: the sign of each value minus its baseline


def compute_attributions(model: Model, views: Sequence[Matrix], prior: Tensor | None = None) -> Attribution:
    """`prior` holds the class frequencies of a policy. They can change the prediction, and are part of the base."""
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), np.errstate(all="ignore"):
        chunks = iter_row_chunks(views[0].shape[0], STEP_COUNTS[0] * model.estimate_footprint(views))
        parts = [_attribute_chunk(model, [x[rows] for x in views], prior) for rows in chunks]
    class_pairs, score, base, *per_view = zip(*parts, strict=True)
    contributions, signs = ([stack_rows(matrices) for matrices in zip(*chunks, strict=True)] for chunks in per_view)
    return Attribution(np.hstack(class_pairs), np.hstack(score), np.hstack(base), contributions, signs)


def _attribute_chunk(model: Model, views: Sequence[Matrix], prior: Tensor | None) -> Attribution:
    imputed_views, fractions = model.impute_views(views)
    triples = zip(model.transforms, imputed_views, model.schema, strict=True)
    paths = [transform.create_path(x, view.holds_counts) for transform, x, view in triples]
    with torch.no_grad():
        output = model.combine_members(MultiViewFeatures([path.features for path in paths]), fractions)
    consensus = output.consensus
    # The logits are the logarithm of the Dirichlet's α. An uncalibrated model has one member, which takes it itself.
    beta = float(model.calibration.beta) if model.calibration else 1.0
    logits = beta * consensus if model.calibration else consensus.log1p()
    log_prior = torch.zeros_like(logits) if prior is None else prior.clamp(min=1e-38).log()[:, None].expand_as(logits)
    # From the probabilities, so that classes which they round to a tie give the same class as a prediction does.
    probability = opinions.probability(compute_joint_evidence(consensus, model.calibration), prior)
    predicted = torch.from_numpy(probability.numpy().argmax(0))[None]
    class_pairs = torch.cat([predicted, (logits + log_prior).scatter(0, predicted, -torch.inf).argmax(0, keepdim=True)])

    base = subtract_pairs(log_prior, class_pairs)
    score, totals = base + subtract_pairs(logits, class_pairs), [0 * path.create_shares() for path in paths]
    for member, weight in model.list_weighted_members(output.pattern):
        attribution, factor = member.compute_attributions(paths, class_pairs), beta * weight * torch.ones_like(base)
        base = base + factor * attribution.base
        for path, total, contributions in zip(paths, totals, attribution.contributions, strict=True):
            total.add_(contributions * path.broadcast_rows(factor))
    for v in (v for v in fractions if imputed_views[v] is not views[v]):  # estimated cells are part of the base
        is_missing = torch.from_numpy(np.isnan(as_dense(views[v])))
        base, totals[v] = base + (totals[v] * is_missing).sum(1), totals[v].masked_fill(is_missing, 0)
    matrices = [path.to_matrix(total) for path, total in zip(paths, totals, strict=True)]
    signs = [path.to_matrix(path.compute_signs()) for path in paths]
    return Attribution(class_pairs.numpy(), score.numpy(), base.numpy(), matrices, signs)
