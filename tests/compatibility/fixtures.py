"""Data written by release 0.1.0 (commit fee5025). It is never regenerated."""

import json
import zlib
from pathlib import Path

import msgpack

DIRECTORY = Path(__file__).parents[1] / "fixtures"


def load_fixture(name):
    return msgpack.unpackb(zlib.decompress((DIRECTORY / name).read_bytes()))


# One event of each type, a checkpoint, and a snapshot of each stage.
SAMPLES = load_fixture("version-1.msgpack.z")
# Stage and library snapshots, each with the input that followed and the output that the release gave for it.
RESTORES = load_fixture("version-1-restores.msgpack.z")
# Flags, keys, metric names, configuration fingerprints and stream IDs.
INTERFACE = json.loads((DIRECTORY / "version-1-interface.json").read_text())
