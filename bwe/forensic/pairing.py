"""Scoring, calibration and validation for one pairing of conditions."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bwe.backend.scorer import Scorer
from bwe.forensic.embeddings import EmbeddedClips
from bwe.forensic.mismatch import MAX_SHIFT, estimate_tail_shift
from bwe.forensic.validation import ScoreCalibration, Scores, Validation
from bwe.forensic.variants import ConditionNotCovered

MIN_CLIPS = 10
_FOLD_COUNT = 4
_MAX_NONTARGETS = 200_000
_MAX_UNLABELLED_CLIPS = 300
type SetPair = tuple[EmbeddedClips, EmbeddedClips]
"""One set in the two variants of a pair. If those are equal, both are the same object."""


@dataclass(frozen=True)
class AdaptedBackend:
    """A back end, with the sets for its adaptation and its S-norm."""

    base_scorer: Scorer
    adaptation: SetPair | None = None
    cohort: SetPair | None = None

    def fit_scorer(self, excluded_speakers: list[str] | None = None) -> Scorer:
        """Fit the back end to those sets, without `excluded_speakers`."""
        scorer = self.base_scorer
        if self.adaptation:
            sides = _exclude_speakers(self.adaptation, excluded_speakers or [])
            samples = [side.sample if len(side) >= MIN_CLIPS else None for side in sides]
            if not any(samples):
                raise _build_size_error("adaptation")
            scorer = scorer.adapt_to_samples(samples[0], samples[0 if sides[0] is sides[1] else 1])
        if self.cohort:
            enrol, test = _exclude_speakers(self.cohort, excluded_speakers or [])
            if min(len(enrol), len(test)) < MIN_CLIPS:
                raise _build_size_error("reference")
            scorer = scorer.add_snorm(enrol.embeddings, test.embeddings)
        return scorer

    def has_common_speakers(self, data: SetPair) -> bool:
        others = (side for sides in (self.adaptation, self.cohort) if sides for side in sides)
        return any(other.speaker_names & side.speaker_names for other in others for side in data)

    def score_unlabelled(self, data: SetPair) -> np.ndarray:
        """Score all pairs of different clips, among at most `_MAX_UNLABELLED_CLIPS`."""
        a, b = (
            side.select(np.arange(0, len(side), len(side) // _MAX_UNLABELLED_CLIPS + 1))
            for side in data
        )
        rows, columns = np.nonzero(a.clip_indices[:, None] != b.clip_indices)
        return self.fit_scorer()(a.embeddings, b.embeddings, (rows, columns))

    def score_set(self, data: SetPair) -> Scores:
        """Score a set's pairs, each by a back end that was fitted without its speakers."""
        speakers = sorted(data[0].speaker_names | data[1].speaker_names)
        is_cross_fitted = self.has_common_speakers(data)
        fold_count = max(min(_FOLD_COUNT, len(speakers) // 2), 1) if is_cross_fitted else 1
        parts = []
        for fold in (speakers[first::fold_count] for first in range(fold_count)):
            others = sorted(set(speakers) - set(fold))
            scorer = self.fit_scorer(fold if is_cross_fitted else None)
            parts.append(
                _score_pairs(
                    scorer, _exclude_speakers(data, others), speakers, data[1].has_one_session
                )
            )
        return Scores(*(np.concatenate(columns, axis=-1) for columns in zip(*parts, strict=True)))


@dataclass(frozen=True)
class Pairing:
    """A calibration on the set's `clips`, with their distinct `scores`.

    `domain_clips` are the adaptation calls if those stand for the case's channel, else `clips`.
    """

    clips: SetPair
    domain_clips: SetPair
    scores: Scores
    calibration: ScoreCalibration
    validation: Validation
    is_cross_fitted: bool

    @classmethod
    def fit(
        cls,
        backend: AdaptedBackend,
        clips: SetPair,
        validation_clips: SetPair | None = None,
        calls: SetPair | None = None,
        shift: float = 0,
    ) -> Pairing:
        """Calibrate on `clips`. Validate on `validation_clips`, or else by cross-validation.

        `calls` are unlabelled, and from the case's channel. The other sets are moved to their mean,
        and their scores raise `shift` if they show a larger one.
        """
        scores = backend.score_set(_move_to_mean(clips, calls))
        _require_both_classes(scores, "calibration")
        if calls:
            nontargets = scores.values[~scores.is_target]
            shift = max(shift, estimate_tail_shift(backend.score_unlabelled(calls), nontargets))
        calibration = ScoreCalibration.fit(scores, shift)
        if validation_clips:
            validation_scores = backend.score_set(_move_to_mean(validation_clips, calls))
            _require_both_classes(validation_scores, "validation")
            validation = Validation.from_validation_set(calibration, validation_scores)
        else:
            validation = Validation.from_folds(scores, shift)
        is_cross_fitted = backend.has_common_speakers(clips)
        return cls(
            clips,
            calls or clips,
            scores.select_distinct(),
            calibration,
            validation,
            is_cross_fitted,
        )

    @cached_property
    def same_speaker_llr(self) -> float:
        """Above this LLR, files count as one speaker: ln 10, or less for a weak system."""
        return float(np.percentile(self.validation.target_llrs, 25).clip(0, np.log(10)))

    @cached_property
    def problem(self) -> str:
        """Why the calibration gives no ratios, or ""."""
        if self.calibration.shift > MAX_SHIFT:
            return (
                f"the --adaptation calls score {self.calibration.shift:.1f} standard deviations "
                "above the calibration set's different speakers even after adaptation; "
                "calibrate on calls like the case's"
            )
        if not self.validation.cllr < 1:
            return (
                f"validation gives {self.validation}, which is no better than no evidence; "
                "calibrate on more speakers, or longer clips"
            )
        return ""


def _move_to_mean(sides: SetPair, calls: SetPair | None) -> SetPair:
    if not calls:
        return sides
    first, second = (
        replace(side, embeddings=side.embeddings - side.embeddings.mean(0) + to.embeddings.mean(0))
        for side, to in zip(sides, calls, strict=True)
    )
    return first, first if sides[0] is sides[1] else second


def _require_both_classes(scores: Scores, set_name: str) -> None:
    if not scores.has_both_classes:
        raise ConditionNotCovered(
            f"the {set_name} set has too few clips whose band is that wide; pass a set with "
            f"--{set_name}, of several speakers with several clips each"
        )


def _build_size_error(set_name: str) -> ConditionNotCovered:
    return ConditionNotCovered(
        f"the {set_name} set has fewer than {MIN_CLIPS} clips whose band is that wide, "
        "besides those of the speakers being calibrated on; add some"
    )


def _exclude_speakers(sides: SetPair, speakers: list[str]) -> SetPair:
    first = sides[0].select_speakers(speakers, invert=True)
    return first, first if sides[0] is sides[1] else sides[1].select_speakers(speakers, invert=True)


def _score_pairs(
    scorer: Scorer, sides: SetPair, speakers: list[str], has_one_session: bool
) -> Scores:
    """Score pairs of clips from different sessions, or any two clips if `has_one_session`."""
    a, b = sides
    speaker_indices = [np.searchsorted(speakers, side.speakers) for side in sides]
    is_target = speaker_indices[0][:, None] == speaker_indices[1]
    groups = np.concatenate(
        [a.clip_indices, b.clip_indices] if has_one_session else [a.sessions, b.sessions]
    )
    codes = np.unique(groups, return_inverse=True)[1]
    is_trial = ~(is_target & (codes[: len(a), None] == codes[len(a) :]))
    if a is b:
        is_trial = np.triu(is_trial)
    nontargets = np.flatnonzero(is_trial & ~is_target)
    cells = np.concatenate(
        [
            np.flatnonzero(is_trial & is_target),
            nontargets[:: len(nontargets) // _MAX_NONTARGETS + 1],
        ]
    )
    if not len(cells):
        return Scores(np.zeros(0), np.zeros((2, 0), int), np.zeros(0, bool))
    rows, columns = np.divmod(cells, len(b))
    values = scorer(a.embeddings, b.embeddings, (rows, columns))
    low, high = np.sort([a.clip_indices[rows], b.clip_indices[columns]], axis=0)
    is_distinct = np.zeros(len(values), bool)
    is_distinct[np.unique(low * (high.max() + 1) + high, return_index=True)[1]] = True
    pair_speakers = np.stack([speaker_indices[0][rows], speaker_indices[1][columns]])
    return Scores(values, pair_speakers, is_distinct)
