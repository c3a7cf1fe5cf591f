"""Moving speaker changes from the edges of windows to the frames where they occur."""

import numpy as np

from bwe.audio import NARROWBAND_RATE, Audio
from bwe.features import Mfcc
from bwe.features.speech import FRAME_SECONDS

_MFCC = Mfcc(
    sample_frequency=NARROWBAND_RATE,
    frame_length=1000 * FRAME_SECONDS,
    frame_shift=500 * FRAME_SECONDS,
    low_freq=60,
    num_mel_bins=32,
    num_ceps=20,
    snip_edges=False,
)
_SHRINKAGE = 0.3  # Of a speaker's covariance, towards that of all frames.
_MAX_FRAME_EVIDENCE = 4
_EMBEDDING_WEIGHT = 1.0
_CHANGE_COST, _PAUSE_CHANGE_COST = 15, 7


def resegment_frames(
    audio: Audio, frames: np.ndarray, labels: np.ndarray, embedding_scores: np.ndarray
) -> np.ndarray:
    """Return a new label for each of the detector `frames`, by Viterbi decoding.

    The evidence is the window's `embedding_scores`, shaped (frames, speakers), and a Gaussian on
    MFCCs that is fitted to each speaker's frames. If a speaker gets none, return `labels`.
    """
    features = _MFCC(audio).take(2 * frames[:, None] + [0, 1], axis=0, mode="clip").astype(float)
    dim, speaker_count = features.shape[2], embedding_scores.shape[1]
    pooled_covariance = np.cov(features.reshape(-1, dim).T) + 1e-3 * np.eye(dim)
    log_likelihoods = np.empty(embedding_scores.shape)
    for speaker in range(speaker_count):
        speaker_features = features[labels == speaker].reshape(-1, dim)
        covariance = (1 - _SHRINKAGE) * np.cov(speaker_features.T) + _SHRINKAGE * pooled_covariance
        factor = np.linalg.cholesky(covariance)
        whitened = (features - speaker_features.mean(axis=0)) @ np.linalg.inv(factor).T
        squares = np.square(whitened).sum(axis=2)
        log_likelihoods[:, speaker] = -squares.mean(axis=1) / 2 - np.log(factor.diagonal()).sum()
    log_likelihoods -= log_likelihoods.max(axis=1, keepdims=True)
    acoustic_scores = log_likelihoods.clip(-_MAX_FRAME_EVIDENCE)
    costs = np.where(np.diff(frames) > 1, _PAUSE_CHANGE_COST, _CHANGE_COST)
    path = decode_viterbi(acoustic_scores + _EMBEDDING_WEIGHT * embedding_scores, costs)
    return path if len(np.unique(path)) == speaker_count else labels


def decode_viterbi(scores: np.ndarray, change_costs: np.ndarray) -> np.ndarray:
    """Return the path with the highest sum of `scores`, shaped (frames, states), less the
    `change_costs[t]` of each change between the frames t and t + 1."""
    totals = scores.copy()
    for frame, cost in enumerate(change_costs):
        totals[frame + 1] += np.maximum(totals[frame], totals[frame].max() - cost)
    path = totals.argmax(axis=1)
    for frame in reversed(range(len(change_costs))):
        if totals[frame, path[frame + 1]] >= totals[frame, path[frame]] - change_costs[frame]:
            path[frame] = path[frame + 1]
    return path
