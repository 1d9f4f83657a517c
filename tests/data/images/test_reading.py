"""Every layout of images gives the same view, and the right label and id for each row."""

import base64
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from tests.support.images import make_png, save_backbone, write_images
from tmlc_dist import load_views
from tmlc_dist.data import ReadOptions, open_source
from tmlc_dist.errors import DataError

COUNTS = {"blue": 8, "red": 4}
LABELS = ["blue"] * 8 + ["red"] * 4


@pytest.fixture
def paths():
    return write_images("data/photos", COUNTS)


@pytest.fixture
def expected(paths, encoder):
    return encoder.transform([path.read_bytes() for path in paths])


def assert_view_equal(data, expected, name="image"):
    assert_allclose(data.views[name], expected, atol=1e-5)


def save_table(name, **columns):
    pd.DataFrame(columns).to_csv(name, index=False)
    return name


@pytest.mark.parametrize(("location", "first_id"), [("data/photos", "blue/0.png"), ("data", "photos/blue/0.png")])
def test_subdirectories_are_classes(location, first_id, expected):
    for name in ("classes.txt", "README.md", "red/Thumbs.db", "red/._0.png"):
        Path("data/photos", name).write_text("blue\nred\n")
    data = load_views(location)
    assert_view_equal(data, expected)
    assert (data.labels.tolist(), data.ids[0], data.test_rows) == (LABELS, first_id, None)


@pytest.mark.parametrize("locations", [["set"], ["set/train", "set/test"]])
def test_train_and_test_directories_are_a_split_even_with_a_class_named_train(locations):
    for part in ("train", "test"):
        write_images(f"set/{part}", COUNTS)
        Path(f"set/{part}/red").rename(f"set/{part}/train")
    data = load_views(locations)
    assert set(data.labels) == {"blue", "train"} and len(set(data.ids)) == 24
    assert data.test_rows.tolist() == [name.startswith("test/") for name in data.ids]


def test_a_directory_beside_train_and_test_is_rejected():
    for part in ("train", "test", "extra"):
        write_images(f"set/{part}", COUNTS)
    with pytest.raises(DataError, match="also has images in 'extra'"):
        open_source("set")


def test_subdirectories_of_classes_can_be_groups():
    for path in write_images("set", COUNTS):
        (directory := path.parent / f"patient{int(path.stem) // 2}").mkdir(exist_ok=True)
        path.rename(directory / path.name)
    assert "--group subdirectory" in " ".join(open_source("set").notes)
    data = load_views("set", group="subdirectory")
    assert list(data.views) == ["image"] and len(set(data.groups)) == 4


@pytest.mark.parametrize("style", ["table", "working directory", "absolute", "windows"])
def test_a_first_column_of_paths_is_a_view_and_the_id(style, paths, expected):
    relative = [str(path.relative_to("data")) for path in paths]
    cells = {
        "table": relative,
        "working directory": list(map(str, paths)),
        "absolute": [str(path.absolute()) for path in paths],
        "windows": [path.replace("/", "\\") for path in relative],
    }[style]
    save_table("data/rows.csv", file=cells, weight=np.arange(12) / 7, label=LABELS)
    data = load_views("data")
    assert_view_equal(data, expected, "file")
    assert len(data.views) == 2 and data.ids.tolist() == cells
    assert load_views("data/rows.csv", like=data).ids.tolist() == cells
    assert len(load_views("data/rows.csv", images="none").views) == 1


def test_names_of_files_that_do_not_exist_stay_ids():
    save_table("rows.csv", file=[f"{i}.png" for i in range(24)], weight=np.arange(24) / 7, label=LABELS * 2)
    assert "file" not in load_views("rows.csv").views
    with pytest.raises(DataError, match=r"24 file\(s\) do not exist.*relative to the table's directory"):
        load_views("rows.csv", images="file")


def test_tables_that_are_joined_on_paths_embed_them_once(paths, expected):
    save_table("sizes.csv", file=paths, weight=np.arange(12) / 7)
    save_table("labels.csv", file=paths[::-1], label=LABELS[::-1])
    data = load_views(["sizes.csv", "labels.csv"])
    assert len(data.views) == 2 and data.labels.tolist() == LABELS
    assert_view_equal(data, expected, "file")


def test_each_column_is_a_view_and_a_missing_path_is_absent(paths, expected, caplog):
    save_table("rows.csv", front=paths, back=[None, "deleted.png", *paths[::-1][2:]], label=LABELS)
    data = load_views("rows.csv")
    assert_view_equal(data, expected, "front")
    assert_view_equal(data, np.vstack([np.full((2, 16), np.nan), expected[::-1][2:]]), "back")
    assert "1 file(s) do not exist, the first at rows.csv, row 1" in caplog.text


@pytest.mark.parametrize("container", ["parquet", "frame"])
@pytest.mark.parametrize(
    "to_cell",
    [
        lambda path: {"bytes": path.read_bytes(), "path": path.name},
        lambda path: {"bytes": None, "path": str(path)},
        Path.read_bytes,
        lambda path: "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode(),
    ],
    ids=["struct", "struct of path", "bytes", "data URI"],
)
def test_images_in_cells(to_cell, container, paths, expected):
    frame = pd.DataFrame({"image": [None, *map(to_cell, paths[1:])], "label": LABELS})
    frame.to_parquet("rows.parquet")
    expected[0] = np.nan
    assert_view_equal(load_views(frame if container == "frame" else "rows.parquet"), expected)


@pytest.mark.parametrize("to_cell", [str, Path, Image.open])
def test_lists_of_paths_and_of_pillow_images(to_cell, paths, expected):
    assert_view_equal(load_views({"image": list(map(to_cell, paths))}), expected)


def test_loose_images_are_read_for_a_model_of_a_table(paths, expected):
    trained = load_views(save_table("rows.csv", photo=paths, label=LABELS))
    assert_view_equal(load_views("data/photos/red", like=trained), expected[8:], "photo")
    assert_view_equal(load_views(paths[:2], like=trained), expected[:2], "photo")


def test_each_backbone_is_a_view_and_the_spec_reads_the_same(paths, expected, backbone_directory, monkeypatch):
    Path("data/photos/red/damaged.png").write_bytes(b"")
    options = ReadOptions(image_models=[backbone_directory, save_backbone("other", 1)], ignore="damaged.png")
    Path("spec.yaml").write_text(open_source("data/photos", options).spec)
    monkeypatch.chdir("data")
    data = load_views("../spec.yaml")
    assert list(data.views) == ["image_tiny", "image_other"] and data.labels.tolist() == LABELS
    assert_view_equal(data, expected, "image_tiny")
    assert not np.allclose(data.views["image_other"], expected)


@pytest.mark.parametrize("content", [b"", b"<html>", make_png("red")[:200]], ids=["empty", "html", "truncated"])
def test_a_damaged_file_is_named(content, paths):
    paths[9].write_bytes(content)
    with pytest.raises(DataError, match=r"data/photos/red/1.png.* cannot be read as an image"):
        load_views("data/photos")


def test_plots_beside_a_table_are_not_data(paths):
    shutil.copytree("data/photos", "study/figures")
    save_table("study/rows.csv", weight=np.arange(12) / 7, label=LABELS)
    assert load_views("study").features == {"view0": ("weight",)}


def test_an_image_whose_name_starts_with_an_underscore_is_not_hidden(paths):
    paths[0].rename(paths[0].with_name("_DSC0001.PNG"))
    Path("data/photos/red").rename("data/photos/_background")
    shutil.copytree("data/photos/blue", "data/photos/__MACOSX")
    assert sorted(load_views("data/photos").labels) == ["_background"] * 4 + ["blue"] * 8


def test_a_label_file_is_joined_to_a_flat_directory_by_file_name(expected):
    save_table("classes.csv", filename=[f"{i}.png" for i in range(8)][::-1], label=list("aaaabbbb"))
    data = load_views("data/photos/blue", label_file="classes.csv")
    assert dict(zip(data.ids, data.labels, strict=True)) == {f"{i}.png": "ba"[i // 4] for i in range(8)}
    assert_view_equal(data, expected[[int(name[0]) for name in data.ids]])


@pytest.mark.parametrize(("name_format", "group_count"), [("IMG_{0}.png", None), ("P{1}_{2}.png", 384)])
def test_paths_are_grouped_by_a_patient_in_their_names_but_not_by_their_directories(name_format, group_count):
    for index in range(768):
        path = Path("set", ["train", "test"][index // 384], f"class{index // 24 % 16}")
        path.mkdir(parents=True, exist_ok=True)
        (path / name_format.format(index, index // 2, index % 2)).touch()
    groups = open_source("set").get_groups()
    assert (None if groups is None else len(set(groups))) == group_count
