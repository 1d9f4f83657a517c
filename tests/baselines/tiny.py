"""Settings under which every method fits in a fraction of a second."""

from tmlc_dist.baselines import make

SETTINGS = {
    "tlc": {"hidden": (16, 16), "epochs": 12, "learning_rate": 0.02},
    "h2t": {"hidden": (16,), "epochs": 32},
    "tmc": {"epochs": (50, 0), "config": {"learning_rates": (0.2, 0.2)}},
    "ecml": {"epochs": (50, 0), "config": {"learning_rates": (0.2, 0.2)}},
    "dua-nets": {"code_size": 4, "epochs": (30, 5), "learning_rates": (0.02, 0.005), "embedding_steps": 16},
    "dcp": {"hidden": (32,), "code_size": 8, "epochs": 50, "learning_rate": 0.02},
    "uimc": {"completions": 5, "config": {"epochs": (50, 0), "learning_rates": (0.03, 0.03)}},
    "lightgbm": {"n_estimators": 20},
    "dmvls": {"hidden": 16, "code_size": 8, "epochs": 25, "learning_rate": 0.02},
}


def make_tiny_baseline(name, seed=0, **overrides):
    return make(name, seed).set_params(**SETTINGS.get(name, {}) | overrides)
