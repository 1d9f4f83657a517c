"""Conversion of the tensors of models stored in earlier formats to the present one."""

import torch
from torch import Tensor

from tmlc_dist.members.joint_network.encoding import SPARSE_ENCODING, PiecewiseEncoder, ViewEncoding
from tmlc_dist.support.tensors import add_prefix, select_prefix

type Tensors = dict[str, Tensor]

# Format 1 stored every kind of transform as one flat record.
_FORMAT_1_KEYS = {
    "fill": "cleaner.fill",
    "shift": "cleaner.shift",
    "root": "cleaner.root",
    "scale": "landmarks.scale",
    "landmarks": "landmarks.table",
    "reach": "landmarks.radius",
    "observed": "landmarks.observed",
}


def migrate_tensors(tensors: Tensors, version: int, view_count: int) -> Tensors:
    for migrate in (_migrate_format_1, _migrate_format_2)[version - 1 :]:
        tensors = migrate(tensors, view_count)
    return tensors


def _migrate_format_1(tensors: Tensors, view_count: int) -> Tensors:
    migrated = {name: value for name, value in tensors.items() if not name.startswith("view")}
    for v in range(view_count):
        state = select_prefix(tensors, f"view{v}")
        kind = "kernels" if "cosine" in state else "standardised" if "landmarks" in state else "scaler"
        if kind != "scaler":  # add the values under which the steps that format 1 lacked change nothing
            fence, empty = torch.full_like(state["fill"], torch.inf), state["fill"][:0]
            cleaner = {"low": -fence, "high": fence, "heavy": empty.long(), "knee": empty, "offset": empty}
            state = {_FORMAT_1_KEYS.get(name, name): value for name, value in state.items()}
            state |= add_prefix(cleaner, "cleaner") | {"sharpness": torch.tensor(0.7, dtype=torch.float32)}
        migrated |= add_prefix(state, f"view{v}.{kind}")
    if (truth := tensors.get("calibration.truth")) is not None:
        indices = torch.arange(len(truth))
        cases = {"support": torch.zeros(0, len(truth)), "rows": indices, "groups": indices, "one_shot": indices < 0}
        migrated |= add_prefix(cases, "calibration")
    return migrated


def _migrate_format_2(tensors: Tensors, view_count: int) -> Tensors:
    migrated = add_prefix(select_prefix(tensors, "network"), "member.view_networks.network")
    migrated["weight.view_networks"] = torch.tensor(1.0)
    migrated |= add_prefix(_complete_calibration(select_prefix(tensors, "calibration"), view_count), "calibration")
    for name, value in tensors.items():
        if name.endswith(".sparse.slots") and name.startswith("view"):  # one slot was the bias
            migrated[name.replace("slots", "max_nonzeros")] = value - 1
        elif name.startswith("view"):
            migrated[name.replace("sparse.features", "sparse.column_count")] = value
        if name.endswith(".cleaner.fill") and name.startswith("view"):  # every outlier is imputed, and is unfamiliar
            bound = torch.full_like(value, torch.inf)
            cleaner = {
                "codes": value[:0],
                "clip_fraction": value.new_zeros(()),
                "min_familiar": bound,
                "max_familiar": -bound,
            }
            migrated |= add_prefix(cleaner, name.removesuffix(".fill"))
    if network := select_prefix(tensors, "joint.network"):
        migrated["weight.joint_network"], network["absence_factors"] = network.pop("weight"), network.pop("remaining")
        states = (select_prefix(tensors, f"joint.view{v}.joint") for v in range(view_count))
        views = [
            ViewEncoding(*(s[name].numpy() for name in ViewEncoding._fields)) if s else SPARSE_ENCODING for s in states
        ]
        member = add_prefix(network, "network") | add_prefix(PiecewiseEncoder.from_views(views).state_dict(), "encoder")
        migrated |= add_prefix(member, "member.joint_network")
    return migrated


def _complete_calibration(state: Tensors, view_count: int) -> Tensors:
    """Add the held-out cases' per-view statistics, which format 1 lacks, also if it was saved again as format 2."""
    state = state and state | {"compares_class_support": torch.tensor(False)}
    if not state or len(state["support"]):
        return state
    support = state["consensus"].amax(0).repeat(view_count, 1)  # the consensus is the mean over the views
    return state | {"support": support, "discount": torch.ones_like(support), "distance": support * torch.nan}
