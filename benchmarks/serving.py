"""A model in production: one row in ONNX Runtime, and `tmlc serve` under load against a plain FastAPI wrapper."""

import argparse
import asyncio
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
import psutil
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.support import make_gaussian_views, make_long_tailed_labels, measure_seconds, select_size
from tmlc_dist import TMLCClassifier
from tmlc_dist.serving.export import to_onnx

CLIENT_COUNT, CLASS_COUNT, HOST = 32, 10, "127.0.0.1"
TABLE_WIDTHS, EMBEDDING_WIDTHS, SIX_VIEW_WIDTHS = (30, 12, 8), (384, 128, 64), (240, 76, 216, 47, 64, 6)
SMALL_ROW_COUNT, LARGE_ROW_COUNT = select_size(600, 100), 3000


def benchmark_single_row(widths: tuple[int, ...], recipe: str, row_count: int) -> None:
    labels = make_long_tailed_labels(row_count, CLASS_COUNT, 15)
    views = make_gaussian_views(labels, widths)
    if row_count == LARGE_ROW_COUNT:  # the label now depends on two views together, so that the joint network is kept
        parity = np.arange(row_count) % 2
        views[0] += 2 * parity[:, None].astype(np.float32)
        views[-1], labels = 0.3 * views[-1] + labels[:, None].astype(np.float32) % 2, (labels + parity) % CLASS_COUNT
    baseline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500)).fit(np.hstack(views), labels)
    model = TMLCClassifier(recipe, epochs=(2, 1)).fit(views, labels)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(to_onnx(model.model_), options)
    row = {name: view[:1] for name, view in zip(model.view_names_, views, strict=True)}
    calls = [partial(baseline.predict_proba, np.hstack(views)[:1]), partial(session.run, None, row)]
    # Interleaved, so that timing noise affects both calls equally.
    baseline_time, onnx_time = 1e6 * np.median(
        [[measure_seconds(call, 200) for call in calls] for _ in range(15)], axis=0
    )
    print(
        f"One row of {len(widths)} views and {sum(widths)} features, {recipe} recipe on {row_count:,} rows"
        f"{' with a joint network' if 'joint_network' in model.model_.members else ''}: "
        f"scikit-learn {baseline_time:.0f} µs, ONNX Runtime {onnx_time:.0f} µs ({baseline_time / onnx_time:.2f}x)",
        flush=True,
    )


class PredictionRequest(BaseModel):
    rows: list[dict[str, Any]]


def run_baseline_server(directory: str, port: int) -> None:
    """A minimal FastAPI wrapper. It passes arrays and uses no thread pool, which are the faster choices."""
    model, app = TMLCClassifier.load(directory), FastAPI()
    columns = {view.name: view.columns for view in model.model_.schema}

    @app.post("/predict")
    async def predict(request: PredictionRequest) -> dict[str, list[list[float]]]:
        views = {view: np.array([[row[c] for c in names] for row in request.rows]) for view, names in columns.items()}
        return {"rows": model.predict_proba(views).tolist()}

    uvicorn.run(app, host=HOST, port=port, access_log=False, log_level="warning")


@contextmanager
def start_server(*arguments: object) -> Iterator[tuple[psutil.Process, int]]:
    """Start a Python process that listens on a free loopback port."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    process = psutil.Popen([sys.executable, *map(str, arguments), "--port", str(port)], stdout=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 120
        while not any(connection.laddr.port == port for connection in process.net_connections()):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit("The server did not start.")
            time.sleep(0.1)
        yield process, port
    finally:
        process.terminate()
        process.wait()


async def run_client(port: int, bodies: list[bytes], deadline: float, responses: list[tuple[bool, float]]) -> None:
    """Send sequential requests on one connection. An HTTP library would cost more than the measured server."""
    header_template = (
        b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    )
    reader, writer = await asyncio.open_connection(HOST, port)
    while (start := time.monotonic()) < deadline:
        body = bodies[len(responses) % len(bodies)]
        writer.write(header_template % len(body) + body)
        headers = await reader.readuntil(b"\r\n\r\n")
        response_body = await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", headers)[0]))
        responses.append((headers.startswith(b"HTTP/1.1 200") and b'"rows"' in response_body, time.monotonic() - start))
    writer.close()


async def measure_load(server: psutil.Process, port: int, bodies: list[bytes], duration: float) -> tuple[float, str]:
    """Return the requests per second, and a summary of all measurements."""
    responses: list[tuple[bool, float]] = []
    start, cpu, memory = time.monotonic(), sum(server.cpu_times()[:2]), []
    clients = asyncio.gather(*(run_client(port, bodies, start + duration, responses) for _ in range(CLIENT_COUNT)))
    for _ in range(4):
        await asyncio.sleep(duration / 4)
        memory.append(f"{server.memory_info().rss / 2**20:.0f}")
    await asyncio.wait_for(clients, 60)
    rate, cpu = len(responses) / (time.monotonic() - start), sum(server.cpu_times()[:2]) - cpu
    succeeded, latencies = np.array(responses).T
    median, p99 = 1e3 * np.quantile(latencies, [0.5, 0.99])
    return rate, (
        f"{rate:,.0f} requests/s, {np.sum(succeeded == 0)} errors, median {median:.1f} ms, "
        f"99th percentile {p99:.1f} ms, "
        f"{1e6 * cpu / len(responses):,.0f} µs of CPU a request, memory by quarter {', '.join(memory)} MiB"
    )


def benchmark_under_load(widths: tuple[int, ...], duration: float) -> None:
    labels = make_long_tailed_labels(SMALL_ROW_COUNT, CLASS_COUNT, 15)
    frames = {f"v{v}": pd.DataFrame(x).add_prefix(f"v{v}_") for v, x in enumerate(make_gaussian_views(labels, widths))}
    rows = pd.concat(frames.values(), axis=1).astype(float).round(6).to_dict("records")
    bodies, rates = [json.dumps({"rows": [row]}).encode() for row in rows], []
    print(f"{CLIENT_COUNT} clients for {duration:g} s, each request one row of {sum(widths)} named columns:")
    with tempfile.TemporaryDirectory() as directory:
        TMLCClassifier(epochs=(2, 1)).fit(frames, labels).save(directory)
        baseline_command, tmlc_command = (
            ["benchmarks.serving", "--plain", directory],
            ["tmlc_dist", "serve", directory, "--local"],
        )
        for name, arguments in (("FastAPI", baseline_command), ("tmlc serve", tmlc_command)):
            with start_server("-m", *arguments) as (server, port):
                asyncio.run(measure_load(server, port, bodies, min(duration, 1)))  # to warm up
                rate, summary = asyncio.run(measure_load(server, port, bodies, duration))
            rates.append(rate)
            print(f"  {name}: {summary}", flush=True)
    print(f"  {rates[1] / rates[0]:.2f}x the requests a second")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--only", choices=["onnx", "http"])
    parser.add_argument(
        "--seconds", type=float, default=select_size(60, 0.5), help="the duration of the load on each server"
    )
    parser.add_argument("--plain", help=argparse.SUPPRESS)  # with --port, run the FastAPI server for this model
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.plain:
        return run_baseline_server(arguments.plain, arguments.port)
    shapes: list[tuple[int, ...]] = [TABLE_WIDTHS, EMBEDDING_WIDTHS, SIX_VIEW_WIDTHS]
    if arguments.only != "http":
        for widths in shapes[: select_size(3, 1)]:
            cases = [("paper", SMALL_ROW_COUNT), ("default", SMALL_ROW_COUNT), ("default", LARGE_ROW_COUNT)]
            for recipe, row_count in select_size(cases, cases[:1]):
                benchmark_single_row(widths, recipe, row_count)
    if arguments.only != "onnx":
        for widths in shapes[: select_size(2, 1)]:
            benchmark_under_load(widths, arguments.seconds)


if __name__ == "__main__":
    main()
