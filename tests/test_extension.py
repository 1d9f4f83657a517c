"""A column type and a member that are defined in this file alone train, save, load and explain."""

import json
import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
import torch

from tests.support.fitting import make_xor_views
from tmlc_dist import TMLCClassifier
from tmlc_dist.cli import main
from tmlc_dist.data import from_arrays, from_rows, read_all_rows
from tmlc_dist.data.encoders.base import ENCODER_TYPES, ColumnEncoder
from tmlc_dist.errors import ModelError
from tmlc_dist.features import transform_views
from tmlc_dist.members.base import EnsembleMember
from tmlc_dist.members.registry import MEMBERS


@pytest.fixture(params=[False, True], ids=["shared view", "dedicated view"])
def encoder_type(request):
    @dataclass(frozen=True)
    class ColourEncoder(ColumnEncoder):
        """Converts #rrggbb to three channels, divided by the largest value in the training rows."""

        scale: int = 255

        kind = "colour"
        description = "colours"
        requires_fit = True
        has_dedicated_view = request.param

        @classmethod
        def detect_column(cls, column, sample):
            values = filter(None, cls(column).parse_values(sample))
            return cls(column) if all(re.fullmatch("#[0-9a-f]{6}", value) for value in values) else None

        @property
        def feature_names(self):
            return tuple(f"{self.column}.{channel}" for channel in "rgb")

        def fit(self, statistics):
            return replace(self, scale=max(max(bytes.fromhex(value[1:])) for value in statistics))

        def transform(self, cells, describe_row=str):
            rows = [list(bytes.fromhex(value[1:])) if value else [np.nan] * 3 for value in self.parse_values(cells)]
            return np.array(rows) / self.scale

    yield ColourEncoder
    del ENCODER_TYPES["colour"]


def test_new_encoder_trains_saves_loads_and_explains(encoder_type, tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(90) % 3
    channels = (rng.integers(0, 41, (90, 3)) + 160 * np.eye(3, dtype=int)[labels]).astype(np.uint8)
    channels[-1] = [0, 0, 255]  # a test row, which must not set the scale
    frame = pd.DataFrame({"noise": rng.normal(size=90), "paint": [f"#{row.tobytes().hex()}" for row in channels]})
    split = np.where(np.arange(90) < 72, "train", "test")
    frame.assign(label=labels, split=split).to_csv(tmp_path / "cars.csv", index=False)
    run = tmp_path / "run"
    assert not main(["train", "--data", f"{tmp_path}/cars.csv", "--out", str(run), "--local"])

    views = json.loads((run / "model" / "model.json").read_text())["views"]
    stored = [encoder for view in views for encoder in view["encoders"] if encoder["kind"] == "colour"]
    assert stored == [{"kind": "colour", "column": "paint", "scale": channels[:72].max()}]
    assert len(views) == 1 + encoder_type.has_dedicated_view

    model, test_rows = TMLCClassifier.load(run), frame[72:-1]
    assert model.predict(test_rows).tolist() == labels[72:-1].tolist()
    assert set(model.explain(test_rows).to_frame(top=1).feature) == {"paint"}
    schema = model.model_.schema
    served = from_rows(test_rows.to_dict("records"), schema)
    np.testing.assert_array_equal(np.hstack(served), np.hstack(read_all_rows(from_arrays(test_rows, schema=schema))))


class ProductMember(EnsembleMember):
    """Least squares on the product of the first features of two views."""

    name = "product"

    def __init__(self, slopes):
        super().__init__()
        self.register_buffer("slopes", slopes)

    @classmethod
    def create(cls, spec, data, context):
        return cls(torch.zeros(spec.class_count))

    @classmethod
    def from_state_dict(cls, spec, state):
        return cls(state["slopes"])

    def fit(self, data, context):
        ((rows, views),) = data.shard.iter_rows(data.masks.usable)
        features, is_train = transform_views(data.transforms, views), ~data.masks.validation[rows]
        product = self.compute_product(features)[is_train]
        self.slopes = product @ torch.eye(len(self.slopes))[data.task.codes[rows][is_train]] / product.square().sum()
        cases = data.calibration.select_cases(torch.from_numpy(data.masks.validation)[data.calibration.rows])
        return replace(cases, consensus=self.compute_evidence(features)[:, np.searchsorted(rows, cases.rows)])

    def compute_product(self, features):
        return features.views[0].cleaned[:, 0] * features.views[1].cleaned[:, 0]

    def compute_evidence(self, features):
        logits = 20 * self.slopes[:, None] * self.compute_product(features)
        return torch.nn.functional.softplus(logits) * features.discount.amin(0)


def test_new_member_trains_saves_loads_and_explains(monkeypatch, tmp_path):
    for name in list(MEMBERS)[1:]:
        monkeypatch.delitem(MEMBERS, name)
    monkeypatch.setitem(MEMBERS, "product", ProductMember)
    TMLCClassifier(config={"landmarks": 100}).fit(*make_xor_views(600, 0)).save(tmp_path)
    model, (views, labels) = TMLCClassifier.load(tmp_path), make_xor_views(200, 1)
    assert model.score(views, labels) > 0.9  # no view alone is informative
    explanation = model.explain(views)
    magnitudes = np.abs(np.hstack(list(explanation.contributions.values()))).mean(0)
    assert not explanation.inexact.any() and set(magnitudes.argsort()[-2:]) == {0, 3}
    del MEMBERS["product"]
    with pytest.raises(ModelError, match="member 'product'"):
        TMLCClassifier.load(tmp_path)
    MEMBERS["product"] = ProductMember
