"""Distillation: a student learns the original's wideband embeddings from narrowband audio."""

import copy
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from bwe.adapt.settings import AdaptSettings
from bwe.adapt.speech import TrainingSpeech
from bwe.audio import WIDEBAND_RATE, Audio
from bwe.augment.sampling import sample_channel
from bwe.backend.compensation import EmbeddingPairs
from bwe.backend.scorer import Scorer
from bwe.embed.formats.onnx_model import GraphExtractor
from bwe.embed.formats.onnx_torch import TorchGraph
from bwe.embed.frame_extractor import SPACE_KEY
from bwe.graphs.torch_module import OnnxModule
from bwe.models.losses import LdaProjection
from bwe.models.space import get_space
from bwe.training.loop import train_model
from bwe.training.precision import use_mixed_precision
from bwe.util.progress import Progress

_HIDDEN_WEIGHT, _LENGTH_WEIGHT = 3, 0.3
_COSINES_WEIGHT, _MEAN_WEIGHT, _TAIL_WEIGHT = 5, 20, 100
_TAIL_SHARPNESS, _TAIL_MAX_COSINE = 15, 0.7
_BUFFER_PAIR_COUNT, _RECENT_PAIR_COUNT = 3000, 360


class _StudentState(nn.Module):
    """The student, and a buffer of recent (original, student) embeddings. Checkpoints hold both."""

    kept: Tensor
    is_narrow: Tensor
    count: Tensor

    def __init__(self, student: OnnxModule, dim: int) -> None:
        super().__init__()
        self.student = student
        self.register_buffer("kept", torch.zeros(_BUFFER_PAIR_COUNT, 2, dim))
        self.register_buffer("is_narrow", torch.zeros(_BUFFER_PAIR_COUNT, dtype=torch.bool))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def push_pairs(self, original: Tensor, student: Tensor, is_narrowband: Tensor) -> None:
        pairs = torch.stack([original, student.detach()], 1)
        self.kept = torch.cat([pairs, self.kept])[:_BUFFER_PAIR_COUNT]
        self.is_narrow = torch.cat([is_narrowband, self.is_narrow])[:_BUFFER_PAIR_COUNT]
        self.count += len(student)

    def get_recent_pairs(self, max_count: int) -> Tensor:
        return self.kept[: min(max_count, int(self.count))]


class Distillation:
    """Trains a copy of `extractor`, with the loss measured after the projection of `scorer`.

    The constructor raises `TorchConversionError` if the graph cannot be trained.
    """

    def __init__(self, extractor: GraphExtractor, scorer: Scorer) -> None:
        self._extractor, self._graph = extractor, TorchGraph(extractor)
        device = self._graph.device
        self._state = _StudentState(copy.deepcopy(self._graph.module), extractor.dim).to(device)
        self._projection = LdaProjection(scorer)

    def _compute_input(self, audio: Audio) -> np.ndarray:
        return self._extractor.compute_network_input(audio.resample(self._extractor.rate).samples)

    def _compute_loss(
        self, training_fraction: float, wideband: Tensor, degraded: Tensor, is_narrowband: Tensor
    ) -> Tensor:
        with use_mixed_precision(wideband.device):
            with torch.no_grad():
                original, *target_layers = self._graph(wideband)
            student, *layers = self._graph(degraded, self._state.student)
        target, predicted = self._projection(original), self._projection(student)
        loss = 1 - torch.linalg.vecdot(predicted, target).mean()
        loss += _LENGTH_WEIGHT * (student.norm(dim=1) / original.norm(dim=1)).log().square().mean()
        for layer, reference in zip(layers, target_layers, strict=True):
            variance = reference.float().var() + 1e-9
            error = functional.mse_loss(layer.float(), reference.float()) / variance
            loss += _HIDDEN_WEIGHT * error / len(layers)
        if self._state.count:
            recent_pairs = self._projection(self._state.get_recent_pairs(_RECENT_PAIR_COUNT))
            loss += _compute_cosine_structure_loss(predicted, target, *recent_pairs.unbind(1))
        self._state.push_pairs(original, student, is_narrowband)
        return loss

    def train_student(
        self,
        speech: TrainingSpeech,
        settings: AdaptSettings,
        max_seconds: float,
        checkpoint_path: Path,
        progress: Progress,
    ) -> EmbeddingPairs:
        """Train for at most `max_seconds`, and return the narrowband pairs of the last steps.

        The weights change little in those steps, so the pairs represent the final student.
        """
        chunk_length = round(settings.seconds * WIDEBAND_RATE)

        def sample_batch(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
            segment_indices = rng.integers(len(speech.segments), size=settings.batch_size)
            is_wideband = rng.random(len(segment_indices)) < settings.wideband_share
            wideband = [speech.sample_chunk(index, rng, chunk_length) for index in segment_indices]
            degraded = [
                chunk_audio if is_clean else sample_channel(rng)(chunk_audio)
                for chunk_audio, is_clean in zip(wideband, is_wideband, strict=True)
            ]
            inputs = (
                np.stack([self._compute_input(chunk) for chunk in chunks])
                for chunks in (wideband, degraded)
            )
            return *inputs, ~is_wideband

        train_model(
            self._state,
            sample_batch,
            self._compute_loss,
            step_count=settings.steps,
            max_seconds=max_seconds,
            learning_rate=settings.learning_rate,
            weight_decay=0,
            seed=settings.seed,
            checkpoint_path=checkpoint_path,
            progress=progress,
        )
        recent_pairs = self._state.get_recent_pairs(self.chunk_count // 2)
        narrowband_pairs = recent_pairs[self._state.is_narrow[: len(recent_pairs)]]
        return EmbeddingPairs(*narrowband_pairs.cpu().numpy().swapaxes(0, 1))

    @property
    def chunk_count(self) -> int:
        """The number of chunks trained on so far."""
        return int(self._state.count)

    def write_student(self, path: Path) -> None:
        model = self._state.student.to_onnx()
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        onnx.helper.set_model_props(model, metadata | {SPACE_KEY: get_space(self._extractor)})
        onnx.save(model, path)
        self._extractor.write_conf(path)


def _compute_cosine_structure_loss(
    predicted: Tensor, target: Tensor, recent_target: Tensor, recent_predicted: Tensor
) -> Tensor:
    """Penalise differences between the student's and the original's cosines between clips.

    An uncertain student regresses towards the mean embedding, which raises non-target scores.
    """
    reference = target @ recent_target.T
    cross, student = predicted @ recent_target.T, predicted @ recent_predicted.T
    squared_error = functional.mse_loss(cross, reference) + functional.mse_loss(student, reference)

    def compute_soft_max(cosines: Tensor) -> Tensor:
        scaled = _TAIL_SHARPNESS * cosines.clamp(max=_TAIL_MAX_COSINE)
        return scaled.flatten().logsumexp(0) / _TAIL_SHARPNESS

    tail_excess = (compute_soft_max(student) - compute_soft_max(reference)).clamp(min=0)
    mean_shift = (student - reference).mean()
    return (
        _COSINES_WEIGHT * squared_error
        + _MEAN_WEIGHT * mean_shift**2
        + _TAIL_WEIGHT * tail_excess**2
    )
