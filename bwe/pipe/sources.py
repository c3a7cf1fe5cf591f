"""The input clips of a command: a data dir, a directory of audio files or one file."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from bwe.audio import Audio
from bwe.audio.bandwidth import is_narrowband
from bwe.audio.io import list_audio_names
from bwe.data import DataDir, read_table
from bwe.errors import BweError, format_error
from bwe.jobs.threads import map_in_threads
from bwe.pipe.data_dirs import apply_audio_channel, build_utterance_pipe
from bwe.pipe.entry import Pipe
from bwe.pipe.reading import read_source

MIN_RELIABLE_SECONDS = 1
_MAX_REPORTED_KEYS = 5
_INVALID_KEY_CHARACTER = re.compile(r'[\s%,;"\ud800-\udfff]')


class ClipSource(NamedTuple):
    """One input clip. `key` is a valid Kaldi table key. `speaker` is empty if it is unknown."""

    key: str
    pipe: Pipe
    speaker: str
    session: str


def is_data_dir(path: Path) -> bool:
    return (path / "wav.scp").exists() or (path / "utt2spk").exists()


def list_sources(path: Path | str, audio_channel: int = 0) -> list[ClipSource]:
    """List the clips at `path`.

    In an audio directory the key is the relative path, optionally <speaker>/<session>/<clip>.
    """
    path = Path(path)
    if is_data_dir(path):
        data = apply_audio_channel(DataDir.read(path), audio_channel)
        sessions_path = path / "utt2session"
        sessions = read_table(sessions_path) if sessions_path.exists() else {}
        return [
            ClipSource(
                utt,
                build_utterance_pipe(data, utt),
                speaker,
                sessions.get(utt, data.get_recording_id(utt)),
            )
            for utt, speaker in sorted(data.utt2spk.items())
        ]
    directory = path.parent if path.is_file() else path
    names = [path.name] if path.is_file() else list_audio_names(path)
    if not names:
        raise BweError(
            f"{path}: contains no audio and no wav.scp; pass an audio directory or a data dir"
        )
    return [
        ClipSource(
            _INVALID_KEY_CHARACTER.sub(lambda match: quote(os.fsencode(match[0])), name),
            Pipe(str(directory / name), audio_channel=audio_channel),
            name.partition("/")[0] if "/" in name else "",
            "/".join(name.split("/")[:2]),
        )
        for name in names
    ]


def require_readable_files(pipes: Mapping[str, Pipe]) -> None:
    """Decode the source files of `pipes`, and raise one error that lists all unreadable ones."""

    def find_read_error(source: str) -> str:
        try:
            read_source(source)
        except (BweError, OSError) as error:
            return f"{keys_by_source[source]}: {format_error(error)}"
        return ""

    keys_by_source = {pipe.source: key for key, pipe in pipes.items() if pipe.is_rereadable}
    if messages := list(filter(None, map_in_threads(find_read_error, keys_by_source))):
        raise BweError("\n  ".join(messages))


def report_unreliable_clips(
    clips: Iterable[tuple[str, Audio]], note: Callable[[str], None], *, expect_wideband: bool
) -> Iterator[tuple[str, Audio]]:
    """Yield `clips` unchanged, then call `note` for those that are too short or narrowband."""
    short_keys, narrowband_keys, clip_count = [], [], 0
    for key, audio in clips:
        clip_count += 1
        if audio.duration_seconds < MIN_RELIABLE_SECONDS:
            short_keys.append(key)
        elif expect_wideband and _is_narrowband_clip(audio):
            narrowband_keys.append(key)
        yield key, audio
    short_cause = f"are shorter than {MIN_RELIABLE_SECONDS} s, which gives unreliable embeddings"
    narrowband_cause = "are narrowband among wideband ones, which reduces accuracy; see `bwe apply`"
    for keys, cause in (short_keys, short_cause), (narrowband_keys, narrowband_cause):
        if keys:
            ellipsis = ", ..." if len(keys) > _MAX_REPORTED_KEYS else ""
            note(
                f"{len(keys)} of {clip_count} clips "
                f"({', '.join(keys[:_MAX_REPORTED_KEYS])}{ellipsis}) {cause}"
            )


def _is_narrowband_clip(audio: Audio) -> bool:
    """Test the middle second first, which rules out most wideband clips at a lower cost."""
    return is_narrowband(select_middle_second(audio)) and is_narrowband(audio)


def select_middle_second(audio: Audio) -> Audio:
    start = max(len(audio.samples) - audio.rate, 0) // 2
    return Audio(audio.samples[start : start + audio.rate], audio.rate)
