import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.support import ROOT, make_views
from tmlc_dist import opinions
from tmlc_dist.baselines import make
from tmlc_dist.errors import ConfigError


def test_importing_the_package_loads_no_method():
    code = "import sys, tmlc_dist.baselines; assert not {'torch', 'sklearn', 'imblearn'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("forest", "Choose from tlc, h2t"),
        ("no_such_module:Model", "PYTHONPATH"),
        ("sklearn.svm:Nothing", "Nothing"),
        ("sklearn.naive_bayes:GaussianNB", "taking `random_state`"),
        ("sklearn.svm:LinearSVC", "has no predict_proba"),
    ],
)
def test_a_name_that_gives_no_classifier_is_an_error(name, message):
    with pytest.raises(ConfigError, match=message):
        make(name, 0)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "imblearn.over_sampling", None)
    monkeypatch.delitem(sys.modules, "tmlc_dist.baselines.smote", raising=False)
    monkeypatch.delattr("tmlc_dist.baselines.smote", raising=False)
    with pytest.raises(ConfigError, match=r"tmlc-dist\[baselines\]"):
        make("smote-logistic", 0)


@pytest.mark.parametrize(("name", "setting"), [("dcp", {"epochs": 0}), ("tlc", {"hidden": ()}), ("h2t", {"view": "z"})])
def test_a_bad_parameter_is_named(name, setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        make(name, 0).set_params(**setting).fit(*make_views([5, 5]))


def test_the_documented_fusion_rule_becomes_a_method(tmp_path, monkeypatch):
    section = (ROOT / "docs/guides/research.md").read_text(encoding="utf-8").split("Add your own method")[1]
    (tmp_path / "my_methods.py").write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(opinions, "FUSIONS", dict(opinions.FUSIONS))
    model = make(re.search(r"my_methods:\w+", section)[0], 3)
    fusion = sys.modules.pop("my_methods").by_certainty

    # Certainties 3/4 and 1/2 give the weights 0.6 and 0.4.
    joint = fusion(torch.tensor([[[6.0], [0.0]], [[0.0], [2.0]]]), torch.ones(2, 1))
    np.testing.assert_allclose(joint[:, 0], [3.6, 0.8], rtol=1e-6)
    model.set_params(epochs=(200, 200)).fit(*make_views([30, 10]))
    views, labels = make_views([20, 20], seed=1)
    assert model.random_state == 3
    assert model.model_.config.fusion == "certainty" and opinions.FUSIONS["certainty"] is fusion
    assert model.score(views, labels) > 0.9
