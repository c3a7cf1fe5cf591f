"""Training of a neural extractor by speaker classification."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from bwe.embed.networks.resnet import Resnet
from bwe.embed.networks.tdnn import Tdnn
from bwe.embed.settings import ResnetSettings, TdnnSettings
from bwe.embed.training.chunks import ChunkSampler
from bwe.embed.training.losses import LOSSES
from bwe.training.device import select_device
from bwe.training.loop import train_model
from bwe.training.precision import use_mixed_precision
from bwe.util.progress import Progress, ignore_progress


def train_network(
    extractor_type: str,
    sampler: ChunkSampler,
    feature_dim: int,
    settings: TdnnSettings,
    checkpoint_path: Path | None = None,
    progress: Progress = ignore_progress,
) -> nn.Module:
    """Train a network of `extractor_type` to classify the speakers of `sampler`."""
    torch.manual_seed(settings.seed)
    uses_filterbanks = isinstance(settings, ResnetSettings)
    network = (
        Resnet(extractor_type, feature_dim - 1, settings)
        if isinstance(settings, ResnetSettings)
        else Tdnn(feature_dim, settings)
    )
    head = LOSSES[settings.loss](len(sampler.speakers), settings)
    # Cap the chunk length, or the few longest clips would fill entire batches.
    max_chunk_frames = min(settings.max_chunk, int(np.percentile(sampler.frame_counts, 75)))

    def sample_batch(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        chunk_frames = int(rng.integers(settings.min_chunk, max_chunk_frames + 1))
        x, labels = sampler.sample_batch(rng, settings.batch_size, chunk_frames)
        return apply_spec_augment(x, settings.masking, rng), labels

    def compute_loss(
        progress_fraction: float, x: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        with use_mixed_precision(x.device):
            embeddings = (
                network(x[..., 1:]) if uses_filterbanks else network(x, settings.frame_stride)
            )
        return head(embeddings.float(), labels, progress_fraction)

    mean_chunk_frames = (settings.min_chunk + max_chunk_frames) / 2
    frames_per_step = settings.processes * settings.batch_size * mean_chunk_frames
    step_count = round(settings.epochs * sampler.frame_counts.sum() / frames_per_step)
    train_model(
        nn.ModuleList([network, head]).to(select_device()),
        sample_batch,
        compute_loss,
        step_count=max(step_count, settings.min_steps),
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        seed=settings.seed,
        averaged_fraction=settings.averaged_share,
        checkpoint_path=checkpoint_path,
        progress=progress,
    )
    return network


def apply_spec_augment(x: np.ndarray, max_fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Zero one time span and one feature span of each chunk in `x`, in place (SpecAugment).

    `x` is shaped (chunks, frames, features). A span covers up to `max_fraction` of its axis.
    """
    for chunk in x if max_fraction else ():
        for rows in (chunk, chunk.T):
            mask_width = rng.integers(int(max_fraction * len(rows)) + 1)
            rows[rng.integers(len(rows) - mask_width + 1) :][:mask_width] = 0
    return x
