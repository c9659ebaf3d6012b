"""Coverage of cubature's stated error on generated models with a known answer, and its time on standard models."""

import argparse
import secrets
import sys
import time
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

import bayesppl as bp
from benchmarks.harness import print_table
from tests.exact.hybrid.cubature_models import KINDS, generate_model, measure_coverage

DIMENSIONS = (4, 4, 5, 5, 6, 6, 8, 10, 12, 20, 30)
OUTCOMES = ("within", "outside", "refused")


def build_random_intercept_model(group_count, row_count, has_covariate, rng):
    """Return a logistic model with one intercept for each group."""
    groups, x = np.arange(row_count) % group_count, rng.normal(size=row_count).round(3)
    logits = rng.normal(-0.5, 0.8, group_count)[groups] + 0.7 * x * has_covariate
    variables = {
        "mu": {"dist": "Normal(mu=0, sigma=2)"},
        "sigma": {"dist": "HalfNormal(sigma=1)"},
        **({"slope": {"dist": "Normal(mu=0, sigma=2)"}} if has_covariate else {}),
        "effect": {"per": "group", "dist": "Normal(mu=mu, sigma=sigma)"},
        "y": {"per": "row", "dist": f"Bernoulli(logit_p=effect{' + slope * x' * has_covariate})"},
    }
    data = pd.DataFrame({"group": groups, "x": x, "y": (rng.random(row_count) < special.expit(logits)).astype(int)})
    return bp.Scenario.from_dict({"variables": variables, "data": data})


def build_logistic_model(coefficient_count, row_count, rng):
    """Return a logistic regression with standard normal covariates."""
    x = rng.normal(size=(row_count, coefficient_count)).round(3)
    y = rng.random(row_count) < special.expit(x @ rng.normal(0, 0.4, coefficient_count))
    variables = {f"b{k}": {"dist": "Normal(mu=0, sigma=2)"} for k in range(coefficient_count)}
    predictor = " + ".join(f"b{k} * x{k}" for k in range(coefficient_count))
    variables["y"] = {"per": "row", "dist": f"Bernoulli(logit_p={predictor})"}
    data = pd.DataFrame({f"x{k}": column for k, column in enumerate(x.T)} | {"y": y.astype(int)})
    return bp.Scenario.from_dict({"variables": variables, "data": data})


class ModelResult(NamedTuple):
    """One generated model's outcome: "within" or "outside" its stated error, or "refused" with the `cause`."""

    model_index: int
    kind: str
    dimension: int
    seconds: float
    outcome: str
    actual_error: float | str = ""
    stated_error: float | str = ""
    cause: str = ""


def measure_model(seed, index):
    """Solve model `index` of `seed`. The time includes the distribution function of every residual."""
    kind, dimension = KINDS[index % len(KINDS)], DIMENSIONS[index % len(DIMENSIONS)]
    model, start = generate_model(kind, dimension, np.random.default_rng([seed, index])), time.process_time()
    try:
        actual_error, stated_error = measure_coverage(model)
    except bp.NoExactAnswerError as error:
        return ModelResult(index, kind, dimension, time.process_time() - start, "refused", cause=str(error))
    outcome = "within" if actual_error <= stated_error else "outside"
    return ModelResult(index, kind, dimension, time.process_time() - start, outcome, actual_error, stated_error)


def summarize_results(kind, results):
    counts, solved = Counter(result.outcome for result in results), [item for item in results if not item.cause]
    return [
        kind,
        *(counts[outcome] for outcome in OUTCOMES),
        max((result.actual_error / result.stated_error for result in solved), default=""),
        max((result.stated_error for result in solved), default=""),
        max(result.seconds for result in results),
    ]


def print_coverage(seed, indices):
    """Print a line for each model as it finishes, and then the totals. Return whether 99% are within their error."""
    results = []

    def iterate_results():
        for index in indices:
            results.append(measure_model(seed, index))
            yield results[-1]

    print(f"seed {seed}")
    print_table(["model", "kind", "dimensions", "CPU s", "outcome", "actual", "stated", "cause"], iterate_results())
    groups = {kind: [result for result in results if result.kind == kind] for kind in KINDS} | {"all": results}
    print_table(
        ["kind", *OUTCOMES, "largest actual / stated", "largest stated error", "longest CPU s"],
        [summarize_results(kind, group) for kind, group in groups.items() if group],
    )
    return sum(result.outcome == "outside" for result in results) <= len(results) / 100


def print_times(rng):
    scenarios = {
        "logistic, 8 coefficients, 300 rows": build_logistic_model(8, 300, rng),
        "logistic, 30 coefficients, 1,000 rows": build_logistic_model(30, 1_000, rng),
        "logistic random intercepts, 500 groups, 10,000 rows": build_random_intercept_model(500, 10_000, False, rng),
        "the same with a continuous covariate": build_random_intercept_model(500, 10_000, True, rng),
    }
    rows = []
    for name, scenario in scenarios.items():
        start = time.process_time()
        posterior = bp.solve(scenario)
        rows.append([name, time.process_time() - start, posterior.error])
    print_table(["model", "CPU seconds", "error"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=100, help="the number of generated models")
    parser.add_argument("--only", type=int, nargs="+", metavar="INDEX", help="solve only these models of the seed")
    parser.add_argument("--times", action="store_true", help="time the standard models instead")
    parser.add_argument("--seed", type=int, help="default: random")
    arguments = parser.parse_args()
    seed = secrets.randbelow(10**6) if arguments.seed is None else arguments.seed
    if arguments.times:
        print_times(np.random.default_rng(seed))
    elif not print_coverage(seed, arguments.only or range(arguments.models)):
        sys.exit(1)


if __name__ == "__main__":
    main()
