"""Stage 10: enhancers, and the EER under noise and reverberation, reusing the main steps."""

import zlib
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bwe.augment import NoiseCorpus
from bwe.commands.scoring import read_labelled_embeddings
from bwe.data import DataDir, read_table
from bwe.enhance import Enhance
from bwe.enhance.examples import NoisyChunkSampler
from bwe.pipe.clips import load_clips
from bwe.pipe.entry import Pipe
from bwe.recipe.engine.step import Step
from bwe.recipe.engine.task_cache import RESULTS_DIRECTORY, Task
from bwe.recipe.plan.conditions import Condition, get_noise_systems
from bwe.recipe.plan.systems import System, get_data_name, get_embeddings_directory
from bwe.recipe.report import results
from bwe.recipe.stages.clip_metrics import ParallelDataDirs
from bwe.recipe.stages.extract import EmbeddingSet, Extract
from bwe.recipe.stages.features import Features, FeatureSet
from bwe.recipe.stages.mos import Mos
from bwe.recipe.stages.score import Score, get_scores_directory, read_metrics
from bwe.recipe.studies import distortions
from bwe.recipe.studies.distortions import NoiseCondition, NoisyView
from bwe.util.options import to_fingerprint_args
from bwe.util.progress import Progress
from bwe.util.sampling import subsample_evenly

_DIRECTORY = "exp/enhance"
_MAX_CLIPS = 20000


class _NoiseStudyStep[S](Step[S]):
    includes_training_data = False

    @cached_property
    def conditions(self) -> list[NoiseCondition]:
        return distortions.list_noise_conditions(self.study)

    def read_noise_paths(self, prefix: str = "") -> dict[str, list[str]]:
        directory = self.work_dir / "data/sounds"
        return {
            noise_type: list(read_table(directory / f"{prefix}{noise_type}.scp").values())
            for noise_type in self.conf.augment.kinds
        }


class EnhancerSpec(NamedTuple):
    """An enhancer's name and, for a mask, the system whose speaker loss trains it."""

    name: str
    verifier: System | None


class TrainEnhancers(_NoiseStudyStep[EnhancerSpec]):
    version = 2

    def list_tasks(self) -> list[Task[EnhancerSpec]]:
        systems, tasks = get_noise_systems(self.study), []
        mask_specs = [
            EnhancerSpec(distortions.format_enhancer_name("mask", training_mode), s)
            for training_mode, s in systems.items()
        ]
        settings = [to_fingerprint_args(self.conf.enhance), self.conf.augment.kinds]
        for spec in [*mask_specs, EnhancerSpec("dae", None)] if systems else []:
            dependencies: tuple[str, ...] = ("data/train", "sounds/all")
            if spec.verifier:
                dependencies += (f"backend/{spec.verifier.name}",)
            tasks.append(Task(f"enhance/{spec.name}", _DIRECTORY, spec, settings, dependencies))
        return tasks

    def get_job_count(self, tasks: list[Task[EnhancerSpec]], nj: int) -> int:
        return len(tasks)

    def get_thread_count(self) -> int:
        return self.get_training_thread_count()

    def run_task(
        self, task: Task[EnhancerSpec], output_directory: Path, progress: Progress
    ) -> None:
        from bwe.enhance.train import train_enhancer
        from bwe.models.losses import SpeakerLoss

        data, loss = DataDir.read(self.work_dir / "data/train"), None
        utts = subsample_evenly(sorted(data.utt2spk), _MAX_CLIPS)
        clips = load_clips(self.work_dir / "data/train", _MAX_CLIPS)
        labels = np.zeros(len(utts), int)
        if system := task.payload.verifier:
            directory = self.work_dir / get_embeddings_directory(system, system.train_data)
            utt2spk_path = self.work_dir / "data" / system.train_data / "utt2spk"
            embeddings, speakers = read_labelled_embeddings(directory / "xvector.scp", utt2spk_path)
            loss = SpeakerLoss(self.work_dir / system.directory, embeddings, speakers)
            labels = np.array([loss.speaker_indices.get(data.utt2spk[utt], -1) for utt in utts])
        labelled_indices = np.flatnonzero(labels >= 0)  # The back end's subset may omit speakers.
        sampler = NoisyChunkSampler(
            [clips[index] for index in labelled_indices],
            labels[labelled_indices],
            NoiseCorpus(self.read_noise_paths()),
            self.conf.enhance,
        )
        network = train_enhancer(sampler, loss, output_directory / ".checkpoint", progress)
        network.save(output_directory / f"{task.payload.name}.safetensors")


class NoisyCopies(_NoiseStudyStep[tuple[str, NoisyView]]):
    """Writes a data dir per view. A clip gets the same noises for every SNR and enhancer."""

    def list_tasks(self) -> list[Task[tuple[str, NoisyView]]]:
        tasks, seed = [], self.conf.augment.seed
        for view in dict.fromkeys(c.test for c in self.conditions if c.test.is_processed):
            for split in self.study.test_splits:
                name, source = f"data/{get_data_name(split, view)}", f"data/{split}"
                dependencies: tuple[str, ...] = (source, "sounds/all")
                if view.enhancer:
                    dependencies += (f"enhance/{view.enhancer}",)
                payload = source, view
                tasks.append(Task(name, name, payload, seed, dependencies, sources_digest=""))
        return tasks

    @cached_property
    def _test_noise_paths(self) -> dict[str, list[str]]:
        noise_paths = self.read_noise_paths("test_")
        return noise_paths | distortions.split_by_room_size(noise_paths.get("reverb", []))

    def run_task(
        self, task: Task[tuple[str, NoisyView]], output_directory: Path, progress: Progress
    ) -> None:
        source, view = task.payload
        data, wav = DataDir.read(self.work_dir / source), {}
        model_path = self.work_dir / _DIRECTORY / f"{view.enhancer}.safetensors"
        enhance_steps = [Enhance(str(model_path))] if view.enhancer else []
        for utt, entry in data.wav.items():
            rng = np.random.default_rng([self.conf.augment.seed, zlib.crc32(utt.encode())])
            steps = distortions.sample_corruption(view.distortion, self._test_noise_paths, rng)
            wav[utt] = str(Pipe.parse(entry).append_steps(*steps, *enhance_steps))
        data.replace_audio(wav).write(output_directory)


class NoisyFeatures(_NoiseStudyStep[FeatureSet], Features):
    pass


class NoisyExtract(_NoiseStudyStep[EmbeddingSet], Extract):
    pass


class NoisyScore(_NoiseStudyStep[Condition], Score):
    can_diarise = False


class NoisyMos(_NoiseStudyStep[ParallelDataDirs], Mos):
    pass


class NoiseTable(_NoiseStudyStep[None]):
    def list_tasks(self) -> list[Task[None]]:
        dependencies = tuple(map(get_scores_directory, self.conditions))
        task = Task("results/noise", RESULTS_DIRECTORY, None, dependencies, dependencies)
        return [task] if dependencies else []

    def run_task(self, task: Task[None], output_directory: Path, progress: Progress) -> None:
        metric_columns = results.list_interval_columns("eer", "min_dcf", "vs_none", "cut")
        columns = ["condition", "adversity", "enhancer", "training", *metric_columns, "speech"]
        for split, file_name in (("eval", "noise.tsv"), ("dev", "noise_dev.tsv")):
            results.write_tsv(output_directory / file_name, columns, self._build_rows(split))

    def _build_rows(self, split: str) -> list[results.Row]:
        conditions = {(c.test.distortion, c.method, c.training_mode): c for c in self.conditions}
        evaluations = {key: read_metrics(self.work_dir, c, split) for key, c in conditions.items()}
        table = []
        for (distortion, enhancer, training_mode), condition in conditions.items():
            metrics = evaluations[distortion, enhancer, training_mode]
            eer, baseline_eer = (
                np.append(m["eer"], m["eer_replicates"])
                for m in (metrics, evaluations[distortion, "none", training_mode])
            )
            row = {
                "condition": condition.name,
                "adversity": distortion.name,
                "enhancer": enhancer,
                "training": training_mode,
            }
            if enhancer != "none":
                row |= results.build_paired_cells(
                    vs_none=eer - baseline_eer,
                    cut=results.compute_relative_reduction(baseline_eer, eer),
                )
            table.append(metrics | row | {"speech": self.study.speech_type})
        return table
