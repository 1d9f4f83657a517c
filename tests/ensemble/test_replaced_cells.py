"""Imputed and clipped cells are counted under their feature's name."""

import json

import numpy as np
import pandas as pd
from scipy import sparse

from tmlc_dist import TMLCClassifier
from tmlc_dist.cli import main


def make_table(seed):
    rng, labels = np.random.default_rng(seed), np.arange(120) % 2
    columns = {"height": rng.normal(labels), "amount": rng.normal(size=120), "colour": rng.choice(list("rgb"), 120)}
    return pd.DataFrame(columns | {"label": labels})


def test_train_predict_and_evaluate_name_the_features(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    training, new = make_table(0), make_table(1)
    training.loc[:3, "height"], training.loc[4:5, "amount"] = -9999, np.nan
    new.loc[:2, "amount"], new.loc[2:3, "colour"], new.loc[9, "height"] = 1e6, None, -9999
    training.to_csv("train.csv", index=False)
    new.to_csv("new.csv", index=False)
    main(["train", "--data", "train.csv", "--view", "all=*", "--holdout", "0", "--local", "--out", "run"])
    counts = json.loads((tmp_path / "run/metrics.json").read_text())["training"]["filled_cells_by_feature"]
    assert counts == {"height": 4, "amount": 2}
    assert "6 (height: 4, amount: 2)" in "".join(capsys.readouterr())
    for command in ("predict run --data new.csv --out out.csv", "evaluate run --data new.csv"):
        main(command.split())
        assert "6 (amount: 3, colour: 2, height: 1)" in capsys.readouterr().out


def test_an_opinion_counts_outliers_and_missing_cells_but_no_absent_view():
    rng, labels = np.random.default_rng(0), np.arange(100) % 2
    dense, words = rng.normal(size=(100, 3)), (rng.random((100, 1200)) < 0.02).astype(float)
    model = TMLCClassifier().fit([dense, sparse.csr_array(words)], labels)
    dense[0, :2], dense[1], words[2, 7] = (1e6, np.nan), np.nan, np.nan
    assert model.predict_opinion([dense, sparse.csr_array(words)]).filled_cells.tolist() == [2, 0, 1] + [0] * 97
