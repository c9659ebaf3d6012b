"""Random numeric specs, each with an oracle that uses SciPy's log densities and no code of the solver.

A spec has a latent `x`, or a sum of up to three Normal variables, and observations whose parameter is a bounded
function of it. The tests check a few specs, and benchmarks/differential.py checks many.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, legendre
from scipy import special, stats

import bayesppl as bp
from tests.exact.hybrid import reference_families as reference
from tests.exact.hybrid.specs import build_scenario

# The oracle's own relative error.
ORACLE_ERROR = 2e-9
FUNCTIONS = {"exp": np.exp, "tanh": np.tanh, "abs": np.abs, "where": np.where, "logistic": special.expit}
GAUSS_NODES, GAUSS_WEIGHTS = legendre.leggauss(10)


class FoldedT:
    """The absolute value of a Student t variable."""

    def __init__(self, nu, sigma):
        self.base = stats.t(nu, scale=sigma)

    def logpdf(self, x):
        return np.where(x >= 0, self.base.logpdf(x) + math.log(2), -np.inf)

    def ppf(self, q):
        return self.base.ppf(0.5 + q / 2)

    def isf(self, q):
        return self.base.isf(q / 2)

    def support(self):
        return 0.0, np.inf


ORDERED_RANGES = {"eta": (-1, 1), "first": (-2, -0.5), "second": (0.5, 2)}
# By family: the SciPy counterpart, the range of each parameter, and the parameters that may depend on the latent.
FAMILIES = {
    "Normal": (stats.norm, {"mu": (-50, 50), "sigma": (0.1, 10)}, ["mu", "sigma"]),
    "HalfNormal": (lambda sigma: stats.halfnorm(scale=sigma), {"sigma": (0.1, 10)}, ["sigma"]),
    "LogNormal": (lambda mu, sigma: stats.lognorm(sigma, scale=np.exp(mu)), {"mu": (-2, 2), "sigma": (0.2, 1)}, ["mu"]),
    "StudentT": (stats.t, {"nu": (1, 9), "mu": (-5, 5), "sigma": (0.5, 3)}, ["nu", "mu", "sigma"]),
    "HalfStudentT": (FoldedT, {"nu": (1, 9), "sigma": (0.1, 3)}, ["sigma"]),
    "Cauchy": (stats.cauchy, {"alpha": (-5, 5), "beta": (0.5, 3)}, ["alpha", "beta"]),
    "HalfCauchy": (lambda beta: stats.halfcauchy(scale=beta), {"beta": (0.1, 3)}, ["beta"]),
    "Laplace": (lambda mu, b: stats.gennorm(1, mu, b), {"mu": (-5, 5), "b": (0.1, 3)}, ["b"]),
    "Logistic": (stats.logistic, {"mu": (-5, 5), "s": (0.5, 3)}, ["mu", "s"]),
    "Exponential": (lambda lam: stats.expon(scale=1 / lam), {"lam": (0.1, 5)}, ["lam"]),
    "Gamma": (lambda a, b: stats.gamma(a, scale=1 / b), {"alpha": (0.6, 9), "beta": (0.1, 5)}, ["alpha", "beta"]),
    "InverseGamma": (lambda a, b: stats.invgamma(a, scale=b), {"alpha": (1, 9), "beta": (0.1, 5)}, ["alpha", "beta"]),
    "Weibull": (lambda a, b: stats.weibull_min(a, scale=b), {"alpha": (0.7, 3), "beta": (0.1, 5)}, ["beta"]),
    "Pareto": (lambda alpha, m: stats.pareto(alpha, scale=m), {"alpha": (1, 6), "m": (0.1, 5)}, ["alpha"]),
    "Beta": (stats.beta, {"alpha": (0.6, 9), "beta": (2, 9)}, ["alpha"]),
    "Uniform": (lambda low, high: stats.uniform(low, high - low), {"lower": (-9, 0), "upper": (1, 1000)}, []),
    "Bernoulli": (stats.bernoulli, {"p": (0.05, 0.95)}, ["p"]),
    "Binomial": (stats.binom, {"n": range(5, 60), "p": (0.05, 0.95)}, ["p"]),
    "BetaBinomial": (stats.betabinom, {"n": range(5, 40), "alpha": (0.5, 9), "beta": (0.5, 9)}, ["alpha", "beta"]),
    "Poisson": (stats.poisson, {"mu": (0.5, 60)}, ["mu"]),
    "NegativeBinomial": (lambda p, n: stats.nbinom(n, p), {"p": (0.2, 0.9), "n": (0.5, 9)}, ["p", "n"]),
    "Geometric": (stats.geom, {"p": (0.2, 0.9)}, ["p"]),
    "DiscreteUniform": (
        lambda low, high: stats.randint(low, high + 1),
        {"lower": range(-9, 0), "upper": range(5, 99)},
        [],
    ),
    "Triangular": (
        lambda low, c, high: stats.triang((c - low) / (high - low), low, high - low),
        {"lower": (-9, -1), "c": (-1, 1), "upper": (1, 100)},
        [],
    ),
    "Kumaraswamy": (reference.build_kumaraswamy, {"a": (0.6, 5), "b": (2, 9)}, ["a"]),
    "ChiSquared": (stats.chi2, {"nu": (1.5, 12)}, ["nu"]),
    "Wald": (reference.build_wald, {"mu": (0.5, 3), "lam": (1, 9)}, ["mu", "lam"]),
    "Gumbel": (stats.gumbel_r, {"mu": (-5, 5), "beta": (1, 3)}, ["mu", "beta"]),
    "SkewNormal": (stats.skewnorm, {"alpha": (-4, 4), "mu": (-5, 5), "sigma": (1, 3)}, ["alpha", "mu", "sigma"]),
    "ExGaussian": (reference.build_ex_gaussian, {"mu": (-5, 5), "sigma": (0.5, 2), "nu": (0.5, 2)}, ["mu", "nu"]),
    "VonMises": (reference.build_von_mises, {"mu": (-1.5, 1.5), "kappa": (0.5, 9)}, ["mu", "kappa"]),
    "HyperGeometric": (stats.hypergeom, {"N": range(40, 90), "k": range(10, 30), "n": range(10, 30)}, []),
    "OrderedLogistic": (partial(reference.build_ordered, special.expit), ORDERED_RANGES, ["eta"]),
    "OrderedProbit": (partial(reference.build_ordered, special.ndtr), ORDERED_RANGES, ["eta"]),
    "ZeroInflatedPoisson": (
        lambda psi, mu: reference.inflate_zero(psi, stats.poisson(mu)),
        {"psi": (0.1, 0.6), "mu": (0.5, 60)},
        ["psi", "mu"],
    ),
    "ZeroInflatedBinomial": (
        lambda psi, n, p: reference.inflate_zero(psi, stats.binom(n, p)),
        {"psi": (0.1, 0.9), "n": range(5, 60), "p": (0.05, 0.95)},
        ["p"],
    ),
    "ZeroInflatedNegativeBinomial": (
        lambda psi, p, n: reference.inflate_zero(psi, stats.nbinom(n, p)),
        {"psi": (0.1, 0.9), "p": (0.2, 0.9), "n": (0.5, 9)},
        ["p", "n"],
    ),
    "HurdlePoisson": (
        lambda psi, mu: reference.add_hurdle(psi, stats.poisson(mu)),
        {"psi": (0.1, 0.6), "mu": (0.5, 60)},
        ["psi", "mu"],
    ),
    "HurdleNegativeBinomial": (
        lambda psi, p, n: reference.add_hurdle(psi, stats.nbinom(n, p)),
        {"psi": (0.1, 0.9), "p": (0.2, 0.9), "n": (0.5, 9)},
        ["n"],
    ),
    "HurdleGamma": (
        lambda psi, a, b: reference.add_hurdle(psi, stats.gamma(a, scale=1 / b)),
        {"psi": (0.1, 0.6), "alpha": (1, 9), "beta": (0.5, 5)},
        ["psi", "alpha", "beta"],
    ),
    "HurdleLogNormal": (
        lambda psi, mu, sigma: reference.add_hurdle(psi, stats.lognorm(sigma, scale=np.exp(mu))),
        {"psi": (0.1, 0.6), "mu": (-2, 1), "sigma": (0.2, 0.6)},
        ["psi", "mu"],
    ),
    "Truncated Normal": (
        lambda mu, sigma, lower: reference.truncate_family(stats.norm(mu, sigma), lower),
        {"mu": (-5, 5), "sigma": (1, 5), "lower": (-3, 3)},
        ["mu", "sigma"],
    ),
    "Truncated Gamma": (
        lambda a, b, lower, upper: reference.truncate_family(stats.gamma(a, scale=1 / b), lower, upper),
        {"alpha": (0.6, 5), "beta": (0.5, 3), "lower": (0.1, 2), "upper": (3, 9)},
        ["alpha", "beta"],
    ),
    "Truncated Poisson": (
        lambda mu, lower: reference.truncate_family(stats.poisson(mu), lower),
        {"mu": (0.5, 30), "lower": range(1, 9)},
        ["mu"],
    ),
}
# A latent variable needs a density, or more than two values.
PRIOR_FAMILIES = [name for name in FAMILIES if name not in ("Bernoulli", "HurdleGamma", "HurdleLogNormal")]
# Functions of the standardized distance t from a center, with values in [-1, 1], and the t at which they jump.
SHAPES = {
    "step": ("tanh({t})", []),
    "two modes": ("(2 / (1 + ({t} ** 2 - 4) ** 2) - 1)", [-2, 2]),
    "window": ("where(abs({t}) < 1, 1, -1)", [-1, 1]),
    "peak": ("(2 * exp(-{t} ** 2) - 1)", []),
    "plateau": ("(2 * logistic(9 * ({t} + 2)) * logistic(9 * (2 - {t})) - 1)", [-2, 2]),
}


class RandomSpec(NamedTuple):
    """A scenario, and the oracle's value of each quantity that `read_answers` reads."""

    scenario: bp.Scenario
    description: str
    thresholds: np.ndarray
    expected: dict[str, float]


def draw_parameters(rng, family):
    return {
        key: int(rng.choice(bounds)) if isinstance(bounds, range) else round(rng.uniform(*bounds), 3)
        for key, bounds in FAMILIES[family][1].items()
    }


def format_call(family, parameters):
    if family.startswith("Ordered"):
        return f"{family}(eta={parameters['eta']}, cutpoints=[{parameters['first']}, {parameters['second']}])"
    if family.startswith("Truncated "):
        bounds = [f"{key}={parameters[key]}" for key in ("lower", "upper") if key in parameters]
        base_parameters = {key: value for key, value in parameters.items() if key not in ("lower", "upper")}
        return f"Truncated({format_call(family.split()[1], base_parameters)}, {', '.join(bounds)})"
    return f"{family}({', '.join(f'{key}={value}' for key, value in parameters.items())})"


def is_discrete(distribution):
    return hasattr(distribution, "logpmf")


def compute_log_density(distribution, x):
    return distribution.logpmf(x) if is_discrete(distribution) else distribution.logpdf(x)


def build_gauss_rule(start, end):
    """Return nodes and log weights with axes (panel, node)."""
    half_width = (end - start)[:, None] / 2
    return start[:, None] + half_width * (GAUSS_NODES + 1), np.log(half_width * GAUSS_WEIGHTS)


def integrate_log_function(log_function, edges):
    """Bisect panels until halving changes none. Return the nodes and their log masses."""
    start, end, nodes, log_masses, log_total = edges[:-1], edges[1:], [], [], -np.inf
    for _ in range(45):
        middle = (start + end) / 2
        x, log_weights = build_gauss_rule(np.concatenate([start, start, middle]), np.concatenate([end, middle, end]))
        terms = (log_weights + log_function(x)).reshape(3, len(start), -1)
        coarse, fine = special.logsumexp(terms[0], axis=1), special.logsumexp(terms[1:], axis=(0, 2))
        scale = np.logaddexp(log_total, special.logsumexp(fine))
        is_pending = np.abs(np.exp(coarse - scale) - np.exp(fine - scale)) > 1e-12
        nodes.append(x.reshape(terms.shape)[1:, ~is_pending].ravel())
        log_masses.append(terms[1:, ~is_pending].ravel())
        log_total = special.logsumexp(np.append(log_masses[-1], log_total))
        start, end = np.append(start[is_pending], middle[is_pending]), np.append(middle[is_pending], end[is_pending])
        if not len(start):
            return np.concatenate(nodes), np.concatenate(log_masses)
    raise AssertionError("the oracle's quadrature does not converge")


def compute_log_upper_tail(distribution, bound):
    """Return log P(X >= bound), by summing or integrating the log density."""
    if is_discrete(distribution):
        return special.logsumexp(distribution.logpmf(bound + np.arange(2500)[:, None]), axis=0)
    upper = np.max(distribution.support()[1])
    # A power-law tail with an exponent below 1 still has mass beyond 1e18.
    exponents = np.append(np.arange(-50, 90), np.arange(90, 160, 2))
    offsets = np.append(0, 1.6**exponents) if upper == np.inf else (upper - bound) * (1 - 0.6 ** np.arange(60))
    x, log_weights = build_gauss_rule(offsets[:-1], offsets[1:])
    return special.logsumexp(distribution.logpdf(bound + x.reshape(-1, 1)) + log_weights.reshape(-1, 1), axis=0)


def build_likelihood(rng, shape_text, has_two_levels, row_count):
    """Return a `dist` that reads `shape_text`, its data cells, and the log likelihood as a function of the shape."""
    family = str(rng.choice([name for name, entry in FAMILIES.items() if entry[2]]))
    (build, ranges, keys), parameters = FAMILIES[family], draw_parameters(rng, family)
    key = str(rng.choice(keys))
    template = f"{parameters[key]} + 1.5 * {{}}" if ranges[key][0] < 0 else f"{parameters[key]} * exp(0.5 * {{}})"
    is_boundary = key == "p" and has_two_levels and rng.random() < 0.5
    if key == "p":
        template = "where({} > 0, 1, 0.4)" if is_boundary else f"logistic({parameters[key]} + {{}})"

    def build_at(shape):
        return build(*(parameters | {key: eval(template.format("shape"), FUNCTIONS | {"shape": shape})}).values())

    values = build_at(1.0).ppf(rng.uniform(0.01, 0.99, row_count))
    values = np.maximum(values, build_at(1.0).support()[0])  # SciPy's geometric quantile is 0 at p=1.
    values = np.array([float(f"{value:.6g}") for value in values])
    distinct_values, counts = np.unique(values, return_counts=True)
    cells, log_tail = values.tolist(), np.zeros_like
    if not is_boundary and rng.random() < 0.4:
        upper, far = build_at(1.0).support()[1], build_at(1.0).isf(1e-6)
        bound = far + (far - build_at(1.0).ppf(0.5)) * rng.choice([0, 3, 60]) if upper == np.inf else far
        bound = int(bound) if is_discrete(build_at(1.0)) else float(bound)
        cells.append(f">={bound}")

        def compute_log_tail(shape):
            return compute_log_upper_tail(build_at(shape), bound)

        log_tail = compute_log_tail if has_two_levels else Chebyshev.interpolate(compute_log_tail, 60)

    def compute_log_likelihood(shape):
        levels, inverse = np.unique(shape, return_inverse=True)
        log_densities = compute_log_density(build_at(levels[:, None]), distinct_values)
        return (log_densities @ counts + log_tail(levels))[inverse].reshape(shape.shape)

    return format_call(family, parameters | {key: template.format(shape_text)}), cells, compute_log_likelihood


def generate_spec(seed):
    """Return the RandomSpec of `seed`."""
    rng = np.random.default_rng(seed)
    dimension_count = rng.choice([1, 2, 3], p=[0.972, 0.025, 0.003])
    family = str(rng.choice(PRIOR_FAMILIES)) if dimension_count == 1 else "Normal"
    parameters = draw_parameters(rng, family)
    names = ["x", "u", "v"][:dimension_count]
    variables = dict.fromkeys(names, format_call(family, parameters))
    if dimension_count > 1:
        parameters = {"mu": dimension_count * parameters["mu"], "sigma": dimension_count**0.5 * parameters["sigma"]}
    prior = FAMILIES[family][0](*parameters.values())
    center = float(f"{prior.isf(rng.choice([rng.uniform(0.05, 0.95), 1e-3, 1e-9], p=[0.6, 0.2, 0.2])):.7g}")
    spread = max(prior.ppf(0.75) - prior.ppf(0.25), abs(center) / 100)
    width = float(f"{spread * 10 ** rng.uniform(-4, 0):.3g}")
    if is_discrete(prior):  # Values lie strictly inside or outside a window, and far beyond the prior's range.
        center, width = center * (rng.choice([1, 1, 4]) if prior.support()[1] == np.inf else 1), rng.choice([0.45, 2.3])
    shape_name = str(rng.choice(list(SHAPES)))
    template, jumps = SHAPES[shape_name]
    shape_text = template.format(t=f"(({' + '.join(names)} - {center}) / {width})")
    row_count = rng.choice([1, 5, 30, 100] if dimension_count == 1 else [1, 5])
    dist, cells, compute_log_likelihood = build_likelihood(rng, shape_text, shape_name == "window", row_count)

    def compute_log_joint(x):
        shape = eval(template.format(t="t"), FUNCTIONS | {"t": (x - center) / width})
        return np.fmax(compute_log_density(prior, x) + compute_log_likelihood(shape * 1.0), -np.inf)

    thresholds = np.array([prior.ppf(0.3), center - 0.37 * width, center + 0.81 * width])
    if is_discrete(prior):
        nodes = np.arange(prior.support()[0], min(prior.support()[1], 4000) + 1.0)
        log_masses = compute_log_joint(nodes)
    else:
        levels, offsets = 10.0 ** -np.append(np.arange(0.4, 16, 0.4), np.arange(16, 100, 3)), 2.0 ** np.arange(-2, 30)
        # Far censoring sharpens each extremum of the shape, so the edges are graded toward them.
        graded = np.add.outer([-2, 0, 2], np.outer([-1, 1], 4.0 ** -np.arange(1, 9))).ravel()
        features = center + width * np.concatenate([jumps, [0], graded, offsets, -offsets])
        edges = np.unique(
            np.concatenate([prior.ppf(levels), prior.isf(levels), features, thresholds, [prior.ppf(0.5)]])
        )
        edges = np.unique(np.clip(edges[np.isfinite(edges)], *np.clip(prior.support(), -1e100, 1e100)))
        nodes, log_masses = integrate_log_function(compute_log_joint, edges)
    log_evidence = special.logsumexp(log_masses)
    weights = np.exp(log_masses - log_evidence)
    indicators = nodes[:, None] <= thresholds
    variables |= {"y": {"per": "row", "dist": dist}, "child": f"Poisson(mu={' + '.join(names)} - {thresholds[0]})"}
    expected = {"log evidence": log_evidence, "undefined": weights @ (nodes < thresholds[0])}
    if dimension_count > 1:  # Given the sum, x is Normal.
        thresholds = thresholds / dimension_count
        conditional_sd = parameters["sigma"] * math.sqrt(dimension_count - 1) / dimension_count
        indicators = special.ndtr((thresholds - nodes[:, None] / dimension_count) / conditional_sd)
    expected |= {f"cdf {index}": value for index, value in enumerate(weights @ indicators)}
    scenario = build_scenario(variables, {"y": [*cells, None]}, ask=["x"])
    return RandomSpec(scenario, f"{variables} with {len(cells)} rows, the last {cells[-1]}", thresholds, expected)


def read_answers(posterior, thresholds):
    """Return the solver's value of each quantity."""
    answers = {"log evidence": posterior.log_evidence, "undefined": posterior["child"].undefined_probability}
    return answers | {f"cdf {index}": value for index, value in enumerate(posterior["x"].cdf(thresholds))}


def check_spec(seed):
    """Return "right", "refused" or "wrong" for the spec of `seed`, and a description."""
    with np.errstate(all="ignore"):
        spec = generate_spec(seed)
    try:
        posterior = bp.solve(spec.scenario)
        answers = read_answers(posterior, spec.thresholds)
    except bp.NoExactAnswerError as error:
        return "refused", f"{spec.description}: {error}"
    # A log density of magnitude L has a rounding error proportional to L, in the oracle too.
    tolerance = posterior.error + ORACLE_ERROR + 1e-12 * abs(spec.expected["log evidence"])
    mismatches = {
        key: (answers[key], expected)
        for key, expected in spec.expected.items()
        if not abs(answers[key] - expected) <= tolerance
    }
    return "wrong" if mismatches else "right", f"{spec.description}: {mismatches} with error {posterior.error:.1e}"
