"""Cross-channel cosine scoring, trained on pairs of wideband and narrowband embeddings.

All embeddings get the same transform, so scoring needs no channel labels.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bwe.backend.scorer import Scorer
from bwe.backend.transforms import AffineTransform
from bwe.errors import emit_warning
from bwe.training.weights import load_weights, save_weights, translate_load_errors

SCORING_FILE = "scoring.safetensors"
_COHORT_TOP_COUNT = 50
_MODEL_TYPE = "adapted scoring"
_FORMAT_VERSION = 3  # An earlier reader would ignore `scale` and `offset`.
_ARRAY_NAMES = "mean", "transform", "wide", "narrow"
_RIDGE = 2  # In units of the error's mean variance.
_MAX_COHORT_SIZE = 1000  # Per bandwidth.


class EmbeddingPairs(NamedTuple):
    """Embeddings of the same clips before and after a telephone channel, shaped (clips, dim)."""

    wideband: np.ndarray
    narrowband: np.ndarray


@dataclass(frozen=True)
class ChannelCompensation:
    """Subtracts `mean` and applies `transform`. `wide` and `narrow` form the S-norm cohort.

    `scale` and `offset` map the S-normalised scores to the scale of the original cosine.
    """

    mean: np.ndarray
    transform: np.ndarray
    wide: np.ndarray
    narrow: np.ndarray
    scale: float = 1
    offset: float = 0

    @classmethod
    def fit(cls, pairs: EmbeddingPairs) -> ChannelCompensation:
        """Whiten the narrowband-minus-wideband error, and project out the direction of its mean."""
        errors = (pairs.narrowband - pairs.wideband).astype(float)
        variances, eigenvectors = np.linalg.eigh(np.cov(errors, rowvar=False))
        whitening = eigenvectors / np.sqrt(variances / (variances.mean() + 1e-30) + _RIDGE)
        offset = errors.mean(axis=0) @ whitening
        transform = whitening - np.outer(whitening @ offset, offset) / (offset @ offset + 1e-30)
        wideband, narrowband = (embeddings[:_MAX_COHORT_SIZE] for embeddings in pairs)
        return cls(pairs.wideband.mean(axis=0), transform, wideband, narrowband)

    def adapt_to_calls(self, call_embeddings: np.ndarray) -> ChannelCompensation:
        """Return a copy that takes its mean and narrowband cohort from `call_embeddings`."""
        return replace(
            self, mean=call_embeddings.mean(axis=0), narrow=call_embeddings[:_MAX_COHORT_SIZE]
        )

    def match_scores(self, scores: np.ndarray, reference: np.ndarray) -> ChannelCompensation:
        """Return a copy that maps its `scores` to the mean and standard deviation of `reference`.

        With non-target scores in both, a threshold for `reference` keeps its false-accept rate.
        """
        gain = float(reference.std() / scores.std())
        offset = float(reference.mean() + gain * (self.offset - scores.mean()))
        return replace(self, scale=gain * self.scale, offset=offset)

    def build_scorer(self) -> Scorer:
        """Return a scorer whose cohort has both bandwidths, so that it matches any embedding's."""
        scorer = Scorer(self.mean, (AffineTransform.from_linear(self.transform),))
        cohort = np.vstack([self.wide, self.narrow])
        scorer = scorer.add_snorm(cohort, cohort, _COHORT_TOP_COUNT)
        return replace(scorer, snorm_scale=self.scale, snorm_offset=self.offset)

    def save(self, path: Path) -> None:
        arrays = {name: getattr(self, name).astype(np.float32) for name in _ARRAY_NAMES}
        metadata = {"scale": self.scale, "offset": self.offset}
        save_weights(path, _MODEL_TYPE, arrays, metadata, _FORMAT_VERSION)

    @classmethod
    def load(cls, path: Path) -> ChannelCompensation:
        """Warn if the file has format 1, which has no `scale` and `offset`."""
        with translate_load_errors(path):
            arrays, metadata = load_weights(path, _MODEL_TYPE)
            compensation = cls(
                **arrays, scale=metadata.get("scale", 1), offset=metadata.get("offset", 0)
            )
        if "scale" not in metadata:
            emit_warning(
                f"{path}: is from an earlier `bwe adapt`, whose scores are not on the cosine's "
                "scale, so a cosine threshold does not apply to them; set a new threshold, or "
                "run `bwe adapt` again"
            )
        return compensation
