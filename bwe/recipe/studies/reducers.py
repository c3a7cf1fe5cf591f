"""Stage 10: the CVAE paper's table of five dimensionality reducers, with and without MVN."""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bwe.audio import Audio
from bwe.augment import Narrow, NoiseCorpus
from bwe.data import DataDir, write_table
from bwe.extend.cvae import Cvae
from bwe.extend.cvae.settings import REDUCERS
from bwe.extend.examples import PairSampler
from bwe.metrics.quality import compute_high_band_distances, compute_pesq
from bwe.pipe.clips import convert_clips_to_audio, load_clips
from bwe.pipe.data_dirs import build_utterance_pipe
from bwe.recipe.engine.step import Step
from bwe.recipe.engine.task_cache import RESULTS_DIRECTORY, Task
from bwe.recipe.plan.trial_sets import read_speaker_labels
from bwe.recipe.report import results
from bwe.util.options import to_fingerprint_args
from bwe.util.progress import Progress
from bwe.util.sampling import subsample_evenly

METRICS = ("hb_lsd_db", "cosh", "mos_lqo")
_VARIANTS = {False: "plain", True: "mvn"}


class Reducers(Step[str]):
    def list_tasks(self) -> list[Task[str]]:
        recipe, dependencies = self.conf.recipe, ("data/train", "data/dev", "data/eval")
        settings = [to_fingerprint_args(self.conf.cvae), recipe.channel[0], recipe.quality_clips]
        names = REDUCERS if recipe.reducer_study else ()
        return [Task(f"exp/cvae/{n}", f"exp/cvae/{n}", n, settings, dependencies) for n in names]

    @cached_property
    def _frames(self) -> Any:
        from bwe.extend.cvae.train import TrainingFrames

        clips = load_clips(self.work_dir / "data/train", max_count=self.conf.cvae.chunks)
        sampler = PairSampler(clips, NoiseCorpus({}), self.conf.cvae.telephone_share)
        return TrainingFrames(sampler, self.conf.cvae)

    @cached_property
    def _dev_clips(self) -> list[Audio]:
        return convert_clips_to_audio(load_clips(self.work_dir / "data/dev", max_count=300))

    def run_task(self, task: Task[str], output_directory: Path, progress: Progress) -> None:
        from bwe.extend.cvae.train import train_reducer, train_regression

        settings = replace(self.conf.cvae, reducer=task.payload)
        encoder = train_reducer(self._frames, settings, progress)
        data = DataDir.read(self.work_dir / "data/eval")
        channel = Narrow(self.conf.recipe.channel[0])
        for mvn, variant in _VARIANTS.items():
            model_path = output_directory / f"{variant}.safetensors"
            variant_settings = replace(settings, mvn=mvn)
            model = train_regression(self._frames, encoder, variant_settings, self._dev_clips)
            model.save(model_path)
            table = {}
            for utt in subsample_evenly(sorted(data.utt2spk), self.conf.recipe.quality_clips):
                original = build_utterance_pipe(data, utt).load_audio()
                extended = Cvae(str(model_path))(channel(original)).quantise()
                length = min(len(original.samples), len(extended.samples))
                pair = original.samples[:length], extended.samples[:length]
                metrics = compute_high_band_distances(*pair) | {"mos_lqo": compute_pesq(*pair)}
                table[utt] = json.dumps(metrics)
            write_table(output_directory / f"utt2quality.{variant}", table)


class ReducerTable(Step[None]):
    def list_tasks(self) -> list[Task[None]]:
        dependencies = tuple(f"exp/cvae/{name}" for name in REDUCERS)
        task = Task("results/reducers", RESULTS_DIRECTORY, None, None, dependencies)
        return [task] if self.conf.recipe.reducer_study else []

    def run_task(self, task: Task[None], output_directory: Path, progress: Progress) -> None:
        utt2spk, rows = read_speaker_labels(self.work_dir / "data/eval"), []
        for mvn, variant in _VARIANTS.items():
            table_paths = {
                name: self.work_dir / f"exp/cvae/{name}/utt2quality.{variant}" for name in REDUCERS
            }
            pca_lsd_db = results.read_clip_values(table_paths["pca"], "hb_lsd_db")
            for name, table_path in table_paths.items():
                row = {"reducer": name, "mvn": str(mvn).lower(), "speech": self.study.speech_type}
                values = {m: results.read_clip_values(table_path, m) for m in METRICS}
                values["vs_pca"] = {u: v - pca_lsd_db[u] for u, v in values["hb_lsd_db"].items()}
                for metric, clip_values in values.items():
                    row |= results.compute_bootstrap_mean(metric, clip_values, utt2spk)
                rows.append(row)
        columns = ["reducer", "mvn", *results.list_interval_columns(*METRICS, "vs_pca"), "speech"]
        results.write_tsv(output_directory / "reducers.tsv", columns, rows)
