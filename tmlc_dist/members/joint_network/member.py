"""The joint network as a member."""

from collections.abc import Sequence
from typing import Self

from torch import Tensor

from tmlc_dist.features import MultiViewFeatures
from tmlc_dist.features.paths import FeaturePath, interpolate_linearly
from tmlc_dist.members.base import EnsembleMember, ModelSpec
from tmlc_dist.members.context import TrainingContext, TrainingData
from tmlc_dist.members.joint_network.encoding import PiecewiseEncoder, join_columns
from tmlc_dist.members.joint_network.network import DEPTH, JointNetwork
from tmlc_dist.members.joint_network.training import JointTrainer
from tmlc_dist.members.recipes import make_recipe
from tmlc_dist.members.weighting import MIN_HELD_OUT_COUNT
from tmlc_dist.optimization.feature_store import FeatureBlock, collect_sparse_rows
from tmlc_dist.support.tensors import select_prefix
from tmlc_dist.uncertainty.held_out import HeldOutCases


class JointNetworkMember(EnsembleMember):
    name = "joint_network"

    def __init__(self, spec: ModelSpec, encoder: PiecewiseEncoder, width: int) -> None:
        super().__init__()
        sparse_inputs = {v: transform.input_count for v, transform in enumerate(spec.transforms) if transform.is_sparse}
        self.encoder = encoder
        self.network = JointNetwork(encoder.spans.tolist(), sparse_inputs, spec.class_count, width, spec.config.seed)
        self._trainer: JointTrainer | None = None  # holds the encoded rows between `fit` and `refit`

    @classmethod
    def create(cls, spec: ModelSpec, data: TrainingData, context: TrainingContext) -> Self | None:
        recipe, row_count = make_recipe(spec.config).joint, int(data.class_counts.sum())
        if recipe is None:
            return None
        if not recipe.is_applicable(row_count, spec.class_count, sum(view.width for view in data.task.schema)):
            if recipe.oversampler:
                context.recorder.log_message(
                    "The rows are too few for a joint network or oversampling to help, so both are skipped."
                )
            return None
        if data.masks.validation.sum() < MIN_HELD_OUT_COUNT:
            context.recorder.log_message(
                "Too few rows or groups can be held out to validate a joint network, so it is skipped."
            )
            return None
        arguments = spec.transforms, data.transform_sample, data.statistics.moments
        encoder = context.group.run_on_rank_zero(lambda: PiecewiseEncoder.fit(*arguments))
        return cls(spec, encoder, recipe.choose_width(row_count))

    @classmethod
    def from_state_dict(cls, spec: ModelSpec, state: dict[str, Tensor]) -> Self:
        encoder = PiecewiseEncoder.from_state_dict(select_prefix(state, "encoder"))
        member = cls(spec, encoder, state[f"network.layers.{DEPTH}.weight"].shape[1])
        member.load_state_dict(state)
        return member

    def fit(self, data: TrainingData, context: TrainingContext) -> HeldOutCases | None:
        self._trainer = JointTrainer(self.name, self.encoder, self.network, data, context)
        return self._trainer.train_without_validation_rows()

    def refit(self, data: TrainingData, context: TrainingContext) -> None:
        trainer, self._trainer = (
            self._trainer or JointTrainer(self.name, self.encoder, self.network, data, context),
            None,
        )
        trainer.train_on_all_rows()

    @property
    def footprint(self) -> int:
        return sum(self.network.spans)

    def compute_evidence(self, features: MultiViewFeatures) -> Tensor:
        dense = self.encoder.encode_views(features.views)
        block = FeatureBlock(dense, collect_sparse_rows(features.views))
        return self.network.compute_evidence(block, features.discount).nan_to_num(0)

    def compute_path_scores(self, paths: Sequence[FeaturePath], shares: Sequence[Tensor], steps: Tensor) -> Tensor:
        """The path is straight in the encoded columns, since the gradient of a ramp is discontinuous."""
        start = self.encoder.encode_views([path.features._replace(cleaned=path.baseline) for path in paths])
        end = self.encoder.encode_views([path.features for path in paths])
        pairs = list(zip(paths, shares, strict=True))
        dense_shares = join_columns([path.baseline if path.features.sparse else share for path, share in pairs])
        dense = interpolate_linearly(start, end, dense_shares.index_select(1, self.encoder.source), steps)
        sparse = [
            path.interpolate_features(share, steps) if path.features.sparse else path.features for path, share in pairs
        ]
        discount = MultiViewFeatures([path.features for path in paths]).discount.repeat(1, len(steps))
        return self.network.compute_evidence(FeatureBlock(dense, collect_sparse_rows(sparse)), discount).nan_to_num(0)
