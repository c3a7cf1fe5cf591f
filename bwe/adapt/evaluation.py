"""Evaluation on held-out speakers, before and after adaptation."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bwe.adapt.speech import TrainingSpeech
from bwe.audio import WIDEBAND_RATE, Audio
from bwe.augment.sampling import sample_channel
from bwe.backend.compensation import EmbeddingPairs
from bwe.backend.scorer import Scorer
from bwe.embed.extractor import Extractor
from bwe.embed.pipeline import extract_embeddings
from bwe.metrics.detection import compute_point_estimates, find_threshold

_MAX_CLIP_SECONDS = 2


class HeldOutMetrics(NamedTuple):
    """Error rates in percent, and a cosine.

    False-accept rates are at the threshold that gives 1% on the original extractor's wideband
    embeddings. `*_test` has a narrowband test side, and `*_both` has both sides narrowband.
    """

    eer_wide: float
    """With a wideband test side. As in `eer_test`, the original extractor embeds the enrolments."""
    eer_test: float
    eer_both: float
    false_accept_test: float
    false_accept_both: float
    cosine: float
    """The mean cosine between a clip's narrowband and wideband embeddings."""

    @property
    def eers(self) -> tuple[float, float, float]:
        return self.eer_wide, self.eer_test, self.eer_both

    def is_worse_than(self, other: HeldOutMetrics, tolerance: float = 0) -> bool:
        """Compare the EER sum and the cosine with those of `other`, with a relative `tolerance`."""
        has_more_errors = sum(self.eers) > (1 + tolerance) * sum(other.eers)
        return has_more_errors or self.cosine < (1 - tolerance) * other.cosine


def embed_all_frames(extractor: Extractor, clips: Iterable[Audio]) -> np.ndarray:
    """Return embeddings shaped (clips, dim), without speech detection.

    The clips contain only speech, which a detector may miss after a simulated channel.
    """
    return extract_embeddings(extractor.copy_without_vad(), clips)


class HeldOutEvaluator:
    """Splits each segment of `speech` into two halves, and scores all pairs of distinct halves."""

    def __init__(self, original: Extractor, speech: TrainingSpeech) -> None:
        halves = [
            Audio.from_array(half[: _MAX_CLIP_SECONDS * WIDEBAND_RATE], WIDEBAND_RATE)
            for segment in speech.segments
            for half in np.array_split(segment, 2)
        ]
        rng, speakers = np.random.default_rng(0), speech.speakers.repeat(2)
        self._wideband_clips = halves
        self._narrowband_clips = [sample_channel(rng)(half) for half in halves]
        self.original_embeddings = self.extract_embedding_pairs(original)
        rows, columns = np.nonzero(~np.eye(len(halves), dtype=bool))
        self._trial_indices, self._is_target = (rows, columns), speakers[rows] == speakers[columns]

    def extract_embedding_pairs(self, extractor: Extractor) -> EmbeddingPairs:
        return EmbeddingPairs(
            embed_all_frames(extractor, self._wideband_clips),
            embed_all_frames(extractor, self._narrowband_clips),
        )

    def score_nontargets(self, embeddings: np.ndarray, scorer: Scorer) -> np.ndarray:
        """Return the scores of the non-target trials, with `embeddings` on both sides."""
        return scorer(embeddings, embeddings, self._trial_indices)[~self._is_target]

    def compute_metrics(self, embeddings: EmbeddingPairs, scorer: Scorer) -> HeldOutMetrics:
        enrolled, is_target = self.original_embeddings.wideband, self._is_target
        threshold = find_threshold(scorer(enrolled, enrolled, self._trial_indices), is_target)
        sides = (
            (enrolled, embeddings.wideband),
            (enrolled, embeddings.narrowband),
            (embeddings.narrowband,) * 2,
        )
        wideband, test_side, both_sides = (
            scorer(enrol_side, test_side, self._trial_indices) for enrol_side, test_side in sides
        )
        rows = np.arange(len(enrolled))
        return HeldOutMetrics(
            eer_wide=compute_point_estimates(wideband, is_target)["eer"],
            eer_test=compute_point_estimates(test_side, is_target)["eer"],
            eer_both=compute_point_estimates(both_sides, is_target)["eer"],
            false_accept_test=100 * float(np.mean(test_side[~is_target] >= threshold)),
            false_accept_both=100 * float(np.mean(both_sides[~is_target] >= threshold)),
            cosine=float(scorer.to_cosine()(enrolled, embeddings.narrowband, (rows, rows)).mean()),
        )
