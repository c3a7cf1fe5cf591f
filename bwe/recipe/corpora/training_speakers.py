"""An extractor's training speakers, recorded so that other studies exclude them from trials."""

from collections.abc import Iterable
from pathlib import Path

from bwe.models.work_dir import SETTINGS_FILE
from bwe.util.files import read_numbered_lines, write_lines

SPEAKERS_FILE = "training_speakers.txt"
_TRAIN_SPK2UTT = "data/train/spk2utt"


def _read_keys(path: Path) -> set[str]:
    lines = read_numbered_lines(path) if path.is_file() else ()
    return {line.split(None, 1)[0] for _, line in lines}


def read_training_speakers(model_path: Path) -> set[str]:
    """Return the speakers in `SPEAKERS_FILE` next to `model_path`.

    If the model is in a work dir, the speakers of that work dir's train split are included.
    """
    speakers = _read_keys(model_path.with_name(SPEAKERS_FILE))
    exp_directory = model_path.resolve().parent.parent
    if exp_directory.name == "exp" and exp_directory.with_name(SETTINGS_FILE).is_file():
        speakers |= _read_keys(exp_directory.parent / _TRAIN_SPK2UTT)
    return speakers


def write_speakers(output_directory: Path, speakers: Iterable[str]) -> None:
    if sorted_speakers := sorted(speakers):
        write_lines(output_directory / SPEAKERS_FILE, sorted_speakers)


def write_train_speakers(output_directory: Path, work_dir: Path) -> None:
    """Write the speakers of the train split of `work_dir` to a model's `output_directory`."""
    write_speakers(output_directory, _read_keys(work_dir / _TRAIN_SPK2UTT))
