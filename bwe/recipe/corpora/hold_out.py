"""Holding out dev and eval speakers from a corpus that lacks those splits."""

import hashlib

from bwe.errors import BweError
from bwe.extend.pretrained import is_training_speaker
from bwe.recipe.corpora.corpus import Clip, SplitRequirements

_HELD_OUT_FRACTIONS = {"eval": 0.2, "dev": 0.1}
_MAX_HELD_OUT_SPEAKERS = 200
_DEV_FRACTION, _MAX_DEV_SPEAKERS = 0.15, 40  # When nothing is trained.


def group_by_speaker(clips: list[Clip]) -> dict[str, list[Clip]]:
    groups: dict[str, list[Clip]] = {}
    for clip in clips:
        groups.setdefault(clip.speaker, []).append(clip)
    return groups


def list_eligible_speakers(groups: dict[str, list[Clip]]) -> list[str]:
    """Return the speakers eligible for trials, multi-session speakers first, in hash order.

    A speaker needs two clips, and must not be a training speaker of the bundled extenders.
    """

    def get_sort_key(speaker: str) -> tuple[bool, bytes]:
        sessions = {clip.session for clip in groups[speaker]}
        return len(sessions) < 2, hashlib.sha256(speaker.encode()).digest()

    eligible_speakers = (
        s for s, clips in groups.items() if clips[1:] and not is_training_speaker(clips[0].name)
    )
    return sorted(eligible_speakers, key=get_sort_key)


def add_missing_splits(
    splits: dict[str, list[Clip]],
    is_training: bool,
    requirements: SplitRequirements,
    location: object,
    layout: str,
) -> None:
    """Move speakers from train to the missing splits, modifying `splits` in place.

    Unless `is_training`, eval gets all speakers except a small dev split, which is created if
    `requirements.needs_dev` and there are enough speakers.
    """
    speaker_count = len({clip.speaker for clips in splits.values() for clip in clips})
    groups = group_by_speaker(splits.pop("train", []))
    candidates = [
        s for s in list_eligible_speakers(groups) if not requirements.is_training_speaker(s)
    ]
    train_speaker_count = len(groups)
    overlap_count = sum(
        requirements.is_training_speaker(s) or is_training_speaker(clips[0].name)
        for s, clips in groups.items()
    )

    def move_speakers(split: str, speakers: list[str]) -> None:
        splits[split] = [clip for speaker in sorted(speakers) for clip in groups.pop(speaker)]

    if is_training:
        missing_splits = [split for split in _HELD_OUT_FRACTIONS if split not in splits]
        for remaining_count, split in zip(
            range(len(missing_splits), 0, -1), missing_splits, strict=True
        ):
            count = min(
                round(_HELD_OUT_FRACTIONS[split] * train_speaker_count),
                _MAX_HELD_OUT_SPEAKERS,
                len(candidates) - 2 * (remaining_count - 1),
            )
            move_speakers(split, candidates[: max(count, 2)])
            candidates = candidates[max(count, 2) :]
        splits["train"] = [clip for clips in groups.values() for clip in clips]
    else:
        spare_count = len(candidates) if "eval" in splits else len(candidates) - 2
        if requirements.needs_dev and "dev" not in splits and spare_count >= 2:
            count = min(round(_DEV_FRACTION * len(candidates)), _MAX_DEV_SPEAKERS)
            move_speakers("dev", candidates[: max(count, 2)])
        if "eval" not in splits:
            move_speakers("eval", list(groups))
    for split, clips in splits.items():
        if len({clip.speaker for clip in clips}) < 2:
            overlap_clause = (
                f", but {overlap_count} were used to train the extractor or the bundled extenders"
                if overlap_count
                else ""
            )
            raise BweError(
                f"{location}: found {speaker_count} speaker(s){overlap_clause}, "
                f"which leaves fewer than two for {split}; "
                f"provide at least {'six' if is_training else 'two'} with two clips each ({layout})"
            )
