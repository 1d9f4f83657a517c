"""Serves one generated, read-only page on the loopback interface."""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import TCPServer, ThreadingMixIn

log = logging.getLogger(__name__)
HOST = "127.0.0.1"
FINAL_REQUEST_TIMEOUT_SECONDS = 3  # longer than the page's polling interval
_LOOPBACK_HOST_HEADER = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)


class _PageServer(ThreadingMixIn, TCPServer):
    daemon_threads, allow_reuse_address = True, HTTPServer.allow_reuse_address

    def __init__(self, port: int, render_page: Callable[[], str]) -> None:
        super().__init__((HOST, port), _PageHandler)
        self.render_page, self.last_request_time, self.page_sent = render_page, -float("inf"), threading.Event()


class _PageHandler(BaseHTTPRequestHandler):
    server: _PageServer
    timeout = 10

    def do_GET(self) -> None:
        if not _LOOPBACK_HOST_HEADER.fullmatch(self.headers.get("Host", HOST)):  # prevents DNS rebinding
            self.send_error(HTTPStatus.FORBIDDEN, explain="Open this page as localhost or 127.0.0.1")
        elif self.path.partition("?")[0] != "/":
            self.send_error(HTTPStatus.NOT_FOUND)
        else:
            self.server.last_request_time, page_sent = time.monotonic(), self.server.page_sent
            content = self.server.render_page().encode(errors="replace")
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(content)
            page_sent.set()

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            log.debug("The browser closed the connection.")

    def log_message(self, format: str, *args: object) -> None:
        log.debug(format, *args)


@contextmanager
def serve_page(render_page: Callable[[], str], port: int) -> Iterator[int]:
    """Serve `render_page()` in a background thread, and yield the port: `port`, or a free one if that is unavailable.

    If a browser is polling when the block ends normally, it receives the final page before the server stops.
    """
    try:
        server = _PageServer(port, render_page)
    except OSError as error:
        server = _PageServer(0, render_page)
        log.warning(f"Port {port} is unavailable ({error.strerror}), so port {server.server_address[1]} is used.")
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield server.server_address[1]
        if time.monotonic() - server.last_request_time < FINAL_REQUEST_TIMEOUT_SECONDS:
            server.page_sent = threading.Event()
            server.page_sent.wait(FINAL_REQUEST_TIMEOUT_SECONDS)
    finally:
        server.shutdown()
        server.server_close()
