"""Exclusion of clips and trials from a study, and the TSV files that list them."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bwe.data.trials import Trials
from bwe.errors import BweError, add_error_context
from bwe.recipe.corpora.corpus import Corpus, Split, SplitRequirements
from bwe.util.files import read_numbered_lines, write_lines

TASK_NAME = "left-out"
CLIPS_FILE, TRIALS_FILE = "left_out.tsv", "left_out_trials.tsv"
UNUSABLE_REASON = "unreadable or speechless"
TRAINING_SPEAKER_REASON = "speakers that the extractor was trained on"


class ExcludedClip(NamedTuple):
    split: str
    """The split name, or the noise type."""
    id: str
    why: str
    detail: str


def filter_corpus(
    corpus: Corpus, failure_reasons: Mapping[str, str], requirements: SplitRequirements
) -> tuple[Corpus, list[ExcludedClip]]:
    """Exclude the entries in `failure_reasons`, and training speakers from dev and eval."""
    if not (failure_reasons or requirements.training_speakers):
        return corpus, []
    splits, rows = {}, list[ExcludedClip]()
    for name, split in corpus.splits.items():
        excluded = {}
        for utt, clip in split.clips.items():
            if name != "train" and requirements.is_training_speaker(clip.speaker):
                excluded[utt] = ExcludedClip(name, utt, TRAINING_SPEAKER_REASON, clip.speaker)
            elif clip.source in failure_reasons:
                excluded[utt] = ExcludedClip(
                    name, utt, UNUSABLE_REASON, failure_reasons[clip.source]
                )
        splits[name] = _exclude_clips(split, excluded) if excluded else split
        if excluded and len(set(splits[name].utt2spk.values())) < 2:
            raise _create_speaker_count_error(name, excluded)
        rows += excluded.values()
    noises = {}
    for noise_type, files in corpus.noises.items():
        noises[noise_type] = [file for file in files if file not in failure_reasons]
        rows += [
            ExcludedClip(noise_type, Path(file).name, UNUSABLE_REASON, failure_reasons[file])
            for file in files
            if file in failure_reasons
        ]
    return Corpus(splits, noises), rows


def _exclude_clips(split: Split, excluded: dict[str, ExcludedClip]) -> Split:
    """An enrolment model keeps its remaining clips, and is dropped if it has none."""
    models = {m: [utt for utt in utts if utt not in excluded] for m, utts in split.models.items()}
    filtered_split = replace(
        split,
        models={model: utts for model, utts in models.items() if utts},
        excluded_clips={
            utt: split.clips[utt] for utt, row in excluded.items() if row.why == UNUSABLE_REASON
        },
    )
    filtered_split.retain_utterances(split.clips.keys() - excluded.keys())
    filtered_split.speaker_labels = {
        name: speaker
        for name, speaker in split.speaker_labels.items()
        if name in filtered_split.clips or name in filtered_split.models
    }
    return filtered_split


def _create_speaker_count_error(split_name: str, excluded: dict[str, ExcludedClip]) -> BweError:
    example = min(excluded.values(), key=lambda row: row.why != TRAINING_SPEAKER_REASON)
    hint = (
        "test on other speakers, or rename these if they are different speakers"
        if example.why == TRAINING_SPEAKER_REASON
        else "fix the clips"
    )
    return BweError(
        f"fewer than two speakers of {split_name} remain once {len(excluded)} clip(s) "
        f"are left out as {example.why} ({example.detail}); {hint}"
    )


def filter_trials(
    split: Split, trial_lists: dict[str, Trials], output_directory: Path, split_directory: Path
) -> dict[str, Trials]:
    """Return the trials whose clips and models are in `split`.

    The excluded trials are written to `TRIALS_FILE` in `output_directory`.
    """
    filtered_lists, lines = {}, []
    for list_name, trials in trial_lists.items():
        trials.require_both_classes(split_directory)
        is_present = np.array([name in split.clips or name in split.models for name in trials.ids])
        if (mask := is_present[trials.sides].all(axis=0)).all():
            filtered_lists[list_name] = trials
            continue
        with add_error_context(f"without the {(~mask).sum()} trials of clips that are left out"):
            remaining_trials = trials.select_rows(mask)
            filtered_lists[list_name] = remaining_trials.require_both_classes(split_directory)
        excluded_trials = trials.select_rows(~mask)
        for enrol, test, is_target in zip(
            excluded_trials.enrol, excluded_trials.test, excluded_trials.is_target, strict=True
        ):
            trial_label = "target" if is_target else "nontarget"
            lines.append(
                "\t".join([split_directory.name, list_name or "trials", enrol, test, trial_label])
            )
    if lines:
        write_lines(output_directory / TRIALS_FILE, lines)
    return filtered_lists


def write_excluded_clips(output_directory: Path, rows: Sequence[ExcludedClip]) -> None:
    if rows:
        cells = ([cell.replace("\t", " ") for cell in row] for row in (ExcludedClip._fields, *rows))
        write_lines(output_directory / CLIPS_FILE, map("\t".join, cells))


def write_results(data_directory: Path, split_names: Sequence[str], output_directory: Path) -> None:
    """Write both exclusion tables to `output_directory`, if any clip is excluded."""
    if (data_directory / CLIPS_FILE).exists():
        shutil.copyfile(data_directory / CLIPS_FILE, output_directory / CLIPS_FILE)
        paths = filter(Path.exists, (data_directory / split / TRIALS_FILE for split in split_names))
        lines = (line for path in paths for _, line in read_numbered_lines(path))
        write_lines(output_directory / TRIALS_FILE, ["split\tlist\tenrol\ttest\tlabel", *lines])


def format_summary(results_directory: Path) -> str:
    """Return a sentence with the counts of excluded clips and trials, or "" if there are none."""
    if not (results_directory / CLIPS_FILE).exists():
        return ""
    clip_count, trial_count = (
        sum(1 for _ in read_numbered_lines(results_directory / name)) - 1
        for name in (CLIPS_FILE, TRIALS_FILE)
    )
    return (
        f"{clip_count} clip(s) and {trial_count} trial(s) are left out; "
        f"{CLIPS_FILE} and {TRIALS_FILE} list them."
    )
