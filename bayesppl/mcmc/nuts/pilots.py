"""Pilot chains: short runs from overdispersed starts, each of which ends in one mode."""

from collections.abc import Iterator
from itertools import batched, islice, repeat
from typing import NamedTuple

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.mcmc.logdensity.density import MarginalDensity
from bayesppl.mcmc.logdensity.program import FloatArray, LogDensityProgram
from bayesppl.mcmc.nuts.ascent import ascend_logdensity
from bayesppl.mcmc.nuts.initialization import (
    count_configurations,
    generate_conditioned_programs,
    is_feasible,
    sample_feasible_position,
    search_feasible_position,
)
from bayesppl.mcmc.nuts.mass_matrix import ModeApproximation
from bayesppl.mcmc.nuts.runner import ChainState, StopFlag, run_in_threads
from bayesppl.mcmc.nuts.windows import MAX_WINDOW_REPEATS, WarmupState, WindowLimits, run_window

# The draws in each adaptation window of a pilot: first conditioned on the discrete scalars, then marginalizing them.
CONDITIONED_WINDOWS = (6, 6, 8, 10, 15)
MARGINAL_WINDOWS = (15, 30)
PILOT_TREE_DEPTH = 6
PILOT_ACCEPTANCE_RATE = 0.65
# A pilot is still far from any mode if a window raises its log density by this much more than its dimension count.
MIN_ASCENT_GAIN = 20
FIRST_BATCH_SIZE, PILOT_BATCH_SIZE = 2, 4
CONVERSION_BATCH_SIZE = 12


class PilotStart(NamedTuple):
    """The initial state of a pilot chain, and the program of its first windows."""

    conditioned_program: LogDensityProgram
    chain: ChainState


def generate_pilot_starts(density: MarginalDensity, rng: np.random.Generator) -> Iterator[PilotStart]:
    """Yield feasible, overdispersed starts indefinitely."""
    program, size, last_position = density.program, density.position_size, None
    for pilot_index, conditioned_program in enumerate(generate_conditioned_programs(density, rng)):
        position = sample_feasible_position(conditioned_program, size, pilot_index, rng)
        if position is None:
            conditioned_program, position = program, sample_feasible_position(program, size, pilot_index, rng)
        if position is None:
            # Constraints on counts can disconnect the support, so each pilot of the first batch searches for itself.
            has_constraints = len(program.moves.entries) > 0 and pilot_index < PILOT_BATCH_SIZE
            if last_position is None or has_constraints:
                position = search_feasible_position(program, size, rng)
            position = last_position if position is None else position
        if position is None:
            raise BayespplError(
                "the sampler found no values under which the evidence is possible; check that the observed values "
                "lie within their distributions' supports, and that the parameters can be valid"
            )
        last_position = position
        yield PilotStart(conditioned_program, ChainState(position, rng.spawn(1)[0]))


def convert_pilot_starts(
    starts: Iterator[PilotStart], source: MarginalDensity, target: MarginalDensity, known_position: FloatArray
) -> Iterator[PilotStart]:
    """Yield `starts` in the coordinates of `target`, so that they stay dispersed beyond the fitted mode."""
    for batch in batched(starts, CONVERSION_BATCH_SIZE, strict=True):
        states = np.zeros((len(batch), len(source.program.elimination_steps)), dtype=np.int32)
        positions = target.convert_positions(source, np.array([start.chain.position for start in batch]), states)
        for start, position in zip(batch, positions, strict=True):
            program = target.program._replace(cell_constants=start.conditioned_program.cell_constants)
            feasible = (x for x in (position, start.chain.position) if is_feasible(program, x))
            if (initial := next(feasible, None)) is None:
                program, initial = target.program, known_position
            yield PilotStart(program, start.chain._replace(position=initial))


def run_pilots(
    density: MarginalDensity, starts: Iterator[PilotStart], modes: list[ModeApproximation]
) -> list[WarmupState]:
    """Run a batch of pilots. It is small until a mode is known, at which later pilots can stop early."""
    # A conditioned pilot may pass through a known mode on its way to that of its own configuration.
    is_conditioned = count_configurations(density) > 1
    has_counts = density.position_size > density.program.continuous_size
    size = PILOT_BATCH_SIZE if modes or is_conditioned or has_counts else FIRST_BATCH_SIZE
    arguments = [(density.program, start, [] if is_conditioned else modes) for start in islice(starts, size)]
    return run_in_threads(run_pilot_chain, arguments)


def run_pilot_window(
    program: LogDensityProgram, state: WarmupState, draw_count: int, stop_flag: StopFlag
) -> WarmupState:
    """A chain that has not moved keeps its metric, and repeats the window with its reduced step size."""
    scales, state = state.mode.inverse_mass_sqrt, state.replace_step_size(0.5)
    for _ in range(1 + MAX_WINDOW_REPEATS):
        state = run_window(program, state, draw_count, PILOT_ACCEPTANCE_RATE, WindowLimits(stop_flag, PILOT_TREE_DEPTH))
        if state.mode.inverse_mass_sqrt is not scales:
            break
    return state


def run_pilot_chain(
    marginal_program: LogDensityProgram, start: PilotStart, known_modes: list[ModeApproximation], stop_flag: StopFlag
) -> WarmupState:
    """Run the pilot's windows. If it enters the typical set of one of `known_modes`, stop and return that mode."""
    continuous_size, position = marginal_program.continuous_size, start.chain.position
    scales = np.concatenate([np.full(continuous_size, 0.2), 1 + np.abs(position[continuous_size:])])
    ascends = bool(known_modes) and continuous_size == len(position)
    initial_mode = ModeApproximation(position[None], known_modes[0].inverse_mass_sqrt if ascends else scales, 0.5)
    state = WarmupState(initial_mode, start.chain, 0)
    windows = [(start.conditioned_program, draw_count) for draw_count in CONDITIONED_WINDOWS]
    for index, (program, draw_count) in enumerate([*windows, *zip(repeat(marginal_program), MARGINAL_WINDOWS)]):
        if ascends:
            mode, position, count = ascend_logdensity(
                program, state.chain.position, state.mode.inverse_mass_sqrt, known_modes
            )
            chain = state.chain._replace(position=position)
            state = WarmupState(mode or state.mode, chain, state.evaluation_count + count)
            if mode:
                return state
        previous_logdensity = state.mode.mean_logdensity
        state = run_pilot_window(program, state, draw_count, stop_flag)
        for mode in known_modes:
            if mode.contains_point(state.mode.positions.mean(axis=0), state.mode.mean_logdensity):
                return state._replace(mode=mode)
        # Each transition gains at most about half of the dimension count, so a distant pilot would never arrive.
        gain = state.mode.mean_logdensity - previous_logdensity
        ascends = 0 < index < len(windows) - 1 and gain > MIN_ASCENT_GAIN + continuous_size
    return state
