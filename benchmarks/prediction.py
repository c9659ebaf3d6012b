"""Benchmark `predict_rows` for 1 and for 10,000 rows, and `draw_samples`, in CPU seconds."""

import time

import numpy as np
import pandas as pd
from scipy.special import expit

import bayesppl as bp
from benchmarks.harness import print_table

DATA_ROWS = 50
NEW_ROWS = 10_000
DRAW_COUNT = 100_000


def build_regression(covariate_count, likelihood, rng):
    """Return a regression on simulated data. `likelihood` has the field `mean`."""
    x = rng.normal(size=(DATA_ROWS, covariate_count))
    predictor = x @ rng.normal(0, 0.7, covariate_count)
    is_binary = "Bernoulli" in likelihood
    y = rng.random(DATA_ROWS) < expit(predictor) if is_binary else predictor + rng.normal(size=DATA_ROWS)
    data = pd.DataFrame(x).add_prefix("x").assign(y=y.astype(float))
    mean = " + ".join(["a", *(f"b{k} * x{k}" for k in range(covariate_count))])
    variables = {name: {"dist": "Normal(mu=0, sigma=2)"} for name in ["a", *(f"b{k}" for k in range(covariate_count))]}
    if "noise" in likelihood:
        variables["noise"] = {"dist": "HalfNormal(sigma=2)"}
    variables["y"] = {"per": "row", "dist": likelihood.format(mean=mean)}
    return bp.Scenario.from_dict({"variables": variables, "data": data, "ask": ["a"]})


def measure_cpu_seconds(function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    return result, f"{time.process_time() - start:.3f}"


def main():
    print_table(
        ["model", "covariates", "fit", "1 row", f"{NEW_ROWS:,} rows", f"{DRAW_COUNT:,} draws"], measure_models()
    )


def measure_models():
    """Yield one table row for each model, as soon as it is measured."""
    rng = np.random.default_rng(0)
    for label, covariate_count, likelihood in [
        ("linear, known noise", 3, "Normal(mu={mean}, sigma=1)"),
        ("linear, unknown noise", 3, "Normal(mu={mean}, sigma=noise)"),
        ("logistic", 1, "Bernoulli(p=logistic({mean}))"),
        ("logistic", 2, "Bernoulli(p=logistic({mean}))"),
        ("logistic", 6, "Bernoulli(p=logistic({mean}))"),
    ]:
        posterior, fit_seconds = measure_cpu_seconds(bp.solve, build_regression(covariate_count, likelihood, rng))
        rows = pd.DataFrame(rng.normal(size=(NEW_ROWS, covariate_count))).add_prefix("x")
        posterior.predict_rows(rows[:100])  # Loads the modules and kernels.
        timings = [measure_cpu_seconds(posterior.predict_rows, rows[:count])[1] for count in (1, NEW_ROWS)]
        draw_seconds = measure_cpu_seconds(posterior.draw_arrays, DRAW_COUNT, rng)[1]
        yield [label, str(covariate_count), fit_seconds, *timings, draw_seconds]


if __name__ == "__main__":
    main()
