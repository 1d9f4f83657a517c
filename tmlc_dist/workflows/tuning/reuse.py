"""Keys for what trials with the same seed share: the first stages of training, and unaffected members."""

import hashlib
from collections.abc import Collection, Iterable
from typing import NamedTuple

from tmlc_dist.config import RESOURCE_SETTINGS, Config
from tmlc_dist.members.recipes import make_recipe
from tmlc_dist.members.view_networks.member import PHASE_1, ViewNetworksMember

# The settings that affect one member alone. Any other setting is assumed to affect every member.
PRIVATE_SETTINGS = {
    "view_networks": ("sharpness", "pull"),
    "joint_network": ("joint_width", "joint_epochs", "joint_weight_decay"),
    "logistic_regression": (),
    "randomized_trees": ("forest_leaf_size",),
    "boosted_trees": ("boosting_depth", "boosting_penalty"),
}


class SharedStage(NamedTuple):
    """The point in training up to which all trials with the same `key` compute the same."""

    key: str
    stage: str
    epoch: int


def locate_shared_stage(config: Config) -> SharedStage:
    """The end of phase 1 if the view networks are then oversampled, or else the end of their training."""
    name, ignored = ViewNetworksMember.name, ("neighbors", "neighbor_scope")
    if not make_recipe(config).oversampler:
        return SharedStage(_hash_settings(config, [name], ignored), f"fit {name}", 0)
    first_phase = config.model_copy(update={"learning_rates": (config.learning_rates[0],) * 2})
    return SharedStage(_hash_settings(first_phase, [name], ignored), PHASE_1.name, config.epochs[0])


def hash_member_stage(config: Config, member: str, is_exact: bool) -> str:
    """Return a hash that is equal for the trials that can share `member`.

    The joint network decides on oversampling by its blend with the view networks. Unless `is_exact`, it is also reused
    beside other view networks, which might have led to the other decision.
    """
    dependencies = [member] if member in PRIVATE_SETTINGS else list(PRIVATE_SETTINGS)
    if is_exact and member == "joint_network":
        dependencies.append(ViewNetworksMember.name)
    return _hash_settings(config, dependencies)


def group_settings(names: Iterable[str]) -> list[list[str]]:
    """Group `names` by the member that they affect. Those that affect every member form one group."""
    members = {setting: member for member, settings in PRIVATE_SETTINGS.items() for setting in settings}
    groups: dict[str | None, list[str]] = {}
    for name in names:
        groups.setdefault(members.get(name), []).append(name)
    return list(groups.values())


def _hash_settings(config: Config, members: Collection[str], ignored: Collection[str] = ()) -> str:
    """Return a hash of the settings that affect `members`, without those in `ignored`."""
    unrelated = {setting for name, settings in PRIVATE_SETTINGS.items() if name not in members for setting in settings}
    settings = config.model_dump(exclude={*unrelated, *ignored, *RESOURCE_SETTINGS})
    return hashlib.sha256(repr((settings, "epochs" in config.chosen)).encode()).hexdigest()[:16]
