"""The trial lists of a work dir, with indices into the embeddings of any view."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path

import numpy as np

from bwe.commands.scoring import TrialIndex
from bwe.data import read_table
from bwe.data.trials import Trials, read_trials
from bwe.recipe.plan.calls import NarrowbandSides, read_narrowband_clips
from bwe.recipe.plan.study import Study, read_diarised_lists


def read_speaker_labels(data_dir: Path) -> dict[str, str]:
    """Return each utterance's speaker for the bootstrap, from utt2person or else utt2spk."""
    utt2person_path = data_dir / "utt2person"
    return read_table(utt2person_path if utt2person_path.exists() else data_dir / "utt2spk")


class TrialSet:
    """One trial list. `label` is empty for a split's `trials`, and `.E` for its `trials.E`."""

    def __init__(self, work_dir: Path, split: str, label: str = "") -> None:
        self.work_dir, self.split, self.label, self.name = work_dir, split, label, split + label
        self.path = work_dir / "data" / split / f"trials{label}"
        self.is_complete = True

    @cached_property
    def trials(self) -> Trials:
        return read_trials(self.path)

    @cached_property
    def is_diarised(self) -> bool:
        """Whether a trial's score is the maximum over the parties in its test file."""
        return self.path.name in read_diarised_lists(self.work_dir, self.split)

    @cached_property
    def utts(self) -> list[str]:
        """The utterance ids, in the order of the embeddings of every view of the split."""
        return list(read_table(self.path.with_name("utt2spk")))

    @cached_property
    def index(self) -> TrialIndex:
        model2utt = read_table(self.path.with_name("model2utt"))
        return TrialIndex(self.trials, self.utts, self.utts, model2utt)

    @cached_property
    def speakers(self) -> dict[str, str]:
        utt2spk = read_speaker_labels(self.path.parent)
        return {model: utt2spk[utts[0]] for model, utts in self.index.models.items()} | utt2spk

    def count_narrowband_sides(self, narrowband_utts: Collection[str]) -> np.ndarray:
        """Return the `NarrowbandSides` value of each trial, shaped (trials,).

        An enrolment model counts as narrowband if any of its utterances is.
        """
        mask = np.array([utt in narrowband_utts for utt in self.utts], float)
        enrol_indices, test_indices = self.index.pairs
        is_enrol_narrowband = self.index.average_enrolments(mask[:, None])[enrol_indices, 0] > 0
        return is_enrol_narrowband + mask[test_indices].astype(int)

    def partition_by_bandwidth(
        self, narrowband_utts: Collection[str]
    ) -> dict[NarrowbandSides, TrialSet]:
        """Partition the trials by `NarrowbandSides`.

        A subset is omitted unless it has both target and non-target trials.
        """
        if not narrowband_utts:
            return {NarrowbandSides.NONE: self}
        subsets, side_counts = {}, self.count_narrowband_sides(narrowband_utts)
        for sides in NarrowbandSides:
            if len(set(self.trials.is_target[side_counts == sides].tolist())) == 2:
                subset = subsets[sides] = TrialSet(self.work_dir, self.split, self.label)
                subset.trials = self.trials.select_rows(side_counts == sides)
                subset.is_complete = all(side_counts == sides)
        return subsets


def list_trial_sets(study: Study) -> list[TrialSet]:
    """Return the primary trial lists of eval and any dev, then the additional lists of eval."""
    labels = sorted(path.suffix for path in (study.work_dir / "data/eval").glob("trials.*"))
    primary_sets = [TrialSet(study.work_dir, split) for split in study.test_splits]
    return primary_sets + [TrialSet(study.work_dir, "eval", label) for label in labels]


def list_diarised_splits(study: Study) -> list[str]:
    return [split for split in study.test_splits if read_diarised_lists(study.work_dir, split)]


def partition_trial_sets(study: Study) -> dict[str, dict[NarrowbandSides, TrialSet]]:
    """Return `partition_by_bandwidth` of every trial set, by the set's name."""
    return {
        trial_set.name: trial_set.partition_by_bandwidth(
            read_narrowband_clips(study, trial_set.split)
        )
        for trial_set in list_trial_sets(study)
    }
