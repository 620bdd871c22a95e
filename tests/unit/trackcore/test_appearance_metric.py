"""The metric that a site learns without labels, on synthetic people."""

import msgspec
import numpy as np
import pytest

from tests.support.embeddings import Population
from trackcore.identity.appearance import MAX_STORED_LENGTH, MeanEmbedding, decode_embedding, limit_length
from trackcore.identity.appearance_metric import MAX_PENDING_COUNT, MAX_SAMPLE_COUNT, AppearanceMetric
from trackcore.vision.embeddings import quantize_embeddings


def draw_mean(population, person, camera, embedding_count=3):
    mean = MeanEmbedding()
    for _ in range(embedding_count):
        mean.add_embedding(camera, decode_embedding(population.draw_embedding(person, camera)))
    return mean


def observe_groups(metric, population, groups, first_second=0):
    """Each group is a camera and the people whom it shows together for 5 s, as new tracks."""
    for group_index, (camera, people) in enumerate(groups):
        for second in range(first_second + 5 * group_index, first_second + 5 * group_index + 5):
            for person in people:
                track_id = 1000 * (first_second + group_index) + person
                metric.add_observation(camera, track_id, second, population.draw_embedding(person, camera))
            metric.update_fit(second)
    return metric


def train_on_crowd(population, person_count=60):
    groups = [(camera, range(start, start + 6)) for start in range(0, person_count, 6) for camera in "ab"]
    return observe_groups(AppearanceMetric(64), population, groups)


def draw_unseen_people(population, embedding_count=1):
    return [[draw_mean(population, person, camera, embedding_count) for person in range(500, 600)] for camera in "ab"]


def compute_rank1(similarities):
    return np.mean(similarities.argmax(axis=1) == np.arange(len(similarities)))


@pytest.mark.parametrize("scale", [0.3, 1, 3])
def test_metric_at_any_distance_scale_retrieves_unseen_people_better_than_the_cosine(scale):
    population = Population(person=0.2, camera=0.3, pose=0.5, noise=0.1, scale=scale)
    metric = train_on_crowd(population)
    first, second = draw_unseen_people(population)
    cosines = np.array([mean.get_vector() for mean in first]) @ np.array([mean.get_vector() for mean in second]).T
    log_ratios = metric.compare_all(first, second)
    assert compute_rank1(cosines) < 0.5 and compute_rank1(log_ratios) > 0.9
    assert np.median(log_ratios.diagonal()) > 3 and np.median(log_ratios) < -1


def test_metric_among_people_in_one_uniform_gives_no_evidence():
    population = Population(person=0)
    log_ratios = train_on_crowd(population).compare_all(*draw_unseen_people(population, 3))
    assert np.abs(log_ratios).max() < 1.5


@pytest.mark.parametrize(
    "groups",
    [
        [("a", [0])],
        [("a", [0]), ("b", [0])] * 10,
        [("a", [0, 1])] * 10,
        [("a", [0, 1, 2]), ("b", [0, 1, 2])] * 10,
        [("a", [0, 1, 2])] + [("a", [0]), ("b", [1]), ("c", [2])] * 10,
    ],
    ids=["first seconds", "one person", "two people", "three people", "one person in each room"],
)
def test_metric_with_few_people_recognises_them_and_rejects_a_stranger(groups):
    population = Population(person=0.6, pose=0.15)
    metric = observe_groups(AppearanceMetric(64), population, groups)
    candidates = [draw_mean(population, person, "b") for person in (0, 1, 99)]
    same_person, other_person, stranger = metric.compare_all([draw_mean(population, 0, "a")], candidates)[0]
    assert same_person > 1 and max(other_person, stranger) < 0


def test_metric_with_people_in_two_cameras_finds_true_pairs_without_labels():
    metric = train_on_crowd(Population(), person_count=120)
    people = np.array([[metric.samples[index].track_id % 1000 for index in pair] for pair in metric.matched_pairs])
    assert len(people) > 100 and np.mean(people[:, 0] == people[:, 1]) > 0.95
    assert all(metric.fit_time - metric.samples[index].first_time >= 15 for index in np.ravel(metric.matched_pairs))


def test_metric_restored_between_fits_continues_identically():
    population = Population()
    metric = train_on_crowd(population, person_count=90)
    assert metric.pending and metric.matched_pairs
    restored = msgspec.msgpack.decode(msgspec.msgpack.encode(metric), type=AppearanceMetric)
    first, second = draw_unseen_people(population)
    assert np.array_equal(restored.compare_all(first, second), metric.compare_all(first, second))
    for continued in (metric, restored):
        observe_groups(continued, Population(), [("a", range(6))] * 3, first_second=150)
    assert msgspec.msgpack.encode(restored) == msgspec.msgpack.encode(metric)


def test_compare_pairs_equals_compare_all():
    population = Population()
    metric = train_on_crowd(population, person_count=12)
    first, second = draw_unseen_people(population)
    pairs = np.random.default_rng(0).integers(100, size=(3000, 2))
    expected = metric.compare_all(first, second)[pairs[:, 0], pairs[:, 1]]
    assert metric.compare_pairs(first, second, pairs) == pytest.approx(expected, abs=1e-3)


def test_metric_of_a_busy_site_is_bounded_and_expires():
    population = Population(length=16)
    metric = observe_groups(AppearanceMetric(16), population, [("a", range(150))] * 16)
    assert len(metric.samples) <= MAX_SAMPLE_COUNT and len(metric.pending) <= MAX_PENDING_COUNT
    metric.remove_samples(time=700, retention_seconds=600)
    assert not metric.samples and not metric.pending


def test_limit_length_preserves_the_distances_of_long_embeddings():
    random = np.random.default_rng(0)
    embeddings = quantize_embeddings(random.normal(size=2048) + random.normal(size=(2, 2048)) / 2)
    first, second = (decode_embedding(limit_length(embedding.tobytes())) for embedding in embeddings)
    expected = np.linalg.norm(decode_embedding(embeddings[0].tobytes()) - decode_embedding(embeddings[1].tobytes()))
    assert len(first) == MAX_STORED_LENGTH and np.linalg.norm(first - second) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(("other_count", "expected_axis"), [(20, 0), (200, 1)])
def test_mean_embedding_follows_another_person_only_after_a_long_time(other_count, expected_axis):
    mean = MeanEmbedding()
    for embedding in np.repeat(np.eye(2, dtype=np.float32), [400, other_count], axis=0):
        mean.add_embedding("a", embedding)
    assert mean.get_vector().argmax() == expected_axis
