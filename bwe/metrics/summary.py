"""The output of `bwe metrics` for one or two lists of scores."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bwe.data.trials import Trials
from bwe.errors import BweError, emit_warning
from bwe.metrics import likelihood
from bwe.metrics.detection import (
    DETECTION_LABELS,
    ERROR_RATE_LABELS,
    compute_error_rates,
    count_target_speakers,
    evaluate,
    find_optimal_thresholds,
    find_threshold,
)

_LABELS = DETECTION_LABELS | likelihood.LIKELIHOOD_LABELS | ERROR_RATE_LABELS
_MIN_SPEAKER_COUNT = 5
_MAX_CHANCE_EER = 60
"""A higher EER, in percent, suggests that the order of the scores is reversed."""


def list_trial_cautions(
    trials: Trials, speakers: Mapping[str, str] | None, sessions: Mapping[str, str]
) -> list[str]:
    """Return the reasons to distrust metrics on `trials`. `sessions` maps ids to sessions."""
    cautions = []
    labels = np.unique([sessions.get(name, f" {name}") for name in trials.ids], return_inverse=True)
    enrol, test = labels[1][trials.sides[:, trials.is_target]]
    if 2 * (same_session_count := (enrol == test).sum()) > len(enrol):
        cautions.append(
            f"{same_session_count} of the {len(enrol)} target trials are within one session, so "
            "the error rates are too low; test each speaker across sessions"
        )
    if (speaker_count := count_target_speakers(trials, speakers)) < _MIN_SPEAKER_COUNT:
        cautions.append(
            f"{speaker_count} speaker(s) with target trials are too few for reliable intervals; "
            "check the speaker labels, or add speakers"
        )
    return cautions


def summarise(
    trials: Trials,
    scores: np.ndarray,
    other: np.ndarray | None = None,
    speakers: dict[str, str] | None = None,
    threshold: float | Sequence[float] | None = None,
    note: Callable[[str], None] = emit_warning,
) -> dict[str, Any]:
    """Return all metrics of `scores`, shaped (trials,).

    With `other`, add its metrics and the paired `difference`, `other` − `scores`. Each system
    gets its own threshold for 1% false accepts, unless `threshold` gives one for both, or one each.
    """
    systems = {"SCORES": scores} | ({} if other is None else {"OTHER_SCORES": other})
    if threshold is None:
        threshold = [find_threshold(values, trials.is_target) for values in systems.values()]
    if (threshold_count := np.size(threshold)) not in (1, len(systems)):
        raise BweError(
            f"{threshold_count} thresholds do not match {len(systems)} list(s) of scores"
        )
    if threshold_count < len(systems):
        note("both systems use one threshold; if their scales differ, pass a threshold for each")
    thresholds = np.resize(threshold, len(systems)).tolist()
    summaries, results = [], []
    for (name, system_scores), system_threshold in zip(systems.items(), thresholds, strict=True):
        detection = evaluate(trials, system_scores, speakers)
        error_rates = compute_error_rates(trials, system_scores, system_threshold, speakers)
        results.append((detection, error_rates))
        summaries.append(
            detection.to_summary()
            | likelihood.likelihood_measures(trials, system_scores, speakers)
            | find_optimal_thresholds(system_scores, trials.is_target)
            | error_rates.to_summary()
            | {"threshold": system_threshold}
        )
        if summaries[-1]["eer"] > _MAX_CHANCE_EER or summaries[-1]["eer_low"] > 50:
            note(
                f"{name} has an EER of {summaries[-1]['eer']:.0f}%, worse than chance; a higher "
                "score must mean the same speaker, so negate the scores if they are distances"
            )
    counts = {"targets": int(trials.is_target.sum()), "nontargets": int((~trials.is_target).sum())}
    summary: dict[str, Any] = summaries[0] | counts
    if other is not None:
        detection, error_rates = (
            second.compute_difference(first) for first, second in zip(*results, strict=True)
        )
        summary |= {
            "other": summaries[1],
            "difference": detection.to_summary() | error_rates.to_summary(),
        }
    return summary


def format_summary(summary: dict[str, Any]) -> str:
    """Format the result of `summarise` as a text table."""
    columns = [summary, *(summary[name] for name in ("other", "difference") if name in summary)]

    def format_row(label: str, cells: list[str]) -> str:
        return f"{label:14}{''.join(f'{cell:31}' for cell in cells)}".rstrip()

    def format_metric(name: str) -> str:
        cells = [
            f"{column[name]:z7.3f}  ({column[f'{name}_low']:z.3f}, {column[f'{name}_high']:z.3f})"
            for column in columns
            if name in column
        ]
        return format_row(_LABELS[name], cells)

    lines = [format_row("", ["  First", "  Second", "  Second − first"])] if columns[1:] else []
    lines += map(format_metric, DETECTION_LABELS | likelihood.LIKELIHOOD_LABELS)
    lines.append("{targets} target and {nontargets} non-target trials".format(**summary))
    lines += ["", "Thresholds, at and above which a trial is accepted"]
    for name, label in DETECTION_LABELS.items():
        cells = [f"  {column[f'{name}_threshold']}" for column in columns[:2]]
        lines.append(format_row(label.removesuffix(" %"), cells))
    thresholds = " and ".join(str(column["threshold"]) for column in columns[:2])
    label = "thresholds of the first and second," if columns[1:] else "threshold"
    lines += ["", f"At the {label} {thresholds}"]
    lines += map(format_metric, ERROR_RATE_LABELS)
    return "\n".join(lines)
