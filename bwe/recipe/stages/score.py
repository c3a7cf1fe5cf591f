"""Stages 6 and 7: a back end per system, then scores and error rates per condition."""

import json
import shutil
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from bwe.backend import Backend
from bwe.backend.compensation import SCORING_FILE
from bwe.commands.scoring import read_labelled_embeddings
from bwe.data.ark import read_embeddings
from bwe.metrics import evaluate
from bwe.models.load import load_scorer
from bwe.models.locate import list_backend_files
from bwe.models.work_dir import read_json
from bwe.recipe.engine.step import Step
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.plan import calls
from bwe.recipe.plan.conditions import (
    UNDIARISED,
    Condition,
    ConditionSide,
    list_systems,
    list_trainable_systems,
)
from bwe.recipe.plan.systems import System, get_embeddings_directory
from bwe.recipe.plan.trial_sets import TrialSet, list_diarised_splits, partition_trial_sets
from bwe.util.files import compute_file_digest, write_lines
from bwe.util.options import to_fingerprint_args
from bwe.util.progress import Progress, ignore_progress, track_progress

type BackendPayload = tuple[System, str]
"""A system, and the subdirectory of a back end that another engine trains (empty if native)."""


class TrainBackend(Step[BackendPayload]):
    """Trains a back end, or copies a pretrained one. With neither source, it writes none."""

    def list_tasks(self) -> list[Task[BackendPayload]]:
        tasks = []
        for system in list_systems(self.study):
            task = Task(f"backend/{system.name}", system.directory, (system, ""))
            if system in list_trainable_systems(self.study):
                dependencies = (get_embeddings_directory(system, system.train_data),)
                task = replace(
                    task, settings=to_fingerprint_args(self.conf.backend), dependencies=dependencies
                )
            elif pretrained_backend := self.study.pretrained[system.system_type].backend:
                backend_paths = list_backend_files(pretrained_backend)
                task = replace(task, settings=list(map(compute_file_digest, backend_paths)))
            tasks.append(task)
        return tasks

    def run_task(
        self, task: Task[BackendPayload], output_directory: Path, progress: Progress
    ) -> None:
        system, _ = task.payload
        if system in list_trainable_systems(self.study):
            scp_path = (
                self.work_dir / get_embeddings_directory(system, system.train_data) / "xvector.scp"
            )
            utt2spk_path = self.work_dir / "data" / system.train_data / "utt2spk"
            embeddings, speakers = read_labelled_embeddings(scp_path, utt2spk_path)
            Backend.fit(embeddings, speakers, self.conf.backend).write(output_directory)
        elif pretrained_backend := self.study.pretrained[system.system_type].backend:
            if (pretrained_backend / SCORING_FILE).is_file():
                shutil.copyfile(pretrained_backend / SCORING_FILE, output_directory / SCORING_FILE)
            else:
                Backend.read(pretrained_backend).write(output_directory)


@lru_cache(maxsize=4)
def _load_embeddings(directory: Path) -> tuple[list[str], np.ndarray]:
    utts, embeddings = read_embeddings(directory / "xvector.scp")
    return utts, embeddings.astype(np.float64)


class Score(Step[Condition]):
    version = 3
    can_diarise = True
    """Whether the `diarise` step covers this step's conditions."""

    def should_diarise(self, condition: Condition) -> bool:
        return self.can_diarise and UNDIARISED not in condition.variants

    def list_tasks(self) -> list[Task[Condition]]:
        tasks, splits = [], self.study.test_splits
        common_dependencies = [f"trials/{split}" for split in splits]
        if calls.has_band_detection(self.study):
            common_dependencies.append(calls.BANDS_DIRECTORY)
        for condition in self.conditions:
            embedding_tasks = [
                side.get_embeddings_directory(split)
                for split in splits
                for side in condition.both_sides
            ]
            if self.should_diarise(condition):
                embedding_tasks += map(
                    condition.both_sides[1].get_parties_directory, list_diarised_splits(self.study)
                )
            dependencies = (condition.backend_task, *common_dependencies, *embedding_tasks)
            settings = [
                condition.scorer,
                condition.narrowband_sides,
                condition.test.is_recentred,
                self.study.engine,
            ]
            directory = get_scores_directory(condition)
            tasks.append(Task(directory, directory, condition, settings, dependencies))
        return tasks

    @cached_property
    def _trial_subsets(self) -> dict[str, dict[calls.NarrowbandSides, TrialSet]]:
        return partition_trial_sets(self.study)

    def run_job(
        self, tasks: list[Task[Condition]], job_index: int, job_count: int, progress: Progress
    ) -> None:
        for task in track_progress(tasks[job_index - 1 :: job_count], progress):
            self.run_task(task, self.get_temp_directory(task), ignore_progress)

    def run_task(self, task: Task[Condition], output_directory: Path, progress: Progress) -> None:
        condition = task.payload
        for trial_set in (
            subsets[condition.narrowband_sides]
            for subsets in self._trial_subsets.values()
            if condition.narrowband_sides in subsets
        ):
            scores = self.compute_scores(condition, trial_set, output_directory).round(6)
            trial_set.trials.write_scores(output_directory / f"{trial_set.name}.scores", scores)
            if not trial_set.is_complete:
                trial_set.trials.write(output_directory / f"{trial_set.name}.trials")
            result = evaluate(trial_set.trials, scores, trial_set.speakers)
            metrics = result.to_summary() | {
                "targets": int(trial_set.trials.is_target.sum()),
                "nontargets": int((~trial_set.trials.is_target).sum()),
                "eer_margin": result.margins["eer"],
                "eer_replicates": result.replicates["eer"].tolist(),
                "det": {"miss": result.miss.tolist(), "false_alarm": result.false_alarm.tolist()},
            }
            write_lines(output_directory / f"{trial_set.name}.json", [json.dumps(metrics)])

    def _read_parties(self, side: ConditionSide, split: str) -> tuple[list[str], np.ndarray]:
        """Return the utterance and the embedding of each party."""
        keys, embeddings = _load_embeddings(self.work_dir / side.get_parties_directory(split))
        return [key.rpartition("-")[0] for key in keys], embeddings

    def _compute_means(
        self, condition: Condition, side: ConditionSide, split: str, utts: list[str]
    ) -> np.ndarray:
        """Return the mean dev embedding of the same view and bandwidth, for each of `utts`.

        The result has the shape (len(utts), dim).
        """
        dev_utts, dev_embeddings = _load_embeddings(
            self.work_dir / side.get_embeddings_directory("dev")
        )
        has_parties = self.should_diarise(condition) and side == condition.both_sides[1]
        if has_parties and TrialSet(self.work_dir, "dev").is_diarised:  # Parties replace calls.
            party_utts, party_embeddings = self._read_parties(side, "dev")
            is_undiarised = ~np.isin(dev_utts, party_utts)
            dev_utts = [*compress(dev_utts, is_undiarised), *party_utts]
            dev_embeddings = np.vstack([dev_embeddings[is_undiarised], party_embeddings])
        dev_is_narrowband = np.isin(dev_utts, list(calls.read_narrowband_clips(self.study, "dev")))
        is_narrowband = np.isin(utts, list(calls.read_narrowband_clips(self.study, split)))
        means = np.zeros((len(utts), dev_embeddings.shape[1]))
        for band in set(dev_is_narrowband.tolist()):
            means[is_narrowband == band] = dev_embeddings[dev_is_narrowband == band].mean(axis=0)
        return means

    def compute_scores(
        self, condition: Condition, trial_set: TrialSet, output_directory: Path
    ) -> np.ndarray:
        split, (enrol_side, test_side) = trial_set.split, condition.both_sides
        is_diarised = trial_set.is_diarised and self.should_diarise(condition)
        enrol_utts, enrol_embeddings = _load_embeddings(
            self.work_dir / enrol_side.get_embeddings_directory(split)
        )
        if is_diarised:
            test_utts, test_embeddings = self._read_parties(test_side, split)
        else:
            test_utts, test_embeddings = _load_embeddings(
                self.work_dir / test_side.get_embeddings_directory(split)
            )
        base_scorer = load_scorer(
            self.work_dir / condition.backend_directory, test_embeddings.shape[1]
        )
        scorer = base_scorer.to_cosine() if condition.scorer == "cosine" else base_scorer
        means = None
        if condition.test.is_recentred:
            means = (
                self._compute_means(condition, enrol_side, split, enrol_utts),
                self._compute_means(condition, test_side, split, test_utts),
            )
        if not is_diarised:
            return trial_set.index.compute_scores(scorer, enrol_embeddings, test_embeddings, means)
        utt_indices = {utt: index for index, utt in enumerate(trial_set.utts)}
        party_utt_indices = np.array([utt_indices[utt] for utt in test_utts])
        return trial_set.index.score_best_party(
            scorer, enrol_embeddings, test_embeddings, party_utt_indices, means
        )


def get_scores_directory(condition: Condition) -> str:
    """Return the directory of a condition's scores, which is also its task name."""
    return f"exp/scores/{condition.name}"


def read_metrics(work_dir: Path, condition: Condition, trial_set_name: str) -> dict[str, Any]:
    """Return a condition's metrics on a trial set; empty if it scores none of those trials."""
    return read_json(work_dir / get_scores_directory(condition) / f"{trial_set_name}.json")
