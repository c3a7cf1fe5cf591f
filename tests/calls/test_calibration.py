"""Unsupervised store calibration on Gaussian embeddings, checked against the true labels."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm

from bwe.backend import Backend, BackendSettings
from bwe.backend.compensation import ChannelCompensation, EmbeddingPairs
from bwe.backend.scorer import Scorer
from bwe.errors import BweError
from bwe.store.calibration import StoreCalibration, fit_calibration
from bwe.store.scoring import CallScorer, Gallery, Speakers
from bwe.store.tail import Tail, compute_tail_terms

DIM = 96
COSINE = Scorer.create_cosine(DIM)


def sample_speakers(rng, centres):
    """Sample around `centres` plus a large offset, like a wideband model's embeddings of calls."""
    embeddings = np.float32(2 + centres + 0.6 * rng.normal(size=centres.shape))
    return Speakers(embeddings, np.ones(len(centres)))


def score_calls(calibration, enrolled, agents, customers):
    gallery = Gallery(calibration.scorer, enrolled)
    return np.maximum(gallery.score(agents), gallery.score(customers))


@pytest.mark.parametrize("target_count", [0, 300])
def test_tail_fit_recovers_nontarget_threshold_despite_targets(target_count):
    rng = np.random.default_rng(0)
    scores = np.append(rng.normal(0.3, 1.2, 20000), rng.normal(6, 1, target_count))
    terms = compute_tail_terms(scores, np.ones(len(scores), bool), 2.5)
    actual = Tail.from_sums(2.5, terms.sum(axis=1)).compute_threshold(0.005)
    assert actual == pytest.approx(norm(0.3, 1.2).isf(0.005), abs=0.1)


@pytest.mark.parametrize("callers_are_enrolled", [False, True])
@pytest.mark.parametrize(("enrolled_count", "repeat_count"), [(1, 16), (60, 4)])
def test_thresholds_give_false_accept_rate_on_new_calls(
    enrolled_count, repeat_count, callers_are_enrolled
):
    rates = []
    for seed in range(repeat_count):
        rng = np.random.default_rng(seed)
        centres, agents = rng.normal(size=(120, DIM)), rng.normal(size=(3, DIM))
        enrolled = sample_speakers(rng, centres[:enrolled_count])
        customers = centres[np.arange(80) % 40 + (0 if callers_are_enrolled else 60)]
        calls = [
            sample_speakers(rng, np.array([agents[n % 3], c])) for n, c in enumerate(customers)
        ]
        calibration = fit_calibration(COSINE, enrolled, calls, 1)
        assert calibration.summary.speaker_count in range(41, 44)
        assert calibration.summary.false_accept_low < 1 < calibration.summary.false_accept_high
        calibration = StoreCalibration.deserialise(calibration.serialise(), COSINE)

        agent_side = sample_speakers(rng, agents[np.arange(3000) % 3])
        impostors = sample_speakers(rng, rng.normal(size=(3000, DIM)))
        scores = score_calls(calibration, enrolled, agent_side, impostors)
        targets = Gallery(calibration.scorer, enrolled).score(sample_speakers(rng, centres[:1]))
        assert targets[0, 0] > calibration.compute_threshold(enrolled_count)
        identify_threshold = calibration.compute_threshold(enrolled_count)
        is_accepted = scores >= calibration.compute_threshold()
        rates.append([is_accepted.mean(), (scores.max(axis=1) >= identify_threshold).mean()])
    verify_rate, identify_rate = 100 * np.mean(rates, axis=0)
    assert 0.5 < verify_rate < 2
    assert 0.05 < identify_rate < 2  # This threshold has a margin for small speaker counts.


def test_agent_is_accepted_as_itself_and_rejected_as_similar_speaker():
    rng = np.random.default_rng(0)
    centres, agent = rng.normal(size=(40, DIM)), rng.normal(size=DIM)
    centres[0], centres[1] = agent, 0.35 * agent + 0.94 * centres[1]
    enrolled = sample_speakers(rng, centres)
    calls = [sample_speakers(rng, np.array([agent, c])) for c in rng.normal(size=(40, DIM))]
    calibration = fit_calibration(COSINE, enrolled, calls, 1)
    tests = sample_speakers(rng, np.tile(agent, (200, 1)))
    scores = Gallery(calibration.scorer, enrolled).score(tests)
    assert (scores >= calibration.compute_threshold()).mean(axis=0)[:2].tolist() == [1, 0]
    without_agents = Gallery(replace(calibration.scorer, agents=None), enrolled).score(tests)
    assert (without_agents[:, 1] >= calibration.compute_threshold()).mean() > 0.1


def test_rejects_too_few_calls_or_speakers_with_required_count():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(60, DIM))
    calls = [sample_speakers(rng, pair) for pair in centres.reshape(30, 2, DIM)]
    with pytest.raises(BweError, match=r"0\.1% needs 64 calls with speech, and there are 30"):
        fit_calibration(COSINE, calls[0], calls, 0.1)
    with pytest.raises(BweError, match="false_accept_rate is nan"):
        fit_calibration(COSINE, calls[0], calls, float("nan"))
    for speaker_count in (2, 5):
        repeated_calls = [
            sample_speakers(rng, centres[[n % speaker_count, (n + 1) % speaker_count]])
            for n in range(30)
        ]
        with pytest.raises(BweError, match="a calibration needs 9"):
            fit_calibration(COSINE, calls[0], repeated_calls, 1)


@pytest.mark.parametrize("scorer_type", ["cosine", "plda", "adapted"])
def test_uncalibrated_scores_match_system_scorer(scorer_type):
    rng = np.random.default_rng(0)
    data = sample_speakers(rng, rng.normal(size=(50, DIM)).repeat(6, axis=0))
    embeddings, labels = data.embeddings, list(map(str, np.arange(300) // 6))
    scorer = {
        "cosine": COSINE,
        "plda": Backend.fit(embeddings, labels, BackendSettings()).build_scorer(),
        "adapted": ChannelCompensation.fit(
            EmbeddingPairs(embeddings[::2], embeddings[1::2])
        ).build_scorer(),
    }[scorer_type]
    expected = scorer(embeddings[:9], embeddings[9:13], tuple(np.indices((9, 4)).reshape(2, -1)))
    actual = Gallery(CallScorer(scorer), data.select(range(9))).score(data.select(range(9, 13)))
    np.testing.assert_allclose(actual.T.ravel(), expected, atol=1e-3, rtol=1e-4)
