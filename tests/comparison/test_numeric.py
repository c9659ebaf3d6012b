"""Numeric quantities, tested at exact quantiles. The reference draws come from NumPy's generators."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import bayesppl as bp
from bayesppl.mcmc import chains
from tests.comparison.samplers import get_outcome, sample_categorical

SHAPE = (4, 50_000)


def build_scalar_scenario(dist, **options):
    return bp.Scenario.from_dict({"variables": {"x": {"dist": dist}}, **options})


def test_events_are_exact_quantiles(rng):
    draws = {"bias": rng.beta(601, 401, SHAPE)}
    report = bp.compare(bp.example("coin_beta").asking("bias"), draws)
    assert report.verdict == "agree"
    events = [event for event in report.events if event.kind == "below"]
    for event in events:
        assert event.exact == pytest.approx(stats.beta(601, 401).cdf(event.cut))
        assert event.sampled == (draws["bias"] <= event.cut).mean()
    assert sorted(event.exact for event in events)[::10] == pytest.approx([0.001, 0.999], abs=1e-6)
    assert report.sampled["bias"] == pytest.approx({"mean": draws["bias"].mean(), "sd": draws["bias"].std()})
    assert 1000 < len(report.thinned["bias"]) <= 4000


def test_unvisited_tail_is_reported(rng):
    scenario, x = build_scalar_scenario("Normal(mu=0, sigma=1)"), rng.normal(size=SHAPE)
    assert get_outcome(bp.compare(scenario, {"x": np.maximum(x, -2.2)})) == ("inconclusive", "unvisited")
    assert bp.compare(scenario, {"x": np.minimum(x, 2.8)}).notes == ("A tail was never visited, so is untested: x.",)


def test_heavy_tail_with_correct_bulk_disagrees(rng):
    x = rng.normal(size=SHAPE)
    report = bp.compare(build_scalar_scenario("Normal(mu=0, sigma=1)"), {"x": np.where(x > 2.4, 2 * x, x)})
    assert get_outcome(report) == ("disagree", "bias")
    assert report.events[0].exact == pytest.approx(0.999)


def test_prior_draws_diagnosed_as_ignored_evidence(rng):
    report = bp.compare(bp.example("coin_beta").asking("bias"), {"bias": rng.random((4, 1000))})
    assert get_outcome(report) == ("disagree", "evidence")


def test_undefined_moments_are_omitted(rng):
    report = bp.compare(build_scalar_scenario("Cauchy(alpha=0, beta=1)"), {"x": rng.standard_cauchy(SHAPE)})
    assert (report.verdict, report.sampled) == ("agree", {"x": {"mean": None, "sd": None}})


def test_integer_variable(rng):
    scenario = build_scalar_scenario("Poisson(mu=3)")
    assert bp.compare(scenario, {"x": rng.poisson(3, SHAPE)}).verdict == "agree"
    assert bp.compare(scenario, {"x": rng.poisson(3.1, SHAPE)}).verdict == "disagree"
    with pytest.raises(bp.BayespplError, match="draw 1: is 2.5, but a draw of x must be an integer"):
        bp.compare(scenario, {"x": [1, 2.5]})
    with pytest.raises(bp.BayespplError, match="draw 1: is empty or NaN, but a draw of x must be a finite number"):
        bp.compare(scenario, {"x": [1, np.nan]})


@pytest.mark.parametrize(("observe", "lower_bound", "outlier"), [({}, 0, -0.1), ({"x": {"above": 2}}, 2, 1.9)])
def test_single_out_of_bounds_draw_disagrees(rng, observe, lower_bound, outlier):
    scenario, draws = (
        build_scalar_scenario("Exponential(lam=1)", observe=observe),
        lower_bound + rng.exponential(size=SHAPE),
    )
    assert bp.compare(scenario, {"x": draws}).verdict == "agree"
    draws[0, 5] = outlier
    assert get_outcome(bp.compare(scenario, {"x": draws})) == ("disagree", "impossible")


def test_plate_elements_by_axis_key_and_subscript(rng):
    """Given two umbrella days, P(rain) is 621/703 on each day and 0.2835 / 0.3515 on both."""
    scenario = bp.example("umbrella")
    joint_states = sample_categorical(rng, np.array([0.2835, 0.027, 0.027, 0.014]) / 0.3515)
    days = np.stack([joint_states // 2, joint_states % 2], axis=-1)
    forms = [
        {"weather": days},
        {"weather[0]": days[..., 0], "weather[1]": days[..., 1]},
        {"weather[1]": days[..., 0] + 1, "weather[2]": days[..., 1] + 1},
        pd.DataFrame({"weather.1": days[..., 0].ravel() + 1, "weather.2": days[..., 1].ravel() + 1}),
    ]
    for form in forms:
        report = bp.compare(scenario.asking(["weather"]), form)
        assert report.verdict == "agree"
        assert report.sampled["weather"]["0"]["dry"] == days[..., 0].mean()
    days[..., 1] = days[::-1, :, 1]
    assert get_outcome(bp.compare(scenario, {"weather": days})) == ("disagree", "joint")
    with pytest.raises(bp.BayespplError, match=r"weather\[1\] may be zero-based"):
        bp.compare(scenario, {"weather[1]": ["rain", "dry"]})
    with pytest.raises(bp.BayespplError, match=r"has no 'weather\[7\]'"):
        bp.compare(scenario, {"weather[7]": ["rain", "dry"]})


@pytest.fixture
def grouped_scenario():
    variables = {
        "level": {"per": "site", "dist": "Normal(mu=0, sigma=1)"},
        "y": {"per": "row", "dist": "Normal(mu=level, sigma=1)"},
    }
    return bp.Scenario.from_dict(
        {"variables": variables, "data": [{"site": "north", "y": 2}, {"site": "east", "y": -4}]}
    )


def test_plate_elements_align_by_coordinate(grouped_scenario, rng):
    level = rng.normal([-2, 1], 0.5**0.5, (*SHAPE, 2))
    data = xr.Dataset({"level": (("chain", "draw", "site"), level)}, {"site": ["east", "north"]})
    assert bp.compare(grouped_scenario, data).verdict == "agree"
    assert bp.compare(grouped_scenario, {"level": level}).verdict == "disagree"


@pytest.fixture
def dirichlet_scenario():
    variables = {"x": {"states": ["a", "b", "c"], "dirichlet": 1}}
    return bp.Scenario.from_dict({"variables": variables, "cases": [{"x": "a", "count": 5}], "ask": ["x.p"]})


def test_dirichlet_table_cells(dirichlet_scenario, rng):
    table = rng.dirichlet([6, 1, 1], SHAPE)
    report = bp.compare(dirichlet_scenario, {"x.p": table})
    assert (report.verdict, report.compared) == ("agree", ("x.p.a", "x.p.b", "x.p.c"))
    assert report.sampled["x.p"].keys() == report.posterior.to_dict()["x.p"].keys()
    assert bp.compare(dirichlet_scenario, {"x.p.a": table[..., 0], "x.p.c": table[..., 2]}).verdict == "agree"
    assert bp.compare(dirichlet_scenario, {"x.p": rng.dirichlet([5, 1, 1], SHAPE)}).verdict == "disagree"


def test_check_compares_numeric_logp(grouped_scenario, dirichlet_scenario):
    for scenario in (grouped_scenario, dirichlet_scenario):
        report = bp.check(scenario, seed=1, tolerance=0.05)
        assert report.verdict == "agree"
        assert report.run.logp_point_count > 100


def test_pymc_nuts_diverges_on_eight_schools():
    scenario = bp.example("eight_schools")
    block_report, pymc_report = (
        bp.compare(scenario, bp.sample(scenario, 2000, seed=1, sampler=sampler), tolerance=0.06)
        for sampler in ("block", "pymc")
    )
    assert block_report.within < 0.06 < pymc_report.within
    # "agree" also requires enough visits to the extreme quantiles.
    assert bp.check(scenario, seed=1, tolerance=0.06).verdict == "agree" != pymc_report.verdict
    assert pymc_report.divergences > 0
    assert f"NUTS had {pymc_report.divergences:,} divergence" in " ".join(repr(pymc_report).split())


def test_divergences_are_counted_only_for_nuts(grouped_scenario, sprinkler):
    assert bp.check(grouped_scenario, seed=1, tolerance=0.05).divergences == 0
    assert bp.check(sprinkler, seed=1, tolerance=0.05).divergences is None


def test_miscompiled_density_is_detected(grouped_scenario, monkeypatch):
    build = chains.build_model
    monkeypatch.setattr(
        chains, "build_model", lambda scenario, prior: build(scenario.set("y.dist.sigma", 1.001), prior)
    )
    assert get_outcome(bp.check(grouped_scenario, seed=1)) == ("disagree", "model")
