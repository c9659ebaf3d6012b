"""The last stage of warmup: where chains mix slowly, refit or split the modes, and choose a thinning interval."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesppl.mcmc.diagnostics import compute_ess, normalize_ranks, split_chains
from bayesppl.mcmc.logdensity.program import FloatArray, LogDensityProgram
from bayesppl.mcmc.nuts.mass_matrix import ModeApproximation, fit_mode, stack_modes
from bayesppl.mcmc.nuts.runner import initialize_chains, run_chain, run_in_threads
from bayesppl.mcmc.nuts.state import ChainTrace, concatenate_traces
from bayesppl.mcmc.nuts.windows import TARGET_ACCEPTANCE_RATES

TARGET_AUTOCORRELATION_TIME = 5.0
TRIAL_CHAINS = 2
MIN_TRIAL_DRAWS, MAX_TRIAL_DRAWS = 400, 8_000
# In the units of `LogDensityProgram.cost`. Refinement is skipped if the shortest trial exceeds `MAX_TRIAL_COST`.
INITIAL_TRIAL_COST, MAX_TRIAL_COST, MAX_DRAW_COST = 15_000_000, 100_000_000, 500_000
# A trial is lengthened until it has this effective sample size.
MIN_TRIAL_ESS = 100
MAX_ROUNDS = 5
MIN_SPEEDUP = 1.3
MIN_FIT_DRAWS = 50


class TrialResult(NamedTuple):
    """The efficiency of sampling with `modes`. `autocorrelation_time` is that of the worst coordinate."""

    modes: list[ModeApproximation]
    trace: ChainTrace
    autocorrelation_time: float
    worst_coordinate: int
    cost_per_draw: float

    @property
    def cost_per_effective_draw(self) -> float:
        return self.autocorrelation_time * self.cost_per_draw

    def improves_on(self, other: TrialResult) -> bool:
        """Return whether this is faster by `MIN_SPEEDUP`, with at most twice the divergence rate."""
        is_stable = self.trace.is_divergent.mean() <= 2 * other.trace.is_divergent.mean()
        return bool(is_stable and self.cost_per_effective_draw * MIN_SPEEDUP < other.cost_per_effective_draw)


def refine_modes(
    program: LogDensityProgram, modes: list[ModeApproximation], rng: np.random.Generator
) -> tuple[list[ModeApproximation], int]:
    """Return the modes to sample with, in decreasing order of mass, and the thinning interval."""
    cost_per_draw = program.cost * max(mode.evaluations_per_draw for mode in modes)
    mixes_well = len(modes) == 1 and modes[0].integration_time  # Warmup has measured its autocorrelations.
    if mixes_well or cost_per_draw * TRIAL_CHAINS * MIN_TRIAL_DRAWS > MAX_TRIAL_COST:
        return modes, 1
    draw_count = int(np.clip(INITIAL_TRIAL_COST / (cost_per_draw * TRIAL_CHAINS), MIN_TRIAL_DRAWS, MAX_TRIAL_DRAWS))
    # The original step sizes are kept, since warmup has already reduced them to avoid divergences.
    best = _run_stable_trial(program, modes, draw_count, rng)._replace(modes=modes)
    for _ in range(MAX_ROUNDS):
        if best.autocorrelation_time <= TARGET_AUTOCORRELATION_TIME:
            break
        trials = [_run_stable_trial(program, candidate, draw_count, rng) for candidate in _generate_candidates(best)]
        if not (improvements := [trial for trial in trials if trial.improves_on(best)]):
            break
        best = min(improvements, key=lambda trial: trial.cost_per_effective_draw)
    max_thinning = int(MAX_DRAW_COST / best.cost_per_draw)
    thinning = min(math.ceil(best.autocorrelation_time / TARGET_AUTOCORRELATION_TIME), max_thinning)
    return sorted(best.modes, key=lambda mode: -mode.log_mass), max(1, thinning)


def _run_stable_trial(
    program: LogDensityProgram, modes: list[ModeApproximation], draw_count: int, rng: np.random.Generator
) -> TrialResult:
    """Repeat a trial at increasing target acceptance rates until no transition diverges."""
    for acceptance_rate in TARGET_ACCEPTANCE_RATES:
        trial = _run_trial(program, modes, draw_count, acceptance_rate, rng)
        if not trial.trace.is_divergent.any():
            break
    return trial


def _run_trial(
    program: LogDensityProgram,
    modes: list[ModeApproximation],
    draw_count: int,
    acceptance_rate: float,
    rng: np.random.Generator,
) -> TrialResult:
    """Run chains with step size adaptation, and measure their bulk ESS after the first quarter."""
    parameters, chains = stack_modes(modes, program.continuous_size), initialize_chains(modes, rng.spawn(TRIAL_CHAINS))
    results = run_in_threads(run_chain, [(program, parameters, chain, draw_count, acceptance_rate) for chain in chains])
    traces = [trace.select_draws(slice(draw_count // 4, None)) for trace, _ in results]
    positions = np.array([trace.positions for trace in traces]).transpose(2, 0, 1)
    ess = np.nan_to_num(compute_ess(normalize_ranks(split_chains(positions))), nan=np.inf)
    pooled = concatenate_traces(traces)
    cost_per_draw, next_count = program.cost * pooled.evaluations_per_draw, min(4 * draw_count, MAX_TRIAL_DRAWS)
    can_extend = next_count > draw_count and next_count * TRIAL_CHAINS * cost_per_draw <= MAX_TRIAL_COST
    if ess.min() < MIN_TRIAL_ESS and can_extend:
        return _run_trial(program, modes, next_count, acceptance_rate, rng)
    adapted = [_update_step_size(mode, pooled.step_sizes[pooled.mode_indices == k]) for k, mode in enumerate(modes)]
    return TrialResult(adapted, pooled, len(pooled.positions) / ess.min(), int(ess.argmin()), cost_per_draw)


def _update_step_size(mode: ModeApproximation, step_sizes: FloatArray) -> ModeApproximation:
    return replace(mode, step_size=float(np.exp(np.log(step_sizes).mean()))) if len(step_sizes) else mode


def _generate_candidates(trial: TrialResult) -> Iterator[list[ModeApproximation]]:
    """Yield the modes refitted to their own draws; then those with the widest in the worst coordinate split in two."""
    # The mode of a transition is sampled given the previous draw's position.
    assignments = np.roll(trial.trace.mode_indices, -1)
    traces = [trial.trace.select_draws(assignments == k) for k in range(len(trial.modes))]
    modes = [_refit_mode(trace, mode) for trace, mode in zip(traces, trial.modes, strict=True)]
    yield modes
    mode_values = [trace.positions[:, trial.worst_coordinate] for trace in traces]
    widest = int(np.argmax([len(values) and len(values) * values.var() for values in mode_values]))
    in_first = _assign_two_clusters(mode_values[widest])
    if min(in_first.sum(), (~in_first).sum()) >= MIN_FIT_DRAWS:
        split_modes = [_refit_mode(traces[widest].select_draws(mask), modes[widest]) for mask in (in_first, ~in_first)]
        yield [*split_modes, *modes[:widest], *modes[widest + 1 :]]


def _refit_mode(trace: ChainTrace, mode: ModeApproximation) -> ModeApproximation:
    return fit_mode(trace, mode) if len(trace.positions) >= MIN_FIT_DRAWS else mode


def _assign_two_clusters(values: FloatArray) -> NDArray[np.bool_]:
    """Fit a two-component normal mixture to `values` by EM, and return which belong to the first component."""
    values = (values - values.mean()) / values.std()
    responsibilities = np.array([values < 0, values >= 0], dtype=float)
    for _ in range(30):
        weights = responsibilities / responsibilities.sum(axis=1, keepdims=True)
        squared_errors = (values - (weights * values).sum(axis=1, keepdims=True)) ** 2
        variances = (weights * squared_errors).sum(axis=1, keepdims=True) + 1e-9
        log_priors = np.log(responsibilities.mean(axis=1, keepdims=True))
        log_joint = log_priors - (np.log(variances) + squared_errors / variances) / 2
        responsibilities = np.exp(log_joint - np.logaddexp(*log_joint))
    return responsibilities[0] > 0.5
