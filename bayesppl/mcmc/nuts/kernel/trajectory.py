"""The Hamiltonian transitions: multinomial NUTS, and HMC with a random integration time."""

import numpy as np

from bayesppl.mcmc.logdensity.kernels import compute_gradient, compute_logdensity
from bayesppl.mcmc.logdensity.program import FloatArray, LogDensityProgram
from bayesppl.mcmc.logdensity.vector_math import copy_vector
from bayesppl.mcmc.nuts.kernel.integrators import take_leapfrog_step
from bayesppl.mcmc.nuts.kernel.metrics import compute_kinetic_energy, whiten_gradient
from bayesppl.mcmc.nuts.kernel.termination import is_subtree_turning, is_turning
from bayesppl.mcmc.nuts.state import (
    CANDIDATE,
    CURRENT,
    ENERGY,
    ENERGY_ERROR,
    FIRST_MOMENTUM,
    FORCE,
    GRADIENT,
    LOGDENSITY,
    MOMENTUM,
    POSITION,
    PRECEDING_SUM,
    PREVIOUS_MOMENTUM,
    PROPOSED,
    STEP_SIZE,
    SUBTREE_SUM,
    TRAJECTORY_SUM,
    TREE_DEPTH,
    VELOCITY,
    ZEROS,
    ChainWorkspace,
    ModeParameters,
)

# Why a trajectory ended. COMPLETED is a U-turn or the maximum tree depth.
COMPLETED, DIVERGENT, HIT_BOUNDARY = range(3)
DIVERGENCE_THRESHOLD = 1000.0
# The relative half-width of the uniform distribution of integration times, which prevents periodic orbits.
INTEGRATION_TIME_JITTER = 0.15


def _store_evaluation(
    program: LogDensityProgram, workspace: ChainWorkspace, row: int, gradient: FloatArray, logdensity: float
) -> None:
    """Fill a row of `workspace.evaluations` from the last evaluation of the log density."""
    evaluation = workspace.evaluations[row]
    copy_vector(evaluation, gradient)
    outputs, evaluation[-1] = evaluation[len(gradient) :], logdensity
    for k in range(len(program.output_slots)):
        outputs[k] = workspace.density.slots[program.output_slots[k]]


def update_current_evaluation(program: LogDensityProgram, workspace: ChainWorkspace, position: FloatArray) -> None:
    """Recompute the cached gradient, outputs and log density at `position` if they are stale."""
    current = workspace.evaluations[CURRENT]
    if np.isnan(current[-1]):
        logdensity = compute_logdensity(program, workspace.density, position)
        compute_gradient(program, workspace.density, current[: program.continuous_size])
        _store_evaluation(program, workspace, CURRENT, current[: len(position)], logdensity)


def _start_trajectory(
    program: LogDensityProgram,
    workspace: ChainWorkspace,
    modes: ModeParameters,
    mode: int,
    rng: np.random.Generator,
    position: FloatArray,
    statistics: FloatArray,
) -> float:
    """Draw the momentum of the first trajectory end, store the statistics of `position`, and return its energy."""
    state, current = workspace.trajectory_ends[0], workspace.evaluations[CURRENT]
    update_current_evaluation(program, workspace, position)
    copy_vector(state[GRADIENT], current[: len(position)])
    copy_vector(state[POSITION], position)
    for k in range(program.continuous_size):
        state[MOMENTUM, k] = rng.standard_normal()
    whiten_gradient(modes, mode, state[GRADIENT], state[FORCE])
    energy = compute_kinetic_energy(state[MOMENTUM]) - current[-1]
    statistics[ENERGY], statistics[ENERGY_ERROR], statistics[LOGDENSITY] = energy, 0.0, current[-1]
    return energy


def run_hmc_transition(
    program: LogDensityProgram,
    workspace: ChainWorkspace,
    modes: ModeParameters,
    mode: int,
    rng: np.random.Generator,
    position: FloatArray,
    statistics: FloatArray,
) -> tuple[float, int, int]:
    """Like `run_nuts_transition`, but propose the end of a trajectory whose length is independent of `position`."""
    state = workspace.trajectory_ends[0]
    initial_energy = _start_trajectory(program, workspace, modes, mode, rng, position, statistics)
    duration = modes.integration_times[mode] * (1 + INTEGRATION_TIME_JITTER * (2 * rng.random() - 1))
    step_count = int(min(np.ceil(duration / modes.step_sizes[mode]), (1 << len(workspace.checkpoints)) - 2))
    step_size = min(duration / step_count, modes.step_sizes[mode])
    statistics[STEP_SIZE], statistics[TREE_DEPTH] = step_size, np.ceil(np.log2(step_count + 1))
    logdensity, energy_error = 0.0, 0.0
    for step in range(step_count):
        logdensity = take_leapfrog_step(program, workspace.density, modes, mode, step_size, state)
        if logdensity == -np.inf:
            return 0.0, HIT_BOUNDARY, step + 1
        energy_error = compute_kinetic_energy(state[MOMENTUM]) - logdensity - initial_energy
        if not energy_error < DIVERGENCE_THRESHOLD:
            return 0.0, DIVERGENT, step + 1
    acceptance_rate = np.exp(min(-energy_error, 0.0))
    if rng.random() < acceptance_rate:
        copy_vector(position, state[POSITION])
        _store_evaluation(program, workspace, CURRENT, state[GRADIENT], logdensity)
        statistics[ENERGY], statistics[ENERGY_ERROR] = initial_energy + energy_error, energy_error
        statistics[LOGDENSITY] = logdensity
    return acceptance_rate, COMPLETED, step_count


def run_nuts_transition(
    program: LogDensityProgram,
    workspace: ChainWorkspace,
    modes: ModeParameters,
    mode: int,
    max_step_size: float,
    rng: np.random.Generator,
    position: FloatArray,
    statistics: FloatArray,
) -> tuple[float, int, int]:
    """Update the continuous values of `position` in place, under the metric of `mode`.

    The tree is built iteratively, with biased progressive sampling. All of `statistics`, a row of `ChainTrace`, are
    stored except the acceptance rate.

    Returns:
        The mean acceptance probability, the reason for termination, and the number of integration steps.
    """
    ends, checkpoints, vectors = workspace.trajectory_ends, workspace.checkpoints, workspace.vectors
    trajectory_sum, subtree_sum = vectors[TRAJECTORY_SUM], vectors[SUBTREE_SUM]
    zeros, candidate = vectors[ZEROS], vectors[CANDIDATE]
    current, proposed = workspace.evaluations[CURRENT], workspace.evaluations[PROPOSED]

    statistics[STEP_SIZE] = step_size = max_step_size * (0.7 + 0.3 * rng.random())
    initial_energy = _start_trajectory(program, workspace, modes, mode, rng, position, statistics)
    copy_vector(trajectory_sum, ends[0, MOMENTUM])
    for row in range(VELOCITY):
        copy_vector(ends[1, row], ends[0, row])

    trajectory_log_weight, candidate_log_weight, acceptance_sum, step_count = 0.0, 0.0, 0.0, 0
    for depth in range(len(checkpoints)):
        statistics[TREE_DEPTH] = depth + 1
        direction = 1 if rng.random() < 0.5 else 0
        state, signed_step_size = ends[direction], step_size if direction else -step_size
        momentum, subtree_log_weight, stack_size = state[MOMENTUM], -np.inf, 0
        subtree_sum[:] = 0.0
        for leaf in range(1 << depth):
            if leaf % 2 == 0:
                copy_vector(checkpoints[stack_size, PREVIOUS_MOMENTUM], momentum)
            logdensity = take_leapfrog_step(program, workspace.density, modes, mode, signed_step_size, state)
            log_weight = initial_energy - (compute_kinetic_energy(momentum) - logdensity)
            if logdensity == -np.inf:  # Not a divergence: a smaller step size would also leave the support.
                return acceptance_sum / max(step_count, 1), HIT_BOUNDARY, step_count + 1
            step_count += 1
            if not log_weight > -DIVERGENCE_THRESHOLD:
                return acceptance_sum / step_count, DIVERGENT, step_count
            acceptance_sum += np.exp(min(log_weight, 0.0))
            subtree_log_weight = np.logaddexp(subtree_log_weight, log_weight)
            if rng.random() < np.exp(log_weight - subtree_log_weight):
                copy_vector(candidate, state[POSITION])
                _store_evaluation(program, workspace, PROPOSED, state[GRADIENT], logdensity)
                candidate_log_weight = log_weight
            if leaf % 2 == 0:  # Subtrees start at even leaves.
                copy_vector(checkpoints[stack_size, PRECEDING_SUM], subtree_sum)
                copy_vector(checkpoints[stack_size, FIRST_MOMENTUM], momentum)
                stack_size += 1
            for k in range(len(subtree_sum)):
                subtree_sum[k] += momentum[k]
            # One subtree ends here for each trailing 1 in the binary representation of `leaf`.
            leaf_bits = leaf
            while leaf_bits % 2:
                if is_subtree_turning(checkpoints, stack_size, leaf_bits != leaf, subtree_sum, zeros, momentum):
                    return acceptance_sum / step_count, COMPLETED, step_count
                leaf_bits //= 2
                stack_size -= leaf_bits % 2

        if rng.random() < np.exp(subtree_log_weight - trajectory_log_weight):
            copy_vector(position, candidate)
            copy_vector(current, proposed)
            statistics[ENERGY], statistics[ENERGY_ERROR] = initial_energy - candidate_log_weight, -candidate_log_weight
            statistics[LOGDENSITY] = current[-1]
        trajectory_log_weight = np.logaddexp(trajectory_log_weight, subtree_log_weight)
        # Test the merged trajectory, and each half together with the adjacent leaf of the other.
        opposite_end = ends[1 - direction, MOMENTUM]
        subtree_first, previous_end = checkpoints[0, FIRST_MOMENTUM], checkpoints[0, PREVIOUS_MOMENTUM]
        if (
            is_turning(trajectory_sum, zeros, subtree_sum, opposite_end, momentum)
            or is_turning(trajectory_sum, zeros, subtree_first, opposite_end, subtree_first)
            or is_turning(subtree_sum, zeros, previous_end, previous_end, momentum)
        ):
            break
        for k in range(len(subtree_sum)):
            trajectory_sum[k] += subtree_sum[k]
    return acceptance_sum / step_count, COMPLETED, step_count


HELPERS = (_store_evaluation, update_current_evaluation, _start_trajectory, run_hmc_transition, run_nuts_transition)
