"""What the decided samples of a step teach about each calibrated camera."""

import numpy as np

from trackcore.arrays import Array
from trackcore.identity.camera import Camera
from trackcore.identity.projection import invert_matrices
from trackcore.identity.state import SiteState
from trackcore.identity.step import Step

_MAX_SQUARED_DISTANCE = 12.0  # Mahalanobis; larger errors are outliers, and do not train a camera's bias


def update_camera_statistics(
    state: SiteState, step: Step, rows: Array, projections: Array, velocities: Array, is_continued: Array
) -> None:
    """`rows` are the decided samples on the ground; `velocities` and `is_continued` have one entry for each."""
    if len(rows) == 0:
        return
    samples = step.samples[rows]
    projections = projections[rows]
    camera_indices = step.camera_indices[rows]
    # A group is the views of one target in one slot.
    _, first_rows, groups, view_counts = np.unique(
        samples["target_key"] * (np.ptp(samples["slot"]) + 1) + samples["slot"] - samples["slot"].min(),
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    is_shared = view_counts[groups] > 1
    times = samples["start_time"] + samples["duration"] / 2
    offsets = projections["position"] - projections["position"][first_rows[groups]]
    offsets -= velocities * (times - times[first_rows[groups]])[:, None]
    errors = np.zeros_like(offsets)
    error_covariances = projections["covariance"].copy()
    errors[is_shared], error_covariances[is_shared] = _compare_with_other_views(
        offsets[is_shared], projections["covariance"][is_shared], groups[is_shared]
    )
    squared_distances = np.einsum("ni,nij,nj->n", errors, invert_matrices(error_covariances), errors)
    is_inlier = is_shared & (squared_distances < _MAX_SQUARED_DISTANCE)

    has_history = np.isfinite(step.gaps[rows])
    is_after_gap = step.is_after_gap[rows]
    is_expected_elsewhere = np.zeros(len(rows), bool)
    cameras = list(state.cameras.values())
    masks = {index: camera_indices == index for index in np.unique(camera_indices).tolist()}
    for index, is_own in masks.items():
        _extend_foot_bounds(cameras[index], samples[is_own])
        is_expected_elsewhere |= _is_in_view(cameras[index], projections["position"]) & ~is_own
    for index, is_own in masks.items():
        camera = cameras[index]
        for frequency, is_trial, is_event in (
            (camera.adjacent_switches, has_history & ~is_after_gap, ~is_continued),
            (camera.gap_switches, has_history & is_after_gap, ~is_continued),
            (camera.disagreements, is_expected_elsewhere, ~is_shared),
        ):
            frequency.update(int((is_own & is_trial & is_event).sum()), int((is_own & is_trial).sum()))
        examples = is_own & is_inlier
        if camera.projector and examples.any():
            camera.projector.update_bias(projections[examples], errors[examples], error_covariances[examples])


def _compare_with_other_views(positions: Array, covariances: Array, groups: Array) -> tuple[Array, Array]:
    """Return the fused position of the rest of each row's group minus the row's own, and the covariance of that."""
    information = invert_matrices(covariances)
    weighted_positions = information @ positions[:, :, None]
    group_information = np.zeros((groups.max(initial=0) + 1, 2, 2))
    group_positions = np.zeros((len(group_information), 2, 1))
    np.add.at(group_information, groups, information)
    np.add.at(group_positions, groups, weighted_positions)
    # The factor keeps the difference invertible when one row outweighs the others by more than float64 resolves.
    other_information = (1 + 1e-9) * group_information[groups] - information
    other_covariances = invert_matrices(other_information)
    other_positions = (other_covariances @ (group_positions[groups] - weighted_positions))[:, :, 0]
    return other_positions - positions, other_covariances + covariances


def _extend_foot_bounds(camera: Camera, samples: Array) -> None:
    feet = np.column_stack([samples["foot_x"], samples["foot_y"]])
    if camera.foot_bounds is not None:
        feet = np.vstack([feet, np.reshape(camera.foot_bounds, (2, 2))])
    left, top, right, bottom = np.concatenate([feet.min(axis=0), feet.max(axis=0)]).tolist()
    camera.foot_bounds = left, top, right, bottom


def _is_in_view(camera: Camera, positions: Array) -> Array:
    """Return whether each position is where the camera has seen people. That leaves out most of what walls hide."""
    assert camera.projector is not None and camera.foot_bounds is not None
    feet = camera.projector.project_to_image(positions)
    return ((feet >= camera.foot_bounds[:2]) & (feet <= camera.foot_bounds[2:])).all(axis=1)
