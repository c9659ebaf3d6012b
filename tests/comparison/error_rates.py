"""Simulation of the sequential test on chains with a known stationary distribution, on the schedule of `check`.

The tests run a small study, and benchmarks/calibration.py runs the full one.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy import signal, special

import bayesppl as bp
from bayesppl.comparison.draws.layout import Draws, ElementId
from bayesppl.comparison.draws.weights import resample_draws
from bayesppl.comparison.sequential_test import FIRST_ANALYSIS_DRAWS, SequentialTest
from bayesppl.comparison.target import ComparisonTarget, build_target, solve_reference
from tests.comparison.known_chains import (
    DISCRETE_FAMILIES,
    ChainSimulator,
    apply_bias,
    build_scenario,
    generate_variables,
)

RESTARTED_FAMILY = "sticky, restarted at each analysis"
CONTINUOUS_FAMILY = "continuous, autoregressive"
INDEPENDENT_FAMILY = "rare, declared independent"
JOINT_FAMILY = "joint, autoregressive"
MIXED_FAMILY = "mixed, sticky"
WEIGHTED_FAMILY = "importance weights"
FAMILIES = (
    *DISCRETE_FAMILIES,
    RESTARTED_FAMILY,
    CONTINUOUS_FAMILY,
    INDEPENDENT_FAMILY,
    JOINT_FAMILY,
    MIXED_FAMILY,
    WEIGHTED_FAMILY,
)
STANDARD_NORMAL = {"dist": "Normal(mu=0, sigma=1)"}
NUMERIC_VARIABLES = {
    CONTINUOUS_FAMILY: {"v0": STANDARD_NORMAL},
    WEIGHTED_FAMILY: {"v0": STANDARD_NORMAL},
    JOINT_FAMILY: {"v0": STANDARD_NORMAL, "v1": STANDARD_NORMAL, "v2": {"dist": "Normal(mu=v0 * v1, sigma=1)"}},
    MIXED_FAMILY: {
        "v0": {"p": {"a": 0.3, "b": 0.7}},
        "v1": {"given": "v0", "dist": {"a": "Geometric(p=0.05)", "b": "Geometric(p=0.2)"}},
    },
}
TOLERANCE = 0.01
RUNS_PER_MODEL = 10

# The state count of each variable, for models of 2, 506 and 5,069 events.
SMALL_MODEL, MEDIUM_MODEL, LARGE_MODEL = [2], [2] * 7, [3] * 21 + [2] * 19


class Trial(NamedTuple):
    """A target and a sampler. `start_chains(chain_count, rng)` returns a function from a chain length to Draws."""

    target: ComparisonTarget
    start_chains: Callable
    max_draws: int
    restarts_chains: bool = False
    is_independent: bool = False


def build_full_target(scenario):
    """Return the comparison target for draws that contain every variable."""
    return build_target(solve_reference(scenario), {ElementId(name) for name in scenario.variables})


def build_discrete_trial(spec_variables, sampled_variables, max_draws, restarts_chains=False):
    simulator = ChainSimulator(sampled_variables)

    def start_chains(chain_count, rng):
        states = simulator.initialize_states(chain_count)
        return lambda draw_count: Draws.from_chains(
            simulator.draw_samples(
                simulator.initialize_states(chain_count) if restarts_chains else states, draw_count, rng
            )
        )

    return Trial(build_full_target(build_scenario(spec_variables)), start_chains, max_draws, restarts_chains)


@cache
def build_numeric_target(family):
    return build_full_target(bp.Scenario.from_dict({"variables": NUMERIC_VARIABLES[family]}))


def start_autoregression(autocorrelations, chain_count, rng):
    """Return a function that continues stationary AR(1) standard normals, with axes (variable, chain, draw)."""
    last_values = rng.normal(size=(len(autocorrelations), chain_count, 1))

    def draw_samples(draw_count):
        values = rng.standard_normal((len(autocorrelations), chain_count, draw_count))
        for index, rho in enumerate(autocorrelations):
            values[index] = signal.lfilter(
                [np.sqrt(1 - rho**2)], [1.0, -rho], values[index], zi=rho * last_values[index]
            )[0]
        last_values[:] = values[..., -1:]
        return values

    return draw_samples


def start_continuous_chains(autocorrelation, bias, chain_count, rng):
    """The shift makes P(v0 <= 0) differ by `bias`."""
    draw_normals = start_autoregression([autocorrelation], chain_count, rng)
    return lambda draw_count: Draws.from_chains({"v0": draw_normals(draw_count)[0] + special.ndtri(0.5 + bias)})


def start_joint_chains(autocorrelations, bias, chain_count, rng):
    """The correlation of v0 and v1 makes the probability that both are below their medians differ by `bias`."""
    draw_normals, correlation = start_autoregression(autocorrelations, chain_count, rng), np.sin(2 * np.pi * bias)

    def draw_samples(draw_count):
        first, second, noise = draw_normals(draw_count)
        second = correlation * first + np.sqrt(1 - correlation**2) * second
        return Draws.from_chains({"v0": first, "v1": second, "v2": first * second + noise})

    return draw_samples


def start_mixed_chains(stay_probability, bias, chain_count, rng):
    """A step keeps both variables with `stay_probability`, and is otherwise an independent draw."""
    last_values = np.full((2, chain_count, 1), -1)

    def draw_samples(draw_count):
        is_fresh = rng.random((chain_count, draw_count)) >= stay_probability
        is_fresh[:, 0] |= last_values[0, :, 0] < 0
        states = rng.random(fresh_count := is_fresh.sum()) >= 0.3 + bias
        fresh_values = np.stack([states, rng.geometric(np.where(states, 0.2, 0.05), fresh_count)])
        pool = np.concatenate([last_values[..., 0], fresh_values], axis=1)
        indices = np.where(
            is_fresh, chain_count - 1 + is_fresh.cumsum().reshape(is_fresh.shape), np.arange(chain_count)[:, None]
        )
        values = pool[:, np.maximum.accumulate(indices, axis=1)]
        last_values[:] = values[..., -1:]
        return Draws.from_chains({"v0": values[0], "v1": values[1]})

    return draw_samples


def start_weighted_chains(proposal_mean, proposal_sd, bias, chain_count, rng):
    def draw_samples(draw_count):
        scores = rng.standard_normal((chain_count, draw_count))
        values = proposal_mean + proposal_sd * scores
        log_weights = (scores**2 - (values - special.ndtri(0.5 + bias)) ** 2) / 2
        return resample_draws(Draws.from_chains({"v0": values}), log_weights.ravel(), "draws")[0]

    return draw_samples


def generate_numeric_trial(family, bias, rng):
    """Return a trial whose autocorrelation is from -0.58 to 0.999, or whose proposal is up to 4 times too wide."""
    rates = 10 ** rng.uniform(-3, 0.2, 3)
    start_chains = {
        CONTINUOUS_FAMILY: partial(start_continuous_chains, 1 - rates[0]),
        JOINT_FAMILY: partial(start_joint_chains, 1 - rates),
        MIXED_FAMILY: partial(start_mixed_chains, max(1 - rates[0], 0)),
        WEIGHTED_FAMILY: partial(start_weighted_chains, rng.uniform(0, 2), rng.uniform(1.2, 4)),
    }[family]
    max_draws = 512_000 if bias else 64_000 if family == CONTINUOUS_FAMILY else 32_000
    return Trial(build_numeric_target(family), partial(start_chains, bias), max_draws, family == WEIGHTED_FAMILY)


def generate_trial(family, state_counts, bias, rng):
    """Return a random trial. An unbiased one runs for about 200 holding times of its slowest variable, up to a cap."""
    if family in NUMERIC_VARIABLES:
        return generate_numeric_trial(family, bias, rng)
    if family == "slow drives fast" and len(state_counts) == 1:
        state_counts = [*state_counts, 2]
    variables = generate_variables(
        {RESTARTED_FAMILY: "sticky", INDEPENDENT_FAMILY: "rare"}.get(family, family), state_counts, rng
    )
    holding_time = 1 / (1 - max(variable.stay_probability for variable in variables))
    max_draws = int(np.clip(200 * holding_time, 128_000, 1_000_000 if len(state_counts) <= 2 else 256_000))
    if bias:  # Enough for a verdict, unless the autocorrelation puts one out of range.
        max_draws = 4_000_000 if holding_time < 30 else 256_000
    sampled_variables = apply_bias(variables, bias, rng) if bias else variables
    trial = build_discrete_trial(variables, sampled_variables, max_draws, family == RESTARTED_FAMILY)
    return trial._replace(is_independent=family == INDEPENDENT_FAMILY)


def iter_interim_results(trial, chain_count, tolerance, rng):
    test = SequentialTest(
        trial.target, tolerance, chain_count, FIRST_ANALYSIS_DRAWS, trial.is_independent, int(rng.integers(2**31))
    )
    draw_samples, total_draws = trial.start_chains(chain_count, rng), FIRST_ANALYSIS_DRAWS
    while test.batch_means.draw_count < 0.9 * trial.max_draws:
        chunk_length = -(-(total_draws - test.batch_means.draw_count) // chain_count)
        test.add_draws(draw_samples(chunk_length), trial.restarts_chains)
        yield (result := test.run_interim_analysis())
        total_draws = result.next_analysis_draws


def run_to_verdict(trial, chain_count, rng):
    for result in iter_interim_results(trial, chain_count, TOLERANCE, rng):
        if result.verdict != "inconclusive":
            break
    return result


def count_verdicts(trial, run_count, rng):
    """Count the verdicts. An "agree" with no visit to the biased state is counted as "unvisited"."""
    counts = Counter(runs=run_count)
    for _ in range(run_count):
        result = run_to_verdict(trial, int(rng.integers(1, 9)), rng)
        is_unvisited = result.estimates.frequency[0] == 0
        counts["unvisited" if result.verdict == "agree" and is_unvisited else result.verdict] += 1
    return counts


def get_state_counts(model_index):
    """Return the size of an unbiased model. Of every 100 models, 94 have at most two variables."""
    match model_index % 100:
        case 50:
            return LARGE_MODEL
        case 25:
            return [2] * 16
        case index if index % 20 == 10:
            return MEDIUM_MODEL
        case index:
            return [SMALL_MODEL, [3], [2, 2], [2, 3]][index % 4]


def run_unbiased_trials(family, model_index, seed):
    """Count false positives. No verdict stops a run, so every interim analysis can produce one."""
    rng = np.random.default_rng([seed, FAMILIES.index(family), model_index, 0])
    trial, counts = generate_trial(family, get_state_counts(model_index), 0.0, rng), Counter(runs=RUNS_PER_MODEL)
    for _ in range(RUNS_PER_MODEL):
        results = list(iter_interim_results(trial, int(rng.integers(1, 9)), 1e-6, rng))
        counts["analyses"] += len(results)
        counts["stuck"] += any(result.is_stuck.any() for result in results)
        counts["false_positive"] += any(
            result.verdict == "disagree"
            and (result.is_significant.any() or bool(result.outliers) or not result.is_stuck.any())
            for result in results
        )
    return counts


def run_biased_trials(family, model_index, seed):
    """Count verdicts on small models, which agree most easily. Half have a bias just above the tolerance."""
    rng = np.random.default_rng([seed, FAMILIES.index(family), model_index, 1])
    bias = 0.011 if model_index % 2 else rng.uniform(0.011, 0.02)
    state_counts = [SMALL_MODEL, SMALL_MODEL, [3], [2, 2]][model_index // 2 % 4]
    return count_verdicts(generate_trial(family, state_counts, bias, rng), RUNS_PER_MODEL, rng)


def run_study(run_trials, family, run_count, seed, map_function=map):
    """Sum the counts of `run_trials(family, model_index, seed)` over enough models for `run_count` runs."""
    model_count = -(-run_count // RUNS_PER_MODEL)
    return sum(map_function(run_trials, [family] * model_count, range(model_count), [seed] * model_count), Counter())
