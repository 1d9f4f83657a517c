"""Runs a job's ranks as Ray Train workers."""

import logging
import os
import tempfile
import textwrap
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import ray
import ray.train
import torch
from ray.train import FailureConfig, LoggingConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from tmlc_dist.data import Source
from tmlc_dist.data.shards import Shard
from tmlc_dist.distributed import cluster, nodes, sizing
from tmlc_dist.distributed.reading import read_shard, start_ray_data_on_driver
from tmlc_dist.distributed.sizing import Job
from tmlc_dist.errors import ConfigError, TMLCError, TrainingError
from tmlc_dist.opinions import FUSIONS
from tmlc_dist.support.process_group import ProcessGroup
from tmlc_dist.support.progress import show_progress
from tmlc_dist.support.spool import spool_stream

log = logging.getLogger(__name__)
MAX_RECOVERIES = 3
THREADS_PER_GPU_WORKER = 4
# Ranks wait in a collective while rank 0 works alone. A lost worker is detected by Ray, not by this timeout.
COLLECTIVE_TIMEOUT_SECONDS = 7 * 24 * 3600

# Runs one rank. Arguments: the job, a function that returns the rank's shard of a source, the group and the device.
type RankFunction = Callable[[Any, Callable[[Source], Shard], ProcessGroup, torch.device], None]


def launch_training(job: Job, run_rank: RankFunction, worker_count: int | None = None) -> None:
    """Train on Ray. After a lost worker or node, resume from the last checkpoint on the available resources."""
    with cluster.open_session(), cluster.forward_worker_logs() as log_handler:
        arguments_ref = ray.put((job, run_rank, FUSIONS[job.config.fusion], log_handler))
        if nodes.can_autoscale():
            start_ray_data_on_driver()
        for attempt in range(MAX_RECOVERIES + 1):
            try:
                error = _run_trainer(job, arguments_ref, *_acquire_resources(job, worker_count))
                break
            except TrainingFailedError as failure:
                cause = textwrap.shorten(str(failure).strip().splitlines()[-1], 200, placeholder=" ...")
                if attempt == MAX_RECOVERIES:
                    raise TrainingError(f"The workers failed {attempt + 1} times, last with: {cause}") from failure
                log.warning(f"A worker was lost ({cause}). Recovering, {attempt + 1} of {MAX_RECOVERIES}.")
    if error:
        raise error


def _acquire_resources(job: Job, worker_count: int | None) -> tuple[int, dict[str, float]]:
    """Wait until the cluster can run the workers. Return their number and the resources of each."""
    resource = "GPU" if job.gpu else "CPU"

    def count_worker_slots(amounts: list[float]) -> int:
        """A worker takes a GPU or a whole node: on one machine, threads use the cores better than processes."""
        return int(sum(amounts)) if job.gpu else len(amounts)

    nodes.require_shared_directory(job.directory)
    alive_resources, max_resources = nodes.get_alive_resources(resource), nodes.get_max_resources(resource)
    worker_count = worker_count or sizing.choose_worker_count(job, count_worker_slots(max_resources))
    amounts = (
        list(alive_resources.values())
        if count_worker_slots(list(alive_resources.values())) >= worker_count
        else max_resources
    )
    if not amounts or (job.gpu and sum(amounts) < worker_count):
        remedy = "Lower --workers, or omit --gpu" if job.gpu else "Add a node that has CPUs"
        raise ConfigError(
            f"{worker_count} worker(s) need a {resource} each, and the cluster has {sum(amounts):g}. {remedy}."
        )
    resources = {"GPU": 1.0} if job.gpu else {"CPU": sizing.compute_cpus_per_worker(amounts, worker_count)}
    nodes.wait_for_resources(resources, worker_count)
    if nodes.get_alive_resources(resource) != alive_resources:
        nodes.require_shared_directory(job.directory)
    node_count = len(nodes.get_alive_resources(resource))
    log.info(f"Starting {worker_count} Ray worker(s) on a cluster of {node_count} {resource} node(s).")
    return worker_count, resources


def _run_trainer(
    job: Job, arguments_ref: ray.ObjectRef, worker_count: int, resources: dict[str, float]
) -> TMLCError | None:
    # The job writes its own checkpoints. Ray's files stay on the driver, since Ray needs bucket-wide permissions to
    # write them to S3. A new directory per attempt also prevents Ray from resuming silently.
    with tempfile.TemporaryDirectory() as scratch:
        trainer = TorchTrainer(
            _run_worker,
            train_loop_config={
                "arguments_ref": arguments_ref,
                "cpu_count": resources.get("CPU", THREADS_PER_GPU_WORKER),
            },
            scaling_config=ScalingConfig(num_workers=worker_count, use_gpu=job.gpu, resources_per_worker=resources),
            torch_config=_TorchConfig(
                backend="cpu:gloo,cuda:nccl" if job.gpu else "gloo", timeout_s=COLLECTIVE_TIMEOUT_SECONDS
            ),
            run_config=RunConfig(
                name="tmlc",
                storage_path=scratch,
                failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
                logging_config=LoggingConfig(log_level="CRITICAL"),
            ),
        )
        error: TMLCError | None = trainer.fit().return_value
        return error


class _Backend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        """Prepare the workers before they connect to each other."""
        worker_group.execute(_set_gloo_interface)
        if backend_config.backend != "gloo" and not all(worker_group.execute(_has_cuda)):
            backend_config = replace(backend_config, backend="gloo")  # lets the workers start and report the error
        super().on_start(worker_group, backend_config)


class _TorchConfig(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _Backend


def _set_gloo_interface() -> None:
    """Bind gloo to the network interface of this node's Ray address.

    By default it binds to the host name's address, which on Debian and Ubuntu is the loopback 127.0.1.1.
    """
    node_address = ray.util.get_node_ip_address()
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == node_address for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _has_cuda() -> bool:
    return torch.cuda.is_available()


def _require_cuda() -> None:
    if not _has_cuda():
        cause = "cannot use its driver" if torch.version.cuda else "was built without CUDA"
        raise ConfigError(
            f"The node {ray.util.get_node_ip_address()} has a GPU, but its torch {torch.__version__} {cause}. "
            "Install a CUDA build of torch and a driver for it there, or omit --gpu."
        )


def _run_worker(arguments: dict) -> TMLCError | None:
    """The worker entry point. A TMLCError is returned, since Ray treats a raised exception as a crash."""
    job, run_rank, fusion, log_handler = ray.get(arguments["arguments_ref"])
    FUSIONS[job.config.fusion] = fusion  # it may have been registered only in the driver
    context = ray.train.get_context()
    group = ProcessGroup(context.get_world_rank(), context.get_world_size(), context.get_local_world_size())
    cluster.set_thread_count(arguments["cpu_count"])
    show_progress(log_handler)
    try:
        if job.gpu:
            group.run_on_all_ranks(_require_cuda)
        run_rank(job, partial(_create_shard, group=group, scratch=job.config.scratch), group, get_device())
    except TMLCError as error:
        return error
    return None


def _create_shard(source: Source, group: ProcessGroup, scratch: str | None) -> Shard:
    if source.in_memory:  # the rows were sent with the job, through Ray's object store
        return Shard.from_source(source, group)
    start, stop = Shard.compute_bounds(source.n_rows, group)
    read = partial(read_shard, source, start, stop)
    return Shard(start, stop, spool_stream(read, group.local_size * (stop - start) * source.row_bytes, scratch))
