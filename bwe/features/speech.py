"""Speech detection with Silero VAD. Long pauses, ring tones and music are excluded."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bwe.audio import WIDEBAND_RATE, Audio
from bwe.audio.blocks import concatenate_blocks, pad_samples, split_blocks
from bwe.audio.segments import Segments, find_runs
from bwe.audio.signal import FULL_SCALE
from bwe.audio.spectra import compute_power, compute_rfft, create_hann_window, split_frames
from bwe.graphs.runtime import OnnxGraph
from bwe.util.files import compute_file_digest

VERSION = 1
"""Increment when the selected audio changes, so that work dirs recompute their embeddings."""

_FRAME_SIZE, _CONTEXT_SIZE = 512, 64  # Samples at 16 kHz: one probability per 32 ms.
FRAME_SECONDS = _FRAME_SIZE / WIDEBAND_RATE
_FRAMES_PER_CALL = 512
_ONSET_THRESHOLD, OFFSET_THRESHOLD = 0.5, 0.2  # Hysteresis on the speech probability.
_MIN_RELATIVE_POWER = 10**-5.5  # Relative to the maximum frame power.
_MIN_TONE_FRAMES = 10
_MIN_SPEECH_FRAMES, _MAX_PAUSE_FRAMES, _MARGIN_FRAMES = 4, 30, 2
_MIN_SILENCE_SECONDS = 0.02
_SILENCE_AMPLITUDE = 1.5 / FULL_SCALE
_EDGE_SECONDS = 0.5
_MIN_TONE_BIN, _TONE_BIN_COUNT, _MIN_TONE_POWER_FRACTION = 6, 7, 0.99


def _find_model_path() -> Path:
    """Locate the ONNX model without importing `silero_vad`, which would load PyTorch."""
    from importlib.metadata import distribution

    relative_path = "silero_vad/data/silero_vad_16k_sequence.onnx"
    return Path(str(distribution("silero-vad").locate_file(relative_path)))


@cache
def _load_detector() -> OnnxGraph:
    return OnnxGraph(_find_model_path(), allow_gpu=False)


@cache
def get_detector_identity() -> list[object]:
    """Return the version and model digest that determine `detect_speech`, for fingerprints."""
    return [VERSION, compute_file_digest(_find_model_path())]


def compute_speech_probabilities(audio: Audio) -> np.ndarray:
    """Return the speech probability of each 32 ms frame, shaped (frames,)."""
    samples = audio.resample(WIDEBAND_RATE).samples
    samples = pad_samples(samples, _CONTEXT_SIZE, -len(samples) % _FRAME_SIZE, "constant")
    hidden = cell = np.zeros((1, 1, 128), np.float32)
    outputs = []
    frames = split_frames(samples, _CONTEXT_SIZE + _FRAME_SIZE, _FRAME_SIZE)
    for block in split_blocks(frames, _FRAMES_PER_CALL):
        inputs = {"input": block, "h": hidden, "c": cell}
        output, hidden, cell = _load_detector().run(["speech_probs", "hn", "cn"], inputs)
        outputs.append(output.ravel())
    return np.concatenate(outputs)


def find_speech_spans(probabilities: np.ndarray) -> list[tuple[int, int]]:
    """Return the [start, end) frame spans of speech.

    Short pauses are included, as in the extractors' training data.
    """
    spans: list[tuple[int, int]] = []
    for start, end in find_runs(probabilities >= OFFSET_THRESHOLD).tolist():
        is_short = end - start < _MIN_SPEECH_FRAMES
        if is_short or probabilities[start:end].max() < _ONSET_THRESHOLD:
            continue
        if spans and start - spans[-1][1] <= _MAX_PAUSE_FRAMES:
            start = spans.pop()[0]
        spans.append((start, end))
    return [(max(start - _MARGIN_FRAMES, 0), end) for start, end in spans]


def _find_non_silent_spans(samples: np.ndarray, rate: int) -> np.ndarray:
    """Return the spans outside digital silence, whose log spectrum no network was trained on."""
    mask = np.ones(len(samples), bool)
    runs = find_runs(abs(samples) < _SILENCE_AMPLITUDE)
    for start, end in runs[runs[:, 1] - runs[:, 0] >= _MIN_SILENCE_SECONDS * rate]:
        mask[start:end] = False
    return find_runs(mask)


def _detect_tone_frames(frames: np.ndarray) -> np.ndarray:
    """Return a mask of the 20 ms `frames` that contain one tone, or two of similar frequency."""
    # A bin is 50 Hz.
    spectra = compute_power(compute_rfft(frames * create_hann_window(frames.shape[1])))
    bands = sliding_window_view(spectra[:, _MIN_TONE_BIN:], _TONE_BIN_COUNT, axis=1)
    return bands.sum(axis=2).max(axis=1) > _MIN_TONE_POWER_FRACTION * spectra.sum(axis=1)


def _measure_leading_tone(samples: np.ndarray, rate: int) -> int:
    """Return the length in samples of the tone at the start of `samples`, or 0."""
    frame_size, hop = rate // 50, rate // 200
    is_tone = _detect_tone_frames(split_frames(samples, frame_size, hop))
    frame_count = int(np.append(is_tone, False).argmin())
    return frame_count * hop + frame_size if frame_count else 0


def _find_sample_spans(audio: Audio, frame_spans: list[tuple[int, int]]) -> np.ndarray:
    """Convert spans of detector frames to samples, without digital silence and edge tones.

    The detector's output lags, so part of a ring tone adjacent to speech would otherwise remain.
    """
    frame_size, edge_size = FRAME_SECONDS * audio.rate, round(_EDGE_SECONDS * audio.rate)
    spans = [np.zeros((0, 2), int)]
    for start_frame, end_frame in frame_spans:
        offset = round(start_frame * frame_size)
        samples = audio.samples[offset : round(end_frame * frame_size)]
        leading_tone_size, trailing_tone_size = (
            _measure_leading_tone(x[:edge_size], audio.rate) for x in (samples, samples[::-1])
        )
        offset += leading_tone_size
        trimmed_samples = samples[leading_tone_size : max(len(samples) - trailing_tone_size, 0)]
        for block in split_blocks(trimmed_samples):
            spans.append(offset + _find_non_silent_spans(block, audio.rate))
            offset += len(block)
    return np.vstack(spans)


@dataclass(frozen=True)
class SpeechSegments(Segments):
    """`probabilities` is the detector's output, one value for each `FRAME_SECONDS` of `audio`."""

    probabilities: np.ndarray

    @property
    def is_active(self) -> np.ndarray:
        """A mask of the speech frames. Unlike `spans`, it excludes short pauses."""
        return self.probabilities >= _ONSET_THRESHOLD


def select_speech(audio: Audio, probabilities: np.ndarray) -> SpeechSegments:
    """Return the segments of `audio` that its frames' speech `probabilities` select."""
    spans = _find_sample_spans(audio, find_speech_spans(probabilities))
    return SpeechSegments(audio, spans, probabilities)


def detect_speech(audio: Audio) -> SpeechSegments:
    """Return the speech segments of `audio`, including pauses of up to 1 s."""
    return select_speech(audio, compute_speech_probabilities(audio))


def detect_signal(audio: Audio) -> SpeechSegments:
    """Return all of `audio` except long silences and tones, for signals that Silero rejects."""
    samples = audio.resample(WIDEBAND_RATE).samples
    padded_samples = pad_samples(samples, 0, _FRAME_SIZE, "constant")
    frames = split_frames(padded_samples, WIDEBAND_RATE // 50, _FRAME_SIZE)
    frames = frames[: -(-len(samples) // _FRAME_SIZE)]
    power = concatenate_blocks(np.vecdot(b, b) for b in split_blocks(frames, _FRAMES_PER_CALL))
    is_tone = concatenate_blocks(map(_detect_tone_frames, split_blocks(frames, _FRAMES_PER_CALL)))
    is_active = power > _MIN_RELATIVE_POWER * power.max(initial=0)
    for start, end in find_runs(is_tone):
        if end - start >= _MIN_TONE_FRAMES:
            is_active[start:end] = False
    return select_speech(audio, is_active.astype(float))
