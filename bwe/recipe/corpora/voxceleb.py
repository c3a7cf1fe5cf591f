"""VoxCeleb 1 and 2, in each directory layout that their archives extract to."""

import re
from pathlib import Path

from bwe.audio.io import list_audio_names
from bwe.data.fields import split_fields
from bwe.data.trials import Trials
from bwe.errors import BweError
from bwe.recipe.corpora import hold_out, trial_lists
from bwe.recipe.corpora.corpus import (
    Clip,
    Corpus,
    Split,
    SplitRequirements,
    build_public_splits,
    deduplicate_stems,
)
from bwe.recipe.corpora.locations import VOXCELEB_LISTS, CorpusLocations, create_layout_error
from bwe.recipe.corpora.noises import build_corpus_with_public_noises
from bwe.util.files import read_numbered_lines

_LAYOUTS = {
    "voxceleb1": "wav/id10001/<video>/00001.wav, or that in dev/ and test/, or "
    "voxceleb1_wav/<name>/<video>_0000001.wav; join the zip's parts with cat, and unzip it",
    "voxceleb2": "dev/aac/id00012/<video>/00001.m4a (or .wav); "
    "join the zip's parts with cat, and unzip it",
}
_VOX1_DIRECTORIES = (
    "wav",
    "dev/wav",
    "test/wav",
    "vox1_dev_wav/wav",
    "vox1_test_wav/wav",
    "dev",
    "test",
    ".",
)
_VOX2_DIRECTORIES = ("dev/aac", "dev/wav", "dev", "vox2_dev_aac/dev/aac", "aac", "wav", ".")
_LEGACY_DIRECTORY = "voxceleb1_wav"
_VIDEO_ID_LENGTH = 11  # Characters, which may include '_' and '-'.


def _find_audio_directories(
    root: Path, candidates: tuple[str, ...], first_digit: int
) -> list[Path]:
    return [root / name for name in candidates if any((root / name).glob(f"id{first_digit}????/"))]


def _list_clips(corpus: str, root: Path, directories: list[Path]) -> list[Clip]:
    clips: dict[str, Clip] = {}
    for directory in directories:
        for speaker_directory in sorted(directory.glob("id?????/")):
            for name in deduplicate_stems(list_audio_names(speaker_directory)):
                if name.count("/") != 1:
                    raise create_layout_error(corpus, speaker_directory, _LAYOUTS[corpus])
                clip = Clip.from_relative_path(directory, f"{speaker_directory.name}/{name}")
                clips.setdefault(clip.name, clip)
    if not clips:
        raise create_layout_error(corpus, root, _LAYOUTS[corpus])
    return list(clips.values())


def read_vox1(locations: CorpusLocations) -> tuple[Path, list[Clip]]:
    """Return VoxCeleb1's root and all its clips. The legacy layout has speaker names, not ids."""
    root = locations.find_directory(
        "voxceleb1",
        lambda p: (
            _find_audio_directories(p, _VOX1_DIRECTORIES, 1) or (p / _LEGACY_DIRECTORY).is_dir()
        ),
    )
    directories = _find_audio_directories(root, _VOX1_DIRECTORIES, 1)
    legacy_directory = root if root.name == _LEGACY_DIRECTORY else root / _LEGACY_DIRECTORY
    if directories or not legacy_directory.is_dir():
        return root, _list_clips("voxceleb1", root, directories)
    clips = [
        Clip.from_relative_path(legacy_directory, name)
        for name in deduplicate_stems(list_audio_names(legacy_directory))
    ]
    if not clips or any(clip.name.count("/") != 1 for clip in clips):
        raise create_layout_error("voxceleb1", root, _LAYOUTS["voxceleb1"])
    return root, [
        c._replace(session=c.name[: len(c.speaker) + 1 + _VIDEO_ID_LENGTH]) for c in clips
    ]


def _find_vox2_root(locations: CorpusLocations) -> Path:
    return locations.find_directory(
        "voxceleb2", lambda path: _find_audio_directories(path, _VOX2_DIRECTORIES, 0)
    )


def has_vox2(locations: CorpusLocations) -> bool:
    """Return whether VoxCeleb2 exists or is configured, so that a wrong path is reported."""
    return bool(locations.settings.voxceleb2) or _find_vox2_root(locations).is_dir()


def read_vox2_dev(locations: CorpusLocations) -> list[Clip]:
    """Return VoxCeleb2's dev clips. Without a dev/, vox2_meta.csv identifies the test speakers."""
    root = _find_vox2_root(locations)
    directories = _find_audio_directories(root, _VOX2_DIRECTORIES, 0)[:1]
    clips = _list_clips("voxceleb2", root, directories)
    if "dev" in directories[0].parts[-2:]:
        return clips
    meta_path = locations.fetch_list_file("vox2_meta.csv", root, f"{locations.settings.openslr}/49")
    test_speakers = {
        speaker for speaker, row in read_meta(meta_path).items() if "test" in map(str.lower, row)
    }
    if not (dev_clips := [clip for clip in clips if clip.speaker not in test_speakers]):
        raise create_layout_error("voxceleb2", root, _LAYOUTS["voxceleb2"])
    return dev_clips


def read_meta(path: Path) -> dict[str, list[str]]:
    """Return the cells of each speaker id's row. Tabs, commas or semicolons may delimit them."""
    rows = {}
    for line_number, line in read_numbered_lines(path):
        cells = split_fields(line, 0)
        ids = [cell for cell in cells if re.fullmatch(r"id\d{5}", cell)]
        if len(ids) == 1 and {"dev", "test"} & {cell.lower() for cell in cells}:
            rows[ids[0]] = cells
        elif ids or (cells and rows):
            raise BweError(
                f"{path}:{line_number}: needs one id, and dev or test; download the file again"
            )
    if not rows:
        raise BweError(f"{path}: lists no speaker; delete it, and download it again")
    return rows


def read_voxceleb(locations: CorpusLocations, requirements: SplitRequirements) -> Corpus:
    """Test on VoxCeleb1's lists. Train on VoxCeleb2 dev, without the speakers held out for dev."""
    conf, (root, vox1_clips) = locations.settings, read_vox1(locations)
    is_training = requirements.uses_train_split(has_vox2(locations))
    vox1_split = Split.from_clips(vox1_clips)
    resolver = trial_lists.ClipNameResolver(vox1_split.clips, "VoxCeleb1", by_stem=True)
    trials_by_name, note = dict[str, Trials](), ""
    for list_name in conf.voxceleb_trials:
        if (
            list(trials_by_name) == ["O"]
            and not is_training
            and not _list_unused_clips(vox1_split, trials_by_name)
        ):
            note = f"{root} contains only the test speakers, so only the list O is run"
            break
        if list_name == "O" and vox1_clips[0].name.count("/") == 1:
            path = locations.fetch_list_file("voxceleb1_test.txt", root, f"{conf.openslr}/49")
        else:
            path = locations.fetch_list_file(VOXCELEB_LISTS[list_name], root, conf.voxceleb_lists)
        trials_by_name[list_name] = trial_lists.read_trial_list(path, vox1_split.clips, resolver)
    eval_utts = sorted(trial_lists.collect_ids(trials_by_name.values()))
    clips = {"eval": [vox1_split.clips[utt] for utt in eval_utts]}
    is_dev_from_vox2 = is_training or (list(trials_by_name) != ["O"] and has_vox2(locations))
    groups = hold_out.group_by_speaker(
        read_vox2_dev(locations)
        if is_dev_from_vox2
        else _list_unused_clips(vox1_split, trials_by_name)
    )
    dev_speaker_count = min(conf.voxceleb_dev_speakers, max(len(groups) // 5, 2))
    dev_speakers = sorted(hold_out.list_eligible_speakers(groups)[:dev_speaker_count])
    if len(dev_speakers) >= 2:
        clips["dev"] = [clip for speaker in dev_speakers for clip in groups.pop(speaker)]
    if is_training:
        clips["train"] = [clip for group in groups.values() for clip in group]
    splits = build_public_splits(clips, conf.train_utterances)
    splits["eval"].trial_lists, splits["eval"].note = trials_by_name, note
    if "dev" in splits:
        splits["dev"].is_held_out = True
    return build_corpus_with_public_noises(splits, locations)


def _list_unused_clips(vox1_split: Split, trials_by_name: dict[str, Trials]) -> list[Clip]:
    """Return the clips of the speakers who are in no trial list."""
    trial_speakers = {
        vox1_split.clips[utt].speaker for utt in trial_lists.collect_ids(trials_by_name.values())
    }
    return [clip for clip in vox1_split.clips.values() if clip.speaker not in trial_speakers]
