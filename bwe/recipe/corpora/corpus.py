"""The common representation of a corpus: clips by split, trial lists and augmentation noises."""

import random
import re
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import combinations
from typing import Literal, NamedTuple

from bwe.audio import WIDEBAND_RATE
from bwe.augment import Resample
from bwe.data import DataDir
from bwe.data.trials import Trials
from bwe.errors import BweError
from bwe.pipe.entry import Pipe

_INVALID_SPEAKER_CHARS, _INVALID_CLIP_CHARS = re.compile(r"[^\w.]"), re.compile(r"[^\w.-]")
_MAX_BABBLE_CLIPS = 200


class Clip(NamedTuple):
    """`source` is a path or a wav.scp entry. `name` identifies the clip in trial lists."""

    source: str
    name: str
    speaker: str
    session: str

    @classmethod
    def from_relative_path(cls, root: object, name: str) -> Clip:
        """Parse `name` as <speaker>/<session>/<clip>. A <speaker>/<clip> is its own session."""
        session = name.rpartition("/")[0] if name.count("/") > 1 else name
        return cls(f"{root}/{name}", name, name.partition("/")[0], session)


@dataclass
class Split:
    """The clips of train, dev or eval by utterance id, with their trials and enrolment models."""

    clips: dict[str, Clip]
    utt2spk: dict[str, str]
    trial_lists: dict[str, Trials] = field(default_factory=dict)
    """The corpus's trial lists, by name. If there are none, the recipe generates trials."""
    models: dict[str, list[str]] = field(default_factory=dict)
    speaker_labels: dict[str, str] = field(default_factory=dict)
    """The true speaker of each model and clip, if `utt2spk` does not identify it."""
    has_calls: bool = False
    """Whether the test side of each trial is a call, which is diarised."""
    is_held_out: bool = False
    """Whether the recipe, rather than the corpus, selected the speakers."""
    note: str = ""
    excluded_clips: dict[str, Clip] = field(default_factory=dict)
    """The clips that were excluded as unreadable or speechless."""

    @classmethod
    def from_clips(cls, clips: list[Clip]) -> Split:
        """Build a split with utterance ids of the form <speaker>-<session>-<clip>.

        Speaker ids contain no character that sorts at or before '-', so sorting by utterance also
        sorts by speaker, as Kaldi requires.
        """
        speaker_ids: dict[str, str] = {}
        used_ids: set[str] = set()
        clips_by_utt, utt2spk = dict[str, Clip](), {}
        for clip in clips:
            if clip.speaker not in speaker_ids:
                speaker_ids[clip.speaker] = _make_unique_id(_to_speaker_id(clip.speaker), used_ids)
                used_ids.add(speaker_ids[clip.speaker])
            stem = clip.name.partition("/")[2].rpartition(".")[0].replace("/", "-")
            utt = _make_unique_id(
                f"{speaker_ids[clip.speaker]}-{_INVALID_CLIP_CHARS.sub('_', stem)}", clips_by_utt
            )
            clips_by_utt[utt], utt2spk[utt] = clip, speaker_ids[clip.speaker]
        return cls(clips_by_utt, utt2spk)

    def is_diarised(self, list_name: str) -> bool:
        """Return whether the list's test files have several speakers, as in SITW's `*-multi`."""
        return self.has_calls or list_name.endswith("-multi")

    def retain_utterances(self, utts: set[str]) -> None:
        self.clips = {utt: clip for utt, clip in self.clips.items() if utt in utts}
        self.utt2spk = {utt: self.utt2spk[utt] for utt in self.clips}

    def to_data_dir(self) -> DataDir:
        """Return a data dir whose wav.scp resamples the clips to 16 kHz."""
        step = Resample(WIDEBAND_RATE)
        wav = {
            utt: str(Pipe.parse(clip.source).append_steps(step)) for utt, clip in self.clips.items()
        }
        return DataDir({"wav.scp": wav, "utt2spk": self.utt2spk})


def _to_speaker_id(name: str) -> str:
    return _INVALID_SPEAKER_CHARS.sub("_", name)


def _make_unique_id(name: str, used_ids: Container[str]) -> str:
    while name in used_ids:
        name += "_"
    return name


@dataclass(frozen=True)
class Corpus:
    """The splits by name, and in `noises` the augmentation files by noise type."""

    splits: dict[str, Split]
    noises: dict[str, list[str]] = field(default_factory=dict)

    @property
    def effective_noises(self) -> dict[str, list[str]]:
        """`noises`, with training clips as babble if the corpus has no babble files."""
        if self.noises.get("babble", True):
            return self.noises
        sources = [clip.source for clip in self.splits["train"].clips.values()]
        stride = -(-len(sources) // _MAX_BABBLE_CLIPS)  # Changing this would retrain every model.
        return self.noises | {"babble": sources[::stride]}


class SplitRequirements(NamedTuple):
    """A study's requirements for the train and dev splits."""

    train: Literal["required", "optional", "unused"] = "required"
    """Required to train an extractor; optional to train a pretrained model's missing back end."""
    needs_dev: bool = True
    """Whether any condition needs a dev split. If the corpus has none, speakers are held out."""
    training_speakers: frozenset[str] = frozenset()
    """The speakers that a user's extractor was trained on."""

    def is_training_speaker(self, speaker: str) -> bool:
        return bool(self.training_speakers) and (
            speaker in self.training_speakers or _to_speaker_id(speaker) in self.training_speakers
        )

    def uses_train_split(self, has_train: bool) -> bool:
        return self.train == "required" or (self.train == "optional" and has_train)


def deduplicate_stems(names: list[str]) -> list[str]:
    """Keep the last of the sorted `names` with each stem, so a WAV converted from m4a is used."""
    return list({name.rpartition(".")[0]: name for name in names}.values())


def build_public_splits(clips: dict[str, list[Clip]], train_utterances: int) -> dict[str, Split]:
    """Build the splits of a public corpus, with at most `train_utterances` (0 is all) in train."""
    require_disjoint_speakers(clips)
    if 0 < train_utterances < len(train_clips := clips.get("train", [])):
        indices = sorted(random.Random(0).sample(range(len(train_clips)), train_utterances))
        clips = clips | {"train": [train_clips[index] for index in indices]}
    return {name: Split.from_clips(split_clips) for name, split_clips in clips.items()}


def require_disjoint_speakers(splits: dict[str, list[Clip]]) -> None:
    """Raise `BweError` if a speaker is in two splits."""
    speakers = {split: {clip.speaker: clip for clip in clips} for split, clips in splits.items()}
    for first_split, second_split in combinations(speakers, 2):
        if shared_speakers := speakers[first_split].keys() & speakers[second_split].keys():
            first_clip, second_clip = (
                speakers[split][min(shared_speakers)] for split in (first_split, second_split)
            )
            raise BweError(
                f"{second_clip.source}: its speaker {second_clip.speaker} is in {second_split}, "
                f"and in {first_split} too ({first_clip.source}), which would bias the results; "
                "keep each speaker in one split"
            )
