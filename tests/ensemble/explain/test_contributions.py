"""What a row's features add to its answer."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch import nn

from tests.support import make_views
from tests.support.fitting import apply_transforms
from tmlc_dist import TMLCClassifier
from tmlc_dist.data import source
from tmlc_dist.members import attribution

JOINT = {"joint": "always", "joint_epochs": 15, "joint_width": 32, "members": ()}
MODELS = {
    "kernels": {},
    "joint": {"config": JOINT},
    "paper": {"recipe": "paper", "epochs": (20, 5)},
    "dempster": {"method": "tmc", "epochs": (10, 0)},
    "hidden": {"hidden": (16,), "epochs": (10, 2)},
    "frequencies": {"class_frequencies": [1, 5, 500]},
}


def make_irregular_views(seed):
    """Gaussian cells, counts with many zeros, a heavy tail, a constant, and a wide sparse view."""
    views, labels = make_views([70, 30, 12], seed=seed, spread=0.7)
    rng = np.random.default_rng(seed)
    views["a"][:, 1], views["a"][:, 2] = np.sinh(3 * views["a"][:, 1]), 7
    views["b"] = rng.poisson(np.exp(views["b"] - 1)).astype(np.float32)
    rates = 0.01 + 0.3 * (np.arange(1200) // 10 == labels[:, None])
    return views | {"c": sparse.csr_array(rng.poisson(rates).astype(np.float32))}, labels


def assert_adds_up(model, rows):
    """To the log odds that `predict_proba` gives, within the tolerance that the docs state."""
    explanation, probability = model.explain(rows), model.predict_proba(rows).astype(float)
    second, first = np.sort(probability, axis=1)[:, -2:].T
    np.testing.assert_array_equal(explanation.prediction, model.predict(rows))
    runner_up = probability[np.arange(len(first)), np.searchsorted(model.classes_, explanation.runner_up)]
    np.testing.assert_allclose(runner_up, second, rtol=1e-3)
    np.testing.assert_allclose(explanation.score, np.log(first / second), atol=1e-3)
    total = sum(values.sum(1) for values in explanation.contributions.values())
    np.testing.assert_allclose(explanation.base + total, explanation.score, atol=0.001)
    assert np.abs(total).mean() > 0.01 and not explanation.inexact.any()
    return explanation


@pytest.mark.parametrize("name", MODELS)
def test_contributions_add_up_and_what_is_missing_adds_nothing(name):
    model, (rows, _) = TMLCClassifier(**MODELS[name]).fit(*make_irregular_views(0)), make_irregular_views(1)
    rows["a"][0], rows["a"][1, 3], rows["b"][2], rows["a"][3, 0] = np.nan, np.nan, 0, -9999
    rows["a"][4] *= 50
    rows["a"][5], rows["b"][5] = np.nan, np.nan
    explanation = assert_adds_up(model, rows)
    own = explanation.contributions["a"]
    assert not own[0].any() and own[1, 3] == 0 and own[1, 4] != 0 and not own[6:, 2].any()
    assert not explanation.view_contributions[5, :2].any() and explanation.contributions["c"].shape == (112, 1200)


def test_rows_with_next_to_no_evidence_get_the_predicted_answer():
    views, labels = make_views([40, 20, 10])
    far = {name: x[::7] * np.geomspace(3, 1e36, 10, dtype=np.float32)[:, None] for name, x in views.items()}
    assert_adds_up(TMLCClassifier().fit(views, labels), far)


def test_many_classes():
    model = TMLCClassifier(epochs=(1, 0), config={"joint": "never"}).fit(*make_views([3] * 420))
    assert_adds_up(model, make_views([1] * 40, seed=1)[0])


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_format_1(recipe):
    model = TMLCClassifier.load(Path(__file__).parents[2] / "stored/format1" / recipe)
    rng = np.random.default_rng(0)
    assert_adds_up(model, {view.name: rng.normal(size=(20, view.width)) for view in model.model_.schema})


def test_own_encoders_also_in_inference_mode():
    encoders = [nn.Sequential(nn.ReLU(inplace=True), nn.Linear(n, 9), nn.BatchNorm1d(9), nn.Dropout()) for n in (8, 5)]
    model = TMLCClassifier(encoders=encoders, epochs=(20, 2)).fit(*make_views([40, 20, 10]))
    with torch.inference_mode():
        assert_adds_up(model, make_views([5, 5, 5], seed=1)[0])
    assert all(parameter.grad is None for parameter in model.model_.members["view_networks"].network.parameters())


class Signs(nn.Module):
    def forward(self, x):
        return x.sign()


def test_an_encoder_without_a_gradient_is_reported():
    model = TMLCClassifier(encoders=[Signs(), Signs()], epochs=(20, 2)).fit(*make_views([40, 20]))
    with pytest.warns(UserWarning, match="miss the score"):
        assert model.explain(make_views([3, 3], seed=1)[0]).inexact.any()


def test_each_contribution_is_the_integral_of_its_gradient():
    """Against a plain Riemann sum over raw rows, which is the same path for the paper's linear scaling."""
    views, labels = make_views([40, 20, 10])
    model = TMLCClassifier("paper", epochs=(40, 5)).fit(views, labels)
    explanation = model.explain({name: x[45:46] for name, x in views.items()})
    displacements = [x[45] - x.mean(0) for x in views.values()]
    steps = (np.arange(2000, dtype=np.float32)[:, None] + 0.5) / 2000
    points = [
        torch.tensor(x[45] - (1 - steps) * m, requires_grad=True)
        for x, m in zip(views.values(), displacements, strict=True)
    ]
    alpha = 1 + model.model_.combine_members(apply_transforms(model.model_, points)).consensus
    gradients = torch.autograd.grad(
        (alpha[explanation.prediction[0]] / alpha[explanation.runner_up[0]]).log().mean(), points
    )
    for values, gradient, displacement in zip(
        explanation.contributions.values(), gradients, displacements, strict=True
    ):
        np.testing.assert_allclose(values[0], gradient.sum(0).numpy() * displacement, atol=1e-3)


def test_few_steps_and_a_correction_come_close_to_many_steps(monkeypatch):
    model, (rows, _) = TMLCClassifier(config=JOINT).fit(*make_views([70, 30, 12])), make_views([5, 5, 5], seed=1)
    quick = np.hstack(list(model.explain(rows).contributions.values()))
    monkeypatch.setattr(attribution, "STEP_COUNTS", (1000,))
    exact = np.hstack(list(model.explain(rows).contributions.values()))
    assert (
        model.model_.members.get("joint_network") and (np.abs(quick - exact).sum(1) < 0.05 * np.abs(exact).sum(1)).all()
    )


def test_a_category_is_one_feature():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.normal(size=150), "site": rng.choice(list("xyz"), 150)})
    frame["colour"] = rng.choice(["red", "green"], 150)
    model = TMLCClassifier().fit(frame, frame["site"].map({"x": 0, "y": 1, "z": 2}).to_numpy())
    frame.loc[0, "colour"] = "unseen"
    explanation = assert_adds_up(model, frame)
    lines = explanation.to_frame()
    assert set(lines.feature) == {"age", "site", "colour"} and set(explanation.to_frame(top=1).feature) == {"site"}
    assert "colour" not in set(lines.feature[lines.row == 0])


def make_sentences(count, seed):
    rng, keys = np.random.default_rng(seed), ["refund", "password", "delivery"]
    filler = ["please", "could", "you", "help", "me", "with", "my", "the", "a", "today", "again", "thanks", "need"]
    labels = np.arange(count) % 3
    words = [rng.permutation([*rng.choice(filler, 7), keys[label].title() + "?"]) for label in labels]
    return pd.DataFrame({"message": [" ".join(own) for own in words]}), np.array(keys)[labels]


@pytest.mark.parametrize("options", [{}, {"config": JOINT}, {"recipe": "paper", "epochs": (4, 0)}])
def test_a_text_is_explained_by_its_own_words(options, monkeypatch):
    model, (rows, labels) = TMLCClassifier(**options).fit(*make_sentences(60, 0)), make_sentences(12, 1)
    rows.loc[0, "message"], rows.loc[1, "message"] = None, "?!"
    whole = assert_adds_up(model, rows).to_frame()
    for row, words in whole[whole.row > 1].groupby("row"):
        assert set(words.feature) <= set(rows.message[row].lower().replace("?", "").split())
        assert words.groupby("feature").contribution.sum().idxmax() == labels[row]
    assert 0 not in set(whole.row)

    monkeypatch.setattr(source, "BATCH_BYTES", 2**16)  # four rows, so that each batch has other words
    keys = ["row", "view", "feature"]
    pieces = model.explain(rows).to_frame()
    pd.testing.assert_frame_equal(*(x.set_index(keys).sort_index() for x in (whole, pieces)), atol=1e-4)


def test_texts_follow_their_rows_through_a_join():
    frame, labels = make_sentences(60, 0)
    frame.index = [f"id{i}" for i in range(60)]
    other = pd.DataFrame({"x": np.random.default_rng(0).normal(size=60)}, frame.index)
    model = TMLCClassifier().fit({"other": other, "text": frame}, labels)
    for given in (frame[::-1][:50], frame[5::2]):
        lines = model.explain({"other": other, "text": given}).to_frame()
        words = lines[lines.feature.isin(labels)]
        assert set(other.index[words.row]) == set(given.index) and list(words.feature) == list(labels[words.row])
