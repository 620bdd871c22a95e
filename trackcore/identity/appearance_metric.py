"""A site's appearance metric for one embedding model, learned online from its tracks without labels.

A track is one person, so its embeddings show which differences to ignore. Tracks that one camera shows at once are
different people, so they show the scale of the scores. Mutual nearest neighbours across cameras are probably one
person, so they show how the cameras differ.
"""

import heapq
import zlib
from collections.abc import Sequence
from functools import cached_property

import msgspec
import numpy as np

from trackcore.arrays import Array
from trackcore.identity.appearance import MeanEmbedding, decode_embedding
from trackcore.identity.fitted_metric import FittedMetric

MAX_SAMPLE_COUNT = 1024
MAX_PENDING_COUNT = 256
MAX_FIT_INTERVAL_SECONDS = 10.0

_MIN_FIT_INTERVAL_SECONDS = 1.0
_REFIT_GROWTH_RATIO = 0.2  # New observations, over those already fitted, that make a fit due early.
_MAX_OBSERVATIONS_PER_TRACK = 32  # Somebody who stays must not dominate the covariance.
_MAX_DEGREES_OF_FREEDOM = 10_000  # Older residuals fade out beyond this.
_MIN_OVERLAP_SECONDS = 0.5

_SELF_TRAINING_ROUND_COUNT = 2
_MIN_PAIR_SCORE = 2.0
_MIN_PAIR_COUNT = 50  # Whitening would memorise fewer pairs, and learn nothing general.
_MIN_PAIR_AGE_SECONDS = 15.0  # A track is matched in the gallery before it can train the metric to confirm that match.
_PAIR_WEIGHT = 6.0  # In within-track residuals.

_MIN_GENUINE_LAG_SECONDS = 1.5
_GENUINE_DECAY = 0.8  # For each fit.
_PRIOR_GENUINE_SCORE = 4.0
_PRIOR_GENUINE_WEIGHT = 3.0
_SEPARATION_RATIO = 0.55  # Scores within a track overstate those between a person's tracks.
_MAX_SEPARATION = 2.4
_PRIOR_MATCH_SCORE = 3.0
_PRIOR_MATCH_COUNT = 5
_MAX_MATCH_COUNT = 100  # Older matches fade out beyond this.
_MAX_MATCH_SCORE = 6.0
_NEUTRAL_SCORE_RATIO = 0.45  # A score of this ratio of a typical match's is no evidence either way.
_MIN_LOG_RATIO = -5.0
_MAX_LOG_RATIO = 8.0  # Some people do look the same, and some tracks hold two people.


class _Observation(msgspec.Struct, array_like=True, gc=False, order=True):
    priority: int  # A hash of the track, so that a busy site samples whole tracks.
    time: float
    camera: str
    track_id: int
    embedding: bytes

    def get_mean(self) -> MeanEmbedding:
        mean = MeanEmbedding()
        mean.add_embedding(self.camera, decode_embedding(self.embedding))
        return mean


class _TrackSample(msgspec.Struct, array_like=True, gc=False):
    camera: str
    track_id: int
    first_time: float
    last_time: float
    observation_count: int = 0
    weight: float = 0.0
    values: bytes = b""  # The mean embedding over `scale`, as int8.
    scale: float = 0.0

    def get_vector(self) -> Array:
        return np.frombuffer(self.values, np.int8) * np.float32(self.scale)

    def get_mean(self) -> MeanEmbedding:
        return MeanEmbedding(self.get_vector().astype("<f2").tobytes(), {self.camera: self.weight})

    def add_embedding(self, embedding: Array) -> Array | None:
        """Update the mean. Return the residual of Welford's algorithm, or None for the first embedding."""
        weight = float(np.linalg.norm(embedding))
        mean = embedding / weight
        residual = None
        if self.observation_count:
            previous = self.get_vector()
            ratio = weight / (weight + self.weight)
            residual = (mean - previous) * (ratio * self.weight) ** 0.5
            mean = previous + (mean - previous) * ratio
        self.scale = max(float(np.abs(mean).max()), 1e-6) / 127
        self.values = np.rint(mean / self.scale).astype(np.int8).tobytes()
        self.weight += weight
        self.observation_count += 1
        return residual


class AppearanceMetric(msgspec.Struct, dict=True):
    """The fields are the whole state. Those that define the fit change only with it, so a restore repeats it."""

    length: int
    fit_time: float = 0.0
    pending: list[_Observation] = []  # A max-heap by priority.
    samples: list[_TrackSample] = []  # The most recently seen track is last.
    matched_pairs: list[tuple[int, int]] = []  # Indices of `samples` that self-training takes for one person.
    covariance_values: bytes = b""  # The upper triangle of the within-track covariance over its scale, as float16.
    covariance_scale: float = 0.0
    degrees_of_freedom: int = 0
    genuine_score_sum: float = 0.0  # Of new embeddings against their own track, before they were fitted.
    genuine_weight: float = 0.0
    match_score: float = _PRIOR_MATCH_SCORE  # The mean over the gallery's matches between cameras.
    match_count: int = _PRIOR_MATCH_COUNT

    def add_observation(self, camera: str, track_id: int, time: float, embedding: bytes) -> None:
        """Queue an int8 embedding of `length` values, which is not zero, for the next fit."""
        observation = _Observation(
            zlib.crc32(f"{camera}/{track_id}".encode()), float(time), camera, track_id, embedding
        )
        if len(self.pending) < MAX_PENDING_COUNT:
            heapq.heappush_max(self.pending, observation)
        else:
            heapq.heappushpop_max(self.pending, observation)

    def add_match(self, first: MeanEmbedding, second: MeanEmbedding) -> None:
        """Learn from two tracks that were taken for one person how high such a pair scores."""
        if self.samples:
            projection = self._fit.project_means([first, second])
            score = float(self._fit.score_all(projection, projection)[0, 1])
            self.match_count = min(self.match_count + 1, _MAX_MATCH_COUNT)
            self.match_score += (min(score, _MAX_MATCH_SCORE) - self.match_score) / self.match_count

    def update_fit(self, time: float) -> None:
        """Fit the pending observations if that is due: often while the site is new, and rarely afterwards."""
        exceeds_growth_ratio = len(self.pending) >= _REFIT_GROWTH_RATIO * (self.degrees_of_freedom + len(self.samples))
        interval = _MIN_FIT_INTERVAL_SECONDS if exceeds_growth_ratio else MAX_FIT_INTERVAL_SECONDS
        if self.pending and (not self.samples or abs(time - self.fit_time) >= interval):
            self._measure_genuine_scores()
            self._add_pending_observations()
            self._refit(time)

    def remove_samples(self, time: float, retention_seconds: float) -> None:
        """Delete the embeddings that are older than `retention_seconds`. The covariance describes nobody, and stays."""
        oldest_time = time - retention_seconds
        if any(observation.time < oldest_time for observation in self.pending):
            self.pending = [observation for observation in self.pending if observation.time >= oldest_time]
            heapq.heapify_max(self.pending)
        if any(sample.last_time < oldest_time for sample in self.samples):
            # Those that would expire soon go too, since each removal costs a fit.
            oldest_time += min(MAX_FIT_INTERVAL_SECONDS * 3, retention_seconds / 10)
            self.samples = [sample for sample in self.samples if sample.last_time >= oldest_time]
            self._refit(self.fit_time)

    def compare_all(self, first: Sequence[MeanEmbedding], second: Sequence[MeanEmbedding]) -> Array:
        """Return the (n, m) log-likelihood ratios of one person against two."""
        if not (self.samples and first and second):
            return np.zeros((len(first), len(second)))
        rows = self._fit.project_means(first)
        columns = self._fit.project_means(second)
        reliabilities = np.outer(rows.reliabilities, columns.reliabilities)
        return self._compute_log_ratios(self._fit.score_all(rows, columns), reliabilities)

    def compare_pairs(self, first: Sequence[MeanEmbedding], second: Sequence[MeanEmbedding], pairs: Array) -> Array:
        """Return the (k,) log-likelihood ratios for (k, 2) indices into `first` and `second`."""
        if not (self.samples and len(pairs)):
            return np.zeros(len(pairs))
        rows = self._fit.project_means(first)
        columns = self._fit.project_means(second)
        reliabilities = rows.reliabilities[pairs[:, 0]] * columns.reliabilities[pairs[:, 1]]
        return self._compute_log_ratios(self._fit.score_pairs(rows, columns, *pairs.T), reliabilities)

    def _compute_log_ratios(self, scores: Array, reliabilities: Array) -> Array:
        """Scores are N(0, 1) for two people and N(separation, 1) for one. In one uniform, the separation is 0."""
        genuine_score = (self.genuine_score_sum + _PRIOR_GENUINE_WEIGHT * _PRIOR_GENUINE_SCORE) / (
            self.genuine_weight + _PRIOR_GENUINE_WEIGHT
        )
        separation = min(max(_SEPARATION_RATIO * genuine_score, 0), _MAX_SEPARATION)
        # Where true matches score far above the separation, a middling score speaks against a match.
        neutral_score = max(separation / 2, _NEUTRAL_SCORE_RATIO * self.match_score)
        log_ratios = (separation * reliabilities * (scores - neutral_score * reliabilities)).astype(np.float64)
        return _MAX_LOG_RATIO - np.logaddexp(0, _MAX_LOG_RATIO - np.logaddexp(_MIN_LOG_RATIO, log_ratios))

    def _measure_genuine_scores(self) -> None:
        indices = {(sample.camera, sample.track_id): index for index, sample in enumerate(self.samples)}
        means = []
        sample_indices = []
        for observation in self.pending:
            index = indices.get((observation.camera, observation.track_id))
            if index is not None and observation.time - self.samples[index].first_time >= _MIN_GENUINE_LAG_SECONDS:
                means.append(observation.get_mean())
                sample_indices.append(index)
        if means:
            projection = self._fit.project_means(means)
            scores = self._fit.score_pairs(
                projection, self._fit.samples, np.arange(len(means)), np.array(sample_indices)
            )
            reliabilities = projection.reliabilities * self._fit.samples.reliabilities[sample_indices]
            self.genuine_score_sum = _GENUINE_DECAY * self.genuine_score_sum + float(scores @ reliabilities)
            self.genuine_weight = _GENUINE_DECAY * self.genuine_weight + float(reliabilities @ reliabilities)

    def _add_pending_observations(self) -> None:
        samples = {(sample.camera, sample.track_id): sample for sample in self.samples}
        residuals = []
        for observation in sorted(self.pending, key=lambda observation: (observation.time, observation.priority)):
            key = observation.camera, observation.track_id
            sample = samples.pop(key, None) or _TrackSample(*key, observation.time, observation.time)
            samples[key] = sample
            sample.last_time = observation.time
            if sample.observation_count < _MAX_OBSERVATIONS_PER_TRACK:
                residual = sample.add_embedding(decode_embedding(observation.embedding))
                if residual is not None:
                    residuals.append(residual)
        self.pending = []
        self.samples = list(samples.values())[-MAX_SAMPLE_COUNT:]
        if residuals:
            rows = np.stack(residuals)
            previous_count = min(self.degrees_of_freedom, _MAX_DEGREES_OF_FREEDOM)
            self.degrees_of_freedom = previous_count + len(rows)
            covariance = (self._decode_covariance() * previous_count + rows.T @ rows) / self.degrees_of_freedom
            self.covariance_scale = max(float(covariance.diagonal().max()), 1e-12)
            upper_triangle = covariance[np.tri(self.length, dtype=bool).T]
            self.covariance_values = (upper_triangle / self.covariance_scale).astype("<f2").tobytes()

    def _decode_covariance(self) -> Array:
        """Return a matrix whose upper triangle is the within-track covariance's."""
        covariance = np.zeros((self.length, self.length), np.float32)
        if self.covariance_values:
            covariance[np.tri(self.length, dtype=bool).T] = np.frombuffer(self.covariance_values, "<f2")
        return covariance * self.covariance_scale

    def _refit(self, time: float) -> None:
        """Self-training starts from the tracks alone each time, so that a wrong pair does not keep itself."""
        self.fit_time = float(time)
        self._set_matched_pairs([])
        for _ in range(_SELF_TRAINING_ROUND_COUNT):
            pairs = self._find_mutual_neighbours()
            if len(pairs) < _MIN_PAIR_COUNT:
                break
            self._set_matched_pairs(pairs)

    def _set_matched_pairs(self, pairs: list[tuple[int, int]]) -> None:
        self.matched_pairs = pairs
        self.__dict__.pop("_fit", None)

    def _find_mutual_neighbours(self) -> list[tuple[int, int]]:
        """Return the pairs of samples in two cameras that are each other's best match there."""
        indices = np.flatnonzero(
            [self.fit_time - sample.first_time >= _MIN_PAIR_AGE_SECONDS for sample in self.samples]
        )
        camera_indices = self._get_camera_indices()[indices]
        cameras, camera_indices = np.unique(camera_indices, return_inverse=True)
        if len(cameras) < 2 or len(indices) < _MIN_PAIR_COUNT:
            return []
        projection = self._fit.samples.select_rows(indices)
        scores = self._fit.score_all(projection, projection)
        neighbours = np.empty((len(indices), len(cameras)), np.int64)
        for camera_index in range(len(cameras)):
            columns = np.flatnonzero(camera_indices == camera_index)
            neighbours[:, camera_index] = columns[scores[:, columns].argmax(axis=1)]
        rows = np.arange(len(indices))[:, None]
        is_pair = (neighbours[neighbours, camera_indices[:, None]] == rows) & (
            scores[rows, neighbours] > _MIN_PAIR_SCORE
        )
        is_pair &= camera_indices[neighbours] > camera_indices[:, None]
        return list(zip(indices[np.nonzero(is_pair)[0]].tolist(), indices[neighbours[is_pair]].tolist(), strict=True))

    def _get_camera_indices(self) -> Array:
        indices: dict[str, int] = {}
        return np.array([indices.setdefault(sample.camera, len(indices)) for sample in self.samples], np.int64)

    @cached_property
    def _fit(self) -> FittedMetric:
        covariance = self._decode_covariance()
        if self.matched_pairs:
            vectors = np.stack([sample.get_vector() for sample in self.samples])
            first, second = np.array(self.matched_pairs).T
            differences = vectors[first] - vectors[second]
            pair_weight = _PAIR_WEIGHT * len(differences)
            pair_ratio = pair_weight / (pair_weight + self.degrees_of_freedom)
            covariance += pair_ratio * (differences.T @ differences / (2 * len(differences)) - covariance)
        camera_indices = self._get_camera_indices()
        first_times = np.array([sample.first_time for sample in self.samples])
        last_times = np.array([sample.last_time for sample in self.samples])
        overlaps = np.minimum.outer(last_times, last_times) - np.maximum.outer(first_times, first_times)
        is_impostor = (overlaps >= _MIN_OVERLAP_SECONDS) & np.equal.outer(camera_indices, camera_indices)
        np.fill_diagonal(is_impostor, val=False)
        return FittedMetric(
            covariance, self.degrees_of_freedom, [sample.get_mean() for sample in self.samples], is_impostor
        )
