"""The view networks as a member: phase 1 on real rows, oversampling, and phase 2 on the balanced rows."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tmlc_dist.data.splitting.splits import Task
from tmlc_dist.features import MultiViewFeatures, transform_views
from tmlc_dist.members.base import EnsembleMember, ModelSpec
from tmlc_dist.members.context import TrainingContext, TrainingData
from tmlc_dist.members.recipes import make_recipe
from tmlc_dist.members.view_networks.initializers import HeldOutLogits
from tmlc_dist.members.view_networks.network import ViewNetworks, copy_encoders
from tmlc_dist.members.view_networks.steps import create_view_step
from tmlc_dist.optimization.adam import Adam, release_parameters
from tmlc_dist.optimization.batches import Batches, TrainingRows
from tmlc_dist.optimization.evidence import compute_view_evidence
from tmlc_dist.optimization.feature_store import FeatureBlock
from tmlc_dist.optimization.loop import Phase, Stage, Trainer
from tmlc_dist.oversampling.interpolation import EMPTY_CENTRE_SAMPLE, CentreSample, iter_mixtures
from tmlc_dist.support.tensors import select_prefix
from tmlc_dist.uncertainty.held_out import HeldOutCases, compute_balanced_weights, compute_view_support

PHASE_1, PHASE_2 = Stage("phase 1", 1), Stage("phase 2", 2)
REFIT = Stage("view network refit", 6)


class ViewNetworksMember(EnsembleMember):
    """The only member that reads `ViewFeatures.values`, so it may fold its heads into the transforms."""

    name = "view_networks"
    # The initializer's held-out evidence of each view, (H, V, K, Q), and the keys of those cases. None after training.
    case_evidence: Tensor | None
    case_keys: Tensor | None

    def __init__(
        self, spec: ModelSpec, heads: list[Tensor] | None = None, single_view_heads: list[Tensor] | None = None
    ) -> None:
        super().__init__()
        self.recipe = make_recipe(spec.config, spec.encoders is not None)
        encoders = None if spec.encoders is None else copy_encoders(spec.view_names, spec.encoders)
        self.network = ViewNetworks(spec.transforms, spec.class_count, spec.config, encoders).eval()
        for head, weights in zip(self.network.heads, heads or (), strict=False):
            head.data = weights
        self.single_view = None if single_view_heads is None else ViewNetworksMember(spec, single_view_heads)
        self.register_buffer("case_evidence", None)
        self.register_buffer("case_keys", None)

    @classmethod
    def from_state_dict(cls, spec: ModelSpec, state: dict[str, Tensor]) -> Self:
        member = cls(spec, single_view_heads=[] if select_prefix(state, "single_view") else None)
        member.case_evidence, member.case_keys = state.get("case_evidence"), state.get("case_keys")
        member.load_state_dict(state)
        return member

    def compute_evidence(self, features: MultiViewFeatures) -> Tensor:
        return self.compute_outputs(features)[0]

    def compute_outputs(self, features: MultiViewFeatures) -> tuple[Tensor, Tensor]:
        objective, logits = self.recipe.objective, self.network(features)
        # In float32, softplus rounds differently depending on a row's index in the batch.
        dtype = torch.float32 if torch.compiler.is_exporting() else torch.float64
        evidence = compute_view_evidence(lambda z: objective.activation(z.to(dtype)).float(), logits, features.discount)
        evidence = evidence.nan_to_num(0, posinf=0).clamp(max=1e30)  # input near the float32 limit overflows
        return objective.fusion(evidence, features.discount), evidence

    def get_single_view_member(self) -> EnsembleMember | None:
        return self.single_view

    def pop_case_evidence(self, cases: HeldOutCases, indices: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return which of the `cases` at `indices` the initializer scored, and their evidence, (H, V, K, ·)."""
        evidence, keys, self.case_evidence, self.case_keys = self.case_evidence, self.case_keys, None, None
        if evidence is None or keys is None:
            return None
        _, matched, columns = np.intersect1d(_compute_case_keys(cases)[indices], keys, return_indices=True)
        return torch.from_numpy(matched), evidence[..., columns]

    def compute_scores(self, features: MultiViewFeatures) -> Tensor:
        evidence = self.compute_evidence(features)
        return evidence if self.recipe.is_calibrated else evidence.log1p()

    def convert_held_out_logits(self, held_out: HeldOutLogits, task: Task, sampled_rows: np.ndarray) -> HeldOutCases:
        """The cases of a closed-form initialization, whose sample has the input rows `sampled_rows`."""
        logits, discount, distance, rows, weights, is_one_shot = held_out
        self.case_evidence = compute_view_evidence(self.recipe.objective.activation, logits, discount)
        evidence = self.case_evidence[0]
        outputs = self.recipe.objective.fusion(evidence, discount), discount, distance, compute_view_support(evidence)
        cases = replace(
            _create_cases(task, sampled_rows[rows.numpy()], *outputs), weights=weights, one_shot=is_one_shot
        )
        self.case_keys = _compute_case_keys(cases)
        return cases

    def fit(self, data: TrainingData, context: TrainingContext) -> HeldOutCases | None:
        self._train_phases(data, context)
        if not _needs_refit(data):
            self._fold_heads(data, context)
        if data.calibration is None or not data.masks.unseen.any():
            return data.calibration
        with context.recorder.time_stage("calibrate"):
            return data.calibration.replace_classes(self._score_unseen_rows(data, context))

    def refit(self, data: TrainingData, context: TrainingContext) -> None:
        if _needs_refit(data):
            masks = replace(data.masks, gradient=data.masks.gradient | data.masks.unseen)
            self._train_phases(replace(data, masks=masks), context, is_refit=True)
            self._fold_heads(data, context)

    def _fold_heads(self, data: TrainingData, context: TrainingContext) -> None:
        if self.network.encoders:
            return
        members, class_count = list(filter(None, (self, self.single_view))), len(data.class_counts)
        joined = (
            torch.cat(heads).detach() for heads in zip(*(member.network.heads for member in members), strict=True)
        )
        pairs = zip(data.transforms, joined, strict=True)
        data.transforms[:], heads = zip(*(transform.fold_head(head) for transform, head in pairs), strict=True)
        for i, member in enumerate(members):
            member.network = ViewNetworks(data.transforms, class_count, context.config, None).eval()
            member.network.load_state_dict({f"heads.{v}": head.split(class_count)[i] for v, head in enumerate(heads)})

    def _train_phases(self, data: TrainingData, context: TrainingContext, is_refit: bool = False) -> None:
        """With `is_refit`, run one more phase on real rows, with the settings of phase 1."""
        config, group, recorder, recipe = context.config, context.group, context.recorder, self.recipe
        row_indices, view_count = np.flatnonzero(data.masks.gradient), len(data.transforms)
        labels = data.task.codes[row_indices]
        counts = np.bincount(labels, minlength=len(data.class_counts))
        oversampler = None if is_refit else recipe.oversampler
        centres = oversampler.sample_centres(labels) if oversampler else EMPTY_CENTRE_SAMPLE
        pseudo_counts = np.bincount(labels[centres.centres], centres.copies, len(counts)).astype(int)
        if pseudo_counts.any():
            size = (counts + pseudo_counts)[pseudo_counts > 0].max()
            note = " (the cap on pseudo-rows)" if size < counts.max() else ""
            recorder.log_message(
                f"Balancing will add {pseudo_counts.sum():,} pseudo-rows, filling classes to {size:,}{note}."
            )
        ranks = np.searchsorted(group.gather_objects(data.shard.stop), row_indices, "right")  # which read each row
        layout = data.create_layout(self.network.spans)
        rows = group.run_on_all_ranks(lambda: TrainingRows(labels, ranks, group.size, centres, layout, config, group))
        if rows.store.is_streamed:
            context.is_streamed = True
            recorder.log_message(
                f"The rows exceed `memory_gb`, so they are streamed from disk in {rows.block_count:,} blocks."
            )

        # Scale `pull` by sqrt(`landmarks` / row count): initial weights from a small sample are less reliable.
        proximal_weight = config.pull * min(1, config.landmarks / counts.sum()) ** 0.5 / view_count / counts.sum()
        optimizer = Adam(self.network.to(context.device), config.weight_decay, proximal_weight)
        beta = float(data.calibration.beta) if data.calibration else 1.0

        def train_phase(stage: Stage, class_sizes: np.ndarray) -> None:
            objective = recipe.objective.with_class_sizes(torch.tensor(class_sizes, device=context.device), beta)
            sizes = len(row_indices), view_count * len(counts), len(optimizer.weights)
            number = 2 if stage == PHASE_2 else 1
            epochs, batch_size = recipe.plan_phase(number, *sizes)
            phase = Phase(stage, epochs, config.learning_rates[number - 1], config.falling_rate, objective)
            recorder.train_phase(
                trainer, phase, Batches(rows, stage == PHASE_2, batch_size, context.device), not is_refit
            )

        def load_rows() -> None:
            for indices, views in data.shard.iter_rows(data.masks.gradient, _sum_footprints(data)):
                block = FeatureBlock.from_features(transform_views(data.transforms, views))
                rows.store.write_rows(np.searchsorted(row_indices, indices), block)

        with closing(rows.store):
            step = create_view_step(self.network, optimizer.gradient, group)
            trainer = Trainer(self.network, optimizer, step, group, config.seed)
            with recorder.time_stage("load"):
                group.run_on_all_ranks(load_rows)
            train_phase(REFIT if is_refit else PHASE_1, counts)
            with recorder.time_stage("oversample"):
                if len(centres.centres):
                    self._write_pseudo_rows(data, context, rows, centres, row_indices)
            if not is_refit:
                train_phase(PHASE_2, counts + pseudo_counts)
        release_parameters(self.network)

    def _write_pseudo_rows(
        self,
        data: TrainingData,
        context: TrainingContext,
        rows: TrainingRows,
        centres: CentreSample,
        row_indices: np.ndarray,
    ) -> None:
        """`row_indices` are the input rows of the real rows in `rows`."""
        group, spans, shape = context.group, self.network.spans, (len(data.transforms), len(data.class_counts))

        def iter_evidence() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
            for ids, block in rows.store.iter_rows(rows.real_count, sum(spans) + 2 * shape[0] * shape[1]):
                features = block.to_device(context.device).to_features(spans)
                with torch.no_grad():
                    consensus, evidence = self.compute_outputs(features)
                yield ids, evidence.cpu().numpy(), features.discount.cpu().numpy(), consensus.cpu().numpy()

        if (plan := context.plans.get(self.name)) is None:
            assert self.recipe.oversampler is not None
            labels, is_local = data.task.codes[row_indices], data.shard.contains_rows(row_indices)
            plan = self.recipe.oversampler.plan_mixtures(centres, labels, is_local, shape, iter_evidence, group)
            for (
                v
            ) in rows.store.layout.mean_nonzeros:  # a mixture of sparse rows would be dense, so it copies its centre
                plan.weights[:, v] = plan.weights[:, v].any(1, keepdims=True) * np.eye(plan.parents.shape[1])[0]
            plan = context.plans[self.name] = replace(plan, parents=row_indices[plan.parents])
            if plan.recall < 1:
                context.recorder.log_message(f"Approximate neighbour search: recall {plan.recall:.3f} on a sample.")
        plan = replace(plan, parents=np.searchsorted(row_indices, plan.parents))
        for mixtures, dense in iter_mixtures(plan, rows.store.dense, spans, group):
            block = FeatureBlock(torch.from_numpy(dense), rows.store.gather_sparse(plan.parents[mixtures, 0], group))
            group.run_on_all_ranks(partial(rows.write_mixtures, mixtures, block))

    def _score_unseen_rows(self, data: TrainingData, context: TrainingContext) -> HeldOutCases:
        @torch.no_grad()
        def score_shard() -> list[tuple[Tensor, ...]]:
            outputs = []
            footprint = _sum_footprints(data) + 2 * len(data.transforms) * len(data.class_counts)
            for _, views in data.shard.iter_rows(data.masks.unseen, footprint):
                consensus, evidence = self.compute_outputs(features := transform_views(data.transforms, views))
                outputs.append((consensus, features.discount, features.distance, compute_view_support(evidence)))
            return outputs  # type: ignore[return-value]

        chunks = (
            chunk
            for rank in context.group.gather_objects(context.group.run_on_all_ranks(score_shard))
            for chunk in rank
        )
        outputs = (torch.cat(parts, 1) for parts in zip(*chunks, strict=True))
        return _create_cases(data.task, np.flatnonzero(data.masks.unseen), *outputs)


def _needs_refit(data: TrainingData) -> bool:
    """Random validation rows are redundant with the others. The latest rows are not, as they show what has changed."""
    return data.task.times is not None and data.calibration is not None and bool(data.masks.unseen.any())


def _compute_case_keys(cases: HeldOutCases) -> Tensor:
    """A case's row, or a negative index for a one-shot case, since those repeat rows."""
    return torch.where(cases.one_shot, -cases.one_shot.cumsum(0), cases.rows)


def _sum_footprints(data: TrainingData) -> int:
    return sum(transform.footprint + 1 for transform in data.transforms)


def _create_cases(
    task: Task, rows: np.ndarray, consensus: Tensor, discount: Tensor, distance: Tensor, support: Tensor
) -> HeldOutCases:
    truth, groups = (torch.from_numpy(values[rows]).long() for values in (task.codes, task.groups))
    weights, is_one_shot = compute_balanced_weights(truth, len(task.classes)), truth < 0
    return HeldOutCases(
        consensus, discount, distance, support, truth, weights, torch.from_numpy(rows), groups, is_one_shot
    )
