"""Base class of the steps that compute audio metrics: one JSON object per selected clip."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bwe.audio import Audio
from bwe.data import DataDir
from bwe.errors import add_error_context
from bwe.pipe.data_dirs import build_utterance_pipe
from bwe.pipe.entry import Pipe, run_pipes
from bwe.recipe.engine.step import ShardedStep
from bwe.recipe.engine.task_cache import Task
from bwe.util.progress import Progress, track_progress

type ParallelDataDirs = tuple[str, ...]
"""The paths, relative to the work dir, of data dirs that contain the same utterances."""


class MeasureClips(ShardedStep[ParallelDataDirs]):
    def select_utts(self, utts: list[str]) -> list[str]:
        """Return the subset of `utts` to measure."""
        raise NotImplementedError

    def measure_clip(self, *audio_versions: Audio) -> Mapping[str, float | None]:
        """Return the metrics of one clip. `audio_versions` has its audio from each data dir."""
        raise NotImplementedError

    def iterate_units(self, tasks: list[Task[ParallelDataDirs]]) -> Iterable[tuple[str, list[Any]]]:
        for index, task in enumerate(tasks):
            data_dirs = [DataDir.read(self.work_dir / directory) for directory in task.payload]
            for utt in self.select_utts(sorted(data_dirs[0].utt2spk)):
                yield (
                    utt,
                    [index, utt, *(str(build_utterance_pipe(data, utt)) for data in data_dirs)],
                )

    def process_units(
        self,
        tasks: list[Task[ParallelDataDirs]],
        units: list[Any],
        job_index: int,
        progress: Progress,
    ) -> None:
        def generate_rows() -> Iterator[tuple[int, str, str]]:
            for index, utt, *entries in track_progress(units, progress):
                audio_versions = [
                    audio for _, audio in run_pipes((utt, Pipe.parse(e)) for e in entries)
                ]
                with add_error_context(utt):
                    yield index, utt, json.dumps(self.measure_clip(*audio_versions))

        self.write_shards(tasks, self.table_name, job_index, generate_rows())
