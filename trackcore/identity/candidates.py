"""Gating: the few trajectories that each measurement may join."""

import numpy as np
from scipy.spatial import cKDTree

from trackcore.arrays import Array
from trackcore.identity.trajectory import FILTER_DTYPE, MAX_CANDIDATE_COUNT, NONE, add_measurement, copy_filter, predict
from trackcore.identity.window import Window, advance_cursor, rewind_cursor
from trackcore.kernels.jit import kernel, noinline_kernel

_MAX_SQUARED_DISTANCE = 25.0  # Mahalanobis
_GATE_MARGIN = 0.1  # person heights of standard deviation, for a trajectory that holds wrong measurements so far


def find_candidates(window: Window) -> None:
    """Set each measurement's `candidates` to the nearest trajectories that pass the gate. It moves the cursor."""
    measurements = window.measurements
    trajectories = np.union1d(np.arange(len(window.priors)), measurements["trajectory"])
    estimates = np.zeros(len(trajectories), FILTER_DTYPE)
    slots, starts = np.unique(measurements["slot"], return_index=True)
    rewind_cursor(window)
    for slot, rows in zip(slots.tolist(), np.split(measurements, starts[1:]), strict=True):
        advance_cursor(window, slot + 1)
        _estimate_positions(window, trajectories, float(rows["time"].mean()), estimates)
        _, neighbours = cKDTree(estimates["mean"][:, :2]).query(rows["position"], MAX_CANDIDATE_COUNT)
        _apply_gate(rows, trajectories, estimates, neighbours)


@noinline_kernel
def _estimate_positions(window: Window, trajectories: Array, time: float, estimates: Array) -> None:
    config = window.config[0]
    for row, trajectory in enumerate(trajectories):
        estimate = estimates[row]
        copy_filter(estimate, window.filters[trajectory])
        if estimate.scale == 0:  # it starts later, so it is as uncertain as after an absence of that length
            add_measurement(estimate, window.measurements[window.heads[trajectory]], config)
            estimate.time = 2 * time - estimate.time
        predict(estimate, time, config)


@kernel
def _apply_gate(measurements: Array, trajectories: Array, estimates: Array, neighbours: Array) -> None:
    for index, measurement in enumerate(measurements):
        margin = (_GATE_MARGIN * measurement.scale) ** 2
        for rank in range(MAX_CANDIDATE_COUNT):
            measurement.candidates[rank] = NONE
            row = neighbours[index, rank]
            if row < len(trajectories):
                estimate = estimates[row]
                error_x = measurement.position[0] - estimate.mean[0]
                error_y = measurement.position[1] - estimate.mean[1]
                xx = measurement.covariance[0, 0] + estimate.covariance[0, 0] + margin
                xy = measurement.covariance[0, 1] + estimate.covariance[0, 1]
                yy = measurement.covariance[1, 1] + estimate.covariance[1, 1] + margin
                numerator = error_x * error_x * yy - 2 * error_x * error_y * xy + error_y * error_y * xx
                if numerator < _MAX_SQUARED_DISTANCE * (xx * yy - xy * xy):
                    measurement.candidates[rank] = trajectories[row]
