"""The ASGI app behind `tmlc serve`, and the server that runs it on one machine."""

import asyncio
import socket
from collections.abc import Callable
from time import perf_counter

from tmlc_dist.ensemble.model import Model
from tmlc_dist.errors import ConfigError, DataError, require_extra
from tmlc_dist.serving.batching import Batcher, BufferBudget, OverloadedError
from tmlc_dist.serving.metrics import CONTENT_TYPE
from tmlc_dist.serving.service import MalformedRequestError, PredictionService, RequestTooLargeError
from tmlc_dist.uncertainty.policy import Policy

with require_extra("serve", "Serving"):
    import uvicorn
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import JSONResponse, Response
    from starlette.routing import Route

MAX_BYTES = 16 * 2**20
BODY_TIMEOUT_SECONDS = 10.0  # maximum interval between two chunks of a request body
MIN_UPLOAD_BYTES_PER_SECOND = 2**15  # minimum mean rate, enforced after the first BODY_TIMEOUT_SECONDS
SHUTDOWN_TIMEOUT_SECONDS = 20
ENDPOINTS = "POST /predict, GET /health, GET /schema and GET /metrics"


class BodyTimeoutError(Exception):
    """The request body stalled or arrived too slowly."""


def create_app(model: Model, policy: Policy | None = None, max_bytes: int = MAX_BYTES) -> Starlette:
    """Return an ASGI app with the ENDPOINTS. Every error is a JSON object with the key "error"."""
    service = PredictionService(model, policy or model.policy())
    batcher, budget = Batcher(service.predict_batch), BufferBudget(max_bytes)
    schema_json = JSONResponse(service.describe_schema() | {"max_bytes": max_bytes}).body

    async def predict(request: Request) -> Response:
        start, status = perf_counter(), 499  # the conventional status of a cancelled request
        try:
            with budget.open_reservation() as reserve:
                content = await batcher.submit_request(await _read_body(request, max_bytes, reserve))
            status = 200
            return Response(content, media_type="application/json")
        except Exception as error:
            status = _make_error_response(error).status_code
            raise
        finally:
            service.metrics.record_request(status, perf_counter() - start)

    async def get_health(request: Request) -> Response:
        return JSONResponse({"status": "ok"} | service.drift_monitor.get_summary())

    async def get_schema(request: Request) -> Response:
        return Response(schema_json, media_type="application/json")

    async def get_metrics(request: Request) -> Response:
        return Response(service.metrics.render_text(), media_type=CONTENT_TYPE)

    async def handle_error(request: Request, error: Exception) -> Response:
        return _make_error_response(error)

    routes = [
        Route("/predict", predict, methods=["POST"]),
        Route("/health", get_health),
        Route("/schema", get_schema),
        Route("/metrics", get_metrics),
    ]
    errors = (DataError, OverloadedError, BodyTimeoutError, ClientDisconnect, HTTPException, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, handle_error))


async def _read_body(request: Request, max_bytes: int, reserve: Callable[[int], None]) -> bytes:
    """Read at most `max_bytes`, whatever Content-Length states. `reserve` is called with the size of each chunk."""
    _check_body_size(int(request.headers.get("content-length", 0)), max_bytes)
    body, clock = bytearray(), asyncio.get_running_loop().time
    start = clock()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS) as timeout:
            async for chunk in request.stream():
                _check_body_size(len(body) + len(chunk), max_bytes)
                reserve(len(chunk))
                body += chunk
                timeout.reschedule(min(clock(), start + len(body) / MIN_UPLOAD_BYTES_PER_SECOND) + BODY_TIMEOUT_SECONDS)
        return bytes(body)
    except TimeoutError:
        raise BodyTimeoutError(
            f"The request body stalled for {BODY_TIMEOUT_SECONDS:g} s, or arrived at under "
            f"{MIN_UPLOAD_BYTES_PER_SECOND:,} bytes per second. Send the request again."
        ) from None
    finally:
        body.clear()  # a traceback can keep this frame alive after the reservation is released


def _check_body_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise RequestTooLargeError(
            f"The request is larger than the limit of {max_bytes:,} bytes. "
            "Send fewer rows at a time, or start the server with a higher --max-request-mb."
        )


def _make_error_response(error: Exception) -> Response:
    match error:
        case RequestTooLargeError():
            status, message = 413, str(error)
        case MalformedRequestError() | ClientDisconnect():
            status, message = 400, str(error)
        case DataError():
            status, message = 422, str(error)
        case BodyTimeoutError():
            return JSONResponse({"error": str(error)}, 408, {"connection": "close"})
        case OverloadedError():
            status, message = 503, "The server's request buffer is full. Try again shortly."
        case HTTPException():
            message = f"{error.detail}. This server has {ENDPOINTS}."
            return JSONResponse({"error": message}, error.status_code, error.headers)
        case _:
            status, message = 500, "The server failed on this request. Its log has the cause."
    return JSONResponse({"error": message}, status)


def open_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle's algorithm delays responses by 40 ms
    return listener


def run_server(app: Starlette, listener: socket.socket) -> None:
    """Serve until Ctrl-C or SIGTERM, then wait up to SHUTDOWN_TIMEOUT_SECONDS for requests in progress."""
    config = uvicorn.Config(
        app,
        access_log=False,
        log_level="warning",
        proxy_headers=False,
        ws="none",
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    uvicorn.Server(config).run([listener])
