"""Training a model's members, fitting their weights, and calibrating the result."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tmlc_dist.ensemble.model import Model
from tmlc_dist.ensemble.serialization import export_tensors
from tmlc_dist.members.base import EnsembleMember, ModelSpec
from tmlc_dist.members.context import TrainingContext, TrainingData
from tmlc_dist.members.registry import MEMBERS
from tmlc_dist.members.weighting import fit_member_weights
from tmlc_dist.optimization.checkpoints import TrainingState
from tmlc_dist.oversampling.interpolation import MixturePlan
from tmlc_dist.support.tensors import add_prefix, group_by_prefix, select_prefix
from tmlc_dist.support.torch_state import limit_threads
from tmlc_dist.uncertainty.calibration import Calibration
from tmlc_dist.uncertainty.held_out import HeldOutCases


class EnsembleTrainer:
    """Changes `model` in place. A checkpoint holds the model so far, and each member's held-out evidence and plan."""

    def __init__(self, model: Model, spec: ModelSpec, data: TrainingData, context: TrainingContext) -> None:
        self.model, self.spec, self.data, self.context = model, spec, data, context
        self.held_out: dict[str, HeldOutCases] = {}
        self.restored_members = set(model.members) if context.recorder.restored else set()
        self._restore_records(context.recorder.restored.tensors if context.recorder.restored else {})
        context.recorder.export_tensors = self._export_tensors

    def _restore_records(self, tensors: dict[str, Tensor]) -> None:
        held_out, plans = (group_by_prefix(select_prefix(tensors, prefix)) for prefix in ("held_out", "plan"))
        self.held_out |= {name: HeldOutCases(**held_out[name]) for name in MEMBERS if name in held_out}
        for name, plan in plans.items():
            arrays = (plan[key].numpy() for key in ("parents", "weights", "copies"))
            self.context.plans[name] = MixturePlan(*arrays, float(plan["recall"]))  # type: ignore[call-arg, arg-type]

    def train_members(self) -> None:
        recorder, (first_name, *later_names) = self.context.recorder, MEMBERS
        recorder.run_once(f"fit {first_name}", partial(self._fit_first_member, first_name))
        if self.model.calibration is None:
            return
        for name in later_names:
            recorder.run_once(f"fit {name}", partial(self._fit_member, name))
        recorder.run_once("weights", self._fit_weights)
        for name, member in self.model.members.items():
            refit = partial(member.refit, self._get_data(), self.context)
            is_trained = type(member).refit is not EnsembleMember.refit
            recorder.run_once(
                f"refit {name}", partial(self._train_or_reuse, name, "refit", refit) if is_trained else refit
            )

    def _get_data(self) -> TrainingData:
        return replace(self.data, calibration=self.model.calibration)

    def _fit_first_member(self, name: str) -> None:
        """Its held-out cases are those on which all later members are weighted."""
        cases = self.model.members[name].fit(self._get_data(), self.context)
        if cases is not None and cases is not self.model.calibration:
            self.model.calibration = Calibration.fit(cases)

    def _fit_member(self, name: str) -> None:
        model, data = self.model, self._get_data()
        member = model.members.get(name) or MEMBERS[name].create(self.spec, data, self.context)
        if member is not None:
            model.members[name], model.weights[name] = member, 0.0

            def fit() -> None:
                if cases := member.fit(data, self.context):
                    self.held_out[name] = cases

            self._train_or_reuse(name, "fit", fit)

    def _train_or_reuse(self, name: str, stage: str, train: Callable[[], None]) -> None:
        """Call `train` and store the member for other fits, unless one of them has stored it."""
        group, recorder = self.context.group, self.context.recorder
        checkpoints = None if name in self.restored_members else recorder.checkpoints  # those may be partly trained
        if (store := checkpoints and checkpoints.get_member_store(name, stage)) is None:
            train()
        elif state := group.run_on_rank_zero(store.restore):
            tensors = {key: value.clone() for key, value in state.tensors.items()}  # rounding depends on alignment
            member_state = select_prefix(tensors, f"member.{name}")
            self.model.members[name] = MEMBERS[name].from_state_dict(self.spec, member_state)
            self._restore_records(tensors)
            recorder.history += state.history
        else:
            point_count = len(recorder.history)
            train()
            tensors = {key: value for key, value in self._export_tensors().items() if f".{name}." in key}
            state = TrainingState(stage, 0, [], recorder.history[point_count:], tensors, {})
            group.run_on_rank_zero(partial(store.save, state))

    def _fit_weights(self) -> None:
        model, context = self.model, self.context
        calibration = model.calibration
        assert calibration is not None
        with limit_threads(1):  # the thread count would change the rounding
            stages = context.group.run_on_rank_zero(lambda: fit_member_weights(calibration, self.held_out))
        for names, blend in stages:
            model.weights |= zip(names, blend.weights, strict=True)
            if kept := [name.replace("_", " ") for name in names if model.weights[name]]:
                change = f"from {blend.loss_before:.3f} to {blend.loss_after:.3f}"
                context.recorder.log_message(f"The held-out loss falls {change} with: {', '.join(kept)}.")
                model.calibration = Calibration.fit(blend.cases)
        for name in [name for name, weight in model.weights.items() if not weight]:
            context.recorder.log_message(f"No gain on held-out rows from the {name.replace('_', ' ')}: left out.")
            del model.members[name], model.weights[name]
            context.plans.pop(name, None)
        context.cache.clear()
        self.held_out.clear()

    def _export_tensors(self) -> dict[str, Tensor]:
        tensors = export_tensors(self.model)
        for prefix, records in (("held_out", self.held_out), ("plan", self.context.plans)):
            for name, record in records.items():
                fields = {key: torch.as_tensor(value).clone() for key, value in vars(record).items()}
                tensors |= add_prefix(fields, f"{prefix}.{name}")
        return tensors
