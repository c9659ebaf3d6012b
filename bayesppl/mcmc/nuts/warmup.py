"""Warmup: a multistart search for modes with short pilot chains, and window adaptation in each mode."""

import copy
import logging
from collections.abc import Iterator

import numpy as np

from bayesppl.mcmc.logdensity.density import MarginalDensity
from bayesppl.mcmc.logdensity.program import LogDensityProgram
from bayesppl.mcmc.nuts.grid import evaluate_grid
from bayesppl.mcmc.nuts.initialization import (
    count_configurations,
    is_feasible,
)
from bayesppl.mcmc.nuts.mass_matrix import ModeApproximation, stack_modes
from bayesppl.mcmc.nuts.pilots import (
    PILOT_TREE_DEPTH,
    PilotStart,
    convert_pilot_starts,
    generate_pilot_starts,
    run_pilot_chain,
    run_pilot_window,
    run_pilots,
)
from bayesppl.mcmc.nuts.pseudo_observations import fit_pseudo_observations
from bayesppl.mcmc.nuts.runner import ChainState, StopFlag, run_chain, run_in_threads
from bayesppl.mcmc.nuts.windows import WarmupState, run_window_adaptation

# The search stops at the first of these limits. The first counts for each known mode. Costs are in the units of
# `LogDensityProgram.cost`.
MAX_PILOT_RUNS_WITHOUT_NEW_MODE = 12
MAX_PILOT_RUNS = 400
MAX_MODE_SEARCH_COST = 1_000_000_000
MAX_MODES = 32
# A mode is discarded if its log mass is this far below the largest.
MAX_LOG_MASS_GAP = 14.0
# Each round of fitting the pseudo-observations runs these windows, and then records some draws.
REFIT_WINDOWS, PRELIMINARY_DRAWS, MAX_REFIT_ROUNDS = (8, 10, 20), 30, 6
# Those draws have no step size adaptation, and would be stuck if the step size were too large.
PRELIMINARY_STEP_FACTOR = 0.7
# The pseudo-observations are fitted again if the search finds a mode whose log mass is larger by this much.
MIN_REFIT_LOG_MASS_GAIN = 2.0


def run_warmup(density: MarginalDensity, rng: np.random.Generator) -> tuple[MarginalDensity, list[ModeApproximation]]:
    """Fit the pseudo-observations, search for modes, and adapt NUTS to each.

    Returns:
        The density to sample, and its modes in decreasing order of mass.

    Raises:
        BayespplError: If no position with a finite log density is found.
    """
    starts = generate_pilot_starts(density, rng)
    if not density.whitenings:
        return _add_grid_modes(density, _find_modes(density, starts, []), rng)
    pilots = run_pilots(density, starts, [])
    state, fitted = max(pilots, key=lambda pilot: pilot.mode.log_mass), density
    for _ in range(2):
        ((fitted, state),) = run_in_threads(_adapt_pseudo_observations, [(fitted, state, rng)])
        (first,) = run_in_threads(run_window_adaptation, [(fitted.program, state)])
        modes = _find_modes(fitted, convert_pilot_starts(starts, density, fitted, first.chain.position), [first.mode])
        if modes[0].log_mass < first.mode.log_mass + MIN_REFIT_LOG_MASS_GAIN:
            break
        state = WarmupState(modes[0], ChainState(modes[0].positions[-1], first.chain.rng), 0)
    return fitted, modes


def _adapt_pseudo_observations(
    density: MarginalDensity, state: WarmupState, rng: np.random.Generator, stop_flag: StopFlag
) -> tuple[MarginalDensity, WarmupState]:
    """Alternate between drawing and fitting, which improves the next draws, until the fit is stable."""
    for _ in range(MAX_REFIT_ROUNDS):
        parameters = stack_modes([state.mode], density.program.continuous_size)
        parameters.step_sizes[:] *= PRELIMINARY_STEP_FACTOR
        trace, chain = run_chain(
            density.program, parameters, state.chain, PRELIMINARY_DRAWS, 0.0, PILOT_TREE_DEPTH, stop_flag=stop_flag
        )
        fitted, has_converged = fit_pseudo_observations(density, trace, rng)
        positions = fitted.convert_positions(density, trace.positions, trace.discrete_states)
        if not is_feasible(fitted.program, positions[-1]):
            break
        scales = np.where(positions.std(axis=0) > 0, positions.std(axis=0), state.mode.inverse_mass_sqrt)
        state = WarmupState(ModeApproximation(positions, scales, 0.2), ChainState(positions[-1], chain.rng), 0)
        density = fitted
        for draw_count in REFIT_WINDOWS:
            state = run_pilot_window(density.program, state, draw_count, stop_flag)
        if has_converged:
            break
    return density, state


def _find_modes(
    density: MarginalDensity, starts: Iterator[PilotStart], modes: list[ModeApproximation]
) -> list[ModeApproximation]:
    """Extend `modes` by those that pilots from `starts` reach."""
    program, pilot_count, runs_without_new_mode, cost = density.program, 0, 0, 0
    while True:
        known_modes, pilots = modes, run_pilots(density, starts, modes)
        pilot_count += len(pilots)
        runs_without_new_mode += len(pilots)
        cost += program.cost * sum(pilot.evaluation_count for pilot in pilots)
        for pilot in sorted(pilots, key=lambda pilot: -pilot.mode.log_mass):
            if pilot.mode not in known_modes:
                extended_modes, evaluation_count = _add_pilot_mode(program, pilot, modes)
                cost += program.cost * evaluation_count if modes else 0
                if extended_modes is not modes:
                    modes, runs_without_new_mode = extended_modes, 0
        has_tried_all_configurations = pilot_count >= count_configurations(density)
        if has_tried_all_configurations and runs_without_new_mode >= MAX_PILOT_RUNS_WITHOUT_NEW_MODE * len(modes):
            return modes
        max_cost = MAX_MODE_SEARCH_COST * (1 if has_tried_all_configurations else 4)
        if cost > max_cost or pilot_count >= MAX_PILOT_RUNS or len(modes) >= MAX_MODES:
            if len(modes) > 1 and runs_without_new_mode < MAX_PILOT_RUNS_WITHOUT_NEW_MODE:
                logging.getLogger("bayesppl").warning(
                    f"the mode search was still finding modes when it reached its limit, with {len(modes)}; "
                    "the draws may lack others"
                )
            return modes


def _add_grid_modes(
    density: MarginalDensity, modes: list[ModeApproximation], rng: np.random.Generator
) -> tuple[MarginalDensity, list[ModeApproximation]]:
    """Extend `modes` by a pilot from each other peak on a grid. With several peaks, the grid proposes moves."""
    program = density.program
    if (grid := evaluate_grid(program, density.position_size)) is None:
        return density, modes
    peaks = grid.find_peaks(modes[0].mean_logdensity - MAX_LOG_MASS_GAP)
    for position, logdensity in peaks:
        if len(modes) < MAX_MODES and not any(mode.contains_point(position, logdensity) for mode in modes):
            start = PilotStart(program, ChainState(position, rng.spawn(1)[0]))
            (pilot,) = run_in_threads(run_pilot_chain, [(program, start, modes)])
            modes, _ = _add_pilot_mode(program, pilot, modes)
    if len(peaks) > 1:
        density = copy.copy(density)
        density.program = program._replace(moves=program.moves._replace(grid_cdf=grid.compute_proposal_cdf()))
    return density, modes


def _add_pilot_mode(
    program: LogDensityProgram, pilot: WarmupState, modes: list[ModeApproximation]
) -> tuple[list[ModeApproximation], int]:
    """Adapt to the mode of `pilot` if it is new. Return a new list if it is added, and the count of evaluations."""
    if pilot.mode in modes or not _is_new_mode(pilot.mode, modes):
        return modes, 0
    (adapted,) = run_in_threads(run_window_adaptation, [(program, pilot)])
    if _is_new_mode(adapted.mode, modes):
        modes = sorted([*modes, adapted.mode], key=lambda mode: -mode.log_mass)
        modes = [mode for mode in modes if mode.log_mass > modes[0].log_mass - MAX_LOG_MASS_GAP]
    return modes, adapted.evaluation_count


def _is_new_mode(candidate: ModeApproximation, modes: list[ModeApproximation]) -> bool:
    if not modes:
        return True
    is_significant = candidate.log_mass > modes[0].log_mass - MAX_LOG_MASS_GAP
    return is_significant and not any(mode.overlaps_mode(candidate) for mode in modes)
