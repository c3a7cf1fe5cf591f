"""An ONNX extractor converted to PyTorch, for backpropagation and GPU batches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bwe.audio import Audio
from bwe.audio.signal import FULL_SCALE
from bwe.embed.formats.onnx_settings import STD_EPSILON, OnnxSettings
from bwe.embed.frame_extractor import FrontEnd
from bwe.features import nemo
from bwe.features.differentiable import (
    compute_chunk_features,
    compute_power_spectra,
    compute_spectra_and_energies,
    split_frames,
)
from bwe.features.mfcc import EPSILON
from bwe.features.normalise import FeatureArray
from bwe.graphs.runtime import OnnxGraph
from bwe.graphs.torch_module import OnnxModule, TorchConversionError
from bwe.training.device import select_device

_HIDDEN_LAYER_COUNT = 4


class ConvertibleExtractor(Protocol):
    """The members of an ONNX extractor that `TorchGraph` uses."""

    path: Path
    output_name: str

    @property
    def graph(self) -> OnnxGraph: ...
    @property
    def input_settings(self) -> OnnxSettings | FrontEnd: ...
    def create_example_audio(self) -> Audio: ...
    def compute_network_input(self, samples: np.ndarray) -> np.ndarray: ...
    def build_feed(self, batch: FeatureArray) -> dict[str, FeatureArray]: ...


class TorchGraph:
    """The graph of `extractor` as a PyTorch module.

    The constructor raises `TorchConversionError` if its output differs from ONNX Runtime's.
    """

    def __init__(self, extractor: ConvertibleExtractor) -> None:
        self.extractor, self.device = extractor, select_device()
        self.module = OnnxModule(extractor.path, extractor.output_name).to(self.device)
        self.hidden_layer_names = self.module.activation_names
        """Activations returned by `__call__`; reduced below to the widest of each depth group."""
        layer_outputs = dict(
            zip(self.hidden_layer_names, self._verify_against_runtime(), strict=True)
        )
        widths = {name: layer.shape[1] for name, layer in layer_outputs.items() if layer.ndim > 2}
        groups = (group.tolist() for group in np.array_split(list(widths), _HIDDEN_LAYER_COUNT))
        self.hidden_layer_names = [
            max(reversed(group), key=widths.__getitem__) for group in groups if group
        ]

    def __call__(self, batch: Tensor, module: OnnxModule | None = None) -> list[Tensor]:
        """Return the embeddings of `batch`, (clips, dim), then the `hidden_layer_names` outputs."""
        input_specs = {spec.name: spec for spec in self.extractor.graph.inputs}
        feed = {
            name: torch.as_tensor(x, dtype=torch.float32 if input_specs[name].is_float else None)
            for name, x in self.extractor.build_feed(batch).items()
        }
        device_feed = {name: x.to(self.device) for name, x in feed.items()}
        embeddings, *hidden_outputs = (module or self.module)(device_feed, self.hidden_layer_names)
        return [embeddings.float().reshape(len(batch), -1), *hidden_outputs]

    @torch.inference_mode()
    def embed_batch(self, clips: Sequence[np.ndarray]) -> np.ndarray:
        """Return the embeddings, (clips, dim), of equal-length network inputs."""
        return self(torch.from_numpy(np.stack(clips)))[0].cpu().numpy()

    def _verify_against_runtime(self) -> list[Tensor]:
        """Compare an example's embedding with ONNX Runtime's, and return the hidden outputs."""
        extractor = self.extractor
        frames = extractor.compute_network_input(extractor.create_example_audio().samples)
        feed = extractor.build_feed(frames[None])
        expected = extractor.graph.run([extractor.output_name], feed)[0].ravel()
        try:
            with torch.no_grad():
                embeddings, *hidden_outputs = self(torch.tensor(np.stack([frames, frames])))
            error_norm = np.linalg.norm(embeddings.cpu().numpy() - expected)
        except (RuntimeError, TypeError, ValueError, LookupError) as cause:
            raise TorchConversionError(
                f"{extractor.path}: does not run on batches in PyTorch ({cause})"
            ) from None
        if not (relative_error := error_norm / np.linalg.norm(expected)) < 0.01:
            raise TorchConversionError(
                f"{extractor.path}: embeddings differ between PyTorch and ONNX Runtime "
                f"(relative error {relative_error:.2g})"
            )
        return hidden_outputs

    def compute_network_input(self, waveforms: Tensor) -> Tensor:
        """Run the front end differentiably on (clips, samples) at the extractor's `rate`."""
        settings = self.extractor.input_settings
        if isinstance(settings, FrontEnd):
            spectra, energies = compute_spectra_and_energies(settings.features, waveforms)
            return compute_chunk_features(settings.features, settings.normaliser, spectra, energies)
        x, fbank = waveforms * settings.sample_scale, settings.fbank
        if settings.front_end == "nemo":
            x = x - fbank.preemphasis_coefficient * functional.pad(x, (1, -1))
            half_frame = fbank.frame_size // 2
            x = functional.pad(x, (fbank.frame_size - half_frame, half_frame), "reflect")
            frames = split_frames(x, fbank.frame_size, fbank.hop) * x.new_tensor(fbank.window)
            mel_weights = x.new_tensor(nemo.compute_slaney_weights(fbank))
            spectra = compute_power_spectra(frames, fbank.fft_size)
            x = (spectra @ mel_weights + nemo.LOG_OFFSET).log()
        elif settings.front_end != "waveform":
            spectra, _ = compute_spectra_and_energies(fbank, x / FULL_SCALE)
            x = (spectra @ x.new_tensor(fbank.mel_weights)).clamp(min=EPSILON).log()
        if settings.normalise != "none":
            x = x - x.mean(1, keepdim=True)
        if settings.normalise == "mean-variance":
            x = x / (x.std(1, keepdim=True) + STD_EPSILON)
        return x
