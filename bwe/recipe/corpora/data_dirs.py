"""A corpus of Kaldi data dirs: a single one, or train, dev and eval. Their ids are preserved."""

import shlex
from dataclasses import replace
from pathlib import Path

from bwe.data import DataDir
from bwe.data.fields import split_key
from bwe.data.tables import find_line_number
from bwe.errors import BweError
from bwe.pipe.data_dirs import build_utterance_pipe
from bwe.pipe.entry import Pipe
from bwe.recipe.corpora import directory_corpus, hold_out, trial_lists
from bwe.recipe.corpora.command_files import ShellCommand, find_argument_files
from bwe.recipe.corpora.corpus import (
    Clip,
    Corpus,
    Split,
    SplitRequirements,
    require_disjoint_speakers,
)
from bwe.util.files import read_numbered_lines

LAYOUT = (
    "expected one data dir, or a directory with train/ and any of dev/ and eval/; "
    "eval_enroll/ with eval_test/ may replace eval/, and likewise for dev/"
)
_SPLIT_DIRECTORIES = {
    "train": ("train",),
    "dev": ("dev", "dev_enroll", "dev_test"),
    "eval": ("eval", "eval_enroll", "eval_test"),
}


def has_data_dirs(root: Path) -> bool:
    return (root / "wav.scp").exists() or any(root.glob("*/wav.scp"))


def find_base_directory(root: Path, candidates: list[Path]) -> Path:
    """Return the base directory of relative wav.scp paths.

    As in a Kaldi recipe, it is the parent of data/. Without a data/, it is the first of
    `candidates` in which the first entry resolves to a file, or else the first that exists.
    """
    for path in (root, root.parent):
        if path.name == "data":
            return path.parent
    first_scp_path = min([*root.glob("wav.scp"), *root.glob("*/wav.scp")])
    _, line = next(read_numbered_lines(first_scp_path), (0, ""))
    source = Pipe.parse("".join(split_key(line)[1:])).source

    def can_resolve_source(directory: Path) -> bool:
        resolved_source = _resolve_source(source, directory)
        files = (
            ShellCommand(resolved_source).file_paths
            if resolved_source.endswith("|")
            else find_argument_files(resolved_source, "")
        )
        return directory.is_dir() and bool(files)

    return next(filter(can_resolve_source, candidates), next(filter(Path.is_dir, candidates)))


def _resolve_source(source: str, base_directory: Path) -> str:
    if source.endswith("|"):
        return f"cd {shlex.quote(str(base_directory))} && {source}"
    return str(base_directory / source)


def read_data_dirs(
    root: Path, requirements: SplitRequirements, base_directory: Path | None = None
) -> Corpus:
    """Read the data dirs in `root`, resolving relative paths against `base_directory`."""
    existing_dirs = {
        s: [root / n for n in _SPLIT_DIRECTORIES[s] if (root / n / "wav.scp").exists()]
        for s in _SPLIT_DIRECTORIES
    }
    split_dirs = {split: paths for split, paths in existing_dirs.items() if paths}
    is_training = requirements.uses_train_split("train" in split_dirs)
    if (root / "wav.scp").exists():
        split_dirs = {"eval" if not is_training and (root / "trials").exists() else "train": [root]}
    if "train" not in split_dirs and (is_training or "eval" not in split_dirs):
        raise BweError(f"{root}: has no {'train' if is_training else 'eval'}/wav.scp; {LAYOUT}")
    base_directory = base_directory or find_base_directory(root, [Path.cwd()])
    clips_by_dir = {
        path: _read_clips(path, base_directory) for paths in split_dirs.values() for path in paths
    }
    clips = {
        name: _merge_clips({path: clips_by_dir[path] for path in paths})
        for name, paths in split_dirs.items()
    }
    require_disjoint_speakers(clips)
    hold_out.add_missing_splits(clips, is_training, requirements, root, LAYOUT)
    splits = {}
    for name, split_clips in clips.items():
        splits[name] = Split(
            {clip.name: clip for clip in split_clips},
            {clip.name: clip.speaker for clip in split_clips},
            is_held_out=name not in split_dirs,
        )
        if name != "train" and name in split_dirs:
            _add_trials(splits[name], name, {path: clips_by_dir[path] for path in split_dirs[name]})
    return directory_corpus.build_corpus_with_noises(root, splits)


def _read_clips(path: Path, base_directory: Path) -> list[Clip]:
    """A segment becomes a `cut` transform of its recording. The recording id is the session."""
    data, clips = DataDir.read(path), []
    for utt, speaker in sorted(data.utt2spk.items()):
        pipe = build_utterance_pipe(data, utt)
        entry = str(replace(pipe, source=_resolve_source(pipe.source, base_directory)))
        clips.append(Clip(entry, utt, speaker, data.get_recording_id(utt)))
    return clips


def _merge_clips(clips_by_dir: dict[Path, list[Clip]]) -> list[Clip]:
    clips_by_name: dict[str, Clip] = {}
    for path, clips in clips_by_dir.items():
        for clip in clips:
            if clips_by_name.setdefault(clip.name, clip).source != clip.source:
                line_number = find_line_number(path / "utt2spk", clip.name)
                raise BweError(
                    f"{path / 'utt2spk'}:{line_number}: {clip.name!r} has "
                    f"different audio in {next(iter(clips_by_dir))}; give it its own id"
                )
    return list(clips_by_name.values())


def _add_trials(split: Split, split_name: str, clips_by_dir: dict[Path, list[Clip]]) -> None:
    """A trial's enrolment side is a clip, a model in model2utt, or a speaker in `*_enroll`."""
    resolver = trial_lists.ClipNameResolver(split.clips, split_name)
    for path, clips in clips_by_dir.items():
        if (path / "model2utt").exists():
            split.models |= trial_lists.read_models(path / "model2utt", split.clips, resolver)
        elif path.name.endswith("_enroll"):
            groups = hold_out.group_by_speaker(clips)
            split.models |= {speaker: [clip.name for clip in groups[speaker]] for speaker in groups}
    for model in split.models:
        resolver.add_name(model)
    for path in clips_by_dir:
        trials_path = path / "trials"
        for file in sorted(trials_path.glob("[!.]*")) if trials_path.is_dir() else [trials_path]:
            if file.is_file():
                list_name = trial_lists.to_list_name(file) if trials_path.is_dir() else ""
                trials = trial_lists.read_trial_list(file, split.clips, resolver)
                split.trial_lists[list_name] = trials
    split.trial_lists = dict(
        sorted(split.trial_lists.items(), key=lambda item: item[0] != "core-core")
    )
    if split.models and not split.trial_lists:
        raise BweError(
            f"{next(reversed(clips_by_dir))}: has no trials for its enrolled speakers; add them"
        )
    if split.trial_lists:
        split.speaker_labels = trial_lists.infer_speaker_labels(split)
