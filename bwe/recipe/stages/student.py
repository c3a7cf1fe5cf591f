"""Stages 4 and 5 for the method `student`: adapt the extractor, and embed with the student."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from bwe.adapt.system import adapt
from bwe.errors import BweError
from bwe.jobs import get_cpu_count
from bwe.models.load import load_extractor
from bwe.models.locate import STUDENT_FILE
from bwe.models.space import ADAPT_RECORD_FILE, read_teacher_identity
from bwe.recipe.engine.step import Step
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.plan.conditions import get_student_system, get_wideband_system
from bwe.recipe.stages.extract import EmbeddingSet, ExtractFromAudio
from bwe.util.files import compute_file_digest
from bwe.util.options import to_fingerprint_args
from bwe.util.progress import Progress


class Adapt(Step[Path | str]):
    """A task's payload is the --student-model directory, or else the split to adapt on."""

    def list_tasks(self) -> list[Task[Path | str]]:
        if not (system := get_student_system(self.study)):
            return []
        name, teacher_task = f"train/{system.name}", f"train/{get_wideband_system(self.study).name}"
        if student_model := self.study.student_model:
            directory = Path(student_model)
            digests = {p.name: compute_file_digest(p) for p in _list_student_files(directory)}
            return [Task(name, system.directory, directory, digests, (teacher_task,))]
        if not (splits := [split for split in ("train", "dev") if split in self.study.splits]):
            raise BweError(
                "the method student needs a split other than eval; add a train/ or dev/, "
                "or run `bwe adapt` and set --student-model in bwe.conf"
            )
        dependencies = (teacher_task, f"data/{splits[0]}")
        settings = to_fingerprint_args(self.conf.adapt)
        return [Task(name, system.directory, splits[0], settings, dependencies)]

    def get_thread_count(self) -> int:
        return min(get_cpu_count(), 8)

    def run_task(self, task: Task[Path | str], output_directory: Path, progress: Progress) -> None:
        teacher_directory = self.work_dir / get_wideband_system(self.study).directory
        if isinstance(task.payload, Path):
            teachers = load_extractor(teacher_directory), *self.study.pretrained_extractors.values()
            if read_teacher_identity(task.payload) not in (model.identity for model in teachers):
                raise BweError(
                    f"{task.payload}: was adapted from a different extractor than this run's"
                )
            for path in _list_student_files(task.payload):
                shutil.copy(path, output_directory)
        elif not (output_directory / ADAPT_RECORD_FILE).exists():
            if task.payload == "dev":
                self.add_note(
                    "the student is trained on dev, so its rows in eer_dev.tsv are optimistic"
                )
            data_dir = self.work_dir / "data" / task.payload
            adapt(
                teacher_directory,
                data_dir,
                output_directory,
                self.conf.adapt,
                note=self.add_note,
                progress=progress,
            )
        if not (output_directory / STUDENT_FILE).exists():
            self.add_note(
                "only the scoring is adapted, so the student's rows use the original network"
            )


def _list_student_files(directory: Path) -> list[Path]:
    if not (directory / ADAPT_RECORD_FILE).is_file():
        raise BweError(f"{directory}: was not written by `bwe adapt`; fix --student-model")
    return sorted(path for path in directory.iterdir() if path.is_file())


class ExtractByStudent(ExtractFromAudio):
    def iterate_embedding_sets(self) -> Iterator[EmbeddingSet]:
        if system := get_student_system(self.study):
            for name in self.list_test_data(system):
                yield EmbeddingSet(system, name, is_training=False)
