"""PESQ, STOI and log spectral distance (LSD) of a waveform against its reference, at 16 kHz."""

import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bwe.audio import WIDEBAND_RATE, Audio, read_audio
from bwe.audio.alignment import MAX_DELAY_SECONDS, estimate_delay, remove_delay
from bwe.audio.bandwidth import has_constant_level
from bwe.audio.blocks import iterate_block_starts
from bwe.audio.io import remove_audio_suffix, require_audio_names
from bwe.audio.linear_prediction import compute_envelopes, fit_high_band_lpc
from bwe.audio.signal import fit_length
from bwe.audio.spectra import compute_power, compute_rfft, create_hann_window, split_frames
from bwe.errors import BweError, add_error_context, emit_warning
from bwe.metrics.pesq_child import compute_segment_pesq
from bwe.util.progress import Progress, ignore_progress, track_progress

QUALITY_METRICS = ("pesq", "stoi", "lsd")
LSD_FRAME_SIZE, LSD_HOP, LSD_FLOOR = 512, 128, 1e-8
_MIN_LEVEL_CHECK_SECONDS = 0.25


def quality(reference: Audio, degraded: Audio) -> dict[str, float | None]:
    """Return each of `QUALITY_METRICS`. A value is None if there is too little speech for it."""
    if abs(reference.duration_seconds - degraded.duration_seconds) > MAX_DELAY_SECONDS:
        raise BweError(
            f"lasts {degraded.duration_seconds:.2f} s "
            f"and its reference {reference.duration_seconds:.2f} s; "
            "pass two time-aligned versions of one recording"
        )
    if reference.is_silent:
        raise BweError("its reference is silent; pass a recording of speech")
    pair = [audio.resample(WIDEBAND_RATE).samples for audio in (reference, degraded)]
    x, y = (samples[: min(map(len, pair))] for samples in pair)
    return {"pesq": compute_pesq(x, y), "stoi": _compute_stoi(x, y), "lsd": compute_lsd(x, y)}


def _split_segments(
    reference: np.ndarray, degraded: np.ndarray, max_seconds: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    segment_count = math.ceil(len(reference) / (max_seconds * WIDEBAND_RATE))
    x, y = (np.array_split(samples, segment_count) for samples in (reference, degraded))
    return ((x[i], y[i]) for i in iterate_block_starts(segment_count, 1) if x[i].any())


def _compute_nan_mean(scores: list[float]) -> float | None:
    valid_scores = [score for score in scores if not math.isnan(score)]
    return float(np.mean(valid_scores)) if valid_scores else None


def compute_pesq(reference: np.ndarray, degraded: np.ndarray) -> float | None:
    """Return the wideband MOS-LQO (ITU-T P.862.2), averaged over segments of at most 12 s."""
    segments = _split_segments(reference, degraded, 12)
    return _compute_nan_mean([compute_segment_pesq(x, y) for x, y in segments])


def _compute_stoi(reference: np.ndarray, degraded: np.ndarray) -> float | None:
    from pystoi import stoi

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        segments = _split_segments(reference, degraded, 60)
        scores = [stoi(x, y, WIDEBAND_RATE) for x, y in segments if len(x) > 0.4 * WIDEBAND_RATE]
    # pystoi returns 1e-5 if there is too little speech.
    return _compute_nan_mean([score for score in scores if score != 1e-5])


def compute_lsd(reference: np.ndarray, degraded: np.ndarray) -> float:
    """Return the RMS over bins of the difference of log10 power spectra, averaged over frames."""
    waveforms = (fit_length(x, max(len(x), LSD_FRAME_SIZE)) for x in (reference, degraded))
    reference_frames, degraded_frames = (
        split_frames(x, LSD_FRAME_SIZE, LSD_HOP) for x in waveforms
    )
    window, total = create_hann_window(LSD_FRAME_SIZE), 0.0
    for start in iterate_block_starts(len(reference_frames), 1024):
        reference_power, degraded_power = (
            compute_power(compute_rfft(frames[start : start + 1024] * window)).clip(min=LSD_FLOOR)
            for frames in (reference_frames, degraded_frames)
        )
        difference = np.log10(reference_power / degraded_power)
        total += float(np.sqrt(np.mean(difference**2, axis=1)).sum())
    return total / len(reference_frames)


def compute_high_band_distances(reference: np.ndarray, degraded: np.ndarray) -> dict[str, float]:
    """Compare the LP envelopes of 4–8 kHz, frame by frame, as the CVAE paper does.

    `hb_lsd_db` is their RMS difference in dB. `cosh` is the mean of the Itakura–Saito distances
    taken both ways (Gray and Markel, 1976).
    """
    log_ratio = np.log(
        compute_envelopes(*fit_high_band_lpc(reference))
        / compute_envelopes(*fit_high_band_lpc(degraded))
    )
    return {
        "hb_lsd_db": float(10 / np.log(10) * np.sqrt(np.mean(log_ratio**2, axis=1)).mean()),
        "cosh": float(np.mean(np.cosh(log_ratio) - 1)),
    }


def quality_of_paths(
    reference: Path | str,
    degraded: Path | str,
    note: Callable[[str], None] = emit_warning,
    progress: Progress = ignore_progress,
    audio_channel: int = 0,
) -> dict[str, float | None]:
    """Return `quality` of two files, or its mean over the same-named files of two directories.

    Pairs whose reference contains no speech are skipped, and counted under the key `left_out`.
    """
    pairs = _list_path_pairs(Path(reference), Path(degraded))
    scores: dict[str, list[float]] = {name: [] for name in QUALITY_METRICS}
    skipped_paths = []
    for pair in track_progress(pairs, progress):
        clips = [read_audio(path, audio_channel) for path in pair]
        if _is_non_speech(clips[0]):
            skipped_paths.append(pair[0])
            continue
        with add_error_context(pair[1]):
            if delay_samples := estimate_delay(clips[0], clips[1]):
                delay_ms = delay_samples * 1000 / WIDEBAND_RATE
                note(f"{pair[1]}: is delayed by {delay_ms:+.1f} ms, so it is realigned")
                clips = [clip.resample(WIDEBAND_RATE) for clip in clips]
                clips[1] = Audio(remove_delay(clips[1].samples, delay_samples), WIDEBAND_RATE)
            for name, score in quality(*clips).items():
                if score is None:
                    note(f"{pair[1]}: contains too little speech for {name}")
                else:
                    scores[name].append(score)
    if len(skipped_paths) == len(pairs):
        raise BweError(f"{reference}: is silent or stationary noise; pass a reference with speech")
    means = {name: _compute_nan_mean(values) for name, values in scores.items()}
    if not skipped_paths:
        return means
    note(
        f"{len(skipped_paths)} of {len(pairs)} pairs are skipped, since the reference is silent or "
        f"stationary noise: {', '.join(map(str, skipped_paths))}"
    )
    return means | {"left_out": len(skipped_paths)}


def _is_non_speech(reference: Audio) -> bool:
    """Return True for silence, dither or hum. Very short clips are tested for silence only."""
    return reference.is_silent or (
        reference.duration_seconds >= _MIN_LEVEL_CHECK_SECONDS and has_constant_level(reference)
    )


def _list_path_pairs(reference: Path, degraded: Path) -> list[tuple[Path, Path]]:
    if not reference.is_dir():
        return [(reference, degraded)]
    reference_paths, degraded_paths = _index_by_stem(reference), _index_by_stem(degraded)
    if stem := min(reference_paths.keys() ^ degraded_paths.keys(), default=None):
        other_directory = degraded if stem in reference_paths else reference
        raise BweError(
            f"{(reference_paths | degraded_paths)[stem]}: has no matching file in "
            f"{other_directory}; add one, or remove this file"
        )
    return [(path, degraded_paths[stem]) for stem, path in reference_paths.items()]


def _index_by_stem(directory: Path) -> dict[Path, Path]:
    paths: dict[Path, Path] = {}
    for name in require_audio_names(directory):
        path = directory / name
        if (existing_path := paths.setdefault(remove_audio_suffix(Path(name)), path)) != path:
            raise BweError(
                f"{path}: differs from {existing_path.name} only in its suffix; remove one"
            )
    return paths
