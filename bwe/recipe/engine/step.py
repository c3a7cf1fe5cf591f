"""Base classes of the recipe's steps."""

import json
import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from bwe.audio import Audio
from bwe.data import DataDir, read_table, write_table
from bwe.data.ark import ArkWriter
from bwe.jobs import get_cpu_count
from bwe.pipe.data_dirs import build_utterance_pipe
from bwe.pipe.entry import Pipe, run_pipes
from bwe.recipe.engine.task_cache import Task, TaskCache
from bwe.recipe.plan.conditions import (
    Condition,
    build_conditions,
    list_systems,
    list_trainable_systems,
)
from bwe.recipe.plan.study import STEP_STATE_DIRECTORY, Study
from bwe.recipe.plan.systems import System, get_data_name
from bwe.util.files import write_lines
from bwe.util.progress import Progress, track_progress

_UNIT_BATCH_SIZE = 100_000


class Step[S]:
    """Lists its tasks and runs the stale ones. By default, each task runs entirely in one job."""

    version = 1
    """Increment this when the step's outputs change, to invalidate existing work dirs."""
    process_count = 1
    """Processes per job. Above 1, each job runs under torchrun."""
    includes_training_data = True
    """Whether the step processes the training data as well as the test data of `conditions`."""
    validates_input = False
    """Whether the step validates user input. If so, the work dir is unchanged until it passes."""
    publishes_outputs = True
    """If False, the step only fills a cache: it has no cache records, and may be skipped."""
    on_gpu = False
    """Whether $cmd allocates a GPU to each job. Set by `StepRunner`."""

    def __init__(self, study: Study, name: str) -> None:
        self.study, self.conf, self.work_dir = study, study.conf, study.work_dir
        self.task_cache = TaskCache(study)
        self.state_directory = study.work_dir / STEP_STATE_DIRECTORY / name

    @cached_property
    def conditions(self) -> Sequence[Condition]:
        """The conditions that the step processes."""
        return build_conditions(self.study)

    @property
    def prefers_gpu(self) -> bool:
        """Whether the step uses a local GPU even if $cmd requests none."""
        return False

    def list_training_data(self, system: System) -> list[str]:
        if self.includes_training_data and system in list_trainable_systems(self.study):
            return [system.train_data]
        return []

    def list_test_data(self, system: System) -> list[str]:
        """Return the names of the data dirs that `system` embeds, once each over all conditions."""
        views = (
            side.view
            for condition in self.conditions
            for side in condition.both_sides
            if side.embedder == system
        )
        data_names = (
            get_data_name(split, view) for view in views for split in self.study.test_splits
        )
        return list(dict.fromkeys(data_names))

    def list_tasks(self) -> list[Task[S]]:
        raise NotImplementedError

    def list_stale_tasks(self) -> list[Task[S]]:
        return [
            task
            for task in self.list_tasks()
            if not self.task_cache.is_up_to_date(task, self.version)
        ]

    def run_task(self, task: Task[S], output_directory: Path, progress: Progress) -> None:
        """Write the output files of `task` to `output_directory`."""
        raise NotImplementedError

    def get_job_count(self, tasks: list[Task[S]], nj: int) -> int:
        return min(nj, len(tasks))

    def get_thread_count(self) -> int:
        return 1

    def get_training_thread_count(self) -> int:
        """Return the thread count of a training process.

        It is independent of the job count, since it affects the rounding of sums and reruns must be
        reproducible.
        """
        cpus_per_system = get_cpu_count() // max(len(list_systems(self.study)), 2)
        return min(max(cpus_per_system // self.process_count, 1), 8)

    def split_tasks(self, tasks: list[Task[S]], job_count: int) -> None:
        """Partition the work into `job_count` shards, before any job starts."""

    def run_job(
        self, tasks: list[Task[S]], job_index: int, job_count: int, progress: Progress
    ) -> None:
        """Run the shard of `job_index`, which is 1-based."""
        for task in tasks[job_index - 1 :: job_count]:
            self.run_task(task, self.get_temp_directory(task), progress)

    def merge_outputs(self, task: Task[S], job_count: int) -> None:
        """Merge the output shards of `task`, after all jobs have finished."""

    def get_temp_directory(self, task: Task[S]) -> Path:
        return self.task_cache.get_temp_directory(task, self.version)

    def add_note(self, text: str) -> None:
        """Queue a note, which is printed when the step finishes."""
        write_lines(self.state_directory / f"note.{zlib.crc32(text.encode())}", [text])


class ShardedStep[S](Step[S]):
    """A step that shards every task across all jobs, in units such as utterances."""

    table_name: str
    """The table that the jobs write in shards and `merge_outputs` merges."""

    def iterate_units(self, tasks: list[Task[S]]) -> Iterable[tuple[str, list[Any]]]:
        """Yield (group, unit) pairs. All units of a group go to the same job, in sorted order."""
        raise NotImplementedError

    def process_units(
        self, tasks: list[Task[S]], units: list[Any], job_index: int, progress: Progress
    ) -> None:
        raise NotImplementedError

    def get_job_count(self, tasks: list[Task[S]], nj: int) -> int:
        return nj

    def split_tasks(self, tasks: list[Task[S]], job_count: int) -> None:
        for task in tasks:  # Delete shards left by a run with a different job count.
            shutil.rmtree(self.get_temp_directory(task))
            self.get_temp_directory(task).mkdir()
        job_by_group: dict[str, int] = {}
        for batch in batched(self.iterate_units(tasks), _UNIT_BATCH_SIZE, strict=False):
            lines_by_job: dict[int, list[str]] = {}
            for group, unit in batch:
                job_index = job_by_group.setdefault(group, len(job_by_group) % job_count + 1)
                lines_by_job.setdefault(job_index, []).append(json.dumps([group, unit]) + "\n")
            for job_index, lines in lines_by_job.items():
                with (self.state_directory / f"share.{job_index}").open("a") as file:
                    file.writelines(lines)

    def run_job(
        self, tasks: list[Task[S]], job_index: int, job_count: int, progress: Progress
    ) -> None:
        with (self.state_directory / f"share.{job_index}").open("a+") as file:
            file.seek(0)
            units = [unit for _, unit in sorted(map(json.loads, file))]
        self.process_units(tasks, units, job_index, progress)

    def iterate_pipe_units(self, data_dirs: Iterable[str]) -> Iterable[tuple[str, list[Any]]]:
        """Yield a [pipe, task index, utterance] unit per utterance, grouped by audio source.

        `data_dirs` has one entry per task, relative to the work dir.
        """
        for task_index, data_dir in enumerate(data_dirs):
            data = DataDir.read(self.work_dir / data_dir)
            for utt in data.utt2spk:
                pipe = build_utterance_pipe(data, utt)
                yield pipe.source, [str(pipe), task_index, utt]

    def load_clips(self, units: list[Any], progress: Progress) -> Iterator[tuple[int, str, Audio]]:
        """Yield (task index, utterance, audio) for units from `iterate_pipe_units`.

        Leading transforms that several pipes have in common run only once.
        """
        clips = run_pipes((utt, Pipe.parse(entry)) for entry, _, utt in units)
        tracked_units = track_progress(units, progress)
        for (_, task_index, _), (utt, audio) in zip(tracked_units, clips, strict=True):
            yield task_index, utt, audio

    def write_shard(
        self, task: Task[S], table_name: str, job_index: int, table: dict[str, str]
    ) -> None:
        """Write one job's shard of the table `table_name`, for `read_shards`."""
        write_table(self.get_temp_directory(task) / f".{table_name}.{job_index}", table)

    def write_arks(
        self,
        tasks: list[Task[S]],
        name: str,
        job_index: int,
        rows: Iterable[tuple[int, str, np.ndarray]],
    ) -> None:
        """Write (task index, key, array) rows to each task's ark and its shard of `name`.scp."""
        ark_name = f"{name}.{job_index}.ark"
        with ExitStack() as stack:
            files = [
                stack.enter_context((self.get_temp_directory(task) / ark_name).open("wb"))
                for task in tasks
            ]
            writers = [
                ArkWriter(file, self.work_dir / task.directory / ark_name)
                for task, file in zip(tasks, files, strict=True)
            ]
            for task_index, key, array in rows:
                writers[task_index].write(key, array)
        for task, writer in zip(tasks, writers, strict=True):
            self.write_shard(task, f"{name}.scp", job_index, writer.index)

    def merge_outputs(self, task: Task[S], job_count: int) -> None:
        table = self.read_shards(task, self.table_name, job_count)
        write_table(self.get_temp_directory(task) / self.table_name, table)

    def write_shards(
        self,
        tasks: list[Task[S]],
        table_name: str,
        job_index: int,
        rows: Iterable[tuple[int, str, str]],
    ) -> None:
        """Write (task index, key, value) rows to each task's shard of the table `table_name`."""
        tables: list[dict[str, str]] = [{} for _ in tasks]
        for task_index, key, value in rows:
            tables[task_index][key] = value
        for task, table in zip(tasks, tables, strict=True):
            self.write_shard(task, table_name, job_index, table)

    def read_shards(self, task: Task[S], table_name: str, job_count: int) -> dict[str, str]:
        shards = (
            read_table(self.get_temp_directory(task) / f".{table_name}.{job_index}")
            for job_index in range(1, job_count + 1)
        )
        return {key: value for shard in shards for key, value in shard.items()}
