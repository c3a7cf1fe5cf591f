"""The extractor interface, which maps an audio clip to a speaker embedding."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from bwe.audio import WIDEBAND_RATE, Audio
from bwe.errors import BweError
from bwe.features.speech import detect_speech
from bwe.jobs.gpus import list_visible_gpus
from bwe.util.files import compute_file_digest

MIN_SPEECH_SECONDS = 0.16
_ROUNDING_TOLERANCE = 1e-6


class NoSpeechError(BweError):
    """A clip has too little speech to extract an embedding."""


class EmbeddingResult(NamedTuple):
    embedding: np.ndarray
    speech_seconds: float


class PreparedClip(NamedTuple):
    """The network input of one clip. Axis 0 of `frames` is time."""

    extractor: Extractor
    frames: np.ndarray
    speech_seconds: float

    def compute_embedding(self) -> EmbeddingResult:
        return self.build_result(self.extractor.vector(self.frames))

    def build_result(self, output: np.ndarray) -> EmbeddingResult:
        """Validate the network's `output`. Raise if it is zero or independent of the input."""
        embedding, probe = validate_embedding(output), self.extractor.probe_embedding
        tolerance = _ROUNDING_TOLERANCE * np.linalg.norm(embedding)
        if not tolerance or (
            embedding.shape == probe.shape and np.linalg.norm(embedding - probe) <= tolerance
        ):
            cause = "the same embedding as for noise" if tolerance else "only zeros"
            raise BweError(
                f"{self.extractor.path} outputs {cause}; "
                "export or train the model again, or select another output"
            )
        return EmbeddingResult(embedding, self.speech_seconds)


class BatchNetwork(NamedTuple):
    """A GPU network. `run` maps the `frames` of several clips to embeddings, (clips, dim)."""

    run: Callable[[Sequence[np.ndarray]], np.ndarray]
    supported_lengths: range
    """In frames. Clips of other lengths use `Extractor.vector`, which pads or chunks them."""
    frames_per_second: int = 100
    supports_padding: bool = False
    """Whether a batch may contain clips of different lengths."""


class Extractor(ABC):
    """Base class of extractors.

    A subclass sets `pattern`, loads its model file in `__init__`, and implements `prepare` and
    `vector`. Most inherit `prepare` from `WaveformExtractor`.
    """

    pattern: ClassVar[str] = ""
    """Glob pattern of this class's model file names, such as `*.onnx`."""
    version: ClassVar[int] = 1
    """Increment when a subclass's embeddings change, so that work dirs recompute them."""

    rate: int = WIDEBAND_RATE
    """Input sampling rate in Hz. Audio at any other rate is resampled."""
    all_frames: bool = False
    """Whether non-speech frames are passed to the network too."""
    is_synthetic: bool = False
    """Whether the model was trained on the demo's synthetic speakers."""
    assumptions: str = ""
    """A note on the settings that were assumed when loading the model, for the user to check."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __getstate__(self) -> dict[str, Any]:
        """Omit the GPU network, which the unpickling process rebuilds."""
        return {name: value for name, value in vars(self).items() if name != "batch_network"}

    @abstractmethod
    def prepare(self, audio: Audio) -> PreparedClip:
        """Select the speech and run the front end. Raise `NoSpeechError` if there is too little."""

    @abstractmethod
    def vector(self, frames: np.ndarray) -> np.ndarray:
        """Return the embedding, shaped (dim,), of the `frames` from `prepare`."""

    def embed(self, audio: Audio) -> EmbeddingResult:
        return self.prepare(audio).compute_embedding()

    def __call__(self, audio: Audio) -> np.ndarray:
        return self.embed(audio).embedding

    @cached_property
    def batch_network(self) -> BatchNetwork | None:
        """The network for GPU batches, or None if there is no GPU or the class cannot use one."""
        return self.build_batch_network() if has_gpu() else None

    def build_batch_network(self) -> BatchNetwork | None:
        """Return the network in PyTorch on the best available device, or None if unsupported."""
        return None

    def copy_without_vad(self) -> Self:
        """Return a shallow copy with `all_frames` set, which keeps non-speech frames."""
        extractor = object.__new__(type(self))  # `copy.copy` would call `__getstate__`.
        vars(extractor).update(vars(self), all_frames=True)
        return extractor

    @cached_property
    def dim(self) -> int:
        """The embedding dimension."""
        return len(self.probe_embedding)

    @cached_property
    def probe_embedding(self) -> np.ndarray:
        """The embedding of a fixed synthetic input, which no clip's embedding may equal."""
        probe = self.copy_without_vad().prepare(self.create_example_audio(seed=0xB3E))
        return validate_embedding(self.vector(probe.frames))

    def create_example_audio(self, seed: int = 0) -> Audio:
        """Return 2 s of white noise at `rate`, as a test input."""
        noise = np.random.default_rng(seed).normal(0, 0.05, 2 * self.rate)
        return Audio(noise.astype(np.float32), self.rate)

    @cached_property
    def identity(self) -> str:
        """A digest of the weights. Embeddings of different identities must not be compared."""
        return compute_file_digest(self.path)

    @classmethod
    def can_read(cls, path: Path) -> bool:
        """Return whether this class loads the model file `path`."""
        return bool(cls.pattern) and Path(path.name.lower()).match(cls.pattern)

    @classmethod
    def find_root_directory(cls, path: Path) -> Path | None:
        """Return the root directory of a multi-file model, or None for a single-file model."""
        return None

    def list_files(self) -> list[Path]:
        """Return the paths of the model's files."""
        return [self.path]

    def get_fingerprint_inputs(self) -> list[object]:
        """Return JSON-serialisable values that cover all inputs of `save`."""
        return [self.identity]

    def save(self, output_directory: Path) -> None:
        """Write a self-contained copy of the model into `output_directory`."""
        shutil.copyfile(self.path, output_directory / self.pattern.replace("*", "model"))


class WaveformExtractor(Extractor):
    """Removes non-speech from the waveform. `vector` receives float32 samples in ±1 at `rate`."""

    def compute_network_input(self, samples: np.ndarray) -> np.ndarray:
        """Return the input of `vector`. Override this to add a front end."""
        return samples

    def prepare(self, audio: Audio) -> PreparedClip:
        if audio.rate != self.rate:
            audio = audio.resample(self.rate).quantise()
        return self.prepare_speech(audio if self.all_frames else detect_speech(audio).concatenate())

    def prepare_speech(self, speech: Audio) -> PreparedClip:
        """Run the front end on all samples of `speech`, which must be sampled at `rate`."""
        speech_seconds = 0 if speech.is_silent else speech.duration_seconds
        if speech_seconds < MIN_SPEECH_SECONDS:
            raise NoSpeechError(
                f"has {speech_seconds:.2f} s of speech, and an embedding needs "
                f"{MIN_SPEECH_SECONDS} s; replace the clip, or remove it and its trials"
            )
        return PreparedClip(self, self.compute_network_input(speech.samples), speech_seconds)


def has_gpu() -> bool:
    """Return whether a GPU is usable. PyTorch is imported only if a GPU is visible."""
    if not list_visible_gpus():
        return False
    from bwe.training.device import select_device

    return select_device().type != "cpu"


def validate_embedding(output: object) -> np.ndarray:
    """Return `output` as a float32 array shaped (dim,). Raise unless it is finite and 1-D."""
    embedding = np.asarray(output, np.float32).squeeze()
    if embedding.ndim != 1:
        raise BweError(
            f"the extractor output has shape {np.shape(embedding)}; it must be one 1-D embedding"
        )
    if not np.isfinite(embedding).all():
        raise BweError("the embedding contains NaN or infinity; copy or train the model again")
    return embedding
