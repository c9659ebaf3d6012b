"""The Metropolis moves that complement NUTS: jumps between modes or grid cells, steps of counts, and reflections."""

import numpy as np

from bayesppl.mcmc.logdensity.kernels import compute_logdensity
from bayesppl.mcmc.logdensity.program import DensityWorkspace, FloatArray, LogDensityProgram, MetropolisMoves
from bayesppl.mcmc.logdensity.vector_math import compute_dot_product, copy_vector
from bayesppl.mcmc.nuts.kernel.metrics import apply_low_rank_scaling, whiten_position
from bayesppl.mcmc.nuts.state import CANDIDATE, SAVED_POSITION, WHITENED, ChainWorkspace, ModeParameters

PROPOSALS_PER_COUNT, PROPOSALS_PER_SEPARABLE_COUNT = 2, 4
# Each proposal evaluates the whole model, so a transition reflects at most this many values.
MAX_REFLECTIONS = 16


def compute_log_responsibilities(
    modes: ModeParameters, position: FloatArray, whitened: FloatArray, log_responsibilities: FloatArray
) -> None:
    """Fill in log P(mode | position) under a Student's t approximation of each mode. `whitened` is overwritten."""
    degrees_of_freedom, log_normalizer = 5.0 + len(position), -np.inf
    for mode in range(len(log_responsibilities)):
        whiten_position(modes, mode, position, whitened)
        log_kernel = np.log1p(compute_dot_product(whitened, whitened) / degrees_of_freedom)
        log_responsibilities[mode] = (
            modes.mean_logdensities[mode] - (degrees_of_freedom + len(whitened)) / 2 * log_kernel
        )
        log_normalizer = np.logaddexp(log_normalizer, log_responsibilities[mode])
    for mode in range(len(log_responsibilities)):
        log_responsibilities[mode] -= log_normalizer


def propose_mode_jump(
    program: LogDensityProgram,
    workspace: ChainWorkspace,
    modes: ModeParameters,
    source_mode: int,
    target_mode: int,
    rng: np.random.Generator,
    position: FloatArray,
) -> None:
    """Propose the point whose whitened coordinates in `target_mode` equal those of `position` in `source_mode`."""
    whitened, proposal = workspace.vectors[WHITENED], workspace.vectors[SAVED_POSITION]
    log_responsibilities = workspace.log_responsibilities
    compute_log_responsibilities(modes, position, whitened, log_responsibilities)
    current_log_weight = compute_logdensity(program, workspace.density, position) + log_responsibilities[source_mode]
    current_log_weight += modes.log_determinants[source_mode]

    whiten_position(modes, source_mode, position, whitened)
    apply_low_rank_scaling(modes, target_mode, whitened, False)
    for k in range(len(position)):
        if k < program.continuous_size:
            offset = modes.inverse_mass_sqrt[target_mode, k] * whitened[k]
        else:
            offset = position[k] - modes.centers[source_mode, k]
        proposal[k] = modes.centers[target_mode, k] + offset

    compute_log_responsibilities(modes, proposal, whitened, log_responsibilities)
    proposed_log_weight = compute_logdensity(program, workspace.density, proposal) + log_responsibilities[target_mode]
    proposed_log_weight += modes.log_determinants[target_mode]
    if rng.random() < np.exp(proposed_log_weight - current_log_weight):
        copy_vector(position, proposal)


def _compute_grid_log_weight(cdf: FloatArray, axis_size: int, position: FloatArray) -> float:
    """Return the log density with which `propose_grid_jump` proposes `position`, up to a constant."""
    cell, log_weight = 0, 0.0
    for value in position:
        cell = cell * axis_size + min(int(axis_size / (1 + np.exp(-value))), axis_size - 1)
        log_weight -= np.logaddexp(0.0, value) + np.logaddexp(0.0, -value)
    return log_weight + np.log(cdf[cell + 1] - cdf[cell])


def propose_grid_jump(
    program: LogDensityProgram, workspace: ChainWorkspace, rng: np.random.Generator, position: FloatArray
) -> None:
    """Propose a point of `program.moves.grid_cdf`, independently of `position`."""
    cdf, proposal = program.moves.grid_cdf, workspace.vectors[SAVED_POSITION]
    axis_size = round((len(cdf) - 1) ** (1 / len(position)))
    cell = np.searchsorted(cdf, rng.random(), side="right") - 1
    for k in range(len(position) - 1, -1, -1):
        quantile, cell = (cell % axis_size + rng.random()) / axis_size, cell // axis_size
        proposal[k] = np.log(quantile / (1 - quantile))
    log_ratio = _compute_grid_log_weight(cdf, axis_size, position) - _compute_grid_log_weight(cdf, axis_size, proposal)
    log_ratio -= compute_logdensity(program, workspace.density, position)
    if rng.random() < np.exp(log_ratio + compute_logdensity(program, workspace.density, proposal)):
        copy_vector(position, proposal)


def _sample_step(max_step: float, rng: np.random.Generator) -> float:
    """Return a nonzero integer with a random sign and a log-uniform magnitude below `max_step`."""
    return np.floor(max_step ** rng.random()) * (1 if rng.random() < 0.5 else -1)


def _sum_count_terms(program: LogDensityProgram, slots: FloatArray, sums: FloatArray) -> None:
    """Fill `sums`, shape (position,), with the terms of each separable count in the last evaluation."""
    sums[:] = 0.0
    for term in range(len(program.term_owners)):
        if program.term_owners[term] >= 0:
            sums[program.term_owners[term]] += program.term_weights[term] * slots[program.term_slots[term]]


def _update_separable_counts(
    program: LogDensityProgram,
    workspace: ChainWorkspace,
    modes: ModeParameters,
    rng: np.random.Generator,
    position: FloatArray,
) -> None:
    """Propose steps of all separable counts at once, and test each on its own terms. `position` was last evaluated."""
    vectors, slots = workspace.vectors, workspace.density.slots
    proposal, current_sums, proposed_sums = vectors[SAVED_POSITION], vectors[WHITENED], vectors[CANDIDATE]
    _sum_count_terms(program, slots, current_sums)
    for _ in range(PROPOSALS_PER_SEPARABLE_COUNT):
        for k in range(len(position)):
            proposal[k] = position[k] + (_sample_step(modes.max_count_steps[k], rng) if program.is_separable[k] else 0)
        compute_logdensity(program, workspace.density, proposal)
        _sum_count_terms(program, slots, proposed_sums)
        for k in range(program.continuous_size, len(position)):
            is_valid = program.is_separable[k] and proposed_sums[k] < np.inf
            if is_valid and rng.random() < np.exp(proposed_sums[k] - current_sums[k]):
                position[k], current_sums[k] = proposal[k], proposed_sums[k]


def update_counts(
    program: LogDensityProgram,
    workspace: ChainWorkspace,
    modes: ModeParameters,
    rng: np.random.Generator,
    position: FloatArray,
) -> int:
    """Update each count by random-walk Metropolis, with log-uniform step lengths. Return the evaluation count."""
    logdensity, evaluation_count = compute_logdensity(program, workspace.density, position), 1
    if program.is_separable.any():
        _update_separable_counts(program, workspace, modes, rng, position)
        logdensity = compute_logdensity(program, workspace.density, position)
        evaluation_count += 1 + PROPOSALS_PER_SEPARABLE_COUNT
    for k in range(program.continuous_size, len(position)):
        for _ in range(0 if program.is_separable[k] else PROPOSALS_PER_COUNT):
            previous_value = position[k]
            position[k] += _sample_step(modes.max_count_steps[k], rng)
            proposed_logdensity = compute_logdensity(program, workspace.density, position)
            evaluation_count += 1
            if rng.random() < np.exp(proposed_logdensity - logdensity):
                logdensity = proposed_logdensity
            else:
                position[k] = previous_value
    return evaluation_count


def _add_random_multiple(
    moves: MetropolisMoves, modes: ModeParameters, direction: int, rng: np.random.Generator, proposal: FloatArray
) -> None:
    """Add a symmetrically distributed multiple of `direction`. A few steps are long, to cross gaps in the support."""
    entries, max_step = moves.entries[moves.direction_offsets[direction] : moves.direction_offsets[direction + 1]], 2.0
    for entry in range(len(entries)):
        max_step = max(max_step, modes.max_count_steps[entries[entry, 0]] / abs(entries[entry, 1]))
    step = _sample_step(max_step * (10 if rng.random() < 0.2 else 1), rng)
    for entry in range(len(entries)):
        proposal[entries[entry, 0]] += step * entries[entry, 1]


def update_coupled_counts(
    program: LogDensityProgram,
    workspace: ChainWorkspace,
    modes: ModeParameters,
    rng: np.random.Generator,
    position: FloatArray,
) -> int:
    """Update counts along each direction of `program.moves`, plus a geometric number of others of its group.

    Every integer combination can be proposed, which connects supports that single directions do not.

    Returns:
        The number of proposals.
    """
    moves, proposal, proposal_count = program.moves, workspace.vectors[SAVED_POSITION], 0
    logdensity = compute_logdensity(program, workspace.density, position)
    for group in range(len(moves.proposal_counts)):
        start, size = moves.group_offsets[group], moves.group_offsets[group + 1] - moves.group_offsets[group]
        proposal_count += size * moves.proposal_counts[group]
        for attempt in range(size * moves.proposal_counts[group]):
            copy_vector(proposal, position)
            _add_random_multiple(moves, modes, start + attempt % size, rng, proposal)
            while size > 1 and rng.random() < 0.5:
                other = (attempt + 1 + int(rng.random() * (size - 1))) % size
                _add_random_multiple(moves, modes, start + other, rng, proposal)
            proposed_logdensity = compute_logdensity(program, workspace.density, proposal)
            if rng.random() < np.exp(proposed_logdensity - logdensity):
                logdensity = proposed_logdensity
                copy_vector(position, proposal)
    return proposal_count


def reflect_values(
    program: LogDensityProgram, workspace: DensityWorkspace, rng: np.random.Generator, position: FloatArray
) -> None:
    """Propose to negate randomly chosen values among `program.moves.reflected_indices`."""
    indices, logdensity = program.moves.reflected_indices, compute_logdensity(program, workspace, position)
    for _ in range(min(len(indices), MAX_REFLECTIONS)):
        k = indices[int(rng.random() * len(indices))]
        position[k] = -position[k]
        proposed_logdensity = compute_logdensity(program, workspace, position)
        # Barker's rule, since the Metropolis rule would make the sign alternate under a symmetric density.
        if rng.random() * (1 + np.exp(logdensity - proposed_logdensity)) < 1:
            logdensity = proposed_logdensity
        else:
            position[k] = -position[k]


HELPERS = (
    compute_log_responsibilities,
    propose_mode_jump,
    _compute_grid_log_weight,
    propose_grid_jump,
    _sample_step,
    _sum_count_terms,
    _update_separable_counts,
    update_counts,
    _add_random_multiple,
    update_coupled_counts,
    reflect_values,
)
