"""Each column type is detected, and is encoded alike from a CSV file, parquet, a data frame and a request."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tmlc_dist import load_views
from tmlc_dist.cli import main
from tmlc_dist.data import View, from_arrays, from_rows, open_source, read_all_rows
from tmlc_dist.data.encoders.amount import AmountEncoder
from tmlc_dist.data.encoders.base import detect_encoder
from tmlc_dist.data.encoders.choices import ChoicesEncoder
from tmlc_dist.data.encoders.duration import DurationEncoder
from tmlc_dist.data.encoders.text import WordEncoder
from tmlc_dist.data.encoders.vector import VectorEncoder
from tmlc_dist.data.matrices import as_dense
from tmlc_dist.errors import DataError

N = 60
RNG = np.random.default_rng(0)
BASE = pd.DataFrame(
    {"height": RNG.normal(size=N).round(2), "score": RNG.normal(size=N).round(2), "label": RNG.integers(0, 3, N)}
)
DAYS = pd.Series(pd.date_range("2024-01-01", periods=N, freq="8D"))
VECTORS = RNG.normal(size=(N, 4)).round(3)
OPTIONS = [sorted(RNG.choice(12, RNG.integers(1, 5), replace=False).tolist()) for _ in range(N)]
CELLS_BY_NAME = {
    "iso dates": ("date", DAYS.dt.strftime("%Y-%m-%d")),
    "dotted dates": ("date", DAYS.dt.strftime("%d.%m.%Y")),
    "timestamps": ("date", DAYS + pd.to_timedelta(np.arange(N) * 97, "min")),
    "timedeltas": ("duration", pd.to_timedelta(np.arange(N) * 97, "min")),
    "dollars": ("amount", [f"${i * 123.25:,.2f}" for i in range(N)]),
    "grouped digits": ("amount", [f"{i * 123.25:,.2f}" for i in range(N)]),
    "doses": ("amount", [f"{i} mg" for i in range(N)]),
    "json vectors": ("vector", [json.dumps(row) for row in VECTORS.tolist()]),
    "numpy vectors": ("vector", [str(row) for row in VECTORS]),
    "numbered choices": ("choices", [",".join(map(str, options)) for options in OPTIONS]),
    "named choices": ("choices", [";".join(f"Item {i}, large" for i in options) for options in OPTIONS]),
    "lists of words": ("choices", [str([f"tag{i}" for i in options]) for options in OPTIONS]),
    "scale": ("category", ["1", "2", "3", "more"] * 15),
}


def write_frame(write, name="t.csv", **columns):
    return write(name, BASE.assign(**columns).to_csv(index=False))


def get_encoders(schema):
    return {encoder.column: encoder for view in schema for encoder in view.encoders}


def concatenate_dense(views):
    return np.hstack([as_dense(view) for view in views])


@pytest.mark.parametrize("name", CELLS_BY_NAME)
def test_every_input_is_encoded_alike(write, tmp_path, name):
    kind, cells = CELLS_BY_NAME[name]
    frame, path = BASE.assign(extra=cells), write_frame(write, extra=cells)
    frame.to_parquet(tmp_path / "t.parquet")
    source = open_source(path)
    assert open_source(write("spec.yaml", source.spec)).schema == source.schema
    source = source.fit_encoders(np.ones(N, bool))
    schema = tuple(View.from_json(json.loads(json.dumps(view.to_json()))) for view in source.schema)
    for other in (source, open_source(tmp_path / "t.parquet"), from_arrays(frame)):
        assert get_encoders(other.schema)["extra"].kind == kind
    expected = concatenate_dense(read_all_rows(source))
    assert np.isfinite(expected).all()
    example = {view.name: [e.example_value for e in view.encoders] or [0] * view.width for view in schema}
    assert concatenate_dense(from_rows([example], schema)).shape == (1, expected.shape[1])  # a server's warm-up
    for views in (
        read_all_rows(open_source(tmp_path / "t.parquet", schema=schema)),
        read_all_rows(from_arrays(frame, schema=schema)),
        from_rows(json.loads(frame.to_json(orient="records", date_format="iso")), schema),
    ):
        assert_array_equal(concatenate_dense(views), expected)


def test_dates_give_their_cycles_and_intervals(write):
    opened = DAYS + pd.Timedelta(hours=6)
    closed = opened + pd.to_timedelta(np.arange(N), "h")
    data = load_views(write_frame(write, opened=opened, closed=closed.where(np.arange(N) != 1)))
    dates = pd.DataFrame(data.views["dates"], columns=data.features["dates"])
    assert_array_equal(dates.filter(like="opened.weekday").to_numpy().argmax(1), DAYS.dt.day_of_week)
    assert_array_equal(dates.filter(like="opened.month").to_numpy().argmax(1) + 1, DAYS.dt.month)
    assert "opened.hour" not in dates and dates.filter(like="closed.").iloc[1].isna().all()
    assert_allclose(dates["closed.hour"][2:], closed.dt.hour[2:])
    assert_allclose(dates["closed.days_since_opened"][2:], np.arange(2, N) / 24, rtol=1e-6)


def test_months_need_about_a_year_of_dates(write):
    features = load_views(write_frame(write, opened=pd.date_range("2024-01-01", periods=N))).features["dates"]
    assert len(features) == 7


def test_ambiguous_dates_need_an_order_which_the_model_keeps(write):
    path = write_frame(write, opened=["01/02/2024", "03/04/2024"] * 30)
    with pytest.raises(DataError, match=r"line 2, column 'opened': '01/02/2024' is ambiguous.*--date-order"):
        load_views(path)
    data = load_views(path, date_order="dmy")
    assert data.views["dates"][:2].argmax(1).tolist() == [3, 2]  # Thursday and Wednesday
    assert_array_equal(load_views(path, like=data).views["dates"], data.views["dates"])
    month_first = write_frame(write, "us.csv", opened=["02/01/2024", "04/17/2024"] * 30)
    assert_array_equal(load_views(month_first, like=data).views["dates"], data.views["dates"])


def test_rows_with_the_same_weekday_are_different_events(write):
    times = open_source(write_frame(write, opened=pd.date_range("2024-01-01", periods=N, freq="7D"))).get_key("time")
    assert len(set(times.tolist())) == N


def test_a_stored_spec_and_model_keep_ignoring_a_date(write):
    path = write_frame(write, opened=DAYS)
    spec = (
        "files:\n- {path: t.csv, id: none, label: label, group: none, split: none, views: {t: '*'}, ignore: [opened]}"
    )
    data = load_views(write("data.yaml", spec))
    assert data.features == {"t": ("height", "score")} and load_views(path, like=data).ignored == ("opened",)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["USD 1927.42", "12 USD", "-USD 3"], [1927.42, 12, -3]),
        (["1.234,50\u00a0€", "1.234 €", "-7,5 €"], [1234.5, 1234, -7.5]),
        (["$1,234", "($950)", "$ -2"], [1234, -950, -2]),
        (["₹12,34,567.50", "5", "-"], [1234567.5, 5, np.nan]),
        (["1'234.5", "1'000'000", "0.125"], [1234.5, 1e6, 0.125]),
        (["(1.5)", "2.5-", "3.5"], [-1.5, -2.5, 3.5]),
        (["12.5%", "3 %", "100%"], [12.5, 3, 100]),
    ],
)
def test_amounts(write, cells, expected):
    data = load_views(write_frame(write, price=cells * 20))
    assert_allclose(data.views["t"][:3, -1], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["$1.50", "$2.50", "€3.50"], "line 4, column 'price': '€3.50' is in '€'.*mixed currencies or units"),
        (["1.5 kg", "2.5 kg", "300 g"], "'300 g' is in 'g'"),
        (["1.234 €", "2.500 €", "950 €"], "'1.234 €' has either decimals or thousands.*--decimal"),
        (["[0.5, 1]", "[0.25, 2]", "[0.5, 1, 2]"], "line 4, column 'price'.* has 3 values, not 2"),
        (["[0.5 ... 1]", "[0.25 ... 2]", "[0.5 ... 2]"], "is not a list of numbers"),
    ],
)
def test_inconsistent_cells_are_errors(write, cells, message):
    with pytest.raises(DataError, match=message):
        load_views(write_frame(write, price=cells * 20))


def test_a_request_in_another_currency_is_an_error():
    schema = (View.from_encoders("sale", [AmountEncoder("price", "$", ".")]),)
    assert from_rows([{"price": 1.234}, {"price": "$1,234"}], schema)[0][:, 0].tolist() == pytest.approx([1.234, 1234])
    with pytest.raises(DataError, match="Row 0, column 'price'"):
        from_rows([{"price": "£3"}], schema)


def test_a_request_may_give_vectors_and_choices_as_arrays():
    schema = (
        View.from_encoders("x", [VectorEncoder("x", 2)]),
        View.from_encoders("c", [ChoicesEncoder("c", ("1", "2"))]),
    )
    vectors, choices = from_rows([{"x": [0.5, None], "c": [2]}, {"x": [1, 2], "c": []}], schema)
    assert_array_equal(np.hstack([vectors, choices]), [[0.5, np.nan, 0, 1], [1, 2, 0, 0]])


def test_durations():
    cells = ["1 day, 2:00:00", "P1DT2H0M0S", "26h", "1d 120min", "26:00:00", "93600", 93600.0, "-1 days +23:00:00"]
    assert DurationEncoder("x").transform(cells)[:, 0].tolist() == [93_600] * 7 + [-3600]
    with pytest.raises(DataError, match="'P1M' is not a duration"):
        DurationEncoder("x").transform(["P1M"])


@pytest.mark.parametrize(
    "cells",
    [
        ["Paris, France", "Lyon, France", "Rome, Italy", "Milan, Italy"],
        [f"{last}, {first}" for last in ("Ng", "Roy", "Diaz", "Kim") for first in ("Ann", "Bo", "Cy", "Di")],
        [f"{row}{seat}" for row in range(1, 9) for seat in "ABC"],
        [f"SKU {number}" for number in range(1000, 1020)],
        [f"{whole},{tenth}" for whole in range(1, 6) for tenth in range(1, 6)],
        ["1st", "2nd", "3rd"],
        ["1.2.10", "1.3.0", "2.0.1"],
        ["0-10", "10-20", "20-30"],
        ["1:10", "1:20", "1:40", "1:80"],
        ["08:00", "14:00", "22:00", "off"],
        ["$20k", "$30k", "$50k+"],
        ["0.5 mg", "2.5 mg", "placebo"],
    ],
    ids=lambda cells: cells[0],
)
def test_similar_columns_are_not_detected(cells):
    assert detect_encoder("x", cells * 5) is None


def test_a_word_after_the_first_rows_makes_a_scale_but_a_typo_does_not(write):
    lines = ["height,doors,label", *(f"{i}.5,{i % 4},{i % 3}" for i in range(300))]
    data = load_views(write("t.csv", "\n".join(lines + ["0.5,more,1"] * 3)))
    assert data.features["t"][-1] == "doors=more"
    with pytest.raises(DataError, match="line 302, column 'doors': '3x' is text"):
        load_views(write("t.csv", "\n".join([*lines, "0.5,3x,1"])))


def test_thousands_of_codes_are_one_sparse_view(write):
    codes = [f"M{i % 1100}x" for i in range(4400)] + ["rare"]
    frame = pd.DataFrame({"height": RNG.normal(size=4401), "merchant": codes, "label": RNG.integers(0, 2, 4401)})
    source = open_source(write("t.csv", frame.to_csv(index=False))).fit_encoders(np.ones(4401, bool))
    assert [(view.name, view.width, view.sparse) for view in source.schema] == [
        ("view0", 1, False),
        ("merchant", 1101, True),
    ]
    rows = [{"height": 0, "merchant": code} for code in ("M7x", "unseen", None)]
    matrix, features = from_rows(rows, source.schema)[1], source.schema[1].features
    assert [features[index] for index in matrix.indices[:2]] == ["merchant=M7x", "merchant=(infrequent)"]
    assert np.isnan(matrix.data[2])


def test_text_without_spaces_is_split_into_characters(write):
    texts = ["这个快递太慢了我要退款" + chr(0x4E00 + i) for i in range(N)]
    words = load_views(write_frame(write, text=texts)).views["text_words"]
    assert words[[0]].sum() == 12 + 11 and words[[0]].multiply(words[[1]]).nnz == 11 + 10
    assert WordEncoder("text").transform(texts[:1]).sum() == 1  # as stored models have it


@pytest.mark.parametrize(
    "rows",
    [
        ["How tall?,How safe?,Ticket?"],
        ["cm,points,"],
        ["-,$,"],
        ["Tall?,Safe?,Ticket?", ",".join(['"{""ImportId"":""Q""}"'] * 3)],
    ],
)
def test_further_header_rows_are_skipped_with_a_note(write, rows):
    header, *lines = BASE.to_csv(index=False).splitlines()
    source = open_source(write("t.csv", "\n".join([header, *rows, *lines])))
    assert any(f"skipped {len(rows)} more header row" in note for note in source.notes)
    assert_allclose(read_all_rows(source)[0], BASE[["height", "score"]], rtol=1e-6)


@pytest.mark.parametrize(
    ("labels", "column", "cells", "is_kept"),
    [
        (["red", "green"], "smoker", ["No", "Yes"], True),
        ([0, 1], "smoker", ["No", "Yes"], True),
        (["red", "green"], "is_green", ["No", "Yes"], False),
        (["red", "green"], "outcome", [0, 1], False),
        (["red", "green"], "outcome", ["R", "G"], False),
        ([0, 1], "outcome", ["benign", "malignant"], False),
        (["red", "green", "blue"], "outcome", ["rot", "gruen", "blau"], False),
    ],
)
def test_a_marker_stays_and_a_recoding_of_the_label_is_left_out(write, labels, column, cells, is_kept):
    source = open_source(write_frame(write, label=labels * (N // len(labels)), **{column: cells * (N // len(cells))}))
    assert (column not in source.ignored) == is_kept
    assert any(note.startswith("Suspicious" if is_kept else "Left out") and column in note for note in source.notes)


def test_a_converted_file_of_a_shorter_period_has_the_date_features_of_the_model(write, tmp_path):
    year = write_frame(write, "year.csv", opened=DAYS)
    month = write_frame(write, "month.csv", opened=pd.date_range("2025-03-01", periods=N, freq="7h"))
    converted, converted_twice = tmp_path / "month.parquet", tmp_path / "twice.parquet"
    assert main(["convert", str(month), "--out", str(converted)]) == 0
    assert main(["convert", str(converted), "--out", str(converted_twice)]) == 0
    for like in (None, load_views(year)):
        for path in (converted, converted_twice):
            assert_array_equal(load_views(path, like=like).views["dates"], load_views(month, like=like).views["dates"])


def test_dates_of_the_category_type_are_dates(tmp_path):
    frame = BASE.assign(opened=DAYS.dt.strftime("%Y-%m-%d").astype("category"))
    frame.to_parquet(tmp_path / "t.parquet")
    for data in (frame, tmp_path / "t.parquet"):
        assert load_views(data).features["dates"][0] == "opened.weekday=Mon"


def test_intervals_are_categories():
    frame = BASE.assign(band=pd.cut(BASE.height, [-9, 0, 9]))
    data = load_views(frame)
    assert data.features["view0"][-2:] == ("band=(-9, 0]", "band=(0, 9]")
    assert_array_equal(load_views(frame[:1], like=data).views["view0"], data.views["view0"][:1])


def test_view_sizes_count_a_numeric_time_column():
    frame = BASE.drop(columns="label").assign(timestamp=1_700_000_000 + 5000 * np.arange(N))
    source = from_arrays(frame, BASE.label, view_sizes=[2, 1])
    assert source.schema[1].features == ("timestamp",) and "time" in source.roles


def test_nan_in_a_single_row_is_an_absent_vector():
    frame = BASE.drop(columns="label").assign(embedding=list(VECTORS))
    schema = from_arrays(frame, BASE.label).schema
    _, vectors = read_all_rows(from_arrays(frame[:1].assign(embedding=np.nan), schema=schema))
    assert vectors.shape == (1, 4) and np.isnan(vectors).all()


@pytest.mark.parametrize("cells", [["1.2.10", "1.3.0", "2.0.1"], ["$20k", "$30k", "$50k+"], ["1:20", "1:40", "1:80"]])
def test_codes_that_resemble_numbers_are_categories(write, cells):
    features = load_views(write_frame(write, code=cells * 20)).features["t"]
    assert features[2:] == tuple(f"code={cell}" for cell in cells)
