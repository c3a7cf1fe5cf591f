"""The extractor types that the recipe trains, and their model files."""

import shutil
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bwe.embed.extractor import BatchNetwork
from bwe.embed.formats.kaldi_model import XVectorExtractor
from bwe.embed.frame_extractor import FrameExtractor, FrontEnd, Network, TorchLayers
from bwe.embed.networks.ivector import IVector
from bwe.embed.networks.xvector import MAX_CHUNK_FRAMES, XVector
from bwe.embed.settings import ResnetSettings
from bwe.features import Fbank, Mfcc, Normaliser
from bwe.training.weights import load_weights, read_model_type, save_weights, translate_load_errors
from bwe.util.options import from_args, to_args

MODEL_FILE = "model.safetensors"
type Arrays = Mapping[str, np.ndarray]


class ConfFiles(NamedTuple):
    """The stems of the files in conf/ that configure the training of an extractor type."""

    settings: str
    features: str = "mfcc"
    features_8k: str = "mfcc_8k"
    normaliser: str = "normalise"


class TrainedExtractor(FrameExtractor):
    """An extractor whose file stores the weights, the front end and all training settings."""

    pattern = "*.safetensors"
    extractor_type: ClassVar[str]
    conf_files: ClassVar[ConfFiles]
    feature_class: ClassVar[type[Mfcc]] = Mfcc
    is_neural: ClassVar[bool] = True
    """Whether the shared training loop trains it. Otherwise it has dedicated recipe steps."""

    def __init__(self, path: Path) -> None:
        arrays, metadata = load_weights(path, self.extractor_type)
        with translate_load_errors(path):
            front_end = FrontEnd.from_json(metadata, self.feature_class, path)
            network = self.build_network(arrays, front_end, metadata, path)
        FrameExtractor.__init__(self, path, front_end, network)
        self.is_synthetic = metadata.get("synthetic", False)

    @classmethod
    @abstractmethod
    def build_network(
        cls, arrays: Arrays, front_end: FrontEnd, metadata: Any, path: Path
    ) -> Network:
        """Build the network from the stored weights `arrays`."""

    @classmethod
    def resolve_normaliser(cls, configured: Normaliser, settings: Any) -> Normaliser:
        """Return the normaliser for training, derived from the conf file's `configured` one."""
        return configured

    @classmethod
    def can_read(cls, path: Path) -> bool:
        return super().can_read(path) and read_model_type(path) == cls.extractor_type

    @classmethod
    def write(
        cls, path: Path, front_end: FrontEnd, settings: object, arrays: Arrays, is_synthetic: bool
    ) -> None:
        metadata = {"settings": to_args(settings), "synthetic": is_synthetic}
        save_weights(path, cls.extractor_type, arrays, front_end.to_json() | metadata)

    def save(self, output_directory: Path) -> None:
        shutil.copyfile(self.path, output_directory / MODEL_FILE)


class TdnnExtractor(TrainedExtractor, XVectorExtractor):
    extractor_type, conf_files = "tdnn", ConfFiles("tdnn")

    @classmethod
    def build_network(
        cls, arrays: Arrays, front_end: FrontEnd, metadata: Any, path: Path
    ) -> Network:
        return cls.to_best_device(XVector.from_state(arrays))

    def save(self, output_directory: Path) -> None:
        super().save(output_directory)
        self.export(output_directory)  # For --engine kaldi.


class IVectorExtractor(TrainedExtractor):
    extractor_type, conf_files = "ivector", ConfFiles("ivector")
    is_neural = False

    @classmethod
    def build_network(
        cls, arrays: Arrays, front_end: FrontEnd, metadata: Any, path: Path
    ) -> Network:
        return IVector.from_state(arrays, 1 + front_end.normaliser.delta_order)

    @classmethod
    def resolve_normaliser(cls, configured: Normaliser, settings: Any) -> Normaliser:
        return replace(configured, delta_order=settings.delta_order)


class ResnetExtractor(TrainedExtractor):
    extractor_type = "resnet34"
    conf_files = ConfFiles("resnet34", "fbank", "fbank_8k", "normalise_fbank")
    feature_class = Fbank
    network: Any

    @classmethod
    def build_network(
        cls, arrays: Arrays, front_end: FrontEnd, metadata: Any, path: Path
    ) -> Network:
        from bwe.embed.networks.resnet import FrozenResnet, Resnet
        from bwe.training.device import select_device
        from bwe.training.loop import load_arrays

        settings = from_args(ResnetSettings, metadata["settings"], str(path))
        module = Resnet(cls.extractor_type, front_end.dim - 1, settings)
        load_arrays(module, dict(arrays))
        return FrozenResnet(module.to(select_device()))

    @classmethod
    def resolve_normaliser(cls, configured: Normaliser, settings: Any) -> Normaliser:
        return replace(configured, delta_order=0)

    def build_batch_network(self) -> BatchNetwork:
        return BatchNetwork(self.network.embed_batch, range(MAX_CHUNK_FRAMES + 1))

    def build_torch_layers(self) -> tuple[TorchLayers, TorchLayers]:
        module = self.network.module
        return lambda features: module.compute_frame_outputs(features[..., 1:]), module.pool

    def to_onnx(self) -> Any:
        from bwe.embed.formats.resnet_onnx import convert_resnet_to_onnx

        return convert_resnet_to_onnx(self.network.module, self.front_end.dim - 1)

    def export(self, output_directory: Path) -> None:
        self.write_onnx(output_directory / "model.onnx")


class SeRes2NetExtractor(ResnetExtractor):
    extractor_type = "se-res2net"
    conf_files = ResnetExtractor.conf_files._replace(settings="se_res2net")
