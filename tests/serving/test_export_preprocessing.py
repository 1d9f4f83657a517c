"""An exported model subtracts offsets and scales counts itself."""

import numpy as np
import onnxruntime

from tmlc_dist import TMLCClassifier
from tmlc_dist.serving.export import to_onnx


def test_raw_inputs_give_the_estimators_probabilities():
    rng = np.random.default_rng(0)
    labels, profiles = rng.integers(0, 3, 150), rng.dirichlet(np.full(60, 300.0), 3)
    counts = rng.poisson(np.exp(rng.normal(9, 1, (150, 1))) * profiles[labels]).astype(np.float32)
    views = {"rna": counts, "stamp": 1.7e9 + labels[:, None] + rng.normal(size=(150, 2))}
    model = TMLCClassifier(random_state=0, config={"members": (), "joint": "never"}).fit(views, labels)
    assert model.model_.schema[0].expected_counts and model.model_.schema[1].offsets
    counts[::2, :10] = counts[1] = np.nan
    probability = onnxruntime.InferenceSession(to_onnx(model.model_)).run(["probability"], views)[0]
    np.testing.assert_allclose(probability, model.predict_proba(views), atol=1e-3)
