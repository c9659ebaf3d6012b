"""Measure the verdict's error rates and power on chains with a known stationary distribution.

    python -m benchmarks.calibration                      # false "disagree", 3,000 runs of each family
    python -m benchmarks.calibration --parts agreements   # false "agree"
    python -m benchmarks.calibration --parts power

Every run uses the sequential test and the schedule of interim analyses that `check` uses.
"""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from scipy import special

from benchmarks.harness import print_table
from tests.comparison import error_rates
from tests.comparison.error_rates import FAMILIES, LARGE_MODEL, MEDIUM_MODEL, SMALL_MODEL
from tests.comparison.known_chains import VariableSpec, apply_bias

PARTS = ("alarms", "agreements", "power")
WORST_CASE_STAY_PROBABILITIES = (0.98, 0.995, 0.999, 0.9999)

# Column titles by counter key. The last column of each table counts the errors.
UNBIASED_COLUMNS = {
    "runs": "runs",
    "analyses": "interim analyses",
    "stuck": "reported as stuck",
    "false_positive": 'false "disagree"',
}
BIASED_COLUMNS = {
    "runs": "runs",
    "disagree": "disagree",
    "inconclusive": "inconclusive",
    "unvisited": "agree, state never visited",
    "agree": 'false "agree"',
}


def format_upper_bound(error_count, run_count):
    """Return the one-sided 95% Clopper-Pearson bound on the error rate."""
    if error_count == run_count:
        return "1"
    return f"{special.betaincinv(error_count + 1, run_count - error_count, 0.95):.5f}"


def print_error_rates(title, columns, counts_by_family):
    error_key = list(columns)[-1]
    rows = [
        [family, *(f"{counts[key]:,}" for key in columns), format_upper_bound(counts[error_key], counts["runs"])]
        for family, counts in counts_by_family.items()
    ]
    print_table([title, *columns.values(), "rate, at most (95%)"], rows)


def run_worst_case(stay_probability, run_count, seed):
    """Count verdicts on the hardest known case: a sticky sampler gives 0.0111 to a state of probability 0.0001."""
    rng = np.random.default_rng([seed, round(1 / (1 - stay_probability))])
    variables = [VariableSpec(np.array([[1e-4, 1 - 1e-4]]), stay_probability=stay_probability)]
    trial = error_rates.build_discrete_trial(variables, apply_bias(variables, 0.011, rng), 1_000_000)
    return error_rates.count_verdicts(trial, run_count, rng)


def measure_power(state_counts, bias, run_count, seed):
    """Return a table row for independent draws of equiprobable states, which have the largest variance."""
    rng = np.random.default_rng([seed, len(state_counts), round(1000 * bias)])
    variables = [VariableSpec(np.full((1, count), 1 / count)) for count in state_counts]
    trial = error_rates.build_discrete_trial(variables, apply_bias(variables, bias, rng), 4_000_000)
    results = [error_rates.run_to_verdict(trial, 4, rng) for _ in range(run_count)]
    verdicts = Counter(result.verdict for result in results)
    draw_counts = np.round(np.percentile([result.estimates.draw_count for result in results], [50, 95]), -3)
    cells = (len(trial.target.events.exact), run_count, verdicts["agree"], verdicts["disagree"], *draw_counts)
    return [f"{bias:g}", *(f"{cell:,.0f}" for cell in cells)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=3000, help="per family; 3,000 can bound a rate at 0.001")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=FAMILIES, metavar="FAMILY")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:1])
    options = parser.parse_args()
    with ProcessPoolExecutor(options.jobs) as pool:
        run_study = partial(error_rates.run_study, run_count=options.runs, seed=options.seed, map_function=pool.map)
        if "alarms" in options.parts:
            counts = {}
            for family in options.only:
                counts[family] = run_study(error_rates.run_unbiased_trials, family)
                print(family, dict(counts[family]), sep=": ", file=sys.stderr)
            print_error_rates("unbiased chains", UNBIASED_COLUMNS, counts)
        if "agreements" in options.parts:
            counts = {family: run_study(error_rates.run_biased_trials, family) for family in options.only}
            names = [f"rare, stay probability {probability}" for probability in WORST_CASE_STAY_PROBABILITIES]
            run_case = partial(run_worst_case, run_count=options.runs, seed=options.seed)
            if "rare and sticky" in options.only:
                counts.update(zip(names, pool.map(run_case, WORST_CASE_STAY_PROBABILITIES), strict=True))
            print_error_rates("biased chains", BIASED_COLUMNS, counts)
        if "power" in options.parts:
            cases = [
                (state_counts, bias, 20 if state_counts is LARGE_MODEL else 200, options.seed)
                for bias in (0, 0.005, 0.011, 0.015, 0.05)
                for state_counts in (SMALL_MODEL, MEDIUM_MODEL, LARGE_MODEL)
            ]
            header = ["bias", "events", "runs", "agree", "disagree", "draws, median", "draws, 95th percentile"]
            print_table(header, list(pool.map(measure_power, *zip(*cases, strict=True))))


if __name__ == "__main__":
    main()
