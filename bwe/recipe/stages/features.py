"""Stage 3: feats.scp and vad.scp for every data dir, decoding each source file once."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

from bwe.commands.featurise import FeatureWriter
from bwe.data import read_table, write_table
from bwe.embed.frame_extractor import FrontEnd
from bwe.pipe.transforms import get_pipe_versions
from bwe.recipe.engine.step import ShardedStep
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.plan.conditions import list_systems
from bwe.util.options import to_fingerprint_args
from bwe.util.progress import Progress


class FeatureSet(NamedTuple):
    front_end: FrontEnd
    is_training: bool
    """Training features are large, so they are compressed to 16 bits."""


class Features(ShardedStep[FeatureSet]):
    """Only the fingerprints of dev and eval include versions, so an upgrade retrains no network."""

    def list_tasks(self) -> list[Task[FeatureSet]]:
        tasks = {}
        for system in list_systems(self.study) if self.study.stores_features else ():
            front_end = self.study.get_front_end(system)
            training_data_names = self.list_training_data(system)
            front_end_args = [
                to_fingerprint_args(front_end.features),
                to_fingerprint_args(front_end.vad),
            ]
            versions = [get_pipe_versions(), front_end.features.version, front_end.vad.version]
            for name in training_data_names + self.list_test_data(system):
                directory = f"data/{name}"
                feature_set = FeatureSet(front_end, name in training_data_names)
                settings = front_end_args if feature_set.is_training else [front_end_args, versions]
                tasks[name] = Task(
                    f"features/{name}",
                    directory,
                    feature_set,
                    settings,
                    (directory,),
                    self.study.engine,
                )
        return list(tasks.values())

    def iterate_units(self, tasks: list[Task[FeatureSet]]) -> Iterable[tuple[str, list[Any]]]:
        for task in tasks:  # Frees disk space; the old files may be incomplete.
            self.task_cache.invalidate_task(task.name)
        return self.iterate_pipe_units(task.directory for task in tasks)

    def process_units(
        self, tasks: list[Task[FeatureSet]], units: list[Any], job_index: int, progress: Progress
    ) -> None:
        with ExitStack() as stack:
            writers = [
                FeatureWriter(
                    stack,
                    self.get_temp_directory(task),
                    self.work_dir / task.directory,
                    f".{job_index}",
                    task.payload.front_end.features,
                    task.payload.front_end.vad,
                    compress=task.payload.is_training,
                )
                for task in tasks
            ]
            for index, utt, audio in self.load_clips(units, progress):
                writers[index].write(utt, audio)
        for task, writer in zip(tasks, writers, strict=True):
            for name, table in writer.tables.items():
                self.write_shard(task, name, job_index, table)

    def merge_outputs(self, task: Task[FeatureSet], job_count: int) -> None:
        utt2clean_path = self.work_dir / task.directory / "utt2clean"
        for name in ("feats.scp", "vad.scp", "utt2num_frames"):
            table = self.read_shards(task, name, job_count)
            # The VAD would classify noise as speech, so a corrupted copy uses its clean clip's VAD.
            if name == "vad.scp" and utt2clean_path.exists():
                table = {utt: table[clean] for utt, clean in read_table(utt2clean_path).items()}
            write_table(self.get_temp_directory(task) / name, table)
