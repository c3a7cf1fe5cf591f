"""A directory of <speaker>/<session>/<clip> audio files, with or without predefined splits."""

import re
from pathlib import Path

from bwe.audio import list_audio_paths
from bwe.audio.io import list_audio_names
from bwe.augment.noise_corpus import DISTORTION_DIRECTORIES, NoiseCorpus
from bwe.errors import BweError
from bwe.recipe.corpora import hold_out, trial_lists
from bwe.recipe.corpora.corpus import (
    Clip,
    Corpus,
    Split,
    SplitRequirements,
    require_disjoint_speakers,
)

LAYOUT = (
    "expected <speaker>/<session>/<clip>, either directly in the corpus directory "
    "or in its train/, dev/ and eval/"
)
_INVALID_PATH_CHARS = re.compile(r"[\n\r\ud800-\udfff]")
_GROUP_PATTERNS = {
    "sex": r"[mfw]|(fe)?males?|(wo)?m[ae]n|boys|girls|child(ren)?|other|unknown",
    "split": r"(train(ing)?|dev(el|elopment)?|val(id|idation)?|test(ing)?|eval(uation)?)"
    r"([-_]?(set|data|clean|other|\d+))*",
    "language": r"(ar|ca|cs|cy|da|de|el|en|es|eu|fa|fi|fr|he|hi|hu|it|ja|ko|nl|no|pl|pt|ro|ru|sv|sw"
    r"|ta|th|tr|uk|vi|zh|ara|cmn|deu|eng|fra|ita|jpn|kor|nld|por|rus|spa|zho)([-_][a-z]{2})?"
    r"|(mls_)?(arabic|cantonese|chinese|dutch|english|french|german|hindi|italian|japanese|korean"
    r"|mandarin|polish|portuguese|russian|spanish|swedish|turkish)",
    "group": r"(dr|group|part|batch|subset)[-_]?(\d+)|group[-_]?[a-z]",
}
"""Directory names that denote a set of speakers, by the placeholder that describes them."""
_SPEAKER_PATTERN = r"(spkr?|speaker|talker|subject)[-_ ]?\d+|id\d{5}"
_SESSION_PATTERN = r"(sess(ion)?|day|call|take|rec(ording)?|chapter)[-_ ]?\d+|\d{4}-\d\d-\d\d.*"


def read_directory_corpus(root: Path, requirements: SplitRequirements) -> Corpus:
    """Read a corpus directory. If nothing is trained, the result has no train split or noises."""
    splits = {}
    for name, clips in scan_splits(root, requirements).items():
        split = splits[name] = Split.from_clips(clips)
        split.is_held_out = not (root / name).is_dir()
        trials_path, enrolment_path = root / f"{name}_trials.txt", root / f"{name}_enroll.txt"
        if name != "train" and trials_path.exists():
            resolver = trial_lists.ClipNameResolver(split.clips, name)
            if enrolment_path.exists():
                split.models = trial_lists.read_models(enrolment_path, split.clips, resolver)
            split.trial_lists = {
                "": trial_lists.read_trial_list(trials_path, split.clips, resolver)
            }
        elif name != "train" and enrolment_path.exists():
            raise BweError(f"{enrolment_path}: no trials use these models; add {trials_path.name}")
    return build_corpus_with_noises(root, splits)


def build_corpus_with_noises(root: Path, splits: dict[str, Split]) -> Corpus:
    """Build a corpus from `splits`, with the noises in `root` if there is a train split."""
    if "train" not in splits:
        return Corpus(splits)
    noise_files = NoiseCorpus.from_directory(root).files
    return Corpus(splits, {name: noise_files.get(name, []) for name in DISTORTION_DIRECTORIES})


def scan_splits(root: Path, requirements: SplitRequirements) -> dict[str, list[Clip]]:
    """Return the clips of each split. Missing splits are held out from train, by speaker."""
    existing_splits = [split for split in ("train", "dev", "eval") if (root / split).is_dir()]
    is_training = requirements.uses_train_split("train" in existing_splits)
    missing_split = "train" if is_training else "eval"
    if existing_splits and not {"train", missing_split} & set(existing_splits):
        raise BweError(f"{root}: has {existing_splits[0]}/ but no {missing_split}/; {LAYOUT}")
    if existing_splits:
        splits = {
            split: list_clips(root / split, list_audio_names(root / split))
            for split in existing_splits
        }
        known_names = [*existing_splits, *DISTORTION_DIRECTORIES.values()]
        for directory in sorted(root.glob("[!._]*/")):
            if directory.name not in known_names and list_audio_paths(directory):
                raise BweError(
                    f"{directory}: contains audio that no stage would use; "
                    "move it away, or name it one of eval, dev, "
                    f"{', '.join(DISTORTION_DIRECTORIES.values())}"
                )
    else:
        noise_prefixes = tuple(f"{name}/" for name in DISTORTION_DIRECTORIES.values())
        clips = list_clips(
            root, [name for name in list_audio_names(root) if not name.startswith(noise_prefixes)]
        )
        is_eval_only = not is_training and (root / "eval_trials.txt").exists()
        splits = {"eval" if is_eval_only else "train": clips}
    require_disjoint_speakers(splits)
    hold_out.add_missing_splits(splits, is_training, requirements, root, LAYOUT)
    return splits


def list_clips(root: Path, names: list[str], layout: str = LAYOUT) -> list[Clip]:
    if not names:
        raise BweError(f"{root}: contains no audio; {layout}")
    clips = [Clip.from_relative_path(root, name) for name in names]
    for clip in clips:
        if "/" not in clip.name:
            raise BweError(f"{clip.source}: is not in a speaker directory; {layout}")
        if _INVALID_PATH_CHARS.search(clip.source):
            raise BweError(f"{clip.source!a}: this path is not valid in wav.scp; rename the file")
    _reject_grouped_speakers(root, names, layout)
    return clips


def _reject_grouped_speakers(root: Path, names: list[str], layout: str) -> None:
    """Raise `BweError` if the directories in `root` are sets of speakers, such as male and female.

    Only names decide, since a few speakers with many sessions each have the same tree shape.
    """
    if not all(name.count("/") > 1 for name in names):
        return
    directories = {tuple(name.split("/", 2)[:2]) for name in names}
    parents, children = (sorted(set(level)) for level in zip(*directories, strict=True))

    def match_all(pattern: str, level: list[str]) -> bool:
        return all(re.fullmatch(pattern, name, re.IGNORECASE) for name in level)

    group_types = [name for name, pattern in _GROUP_PATTERNS.items() if match_all(pattern, parents)]
    if match_all(_SPEAKER_PATTERN, children) and not match_all(_SPEAKER_PATTERN, parents):
        group_types.append("group")
    if group_types and not match_all(_SESSION_PATTERN, children):
        raise BweError(
            f"{root}: is laid out as <{group_types[0]}>/<speaker>/..., so {', '.join(parents[:4])} "
            f"would count as speakers; move or link the speaker directories up one level, or "
            f"rename these directories if they are speakers ({layout})"
        )
