"""Stage 10: i-vectors and x-vectors within and across channels, adapted, normalised and fused."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations_with_replacement, groupby, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bwe.audio import write_audio
from bwe.augment import Narrow, Reverb
from bwe.augment.synthetic import generate_room
from bwe.backend.calibration import Calibration
from bwe.backend.scorer import EmbeddingSample, Scorer
from bwe.data import read_table, write_table
from bwe.data.ark import ArkWriter, read_embeddings
from bwe.embed.pipeline import EmbeddingInput, embed_clips
from bwe.forensic.sources import subsample_by_speaker
from bwe.metrics import evaluate
from bwe.models.load import load_extractor, load_scorer
from bwe.pipe.entry import Pipe, run_pipes
from bwe.pipe.sources import list_sources
from bwe.pipe.transforms import get_pipe_versions
from bwe.recipe.engine.step import ShardedStep, Step
from bwe.recipe.engine.task_cache import RESULTS_DIRECTORY, Task
from bwe.recipe.plan.conditions import get_forensic_systems
from bwe.recipe.plan.trial_sets import TrialSet
from bwe.recipe.report import results
from bwe.util.progress import Progress, track_progress

CHANNELS = ("wideband", "far", "telephone")
_SPLITS = ("train", "dev", "eval")
_DIRECTORY = "exp/forensic"
_ROOM_SEEDS = range(1000, 1040)  # Seeds that augmentation never uses.


class _EmbeddingKey(NamedTuple):
    system: str
    split: str
    channel: str
    utt: str


class ForensicEmbeddings(ShardedStep[None]):
    """Embeds dev, eval and a subset of train through each channel, with both extractors."""

    def list_tasks(self) -> list[Task[None]]:
        if not (systems := get_forensic_systems(self.study)):
            return []
        dependencies = (
            *(f"train/{s.name}" for s in systems.values()),
            *(f"data/{s}" for s in _SPLITS),
        )
        dependencies += ("features/eval",)  # Its fingerprint covers the front-end versions.
        settings = [self.conf.recipe.adaptation_clips, get_pipe_versions()]
        return [Task(_DIRECTORY, _DIRECTORY, None, settings, dependencies)]

    def iterate_units(self, tasks: list[Task[None]]) -> Iterable[tuple[str, list[Any]]]:
        for seed in _ROOM_SEEDS:
            write_audio(self.state_directory / f"room{seed}.wav", generate_room(seed))
        for split in _SPLITS:
            sources = list_sources(self.work_dir / "data" / split)
            if split == "train":
                sources = subsample_by_speaker(sources, self.conf.recipe.adaptation_clips)
            for source in sources:
                yield source.key, [split, source.key, str(source.pipe)]

    def process_units(
        self, tasks: list[Task[None]], units: list[Any], job_index: int, progress: Progress
    ) -> None:
        extractors = {
            name: load_extractor(self.work_dir / system.directory)
            for name, system in get_forensic_systems(self.study).items()
        }

        def generate_clips() -> Iterator[EmbeddingInput[_EmbeddingKey]]:
            for split, utt, entry in track_progress(units, progress):
                seed = _ROOM_SEEDS[zlib.crc32(utt.encode()) % len(_ROOM_SEEDS)]
                pipe = Pipe.parse(entry)
                reverb = Reverb(str(self.state_directory / f"room{seed}.wav"))
                pipes = pipe, pipe.append_steps(reverb), pipe.append_steps(Narrow("g711"))
                channel_clips = run_pipes((utt, channel_pipe) for channel_pipe in pipes)
                for channel, (_, audio) in zip(CHANNELS, channel_clips, strict=True):
                    for system, extractor in extractors.items():
                        key = _EmbeddingKey(system, split, channel, utt)
                        yield EmbeddingInput(key, extractor, audio)

        outputs = embed_clips(
            generate_clips(),
            get_name=lambda key: key.utt,
            is_optional=lambda key: key.split == "train",
        )
        ark_name = f"vectors.{job_index}.ark"
        skipped_clips = {(split, utt) for split, utt, _ in units}
        with (self.get_temp_directory(tasks[0]) / ark_name).open("wb") as file:
            writer = ArkWriter(file, self.work_dir / _DIRECTORY / ark_name)
            for clip, group in groupby(outputs, lambda output: (output[0].split, output[0].utt)):
                if len(clip_results := dict(group)) == len(CHANNELS) * len(extractors):
                    skipped_clips.remove(clip)
                    for key, result in clip_results.items():
                        writer.write("/".join(key), result.embedding)
        for _, utt in skipped_clips:
            self.add_note(f"{utt} has no speech, so it is excluded from the adaptation set")
        self.write_shard(tasks[0], "vectors.scp", job_index, writer.index)

    def merge_outputs(self, task: Task[None], job_count: int) -> None:
        merged_table = self.read_shards(task, "vectors.scp", job_count)
        for group in product(get_forensic_systems(self.study), _SPLITS, CHANNELS):
            prefix = "/".join([*group, ""])
            table = {
                key.removeprefix(prefix): location
                for key, location in merged_table.items()
                if key.startswith(prefix)
            }
            write_table(self.get_temp_directory(task) / f"{'.'.join(group)}.scp", table)


class ForensicTable(Step[None]):
    """Adaptation and the cohort use train, and fusion uses dev, so their speakers are disjoint."""

    def list_tasks(self) -> list[Task[None]]:
        systems = get_forensic_systems(self.study).values()
        backends = (f"backend/{system.name}" for system in systems)
        dependencies = (_DIRECTORY, "trials/dev", "trials/eval", *backends)
        task = Task("results/forensic", RESULTS_DIRECTORY, None, None, dependencies)
        return [task] if systems else []

    def run_task(self, task: Task[None], output_directory: Path, progress: Progress) -> None:
        rows, trial_sets = [], (TrialSet(self.work_dir, "dev"), TrialSet(self.work_dir, "eval"))
        for channels in track_progress(list(combinations_with_replacement(CHANNELS, 2)), progress):
            rows += self._build_rows(channels, *trial_sets)
        metric_names = "eer", "min_dcf", "cut", "vs_recentred", "vs_best"
        metric_columns = results.list_interval_columns(*metric_names)
        columns = ["enrol", "test", "system", "variant", *metric_columns, "speech"]
        results.write_tsv(output_directory / "forensic.tsv", columns, rows)

    def _read_embeddings(
        self, system: str, split: str, channel: str
    ) -> tuple[list[str], np.ndarray]:
        return read_embeddings(self.work_dir / _DIRECTORY / f"{system}.{split}.{channel}.scp")

    def _build_scorers(self, system: str, channels: tuple[str, ...]) -> dict[str, Scorer]:
        scorer = load_scorer(self.work_dir / get_forensic_systems(self.study)[system].directory)
        utt2spk, samples = read_table(self.work_dir / "data/train/utt2spk"), {}
        for channel in dict.fromkeys(channels):
            utts, embeddings = self._read_embeddings(system, "train", channel)
            samples[channel] = EmbeddingSample(embeddings, [utt2spk[utt] for utt in utts])
        unlabelled = {channel: EmbeddingSample(s.embeddings) for channel, s in samples.items()}
        enrol, test = (samples[channel] for channel in channels)
        return {
            "plain": scorer,
            "recentred": scorer.recentre_on_samples(enrol, test),
            "normalised": scorer.add_snorm(enrol.embeddings, test.embeddings),
            "adapted-unlabelled": replace(scorer, adapts_plda=True).adapt_to_samples(
                *(unlabelled[channel] for channel in channels)
            ),
            "adapted": scorer.adapt_to_samples(enrol, test),
        }

    def _compute_scores(
        self, system: str, channels: tuple[str, ...], trial_sets: list[TrialSet]
    ) -> dict[str, list[np.ndarray]]:
        """Return each variant's scores on each of `trial_sets`."""
        scorers, scores = self._build_scorers(system, channels), dict[str, list[np.ndarray]]()
        for trial_set in trial_sets:
            enrol, test = (
                self._read_embeddings(system, trial_set.split, channel)[1] for channel in channels
            )
            for variant, scorer in scorers.items():
                trial_scores = trial_set.index.compute_scores(scorer, enrol, test)
                scores.setdefault(variant, []).append(trial_scores)
        return scores

    def _build_rows(
        self, channels: tuple[str, ...], dev_set: TrialSet, eval_set: TrialSet
    ) -> list[results.Row]:
        scores_by_system = {
            s: self._compute_scores(s, channels, [dev_set, eval_set])
            for s in get_forensic_systems(self.study)
        }
        evaluations = {}
        for variant in scores_by_system["xvector"]:
            variant_scores = (scores[variant] for scores in scores_by_system.values())
            dev_scores, eval_scores = map(np.column_stack, zip(*variant_scores, strict=True))
            fusion = Calibration.fit(dev_scores, dev_set.trials.is_target)
            all_scores = [*eval_scores.T, fusion.compute_unbounded_llrs(eval_scores)]
            for system, scores in zip([*scores_by_system, "fused"], all_scores, strict=True):
                evaluations[system, variant] = evaluate(eval_set.trials, scores, eval_set.speakers)
        eers = {
            key: np.append(evaluation.values["eer"], evaluation.replicates["eer"])
            for key, evaluation in evaluations.items()
        }
        rows = []
        for (system, variant), evaluation in evaluations.items():
            eer = eers[system, variant]
            row = {"enrol": channels[0], "test": channels[1], "system": system, "variant": variant}
            row |= results.build_paired_cells(
                cut=results.compute_relative_reduction(eers[system, "plain"], eer),
                vs_recentred=eer - eers[system, "recentred"],
            )
            if system == "fused":
                single_eers = (eers[name, variant] for name in scores_by_system)
                best_eer = min(single_eers, key=lambda values: values[0])
                row |= results.build_paired_cells(vs_best=eer - best_eer)
            rows.append(row | evaluation.to_summary() | {"speech": self.study.speech_type})
        return rows
