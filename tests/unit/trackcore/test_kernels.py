"""The solver, the Kalman filter and the geometry, against independent implementations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from trackcore.kernels import kalman
from trackcore.kernels.assignment import EDGE_DTYPE, solve_assignment
from trackcore.kernels.geometry import compute_height_iou, compute_iou, cxcywh_to_xyxy, xyxy_to_cxcywh
from trackcore.kernels.records import to_records
from trackcore.kernels.spatial_grid import create_grid_buffers, fill_grid, query_grid
from trackcore.l1.configs import TRACKER_CONFIGS

seeds = st.integers(0, 2**32 - 1)
integer_boxes = st.builds(
    lambda left, top, width, height: (float(left), float(top), float(left + width), float(top + height)),
    st.integers(0, 20),
    st.integers(0, 20),
    st.integers(1, 20),
    st.integers(1, 20),
)


@given(seeds, st.integers(0, 40), st.integers(0, 40), st.floats(0, 1), st.booleans())
def test_solver_total_affinity_equals_scipy(seed, row_count, column_count, density, has_ties):
    random = np.random.default_rng(seed)
    shape = (row_count, column_count)
    affinities = random.integers(1, 4, shape) / 4 if has_ties else random.random(shape)
    affinities[random.random(shape) >= density] = 0
    edges = np.array([(row, column, affinities[row, column]) for row, column in np.argwhere(affinities)], EDGE_DTYPE)
    matches = solve_assignment(edges, row_count, column_count)
    matched_rows = np.flatnonzero(matches >= 0)
    assert len(set(matches[matched_rows])) == len(matched_rows)
    expected_total = affinities[linear_sum_assignment(-affinities)].sum()
    assert affinities[matched_rows, matches[matched_rows]].sum() == pytest.approx(expected_total)


def predict_with_matrices(mean, covariance, seconds, model):
    decay = np.diag(1 / (1 + model["velocity_damping"] * seconds))
    step = seconds * decay
    position_noise = np.diag(model["position_noise_std"] * mean[3]) ** 2 * seconds
    velocity_noise = np.diag(model["velocity_noise_std"] * mean[3]) ** 2 * seconds
    velocity_noise += np.diag(model["relative_velocity_noise_std"] * mean[4:]) ** 2 * seconds
    cross_noise = decay @ step @ velocity_noise / 2
    transition = np.block([[np.eye(4), step], [np.zeros((4, 4)), decay]])
    process_noise = np.block([
        [position_noise + step @ step @ velocity_noise / 3, cross_noise],
        [cross_noise, decay @ decay @ velocity_noise],
    ])  # fmt: skip
    return transition @ mean, transition @ covariance @ transition.T + process_noise


@given(seeds, st.sampled_from(list(TRACKER_CONFIGS)))
def test_kalman_filter_equals_matrix_implementation(seed, name):
    random = np.random.default_rng(seed)
    model = to_records([TRACKER_CONFIGS[name].motion_model])[0]
    state = np.zeros(1, kalman.KALMAN_STATE_DTYPE)[0]
    measurement = np.array([300.0, 200, 60, 150])
    kalman.initiate_state(state, measurement, model, 2.0)
    projection = np.eye(4, 8)
    mean = np.r_[measurement, np.zeros(4)]
    covariance = np.diag(np.r_[2 * model["measurement_std"], model["initial_velocity_std"]] * measurement[3]) ** 2
    for _ in range(20):
        seconds = random.uniform(0.01, 0.3)
        mean, covariance = predict_with_matrices(mean, covariance, seconds, model)
        kalman.predict_state(state, seconds, model, 1.0)

        noise_scale = random.uniform(0.5, 3)
        measurement += random.normal(0, 2, 4)
        innovation = measurement - projection @ mean
        measurement_noise = np.diag(model["measurement_std"] * mean[3] * noise_scale) ** 2
        precision = np.linalg.inv(projection @ covariance @ projection.T + measurement_noise)
        mahalanobis = kalman.compute_squared_mahalanobis(state, measurement, model, noise_scale)
        assert mahalanobis == pytest.approx(innovation @ precision @ innovation)

        gain = covariance @ projection.T @ precision
        mean = mean + gain @ innovation
        covariance = (np.eye(8) - gain @ projection) @ covariance
        kalman.update_state(state, measurement, model, noise_scale)
        assert np.r_[state["position"], state["velocity"]] == pytest.approx(mean)
        assert np.r_[state["position_variance"], state["velocity_variance"]] == pytest.approx(np.diag(covariance))
        assert state["cross_covariance"] == pytest.approx(np.diag(covariance, 4))


def rasterize_box(box):
    left, top, right, bottom = map(int, box)
    image = np.zeros((40, 40), bool)
    image[top:bottom, left:right] = True
    return image


def compute_pixel_iou(first, second):
    return (first & second).sum() / (first | second).sum()


@given(integer_boxes, integer_boxes)
def test_iou_equals_pixel_count(first_box, second_box):
    first = rasterize_box(first_box)
    second = rasterize_box(second_box)
    assert compute_iou(first_box, second_box) == pytest.approx(compute_pixel_iou(first, second))
    assert compute_height_iou(first_box, second_box) == pytest.approx(compute_pixel_iou(first.any(1), second.any(1)))


@given(integer_boxes)
def test_box_conversion_round_trips(box):
    assert cxcywh_to_xyxy(xyxy_to_cxcywh(box)) == box


@given(seeds, st.integers(0, 200))
def test_grid_query_finds_exactly_the_overlapping_boxes(seed, box_count):
    random = np.random.default_rng(seed)
    corners = random.uniform(-500, 2000, (box_count + 1, 2))
    boxes = np.hstack([corners, corners + random.lognormal(4, 1, corners.shape)]).astype(np.float32)
    buffers = create_grid_buffers(box_count)
    grid = fill_grid(boxes, np.arange(box_count, dtype=np.int32), buffers)
    query_box = tuple(boxes[-1].tolist())
    candidates = np.empty(box_count, np.int32)
    candidate_count = query_grid(grid, buffers, query_box, candidates)
    expected = {index for index in range(box_count) if compute_iou(query_box, tuple(boxes[index].tolist())) > 0}
    assert sorted(candidates[:candidate_count]) == sorted(expected)
