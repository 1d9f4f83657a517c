"""User-defined methods, for `--methods tests.workflows.methods:NAME`."""

import os

import numpy as np
from sklearn.naive_bayes import GaussianNB


class Bayes:
    def __init__(self, random_state):
        self.model = GaussianNB(var_smoothing=1e-3)

    def fit(self, views, y):
        self.model.fit(np.hstack(list(views.values())), y)

    def predict_proba(self, views):
        return self.model.predict_proba(np.hstack(list(views.values())))

    def predict(self, views):
        return self.predict_proba(views).argmax(1)


class Guess(Bayes):
    def predict(self, views):
        return np.zeros(len(views["a"]), int)


class NearlyBayes(Bayes):
    def predict(self, views):
        return np.append(super().predict(views)[:-1], 0)


class NeedsGroups(Bayes):
    def fit(self, views, y, groups):
        assert len(groups) == len(y) > len(set(groups))
        super().fit(views, y)


class Widths(Bayes):
    fitted_widths = None

    def fit(self, views, y):
        Widths.fitted_widths = [x.shape[1] for x in views.values()]
        super().fit(views, y)

    def predict_proba(self, views):
        return super().predict_proba({name: np.nan_to_num(x) for name, x in views.items()})


class Broken(Bayes):
    def fit(self, views, y):
        raise ZeroDivisionError("on purpose")


class CrashesOnce(Bayes):
    def fit(self, views, y):
        if not os.path.exists(marker := os.path.expanduser("~/crashed")):
            open(marker, "w").close()
            os._exit(1)
        super().fit(views, y)
