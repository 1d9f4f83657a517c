"""Starts and stops a Ray head for the tests."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil


def find_free_ports():
    """Return a port for the head and a port for its dashboard."""
    with socket.socket() as first, socket.socket() as second:
        for candidate in (first, second):
            candidate.bind(("127.0.0.1", 0))
        return first.getsockname()[1], second.getsockname()[1]


@contextmanager
def start_head(directory, env, port, *flags):
    command = ["ray", "start", "--head", "--block", f"--port={port}", "--dashboard-agent-listen-port=0", *flags]
    log = directory / "head.log"
    with log.open("w") as output:
        process = psutil.Popen(
            command, env=env | {"PYTHONUNBUFFERED": "1"}, cwd=directory, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        deadline = time.monotonic() + 120
        while "Ray runtime started" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield process
    finally:
        kill_process_tree(process)


def kill_process_tree(process):
    """Use SIGKILL: after SIGTERM, a head drains for 30 seconds."""
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait(60)
