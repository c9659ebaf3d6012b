"""Benchmark BIF loading against pyAgrum on the 24 bnlearn networks, and YAML loading as a function of spec size."""

import argparse
import gzip
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pyagrum

import bayesppl as bp
from bayesppl.spec.parser.cpt_arrays import TableEntry
from benchmarks import harness
from tests import bnlearn

MIN_SECONDS_PER_NETWORK = 1.0
MIN_REPEAT_COUNT = 5
SIZE_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)


def measure_median_milliseconds(functions):
    """Time the functions in interleaved order, so that machine load affects them equally."""
    timings = [[] for _ in functions]
    while len(timings[0]) < MIN_REPEAT_COUNT or sum(map(sum, timings)) < MIN_SECONDS_PER_NETWORK:
        for function, durations in zip(functions, timings, strict=True):
            durations.append(harness.time_call(function)[0])
    return [1000 * statistics.median(durations) for durations in timings]


def compute_max_difference(scenario, network):
    """Return the largest absolute difference between the tables of `scenario` and of pyAgrum's `network`."""
    pyagrum_variables = bp.from_pyagrum(network).variables
    differences = []
    for name, variable in scenario.variables.items():
        axes = [pyagrum_variables[name].parents.index(parent) for parent in variable.parents]
        differences.append(np.abs(pyagrum_variables[name].cpd.values.transpose(*axes, -1) - variable.cpd.values).max())
    return float(max(differences))


def benchmark_network(path):
    scenario = bp.load(path)
    description = [path.stem, len(scenario.variables), path.stat().st_size / 1000]
    try:
        difference = compute_max_difference(scenario, pyagrum.loadBN(str(path)))
    except pyagrum.GumException:
        return [*description, *measure_median_milliseconds([lambda: bp.load(path)]), "parse error", "", ""]
    bayesppl_ms, pyagrum_ms = measure_median_milliseconds([lambda: bp.load(path), lambda: pyagrum.loadBN(str(path))])
    return [*description, bayesppl_ms, pyagrum_ms, pyagrum_ms / bayesppl_ms, difference]


def benchmark_bif_loading(options, directory):
    rows = []
    for name in options.only:
        path = directory / f"{name}.bif"
        path.write_bytes(gzip.decompress(bnlearn.get_network_path(name, options.networks).read_bytes()))
        rows.append(benchmark_network(path))
    print("Median time to load and validate uncompressed BIF. pyAgrum reads numbers in single precision.\n")
    header = ["network", "variables", "kB", "bayesppl ms", "pyAgrum ms", "speedup", "max difference"]
    harness.print_table(header, sorted(rows, key=lambda row: row[2]))
    speedups = [row[5] for row in rows if row[5]]
    mean_speedup = harness.compute_geometric_mean(speedups)
    print(f"Geometric mean speedup over the {len(speedups)} networks that both read: {mean_speedup:.2f}\n")


def measure_load_seconds(path):
    bp.example("office")  # Excludes import time from the measurement.
    return harness.time_call(bp.load, path)[0]


def benchmark_spec_scaling(scenario, directory):
    entries = [
        TableEntry(variable.name, variable.states, variable.parents, variable.cpd.weights)
        for variable in scenario.variables.values()
    ]
    rows, path = [], directory / "subnetwork.yaml"
    for fraction in SIZE_FRACTIONS:
        subnetwork = entries[: max(1, round(fraction * len(entries)))]
        bp.save(bp.Scenario.from_tables(subnetwork), path)
        cell_count, megabytes = sum(entry.weights.size for entry in subnetwork), path.stat().st_size / 1e6
        # Each run uses a new process, so that caches are cold.
        seconds = min(harness.run_with_limits(measure_load_seconds, path) for _ in range(2))
        rows.append([len(subnetwork), cell_count, megabytes, seconds, seconds / megabytes])
    print("Time to load prefixes of the network from YAML. Scaling is linear if the last column is constant.\n")
    harness.print_table(["variables", "cells", "MB", "seconds", "seconds per MB"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    harness.add_options(parser)
    parser.add_argument("--spec", default="diabetes", choices=bnlearn.NETWORK_NAMES, metavar="NAME")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmark_bif_loading(options, Path(directory))
        benchmark_spec_scaling(bnlearn.load_network(options.spec, options.networks), Path(directory))


if __name__ == "__main__":
    main()
