"""The front end in PyTorch, for losses that backpropagate through a frozen extractor."""

import torch
from torch.nn import functional

from bwe.audio.signal import FULL_SCALE
from bwe.features.mfcc import EPSILON, Mfcc
from bwe.features.normalise import DELTA_KERNEL, Normaliser


def split_frames(waveforms: torch.Tensor, frame_size: int, hop: int) -> torch.Tensor:
    """Return frames shaped (clips, frames, frame_size), as `unfold` but with a faster gradient."""
    frame_count = (waveforms.shape[1] - frame_size) // hop + 1
    hops_per_frame = -(-frame_size // hop)
    padding = (frame_count + hops_per_frame - 1) * hop - waveforms.shape[1]
    hops = functional.pad(waveforms, (0, padding)).unflatten(1, (-1, hop))
    slices = [hops[:, n : n + frame_count, : frame_size - n * hop] for n in range(hops_per_frame)]
    return torch.cat(slices, dim=2)


class _PowerSpectrum(torch.autograd.Function):
    """|rfft|², with the gradient computed by one inverse FFT: 3 times as fast as autograd."""

    @staticmethod
    def forward(ctx, frames: torch.Tensor, fft_size: int) -> torch.Tensor:  # type: ignore[no-untyped-def]
        spectrum = torch.fft.rfft(frames, fft_size)
        ctx.save_for_backward(spectrum)
        ctx.length = frames.shape[-1]
        return spectrum.real.square() + spectrum.imag.square()

    @staticmethod
    def backward(ctx, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[no-untyped-def]
        weighted_spectrum = ctx.saved_tensors[0] * gradient
        weighted_spectrum[..., [0, -1]] *= 2  # irfft counts all other bins twice.
        return torch.fft.irfft(weighted_spectrum, norm="forward")[..., : ctx.length], None


def compute_power_spectra(frames: torch.Tensor, fft_size: int) -> torch.Tensor:
    """Return power spectra shaped (..., fft_size / 2 + 1). `fft_size` must be even."""
    return _PowerSpectrum.apply(frames, fft_size)


def compute_spectra_and_energies(
    mfcc: Mfcc, waveforms: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the power spectra and energies of the complete frames, without dither.

    `waveforms` is (clips, samples). The results are (clips, frames, bins) and (clips, frames).
    """
    frames = split_frames(waveforms * FULL_SCALE, mfcc.frame_size, mfcc.hop)
    frames = frames - frames.mean(2, keepdim=True)
    previous_samples = torch.cat([frames[..., :1], frames[..., :-1]], dim=2)
    emphasised_frames = torch.add(frames, previous_samples, alpha=-mfcc.preemphasis_coefficient)
    windowed_frames = emphasised_frames * waveforms.new_tensor(mfcc.window)
    return compute_power_spectra(windowed_frames, mfcc.fft_size), torch.linalg.vecdot(
        frames, frames
    )


def compute_chunk_features(
    mfcc: Mfcc, normaliser: Normaliser, spectra: torch.Tensor, energies: torch.Tensor
) -> torch.Tensor:
    """Convert the output of `compute_spectra_and_energies` to (clips, frames, dim) features.

    Each chunk is a single CMN window.
    """
    mel = (spectra @ spectra.new_tensor(mfcc.mel_weights)).clamp(min=EPSILON)
    cepstra = mel.log() @ spectra.new_tensor(mfcc.cepstral_weights)
    if mfcc.use_energy:
        cepstra = torch.cat([energies.clamp(min=EPSILON).log()[..., None], cepstra[..., 1:]], dim=2)
    blocks, context = [cepstra], len(DELTA_KERNEL) // 2
    for _ in range(normaliser.delta_order):
        padded_features = functional.pad(blocks[-1].mT, (context, context), "replicate")
        windows = padded_features.unfold(2, len(DELTA_KERNEL), 1)
        blocks.append((windows @ spectra.new_tensor(DELTA_KERNEL)).mT)
    features = torch.cat(blocks, dim=2)
    return features - normaliser.select_cmn_component(features).mean(1, keepdim=True)
