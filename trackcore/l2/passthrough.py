"""The `off` refiner: returns each frame at once, with L1's boxes."""

import msgspec

from trackcore.arrays import Array
from trackcore.l2.pending_frames import check_tracks
from trackcore.snapshots.header import (
    Count,
    Snapshot,
    check_header,
    create_header,
    read_count,
    translate_snapshot_errors,
)
from trackcore.tracks import Tracks
from trackcore.validation import to_timestamp


class PassThroughRefiner:
    """A `TrackRefiner` that keeps L1's IDs, unless they are below `first_id` and so may have been published before.

    In that case it adds an offset, which the first frame with tracks determines. An older L1 track that only
    reappears later would still fall below `first_id`. It gets the next unused ID, and the offset of all L1 IDs that
    have not appeared yet grows by one.
    """

    mode = "off"
    pending_count = 0
    correction_count = 0

    def __init__(self, first_id: int = 1) -> None:
        self.next_id = first_id
        self._offsets: list[tuple[int, int]] = []  # (the lowest L1 ID that it applies to, offset), ascending
        self._id_overrides: dict[int, int] = {}  # by L1 ID, for those below the first entry of `_offsets`

    def update(self, tracks: Tracks) -> list[Tracks]:
        check_tracks(tracks)
        l1_ids = tracks.ids.copy()
        refined = Tracks(tracks.table.copy(), tracks.frame_index, to_timestamp(tracks.timestamp), None, l1_ids)
        if len(l1_ids):
            refined.table["id"] = self._map_ids(l1_ids)
        if tracks.masks:
            id_by_l1_id = dict(zip(l1_ids.tolist(), refined.ids.tolist(), strict=True))
            refined.masks = {id_by_l1_id[l1_id]: mask for l1_id, mask in tracks.masks.items()}
        return [refined]

    def _map_ids(self, l1_ids: Array) -> Array | list[int]:
        id_list = l1_ids.tolist()
        if not self._offsets:
            offset = max(0, self.next_id - min(id_list))
            self._offsets.append((self.next_id - offset, offset))
        min_l1_id, offset = self._offsets[-1]
        if min(id_list) < min_l1_id:
            return [self._map_id(l1_id) for l1_id in id_list]
        self.next_id = max(self.next_id, max(id_list) + offset + 1)
        return l1_ids + offset

    def _map_id(self, l1_id: int) -> int:
        for min_l1_id, offset in reversed(self._offsets):
            if l1_id >= min_l1_id:
                self.next_id = max(self.next_id, l1_id + offset + 1)
                return l1_id + offset
        if l1_id not in self._id_overrides:
            offset = self._offsets[-1][1]
            self._offsets.append((self.next_id - offset, offset + 1))
            self._id_overrides[l1_id] = self.next_id
            self.next_id += 1
        return self._id_overrides[l1_id]

    def flush(self, until: float | None = None) -> list[Tracks]:
        return []

    def clear_embeddings(self) -> None:
        """This refiner holds none."""

    def snapshot(self) -> Snapshot:
        return create_header("refiner", self.mode) | {
            "next_id": self.next_id,
            "offsets": [list(item) for item in self._offsets],
            "id_overrides": [list(item) for item in self._id_overrides.items()],
        }

    def restore(self, snapshot: Snapshot) -> None:
        check_header(snapshot, "refiner", self.mode)
        with translate_snapshot_errors("refiner"):
            next_id = read_count(snapshot["next_id"])
            offsets = msgspec.convert(snapshot["offsets"], list[tuple[Count, Count]])
            id_overrides = dict(msgspec.convert(snapshot["id_overrides"], list[tuple[Count, Count]]))
        self.next_id = next_id
        self._offsets = offsets
        self._id_overrides = id_overrides
