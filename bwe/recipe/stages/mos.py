"""Predicted MOS of each view of eval, and the table that compares it with the EER."""

import json
from collections.abc import Mapping
from pathlib import Path

from bwe.audio import Audio
from bwe.data import read_table
from bwe.metrics import mos
from bwe.pipe.transforms import get_pipe_versions
from bwe.recipe.engine.step import Step
from bwe.recipe.engine.task_cache import RESULTS_DIRECTORY, Task
from bwe.recipe.plan.conditions import Condition
from bwe.recipe.plan.study import Study
from bwe.recipe.plan.systems import get_data_name
from bwe.recipe.plan.trial_sets import read_speaker_labels
from bwe.recipe.report import results
from bwe.recipe.stages.clip_metrics import MeasureClips, ParallelDataDirs
from bwe.recipe.stages.score import get_scores_directory, read_metrics
from bwe.recipe.studies.distortions import list_noise_conditions
from bwe.util.progress import Progress
from bwe.util.sampling import subsample_evenly


def is_mos_enabled(study: Study) -> bool:
    return study.conf.recipe.mos != "none" and mos.is_installed(study.conf.recipe.mos)


def _get_mos_directory(condition: Condition) -> str:
    return f"exp/mos/{condition.test.name}"


class Mos(MeasureClips):
    table_name = "utt2mos"

    def list_tasks(self) -> list[Task[ParallelDataDirs]]:
        settings = [self.conf.recipe.mos, self.conf.recipe.mos_clips, get_pipe_versions()]
        data_dirs = {
            _get_mos_directory(condition): f"data/{get_data_name('eval', condition.test)}"
            for condition in self.conditions
        }
        return [
            Task(name, name, (data_dir,), settings, (data_dir,))
            for name, data_dir in data_dirs.items()
            if is_mos_enabled(self.study)
        ]

    def select_utts(self, utts: list[str]) -> list[str]:
        return subsample_evenly(utts, self.conf.recipe.mos_clips)

    def measure_clip(self, *audio_versions: Audio) -> Mapping[str, float | None]:
        return mos.predict_mos(self.conf.recipe.mos, *audio_versions)


class MosTable(Step[None]):
    """A condition's MOS is that of its test side. A noise study defers this to `NoisyMosTable`."""

    runs_after_studies = False

    def _list_conditions(self) -> list[Condition]:
        return [
            *(condition for condition in self.conditions if not condition.variants),
            *list_noise_conditions(self.study),
        ]

    def list_tasks(self) -> list[Task[None]]:
        dependencies = tuple(
            name
            for condition in self._list_conditions()
            for name in (get_scores_directory(condition), _get_mos_directory(condition))
        )
        task = Task("results/mos", RESULTS_DIRECTORY, None, dependencies, dependencies)
        is_due = self.runs_after_studies == self.conf.recipe.noise_study
        return [task] if is_mos_enabled(self.study) and is_due else []

    def run_task(self, task: Task[None], output_directory: Path, progress: Progress) -> None:
        utt2spk, table = read_speaker_labels(self.work_dir / "data/eval"), []
        for condition in self._list_conditions():
            path = self.work_dir / _get_mos_directory(condition) / "utt2mos"
            dimensions = list(json.loads(min(read_table(path).values())))
            eer = read_metrics(self.work_dir, condition, "eval")["eer"]
            table.append(
                {
                    "condition": condition.name,
                    "method": condition.method,
                    "predictor": self.conf.recipe.mos,
                    "eer": eer,
                }
            )
            for dimension in dimensions:
                table[-1] |= results.compute_bootstrap_mean(
                    dimension, results.read_clip_values(path, dimension), utt2spk
                )
        results.write_tsv(output_directory / "mos.tsv", list(table[0]), table)


class NoisyMosTable(MosTable):
    runs_after_studies = True
