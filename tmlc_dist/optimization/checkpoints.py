"""The state of an unfinished fit, and the file from which it resumes."""

import hashlib
import json
import time
from dataclasses import dataclass

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from tmlc_dist.errors import ModelError
from tmlc_dist.optimization.loop import CurvePoint
from tmlc_dist.support import storage
from tmlc_dist.support.tensors import add_prefix, select_prefix

_METADATA_FIELDS = ("stage", "epoch", "completed_stages", "history")


@dataclass(frozen=True)
class TrainingState:
    """A fit between two epochs. Every random stream is a function of the seed, the stage and the epoch."""

    stage: str
    epoch: int
    completed_stages: list[str]
    history: list[CurvePoint]
    tensors: dict[str, Tensor]  # of the model so far
    optimizer: dict[str, Tensor]

    def to_bytes(self) -> bytes:
        """Safetensors, with the SHA-256 of the state as one more tensor."""
        metadata = json.dumps({name: getattr(self, name) for name in _METADATA_FIELDS}).encode()
        tensors = add_prefix(self.tensors, "fit") | add_prefix(self.optimizer, "optimizer")
        tensors["metadata"] = torch.frombuffer(bytearray(metadata), dtype=torch.uint8)
        tensors = {name: value.contiguous() for name, value in tensors.items()}
        return safetensors.torch.save(tensors | {"checksum": _compute_checksum(tensors)})

    @staticmethod
    def from_bytes(content: bytes) -> TrainingState:
        tensors = safetensors.torch.load(content)
        checksum = tensors.pop("checksum", None)
        if checksum is None or not torch.equal(checksum, _compute_checksum(tensors)):
            raise ValueError("its checksum does not match, so it is damaged or from another release")
        metadata = json.loads(tensors["metadata"].numpy().tobytes())
        metadata["history"] = [CurvePoint(*point) for point in metadata["history"]]
        return TrainingState(
            **metadata, tensors=select_prefix(tensors, "fit"), optimizer=select_prefix(tensors, "optimizer")
        )


def _compute_checksum(tensors: dict[str, Tensor]) -> Tensor:
    return torch.tensor(list(hashlib.sha256(safetensors.torch.save(tensors)).digest()), dtype=torch.uint8)


class CheckpointStore:
    """Keeps the latest state in one file, replaced atomically, at most once every `interval` seconds."""

    def __init__(self, location: str, interval: float) -> None:
        self.location, self.interval = location, interval
        self.last_save_time = time.monotonic()

    def get_member_store(self, member: str, stage: str) -> CheckpointStore | None:
        """Where other fits on the same rows keep this `member` after `stage`, or None if there are no such fits."""
        return None

    def restore(self) -> TrainingState | None:
        if not storage.has_entry(self.location):
            return None
        content = storage.read_bytes(self.location)
        try:
            return TrainingState.from_bytes(content)
        except (SafetensorError, KeyError, RuntimeError, ValueError) as error:
            raise ModelError(f"Cannot read {self.location} ({error}). Remove it to start the run again.") from error

    def is_due(self, stage: str, epoch: int) -> bool:
        return time.monotonic() - self.last_save_time >= self.interval

    def save(self, state: TrainingState) -> None:
        storage.write_bytes(self.location, state.to_bytes())
        self.last_save_time = time.monotonic()
