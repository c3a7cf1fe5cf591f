"""The registry of extractor classes, and the choice of a class for a model file."""

from pathlib import Path
from pkgutil import resolve_name

from bwe.embed.extractor import Extractor
from bwe.embed.formats.trained import TrainedExtractor
from bwe.errors import BweError

KINDS = {
    "tdnn": "bwe.embed.formats.trained:TdnnExtractor",
    "ivector": "bwe.embed.formats.trained:IVectorExtractor",
    "resnet34": "bwe.embed.formats.trained:ResnetExtractor",
    "se-res2net": "bwe.embed.formats.trained:SeRes2NetExtractor",
    "kaldi": "bwe.embed.formats.kaldi_model:KaldiExtractor",
    "onnx-export": "bwe.embed.formats.onnx_model:ExportedExtractor",
    "onnx": "bwe.embed.formats.onnx_model:OnnxExtractor",
}
"""Import paths by extractor type. The first class whose `can_read` accepts a file loads it."""
DEFAULT_EXTRACTOR_TYPE = "tdnn"
PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".nemo", ".pkl")
CHECKPOINT_EXPORT_HINT = (
    "which bwe never loads, since a pickle can run code; export it as ONNX, "
    "as docs/how-to.md shows under 'Export a checkpoint'"
)


def get_extractor_classes() -> dict[str, type[Extractor]]:
    return {name: resolve_name(import_path) for name, import_path in KINDS.items()}


def get_trainable_extractor_classes() -> dict[str, type[TrainedExtractor]]:
    """Return the classes that the recipe can train, by extractor type."""
    classes = get_extractor_classes()
    return {name: cls for name, cls in classes.items() if issubclass(cls, TrainedExtractor)}


def list_model_patterns() -> list[str]:
    """Return the distinct glob patterns of model file names."""
    return list(dict.fromkeys(cls.pattern for cls in get_extractor_classes().values()))


def find_extractor_class(path: Path) -> type[Extractor]:
    """Return the first registered class that can read the model file `path`."""
    for extractor_class in get_extractor_classes().values():
        if extractor_class.can_read(path):
            return extractor_class
    if path.suffix.lower() in PICKLE_SUFFIXES:
        raise BweError(f"{path}: is a PyTorch checkpoint, {CHECKPOINT_EXPORT_HINT}")
    raise BweError(
        f"{path}: is not an extractor; pass a file matching {', '.join(list_model_patterns())}"
    )


def read_extractor(path: Path) -> Extractor:
    """Load a model file of any registered extractor type."""
    return find_extractor_class(path)(path)
