"""The systems of a study, and the names of their directories."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bwe.embed.formats.trained import TrainedExtractor
from bwe.embed.kinds import get_trainable_extractor_classes
from bwe.models.work_dir import format_system_name
from bwe.pipe.views import ORIGINAL_VIEW, View

PRETRAINED = "own"
"""The name of any pretrained extractor within a work dir."""


def get_data_name(split: str, view: View) -> str:
    """Return the name of the data dir, under data/, for `view` of `split`."""
    return f"{split}_{view.name}" if view.is_processed else split


@dataclass(frozen=True)
class System:
    """An extractor with its back end, and the view of the data that it is trained on."""

    system_type: str
    """For example `wide`, `narrow` (Down), `mixed` or `student`."""
    extractor: str
    view: View = ORIGINAL_VIEW
    wideband_fraction: float = 0
    """The fraction of training clips that bypass `view` and stay wideband."""
    uses_augmentation: bool = True
    """Whether the training data includes the corrupted copies."""

    @property
    def name(self) -> str:
        return format_system_name(self.system_type, self.extractor)

    @property
    def directory(self) -> str:
        return f"exp/{self.name}"

    @property
    def train_data(self) -> str:
        return get_data_name("train_aug", self.view)

    @property
    def trained_extractor_class(self) -> type[TrainedExtractor] | None:
        """The class of the extractor that the recipe trains, or None if it is pretrained."""
        return get_trainable_extractor_classes().get(self.extractor)


def get_embeddings_directory(system: System, data_name: str) -> str:
    """Return the directory of a system's embeddings of a data dir, also used as the task name."""
    return f"{system.directory}/xvectors_{data_name}"


class PretrainedPaths(NamedTuple):
    """A pretrained extractor: the specified path (`given`), and its model file and back end."""

    given: Path
    model: Path
    backend: Path | None
