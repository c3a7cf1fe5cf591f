"""Copy a data dir, piping each wav.scp entry through an extender."""

import re
import shutil
from itertools import count
from pathlib import Path
from urllib.parse import quote

from bwe.audio import io as audio_io
from bwe.augment import Narrow
from bwe.data import DataDir
from bwe.data.datadir import back_up_files
from bwe.enhance import Enhance
from bwe.errors import BweError, add_error_context
from bwe.extend import Extender
from bwe.pipe.data_dirs import append_pipe_steps, apply_audio_channel, is_narrowband_data_dir
from bwe.pipe.entry import Pipe, run_pipes
from bwe.pipe.sources import require_readable_files
from bwe.util.progress import Progress, ignore_progress, track_progress

_TRIAL_FILES = ("trials", "model2utt")


def apply_to_data_dir(
    source: Path | str,
    target: Path | str,
    extender: Extender | None,
    narrow: Narrow | None = None,
    *,
    enhance: Enhance | None = None,
    write_audio: bool = False,
    audio_channel: int = 0,
    progress: Progress = ignore_progress,
) -> bool:
    """Write the data dir `target`, and return whether the extender's input is narrowband.

    Trial lists are copied. Features are not, since they were computed from the source audio. With
    `write_audio`, the pipes are run immediately, and wav.scp lists their output in `target`/wav.
    """
    source, target = Path(source), Path(target)
    if target.resolve().is_relative_to(source.resolve()):
        raise BweError(f"{target}: is the source dir, or inside it; specify a new directory")
    data = apply_audio_channel(DataDir.read(source), audio_channel)
    with add_error_context(source / "wav.scp"):
        if write_audio:
            require_readable_files({key: Pipe.parse(entry) for key, entry in data.wav.items()})
        is_narrowband = is_narrowband_data_dir(data)
    back_up_files(target, _TRIAL_FILES)
    for name in _TRIAL_FILES:
        if (source / name).exists():
            target.mkdir(parents=True, exist_ok=True)
            copy = shutil.copytree if (source / name).is_dir() else shutil.copyfile
            copy(source / name, target / name)
    output_data = append_pipe_steps(data, *(step for step in (narrow, enhance, extender) if step))
    if write_audio:
        with add_error_context(source / "wav.scp"):
            wav_paths = _write_recordings(output_data, target.absolute(), progress)
            output_data = output_data.replace_audio(wav_paths)
    output_data.write(target)
    return is_narrowband or narrow is not None


def format_wav_name(key: str) -> str:
    """Return a safe file name for recording id `key`, which may contain / or start with a dot."""
    return re.sub(r"^\.", "%2E", quote(key, safe="")) + ".wav"


def _write_recordings(data: DataDir, output_directory: Path, progress: Progress) -> dict[str, str]:
    """Write the recordings to a new directory, so that no earlier wav.scp's audio is replaced."""
    wav_directory = next(
        path for suffix in count() if not (path := output_directory / f"wav{suffix or ''}").exists()
    )
    keys, wav_paths = sorted(data.wav), {}
    pipes = ((key, Pipe.parse(data.wav[key])) for key in track_progress(keys, progress))
    try:
        for key, audio in run_pipes(pipes):
            wav_paths[key] = str(wav_directory / format_wav_name(key))
            audio_io.write_audio(Path(wav_paths[key]), audio)
    except BaseException:
        shutil.rmtree(wav_directory, ignore_errors=True)
        raise
    return wav_paths
