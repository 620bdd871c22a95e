"""The rows for embeddings and crops, which come from `tracklets` events."""

import sqlite3

import numpy as np

from consumers.history.tracks import upsert_stream
from schemas.events import Tracklet, Tracklets
from trackcore.arrays import Array
from trackcore.identity.appearance import decode_embedding, limit_length
from trackcore.vision.crop_selection import MAX_CROPS_PER_TRACK
from trackcore.vision.embeddings import MAX_EMBEDDING_LENGTH

MAX_SAMPLES_PER_CAMERA = 512
_SAMPLES_PER_EMBEDDING = 8  # the first reports in each mean, so that the samples cover many people
_MAX_EMBEDDING_SECONDS = 30.0  # of a track in one mean, which expires as a whole


def insert_appearance(connection: sqlite3.Connection, report: Tracklets, expiry_time: float) -> None:
    """What a live camera captured before `expiry_time` is not written."""
    tracklets = [tracklet for tracklet in report.tracklets if tracklet.embedding or tracklet.crops]
    if not tracklets:
        return
    stream_id = upsert_stream(connection, report, report.time)
    for tracklet in tracklets:
        time = tracklet.points[0][0] if tracklet.points else report.time
        if report.live and time < expiry_time:
            continue
        row = {
            "stream_id": stream_id,
            "track_id": tracklet.id,
            "time": time,
            "end_time": tracklet.points[-1][0] if tracklet.points else report.time,
            "live": report.live,
            "model": report.embedding_model,
        }
        if tracklet.crops:
            _insert_crops(connection, row, tracklet)
        if len(tracklet.embedding) <= MAX_EMBEDDING_LENGTH and any(embedding := limit_length(tracklet.embedding)):
            _add_embedding(connection, row, embedding)


def trim_samples(connection: sqlite3.Connection, camera: str) -> None:
    """Keep the camera's most recently written samples."""
    connection.execute(
        f"""DELETE FROM embedding_samples WHERE rowid IN (
            SELECT a.rowid FROM streams CROSS JOIN embedding_samples a USING (stream_id) WHERE camera = ?
            ORDER BY a.rowid DESC LIMIT -1 OFFSET {MAX_SAMPLES_PER_CAMERA})""",
        (camera,),
    )


def _insert_crops(connection: sqlite3.Connection, row: dict[str, object], tracklet: Tracklet) -> None:
    connection.executemany(
        "INSERT INTO crops VALUES (:stream_id, :track_id, :time, :live, :frame_number, :quality, :jpeg)",
        (
            row | {"frame_number": crop.frame_number, "quality": crop.quality, "jpeg": crop.jpeg}
            for crop in tracklet.crops
        ),
    )
    connection.execute(
        f"""DELETE FROM crops WHERE rowid IN (
            SELECT rowid FROM crops WHERE stream_id = :stream_id AND track_id = :track_id
            ORDER BY quality DESC, rowid LIMIT -1 OFFSET {MAX_CROPS_PER_TRACK})""",
        row,
    )


def _add_embedding(connection: sqlite3.Connection, row: dict[str, object], embedding: bytes) -> None:
    """Add a report's int8 embedding to its track's current mean. Its weight is its norm, as in `MeanEmbedding`."""
    row = row | {"vector": embedding}
    current_mean = connection.execute(
        f"""SELECT rowid, report_count, weight, scale, vector FROM embeddings
        WHERE stream_id = :stream_id AND track_id = :track_id AND time > :time - {_MAX_EMBEDDING_SECONDS}
            AND time <= :time AND model = :model AND length(vector) = length(:vector)""",
        row,
    ).fetchone()
    vector = decode_embedding(embedding)
    weight = float(np.linalg.norm(vector))
    if current_mean is None:
        report_count = 0
        connection.execute(
            """INSERT INTO embeddings
            VALUES (:stream_id, :track_id, :time, :end_time, :live, :model, 1, :weight, :scale, :vector)""",
            row | _quantize_mean(vector, weight),
        )
    else:
        row_id, report_count, previous_weight, scale, values = current_mean
        previous_sum = np.frombuffer(values, np.int8) * np.float32(scale * previous_weight)
        connection.execute(
            """UPDATE embeddings SET end_time = :end_time, report_count = report_count + 1,
                weight = :weight, scale = :scale, vector = :vector
            WHERE rowid = :row_id""",
            row | _quantize_mean(previous_sum + vector, previous_weight + weight) | {"row_id": row_id},
        )
    if report_count < _SAMPLES_PER_EMBEDDING:
        connection.execute(
            "INSERT INTO embedding_samples VALUES (:stream_id, :track_id, :time, :live, :model, :vector)", row
        )


def _quantize_mean(vector_sum: Array, weight: float) -> dict[str, object]:
    """The columns for which `vector * scale` is `vector_sum / weight`."""
    step = max(float(np.abs(vector_sum).max()), 1e-6) / 127
    return {"weight": weight, "scale": step / weight, "vector": np.rint(vector_sum / step).astype(np.int8).tobytes()}
