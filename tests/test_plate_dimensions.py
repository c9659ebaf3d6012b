"""A variable with several plates has one dimension for each, in the PyMC model and in draws."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import bayesppl as bp

PLATES = {"site": ["north", "south"], "year": ["y1", "y2", "y3"]}
GRID = ["site", "year"]
OFFSETS = np.array([[0.0, 10, 20], [30, 40, 50]])
RESIDUALS = np.array([[0.2, -0.4, 1.0], [0.6, 0.0, -1.2]])


def build_scenario(variables, **keys):
    constants = {"offset": {"per": GRID, "values": OFFSETS.tolist()}}
    return bp.Scenario.from_dict({"plates": PLATES, "constants": constants, "variables": variables, **keys})


@pytest.fixture(scope="module")
def scenario():
    variables = {
        "w": {"per": GRID, "dist": "Normal(mu=offset, sigma=1)"},
        "y": {"per": GRID, "dist": "Normal(mu=w, sigma=1)"},
        "twice": {"per": GRID, "is": "2 * w"},
    }
    return build_scenario(variables, observe={"y": (OFFSETS + RESIDUALS).tolist()})


@pytest.mark.parametrize(
    "draw_samples", [bp.sample, lambda scenario, seed: bp.solve(scenario).draw_samples(2000, seed)]
)
def test_draws_have_plate_dimensions(scenario, draw_samples, tmp_path):
    draws = draw_samples(scenario, seed=1)
    assert draws.posterior["w"].dims == draws.posterior["twice"].dims == ("chain", "draw", *GRID)
    assert draws.posterior["w"].mean(("chain", "draw")).values == pytest.approx(OFFSETS + RESIDUALS / 2, abs=0.1)
    expected = draws.posterior["w"].sel(site="south", year="y2").mean().item()
    assert bp.summarize(scenario, draws).loc["w[south,y2]", "mean"] == pytest.approx(expected)
    assert bp.compare(scenario, draws).verdict != "disagree"
    bp.save_draws(draws, tmp_path / "draws.csv")
    assert pd.read_csv(tmp_path / "draws.csv")["w[south,y2]"].mean() == pytest.approx(expected)


def test_pointwise_groups_have_plate_dimensions(scenario):
    draws = bp.sample(scenario, draws=20, chains=1, seed=1, log_likelihood=True, posterior_predictive=True)
    assert draws.observed_data["y"].sel(site="south", year="y3") == pytest.approx(48.8)
    assert draws.posterior_predictive["y"].dims == draws.log_likelihood["y"].dims == ("chain", "draw", *GRID)
    expected = stats.norm.logpdf(OFFSETS + RESIDUALS, draws.posterior["w"].values)
    assert draws.log_likelihood["y"].values == pytest.approx(expected)


def test_exported_model_has_plate_dimensions(scenario):
    model = bp.to_pymc(scenario)
    assert [rv.name for rv in model.free_RVs] == ["w"] and model.coords["year"] == ("y1", "y2", "y3")
    assert all(list(model.named_vars_to_dims[name]) == GRID for name in ("w", "y", "twice"))
    expected = stats.norm.logpdf(1.0) * 6 + stats.norm.logpdf(RESIDUALS - 1).sum()
    assert model.compile_logp(mode="FAST_COMPILE")({"w": OFFSETS + 1}) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("definition", "evidence", "expected"),
    [
        ({"p": {"low": "offset < 25", "high": "offset >= 25"}}, None, 1.0 * (OFFSETS > 25)),
        ({"p": {"low": 0, "high": 1}}, None, np.ones((2, 3))),
        ({"dist": "TruncatedNormal(mu=offset, sigma=0.001, lower=-1)"}, None, OFFSETS),
        ({"dist": "Normal(mu=offset, sigma=0.001)"}, {"x[north,y2]": 10}, OFFSETS),
        ({"dist": "Normal(mu=offset, sigma=0.001)"}, {"x[north,y2]": {"above": 5}}, OFFSETS),
        ({"dist": "Normal(mu=offset, sigma=scale)"}, None, OFFSETS),
        ({"dist": "MvNormal(mu=[offset, 1], cov=[[1e-6, 0], [0, 1e-6]])"}, None, np.dstack([OFFSETS, OFFSETS**0])),
    ],
)
def test_exported_variable_keeps_element_order(definition, evidence, expected):
    variables = {"scale": {"dist": "Normal(mu=0.001, sigma=1e-5)"}, "x": {"per": GRID, **definition}}
    scenario = build_scenario(variables, observe=evidence)
    model = bp.to_pymc(scenario)
    assert list(model.named_vars_to_dims["x"][:2]) == GRID
    assert pm.draw(model["x"], random_seed=1, mode="FAST_COMPILE") == pytest.approx(expected, abs=0.01)
    assert np.isfinite(model.compile_logp(mode="FAST_COMPILE")(model.initial_point(1)))
    draws = bp.sample(scenario, draws=5, chains=1, seed=1).posterior
    assert draws["x"].shape[2:] == expected.shape
    for rv in model.free_RVs:
        assert draws[rv.name].shape[2:] == rv.type.shape
