"""An exclusive lock on a run directory, on a local disk, a network file system or an object store.

Object stores have no locking. Each process writes a unique lock file before it lists the others, so at least one of
two concurrent processes detects the conflict. The holder rewrites its lock file periodically as a heartbeat.
"""

import itertools
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from tmlc_dist.errors import OutputError
from tmlc_dist.support import storage

log = logging.getLogger(__name__)
LOCK_FILE_PREFIX = ".running-"
HEARTBEAT_SECONDS, MAX_MISSED_HEARTBEATS = 5.0, 4


@contextmanager
def lock_directory(directory: str) -> Iterator[None]:
    """Lock `directory` for the duration of the block, and remove stale lock files and partial files in it."""
    lock_name = f"{LOCK_FILE_PREFIX}{uuid.uuid4().hex[:8]}"
    holder = {"host": socket.gethostname(), "namespace": _get_pid_namespace(), "pid": os.getpid()}
    holder["started"] = psutil.Process().create_time()
    stop_event = threading.Event()

    def send_heartbeats() -> None:
        for count in itertools.count(1):
            if stop_event.wait(HEARTBEAT_SECONDS):
                return
            with suppress(OSError):  # a full disk is reported by the run's other writes
                storage.write_json(f"{directory}/{lock_name}", holder | {"heartbeat": count})

    storage.write_json(f"{directory}/{lock_name}", holder)
    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        for name in storage.list_names(directory):
            if name.startswith(LOCK_FILE_PREFIX) and name != lock_name:
                _require_stale_lock(directory, name)
                storage.remove_path(f"{directory}/{name}")
        storage.remove_partial_files(directory)
        yield
    finally:
        stop_event.set()
        heartbeat_thread.join()
        with suppress(OSError):
            storage.remove_path(f"{directory}/{lock_name}")


def _require_stale_lock(directory: str, name: str) -> None:
    with suppress(FileNotFoundError):  # the holder has just released the lock
        holder = storage.read_json(f"{directory}/{name}")
        alive = _is_holder_alive(holder)
        if alive is None:
            timeout = HEARTBEAT_SECONDS * MAX_MISSED_HEARTBEATS
            log.info(f"{directory} is locked from {holder['host']}. Waiting up to {timeout:g} s for a heartbeat.")
            # Compare contents, not timestamps: the hosts' clocks may differ.
            deadline = time.monotonic() + timeout
            while not alive and time.monotonic() < deadline:
                time.sleep(HEARTBEAT_SECONDS / 5)
                alive = storage.read_json(f"{directory}/{name}") != holder
        if alive:
            raise OutputError(
                f"The run in {directory} is still going, as process {holder['pid']} on {holder['host']}. "
                "Wait for it to finish, or stop it and then use --resume."
            )


def _is_holder_alive(holder: dict[str, Any]) -> bool | None:
    """Return whether the holder is running, or None if that cannot be determined from this host."""
    if (holder["host"], holder["namespace"]) != (socket.gethostname(), _get_pid_namespace()):
        return None
    try:
        process = psutil.Process(holder["pid"])
        if process.create_time() != holder["started"]:  # the pid was reused, or the system clock changed
            return None
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None


def _get_pid_namespace() -> str:
    """Containers can share a host name but have separate pid namespaces."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""
