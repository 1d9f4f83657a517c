"""The last stage of a fit, which prepares the model for rows that lack views or features."""

import numpy as np

from tmlc_dist.data.matrices import Matrix, stack_rows
from tmlc_dist.ensemble.model import Model
from tmlc_dist.ensemble.pattern_fitting import fit_patterns, has_incomplete_patterns, sample_case_indices
from tmlc_dist.features.centroids import Centroids, restore_landmarks
from tmlc_dist.features.imputation import Imputer
from tmlc_dist.features.landmarks import LandmarkTransform
from tmlc_dist.members.context import TrainingData
from tmlc_dist.members.view_networks.member import ViewNetworksMember
from tmlc_dist.support.process_group import ProcessGroup
from tmlc_dist.support.torch_state import limit_threads
from tmlc_dist.uncertainty.patterns import PatternTable


def fit_incomplete_rows(model: Model, data: TrainingData, group: ProcessGroup) -> None:
    """Set the imputers, the centroids and the patterns of `model`. Makes one pass over the shards."""
    first_member, cases = next(iter(model.members.values())), model.calibration
    assert isinstance(first_member, ViewNetworksMember)
    if cases is None or not has_incomplete_patterns(model):
        first_member.case_evidence = first_member.case_keys = None
        return
    indices = sample_case_indices(model)
    held_out, rows = first_member.pop_case_evidence(cases, indices), cases.rows[indices].numpy()
    is_read = np.zeros(len(data.task.codes), bool)
    is_read[rows] = True
    by_rank = group.gather_objects(group.run_on_all_ranks(lambda: [x for _, x in data.shard.iter_rows(is_read)]))

    def fit_model() -> tuple[dict[int, Imputer], dict[int, Centroids], PatternTable | None]:
        chunks, order = (chunk for rank in by_rank for chunk in rank), np.unique(rows, return_inverse=True)[1]
        views = [stack_rows(matrices)[order] for matrices in zip(*chunks, strict=True)]
        wide_views = [v for v, view in enumerate(model.schema) if view.allows_missing_columns]
        model.centroids = {v: centroids for v in wide_views if (centroids := _fit_centroids(model, v, views[v]))}
        model.imputers = {v: Imputer.fit(model.transforms[v], views[v]) for v in wide_views}
        return model.imputers, model.centroids, fit_patterns(model, indices, views, held_out)

    with limit_threads(1):  # the thread count would change the rounding
        model.imputers, model.centroids, model.patterns = group.run_on_rank_zero(fit_model)


def _fit_centroids(model: Model, view_index: int, sample: Matrix) -> Centroids | None:
    """The model classifies its own landmarks, so the centroids disclose no more about the rows than those do."""
    transform = model.transforms[view_index]
    if not isinstance(transform, LandmarkTransform) or transform.is_constant:
        return None
    landmarks = transform.cleaner.restore_rows(restore_landmarks(transform)).contiguous().numpy()
    views = [
        landmarks if v == view_index else view.create_absent_rows(len(landmarks)) for v, view in enumerate(model.schema)
    ]
    return Centroids.fit(transform, model.compute_evidence(views).evidence[view_index].argmax(0), sample)
