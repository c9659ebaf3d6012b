"""`Scenario.set` with a whole prior, a table or a row."""

import pytest

import bayesppl as bp

COIN = {
    "variables": {"bias": {"dist": "Beta(alpha=1, beta=1)"}, "heads": {"dist": "Binomial(n=10, p=bias)"}},
    "observe": {"heads": 7},
}
SENSOR = {
    "variables": {
        "sensor": {"p": {"good": 0.9, "faulty": 0.1}},
        "reading": {"given": "sensor", "dist": {"good": "Normal(mu=1, sigma=1)", "faulty": "Normal(mu=0, sigma=9)"}},
    }
}


@pytest.mark.parametrize("path", ["bias", "bias.dist"])
def test_prior_is_replaced(path):
    scenario = bp.Scenario.from_dict(COIN)
    edited = scenario.set(path, "Beta(alpha=3, beta=5)")
    assert bp.solve(edited)["bias"].mean == pytest.approx(10 / 18)
    assert bp.solve(bp.Scenario.from_dict(edited.to_dict()).set("bias.dist.beta", 7))["bias"].mean == pytest.approx(0.5)
    assert bp.solve(scenario)["bias"].mean == pytest.approx(8 / 12)


def test_prior_of_another_family_with_a_new_parent():
    scenario = bp.Scenario.from_dict(
        {"variables": {"x": {"dist": "Normal(mu=0, sigma=1)"}, "rate": {"dist": "Gamma(alpha=6, beta=2)"}}}
    )
    posterior = bp.solve(scenario.set("x.dist", "Poisson(mu=rate)"))
    assert posterior["x"].integer
    assert posterior["x"].mean == pytest.approx(3)


@pytest.mark.parametrize(("path", "expected"), [("reading.dist.faulty", 1.3), ("reading.dist", 4)])
def test_row_or_all_rows_of_a_conditional_distribution(path, expected):
    edited = bp.Scenario.from_dict(SENSOR).set(path, "Exponential(scale=4)")
    assert bp.solve(edited)["reading"].mean == pytest.approx(expected)


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("person", {"Brenda": 0.5, "Alex": 0.5}, 0.4),
        ("person.counts", {"Alex": 1, "Brenda": 1}, 0.4),
        ("person.dirichlet", 2, 0.4),
        ("sweater.p.Alex", {"red": 0.2, "other": 0.8}, 0.5),
    ],
)
def test_table_or_row_is_replaced(path, value, expected):
    edited = bp.example("office").set(path, value)
    assert edited.variables["person"].states == ("Alex", "Brenda")
    assert bp.solve(edited)["person"]["Alex"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("bias.dist", "Bta(alpha=1, beta=1)", "there is no distribution"),
        ("bias.dist", "Beta(alpha=-1, beta=1)", "alpha must be"),
        ("bias.dist", "Beta(alpha=heads + 1, beta=1)", "cycle"),
        ("bias.dist.alpha", "Beta(alpha=1, beta=1)", "is not a prior or one of its rows; write bias.dist"),
        ("bais.dist", "Beta(alpha=1, beta=1)", "there is no variable"),
        ("bias.dist", 3, "does not refer to a number"),
    ],
)
def test_invalid_replacement(path, value, message):
    with pytest.raises(bp.BayespplError, match=message):
        bp.Scenario.from_dict(COIN).set(path, value)
