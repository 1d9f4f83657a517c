import gzip
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tmlc_dist.data import ReadOptions, describe_source, load_views, open_source
from tmlc_dist.errors import ConfigError, DataError

CLEAN = """id,rna_a,rna_b,ecg_1,ecg_2,label
s1,0.5,-2,3.25,4,007
s2,1.5,6,,8,EU
s3,2.5,7,9.75,1,7
s4,3.5,5,0.25,2,007
"""
HEADER, BODY = CLEAN.split("\n", 1)
VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "byte-order mark and Windows line ends": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("s2", "\n,,,,,\n  \n,,\ns2") + ",,,,,\n\n",
    "title": "Cohort 7, second export\n\n" + CLEAN,
    "padded title": "Cohort 7,,,,,\n,,,,,\n" + CLEAN,
    "Excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "header's case and padding": " ID , RNA_a,rna_B ,Ecg_1,ECG_2, Label\n" + BODY,
    "padded cells": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "R's row names": CLEAN.removeprefix("id,"),
    "pandas' row names": CLEAN.removeprefix("id"),
    "remarks": HEADER + ",Remarks\n" + BODY.replace("\n", ',"seen, twice\nby Zoë"\n'),
    "typographic minus": CLEAN.replace("-", "−"),
}


def assert_clean(data):
    rna, ecg = data.views.values()
    assert [name.lower() for name in data.views] == ["rna", "ecg"]
    assert_array_equal(rna, [[0.5, -2], [1.5, 6], [2.5, 7], [3.5, 5]])
    assert_array_equal(ecg, [[3.25, 4], [np.nan, 8], [9.75, 1], [0.25, 2]])
    assert data.labels.tolist() == ["007", "EU", "7", "007"]
    assert data.ids.tolist() == ["s1", "s2", "s3", "s4"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_export_variants_match_the_clean_table(write, variant, request):
    path = write("wide.csv", VARIANTS[variant])
    assert_clean(load_views(path))
    request.getfixturevalue("small_batches")
    assert_clean(load_views(path))


def test_compression_and_encodings(write, small_batches):
    assert_clean(load_views(write("wide.csv.gz", gzip.compress(CLEAN.encode()))))
    for encoding in ("utf-16", "cp1252"):
        path = write("wide.csv", VARIANTS["remarks"], encoding)
        with pytest.raises(DataError, match=r"not UTF-8.*--encoding"):
            load_views(path)
        assert_clean(load_views(path, encoding=encoding))
    with pytest.raises(ConfigError, match="unknown"):
        load_views(path, encoding="klingon")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("s3,2.5", "\ns3,high"), "line 5, column 'rna_a': 'high' is text"),
        (CLEAN.replace("9.75", "inf"), "line 4: view 'ecg', feature 'ecg_1' is infinite"),
        (CLEAN.replace("s3", ",,,,,\ns1"), "line 5 has the duplicate id 's1', first seen at .*line 2"),
        (CLEAN[:-12], "line 5 has 3 cells where 6 are expected.*truncated"),
        (CLEAN.replace("label", "class").replace("ecg_2", "target"), "could be the label.*--label"),
        ("a_1\ta_2\n1,234\t5\n7\t12,500\n", "decimals or thousands.*--decimal"),
        ("weight\n1,5\n2,25\n3,5\n", "--delimiter"),
        ("1,2,3\n5,2,9\n4,4,1\n", "--header or --no-header"),
        (",".join(map(str, range(400, 440, 4))) + "\n" + "0.5,0.25," * 4 + "1,0\n", "--header or --no-header"),
        (HEADER + "\n", "no rows"),
        ("", "is empty"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
    ],
)
def test_errors_name_the_line_and_the_cause(write, small_batches, text, message):
    with pytest.raises(DataError, match=message):
        load_views(write("wide.csv", text))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["3", "-1", "3"], [3, -1, 3]),
        (["1.0", "2.0", "1.000000000000000000e+01"], [1, 2, 10]),
        (["007", "7", "07"], ["007", "7", "07"]),
        (["1.10", "1.1", "1e3"], ["1.10", "1.1", "1e3"]),
        (["NA", "None", "EU"], ["None", "EU"]),
    ],
)
def test_labels_keep_their_values(write, cells, expected):
    path = write("wide.csv", "a_1,a_2,label\n" + "".join(f"1,2,{cell}\n" for cell in cells))
    assert load_views(path).labels.tolist() == expected


def test_flags_assign_roles_in_a_wide_table(write):
    path = write("wide.csv", "no,TP53,EGFR,age,batch,outcome\n7,1,2,30,1,0\n3,4,5,40,2,1\n")
    data = load_views(path, id="no", label="outcome", views={"rna": "tp53,EG*", "clinic": "age"})
    assert data.features == {"rna": ("TP53", "EGFR"), "clinic": ("age",)}
    assert (data.ids.tolist(), data.labels.tolist(), data.ignored) == ([7, 3], [0, 1], ("batch",))
    for options, message in (
        ({"label": "result"}, "no column 'result'"),
        ({"views": "x=z*"}, "no column for --view x"),
    ):
        with pytest.raises(DataError, match=message):
            load_views(path, **options)


def test_headerless_numbers(write):
    path = write("plain.txt", "0.5 1.5 1\n2.5 3.5 0\n")
    data = load_views(path, label=-1)
    assert (data.views["view0"].tolist(), data.labels.tolist()) == ([[0.5, 1.5], [2.5, 3.5]], [1, 0])
    titled = write("titled.csv", "Export,,\n0.5,1.5,1\n2.5,3.5,0\n")
    assert load_views(titled).views["view0"].shape == (2, 3)


def test_any_range_streams_after_pickling(write, read, small_batches):
    values = np.arange(120).reshape(40, 3) / 4
    path = write("wide.csv", "a_1,a_2,a_3\n" + "".join(f"{a},{b},{c}\n" for a, b, c in values))
    source = pickle.loads(pickle.dumps(open_source(path)))
    assert not source.in_memory and len(source.get_boundaries()) > 5
    for start, stop in ((0, 40), (7, 8), (13, 37)):
        assert_array_equal(read(source, start, stop)[0], values[start:stop])


def test_prediction_tables_are_matched_by_feature_name(write, read):
    path = write("train.csv", "TP53,EGFR,age,label\n1,2,30,a\n4,5,40,b\n")
    trained = open_source(path, ReadOptions(views=("rna=TP53,EGFR", "clinic=age")))
    reordered = open_source(write("new.csv", "Age,site,egfr,TP53\n30,x,2,1\n40,y,5,4\n"), schema=trained.schema)
    assert_array_equal(np.hstack(read(reordered)), np.hstack(read(trained)))
    assert "Ignored: 'site'" in describe_source(reordered, brief=True)
    with pytest.raises(DataError, match="lacks 2 of the model's columns: 'TP53', 'age'"):
        open_source(write("less.csv", "EGFR,label\n2,a\n"), schema=trained.schema)


def test_repeated_index_and_a_delimiter_inside_labels(write):
    data = load_views(write("wide.csv", ",a_1,a_2,label\n0,1,2,x;y\n1,3,4,x;z\n0,5,6,x;y\n"))
    assert (data.views["a"].shape, data.labels.tolist()) == ((3, 2), ["x;y", "x;z", "x;y"])
    assert data.ignored == ("Unnamed: 0",)
