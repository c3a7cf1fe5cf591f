import numpy as np
import pytest

from bwe.backend import Plda
from bwe.backend.scorer import Scorer
from bwe.forensic.embeddings import EmbeddedClips
from bwe.forensic.pairing import AdaptedBackend, Pairing
from bwe.forensic.validation import Scores, Validation


def build_set(embeddings, per_speaker, per_session=1):
    rows = np.arange(len(embeddings))
    speakers, sessions = ((rows // count).astype(str) for count in (per_speaker, per_session))
    return EmbeddedClips(
        np.full(len(rows), "wide"), speakers, sessions, rows, rows, embeddings, embeddings
    )


def sample_gaussian_scores(separation, count=24):
    speakers = np.hstack([np.triu_indices(count, 1)] * 8 + [np.tile(np.arange(count), (2, 30))])
    noise = np.random.default_rng(0).standard_normal(speakers.shape[1])
    return Scores(
        noise + separation * (speakers[0] == speakers[1]), speakers, np.ones(len(noise), bool)
    )


def test_validation_finds_the_cllr_of_gaussian_scores():
    scores = np.random.default_rng(1).normal(2, 1, 100_000)
    ideal = np.logaddexp(0, -(2 * scores - 2)).mean() / np.log(2)  # The LLR at a distance of 2.
    validation = Validation.from_folds(sample_gaussian_scores(2))
    assert validation.cllr == pytest.approx(ideal, abs=0.04)  # 720 same-speaker pairs
    assert validation.metrics["cllr_low"] < ideal < validation.metrics["cllr_high"]
    assert validation.metrics["cllr"] == pytest.approx(validation.cllr)


def test_no_pair_is_validated_by_a_fit_to_its_own_speakers():
    scores = sample_gaussian_scores(2)
    has_speaker = (scores.speakers == 0).any(axis=0)
    probe = np.flatnonzero(has_speaker)[0]
    moved = scores._replace(values=np.where(has_speaker, -scores.values, scores.values))
    moved.values[probe] = scores.values[probe]
    before, after = (Validation.from_folds(s).llrs.values for s in (scores, moved))
    assert before[probe] == after[probe]
    assert (before != after).mean() > 0.5


def test_cross_fitting_claims_nothing_for_embeddings_of_pure_noise():
    """Adapted to its own 40 speakers, a back end in 600 dimensions would tell them apart."""
    data = build_set(np.random.default_rng(0).normal(size=(160, 600)), 4)
    plda = Plda(np.zeros(600), np.eye(600), np.ones(600))
    backend = AdaptedBackend(Scorer.from_plda(plda.mean, np.eye(600, 601), plda), (data, data))
    pairing = Pairing.fit(backend, (data, data))
    a, b = np.triu_indices(160, 1)
    leaked = backend.fit_scorer()(data.embeddings, data.embeddings, (a, b))
    assert leaked[a // 4 == b // 4].mean() - leaked.mean() > 0.3 * leaked.std()
    values, is_target = pairing.scores.values, pairing.scores.is_target
    assert (
        abs(values[is_target].mean() - values[~is_target].mean()) < 0.15 * values[~is_target].std()
    )
    assert is_target.sum() == 40 * 6
    assert pairing.validation.cllr > 0.99


def test_clips_are_averaged_in_disjoint_groups_of_a_session():
    averaged = build_set(np.arange(10.0)[:, None], 10, 5).average_clips(2)
    assert averaged.embeddings.ravel().tolist() == [1, 3.5, 6, 8.5]


def test_counts_distinct_pairs_and_bounds_by_speakers():
    """14 speakers have two sessions of three clips, and their scores are separable."""
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(14, 200)).repeat(6, axis=0) + rng.normal(0, 0.3, (84, 200))
    clips, backend = build_set(embeddings, 6, 3), AdaptedBackend(Scorer.create_cosine(200))
    other_variant = build_set(embeddings + rng.normal(0, 0.1, (84, 200)), 6, 3)
    averaged, speaker_pair_count = clips.average_clips(3), 14 * 13 // 2
    for sides, target_count, nontarget_count in (
        ((clips, other_variant), 14 * 3 * 3, speaker_pair_count * 6 * 6),
        ((averaged, averaged), 14, speaker_pair_count * 2 * 2),
    ):
        pairing = Pairing.fit(backend, sides)
        assert len(np.unique(pairing.scores.values)) == target_count + nontarget_count
        assert len(pairing.validation.target_llrs) == target_count
        assert len(pairing.validation.nontarget_llrs) == nontarget_count
        assert pairing.calibration.bounds[1] == pytest.approx(np.log(speaker_pair_count + 1))
