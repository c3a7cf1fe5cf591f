"""Speakers in the Wild (SITW). Training uses VoxCeleb 1 and 2, without the SITW speakers."""

from pathlib import Path

from bwe.audio.io import list_audio_names
from bwe.errors import BweError
from bwe.recipe.corpora import trial_lists, voxceleb
from bwe.recipe.corpora.corpus import (
    Clip,
    Corpus,
    Split,
    SplitRequirements,
    build_public_splits,
    deduplicate_stems,
)
from bwe.recipe.corpora.locations import CorpusLocations, create_layout_error
from bwe.recipe.corpora.noises import build_corpus_with_public_noises
from bwe.util.files import read_numbered_lines

LAYOUT = (
    "{dev,eval}/audio/*.flac, {dev,eval}/lists/enroll-core.lst and {dev,eval}/keys/core-core.lst"
)


def _is_corpus_root(root: Path) -> bool:
    required_paths = ("audio", "lists/enroll-core.lst", "keys/core-core.lst")
    return all(
        (root / split / path).exists() for split in ("dev", "eval") for path in required_paths
    )


def read_sitw(locations: CorpusLocations, requirements: SplitRequirements) -> Corpus:
    conf, root = locations.settings, locations.find_directory("sitw", _is_corpus_root)
    if not _is_corpus_root(root):
        raise create_layout_error("sitw", root, LAYOUT)
    splits = {name: _read_split(root / name, conf.sitw_trials) for name in ("dev", "eval")}
    if requirements.uses_train_split(voxceleb.has_vox2(locations)):
        vox2_clips = voxceleb.read_vox2_dev(locations)
        vox1_root, vox1_clips = voxceleb.read_vox1(locations)
        overlapping_speakers = _read_overlapping_speakers(locations, vox1_root)
        clips = [
            clip for clip in (*vox2_clips, *vox1_clips) if clip.speaker not in overlapping_speakers
        ]
        splits |= build_public_splits({"train": clips}, conf.train_utterances)
    return build_corpus_with_public_noises(splits, locations)


def _read_overlapping_speakers(locations: CorpusLocations, root: Path) -> set[str]:
    """Return the names and the ids of VoxCeleb1's speakers who are in SITW."""
    list_path, meta_path = (
        locations.fetch_list_file(name, root, f"{locations.settings.openslr}/49")
        for name in ("voxceleb1_sitw_overlap.txt", "vox1_meta.csv")
    )
    ids = {cell: speaker for speaker, row in voxceleb.read_meta(meta_path).items() for cell in row}
    overlapping_speakers = set()
    for line_number, name in read_numbered_lines(list_path):
        if name not in ids:
            raise BweError(
                f"{list_path}:{line_number}: {name!r} is not in {meta_path}, so that speaker "
                "cannot be kept out of training; download both files again"
            )
        overlapping_speakers |= {name, ids[name]}
    if not overlapping_speakers:
        raise BweError(f"{list_path}: is empty; delete it, and download it again")
    return overlapping_speakers


def _read_split(root: Path, list_names: tuple[str, ...]) -> Split:
    """Each file is one utterance with its own speaker id. As in Kaldi, assist times are ignored."""
    files = deduplicate_stems(list_audio_names(root / "audio"))
    stems = {name: name.rpartition(".")[0] for name in files}
    clips = {
        stem: Clip(f"{root}/audio/{name}", f"audio/{name}", stem, stem)
        for name, stem in stems.items()
    }
    split = Split(clips, {utt: utt for utt in clips})
    resolver = trial_lists.ClipNameResolver(clips, root.name, by_stem=True)
    for enrol_condition in dict.fromkeys(list_name.partition("-")[0] for list_name in list_names):
        list_path = root / "lists" / f"enroll-{enrol_condition}.lst"
        split.models |= trial_lists.read_models(list_path, clips, resolver, max_fields=2)
    keys_directory = root / "keys"
    split.trial_lists = {
        n: trial_lists.read_trial_list(keys_directory / f"{n}.lst", clips, resolver)
        for n in list_names
    }
    trial_ids = trial_lists.collect_ids(split.trial_lists.values())
    split.models = {model: utts for model, utts in split.models.items() if model in trial_ids}
    split.retain_utterances(trial_ids.union(*split.models.values()))
    meta_path = keys_directory / "meta.lst"
    split.speaker_labels = (
        _read_speaker_labels(meta_path, split)
        if meta_path.is_file()
        else trial_lists.infer_speaker_labels(split)
    )
    return split


def _read_speaker_labels(meta_path: Path, split: Split) -> dict[str, str]:
    """Return the speaker of each file and model. Lines of `meta_path` start `<file> <speaker>`."""
    speakers = {}
    for line_number, line in read_numbered_lines(meta_path):
        if len(fields := line.split()) < 2:
            raise BweError(f"{meta_path}:{line_number}: names no speaker; unpack SITW again")
        speakers[Path(fields[0]).stem] = fields[1]
    if missing_utts := split.clips.keys() - speakers.keys():
        name = split.clips[min(missing_utts)].name
        raise BweError(f"{meta_path}: has no line for {name}; unpack SITW again")
    files = {utt: utt for utt in split.clips} | {m: utts[0] for m, utts in split.models.items()}
    return {name: speakers[file] for name, file in files.items()}
