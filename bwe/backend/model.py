"""The LDA and PLDA back end, stored as Kaldi's mean.vec, transform.mat and plda."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bwe.backend.plda import Plda
from bwe.backend.scatter import (
    ScatterStatistics,
    diagonalise_covariances,
    index_speakers,
    shrink_covariance,
)
from bwe.backend.scorer import Scorer
from bwe.backend.transforms import apply_lda
from bwe.data.ark import read_array
from bwe.data.objects import write_array
from bwe.errors import BweError
from bwe.util.options import require_choice, validate_option

BACKEND_FILES = ("mean.vec", "transform.mat", "plda")
SCORER_TYPES = ("plda", "cosine")


@dataclass(frozen=True)
class BackendSettings:
    """The options of conf/backend.conf, which documents them."""

    lda_dim: int = 512
    lda_prior_speakers: float = 300
    plda_prior_speakers: float = 300
    max_utterances: int = 9000

    def __post_init__(self) -> None:
        validate_option(self.lda_dim >= 1, "lda_dim", "1 or more")
        validate_option(self.lda_prior_speakers >= 0, "lda_prior_speakers", "0 or more")
        validate_option(self.plda_prior_speakers >= 0, "plda_prior_speakers", "0 or more")
        validate_option(self.max_utterances >= 10, "max_utterances", "10 or more")


@dataclass(frozen=True)
class Backend:
    """Subtracts `mean`, applies `lda` (whose last column is an offset), and scores by `plda`."""

    mean: np.ndarray
    lda: np.ndarray
    plda: Plda

    @classmethod
    def fit(
        cls, embeddings: np.ndarray, speakers: Sequence[str], settings: BackendSettings
    ) -> Backend:
        """Train on `embeddings`, shaped (clips, dim), with one label per clip in `speakers`.

        Fewer speakers give more shrinkage, so the scores approach cosine scoring.
        """
        speaker_indices, labels = index_speakers(speakers)
        if not 2 <= (speaker_count := len(speaker_indices)) < len(labels):
            raise BweError(
                f"{len(labels)} clips of {speaker_count} speakers cannot train a back end; "
                "provide at least two speakers, with several clips each"
            )

        def compute_shrinkage(prior_speakers: float) -> float:
            return prior_speakers / (prior_speakers + speaker_count)

        scatter = ScatterStatistics.from_embeddings(embeddings, labels)
        mean = scatter.counts @ scatter.means / len(labels)
        within = scatter.within_sum / len(labels)
        weighted_offsets = (scatter.means - mean) * np.sqrt(scatter.counts / len(labels))[:, None]
        between = weighted_offsets.T @ weighted_offsets
        # Total variance ranks the LDA directions as between-speaker variance does, and also ranks
        # those that have no between-speaker variance because there are few speakers.
        directions, _ = diagonalise_covariances(
            shrink_covariance(within, compute_shrinkage(settings.lda_prior_speakers)),
            between + within,
        )
        lda = np.pad(directions[: settings.lda_dim], ((0, 0), (0, 1)))
        centred_lda = np.column_stack([lda[:, :-1], -lda[:, :-1] @ mean]).astype(embeddings.dtype)
        scatter = ScatterStatistics.from_embeddings(apply_lda(embeddings, centred_lda), labels)
        return cls(mean, lda, Plda.fit(scatter, compute_shrinkage(settings.plda_prior_speakers)))

    def build_scorer(self) -> Scorer:
        return Scorer.from_plda(self.mean, self.lda, self.plda)

    def score(
        self,
        enrol: np.ndarray,
        test: np.ndarray,
        pairs: tuple[np.ndarray, np.ndarray],
        *,
        counts: np.ndarray | None = None,
        scorer: str = "plda",
        means: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> np.ndarray:
        """Score row `pairs[0][k]` of `enrol` against row `pairs[1][k]` of `test`, for each k.

        `counts` is the number of clips averaged into each enrolment embedding. `means` replaces the
        training mean on the enrolment side and on the test side. `scorer` is "plda" or "cosine".
        """
        require_choice("scorer", scorer, SCORER_TYPES)
        score_pairs = self.build_scorer() if scorer == "plda" else Scorer(self.mean)
        return score_pairs(enrol, test, pairs, counts, means)

    def write(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        write_array(directory / "mean.vec", self.mean)
        write_array(directory / "transform.mat", self.lda)
        self.plda.write(directory / "plda")

    @classmethod
    def read(cls, directory: Path) -> Backend:
        """Read `BACKEND_FILES` from `directory`, in Kaldi's text or binary format."""
        mean, lda = read_array(directory / "mean.vec"), read_array(directory / "transform.mat")
        plda = Plda.read(directory / "plda")
        # The offset column is optional in Kaldi.
        if lda.shape == (len(plda.mean), mean.size):
            lda = np.pad(lda, ((0, 0), (0, 1)))
        arrays = mean, lda, plda.mean, plda.transform, plda.psi
        has_valid_shapes = (mean.ndim, *lda.shape) == (1, len(plda.mean), mean.size + 1)
        if not (has_valid_shapes and all(np.isfinite(array).all() for array in arrays)):
            raise BweError(
                f"{directory}: {', '.join(BACKEND_FILES)} have incompatible shapes, "
                "or contain NaN; take all three from one model"
            )
        return cls(mean, lda, plda)
