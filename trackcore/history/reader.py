"""The library's view of a history database. Queries load neither numpy nor a model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trackcore.history.database import read_snapshot
from trackcore.history.queries import HistoryFilter, Row, execute_query, fetch_rows
from trackcore.history.schema import FILE_NAME

if TYPE_CHECKING:
    from trackcore.history.photo import Photo
    from trackcore.history.search import SearchMatch
    from trackcore.models.custom import EmbeddingExtractor


class History:
    """A history that `trackbus run` or `trackbus history` wrote, or is still writing.

    It holds no open file, and threads may share it. Each call reads one committed state.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Open a database file, or the one in an output directory.

        Raises:
            InvalidInputError: The file is missing, damaged, another program's, or of a newer version.
        """
        self.path = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
        with read_snapshot(self.path):
            pass

    def query(
        self,
        kind: str = "segments",
        *,
        start_time: float | None = None,
        end_time: float | None = None,
        site: str | None = None,
        camera: str | None = None,
        zone: str | None = None,
        line: str | None = None,
        person: int | None = None,
    ) -> list[Row]:
        """Return the rows that `trackbus query` prints, as dictionaries.

        Args:
            kind: "segments", "people", "tracks", "crossings", "visits" or "counts".
            start_time, end_time: Seconds, as in the events. A row is selected if it overlaps [start_time, end_time).
            site, camera: Exact names.
            zone, line: Exact names. For segments, people and tracks, they select whoever visited or crossed it.
            person: A global ID, before or after merges.

        Raises:
            InvalidInputError: An argument is malformed, or does not apply to `kind`.
        """
        row_filter = HistoryFilter(start_time, end_time, site, camera, zone, line, person)
        with read_snapshot(self.path) as connection:
            return fetch_rows(execute_query(connection, kind, row_filter))

    def search(
        self,
        photo: Photo,
        *,
        box: Sequence[float] | None = None,
        limit: int = 5,
        appearance: str | EmbeddingExtractor | None = None,
        start_time: float | None = None,
        end_time: float | None = None,
        site: str | None = None,
        camera: str | None = None,
    ) -> list[SearchMatch]:
        """Return the people who look most like the person in `photo`, best first.

        Args:
            photo: An image file's path or bytes, or a (height, width, 3) uint8 RGB array.
            box: The person's x1, y1, x2, y2 in the upright photo's pixels. Without it, a small or narrow photo is
                taken for a crop, and the default detector finds the person in any other.
            limit: The maximum number of matches.
            appearance: The pipeline's model, as `embed_image` takes it. Only a local file or object must be given.
            start_time, end_time, site, camera: Where and when to search, as in `query`.

        Raises:
            InvalidInputError: An argument is malformed, the photo shows nobody, or the history holds no embeddings.
            ModelError: A model cannot be loaded.
        """
        from trackcore.history.photo import load_person_crop
        from trackcore.history.search import search_people

        row_filter = HistoryFilter(start_time, end_time, site, camera)
        return search_people(self.path, load_person_crop(photo, box), row_filter, limit, appearance)
