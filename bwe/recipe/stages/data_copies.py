"""Stages 1 and 2: data dirs whose wav.scp pipes band-limit, extend or corrupt source audio."""

import zlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bwe.augment import NoiseCorpus, Speed
from bwe.data import DataDir, read_table, tools
from bwe.extend import Extender, External, compute_extender_identity
from bwe.pipe.data_dirs import append_pipe_steps
from bwe.pipe.entry import Pipe
from bwe.pipe.transforms import get_step_name
from bwe.pipe.views import View
from bwe.recipe.engine.step import Step
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.plan.conditions import list_processed_views, list_trainable_systems
from bwe.recipe.plan.settings import AugmentSettings
from bwe.recipe.plan.systems import get_data_name
from bwe.util.options import to_fingerprint_args
from bwe.util.progress import Progress


class DataDirCopy(NamedTuple):
    """A view of the data dir `source`. A `wideband_fraction` of its clips bypasses the view."""

    source: str
    view: View
    wideband_fraction: float = 0


def build_copy_task(split: str, view: View) -> Task[DataDirCopy]:
    settings: list[object] = []
    for step in view.steps:
        if isinstance(step, Extender):
            settings += [get_step_name(step), *compute_extender_identity(step)]
        else:
            settings.append(to_fingerprint_args(step))
    directory, source = f"data/{get_data_name(split, view)}", f"data/{split}"
    return Task(
        directory, directory, DataDirCopy(source, view), settings, (source,), sources_digest=""
    )


def is_external(view: View) -> bool:
    return any(isinstance(step, External) for step in view.transforms)


class CreateViews(Step[DataDirCopy]):
    """Writes the 8 kHz and extended views of dev and eval."""

    def list_tasks(self) -> list[Task[DataDirCopy]]:
        views = [view for view in list_processed_views(self.study) if not is_external(view)]
        return [build_copy_task(split, view) for split in self.study.test_splits for view in views]

    def run_task(self, task: Task[DataDirCopy], output_directory: Path, progress: Progress) -> None:
        copy = task.payload
        source = DataDir.read(self.work_dir / copy.source)
        data = append_pipe_steps(source, *copy.view.steps)
        if copy.wideband_fraction:
            # Select by clean clip: its copies share its VAD, and band-limiting can add a sample.
            rng = np.random.default_rng(self.conf.augment.seed)
            utt2clean = source.tables["utt2clean"]
            wideband_utts = {
                u for u in sorted(set(utt2clean.values())) if rng.random() < copy.wideband_fraction
            }
            data.wav.update(
                {utt: source.wav[utt] for utt in utt2clean if utt2clean[utt] in wideband_utts}
            )
        data.write(output_directory)


class CreateNarrowbandTrainingData(CreateViews):
    """Writes the training data of Down (all narrowband) and the mixed systems (half narrowband)."""

    def list_tasks(self) -> list[Task[DataDirCopy]]:
        tasks = []
        for system in list_trainable_systems(self.study):
            task = build_copy_task("train_aug", system.view)
            if wideband_fraction := system.wideband_fraction:
                payload = task.payload._replace(wideband_fraction=wideband_fraction)
                task = replace(task, payload=payload, settings=[task.settings, wideband_fraction])
            if system.view.steps:
                tasks.append(task)
        return tasks


class Augment(Step[tuple[AugmentSettings, int]]):
    """Writes data/train_aug: speed-perturbed train, each clip clean and in corrupted copies."""

    def list_tasks(self) -> list[Task[tuple[AugmentSettings, int]]]:
        dependencies = ("data/train", "sounds/all")
        conf, max_utterances = self.conf.augment, 0
        if self.study.pretrained:  # Only a back end is trained, without speed-perturbed speakers.
            conf = replace(conf, speeds=())
            max_utterances = self.conf.backend.max_utterances // (1 + conf.copies)
        settings = [*to_fingerprint_args(conf), *([max_utterances] if max_utterances else [])]
        task = Task(
            "data/train_aug",
            "data/train_aug",
            (conf, max_utterances),
            settings,
            dependencies,
            sources_digest="",
        )
        return [task] if list_trainable_systems(self.study) else []

    def run_task(
        self, task: Task[tuple[AugmentSettings, int]], output_directory: Path, progress: Progress
    ) -> None:
        (conf, max_utterances), source = task.payload, DataDir.read(self.work_dir / "data/train")
        if 0 < max_utterances < len(source.utt2spk):
            source = tools.sample(source, max_utterances, conf.seed)
        copy_count = len(source.utt2spk) * (1 + len(conf.speeds)) * conf.copies
        keep_mask = iter(
            np.random.default_rng(conf.seed).permutation(copy_count)
            < (conf.max_copies or copy_count)
        )
        tables = {
            noise_type: read_table(self.work_dir / f"data/sounds/{noise_type}.scp")
            for noise_type in conf.kinds
        }
        noises = NoiseCorpus(
            {noise_type: list(table.values()) for noise_type, table in tables.items()}
        )
        noise_types = noises.distortions
        wav, utt2spk, utt2clean = {}, {}, {}
        for utt, speaker in source.utt2spk.items():
            rng = np.random.default_rng([conf.seed, zlib.crc32(utt.encode())])
            original_pipe = Pipe.parse(source.wav[utt])
            for speed in (1, *conf.speeds):
                # Each speed counts as a new speaker. No id of data/train contains ':' or '+'.
                prefix = "" if speed == 1 else f"sp{speed}:"
                clean_pipe = (
                    original_pipe if speed == 1 else original_pipe.append_steps(Speed(speed))
                )
                pipes = {prefix + utt: clean_pipe}
                order = rng.permutation(len(noise_types))
                for copy_index in range(conf.copies if noise_types else 0):
                    noise_type = noise_types[order[copy_index % len(noise_types)]]
                    if next(keep_mask):
                        pipes[f"{prefix}{utt}+{noise_type}{copy_index}"] = clean_pipe.append_steps(
                            *noises.sample_transforms(noise_type, rng)
                        )
                for name, pipe in pipes.items():
                    wav[name], utt2spk[name] = str(pipe), prefix + speaker
                    utt2clean[name] = prefix + utt
        data = DataDir({"wav.scp": wav, "utt2spk": utt2spk, "utt2clean": utt2clean})
        data.write(output_directory)
