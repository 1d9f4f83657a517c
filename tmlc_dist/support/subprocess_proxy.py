"""A proxy for an object in a subprocess, for a library that cannot be loaded in the same process as torch."""

import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from tmlc_dist.errors import TrainingError

_thread_state = threading.local()


def create_subprocess_factory[T](factory: Callable[..., T]) -> Callable[..., T]:
    """Wrap `factory` so that the object is created, and its methods run, in a subprocess.

    Each thread reuses one subprocess, since startup takes longer than most calls. A new object replaces the previous.
    """

    def create_proxy(*arguments: Any) -> T:
        child = getattr(_thread_state, "child", None)
        if child is None or child.parent_pid != os.getpid() or child.process.poll() is not None:
            child = _thread_state.child = _SubprocessProxy()
        child.call_remote(factory, *arguments)
        return cast(T, child)

    return create_proxy


class _SubprocessProxy:
    def __init__(self) -> None:
        # multiprocessing would import the caller's main module in the child, and with it torch.
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-P", "-m", __name__]
        pipe = subprocess.PIPE
        self.process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, start_new_session=True)
        self.parent_pid = os.getpid()
        weakref.finalize(self, _kill_subprocess, self.process, self.parent_pid)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self.call_remote, method)

    def call_remote(self, target: str | Callable[..., Any], *arguments: Any) -> Any:
        try:
            pickle.dump((target, arguments), self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except BaseException as error:
            _kill_subprocess(self.process, self.parent_pid)  # otherwise the next call would read this call's result
            if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                raise TrainingError("A subprocess exited unexpectedly. Check the memory, and errors above.") from error
            raise


def _kill_subprocess(process: subprocess.Popen, parent_pid: int) -> None:
    if parent_pid == os.getpid() and process.returncode is None:
        process.kill()
        process.communicate()


def _serve_calls() -> None:
    """Execute calls from stdin until the parent closes the pipe."""
    result_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the library's stdout must not corrupt the result stream
    instance = None
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        target, arguments = pickle.load(sys.stdin.buffer)
        if callable(target):
            instance, result = target(*arguments), None
        else:
            result = getattr(instance, target)(*arguments)
        pickle.dump(result, result_stream)
        result_stream.flush()


if __name__ == "__main__":
    _serve_calls()
