"""Stage 4: train one extractor per system, each in a separate job."""

from dataclasses import replace
from pathlib import Path

from bwe.embed.formats.trained import MODEL_FILE
from bwe.embed.settings import TdnnSettings
from bwe.embed.training.chunks import ChunkSampler
from bwe.jobs import is_leader
from bwe.recipe.corpora.training_speakers import write_train_speakers
from bwe.recipe.engine.step import Step
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.plan.conditions import get_wideband_system, list_systems
from bwe.recipe.plan.study import Study
from bwe.recipe.plan.systems import System
from bwe.util.files import write_lines
from bwe.util.options import to_fingerprint_args
from bwe.util.progress import Progress


def list_neural_systems(study: Study) -> list[System]:
    """Return the systems whose extractor is a neural network that the recipe trains."""
    return [
        s
        for s in list_systems(study)
        if s.trained_extractor_class and s.trained_extractor_class.is_neural
    ]


class Train(Step[System]):
    def __init__(self, study: Study, name: str) -> None:
        super().__init__(study, name)
        extractor_class = get_wideband_system(study).trained_extractor_class
        self._settings: TdnnSettings = (
            getattr(self.conf, extractor_class.conf_files.settings)
            if extractor_class and extractor_class.is_neural
            else TdnnSettings()
        )
        self.process_count = self._settings.processes

    def list_tasks(self) -> list[Task[System]]:
        return [
            Task(
                f"train/{system.name}",
                system.directory,
                system,
                [
                    to_fingerprint_args(self._settings),
                    to_fingerprint_args(self.study.get_front_end(system).normaliser),
                ],
                (f"features/{system.train_data}",),
            )
            for system in list_neural_systems(self.study)
        ]

    def get_job_count(self, tasks: list[Task[System]], nj: int) -> int:
        return len(tasks)

    def get_thread_count(self) -> int:
        return self.get_training_thread_count()

    def run_task(self, task: Task[System], output_directory: Path, progress: Progress) -> None:
        from bwe.embed.training.network import train_network
        from bwe.training.loop import to_arrays

        settings, system = self._settings, task.payload
        settings = settings if system.uses_augmentation else replace(settings, augmented=False)
        front_end = self.study.get_front_end(system)
        chunks = ChunkSampler(
            self.work_dir / "data" / system.train_data, front_end.normaliser, settings
        )
        network = train_network(
            system.extractor,
            chunks,
            front_end.dim,
            settings,
            output_directory / ".checkpoint",
            lambda completed, total, message: progress(
                completed, total, f"{system.system_type} {message}"
            ),
        )
        if not is_leader():
            return
        write_train_speakers(output_directory, self.work_dir)
        write_lines(output_directory / "too_short", unused_utts := chunks.list_unused_utts())
        if unused_utts:
            self.add_note(
                f"{len(unused_utts)} of {chunks.candidate_count} training clips and copies "
                f"have too little speech and are not used; see {task.directory}/too_short"
            )
        assert system.trained_extractor_class
        system.trained_extractor_class.write(
            output_directory / MODEL_FILE,
            front_end,
            settings,
            to_arrays(network),
            self.study.is_synthetic,
        )
