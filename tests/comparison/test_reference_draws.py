"""Both sets of draws come from known distributions, generated here without bayesppl."""

import numpy as np
import pytest
from scipy import signal

import bayesppl as bp

PAIR = bp.Scenario.from_dict(
    {
        "variables": {
            "x": {"dist": "Normal(mu=0, sigma=1)"},
            "y": {"dist": "Normal(mu=0.6 * x, sigma=0.8)"},
            "positive": {"is": "x > 0"},
        }
    }
)


def draw_pair(seed, length=100_000, correlation=0.6, shift=0.0, autocorrelation=0.0):
    noise = np.random.default_rng(seed).normal(size=(2, 4, length + 2000))
    x, z = signal.lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], noise)[..., 2000:]
    return {"x": x + shift, "y": correlation * x + np.sqrt(1 - correlation**2) * z}


def test_matching_draws_agree():
    report = bp.compare(PAIR, draw_pair(1), reference=draw_pair(2))
    assert (report.verdict, report.reference_draws) == ("agree", 400_000)
    assert report.compared == ("x", "y", "positive")
    assert "reference" in repr(report) and "exact" not in repr(report)


@pytest.mark.parametrize("fault", [{"shift": 0.05}, {"correlation": 0.5}])
def test_biased_draws_disagree(fault):
    assert bp.compare(PAIR, draw_pair(1, **fault), reference=draw_pair(2)).verdict == "disagree"


def test_extreme_outlier_disagrees():
    draws = draw_pair(1)
    draws["y"][0, 5] = 1e12
    assert bp.compare(PAIR, draws, reference=draw_pair(2)).verdict == "disagree"


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("reference", [{"length": 300}, {"length": 20_000, "autocorrelation": 0.998}])
def test_imprecise_reference_is_inconclusive(seed, reference):
    report = bp.compare(PAIR, draw_pair(seed, 20_000), reference=draw_pair(100 + seed, **reference))
    assert report.verdict == "inconclusive"


def test_heavy_tails_agree():
    scenario = bp.Scenario.from_dict({"variables": {"x": {"dist": "Cauchy(alpha=0, beta=1)"}}})
    first, second = np.random.default_rng(0).standard_cauchy((2, 4, 100_000))
    assert bp.compare(scenario, {"x": first}, reference={"x": second}).verdict == "agree"


def test_only_shared_variables_are_compared():
    report = bp.compare(PAIR, draw_pair(1, 1000), reference={"y": draw_pair(2, 1000)["y"]})
    assert (report.compared, list(report.to_dict()["posterior"])) == (("y",), ["y"])


def test_reference_outside_support_raises():
    scenario = bp.Scenario.from_dict({"variables": {"x": {"dist": "HalfNormal(sigma=1)"}}})
    values = draw_pair(1, 1000)["x"]
    with pytest.raises(bp.BayespplError, match="reference: cannot be draws of this scenario"):
        bp.compare(scenario, {"x": abs(values)}, reference={"x": values})


def test_reference_option(cli, tmp_path):
    path = tmp_path / "trusted.npz"
    np.savez(path, person=np.where(np.random.default_rng(0).random((4, 100_000)) < 2 / 3, 0, 1))
    assert cli("check", "office", "--reference", path, "--seed", 1, "--html", tmp_path / "report.html").status == 0
    assert cli("check", "office", "--reference", path, "--seed", 1, "--set", "person.counts.Alex=2").status == 1
