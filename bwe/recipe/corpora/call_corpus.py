"""A corpus of calls: enrol/<speaker>/<clip>, eval/<call>, eval_trials.txt, and likewise dev."""

from collections import Counter
from pathlib import Path

from bwe.audio.io import remove_audio_suffix, require_audio_names
from bwe.errors import BweError
from bwe.pipe.entry import MIXED_AUDIO_CHANNELS, Pipe
from bwe.recipe.corpora import directory_corpus, trial_lists
from bwe.recipe.corpora.corpus import (
    Clip,
    Corpus,
    Split,
    SplitRequirements,
    require_disjoint_speakers,
)

LAYOUT = (
    "a corpus of calls needs enrol/<speaker>/<clip>, eval/<call>, and eval_trials.txt with "
    "lines of '<speaker> <call> target|nontarget'"
)


def is_call_corpus(root: Path) -> bool:
    return (root / "enrol").is_dir() and (root / "eval").is_dir()


def read_call_corpus(root: Path, requirements: SplitRequirements, audio_channel: int) -> Corpus:
    """Read a call corpus. Dev and eval each contain all enrolment clips, and their own calls."""
    if not (root / "eval_trials.txt").is_file():
        raise BweError(f"{root}: has no eval_trials.txt; {LAYOUT}")
    enrolments = directory_corpus.list_clips(
        root / "enrol", require_audio_names(root / "enrol"), LAYOUT
    )
    split_names = [name for name in ("eval", "dev") if (root / f"{name}_trials.txt").is_file()]
    splits = {name: _read_split(root, name, enrolments, audio_channel) for name in split_names}
    if "dev" not in splits and (root / "dev").is_dir():
        splits["eval"].note = "dev/ is not used, since there is no dev_trials.txt"
    if requirements.uses_train_split(has_train := (root / "train").is_dir()):
        if not has_train:
            raise BweError(f"{root}: has no train/ to train an extractor on; add --extractor MODEL")
        clips = directory_corpus.list_clips(root / "train", require_audio_names(root / "train"))
        require_disjoint_speakers({"train": clips, "enrol": enrolments})
        splits["train"] = Split.from_clips(clips)
    return directory_corpus.build_corpus_with_noises(root, splits)


def _read_split(root: Path, split_name: str, enrolments: list[Clip], audio_channel: int) -> Split:
    """A call's wav.scp entry mixes its audio channels; the diariser reads them separately."""
    calls, used_names = [], {clip.speaker for clip in enrolments}
    for file in require_audio_names(root / split_name):
        pipe = Pipe(
            str(root / split_name / file), audio_channel=audio_channel or MIXED_AUDIO_CHANNELS
        )
        stem = str(remove_audio_suffix(Path(file)))
        if stem in used_names:
            raise BweError(
                f"{root / split_name / file}: {stem!r} names another call or a speaker too, "
                "so trials would be ambiguous; rename it"
            )
        used_names.add(stem)
        calls.append(Clip(str(pipe), f"{split_name}/{file}", stem, file))
    split = Split.from_clips([*enrolments, *calls])
    utts = list(split.clips)
    for utt in utts[: len(enrolments)]:
        split.models.setdefault(split.utt2spk[utt], []).append(utt)
    for utt in utts[len(enrolments) :]:  # A call's utterance id is its speaker id.
        call_id = split.utt2spk.pop(utt)
        split.clips[call_id], split.utt2spk[call_id] = split.clips.pop(utt), call_id
    split.has_calls = True
    resolver = trial_lists.ClipNameResolver(split.clips, split_name)
    for utt, clip in split.clips.items():
        resolver.add_name(clip.speaker, split.utt2spk[utt])
    trials = trial_lists.read_trial_list(root / f"{split_name}_trials.txt", split.clips, resolver)
    split.trial_lists = {"": trials}

    # Confidence intervals need one speaker per call: use the target speaker with the fewest
    # calls, who is assumed to be the customer.
    targets = trials.select_rows(trials.is_target)
    call_counts = Counter(targets.enrol)
    pairs = sorted(zip(targets.test, targets.enrol, strict=True), key=lambda p: -call_counts[p[1]])
    split.speaker_labels = split.utt2spk | dict(pairs)
    return split
