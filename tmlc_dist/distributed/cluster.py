"""Connects to the cluster that a job was submitted to, or starts a private one."""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from logging.handlers import QueueHandler, QueueListener
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
import torch
from ray.util.queue import Queue
from threadpoolctl import threadpool_limits

from tmlc_dist.distributed.nodes import make_node_selector
from tmlc_dist.errors import ConfigError

OBJECT_STORE_BYTES = 2**29  # rows are streamed, not cached, in the object store
CONNECT_TIMEOUT_SECONDS = 5
LOGGING_OPTIONS: dict[str, Any] = {
    "logging_level": logging.ERROR,
    "log_to_driver": False,
}  # worker logs stay in Ray


@contextmanager
def open_session(dashboard: bool = False) -> Iterator[str | None]:
    """Connect to RAY_ADDRESS, or else start a private cluster, and yield the dashboard's address."""
    if ray.is_initialized():
        yield None
        return
    with ExitStack() as stack:
        if (address := os.environ.get("RAY_ADDRESS")) not in (None, "", "local"):
            context = _connect_to_cluster(str(address))
        else:
            # The user needs the token to open the dashboard, so create it in the real home directory.
            if dashboard and not (Path.home() / ".ray/auth_token").exists():
                command = [sys.executable, "-m", "ray.scripts.scripts", "get-auth-token", "--generate"]
                subprocess.run(command, capture_output=True, check=False)
            with _use_mirrored_home(Path(stack.enter_context(tempfile.TemporaryDirectory()))):
                context = ray.init(
                    "local", include_dashboard=dashboard, object_store_memory=OBJECT_STORE_BYTES, **LOGGING_OPTIONS
                )
        stack.callback(ray.shutdown)
        yield context.dashboard_url or None


def _connect_to_cluster(address: str) -> Any:
    if "://" in address:
        raise ConfigError(
            f"RAY_ADDRESS={address} is a client address for use from outside the cluster, but tmlc must run "
            "inside it. Submit the command, as in `ray job submit -- python jobs/train.py ...`, "
            "or add --local to run it on this machine."
        )
    try:
        host, _, port = address.rpartition(":")
        if port.isdigit():  # Ray would retry for minutes
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_SECONDS).close()
        return ray.init(address, **LOGGING_OPTIONS)
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        cause = textwrap.shorten(str(error), 200, placeholder=" ...")
        raise ConfigError(
            f"No Ray cluster can be joined at RAY_ADDRESS={address} ({cause}). "
            "Start it, give its head's HOST:PORT, or unset RAY_ADDRESS."
        ) from error


@contextmanager
def _use_mirrored_home(mirror: Path) -> Iterator[None]:
    """Prevent a new head from querying cloud metadata endpoints, which it does even with usage reporting disabled.

    Ray skips the queries if HOME has a cluster file. So set HOME to `mirror`: symlinks to its entries, plus that file.
    """
    home = Path.home()
    (mirror / ".ray").mkdir(0o700)  # Ray rejects a symlink here
    for entry in [*home.glob("*"), *home.glob(".ray/*")]:
        if entry != home / ".ray":
            (mirror / entry.relative_to(home)).symlink_to(entry)
    if not os.path.lexists(marker := mirror / "ray_bootstrap_config.yaml"):
        marker.write_text("{}")
    os.environ["HOME"] = str(mirror)
    try:
        yield
    finally:
        os.environ["HOME"] = str(home)


def set_thread_count(cpu_count: float) -> None:
    """Set every library's thread count to `cpu_count`, the CPUs that Ray reserved for this process.

    `ray up` exports OMP_NUM_THREADS=1 to every process regardless of its CPUs, and the libraries have already read it.
    """
    thread_count = max(1, int(cpu_count))
    os.environ["OMP_NUM_THREADS"] = str(thread_count)  # for libraries that are loaded later
    threadpool_limits(thread_count)
    torch.set_num_threads(thread_count)
    pa.set_cpu_count(thread_count)


@contextmanager
def forward_worker_logs() -> Iterator[logging.Handler]:
    """Yield a picklable handler that forwards workers' log records to the driver's handlers."""
    queue = Queue(actor_options={"num_cpus": 0, "label_selector": make_node_selector()})
    listener = QueueListener(queue, *logging.getLogger("tmlc_dist").handlers)
    listener.start()
    try:
        yield _PicklableQueueHandler(queue)
    finally:
        listener.stop()


class _PicklableQueueHandler(QueueHandler):
    def __reduce__(self) -> tuple:
        return _PicklableQueueHandler, (self.queue,)  # without the handler's lock
