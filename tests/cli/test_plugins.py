import sys

import numpy as np
import pandas as pd
import pytest

from tests.support import run_tmlc
from tmlc_dist import opinions
from tmlc_dist.cli import main

PLUGIN_SOURCE = """
from tmlc_dist import opinions

def select_first_view(evidence, present):
    return evidence[0]

opinions.FUSIONS["first"] = select_first_view
"""
TRAINING_FLAGS = ["--fusion", "first", "--recipe", "paper", "--epochs", "3,2"]


@pytest.fixture
def unregister_rule(tmp_path, monkeypatch):
    """Write `my_rules.py` to the working directory, and yield a function that unregisters its rule."""
    (tmp_path / "my_rules.py").write_text(PLUGIN_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda: opinions.FUSIONS.pop("first", None)
    opinions.FUSIONS.pop("first", None)


def test_only_plugin_flag_loads_fusion_rule(parquet, unregister_rule, capsys):
    data = ["--data", str(parquet), "--local"]
    assert main(["train", *data, "--out", "run", *TRAINING_FLAGS, "--plugin", "my_rules"]) == 0
    unregister_rule()
    assert main(["evaluate", "run", *data]) == 1 and "--plugin" in capsys.readouterr().err
    assert main(["predict", "run", *data, "--out", "p.csv", "--plugin", "my_rules.py"]) == 0
    predictions = pd.read_csv("p.csv")
    np.testing.assert_allclose(predictions.uncertainty, predictions.u_a, rtol=1e-5)
    unregister_rule()
    assert main(["train", *data, "--out", "other", "--fusion", "my_rules:select_first_view"]) == 1
    assert "first" not in opinions.FUSIONS


@pytest.mark.parametrize(
    ("name", "cause"),
    [("nowhere", "No module named"), ("gone.py", "No such file"), ("bad.py", "bad.py, line 1"), ("json", "no fusion")],
)
def test_plugin_without_fusion_rule_is_rejected(unregister_rule, tmp_path, capsys, name, cause):
    (tmp_path / "bad.py").write_text("1 / 0")
    assert main(["train", "--local", "--plugin", name]) == 1 and cause in capsys.readouterr().err


@pytest.mark.ray
def test_workers_do_not_need_plugin_file(parquet, unregister_rule, tmp_path, head):
    """The file is deleted as soon as the driver has read it."""
    for command in (["train", "--out", "run", "--workers", 1, *TRAINING_FLAGS], ["predict", "run", "--out", "p.csv"]):
        (tmp_path / "my_rules.py").write_text(f"{PLUGIN_SOURCE}\nimport os; os.remove(__file__)")
        run_tmlc(*command, "--data", parquet, "--plugin", "my_rules", env=head[1], cwd=tmp_path)
    predictions = pd.read_csv("p.csv")
    np.testing.assert_allclose(predictions.uncertainty, predictions.u_a, rtol=1e-5)
