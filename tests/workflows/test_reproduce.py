import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score

from tests.support import ROOT, make_views, run_tmlc, write_table
from tests.workflows.methods import Bayes, Widths
from tmlc_dist import baselines
from tmlc_dist.cli import main
from tmlc_dist.config import resolve_config
from tmlc_dist.data import from_arrays, open_source
from tmlc_dist.data.splitting.splits import make_task
from tmlc_dist.workflows.protocol import FitEvaluator, FitSpec, make_conflictive_views, score_predictions
from tmlc_dist.workflows.published_results import get_published_results, identify_paper_dataset
from tmlc_dist.workflows.reproduce import ReproductionRequest

METHODS_MODULE = "tests.workflows.methods"


@pytest.fixture
def rows():
    return make_views([25] * 9, spread=0.8)


@pytest.fixture
def data(tmp_path, rows):
    return write_table(tmp_path / "=toy_set.parquet", *rows)


def run_reproduce(data, output_directory, *flags):
    return main(["reproduce", "--local", "--data", str(data), "--out", str(output_directory), *map(str, flags)])


def test_methods_flag_gives_table_1_and_resume_adds_methods(rows, data, tmp_path, capsys):
    output_directory = tmp_path / "out"
    assert run_reproduce(data, output_directory, "--methods", f"{METHODS_MODULE}:Bayes", "--trials", 2) == 0
    table = pd.read_csv(output_directory / "results.csv")
    views, labels = rows
    for seed in range(2):
        task = make_task(from_arrays(views, labels), resolve_config({"seed": seed, "long_tail": 0.3}))
        assert np.bincount(labels[task.train]).tolist() == [20, 14, 10, 8, 6, 4, 3, 2, 1]
        train, test = ({name: x[part] for name, x in views.items()} for part in (task.train, task.test))
        (model := Bayes(seed)).fit(train, labels[task.train])
        expected = balanced_accuracy_score(labels[task.test], model.predict(test))
        assert table.balanced_accuracy[seed] == pytest.approx(expected)
    accuracy = 100 * table.balanced_accuracy
    assert f"| {accuracy.mean():.2f} ± {accuracy.std():.2f} |" in (output_directory / "table1.md").read_text()
    assert set(table.dataset) == {"'=toy_set"} and r"=toy\_set" in (output_directory / "table1.tex").read_text()
    assert (
        not (output_directory / "table2.md").exists()
        and "published" not in (output_directory / "table1.md").read_text()
    )

    both = ["--methods", f"{METHODS_MODULE}:Bayes,tmlc-paper", "--trials", 2, "--resume"]
    assert (
        run_reproduce(data, output_directory, *both, "--epochs", "2,1") == 0
        and "4 fits, 2 to run" in capsys.readouterr().err
    )
    assert len(pd.read_csv(output_directory / "results.csv")) == 4
    assert (
        run_reproduce(data, output_directory, *both, "--epochs", "3,1") == 1
        and "tmlc-paper has changed" in capsys.readouterr().err
    )


def test_every_table_and_figure_from_shared_fits(data, tmp_path):
    output_directory, names = tmp_path / "out", ["table1", "table2", "table3", *(f"figure{n}" for n in range(2, 7))]
    flags = ["--methods", "tmlc", "--trials", 1, "--epochs", "3,2", "--experiments", *names]
    assert run_reproduce(data, output_directory, *flags) == 0
    fits = pd.read_csv(output_directory / "fits.csv")
    assert len(fits) == 7 + 5 and len(pd.read_csv(output_directory / "results.csv")) == 1
    assert fits[fits.conflictive_accuracy.notna()].long_tail.tolist() == [0]
    assert sorted(fits[fits.long_tail == 0.3].neighbors) == [1, 2, 3, 5, 7, 9]
    assert all((output_directory / f"{name}.{'tex' if 'table' in name else 'pdf'}").stat().st_size for name in names)
    assert (output_directory / "report.html").read_text().count("<svg") == 5
    assert all(len(pd.read_csv(output_directory / f"figure{n}.csv")) for n in range(2, 7))
    by_decay = fits[fits.neighbors == 5].sort_values("long_tail").balanced_accuracy
    assert pd.read_csv(output_directory / "figure3.csv").balanced_accuracy.tolist() == pytest.approx(by_decay.tolist())


def test_zero_decay_with_custom_names_and_an_excluded_method(data, tmp_path, capsys):
    output_directory, methods = (
        tmp_path / "out",
        f"<b>Ours={METHODS_MODULE}:Bayes,Guess={METHODS_MODULE}:Guess,SVM,tmlc-paper",
    )
    flags = ["--methods", methods, "--trials", 2, "--epochs", "0,0", "--experiments", "table1,figure2"]
    assert run_reproduce(data, output_directory, *flags, "--long-tail", 0, "--holdout", 0.4) == 0
    note = f"figure2 leaves out {METHODS_MODULE}:Bayes, {METHODS_MODULE}:Guess, svm. It applies to"
    assert note in capsys.readouterr().err and note in (output_directory / "report.html").read_text()
    record = json.loads(next((output_directory / "trials").iterdir()).read_text())
    assert record["training_rows"] == [15] * 9 and record["test_rows"] == [10] * 9
    results = pd.read_csv(output_directory / "results.csv")
    assert set(results.name) == {"<b>Ours", "Guess", "SVM", "TMLC-paper"} and "svm" in set(results.method)
    assert "natural class sizes" in (output_directory / "table1.md").read_text()
    assert "<b>Ours" not in (output_directory / "report.html").read_text()
    assert (
        run_reproduce(data, output_directory, "--resume") == 0
        and "Guess" in (output_directory / "table1.md").read_text()
    )
    assert (
        run_reproduce(data, output_directory, "--resume", "--long-tail", 0.1) == 1
        and "--long-tail" in capsys.readouterr().err
    )


@pytest.mark.parametrize(("rival", "bold"), [("Guess", True), ("NearlyBayes", False)])
def test_only_a_significant_lead_is_bold(data, tmp_path, rival, bold):
    flags = ["--methods", f"{METHODS_MODULE}:Bayes,{METHODS_MODULE}:{rival}", "--trials", 3, "--long-tail", 0]
    assert run_reproduce(data, tmp_path / "out", *flags) == 0
    assert pd.read_csv(tmp_path / "out/results.csv").groupby("method").accuracy.mean().nunique() == 2
    assert ("**" in (tmp_path / "out/table1.md").read_text()) == bold
    assert ("could be chance" in (tmp_path / "out/report.html").read_text()) != bold


def test_predefined_test_rows_are_used_in_every_trial(data, tmp_path):
    test = write_table(tmp_path / "test.parquet", *make_views([4] * 9, seed=1, spread=0.8))
    flags = ["--methods", f"{METHODS_MODULE}:Bayes", "--trials", 2, "--long-tail", 0, "--test-data", test]
    assert run_reproduce(data, tmp_path / "out", *flags) == 0
    for file in (tmp_path / "out/trials").iterdir():
        record = json.loads(file.read_text())
        assert record["training_rows"] == [25] * 9 and record["test_rows"] == [4] * 9
    assert "own test rows" in (tmp_path / "out/report.html").read_text()


def test_patients_with_random_labels_score_at_chance(tmp_path):
    views, patients = make_views([4] * 100, spread=5)
    labels = np.random.default_rng(0).integers(2, size=100)[patients]
    data = write_table(tmp_path / "visits.parquet", views, labels, ward=patients)
    flags = ["--methods", f"svm,{METHODS_MODULE}:NeedsGroups", "--trials", 3, "--long-tail", 0, "--group", "ward"]
    assert run_reproduce(data, tmp_path / "out", *flags) == 0
    assert pd.read_csv(tmp_path / "out/results.csv").balanced_accuracy.mean() < 0.65
    assert "in whole groups" in (tmp_path / "out/report.html").read_text()


def test_text_and_categories_reach_every_kind_of_method(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(90) % 3
    notes = [
        f"the patient has {('fever', 'rash', 'cough')[k]} since day {row} of the stay" for row, k in enumerate(labels)
    ]
    frame = pd.DataFrame(
        {"notes": notes, "ward": rng.choice(["east", "west"], 90), "age": rng.random(90), "label": labels}
    )
    frame.to_csv(data := tmp_path / "notes.csv", index=False)
    flags = ["--methods", f"tmlc,logistic,{METHODS_MODULE}:Bayes", "--trials", 1, "--long-tail", 0]
    assert run_reproduce(data, tmp_path / "out", *flags) == 0
    assert pd.read_csv(tmp_path / "out/results.csv").balanced_accuracy.min() > 0.8


def test_a_category_that_only_test_rows_have_is_no_feature(tmp_path):
    train = np.arange(40) < 30
    frame = pd.DataFrame({"age": np.arange(40) + 0.5, "ward": np.where(train, ["east", "west"] * 20, "north")})
    frame = frame.assign(label=np.arange(40) // 2 % 2, split=np.where(train, "train", "test"))
    frame.to_csv(tmp_path / "wards.csv", index=False)
    source = open_source(tmp_path / "wards.csv")
    fit = FitSpec("wards", f"{METHODS_MODULE}:Widths", 0, 0)
    FitEvaluator({"wards": source}, {fit.name: fit}, set(), {}, 0.2)(fit.name)
    assert (source.width, Widths.fitted_widths) == (4, [3])


def test_default_plan_matches_the_paper():
    plan = ReproductionRequest(None, None, 10, {}).plan_fits({"digits": "handwritten", "faces": "pie"})
    assert {fit.method for fit in plan["table1"]} == {*baselines.NAMES, "tmlc", "tmlc-paper", "tmlc-v1", "tmlc-v2"}
    assert plan["table3"] == plan["table1"] and {*plan["figure2"], *plan["figure5"]} < set(plan["table1"])
    assert {(fit.method, fit.long_tail) for fit in plan["table2"]} == {("ecml", 0), ("tmlc-paper", 0), ("tmlc", 0)}
    assert {fit.dataset for fit in plan["figure3"]} == {"faces"}


def test_published_results_follow_the_shape_of_a_set():
    assert (
        identify_paper_dataset("faces", 680, 68, [256, 279, 484]) == "pie"
        and identify_paper_dataset("pie", 679, 68, [256, 279, 484]) is None
    )
    assert [identify_paper_dataset(name, 2400, 12, [64, 144]) for name in ("NUS-WIDE", "mine")] == ["nus-wide", None]
    assert (
        get_published_results("pie")["table1"]["tmlc-paper"] == (62.43, 0.70)
        and not get_published_results("pie")["table3"]
    )
    assert get_published_results("scene15")["table3"]["tmc"] == (83.98, 7.51, 0.48)
    assert get_published_results("handwritten")["table2"]["ecml"] == (97.00, 92.69) and not any(
        get_published_results(None).values()
    )


def test_directory_expands_to_its_paper_datasets(shared_data, tmp_path):
    assert run_reproduce(shared_data, tmp_path / "out", "--methods", "tmlc-v1", "--epochs", "1,0", "--trials", 1) == 0
    assert pd.read_csv(tmp_path / "out/results.csv").dataset.tolist() == ["handwritten", "pie", "scene15"]
    assert "48.38 ± 1.03" in (tmp_path / "out/table1.md").read_text()
    assert "Not reproduced in Table 1" in (tmp_path / "out/report.html").read_text()


def test_table_3_groups_three_five_and_the_rest():
    true_codes, counts = np.arange(10), np.arange(10) + 1  # the last class is the largest
    predicted = np.where(np.isin(true_codes, [9, 8, 7, 6, 0]), true_codes, true_codes + 1)
    record = score_predictions(true_codes, predicted, np.eye(10)[predicted], counts)
    assert [record[f"{name}_accuracy"] for name in ("head", "medium", "tail")] == [1, 0.2, 0.5]


def test_conflictive_rows_are_those_of_ecml():
    labels, clean = np.arange(3000) % 3, {name: np.zeros((3000, 50), np.float32) for name in "abc"}
    donors = dict.fromkeys(clean, np.repeat([[100.0], [101], [102]], 50, axis=1))
    corrupted = make_conflictive_views(
        clean, labels, donors, dict.fromkeys(clean, np.full(50, 4.0)), np.random.default_rng(0)
    )
    x = np.stack(list(corrupted.values()), axis=1)
    swapped = x[..., 0] >= 100
    noisy = x.any(2) & ~swapped
    assert swapped.sum() == swapped.any(1).sum() == 1200 and not clean["a"].any()
    assert (x[swapped][:, 0] == 100 + (labels[swapped.any(1)] + 1) % 3).all()
    assert 150 < noisy.any(1).sum() <= 300 and noisy.sum(1).max() == 2
    assert x[noisy].std() == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--methods tmcl", "tmlc-paper"),
        ("--methods nowhere:Thing", "Cannot import"),
        ("--experiments table9", "figure6"),
        ("--methods logistic --experiments figure2", "Add one of them"),
        ("--epochs 5", "two values"),
        ("--long-tail -1", "long_tail"),
        ("--holdout 0", "raise --holdout"),
        ("--methods A=svm,A=logistic", "both be shown as 'A'"),
        ("--resume", "nothing to resume"),
    ],
)
def test_errors_leave_no_directory(data, tmp_path, capsys, flags, cause):
    assert run_reproduce(data, tmp_path / "out", *flags.split()) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.ray
@pytest.mark.slow
def test_on_ray_a_crash_is_retried_and_a_failure_is_named(data, tmp_path, head):
    methods = ",".join(f"{METHODS_MODULE}:{name}" for name in ("Broken", "Bayes", "CrashesOnce"))
    flags = ["--data", data, "--out", tmp_path / "out", "--methods", methods, "--trials", 1]
    completed = run_tmlc("reproduce", *flags, env=head[1], cwd=ROOT, check=False)
    assert (
        completed.returncode == 1 and "1 of 3 trials failed" in completed.stderr and "Traceback" not in completed.stderr
    )
    assert "Broken,long_tail=0.3,seed=0: ZeroDivisionError: on purpose" in completed.stderr
    table = pd.read_csv(tmp_path / "out/results.csv")
    assert len(table) == 2 and table.balanced_accuracy.nunique() == 1


def test_resume_remembers_the_request_and_needs_the_data(data, tmp_path, capsys, monkeypatch):
    output_directory = tmp_path / "out"
    monkeypatch.setenv("TMLC_CACHE", str(tmp_path / "empty"))
    assert run_reproduce(data, output_directory, "--methods", "tmlc-paper", "--trials", 1, "--epochs", "2,1") == 0
    assert "keeps 68 of 180 training rows" in capsys.readouterr().err
    assert "changed settings: epochs" in (output_directory / "table1.md").read_text()
    assert main(["reproduce", "--local", "--out", str(output_directory), "--resume"]) == 1
    assert run_reproduce(data, output_directory, "--resume") == 0 and "1 fits, 0 to run" in capsys.readouterr().err


def test_resume_rejects_an_edited_method(data, tmp_path, capsys, monkeypatch):
    assert run_reproduce(data, tmp_path / "out", "--methods", f"{METHODS_MODULE}:Bayes", "--trials", 1) == 0
    monkeypatch.setattr(f"{METHODS_MODULE}.Bayes", lambda random_state: Bayes(random_state + 1))
    assert run_reproduce(data, tmp_path / "out", "--trials", 2, "--resume") == 1
    assert f"{METHODS_MODULE}:Bayes has changed" in capsys.readouterr().err
