"""One fit of a site's appearance metric: centring, whitening, and the distribution of scores of different people.

A score is a standardised similarity: about N(0, 1) for two different people, and higher for one person.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, cholesky, lapack

from trackcore.arrays import Array
from trackcore.identity.appearance import MeanEmbedding

_MIN_WITHIN_VARIANCE = 1e-4  # Of a unit vector; about the quantisation noise.
_MIN_RIDGE = 0.05  # As a ratio of the mean variance.
_RIDGE_PER_DIMENSION = 0.2  # Added for each dimension per degree of freedom, so that few residuals whiten little.
_HALF_CENTRING_COUNT = 15  # A camera with this many different people loses half of its offset.
_HALF_RELIABILITY_WEIGHT = 0.5
_MAX_COHORT_SIZE = 256
_MAX_IMPOSTOR_COUNT = 4096
_CHUNK_PAIR_COUNT = 256  # Pairs whose vectors are gathered at once.
_MAX_COSINE = 0.99
_PRIOR_IMPOSTOR_COUNT = 10  # Pairs that the prior, a standard deviation of 1, is worth.
_PRIOR_COHORT_SIZE = 10  # Tracks that the prior on a cohort is worth.
_MAX_IMPOSTOR_SCORE = 3.0  # Two boxes on one person also pass for impostors, so higher scores are clipped.
_MIN_IMPOSTOR_STD = 0.5
_PRIOR_COHORT_STD = 0.2
_MAX_COHORT_STD = 0.3  # More than this comes from the same person's other tracks in a small cohort.
_IMPOSTOR_DISTANCE_RATIO = 3.5  # The prior for two people's squared distance, over the within-track variance.
_SCORE_PER_LOG_DISTANCE = 2.0
_MAX_DISTANCE_SCORE = 5.0
_HALF_COSINE_PAIR_COUNT = 3  # With this many impostor pairs, the cosine and the distance weigh the same.


class Projection(NamedTuple):
    """Mean embeddings in the metric's space. Each field has a row for each embedding."""

    centred: Array  # (n, length)
    whitened: Array  # (n, length), unit vectors
    squared_norms: Array  # of `centred`
    cohort_means: Array  # of the similarities to the site's tracks
    cohort_stds: Array
    reliabilities: Array  # from 0 to 1; rises with how much of the person was seen

    def select_rows(self, indices: Array) -> Projection:
        return Projection(*(column[indices] for column in self))


class FittedMetric:
    """An immutable metric. `samples` is the projection of the tracks that it was fitted to."""

    def __init__(
        self, covariance: Array, degrees_of_freedom: float, tracks: Sequence[MeanEmbedding], is_impostor: Array
    ) -> None:
        """Fit the metric.

        Args:
            covariance: (length, length) float32 covariance of one person's embeddings. Only its upper triangle is read.
            degrees_of_freedom: The number of residuals behind `covariance`.
            tracks: At least one mean embedding, each from one camera.
            is_impostor: (n, n) symmetric; whether one camera showed two of `tracks` at once.
        """
        length = len(covariance)
        self._within_variance = max(float(np.trace(covariance)), _MIN_WITHIN_VARIANCE)
        ridge = _MIN_RIDGE + _RIDGE_PER_DIMENSION * length / max(degrees_of_freedom, 1)
        regularised = covariance * np.float32(length / self._within_variance) + np.eye(length, dtype="f4") * ridge
        self._whitening = lapack.strtri(cholesky(regularised, check_finite=False))[0]
        self._centre, self._camera_offsets = _estimate_centres(tracks, is_impostor)

        first, second = np.nonzero(np.triu(is_impostor))
        self._cosine_weight = len(first) / (len(first) + _HALF_COSINE_PAIR_COUNT)
        centred, whitened = self._whiten_means(tracks)
        self._cohort = whitened[:: math.ceil(len(tracks) / _MAX_COHORT_SIZE)]
        self.samples = self._create_projection(tracks, centred, whitened)

        self._impostor_mean = 0.0
        self._impostor_std = 1.0
        if len(first):
            stride = math.ceil(len(first) / _MAX_IMPOSTOR_COUNT)
            scores = self.score_pairs(self.samples, self.samples, first[::stride], second[::stride])
            # Among few people, impostors score below 0 only because centred vectors sum to zero.
            self._impostor_mean = max(0.0, float(scores.mean()))
            upper_scatter = 2 * np.square((scores - self._impostor_mean).clip(0, _MAX_IMPOSTOR_SCORE)).sum()
            self._impostor_std = math.sqrt(
                (upper_scatter + _PRIOR_IMPOSTOR_COUNT) / (len(scores) + _PRIOR_IMPOSTOR_COUNT)
            )
            self._impostor_std = max(self._impostor_std, _MIN_IMPOSTOR_STD)

    def project_means(self, means: Sequence[MeanEmbedding]) -> Projection:
        return self._create_projection(means, *self._whiten_means(means))

    def score_pairs(self, first: Projection, second: Projection, first_indices: Array, second_indices: Array) -> Array:
        """Return the (k,) scores of the pairs first[first_indices], second[second_indices]."""
        scores = np.empty(len(first_indices))
        for start in range(0, len(scores), _CHUNK_PAIR_COUNT):
            chunk = slice(start, start + _CHUNK_PAIR_COUNT)
            left = first.select_rows(first_indices[chunk])
            right = second.select_rows(second_indices[chunk])
            products = np.vecdot(left.centred, right.centred)
            scores[chunk] = self._compute_scores(left, right, products, np.vecdot(left.whitened, right.whitened))
        return scores

    def score_all(self, first: Projection, second: Projection) -> Array:
        """Return the (n, m) scores of all pairs."""
        columns = Projection(*(column[:, None] for column in first))
        return self._compute_scores(
            columns, second, first.centred @ second.centred.T, first.whitened @ second.whitened.T
        )

    def _compute_scores(self, first: Projection, second: Projection, products: Array, cosines: Array) -> Array:
        """Blend the cosine, by symmetric score normalisation (S-norm), with the distance.

        The cosine ranks better, but needs a centre and so several people. The distance needs only one track.
        """
        similarities = _stretch_cosines(cosines)
        cosine_scores = sum((similarities - side.cohort_means) / side.cohort_stds for side in (first, second)) / 2
        squared_distances = np.maximum(first.squared_norms + second.squared_norms - 2 * products, 1e-9)
        log_ratios = np.log(_IMPOSTOR_DISTANCE_RATIO * self._within_variance / squared_distances)
        distance_scores = (_SCORE_PER_LOG_DISTANCE * log_ratios).clip(-_MAX_DISTANCE_SCORE, _MAX_DISTANCE_SCORE)
        scores = self._cosine_weight * cosine_scores + (1 - self._cosine_weight) * distance_scores
        return (scores - self._impostor_mean) / self._impostor_std

    def _whiten_means(self, means: Sequence[MeanEmbedding]) -> tuple[Array, Array]:
        centred = np.frombuffer(b"".join(mean.values for mean in means), "<f2").reshape(len(means), -1) - self._centre
        for vector, mean in zip(centred, means, strict=True):
            total_weight = mean.weight
            for camera, weight in mean.camera_weights.items():
                if camera in self._camera_offsets:
                    vector -= self._camera_offsets[camera] * (weight / total_weight)
        whitened = blas.strmm(1.0, self._whitening, centred.T, trans_a=True).T
        # The floor keeps rounding noise from becoming a direction.
        return centred, whitened / np.maximum(np.linalg.norm(whitened, axis=1, keepdims=True), 0.01)

    def _create_projection(self, means: Sequence[MeanEmbedding], centred: Array, whitened: Array) -> Projection:
        # The highest similarity is left out: it is usually the track's own.
        similarities = np.sort(_stretch_cosines(whitened @ self._cohort.T), axis=1)[:, :-1]
        count = similarities.shape[1] + _PRIOR_COHORT_SIZE
        cohort_means = similarities.sum(axis=1) / count
        scatter = (
            np.square(similarities - cohort_means[:, None]).sum(axis=1) + _PRIOR_COHORT_SIZE * _PRIOR_COHORT_STD**2
        )
        cohort_stds = np.minimum(np.sqrt(scatter / count), _MAX_COHORT_STD)
        squared_norms = np.square(centred).sum(axis=1)
        return Projection(centred, whitened, squared_norms, cohort_means, cohort_stds, _compute_reliabilities(means))


def _stretch_cosines(cosines: Array) -> Array:
    """Fisher's transformation, which makes a correlation about normal."""
    return np.arctanh(cosines.clip(-_MAX_COSINE, _MAX_COSINE))


def _compute_reliabilities(means: Sequence[MeanEmbedding]) -> Array:
    weights = np.array([mean.weight for mean in means], np.float32)
    return np.sqrt(weights / (weights + _HALF_RELIABILITY_WEIGHT))


def _estimate_centres(tracks: Sequence[MeanEmbedding], is_impostor: Array) -> tuple[Array, dict[str, Array]]:
    """Return the site's mean embedding, and each camera's offset from it.

    The mean of a camera that has seen few people describes them and not the camera, so its offset is shrunk. Many
    tracks may be one person, so the number of people is limited by how many tracks the camera has shown together.
    """
    vectors = np.stack([track.get_vector() for track in tracks])
    weights = np.square(_compute_reliabilities(tracks))
    centre = weights @ vectors / weights.sum()
    cameras = np.array([next(iter(track.camera_weights)) for track in tracks], object)
    companion_counts = is_impostor.sum(axis=1)
    offsets = {}
    for camera in dict.fromkeys(cameras):
        rows = np.flatnonzero(cameras == camera)
        person_count = min(len(rows), int(1 + companion_counts[rows].max()) ** 2)
        shrinkage = person_count**2 / (person_count**2 + _HALF_CENTRING_COUNT**2)
        offsets[camera] = (weights[rows] @ vectors[rows] / weights[rows].sum() - centre) * shrinkage
    return centre, offsets
