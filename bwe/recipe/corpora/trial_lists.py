"""A corpus's trials: read from lists of paths, or generated if the corpus has none."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import numpy as np

from bwe.data.fields import split_key
from bwe.data.layout import LABELS, is_header
from bwe.data.trials import Trials, read_resolved_trials
from bwe.errors import BweError
from bwe.metrics.detection import label_components
from bwe.recipe.corpora.corpus import Clip, Split
from bwe.util.files import read_numbered_lines

MAX_TARGETS, MAX_NONTARGETS = 20_000, 200_000


class ClipNameResolver:
    """Maps the paths and model names in a list, which may contain spaces, to ids."""

    def __init__(self, clips: dict[str, Clip], split_name: str, *, by_stem: bool = False) -> None:
        """With `by_stem`, suffixes are ignored, so lists still match after format conversion."""
        self._split_name, self._by_stem = split_name, by_stem
        self.unknown_name_message = (
            f"is not a clip of {split_name}, so its trial would have no embedding; "
            "correct the path or delete the line"
        )
        self._normalise_cached = cache(self._normalise_name)
        self._ids = {self._normalise_cached(clip.name): utt for utt, clip in clips.items()}

    def _normalise_name(self, name: str) -> str:
        name = unicodedata.normalize("NFC", " ".join(name.split())).replace("\\", "/")
        name = name.rpartition(".")[0] or name if self._by_stem else name
        return name.removeprefix("./").removeprefix(f"{self._split_name}/")

    def add_name(self, name: str, target_id: str = "") -> None:
        """Map `name` to `target_id`, or by default to the model called `name`."""
        self._ids[self._normalise_cached(name)] = target_id or name

    def resolve_name(self, name: str) -> str | None:
        return self._ids.get(self._normalise_cached(name))

    def iterate_names(self, fields: list[str], location: str) -> Iterator[str]:
        """Join each run of `fields` that names a clip or a model, and yield that name."""
        start = 0
        for end in range(1, len(fields) + 1):
            if self.resolve_name(name := " ".join(fields[start:end])):
                start = end
                yield name
        if start < len(fields):
            raise BweError(f"{location}: {fields[start]!r} {self.unknown_name_message}")

    def join_fields(self, fields: list[str], location: str) -> list[str]:
        """Rejoin a trial's paths that were split at spaces, and move its label to the end."""
        if len(fields) < 3 or is_header(fields):
            return fields
        if fields[-1].lower() in LABELS:
            return [*self.iterate_names(fields[:-1], location), fields[-1]]
        if fields[0].lower() in LABELS:
            return [*self.iterate_names(fields[1:], location), fields[0]]
        return fields


def read_models(
    path: Path, clips: dict[str, Clip], resolver: ClipNameResolver, max_fields: int | None = None
) -> dict[str, list[str]]:
    """Read `<model> <path> [<path> ...]` lines. A model may span several lines."""
    models: dict[str, list[str]] = {}
    for line_number, line in read_numbered_lines(path):
        if not (fields := " ".join(split_key(line)).split()):
            continue
        model, *paths = fields[:max_fields]
        if not paths or model in clips:
            raise BweError(
                f"{path}:{line_number}: write the line as '<new name> <path> [<path> ...]'"
            )
        names = resolver.iterate_names(paths, f"{path}:{line_number}")
        utts = filter(None, map(resolver.resolve_name, names))
        models[model] = list(dict.fromkeys([*models.get(model, ()), *utts]))
    for model in models:
        resolver.add_name(model)
    return models


def read_trial_list(path: Path, clips: dict[str, Clip], resolver: ClipNameResolver) -> Trials:
    """Read trials of two paths, or of a model and a path."""
    trials = read_resolved_trials(
        path, resolver.resolve_name, resolver.join_fields, resolver.unknown_name_message
    )
    test_ids = (trials.ids[index] for index in np.unique(trials.sides[1]))
    if model := next((name for name in test_ids if name not in clips), None):
        raise BweError(f"{path}: has the model {model!r} on the test side; put it before the path")
    return trials


def to_list_name(path: Path) -> str:
    """Return the stem of `path`, sanitised for use in file names and tables."""
    return re.sub(r"[^\w-]", "_", path.stem, flags=re.ASCII).lstrip("-") or "_"


def collect_ids(trial_lists: Iterable[Trials]) -> set[str]:
    """Return the clip and model ids in `trial_lists`."""
    return {name for trials in trial_lists for name in trials.ids}


def infer_speaker_labels(split: Split) -> dict[str, str]:
    """Label each clip and model, grouping the ids that share a speaker or a target trial.

    Lists named *-multi are ignored, since their test files contain several speakers.
    """
    speaker_by_id = split.utt2spk | {
        model: split.utt2spk[utts[0]] for model, utts in split.models.items()
    }
    speaker_indices = {
        name: index for index, name in enumerate(sorted(set(speaker_by_id.values())))
    }
    edges = [np.zeros((2, 0), int)] + [
        np.array([speaker_indices[speaker_by_id[name]] for name in trials.ids])[
            trials.sides[:, trials.is_target]
        ]
        for label, trials in split.trial_lists.items()
        if not split.is_diarised(label)
    ]
    components = label_components(len(speaker_indices), np.hstack(edges))
    return {
        name: f"person{components[speaker_indices[label]]}" for name, label in speaker_by_id.items()
    }


def generate_trials(clips: dict[str, Clip]) -> tuple[Trials, bool]:
    """Generate all pairs of `clips`, or a seeded sample above `MAX_TARGETS` or `MAX_NONTARGETS`.

    Return the trials, and whether the targets are cross-session. They are, unless no speaker has
    two sessions.
    """
    utts = sorted(clips)
    speakers = np.unique([clips[utt].speaker for utt in utts], return_inverse=True)[1]
    sessions = np.unique([clips[utt].session for utt in utts], return_inverse=True)[1]
    rng = np.random.default_rng(0)

    def sample_pairs(indices: np.ndarray, max_count: int) -> np.ndarray:
        pair_count = len(indices) * (len(indices) - 1) // 2
        ranks = np.sort(rng.choice(pair_count, min(pair_count, max_count), replace=False))
        rows = ((1 + np.sqrt(1 + 8 * ranks)) // 2).astype(int)  # Unranks the lower triangle.
        return indices[np.stack([ranks - rows * (rows - 1) // 2, rows], axis=1)]

    nontargets = sample_pairs(np.arange(len(utts)), MAX_NONTARGETS)
    nontargets = nontargets[speakers[nontargets[:, 0]] != speakers[nontargets[:, 1]]]
    max_pairs_per_speaker = -(-MAX_TARGETS // len(set(speakers)))
    same_speaker = np.vstack(
        [
            sample_pairs(np.flatnonzero(speakers == speaker), max_pairs_per_speaker)
            for speaker in np.unique(speakers)
        ]
    )
    cross_session = same_speaker[sessions[same_speaker[:, 0]] != sessions[same_speaker[:, 1]]]
    targets = cross_session if len(cross_session) else same_speaker
    enrol, test = ([utts[index] for index in side] for side in np.vstack([targets, nontargets]).T)
    is_target = np.arange(len(enrol)) < len(targets)
    return Trials.from_pairs(enrol, test, is_target), len(cross_session) > 0
