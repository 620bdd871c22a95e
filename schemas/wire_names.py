"""The released field names that differ from their Python attributes. Stored events and other programs depend on them.

Decoders ignore unknown fields, so a missing entry loses data silently. The compatibility tests check each one.
"""

WIRE_NAMES = {
    "calibration": "place",
    "class_id": "label",
    "embedding": "look",
    "embedding_model": "look_model",
    "embeddings": "looks",
    "frame_number": "number",
    "image": "picture",
    "is_idle": "quiet",
    "observations": "evidence",
}

SNAPSHOT_WIRE_NAMES = {
    "fingerprint": "configuration",
    "image_offsets": "pictures",
}
