"""The requested false-alarm rate, coverage and error target are met on new rows."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support import make_views, write_table
from tmlc_dist import TMLCClassifier
from tmlc_dist.cli import main
from tmlc_dist.errors import ConfigError, UnfamiliarDataWarning
from tmlc_dist.uncertainty.survival import SurvivalFunction

DATA_OPTIONS = {"widths": (12, 9, 6), "spread": 0.6}
CLASS_COUNTS = [150, 80, 40, 20, 10, 5]
TEST_SET = make_views([200] * 6, seed=1, **DATA_OPTIONS)


@pytest.fixture(scope="module")
def fitted_models():
    return [TMLCClassifier().fit(*make_views(CLASS_COUNTS, seed=seed, **DATA_OPTIONS)) for seed in range(2, 8)]


@pytest.fixture
def models(fitted_models):
    """Reset the policy. Each threshold is estimated from one training set, so the rates hold on average."""
    return [
        model.set_params(false_alarm_rate=0.02, target_error=None, class_frequencies=None) for model in fitted_models
    ]


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    """A model of three well-separated classes, and test rows of those classes and a fourth."""
    directory, (views, labels) = tmp_path_factory.mktemp("rates"), make_views([100, 60, 30, 0], (20, 12))
    TMLCClassifier().fit(views, labels).save(directory / "model")
    return directory / "model", *make_views([100] * 4, (20, 12), seed=1)


def run_cli(*arguments):
    return main([*map(str, arguments), "--local"])


def test_unweighted_survival_function_matches_conformal_quantiles():
    survival = SurvivalFunction.from_scores(np.arange(99.0), np.ones(99), np.arange(99), 1)
    assert survival.compute_threshold(0.05) == pytest.approx(94)  # the fifth largest of 99
    assert survival.compute_probability(np.array([98, 99, -1])) == pytest.approx([0.01, 0.01 / np.e, 1])


@pytest.mark.parametrize("rate", [0, 0.02, 0.1])
def test_in_distribution_rows_abstain_at_false_alarm_rate(models, rate):
    opinions = [model.set_params(false_alarm_rate=rate).predict_opinion(TEST_SET[0]) for model in models]
    assert rate / 2 <= np.mean([opinion.abstain for opinion in opinions]) <= 1.5 * rate
    assert (opinions[0].abstain == (opinions[0].familiarity < rate)).all()


def test_an_absent_view_does_not_make_a_row_unfamiliar(models):
    views = TEST_SET[0] | {"a": TEST_SET[0]["a"] * np.nan}
    with warnings.catch_warnings(action="error"):
        assert np.mean([model.predict_opinion(views).abstain for model in models]) < 0.05


def test_most_rows_of_a_new_class_abstain(saved_model, tmp_path, capsys):
    model, views, labels = saved_model
    assert run_cli("evaluate", model, "--data", write_table(tmp_path / "all.parquet", views, labels), "--json") == 0
    metrics = json.loads(capsys.readouterr().out)
    assert metrics["unknown_label_rows"] == 100 and metrics["unknown_label_abstention"] > 0.9
    assert metrics["coverage"] > 0.93
    new = write_table(tmp_path / "new.parquet", {name: x[300:] for name, x in views.items()}, labels[300:])
    assert run_cli("evaluate", model, "--data", new) == 0
    output = capsys.readouterr()
    assert "100 row(s) are of classes that the model never saw" in output.out and "new classes" in output.err


@pytest.mark.parametrize("scale", [1e9, 1000, 3, 0.001])
def test_drift_warning_names_rescaled_view(saved_model, tmp_path, capsys, scale):
    model, views = saved_model[0], {name: x[:300] for name, x in saved_model[1].items()}
    assert (
        run_cli("predict", model, "--data", write_table(tmp_path / "a.parquet", views), "--out", tmp_path / "a.csv")
        == 0
    )
    assert "Warning" not in capsys.readouterr().err
    views["b"] = scale * views["b"]
    data = write_table(tmp_path / "b.parquet", views)
    assert run_cli("predict", model, "--data", data, "--out", tmp_path / "b.csv", "--false-alarm-rate", 0) == 0
    output = capsys.readouterr()
    assert "View 'b'" in output.err and "View 'a'" not in output.err and "; 0 abstain" in output.out
    with pytest.warns(UnfamiliarDataWarning) as caught:
        TMLCClassifier.load(model).predict(views)
    assert "View 'b'" in str(caught[0].message)


@pytest.mark.parametrize(("action", "expected_count"), [("default", 1), ("always", 3)])
def test_repeated_drift_warning_follows_warning_filters(saved_model, action, expected_count):
    model = TMLCClassifier.load(saved_model[0])
    batches = [
        {"a": pd.DataFrame(saved_model[1]["a"][:n]), "b": pd.DataFrame(50 * saved_model[1]["b"][:n])}
        for n in (20, 30, 40)
    ]
    with warnings.catch_warnings(action="ignore"):
        model.predict(batches[0])
    with warnings.catch_warnings(record=True, action=action) as caught:
        for batch in batches:
            model.predict(batch)
    assert sum("View 'b'" in str(warning.message) for warning in caught) == expected_count


def test_abstention_reasons(models):
    views = {name: view.copy() for name, view in TEST_SET[0].items()}
    for view in views.values():
        view[:3] = [[np.nan], [10], [1e30]]
    opinion = models[0].set_params(target_error=0.05).predict_opinion(views)
    assert opinion.reason[:3].tolist() == ["no_view", "unfamiliar", "unfamiliar"]
    assert ((opinion.reason != "") == opinion.abstain).all()
    assert opinion.confidence[opinion.reason == "low_confidence"].max() < opinion.confidence[~opinion.abstain].min()


def test_candidate_sets_cover_every_tercile(models):
    sets = np.array([model.predict_set(TEST_SET[0], coverage=0.9) for model in models])
    tercile_coverage = sets[:, np.arange(1200), TEST_SET[1]].mean(0).reshape(3, -1).mean(1)
    assert (tercile_coverage > 0.87).all() and (tercile_coverage < 0.97).all() and sets.sum(2).mean() < 2
    assert (models[0].predict_set(TEST_SET[0], coverage=0.99) >= sets[0]).all()
    skewed = models[0].set_params(class_frequencies=[1000, 1, 1, 1, 1, 1]).predict_set(TEST_SET[0])
    assert skewed[np.arange(1200), models[0].predict(TEST_SET[0])].all()
    assert skewed[TEST_SET[1] >= 4, TEST_SET[1][TEST_SET[1] >= 4]].mean() > 0.8


def test_candidates_are_written_most_probable_first(tmp_path):
    names = np.array(["=a", 'b, "c"', "é", "d", "e", "f"])
    views, labels = make_views(CLASS_COUNTS, **DATA_OPTIONS)
    model = TMLCClassifier().fit(views, names[labels])
    model.save(tmp_path / "model")
    data = write_table(tmp_path / "rows.parquet", TEST_SET[0])
    for name in ("p.csv", "p.parquet"):
        assert run_cli("predict", tmp_path / "model", "--data", data, "--out", tmp_path / name, "--coverage", 0.9) == 0
    table = pd.read_parquet(tmp_path / "p.parquet")
    assert table.columns[-4:].tolist() == ["reason", "candidates", "expected_precision", "familiarity"]
    assert [sorted(row) for row in table.candidates] == [
        model.classes_[row].tolist() for row in model.predict_set(TEST_SET[0])
    ]
    assert [row[0] for row in table.candidates] == table.prediction.tolist()
    assert pd.read_csv(tmp_path / "p.csv").candidates.map(json.loads).tolist() == table.candidates.map(list).tolist()


def measure_error_and_coverage(models, views, labels):
    opinions = [model.predict_opinion(views) for model in models]
    answered = np.array([~opinion.abstain for opinion in opinions])
    return np.mean([opinion.choice != labels for opinion in opinions], where=answered), answered.mean()


def test_the_error_target_holds_with_one_row_classes():
    options = {"widths": (20, 15), "spread": 0.8}
    counts, test = [60, 30, 15, 8, 4, 2] + [1] * 10, make_views([100] * 16, seed=1, **options)
    models = [TMLCClassifier(target_error=0.05).fit(*make_views(counts, seed=seed, **options)) for seed in range(2, 8)]
    error_rate, answered = measure_error_and_coverage(models, *test)
    assert error_rate <= 0.05 < 1 - np.mean([model.score(*test) for model in models]) and answered > 0.2


def test_error_target_holds_on_unseen_groups():
    def make_patients(count, seed):
        views, labels = make_views([count] * 3, widths=(40, 40), seed=seed, spread=0.25)
        rng, patient = np.random.default_rng(seed), np.arange(3 * count).repeat(4)
        return (
            {k: x[patient] + 0.2 * rng.normal(size=(len(patient), 40)) for k, x in views.items()},
            labels[patient],
            patient,
        )

    test = make_patients(200, 1)[:2]
    models = [TMLCClassifier(target_error=0.05).fit(*make_patients(40, seed)) for seed in range(2, 8)]
    error_rate, answered = measure_error_and_coverage(models, *test)
    assert error_rate <= 0.05 and answered > 0.1
    # Without `groups`, each patient's rows are found as near-duplicates.
    ungrouped = TMLCClassifier(target_error=0.05, false_alarm_rate=0).fit(*make_patients(40, 2)[:2])
    assert measure_error_and_coverage([ungrouped], *test)[0] <= 0.05


def test_held_out_accuracy_is_unbiased_for_weak_signal():
    options, gaps = {"widths": (10,) * 6, "spread": 0.2}, []
    views, labels = make_views([100] * 4, seed=1, **options)
    for seed in range(2, 10):
        model = TMLCClassifier().fit(*make_views([25, 15, 10, 8], seed=seed, **options))
        cases, opinion = model.model_.calibration, model.predict_opinion(views)
        held_out = float((cases.consensus.argmax(0) == cases.truth).float() @ cases.weights)
        gaps.append(np.subtract([held_out, opinion.confidence.mean()], np.mean(opinion.choice == labels)))
    assert np.abs(np.mean(gaps, 0)).max() < 0.05


def test_candidate_sets_hold_without_any_signal():
    options = {"widths": (40, 40), "spread": 0}
    views, labels = make_views([100] * 3, seed=1, **options)
    models = (TMLCClassifier().fit(*make_views([30, 20, 10], seed=seed, **options)) for seed in range(2, 6))
    assert np.mean([model.predict_set(views)[np.arange(300), labels] for model in models]) > 0.87


def test_coverage_decreases_gradually_with_error_target(models):
    results = [
        measure_error_and_coverage([model.set_params(target_error=target) for model in models], *TEST_SET)
        for target in (0.1, 0.05, 0.03, 0.02)
    ]
    error_rate, answered = np.array(results).T
    assert (error_rate <= [0.1, 0.05, 0.03, 0.02]).all()
    assert (answered[1:] < answered[:-1]).all() and (answered[1:] > 0.6 * answered[:-1]).all()


def test_the_error_target_under_skewed_frequencies_still_answers_most_rows():
    options = {"widths": (6, 4), "spread": 0.45}
    policy_options = {"target_error": 0.05, "class_frequencies": [95, 5]}
    models = [
        TMLCClassifier(**policy_options).fit(*make_views([380, 20], seed=seed, **options)) for seed in range(2, 6)
    ]
    error_rate, answered = measure_error_and_coverage(models, *make_views([1900, 100], seed=1, **options))
    assert error_rate <= 0.05 and answered > 0.7


def test_training_keyword_uses_training_class_counts(models):
    by_keyword = models[0].set_params(class_frequencies="training").predict_proba(TEST_SET[0])
    np.testing.assert_array_equal(
        by_keyword, models[0].set_params(class_frequencies=CLASS_COUNTS).predict_proba(TEST_SET[0])
    )


@pytest.mark.parametrize(
    "option",
    [{"false_alarm_rate": 5}, {"false_alarm_rate": "low"}, {"target_error": np.nan}, {"class_frequencies": "train"}],
)
def test_invalid_policy_option_is_rejected(models, option):
    with pytest.raises(ConfigError, match="must be"):
        models[0].set_params(**option).predict_opinion(TEST_SET[0])


def test_paper_recipe_rejects_rate_options():
    model = TMLCClassifier("paper", epochs=(1, 1)).fit(*make_views(CLASS_COUNTS, **DATA_OPTIONS))
    opinion = model.predict_opinion(TEST_SET[0])
    assert not opinion.abstain.any() and np.isnan(opinion.familiarity).all()
    with pytest.raises(ConfigError, match="default recipe"):
        model.predict_set(TEST_SET[0])
    with pytest.raises(ConfigError, match="default recipe"):
        model.set_params(false_alarm_rate=0.05).predict_opinion(TEST_SET[0])


@pytest.mark.parametrize("is_resaved", [False, True])
def test_format_1_model_abstains_and_reports_drift(tmp_path, is_resaved):
    directory = Path(__file__).parents[1] / "stored/format1"
    model = TMLCClassifier.load(directory / "default")
    if is_resaved:
        model.save(tmp_path / "model")
        model = TMLCClassifier.load(tmp_path / "model")
    stored_views = json.loads((directory / "answers.json").read_text())["views"]
    views = {name: np.tile(np.array(rows, float), (5, 1)) for name, rows in stored_views.items()}
    assert model.predict_set(views).any(1).all()
    with pytest.warns(UnfamiliarDataWarning) as caught:
        assert model.predict_opinion({name: view + 1000 for name, view in views.items()}).abstain.all()
    assert f"View {model.view_names_[0]!r}" in str(caught[0].message)


@pytest.mark.parametrize("file_name", ["weights.safetensors", "model.json"])
def test_checksum_mismatch_is_rejected(saved_model, tmp_path, capsys, file_name):
    TMLCClassifier.load(saved_model[0]).save(tmp_path / "model")
    file = tmp_path / "model" / file_name
    content = file.read_bytes()
    file.write_bytes(
        content.replace(b"100", b"101")
        if file_name == "model.json"
        else content[:-8192] + bytes(4096) + content[-4096:]
    )
    data = write_table(tmp_path / "rows.parquet", saved_model[1])
    assert run_cli("predict", tmp_path / "model", "--data", data, "--out", tmp_path / "p.csv") == 1
    assert "has changed since it was saved" in capsys.readouterr().err


def test_false_alarm_rate_holds_with_dominant_class():
    options, sizes = {"widths": (12, 9), "spread": 0.8}, np.array([384, 160, 77, 19])
    models = (TMLCClassifier().fit(*make_views(sizes, seed=seed, **options)) for seed in range(4))
    rows = make_views(3 * sizes, seed=50, **options)[0]
    assert np.mean([model.predict_opinion(rows).abstain for model in models]) < 0.035
