"""Every kind of member, by name, in the order in which they are trained."""

from tmlc_dist.members.base import EnsembleMember
from tmlc_dist.members.joint_network.member import JointNetworkMember
from tmlc_dist.members.tabular.boosting import BoostingMember
from tmlc_dist.members.tabular.forest import ForestMember
from tmlc_dist.members.tabular.logistic import LogisticMember
from tmlc_dist.members.view_networks.member import ViewNetworksMember

# The first is in every model, with weight 1, and is the only one in the paper's recipe.
MEMBERS: dict[str, type[EnsembleMember]] = {
    member.name: member
    for member in (ViewNetworksMember, LogisticMember, ForestMember, BoostingMember, JointNetworkMember)
}
