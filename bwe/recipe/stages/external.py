"""Stage 1 for external methods. They may be slow, so each runs once and its audio is stored."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from bwe.audio import write_audio
from bwe.commands.apply import format_wav_name
from bwe.data import DataDir
from bwe.pipe.entry import Pipe
from bwe.pipe.transforms import get_pipe_versions
from bwe.recipe.engine.step import ShardedStep
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.plan.conditions import list_processed_views
from bwe.recipe.stages.data_copies import DataDirCopy, build_copy_task, is_external
from bwe.util.progress import Progress


class RunExternal(ShardedStep[DataDirCopy]):
    table_name = "wav.scp"

    def list_tasks(self) -> list[Task[DataDirCopy]]:
        views = [view for view in list_processed_views(self.study) if is_external(view)]
        tasks = [build_copy_task(split, view) for split in self.study.test_splits for view in views]
        return [
            replace(task, settings=[task.settings, get_pipe_versions()], sources_digest=None)
            for task in tasks
        ]

    def iterate_units(self, tasks: list[Task[DataDirCopy]]) -> Iterable[tuple[str, list[Any]]]:
        for source, (entry, index, utt) in self.iterate_pipe_units(t.payload.source for t in tasks):
            steps = tasks[index].payload.view.steps
            yield source, [str(Pipe.parse(entry).append_steps(*steps)), index, utt]

    def process_units(
        self, tasks: list[Task[DataDirCopy]], units: list[Any], job_index: int, progress: Progress
    ) -> None:
        temp_directories, rows = [self.get_temp_directory(task) for task in tasks], []
        for index, utt, audio in self.load_clips(units, progress):
            relative_path = f"wav/{format_wav_name(utt)}"
            write_audio(temp_directories[index] / relative_path, audio)
            rows.append((index, utt, str(self.work_dir / tasks[index].directory / relative_path)))
        self.write_shards(tasks, self.table_name, job_index, rows)

    def merge_outputs(self, task: Task[DataDirCopy], job_count: int) -> None:
        source = DataDir.read(self.work_dir / task.payload.source)
        wav = self.read_shards(task, self.table_name, job_count)
        source.replace_audio(wav).write(self.get_temp_directory(task))
