"""Posterior covariance matrices, against closed forms and enumeration."""

from itertools import product

import numpy as np
import pytest
from scipy import integrate, stats

import bayesppl as bp
from tests.exact.hybrid.specs import declare_derived, declare_per_row, solve_spec


def assert_covariance(posterior, names, expected, is_closed_form):
    matrix = posterior.compute_covariance(*names)
    assert matrix.attrs["method"].startswith("closed form") == is_closed_form
    sds = np.sqrt(np.diag(expected))
    assert (np.abs(matrix.to_numpy() - expected) <= (matrix.attrs["error"] + 1e-9) * np.outer(sds, sds)).all()
    assert matrix.attrs["error"] < 1e-3


def compute_weighted_covariance(values, weights):
    return np.cov(np.array(values, dtype=float).T, aweights=weights, ddof=0)


def test_discrete_network():
    matrix = bp.solve(bp.example("office").observe(None), fractions=True).compute_covariance("person", "sweater")
    assert list(matrix) == list(matrix.index) == ["person=Alex", "person=Brenda", "sweater=red", "sweater=other"]
    indicators = [(1, 0, 1, 0), (1, 0, 0, 1), (0, 1, 1, 0), (0, 1, 0, 1)]
    assert matrix.to_numpy() == pytest.approx(compute_weighted_covariance(indicators, [0.3, 0.45, 0.15, 0.1]))


def test_numeric_states_and_observed_variables():
    variables = {
        "die": {"p": {"1": 0.5, "4": 0.5}},
        "win": {"states": ["yes", "no"], "given": "die", "p": {"1": {"yes": 0.2}, "4": {"yes": 0.6}}},
    }
    matrix = solve_spec(variables).compute_covariance()
    assert matrix.to_numpy() == pytest.approx(np.array([[2.25, 0.3], [0.3, 0.24]]))
    assert not solve_spec(variables, observe={"die": 4}).compute_covariance("die", "win")["die"].any()


def test_linear_gaussian_with_prediction_and_derived_value():
    x, y = np.array([0.0, 1, 2, 5, 7]), [0.3, 1.2, 1.9, None, None]
    variables = {
        "a": "Normal(mu=0, sigma=2)",
        "b": "Normal(mu=0, sigma=2)",
        "y": declare_per_row("Normal(mu=a + b * x, sigma=0.5)"),
        "gap": declare_derived("a - 3 * b"),
    }
    design = np.column_stack([np.ones(5), x])
    coefficients = np.linalg.inv(np.eye(2) / 4 + design[:3].T @ design[:3] / 0.25)
    loadings = np.vstack([np.eye(2), design[3:], [1, -3]])
    expected = loadings @ coefficients @ loadings.T + np.diag([0, 0, 0.25, 0.25, 0])
    assert_covariance(solve_spec(variables, {"x": x, "y": y}), ["a", "b", "y[3]", "y[4]", "gap"], expected, True)


def test_random_walk_beyond_the_band():
    variables = {
        "x": declare_per_row("Normal(mu=previous(x), sigma=1)") | {"first": "Normal(mu=0, sigma=1)"},
        "y": declare_per_row("Normal(mu=x, sigma=2)"),
    }
    prior = np.minimum.outer(*[np.arange(1, 9)] * 2)
    expected = np.linalg.inv(np.linalg.inv(prior) + np.eye(8) / 4)
    assert_covariance(solve_spec(variables, {"y": np.arange(8.0)}), ["x"], expected, True)


def test_gaussian_given_a_quadrature_axis():
    variables = {"s": "Gamma(alpha=3, beta=2)", "a": "Normal(mu=s, sigma=s)", "b": "Normal(mu=2 * a, sigma=1)"}
    variance = 0.75 + 3  # Var(s) + E[s^2]
    expected = [[0.75, 0.75, 1.5], [0.75, variance, 2 * variance], [1.5, 2 * variance, 4 * variance + 1]]
    assert_covariance(solve_spec(variables), ["s", "a", "b"], np.array(expected), False)


def test_predictions_that_share_a_conjugate_rate():
    variables = {"rate": "Gamma(alpha=2, beta=1)", "y": declare_per_row("Poisson(mu=rate)")}
    expected = np.full((3, 3), 5 / 4) + np.diag([0, 2.5, 2.5])
    assert_covariance(solve_spec(variables, {"y": [3, None, None]}), ["rate", "y[1]", "y[2]"], expected, False)


def test_conjugate_variables_under_a_discrete_parent():
    variables = {
        "k": "Bernoulli(p=0.3)",
        "a": "Beta(alpha=1 + 3 * k, beta=2)",
        "b": "Gamma(alpha=2, beta=1 + k)",
    }
    expected = compute_weighted_covariance([(0, 1 / 3, 2), (1, 2 / 3, 1)], [0.7, 0.3])
    expected += np.diag([0, 0.7 * stats.beta.var(1, 2) + 0.3 * stats.beta.var(4, 2), 0.7 * 2 + 0.3 * 0.5])
    assert_covariance(solve_spec(variables), ["k", "a", "b"], expected, True)


def test_dirichlet_table_and_its_next_draw():
    posterior = solve_spec({"face": {"states": ["a", "b", "c"], "dirichlet": {"a": 1, "b": 2, "c": 3}}})
    means, cells = np.array([1, 2, 3]) / 6, stats.dirichlet([1, 2, 3]).cov()
    expected = np.block([[cells, cells], [cells, np.diag(means) - np.outer(means, means)]])
    assert_covariance(posterior, ["face.p", "face"], expected, True)


def test_hidden_markov_chain():
    scenario = bp.example("umbrella").with_data([{"umbrella": state} for state in ("yes", "no", "yes", "yes")])
    paths = np.array(list(product([1, 0], repeat=4)))
    weights = np.where(np.diff(paths) == 0, 0.7, 0.3).prod(axis=1)
    weights *= np.where(paths, [0.9, 0.1, 0.9, 0.9], [0.2, 0.8, 0.2, 0.2]).prod(axis=1)
    indicators = np.stack([paths, 1 - paths], axis=2).reshape(16, 8)
    assert_covariance(bp.solve(scenario), ["weather"], compute_weighted_covariance(indicators, weights), True)


def test_comparison_and_nonlinear_function():
    variables = {"x": "Normal(mu=0, sigma=1)", "up": declare_derived("x > 0.5"), "y": declare_derived("exp(x)")}
    p, mean = stats.norm.sf(0.5), np.exp(0.5)
    x_up, up_y = stats.norm.pdf(0.5), mean * (stats.norm.sf(-0.5) - p)
    expected = [[1, x_up, mean], [x_up, p * (1 - p), up_y], [mean, up_y, np.e * (np.e - 1)]]
    assert_covariance(solve_spec(variables), ["x", "up", "y"], np.array(expected), False)


def test_censored_value():
    variables = {"rate": "Gamma(alpha=5, beta=1)", "time": "Exponential(lam=rate)"}
    rate = stats.gamma(5, scale=1 / 3)
    first, second = (integrate.quad(lambda r, k=k: rate.pdf(r) / r**k, 0, np.inf)[0] for k in (1, 2))
    cross = 1 - rate.mean() * first
    expected = np.array([[rate.var(), cross], [cross, 2 * second - first**2]])
    assert_covariance(solve_spec(variables, observe={"time": {"above": 2}}), ["rate", "time"], expected, False)


def test_cubature_is_named_and_its_error_holds():
    variables = {"x0": "Logistic(mu=0, s=1)"} | {f"x{k}": f"Logistic(mu=x{k - 1}, s=1)" for k in range(1, 4)}
    matrix = solve_spec(variables | {"y": "Cauchy(alpha=x3, beta=1e9)"}, observe={"y": 0}).compute_covariance()
    expected = np.minimum.outer(*[np.arange(1, 5)] * 2) * np.pi**2 / 3
    assert "cubature" in matrix.attrs["method"]
    assert matrix.to_numpy() == pytest.approx(expected, abs=matrix.attrs["error"] * expected.max())
    assert matrix.attrs["error"] < 0.02


@pytest.mark.parametrize("dist", ["Cauchy(alpha=a, beta=1)", "Poisson(mu=a)"])
def test_undefined_variance_is_nan(dist):
    matrix = solve_spec({"a": "Normal(mu=1, sigma=1)", "b": dist}, ask=["a"]).compute_covariance("a", "b")
    assert matrix.isna().to_numpy().tolist() == [[False, True], [True, True]]


def test_invalid_requests():
    posterior = solve_spec({"y": declare_per_row("Normal(mu=x, sigma=1)")}, {"x": np.arange(2_001.0)})
    with pytest.raises(bp.BayespplError, match="more than 2,000 rows"):
        posterior.compute_covariance("y")
    with pytest.raises(bp.BayespplError, match="no variable"):
        posterior.compute_covariance("z")
