"""Cross-camera retrieval on a ZIP file of person crops, named PERSON_cCAMERA..., as in Market-1501.

The crops of one person in one camera are one track. The tracks pass through a site's gallery as reports, in an order
that depends only on their pixels, so nothing tells it who is who across cameras. Each track then ranks the tracks
of the other cameras. The last line of the output is JSON with `rank1` and `map`, in percent.
"""

import argparse
import hashlib
import json
import re
import sys
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import cv2
import numpy as np

from trackcore.errors import InvalidInputError, TrackbusError
from trackcore.identity.appearance_metric import MAX_FIT_INTERVAL_SECONDS
from trackcore.identity.gallery import Appearance, Gallery
from trackcore.image_embedding import embed_image
from trackcore.vision.embeddings import AUTO

_FILE_NAME = re.compile(r"(\d+)_c(\d+).*\.(jpe?g|png)", re.IGNORECASE)
_TRACK_STARTS_PER_SECOND = 4


@dataclass
class Track:
    person: int  # Only `score_retrieval` reads this.
    camera: str
    embeddings: list[bytes]


def read_tracks(path: Path, appearance: str) -> list[Track]:
    """Embed the crops of a ZIP file. Raises InvalidInputError if it has none, or one is not an image."""
    files_by_track = defaultdict(list)
    with zipfile.ZipFile(path) as archive:
        for name in sorted(archive.namelist()):
            if match := _FILE_NAME.fullmatch(PurePosixPath(name).name):
                files_by_track[int(match[1]), match[2]].append((name, archive.read(name)))
    if not files_by_track:
        raise InvalidInputError(f"{path} has no file named like PERSON_cCAMERA.jpg")
    tracks = []
    for (person, camera), files in files_by_track.items():
        embeddings = []
        for name, content in files:
            image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB) if content else None
            if image is None:
                raise InvalidInputError(f"{name} in {path} is not an image")
            embeddings.append(embed_image(image, appearance=appearance).tobytes())
        tracks.append(Track(person, camera, embeddings))
    return sorted(tracks, key=lambda track: hashlib.sha256(b"".join(track.embeddings)).digest())


def learn_appearances(tracks: list[Track]) -> tuple[Gallery, list[Appearance]]:
    """Report each track to a new gallery, with one embedding a second."""
    reports = defaultdict(dict)
    for track_id, track in enumerate(tracks):
        for second, embedding in enumerate(track.embeddings, track_id // _TRACK_STARTS_PER_SECOND):
            reports[second, track.camera][track_id] = embedding
    gallery = Gallery()
    appearances = [Appearance() for _ in tracks]
    for (second, camera), report in sorted(reports.items()):
        encoded = gallery.encode_embeddings(camera, "model", list(report), list(report.values()), second)
        for track_id, embedding in zip(report, encoded, strict=True):
            if embedding:
                gallery.add_embedding(appearances[track_id], camera, embedding)
    gallery.encode_embeddings(camera, "model", [], [], second + MAX_FIT_INTERVAL_SECONDS)
    return gallery, appearances


def score_retrieval(tracks: list[Track], similarities: np.ndarray) -> dict[str, float]:
    """Return rank-1 and mAP over the tracks whose person is in another camera too."""
    people = np.array([track.person for track in tracks])
    cameras = np.array([track.camera for track in tracks])
    first_hits = []
    average_precisions = []
    for index, row in enumerate(similarities):
        candidates = np.flatnonzero(cameras != cameras[index])
        ranks = np.flatnonzero(people[candidates[np.argsort(-row[candidates], kind="stable")]] == people[index]) + 1
        if len(ranks):
            first_hits.append(ranks[0] == 1)
            average_precisions.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
    if not first_hits:
        raise InvalidInputError("no person is in two cameras, so there is nothing to retrieve")
    return {"rank1": round(100 * np.mean(first_hits), 2), "map": round(100 * np.mean(average_precisions), 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zip", type=Path, help="the ZIP file of crops")
    parser.add_argument("--appearance", default=AUTO, help="the embedding model, as for `trackbus run`")
    arguments = parser.parse_args()
    try:
        tracks = read_tracks(arguments.zip, arguments.appearance)
        gallery, appearances = learn_appearances(tracks)
        scores = score_retrieval(tracks, gallery.compare_appearances(appearances, appearances))
    except (TrackbusError, OSError, zipfile.BadZipFile) as error:
        sys.exit(f"error: {error}")
    print(f"{len(tracks)} tracks, with embeddings of {len(tracks[0].embeddings[0])} values")
    print(json.dumps(scores))


if __name__ == "__main__":
    main()
