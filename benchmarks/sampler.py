"""Blocked Gibbs sampling against JAGS and PyMC's default steps: minimum ESS per second, on the same cores.

Each sampler runs four chains. The peers are initialized at draws of bayesppl, which favors them.
Setup time is reported separately.
"""

import argparse
import os
import secrets
import time
from functools import partial
from typing import NamedTuple

import numpy as np

import bayesppl as bp
from bayesppl.mcmc.chains import start_chains
from bayesppl.mcmc.libraries import import_arviz, pm, suppress_library_warnings
from bayesppl.spec.ir.variables import NoisyOrCPD
from benchmarks import harness
from benchmarks.harness import ResourceLimitError, compute_geometric_mean, print_table, run_with_limits, time_call
from benchmarks.jags import run_jags
from benchmarks.large_models import STRONG_AGREEMENT, WEAK_AGREEMENT, build_diagnosis_network, build_grid
from tests import bnlearn

CHAIN_COUNT, CORE_COUNT = 4, min(4, os.process_cpu_count())
# PyMC's default steps take minutes to compile on the larger networks.
PYMC_NETWORKS = ("asia", "sachs", "child", "alarm")
ESS_BATCH_COUNT, SCREENING_BATCH_COUNT = 250, 40
MAX_SCREENED_STATES, MIN_STATE_FREQUENCY = 40, 0.01


class SamplerRun(NamedTuple):
    """`draws` maps each variable name to state indices with axes (chain, draw)."""

    setup_seconds: float
    sampling_seconds: float
    draws: dict


def run_bayesppl(scenario, draw_count, seed):
    setup_seconds, chains = time_call(start_chains, scenario, "block", CHAIN_COUNT, seed)
    return SamplerRun(setup_seconds, *time_call(chains.draw_samples, draw_count))


def run_pymc(scenario, initial_states, draw_count, seed):
    with suppress_library_warnings():
        start_time, model = time.perf_counter(), bp.to_pymc(scenario)
        points = [{name: int(states[chain]) for name, states in initial_states.items()} for chain in range(CHAIN_COUNT)]
        options = {"progressbar": False, "compute_convergence_checks": False, "random_seed": seed, "initvals": points}
        posterior = pm.sample(
            draw_count, tune=0, chains=CHAIN_COUNT, cores=CORE_COUNT, model=model, **options
        ).posterior
    seconds = posterior.attrs["sampling_time"]
    return (
        time.perf_counter() - start_time - seconds,
        seconds,
        {name: posterior[name].values for name in initial_states},
    )


def run_peer(function, *arguments, **options):
    """Return the peer's SamplerRun, or the message of the limit that it exceeded."""
    try:
        return SamplerRun(*function(*arguments, **options))
    except ResourceLimitError as error:
        return str(error)


def find_slowest_indicators(run):
    """Return indicators (chain, draw) of the non-rare states whose batch means have the highest relative variance."""
    candidates = []
    for name, draws in run.draws.items():
        batches = np.array_split(draws.ravel(), SCREENING_BATCH_COUNT)
        means = np.array([np.bincount(batch, minlength=draws.max() + 1) / len(batch) for batch in batches])
        frequencies = means.mean(axis=0)
        for state in np.flatnonzero((frequencies > MIN_STATE_FREQUENCY) & (frequencies < 1 - MIN_STATE_FREQUENCY)):
            candidates.append((means[:, state].var() / (frequencies[state] * (1 - frequencies[state])), name, state))
    return [run.draws[name] == state for _, name, state in sorted(candidates, reverse=True)[:MAX_SCREENED_STATES]]


def compute_ess(indicator):
    """Return ArviZ's ESS of the batch means, rescaled to single draws."""
    batch_size = max(1, indicator.shape[1] // ESS_BATCH_COUNT)
    truncated = indicator[:, : indicator.shape[1] // batch_size * batch_size]
    means = truncated.reshape(CHAIN_COUNT, -1, batch_size).mean(axis=-1)
    return min(indicator.size, float(import_arviz().ess(means, method="mean")) * indicator.var() / means.var())


def compute_ess_rate(run):
    return min(map(compute_ess, find_slowest_indicators(run)), default=np.nan) / run.sampling_seconds


def compute_max_r_hat(run):
    with suppress_library_warnings():
        r_hats = [import_arviz().rhat(indicator * 1.0, method="split") for indicator in find_slowest_indicators(run)]
    return max(map(float, r_hats), default=np.nan)


def compute_max_error(run, exact):
    return max(
        np.abs(np.bincount(draws.ravel(), minlength=len(exact[name])) / draws.size - list(exact[name].values())).max()
        for name, draws in run.draws.items()
    )


def compare_with_peer(peer_run, own_rate, compute_accuracy):
    """Return the peer's table cells, and the ratio of bayesppl's ESS rate to the peer's."""
    if isinstance(peer_run, str):
        return [peer_run, "", "", ""], None
    peer_rate = compute_ess_rate(peer_run)
    return [peer_run.setup_seconds, peer_rate, compute_accuracy(peer_run), own_rate / peer_rate], own_rate / peer_rate


def get_final_states(run):
    return {name: draws[:, -1] for name, draws in run.draws.items()}


def benchmark_networks(options, rng):
    rows, ratios = {"JAGS": [], "stock PyMC": []}, {"JAGS": [], "stock PyMC": []}
    for name in options.only:
        scenario = bnlearn.load_network(name, options.networks)
        scenario = scenario.observe(bnlearn.sample_leaf_evidence(scenario, rng)[0])
        size, compute_error = len(scenario.variables), partial(compute_max_error, exact=bp.solve(scenario))
        run = run_bayesppl(scenario, max(10_000, 5_000_000 // size), options.seed)
        own_rate, states = compute_ess_rate(run), get_final_states(run)
        own_cells = [name, run.setup_seconds, own_rate, compute_error(run)]
        draw_count = int(np.clip(400_000 // size, 400, 40_000))
        peer_runs = {"JAGS": run_peer(run_jags, scenario, states, draw_count, CORE_COUNT, options.seed, options.cap)}
        if name in options.stock:
            arguments = (run_pymc, scenario, states, 8000 // size, options.seed)
            peer_runs["stock PyMC"] = run_peer(run_with_limits, *arguments, seconds=6 * options.cap, gigabytes=32)
        for peer, peer_run in peer_runs.items():
            peer_cells, ratio = compare_with_peer(peer_run, own_rate, compute_error)
            rows[peer].append(own_cells + peer_cells)
            ratios[peer] += [ratio] if ratio and np.isfinite(ratio) else []
    for peer, peer_ratios in ratios.items():
        if not rows[peer]:
            continue
        print_table(["network", "setup s", "ESS/s", "error", f"{peer}: setup s", "ESS/s", "error", "ratio"], rows[peer])
        minimum, mean = min(peer_ratios, default=np.nan), compute_geometric_mean(peer_ratios)
        print(f"Against {peer}: minimum {minimum:,.0f}x, geometric mean {mean:,.0f}x.\n")


def benchmark_intractable_models(options, rng):
    side, disease_count = options.side, 5 * options.side
    models = {
        f"{side} x {side} grid, weak": (build_grid(side, WEAK_AGREEMENT, rng), 1000),
        f"{side} x {side} grid, strong": (build_grid(side, STRONG_AGREEMENT, rng), 1500),
        f"{disease_count} diseases": (build_diagnosis_network(disease_count, 5 * disease_count // 2, rng), 400),
    }
    rows = []
    for name, (scenario, draw_count) in models.items():
        run = run_bayesppl(scenario, 4 * draw_count, options.seed)
        own_rate, states = compute_ess_rate(run), get_final_states(run)
        peer_run = run_peer(run_jags, scenario, states, draw_count, CORE_COUNT, options.seed, 6 * options.cap)
        peer_cells, _ = compare_with_peer(peer_run, own_rate, compute_max_r_hat)
        rows.append([name, run.setup_seconds, own_rate, compute_max_r_hat(run), *peer_cells])
    print_table(["model", "setup s", "ESS/s", "R-hat", "JAGS: setup s", "ESS/s", "R-hat", "ratio"], rows)


def benchmark_scaling(options, rng):
    """Use `max_cells=1`, so that every model size gets single-site sweeps."""
    rows, side = [], options.side
    models = [("grid", build_grid(n, STRONG_AGREEMENT, rng)) for n in (side // 2, side, 3 * side // 2)]
    models += [("diseases", build_diagnosis_network(n, 5 * n // 2, rng)) for n in (5 * side // 2, 5 * side, 10 * side)]
    for name, scenario in models:
        setup_seconds, chains = time_call(start_chains, scenario, "block", CHAIN_COUNT, options.seed, 1)
        microseconds = time_call(chains.draw_samples, 1000)[0] / CHAIN_COUNT * 1000
        arc_count = count_active_arcs(scenario)
        nanoseconds_per_arc = 1000 * microseconds / max(1, arc_count)
        rows.append([name, len(scenario.variables), arc_count, setup_seconds, microseconds, nanoseconds_per_arc])
    print_table(["model", "variables", "active arcs", "setup s", "µs per draw", "ns per draw and arc"], rows)


def count_active_arcs(scenario):
    """Exclude the arcs into noisy-or effects that are observed absent, which factorize into the causes' priors."""
    absent = {name for name, evidence in scenario.evidence.items() if evidence.value == 1}
    return sum(
        len(variable.parents)
        for name, variable in scenario.variables.items()
        if not (isinstance(variable.cpd, NoisyOrCPD) and name in absent)
    )


def time_check(scenario):
    seconds, report = time_call(bp.check, scenario)
    return seconds, report.verdict


def time_pymc_sample(scenario):
    with suppress_library_warnings():
        return time_call(lambda: pm.sample(model=bp.to_pymc(scenario), progressbar=False))[0], ""


def benchmark_check(options, rng):
    """Time each in a new process, after its imports. The faster of two runs counts, so the compiler caches are warm."""
    scenario = bnlearn.load_network("alarm", options.networks).observe({"BP": "LOW", "HRBP": "HIGH"})
    (own_seconds, verdict), (peer_seconds, _) = (
        min(run_with_limits(function, scenario, seconds=300, gigabytes=32) for _ in range(2))
        for function in (time_check, time_pymc_sample)
    )
    header = ["check on alarm, s", "verdict", "stock pm.sample, s", "ratio"]
    print_table(header, [[own_seconds, verdict, peer_seconds, peer_seconds / own_seconds]])


BENCHMARKS = {
    "networks": benchmark_networks,
    "large": benchmark_intractable_models,
    "scaling": benchmark_scaling,
    "check": benchmark_check,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    harness.add_options(parser)
    parser.add_argument("--parts", nargs="+", default=list(BENCHMARKS), choices=list(BENCHMARKS))
    parser.add_argument("--stock", nargs="*", default=PYMC_NETWORKS, metavar="NAME", help="networks to run PyMC on")
    parser.add_argument("--cap", type=float, default=15, help="JAGS timeout per network in seconds; 6 times elsewhere")
    parser.add_argument("--side", type=int, default=40, help="grid side length, at least 8; 5 diseases per unit")
    options = parser.parse_args()
    options.seed = secrets.randbelow(2**31) if options.seed is None else options.seed
    print(f"Seed {options.seed}; {CHAIN_COUNT} chains on {CORE_COUNT} cores.\n")
    for max_cells in (None, 1):  # Load the kernels.
        start_chains(bp.example("asia").observe({"dysp": "yes"}), max_cells=max_cells).draw_samples(10)
    for name, run_benchmark in BENCHMARKS.items():
        if name in options.parts:
            run_benchmark(options, np.random.default_rng(options.seed))


if __name__ == "__main__":
    main()
