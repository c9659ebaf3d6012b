"""The PyMC model of plated, multivariate and aggregated scenarios agrees with the exact solver."""

import numpy as np
import pytest

import bayesppl as bp

NORMAL = {"dist": "Normal()"}
SPECS = {
    "gathers and sums": {
        "plates": {"k": ["a", "b"]},
        "constants": {"w": {"per": "k", "values": [1, -2]}},
        "variables": {
            "beta": NORMAL | {"per": "k"},
            "s": {"per": "school", "dist": "Normal(mu=beta[a] * u + mean(x))"},
            "c": {"per": ["room", "k"], "dist": "Normal(mu=s)"},
            "y": {"per": "row", "dist": "Normal(mu=sum(c * w) + dot(w * x, beta) - mean(s))"},
            "gap": {"is": "s[B] - mean(c)"},
        },
        "data": [
            {"school": school, "room": room, "u": u, "x": x, "y": y}
            for school, room, u, x, y in [
                ("A", 1, 2, 1, 0.3),
                ("B", 2, -1, 2, 1),
                ("A", 3, 2, 0, 1.5),
                ("A", 1, 2, 1, 2),
            ]
        ],
    },
    "multivariate normal": {
        "variables": {
            "r": {"dist": "Uniform(lower=-0.8, upper=0.8)"},
            "m": {"dist": "MvNormal(mu=0, tau=[[2, 1], [1, 2]])"},
            "v": {"per": "row", "components": ["x", "y"], "dist": "MvNormal(mu=m, cov=[[1, r], [r, 1]])"},
        },
        "data": [{"x": 1, "y": 0.5}, {"x": -1, "y": -2}, {"y": 1}, {}],
    },
    "dirichlet and multinomial": {
        "variables": {
            "theta": {"per": "g", "components": ["a", "b", "c"], "dist": "Dirichlet(a=[1, 2, 3])"},
            "counts": {"per": "row", "dist": "Multinomial(n=4, p=theta)"},
            "hidden": {"dist": "Multinomial(n=3, p=[0.2, 0.3, 0.5])"},
            "y": {"dist": "Normal(mu=hidden[0] - hidden[2])"},
        },
        "data": [{"g": "u", "a": 1, "b": 0, "c": 3}, {"g": "v", "a": 2, "b": 2, "c": 0}, {"g": "u"}],
        "observe": {"y": 0.5},
    },
    "aggregated rows": {
        "variables": {
            "p": {"dist": "Uniform()"},
            "z": {"per": "row", "dist": "Bernoulli(p=p)"},
            "rate": {"per": "row", "is": "0.5 + 3 * z"},
            "y": {"per": "row", "dist": "Poisson(mu=rate)"},
        },
        "data": [{"y": 0, "n": 30}, {"y": 2, "z": 1, "n": 5}, {"y": ">=1 <3", "n": 9}, {"y": ">4", "n": 4}, {"n": 2}],
        "row_counts": "n",
    },
}


@pytest.mark.parametrize("name", SPECS)
def test_check_agrees(name):
    assert bp.check(bp.Scenario.from_dict(SPECS[name]), seed=1, tolerance=0.05).verdict == "agree"


@pytest.mark.parametrize("layout", ["axes", "labels", "one-based"])
def test_draws_of_variable_with_two_plates(layout):
    means = np.arange(6.0).reshape(2, 3)
    spec = {
        "plates": {"i": 2, "j": ["a", "b", "c"]},
        "constants": {"m": {"per": ["i", "j"], "values": means}},
        "variables": {"w": {"per": ["i", "j"], "dist": "Normal(mu=m)"}},
    }
    values = np.random.default_rng(0).normal(means, size=(4, 2000, 2, 3))
    draws = {
        "axes": {"w": values},
        "labels": {f"w[{i},{'abc'[j]}]": values[..., i, j] for i, j in np.ndindex(2, 3)},
        "one-based": {f"w[{i + 1},{j + 1}]": values[..., i, j] for i, j in np.ndindex(2, 3)},
    }
    assert bp.compare(bp.Scenario.from_dict(spec), draws[layout], tolerance=0.1).verdict == "agree"
