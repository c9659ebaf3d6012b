"""Initial positions for pilot chains: overdispersed, feasible, and stratified over the discrete scalar variables."""

import math
from collections.abc import Iterator
from itertools import cycle

import numpy as np

from bayesppl.mcmc.logdensity.density import MarginalDensity
from bayesppl.mcmc.logdensity.kernels import evaluate_logdensity
from bayesppl.mcmc.logdensity.program import FloatArray, LogDensityProgram, allocate_density_workspace

# Successive pilots start uniformly within these radii. The largest covers the prior of a non-centered variable, and
# the smaller ones suit vague priors.
INITIAL_RADII = (2.0, 0.5, 2.0, 0.02)
MAX_CONFIGURATIONS = 64
MAX_RANDOM_ATTEMPTS = 60
# Limits on the search for a feasible position. The cost is in the units of `LogDensityProgram.cost`.
MAX_SEARCH_COST = 300_000_000
MAX_SEARCH_STEPS = 50_000


def count_configurations(density: MarginalDensity) -> int:
    """Return the period of `generate_conditioned_programs`."""
    return min(math.prod(cells.stop - cells.start for cells in density.scalar_factor_cells), MAX_CONFIGURATIONS)


def generate_conditioned_programs(density: MarginalDensity, rng: np.random.Generator) -> Iterator[LogDensityProgram]:
    """Yield programs indefinitely, each conditioned on a configuration of the marginalized scalar variables.

    The configurations are all joint states if there are at most `MAX_CONFIGURATIONS`, and otherwise a Latin hypercube.
    """
    state_counts = [cells.stop - cells.start for cells in density.scalar_factor_cells]
    count = count_configurations(density)
    if math.prod(state_counts) == count:
        configurations = np.array(list(np.ndindex(*state_counts)), dtype=np.int64)[rng.permutation(count)]
    else:
        configurations = np.array([rng.permutation(count) * state_count // count for state_count in state_counts]).T
    for configuration in cycle(configurations):
        cell_constants = density.program.cell_constants.copy()
        for cells, state in zip(density.scalar_factor_cells, configuration, strict=True):
            cell_constants[cells][np.arange(cells.stop - cells.start) != state] = -np.inf
        yield density.program._replace(cell_constants=cell_constants)


def is_feasible(program: LogDensityProgram, position: FloatArray) -> bool:
    return evaluate_logdensity(program, allocate_density_workspace(program), position) > -np.inf


def sample_feasible_position(
    program: LogDensityProgram, position_size: int, pilot_index: int, rng: np.random.Generator
) -> FloatArray | None:
    """Return a random position with a finite log density, or None after `MAX_RANDOM_ATTEMPTS`."""
    workspace = allocate_density_workspace(program)
    for attempt in range(MAX_RANDOM_ATTEMPTS):
        radius = INITIAL_RADII[pilot_index % len(INITIAL_RADII)] * (1 if attempt < 5 else 10 ** rng.uniform(-1, 1))
        position = _sample_position(program, position_size, radius, rng)
        if evaluate_logdensity(program, workspace, position) > -np.inf:
            return position
    return None


def _sample_position(
    program: LogDensityProgram, position_size: int, radius: float, rng: np.random.Generator
) -> FloatArray:
    counts = np.floor(10 ** rng.uniform(-0.5, 4) * rng.uniform(1, 2, position_size - program.continuous_size))
    position = np.concatenate([rng.uniform(-radius, radius, program.continuous_size), counts])
    initial_counts = program.moves.initial_counts
    # The linear constraints may not be those of the evidence, so half of the attempts ignore them.
    if not np.isnan(initial_counts).all() and rng.random() < 0.5:
        return np.where(np.isnan(initial_counts), position, initial_counts)
    return position


def search_feasible_position(
    program: LogDensityProgram, position_size: int, rng: np.random.Generator
) -> FloatArray | None:
    """Minimize the number of non-finite terms by random coordinate search. Return None if some remain."""
    workspace, initial_counts = allocate_density_workspace(program), program.moves.initial_counts

    def count_violations(position: FloatArray) -> int:
        if evaluate_logdensity(program, workspace, position) > -np.inf:
            return 0
        return 1 + int((~np.isfinite(workspace.slots[program.term_slots])).sum())

    position = _sample_position(program, position_size, 1.0, rng)
    position = min(position, np.where(np.isnan(initial_counts), position, initial_counts), key=count_violations)
    violation_count = count_violations(position)
    for _ in range(min(MAX_SEARCH_STEPS, max(MAX_SEARCH_COST // program.cost, 20 * position_size))):
        if not violation_count:
            break
        proposal, index = position.copy(), rng.integers(position_size)
        if index < program.continuous_size:
            proposal[index] = rng.standard_normal() * 10 ** rng.uniform(-1, 2)
        else:
            proposal[index] = np.floor(10 ** rng.uniform(-0.5, rng.choice([2, 7]))) * rng.choice([1, 1, 1, -1])
        if (proposed_count := count_violations(proposal)) <= violation_count:
            position, violation_count = proposal, proposed_count
    return None if violation_count else position
