"""Applying a transform to files, directories and pipes."""

import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from bwe.audio import Audio, Transform, decode_audio, read_audio_channels, write_audio
from bwe.audio.audio_channels import align_audio_channels, select_audio_channel
from bwe.audio.bandwidth import is_narrowband
from bwe.audio.io import (
    get_output_container,
    read_software_tag,
    remove_audio_suffix,
    require_audio_names,
    write_wav_stream,
)
from bwe.errors import BweError, add_error_context, emit_warning
from bwe.extend.base import Extender
from bwe.util.files import require_not_input
from bwe.util.progress import Progress, ignore_progress, track_progress

_STDIN_NAME = "standard input"
_LOSSLESS_SUFFIXES = (".wav", ".flac")
type Note = Callable[[str], None]


def extend_path(
    extender: Transform,
    source: Path | str,
    target: Path | str,
    note: Note = emit_warning,
    progress: Progress = ignore_progress,
    audio_channel: int = 0,
    *,
    force: bool = False,
) -> None:
    """Extend or enhance the file or directory `source` into `target`. `-` is stdin or stdout.

    Audio channels are processed separately, and all are written unless `audio_channel` selects one.
    Without `force`, a file is overwritten only if its metadata tag marks it as earlier output.
    """
    command = "extend" if isinstance(extender, Extender) else type(extender).__name__.lower()
    tag = f"bwe {command}"

    def transform_file(path: Path | None) -> list[Audio]:
        name = str(path or _STDIN_NAME)
        if path:
            audio_channels = read_audio_channels(path)
        else:
            audio_channels = decode_audio(sys.stdin.buffer, name, is_piped=True)
        if audio_channel:
            audio_channels = [select_audio_channel(audio_channels, name, audio_channel)]
        if isinstance(extender, Extender) and not all(map(is_narrowband, audio_channels)):
            note(f"{name}: has a high band already, so it is only resampled")
        elif all(audio.is_silent for audio in audio_channels):
            note(f"{name}: is silent")
        with add_error_context(name):
            return align_audio_channels([extender(audio) for audio in audio_channels])

    path = None if source == "-" else Path(source)
    if path and path.is_dir():
        input_paths = _map_output_names(path, target)
        if not force:
            for name in input_paths:
                _require_replaceable(target / name, tag)
        replaced_count = sum((target / name).exists() for name in input_paths)
        Path(target).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".extending.", dir=target) as temp_directory:
            for name in track_progress(list(input_paths), progress):
                write_audio(temp_directory / name, *transform_file(input_paths[name]), tag=tag)
            for name in input_paths:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (temp_directory / name).replace(target / name)
        if replaced_count and not force:
            note(f"{target}: replaced {replaced_count} output file(s) of an earlier run")
    elif target == "-":
        write_wav_stream(sys.stdout.buffer, *transform_file(path))
    else:
        output_path = Path(target)
        if output_path.is_dir() or os.fspath(target).endswith("/"):
            output_path /= _to_lossless_name(Path(path.name)) if path else "stdin.wav"
        get_output_container(output_path)
        require_not_input(output_path, [path or Path("/dev/stdin")])
        if not force:
            _require_replaceable(output_path, tag, path)
        is_replaced = output_path.is_file() and output_path.stat().st_size
        write_audio(output_path, *transform_file(path), tag=tag)
        if is_replaced and not force:
            note(f"{output_path}: replaced the output of an earlier run")


def _require_replaceable(output_path: Path, tag: str, input_path: Path | None = None) -> None:
    """Reject overwriting a recording, as when a shell expands calls/*.wav to IN and OUT."""
    if not output_path.is_file() or not output_path.stat().st_size:
        return
    hint = "name a new output, pass a directory for several files, or add --force to replace it"
    existing_tag = read_software_tag(output_path)
    if existing_tag != tag and {existing_tag, tag} != {"bwe extend", "bwe enhance"}:
        raise BweError(f"{output_path}: exists, and `{tag}` did not write it; {hint}")
    if input_path and input_path.is_file() and read_software_tag(input_path) == existing_tag:
        raise BweError(
            f"{output_path}: exists, and like {input_path} is an output of `{existing_tag}`; {hint}"
        )


def _to_lossless_name(name: Path) -> Path:
    is_lossless = name.suffix.lower() in _LOSSLESS_SUFFIXES
    return name if is_lossless else _append_wav_suffix(remove_audio_suffix(name))


def _append_wav_suffix(name: Path) -> Path:
    return name.with_name(f"{name.name}.wav")


def _map_output_names(input_directory: Path, target: Path | str) -> dict[Path, Path]:
    """Return the input paths, keyed by relative output name. No output may overwrite an input.

    Phone systems store one message in several formats. If names collide, a.gsm becomes a.gsm.wav.
    """
    if target == "-":
        raise BweError(
            f"{input_directory}: is a directory, which cannot be written to a pipe; "
            "name an output directory"
        )
    output_directory = Path(target).resolve()
    if output_directory.is_relative_to(input_directory.resolve()):
        raise BweError(
            f"{target}: is the input directory, or inside it; name a directory outside it"
        )
    default_names = {
        Path(name): _to_lossless_name(Path(name)) for name in require_audio_names(input_directory)
    }
    name_counts = Counter(default_names.values())
    resolved_inputs = {(input_directory / name).resolve() for name in default_names}
    input_paths: dict[Path, Path] = {}
    for relative_path, default_name in default_names.items():
        path = input_directory / relative_path
        has_collision = name_counts[default_name] > 1 and relative_path != default_name
        name = _append_wav_suffix(relative_path) if has_collision else default_name
        if input_paths.setdefault(name, path) != path:
            raise BweError(
                f"{path}: would be written to {name}, as would {input_paths[name]}; rename one"
            )
        if (output_directory / name).resolve() in resolved_inputs:
            raise BweError(
                f"{output_directory / name}: is one of the inputs; name another output directory"
            )
    return input_paths
