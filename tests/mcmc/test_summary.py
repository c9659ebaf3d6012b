"""Summary statistics of draws, against ArviZ."""

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.mcmc.libraries import import_arviz, suppress_library_warnings
from tests.mcmc.specs import parse_scenario


@pytest.mark.parametrize(("draw_count", "autocorrelation"), [(501, 0.95), (200, -0.6), (9, 0.0)])
def test_statistics_match_arviz(draw_count, autocorrelation):
    noise = np.random.default_rng(1).standard_normal((draw_count, 3))
    x = np.array([sum(autocorrelation ** (t - k) * noise[k] for k in range(t + 1)) for t in range(draw_count)]).T
    scenario = parse_scenario('variables: {x: {dist: "Normal()"}, s: {p: {low: 0.5, high: 0.5}}}')
    summary, is_high = bp.summarize(scenario, {"x": np.exp(x), "s": (x > 0).astype(int)}), (x > 0).astype(float)
    with suppress_library_warnings():
        az = import_arviz()
        expected = [np.asarray(statistic(np.exp(x))).item() for statistic in (az.ess, az.rhat, az.mcse)]
        assert list(summary.loc["x", ["ess_bulk", "r_hat", "mcse_mean"]]) == pytest.approx(expected, rel=1e-6)
        assert list(summary.loc["s=high", ["mean", "ess_bulk"]]) == pytest.approx(
            [is_high.mean(), float(az.ess(is_high))]
        )


@pytest.mark.parametrize("settings", [{}, {"stats.ci_kind": "hdi", "stats.ci_prob": 0.94}, {"stats.ci_prob": 0.5}])
def test_columns_follow_arviz_settings(settings):
    x = np.exp(np.random.default_rng(1).standard_normal((3, 301)).cumsum(axis=1) / 10)
    az = import_arviz()
    with az.rc_context(settings), suppress_library_warnings():
        actual = bp.summarize(parse_scenario('variables: {x: {dist: "Normal()"}}'), {"x": x})
        expected = az.summary(az.from_dict({"posterior": {"x": x}}), round_to="none")
    assert list(actual.columns) == list(expected.columns)
    assert actual.values == pytest.approx(expected.values)


def test_undefined_draws_are_counted_and_excluded():
    scenario = parse_scenario('variables: {x: {dist: "Normal()"}, s: {p: {low: 0.5, high: 0.5}}}')
    values = np.tile([0, 1, 1, np.nan], (2, 25))
    summary = bp.summarize(scenario, {"x": values, "s": values})
    assert summary.loc[["x", "s=high"], ["mean", "undefined"]].values == pytest.approx(np.tile([2 / 3, 0.25], (2, 1)))


def test_constant_chain_has_nan_ess():
    summary = bp.summarize(bp.example("office"), {"person": np.zeros((2, 100), dtype=int)})
    assert list(summary["mean"]) == [1, 0]
    assert summary["ess_bulk"].isna().all()
