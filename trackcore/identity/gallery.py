"""Re-identification: matching a new track to a person who has left, by appearance, position and travel time."""

import math
import zlib
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from trackcore.arrays import Array
from trackcore.identity.appearance import MeanEmbedding, decode_embedding, limit_length
from trackcore.identity.appearance_metric import AppearanceMetric
from trackcore.identity.messages import TravelTimes
from trackcore.identity.transitions import UNKNOWN_POSITION, Arrival, Departures, Position, TransitionModel

if TYPE_CHECKING:
    from trackcore.identity.state import Observation, Person

MAX_APPEARANCE_COUNT = 3000  # Those who left first are removed first.
MAX_MODEL_COUNT = 3  # At a site; the embeddings of further models are ignored.
MAX_EMBEDDINGS_PER_SECOND = 1000  # A busier site uses each track's embeddings in turn.
MIN_CONFIDENCE = 0.6

_MODEL_KEY_BYTES = 4
_MAX_MODELS_PER_PERSON = 2
_MAX_CANDIDATE_COUNT = 8  # For each query.
_MIN_CANDIDATE_LOG_ODDS = -5.0
_PRIOR_POPULATION = 20  # People who are assumed not to look like a query, beside those in view.
_MAX_VISIBLE_COUNT = 200
_BELIEF_PROPAGATION_ROUND_COUNT = 10


class Appearance(msgspec.Struct, array_like=True):
    """One person's mean embedding for each model, by model key. Embeddings of two models are never compared."""

    means: dict[int, MeanEmbedding] = {}

    def get_or_create_mean(self, model_key: int) -> MeanEmbedding:
        if model_key not in self.means and len(self.means) == _MAX_MODELS_PER_PERSON:
            del self.means[next(iter(self.means))]
        return self.means.setdefault(model_key, MeanEmbedding())


class Gallery(msgspec.Struct):
    """What a site has learned about appearance and about routes. The people themselves are in the site's state."""

    metrics: dict[int, AppearanceMetric] = {}  # By model key.
    transitions: TransitionModel = msgspec.field(default_factory=TransitionModel)
    current_second: int = 0
    offered_count: int = 0  # Embeddings in the current second.
    sampling_stride: int = 1

    def encode_embeddings(
        self, camera: str, embedding_model: str, track_ids: list[int], embeddings: list[bytes], time: float
    ) -> list[bytes]:
        """Learn from one report's int8 embeddings. Return them tagged with their model, or b"" for unused ones."""
        self.transitions.add_report(camera, time)
        if math.floor(time) > self.current_second or math.floor(time) < self.current_second - 60:
            self.sampling_stride = max(1, math.ceil(self.offered_count / MAX_EMBEDDINGS_PER_SECOND))
            self.current_second = math.floor(time)
            self.offered_count = 0
        encoded = [b""] * len(embeddings)
        for index, (track_id, embedding) in enumerate(zip(track_ids, embeddings, strict=True)):
            self.offered_count += 1 if embedding else 0
            if not embedding or (track_id + self.current_second) % self.sampling_stride:
                continue
            model_key = _compute_model_key(embedding_model, len(embedding))
            stored = limit_length(embedding)
            if stored.count(0) < len(stored) and (model_key in self.metrics or len(self.metrics) < MAX_MODEL_COUNT):
                if model_key not in self.metrics:
                    self.metrics[model_key] = AppearanceMetric(len(stored))
                self.metrics[model_key].add_observation(camera, track_id, time, stored)
                encoded[index] = model_key.to_bytes(_MODEL_KEY_BYTES) + stored
        for metric in self.metrics.values():
            metric.update_fit(time)
        return encoded

    def add_embedding(self, appearance: Appearance, camera: str, embedding: bytes) -> None:
        """Credit a result of `encode_embeddings` to a person."""
        mean = appearance.get_or_create_mean(int.from_bytes(embedding[:_MODEL_KEY_BYTES]))
        mean.add_embedding(camera, decode_embedding(embedding[_MODEL_KEY_BYTES:]))

    def merge_appearance(self, kept: Appearance, retired: Appearance) -> None:
        for model_key, mean in retired.means.items():
            kept.get_or_create_mean(model_key).merge_mean(mean)

    def compare_appearances(self, first: list[Appearance], second: list[Appearance]) -> Array:
        """Return the (n, m) log-likelihood ratios of one person against two; NaN for a pair with no shared model."""
        log_ratios = np.full((len(first), len(second)), np.nan)
        for model_key, metric in self.metrics.items():
            rows, first_means = _select_means(first, model_key)
            columns, second_means = _select_means(second, model_key)
            log_ratios[np.ix_(rows, columns)] = metric.compare_all(first_means, second_means)
        return log_ratios

    def compute_log_odds(
        self, appearances: list[Appearance], embeddings: list[tuple[str, bytes]], pairs: Array
    ) -> Array:
        """Return the log-likelihood ratio, or 0 if unknown, for each (appearance index, embedding index) in `pairs`.

        `embeddings` holds a camera and a result of `encode_embeddings` each.
        """
        observed = [Appearance() for _ in embeddings]
        for appearance, (camera, embedding) in zip(observed, embeddings, strict=True):
            self.add_embedding(appearance, camera, embedding)
        log_ratios = np.zeros(len(pairs))
        for model_key, metric in self.metrics.items():
            rows, first_means = _select_means(appearances, model_key)
            columns, second_means = _select_means(observed, model_key)
            is_known = np.isin(pairs[:, 0], rows) & np.isin(pairs[:, 1], columns)
            indices = np.column_stack([rows.searchsorted(pairs[is_known, 0]), columns.searchsorted(pairs[is_known, 1])])
            log_ratios[is_known] = metric.compare_pairs(first_means, second_means, indices)
        return log_ratios

    def match_people(
        self, queries: list[tuple[int, Person]], people: dict[int, Person], travel_times: dict[str, TravelTimes]
    ) -> list[tuple[int, int, float]]:
        """Match new people to people who left before they came.

        Args:
            queries: Each new person's global ID, or 0, and description.
            people: By global ID. Those who are in view show how common an appearance is.
            travel_times: By camera of arrival.

        Returns:
            The query's index, the global ID and the probability of each match of at least MIN_CONFIDENCE.
        """
        people = _limit_visible_people(people, max((query.first_time for _, query in queries), default=0))
        global_ids = np.array(list(people), np.int64)
        candidates = list(people.values())
        last_times = np.array([person.last_time for person in candidates])
        class_ids = np.array([person.class_id for person in candidates])
        log_ratios = self.compare_appearances(
            [query.appearance for _, query in queries], [person.appearance for person in candidates]
        )
        odds = np.zeros((len(queries), len(candidates)))
        for row, (own_id, query) in enumerate(queries):
            columns = np.flatnonzero(
                (global_ids != own_id) & (class_ids == query.class_id) & ~np.isnan(log_ratios[row])
            )
            absences = query.first_time - last_times[columns]
            columns, ratios = _select_candidates(columns, log_ratios[row, columns], absences)
            if len(columns):
                camera, arrival = _describe_arrival(query)
                departures = _describe_departures([candidates[column] for column in columns], arrival.time)
                prior_odds = self.transitions.compute_prior_odds(
                    camera, arrival, departures, travel_times.get(camera, {})
                )
                odds[row, columns] = ratios * prior_odds
        columns = np.flatnonzero(odds.any(axis=0))
        matches = []
        for row, probabilities in enumerate(_compute_match_probabilities(odds[:, columns])):
            camera, arrival = _describe_arrival(queries[row][1])
            if probabilities.any():
                column = columns[probabilities.argmax()]
                arrival.confidence = float(probabilities.max())
                _set_origin(arrival, candidates[column])
                if arrival.confidence >= MIN_CONFIDENCE:
                    matches.append((row, int(global_ids[column]), arrival.confidence))
                    if arrival.origin_camera != camera:
                        self._add_match(queries[row][1].appearance, candidates[column].appearance)
            self.transitions.add_arrival(camera, arrival)
        return matches

    def _add_match(self, first: Appearance, second: Appearance) -> None:
        for model_key, metric in self.metrics.items():
            if model_key in first.means and model_key in second.means:
                metric.add_match(first.means[model_key], second.means[model_key])

    def remove_expired(
        self, people: dict[int, Person], active_ids: set[int], time: float, retention_seconds: float
    ) -> None:
        """Delete the inactive people, and the embeddings, that are past the retention or the count limit."""
        present = [
            person for global_id, person in people.items() if global_id in active_ids and person.appearance.means
        ]
        for person in present[MAX_APPEARANCE_COUNT:]:
            person.appearance = Appearance()
        inactive = [(person.last_time, key) for key, person in people.items() if key not in active_ids]
        for rank, (last_time, global_id) in enumerate(sorted(inactive, reverse=True), len(present)):
            is_expired = rank >= MAX_APPEARANCE_COUNT or time - last_time > retention_seconds
            if is_expired or not people[global_id].appearance.means:
                del people[global_id]
        for metric in self.metrics.values():
            metric.remove_samples(time, retention_seconds)
        if len(self.metrics) == MAX_MODEL_COUNT:
            self.metrics = {key: metric for key, metric in self.metrics.items() if metric.samples or metric.pending}
        self.transitions.remove_cameras(time - retention_seconds)


def migrate_appearance(gallery: Gallery, embedding_model: str, stored_embedding: bytes) -> Appearance:
    """Convert a version 1 snapshot's `look`: a float16 sum of embeddings, whose norm says how much was seen."""
    appearance = Appearance()
    embedding_sum = np.frombuffer(stored_embedding, np.float16).astype(np.float32)
    if np.isfinite(embedding_sum).all() and embedding_sum.any():
        mean = appearance.get_or_create_mean(_compute_model_key(embedding_model, len(embedding_sum)))
        mean.add_embedding("", embedding_sum)
    return appearance


def _compute_model_key(embedding_model: str, length: int) -> int:
    """The low 13 bits are the length, so that embeddings with one key have one length even if two hashes collide."""
    return (zlib.crc32(embedding_model.encode()) >> 13 << 13) | length


def _select_means(appearances: list[Appearance], model_key: int) -> tuple[Array, list[MeanEmbedding]]:
    indices = [index for index, appearance in enumerate(appearances) if model_key in appearance.means]
    return np.array(indices, np.int64), [appearances[index].means[model_key] for index in indices]


def _limit_visible_people(people: dict[int, Person], time: float) -> dict[int, Person]:
    """Keep everybody who left before `time`. The others only show how common an appearance is, so a sample will do."""
    visible_ids = [global_id for global_id, person in people.items() if person.last_time >= time]
    excluded_ids = set(visible_ids[:-_MAX_VISIBLE_COUNT])
    return {global_id: person for global_id, person in people.items() if global_id not in excluded_ids}


def _select_candidates(columns: Array, log_ratios: Array, absences: Array) -> tuple[Array, Array]:
    """Return the likeliest of `columns` who had left, and their likelihood ratios.

    People who are still in view and look like the query show that a stranger may well look like that too.
    """
    has_left = absences > 0
    present_ratios = np.exp(log_ratios[~has_left])
    stranger_ratio = max(1.0, (_PRIOR_POPULATION + present_ratios.sum()) / (_PRIOR_POPULATION + len(present_ratios)))
    rough_log_odds = np.where(has_left, log_ratios - np.log1p(np.abs(absences)), -np.inf)
    best = np.argsort(-rough_log_odds, kind="stable")[:_MAX_CANDIDATE_COUNT]
    best = best[rough_log_odds[best] > _MIN_CANDIDATE_LOG_ODDS]
    return columns[best], np.exp(log_ratios[best]) / stranger_ratio


def _compute_match_probabilities(odds: Array) -> Array:
    """Return the marginal probabilities of a one-to-one matching, by Williams and Lau's belief propagation."""
    availability = np.ones_like(odds)
    for _ in range(_BELIEF_PROPAGATION_ROUND_COUNT):
        weights = odds * availability
        demand = odds / (1 + weights.sum(axis=1, keepdims=True) - weights)
        availability = 1 / (1 + demand.sum(axis=0) - demand)
    weights = odds * availability
    return weights / (1 + weights.sum(axis=1, keepdims=True))


def _get_position(observation: Observation | None) -> Position:
    if observation is None:
        return UNKNOWN_POSITION
    return observation.x, observation.y * observation.aspect_ratio, observation.height, observation.aspect_ratio


def _get_last_camera(person: Person) -> str:
    if person.last_observation:
        return person.last_observation.camera
    return max(person.spans, key=lambda camera: person.spans[camera][1])


def _describe_arrival(person: Person) -> tuple[str, Arrival]:
    observation = person.first_observation
    camera = observation.camera if observation else min(person.spans, key=lambda camera: person.spans[camera][0])
    return camera, Arrival(person.first_time, _get_position(observation))


def _describe_departures(people: list[Person], arrival_time: float) -> Departures:
    return Departures(
        cameras=np.array([_get_last_camera(person) for person in people], object),
        positions=np.array([_get_position(person.last_observation) for person in people]),
        absences=np.array([arrival_time - person.last_time for person in people]),
    )


def _set_origin(arrival: Arrival, person: Person) -> None:
    arrival.origin_camera = _get_last_camera(person)
    arrival.origin_position = _get_position(person.last_observation)
    arrival.absence = arrival.time - person.last_time
