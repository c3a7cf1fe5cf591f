"""From analysed recordings to scores and likelihood ratios."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bwe.forensic import mismatch
from bwe.forensic.analysis import EmbeddedSpeech, SpeechAnalysis
from bwe.forensic.backends import BackendCache
from bwe.forensic.condition import BANDS
from bwe.forensic.pairing import Pairing
from bwe.forensic.recording import Recording
from bwe.forensic.result import Result
from bwe.forensic.screening import describe_outlier
from bwe.forensic.variants import VariantPair

type SpeechPair = tuple[EmbeddedSpeech, EmbeddedSpeech]


def order_pair(first: SpeechAnalysis, second: SpeechAnalysis) -> SpeechPair:
    """The wider band always enrols, so that the order of two files does not matter."""
    enrol, test = sorted(
        (first.get_embedded(second), second.get_embedded(first)),
        key=lambda speech: (list(BANDS).index(speech.variant.condition.band), repr(speech.variant)),
    )
    return enrol, test


@dataclass(frozen=True)
class Rater:
    """`is_synthetic` is whether the system was trained on the demo's speakers."""

    backends: BackendCache
    is_synthetic: bool

    def rate(self, questioned: Recording, references: Sequence[Recording]) -> list[Result]:
        """Return a result for each of `references`, in their order."""
        results = [Result(reference, reason=reference.problem) for reference in references]
        if not (first := questioned.speech):
            reason = f"{questioned.file} {questioned.problem}"
            return [replace(result, reason=result.reason or reason) for result in results]
        analyses = {index: r.speech for index, r in enumerate(references) if r.speech}
        pairs = {index: order_pair(first, speech) for index, speech in analyses.items()}
        for index, score in zip(
            pairs, self.score_pairs(list(pairs.values())).tolist(), strict=True
        ):
            reason = self._find_rejection_reason(questioned, references[index])
            results[index] = Result(
                references[index], _get_variants(pairs[index]), score, reason=reason
            )
        for is_narrowband in (False, True):  # Wideband files do not share the calls' channel.
            group = {
                index: speech
                for index, speech in analyses.items()
                if speech.condition.is_narrowband == is_narrowband and not results[index].reason
            }
            shift = self._estimate_shift([(group[index], results[index]) for index in group])
            for index in group:
                results[index] = self._assign_llr(results[index], pairs[index], shift)
        return results

    def score_pairs(self, pairs: Sequence[SpeechPair]) -> np.ndarray:
        """Score long recordings segment by segment, and average. The shorter one repeats."""
        scores = np.zeros(len(pairs))
        for variants, indices in _group_by_variants(pairs).items():
            counts = [max(len(speech.embeddings) for speech in pairs[index]) for index in indices]
            enrol, test = (
                np.vstack(
                    [
                        _repeat_rows(pairs[i][side].embeddings, n)
                        for i, n in zip(indices, counts, strict=True)
                    ]
                )
                for side in (0, 1)
            )
            rows = np.arange(len(enrol))
            values = self.backends.get_scorer(variants)(enrol, test, (rows, rows))
            scores[indices] = np.add.reduceat(values, np.cumsum(counts) - counts) / counts
        return scores.round(4)

    def compute_llrs(self, speech: SpeechAnalysis, others: Sequence[SpeechAnalysis]) -> np.ndarray:
        """Return calibrated scores with no shift or screen, or 0 where no calibration applies."""
        pairs, llrs = [order_pair(speech, other) for other in others], np.zeros(len(others))
        scores = self.score_pairs(pairs)
        for variants, indices in _group_by_variants(pairs).items():
            if isinstance(pairing := self.backends.get_pairing(variants), Pairing):
                llrs[indices] = pairing.calibration.calibration(scores[indices])
        return llrs

    def _find_rejection_reason(self, *recordings: Recording) -> str:
        """Return why no calibration could serve this pair, or ""."""
        analyses = {r.file: r.speech for r in recordings if r.speech}
        if self.is_synthetic and not all(speech.is_synthetic for speech in analyses.values()):
            return "the system was trained on synthetic speakers; use one trained on real speech"
        if not (calibration := self.backends.sets.get("calibration")):
            return "there is no calibration set; pass one as --calibration"
        if original := recordings[1].duplicate_of:
            return f"it and {original} contain one recording, so no speakers are compared"
        for file, speech in analyses.items():
            if speech.problem:
                return f"{file} {speech.problem}"
            if speech.is_synthetic != calibration.is_synthetic:
                return (
                    "the case and the calibration set mix real and synthetic speech; use one type"
                )
        return ""

    def _estimate_shift(self, scored: list[tuple[SpeechAnalysis, Result]]) -> float:
        """Return `estimate_min_shift`, from references that are different speakers."""
        if len(scored) < mismatch.MIN_SPEAKERS:
            return 0
        speakers, standard_scores = list[SpeechAnalysis](), list[float]()
        # Sorted by checksum, so that the order of the references does not matter.
        for speech, result in sorted(scored, key=lambda item: item[1].checksum)[
            : mismatch.MAX_REFERENCES
        ]:
            assert result.variants
            assert result.score is not None
            pairing = self.backends.get_pairing(result.variants)
            if not isinstance(pairing, Pairing):
                continue
            if (self.compute_llrs(speech, speakers) < pairing.same_speaker_llr).all():
                speakers.append(speech)
                standard_scores.append(pairing.calibration.standardise(result.score))
        if len(speakers) < mismatch.MIN_SPEAKERS:
            return 0
        return mismatch.estimate_min_shift(np.array(standard_scores))

    def _assign_llr(self, result: Result, pair: SpeechPair, shift: float) -> Result:
        """Give a scored result its ratio, or the reason why it has none."""
        variants, score = _get_variants(pair), np.array([result.score])
        if isinstance(pairing := self.backends.get_pairing(variants), str):
            return replace(result, reason=pairing)
        calibration = pairing.calibration
        unbounded_llr = float(calibration.calibration.compute_unbounded_llrs(score)[0])
        result = replace(result, unbounded_llr=round(unbounded_llr, 4))
        finding = (
            f"the questioned file scores at least {shift:.1f} standard deviations higher against "
            "the references than the calibration set's different speakers do"
        )
        if reason := describe_outlier(pair, pairing.domain_clips) or pairing.problem:
            return replace(result, reason=reason)
        if shift > mismatch.MAX_SHIFT:
            hint = "calibrate on recordings like the case's, or pass such calls as --adaptation"
            return replace(result, reason=f"{finding}, so the set does not fit the case; {hint}")

        rises = {finding: (calibration.shift + shift) * calibration.nontarget_deviation}
        screen = self.backends.get_screen(variants)
        if screen and (detection := screen.detect(pair)):
            finding = f"both recordings resemble speech with {detection.probe}"
            if detection.is_clear:
                hint = "pass one with the same distortion as --calibration"
                return replace(result, reason=f"{finding}, which the calibration set lacks; {hint}")
            if _may_share_channel(variants):
                rises[f"{finding} in some degree"] = detection.rise
        finding = max(rises, key=rises.__getitem__)
        initial_llr, llr = (float(calibration(score, rise)[0]) for rise in (0, rises[finding]))
        if llr < initial_llr - 0.01:
            note = f"{finding}, so the LLR is lowered from {initial_llr:+.2f}"
            result = replace(result, notes=(note,))
        return replace(result, llr=round(llr, 4), bounded=llr in calibration.bounds)


def _get_variants(pair: SpeechPair) -> VariantPair:
    return pair[0].variant, pair[1].variant


def _group_by_variants(pairs: Sequence[SpeechPair]) -> dict[VariantPair, list[int]]:
    groups: dict[VariantPair, list[int]] = {}
    for index, pair in enumerate(pairs):
        groups.setdefault(_get_variants(pair), []).append(index)
    return groups


def _repeat_rows(rows: np.ndarray, row_count: int) -> np.ndarray:
    return np.resize(rows, (row_count, rows.shape[1]))


def _may_share_channel(variants: VariantPair) -> bool:
    """A wideband recording and a call cannot have passed one channel."""
    wider, narrower = (variant.condition for variant in variants)
    return not (wider.band == "wide" and narrower.is_narrowband)
