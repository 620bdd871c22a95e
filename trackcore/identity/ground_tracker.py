"""One step of tracking on the ground: project the samples, associate them, and keep the decided part."""

import numpy as np
from scipy.special import expit

from trackcore.arrays import Array
from trackcore.identity.association import compute_margins, optimize_window
from trackcore.identity.camera import compute_continuity_gain
from trackcore.identity.camera_statistics import update_camera_statistics
from trackcore.identity.candidates import find_candidates
from trackcore.identity.messages import NO_PERSON
from trackcore.identity.projection import PROJECTION_DTYPE
from trackcore.identity.samples import get_slots
from trackcore.identity.state import NO_TARGET, SiteState, Target
from trackcore.identity.step import Step
from trackcore.identity.trajectory import FILTER_DTYPE, MEASUREMENT_DTYPE, NONE, TrajectoryConfig
from trackcore.identity.window import Window, advance_cursor, create_window, rewind_cursor
from trackcore.kernels.jit import allocating_kernel
from trackcore.kernels.records import to_records

_CONFIG = to_records([TrajectoryConfig()])
_CLUTTER_COSTS = (-4.0, 6.0)  # of taking a box for a false detection, at scores of 0 and 1
_APPEARANCE_WEIGHT = 0.5  # consecutive samples share one embedding
_MAX_APPEARANCE_LOG_ODDS = 4.0  # an embedding may be of the person in front
_CONFIDENCE_TEMPERATURE = 2.0  # costs count correlated errors more than once; benchmarks.identity checks the result
_MAX_COMPARED_COUNT = 10_000  # in a larger window, appearance judges only new tracks and those after a gap
_MAX_EMBEDDING_DELAY_SECONDS = 1.0  # an embedding averages one report


def track_on_ground(state: SiteState, step: Step) -> Array:
    """Set the `target_key` of the samples that are on the ground, and advance their targets to the end of the step.

    Returns, for each sample, whether it is on the ground.
    """
    projections = _project_samples(state, step)
    is_on_ground = np.isfinite(projections["scale"])
    rows = np.flatnonzero(is_on_ground)
    if len(rows) == 0:
        return is_on_ground
    rows = rows[np.lexsort((step.camera_indices[rows], step.samples["slot"][rows]))]
    prior_keys = [key for key, target in state.targets.items() if target.filter]
    window = _associate_samples(state, step, rows, projections[rows], prior_keys)
    measurements = window.measurements

    trajectories, trajectory_rows = np.unique(measurements["trajectory"], return_inverse=True)
    keys = np.array([prior_keys[index] if index < len(prior_keys) else state.allocate_key() for index in trajectories])
    step.samples["target_key"][rows] = keys[trajectory_rows]
    rewind_cursor(window)
    advance_cursor(window, step.end_slot)
    filters = window.filters[trajectories]
    advance_cursor(window, window.last_slot + 1)
    log_odds = window.filters["log_odds"][trajectories]
    step.is_clutter[rows] = log_odds[trajectory_rows] < 0
    decided_count = int(step.is_decided[rows].sum())  # the decided measurements come first
    for row in np.unique(trajectory_rows[:decided_count]).tolist():
        target = state.targets.setdefault(int(keys[row]), Target(last_time=float(filters["time"][row])))
        target.filter = filters[row].tobytes()

    decided = measurements[:decided_count]
    is_continued = decided["trajectory"] == np.where(
        decided["previous"] == NONE, decided["previous_trajectory"], measurements["trajectory"][decided["previous"]]
    )
    has_id = np.array([step.tracks[row].global_id != NO_PERSON for row in rows[:decided_count].tolist()], bool)
    changes = np.flatnonzero(~(is_continued & has_id))
    margins = compute_margins(window, changes)
    step.confidences[rows[changes]] = expit(margins / _CONFIDENCE_TEMPERATURE).prod(axis=1)
    velocities = filters["mean"][trajectory_rows[:decided_count], 2:]
    update_camera_statistics(state, step, rows[:decided_count], projections, velocities, is_continued)
    return is_on_ground


def _associate_samples(state: SiteState, step: Step, rows: Array, projections: Array, prior_keys: list[int]) -> Window:
    priors = np.frombuffer(bytearray().join(state.targets[key].filter for key in prior_keys), FILTER_DTYPE)
    measurements = _create_measurements(state, step, rows, projections, prior_keys)
    config = _CONFIG.copy()
    config["slot_stride"] = step.slot_stride
    window = create_window(measurements, priors, config)
    find_candidates(window)
    _add_appearance_gains(state, step, rows, measurements, prior_keys)
    new_slots = measurements["slot"][step.samples["target_key"][rows] == NO_TARGET]
    optimize_window(window, first_new_slot=int(new_slots.min(initial=window.last_slot)))
    return window


def _project_samples(state: SiteState, step: Step) -> Array:
    samples = step.samples
    projections = np.zeros(len(samples), PROJECTION_DTYPE)
    projections["scale"] = np.nan
    is_on_time = get_slots(samples["start_time"]) >= samples["slot"]
    has_box = samples["height"] > 0  # the samples that were migrated from version 1 have only times
    for index, camera in enumerate(state.cameras.values()):
        rows = np.flatnonzero((step.camera_indices == index) & is_on_time & has_box)
        if camera.projector and len(rows):
            projections[rows] = camera.projector.project_samples(
                samples[rows], samples["target_key"][rows] == NO_TARGET
            )
    return projections


def _create_measurements(state: SiteState, step: Step, rows: Array, projections: Array, prior_keys: list[int]) -> Array:
    samples = step.samples[rows]
    tracks = [step.tracks[row] for row in rows.tolist()]
    measurements = np.zeros(len(rows), MEASUREMENT_DTYPE)
    for name in ("position", "covariance", "scale"):
        measurements[name] = projections[name]
    measurements["time"] = samples["start_time"] + samples["duration"] / 2
    measurements["clutter_cost"] = np.interp(samples["score"], (0, 1), _CLUTTER_COSTS)
    measurements["slot"] = samples["slot"]
    measurements["camera"] = step.camera_indices[rows]
    measurements["class_id"] = [track.class_id for track in tracks]
    measurements["appearance_trajectories"] = NONE

    measurement_indices = np.full(len(step.samples), NONE)
    measurement_indices[rows] = np.arange(len(rows))
    measurements["previous"] = np.where(step.has_previous[rows], measurement_indices[rows - 1], NONE)
    trajectory_by_key = {key: index for index, key in enumerate(prior_keys)}
    measurements["previous_trajectory"] = [trajectory_by_key.get(track.target_key, NONE) for track in tracks]
    cameras = state.cameras.values()
    adjacent_gains = np.array([compute_continuity_gain(camera.adjacent_switches) for camera in cameras])
    gap_gains = np.array([compute_continuity_gain(camera.gap_switches) for camera in cameras])
    measurements["continuity_gain"] = np.where(
        step.is_after_gap[rows], gap_gains[measurements["camera"]], adjacent_gains[measurements["camera"]]
    )
    # The search starts from the previous step's solution.
    keys, key_rows = np.unique(samples["target_key"], return_inverse=True)
    trajectories = [
        NONE if key == NO_TARGET else trajectory_by_key.setdefault(key, len(trajectory_by_key)) for key in keys.tolist()
    ]
    measurements["trajectory"] = np.array(trajectories)[key_rows]
    _follow_tracks(measurements, len(trajectory_by_key))
    return measurements


@allocating_kernel
def _follow_tracks(measurements: Array, trajectory_count: int) -> None:
    """Give each measurement without a trajectory its track's, or a new one if that has its slot and camera already."""
    last_cells = np.full(trajectory_count + len(measurements), NONE)  # a cell is named by its first measurement
    start = 0
    while start < len(measurements):
        cell = measurements[start].slot, measurements[start].camera
        stop = start
        while stop < len(measurements) and (measurements[stop].slot, measurements[stop].camera) == cell:
            if measurements[stop].trajectory != NONE:
                last_cells[measurements[stop].trajectory] = start
            stop += 1
        for measurement in measurements[start:stop]:
            if measurement.trajectory == NONE:
                trajectory = measurement.previous_trajectory
                if measurement.previous != NONE:
                    trajectory = measurements[measurement.previous].trajectory
                if trajectory == NONE or last_cells[trajectory] == start:
                    trajectory = trajectory_count
                    trajectory_count += 1
                measurement.trajectory = trajectory
                last_cells[trajectory] = start
        start = stop


def _add_appearance_gains(
    state: SiteState, step: Step, rows: Array, measurements: Array, prior_keys: list[int]
) -> None:
    """Compare each ambiguous measurement's embedding with the people among its candidates."""
    people = [state.people.get(state.targets[key].global_id) for key in prior_keys]
    person_trajectories = np.flatnonzero([person is not None for person in people])
    embeddings: dict[tuple[str, bytes], int] = {}
    embedding_indices = np.full(len(rows), NONE)
    candidates = measurements["candidates"]
    has_no_id = np.array([track.global_id == NO_PERSON for track in step.tracks])
    is_ambiguous = (has_no_id | step.is_after_gap)[rows]
    if len(rows) <= _MAX_COMPARED_COUNT:
        is_ambiguous |= (candidates != NONE).sum(axis=1) > 1
    ambiguous = np.flatnonzero(is_ambiguous)
    times = measurements["time"][ambiguous].tolist()
    for index, row, time in zip(ambiguous.tolist(), rows[ambiguous].tolist(), times, strict=True):
        track = step.tracks[row]
        for embedding_time, embedding in track.embeddings:
            if time <= embedding_time < time + _MAX_EMBEDDING_DELAY_SECONDS:
                embedding_indices[index] = embeddings.setdefault((track.camera, embedding), len(embeddings))
                break
    indices, ranks = np.nonzero(np.isin(candidates, person_trajectories) & (embedding_indices != NONE)[:, None])
    if len(indices) == 0:
        return
    appearance_indices = np.searchsorted(person_trajectories, candidates[indices, ranks])
    codes, pair_indices = np.unique(
        appearance_indices * len(embeddings) + embedding_indices[indices], return_inverse=True
    )
    appearances = [person.appearance for person in people if person is not None]
    pairs = np.column_stack(np.divmod(codes, len(embeddings)))
    log_odds = state.gallery.compute_log_odds(appearances, list(embeddings), pairs)
    measurements["appearance_trajectories"][indices, ranks] = candidates[indices, ranks]
    measurements["appearance_gains"][indices, ranks] = (
        _APPEARANCE_WEIGHT * log_odds.clip(-_MAX_APPEARANCE_LOG_ODDS, _MAX_APPEARANCE_LOG_ODDS)[pair_indices]
    )
