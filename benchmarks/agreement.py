"""Run `check` on the 24 networks with random evidence on half the leaves, and report verdicts and peak memory.

`--max-cells 16` forces a Markov chain over small blocks. Each network runs in a separate process.
"""

import argparse
import secrets
import sys

import numpy as np

import bayesppl as bp
from benchmarks import harness
from tests import bnlearn

STARTUP_TIMEOUT = 120


def run_checks(name, directory, seeds, max_cells, max_seconds):
    network, results = bnlearn.load_network(name, directory), []
    for seed in seeds:
        (evidence,) = bnlearn.sample_leaf_evidence(network, np.random.default_rng(seed))
        try:
            report = bp.check(network.observe(evidence), seed=seed, max_cells=max_cells, max_seconds=max_seconds)
        except bp.BayespplError as error:
            results.append((f"refused ({str(error)[:50]})", False, 0, np.nan))
        else:
            results.append((report.verdict, report.run.independent, report.draws, compute_max_error(report)))
    return results, harness.get_peak_megabytes()


def compute_max_error(report):
    result = report.to_dict()
    return max(
        abs(frequency - result["posterior"][name][state])
        for name, row in result["sampled"].items()
        for state, frequency in row.items()
    )


def benchmark_network(name, options, seeds):
    arguments = (name, options.networks, seeds, options.max_cells, options.max_seconds)
    try:
        timeout = len(seeds) * (options.max_seconds + STARTUP_TIMEOUT)
        results, peak_megabytes = harness.run_with_limits(run_checks, *arguments, seconds=timeout, start="fork")
    except harness.ResourceLimitError as error:
        return [name, str(error), "", "", "", ""]
    verdict_names, is_independent, draw_counts, errors = zip(*results, strict=True)
    markov_chain_count = is_independent.count(False)
    return [
        name,
        ", ".join(verdict_names),
        f"{markov_chain_count} of {len(seeds)}",
        f"{max(draw_counts):,}",
        f"{np.fmax.reduce(errors):.4f}",
        f"{peak_megabytes:,.0f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    harness.add_options(parser)
    parser.add_argument("--seeds", type=int, default=3, help="number of seeds")
    parser.add_argument("--max-cells", type=int)
    parser.add_argument("--max-seconds", type=float, default=120, help="timeout of each check")
    options = parser.parse_args()
    first_seed = secrets.randbelow(2**31) if options.seed is None else options.seed
    seeds = range(first_seed, first_seed + options.seeds)
    print(f"Seeds {first_seed} to {seeds[-1]}; max_cells {options.max_cells or 'by default'}.\n")
    bp.check(bp.example("office"))  # Import the libraries once, before forking.
    header = ["network", "verdicts", "as a Markov chain", "max draws", "largest error", "peak MB"]
    rows = []
    for name in options.only:
        rows.append(benchmark_network(name, options, seeds))
        print(*rows[-1], sep="; ", file=sys.stderr)
    harness.print_table(header, rows)


if __name__ == "__main__":
    main()
