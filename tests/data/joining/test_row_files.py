"""Files with the same columns are one table if their rows differ, and views if they describe the same samples."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tmlc_dist import load_views
from tmlc_dist.data import open_source

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "id": [f"s{i}" for i in range(36)],
        "height": RNG.normal(size=36),
        "score": RNG.normal(size=36),
        "label": RNG.integers(0, 3, 36),
    }
)
PARTS = {"north": FRAME[:12], "south": FRAME[12:24], "west": FRAME[24:]}


def assert_whole_table(data):
    (matrix,) = data.views.values()
    assert_allclose(matrix, FRAME[["height", "score"]], rtol=1e-6)


@pytest.mark.parametrize("dropped", [[], ["id"]])
@pytest.mark.parametrize("layout", ["csv", "workbooks", "sheets"])
def test_parts_are_concatenated_and_the_spec_repeats_it(write, tmp_path, layout, dropped):
    (directory := tmp_path / "data").mkdir()
    for name, part in PARTS.items():
        part = part.drop(columns=dropped).iloc[:, :: -1 if name == "west" else 1]
        path = directory / ("all.xlsx" if layout == "sheets" else f"{name}.xlsx")
        if layout == "csv":
            part.to_csv(path.with_suffix(".csv"), index=False)
        else:
            with pd.ExcelWriter(path, mode="a" if path.exists() else "w", engine="openpyxl") as writer:
                part.to_excel(writer, sheet_name=name, index=False)
    source = open_source(directory)
    assert any("Read as one table" in note for note in source.notes)
    for location in (directory, write("data.yaml", source.spec)):
        assert_whole_table(data := load_views(location))
        assert data.labels.tolist() == FRAME.label.tolist()
    new = [write(f"new/{name}.csv", part[["score", "height"]].to_csv(index=False)) for name, part in PARTS.items()]
    assert_whole_table(load_views(new, like=data))


def test_a_series_of_files_joins_one_label_file(write):
    months = zip(("Jan", "Feb", "Mar"), PARTS.values(), strict=True)
    paths = [write(f"sales_{month}.csv", part.drop(columns="label").to_csv(index=False)) for month, part in months]
    data = load_views([*paths, write("labels.csv", FRAME[["id", "label"]][::-1].to_csv(index=False))])
    assert_whole_table(data)
    assert list(data.views) == ["sales"] and data.labels.tolist() == FRAME.label.tolist()


@pytest.mark.parametrize("dropped", [[], ["id"], ["id", "label"]])
def test_tables_of_the_same_samples_stay_views(write, dropped):
    paths = [
        write(f"sensor{i}.csv", FRAME.assign(score=FRAME.score + i).drop(columns=dropped).to_csv(index=False))
        for i in (1, 2)
    ]
    data = load_views(paths)
    assert (list(data.views), len(data.ids)) == (["sensor1", "sensor2"], 36)
    assert list(load_views(paths, like=data).views) == ["sensor1", "sensor2"]
