"""An unpacked Kaldi x-vector model: final.raw, its sidecar files and its conf/ directory."""

from pathlib import Path
from typing import Any

from bwe.embed.extractor import BatchNetwork, has_gpu
from bwe.embed.formats.nnet3 import Nnet3
from bwe.embed.formats.nnet3_xvector import from_nnet3, to_nnet3
from bwe.embed.frame_extractor import FrameExtractor, FrontEnd, TorchLayers
from bwe.embed.networks.xvector import MAX_CHUNK_FRAMES, MIN_CHUNK_FRAMES, XVector
from bwe.errors import BweError, add_error_context
from bwe.features import EnergyVad, Mfcc, Normaliser
from bwe.util.files import compute_file_digest, read_numbered_lines, read_text, write_lines
from bwe.util.options import build_settings, format_option_name, read_options, to_args

NETWORK_FILE = "final.raw"
_CONF_SEARCH_DEPTH = 3  # Parents of final.raw, as in <model>/exp/<network>/final.raw.
# Options of compute-mfcc-feats for which `Mfcc` implements only these values.
_FIXED_MFCC_OPTIONS = {
    "energy_floor": "0",
    "raw_energy": "true",
    "remove_dc_offset": "true",
    "htk_compat": "false",
    "round_to_power_of_two": "true",
    "subtract_mean": "false",
    "vtln_warp": "1",
}
_SIDECAR_FILES = ("extract.config", "min_chunk_size", "max_chunk_size")
_LOSS_STRIDE = 6
_IGNORED_OPTIONS = ("allow_downsample", "allow_upsample", "vtln_low", "vtln_high", "min_duration")


def find_conf_dir(network_path: Path) -> Path:
    """Return the nearest conf/ with mfcc.conf and vad.conf in the parents of `network_path`."""
    for directory in network_path.absolute().parents[:_CONF_SEARCH_DEPTH]:
        if all((directory / "conf" / name).is_file() for name in ("mfcc.conf", "vad.conf")):
            return directory / "conf"
    raise BweError(
        f"{network_path}: has no conf/mfcc.conf and conf/vad.conf in its directory or the two "
        "parent directories; copy them from the recipe that trained it"
    )


def read_front_end(network_path: Path) -> FrontEnd:
    conf_dir = find_conf_dir(network_path)
    options = read_options(conf_dir / "mfcc.conf")
    for name, supported_value in _FIXED_MFCC_OPTIONS.items():
        option = options.pop(name, None)
        if option and option.text.lower().removesuffix(".0") != supported_value:
            raise BweError(
                f"{option.location}: only {format_option_name(name)}={supported_value} is supported"
            )
    normalise_paths = [path] if (path := conf_dir / "normalise.conf").exists() else []
    options = {name: option for name, option in options.items() if name not in _IGNORED_OPTIONS}
    return FrontEnd(
        build_settings(Mfcc, options),
        build_settings(EnergyVad, read_options(conf_dir / "vad.conf")),
        build_settings(Normaliser, read_options(*normalise_paths)),
    )


def _read_chunk_size(path: Path, default: int) -> int:
    text = read_text(path).strip() if path.exists() else str(default)
    if not (text.isdecimal() and len(text) < 7 and int(text) > 0):
        raise BweError(
            f"{path}:1: cannot read {text[:20]!r}; write a frame count, such as {default}"
        )
    return int(text)


def _read_model(network_path: Path) -> tuple[FrontEnd, XVector]:
    """Read a final.raw, with the node overrides of extract.config applied."""
    front_end, nnet3 = read_front_end(network_path), Nnet3.read(network_path)
    if (config_path := network_path.with_name("extract.config")).exists():
        nnet3.nodes.extend(
            line for _, line in read_numbered_lines(config_path) if not line.startswith("#")
        )
    min_chunk = _read_chunk_size(network_path.with_name("min_chunk_size"), MIN_CHUNK_FRAMES)
    max_chunk = _read_chunk_size(network_path.with_name("max_chunk_size"), MAX_CHUNK_FRAMES)
    with add_error_context(network_path):
        xvector = from_nnet3(nnet3, min_chunk, max_chunk)
    if xvector.input_dim != front_end.dim:
        raise BweError(
            f"{network_path}: takes {xvector.input_dim} features, and "
            f"{find_conf_dir(network_path)} specifies {front_end.dim}; "
            "use the conf/ that it was trained with"
        )
    return front_end, xvector


def write_kaldi_model(output_directory: Path, front_end: FrontEnd, network: XVector) -> None:
    """Write the files that Kaldi's extraction needs."""
    nnet3 = to_nnet3(network)
    write_lines(output_directory / "extract.config", nnet3.nodes[-1:])
    write_lines(output_directory / "min_chunk_size", [str(network.min_chunk)])
    write_lines(output_directory / "max_chunk_size", [str(network.max_chunk)])
    write_lines(output_directory / "conf/mfcc.conf", to_args(front_end.features))
    write_lines(output_directory / "conf/vad.conf", to_args(front_end.vad))
    write_lines(output_directory / "conf/normalise.conf", to_args(front_end.normaliser))
    nnet3.write(output_directory / NETWORK_FILE)


class XVectorExtractor(FrameExtractor):
    """An x-vector TDNN trained by Kaldi or the recipe. `export` writes it in Kaldi's format."""

    network: XVector

    @staticmethod
    def to_best_device(network: XVector) -> XVector:
        if not has_gpu():
            return network
        from bwe.embed.networks.tdnn import TorchXVector

        return TorchXVector.from_xvector(network)

    def build_batch_network(self) -> BatchNetwork:
        from bwe.embed.networks.tdnn import TorchXVector

        network = TorchXVector.from_xvector(self.network)
        supported_lengths = range(network.min_chunk, network.max_chunk + 1)
        return BatchNetwork(network.embed_batch, supported_lengths, supports_padding=True)

    def build_torch_layers(self) -> tuple[TorchLayers, TorchLayers]:
        from bwe.embed.networks.tdnn import TorchXVector

        tdnn = TorchXVector.from_xvector(self.network)
        return lambda features: tdnn.compute_frame_outputs(features, _LOSS_STRIDE), tdnn.pool

    def to_onnx(self) -> Any:
        from bwe.embed.formats.xvector_onnx import to_onnx

        return to_onnx(self.network)

    def export(self, output_directory: Path) -> None:
        write_kaldi_model(output_directory, self.front_end, self.network)


class KaldiExtractor(XVectorExtractor):
    pattern = NETWORK_FILE

    def __init__(self, path: Path) -> None:
        front_end, network = _read_model(path)
        super().__init__(path, front_end, self.to_best_device(network))

    @classmethod
    def can_read(cls, path: Path) -> bool:
        """Accept any nnet3 file by suffix. A directory search finds only `NETWORK_FILE`."""
        return path.suffix in (".raw", ".mdl")

    @classmethod
    def find_root_directory(cls, path: Path) -> Path:
        return find_conf_dir(path).parent

    def _list_candidate_paths(self) -> list[Path]:
        conf_paths = sorted(find_conf_dir(self.path).glob("*.conf"))
        return [self.path, *map(self.path.with_name, _SIDECAR_FILES), *conf_paths]

    def list_files(self) -> list[Path]:
        return [path for path in self._list_candidate_paths() if path.exists()]

    def get_fingerprint_inputs(self) -> list[object]:
        return [
            path.exists() and compute_file_digest(path) for path in self._list_candidate_paths()
        ]

    def save(self, output_directory: Path) -> None:
        self.export(output_directory)
