"""Extract embeddings from a data dir, a directory of audio or a file."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryFile

from bwe.audio import NARROWBAND_RATE, Audio
from bwe.data import write_table
from bwe.data.ark import ArkWriter
from bwe.embed.batching import embed_in_batches
from bwe.embed.extractor import Extractor, PreparedClip
from bwe.embed.formats.trained import TrainedExtractor
from bwe.errors import BweError
from bwe.jobs.threads import map_in_threads
from bwe.models.load import SystemLike, load_extractor
from bwe.models.space import SPACE_FILE, is_student, write_space_record
from bwe.pipe.data_dirs import is_mostly_narrowband
from bwe.pipe.entry import Pipe, run_pipes
from bwe.pipe.sources import (
    is_data_dir,
    list_sources,
    report_unreliable_clips,
    select_middle_second,
)
from bwe.pipe.transforms import Cut
from bwe.util.files import write_atomically
from bwe.util.progress import Progress, ignore_progress, track_progress

_ARK_FILE, _SCP_FILE = "xvector.ark", "xvector.scp"
_INCOMPLETE_DIRECTORY = "incomplete"


class _ClipReader:
    """Reads and prepares the clips at `source`. `errors` has a message for each unusable one."""

    def __init__(
        self, source: Path, pipes: dict[str, Pipe], extractor: Extractor, *, normalise_source: bool
    ) -> None:
        self._pipes, self._extractor, self._normalise_source = pipes, extractor, normalise_source
        self._prefix = f"{source / 'wav.scp'}: " if is_data_dir(source) else ""
        self.errors: dict[str, str] = {}

    def format_clip_name(self, key: str) -> str:
        source = self._pipes[key].source
        return f"{self._prefix}{key}: {source}" if self._prefix else source

    def format_errors(self) -> str:
        return "\n  ".join(self.errors[key] for key in sorted(self.errors))

    def read_clips(self, keys: Iterable[str]) -> Iterator[tuple[str, Audio]]:
        return run_pipes(
            ((key, self._pipes[key]) for key in keys),
            normalise_source=self._normalise_source,
            on_error=lambda key, error: self.errors.update({key: f"{self._prefix}{error}"}),
        )

    def prepare_clip(self, clip: tuple[str, Audio]) -> PreparedClip | None:
        key, audio = clip
        try:
            return self._extractor.prepare(audio)
        except BweError as error:
            self.errors[key] = f"{self.format_clip_name(key)}: {error}"
            return None

    def validate_clips(self) -> None:
        """Fill `errors` without running the network or any wav.scp command.

        A clip passes if the middle second of its source has speech. Others are prepared in full.
        """
        source_pipes = {
            key: replace(pipe, steps=tuple(takewhile(lambda s: isinstance(s, Cut), pipe.steps)))
            for key, pipe in self._pipes.items()
            if pipe.is_rereadable
        }

        def find_speech(clip: tuple[str, Audio]) -> str | None:
            with suppress(BweError):
                self._extractor.prepare(select_middle_second(clip[1]))
                return clip[0]
            return None

        clips = run_pipes(source_pipes.items(), on_error=lambda *_: None)
        valid_keys = set(map_in_threads(find_speech, clips))
        clips = self.read_clips(key for key in source_pipes if key not in valid_keys)
        for _ in map_in_threads(self.prepare_clip, clips):
            pass


def _check_wideband_match(
    extractor: Extractor, is_narrowband: bool, note: Callable[[str], None]
) -> bool:
    """Return whether both extractor and audio are wideband. Call `note` if only the former is."""
    if extractor.rate <= NARROWBAND_RATE or is_student(extractor):
        return False
    if not is_narrowband:
        return True
    # Bandwidth extension can degrade a third-party extractor.
    is_recipe_extractor = isinstance(extractor, TrainedExtractor)
    hint = "local/bwe_apply.py extends it" if is_recipe_extractor else "see `bwe adapt --help`"
    note(f"is narrowband and the extractor is not; {hint}")
    return False


def embed_data_dir(
    system: SystemLike,
    source: Path | str,
    out: Path | str,
    note: Callable[[str], None] = print,
    progress: Progress = ignore_progress,
    audio_channel: int = 0,
    *,
    all_frames: bool = False,
    skip_bad_clips: bool = False,
) -> None:
    """Write xvector.ark and xvector.scp to the directory `out`.

    `source` is a data dir, a directory of audio or a file. `all_frames` disables speech detection.
    Unreadable or speechless clips raise `BweError`, or with `skip_bad_clips` are passed to `note`.
    If one is detected only during extraction, the other embeddings are written to `out`/incomplete.
    """
    source, out = Path(source), Path(out)
    sources = sorted(list_sources(source, audio_channel), key=lambda clip: clip.pipe.source)
    pipes = {clip.key: clip.pipe for clip in sources}
    extractor = load_extractor(system, all_frames=all_frames)
    if extractor.assumptions:
        note(extractor.assumptions)
    reader = _ClipReader(source, pipes, extractor, normalise_source=not all_frames)

    def build_error(outcome: str) -> BweError:
        summary = f"{len(reader.errors)} of {len(pipes)} clips are unusable; {outcome}"
        return BweError(reader.format_errors() + (f"\n{summary}" if len(pipes) > 1 else ""))

    def emit_source_note(text: str) -> None:
        note(f"{source}: {text}")

    out.mkdir(parents=True, exist_ok=True)
    if not skip_bad_clips and len(pipes) > 1:
        reader.validate_clips()
        if reader.errors:
            raise build_error("fix them, or pass --skip-bad-clips")
    if extractor.batch_network:
        from bwe.training.device import format_device, select_device

        note(f"the network runs on {format_device(select_device())}")
    is_narrowband = is_mostly_narrowband(list(pipes), pipes.__getitem__, ignore_errors=True)
    clips = report_unreliable_clips(
        reader.read_clips(track_progress(list(pipes), progress)),
        emit_source_note,
        expect_wideband=_check_wideband_match(extractor, is_narrowband, emit_source_note),
    )
    results = embed_in_batches(
        reader.prepare_clip, ((clip[0], clip) for clip in clips), reader.format_clip_name
    )
    with TemporaryFile(dir=out) as temp_file:
        writer = ArkWriter(temp_file, out / _ARK_FILE)
        for key, result in results:
            writer.write(key, result.embedding)
        if not writer.index:
            raise build_error("nothing was written")
        is_incomplete = bool(reader.errors) and not skip_bad_clips
        directory = out / _INCOMPLETE_DIRECTORY if is_incomplete else out
        with write_atomically(directory / _ARK_FILE) as ark_path, ark_path.open("wb") as file:
            temp_file.seek(0)
            shutil.copyfileobj(temp_file, file)
            for stale_file in (_SCP_FILE, SPACE_FILE):
                (directory / stale_file).unlink(missing_ok=True)
    write_space_record(directory, extractor, is_narrowband=is_narrowband)
    ark_path = (directory / _ARK_FILE).absolute()
    index = {key: f"{ark_path}:{entry.rpartition(':')[2]}" for key, entry in writer.index.items()}
    write_table(directory / _SCP_FILE, index)
    if is_incomplete:
        raise build_error(f"the other embeddings are in {directory}")
    if reader.errors:
        note(f"skipped {len(reader.errors)} of {len(pipes)} clips:\n  {reader.format_errors()}")
