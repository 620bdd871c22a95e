"""What one camera's tracks say about that camera alone.

People's heights give its horizon and elevation. They leave the focal length, and with it the scale of depth, almost
free; that comes from people walking equally fast in every direction.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from trackcore.arrays import Array
from trackcore.calibration import camera
from trackcore.calibration.least_squares import ResidualBlock, compute_total_cost, minimize_cost

_HEIGHT_STD = 0.07  # of a box's height, as a fraction: people differ, and so do their poses
_LOG_SPEED_STD = 0.25
_MIN_WALKING_SPEED = 0.5  # metres a second
_CAUCHY_SCALE = 1.5
_MAX_LOG_FOCAL_DIFFERENCE = 0.25  # the error that voting tolerates
# More samples repeat the same people, so together they weigh no more than this many.
_INDEPENDENT_HEIGHT_COUNT = 50
_INDEPENDENT_STEP_COUNT = 20

# Mean and standard deviation of what is assumed about any camera.
_PRIORS = {
    camera.LOG_FOCAL: (np.log(0.9), 0.5),
    camera.LOG_ASPECT: (0.0, 0.03),
    camera.CENTRE_Y: (0.0, 0.05),
    camera.TILT: (0.4, 0.6),
    camera.ROLL: (0.0, 0.1),
    camera.LOG_ELEVATION: (np.log(3.5), 1.0),
}
_PRIOR_INDICES = list(_PRIORS)
_PRIOR_MEANS, _PRIOR_STDS = np.array(list(_PRIORS.values())).T


@dataclass(frozen=True)
class CameraSamples:
    heights: Array  # (n, 4): the homogeneous foot point and the height of boxes that are not cut off
    step_anchors: Array  # (m, 2) camera.ANCHOR_DTYPE: one person's feet, about a second apart
    step_seconds: Array  # (m,)


def fit_camera(samples: CameraSamples) -> tuple[list[Array], CameraSamples]:
    """Returns one or two estimates of a camera at the origin, and `samples` without the steps of people who stand.

    The first estimate uses all samples. ID switches in a crowd can distort the speeds, so if they move the focal length
    far, the estimate from heights alone follows.
    """
    blocks = create_camera_blocks(_select_steps(samples, np.zeros(len(samples.step_seconds), bool)), camera_index=0)
    fits = []
    for tilt, elevation in ((0.2, 2.0), (0.5, 4.0), (1.0, 8.0)):
        initial = np.zeros((1, camera.PARAMETER_COUNT))
        initial[0, _PRIOR_INDICES] = _PRIOR_MEANS
        initial[0, camera.TILT] = tilt
        initial[0, camera.LOG_ELEVATION] = np.log(elevation)
        fits.append(minimize_cost(initial, blocks, max_iterations=30))
    height_fit = min(fits, key=lambda fit: compute_total_cost(fit, blocks))
    parameters = height_fit
    for _ in range(3):  # who counts as walking depends on the fit
        walking_samples = _select_steps(samples, _compute_speeds(samples, parameters[0]) > _MIN_WALKING_SPEED)
        parameters = minimize_cost(parameters, create_camera_blocks(walking_samples, camera_index=0), max_iterations=30)
    is_ambiguous = abs(parameters - height_fit)[0, camera.LOG_FOCAL] > _MAX_LOG_FOCAL_DIFFERENCE
    return [parameters[0], height_fit[0]] if is_ambiguous else [parameters[0]], walking_samples


def create_camera_blocks(samples: CameraSamples, camera_index: int) -> list[ResidualBlock]:
    """The residuals that involve one camera only: the priors, people's heights, and their speeds."""
    height_weight = min(1.0, _INDEPENDENT_HEIGHT_COUNT / len(samples.heights))
    blocks = [
        ResidualBlock((camera_index,), _compute_prior_residuals, 2 * _CAUCHY_SCALE),
        ResidualBlock((camera_index,), partial(_compute_height_residuals, samples), _CAUCHY_SCALE, height_weight),
    ]
    if step_count := len(samples.step_seconds):
        step_weight = min(0.5, _INDEPENDENT_STEP_COUNT / step_count)
        blocks.append(
            ResidualBlock((camera_index,), partial(_compute_speed_residuals, samples), _CAUCHY_SCALE, step_weight)
        )
    return blocks


def _select_steps(samples: CameraSamples, is_selected: Array) -> CameraSamples:
    return replace(
        samples, step_anchors=samples.step_anchors[is_selected], step_seconds=samples.step_seconds[is_selected]
    )


def _compute_speeds(samples: CameraSamples, parameters: Array) -> Array:
    positions = camera.project_anchors(parameters, samples.step_anchors.ravel())
    return np.hypot(*(positions[axis][1::2] - positions[axis][::2] for axis in ("x", "y"))) / samples.step_seconds


def _compute_prior_residuals(parameters: Array) -> Array:
    return ((parameters[0, _PRIOR_INDICES] - _PRIOR_MEANS) / _PRIOR_STDS)[:, None]


def _compute_height_residuals(samples: CameraSamples, parameters: Array) -> Array:
    predicted_heights = camera.predict_box_heights(parameters[0], samples.heights[:, :3])
    return (predicted_heights / samples.heights[:, 3] - 1)[:, None] / _HEIGHT_STD


def _compute_speed_residuals(samples: CameraSamples, parameters: Array) -> Array:
    """Relative to the mean, because the usual speed depends on the site."""
    log_speeds = np.log(_compute_speeds(samples, parameters[0]))
    mean = np.nansum(log_speeds) / max(np.isfinite(log_speeds).sum(), 1)
    return (log_speeds - mean)[:, None] / _LOG_SPEED_STD
