"""Splitting, concatenation, mixing and selection of the audio channels of a recording."""

from collections.abc import Iterable, Sequence

import numpy as np

from bwe.audio.blocks import BLOCK_SIZE, concatenate_blocks, split_blocks
from bwe.audio.signal import Audio, fit_length
from bwe.errors import BweError

_MAX_DUPLICATE_ERROR_RATIO = 1e-3  # After lossy coding, duplicates match to about 30 dB.
_MAX_UNUSED_POWER_RATIO = 1e-5  # An unused input is at least 50 dB below the active one.


def _compute_gram_matrix(blocks: Iterable[np.ndarray]) -> np.ndarray:
    return sum((b.T @ b for b in (block.astype(np.float64) for block in blocks)), np.zeros(()))


def split_audio_channels(samples: np.ndarray, rate: int) -> list[Audio]:
    """Split `samples`, shaped (frames, audio channels). If all are duplicates, return only one."""
    audio_channel_count = samples.shape[1]
    if audio_channel_count == 1:
        return [Audio(samples[:, 0], rate)]
    block_size = BLOCK_SIZE // audio_channel_count
    gram_matrix = _compute_gram_matrix(split_blocks(samples, block_size))
    distances = gram_matrix.diagonal() - 2 * gram_matrix[0] + gram_matrix[0, 0]
    are_duplicates = (distances <= _MAX_DUPLICATE_ERROR_RATIO * gram_matrix[0, 0]).all()
    waveforms = (
        concatenate_blocks(block[:, index].copy() for block in split_blocks(samples, block_size))
        for index in range(1 if are_duplicates else audio_channel_count)
    )
    return [Audio(waveform, rate) for waveform in waveforms]


def concatenate_recordings(recordings: list[list[Audio]], name: str) -> list[Audio]:
    """Concatenate `recordings` per audio channel, at their highest rate.

    A mono recording is copied to every audio channel. `name` is used in error messages.
    """
    recordings = [audio_channels for audio_channels in recordings if audio_channels]
    if len(recordings) <= 1:
        return recordings[0] if recordings else []
    audio_channel_count = max(map(len, recordings))
    if any(1 < len(audio_channels) < audio_channel_count for audio_channels in recordings):
        raise BweError(
            f"{name}: concatenates recordings with different audio channel counts; "
            "split it into separate files"
        )
    rate = max(audio.rate for audio_channels in recordings for audio in audio_channels)
    recordings = [
        align_audio_channels(audio_channels) * (audio_channel_count // len(audio_channels))
        for audio_channels in recordings
    ]
    waveforms = (
        concatenate_blocks(
            b for audio in segments for b in split_blocks(audio.resample(rate).samples)
        )
        for segments in zip(*recordings, strict=True)
    )
    return [Audio(waveform, rate) for waveform in waveforms]


def align_audio_channels(audio_channels: Sequence[Audio]) -> list[Audio]:
    """Resample to the highest rate and pad to the greatest length. Tracks may differ in both."""
    rate = max(audio.rate for audio in audio_channels)
    waveforms = [audio.resample(rate).samples for audio in audio_channels]
    length = max(map(len, waveforms))
    return [Audio(fit_length(samples, length), rate) for samples in waveforms]


def mix_audio_channels(audio_channels: Sequence[Audio]) -> Audio:
    """Return the mean of `audio_channels`."""
    audio_channels = align_audio_channels(audio_channels)
    blocks = zip(*(split_blocks(audio.samples) for audio in audio_channels), strict=True)
    samples = concatenate_blocks(np.mean(block, axis=0) for block in blocks)
    return Audio(samples, audio_channels[0].rate)


def select_audio_channel(audio_channels: list[Audio], name: str, audio_channel: int = 0) -> Audio:
    """Return the audio channel with the 1-based index `audio_channel`. Mono matches any index.

    If `audio_channel` is 0, return the loudest, provided that the others are unused or scaled
    copies of it. Otherwise they may contain different speakers, and `BweError` is raised.
    """
    if len(audio_channels) == 1:
        return audio_channels[0]
    if audio_channel > len(audio_channels):
        raise BweError(
            f"{name}: has only {len(audio_channels)} audio channels; "
            f"lower --audio-channel from {audio_channel}"
        )
    if audio_channel:
        return audio_channels[audio_channel - 1]
    block_iterators = [
        split_blocks(audio.samples, BLOCK_SIZE // len(audio_channels))
        for audio in align_audio_channels(audio_channels)
    ]
    gram_matrix = _compute_gram_matrix(map(np.column_stack, zip(*block_iterators, strict=True)))
    powers = gram_matrix.diagonal()
    loudest_index = powers.argmax()
    residual_powers = powers - gram_matrix[loudest_index] ** 2 / (powers[loudest_index] or 1)
    unused_power = _MAX_UNUSED_POWER_RATIO * powers[loudest_index]
    if (residual_powers > np.maximum(_MAX_DUPLICATE_ERROR_RATIO * powers, unused_power)).any():
        raise BweError(
            f"{name}: has {len(audio_channels)} different audio channels or tracks, "
            "which may be different speakers; "
            f"choose one with --audio-channel, from 1 to {len(audio_channels)}"
        )
    return audio_channels[loudest_index]
