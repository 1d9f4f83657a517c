"""From a directory of images to a report, predictions and a server."""

import base64
import json
import re
from pathlib import Path

import pandas as pd
import pytest

from tests.support.images import make_png, write_images
from tmlc_dist import TMLCClassifier
from tmlc_dist.cli import main
from tmlc_dist.errors import DataError
from tmlc_dist.serving.service import MAX_IMAGES, PredictionService


def test_training_embeds_each_image_once_and_reports_thumbnails(batch_sizes):
    write_images("set", {"blue": 20, "green": 12, "red": 8})
    Path("set/blue/<mislabelled>.png").write_bytes(make_png("red", 99))
    assert main(["train", "--data", "set", "--out", "run", "--folds", "2"]) == 0
    assert sum(batch_sizes) == 1 + 41
    errors, unfamiliar = json.loads(Path("run/thumbnails.json").read_text())
    assert errors["samples"][0][1] == "blue, predicted as red" and len(unfamiliar["samples"]) == 12
    report = Path("run/report.html").read_text()
    assert "&lt;mislabelled&gt;.png" in report and "<mislabelled>" not in report
    assert base64.b64decode(re.search(r'src="data:image/jpeg;base64,(.*?)"', report)[1]).startswith(b"\xff\xd8")
    write_images("new", {"green": 2, "red": 1}, first_seed=50)
    assert main(["predict", "run", "--data", "new", "--out", "predictions.csv"]) == 0
    predictions = pd.read_csv("predictions.csv").set_index("id")["prediction"].to_dict()
    assert predictions == {"green/50.png": "green", "green/51.png": "green", "red/50.png": "red"}


def test_the_server_takes_base64_and_opens_no_path():
    paths = write_images("set", {"blue": 8, "red": 8})
    estimator = TMLCClassifier().fit(pd.DataFrame({"photo": paths}), [path.parent.name for path in paths])
    service = PredictionService(estimator.model_, estimator.model_.policy())

    def predict_cells(*cells):
        (response,) = service.predict_batch([json.dumps({"rows": [{"photo": cell} for cell in cells]}).encode()])
        return json.loads(response)["rows"]

    red = base64.b64encode(make_png("red", 50)).decode()
    padded = base64.encodebytes(make_png("blue", 50) + bytes(600_000)).decode()  # longer than a text may be
    rows = predict_cells(red, f"data:image/png;base64,{red}", padded, None)
    assert [row["prediction"] for row in rows[:3]] == ["red", "red", "blue"] and rows[3]["abstain"]
    path = str(paths[0].absolute())
    for cell in (path, str(paths[0]), f"file://{path}", {"path": path}, {"photo": {"path": path}}, red[:200], 7):
        with pytest.raises(DataError, match="Row 0"):
            predict_cells(cell)
    with pytest.raises(DataError, match=f"the limit is {MAX_IMAGES}"):
        predict_cells(*[red] * (MAX_IMAGES + 1))
