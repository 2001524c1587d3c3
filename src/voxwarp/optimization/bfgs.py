"""BFGS with a trust radius, from gradients alone."""

from collections.abc import Callable

import numpy as np

from voxwarp.kernels.backend import FloatArray

_MAX_ITERATIONS = 40
_MIN_ITERATIONS = 3
_FIRST_STEP_LENGTH = 0.3
_TRUST_RADIUS_DECAY = 0.6
_MIN_CURVATURE_COSINE = 1e-3


def minimize_bfgs(
    compute_gradient: Callable[[FloatArray], FloatArray], parameter_count: int, tolerance: float
) -> FloatArray:
    """Return a local minimum near zero. A step is at most 1 long, and one shorter than `tolerance` ends the search.

    There is no line search, because the loss jumps as voxels enter the overlap of the images. SciPy's minimisers
    all need the loss.
    """
    identity = np.eye(parameter_count)
    parameters = np.zeros(parameter_count)
    trust_radius = 1.0
    gradient = compute_gradient(parameters)
    if not gradient.any():
        return parameters
    inverse_hessian = identity * _FIRST_STEP_LENGTH / np.linalg.norm(gradient)
    for iteration in range(_MAX_ITERATIONS):
        step = -inverse_hessian @ gradient
        step_length = float(np.linalg.norm(step))
        if min(step_length, trust_radius) < tolerance and iteration >= _MIN_ITERATIONS:
            break
        step *= min(1, trust_radius / max(step_length, 1e-12))
        parameters = parameters + step
        gradient_change = compute_gradient(parameters) - gradient
        curvature = gradient_change @ step
        if curvature > 2 * -(gradient @ step):  # By the quadratic model, the step has raised the loss.
            trust_radius = _TRUST_RADIUS_DECAY * min(step_length, trust_radius)
        gradient = gradient + gradient_change
        if curvature > _MIN_CURVATURE_COSINE * np.linalg.norm(gradient_change) * np.linalg.norm(step):
            if iteration == 0:
                inverse_hessian = identity * (step @ step) / curvature
            projection = identity - np.outer(step, gradient_change) / curvature
            inverse_hessian = projection @ inverse_hessian @ projection.T + np.outer(step, step) / curvature
        elif step_length < trust_radius:
            inverse_hessian *= 2
    return parameters
