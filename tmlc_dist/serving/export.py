"""A model as one ONNX file, traced from its own forward pass and its own rule for abstaining."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tmlc_dist import opinions
from tmlc_dist.data.names import format_list
from tmlc_dist.data.schema import View, describe_encoders
from tmlc_dist.ensemble.model import Model
from tmlc_dist.errors import ConfigError, ModelError, format_error, require_extra
from tmlc_dist.serving.stacking import StackedTransforms
from tmlc_dist.uncertainty.opinion import make_decision
from tmlc_dist.uncertainty.policy import Policy, gather_policies

with require_extra("onnx", "Exporting"):
    from onnx_ir.passes.common import CommonSubexpressionEliminationPass, DeduplicateHashedInitializersPass
    from onnxscript import ir
    from onnxscript import opset18 as op

MAX_ONNX_BYTES = 2**31 - 2**24  # an ONNX file holds 2 GiB
_SERVE_REMEDY = "Use `tmlc serve` for this model."


class _ExportedModel(nn.Module):
    """From one tensor for each view to the outputs, with rows first."""

    def __init__(self, model: Model, policy: Policy) -> None:
        super().__init__()
        self.model, self.policy, self.transforms = model, policy, StackedTransforms(model.transforms)
        self.members = nn.ModuleDict(model.members)  # the exporter finds parameters among a module's children
        pattern_count = model.patterns.observed.shape[1] if model.patterns else 0
        self.pattern_policies = list(map(policy.get_pattern_policy, range(pattern_count)))

    def forward(self, *views: Tensor) -> tuple[Tensor, ...]:
        views = tuple(map(_preprocess_view, self.model.schema, views, strict=True))
        imputed_views, fractions = list(views), {}
        for v, imputer in self.model.imputers.items():
            imputed_views[v], fractions[v] = imputer(views[v], self.model.transforms[v])
        output = self.model.combine_members(features := self.transforms(imputed_views), fractions)
        if self.model.centroids:
            distances = self.model.compute_centroid_distances(dict(enumerate(views)), features)
            output = output._replace(centroid_distance=distances)
        policy = self.policy if output.pattern is None else gather_policies(self.pattern_policies, output.pattern)
        decision = make_decision(output, self.model.calibration, policy)
        outputs = decision.probability.T, opinions.uncertainty(decision.joint), decision.reason > 0
        return outputs if decision.candidates is None else (*outputs, decision.candidates.T)


def _preprocess_view(view: View, rows: Tensor) -> Tensor:
    """`View.shift_matrix` and `View.scale_matrix`, in tensor operations."""
    if view.offsets:
        rows = (rows - torch.from_numpy(view.feature_offsets)).float()
    if view.expected_counts:
        is_observed = rows == rows
        sums = torch.where(is_observed, rows.abs(), 0).double().sum(1, keepdim=True)  # float32 can overflow
        totals = torch.where(is_observed, torch.tensor(view.expected_counts), 0).sum(1, keepdim=True)
        rows = (rows * (totals / torch.where(sums > 0, sums, 1))).float()
    return rows


def to_onnx(model: Model, policy: Policy | None = None) -> bytes:
    """One (rows, width) input per view: float32, or float64 with offsets. NaN is missing. The policy is fixed."""
    policy = policy or model.policy()
    inputs = [view.name for view in model.schema]
    outputs = ["probability", "uncertainty", "abstain", *(["candidates"] if policy.coverage else [])]
    encoders = (encoder for view in model.schema for encoder in view.encoders)
    if texts := sorted({e.column for e in encoders if e.outputs_token_counts or e.pretrained_model}):
        raise ConfigError(
            f"The model reads text or images from {format_list(texts)}, and ONNX cannot encode them. {_SERVE_REMEDY}"
        )
    if reserved := [name for name in inputs if name in outputs or not name]:
        raise ConfigError(
            f"An ONNX input cannot have an empty name or an output's, as the view {format_list(reserved)} has. "
            f"Train again with another name for it. {_SERVE_REMEDY}"
        )
    exported = _trace_model(model, policy)
    _name_values(exported.graph, inputs, outputs)
    if (
        sum(value.const_value.nbytes for value in exported.graph.initializers.values() if value.const_value)
        > MAX_ONNX_BYTES
    ):
        raise ConfigError(f"The model is larger than the 2 GiB that an ONNX file holds. {_SERVE_REMEDY}")
    exported.metadata_props["classes"] = json.dumps(model.classes.tolist())
    exported.metadata_props["features"] = json.dumps({view.name: view.features for view in model.schema})
    exported.metadata_props["encoders"] = json.dumps(describe_encoders(model.schema))
    return bytes(ir.to_proto(exported).SerializeToString())


def _trace_model(model: Model, policy: Policy) -> ir.Model:
    # With fewer than two example rows, torch would treat the row count as a constant.
    examples = tuple(torch.zeros(2, v.width, dtype=torch.float64 if v.offsets else None) for v in model.schema)
    rows = torch.export.Dim("rows")
    shapes = (tuple({0: rows} for _ in examples),)
    aten = torch.ops.aten
    try:
        with _suppress_warnings(), torch.no_grad():
            program = torch.onnx.export(
                _ExportedModel(model, policy).eval(),
                examples,
                dynamic_shapes=shapes,
                opset_version=op.version,
                custom_translation_table={
                    aten.nan_to_num.default: _translate_nan_to_num,
                    aten.softplus.default: _translate_softplus,
                },
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = format_error(error.__cause__ or error).splitlines()[0]
        raise ModelError(
            f"ONNX cannot hold this model ({cause}). An encoder or fusion rule of your own must use tensor operations "
            f"alone, and must not branch on their values. {_SERVE_REMEDY}"
        ) from error
    assert program is not None
    return CommonSubexpressionEliminationPass()(DeduplicateHashedInitializersPass()(program.model)).model


def _translate_nan_to_num(self: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    """`torch.nan_to_num` for float32 in three operators, where torch's own translation takes ten."""

    def make_constant(value: float) -> Any:
        return op.Constant(value_float=float(value))

    result, largest = op.Where(op.IsNaN(self), make_constant(nan or 0), self), torch.finfo(torch.float32).max
    for infinity, value in ((torch.inf, posinf), (-torch.inf, neginf)):
        if value is not None:
            result = op.Where(op.Equal(result, make_constant(infinity)), make_constant(value), result)
    return op.Clip(result, make_constant(-largest), make_constant(largest))


def _translate_softplus(self: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    """Without torch's two operators for large inputs, on which ONNX Runtime's own softplus is already exact."""
    if beta == 1:
        return op.Softplus(self)
    sharpness: Any = op.Constant(value_float=float(beta))
    return op.Div(op.Softplus(op.Mul(self, sharpness)), sharpness)


def _name_values(graph: ir.Graph, inputs: list[str], outputs: list[str]) -> None:
    """Name the inputs and outputs, and number the rest: torch's own names, such as `view_1`, can be a view's."""
    prefix = "_" * (1 + max(len(name) - len(name.lstrip("_")) for name in inputs))
    inner = [*graph.initializers.values()]
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
        inner += node.outputs
    for number, value in enumerate(inner):
        value.name = f"{prefix}{number}"
    for value, name in zip([*graph.inputs, *graph.outputs], inputs + outputs, strict=True):
        value.name = name


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """The exporter warns of its own deprecations and of libraries that the model does not use."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
