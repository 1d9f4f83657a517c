"""Training the joint network, in three stages.

It first trains without the validation rows. If that helps the ensemble, a short trial shows whether pseudo-rows do.
The refit then trains on every row, with pseudo-rows only if the trial gained, and with views dropped at random.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import relu

from tmlc_dist import opinions
from tmlc_dist.features import clean_views
from tmlc_dist.members.context import TrainingContext, TrainingData
from tmlc_dist.members.joint_network.encoding import PiecewiseEncoder
from tmlc_dist.members.joint_network.network import JointNetwork
from tmlc_dist.members.joint_network.steps import Dropout, open_joint_step
from tmlc_dist.members.recipes import make_recipe
from tmlc_dist.members.weighting import Blend, fit_blend, is_improvement
from tmlc_dist.optimization.adam import Adam, release_parameters
from tmlc_dist.optimization.batches import SampledBatches, TrainingRows
from tmlc_dist.optimization.feature_store import FeatureBlock, collect_sparse_rows, send_block
from tmlc_dist.optimization.loop import Phase, Stage, Trainer
from tmlc_dist.optimization.losses import CrossEntropy
from tmlc_dist.oversampling.interpolation import EMPTY_CENTRE_SAMPLE, MixturePlan, mix_parents
from tmlc_dist.support.memory import iter_row_chunks
from tmlc_dist.support.process_group import SINGLE_PROCESS
from tmlc_dist.support.seeds import create_rng
from tmlc_dist.support.torch_state import limit_threads
from tmlc_dist.uncertainty.held_out import HeldOutCases, compute_balanced_weights

FIT, TRIAL, REFIT = Stage("joint network", 3), Stage("oversampling trial", 4), Stage("joint network refit", 5)
# Each stage's fractions of `Schedule.sample_count` and of `Schedule.learning_rate`.
STAGE_FRACTIONS = {FIT: (1, 1), TRIAL: (0.15, 0.3), REFIT: (0.4, 0.4)}
MAX_VIEW_DROPOUT, VIEW_DROPOUT_PER_LOSS = 0.1, 0.15
MAX_EPOCHS = 10  # an epoch here is only the interval between two checkpoints


class JointTrainer:
    """Holds the encoded usable rows. An id is an index in `row_indices`, `labels` and `is_validation`."""

    def __init__(
        self, name: str, encoder: PiecewiseEncoder, network: JointNetwork, data: TrainingData, context: TrainingContext
    ) -> None:
        config, group, recipe = context.config, context.group, make_recipe(context.config).joint
        assert recipe is not None
        self.name, self.network, self.data, self.context = name, network.to(context.device), data, context
        self.oversampler, self.row_indices = recipe.oversampler, np.flatnonzero(data.masks.usable)
        self.labels, self.is_validation = data.task.codes[self.row_indices], data.masks.validation[self.row_indices]
        row_count, train_ids = len(self.labels), np.flatnonzero(~self.is_validation)
        centres = self.oversampler.sample_centres(self.labels[train_ids]) if self.oversampler else EMPTY_CENTRE_SAMPLE
        self.centres = replace(centres, centres=train_ids[centres.centres])
        self.optimizer = Adam(network, recipe.choose_weight_decay(row_count), 0, decoupled=True, beta2=0.99)
        input_count = sum(network.spans) + sum(map(len, network.tables))
        self.schedule = recipe.plan_schedule(row_count, input_count, len(self.optimizer.weights), group.size)
        # Rows are partitioned at random, so that the microbatches are alike even if the file is sorted by class.
        count, layout = self.schedule.microbatch_count, data.create_layout(network.spans)
        partition = create_rng(config.seed, "lanes").permutation(row_count) % count  # the string is part of the seed
        self.rows = group.run_on_all_ranks(
            lambda: TrainingRows(self.labels, partition, count, self.centres, layout, config, group)
        )
        context.resources.callback(self.rows.store.close)
        context.is_streamed |= self.rows.store.is_streamed
        self.group = group if count > 1 else SINGLE_PROCESS  # a single microbatch is trained by rank 0 alone
        self._has_pseudo_rows = False
        with context.recorder.time_stage("load"):
            self._load_rows(encoder)

    def train_without_validation_rows(self) -> HeldOutCases:
        """Returns the network's evidence for the validation rows."""

        def train() -> HeldOutCases:
            self._train_stage(FIT, with_pseudo_rows=False)
            cases, blend = self._evaluate_validation_rows()
            return self._try_oversampling(cases, blend) if any(blend.weights) and len(self.centres.centres) else cases

        return self._run_on_trainers(train)

    def train_on_all_rows(self) -> None:
        def train() -> None:
            plan = self.context.plans.get(self.name)
            if plan and not self._has_pseudo_rows:
                self._write_pseudo_rows(plan)
            self._train_stage(REFIT, with_pseudo_rows=plan is not None)

        self._run_on_trainers(train)
        release_parameters(self.network)

    def _run_on_trainers[T](self, work: Callable[[], T]) -> T:
        """Run `work` on the ranks of `self.group`, and give every rank its result, weights and plans."""
        context = self.context
        if self.group.size == context.group.size:
            return work()
        result, state, context.plans = context.group.run_on_rank_zero(
            lambda: (work(), {name: value.cpu() for name, value in self.network.state_dict().items()}, context.plans)
        )
        self.network.load_state_dict(state)
        return result

    def _load_rows(self, encoder: PiecewiseEncoder) -> None:
        """Read this rank's shard, and send each row to the rank that holds its partition."""
        group, store, transforms = self.context.group, self.rows.store, self.data.transforms
        view_columns = self.network.view_columns.cpu()

        def encode_rows(views: list[np.ndarray]) -> FeatureBlock:
            features = clean_views(transforms, views)
            dense = encoder.encode_views(features.views)
            if not features.discount.all():
                dense *= (features.discount.T > 0).float() @ view_columns
            return FeatureBlock(dense, collect_sparse_rows(features.views))

        chunks = (
            (np.searchsorted(self.row_indices, indices), encode_rows(views))
            for indices, views in self.data.shard.iter_rows(self.data.masks.usable, store.layout.footprint)
        )
        empty = np.empty(0, np.int64), store.read_slots(0, 0)
        while True:
            ids, block = chunk = group.run_on_all_ranks(lambda: next(chunks, empty))
            if all(group.gather_objects(chunk is empty)):
                return
            received = send_block(group, self.rows.partition[ids] % group.size, ids, block)
            group.run_on_all_ranks(partial(store.write_rows, *received))

    def _train_stage(self, stage: Stage, with_pseudo_rows: bool) -> None:
        context, network, (length_fraction, rate_fraction) = self.context, self.network, STAGE_FRACTIONS[stage]
        class_count, is_used = len(self.data.class_counts), ~self.is_validation | (stage == REFIT)
        counts, pseudo_labels = (
            np.bincount(self.labels[is_used], minlength=class_count),
            self.labels[self.centres.centres],
        )
        # Classes are sampled by the square root of their size, and logit adjustment corrects the remaining imbalance.
        mass, pseudo_counts = np.sqrt(counts), with_pseudo_rows * np.bincount(pseudo_labels, minlength=class_count)
        real_weights = (mass / counts.clip(min=1))[self.labels] * is_used
        weights = np.r_[real_weights, (with_pseudo_rows * mass / pseudo_counts.clip(min=1))[pseudo_labels]]
        if (sample_weights := self.data.task.weights) is not None:
            relative = sample_weights[self.row_indices]
            relative = (
                relative / (np.bincount(self.labels, relative) / np.bincount(self.labels).clip(min=1))[self.labels]
            )
            weights *= np.r_[relative, relative[self.centres.centres]]
        class_sizes = torch.tensor(mass * (1 + (pseudo_counts > 0)), dtype=torch.float32, device=context.device)

        sample_count, seed = length_fraction * self.schedule.sample_count, context.config.seed
        epochs = min(MAX_EPOCHS, math.ceil(sample_count / len(self.labels)))
        batches = SampledBatches(self.rows, weights, sample_count / epochs, self.schedule.batch_size, context.device)
        dropout = Dropout.sample_tables(network, self._choose_view_dropout() if stage == REFIT else 0, seed)
        objective = CrossEntropy(relu, opinions.consensus).with_class_sizes(class_sizes, 1)
        phase = Phase(stage, epochs, rate_fraction * self.schedule.learning_rate, True, objective, warmup_fraction=0.05)
        with open_joint_step(
            network, self.optimizer.gradient, dropout, self.schedule.microbatch_count, self.group
        ) as step:
            trainer = Trainer(network, self.optimizer, step, self.group, seed)
            context.recorder.train_phase(trainer, phase, batches, checkpointed=stage != TRIAL)

    def _choose_view_dropout(self) -> float:
        """The fraction of rows that lose a view. Their loss stays high, and must not dominate that of the others."""
        losses = [point.loss for point in self.context.recorder.history if point.phase == FIT.number]
        return min(MAX_VIEW_DROPOUT, VIEW_DROPOUT_PER_LOSS * losses[-1])

    def _compute_evidence(self, block: FeatureBlock, discount: Tensor) -> Tensor:
        device = self.context.device
        with torch.no_grad(), limit_threads(1):  # the thread count would change the rounding
            return self.network.compute_evidence(block.to_device(device), discount.to(device)).cpu()

    def _evaluate_validation_rows(self) -> tuple[HeldOutCases, Blend]:
        """The network's evidence for the held-out cases that are validation rows, and its blend with the model's."""
        cases, device = self.data.calibration, self.context.device
        assert cases is not None
        shared = cases.select_cases(~cases.one_shot & torch.from_numpy(self.data.masks.validation)[cases.rows])
        block = self.rows.store.gather_rows(np.searchsorted(self.row_indices, shared.rows.numpy()), self.group)
        with limit_threads(1):
            weights = compute_balanced_weights(shared.truth, 1)
            self.network.fit_absence_factors(block.to_device(device), shared.truth.to(device), weights.to(device))
        evidence = self._compute_evidence(block, shared.discount)
        return replace(shared, consensus=evidence), fit_blend(shared, evidence)

    def _try_oversampling(self, cases: HeldOutCases, blend: Blend) -> HeldOutCases:
        """Keep the network of a trial with pseudo-rows if it improves on `blend`. Returns the kept one's evidence."""
        recorder = self.context.recorder
        with recorder.time_stage("oversample"):
            self._write_pseudo_rows(plan := self._plan_mixtures())
        state = copy.deepcopy(self.network.state_dict())
        self._train_stage(TRIAL, with_pseudo_rows=True)
        trial_cases, trial = self._evaluate_validation_rows()
        if any(trial.weights) and is_improvement(
            blend, trial, torch.from_numpy(np.unique(self.labels[self.centres.centres]))
        ):
            message = (
                f"Oversampling helps the rare classes on validation rows: {len(plan.copies):,} pseudo-rows are kept."
            )
            recorder.log_message(message)
            self.context.plans[self.name] = plan
            return trial_cases
        recorder.log_message("Oversampling does not help the rare classes on validation rows, so it is skipped.")
        self.network.load_state_dict(state)
        return cases

    def _plan_mixtures(self) -> MixturePlan:
        assert self.oversampler is not None
        flag_columns = np.cumsum(self.network.spans) - 1

        def iter_evidence(mask: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
            for ids in np.array_split(selected := np.flatnonzero(mask), len(selected) // 2048 + 1):
                block = self.rows.store.gather_rows(ids, self.group)
                presence = block.dense[:, flag_columns].T.contiguous()
                yield ids, presence.numpy(), self._compute_evidence(block, presence).numpy()

        is_dense = np.array([not transform.is_sparse for transform in self.data.transforms])
        labels = np.where(self.is_validation, -1, self.labels)
        plan = self.oversampler.plan_mixtures(self.centres, labels, is_dense, iter_evidence)
        # Every rank has computed the plan, but different processors may round differently.
        return self.group.run_on_rank_zero(lambda: replace(plan, parents=self.row_indices[plan.parents]))

    def _write_pseudo_rows(self, plan: MixturePlan) -> None:
        """Each rank mixes whole parents. A sum of partial mixtures would round differently from one process."""
        parents, store = np.searchsorted(self.row_indices, plan.parents), self.rows.store
        for chunk in iter_row_chunks(len(parents), parents.shape[1] * store.layout.footprint):
            ids, index = np.unique(parents[chunk], return_inverse=True)
            dense = mix_parents(
                store.dense.gather_rows(ids, self.group), index, plan.weights[chunk], self.network.spans
            )
            block = FeatureBlock(torch.from_numpy(dense), store.gather_sparse(parents[chunk, 0], self.group))
            self.group.run_on_all_ranks(partial(self.rows.write_mixtures, chunk, block))
        self._has_pseudo_rows = True
