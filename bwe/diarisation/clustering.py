"""Clustering the window embeddings of one audio channel, and counting its speakers.

Distances between speakers are measured against the scatter inside each cluster, so one set of
constants applies to every extractor and bandwidth.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from bwe.backend.transforms import normalise_length
from bwe.util.sampling import subsample_evenly

WINDOW_SECONDS = 1.5
MAX_SPEAKERS = 8
_MIN_WINDOW_SECONDS = 0.5  # A shorter window is assigned to a cluster, but not used to fit it.
_MAX_WINDOWS = 1000  # Clusters are fitted to an even subsample of a longer recording.
_WEIGHT_STEP_SECONDS = 0.25
_NOISE_EXPONENT = 0.4  # The scatter of a window's embedding falls as its duration to this power.
_MIN_EVIDENCE, _MIN_DISTANCE = 0.72, 0.22
_EXTRA_SPEAKER_SEPARATION = 1.5  # Overlapped speech can resemble a third speaker.
_EXPECTED_SPEAKER_SEPARATION = 0.75
_LOOKAHEAD = 4


class Partition(NamedTuple):
    """`labels` has each window's cluster index. Clusters are distinct speakers if `separation`,
    that of the closest pair, is at least 1."""

    labels: np.ndarray
    separation: float


class Clusterer:
    """`embeddings` is shaped (windows, dim), and `seconds` is the duration of each window."""

    def __init__(self, embeddings: np.ndarray, seconds: np.ndarray) -> None:
        self._all_embeddings = normalise_length(embeddings.astype(float))
        long_windows = np.flatnonzero(seconds >= min(_MIN_WINDOW_SECONDS, np.median(seconds)))
        self._fit_indices = np.array(subsample_evenly(long_windows.tolist(), _MAX_WINDOWS))
        self._embeddings = self._all_embeddings[self._fit_indices]
        self._seconds = seconds[self._fit_indices]
        self._window_noise = (WINDOW_SECONDS / self._seconds) ** _NOISE_EXPONENT
        self._distances = 1 - self._embeddings @ self._embeddings.T

    def estimate_partition(self, *, expects_two: bool = False) -> Partition:
        """Return the partition with the most clusters that are all distinct speakers.

        With `expects_two`, less evidence is needed for a second speaker.
        """
        second_separation = _EXPECTED_SPEAKER_SEPARATION if expects_two else 1
        partitions = self.generate_partitions()
        best, best_count = next(partitions), 1
        for count, partition in enumerate(partitions, 2):
            min_separation = second_separation if count == 2 else _EXTRA_SPEAKER_SEPARATION
            if partition.separation >= min_separation:
                best, best_count = partition, count
            if count == min(best_count + _LOOKAHEAD, MAX_SPEAKERS):
                break
        return best

    def generate_partitions(self) -> Iterator[Partition]:
        """Yield partitions into 1, 2, 3... clusters. Each bisects one cluster of the last."""
        clusters = [np.arange(len(self._fit_indices))]
        yield Partition(np.zeros(len(self._all_embeddings), int), np.inf)
        while True:
            splits = {
                index: halves
                for index, cluster in enumerate(clusters)
                if (halves := self._bisect_cluster(cluster))
            }
            if not splits:
                return
            index = max(splits, key=lambda index: self._compute_separation(*splits[index]))
            clusters[index : index + 1] = splits[index]
            centroids = self._compute_centroids(clusters)
            clusters = self._run_kmeans(np.concatenate(clusters), centroids) or clusters
            separation = min(self._compute_separation(*pair) for pair in combinations(clusters, 2))
            yield Partition(self._assign_windows(clusters), separation)

    def _estimate_noise(self, clusters: Sequence[np.ndarray]) -> float:
        """Return the cosine distance of two full windows of one speaker; 0 if it is unknown."""
        observed = predicted = 0.0
        for cluster in clusters:
            weights = np.outer(self._seconds[cluster], self._seconds[cluster])
            np.fill_diagonal(weights, 0)
            observed += np.vdot(weights, self._distances[np.ix_(cluster, cluster)])
            predicted += weights.sum(axis=0) @ self._window_noise[cluster]
        return predicted and max(float(observed / predicted), 1e-9)

    def estimate_cluster_noise(self, mask: np.ndarray) -> float:
        """Return `_estimate_noise` of the windows in `mask`."""
        return self._estimate_noise([np.flatnonzero(mask[self._fit_indices])])

    def reassign_windows(self, labels: np.ndarray) -> np.ndarray:
        """Move each window to its best cluster by `score_windows`, unless one would be empty.

        In k-means, a window biases the mean of a small cluster towards itself, and so stays in it.
        """
        best = self.score_windows(labels).argmax(axis=1)
        return best if len(np.unique(best[self._fit_indices])) == labels.max() + 1 else labels

    def score_windows(self, labels: np.ndarray) -> np.ndarray:
        """Return how well each window fits each cluster, shaped (windows, clusters).

        Cluster means are leave-one-out. A window's best score is 0, and its second about -1.
        """
        is_member = labels[self._fit_indices, None] == range(labels.max() + 1)
        weights = self._seconds[:, None] * is_member
        self_weights = np.zeros((len(labels), weights.shape[1]))
        self_weights[self._fit_indices] = weights * (np.count_nonzero(weights, axis=0) > 1)
        sums = weights.T @ self._embeddings
        totals, squares = weights.sum(axis=0), np.square(weights).sum(axis=0)
        similarities = (self._all_embeddings @ sums.T - self_weights) / (totals - self_weights)
        coherence = (np.vecdot(sums, sums) - squares) / np.maximum(totals**2 - squares, 1e-9)
        scores = similarities - coherence / 2
        scores -= scores.max(axis=1, keepdims=True)
        margin = -np.average(np.sort(scores[self._fit_indices])[:, -2], weights=self._seconds)
        return scores / max(margin, 1e-9)

    def _compute_centroids(self, clusters: list[np.ndarray]) -> np.ndarray:
        return np.array([np.average(self._embeddings[c], 0, self._seconds[c]) for c in clusters])

    def _assign_windows(self, clusters: list[np.ndarray]) -> np.ndarray:
        from scipy.cluster.vq import vq

        labels = vq(self._all_embeddings, self._compute_centroids(clusters))[0]
        for label, cluster in enumerate(clusters):
            labels[self._fit_indices[cluster]] = label
        return labels

    def _run_kmeans(self, windows: np.ndarray, centroids: np.ndarray) -> list[np.ndarray]:
        """Return the clusters of `windows`, weighted by duration; or none, if one is empty."""
        from scipy.cluster.vq import ClusterError, kmeans2

        repeats = np.ceil(self._seconds[windows] / _WEIGHT_STEP_SECONDS).astype(int)
        points = self._embeddings[windows].repeat(repeats, axis=0)
        try:
            _, labels = kmeans2(points, centroids, iter=5, minit="matrix", missing="raise")
        except ClusterError:
            return []
        return [windows[labels[repeats.cumsum() - 1] == label] for label in range(len(centroids))]

    def _bisect_cluster(self, windows: np.ndarray) -> list[np.ndarray]:
        """Run 2-means from each of the two principal axes, and keep the lower squared error."""
        if len(windows) < 2:
            return []
        mean, weights = self._compute_centroids([windows]), np.sqrt(self._seconds[windows, None])
        axes = np.linalg.svd((self._embeddings[windows] - mean) * weights, full_matrices=False).Vh
        splits = (self._run_kmeans(windows, mean + np.outer([-1e-3, 1e-3], a)) for a in axes[:2])

        def compute_explained_variance(halves: list[np.ndarray]) -> float:
            durations = [self._seconds[half].sum() for half in halves]
            return float(np.square(self._compute_centroids(halves) - mean).sum(axis=1) @ durations)

        return max(filter(None, splits), key=compute_explained_variance, default=[])

    def _compute_separation(self, first: np.ndarray, second: np.ndarray) -> float:
        """Return the distance between two clusters, divided by the minimum for two speakers.

        The cosine distance of two windows is modelled as their noise, plus a constant if their
        speakers differ. That constant is estimated in units of the noise of full windows. Splitting
        one speaker also gives a positive estimate, which falls with the clusters' durations.
        """
        if not (noise := self._estimate_noise([first, second])):
            return 0
        weights = np.outer(self._seconds[first], self._seconds[second])
        pair_noise = (self._window_noise[first, None] + self._window_noise[second]) / 2
        distances = self._distances[np.ix_(first, second)]
        distance = np.average(distances / noise - pair_noise, weights=weights)
        size = 1 / sum(WINDOW_SECONDS / self._seconds[cluster].sum() for cluster in (first, second))
        return float(distance / max(_MIN_EVIDENCE / size, _MIN_DISTANCE))
