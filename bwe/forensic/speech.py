"""Selecting the speech that is compared, and detecting the demo's synthetic speakers."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bwe.audio import NARROWBAND_RATE, WIDEBAND_RATE, Audio
from bwe.audio.bandwidth import has_constant_level
from bwe.audio.segments import Segments, find_runs
from bwe.audio.spectra import compute_power, compute_rfft, create_hann_window, split_frames
from bwe.features.speech import (
    FRAME_SECONDS,
    OFFSET_THRESHOLD,
    compute_speech_probabilities,
    detect_signal,
    select_speech,
)

MIN_RATIO_SECONDS = 1.0
"""With less net speech, a recording gets no ratio."""
MIN_SCORE_SECONDS = 0.25
"""With less, it gets no score either."""
NO_SPEECH = "contains no speech, or too little to score; pass another recording"
_MIN_SYNTHETIC_PEAKINESS = 0.66  # Real speech reaches 0.61, and the demo's 0.69 through GSM.
_FRAME, _MAX_FRAMES = 256, 1000
_LIKELY_PROBABILITY, _CERTAIN_PROBABILITY = 0.75, 0.985
_MIN_CONTRAST_DB, _CONTEXT_FRAMES = 15, 12


class DetectedSpeech(NamedTuple):
    """`segments` index the audio at 16 kHz or less, and are empty if there is no speech."""

    segments: Segments
    is_synthetic: bool


def find_speech(audio: Audio, is_synthetic: bool | None = None) -> DetectedSpeech:
    """Exclude pauses, tones and music. If `is_synthetic` is None, it is estimated."""
    audio = audio.resample(min(audio.rate, WIDEBAND_RATE))
    if has_constant_level(audio):
        return DetectedSpeech(Segments(audio, np.zeros((0, 2), int)), False)
    signal = detect_signal(audio)
    if is_synthetic is None:
        is_synthetic = _is_synthetic(signal.concatenate())
    if is_synthetic:
        return DetectedSpeech(signal, True)
    # Tones are muted, since the detector gives low probabilities to the speech after a long one.
    muted = signal.mute_rest()
    probabilities = _suppress_music(muted, compute_speech_probabilities(muted))
    return DetectedSpeech(Segments(audio, select_speech(muted, probabilities).spans), False)


def _suppress_music(audio: Audio, probabilities: np.ndarray) -> np.ndarray:
    """Zero the uncertain runs of speech `probabilities` that lack a pause on one side.

    The detector gives a musical note and an isolated digit similar probabilities, but only the
    digit is much louder than the audio around it. If no likely frame remains, all are zeroed.
    """
    frame_size = round(FRAME_SECONDS * audio.rate)
    frames = split_frames(audio.samples, frame_size, frame_size)
    power, probabilities = np.vecdot(frames, frames), probabilities.copy()
    for start, end in find_runs(probabilities >= OFFSET_THRESHOLD):
        if probabilities[start:end].max() >= _CERTAIN_PROBABILITY:
            continue
        contexts = power[max(start - _CONTEXT_FRAMES, 0) : start], power[end:][:_CONTEXT_FRAMES]
        floor = max((np.percentile(side, 25) for side in contexts if len(side)), default=0)
        if power[start:end].max(initial=0) < floor * 10 ** (_MIN_CONTRAST_DB / 10):
            probabilities[start:end] = 0
    return probabilities * (probabilities.max() >= _LIKELY_PROBABILITY)


def _is_synthetic(signal: Audio) -> bool:
    """Detect the demo's speech: a pulse train through a zero-phase filter.

    With its spectrum flattened, its harmonics add up to pulses again. A vocal tract disperses them.
    """
    samples = signal.resample(NARROWBAND_RATE).samples
    frames = split_frames(samples, _FRAME, max(_FRAME // 2, len(samples) // _MAX_FRAMES))
    spectra = compute_rfft(frames * create_hann_window(_FRAME))
    bins = compute_power(spectra)
    power = bins.sum(axis=1)
    is_broad = sliding_window_view(bins, 7, axis=1).sum(axis=2).max(axis=1, initial=0) < 0.9 * power
    if not is_broad.any():
        return False
    # A coded tone, and the pattern that a codec makes of silence, would pass for pulses too.
    is_loud = is_broad & (power > 0.003 * np.percentile(power[is_broad], 99))
    spectra = spectra[is_loud & (power >= np.median(power[is_loud]))]
    envelope = sliding_window_view(abs(spectra[:, 6:110]), 9, axis=1).max(axis=2)
    flat = np.pad(spectra[:, 10:106] / (envelope + 1e-9), ((0, 0), (10, 0)))  # 300–3300 Hz
    peak, in_phase = (abs(np.fft.irfft(s, 4 * _FRAME)).max(axis=1) for s in (flat, abs(flat)))
    return bool(np.median(peak / (in_phase + 1e-9)) > _MIN_SYNTHETIC_PEAKINESS)
