"""Progress callbacks and progress bars for long-running operations."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

_BAR_FORMAT = "  {desc} {percentage:3.0f}% |{bar:20}| [{elapsed}<{remaining}{postfix}]"
type Progress = Callable[[int, int, str], None]
"""A callback that takes the completed count, the total count and a short status text."""


def ignore_progress(completed_count: int, total_count: int, status: str) -> None:
    """Discard a progress update."""


def track_progress[T](items: Sequence[T], progress: Progress) -> Iterator[T]:
    """Yield `items`, calling `progress` after each one has been processed."""
    for completed_count, item in enumerate(items, 1):
        yield item
        progress(completed_count, len(items), "")


class _ProgressBar:
    """Stores the latest progress update, which a timer thread displays."""

    def __init__(self, label: str) -> None:
        self._label = label
        # Replaced as one tuple, so that the timer thread needs no lock to read it.
        self._state = 0, 1, "", time.monotonic()

    def __call__(self, completed_count: int, total_count: int, status: str) -> None:
        previous_count, _, _, start_time = self._state
        if completed_count < previous_count:  # A new phase resets the rate estimate.
            start_time = time.monotonic()
        self._state = completed_count, total_count, status, start_time

    def _format_meter(self, is_ascii: bool) -> str:
        from tqdm import tqdm  # Imported lazily: most commands finish before a bar appears.

        completed_count, total_count, status, start_time = self._state
        return tqdm.format_meter(
            completed_count,
            total_count,
            time.monotonic() - start_time,
            prefix=self._label,
            postfix=status,
            bar_format=_BAR_FORMAT,
            ascii=is_ascii,
        )

    def refresh_terminal(
        self, stop_event: threading.Event, delay_seconds: float, interval_seconds: float
    ) -> None:
        if stop_event.wait(delay_seconds):
            return
        from tqdm import tqdm

        # tqdm truncates the line to the terminal's width, stacks nested bars and erases on exit.
        with tqdm(bar_format="{desc}", leave=False) as line:
            while not stop_event.wait(interval_seconds):
                line.set_description_str(self._format_meter(bool(line.ascii)))

    def write_log_lines(self, stop_event: threading.Event, interval_seconds: float) -> None:
        while not stop_event.wait(interval_seconds):
            sys.stderr.write(f"{self._format_meter(is_ascii=True)}\n")


@contextmanager
def open_progress_bar(
    label: str,
    *,
    delay_seconds: float = 2,
    refresh_interval_seconds: float = 0.2,
    log_interval_seconds: float = 30,
) -> Iterator[Progress]:
    """Yield a `Progress` callback whose latest update is displayed on stderr.

    A terminal shows a bar after `delay_seconds`. Any other stream gets one line every
    `log_interval_seconds`. A timer thread writes both until the block exits, so the elapsed time
    advances even while one long recording produces no updates.
    """
    bar, stop_event = _ProgressBar(label), threading.Event()

    def run_timer() -> None:
        if sys.stderr.isatty():
            bar.refresh_terminal(stop_event, delay_seconds, refresh_interval_seconds)
        else:
            bar.write_log_lines(stop_event, log_interval_seconds)

    timer = threading.Thread(target=run_timer, name=f"progress {label}", daemon=True)
    timer.start()
    try:
        yield bar
    finally:
        stop_event.set()
        timer.join()
