"""Estimation of the pseudo-observations of partially non-centered variables, from preliminary draws."""

from typing import TYPE_CHECKING

import numpy as np

from bayesppl.mcmc.logdensity.density import MarginalDensity
from bayesppl.mcmc.logdensity.kernels import evaluate_logdensity
from bayesppl.mcmc.logdensity.program import FloatArray, allocate_density_workspace
from bayesppl.mcmc.nuts.state import ChainTrace

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

# In posterior standard deviations: the step of the finite differences, and the step that probes for hard constraints.
CURVATURE_STEP, CONSTRAINT_STEP = 0.05, 0.5
MIN_CONSTRAINT_VIOLATIONS = 2
# The estimates have converged if the log precisions change by less than this, and the means by less than one
# standard deviation, on average.
MAX_LOG_PRECISION_CHANGE = 0.7


def fit_pseudo_observations(
    density: MarginalDensity, trace: ChainTrace, rng: np.random.Generator
) -> tuple[MarginalDensity, bool]:
    """Match each element's mean gradient and curvature of the log likelihood over `trace`.

    Returns:
        The density with the new pseudo-observations, and whether they are close to the previous ones.
    """
    draws = density.constrain_draws(trace.positions, trace.discrete_states)
    workspace, has_converged = allocate_density_workspace(density.program), True
    new_inputs: dict[TensorVariable, FloatArray] = {}

    def compute_gradients(slots: slice, perturbations: FloatArray) -> FloatArray:
        """Return the log likelihood's gradients, with axes (draw, element), and NaN outside the support."""
        gradients, buffer = np.full(perturbations.shape, np.nan), np.zeros(slots.stop)
        for draw, position in enumerate(trace.positions):
            workspace.slots[slots] = perturbations[draw]
            if evaluate_logdensity(density.program, workspace, position, buffer) > -np.inf:
                gradients[draw] = buffer[slots]
        workspace.slots[slots] = 0
        return gradients

    for whitening in density.whitenings.values():
        inputs, values = whitening.inputs, draws[whitening.latent].reshape(len(trace.positions), -1)
        slots, std = density.input_slices[inputs.perturbation], values.std(axis=0)
        steps = np.asarray(std * rng.choice([-1.0, 1.0], values.shape), dtype=np.float64)
        gradients, perturbed, probed = (
            compute_gradients(slots, size * steps) for size in (0.0, CURVATURE_STEP, CONSTRAINT_STEP)
        )
        precision = np.maximum(_average_finite((gradients - perturbed) / (CURVATURE_STEP * steps)), 0)
        if np.isnan(probed).all(axis=1).sum() >= MIN_CONSTRAINT_VIOLATIONS:  # No gradient reflects a hard constraint.
            precision = np.maximum(precision, 1 / std**2)
        mean = values.mean(axis=0) + _average_finite(gradients) / precision
        is_usable = np.isfinite(precision * mean**2) & (precision * std**2 > 1e-9)
        precision, mean = np.where(is_usable, [precision, mean], 0)
        new_inputs |= {inputs.root_precision: np.sqrt(precision), inputs.mean: mean}

        old_precision, old_mean = density.get_input(inputs.root_precision) ** 2, density.get_input(inputs.mean)
        floor = 0.1 / std**2  # A smaller precision has little effect.
        precision_change = np.abs(np.log((precision + floor) / (old_precision + floor)))
        mean_change = np.abs(mean - old_mean) * np.sqrt(np.minimum(precision, old_precision))
        has_converged &= bool(precision_change.mean() < MAX_LOG_PRECISION_CHANGE and mean_change.mean() < 1)
    return density.replace_inputs(new_inputs), has_converged


def _average_finite(samples: FloatArray) -> FloatArray:
    is_finite = np.isfinite(samples)
    return np.where(is_finite, samples, 0).sum(axis=0) / np.maximum(is_finite.sum(axis=0), 1)
