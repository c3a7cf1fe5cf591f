"""Training `cvae`: first the reducer, then the GMM on the reducer's output."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from bwe.audio import WIDEBAND_RATE, Audio
from bwe.augment import Narrow
from bwe.extend.cvae.model import (
    CvaeModel,
    Encoder,
    LowBandFeatures,
    build_context_indices,
    encode_spectra,
)
from bwe.extend.cvae.reducers import AutoEncoder
from bwe.extend.cvae.settings import CvaeSettings
from bwe.extend.examples import PairSampler
from bwe.training.device import select_device
from bwe.training.loop import train_model
from bwe.util.progress import Progress, ignore_progress

_CHUNK_SECONDS, _BATCH_SIZE, _FRAMES_PER_COMPONENT = 3, 512, 2000


class TrainingFrames:
    """Narrowband `spectra` and high-band `targets`, shaped (chunks, frames, features)."""

    def __init__(self, examples: PairSampler, settings: CvaeSettings) -> None:
        rng, spectra, targets = np.random.default_rng(settings.seed), [], []
        for _ in range(settings.chunks):
            upsampled, wideband = examples.sample_pair(rng, _CHUNK_SECONDS * WIDEBAND_RATE)
            low_band = LowBandFeatures(upsampled[::2])
            spectra.append(low_band.spectra)
            targets.append(low_band.compute_targets(wideband))
        self.spectra, self.targets = np.stack(spectra), np.stack(targets, dtype=np.float32)
        self._context_indices = build_context_indices(self.spectra.shape[1])

    def sample_batch(
        self, rng: np.random.Generator, frame_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `frame_count` random frames, each stacked with its context, and their targets."""
        chunk_indices, frame_indices = (
            rng.integers(size, size=frame_count) for size in self.spectra.shape[:2]
        )
        contexts = self.spectra[chunk_indices[:, None], self._context_indices[frame_indices]]
        return contexts.reshape(frame_count, -1), self.targets[chunk_indices, frame_indices]


def train_reducer(
    frames: TrainingFrames, settings: CvaeSettings, progress: Progress = ignore_progress
) -> Encoder:
    """Train the reducer selected by `settings.reducer`, and return its encoder."""
    x, y = frames.sample_batch(np.random.default_rng(settings.seed), 30000)
    if settings.reducer == "pca":
        pca = PCA(settings.dim, random_state=settings.seed).fit(x)
        return [np.vstack([pca.components_.T, -pca.components_ @ pca.mean_])]
    torch.manual_seed(settings.seed)
    device, y_mean, y_std = select_device(), y.mean(axis=0), y.std(axis=0)
    network = AutoEncoder(x.shape[1], y.shape[1], settings).to(device)

    def sample_batch(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        x, y = frames.sample_batch(rng, _BATCH_SIZE)
        return x, (y - y_mean) / y_std

    train_model(
        network,
        sample_batch,
        lambda training_fraction, x, y: network(x, y),
        step_count=settings.steps,
        learning_rate=0.003,
        weight_decay=0.01,
        seed=settings.seed,
        progress=progress,
    )
    return network.export_encoder()


def train_regression(
    frames: TrainingFrames,
    encoder: Encoder,
    settings: CvaeSettings,
    dev_clips: Sequence[Audio] = (),
) -> CvaeModel:
    """Fit the joint GMM, then remove its mean high-band energy error on lossless `dev_clips`."""
    reduced = [encode_spectra(encoder, spectra, settings.mvn) for spectra in frames.spectra]
    joint = np.concatenate([reduced, frames.targets], axis=2, dtype=np.float64)
    joint = np.random.default_rng(settings.seed).permutation(joint.reshape(-1, joint.shape[2]))
    mixture = GaussianMixture(
        settings.components, reg_covar=1e-4, max_iter=25, random_state=settings.seed
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mixture.fit(joint[: _FRAMES_PER_COMPONENT * settings.components])
    model = CvaeModel(settings, encoder, mixture.weights_, mixture.means_, mixture.covariances_)
    if dev_clips:
        errors = [_compute_log_energy_error(model, clip) for clip in dev_clips]
        model.means[:, settings.dim] += np.mean(errors)
    return model


def _compute_log_energy_error(model: CvaeModel, clip: Audio) -> float:
    narrowband = Narrow()(clip).samples[: len(clip.samples) // 2]
    low_band = LowBandFeatures(narrowband)
    targets = low_band.compute_targets(clip.samples[: 2 * len(narrowband)])
    return float(np.mean(targets[:, 0] - model.predict_targets(low_band)[:, 0]))
