"""Ranking the people of a history by their likeness to a crop, in a metric fitted to the site's own people."""

import math
import sqlite3
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from trackcore.arrays import Array
from trackcore.errors import InvalidInputError
from trackcore.history.database import read_metadata, read_snapshot
from trackcore.history.queries import HistoryFilter, Row, execute_query, fetch_rows
from trackcore.history.search_metric import SearchMetric
from trackcore.identity.appearance import decode_embedding, limit_length
from trackcore.models.registry import load_embedding_extractor
from trackcore.validation import to_bounded_int
from trackcore.vision.embeddings import EMBEDDING_NORM, NO_INSTANCE_MAP, RECORDED, DetectionEmbedder

if TYPE_CHECKING:
    from trackcore.models.custom import EmbeddingExtractor

MAX_MATCH_COUNT = 100
_MAX_SAMPLE_COUNT = 2000  # to which the metric is fitted, shared equally between a site's cameras
_SHORTLIST_LENGTH = MAX_MATCH_COUNT  # people whose embeddings are whitened and scored
_MAX_MEANS_PER_PERSON = 16
_CHUNK_ROW_COUNT = 128  # embeddings that are converted to float32 at once, within the processor's cache
_MAX_CROP_COUNT = 8  # of one match

# `a` is a table of APPEARANCE_TABLES. A stopped writer leaves expired rows behind.
_IS_RETAINED = "NOT (a.live AND a.time < :expiry_time)"
_IS_IN_GALLERY = f"model = :model AND length(vector) = :length AND {_IS_RETAINED}"
_MIDDLE_TIME = "(a.time + a.end_time) / 2"
_PERSON_TRACKS = """(SELECT DISTINCT stream_id, track_id FROM segments WHERE global_id = :person)
    CROSS JOIN streams USING (stream_id)"""

_load_named_extractor = lru_cache(maxsize=3)(load_embedding_extractor)


@dataclass(frozen=True)
class SearchMatch:
    """One person. Strangers score about 0 ± 1, so the best of many is high even if nobody matches."""

    site: str
    global_id: int
    score: float
    segments: list[Row]  # all of this person's track segments, as from `History.query`
    crops: list[bytes] = field(repr=False)  # JPEGs from as many cameras as possible, by descending quality


class _Gallery(NamedTuple):
    """The embeddings that one metric compares. The fields are statement parameters."""

    site: str
    model: str
    length: int


def search_people(
    path: Path, crop: Array, row_filter: HistoryFilter, limit: int, appearance: str | EmbeddingExtractor | None
) -> list[SearchMatch]:
    """See `History.search`. `crop` is (height, width, 3) uint8 RGB."""
    limit = to_bounded_int("limit", limit, 1, MAX_MATCH_COUNT)
    with read_snapshot(path) as connection:
        retention_seconds = read_metadata(connection).get("search_retention", 0)
        parameters = row_filter.get_parameters() | {"expiry_time": time.time() - retention_seconds}
        galleries = _find_galleries(connection, parameters)
    if not galleries:
        raise InvalidInputError(
            f"{path} holds no embeddings to search. Those of live cameras are deleted after --pixel-retention and when "
            "the writer stops, unless it has a --search-retention; a source without images has none"
        )
    # Loading a model may take minutes, and an open snapshot would keep deleted crops on disk.
    embeddings = _embed_crop(crop, {gallery.model for gallery in galleries}, appearance)
    scores: dict[tuple[str, int], float] = {}
    with read_snapshot(path) as connection:
        for gallery in galleries:
            embedding = embeddings.get(gallery.model)
            if embedding is not None and len(embedding) == gallery.length and row_filter.site in (None, gallery.site):
                for global_id, score in _score_people(connection, parameters | gallery._asdict(), embedding).items():
                    person = (gallery.site, global_id)
                    scores[person] = max(score, scores.get(person, score))
        best_people = sorted(scores, key=lambda person: (-scores[person], person))[:limit]
        return [_create_match(connection, parameters, *person, scores[person]) for person in best_people]


def _find_galleries(connection: sqlite3.Connection, parameters: dict[str, object]) -> list[_Gallery]:
    statement = f"""SELECT DISTINCT site, model, length FROM (
            SELECT DISTINCT +stream_id AS stream_id, model, length(vector) AS length FROM embedding_samples a
            WHERE {_IS_RETAINED}
        ) CROSS JOIN streams USING (stream_id) ORDER BY 1, 2, 3"""
    return [_Gallery(*row) for row in connection.execute(statement, parameters)]


def _embed_crop(crop: Array, models: set[str], appearance: str | EmbeddingExtractor | None) -> dict[str, Array]:
    """Return the crop's unit embedding by model name. A model that finds nothing to describe is left out."""
    extractors: list[DetectionEmbedder | None]
    if appearance is None:
        extractors = [_load_named_extractor(model) for model in sorted(models) if _is_loadable(model)]
    elif isinstance(appearance, str):
        extractors = [_load_named_extractor(appearance)]
    else:
        extractors = [load_embedding_extractor(appearance)]
    embeddings = {
        extractor.name: _sum_mirrored_embeddings(crop, extractor)
        for extractor in extractors
        if extractor is not None and extractor.name in models
    }
    if not embeddings:
        raise InvalidInputError(
            f"the history has embeddings of {', '.join(map(repr, sorted(models)))}, but appearance={appearance!r}: "
            "give that model's file. Recorded embeddings cannot be searched by photo"
        )
    return {model: vector / np.linalg.norm(vector) for model, vector in embeddings.items() if vector.any()}


def _sum_mirrored_embeddings(crop: Array, extractor: DetectionEmbedder) -> Array:
    """Add the embedding of the mirror image, since another camera may see the person's other side."""
    detections = np.array([[0, 0, crop.shape[1], crop.shape[0], 1]], np.float32)
    images = (crop, np.ascontiguousarray(crop[:, ::-1]))
    embeddings = (extractor.extract_embeddings(image, detections, NO_INSTANCE_MAP) for image in images)
    return np.sum([decode_embedding(limit_length(embedding.tobytes())) for embedding in embeddings], axis=0)


def _is_loadable(model: str) -> bool:
    """Events name an .onnx model without its directory."""
    return model != RECORDED and not model.lower().endswith(".onnx")


def _score_people(connection: sqlite3.Connection, parameters: dict[str, object], query: Array) -> dict[int, float]:
    """Score the shortlist of one gallery, by global ID.

    A person's best track gives the closest view, and the mean of their tracks discounts a wrong or occluded one.
    """
    metric = _fit_site_metric(connection, parameters)
    if metric is None:
        return {}
    row_ids = _shortlist_people(connection, parameters, metric.compute_direction(query))
    if not row_ids:
        return {}
    people = [
        _read_means(connection, parameters | {"person": global_id, "row_id": row_id})
        for global_id, row_id in row_ids.items()
    ]
    means, weights = zip(*people, strict=True)
    scores = metric.score_means(query, np.vstack(means), np.concatenate(weights))
    groups = np.split(scores, np.cumsum([len(person_weights) for person_weights in weights])[:-1])
    return {global_id: float(group[0] + group[1:].max()) / 2 for global_id, group in zip(row_ids, groups, strict=True)}


def _read_means(connection: sqlite3.Connection, parameters: dict[str, object]) -> tuple[Array, Array]:
    """Return (1 + n, length) means and their weights: a person's, and then their shortlisted and latest tracks'."""
    rows = connection.execute(
        f"""SELECT weight, scale, vector
        FROM {_PERSON_TRACKS} CROSS JOIN embeddings a USING (stream_id, track_id)
        WHERE site = :site AND {_IS_IN_GALLERY} AND {_select_global_id(_MIDDLE_TIME)} = :person
        ORDER BY a.rowid = :row_id DESC, a.time DESC LIMIT {_MAX_MEANS_PER_PERSON}""",
        parameters,
    )
    weights, scales, vectors = zip(*rows, strict=True)
    track_means = _stack_vectors(vectors) * np.array(scales, np.float32)[:, None]
    person_mean = np.array(weights, np.float32) @ track_means / sum(weights)
    return np.vstack([person_mean, track_means]), np.array([sum(weights), *weights])


def _stack_vectors(vectors: Sequence[bytes]) -> Array:
    """Return (n, length) float32 from int8 vectors of one length."""
    return np.frombuffer(b"".join(vectors), np.int8).reshape(len(vectors), -1).astype(np.float32)


def _select_global_id(time_expression: str) -> str:
    """A subquery for the global ID that the track of `a` had closest to a time. Of nested segments, the inner wins."""
    return f"""(SELECT global_id FROM (
        SELECT global_id, end_time - start_time AS duration,
            max(0, start_time - {time_expression}, {time_expression} - end_time) AS distance
        FROM segments WHERE stream_id = a.stream_id AND track_id = a.track_id AND +global_id IS NOT NULL
        ORDER BY distance, duration LIMIT 1))"""


def _fit_site_metric(connection: sqlite3.Connection, parameters: dict[str, object]) -> SearchMetric | None:
    """Fit it to each camera's latest samples. Returns None if they have all just expired."""
    cameras = connection.execute(
        f"""SELECT DISTINCT camera FROM streams s WHERE site = :site AND EXISTS (
            SELECT 1 FROM embedding_samples a WHERE stream_id = s.stream_id AND {_IS_IN_GALLERY}) ORDER BY 1""",
        parameters,
    ).fetchall()
    statement = f"""SELECT vector, stream_id, track_id, {_select_global_id("a.time")} FROM embedding_samples a
        WHERE rowid IN (
            SELECT a.rowid FROM streams CROSS JOIN embedding_samples a USING (stream_id)
            WHERE camera = :sample_camera AND site = :site AND {_IS_IN_GALLERY}
            ORDER BY time DESC, track_id LIMIT :sample_count)"""
    rows = []
    for (camera,) in cameras:
        selection = {"sample_camera": camera, "sample_count": math.ceil(_MAX_SAMPLE_COUNT / len(cameras))}
        rows += connection.execute(statement, parameters | selection).fetchall()
    if not rows:
        return None
    labels = [global_id or (stream_id, track_id) for _, stream_id, track_id, global_id in rows]
    return SearchMetric(_stack_vectors([row[0] for row in rows]) / np.float32(EMBEDDING_NORM), labels)


def _shortlist_people(
    connection: sqlite3.Connection, parameters: dict[str, object], direction: Array
) -> dict[int, int]:
    """Return the rowid of the best embedding of each of the best people."""
    row_ids: dict[int, int] = {}
    statement = f"SELECT {_select_global_id(_MIDDLE_TIME)} FROM embeddings a WHERE rowid = ?"
    for row_id in _rank_embeddings(connection, parameters, direction):
        (global_id,) = connection.execute(statement, (row_id,)).fetchone()
        if global_id is not None:
            row_ids.setdefault(global_id, row_id)
        if len(row_ids) == _SHORTLIST_LENGTH:
            break
    return row_ids


def _rank_embeddings(connection: sqlite3.Connection, parameters: dict[str, object], direction: Array) -> list[int]:
    """Return the rowids of the selected embeddings by descending product with `direction`. It reads the table once."""
    cursor = connection.execute(
        f"""SELECT rowid, scale, vector FROM embeddings a
        WHERE end_time >= :start_time AND time < :end_time AND {_IS_IN_GALLERY} AND +stream_id IN (
            SELECT stream_id FROM streams WHERE site = :site AND camera = coalesce(:camera, camera))""",
        parameters,
    )
    row_ids: list[int] = []
    products = [np.zeros(0)]
    while rows := cursor.fetchmany(_CHUNK_ROW_COUNT):
        chunk_row_ids, scales, vectors = zip(*rows, strict=True)
        row_ids += chunk_row_ids
        products.append(_stack_vectors(vectors) @ direction * scales)
    return np.array(row_ids)[np.argsort(-np.concatenate(products))].tolist()


def _create_match(
    connection: sqlite3.Connection, parameters: dict[str, object], site: str, global_id: int, score: float
) -> SearchMatch:
    segments = fetch_rows(execute_query(connection, "segments", HistoryFilter(site=site, person=global_id)))
    crop_rows = connection.execute(
        f"""SELECT jpeg FROM crops WHERE rowid IN (
            SELECT a.rowid FROM {_PERSON_TRACKS} CROSS JOIN crops a USING (stream_id, track_id)
            WHERE site = :site AND {_IS_RETAINED} AND {_select_global_id("a.time")} = :person
            ORDER BY row_number() OVER (PARTITION BY camera ORDER BY a.quality DESC), a.quality DESC
            LIMIT {_MAX_CROP_COUNT})
        ORDER BY quality DESC""",
        parameters | {"site": site, "person": global_id},
    )
    return SearchMatch(site, global_id, round(score, 2), segments, [jpeg for (jpeg,) in crop_rows])
