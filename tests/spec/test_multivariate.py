"""MvNormal, Dirichlet and Multinomial against closed forms and SciPy."""

import numpy as np
import pytest
from scipy import stats

import bayesppl as bp
from bayesppl.spec.builder import build_scenario

COVARIANCE = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 1.5]])
MATRICES = {"cov": COVARIANCE, "tau": np.linalg.inv(COVARIANCE), "chol": np.linalg.cholesky(COVARIANCE)}


def solve_spec(variables, **fields):
    """Solve the scenario after a round trip through `to_dict`."""
    return bp.solve(bp.Scenario.from_dict(bp.Scenario.from_dict({"variables": variables, **fields}).to_dict()))


@pytest.mark.parametrize("parameter", MATRICES)
def test_normal_mean_with_missing_component(parameter):
    variables = {
        "m": {"per": "k", "dist": "Normal()"},
        "v": {"per": "row", "dist": f"MvNormal(mu=m, {parameter}=S)", "components": "k"},
    }
    constants = {"S": {"per": ["k", "k"], "values": MATRICES[parameter]}}
    rows = [{"a": 1.0, "b": -0.5, "c": 0.3}, {"b": 0.4, "c": 2.0}]
    posterior = solve_spec(variables, plates={"k": ["a", "b", "c"]}, constants=constants, data=rows)
    joint = np.kron(np.ones((3, 3)), np.eye(3)) + np.kron(np.diag([0, 1, 1]), COVARIANCE)
    observed, values = [3, 4, 5, 7, 8], [1.0, -0.5, 0.3, 0.4, 2.0]
    observed_covariance = joint[np.ix_(observed, observed)]
    gain = joint[:, observed] @ np.linalg.inv(observed_covariance)
    assert posterior.log_evidence == pytest.approx(stats.multivariate_normal(cov=observed_covariance).logpdf(values))
    for key, index in (("m[b]", 1), ("v[1,a]", 6)):
        assert posterior[key].mean == pytest.approx((gain @ values)[index])
        assert posterior[key].sd ** 2 == pytest.approx((joint - gain @ joint[observed])[index, index])


@pytest.mark.parametrize("matrix", ["cov=[[4, 2 * r], [r * 2, 1]]", "chol=[[2, 0], [r, sqrt(1 - r**2)]]"])
def test_correlation(matrix):
    points = np.array([[1.0, 0.8], [-2.0, -0.4], [0.5, -0.3], [3.0, 1.1]])
    variables = {
        "r": {"dist": "Uniform(lower=-1, upper=1)"},
        "pair": {"per": "row", "components": ["x", "y"], "dist": f"MvNormal(mu=[0, 0], {matrix})"},
    }
    posterior = solve_spec(variables, data=[{"x": x, "y": y} for x, y in points.tolist()])
    grid, weights = np.polynomial.legendre.leggauss(200)
    weights *= [stats.multivariate_normal(cov=[[4, 2 * r], [2 * r, 1]]).pdf(points).prod() / 2 for r in grid]
    assert posterior["r"].mean == pytest.approx(np.average(grid, weights=weights))
    assert posterior.log_evidence == pytest.approx(np.log(weights.sum()))


def test_dirichlet_multinomial_is_conjugate():
    variables = {
        "theta": {"dist": "Dirichlet(a=[1, 2, 3, 0.5, 1])", "components": list("abcde")},
        "counts": {"dist": "Multinomial(n=12, p=theta)"},
        "first": {"p": {"a": "theta[a]", "other": "1 - theta[a]"}},
        "is_large": {"is": "theta[a] > 0.25"},
    }
    counts = [4, 0, 5, 1, 2]
    posterior = solve_spec(variables, observe={"counts": counts}, ask=["theta"])
    assert posterior.method == "closed form: conjugate Dirichlet for theta"
    assert posterior.log_evidence == pytest.approx(stats.dirichlet_multinomial([1, 2, 3, 0.5, 1], 12).logpmf(counts))
    assert posterior["theta[c]"].cdf(0.4) == pytest.approx(stats.beta(8, 11.5).cdf(0.4))
    assert posterior["first"]["a"] == pytest.approx(5 / 19.5)
    assert posterior.updates[0].posterior == {"a": 5, "b": 2, "c": 8, "d": 1.5, "e": 3}


def test_grouped_multinomial_with_predicted_row():
    variables = {
        "theta": {"per": "g", "dist": "Dirichlet(a=2)", "components": ["a", "b", "c"]},
        "counts": {"per": "row", "dist": "Multinomial(n=n, p=theta)"},
    }
    rows = [{"g": "u", "n": 6, "a": 1, "b": 2, "c": 3}, {"g": "v", "n": 2, "a": 2, "b": 0, "c": 0}, {"g": "u", "n": 4}]
    posterior = solve_spec(variables, data=rows)
    assert posterior["theta[v,a]"].mean == pytest.approx(0.5)
    assert posterior["counts[2,c]"].cdf(1) == pytest.approx(stats.betabinom(4, 5, 7).cdf(1))


def test_multinomial_with_probabilities_from_one_parameter():
    variables = {
        "t": {"dist": "Uniform()"},
        "y": {"dist": "Multinomial(n=197, p=[1/2 + t/4, (1 - t)/4, (1 - t)/4, t/4])"},
    }
    grid, weights = np.polynomial.legendre.leggauss(200)
    t = (grid + 1) / 2
    weights *= stats.multinomial(197, np.stack([2 + t, 1 - t, 1 - t, t], -1) / 4).pmf([125, 18, 20, 34]) / 2
    posterior = solve_spec(variables, observe={"y": [125, 18, 20, 34]})
    assert (posterior["t"].mean, posterior.log_evidence) == pytest.approx(
        (np.average(t, weights=weights), np.log(weights.sum()))
    )


def test_observed_dirichlet_selected_by_parent():
    variables = {
        "z": {"p": {"flat": 0.3, "peaked": 0.7}},
        "x": {"given": "z", "dist": {"flat": "Dirichlet(a=[1, 1, 2])", "peaked": "Dirichlet(a=[2, 6, 4])"}},
    }
    posterior = solve_spec(variables, observe={"x": [0.2, 0.5, 0.3]})
    joint = [
        0.3 * stats.dirichlet([1, 1, 2]).pdf([0.2, 0.5, 0.3]),
        0.7 * stats.dirichlet([2, 6, 4]).pdf([0.2, 0.5, 0.3]),
    ]
    assert (posterior["z"]["flat"], posterior.log_evidence) == pytest.approx(
        (joint[0] / sum(joint), np.log(sum(joint)))
    )


def test_explanation_takes_each_vector_as_one_finding():
    variables = {
        "a": {"dist": "Exponential()"},
        "v": {"per": "row", "dist": "Dirichlet(a=a)", "components": ["x", "y"]},
    }
    scenario = bp.Scenario.from_dict({"variables": variables, "data": [{"x": 0.2, "y": 0.8}, {"x": 0.6, "y": 0.4}]})
    text = str(bp.explain(scenario))
    assert "row 1" in text and "v[0,x]" not in text


def test_records_and_parameter_paths():
    covariance = (np.eye(5) + 1).tolist()
    scenario = bp.Scenario.from_dict({"variables": {"v": {"dist": f"MvNormal(mu=0, cov={covariance})"}}})
    scenario = build_scenario(scenario.set("v.dist.cov.0.1", 0.5).variables.values()).observe({"v[0]": 4})
    assert bp.solve(scenario)["v[1]"].mean == pytest.approx(1)


@pytest.mark.parametrize(
    ("distribution", "value", "message"),
    [
        ("MvNormal(mu=[0, 0], cov=[[1, 2], [2, 1]])", None, "cov must be a positive definite matrix"),
        ("MvNormal(mu=[0, 0], cov=[[1, r], [-r, 1]])", None, "cov must be symmetric"),
        ("MvNormal(mu=[0, 0], chol=[[1, 1], [0, 1]])", None, "chol must be lower triangular"),
        ("MvNormal(mu=[0, 0, 0], cov=[[1, 0], [0, 1]])", None, "a list in cov has 2 entries, but needs 3"),
        ("MvNormal(mu=[0, 0], cov=[1, 1])", None, "cov is a matrix"),
        ("MvNormal(mu=[0, 0], cov=r)", None, "cov must be a matrix"),
        ("MvNormal(mu=[0, 0], sigma=1)", None, "matches no parameterization"),
        ("Normal(mu=[0, 0])", None, "has a list"),
        ("Dirichlet(a=1)", None, "its size is unknown"),
        ("Dirichlet(a=[1, 0])", None, "each entry of a must be positive"),
        ("Dirichlet(a=[1, 1])", [0.5, 0.4], "must add up to 1, not 0.9"),
        ("Multinomial(n=3, p=[0.5, 0.4])", None, "add up to 0.9, not 1"),
        ("Multinomial(n=3, p=[0.5, 0.5])", [1, None], "all of its components or none"),
        ("Multinomial(n=3, p=[0.5, 0.5])", [1, 1, 1], "needs a list of length 2"),
    ],
)
def test_misuse_is_reported(distribution, value, message):
    with pytest.raises(bp.BayespplError, match=message):
        bp.Scenario.from_dict(
            {"variables": {"r": {"dist": "Uniform()"}, "v": {"dist": distribution}}, "observe": {"v": value}}
        )
