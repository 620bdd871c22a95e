"""A pinhole camera above a flat ground, as a parameter vector.

The ground is z = 0, in metres, with z up. Image coordinates are normalised: the origin is the frame's centre, y points
down, and the frame's longer side has length 1.
"""

import numpy as np

from trackcore.arrays import Array
from trackcore.kernels.jit import allocating_kernel

PERSON_HEIGHT = 1.7  # metres; it sets the scale of the ground
PERSON_HEIGHT_STD = 0.09
FOOT_TO_CENTRE = 0.17  # metres from the nearer foot, where a box ends, to below the body's centre
BODY_DIAMETER = 0.4  # metres; what remains of a box's height when the camera looks straight down

# Indices into the parameter vector. Angles are radians, and TILT is positive downwards.
LOG_FOCAL, LOG_ASPECT, CENTRE_Y, TILT, ROLL, LOG_ELEVATION, YAW, POSITION_X, POSITION_Y, TIME_OFFSET = range(10)
PARAMETER_COUNT = 10

# An anchor is the point of a box that locates the person: the feet, or the head if the frame cuts off the feet.
ANCHOR_DTYPE = np.dtype(
    [("x", "f8"), ("y", "f8"), ("x_std", "f8"), ("y_std", "f8"), ("is_head", "?")],
    align=True,
)
# A position on the ground and its covariance. All are NaN if the anchor's ray does not reach the ground.
POSITION_DTYPE = np.dtype([("x", "f8"), ("y", "f8"), ("xx", "f8"), ("xy", "f8"), ("yy", "f8")])


@allocating_kernel
def compute_ray_matrix(parameters: Array) -> Array:
    """The 3x3 matrix that maps a homogeneous image point to the direction of its ray."""
    cos_yaw, sin_yaw = np.cos(parameters[YAW]), np.sin(parameters[YAW])
    cos_tilt, sin_tilt = np.cos(parameters[TILT]), np.sin(parameters[TILT])
    cos_roll, sin_roll = np.cos(parameters[ROLL]), np.sin(parameters[ROLL])
    level_right = (cos_yaw, sin_yaw, 0.0)
    level_down = (sin_yaw * sin_tilt, -cos_yaw * sin_tilt, -cos_tilt)
    forward = (-sin_yaw * cos_tilt, cos_yaw * cos_tilt, -sin_tilt)
    focal_y = np.exp(parameters[LOG_FOCAL])
    focal_x = focal_y * np.exp(parameters[LOG_ASPECT])
    matrix = np.empty((3, 3))
    for axis in range(3):
        matrix[axis, 0] = (cos_roll * level_right[axis] + sin_roll * level_down[axis]) / focal_x
        matrix[axis, 1] = (cos_roll * level_down[axis] - sin_roll * level_right[axis]) / focal_y
        matrix[axis, 2] = forward[axis] - parameters[CENTRE_Y] * matrix[axis, 1]
    return matrix


@allocating_kernel
def project_anchors(parameters: Array, anchors: Array) -> Array:
    """The ground position (POSITION_DTYPE) of each anchor, with its image noise propagated to first order."""
    matrix = compute_ray_matrix(parameters)
    elevation = np.exp(parameters[LOG_ELEVATION])
    positions = np.empty(len(anchors), POSITION_DTYPE)
    for index in range(len(anchors)):
        anchor, position = anchors[index], positions[index]
        ray_z = matrix[2, 0] * anchor.x + matrix[2, 1] * anchor.y + matrix[2, 2]
        slope_x = (matrix[0, 0] * anchor.x + matrix[0, 1] * anchor.y + matrix[0, 2]) / -ray_z
        slope_y = (matrix[1, 0] * anchor.x + matrix[1, 1] * anchor.y + matrix[1, 2]) / -ray_z
        drop = elevation - PERSON_HEIGHT if anchor.is_head else elevation
        depth = drop / -ray_z
        if not depth > 0:
            drop = depth = np.nan
        position.x = parameters[POSITION_X] + drop * slope_x
        position.y = parameters[POSITION_Y] + drop * slope_y
        if not anchor.is_head:
            # The direction on the ground that points down the image, towards the box's lower edge.
            down_x, down_y = matrix[0, 1] + slope_x * matrix[2, 1], matrix[1, 1] + slope_y * matrix[2, 1]
            shift = FOOT_TO_CENTRE / np.sqrt(down_x * down_x + down_y * down_y)
            position.x -= shift * down_x
            position.y -= shift * down_y
        height_variance = PERSON_HEIGHT_STD**2 if anchor.is_head else 0.0
        position.xx = height_variance * slope_x * slope_x
        position.xy = height_variance * slope_x * slope_y
        position.yy = height_variance * slope_y * slope_y
        for column, noise_std in enumerate((anchor.x_std, anchor.y_std)):
            error_x = noise_std * depth * (matrix[0, column] + slope_x * matrix[2, column])
            error_y = noise_std * depth * (matrix[1, column] + slope_y * matrix[2, column])
            position.xx += error_x * error_x
            position.xy += error_x * error_y
            position.yy += error_y * error_y
    return positions


def predict_box_heights(parameters: Array, foot_points: Array) -> Array:
    """The image height of a person of PERSON_HEIGHT at each of the (n, 3) homogeneous `foot_points`.

    It is smooth across the horizon, and negative beyond it, so an optimiser can start from a wrong horizon.
    """
    matrix = compute_ray_matrix(parameters)
    rays = foot_points @ matrix.T
    inverse_depths = -rays[:, 2] / np.exp(parameters[LOG_ELEVATION])
    up = np.linalg.inv(matrix)[:, 2]
    head_points = foot_points + np.outer(PERSON_HEIGHT * inverse_depths, up)
    head_depths = np.maximum(head_points[:, 2], 0.05)
    axis_heights = foot_points[:, 1] - head_points[:, 1] / head_depths
    depression_sines = rays[:, 2] / np.linalg.norm(rays, axis=1)
    body_heights = BODY_DIAMETER * np.exp(parameters[LOG_FOCAL]) * inverse_depths * depression_sines / head_depths
    return np.sign(inverse_depths) * np.hypot(axis_heights, body_heights)


def compute_homography(parameters: Array) -> Array:
    """The 3x3 matrix from a normalised image point to the ground. Its third output is positive below the horizon."""
    elevation = np.exp(parameters[LOG_ELEVATION])
    intersection = [[elevation, 0, -parameters[POSITION_X]], [0, elevation, -parameters[POSITION_Y]], [0, 0, -1]]
    return np.array(intersection) @ compute_ray_matrix(parameters)


def move_camera(parameters: Array, rotation: float, translation: complex, time_offset: float) -> Array:
    """The camera after the ground is rotated about its origin, then translated (x + iy), and its clock is shifted."""
    position = complex(parameters[POSITION_X], parameters[POSITION_Y]) * np.exp(1j * rotation) + translation
    moved = parameters.copy()
    moved[YAW] += rotation
    moved[POSITION_X] = position.real
    moved[POSITION_Y] = position.imag
    moved[TIME_OFFSET] += time_offset
    return moved
