"""A leapfrog (velocity Verlet) integrator whose coefficients make it exact for a standard normal distribution.

A kick of tan(h / 2), a drift of sin(h) and a second kick compose the rotation of phase space by the angle h. The step
is reversible and preserves volume for any density, and its energy error comes only from the difference between the
whitened posterior and a standard normal one. So the step size need not shrink as the dimension grows.
"""

import numpy as np

from bayesppl.mcmc.logdensity.kernels import compute_gradient, compute_logdensity
from bayesppl.mcmc.logdensity.program import DensityWorkspace, FloatArray, LogDensityProgram
from bayesppl.mcmc.nuts.kernel.metrics import apply_low_rank_scaling, whiten_gradient
from bayesppl.mcmc.nuts.state import FORCE, GRADIENT, MOMENTUM, POSITION, VELOCITY, ModeParameters

# The angle of one step is less than a quarter period.
MAX_STEP_SIZE = 1.4


def take_leapfrog_step(
    program: LogDensityProgram,
    workspace: DensityWorkspace,
    modes: ModeParameters,
    mode: int,
    step_size: float,
    state: FloatArray,
) -> float:
    """Advance the integrator `state`, shape (5, position), in place under the metric of `mode`.

    Returns:
        The log density at the new position. If it is -inf, the momentum and the gradient are invalid.
    """
    size, inverse_mass_sqrt, velocity = program.continuous_size, modes.inverse_mass_sqrt[mode], state[VELOCITY]
    kick, drift = np.tan(0.5 * step_size), np.sin(step_size)
    for k in range(size):
        state[MOMENTUM, k] += kick * state[FORCE, k]
        velocity[k] = state[MOMENTUM, k]
    apply_low_rank_scaling(modes, mode, velocity, False)
    for k in range(size):
        state[POSITION, k] += drift * inverse_mass_sqrt[k] * velocity[k]
    logdensity = compute_logdensity(program, workspace, state[POSITION])
    if logdensity > -np.inf:
        compute_gradient(program, workspace, state[GRADIENT, :size])
        whiten_gradient(modes, mode, state[GRADIENT], state[FORCE])
        for k in range(size):
            state[MOMENTUM, k] += kick * state[FORCE, k]
    return logdensity


HELPERS = (take_leapfrog_step,)
