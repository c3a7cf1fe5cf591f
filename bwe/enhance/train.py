"""Training the mask on a frozen extractor's speaker loss, and the autoencoder on an L2 loss."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn import functional

from bwe.enhance.examples import NoisyChunkSampler
from bwe.enhance.networks import Dae, Enhancer, Mask, compute_compressed_magnitudes, compute_rms
from bwe.training.device import select_device
from bwe.training.loop import train_model
from bwe.util.progress import Progress, ignore_progress

type SpeakerLoss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Maps waveforms and their speaker indices to a scalar loss."""


def train_enhancer(
    chunks: NoisyChunkSampler,
    speaker_loss: SpeakerLoss | None,
    checkpoint_path: Path | None = None,
    progress: Progress = ignore_progress,
) -> Enhancer:
    """Train the mask on `speaker_loss`, or the autoencoder if `speaker_loss` is None."""
    settings = chunks.settings
    torch.manual_seed(settings.seed)
    network = Mask(settings.mask_channels) if speaker_loss else Dae(settings.dae_width)

    def compute_loss(
        training_fraction: float, noisy: torch.Tensor, clean: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        if speaker_loss:
            return speaker_loss(network(noisy), labels)
        level = compute_rms(noisy)
        return functional.mse_loss(
            network.estimate_magnitudes(compute_compressed_magnitudes(noisy, level)),
            compute_compressed_magnitudes(clean, level),
        )

    train_model(
        network.to(select_device()),
        chunks,
        compute_loss,
        step_count=settings.steps,
        seed=settings.seed,
        learning_rate=settings.learning_rate,
        weight_decay=0.05,
        checkpoint_path=checkpoint_path,
        progress=progress,
    )
    return network
