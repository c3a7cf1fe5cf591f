"""Detecting distortions that a recording has, and that the simulated calibration set lacks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bwe.backend.scorer import Scorer
from bwe.forensic.acoustics import ACOUSTIC_FEATURES
from bwe.forensic.analysis import EmbeddedSpeech
from bwe.forensic.embeddings import EmbeddedClips
from bwe.forensic.probes import HIGH_PASS, PROBES
from bwe.forensic.sets import ClipSet
from bwe.forensic.variants import SetVariant

# In standard deviations of the calibration set.
_MAX_SINGLE_DEVIATION, _MAX_SHARED_DEVIATION = 8, 4
# A probe's response is two numbers: the mean of both recordings', and the lesser of them.
_MIN_RESPONSE, _FULL_RESPONSE, _CLEAR_RESPONSE = np.array([[1.4, 0.3], [2.8, 1.4], [3.3, 2.2]])
_SHRINKAGE = 0.3  # Of the correlations between features, towards zero.


class Detection(NamedTuple):
    """`rise` is the score increase that `probe` causes, weighted by how likely it is present."""

    is_clear: bool
    rise: float
    probe: str


def describe_outlier(
    analyses: tuple[EmbeddedSpeech, EmbeddedSpeech], clips: tuple[EmbeddedClips, EmbeddedClips]
) -> str:
    """Describe an acoustic feature in which one recording, or both, lie far from the set."""
    if not all(side.acoustic_features.size for side in clips):
        return ""
    a, b = (
        _standardise_features(analysis.acoustic_features, side)
        for analysis, side in zip(analyses, clips, strict=True)
    )
    shared = np.minimum(abs(a), abs(b)) * (a * b > 0)
    for distances, limit, subject in (
        (shared, _MAX_SHARED_DEVIATION, "both recordings lie"),
        (np.maximum(abs(a), abs(b)), _MAX_SINGLE_DEVIATION, "one recording lies"),
    ):
        if distances.max() > limit:
            feature, cause = list(ACOUSTIC_FEATURES.items())[distances.argmax()]
            return (
                f"{subject} {distances.max():.0f} standard deviations from the set in "
                f"{feature}, as after {cause}; calibrate on recordings like the case's"
            )
    return ""


def _standardise_features(features: np.ndarray, clips: EmbeddedClips) -> np.ndarray:
    deviation = clips.acoustic_features.std(axis=0) * _compute_deviation_factor(clips)
    return (features - clips.acoustic_features.mean(axis=0)) / (deviation + 1e-6)


def _compute_deviation_factor(clips: EmbeddedClips) -> float:
    """Return the factor by which a few speakers underestimate the population's deviation."""
    return 1 + 2 / max((len(clips.speaker_names) or len(clips)) - 2, 0.5)


class ProbeResult(NamedTuple):
    """The same few clips, before a probe and after it."""

    before: EmbeddedClips
    after: EmbeddedClips


@dataclass(frozen=True)
class DistortionDetectors:
    """For one variant: how strongly a recording resembles speech after each probe."""

    probed: dict[str, ProbeResult]
    detectors: dict[str, Callable[[EmbeddedSpeech], float]]

    @classmethod
    def fit(cls, calibration: ClipSet, variant: SetVariant, scorer: Scorer) -> DistortionDetectors:
        """`scorer` is the one for two recordings of `variant`."""
        clean, clips = variant.condition.find_nearest_clean(), calibration.get_embeddings(variant)
        before, probed = calibration.get_probed_embeddings(clean, "none", lambda audio: audio), {}
        for name, probe in PROBES.items():
            after = calibration.get_probed_embeddings(clean, name, probe)
            both = np.intersect1d(before.clip_indices, after.clip_indices)
            pair = ProbeResult(
                *(rows.select(np.isin(rows.clip_indices, both)) for rows in (before, after))
            )
            if len(pair.before.speaker_names) > 1:
                probed[name] = pair
        return cls(
            probed, {name: _fit_detector(scorer, clips, rows) for name, rows in probed.items()}
        )


@dataclass(frozen=True)
class PairScreen:
    """The detectors of both variants. `rises` is each probe's mean non-target score gain."""

    sides: tuple[DistortionDetectors, DistortionDetectors]
    rises: dict[str, float]

    @classmethod
    def fit(
        cls, enrol: DistortionDetectors, test: DistortionDetectors, scorer: Scorer
    ) -> PairScreen:
        rises = {}
        for name in enrol.probed.keys() & test.probed.keys():
            a, b = enrol.probed[name], test.probed[name]
            after = _score_matrix(scorer, a.after.embeddings, b.after.embeddings)
            before = _score_matrix(scorer, a.before.embeddings, b.before.embeddings)
            is_nontarget = a.before.speakers[:, None] != b.before.speakers
            rises[name] = float((after - before)[is_nontarget].mean())
        return cls((enrol, test), rises)

    def detect(self, analyses: tuple[EmbeddedSpeech, EmbeddedSpeech]) -> Detection | None:
        """Return the probe that both recordings resemble: a clear one, or else the most harmful."""
        detections = []
        for name, rise in self.rises.items():
            responses = [s.detectors[name](v) for s, v in zip(self.sides, analyses, strict=True)]
            response = np.array([np.mean(responses), min(responses)])
            weight = (
                ((response - _MIN_RESPONSE) / (_FULL_RESPONSE - _MIN_RESPONSE)).clip(0, 1).min()
            )
            if rise * weight > 0:
                is_clear = name != HIGH_PASS and bool((response > _CLEAR_RESPONSE).all())
                detections.append(Detection(is_clear, rise * weight, name))
        return max(detections, default=None)


def _score_matrix(scorer: Scorer, enrol: np.ndarray, test: np.ndarray) -> np.ndarray:
    rows, columns = np.indices((len(enrol), len(test))).reshape(2, -1)
    return scorer(enrol, test, (rows, columns)).reshape(len(enrol), -1)


def _fit_detector(
    scorer: Scorer, clips: EmbeddedClips, probed: ProbeResult
) -> Callable[[EmbeddedSpeech], float]:
    """Return a linear discriminant, in standard deviations of `clips`.

    It weighs the acoustic features, and an embedding's score gain against the probed clips.
    """

    def compute_gains(embeddings: np.ndarray) -> np.ndarray:
        before, after = (_score_matrix(scorer, embeddings, rows.embeddings) for rows in probed)
        return after - before

    def compute_features(rows: EmbeddedClips) -> np.ndarray:
        is_nontarget = rows.speakers[:, None] != probed.before.speakers
        return np.column_stack(
            [
                compute_gains(rows.embeddings).mean(axis=1, where=is_nontarget),
                rows.acoustic_features,
            ]
        )

    baseline = compute_features(clips)
    mean, deviation = baseline.mean(axis=0), baseline.std(axis=0) + 1e-9
    baseline = (baseline - mean) / deviation
    differences = compute_features(probed.after) - compute_features(probed.before)
    change = differences.mean(axis=0) / deviation
    correlations = baseline.T @ baseline / len(baseline)
    shrunk = (1 - _SHRINKAGE) * correlations + _SHRINKAGE * np.eye(len(change))
    weights = np.linalg.solve(shrunk, change)
    weights /= np.std(baseline @ weights) * _compute_deviation_factor(clips) + 1e-9

    @lru_cache(maxsize=1000)
    def detect_distortion(analysis: EmbeddedSpeech) -> float:
        measured = np.append(
            compute_gains(analysis.embeddings.mean(axis=0, keepdims=True)).mean(),
            analysis.acoustic_features,
        )
        return float((measured - mean) / deviation @ weights)

    return detect_distortion
