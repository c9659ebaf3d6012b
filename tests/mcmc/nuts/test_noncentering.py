"""Partial non-centering of groups and of sequences, against Gaussian closed forms and quadrature."""

import numpy as np
import pytest
from scipy import stats

from bayesppl.mcmc.chains import start_chains
from bayesppl.mcmc.diagnostics import compute_ess, split_chains
from bayesppl.mcmc.libraries import pm, pt
from bayesppl.mcmc.logdensity.density import MarginalDensity
from bayesppl.mcmc.logdensity.kernels import evaluate_logdensity
from bayesppl.mcmc.logdensity.program import allocate_density_workspace
from bayesppl.spec.scenario import Scenario
from tests.mcmc.logdensity.test_density import suppress_warnings  # noqa: F401

STEPS = np.arange(13)


def add_autoregression(scale):
    x = pm.Flat("x", shape=13)
    first = pm.logp(pm.Normal.dist(0, scale / np.sqrt(1 - 0.75**2)), x[0])
    pm.Potential("prior", first + pm.logp(pm.Normal.dist(-0.75 * x[:-1], scale), x[1:]).sum())
    return x


# The prior of x given the scale s, and its covariance matrix.
PRIORS = {
    "groups": (lambda s: pm.Normal("x", 0, s, shape=13), lambda s: s**2 * np.eye(13)),
    "random walk": (
        lambda s: pm.GaussianRandomWalk("x", 0, s, init_dist=pm.Normal.dist(0, 3), shape=13),
        lambda s: 9 + s**2 * np.minimum.outer(STEPS, STEPS),
    ),
    "autoregression": (
        add_autoregression,
        lambda s: s**2 / (1 - 0.75**2) * (-0.75) ** np.abs(STEPS - STEPS[:, None]),
    ),
}


@pytest.mark.parametrize("name", PRIORS)
def test_exact_pseudo_observations_give_standard_normal_times_marginal(name):
    (add_prior, compute_covariance), rng = PRIORS[name], np.random.default_rng(1)
    y, noise = rng.normal(size=13), rng.uniform(0.2, 3, 13)
    with pm.Model() as model:
        pm.Normal("y", add_prior(pm.LogNormal("s")), noise, observed=y)
    initial = MarginalDensity(model, model.free_RVs, {}, {model["x"]} if name == "groups" else (), False, None)
    inputs = initial.whitenings[model["x"]].inputs
    density = initial.replace_inputs({inputs.root_precision: 1 / noise, inputs.mean: y})
    positions, states = np.column_stack([[-6, 0, 3], rng.normal(size=(3, 13))]), np.zeros((3, 0), dtype=int)
    for position in positions:
        marginal = stats.multivariate_normal(cov=compute_covariance(np.exp(position[0])) + np.diag(noise**2))
        logdensity = evaluate_logdensity(density.program, allocate_density_workspace(density.program), position)
        assert logdensity == pytest.approx(marginal.logpdf(y) + stats.norm.logpdf(position).sum())
    # The differences of the values are rounding errors at this scale.
    position = np.append(-45, positions[0, 1:])
    marginal = stats.multivariate_normal(cov=compute_covariance(np.exp(-45)) + np.diag(noise**2))
    logdensity = evaluate_logdensity(density.program, allocate_density_workspace(density.program), position)
    assert logdensity == pytest.approx(marginal.logpdf(y) + stats.norm.logpdf(position).sum())
    converted = density.convert_positions(initial, positions, states)
    expected = initial.constrain_draws(positions, states)[model["x"]]
    assert density.constrain_draws(converted, states)[model["x"]] == pytest.approx(expected)


# The mean of y as a function of the standard normal z, the scale s and the location m; and the covariance it implies.
HAND_NONCENTERED_MEANS = {
    "groups": (lambda z, s, m: pm.Deterministic("x", m + s * z), lambda s: s**2 * np.eye(13)),
    "gathered": (lambda z, s, m: z[STEPS] * (2 * s) + m, lambda s: 4 * s**2 * np.eye(13)),
    "walk": (lambda z, s, m: m + s * z.cumsum(), lambda s: s**2 * (1 + np.minimum.outer(STEPS, STEPS))),
    "walk from a start": (
        lambda z, s, m: pt.concatenate([m[None], s * z]).cumsum()[1:],
        lambda s: s**2 * (1 + np.minimum.outer(STEPS, STEPS)),
    ),
}


@pytest.mark.parametrize("name", HAND_NONCENTERED_MEANS)
def test_hand_noncentered_variable_is_whitened_like_centered_one(name):
    (build_mean, compute_covariance), rng = HAND_NONCENTERED_MEANS[name], np.random.default_rng(1)
    y, noise = rng.normal(size=13), rng.uniform(0.2, 3, 13)
    with pm.Model() as model:
        pm.Normal("y", build_mean(pm.Normal("z", shape=13), pm.LogNormal("s"), pm.Normal("m")), noise, observed=y)
    density = MarginalDensity(model, model.free_RVs, {}, (), False, None)
    inputs = density.whitenings[model["z"]].inputs
    density = density.replace_inputs({inputs.root_precision: 1 / noise, inputs.mean: y})
    for log_scale in (-45, -6, 0, 3):
        position = rng.normal(size=15)
        position[density.indices[model["s"]]] = log_scale
        mean = np.full(13, position[density.indices[model["m"]]])
        marginal = stats.multivariate_normal(mean, compute_covariance(np.exp(log_scale)) + np.diag(noise**2))
        logdensity = evaluate_logdensity(density.program, allocate_density_workspace(density.program), position)
        assert logdensity == pytest.approx(marginal.logpdf(y) + stats.norm.logpdf(position).sum())


def test_hand_noncentered_scale_may_be_zero():
    y, grid = np.array([0.3, -1.2, 2.1, 0.4]), np.linspace(-6, 6, 1201)
    with pm.Model() as model:
        z, s = pm.Normal("z", 0, 2, shape=4), pm.Normal("s")
        pm.Normal("y", pt.maximum(s, 0) * z, 1, observed=y)
    draws = start_chains(model, seed=1).draw_samples(5_000)
    weights = stats.norm.pdf(grid) * stats.norm.pdf(y, 0, np.hypot(2 * np.maximum(grid, 0), 1)[:, None]).prod(axis=1)
    assert (draws["s"] < 0).mean() == pytest.approx(weights[grid < 0].sum() / weights.sum(), abs=0.03)
    assert draws["z"][draws["s"] < 0].std() == pytest.approx(2, rel=0.04)


@pytest.mark.parametrize(
    "build_mean",
    [
        lambda x, s: pt.minimum(x[1:-1], 1e3),
        lambda x, s: x[1:-1] + (s > 2) * x[:-2],
        lambda x, s: pt.switch(s > 2, x[:-2], x[1:-1]),
    ],
)
def test_other_sequences_are_not_whitened(build_mean):
    with pm.Model() as model:
        s, x = pm.LogNormal("s"), pm.Flat("x", shape=13)
        pm.Potential("prior", pm.logp(pm.Normal.dist(pt.concatenate([np.zeros(2), build_mean(x, s)]), s), x))
    assert not MarginalDensity(model, model.free_RVs, {}, (), False, None).whitenings


@pytest.mark.parametrize("is_sequence", [False, True])
def test_funnel_under_vague_gamma_prior_mixes(is_sequence):
    rng, steps = np.random.default_rng(2), np.arange(20)
    y = rng.normal(np.cumsum(rng.normal(0, 4, 20)) if is_sequence else rng.normal(0, 25, 20), 20)
    prior = {"first": "Normal(mu=0, sigma=50)", "dist": "Normal(mu=previous(x), tau=t)"}
    variables = {
        "t": {"dist": "Gamma(alpha=0.001, beta=0.001)"},
        "x": {"per": "row", **(prior if is_sequence else {"dist": "Normal(mu=0, tau=t)"})},
        "y": {"per": "row", "dist": "Normal(mu=x, sigma=20)"},
    }
    chains = start_chains(Scenario.from_dict({"variables": variables, "data": [{"y": x} for x in y.tolist()]}), seed=1)
    log_t, grid = np.log(chains.draw_samples(3_000)["t"]), np.linspace(-12, 10, 441)
    offset, pattern = (2500, np.minimum.outer(steps, steps)) if is_sequence else (0, np.eye(20))
    weights = [
        stats.multivariate_normal(cov=offset + pattern / t + 400 * np.eye(20)).pdf(y) * t**0.001 * np.exp(-t / 1000)
        for t in np.exp(grid)
    ]
    assert (log_t[..., None] <= grid + 0.025).mean(axis=(0, 1)) == pytest.approx(
        np.cumsum(weights) / np.sum(weights), abs=0.04
    )
    assert compute_ess(split_chains(log_t[None]))[0] > 1_000


def test_mode_search_looks_beyond_pseudo_observations():
    variables = {
        "m": {"dist": "Normal(mu=1, sigma=3)"},
        "x": {"dist": "Normal(mu=m, sigma=4)"},
        "y": {"dist": "Normal(mu=x**2, sigma=0.1)"},
    }
    chains = start_chains(Scenario.from_dict({"variables": variables, "observe": {"y": 25}}), seed=1)
    assert (chains.draw_samples(5_000)["x"] > 0).mean() == pytest.approx(1 / (1 + np.exp(-0.4)), abs=0.03)
