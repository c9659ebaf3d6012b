"""The sampling loop: mode selection, the Hamiltonian transition, Metropolis moves, and step size adaptation."""

import numpy as np

from bayesppl.mcmc.logdensity import kernels
from bayesppl.mcmc.logdensity.elimination import sample_discrete_states
from bayesppl.mcmc.logdensity.kernels import compute_logdensity
from bayesppl.mcmc.logdensity.program import FloatArray, LogDensityProgram
from bayesppl.mcmc.logdensity.vector_math import copy_vector
from bayesppl.mcmc.nuts.kernel import integrators, metrics, metropolis, termination, trajectory
from bayesppl.mcmc.nuts.kernel.integrators import MAX_STEP_SIZE
from bayesppl.mcmc.nuts.kernel.metropolis import (
    compute_log_responsibilities,
    propose_grid_jump,
    propose_mode_jump,
    reflect_values,
    update_counts,
    update_coupled_counts,
)
from bayesppl.mcmc.nuts.kernel.trajectory import (
    DIVERGENT,
    HIT_BOUNDARY,
    run_hmc_transition,
    run_nuts_transition,
    update_current_evaluation,
)
from bayesppl.mcmc.nuts.state import (
    ACCEPTANCE_RATE,
    CURRENT,
    SAVED_POSITION,
    WHITENED,
    ChainSettings,
    ChainTrace,
    ChainWorkspace,
    ModeParameters,
)

# In every mode, some transitions are NUTS with a reduced step size. They reach tails that are longer, or of higher
# curvature, than those that warmup saw.
SMALL_STEP_PROBABILITY, SMALL_STEP_FACTOR = 1 / 16, 0.5


def _is_evaluated_at(workspace: ChainWorkspace, position: FloatArray) -> bool:
    """Return whether the last evaluation of the log density was at `position`."""
    is_equal = True
    for k in range(len(position)):
        is_equal &= workspace.density.slots[k] == position[k]
    return is_equal


def fill_trace(
    program: LogDensityProgram,
    workspace: ChainWorkspace,
    modes: ModeParameters,
    settings: ChainSettings,
    rng: np.random.Generator,
    position: FloatArray,
    trace: ChainTrace,
) -> int:
    """Fill `trace` with the chain that continues from `position`, which is updated in place. Return the draw count.

    During warmup, `modes.step_sizes` is adapted in place by Robbins-Monro stochastic approximation.
    """
    whitened, saved_position = workspace.vectors[WHITENED], workspace.vectors[SAVED_POSITION]
    current, log_responsibilities = workspace.evaluations[CURRENT], workspace.log_responsibilities
    mode_count, has_counts = len(log_responsibilities), len(position) > program.continuous_size
    is_warmup = settings.target_acceptance_rate > 0
    current[-1], step_count = np.nan, 0
    for iteration in range(len(trace.positions) * settings.thinning):
        draw, mode, initial_log_responsibility = iteration // settings.thinning, 0, 0.0
        if settings.stop_flag[0] or step_count > settings.max_step_count:
            return draw
        if mode_count > 1:
            compute_log_responsibilities(modes, position, whitened, log_responsibilities)
            remaining_mass = rng.random() - np.exp(log_responsibilities[0])
            while remaining_mass > 0 and mode < mode_count - 1:
                mode += 1
                remaining_mass -= np.exp(log_responsibilities[mode])
            initial_log_responsibility = log_responsibilities[mode]
            copy_vector(saved_position, position)
        if program.continuous_size:
            statistics = trace.statistics[draw]
            uses_small_step = rng.random() < SMALL_STEP_PROBABILITY
            if modes.integration_times[mode] and not uses_small_step:
                result = run_hmc_transition(program, workspace, modes, mode, rng, position, statistics)
            else:
                step_size = modes.step_sizes[mode] * (SMALL_STEP_FACTOR if uses_small_step else 1.0)
                result = run_nuts_transition(program, workspace, modes, mode, step_size, rng, position, statistics)
            acceptance_rate, termination_reason, trace.num_integration_steps[draw] = result
            statistics[ACCEPTANCE_RATE] = acceptance_rate
            step_count += trace.num_integration_steps[draw]
            trace.is_divergent[draw] |= termination_reason == DIVERGENT
            if is_warmup:
                acceptance_error = acceptance_rate - settings.target_acceptance_rate
                step_size = modes.step_sizes[mode] * np.exp(2 * acceptance_error / np.sqrt(draw + 1.0))
                trace.step_sizes[draw] = modes.step_sizes[mode] = min(step_size, MAX_STEP_SIZE)
                trace.hit_boundary[draw] = termination_reason == HIT_BOUNDARY
        if mode_count > 1:
            # NUTS is reversible for the posterior, so as a proposal for the joint distribution of position and mode
            # its acceptance probability is the ratio of the responsibilities.
            compute_log_responsibilities(modes, position, whitened, log_responsibilities)
            if not rng.random() < np.exp(log_responsibilities[mode] - initial_log_responsibility):
                copy_vector(position, saved_position)
            target_mode = int(rng.random() * mode_count)
            if target_mode != mode:
                propose_mode_jump(program, workspace, modes, mode, target_mode, rng, position)
        if len(program.moves.grid_cdf):
            propose_grid_jump(program, workspace, rng, position)
        evaluation_count = update_counts(program, workspace, modes, rng, position) if has_counts else 0
        if len(program.moves.entries):
            evaluation_count += update_coupled_counts(program, workspace, modes, rng, position)
        if is_warmup:  # Warmup budgets count log density evaluations, and one without a gradient is about half.
            trace.num_integration_steps[draw] += evaluation_count // 2
        if len(program.moves.reflected_indices):
            reflect_values(program, workspace.density, rng, position)
        if mode_count > 1 or has_counts or len(program.moves.reflected_indices) or len(program.moves.grid_cdf):
            current[-1] = np.nan
        copy_vector(trace.positions[draw], position)
        if is_warmup:
            update_current_evaluation(program, workspace, position)
            trace.mode_indices[draw], trace.logdensities[draw] = mode, current[-1]
            copy_vector(trace.gradients[draw], current[: program.continuous_size])
        elif (iteration + 1) % settings.thinning == 0:
            if len(program.output_slots):
                update_current_evaluation(program, workspace, position)
                copy_vector(trace.outputs[draw], current[len(position) : -1])
            if len(program.elimination_steps):
                if not (draw and _is_evaluated_at(workspace, position)):
                    compute_logdensity(program, workspace.density, position)
                sample_discrete_states(program, workspace.density, rng, trace.discrete_states[draw])
    return len(trace.positions)


HELPERS = tuple(
    helper
    for module in (kernels, metrics, integrators, termination, trajectory, metropolis)
    for helper in module.HELPERS
) + (_is_evaluated_at,)
