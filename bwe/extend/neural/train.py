"""Training `neural` on spectral losses, and on the activations of frozen extractors."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch.nn.functional import mse_loss, normalize

from bwe.audio import WIDEBAND_RATE, Audio
from bwe.audio.signal import FULL_SCALE
from bwe.audio.spectra import power_spectra
from bwe.augment import Narrow
from bwe.extend.examples import PairSampler
from bwe.extend.neural.network import ExtenderNetwork
from bwe.extend.neural.runtime import extend_with_crossfade
from bwe.extend.neural.settings import NeuralSettings
from bwe.extend.neural.stft_parameters import FIRST_HIGH_BIN, FRAME_SIZE, HOP_SIZE, LOW_BIN_COUNT
from bwe.features import Fbank
from bwe.features.differentiable import compute_power_spectra, compute_spectra_and_energies
from bwe.training.device import select_device
from bwe.training.loop import interpolate_weights, train_model
from bwe.util.progress import Progress, ignore_progress

_POWER_FLOOR = 1e-8
_EXTRACTORS_PER_STEP = 2
_FBANK = Fbank(num_mel_bins=80)
_FIRST_HIGH_FILTERBANK = 61  # 4 kHz


class Extractors(Protocol):
    """Frozen extractors. Each maps waveforms to hidden frames and unit-length embeddings."""

    def __len__(self) -> int: ...

    def __call__(
        self, waveforms: torch.Tensor, extractor_indices: Iterable[int]
    ) -> list[tuple[torch.Tensor, torch.Tensor]]: ...


def _compute_spectral_distance(extended: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """Return the log-spectral distance. Frames do not overlap, which saves time at little loss."""
    window = torch.hann_window(512, device=extended.device)
    extended_power, original_power = (
        compute_power_spectra(waveforms.unfold(1, 512, 512) * window, 512) + _POWER_FLOOR
        for waveforms in (extended, original)
    )
    return ((extended_power / original_power).log10().square().mean(2) + 1e-6).sqrt().mean()


def _compute_filterbanks(waveforms: torch.Tensor) -> torch.Tensor:
    """Return 80 mean-normalised log filterbanks, the input of most pretrained extractors."""
    spectra, _ = compute_spectra_and_energies(_FBANK, waveforms)
    mel = (spectra @ waveforms.new_tensor(_FBANK.mel_weights) + 1).log()
    return mel - mel.mean(1, keepdim=True)


def _compute_filterbank_loss(
    extended: torch.Tensor, original: torch.Tensor, settings: NeuralSettings
) -> torch.Tensor:
    """Return the filterbank MSE, plus a penalty on changes in the high band's spectral shape.

    The high band's level may vary. An accurate extractor would treat a wrongly estimated shape as
    speaker information.
    """
    filterbanks = _compute_filterbanks(extended)
    error = mse_loss(filterbanks, _compute_filterbanks(original))
    high_band_variance = filterbanks[..., _FIRST_HIGH_FILTERBANK:].var(dim=2).mean()
    return settings.filterbank_weight * error + settings.steadiness_weight * high_band_variance


def train_neural(
    examples: PairSampler,
    extractors: Extractors | None,
    settings: NeuralSettings,
    initial_network: ExtenderNetwork | None = None,
    checkpoint_path: Path | None = None,
    progress: Progress = ignore_progress,
) -> ExtenderNetwork:
    """Train a new network, or a copy of `initial_network`."""
    torch.manual_seed(settings.seed)
    device = select_device()
    initial_network = initial_network and initial_network.copy_with_low_band().to(device)
    network = (
        initial_network.copy_with_low_band()
        if initial_network
        else ExtenderNetwork.from_random_weights(settings.width)
    ).to(device)
    network.correction.fill_(1)
    chunk_length = round(settings.seconds * WIDEBAND_RATE / HOP_SIZE) * HOP_SIZE
    group_size = settings.neighbours

    def sample_batch(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        groups = [
            examples.sample_pair(rng, group_size * chunk_length)
            for _ in range(-(-settings.batch_size // group_size))
        ]
        offsets = np.array([rng.integers(1000), rng.integers(HOP_SIZE)])
        extractor_indices = rng.permutation(len(extractors or ()))[:_EXTRACTORS_PER_STEP]
        return np.stack(groups, axis=1).reshape(2, -1, chunk_length), offsets, extractor_indices

    def compute_loss(
        training_fraction: float,
        pairs: torch.Tensor,
        offsets: torch.Tensor,
        extractor_choice: torch.Tensor,
    ) -> torch.Tensor:
        upsampled, original = pairs
        noise_frame, offset = offsets.tolist()
        extractor_indices = extractor_choice.tolist()
        extended = network(upsampled, noise_frame)
        # A random offset, since an extractor's frames need not align with the network's.
        crop = slice(offset, chunk_length - HOP_SIZE + offset)
        extended, original = extended[:, crop], original[:, crop]
        loss = _compute_spectral_distance(extended, original)
        dither = torch.randn(extended.shape[1], device=device) / FULL_SCALE
        extended, original = extended + dither, original + dither
        loss = loss + _compute_filterbank_loss(extended, original, settings)
        if extractors is None:
            return loss
        with torch.no_grad():
            targets = extractors(original, extractor_indices)
        outputs = extractors(extended, extractor_indices)
        for (hidden, embedding), (target_hidden, target) in zip(outputs, targets, strict=True):
            # Adjacent chunks share one mean target, which depends less on the phonetic content.
            group_target = normalize(target.unflatten(0, (-1, group_size)).sum(1))
            cosines = torch.linalg.vecdot(embedding, group_target.repeat_interleave(group_size, 0))
            extractor_loss = settings.embedding_weight * (1 - cosines).mean()
            extractor_loss += settings.hidden_weight * mse_loss(hidden, target_hidden)
            loss = loss + extractor_loss / len(targets)
        return loss

    train_model(
        network,
        sample_batch,
        compute_loss,
        step_count=settings.steps,
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        seed=settings.seed,
        checkpoint_path=checkpoint_path,
        progress=progress,
    )
    if initial_network:  # The average of the two networks' weights outperforms both.
        interpolate_weights(network, initial_network, settings.start_share)
        network.correction.fill_(1)
    return network


def calibrate_bin_gains(network: ExtenderNetwork, clips: Sequence[Audio]) -> None:
    """Remove the mean error of each bin above 4 kHz, as measured on lossless wideband `clips`."""
    errors = []
    for clip in clips:
        upsampled = Narrow()(clip).resample(WIDEBAND_RATE).samples[: len(clip.samples)]
        extended = extend_with_crossfade(network.extend_block, upsampled)
        original_power, extended_power = (
            power_spectra(samples, FRAME_SIZE, HOP_SIZE) + _POWER_FLOOR
            for samples in (clip.samples, extended)
        )
        errors.append(np.log(original_power / extended_power).mean(axis=0)[LOW_BIN_COUNT:])
    gains = np.exp(np.mean(errors, axis=0) / 2)
    network.correction[LOW_BIN_COUNT - FIRST_HIGH_BIN :] *= network.correction.new_tensor(gains)
