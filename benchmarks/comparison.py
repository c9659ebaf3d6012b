"""Time `compare` against ArviZ's `ess` on the indicator of each event.

python -m benchmarks.comparison
"""

import argparse
from functools import partial

import numpy as np

import bayesppl as bp
from bayesppl.mcmc.libraries import import_arviz
from benchmarks.harness import print_table, time_call
from tests.comparison.known_chains import ChainSimulator, VariableSpec, build_scenario

CHAIN_COUNT = 4


def generate_models(rng):
    """Return models of about 5,000 events. Counting is slowest where the events are spread over many variables."""

    def generate_variable(state_count, parent=-1):
        rows = rng.dirichlet(np.ones(state_count), 1 if parent < 0 else state_count)
        return VariableSpec(0.1 + (1 - 0.1 * state_count) * rows, parent, stay_probability=0.5 * (parent < 0))

    return {
        "40 variables, all pairs": [generate_variable(3 if index < 21 else 2) for index in range(40)],
        "a chain of 800 variables": [generate_variable(2, index - 1) for index in range(800)],
        "2,500 independent variables": [generate_variable(2) for _ in range(2500)],
    }


def time_arviz_ess(report, draws, sample_size, method, rng):
    """Return the seconds for all events, extrapolated from `sample_size` of them. Building indicators is not timed."""
    seconds, compute_ess = 0.0, partial(import_arviz().ess, method=method)
    for index in rng.choice(len(report.events), sample_size, replace=False):
        event = report.events[index]
        matches = [
            draws[name] == report.scenario.variables[name].states.index(state)
            for name, state in zip(event.names, event.states, strict=True)
        ]
        seconds += time_call(compute_ess, np.all(matches, axis=0) * 1.0)[0]
    return seconds * len(report.events) / sample_size


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=100_000, help="draws in each of 4 chains")
    parser.add_argument("--timed-events", type=int, default=100, help="number of events on which az.ess is timed")
    options = parser.parse_args()
    rng, rows = np.random.default_rng(1), []
    for name, variables in generate_models(rng).items():
        scenario, simulator = build_scenario(variables), ChainSimulator(variables)
        draws = simulator.draw_samples(simulator.initialize_states(CHAIN_COUNT), options.draws, rng)
        # Warm-up: imports the libraries and loads the kernels.
        bp.compare(build_scenario(variables[:3]), {key: draws[key] for key in ("v0", "v1", "v2")})
        compare_seconds, report = time_call(bp.compare, scenario, draws)
        row = [name, f"{len(report.events):,}", report.verdict, compare_seconds]
        for method in ("mean", "bulk"):
            arviz_seconds = time_arviz_ess(report, draws, options.timed_events, method, rng)
            row += [arviz_seconds, arviz_seconds / compare_seconds]
        rows.append(row)
    print(f"{CHAIN_COUNT} chains of {options.draws:,} draws. `compare` includes the exact solve and the report.")
    print(f"az.ess is timed on {options.timed_events} random events and extrapolated to all.\n")
    arviz_columns = ['az.ess(method="mean"), s', "ratio", "az.ess, default, s", "ratio"]
    print_table(["model", "events", "verdict", "compare, s", *arviz_columns], rows)


if __name__ == "__main__":
    main()
