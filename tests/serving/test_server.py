"""The ASGI app, called in process, and `tmlc serve` on a loopback port."""

import asyncio
import json
import re
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from collections import Counter
from contextlib import contextmanager
from itertools import chain, repeat

import numpy as np
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from tests.support import make_views, run_tmlc
from tmlc_dist import TMLCClassifier
from tmlc_dist.cli import main
from tmlc_dist.ensemble import serialization
from tmlc_dist.ensemble.model import Model
from tmlc_dist.serving import app as app_module
from tmlc_dist.serving import batching, monitoring, service
from tmlc_dist.serving.app import create_app


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The run directory of a model with numeric, category and text columns, and some of its rows as dictionaries."""
    directory = tmp_path_factory.mktemp("served")
    views, labels = make_views([60, 30, 12], widths=(4, 3))
    frame = pd.DataFrame(np.hstack(list(views.values())).astype(float).round(3), columns=[*"abcdefg"])
    frame["site"] = np.array(["north", "south", "east"])[np.arange(len(frame)) % 3]
    frame["story"] = [f"the {['red', 'green', 'blue'][k]} fox saw {i} hens" for i, k in enumerate(labels)]
    frame.insert(0, "sample_id", [f"s{i}" for i in range(len(frame))])
    frame.assign(label=np.array(["x", "y", "é"])[labels]).to_csv(directory / "rows.csv", index=False)
    flags = [
        "--view",
        "lab=a,b,c,d",
        "--view",
        "clinic=e,f,g,site",
        "--view",
        "note=story",
        "--text",
        "story",
        "--epochs",
        "2,1",
    ]
    assert main(["train", "--data", f"{directory}/rows.csv", "--out", f"{directory}/run", "--local", *flags]) == 0
    return directory / "run", frame[::9].to_dict("records")


@pytest.fixture
def app(trained):
    return create_app(serialization.load_model(trained[0]))


async def call_app(app, chunks=(), method="POST", path="/predict", headers=()):
    """Return the response's status and JSON. The app consumes the body `chunks` lazily."""
    chunks, sent = iter(chunks), []

    async def receive():
        chunk = next(chunks, None)
        return {"type": "http.request", "body": chunk or b"", "more_body": chunk is not None}

    async def send(message):
        sent.append(message)

    await app({"type": "http", "method": method, "path": path, "headers": list(headers)}, receive, send)
    return sent[0]["status"], json.loads(sent[1]["body"])


def encode_rows(rows):
    return [json.dumps({"rows": rows}).encode()]


def post_rows(app, rows):
    return asyncio.run(call_app(app, encode_rows(rows)))


def get_json(app, path):
    return asyncio.run(call_app(app, method="GET", path=path))[1]


def post_concurrently(app, requests):
    async def send_all():
        return await asyncio.gather(*(call_app(app, encode_rows(rows)) for rows in requests), return_exceptions=True)

    return asyncio.run(send_all())


def assert_rows_equal(responses, expected):
    pd.testing.assert_frame_equal(pd.DataFrame(responses), pd.DataFrame(expected), check_dtype=False, atol=1e-4)


def test_responses_equal_the_output_of_predict(trained, tmp_path):
    run, rows = trained
    rows = [dict(row) for row in rows]
    rows[0]["a"], rows[1]["site"], rows[2]["story"], rows[3]["b"] = None, "west", "", float("nan")
    rows[4] |= dict.fromkeys("abcd")
    rows[5] |= dict.fromkeys([*"abcdefg", "site", "story"])
    pd.DataFrame(rows).to_csv(tmp_path / "new.csv", index=False)
    flags = ["--data", f"{tmp_path}/new.csv", "--out", f"{tmp_path}/p.parquet", "--coverage", "0.9", "--local"]
    assert main(["predict", str(run), *flags]) == 0
    model = serialization.load_model(run)
    status, response = post_rows(create_app(model, model.policy(coverage=0.9)), rows)
    assert status == 200 and response["rows"][5]["reason"] == "no_view"
    expected = pd.read_parquet(tmp_path / "p.parquet")
    assert_rows_equal(response["rows"], expected.assign(candidates=expected["candidates"].map(list)))


def test_a_model_of_arrays_takes_lists_and_numbers_its_rows():
    views, labels = make_views([30, 10])
    model = TMLCClassifier("paper", epochs=(2, 1)).fit(views, labels)
    app, views["b"][1] = create_app(model.model_), np.nan
    responses = post_rows(
        app, [{"a": views["a"][i].tolist(), "b": None if i else views["b"][i].tolist()} for i in (0, 1)]
    )
    assert [row["id"] for row in responses[1]["rows"]] == [0, 1]
    assert [row["p_1"] for row in responses[1]["rows"]] == pytest.approx(model.predict_proba(views)[:2, 1], abs=1e-5)
    assert get_json(app, "/health")["recent_rows"] == 2


@pytest.mark.parametrize("cell", ["12 mg", [1, 2], {"value": 1}, 1e39, 10**400, float("inf"), ...], ids=type)
def test_an_invalid_cell_or_a_missing_column_is_named(app, trained, cell):
    valid_row = trained[1][0]
    status, response = post_rows(
        app, [valid_row, {name: value for name, value in (valid_row | {"f": cell}).items() if value != ...}]
    )
    assert status == 422 and "Row 1" in response["error"] and "'f'" in response["error"]


@pytest.mark.parametrize(
    ("content", "status"),
    [(b"", 400), (b"a,b\n1,2", 400), (b"\xff", 400), (b"[{}]", 422), (b'{"rows": []}', 422), (b'{"rows": [1]}', 422)],
)
def test_a_malformed_body_gets_the_format_hint(app, content, status):
    response = asyncio.run(call_app(app, [content]))
    assert response[0] == status and "{column: value}" in response[1]["error"]


def test_an_oversized_request_is_rejected_without_reading_it_all(trained):
    app, chunks = create_app(serialization.load_model(trained[0]), max_bytes=1000), iter([b" " * 400] * 10)
    status, response = asyncio.run(call_app(app, chunks, headers=[(b"content-length", b"4000")]))
    assert status == 413 and "1,000 bytes" in response["error"]
    assert asyncio.run(call_app(app, chunks))[0] == 413  # without Content-Length
    assert len(list(chunks)) == 7


def test_the_limit_on_rows_applies_to_each_request_and_not_to_a_batch(trained, monkeypatch):
    monkeypatch.setattr(service, "MAX_ROWS", 3)
    app, rows = create_app(serialization.load_model(trained[0])), trained[1]
    assert [status for status, _ in post_concurrently(app, [rows[:3], rows[:4], rows[:2]])] == [200, 413, 200]


def test_queued_requests_share_a_batch_and_get_separate_responses(app, trained, monkeypatch):
    requests, batch_sizes, opinion = [trained[1][:3], trained[1][3:4], trained[1][4:]], [], Model.predict_opinion
    individual_responses = [post_rows(app, rows)[1] for rows in requests]
    monkeypatch.setattr(
        Model, "predict_opinion", lambda *arguments: batch_sizes.append(arguments[1][0].shape[0]) or opinion(*arguments)
    )
    for (_, response), expected in zip(post_concurrently(app, requests), individual_responses, strict=True):
        assert_rows_equal(response["rows"], expected["rows"])
    assert batch_sizes == [len(trained[1])]


def test_a_failure_affects_no_other_request_in_its_batch(app, trained, monkeypatch):
    rows, opinion = trained[1], Model.predict_opinion

    def raise_on_77(model, views, policy):
        if any(isinstance(view, np.ndarray) and (view == 77).any() for view in views):
            raise RuntimeError("injected failure")
        return opinion(model, views, policy)

    monkeypatch.setattr(Model, "predict_opinion", raise_on_77)
    first, bad, second, failure, third = post_concurrently(
        app, [rows[:2], [rows[0] | {"a": "x"}], rows[2:3], [rows[0] | {"a": 77}], rows[3:5]]
    )
    assert bad[0] == 422 and "Row 0" in bad[1]["error"] and isinstance(failure, RuntimeError)
    assert get_json(app, "/health")["rows"] == 5
    assert_rows_equal(first[1]["rows"] + second[1]["rows"] + third[1]["rows"], post_rows(app, rows[:5])[1]["rows"])


async def upload_slowly(app, chunk, interval):
    """Send `chunk` every `interval` seconds and never finish. Return the response's status and headers."""
    delays, sent = chain([0], repeat(interval)), []

    async def receive():
        await asyncio.sleep(next(delays))
        return {"type": "http.request", "body": chunk, "more_body": True}

    async def send(message):
        sent.append(message)

    await app({"type": "http", "method": "POST", "path": "/predict", "headers": []}, receive, send)
    return sent[0]["status"], dict(sent[0]["headers"])


@pytest.mark.parametrize(("chunk", "interval"), [(b" " * 2**23, 3600), (b" ", 0.01)], ids=["stalled", "slow"])
def test_an_unfinished_upload_times_out(app, monkeypatch, chunk, interval):
    monkeypatch.setattr(app_module, "BODY_TIMEOUT_SECONDS", 0.05)
    status, headers = asyncio.run(upload_slowly(app, chunk, interval))
    assert (status, headers[b"connection"]) == (408, b"close")


def test_stalled_uploads_count_against_the_buffer_limit_without_starving_small_requests(trained, monkeypatch):
    monkeypatch.setattr(app_module, "BODY_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(batching, "MAX_BUFFERED_BYTES", 2**23)
    app = create_app(serialization.load_model(trained[0]), max_bytes=2**21)

    async def send_requests():
        uploads = [upload_slowly(app, b" " * 2**21, 3600) for _ in range(5)]
        return [status for status, _ in await asyncio.gather(*uploads, call_app(app, encode_rows(trained[1])))]

    for _ in range(2):  # the first round must release its reservations
        assert asyncio.run(send_requests()) == [408, 408, 408, 503, 503, 200]


def test_the_length_of_a_text_is_limited_only_in_columns_that_the_model_reads(app, trained, monkeypatch):
    monkeypatch.setattr(service, "MAX_TEXT_LENGTH", 50)
    row = trained[1][0]
    assert post_rows(app, [row | {"story": "é" * 50, "attachment": "x" * 51}])[0] == 200
    for cells in ({"story": "x" * 51}, {"note_words": ["x" * 51]}):
        status, response = post_rows(app, [row, row | cells])
        assert status == 413 and f"Row 1, column {next(iter(cells))!r} has 51 characters" in response["error"]


def test_deeply_nested_json_is_a_malformed_request(app):
    assert asyncio.run(call_app(app, [b'{"rows": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"]))[0] == 400


def test_shutdown_does_not_wait_for_a_stalled_upload(app, monkeypatch):
    monkeypatch.setattr(app_module, "BODY_TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr(app_module, "SHUTDOWN_TIMEOUT_SECONDS", 0.1)
    signals = []

    async def signal_on_request(scope, receive, send):
        if scope["type"] == "http":
            signal.raise_signal(signal.SIGTERM)
        await app(scope, receive, send)

    previous_handler = signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    try:
        with (
            app_module.open_listener("127.0.0.1", 0) as listener,
            socket.create_connection(listener.getsockname()) as client,
        ):
            client.sendall(b"POST /predict HTTP/1.1\r\nHost: test\r\nContent-Length: 100\r\n\r\n{")
            app_module.run_server(signal_on_request, listener)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert signals == [signal.SIGTERM]  # uvicorn raises the signal again after shutdown


def test_a_full_buffer_rejects_requests_and_recovers(trained, monkeypatch):
    rows = trained[1][:1]
    monkeypatch.setattr(batching, "MAX_BATCH_BYTES", len(encode_rows(rows)[0]))
    monkeypatch.setattr(batching, "MAX_BUFFERED_BYTES", 2 * len(encode_rows(rows)[0]))
    app = create_app(serialization.load_model(trained[0]), max_bytes=len(encode_rows(rows)[0]))
    assert [status for status, _ in post_concurrently(app, [rows] * 3)] == [200, 200, 503]
    assert post_rows(app, rows)[0] == 200


def test_health_follows_the_share_of_recent_rows_that_were_unfamiliar(app, trained, monkeypatch):
    monkeypatch.setattr(monitoring, "RECENT_ROWS", 20)
    assert get_json(app, "/health")["unfamiliar_share"] is None
    familiar = trained[1][:10]
    unfamiliar = [row | {name: 15 * (-1) ** i for i, name in enumerate("abcdefg")} | {"story": ""} for row in familiar]
    reasons = [
        row["reason"]
        for rows in (familiar, unfamiliar[:5] + familiar[:5], unfamiliar)
        for row in post_rows(app, rows)[1]["rows"]
    ]
    health = get_json(app, "/health")
    assert (health["status"], health["rows"], health["recent_rows"]) == ("ok", 30, 20)
    assert health["unfamiliar_share"] == reasons[-20:].count("unfamiliar") / 20 >= 0.75
    assert any("'lab'" in warning for warning in health["warnings"])


def test_metrics_count_requests_predictions_and_abstentions(app, trained):
    rows = [*trained[1], dict.fromkeys(trained[1][0])]
    (_, response), _ = post_concurrently(app, [rows, [rows[0] | {"a": "x"}]])
    scrape = TestClient(app).get("/metrics")
    assert scrape.headers["content-type"].startswith("text/plain; version=0.0.4")
    samples = [sample for family in text_string_to_metric_families(scrape.text) for sample in family.samples]

    def get_counts(name, label):
        return Counter({sample.labels[label]: sample.value for sample in samples if sample.name == name})

    assert get_counts("tmlc_requests_total", "status") == {"200": 1, "422": 1}
    assert get_counts("tmlc_request_duration_seconds_bucket", "le")["+Inf"] == 2
    assert get_counts("tmlc_predictions_total", "class") == Counter(row["prediction"] for row in response["rows"])
    reasons = Counter(row["reason"] for row in response["rows"] if row["abstain"])
    assert get_counts("tmlc_abstentions_total", "reason") == reasons and reasons["no_view"] == 1


def test_the_model_id_is_the_stored_checksum(app, trained):
    checksum = json.loads((trained[0] / "model/model.json").read_text())["checksum"]
    assert get_json(app, "/schema")["model_id"] == post_rows(app, trained[1])[1]["model_id"] == checksum


def test_the_schema_is_enough_to_write_a_request(app):
    schema = get_json(app, "/schema")
    columns = [column for view in schema["views"] for column in view["columns"]]
    row = {c["name"]: c["levels"][0] if "levels" in c else {"number": 0, "text": "fox"}[c["kind"]] for c in columns}
    assert list(post_rows(app, [row])[1]["rows"][0]) == schema["answer_columns"]
    assert (row["site"], row["story"], schema["classes"]) == ("east", "fox", ["x", "y", "é"])
    assert "POST /predict" in get_json(app, "/")["error"]


def test_a_port_in_use_and_a_missing_extra_are_reported(trained, capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        assert main(["serve", str(trained[0]), "--local", "--port", str(occupied.getsockname()[1])]) == 1
    assert "another --host or --port" in capsys.readouterr().err
    monkeypatch.delattr("tmlc_dist.serving.app")
    monkeypatch.delitem(sys.modules, "tmlc_dist.serving.app")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", str(trained[0])]) == 1
    assert "tmlc-dist[serve]" in capsys.readouterr().err


@contextmanager
def start_server(*flags, env=None):
    """Start `tmlc serve`, and yield a function that posts to it. On exit, check that it released its port."""
    arguments = [sys.executable, "-m", "tmlc_dist", "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            port = next(int(match[1]) for line in process.stdout if (match := re.search(r"127\.0\.0\.1:(\d+) ", line)))

            def post_bytes(data):
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                try:
                    return 200, json.load(opener.open(f"http://127.0.0.1:{port}/predict", data, 60))
                except urllib.error.HTTPError as error:
                    return error.code, json.load(error)

            yield post_bytes
        finally:
            process.send_signal(signal.SIGTERM)
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=pytest.mark.ray)], ids=["local", "ray"])
def test_the_serve_command(trained, request, on_ray):
    run, rows = trained
    env, flags = (request.getfixturevalue("head")[1], []) if on_ray else (None, ["--local"])
    model = serialization.load_model(run)
    expected = post_rows(create_app(model, model.policy(coverage=0.8, false_alarm_rate=0.2)), rows)[1]
    with start_server(
        run, "--coverage", 0.8, "--false-alarm-rate", 0.2, "--max-request-mb", 1, *flags, env=env
    ) as post_bytes:
        assert_rows_equal(post_bytes(encode_rows(rows)[0])[1]["rows"], expected["rows"])
        assert post_bytes(encode_rows([rows[0] | {"a": "x"}])[0])[0] == 422
        assert post_bytes(iter([b" " * (2**20 + 1)]))[0] == 413  # an iterator is sent in chunks, with no length
        if on_ray:  # a second command must not affect the first deployment
            assert "already running" in run_tmlc("serve", run, "--port", 0, env=env, check=False).stderr
            assert post_bytes(encode_rows(rows)[0])[0] == 200
