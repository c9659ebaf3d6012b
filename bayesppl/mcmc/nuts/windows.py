"""Window adaptation in one mode: the mass matrix, the choice between HMC and NUTS, and the step size."""

import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayesppl.mcmc.logdensity.program import LogDensityProgram
from bayesppl.mcmc.nuts.mass_matrix import MAX_DENSE_SIZE, ModeApproximation, fit_mode, stack_modes
from bayesppl.mcmc.nuts.runner import MAX_TREE_DEPTH, ChainState, StopFlag, run_chain
from bayesppl.mcmc.nuts.state import ChainTrace

BURN_IN_WINDOW = 50
BURN_IN_TREE_DEPTH = MAX_TREE_DEPTH - 2
MAX_WINDOW_REPEATS = 12
# The costs of a window, in the units of `LogDensityProgram.cost`: first, and then if HMC is rejected.
WINDOW_COSTS, WINDOW_DRAW_RANGE, MAX_METRIC_DRAWS = (6_000_000, 30_000_000), (100, 4_000), 1_000
# If its step size collapses, a window ends at this multiple of the evaluations that burn-in predicts.
MAX_EVALUATION_RATIO = 8
# Each is tried if NUTS diverges at the previous one.
TARGET_ACCEPTANCE_RATES = (0.85, 0.93, 0.98)
# About a third of a period. A normal variable then has a lag-1 autocorrelation of -0.45, and its square of 0.2.
INTEGRATION_TIME = 0.65 * np.pi
HMC_ACCEPTANCE_RATE, MIN_HMC_STEP_SIZE = 0.88, 0.1
# HMC is used if the lag-1 autocorrelations of the coordinates, and of their squares, are below these.
MAX_AUTOCORRELATIONS = (0.1, 0.5)


class WarmupState(NamedTuple):
    """A chain, the mode fitted to its last window, and its count of log density evaluations."""

    mode: ModeApproximation
    chain: ChainState
    evaluation_count: int

    def replace_step_size(self, step_size: float) -> WarmupState:
        return self._replace(mode=replace(self.mode, step_size=step_size))


class WindowLimits(NamedTuple):
    """A window ends early if its draws take more than `max_mean_steps` integration steps on average."""

    stop_flag: StopFlag
    max_tree_depth: int
    max_mean_steps: int = sys.maxsize


def _run_adaptive_chain(
    program: LogDensityProgram, state: WarmupState, draw_count: int, acceptance_rate: float, limits: WindowLimits
) -> tuple[WarmupState, ChainTrace]:
    """Return the state with a new step size, and the draws. A chain that ends early keeps the old step size."""
    parameters = stack_modes([state.mode], program.continuous_size)
    stop_flag, max_tree_depth, max_mean_steps = limits
    max_step_count = min(max_mean_steps * draw_count, sys.maxsize)
    trace, chain = run_chain(
        program, parameters, state.chain, draw_count, acceptance_rate, max_tree_depth, 1, max_step_count, stop_flag
    )
    evaluation_count = state.evaluation_count + round(len(trace.positions) * trace.evaluations_per_draw)
    step_size = trace.final_step_size if len(trace.positions) == draw_count else state.mode.step_size
    return WarmupState(state.mode, chain, evaluation_count).replace_step_size(step_size), trace


def run_window(
    program: LogDensityProgram, state: WarmupState, draw_count: int, acceptance_rate: float, limits: WindowLimits
) -> WarmupState:
    """Run one adaptation window and refit the mode."""
    state, trace = _run_adaptive_chain(program, state, draw_count, acceptance_rate, limits)
    return state._replace(mode=fit_mode(trace, state.mode))


def _run_burn_in(program: LogDensityProgram, state: WarmupState, stop_flag: StopFlag) -> WarmupState:
    """Run windows until the mean log density stops increasing. `evaluation_count` covers only the last window."""
    limits = WindowLimits(stop_flag, BURN_IN_TREE_DEPTH)
    for _ in range(MAX_WINDOW_REPEATS):
        previous_logdensity, state = state.mode.mean_logdensity, state._replace(evaluation_count=0)
        state = run_window(program, state, BURN_IN_WINDOW, TARGET_ACCEPTANCE_RATES[0], limits)
        if state.mode.mean_logdensity < previous_logdensity + 1 + np.sqrt(program.continuous_size) / 2:
            break
    return state


def run_window_adaptation(program: LogDensityProgram, state: WarmupState, stop_flag: StopFlag) -> WarmupState:
    """Adapt the mass matrix, and then the step size: of HMC if its draws are nearly independent, or else of NUTS.

    A cheaper gradient gets longer windows, which explore the tails.
    """
    state = _run_burn_in(program, state, stop_flag)
    evaluations_per_draw = state.mode.evaluations_per_draw
    short_count, long_count = (
        int(np.clip(cost / (program.cost * evaluations_per_draw), *WINDOW_DRAW_RANGE)) for cost in WINDOW_COSTS
    )
    limits = WindowLimits(stop_flag, MAX_TREE_DEPTH, round(MAX_EVALUATION_RATIO * evaluations_per_draw))
    min_metric_draws = 3 * program.continuous_size if program.continuous_size <= MAX_DENSE_SIZE else 200
    metric_draws, has_diverged = max(min(short_count, MAX_METRIC_DRAWS), min_metric_draws), False
    state = run_window(program, state, metric_draws, TARGET_ACCEPTANCE_RATES[0], limits)
    if program.continuous_size and state.mode.step_size > MIN_HMC_STEP_SIZE:
        candidate = state._replace(mode=replace(state.mode, integration_time=INTEGRATION_TIME))
        candidate, trace = _run_adaptive_chain(program, candidate, short_count, HMC_ACCEPTANCE_RATE, limits)
        if len(trace.positions) == short_count and _is_nearly_independent(trace):
            return candidate
        has_diverged = bool(trace.is_divergent.any())
    if (longer_draws := min(long_count, MAX_METRIC_DRAWS)) > 2 * metric_draws:
        state = run_window(program, state, longer_draws, TARGET_ACCEPTANCE_RATES[0], limits)
    for acceptance_rate in TARGET_ACCEPTANCE_RATES[has_diverged:]:
        state, trace = _run_adaptive_chain(program, state, long_count, acceptance_rate, limits)
        if len(trace.positions) < long_count or not trace.is_divergent[long_count // 4 :].any():
            break
    return state


def _is_nearly_independent(trace: ChainTrace) -> bool:
    """Return whether all trajectories completed, and no coordinate or square of one has a high autocorrelation."""
    if trace.is_divergent.any() or trace.hit_boundary.any():
        return False
    draw_count, size = trace.positions.shape
    sampling_error = np.sqrt(2 * np.log(2 * size) / draw_count)  # That of the largest of `size` estimates.
    values = trace.positions
    for limit in MAX_AUTOCORRELATIONS:
        values = values - values.mean(axis=0)
        products, values = (values[1:] * values[:-1]).sum(axis=0), values**2
        if not (products < (limit + sampling_error) * values.sum(axis=0)).all():
            return False
    return True
