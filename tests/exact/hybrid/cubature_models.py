"""Generated models with a known answer, for the tests and for benchmarks/cubature.py.

Each generated model is a chain: the location of x[k], and in a funnel its scale, is a function of the earlier x. One
observation depends on the standardized residual u[k]. The residuals are independent, so their posteriors and the
evidence are one-dimensional integrals. The solver sees only the dependent x.
"""

from typing import NamedTuple

import numpy as np
from scipy import integrate, special, stats

import bayesppl as bp

KINDS = ("skewed", "heavy-tailed", "multimodal", "curved", "funnel")
LEVELS = np.array([0.005, *np.linspace(0.025, 0.975, 39), 0.995])
GRID = np.sinh(np.linspace(-14, 14, 200_001))


class GeneratedModel(NamedTuple):
    """A scenario, its log evidence, and the quantiles of each residual at `LEVELS`."""

    scenario: bp.Scenario
    log_evidence: float
    quantiles: dict[str, np.ndarray]


class Coverage(NamedTuple):
    """The largest error of a probability or of the log evidence, and the error that the posterior states."""

    actual_error: float
    stated_error: float


def draw_term(kind, rng):
    """Return a residual's prior and likelihood as templates, the observed value, and their log density on `GRID`."""
    scale, y = round(rng.uniform(0.5, 2), 2), round(rng.uniform(1, 3), 2)
    normal_prior, log_normal_prior = f"Normal(mu={{}}, sigma={scale})", stats.norm.logpdf(GRID, 0, scale)
    if kind == "skewed" and rng.random() < 0.5:
        alpha = int(rng.choice([-10, 4, 10]))
        log_density = stats.skewnorm.logpdf(GRID, alpha, 0, scale) + stats.logistic.logpdf(y, GRID)
        return f"SkewNormal(mu={{}}, sigma={scale}, alpha={alpha})", "Logistic(mu={0}, s=1)", y, log_density
    if kind == "skewed":
        count = int(rng.integers(3))
        log_likelihood = count * GRID - np.exp(GRID.clip(max=100)) - special.gammaln(count + 1)
        return normal_prior, "Poisson(mu=exp({0}))", count, log_normal_prior + log_likelihood
    if kind == "heavy-tailed" and rng.random() < 0.3:  # The likelihood has the heavy tails.
        log_density = stats.norm.logpdf(GRID, 0, 50) + stats.cauchy.logpdf(y, GRID, scale)
        return "Normal(mu={}, sigma=50)", f"Cauchy(alpha={{0}}, beta={scale})", y, log_density
    if kind == "heavy-tailed":  # The likelihood leaves one tail of the prior as it is.
        nu = int(rng.choice([1, 2, 3, 5]))
        log_density = stats.t.logpdf(GRID, nu, 0, scale) + special.log_expit(GRID)
        return f"StudentT(nu={nu}, mu={{}}, sigma={scale})", "Bernoulli(logit_p={0})", 1, log_density
    if kind == "multimodal":
        center, sigma = round(rng.uniform(-0.6, 0.6), 2), round(10 ** rng.uniform(-1.5, -0.3), 3)
        log_likelihood = stats.norm.logpdf(y, (GRID - center) ** 2, sigma)
        return normal_prior, f"Normal(mu=({{0}} - {center}) ** 2, sigma={sigma})", y, log_normal_prior + log_likelihood
    return normal_prior, "Logistic(mu={0}, s=1)", y, log_normal_prior + stats.logistic.logpdf(y, GRID)


def generate_model(kind, dimension, rng):
    """Return a model in which up to three of `dimension` residuals are of `kind`, and the others nearly normal."""
    special_indices = rng.choice(dimension, rng.integers(1, 4), replace=False)
    variables, observed, quantiles, log_evidence = {}, {}, {}, 0.0
    for index in range(dimension):
        prior, likelihood, value, log_density = draw_term(kind if index in special_indices else "plain", rng)
        slope = round(rng.uniform(0.3, 0.9) * rng.choice([-1, 1]), 2)
        location = f"{slope} * x{index - 1}" if index else "0"
        if kind == "curved" and index in special_indices:
            location += f" + sqrt(1 + x{index - 1} ** 2)" * bool(index)
        prior, residual = prior.format(location), f"x{index} - ({location})"
        if kind == "funnel" and index and index in special_indices:
            spread = f"exp(0.4 * u{index - 1})"
            prior, residual = prior.replace("sigma=", f"sigma={spread} * "), f"({residual}) / {spread}"
        variables[f"x{index}"], variables[f"u{index}"] = {"dist": prior}, {"is": residual}
        variables[f"y{index}"], observed[f"y{index}"] = {"dist": likelihood.format(f"u{index}")}, value
        cdf = integrate.cumulative_trapezoid(np.exp(log_density), GRID, initial=0)
        quantiles[f"u{index}"], log_evidence = np.interp(LEVELS * cdf[-1], cdf, GRID), log_evidence + np.log(cdf[-1])
    scenario = bp.Scenario.from_dict({"variables": variables, "observe": observed, "ask": list(quantiles)})
    return GeneratedModel(scenario, log_evidence, quantiles)


def measure_coverage(model):
    """Solve `model` and compare it with its known answer. Raises NoExactAnswerError if the solver refuses."""
    posterior = bp.solve(model.scenario)
    assert posterior.method.startswith("cubature"), posterior.method
    errors = [np.abs(posterior[name].cdf(values) - LEVELS).max() for name, values in model.quantiles.items()]
    return Coverage(max(*errors, abs(posterior.log_evidence - model.log_evidence)), posterior.error)
