"""Stage 4 for i-vectors: the UBM, Baum-Welch statistics and the total variability matrix."""

import random
from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from bwe.data import read_table
from bwe.data.ark import read_array
from bwe.embed.formats.trained import MODEL_FILE, IVectorExtractor
from bwe.embed.networks.ivector import compute_baum_welch_stats, truncate_cepstra
from bwe.embed.networks.ubm import Ubm
from bwe.errors import BweError
from bwe.recipe.corpora.training_speakers import write_train_speakers
from bwe.recipe.engine.step import ShardedStep, Step
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.plan.conditions import list_systems
from bwe.recipe.plan.systems import System
from bwe.training.weights import load_weights, save_weights
from bwe.util.options import to_fingerprint_args
from bwe.util.progress import Progress, track_progress

_UBM_FILE = "ubm.safetensors"
_BATCH_SIZE = 256


class _IVectorStep(Step[System]):
    def list_ivector_systems(self) -> list[System]:
        return [
            system
            for system in list_systems(self.study)
            if system.trained_extractor_class is IVectorExtractor
        ]

    def sample_clips(self, system: System) -> list[list[str]]:
        """Return a random sample of training clips, as [utt, feats location, VAD location]."""
        data_dir = self.work_dir / "data" / system.train_data
        feats, vad = read_table(data_dir / "feats.scp"), read_table(data_dir / "vad.scp")
        clip_count = min(self.conf.ivector.max_utterances, len(feats))
        return [
            [u, feats[u], vad[u]]
            for u in random.Random(self.conf.ivector.seed).sample(list(feats), clip_count)
        ]

    def load_speech_frames(self, system: System, feats: str, vad: str) -> np.ndarray:
        conf, normaliser = self.conf.ivector, self.study.get_front_end(system).normaliser
        speech_frames = normaliser(read_array(feats))[read_array(vad) > 0]
        return truncate_cepstra(speech_frames, 1 + conf.delta_order, conf.num_ceps)

    def load_ubm(self, system: System) -> Ubm:
        return Ubm(**load_weights(self.work_dir / system.directory / _UBM_FILE, "ubm")[0])


class TrainUbm(_IVectorStep):
    def list_tasks(self) -> list[Task[System]]:
        settings = [to_fingerprint_args(self.conf.ivector), self.conf.normalise.cmn_window]
        settings += to_fingerprint_args(self.conf.normalise)[2:]
        return [
            Task(f"ubm/{s.name}", s.directory, s, settings, (f"features/{s.train_data}",))
            for s in self.list_ivector_systems()
        ]

    def run_task(self, task: Task[System], output_directory: Path, progress: Progress) -> None:
        conf = self.conf.ivector
        clips = self.sample_clips(task.payload)
        frame_blocks = []
        frame_count = 0
        rng = np.random.default_rng(conf.seed)
        # A few frames from each of many clips are more diverse than all frames of a few.
        for _, *ark_locations in clips:
            frames = rng.permutation(self.load_speech_frames(task.payload, *ark_locations))
            frame_blocks.append(frames[: max(conf.ubm_frames // len(clips), 100)])
            if (frame_count := frame_count + len(frame_blocks[-1])) >= conf.ubm_frames:
                break
        if frame_count < 10 * conf.components:
            raise BweError(
                f"{frame_count} frames of speech are too few for a UBM of {conf.components} "
                "components; lower --components in ivector.conf"
            )
        ubm = Ubm.fit(
            rng.permutation(np.vstack(frame_blocks)), conf.components, conf.ubm_passes, progress
        )
        save_weights(output_directory / _UBM_FILE, "ubm", ubm.arrays, {})


class Statistics(_IVectorStep, ShardedStep[System]):
    table_name = "stats.scp"

    def list_tasks(self) -> list[Task[System]]:
        return [
            Task(f"statistics/{s.name}", f"{s.directory}/statistics", s, None, (f"ubm/{s.name}",))
            for s in self.list_ivector_systems()
        ]

    def iterate_units(self, tasks: list[Task[System]]) -> Iterable[tuple[str, list[Any]]]:
        for index, task in enumerate(tasks):
            yield from (
                (f"{index:06} {clip[0]}", [index, *clip])
                for clip in self.sample_clips(task.payload)
            )

    def process_units(
        self, tasks: list[Task[System]], units: list[Any], job_index: int, progress: Progress
    ) -> None:
        ubms = [self.load_ubm(task.payload) for task in tasks]

        def generate_rows() -> Iterator[tuple[int, str, np.ndarray]]:
            for index, utt, *ark_locations in track_progress(units, progress):
                frames = self.load_speech_frames(tasks[index].payload, *ark_locations)
                yield index, utt, compute_baum_welch_stats(ubms[index], frames)

        self.write_arks(tasks, "stats", job_index, generate_rows())


class TrainMatrix(_IVectorStep):
    def list_tasks(self) -> list[Task[System]]:
        return [
            Task(f"train/{s.name}", s.directory, s, None, (f"statistics/{s.name}",))
            for s in self.list_ivector_systems()
        ]

    def get_thread_count(self) -> int:
        return self.get_training_thread_count()

    def run_task(self, task: Task[System], output_directory: Path, progress: Progress) -> None:
        from bwe.embed.training.ivector import train_total_variability

        stats_scp = read_table(self.work_dir / task.directory / "statistics/stats.scp")

        def iterate_batches() -> Iterator[np.ndarray]:
            for locations in batched(stats_scp.values(), _BATCH_SIZE, strict=False):
                yield np.stack([read_array(location) for location in locations])

        ubm, settings = self.load_ubm(task.payload), self.conf.ivector
        arrays = ubm.arrays | {
            "matrix": train_total_variability(ubm, iterate_batches, settings, progress)
        }
        front_end = self.study.get_front_end(task.payload)
        write_train_speakers(output_directory, self.work_dir)
        IVectorExtractor.write(
            output_directory / MODEL_FILE, front_end, settings, arrays, self.study.is_synthetic
        )
