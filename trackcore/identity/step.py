"""The working data of one decision step."""

from dataclasses import dataclass

import numpy as np

from trackcore.arrays import Array
from trackcore.identity.samples import SLOT_SECONDS, get_end_times
from trackcore.identity.state import LocalTrack, SiteState


@dataclass
class Step:
    """The samples of a step and of its look-ahead. Every array and list has one entry for each sample."""

    end_slot: int  # the first slot of the look-ahead
    slot_stride: int  # the usual number of slots between a track's samples
    samples: Array  # sorted by track and then by slot
    tracks: list[LocalTrack]
    camera_indices: Array  # into `SiteState.cameras`
    is_decided: Array  # whether the sample is before `end_slot`
    has_previous: Array  # whether the row before is of the same track
    gaps: Array  # seconds since the track's previous sample ended; infinite for its first
    is_clutter: Array  # whether false detections explain the sample's trajectory better than a person
    confidences: Array  # that the sample belongs to its target

    @property
    def is_after_gap(self) -> Array:
        """Whether the track has missed a frame before the sample."""
        return self.gaps > 1.5 * self.slot_stride * SLOT_SECONDS

    @property
    def end_time(self) -> float:
        return self.end_slot * SLOT_SECONDS


def create_step(state: SiteState, samples: Array, end_slot: int) -> Step:
    tracks = [state.tracks[key] for key in samples["track_key"].tolist()]
    camera_indices = {name: index for index, name in enumerate(state.cameras)}
    has_previous = np.diff(samples["track_key"], prepend=0) == 0
    decided_times = np.array([-np.inf if track.decided_time is None else track.decided_time for track in tracks])
    strides = np.diff(samples["slot"])[has_previous[1:]]
    return Step(
        end_slot,
        slot_stride=int(np.median(strides)) if len(strides) else 1,
        samples=samples,
        tracks=tracks,
        camera_indices=np.array([camera_indices[track.camera] for track in tracks], np.int64),
        is_decided=samples["slot"] < end_slot,
        has_previous=has_previous,
        gaps=samples["start_time"] - np.where(has_previous, np.roll(get_end_times(samples), 1), decided_times),
        is_clutter=np.zeros(len(samples), bool),
        confidences=np.ones(len(samples)),
    )
