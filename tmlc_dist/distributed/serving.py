"""An ASGI app as a Ray Serve deployment."""

import signal
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tmlc_dist.distributed import cluster, nodes
from tmlc_dist.errors import ConfigError, require_extra

with require_extra("serve", "Serving on a cluster"):
    from ray import serve

APPLICATION_NAME = "tmlc"
REQUESTS_PER_REPLICA = 128  # concurrent requests. Ray's default of 5 would limit the batch size
_LOGGING_CONFIG = {"log_level": "WARNING", "enable_access_log": False}


@contextmanager
def deploy_app(make_app: Callable[[], Any], host: str, port: int, replica_count: int) -> Iterator[None]:
    """Run `replica_count` one-CPU replicas, with a proxy on every node, for the duration of the block.

    `make_app` is pickled to each replica with the model, so the nodes need no access to the model's files.
    """

    def build_replica_app() -> Any:
        cluster.set_thread_count(1)
        return make_app()

    with cluster.open_session():
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `ray job stop` cleans up as Ctrl-C does
        _require_no_serve_instance()
        nodes.wait_for_resources({"CPU": 1}, replica_count)
        deployment = serve.deployment(
            serve.ingress(build_replica_app)(),
            name=APPLICATION_NAME,
            num_replicas=replica_count,
            max_ongoing_requests=REQUESTS_PER_REPLICA,
            logging_config=_LOGGING_CONFIG,
        )
        try:
            try:
                serve.start("EveryNode", {"host": host, "port": port}, logging_config=_LOGGING_CONFIG)
                serve.run(deployment.bind(), name=APPLICATION_NAME)
            except (RuntimeError, serve.exceptions.RayServeException) as error:
                cause = textwrap.shorten(str(error).strip().splitlines()[-1], 300)
                raise ConfigError(
                    f"Ray Serve could not start on {host}, port {port} ({cause}). "
                    "Check that the port is free and that every node has 'tmlc-dist[serve]'."
                ) from error
            yield
        finally:
            if set(serve.status().applications) <= {APPLICATION_NAME}:
                serve.shutdown()
            else:  # another application was deployed in the meantime
                serve.delete(APPLICATION_NAME)


def _require_no_serve_instance() -> None:
    """A running Serve instance ignores the requested address, and its own may be exposed to the network."""
    if (status := serve.status()).proxies or status.applications:
        raise ConfigError(
            "Ray Serve is already running on this cluster. Stop it first, with `serve shutdown` if its job is gone, "
            "or add `tmlc_dist.serving.app.create_app` to your own Serve application."
        )
