"""Measure the error rates, the power and the speed of `calibrate_sampler`.

python -m benchmarks.sampler_calibration --parts rule verdicts --runs 300
python -m benchmarks.sampler_calibration --parts speed
"""

import argparse
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import bayesppl as bp
from benchmarks.harness import print_table
from tests.comparison.calibration.known_samplers import (
    DIAGNOSIS,
    NORMAL_MEAN,
    DiagnosisSampler,
    NormalMeanSampler,
    simulate_analyses,
)

PARTS = ("rule", "verdicts", "speed")
VERDICTS = ("agree", "disagree", "inconclusive")
CASES = {
    "correct, independent": (NORMAL_MEAN, NormalMeanSampler()),
    "correct, autocorrelation 0.9": (NORMAL_MEAN, NormalMeanSampler(autocorrelation=0.9)),
    "correct, autocorrelation -0.7": (NORMAL_MEAN, NormalMeanSampler(autocorrelation=-0.7)),
    "correct, two states, autocorrelation 0.8": (DIAGNOSIS, DiagnosisSampler(autocorrelation=0.8)),
    "ignores the data": (NORMAL_MEAN, NormalMeanSampler(ignores_data=True)),
    "ignores the data, two states": (DIAGNOSIS, DiagnosisSampler(ignores_data=True)),
    "half the variance": (NORMAL_MEAN, NormalMeanSampler(variance_ratio=0.5)),
    "bias of 0.3 sd": (NORMAL_MEAN, NormalMeanSampler(bias=0.3)),
}


def measure_rule(run_count, seed):
    """Apply every interim analysis to ranks with a known distribution, without stopping and without any allowance."""
    rng = np.random.default_rng(seed)
    alarms = sum(any(item.disagrees.any() for item in simulate_analyses(0.0, rng)) for _ in range(run_count))
    agreements = sum(any(item.bounds.max() <= 0.1 for item in simulate_analyses(0.1, rng)) for _ in range(run_count))
    rows = [("uniform", "disagree", run_count, alarms), ("error of 0.1", "agree", run_count, agreements)]
    print_table(("ranks", "false verdict", "runs", "count"), rows)


def run_case(name, seed):
    report = bp.calibrate_sampler(*CASES[name], seed=seed)
    return report.verdict, report.replicates


def iter_verdict_rows(run_count, seed, process_count):
    with ProcessPoolExecutor(process_count) as executor:
        for name in CASES:
            results = executor.map(partial(run_case, name), range(seed, seed + run_count))
            verdicts, replicate_counts = zip(*results, strict=True)
            counts = Counter(verdicts)
            yield name, run_count, *(counts[verdict] for verdict in VERDICTS), int(np.median(replicate_counts))


def measure_speed(replicate_count, pymc_replicate_count, seed):
    """Compare CPU seconds per replicate on eight schools, after one run that fills the compilation caches."""
    import pymc as pm

    scenario, rng = bp.example("eight_schools"), np.random.default_rng(seed)
    errors = scenario.data.numbers["se"]

    def sample_with_pymc(**options):
        effects = rng.normal(rng.normal(0, 5), abs(5 * rng.standard_cauchy()), len(errors))
        with pm.Model():
            mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
            theta = pm.Normal("theta", mu, tau, shape=len(errors))
            pm.Normal("y", theta, errors, observed=rng.normal(effects, errors))
            pm.sample(
                chains=4, cores=1, random_seed=rng, progressbar=False, compute_convergence_checks=False, **options
            )

    bp.calibrate_sampler(scenario, seed=seed, replicates=1)
    sample_with_pymc(draws=10, tune=10)
    start = time.process_time()
    report = bp.calibrate_sampler(scenario, seed=seed, replicates=replicate_count)
    own_seconds, start = (time.process_time() - start) / report.replicates, time.process_time()
    for _ in range(pymc_replicate_count):
        sample_with_pymc(draws=report.draws)
    pymc_seconds = (time.process_time() - start) / pymc_replicate_count
    header = "replicates", "draws per chain", "verdict", "CPU s per replicate", "with pm.sample", "ratio"
    print_table(
        header,
        [(report.replicates, report.draws, report.verdict, own_seconds, pymc_seconds, pymc_seconds / own_seconds)],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--runs", type=int, default=300, help="calibrations of each known sampler")
    parser.add_argument("--rule-runs", type=int, default=3000)
    parser.add_argument("--replicates", type=int, help="on eight schools; default: until the verdict")
    parser.add_argument("--pymc-replicates", type=int, default=5)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if "rule" in options.parts:
        measure_rule(options.rule_runs, options.seed)
    if "verdicts" in options.parts:
        rows = iter_verdict_rows(options.runs, options.seed, options.processes)
        print_table(("sampler", "runs", *VERDICTS, "median replicates"), rows)
    if "speed" in options.parts:
        measure_speed(options.replicates, options.pymc_replicates, options.seed)


if __name__ == "__main__":
    main()
