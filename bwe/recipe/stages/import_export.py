"""Stage 4: import a pretrained extractor, and export trained ones for other toolkits."""

from pathlib import Path

from bwe.embed.extractor import Extractor
from bwe.embed.formats.kaldi_model import NETWORK_FILE
from bwe.embed.formats.trained import MODEL_FILE
from bwe.recipe.corpora.training_speakers import read_training_speakers, write_speakers
from bwe.recipe.engine.step import Step
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.plan.conditions import list_systems
from bwe.recipe.plan.systems import System
from bwe.recipe.stages.train import list_neural_systems
from bwe.util.progress import Progress


class ImportExtractor(Step[Extractor]):
    """Replaces training: copies the extractor, so that the work dir does not need the original."""

    def list_tasks(self) -> list[Task[Extractor]]:
        pretrained = self.study.pretrained_extractors
        return [
            Task(
                f"train/{s.name}",
                s.directory,
                pretrained[s.system_type],
                pretrained[s.system_type].get_fingerprint_inputs(),
            )
            for s in list_systems(self.study)
            if s.system_type in pretrained
        ]

    def run_task(self, task: Task[Extractor], output_directory: Path, progress: Progress) -> None:
        task.payload.save(output_directory)
        write_speakers(output_directory, read_training_speakers(task.payload.path))


class ExportExtractor(Step[System]):
    """Adds an unpacked Kaldi model to a TDNN's directory, or model.onnx to a ResNet's."""

    def list_tasks(self) -> list[Task[System]]:
        return [
            Task(f"export/{s.name}", s.directory, s, NETWORK_FILE, (f"train/{s.name}",))
            for s in list_neural_systems(self.study)
        ]

    def run_task(self, task: Task[System], output_directory: Path, progress: Progress) -> None:
        extractor_class = task.payload.trained_extractor_class
        assert extractor_class
        extractor_class(self.work_dir / task.directory / MODEL_FILE).export(output_directory)
