"""Progress on stderr: messages, and for long stages a bar on a terminal or plain lines in a job's log."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

log = logging.getLogger(__name__)
BAR_DELAY_SECONDS, LINE_INTERVAL_SECONDS = 2, 30


def show_progress(handler: logging.Handler | None = None) -> None:
    logger = logging.getLogger("tmlc_dist")
    logger.handlers, logger.propagate = [handler or logging.StreamHandler(sys.stderr)], False
    logger.setLevel(logging.INFO)


class ProgressMeter:
    """Shows how much of `total` is done and the estimated time left, if the package logs at level INFO."""

    def __init__(
        self, description: str, total: int, unit: str, is_enabled: bool = True, initial_count: int = 0
    ) -> None:
        self.description, self.total, self.unit, self.initial_count = description, total, unit, initial_count
        self.is_enabled = is_enabled and log.isEnabledFor(logging.INFO)
        self.start_time = self.last_line_time = time.monotonic()
        self.bar: Any = None
        if self.is_enabled and sys.stderr.isatty():
            from tqdm import tqdm  # slow to import

            self.bar = tqdm(
                desc=description, total=total, initial=initial_count, unit=unit, delay=BAR_DELAY_SECONDS, leave=False
            )

    def report_count(self, count: int, detail: str = "") -> None:
        """`count` units are done. The bar is removed when that reaches the total."""
        if self.bar is not None:
            self.bar.set_postfix_str(detail, refresh=False)
            self.bar.update(count - self.bar.n)
            if count >= self.total:
                self.bar.close()
        elif self.is_enabled and self.initial_count < count < self.total:
            if (now := time.monotonic()) < self.last_line_time + LINE_INTERVAL_SECONDS:
                return
            self.last_line_time = now
            remaining = (now - self.start_time) * (self.total - count) / (count - self.initial_count)
            progress = f"{self.description}  {self.unit} {count:,}/{self.total:,}"
            log.info("  ".join(filter(None, (progress, detail, f"about {remaining:,.0f} s left"))))

    def track_items[T](self, items: Iterable[T]) -> Iterator[T]:
        for count, item in enumerate(items, 1):
            yield item
            self.report_count(count)
