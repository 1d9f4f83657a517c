"""Models that were saved in each format version still give the same predictions.

The model `joint` has a joint network and a sparse view, whose rows are truncated to their largest values.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from tmlc_dist import TMLCClassifier


@pytest.mark.parametrize(("version", "recipe"), [(1, "default"), (1, "paper"), (2, "default"), (2, "joint")])
def test_stored_model(version, recipe):
    directory = Path(__file__).parent / f"format{version}"
    answers = json.loads((directory / ("joint.json" if recipe == "joint" else "answers.json")).read_text())
    model = TMLCClassifier.load(directory / recipe)
    opinion = model.predict_opinion({name: np.array(rows, float) for name, rows in answers["views"].items()})
    assert model.classes_.tolist() == ["a", "b", "c"]
    for name, expected in answers[recipe].items():
        np.testing.assert_allclose(getattr(opinion, name), expected, atol=1e-4)
