"""From a camera's boxes to ground positions with covariances."""

import msgspec
import numpy as np

from trackcore.arrays import Array

# Lengths are in person heights, so that neither the image size nor the ground's unit matters.
_BOX_NOISE = 0.025  # standard deviation of a foot point in the image
_SCORE_NOISE_GAIN = 3.0  # a box with a score of 0 has this many times more
_GROUND_NOISE = 0.04  # and on the ground, for the stride and for calibration errors
_FOOT_TO_CENTRE = 0.1  # from the nearer foot, where a box ends, to the point below the body's centre
_STATURE_SPREAD = 0.07  # standard deviation of people's heights
_MAX_SHORTFALL = 0.1  # a box that is shorter than expected by more than this may have hidden feet
_BODY_WIDTH = 0.33
_BORDER_FRACTION = 0.015  # a box that ends within this fraction of the image size from its border is cut off
_MIN_HEAD_LEVER = 0.15  # see _estimate_foot_shifts
_MAX_HEIGHT_SAMPLE_COUNT = 2000.0  # older samples are forgotten
_MAX_BIAS_WEIGHT = 2e5
_BIAS_PRIOR_WEIGHT = 2000.0

PROJECTION_DTYPE = np.dtype([
    ("position", "f8", 2),
    ("covariance", "f8", (2, 2)),
    ("scale", "f8"),  # ground units per person height; NaN if the box is not on the ground
    ("axes", "f8", (2, 2)),  # columns: one person height to the camera's right, and away from it
])  # fmt: skip


class HeightModel(msgspec.Struct, array_like=True):
    """The box height that a camera expects of a standing person, fitted to the boxes that it has seen.

    For a pinhole camera, height / w depends only on the image row of the head, where w is the homography's
    denominator at the foot. The model is a straight line for its logarithm, and the fields are its weighted sums.
    """

    weight: float = 0.0
    row_sum: float = 0.0
    row_square_sum: float = 0.0
    value_sum: float = 0.0
    product_sum: float = 0.0

    def predict(self, rows: Array) -> Array:
        mean_row = self.row_sum / self.weight
        mean_value = self.value_sum / self.weight
        row_variance = self.row_square_sum / self.weight - mean_row**2
        covariance = self.product_sum / self.weight - mean_row * mean_value
        # The ridge keeps the line level until heads were seen in different rows.
        return mean_value + covariance / (row_variance + 0.002) * (rows - mean_row)

    def update(self, rows: Array, values: Array) -> None:
        if len(rows) == 0:
            return
        residuals = values - (self.predict(rows) if self.weight else np.median(values))
        # The floor lets the model recover if its first boxes were the outliers.
        weights = np.maximum(1 / (1 + (residuals / (2 * _STATURE_SPREAD)) ** 2), 0.02)
        decay = min(1.0, _MAX_HEIGHT_SAMPLE_COUNT / max(self.weight, 1.0))
        self.weight = decay * self.weight + float(weights.sum())
        self.row_sum = decay * self.row_sum + float((weights * rows).sum())
        self.row_square_sum = decay * self.row_square_sum + float((weights * rows**2).sum())
        self.value_sum = decay * self.value_sum + float((weights * values).sum())
        self.product_sum = decay * self.product_sum + float((weights * rows * values).sum())


class GroundProjector(msgspec.Struct):
    """One calibrated camera's measurement model."""

    homography: list[float]
    image_size: tuple[int, int]
    height_model: HeightModel = msgspec.field(default_factory=HeightModel)
    bias: tuple[float, float] = (0.0, _FOOT_TO_CENTRE)  # added to positions, along PROJECTION_DTYPE's axes
    bias_weight: tuple[float, float] = (_BIAS_PRIOR_WEIGHT, _BIAS_PRIOR_WEIGHT)

    def project_samples(self, samples: Array, is_new: Array) -> Array:
        """Return a PROJECTION_DTYPE row for each sample. Those marked in `is_new` also train the height model."""
        image_width, image_height = self.image_size
        foot_x, foot_y, height, width = (
            samples[name].astype(float) for name in ("foot_x", "foot_y", "height", "width")
        )
        with np.errstate(all="ignore"):
            homography = np.reshape(self.homography, (3, 3))
            # The bottom of the image shows the ground, so the denominator becomes positive below the horizon.
            homography = homography / (homography[2] @ (image_width / 2, image_height, 1))
            denominators = homography[2, 0] * foot_x + homography[2, 1] * foot_y + homography[2, 2]
            is_bottom_cut = _is_at_border(foot_y, image_height, image_height)
            is_top_cut = _is_at_border(foot_y - height, 0, image_height)
            head_rows = (foot_y - height) / image_height
            log_ratios = np.log(height / denominators)
            is_example = is_new & np.isfinite(log_ratios) & ~is_bottom_cut & ~is_top_cut & (np.abs(head_rows) < 2)
            self.height_model.update(head_rows[is_example], log_ratios[is_example])
            ratios = np.exp(self.height_model.predict(head_rows) if self.height_model.weight else log_ratios)
            expected_height = np.where(is_top_cut, np.maximum(ratios * denominators, height), ratios * denominators)

            lever = np.maximum(1 - ratios * homography[2, 1], _MIN_HEAD_LEVER)
            shift_y, spread_y = _estimate_foot_shifts(height, expected_height, lever, is_bottom_cut, is_top_cut)
            side = 1.0 * _is_at_border(foot_x + width / 2, image_width, image_width)
            side -= _is_at_border(foot_x - width / 2, 0, image_width)
            shift_x = side * np.maximum(_BODY_WIDTH * expected_height - width, 0) / 2 * (width > 0)

            size = np.maximum(expected_height, height)
            pixel_variances = (
                _BOX_NOISE * (size * (1 + _SCORE_NOISE_GAIN * (1 - samples["score"].clip(0, 1))))[:, None]
            ) ** 2 + np.column_stack([shift_x, spread_y]) ** 2
            feet = np.column_stack([foot_x + shift_x, foot_y + shift_y])
            person_height = ratios * (feet @ homography[2, :2] + homography[2, 2])
            return self._project_feet(homography, feet, pixel_variances, person_height)

    def _project_feet(self, homography: Array, feet: Array, pixel_variances: Array, person_height: Array) -> Array:
        homogeneous = feet @ homography[:, :2].T + homography[:, 2]
        denominators = homogeneous[:, 2]
        positions = homogeneous[:, :2] / denominators[:, None]
        jacobians = (homography[:2, :2] - positions[:, :, None] * homography[2, :2]) / denominators[:, None, None]
        pixel_lengths = np.linalg.norm(jacobians, axis=1)
        scales = person_height * pixel_lengths[:, 0]  # the person laid on their side

        projections = np.zeros(len(feet), PROJECTION_DTYPE)
        projections["axes"] = jacobians / pixel_lengths[:, None] * (1, -1) * scales[:, None, None]
        projections["position"] = positions + projections["axes"] @ self.bias
        projections["covariance"] = (jacobians * pixel_variances[:, None]) @ jacobians.transpose(0, 2, 1)
        projections["covariance"] += np.eye(2) * (_GROUND_NOISE * scales[:, None, None]) ** 2
        # float64 must resolve a person's movement, and the squares of covariances must not overflow.
        is_valid = (denominators > 0) & (scales > 1e-30) & (np.abs(projections["position"]).sum(axis=1) < 1e12 * scales)
        is_valid &= (scales < 1e30) & (projections["covariance"].trace(axis1=1, axis2=2) < 1e4 * scales**2)
        projections["scale"] = np.where(is_valid, scales, np.nan)
        return projections

    def project_to_image(self, positions: Array) -> Array:
        """Return the foot points of (n, 2) ground positions. Those behind the camera land above its horizon."""
        first, second, third = np.reshape(self.homography, (3, 3))
        with np.errstate(all="ignore"):
            adjugate = np.array([np.cross(second, third), np.cross(third, first), np.cross(first, second)])
            homogeneous = positions @ adjugate[:2] + adjugate[2]
            return homogeneous[:, :2] / homogeneous[:, 2:]

    def update_bias(self, projections: Array, errors: Array, error_covariances: Array) -> None:
        """Learn a constant offset from (n, 2) `errors`: the other cameras' position minus this camera's."""
        information = invert_matrices(error_covariances)
        weighted_axes = information @ projections["axes"]
        weights = (projections["axes"] * weighted_axes).sum(axis=(0, 1))
        gradient = (errors[:, :, None] * weighted_axes).sum(axis=(0, 1))
        total_weights = np.minimum(self.bias_weight, _MAX_BIAS_WEIGHT) + weights
        # The other cameras correct their half of the same errors.
        right, away = np.clip(self.bias + gradient / total_weights / 2, -0.25, 0.35).tolist()
        self.bias = right, away
        self.bias_weight = float(total_weights[0]), float(total_weights[1])


def invert_matrices(matrices: Array) -> Array:
    """Invert (n, 2, 2) symmetric positive definite matrices. It is faster than `np.linalg.inv` at this size."""
    determinants = matrices[:, 0, 0] * matrices[:, 1, 1] - matrices[:, 0, 1] * matrices[:, 1, 0]
    return matrices[:, ::-1, ::-1] * ((1, -1), (-1, 1)) / determinants[:, None, None]


def _is_at_border(coordinates: Array, border: float, image_side: int) -> Array:
    """A box that extends well past the border is not cut off: its detector has estimated the hidden part."""
    return np.abs(coordinates - border) < _BORDER_FRACTION * image_side


def _estimate_foot_shifts(
    height: Array, expected_height: Array, lever: Array, is_bottom_cut: Array, is_top_cut: Array
) -> tuple[Array, Array]:
    """Return how far below its box each foot is, and the standard deviation of that, in pixels.

    A nearer person is taller in the image, so a foot that moves down by one pixel moves the head by `lever` pixels.
    For a camera at head height, the lever is 0 and the head says nothing about the foot.
    """
    shortfall = np.clip(expected_height - height, 0, 3 * height)
    cut_shift = np.where(is_top_cut, 0.15 * height, np.minimum(shortfall / lever, 3 * shortfall))
    cut_spread = np.where(is_top_cut, 0.2, np.minimum(_STATURE_SPREAD / lever, 0.2)) * expected_height
    # Inside the image, a short box is either a short person or one with hidden feet. The estimate covers both.
    hidden_shift = np.maximum(shortfall - _MAX_SHORTFALL * expected_height, 0) / np.maximum(lever, 1 / 3) / 2
    hidden_shift[is_top_cut] = 0
    return np.where(is_bottom_cut, cut_shift, hidden_shift), np.where(is_bottom_cut, cut_spread, hidden_shift)
