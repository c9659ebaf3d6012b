"""Normal variables that are seen through comparisons, against orthant probabilities and numerical integration."""

import numpy as np
import pytest
from scipy import integrate, stats

from tests.exact.hybrid.specs import declare_derived, declare_per_row, solve_spec
from tests.exact.hybrid.test_draws import PRIOR_COUNT, assert_same_joint, draw_spec


@pytest.mark.parametrize(
    ("evidence", "low", "high", "opponent_mean"),
    [
        ({"won": "yes"}, 0, np.inf, 2),
        ({"won": "no"}, -np.inf, 0, 2),
        ({"won": "yes"}, 0, np.inf, 60),
        ({"margin": {"at_least": -0.5, "at_most": 1}}, -0.5, 1, 2),
        ({"tied": "yes"}, -1, 1, 2),
    ],
    ids=["win", "loss", "upset", "interval", "tie"],
)
def test_single_game_is_closed_form(evidence, low, high, opponent_mean):
    variables = {"p": "Normal(mu=1, sigma=2)", "q": f"Normal(mu={opponent_mean}, sigma=3)"}
    variables |= {"margin": declare_derived("p - q"), "won": declare_derived("p > q")}
    variables["tied"] = declare_derived("abs(p - q) < 1")
    posterior, x = solve_spec(variables, observe=evidence, ask=["p", "q"]), np.linspace(-20, 50, 70_001)
    opponent = stats.norm(opponent_mean, 3)
    density = stats.norm(1, 2).pdf(x) * (opponent.cdf(x - low) - opponent.cdf(x - high))
    cdf = integrate.cumulative_simpson(density, x=x, initial=0)
    marginal, mean = posterior["p"], np.average(x, weights=density)
    assert posterior.method == "closed form: Gaussian comparison for p, q"
    assert posterior.log_evidence == pytest.approx(np.log(cdf[-1]))
    assert (marginal.mean, marginal.sd**2) == pytest.approx((mean, np.average((x - mean) ** 2, weights=density)))
    assert marginal.cdf(x[::500]) == pytest.approx(cdf[::500] / cdf[-1], abs=1e-9)
    assert marginal.density(x[::500]) == pytest.approx(density[::500] / cdf[-1], abs=1e-9)
    assert marginal.cdf(marginal.quantile([0.01, 0.6])) == pytest.approx([0.01, 0.6])


def test_latent_probit_matches_bernoulli_likelihood():
    x, outcomes = np.linspace(-2, 2, 30), np.arange(30) % 7 < np.arange(30) / 5
    variables = {"b": "Normal(mu=0, sigma=2)", "z": declare_per_row("Normal(mu=b * x, sigma=1)")}
    variables["y"] = {"per": "row", "is": "z > 0"}
    posterior = solve_spec(variables, {"x": x, "y": np.where(outcomes, "yes", "no")}, ask=["b"])
    b = np.linspace(-10, 10, 2001)
    density = stats.norm(0, 2).pdf(b) * stats.norm.cdf(np.outer(b, np.where(outcomes, x, -x))).prod(axis=1)
    assert posterior.log_evidence == pytest.approx(np.log(np.trapezoid(density, b)))
    assert posterior["b"].mean == pytest.approx(np.average(b, weights=density))


RACE = dict.fromkeys("abc", "Normal(mu=0, sigma=1)")
RACE |= {"first": declare_derived("a > b"), "second": declare_derived("2 * b > c")}


def test_variable_in_two_comparisons_is_an_axis():
    posterior = solve_spec(RACE, observe={"first": "yes", "second": "yes"}, ask=["a"])
    assert posterior.method == "quadrature over b; Gaussian comparison for a, c"
    assert posterior.log_evidence == pytest.approx(np.log(1 / 4 + np.arcsin(-2 / np.sqrt(10)) / (2 * np.pi)))


def test_draws_match_rejection():
    prior = dict(zip("abc", np.random.default_rng(0).normal(size=(3, PRIOR_COUNT)), strict=True))
    likelihood = 1.0 * (prior["a"] > prior["b"]) * (2 * prior["b"] <= prior["c"])
    assert_same_joint(draw_spec(RACE, observe={"first": "yes", "second": "no"}), prior, likelihood)
