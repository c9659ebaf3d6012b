"""Benchmark EM on the alarm network against pyAgrum and pgmpy.

Each fit is scored by the log likelihood of the cases. pgmpy drops every incomplete case unless the entire column
is
missing, so a second task has one latent variable and no other missing values.
"""

import argparse
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np

import bayesppl as bp
from bayesppl.preprocess.pipeline import preprocess_scenario
from bayesppl.spec.ir.variables import DirichletCPD, TabularCPD
from benchmarks import harness
from benchmarks.harness import ResourceLimitError, print_table, run_with_limits, time_call
from tests import bnlearn

LATENT_VARIABLE = "LVFAILURE"
PGMPY_ITERATIONS = 1
PYAGRUM_TOLERANCE = 1e-4


def build_unfitted_scenario(scenario, cases):
    """Return the network with all tables to be learned.

    A table with fully observed scope is estimated by counting, where an unobserved row is an error, so it gets a
    weak
    Dirichlet prior.
    """
    complete_columns = {name for name in cases if cases[name].notna().all()}
    variables = {
        name: {"states": list(variable.states), "given": list(variable.parents)}
        | ({"dirichlet": 1e-6} if complete_columns.issuperset([name, *variable.parents]) else {})
        for name, variable in scenario.variables.items()
    }
    return bp.Scenario.from_dict({"variables": variables})


def fit_bayesppl(scenario, cases):
    logging.getLogger("bayesppl").setLevel(logging.ERROR)
    spec = build_unfitted_scenario(scenario, cases)
    bp.Updater(scenario).predict(cases, ask=[LATENT_VARIABLE])  # Warm up imports and the kernel cache.
    seconds, fitted = time_call(lambda: preprocess_scenario(spec.with_cases(cases)))
    cpds = {name: variable.cpd for name, variable in fitted.variables.items()}
    means = {
        name: TabularCPD.from_weights(cpd.given, cpd.prior + cpd.counts)
        for name, cpd in cpds.items()
        if isinstance(cpd, DirichletCPD)
    }
    return seconds, fitted.replace_records(cpds=means), "converged"


def fit_pyagrum(scenario, cases):
    import pyagrum as gum

    template = bp.to_pyagrum(scenario)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "cases.csv"
        cases.reindex(columns=list(scenario.variables)).to_csv(path, index=False, na_rep="?")
        read_seconds, estimator = time_call(gum.BNLearner, str(path), template, ["?"])
    estimator.useEM(PYAGRUM_TOLERANCE)
    estimator.useSmoothingPrior(1e-6)
    seconds, network = time_call(estimator.learnParameters, template.dag())
    return (
        read_seconds + seconds,
        bp.from_pyagrum(network),
        f"{estimator.EMnbrIterations()} iterations, to a tolerance of {PYAGRUM_TOLERANCE:g}",
    )


def fit_pgmpy(scenario, cases):
    warnings.simplefilter("ignore")
    from pgmpy.models import DiscreteBayesianNetwork
    from pgmpy.parameter_estimator import DiscreteEM

    logging.getLogger("pgmpy").setLevel(logging.ERROR)
    edges = [(parent, name) for name, variable in scenario.variables.items() for parent in variable.parents]
    model = DiscreteBayesianNetwork(edges, latents=set(scenario.variables) - set(cases))
    states = {name: list(scenario.variables[name].states) for name in cases}
    estimator = DiscreteEM(state_names=states, max_iter=PGMPY_ITERATIONS, show_progress=False, seed=0)
    complete_count = len(cases.dropna())
    if complete_count < len(cases) / 2:
        return None, None, f"not applicable: only {complete_count} cases are complete"
    seconds, _ = time_call(estimator.fit, model, cases)
    model.add_cpds(*estimator.parameters_)
    return seconds, bp.from_pgmpy(model), f"stopped after {PGMPY_ITERATIONS} of its 100 iterations"


def compute_log_likelihood(scenario, cases):
    return float(bp.Updater(scenario).predict(cases, ask=[LATENT_VARIABLE])["log_evidence"].sum())


def print_comparison(title, scenario, cases, fits, timeout):
    rows = []
    for tool, fit in fits.items():
        try:
            seconds, fitted, note = run_with_limits(fit, scenario, cases, seconds=timeout)
        except ResourceLimitError as error:
            rows.append([tool, str(error), f"over {timeout / rows[0][1]:.0f}" if rows else "", "", "resource limit"])
            continue
        if fitted is None:
            rows.append([tool, "", "", "", note])
        else:
            rows.append(
                [tool, seconds, seconds / rows[0][1] if rows else 1.0, compute_log_likelihood(fitted, cases), note]
            )
    rows.append(["the true tables", "", "", compute_log_likelihood(scenario, cases), ""])
    print(f"## {title}\n")
    print_table(["tool", "seconds", "ratio to bayesppl", "log likelihood", "termination"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    harness.add_options(parser, ["alarm"])
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=60, help="timeout of each fit")
    options = parser.parse_args()
    scenario, rng = bnlearn.load_network("alarm", options.networks), np.random.default_rng(options.seed)
    names, count = list(scenario.variables), options.cases
    fits = {"bayesppl": fit_bayesppl, "pyAgrum": fit_pyagrum, "pgmpy": fit_pgmpy}
    incomplete_cases = bnlearn.sample_with_missing_values(scenario, names, count, 0.2, rng)
    print_comparison(f"{count:,} cases, 20% of values missing", scenario, incomplete_cases, fits, options.seconds)
    print("Target: 2 times pyAgrum, 10 times pgmpy.\n")
    latent_cases = bnlearn.sample_with_missing_values(
        scenario, [name for name in names if name != LATENT_VARIABLE], count, 0, rng
    )
    del fits["pyAgrum"]
    print_comparison(f"{count:,} cases, {LATENT_VARIABLE} latent", scenario, latent_cases, fits, options.seconds)
    print("## Scaling with the number of cases, 20% of values missing\n")
    rows = []
    for size in (count, 10 * count):
        seconds, _, _ = run_with_limits(
            fit_bayesppl, scenario, bnlearn.sample_with_missing_values(scenario, names, size, 0.2, rng)
        )
        rows.append([f"{size:,}", seconds, 1e6 * seconds / size])
    print_table(["cases", "seconds", "µs per case"], rows)


if __name__ == "__main__":
    main()
