"""`Posterior.draw_samples`: the layout, the seed and the arguments."""

import pytest

import bayesppl as bp
from tests.exact.hybrid.specs import build_scenario


def test_layout_and_seed():
    variables = {
        "draw": {"per": "site", "dist": "Poisson(mu=2)"},
        "color": {"per": "row", "states": ["red", "blue"], "dirichlet": 1},
    }
    posterior = bp.solve(build_scenario(variables, {"site": ["north", "south", "north"], "color": ["red", None, None]}))
    draws = posterior.draw_samples(50, seed=1, chains=2)
    shapes = {name: array.shape for name, array in draws.posterior.data_vars.items()}
    assert shapes == {"color.p": (2, 50, 2), "%64raw": (2, 50, 2), "color": (2, 50, 3)}
    assert draws.posterior["site"].values.tolist() == ["north", "south"]
    assert draws.equals(posterior.draw_samples(50, seed=1, chains=2))
    assert not draws.equals(posterior.draw_samples(50, seed=2, chains=2))
    assert list(posterior.draw_samples(5, names="color.p").posterior.data_vars) == ["color.p"]


def test_draws_agree_with_their_posterior():
    scenario = bp.example("sensor_fault")
    assert bp.compare(scenario, bp.solve(scenario).draw_samples(20_000, seed=1), tolerance=0.05).verdict == "agree"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 0}, "draws: must be an integer"),
        ({"draws": 10**12}, "over the limit"),
        ({"seed": -1}, "seed: must be an integer"),
        ({"names": ["preson"]}, "no variable"),
    ],
)
def test_invalid_arguments(options, message):
    with pytest.raises(bp.BayespplError, match=message):
        bp.solve(bp.example("office")).draw_samples(**options)
