"""The progress bar. Tests wait for output, and assert nothing about how long it takes."""

import io
import queue
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from bwe.util import progress
from bwe.util.progress import open_progress_bar

SHORT_INTERVALS = {
    "delay_seconds": 0,
    "refresh_interval_seconds": 0.001,
    "log_interval_seconds": 0.001,
}
LONG_INTERVALS = dict.fromkeys(SHORT_INTERVALS, 3600)


class FakeStderr(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.is_terminal, self.writes = is_terminal, queue.SimpleQueue()

    def isatty(self):
        return self.is_terminal

    def write(self, text):
        self.writes.put(text)
        return super().write(text)

    def wait_for_text(self, expected_text):
        """Return the next write that contains `expected_text`."""
        for _ in range(10_000):
            if expected_text in (text := self.writes.get(timeout=60)):
                return text
        pytest.fail(f"{expected_text!r} was not written")


@pytest.fixture(params=[True, False], ids=["terminal", "log"])
def replace_stderr(request, monkeypatch):
    """Return a function to call in the test: pytest resets `sys.stderr` after fixture setup."""

    def replace():
        monkeypatch.setattr(sys, "stderr", FakeStderr(request.param))
        return sys.stderr

    return replace


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


def test_elapsed_time_advances_without_updates(replace_stderr, clock):
    stderr = replace_stderr()
    with open_progress_bar("extend", **SHORT_INTERVALS):
        assert "extend   0%" in stderr.wait_for_text("[00:00<?]")
        clock.seconds = 75
        assert "extend   0%" in stderr.wait_for_text("[01:15<?]")


def test_update_is_displayed_and_a_new_phase_resets_the_estimate(replace_stderr, clock):
    stderr = replace_stderr()
    with open_progress_bar("train", **SHORT_INTERVALS) as report_progress:
        clock.seconds = 30
        report_progress(3, 4, "loss 0.5")
        assert "train  75%" in stderr.wait_for_text("[00:30<00:10, loss 0.5]")
        report_progress(1, 10, "")
        clock.seconds = 35
        assert "train  10%" in stderr.wait_for_text("[00:05<00:45]")


def test_terminal_bar_is_erased_and_log_lines_remain(replace_stderr):
    stderr = replace_stderr()
    with open_progress_bar("embed", **SHORT_INTERVALS):
        stderr.wait_for_text("embed")
    output = stderr.getvalue()
    if stderr.is_terminal:
        *_, last_line, remainder = output.split("\r")
        assert "\n" not in output
        assert last_line.isspace()
        assert not remainder
    else:
        assert "\r" not in output
        assert output.endswith("]\n")


@pytest.mark.parametrize("intervals", [SHORT_INTERVALS, LONG_INTERVALS])
def test_timer_stops_on_an_exception(replace_stderr, intervals):
    replace_stderr()
    with pytest.raises(KeyboardInterrupt), open_progress_bar("score", **intervals):
        raise KeyboardInterrupt
    assert "progress score" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_short_command_writes_nothing_and_does_not_import_tqdm(is_terminal):
    script = f"""
import sys
from bwe.util.progress import open_progress_bar

sys.stderr.isatty = lambda: {is_terminal}
with open_progress_bar("extend", **{LONG_INTERVALS}) as report_progress:
    report_progress(1, 1, "")
assert "tqdm" not in sys.modules
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, timeout=60, check=False
    )
    assert (result.returncode, result.stderr) == (0, b"")
