"""The schema of the history database, which docs/history.md describes. Any change needs a new SCHEMA_VERSION."""

FILE_NAME = "history.db"
APPLICATION_ID = 0x54726B48  # "TrkH", in the file's header
SCHEMA_VERSION = 1

APPEARANCE_TABLES = ("embeddings", "embedding_samples", "crops")
STREAM_TABLES = ("streams", "segments", "points", *APPEARANCE_TABLES)  # those with a stream_id
DATA_TABLES = (*STREAM_TABLES, "crossings", "visits", "merges")

SCHEMA = """
CREATE TABLE metadata (
    name TEXT PRIMARY KEY,
    value ANY
) STRICT;

CREATE TABLE offsets (
    topic TEXT NOT NULL,
    partition_index INTEGER NOT NULL,
    next_offset INTEGER NOT NULL,
    PRIMARY KEY (topic, partition_index)
) STRICT;

CREATE TABLE streams (
    stream_id INTEGER PRIMARY KEY,
    site TEXT NOT NULL,
    camera TEXT NOT NULL,
    stream INTEGER NOT NULL,
    live INTEGER NOT NULL,
    width INTEGER NOT NULL,
    height INTEGER NOT NULL,
    start_time REAL NOT NULL,
    end_time REAL NOT NULL,
    UNIQUE (camera, stream, site)
) STRICT;

CREATE TABLE segments (
    stream_id INTEGER NOT NULL,
    track_id INTEGER NOT NULL,
    published_id INTEGER NOT NULL,
    global_id INTEGER,
    class_name TEXT NOT NULL,
    start_time REAL NOT NULL,
    end_time REAL NOT NULL,
    PRIMARY KEY (stream_id, track_id, published_id)
) STRICT, WITHOUT ROWID;
CREATE INDEX segments_by_time ON segments (end_time, start_time);
CREATE INDEX segments_by_person ON segments (global_id);

CREATE TABLE points (
    stream_id INTEGER NOT NULL,
    time REAL NOT NULL,
    track_id INTEGER NOT NULL,
    published_id INTEGER NOT NULL,
    x1 INTEGER,
    y1 INTEGER,
    x2 INTEGER,
    y2 INTEGER,
    ground_x REAL,
    ground_y REAL,
    PRIMARY KEY (stream_id, time, track_id)
) STRICT, WITHOUT ROWID;

CREATE TABLE crossings (
    site TEXT NOT NULL,
    camera TEXT NOT NULL,
    line TEXT NOT NULL,
    direction TEXT NOT NULL,
    track_id INTEGER NOT NULL,
    global_id INTEGER,
    time REAL NOT NULL,
    live INTEGER NOT NULL
) STRICT;
CREATE INDEX crossings_by_time ON crossings (time);
CREATE INDEX crossings_by_person ON crossings (global_id);

CREATE TABLE visits (
    site TEXT NOT NULL,
    camera TEXT,
    zone TEXT NOT NULL,
    track_id INTEGER,
    global_id INTEGER,
    start_time REAL NOT NULL,
    end_time REAL NOT NULL,
    live INTEGER NOT NULL
) STRICT;
CREATE INDEX visits_by_time ON visits (end_time, start_time);
CREATE INDEX visits_by_person ON visits (global_id);

CREATE TABLE merges (
    retired_id INTEGER NOT NULL,
    site TEXT NOT NULL,
    kept_id INTEGER NOT NULL,
    time REAL NOT NULL,
    live INTEGER NOT NULL,
    PRIMARY KEY (retired_id, site)
) STRICT, WITHOUT ROWID;
CREATE INDEX merges_by_person ON merges (kept_id);

CREATE TABLE embeddings (
    stream_id INTEGER NOT NULL,
    track_id INTEGER NOT NULL,
    time REAL NOT NULL,
    end_time REAL NOT NULL,
    live INTEGER NOT NULL,
    model TEXT NOT NULL,
    report_count INTEGER NOT NULL,
    weight REAL NOT NULL,
    scale REAL NOT NULL,
    vector BLOB NOT NULL
) STRICT;
CREATE INDEX embeddings_by_track ON embeddings (stream_id, track_id, time);
CREATE INDEX embeddings_by_expiry ON embeddings (time) WHERE live;

CREATE TABLE embedding_samples (
    stream_id INTEGER NOT NULL,
    track_id INTEGER NOT NULL,
    time REAL NOT NULL,
    live INTEGER NOT NULL,
    model TEXT NOT NULL,
    vector BLOB NOT NULL
) STRICT;
CREATE INDEX embedding_samples_by_stream ON embedding_samples (stream_id, time, track_id);
CREATE INDEX embedding_samples_by_expiry ON embedding_samples (time) WHERE live;

CREATE TABLE crops (
    stream_id INTEGER NOT NULL,
    track_id INTEGER NOT NULL,
    time REAL NOT NULL,
    live INTEGER NOT NULL,
    frame_number INTEGER NOT NULL,
    quality REAL,
    jpeg BLOB NOT NULL
) STRICT;
CREATE INDEX crops_by_track ON crops (stream_id, track_id);
CREATE INDEX crops_by_expiry ON crops (time) WHERE live;

CREATE VIEW people AS
SELECT site, global_id, min(segments.start_time) AS start_time, max(segments.end_time) AS end_time
FROM segments JOIN streams USING (stream_id)
WHERE global_id IS NOT NULL
GROUP BY site, global_id;

CREATE VIEW tracks AS
SELECT site, camera, stream, time, track_id, global_id, x1, y1, x2, y2, ground_x, ground_y
FROM points JOIN streams USING (stream_id) JOIN segments USING (stream_id, track_id, published_id);
"""
