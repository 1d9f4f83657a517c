"""Whether a fit has a joint network, and its size and training schedule, which follow from the data."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tmlc_dist.config import Config
from tmlc_dist.oversampling.feature_transfer import FeatureTransferOversampler

MAX_WORK = 1.2e12  # sampled rows times parameters, unless one pass over the rows takes more
MICROBATCH_SIZE = 512  # rows for one thread, if a rank has at least two of them
MIN_RANK_BATCH_SIZE = 256  # with fewer rows, the all-reduce and the optimizer dominate a step
MIN_STEP_COUNT = 1500  # more ranks enlarge the batch only while training keeps this many steps
MIN_PARALLEL_WORK = 2**26  # batch size times parameters, below which dividing a step takes longer than it saves


class Schedule(NamedTuple):
    batch_size: int
    sample_count: int  # rows sampled in the first stage
    learning_rate: float
    microbatch_count: int  # equal parts of a batch, for the threads of all ranks; 1 if rank 0 trains alone


@dataclass(frozen=True)
class JointRecipe:
    config: Config
    oversampler: FeatureTransferOversampler | None

    def is_applicable(self, row_count: int, class_count: int, feature_count: int) -> bool:
        """With few rows for each class or feature, the closed-form heads are better than any network."""
        has_enough_rows = row_count > 1000 or row_count >= max(200, 20 * feature_count)
        return self.config.joint == "always" or (has_enough_rows and row_count >= 10 * class_count)

    def choose_width(self, row_count: int) -> int:
        return self.config.joint_width or (64 if row_count < 4000 else 128 if row_count < 16_000 else 192)

    def choose_weight_decay(self, row_count: int) -> float:
        """More rows mean more steps, in which the network would memorize the rarest classes."""
        return self.config.joint_weight_decay * min(max(math.sqrt(row_count / 25_000), 1), 2)

    def plan_schedule(self, row_count: int, input_count: int, parameter_count: int, rank_count: int = 1) -> Schedule:
        """Wide inputs are learnt, and overfitted, in fewer and smaller steps.

        A step that is too small to divide does not depend on `rank_count`, so any number of ranks gives one model.
        """
        width_factor = min(1, math.sqrt(128 / input_count))
        limits = 14_000 * math.sqrt(row_count) * width_factor, 150 * row_count, MAX_WORK / parameter_count
        epochs, batch_size = self.config.joint_epochs, choose_batch_size(row_count)
        sample_count = epochs * row_count if epochs else max(row_count, min(limits))
        learning_rate = 0.012 * width_factor
        if batch_size < MICROBATCH_SIZE or batch_size * parameter_count < MIN_PARALLEL_WORK:
            return Schedule(batch_size, int(sample_count), learning_rate, 1)
        if rank_count == 1:
            return Schedule(batch_size, int(sample_count), learning_rate, max(2, batch_size // MICROBATCH_SIZE))
        global_size = max(batch_size, min(rank_count * MIN_RANK_BATCH_SIZE, int(sample_count) // MIN_STEP_COUNT))
        count = rank_count * max(1, global_size // rank_count // MICROBATCH_SIZE)
        global_size = count * math.ceil(global_size / count)
        # Adam's learning rate scales with the square root of the batch size.
        return Schedule(global_size, int(sample_count), learning_rate * math.sqrt(global_size / batch_size), count)


def choose_batch_size(row_count: int) -> int:
    return 2 ** (7 + sum(row_count >= threshold for threshold in (4000, 16_000, 500_000, 2_000_000)))
