"""Scenarios with correct samplers in plain NumPy, whose keyword arguments can plant a fault.

A sampler takes a generator and the shape (chain, draw), and returns arrays by name. It uses nothing from bayesppl.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import signal, special

import bayesppl as bp

STANDARD_NORMAL = {"dist": "Normal(mu=0, sigma=1)"}
COIN = {"p": {"a": 0.5, "b": 0.5}}


class Model(NamedTuple):
    """A scenario, as a spec or the name of a bundled example, and its sampler."""

    kind: str
    spec: dict | str
    sample: Callable

    def build_scenario(self):
        return bp.example(self.spec) if isinstance(self.spec, str) else bp.Scenario.from_dict(self.spec)


def register_model(kind, variables, **spec):
    return lambda sample: Model(
        kind, variables if isinstance(variables, str) else {"variables": variables, **spec}, sample
    )


def sample_states(rng, shape, p):
    return np.searchsorted(np.cumsum(p)[:-1], rng.random(shape), side="right")


@register_model("continuous", {"x": STANDARD_NORMAL})
def sample_normal(rng, shape):
    return {"x": rng.standard_normal(shape)}


@register_model("continuous", {"x": {"dist": "Gamma(alpha=3, beta=2)"}})
def sample_gamma(rng, shape, alpha=3.0):
    return {"x": rng.gamma(alpha, 0.5, shape)}


@register_model("continuous", {"x": {"dist": "StudentT(nu=3, mu=0, sigma=1)"}})
def sample_student(rng, shape):
    return {"x": rng.standard_t(3, shape)}


@register_model("continuous", {"x": STANDARD_NORMAL, "y": {"dist": "Normal(mu=0.9 * x, sigma=sqrt(0.19))"}})
def sample_gibbs(rng, shape, reads_stale_values=False):
    """Gibbs sampling of a bivariate normal, thinned by 8. With stale values, x and y are two interleaved chains."""
    noise = rng.standard_normal((2, shape[0], 16 * shape[1] + 200)) * 0.19**0.5
    first, second = signal.lfilter([1.0], [1.0, -0.9], noise)[..., 200:]
    return {"x": first[:, ::16], "y": (second if reads_stale_values else first)[:, 1::16]}


@register_model("continuous", {"x": STANDARD_NORMAL, "y": {"dist": "Normal(mu=0.6 * x, sigma=0.8)"}})
def sample_correlated(rng, shape, correlation=0.6):
    x = rng.standard_normal(shape)
    return {"x": x, "y": rng.normal(correlation * x, np.sqrt(1 - correlation**2))}


@register_model("continuous", dict.fromkeys("xyz", STANDARD_NORMAL))
def sample_independent_normals(rng, shape):
    return dict(zip("xyz", rng.standard_normal((3, *shape)), strict=True))


@register_model(
    "continuous", {"a": STANDARD_NORMAL, "b": STANDARD_NORMAL, "c": {"dist": "Normal(mu=a * b, sigma=0.5)"}}
)
def sample_product(rng, shape, sign=1):
    a, b = rng.standard_normal((2, *shape))
    return {"a": a, "b": b, "c": rng.normal(sign * a * b, 0.5)}


@register_model("continuous", {"v": STANDARD_NORMAL, "x": {"dist": "Normal(mu=0, sigma=exp(v))"}})
def sample_funnel(rng, shape):
    v = rng.standard_normal(shape)
    return {"v": v, "x": rng.normal(0, np.exp(v))}


@register_model("continuous", {"x": {"dist": "Uniform(lower=0, upper=1)"}, "y": {"dist": "Uniform(lower=0, upper=x)"}})
def sample_triangle(rng, shape):
    x = rng.random(shape)
    return {"x": x, "y": x * rng.random(shape)}


@register_model("mixed", {"x": STANDARD_NORMAL, "positive": {"is": "x > 0"}, "square": {"is": "x * x"}})
def sample_derived(rng, shape):
    x = rng.standard_normal(shape)
    return {"x": x, "positive": x > 0, "square": x * x}


@register_model("continuous", "ab_test")
def sample_ab_test(rng, shape, reuses_stream=False):
    if reuses_stream:
        levels = rng.random(shape)
        return {"a": special.betaincinv(43, 959, levels), "b": special.betaincinv(58, 944, levels)}
    return {"a": rng.beta(43, 959, shape), "b": rng.beta(58, 944, shape)}


@register_model("continuous", "linear_regression")
def sample_regression(rng, shape):
    """Draw the noise from a fine grid of its marginal posterior, and the coefficients given it."""
    design = np.vander(np.arange(10.0), 2, increasing=True)
    lengths = np.array([10.3, 11.1, 13.4, 14.2, 16.5, 17.1, 19.4, 20.0, 22.6, 23.3])
    grid, step = np.linspace(0.05, 8, 16_000, retstep=True)
    precisions = design.T @ design / grid[:, None, None] ** 2 + np.diag([1 / 400, 1 / 25])
    covariances, shifts = np.linalg.inv(precisions), design.T @ lengths / grid[:, None] ** 2
    means = np.einsum("gij,gj->gi", covariances, shifts)
    log_weights = (means * shifts).sum(axis=1) - lengths @ lengths / grid**2 - np.linalg.slogdet(precisions)[1]
    indices = sample_states(rng, shape, special.softmax(log_weights / 2 - 10 * np.log(grid) - grid**2 / 8))
    errors = np.einsum("...ij,...j->...i", np.linalg.cholesky(covariances)[indices], rng.standard_normal((*shape, 2)))
    intercept, slope = np.moveaxis(means[indices] + errors, -1, 0)
    noise = grid[indices] + step * (rng.random(shape) - 0.5)
    length = np.concatenate(
        [np.broadcast_to(lengths, (*shape, 10)), rng.normal(intercept + 12 * slope, noise)[..., None]], -1
    )
    return {"intercept": intercept, "slope": slope, "noise": noise, "length": length}


@register_model(
    "continuous",
    {"mu": STANDARD_NORMAL, "effect": {"per": "site", "dist": "Normal(mu=mu, sigma=1)"}},
    data=[{"site": f"s{index}"} for index in range(6)],
)
def sample_hierarchy(rng, shape, reuses_noise=False):
    mu = rng.standard_normal(shape)
    return {"mu": mu, "effect": mu[..., None] + rng.standard_normal((*shape, 1 if reuses_noise else 6)) * np.ones(6)}


@register_model("continuous", {"x": {"states": ["a", "b", "c"], "dirichlet": 2}}, ask=["x.p"])
def sample_dirichlet(rng, shape, is_normalized=True):
    return {"x.p": rng.dirichlet([2, 2, 2], shape) if is_normalized else rng.beta(2, 4, (*shape, 3))}


@register_model(
    "mixed", {"z": COIN, "x": {"given": "z", "dist": {"a": "Normal(mu=-1, sigma=1)", "b": "Normal(mu=1, sigma=1)"}}}
)
def sample_mixture(rng, shape):
    z = rng.integers(2, size=shape)
    return {"z": z, "x": rng.normal(2 * z - 1)}


@register_model("mixed", {"rate": {"dist": "Gamma(alpha=4, beta=1)"}, "k": {"dist": "Poisson(mu=rate)"}})
def sample_gamma_poisson(rng, shape):
    rate = rng.gamma(4, size=shape)
    return {"rate": rate, "k": rng.poisson(rate)}


@register_model("discrete", {"a": {"dist": "Bernoulli(p=0.5)"}, "b": {"dist": "Bernoulli(p=0.2 + 0.6 * a)"}})
def sample_bernoulli_pair(rng, shape):
    a = rng.integers(2, size=shape)
    return {"a": a, "b": rng.binomial(1, 0.2 + 0.6 * a)}


@register_model("discrete", {"n": {"dist": "Poisson(mu=6)"}, "k": {"dist": "Binomial(n=n, p=0.5)"}})
def sample_thinning(rng, shape):
    n = rng.poisson(6, shape)
    return {"n": n, "k": rng.binomial(n, 0.5)}


@register_model("discrete", {"k": {"dist": "Poisson(mu=10000)"}})
def sample_large_count(rng, shape):
    return {"k": rng.poisson(10_000, shape)}


@register_model("discrete", {"k": {"dist": "DiscreteUniform(lower=1, upper=300)"}})
def sample_uniform_count(rng, shape, upper=300):
    return {"k": rng.integers(1, upper + 1, shape)}


@register_model("discrete", {"x": {"p": {"a": 0.5, "b": 0.494, "c": 0.005, "d": 0.001}}})
def sample_rare_states(rng, shape, p=(0.5, 0.494, 0.005, 0.001)):
    return {"x": sample_states(rng, shape, p)}


@register_model("discrete", {"x": {"p": {"a": 0.9997, "b": 0.0003}}}, ask=["x"])
def sample_asked_rare_state(rng, shape, probability=0.0003):
    return {"x": sample_states(rng, shape, [1 - probability, probability])}


@register_model("discrete", dict.fromkeys("xyz", COIN))
def sample_coins(rng, shape):
    return dict(zip("xyz", rng.integers(2, size=(3, *shape)), strict=True))


PARITY_PARENTS = [f"v{index}" for index in range(9)]


def build_parity_rows(depth, parity=0):
    if not depth:
        return {"a": 0.1 if parity else 0.9}
    return {"a": build_parity_rows(depth - 1, parity), "b": build_parity_rows(depth - 1, 1 - parity)}


@register_model(
    "discrete",
    dict.fromkeys(PARITY_PARENTS, COIN)
    | {"z": {"states": ["a", "b"], "given": PARITY_PARENTS, "p": build_parity_rows(9)}},
)
def sample_parity(rng, shape):
    parents = rng.integers(2, size=(9, *shape), dtype=np.int8)
    return dict(zip(PARITY_PARENTS, parents, strict=True)) | {
        "z": (parents.sum(axis=0) + (rng.random(shape) < 0.1)) % 2
    }


@register_model("discrete", "umbrella")
def sample_umbrella(rng, shape):
    states = sample_states(rng, shape, np.array([0.2835, 0.027, 0.027, 0.014]) / 0.3515)
    return {"weather": np.stack([states // 2, states % 2], axis=-1)}


@register_model("continuous", {"x": STANDARD_NORMAL, "y": {"dist": "Normal(mu=x, sigma=1)"}}, observe={"y": 1})
def sample_importance(rng, shape, weight_power=1.0):
    """Importance sampling with the prior as the proposal."""
    x = rng.standard_normal(shape)
    return {"x": x, "log_weight": -weight_power * (1 - x) ** 2 / 2}
