"""Exported models give the estimator's answers in ONNX Runtime."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from scipy import sparse

from tests.support import ROOT, make_views
from tmlc_dist import TMLCClassifier, opinions
from tmlc_dist.cli import main
from tmlc_dist.data import from_arrays
from tmlc_dist.errors import ConfigError, ModelError
from tmlc_dist.features import SparseFeatures
from tmlc_dist.serving.export import to_onnx
from tmlc_dist.serving.stacking import group_similar_views


def add_bad_cells(views):
    """Each row as it is, with missing cells and absent views, with a wild cell, and far from all others."""
    random, found = np.random.default_rng(0), {}
    for name, whole in views.items():
        view = whole[:200]
        holes, wild = np.where(random.random(view.shape) < 0.2, np.nan, view), view.copy()
        holes[random.random(len(view)) < 0.4], holes[0], wild[:, 0] = np.nan, np.nan, -9999
        far = view * random.uniform(1, 6, (len(view), 1))
        found[name] = np.vstack([view, holes, wild, far, np.full_like(view[:1], 3e38)]).astype(np.float32)
    return found


def assert_agrees(content, model, views):
    """Returns the outputs, by name."""
    onnx.checker.check_model(content, full_check=True)
    session, opinion = onnxruntime.InferenceSession(content), model.predict_opinion(views)
    assert [(each.name, each.type, each.shape) for each in session.get_inputs()] == [
        (name, "tensor(float)", ["rows", view.shape[1]]) for name, view in views.items()
    ]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes_.tolist()
    for rows in (slice(0), slice(1), slice(None)):
        outputs = session.run(None, {name: view[rows] for name, view in views.items()})
        found = dict(zip([each.name for each in session.get_outputs()], outputs, strict=True))
        np.testing.assert_allclose(found["probability"], opinion.probability[rows], atol=2e-4, strict=True)
        np.testing.assert_allclose(found["uncertainty"], opinion.uncertainty[rows], atol=2e-4, strict=True)
        np.testing.assert_array_equal(found["abstain"], opinion.abstain[rows], strict=True)
    assert 0 < opinion.abstain.mean() < 1
    return found


def test_the_paper_recipe_with_many_classes_and_awkward_view_names():
    views, labels = make_views([4] * 300, widths=(8, 5, 1))
    views = dict(zip(["where", "_0", "µ RNA/seq"], views.values(), strict=True))  # the first is one of torch's names
    model = TMLCClassifier("paper", epochs=(2, 1)).fit(views, labels)
    content = to_onnx(model.model_)
    assert_agrees(content, model, add_bad_cells(views))
    assert str(ROOT).encode() not in content


def test_the_joint_network_with_sparse_category_and_heavy_tailed_views():
    views, random = make_views([800], widths=(2, 2, 1), spread=0)[0], np.random.default_rng(0)
    labels = ((views["a"][:, 0] > 0) ^ (views["b"][:, 0] > 0)).astype(int)  # only the joint network can learn this
    table = pd.DataFrame(views["b"], columns=["u", "v"]).assign(site=random.choice(["north", "south"], len(labels)))
    views["a"][:, 1], views["c"] = np.sinh(3 * views["a"][:, 1]), np.exp(3 * views["c"])
    counts = random.poisson(0.004, (len(labels), 1200)).astype(np.float32)
    views |= {"b": table, "counts": sparse.csr_array(counts), "constant": 0 * views["c"]}
    model = TMLCClassifier(config={"joint": "always", "joint_epochs": 40, "members": ()}).fit(views, labels)
    assert model.model_.members.get("joint_network") and isinstance(model.model_.transforms[3], SparseFeatures)
    assert sorted(map(len, group_similar_views(model.model_.transforms))) == [1, 1, 3]
    one_hot = next(from_arrays(views, schema=model.model_.schema).iter_batches()).views[1]
    counts[:5] = random.poisson(0.065, (5, 1200))  # far more non-zeros than any training row
    assert_agrees(to_onnx(model.model_), model, add_bad_cells(views | {"b": one_hot, "counts": counts}))


def test_a_model_of_format_1():
    directory = ROOT / "tests/stored/format1"
    views = json.loads((directory / "answers.json").read_text())["views"]
    model = TMLCClassifier.load(directory / "default")
    assert_agrees(
        to_onnx(model.model_), model, add_bad_cells({name: np.array(x, np.float32) for name, x in views.items()})
    )


def test_the_command_fixes_the_policy_in_the_file_and_overwrites_nothing(tmp_path, capsys):
    widths = (8, 900, 5)
    views, labels = make_views([150, 80, 30], widths, spread=0.3)
    model = TMLCClassifier(class_frequencies=[5, 3, 1], target_error=0.05, false_alarm_rate=0.1).fit(views, labels)
    assert group_similar_views(model.model_.transforms) == [[1], [0, 2]]
    model.save(tmp_path / "run")
    command = ["export", f"{tmp_path}/run", "--out", f"{tmp_path}/m.onnx", "--coverage", "0.9"]
    command += ["--class-frequencies", "0=5,1=3,2=1", "--target-error", "0.05", "--false-alarm-rate", "0.1"]
    assert main(command) == 0
    rows = add_bad_cells(make_views([20, 20, 20], widths, seed=1, spread=0.3)[0])
    found = assert_agrees((tmp_path / "m.onnx").read_bytes(), model, rows)
    np.testing.assert_array_equal(found["candidates"], model.predict_set(rows, coverage=0.9))
    assert main(command) == 1 and "--overwrite" in capsys.readouterr().err


def test_what_onnx_cannot_hold_points_to_serve(monkeypatch):
    views, labels = make_views([20, 10], widths=(2,))
    texts = pd.DataFrame({"story": [f"the fox saw {i} hens near the old barn" for i in range(30)]})
    with pytest.raises(ConfigError, match=r"'story'.*tmlc serve"):
        to_onnx(TMLCClassifier(epochs=(1, 1)).fit({"notes": texts}, labels).model_)
    with pytest.raises(ConfigError, match=r"'abstain'.*tmlc serve"):
        to_onnx(TMLCClassifier("paper", epochs=(1, 1)).fit({"abstain": views["a"]}, labels).model_)
    monkeypatch.setitem(opinions.FUSIONS, "branching", lambda e, discount: e.sum(0) if discount.all() else e.mean(0))
    with pytest.raises(ModelError, match=r"fusion rule.*tmlc serve"):
        to_onnx(TMLCClassifier("paper", epochs=(1, 1), config={"fusion": "branching"}).fit(views, labels).model_)


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "tmlc_dist.serving.export")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert main(["export", "run", "--out", "model.onnx"]) == 1
    assert "tmlc-dist[onnx]" in capsys.readouterr().err
