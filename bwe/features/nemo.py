"""NeMo's log mel spectrogram, which differs from Kaldi's in framing, mel filters and floor."""

import numpy as np

from bwe.audio.blocks import apply_in_blocks, concatenate_blocks, split_blocks
from bwe.audio.spectra import compute_power, compute_rfft, split_frames
from bwe.features.mfcc import Mfcc

LOG_OFFSET = 2.0**-24
_BLOCK_FRAMES = 256


def compute_slaney_weights(mfcc: Mfcc) -> np.ndarray:
    """Return equal-area triangular filters, shaped (FFT bins, mel bins).

    Slaney's mel scale is linear up to 1 kHz and logarithmic above.
    """
    mels_per_octave = 27 / np.log2(6.4)  # 27 mels span 1 to 6.4 kHz, and 15 lie below.
    low_mel, high_mel = (
        15 * hz / 1000 if hz < 1000 else 15 + mels_per_octave * np.log2(hz / 1000)
        for hz in (mfcc.low_freq, mfcc.high_hz)
    )
    mels = np.linspace(low_mel, high_mel, mfcc.num_mel_bins + 2)
    edges_hz = 1000 * np.where(mels < 15, mels / 15, 2 ** ((mels - 15) / mels_per_octave))
    hz = np.fft.rfftfreq(mfcc.fft_size, 1 / mfcc.sample_frequency)
    triangles = [
        np.interp(hz, edges_hz[n : n + 3], [0, 2 / (edges_hz[n + 2] - edges_hz[n]), 0])
        for n in range(mfcc.num_mel_bins)
    ]
    return np.stack(triangles, axis=1, dtype=np.float32)


def compute_log_mel(samples: np.ndarray, mfcc: Mfcc, mel_weights: np.ndarray) -> np.ndarray:
    """Return log mel features shaped (frames, mel bins), centred on samples 0, hop, 2·hop…"""
    emphasis = np.float32(mfcc.preemphasis_coefficient)
    waveform = apply_in_blocks(lambda x: np.append(x[:1], x[1:] - emphasis * x[:-1]), samples, 1)
    right_padding = mfcc.frame_size // 2
    head = waveform[mfcc.frame_size - right_padding : 0 : -1]
    tail = waveform[-2 : -right_padding - 2 : -1]
    padded_waveform = concatenate_blocks([head, *split_blocks(waveform), tail])
    frames = split_frames(padded_waveform, mfcc.frame_size, mfcc.hop)
    spectra = (
        compute_power(compute_rfft(block * mfcc.window, mfcc.fft_size))
        for block in split_blocks(frames, _BLOCK_FRAMES)
    )
    return concatenate_blocks(np.log(power @ mel_weights + LOG_OFFSET) for power in spectra)
