"""The figures of the case report, as data URIs."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bwe.forensic.pairing import Pairing
from bwe.forensic.recording import COMPARED, ECHO, SHARED, Recording
from bwe.forensic.result import Result
from bwe.util.pages import create_figure, encode_figure, plot_score_distributions, plot_tippett

LN_10 = math.log(10)
_MAX_MARKED = 10
_COLOURS = {COMPARED: "#0072b2", ECHO: "#d55e00", SHARED: "#d55e00"}
_SPEAKER_COLOUR = "#888888"


def plot_timeline(recordings: Sequence[Recording]) -> str:
    """Draw a row for each entry of each file's timeline."""
    rows = [
        (recording, label, spans)
        for recording in recordings
        for label, spans in ({COMPARED: np.zeros((0, 2))} | recording.timeline).items()
        if len(spans) or label == COMPARED
    ]
    figure, (ax,) = create_figure(1, 0.7 + 0.28 * len(rows))
    labels = []
    for row, (recording, label, spans) in enumerate(rows):
        extent = row - 0.35, 0.7
        ax.broken_barh([(0, recording.seconds)], extent, color="#eeeeee")
        bars = [(start, end - start) for start, end in spans]
        ax.broken_barh(bars, extent, color=_COLOURS.get(label, _SPEAKER_COLOUR), linewidth=0)
        name = f"{Path(recording.file).name[-40:]}: " * (label == COMPARED)
        labels.append(f"{name}{label}, {recording.sum_seconds(label):.1f} s")
    ax.set_yticks(range(len(rows)), labels, fontsize="small", parse_math=False)
    ax.set(xlabel="Time, s", ylim=(len(rows) - 0.5, -0.5), xlim=0)
    return encode_figure(figure)


def plot_validation(pairing: Pairing, results: dict[str, Result]) -> str:
    """Draw the set's scores and the Tippett plot, and mark `results` by their labels."""
    figure, (left, right) = create_figure(2, 3.8)
    (values, *_), is_target, validation = (
        pairing.scores,
        pairing.scores.is_target,
        pairing.validation,
    )
    plot_score_distributions(left, values[is_target], values[~is_target])
    left.set_title("Scores of the calibration set", pad=16)
    left.set_ymargin(0.25)
    left.legend(fontsize="small", frameon=False, loc="upper left")
    plot_tippett(right, validation.target_llrs / LN_10, validation.nontarget_llrs / LN_10)
    right.set_title(f"Tippett plot of the validation: Cllr {validation.cllr:.2f}", pad=16)
    right.set_xlabel("log₁₀ likelihood ratio")
    labels = "Same speaker, at or below", "Different speakers, at or above"
    right.legend(right.lines[:2], labels, fontsize="small", frameon=False, loc="upper left")
    right.set_ylim(0, 1.2)
    right.set_yticks(np.linspace(0, 1, 6))
    for row, (label, result) in enumerate(list(results.items())[:_MAX_MARKED]):
        height = 0.8 - 0.06 * row  # Staggered, so that close results stay legible.
        for ax, value in ((left, result.score), (right, result.log10_lr)):
            if value is not None:
                ax.axvline(value, ymax=height, color="black", linewidth=1)
                ax.text(value, height, f" {label}", va="top", transform=ax.get_xaxis_transform())
    return encode_figure(figure)
