"""Time and memory to load a network file, plan, and compute every marginal, as a function of the variable count."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import bayesppl as bp
from bayesppl.spec.parser.cpt_arrays import TableEntry
from benchmarks.harness import get_peak_megabytes, print_table, run_with_limits, time_call
from tests.bnlearn import sample_leaf_evidence

PARENT_FUNCTIONS = {"chain": lambda child: child - 1, "tree": lambda child: (child - 1) // 2, "star": lambda child: 0}
STATES = ("a", "b", "c")


def make_network(shape, size, rng):
    tables = rng.dirichlet(np.ones(len(STATES)), (size, len(STATES)))
    children = [TableEntry(f"v{k}", STATES, (f"v{PARENT_FUNCTIONS[shape](k)}",), tables[k]) for k in range(1, size)]
    return bp.Scenario.from_tables([TableEntry("v0", STATES, (), tables[0, 0]), *children])


def measure_network(path, queries):
    """Return the seconds for loading, the first query and a second query, and the added peak memory in megabytes."""
    bp.load(path.with_name("warm.bif"))
    load_kernels()
    before = get_peak_megabytes()
    load_seconds, scenario = time_call(bp.load, path)
    updater = bp.Updater(scenario)
    query_seconds = [
        time_call(lambda evidence=evidence: dict(updater.update(evidence).items()))[0] for evidence in queries
    ]
    return load_seconds, *query_seconds, get_peak_megabytes() - before


def load_kernels():
    """Load the linear and log-space kernels, by solving evidence that underflows as it does in large networks."""
    rare = {"variables": {"x": {"states": ["a", "b"], "p": {"a": "1e-250"}}}}
    bp.Updater(bp.Scenario.from_dict(rare)).update({"x": "a"})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000, 100_000])
    sizes, rng, rows = parser.parse_args().sizes, np.random.default_rng(), []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "network.bif"
        bp.save(make_network("chain", 3, rng), path.with_name("warm.bif"))
        for shape in PARENT_FUNCTIONS:
            for size in sizes:
                scenario = make_network(shape, size, rng)
                bp.save(scenario, path)
                load_seconds, first, subsequent, memory = run_with_limits(
                    measure_network, path, sample_leaf_evidence(scenario, rng, 2), seconds=120
                )
                microseconds = [1e6 * seconds / size for seconds in (load_seconds, first, subsequent)]
                rows.append([shape, f"{size:,}", load_seconds + first, *microseconds, 1e3 * memory / size])
    print("## Growth with the number of variables, half the leaves observed\n")
    per_variable = ["loading, µs", "planning and first query, µs", "further query, µs", "memory, kB"]
    print_table(["shape", "variables", "in all, s", *[f"{title} a variable" for title in per_variable]], rows)
    print("Growth is linear where the figures for one variable stay level.")


if __name__ == "__main__":
    main()
