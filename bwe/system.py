"""Python API for loading a system, and of `bwe embed`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bwe.backend import Backend
from bwe.backend.scorer import Scorer, SidePair
from bwe.commands.embed import embed_data_dir
from bwe.models.load import load_extractor, load_plda_backend, load_scorer

__all__ = ["embed_data_dir", "load_backend", "load_extractor", "load_scorer"]


@dataclass(frozen=True)
class CosineBackend:
    """The back end of a system without a PLDA: adapted scoring, or plain cosine."""

    scorer: Scorer

    def score(
        self,
        enrol: np.ndarray,
        test: np.ndarray,
        pairs: SidePair,
        *,
        counts: np.ndarray | None = None,
        means: SidePair | None = None,
    ) -> np.ndarray:
        """Return the scores, shaped (pairs,). The parameters are those of `Backend.score`."""
        return self.scorer(enrol, test, pairs, counts, means)


def load_backend(system: Path | str) -> Backend | CosineBackend:
    """Return the back end of any system. Its `score` method agrees with `bwe score --system`."""
    scorer = load_scorer(system)
    return load_plda_backend(system) if scorer.plda else CosineBackend(scorer)
