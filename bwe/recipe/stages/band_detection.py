"""End of stage 0: detect the narrowband clips (real calls) of dev and eval, at any sample rate."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from bwe.audio import NARROWBAND_RATE
from bwe.audio.bandwidth import is_narrowband
from bwe.errors import BweError
from bwe.pipe.entry import Pipe
from bwe.pipe.transforms import get_pipe_versions
from bwe.recipe.engine.step import ShardedStep
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.plan import calls
from bwe.recipe.plan.calls import CallSummary, NarrowbandSides
from bwe.recipe.plan.trial_sets import TrialSet, list_trial_sets
from bwe.util.files import write_lines
from bwe.util.progress import Progress

_MAX_FALSE_NARROWBAND_FRACTION = 0.05
"""Up to this fraction of a split is treated as detector errors, such as on muffled speech."""
_PAIR_DESCRIPTIONS = {
    NarrowbandSides.NONE: "two wideband clips",
    NarrowbandSides.ONE: "a wideband clip and a call",
    NarrowbandSides.BOTH: "two calls",
}


class FindCalls(ShardedStep[None]):
    version = 2
    validates_input = True

    def list_tasks(self) -> list[Task[None]]:
        splits = self.study.test_splits
        dependencies = tuple(
            f"{task_type}/{split}" for task_type in ("data", "trials") for split in splits
        )
        settings = [get_pipe_versions(), self.study.engine, bool(self.conf.recipe.enabled_studies)]
        task = Task(calls.BANDS_DIRECTORY, calls.BANDS_DIRECTORY, None, settings, dependencies)
        return [task] if calls.has_band_detection(self.study) else []

    def iterate_units(self, tasks: list[Task[None]]) -> Iterable[tuple[str, list[Any]]]:
        data_dirs = (f"data/{split}" for split in self.study.test_splits)
        for source, (entry, index, utt) in self.iterate_pipe_units(data_dirs):
            pipe = Pipe.parse(entry)  # The last step, dropped below, resamples to 16 kHz.
            yield source, [str(replace(pipe, steps=pipe.steps[:-1])), index, utt]

    def process_units(
        self, tasks: list[Task[None]], units: list[Any], job_index: int, progress: Progress
    ) -> None:
        tables: list[dict[str, str]] = [{} for _ in self.study.test_splits]
        for index, utt, audio in self.load_clips(units, progress):
            detected_band = "seems-narrow" if is_narrowband(audio) else "wide"
            tables[index][utt] = "narrow" if audio.rate <= NARROWBAND_RATE else detected_band
        for split, table in zip(self.study.test_splits, tables, strict=True):
            self.write_shard(tasks[0], split, job_index, table)

    def merge_outputs(self, task: Task[None], job_count: int) -> None:
        temp_directory = self.get_temp_directory(task)
        narrowband_utts, dev_bands = {}, list[str]()
        for split in self.study.test_splits:
            utt2band = self.read_shards(task, split, job_count)
            narrowband_utts[split] = self._select_narrowband_utts(split, utt2band)
            utts = narrowband_utts[split]
            write_lines(temp_directory / f"{split}.narrowband", sorted(utts))
            if split == "dev":
                dev_bands = sorted({"narrow" if utt in utts else "wide" for utt in utt2band})
        if self.study.kaldi and any(narrowband_utts.values()):
            raise BweError(f"{self.study.corpus}: contains real calls; use --engine native")
        recipe = self.conf.recipe
        if recipe.enabled_studies and any(narrowband_utts.values()):
            raise BweError(
                f"{self.study.corpus}: contains real calls, but the optional studies need wideband "
                "speech; disable them in recipe.conf"
            )
        all_trial_sets = list_trial_sets(self.study)
        eval_counts, *_ = [
            self._count_trials(trial_set, narrowband_utts[trial_set.split])
            for trial_set in all_trial_sets
        ]
        is_call_majority = sum(eval_counts.values()) > 2 * eval_counts.get(NarrowbandSides.NONE, 0)
        CallSummary(tuple(eval_counts), is_call_majority, tuple(dev_bands)).write(temp_directory)

    def _select_narrowband_utts(self, split: str, utt2band: dict[str, str]) -> set[str]:
        narrowband_utts = {utt for utt, band in utt2band.items() if band != "wide"}
        max_error_count = max(_MAX_FALSE_NARROWBAND_FRACTION * len(utt2band), 1)
        if "narrow" in utt2band.values() or len(narrowband_utts) > max_error_count:
            self.add_note(
                f"{len(narrowband_utts)} of {len(utt2band)} clips of {split} "
                "are real narrowband audio"
            )
            return narrowband_utts
        if narrowband_utts:
            self.add_note(
                f"these clips of {split} seem narrowband, but are too few to count as real calls "
                "and are treated as wideband: " + " ".join(sorted(narrowband_utts))
            )
        return set()

    def _count_trials(
        self, trial_set: TrialSet, narrowband_utts: set[str]
    ) -> dict[NarrowbandSides, int]:
        """Return the trial count of each subset that has an EER, and report the other subsets."""
        trial_counts = np.bincount(
            trial_set.count_narrowband_sides(narrowband_utts), minlength=len(NarrowbandSides)
        )
        subsets = trial_set.partition_by_bandwidth(narrowband_utts)
        if not subsets:
            raise BweError(
                f"{trial_set.path}: its target and non-target trials differ in their bandwidths, "
                "so an EER would measure bandwidth; provide both target and non-target trials "
                "for at least one pair of bandwidths"
            )
        for sides, description in _PAIR_DESCRIPTIONS.items():
            if trial_counts[sides] and sides not in subsets:
                self.add_note(
                    f"{trial_counts[sides]} trial(s) of {trial_set.name} pair {description}, "
                    "and are not scored, since they are all targets or all non-targets"
                )
        return {sides: int(trial_counts[sides]) for sides in subsets}
