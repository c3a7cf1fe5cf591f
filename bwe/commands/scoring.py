"""Train back ends and score trials from embedding files, outside the recipe."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from bwe.backend import Backend, BackendSettings
from bwe.backend.model import BACKEND_FILES
from bwe.backend.scorer import DEFAULT_COHORT_TOP_COUNT, EmbeddingSample, Scorer, SidePair
from bwe.data import read_table
from bwe.data.ark import read_embeddings
from bwe.data.trials import Trials
from bwe.errors import BweError, emit_warning
from bwe.models.space import copy_space_record, require_one_narrowband_model, require_one_space

_MIN_RECOMMENDED_SPEAKERS = 50


def read_labelled_embeddings(
    scp_path: Path | str, utt2spk: Path | str
) -> tuple[np.ndarray, list[str]]:
    """Return the embeddings in `scp_path`, shaped (clips, dim), and the speaker of each."""
    utts, embeddings = read_embeddings(scp_path)
    speakers = read_table(utt2spk, "<utterance> <speaker>")
    try:
        return embeddings, list(map(speakers.__getitem__, utts))
    except KeyError as error:
        raise BweError(f"{utt2spk}: has no line for {error} of {scp_path}; add one") from None


def train_backend(
    vectors: Path | str, utt2spk: Path | str, out: Path | str, settings: BackendSettings
) -> None:
    """Train LDA and PLDA on the scp file `vectors`.

    Writes mean.vec, transform.mat, plda and any space.json of `vectors` to the directory `out`.
    """
    out = Path(out)
    if existing_names := [name for name in BACKEND_FILES if (out / name).exists()]:
        raise BweError(
            f"{out / existing_names[0]}: exists already; delete it, or choose another directory"
        )
    require_one_space([Path(vectors)])
    embeddings, speakers = read_labelled_embeddings(vectors, utt2spk)
    Backend.fit(embeddings, speakers, settings).write(out)
    copy_space_record(Path(vectors), out)
    speaker_count, dim = len(set(speakers)), embeddings.shape[1]
    if speaker_count < _MIN_RECOMMENDED_SPEAKERS or len(embeddings) < dim + speaker_count:
        emit_warning(
            f"{vectors}: {len(embeddings)} embeddings of {speaker_count} speakers may be too few "
            f"for a back end of {dim} dimensions; add data, or compare with `bwe score --cosine`"
        )


def fit_scorer(
    scorer: Scorer,
    *,
    adaptation: Path | str | None = None,
    utt2spk: Path | str | None = None,
    centres: tuple[Path | str, Path | str] | None = None,
    cohort: Path | str | None = None,
    top: int = DEFAULT_COHORT_TOP_COUNT,
) -> Scorer:
    """Return `scorer` with adaptation, re-centring and S-norm, each if its scp file is specified.

    `utt2spk` labels `adaptation`. `centres` is the (enrol, test) pair of scp files, and `top` is
    the number of top `cohort` scores to use.
    """

    def read_sample(scp_path: Path | str, utt2spk: Path | str | None = None) -> EmbeddingSample:
        if utt2spk:
            sample = EmbeddingSample(*read_labelled_embeddings(scp_path, utt2spk))
        else:
            sample = EmbeddingSample(read_embeddings(scp_path)[1])
        scorer.require_dim(sample.embeddings.shape[1], Path(scp_path))
        return sample

    if utt2spk and not adaptation:
        raise BweError(f"{utt2spk}: labels an adaptation set; add --adaptation")
    if adaptation:
        adaptation_sample = read_sample(adaptation, utt2spk)
        scorer = scorer.adapt_to_samples(adaptation_sample, adaptation_sample)
    if centres:
        scorer = scorer.recentre_on_samples(*map(read_sample, centres))
    if cohort:
        cohort_embeddings = read_sample(cohort).embeddings
        scorer = scorer.add_snorm(cohort_embeddings, cohort_embeddings, top)
    return scorer


class TrialIndex:
    """A trial list as row indices into the embedding matrices of its enrol and test sides.

    `models` maps an enrolment id to the clips to average. Any other id is treated as a clip id.
    """

    def __init__(
        self,
        trials: Trials,
        enrol_keys: Sequence[str],
        test_keys: Sequence[str],
        models: Mapping[str, str],
    ) -> None:
        enrol_codes, model_indices = _find_unique_codes(trials.sides[0])
        test_codes, test_indices = _find_unique_codes(trials.sides[1])
        enrol_ids = [trials.ids[code] for code in enrol_codes]
        test_ids = [trials.ids[code] for code in test_codes]
        self.models = {name: models.get(name, name).split() for name in enrol_ids}
        self.clip_counts = np.array([len(utts) for utts in self.models.values()])
        enrol_utts = [utt for utts in self.models.values() for utt in utts]
        self._enrol_rows = _find_row_indices(enrol_utts, enrol_keys)
        self.pairs = model_indices, _find_row_indices(test_ids, test_keys)[test_indices]

    def average_enrolments(self, embeddings: np.ndarray) -> np.ndarray:
        """Map clip `embeddings`, (clips, dim), to the mean of each of `models`, (models, dim)."""
        clip_embeddings = embeddings[self._enrol_rows]
        if len(clip_embeddings) == len(self.clip_counts):
            return clip_embeddings
        starts = np.cumsum(self.clip_counts) - self.clip_counts
        return np.add.reduceat(clip_embeddings, starts) / self.clip_counts[:, None]

    def compute_scores(
        self,
        scorer: Scorer,
        enrol_embeddings: np.ndarray,
        test_embeddings: np.ndarray,
        means: SidePair | None = None,
        pairs: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> np.ndarray:
        """Return the scores, shaped (trials,), from embeddings shaped (clips, dim) for each side.

        `means` optionally holds a centring mean per clip for each side. `pairs` replaces the
        trials with other (model, test row) indices.
        """
        enrolments = self.average_enrolments(enrol_embeddings)
        means = means and (self.average_enrolments(means[0]), means[1])
        return scorer(enrolments, test_embeddings, pairs or self.pairs, self.clip_counts, means)

    def score_best_party(
        self,
        scorer: Scorer,
        enrol_embeddings: np.ndarray,
        party_embeddings: np.ndarray,
        party_clip_indices: np.ndarray,
        means: SidePair | None = None,
    ) -> np.ndarray:
        """Return each trial's maximum score over the parties of its test clip, shaped (trials,).

        Row k of `party_embeddings` belongs to test clip `party_clip_indices[k]`. Every test clip
        must have at least one party. The other parameters are those of `compute_scores`.
        """
        order = np.argsort(party_clip_indices, kind="stable")
        model_indices, clip_indices = self.pairs
        party_starts, party_ends = (
            np.searchsorted(party_clip_indices[order], clip_indices, side)
            for side in ("left", "right")
        )
        party_counts = party_ends - party_starts
        trial_starts = party_counts.cumsum() - party_counts
        offsets = (party_starts - trial_starts).repeat(party_counts)
        pairs = model_indices.repeat(party_counts), order[np.arange(len(offsets)) + offsets]
        scores = self.compute_scores(scorer, enrol_embeddings, party_embeddings, means, pairs)
        return np.maximum.reduceat(scores, trial_starts)


def _find_unique_codes(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `np.unique(codes, return_inverse=True)`, computed without sorting."""
    is_present = np.bincount(codes) > 0
    return np.flatnonzero(is_present), (np.cumsum(is_present, dtype=np.int32) - 1)[codes]


def _find_row_indices(required_keys: list[str], keys: Sequence[str]) -> np.ndarray:
    row_by_key = {key: row for row, key in enumerate(keys)}
    if missing_keys := [clip_id for clip_id in required_keys if clip_id not in row_by_key]:
        raise BweError(
            f"{len(missing_keys)} clip(s) have no embedding, the first being {missing_keys[0]!r}; "
            "embed them, or remove their trials from the list"
        )
    return np.array([row_by_key[clip_id] for clip_id in required_keys])


def score_trials(
    scorer: Scorer,
    trials: Trials,
    enrol: Path | str,
    test: Path | str,
    model2utt: Path | str | None = None,
) -> np.ndarray:
    """Return the scores, shaped (trials,). `enrol` and `test` are scp files, possibly the same."""
    require_one_space(map(Path, (enrol, test)))
    return score_scp_files(scorer, trials, Path(enrol), Path(test), model2utt)


def score_scp_files(
    scorer: Scorer, trials: Trials, enrol: Path, test: Path, model2utt: Path | str | None
) -> np.ndarray:
    """Return `score_trials`, for a caller that has checked the embedding space of every input."""
    if not scorer.means or np.array_equal(*scorer.means):
        require_one_narrowband_model(enrol, test)
    enrol_keys, enrol_embeddings = enrol_archive = read_embeddings(enrol)
    test_keys, test_embeddings = enrol_archive if test == enrol else read_embeddings(test)
    for path, embeddings in ((enrol, enrol_embeddings), (test, test_embeddings)):
        scorer.require_dim(embeddings.shape[1], path)
        if not embeddings.any():
            raise BweError(f"{path}: all embeddings are zero; extract them with a working model")
    index = TrialIndex(trials, enrol_keys, test_keys, read_table(model2utt) if model2utt else {})
    return index.compute_scores(scorer, enrol_embeddings, test_embeddings)
