"""Plates, subscripts and reductions: posteriors against linear algebra and enumeration, round trips, and errors."""

from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from scipy import stats

import bayesppl as bp
from bayesppl.spec.builder import build_scenario
from bayesppl.spec.ir.expressions import Constant, Dot, NumericValue, Operation, Reference
from bayesppl.spec.ir.plates import ConstantArray, Index, Plate
from bayesppl.spec.ir.variables import Distribution, ParametricCPD, Variable

ROWS = [
    {"school": school, "room": room, "u": u, "x": x, "y": y}
    for school, room, u, x, y in [
        ("A", "a", 0.1, 1.0, 0.35),
        ("B", "c", -0.4, 2.0, -0.92),
        ("A", "a", 0.1, 0.5, 0.9),
        ("A", "b", 0.1, -1.0, 0.09),
        ("B", "d", -0.4, 0.0, 0.22),
    ]
]
ROOM_DESIGN = np.eye(4)[[0, 1, 0, 2, 3]]
X, Y = (np.array([row[column] for row in ROWS]) for column in "xy")


def load_scenario(variables, **fields):
    """Return the scenario after a round trip through `to_dict`."""
    return bp.Scenario.from_dict(bp.Scenario.from_dict({"variables": variables, **fields}).to_dict())


def compute_regression(design, values, weights):
    """Return the posterior mean and sd of `weights @ z`, for standard normal z and unit noise."""
    covariance = np.linalg.inv(np.eye(design.shape[1]) + design.T @ design)
    return weights @ covariance @ design.T @ values, np.sqrt(weights @ covariance @ weights)


def get_moments(marginal):
    return marginal.mean, marginal.sd


NESTED_VARIABLES = {
    "slope": {"dist": "Normal()"},
    "s": {"per": "school", "dist": "Normal(mu=slope * u)"},
    "c": {"per": "room", "dist": "Normal(mu=s)"},
    "y": {"per": "row", "dist": "Normal(mu=c)"},
}
# Each variable as a linear function of the standard normal innovations of slope, s and c.
SCHOOLS = np.hstack([[[0.1], [-0.4]], np.eye(2), np.zeros((2, 4))])
ROOMS = SCHOOLS[[0, 1, 0, 1]] + np.eye(7)[3:]


@pytest.mark.parametrize(
    ("definition", "key", "weights"),
    [
        ({"is": "c[b] - c[a]"}, "q", ROOMS[2] - ROOMS[0]),
        ({"is": 's["B"] + 2 * s[B]'}, "q", 3 * SCHOOLS[1]),
        ({"is": "mean(c) - sum(s)"}, "q", ROOMS.mean(0) - SCHOOLS.sum(0)),
        ({"is": "sum(c * x)"}, "q", X @ ROOM_DESIGN @ ROOMS),
        ({"is": "dot(s, u, school)"}, "q", np.array([0.1, -0.4]) @ SCHOOLS),
        ({"is": "c - mean(c)", "per": "room"}, "q[c]", ROOMS[1] - ROOMS.mean(0)),
        ({"is": "c - c[a]", "per": "room"}, "q[d]", ROOMS[3] - ROOMS[0]),
        ({"is": "mean(c)", "per": "school"}, "q[A]", ROOMS[[0, 2]].mean(0)),
        ({"is": "s * mean(x)", "per": "school"}, "q[B]", SCHOOLS[1]),
        ({"is": "c * (x - mean(x))", "per": "row"}, "q[1]", ROOMS[1] * 1.5),
        ({"is": "c[room] - s", "per": ["room", "school"]}, "q[b, B]", ROOMS[2] - SCHOOLS[1]),
    ],
)
def test_linear_quantity_of_nested_groups(definition, key, weights):
    posterior = bp.solve(load_scenario(NESTED_VARIABLES | {"q": definition}, data=ROWS))
    assert get_moments(posterior[key]) == pytest.approx(compute_regression(ROOM_DESIGN @ ROOMS, Y, weights))


def test_columns_as_subscripts():
    games = [
        {"home": "A", "away": "B", "y": 1},
        {"home": "C", "away": "A", "y": -2},
        {"home": "B", "away": "B", "y": 3},
    ]
    variables = {
        "skill": {"per": "team", "dist": "Normal()"},
        "y": {"per": "row", "dist": "Normal(mu=skill[home] - skill[away])"},
    }
    posterior = bp.solve(load_scenario(variables, plates={"team": ["C", "B", "A"]}, data=games))
    expected = compute_regression(np.array([[0, -1, 1], [1, 0, -1], [0, 0, 0]]), np.array([1, -2, 3]), np.eye(3)[2])
    assert get_moments(posterior["skill"]["A"]) == pytest.approx(expected)


def test_discrete_element_read_through_two_references():
    variables = {
        "z": {"per": "k", "dist": "Bernoulli(p=0.3)"},
        "y": {"per": "k", "dist": "Normal(mu=z + 2 * z[0])"},
        "total": {"is": "sum(z)"},
    }
    values = [2.5, 1.0, 3.0]
    posterior = bp.solve(load_scenario(variables, plates={"k": 3}, observe={"y": values}))
    states = np.array(list(product((0, 1), repeat=3)))
    joint = (stats.bernoulli(0.3).pmf(states) * stats.norm(states + 2 * states[:, :1]).pdf(values)).prod(1)
    assert posterior.log_evidence == pytest.approx(np.log(joint.sum()))
    assert posterior["total"].cdf(1) == pytest.approx(joint[states.sum(1) <= 1].sum() / joint.sum())


def test_variable_as_subscript():
    variables = {
        "z": {"p": {"low": 0.5, "middle": 0.3, "high": 0.2}},
        "y": {"dist": "Normal(mu=level[z])"},
    }
    constants = {"level": {"per": "k", "values": [2, 0, 1]}}
    scenario = load_scenario(
        variables, plates={"k": ["high", "low", "middle"]}, constants=constants, observe={"y": 1.2}
    )
    joint = np.array([0.5, 0.3, 0.2]) * stats.norm([0, 1, 2]).pdf(1.2)
    assert list(bp.solve(scenario)["z"].values()) == pytest.approx(joint / joint.sum())


def test_interval_censored_cells():
    rows = [{"y": ">1 <=2"}, {"y": "<=1, >-0.5"}, {"y": ">0"}]
    variables = {"m": {"dist": "Normal()"}, "y": {"per": "row", "dist": "Normal(mu=m)"}}
    grid = np.linspace(-8, 8, 4001)
    noise = stats.norm(grid)
    density = stats.norm.pdf(grid) * (noise.cdf(2) - noise.cdf(1)) * (noise.cdf(1) - noise.cdf(-0.5)) * noise.sf(0)
    assert bp.solve(load_scenario(variables, data=rows, ask="m"))["m"].mean == pytest.approx(
        np.average(grid, weights=density)
    )


def test_vector_model_from_records_without_data():
    rng = np.random.default_rng(0)
    design, values, groups = rng.normal(size=(6, 2)), rng.normal(size=6), np.array([0, 5, 5, 2, 3, 0])
    observations, features = Plate("observation", range(6)), Plate("feature", ("a", "b"))
    effect_plates = (features, Plate("level", range(3)))
    mean = Operation(
        "+",
        (
            Dot(ConstantArray(("observation", "feature"), design), NumericValue(Reference("beta")), features),
            NumericValue(Reference("effect", index=Index(("observation",), groups))),
        ),
    )

    def build_normal(name, mu, plates):
        return Variable(name, (), ParametricCPD((), (Distribution("Normal", {"mu": mu}),)), plates)

    zero = Constant(Fraction(0))
    records = [
        build_normal("beta", zero, (features,)),
        build_normal("effect", zero, effect_plates),
        build_normal("y", mean, (observations,)),
    ]
    scenario = build_scenario(records).observe({"y": np.where(np.arange(6) < 5, values, np.nan)})
    full_design = np.hstack([design, np.eye(6)[groups]])[:5]
    rebuilt = build_scenario(scenario.variables.values()).observe(scenario.to_dict()["observe"])
    for candidate in (scenario, bp.Scenario.from_dict(scenario.to_dict()), rebuilt):
        posterior = bp.solve(candidate)
        for key, column in (("beta[b]", 1), ("effect[b,2]", 7)):
            expected = compute_regression(full_design, values[:5], np.eye(8)[column])
            assert get_moments(posterior[key]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (
            {"is": "x", "per": "school"},
            r"q: the column x must be constant within each school, but school A has x 1 \(data\[0\]\) and 0.5",
        ),
        (
            {"is": "c", "per": "school"},
            r"each school must lie in one room, but school A has room a \(.*\) and b \(data\[3\]\)",
        ),
        ({"is": "c"}, r"needs `per: room`; or select one element, as in c\[a\]"),
        ({"is": "c[e]"}, "c has no group 'e'"),
        ({"is": "y[5]"}, "row indices range from 0 to 4"),
        ({"is": "y[row - 1]", "per": "row"}, r"write previous\(NAME\)"),
        ({"is": "c[a, b]"}, "needs one subscript for each plate"),
        ({"is": "slope[0]"}, "has no elements"),
        ({"is": "c[slope]"}, "so it needs states"),
        ({"is": "sum(slope)"}, "sum needs an operand with `per`"),
        ({"is": "s[room]", "per": "row"}, "column room: s has no group"),
    ],
)
def test_misuse_is_reported(definition, message):
    with pytest.raises(bp.BayespplError, match=message):
        load_scenario(NESTED_VARIABLES | {"q": definition}, data=ROWS)
