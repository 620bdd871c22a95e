"""L2's batched motion costs, against the Kalman filter's prediction and NumPy's linear algebra."""

import numpy as np
import pytest

from trackcore.kernels.kalman import predict_state
from trackcore.kernels.records import to_records
from trackcore.l2.config import LinkerConfig
from trackcore.l2.motion_costs import compute_motion_costs, create_candidate_batch
from trackcore.l2.state import TRACKLET_DTYPE

MODEL = to_records([LinkerConfig()])[0]["motion_model"]
NOISE_SCALE = 1.5
DOF = 4.0


def make_tracklets(count):
    random = np.random.default_rng(count)
    tracklets = np.zeros(count, TRACKLET_DTYPE)
    tracklets["start_time"] = 3
    tracklets["end_time"] = random.uniform(2, 2.9, count)
    for states in (tracklets["forward_state"], tracklets["backward_state"]):
        states["position"] = random.normal((500, 300, 40, 120), (30, 10, 4, 8), (count, 4))
        states["velocity"] = random.normal(0, 10, (count, 4))
        states["position_variance"] = random.uniform(10, 20, (count, 4))
        states["cross_covariance"] = random.uniform(-5, 5, (count, 4))
        states["velocity_variance"] = random.uniform(50, 100, (count, 4))
    return tracklets


def compute_expected_cost(earlier, later):
    forward = earlier.copy()["forward_state"]
    backward = later["backward_state"]
    predict_state(forward, later["start_time"] - earlier["end_time"], MODEL, NOISE_SCALE)
    height = (forward["position"][3] + backward["position"][3]) / 2
    cost = 0.0
    for axis in range(4):
        error = np.zeros(2)
        covariance = np.zeros((2, 2))
        for state, time_direction in ((forward, 1), (backward, -1)):
            error += (time_direction * state["position"][axis], state["velocity"][axis])
            cross = time_direction * state["cross_covariance"][axis]
            covariance += ((state["position_variance"][axis], cross), (cross, state["velocity_variance"][axis]))
        reference_area = 0.1 * MODEL["initial_velocity_std"][axis] * height**2
        cost += (DOF + 2) / 2 * np.log1p(error @ np.linalg.solve(covariance, error) / DOF)
        cost += np.log(np.linalg.det(covariance) / reference_area**2) / 2
    return cost


@pytest.mark.parametrize("count", [1, 4, 7, 50])
@pytest.mark.parametrize("kept_quantile", [0.3, 1])
def test_motion_costs_with_max_cost_keep_exactly_the_cheaper_candidates(count, kept_quantile):
    tracklets = make_tracklets(count)
    expected_costs = np.array([compute_expected_cost(earlier, tracklets[0]) for earlier in tracklets])
    max_cost = np.quantile(expected_costs, kept_quantile) + 1e-6
    batch = create_candidate_batch(count)
    batch.tracklet_indices[:count] = range(count)

    kept_count = compute_motion_costs(batch, count, tracklets, tracklets[0], MODEL, NOISE_SCALE, DOF, max_cost)

    kept_indices = batch.tracklet_indices[:kept_count]
    np.testing.assert_allclose(batch.motion_costs[:kept_count], expected_costs[kept_indices])
    assert kept_indices.tolist() == np.flatnonzero(expected_costs < max_cost).tolist()
