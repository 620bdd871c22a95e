"""The metric of a search: within-class covariance normalisation (WCCN), with the history's people as the classes.

Unlike the identity stage, which assigns the global IDs, a search can use them as labels. So it learns to ignore how
one person differs between cameras, and not only along one track.
"""

import math
from collections.abc import Hashable, Sequence

import cv2
import numpy as np

from trackcore.arrays import Array

_MIN_WITHIN_VARIANCE = 1e-4  # of a unit vector; about the quantisation noise
_MIN_RIDGE = 0.05  # as a ratio of the mean variance
_RIDGE_PER_DIMENSION = 0.2  # added for each dimension per degree of freedom, so that few samples whiten little
_HALF_RELIABILITY_WEIGHT = 0.5  # in fully visible reports
_MAX_COHORT_SIZE = 256
_PRIOR_COHORT_SIZE = 10  # people that the prior on a cohort's similarities is worth
_PRIOR_COHORT_STD = 0.2
_MAX_COSINE = 0.99


class SearchMetric:
    """Scores are cosines of whitened embeddings, after symmetric score normalisation (S-norm)."""

    def __init__(self, samples: Array, labels: Sequence[Hashable]) -> None:
        """Fit the metric.

        Args:
            samples: (n, length) float32 embeddings, at least one. A norm, above 0, is the person's visible fraction.
            labels: The person of each sample.
        """
        indices_by_label: dict[Hashable, int] = {}
        person_indices = [indices_by_label.setdefault(label, len(indices_by_label)) for label in labels]
        sample_weights = np.linalg.norm(samples, axis=1, keepdims=True)
        person_means = np.zeros((len(indices_by_label), samples.shape[1]), np.float32)
        for person_index, sample in zip(person_indices, samples, strict=True):
            person_means[person_index] += sample
        person_weights = np.bincount(person_indices, sample_weights[:, 0]).astype(np.float32)
        person_means /= person_weights[:, None]

        residuals = samples / sample_weights
        residuals -= person_means[person_indices]
        residuals *= np.sqrt(sample_weights)
        self._whitening = _compute_whitening(residuals, max(len(samples) - len(person_means), 1))
        # The centre is shrunk by one person's weight: someone who was seen alone would otherwise have no direction.
        centre_weights = np.square(_compute_reliabilities(person_weights))
        self._centre = centre_weights @ person_means / (centre_weights.sum() + 1)
        self._cohort = self._whiten_vectors(person_means[:: math.ceil(len(person_means) / _MAX_COHORT_SIZE)])

    def compute_direction(self, query: Array) -> Array:
        """Return a (length,) vector whose product with an embedding is their whitened product, plus a constant.

        It shortlists a large gallery without whitening it. `query` is a (length,) unit vector.
        """
        return self._whitening @ self._whiten_vectors(query[None])[0]

    def score_means(self, query: Array, means: Array, weights: Array) -> Array:
        """Return (n,) scores against `query` of (n, length) means of unit vectors, which have the total `weights`."""
        whitened = self._whiten_vectors(np.vstack([query, means]))
        # The highest similarity is left out: it is usually the person's own.
        cohort_similarities = np.sort(_compute_similarities(whitened, self._cohort), axis=1)[:, :-1]
        cohort_size = cohort_similarities.shape[1] + _PRIOR_COHORT_SIZE
        cohort_means = cohort_similarities.sum(axis=1) / cohort_size
        scatters = np.square(cohort_similarities - cohort_means[:, None]).sum(axis=1)
        cohort_stds = np.sqrt((scatters + _PRIOR_COHORT_SIZE * _PRIOR_COHORT_STD**2) / cohort_size)
        similarities = _compute_similarities(whitened[0], whitened[1:])
        query_scores = (similarities - cohort_means[0]) / cohort_stds[0]
        gallery_scores = (similarities - cohort_means[1:]) / cohort_stds[1:]
        return (query_scores + gallery_scores) / 2 * _compute_reliabilities(weights)

    def _whiten_vectors(self, vectors: Array) -> Array:
        """Return (n, length) unit vectors."""
        whitened = (vectors - self._centre) @ self._whitening
        return whitened / np.maximum(np.linalg.norm(whitened, axis=1, keepdims=True), 1e-6)


def _compute_whitening(residuals: Array, degrees_of_freedom: int) -> Array:
    """Return the (length, length) matrix that whitens the regularised covariance of the rows of `residuals`."""
    length = residuals.shape[1]
    covariance = residuals.T @ residuals / degrees_of_freedom
    covariance *= length / max(float(np.trace(covariance)), _MIN_WITHIN_VARIANCE)
    covariance[np.diag_indices(length)] += _MIN_RIDGE + _RIDGE_PER_DIMENSION * length / degrees_of_freedom
    _, whitening = cv2.invert(np.linalg.cholesky(covariance, upper=True))  # numpy would invert in float64
    return whitening


def _compute_similarities(first: Array, second: Array) -> Array:
    """The cosines of unit vectors after Fisher's transformation, which makes them about normal."""
    return np.arctanh((first @ second.T).clip(-_MAX_COSINE, _MAX_COSINE))


def _compute_reliabilities(weights: Array) -> Array:
    return np.sqrt(weights / (weights + _HALF_RELIABILITY_WEIGHT))
