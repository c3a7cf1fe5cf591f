"""Differentiable speaker embeddings and losses from frozen systems."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from bwe.audio import WIDEBAND_RATE
from bwe.audio.signal import FULL_SCALE
from bwe.backend.scatter import ScatterStatistics, index_speakers
from bwe.backend.scorer import Scorer
from bwe.backend.transforms import apply_lda
from bwe.embed.extractor import Extractor
from bwe.embed.formats.onnx_model import GraphExtractor
from bwe.embed.formats.onnx_torch import TorchGraph
from bwe.embed.frame_extractor import FrameExtractor, FrontEnd, TorchLayers
from bwe.errors import BweError
from bwe.features.differentiable import compute_chunk_features, compute_spectra_and_energies
from bwe.models.load import load_extractor, load_plda_backend, load_scorer
from bwe.training.device import select_device
from bwe.training.precision import use_mixed_precision

_LOGIT_SCALE = 5  # Low, so that correctly classified clips still contribute a gradient.


type DifferentiableEmbedder = Callable[
    [torch.Tensor, dict[object, Any]], tuple[torch.Tensor, torch.Tensor]
]
"""Maps waveforms to (frame-level output, embeddings). The dict is a shared cache of spectra."""


def _build_layer_embedder(
    front_end: FrontEnd, frame_layers: TorchLayers, pool: TorchLayers
) -> DifferentiableEmbedder:
    mfcc = front_end.features
    cache_key = mfcc.frame_size, mfcc.hop, mfcc.window_type, mfcc.preemphasis_coefficient

    def embed_waveforms(
        waveforms: torch.Tensor, spectra_cache: dict[object, Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if cache_key not in spectra_cache:
            spectra_cache[cache_key] = compute_spectra_and_energies(mfcc, waveforms)
        features = compute_chunk_features(mfcc, front_end.normaliser, *spectra_cache[cache_key])
        with use_mixed_precision(features.device):
            hidden = frame_layers(features).float()
        return hidden, pool(hidden)

    return embed_waveforms


def _build_graph_embedder(graph: TorchGraph) -> DifferentiableEmbedder:
    """The hidden output is scaled to unit variance, like the recipe's batch-normalised layers."""
    graph.module.requires_grad_(False)
    example_waveform = torch.tensor(
        graph.extractor.create_example_audio().samples, device=graph.device
    )
    hidden_std = graph(graph.compute_network_input(example_waveform[None]))[-1].std()

    def embed_waveforms(
        waveforms: torch.Tensor, spectra_cache: dict[object, Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        features = graph.compute_network_input(waveforms)
        with use_mixed_precision(features.device):
            outputs = graph(features)
        return outputs[-1].float() / hidden_std, outputs[0]

    return embed_waveforms


def _build_embedder(extractor: Extractor) -> DifferentiableEmbedder:
    if extractor.rate == WIDEBAND_RATE:
        if isinstance(extractor, FrameExtractor) and (layers := extractor.build_torch_layers()):
            return _build_layer_embedder(extractor.front_end, *layers)
        if isinstance(extractor, GraphExtractor):
            return _build_graph_embedder(TorchGraph(extractor))
    raise BweError(
        f"{extractor.path}: is not a 16 kHz TDNN, ResNet or ONNX model; pass one of these"
    )


class LdaProjection:
    """A back end's centring and LDA, followed by length normalisation."""

    def __init__(self, scorer: Scorer) -> None:
        self._mean, self._lda = (
            torch.tensor(part, dtype=torch.float32, device=select_device())
            for part in (scorer.mean, scorer.lda[:, :-1].T)
        )

    def __call__(self, embeddings: torch.Tensor) -> torch.Tensor:
        return functional.normalize((embeddings - self._mean) @ self._lda, dim=-1)


class FrozenExtractors:
    """Frozen systems. Embeddings are projected by each system's LDA, as they are for scoring."""

    def __init__(self, systems: Sequence[Path]) -> None:
        self._systems = []
        for system in systems:
            extractor = load_extractor(system)
            scorer = load_scorer(system, extractor.dim)
            self._systems.append((_build_embedder(extractor), LdaProjection(scorer)))

    def __len__(self) -> int:
        return len(self._systems)

    def __call__(
        self, waveforms: torch.Tensor, extractor_indices: Iterable[int]
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Return the last frame-level output and unit-length embeddings of each selected system.

        `waveforms` is shaped (clips, samples), at 16 kHz.
        """
        spectra_cache, outputs = dict[object, Any](), []
        for embed, project in (self._systems[index] for index in extractor_indices):
            hidden, embeddings = embed(waveforms, spectra_cache)
            outputs.append((hidden, project(embeddings)))
        return outputs


class SpeakerLoss:
    """Speaker classification loss of a frozen system. Class centres are means of `embeddings`."""

    def __init__(self, system: Path, embeddings: np.ndarray, speakers: Sequence[str]) -> None:
        self._extractor, backend = FrozenExtractors([system]), load_plda_backend(system)
        self.speaker_indices, labels = index_speakers(speakers)
        projected = apply_lda(embeddings - backend.mean, backend.lda)
        centres = torch.tensor(ScatterStatistics.from_embeddings(projected, labels).means).float()
        self._centres = functional.normalize(centres).to(select_device())

    def __call__(self, waveforms: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        dither = torch.randn_like(waveforms) / FULL_SCALE
        ((_, embeddings),) = self._extractor(waveforms + dither, [0])
        return functional.cross_entropy(_LOGIT_SCALE * embeddings @ self._centres.T, labels)
