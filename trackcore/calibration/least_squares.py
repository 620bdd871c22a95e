"""Robust non-linear least squares over several cameras.

Each residual block depends on one or two cameras, so the normal equations are assembled block by block, and an
iteration's cost is linear in the number of blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trackcore.arrays import Array

_DIFFERENCE_STEP = 1e-6
_MIN_RELATIVE_GAIN = 1e-3
_OUTLIER_RESIDUAL = 30.0  # replaces a residual that is undefined, in standard deviations


@dataclass(frozen=True)
class ResidualBlock:
    """`function` maps the parameter vectors of `camera_indices` to (n, d) residuals in standard deviations."""

    camera_indices: tuple[int, ...]
    function: Callable[[Array], Array]
    cauchy_scale: float  # the residual norm at which a row has half its weight
    weight: float = 1.0

    def compute_cost(self, parameters: Array) -> float:
        residuals = self.function(parameters[list(self.camera_indices)])
        squared_norms = np.fmin(np.square(residuals).sum(axis=1), (_OUTLIER_RESIDUAL * self.cauchy_scale) ** 2)
        return float(self.weight * self.cauchy_scale**2 * np.log1p(squared_norms / self.cauchy_scale**2).sum())

    def linearize(self, parameters: Array) -> tuple[Array, Array]:
        """The Gauss-Newton Hessian and the gradient, by forward differences."""
        selected = parameters[list(self.camera_indices)]
        residuals = self.function(selected)
        steps = _DIFFERENCE_STEP * np.eye(selected.size).reshape(-1, *selected.shape)
        jacobian = (np.stack([self.function(selected + step) for step in steps]) - residuals) / _DIFFERENCE_STEP
        is_defined = np.isfinite(jacobian).all(axis=(0, 2))
        residuals = residuals[is_defined]
        weights = np.sqrt(self.weight / (1 + np.square(residuals).sum(axis=1, keepdims=True) / self.cauchy_scale**2))
        jacobian = (jacobian[:, is_defined] * weights).reshape(selected.size, -1)
        return jacobian @ jacobian.T, jacobian @ (residuals * weights).ravel()


def compute_total_cost(parameters: Array, blocks: list[ResidualBlock]) -> float:
    return sum(block.compute_cost(parameters) for block in blocks)


def minimize_cost(parameters: Array, blocks: list[ResidualBlock], max_iterations: int) -> Array:
    """Levenberg-Marquardt from the (camera count, parameter count) `parameters`. Returns the improved parameters.

    The damping also fixes the gauge: a direction that no residual depends on does not move.
    """
    flat_indices = np.arange(parameters.size).reshape(parameters.shape)
    cost = compute_total_cost(parameters, blocks)
    for _ in range(max_iterations):
        hessian = np.zeros((parameters.size, parameters.size))
        gradient = np.zeros(parameters.size)
        for block in blocks:
            indices = flat_indices[list(block.camera_indices)].ravel()
            block_hessian, block_gradient = block.linearize(parameters)
            hessian[np.ix_(indices, indices)] += block_hessian
            gradient[indices] += block_gradient
        previous_cost = cost
        for damping in (1e-6, 1e-4, 1e-2, 1.0, 100.0):
            step = np.linalg.solve(hessian + np.diag(damping * np.diag(hessian) + 1e-2), -gradient)
            candidate = parameters + (step / max(1.0, np.abs(step).max())).reshape(parameters.shape)
            candidate_cost = compute_total_cost(candidate, blocks)
            if candidate_cost < cost:
                parameters, cost = candidate, candidate_cost
                break
        if previous_cost - cost <= _MIN_RELATIVE_GAIN * cost:
            break
    return parameters
