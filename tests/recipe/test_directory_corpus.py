from itertools import combinations

import pytest

from bwe.data import tools
from bwe.errors import BweError
from bwe.extend.pretrained import is_training_speaker, read_training_speakers
from bwe.recipe.corpora import directory_corpus, trial_lists
from bwe.recipe.corpora.corpus import Split, SplitRequirements


def create_and_scan_corpus(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return directory_corpus.scan_splits(root, SplitRequirements())


def list_clip_paths(speakers, prefix=""):
    return [
        f"{prefix}{s}/{session}/{n}.wav"
        for s in speakers
        for session in ("a", "b c")
        for n in (1, 2)
    ]


def test_generated_splits_are_disjoint_and_keep_pretrained_speakers_in_train(tmp_path):
    training_speakers = sorted(read_training_speakers())[:14]
    names = list_clip_paths([*training_speakers, *"ABCDEF"])
    splits = create_and_scan_corpus(
        tmp_path, [*names, "noise/hum.wav", "A/a/._1.wav", "A/notes.txt"]
    )
    assert sorted(clip.name for clips in splits.values() for clip in clips) == sorted(names)
    speakers = {split: {clip.speaker for clip in clips} for split, clips in splits.items()}
    assert speakers["train"] == set(training_speakers)
    assert (len(speakers["eval"]), len(speakers["dev"])) == (4, 2)


def test_recognises_librispeech_ids():
    speaker_id = min(s for s in read_training_speakers() if s.startswith("ls"))[2:]
    assert is_training_speaker(f"{speaker_id}/7/{speaker_id}-7-0001.flac")
    assert not is_training_speaker(f"{speaker_id}/monday/call.wav")


def test_arbitrary_speaker_names_give_valid_data_dir(tmp_path):
    splits = create_and_scan_corpus(
        tmp_path / "c", list_clip_paths(["1", "13", "1_2", "1-2", "1 2", "é$'", "a", "a!", "a.b"])
    )
    split = Split.from_clips([clip for clips in splits.values() for clip in clips])
    split.to_data_dir().write(tmp_path / "data")
    assert (len(tools.validate(tmp_path / "data").spk2utt), len(split.clips)) == (9, 36)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["notes.txt"], "contains no audio"),
        (["a.wav"], "is not in a speaker directory"),
        (list_clip_paths("ABCDEF", "wav/"), "found 1 speaker"),
        (
            list_clip_paths([*sorted(read_training_speakers())[:9], "A"]),
            "10 speaker.*but 9 were used to train",
        ),
        (list_clip_paths("ABCD", "train/") + list_clip_paths("DE", "eval/"), "in train too"),
        (
            list_clip_paths("ABCDEF", "train/") + list_clip_paths("GH", "test/"),
            "no stage would use",
        ),
    ],
)
def test_rejects_invalid_layout(tmp_path, names, message):
    with pytest.raises(BweError, match=message):
        create_and_scan_corpus(tmp_path, names)


@pytest.fixture
def clips(tmp_path):
    splits = create_and_scan_corpus(
        tmp_path, list_clip_paths("ABCD", "train/") + list_clip_paths(["X Y", "Z"], "eval/")
    )
    return Split.from_clips(splits["eval"]).clips


def test_generated_trials_are_all_cross_session_pairs(clips):
    trials, is_cross_session = trial_lists.generate_trials(clips)
    expected = {
        (a, b, clips[a].speaker == clips[b].speaker)
        for a, b in combinations(sorted(clips), 2)
        if clips[a].session != clips[b].session
    }
    assert is_cross_session
    assert sorted(zip(trials.enrol, trials.test, trials.is_target, strict=True)) == sorted(expected)


def test_reads_trial_list_with_spaces_and_models(tmp_path, clips):
    resolver = trial_lists.ClipNameResolver(clips, "eval")
    (tmp_path / "models").write_text("m X Y/a/1.wav X Y/b c/2.wav\n")
    (tmp_path / "list").write_text("1 X Y/a/1.wav X Y/b c/1.wav\nm Z\\a\\1.wav nontarget\n")
    assert trial_lists.read_models(tmp_path / "models", clips, resolver) == {
        "m": ["X_Y-a-1", "X_Y-b_c-2"]
    }
    trials = trial_lists.read_trial_list(tmp_path / "list", clips, resolver)
    assert (trials.enrol, trials.test) == (["X_Y-a-1", "m"], ["X_Y-b_c-1", "Z-a-1"])
    (tmp_path / "list").write_text("\n1 Z/a/1.wav Z/a/9.wav\n")
    with pytest.raises(BweError, match=r"list:2: 'Z/a/9\.wav' is not a clip"):
        trial_lists.read_trial_list(tmp_path / "list", clips, resolver)


@pytest.mark.parametrize(
    ("needs_dev", "expected"), [(True, {"eval": 17, "dev": 3}), (False, {"eval": 20})]
)
def test_without_training_dev_is_held_out_only_if_needed(tmp_path, needs_dev, expected):
    create_and_scan_corpus(tmp_path, list_clip_paths(range(20)))
    splits = directory_corpus.scan_splits(tmp_path, SplitRequirements("optional", needs_dev))
    assert {name: len({c.speaker for c in clips}) for name, clips in splits.items()} == expected
