"""Extractors with Kaldi's front end, whose features the recipe can store and share."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bwe.audio import Audio
from bwe.audio.blocks import concatenate_blocks, split_blocks
from bwe.embed.extractor import Extractor, NoSpeechError, PreparedClip
from bwe.embed.networks.xvector import MAX_CHUNK_FRAMES
from bwe.embed.settings import CONTEXT_FRAMES
from bwe.features import EnergyVad, Fbank, Mfcc, Normaliser
from bwe.util.options import from_args, to_args

if TYPE_CHECKING:
    import onnx

FRONT_END_KEY, SPACE_KEY = "bwe_front_end", "bwe_embedding_space"
type Network = Callable[[np.ndarray], np.ndarray]
"""Maps one clip's (frames, features) to its embedding, (dim,)."""
type TorchLayers = Callable[[Any], Any]


@dataclass(frozen=True)
class FrontEnd:
    """The feature extraction, VAD and normalisation that produce a network's input."""

    features: Mfcc
    """MFCCs, or filterbanks."""
    vad: EnergyVad
    normaliser: Normaliser

    @property
    def dim(self) -> int:
        return self.features.dim * (1 + self.normaliser.delta_order)

    def to_json(self) -> dict[str, list[str]]:
        parts = {"mfcc": self.features, "vad": self.vad, "normaliser": self.normaliser}
        return {name: to_args(part) for name, part in parts.items()}

    @classmethod
    def from_json(
        cls, metadata: Mapping[str, Any], feature_class: type[Mfcc], location: object
    ) -> FrontEnd:
        classes = {"mfcc": feature_class, "vad": EnergyVad, "normaliser": Normaliser}
        location = str(location)
        return cls(*(from_args(classes[name], metadata[name], location) for name in classes))


class FrameExtractor(Extractor):
    """An extractor on frame-level features. `prepare_features` accepts precomputed ones."""

    def __init__(self, path: Path, front_end: FrontEnd, network: Network) -> None:
        super().__init__(path)
        self.front_end, self.network = front_end, network
        self.rate = front_end.features.sample_frequency

    @cached_property
    def probe_embedding(self) -> np.ndarray:
        rng = np.random.default_rng(0)
        return self.network(rng.standard_normal((200, self.front_end.dim), np.float32))

    def prepare(self, audio: Audio) -> PreparedClip:
        features = self.front_end.features(audio)
        return self.prepare_features(features, self.front_end.vad(features))

    def prepare_features(self, features: np.ndarray, voiced_mask: np.ndarray) -> PreparedClip:
        """Normalise `features`, (frames, dim), and select by `voiced_mask` unless `all_frames`."""
        require_speech(voiced_mask)
        frames = self.front_end.normaliser(features)
        if not self.all_frames:
            blocks = (split_blocks(array, MAX_CHUNK_FRAMES) for array in (frames, voiced_mask))
            frames = concatenate_blocks(block[mask] for block, mask in zip(*blocks, strict=True))
        speech_seconds = float(voiced_mask.sum() * self.front_end.features.frame_shift / 1000)
        return PreparedClip(self, frames, speech_seconds)

    def vector(self, frames: np.ndarray) -> np.ndarray:
        return self.network(frames)

    def build_torch_layers(self) -> tuple[TorchLayers, TorchLayers] | None:
        """Return the frame-level layers and the layers from pooling on, if differentiable."""
        return None

    def to_onnx(self) -> onnx.ModelProto | None:
        """Return the network as an ONNX graph from `feats` to `embs`, or None if unsupported."""
        return None

    def write_onnx(self, path: Path) -> bool:
        """Write the ONNX graph with the front end in its metadata. Return False if unsupported."""
        import onnx

        if not (model := self.to_onnx()):
            return False
        metadata = self.front_end.to_json() | {
            "filterbanks": isinstance(self.front_end.features, Fbank),
            "synthetic": self.is_synthetic,
        }
        onnx.helper.set_model_props(
            model, {FRONT_END_KEY: json.dumps(metadata), SPACE_KEY: self.identity}
        )
        onnx.save(model, path)
        return True

    def export(self, output_directory: Path) -> None:
        """Write the model in a format that other toolkits read. The default writes nothing."""


def average_chunk_embeddings(
    network: Network, frames: np.ndarray, max_frames: int = MAX_CHUNK_FRAMES
) -> np.ndarray:
    """Return the mean embedding of near-equal chunks of at most `max_frames` frames."""
    chunk_count = -(-len(frames) // max_frames)
    chunks = split_blocks(frames, -(-len(frames) // chunk_count))
    return np.mean([network(chunk) for chunk in chunks], axis=0)


def require_speech(voiced_mask: np.ndarray) -> None:
    """Raise `NoSpeechError` if `voiced_mask` has fewer than `CONTEXT_FRAMES` voiced frames."""
    if voiced_mask.sum() < CONTEXT_FRAMES:
        raise NoSpeechError(
            f"has {voiced_mask.sum()} frames of speech, and an embedding needs {CONTEXT_FRAMES}; "
            "replace the clip, or remove it and its trials"
        )
