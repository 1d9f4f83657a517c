"""Methods that are settings of the core loop (`config.METHODS`), with all of `TMLCClassifier`'s parameters."""

from functools import partialmethod

from tmlc_dist.estimator import TMLCClassifier


class TMC(TMLCClassifier):
    """Han, Zhang, Fu and Zhou, "Trusted Multi-View Classification", ICLR 2021."""

    __init__ = partialmethod(TMLCClassifier.__init__, method="tmc")


class ECML(TMLCClassifier):
    """Xu, Si, Guan, Zhao, Wu and Gao, "Reliable Conflictive Multi-View Learning", AAAI 2024."""

    __init__ = partialmethod(TMLCClassifier.__init__, method="ecml")
