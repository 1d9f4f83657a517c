"""Queries the cluster's current and maximum resources, and waits for the autoscaler.

Short tasks on other nodes import this module, so it must not import torch.
"""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml
from ray.util import placement_group, remove_placement_group

from tmlc_dist.errors import OutputError, TrainingError
from tmlc_dist.support import storage

log = logging.getLogger(__name__)
HEAD_RESOURCE = "node:__internal_head__"  # the resource that identifies the head node
MAX_NODES = 1000  # used if the cluster file sets no limit
RESOURCE_TIMEOUT_MINUTES = 20  # a new cloud node pulls an image and installs torch before it joins


def get_alive_resources(resource: str = "CPU") -> dict[str, float]:
    """Map the id of each alive node that has `resource` to its amount."""
    return {n["NodeID"]: n["Resources"][resource] for n in ray.nodes() if n["Alive"] and n["Resources"].get(resource)}


def get_max_resources(resource: str = "CPU") -> list[float]:
    """Return the amount of `resource` per node at the cluster's maximum size."""
    current, (head,) = get_alive_resources(resource), get_alive_resources(HEAD_RESOURCE)
    at_maximum = list_worker_resources(_fetch_cluster_config(), resource) + ([current[head]] if head in current else [])
    return max(list(current.values()), at_maximum, key=sum)


def can_autoscale() -> bool:
    return bool(list_worker_resources(_fetch_cluster_config(), "CPU"))


def list_worker_resources(cluster_config: Mapping[str, Any], resource: str) -> list[float]:
    """Return the amount of `resource` per worker node at the maximum size that `cluster_config` allows.

    The CPUs of GPU nodes count only if there is no other node type, since the autoscaler avoids them too.
    """
    limit = min(cluster_config.get("max_workers", MAX_NODES), MAX_NODES)
    cpu_nodes, gpu_nodes = [], []
    for name, node_type in cluster_config.get("available_node_types", {}).items():
        resources = node_type.get("resources", {})
        count = min(limit, node_type.get("max_workers", 0 if name == cluster_config.get("head_node_type") else limit))
        if resources.get(resource) and resources.get("GPU"):
            gpu_nodes += [float(resources[resource])] * count
        elif resources.get(resource):
            cpu_nodes += [float(resources[resource])] * count
    return sorted(cpu_nodes or gpu_nodes, reverse=True)[:limit]


def _fetch_cluster_config() -> dict[str, Any]:
    (head,) = get_alive_resources(HEAD_RESOURCE)
    if head == ray.get_runtime_context().get_node_id():
        return _read_autoscaler_config()
    return dict(
        ray.get(ray.remote(num_cpus=0, label_selector=make_node_selector(head))(_read_autoscaler_config).remote())
    )


def _read_autoscaler_config() -> dict[str, Any]:
    """Read the autoscaler's cluster file, on the head node. Ray has no API that returns the node types."""
    port = ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        flags = dict(argument.split("=", 1) for argument in process.info["cmdline"] or () if "=" in argument)
        if "--autoscaling-config" in flags and flags.get("--gcs-address", "").endswith(f":{port}"):
            with suppress(OSError, psutil.Error):
                file = Path(process.cwd(), os.path.expanduser(flags["--autoscaling-config"]))
                return dict(yaml.safe_load(file.read_text()))
    return {}


def make_node_selector(node_id: str | None = None) -> dict[str, str]:
    """Return the label selector for `node_id`, by default the current node."""
    return {"ray.io/node-id": node_id or ray.get_runtime_context().get_node_id()}


def wait_for_resources(resources: Mapping[str, float], count: int) -> None:
    """Block until `count` bundles of `resources` are available. The request triggers the autoscaler."""
    reservation = placement_group([dict(resources)] * count)
    try:
        if reservation.wait(2):
            return
        description = f"{count} × " + " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
        log.info(f"Waiting for {description}: the cluster must scale up, or another job must finish.")
        if not any(
            reservation.wait(2) for _ in range(round(30 * RESOURCE_TIMEOUT_MINUTES))
        ):  # short waits allow Ctrl-C
            raise TrainingError(
                f"The cluster could not provide {description} within {RESOURCE_TIMEOUT_MINUTES} minutes. "
                "`ray status` shows the pending requests. Resolve them, or lower --workers."
            )
    finally:
        remove_placement_group(reservation)


def require_shared_directory(directory: str) -> None:
    """Raise OutputError unless every node can see a file that the driver writes to `directory`.

    Also waits until Ray has marked lost nodes as dead, so `get_alive_resources` is accurate afterwards.
    """
    node_ids = set(get_alive_resources()) - {ray.get_runtime_context().get_node_id()}
    file = storage.make_partial_path(f"{directory}/visible")  # removed by the next run after a kill
    storage.write_bytes(file, b"")
    try:
        if not _is_visible_on_nodes(node_ids, file):
            raise OutputError(
                f"Not every node of the cluster can see {directory}. "
                "Set --out to an s3:// URI that all can read and write, or a directory that all mount at one path."
            )
    finally:
        storage.remove_path(file)


def _is_visible_on_nodes(node_ids: set[str], file: str) -> bool:
    remote_check = ray.remote(num_cpus=0)(_is_file_visible)
    pending = {
        remote_check.options(label_selector=make_node_selector(node_id)).remote(file): node_id for node_id in node_ids
    }
    results = []
    while pending:
        for result_ref in ray.wait(list(pending), num_returns=len(pending), timeout=0.5)[0]:
            del pending[result_ref]
            with suppress(
                ray.exceptions.NodeDiedError, ray.exceptions.WorkerCrashedError, ray.exceptions.TaskUnschedulableError
            ):
                results.append(ray.get(result_ref))
        alive = get_alive_resources()
        for result_ref in [result_ref for result_ref, node_id in pending.items() if node_id not in alive]:
            ray.cancel(result_ref)
            del pending[result_ref]
    return all(results)


def _is_file_visible(file: str) -> bool:
    with suppress(OSError):  # such as a node without credentials
        return storage.has_entry(file)
    return False
