"""The lowest bulk ESS for each CPU second, beside nutpie and NumPyro, with 4 chains.

Each run has its own process, pinned to one core. Warmup counts for all. The peers' compilation counts only in the time
to 1,000 effective draws. bayesppl's time is that of `sample`, which builds and traces the model, once its cached
kernels are loaded.
"""

import argparse
import json
import logging
import os
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bayesppl.utils.file_io import write_atomically
from benchmarks.continuous_models import HELD_OUT_MODELS, MODELS
from benchmarks.continuous_peers import CHAIN_COUNT, PEERS, start_timer
from benchmarks.harness import ResourceLimitError, compute_geometric_mean, print_table, run_with_limits

ALL_MODELS = MODELS | HELD_OUT_MODELS


class RunResult(NamedTuple):
    """The times are CPU seconds. `moments` holds the mean and the standard deviation of each scalar parameter."""

    min_ess: float
    compilation_seconds: float
    sampling_seconds: float
    moments: dict[str, list[float]]

    @property
    def ess_rate(self):
        return self.min_ess / self.sampling_seconds

    @property
    def seconds_to_1000(self):
        """The compilation, and the run extended in proportion if its ESS is below 1,000."""
        return self.compilation_seconds + self.sampling_seconds * max(1, 1000 / self.min_ess)


def run_bayesppl(model, draw_count, seed):
    import pandas as pd

    import bayesppl as bp

    bp.sample(bp.example("eight_schools"), seed=seed)  # Loads the kernels, which are compiled once for all models.
    scenario = bp.Scenario.from_dict({"variables": model.variables, "data": pd.DataFrame(model.columns)})
    start = start_timer()
    posterior = bp.sample(scenario, draw_count, CHAIN_COUNT, seed).posterior
    seconds = time.process_time() - start
    return {name: array.values for name, array in posterior.data_vars.items() if array.dtype.kind == "f"}, 0.0, seconds


def measure_run(sampler, name, draw_count, seed):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    from bayesppl.mcmc.diagnostics import compute_ess, normalize_ranks, split_chains

    model = ALL_MODELS[name](np.random.default_rng(seed))
    draws, *seconds = (PEERS | {"bayesppl": run_bayesppl})[sampler](model, draw_count, seed)
    elements = np.concatenate([array.reshape(CHAIN_COUNT, draw_count, -1).T for array in draws.values()]).mT
    min_ess = min(
        float(compute_ess(normalize_ranks(split_chains(elements[start : start + 500]))).min())
        for start in range(0, len(elements), 500)
    )
    moments = {key: [float(array.mean()), float(array.std())] for key, array in draws.items() if array.ndim == 2}
    return RunResult(min_ess, *seconds, moments)


def get_result(sampler, name, options):
    """Run `sampler`, unless it is a peer whose result is in the cache. Return None if it exceeds a limit."""
    key, uses_cache = f"{sampler} {name} {options.draws} {options.seed}", options.cache and sampler in PEERS
    cache = json.loads(options.cache.read_text()) if uses_cache and options.cache.exists() else {}
    if key not in cache:
        arguments = sampler, name, options.draws, options.seed
        try:
            cache[key] = run_with_limits(measure_run, *arguments, seconds=options.cap, gigabytes=64)
        except ResourceLimitError as error:
            print(f"{sampler} on {name}: {error}", flush=True)
            return None
        if uses_cache:
            with write_atomically(options.cache) as path:
                path.write_text(json.dumps(cache))
    return RunResult(*cache[key])


def compare_samplers(names, options):
    rows, rate_ratios, time_ratios = [], [], []
    for name in names:
        results = {sampler: get_result(sampler, name, options) for sampler in ("bayesppl", *options.peers)}
        own, peers = results["bayesppl"], [results[peer] for peer in options.peers if results[peer]]
        rows.append([name, *(result.ess_rate if result else "" for result in results.values())])
        if not (own and peers):
            rows[-1] += [""] * 3
            continue
        fastest = max(peers, key=lambda peer: peer.ess_rate)
        rate_ratios.append(own.ess_rate / fastest.ess_rate)
        time_ratios.append(own.seconds_to_1000 / min(peer.seconds_to_1000 for peer in peers))
        difference = max(abs(fastest.moments[key][0] - mean) / std for key, (mean, std) in own.moments.items())
        rows[-1] += [rate_ratios[-1], time_ratios[-1], difference]
    means = map(compute_geometric_mean, (rate_ratios, time_ratios))
    rows.append(["Geometric mean", *[""] * (1 + len(options.peers)), *means, ""])
    header = ["Model", *(f"{sampler}, ESS/s" for sampler in ("bayesppl", *options.peers)), "Times the faster peer"]
    print_table([*header, "Time to 1,000 ESS, relative to the peer's", "Means differ, in sd"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(ALL_MODELS), default=list(ALL_MODELS))
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--cache", type=Path, help="JSON file of the peers' results, by model, --draws and --seed")
    parser.add_argument("--draws", type=int, default=1000, help="for each chain")
    parser.add_argument("--cap", type=float, default=900, help="timeout of one run, in seconds")
    parser.add_argument("--seed", type=int, help="of the data and the chains; default: random")
    options = parser.parse_args()
    if options.seed is None:
        options.seed = int(np.random.default_rng().integers(2**31))
    for title, models in (("Models used in tuning", MODELS), ("Held-out models", HELD_OUT_MODELS)):
        if names := [name for name in options.only if name in models]:
            print(f"{title}, seed {options.seed}.\n", flush=True)
            compare_samplers(names, options)


if __name__ == "__main__":
    main()
