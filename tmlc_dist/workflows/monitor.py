"""Progress logging and TensorBoard curves of a training run."""

import logging
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.summary import hparams

from tmlc_dist.members.joint_network import training as joint
from tmlc_dist.members.view_networks.member import PHASE_1, PHASE_2
from tmlc_dist.metrics.classification import Metrics
from tmlc_dist.optimization.loop import CurvePoint, Phase
from tmlc_dist.support import storage
from tmlc_dist.support.progress import ProgressMeter
from tmlc_dist.workflows.job import Job

log = logging.getLogger(__name__)
UPLOAD_INTERVAL_SECONDS = 10
CURVE_TAGS = {
    PHASE_1.number: "view_networks/phase_1",
    PHASE_2.number: "view_networks/phase_2",
    joint.FIT.number: "joint_network/fit",
    joint.TRIAL.number: "joint_network/oversampling_trial",
    joint.REFIT.number: "joint_network/refit",
}


@contextmanager
def open_monitor(job: Job) -> Iterator[TrainingMonitor]:
    """Object stores cannot append, so there the event file is staged, and uploaded periodically and on exit."""
    directory = job.events_directory or f"{job.directory}/tensorboard"
    with tempfile.TemporaryDirectory() as staging_directory:
        local_directory = Path(staging_directory if "://" in directory else directory)
        local_directory.mkdir(parents=True, exist_ok=True)
        # This writer is synchronous. SummaryWriter's background thread takes 0.1 s to stop.
        with closing(EventsWriter(f"{local_directory}/events", f".{uuid.uuid4().hex[:8]}")) as writer:
            yield (monitor := TrainingMonitor(job, writer, Path(staging_directory), directory))
        monitor.upload_events()


class TrainingMonitor:
    """Writes one curve per member and stage while they train."""

    def __init__(self, job: Job, writer: EventsWriter, staging_directory: Path, directory: str) -> None:
        self.job, self.writer, self.staging_directory, self.directory = job, writer, staging_directory, directory
        self.start_time = self.last_upload_time = time.monotonic()
        self.latest_metrics = ""
        self.progress: ProgressMeter | None = None  # of the running phase
        self.written_points: set[CurvePoint] = set()

    def report_epoch(self, phase: Phase, epoch: int, point: CurvePoint | None) -> None:
        """Log the first and the last epoch of a phase, and show the progress between them."""
        now = time.monotonic()
        if point:
            self._write_point(point)
            self.writer.flush()
            self.latest_metrics = f"  loss {point.loss:.4f}  training accuracy {point.accuracy:.1%}"
            if now - self.last_upload_time > UPLOAD_INTERVAL_SECONDS:
                self.upload_events()
        name, epochs = phase.stage.name.capitalize(), phase.epochs
        if self.progress is None or self.progress.description != name:
            self.progress = ProgressMeter(name, epochs, "epoch", self.job.role == "run", initial_count=epoch)
        self.progress.report_count(epoch, self.latest_metrics.strip())
        if epoch in (1, epochs):
            log.info(f"{name}  epoch {epoch}/{epochs}{self.latest_metrics}  {now - self.start_time:.0f} s")

    def report_metrics(self, metrics: Metrics) -> None:
        """A trial also gets its hyperparameters, and the curves of the stages that it reused from other trials."""
        prefix = "validation" if self.job.role == "trial" else "test"
        scores = {f"{prefix}/{name}": value for name, value in metrics.items() if isinstance(value, float)}
        if self.job.role == "trial":
            for point in (CurvePoint(**fields) for fields in metrics["training"]["history"]):
                if point not in self.written_points:
                    self._write_point(point)
            settings = {name: "null" if value is None else value for name, value in self.job.hyperparameters.items()}
            for summary in hparams(settings, scores):
                self.writer.write_event(Event(wall_time=time.time(), summary=summary))
        self._write_scalars(scores, sum(self.job.config.epochs))

    def upload_events(self) -> None:
        for file in self.staging_directory.iterdir():
            storage.write_bytes(f"{self.directory}/{file.name}", file.read_bytes())
        self.last_upload_time = time.monotonic()

    def _write_point(self, point: CurvePoint) -> None:
        tag = CURVE_TAGS.get(point.phase, f"stage_{point.phase}")
        self._write_scalars({f"{tag}/loss": point.loss, f"{tag}/accuracy": point.accuracy}, point.epoch)
        self.written_points.add(point)

    def _write_scalars(self, scalars: dict[str, float], step: int) -> None:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()])
        self.writer.write_event(Event(wall_time=time.time(), step=step, summary=summary))
