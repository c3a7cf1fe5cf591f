"""Start of stage 0: decode each new clip and noise once, to report all unusable ones."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from bwe.audio import WIDEBAND_RATE
from bwe.augment import Resample
from bwe.augment.transforms import load_noise
from bwe.errors import BweError, format_error
from bwe.pipe.entry import Pipe, run_pipes
from bwe.recipe.corpora.speechless import is_speechless
from bwe.recipe.engine.step import ShardedStep
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.migration import migrate_cache_records
from bwe.recipe.stages.listing import (
    CACHE_DIRECTORY,
    CLIP,
    NOISE,
    CorpusListing,
    get_corpus_listing,
)
from bwe.recipe.stages.prepare import BAD_CLIPS_LOG
from bwe.util.files import compute_digest, write_lines
from bwe.util.progress import Progress, track_progress


class ScreenCorpus(ShardedStep[None]):
    """Failed entries are screened again on each run, since the cause may be outside the file."""

    validates_input = True
    publishes_outputs = False

    def list_tasks(self) -> list[Task[None]]:
        """Return no tasks: the jobs need none, and so avoid listing the corpus."""
        return []

    def list_stale_tasks(self) -> list[Task[None]]:
        listing = self._listing
        try:
            checksums = listing.entry_checksums
        finally:
            listing.checksums.save()  # Also after Ctrl-C, since a large corpus is slow to read.
        migrate_cache_records(self.study)
        pending = [
            (entry_type, entry, checksums[entry]) for entry_type, entry in self._pending_entries
        ]
        settings = [listing.screening_results.criteria, compute_digest(pending)]
        return [Task("screen", CACHE_DIRECTORY, None, settings)] if pending else []

    @cached_property
    def _listing(self) -> CorpusListing:
        return get_corpus_listing(self.study)

    @cached_property
    def _pending_entries(self) -> list[tuple[str, str]]:
        """The (entry type, entry) pairs to decode. The demo's synthetic corpus is not screened."""
        entries = () if self.study.is_synthetic else self._listing.iterate_unverified_entries()
        return list(dict.fromkeys((entry_type, entry) for _, entry_type, entry in entries))

    def get_job_count(self, tasks: list[Task[None]], nj: int) -> int:
        return min(nj, len(self._pending_entries))

    def iterate_units(self, tasks: list[Task[None]]) -> Iterable[tuple[str, list[Any]]]:
        return (
            (Pipe.parse(entry).source, [entry_type, entry])
            for entry_type, entry in self._pending_entries
        )

    def process_units(
        self, tasks: list[Task[None]], units: list[Any], job_index: int, progress: Progress
    ) -> None:
        clip_entries = [entry for entry_type, entry in units if entry_type == CLIP]
        failures = dict(self._find_bad_clips(track_progress(clip_entries, progress)))
        for file in (entry for entry_type, entry in units if entry_type == NOISE):
            try:
                load_noise(file, WIDEBAND_RATE)
            except (BweError, OSError) as error:
                failures[file] = format_error(error)
        write_lines(self.state_directory / f"failed.{job_index}", [json.dumps(failures)])

    def _find_bad_clips(self, entries: Iterator[str]) -> Iterator[tuple[str, str]]:
        """Yield (entry, reason) per unusable clip. A recording is decoded once for its segments."""
        current_entry = deque[str](maxlen=1)

        def generate_pipes() -> Iterator[tuple[str, Pipe]]:
            for entry in entries:
                current_entry.append(entry)
                pipe = Pipe.parse(entry).set_default_audio_channel(self.conf.recipe.audio_channel)
                yield entry, pipe.append_steps(Resample(WIDEBAND_RATE))

        while True:
            try:
                for entry, audio in run_pipes(generate_pipes()):
                    if is_speechless(audio, self.conf.mfcc, self.conf.vad):
                        yield entry, f"{Pipe.parse(entry).source}: contains no speech"
                return
            except BweError as error:
                yield current_entry[0], str(error).removeprefix(f"{current_entry[0]}: ")

    def merge_outputs(self, task: Task[None], job_count: int) -> None:
        listing, failures = self._listing, dict[str, str]()
        for job_index in range(1, job_count + 1):
            failures |= json.loads((self.state_directory / f"failed.{job_index}").read_bytes())
        screening_results = listing.screening_results
        screening_results.failed = {
            entry: " ".join(reason.splitlines()) for entry, reason in failures.items()
        }
        screening_results.passed += [
            listing.format_screening_key(*pending)
            for pending in self._pending_entries
            if pending[1] not in failures
        ]
        screening_results.write(self.work_dir)
        write_lines(self.work_dir / BAD_CLIPS_LOG, listing.format_failures())
