"""`calibrate_sampler` and `bayesppl calibrate`."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.comparison.calibration.ranks import compute_ranks
from tests.comparison.calibration.known_samplers import (
    DIAGNOSIS,
    NORMAL_MEAN,
    DiagnosisSampler,
    NormalMeanSampler,
    simulate_analyses,
)

STANDARD_NORMAL = {"dist": "Normal(mu=0, sigma=1)"}


@pytest.mark.parametrize(("scenario", "sampler"), [(NORMAL_MEAN, NormalMeanSampler()), (DIAGNOSIS, DiagnosisSampler())])
def test_correct_sampler_agrees(scenario, sampler):
    report = bp.calibrate_sampler(scenario, sampler, seed=1)
    assert report.verdict == "agree"
    assert report.within <= report.tolerance
    assert "within ±0.1 of its nominal" in report.reason
    assert all(sum(quantity.histogram) == report.replicates for quantity in report.quantities.values())


@pytest.mark.parametrize(
    ("scenario", "sampler", "expected"),
    [
        (NORMAL_MEAN, NormalMeanSampler(bias=0.3), "mu are too high"),
        (NORMAL_MEAN, NormalMeanSampler(bias=-0.3), "mu are too low"),
        (NORMAL_MEAN, NormalMeanSampler(variance_ratio=0.5), "mu are too narrow"),
        (NORMAL_MEAN, NormalMeanSampler(variance_ratio=0), "log likelihood are too high"),
        (NORMAL_MEAN, NormalMeanSampler(ignores_data=True), "log likelihood are too low"),
        (DIAGNOSIS, DiagnosisSampler(ignores_data=True), "log likelihood are too low"),
    ],
)
def test_faulty_sampler_disagrees(scenario, sampler, expected):
    report = bp.calibrate_sampler(scenario, sampler, seed=1)
    assert report.verdict == "disagree"
    assert expected in report.reason


def test_log_prior_detects_lost_dependence():
    scenario = bp.Scenario.from_dict({"variables": {"a": STANDARD_NORMAL, "b": {"dist": "Normal(mu=a, sigma=0.75)"}}})

    def draw_marginals(scenario, draws, seed):
        a, b = np.random.default_rng(seed).standard_normal((2, 1, draws))
        return {"a": a, "b": 1.25 * b}

    report = bp.calibrate_sampler(scenario, draw_marginals, seed=1)
    assert [key for key, quantity in report.quantities.items() if quantity.disagrees] == ["log prior"]


def test_autocorrelation_lengthens_the_chains_and_raises_no_alarm():
    sampler = NormalMeanSampler(autocorrelation=0.98)
    report = bp.calibrate_sampler(NORMAL_MEAN, sampler, seed=1, draws=20, replicates=150)
    assert (report.verdict, report.draws) == ("inconclusive", 20 * 64)


def test_chains_that_never_mix_are_inconclusive():
    report = bp.calibrate_sampler(NORMAL_MEAN, NormalMeanSampler(autocorrelation=0.9999), seed=1, draws=10)
    assert report.verdict == "inconclusive"
    assert "effective sample size" in report.reason


def test_ranks_of_tied_values_are_uniform():
    rng = np.random.default_rng(1)
    ranks = compute_ranks(rng.binomial(1, 0.1, (20_000, 4)).astype(float), rng)
    np.testing.assert_allclose(np.histogram(ranks, 10, (0, 1))[0], 2000, rtol=0.08)


def test_error_rates_of_the_rule():
    rng = np.random.default_rng(1)
    assert sum(any(item.disagrees.any() for item in simulate_analyses(0.0, rng)) for _ in range(100)) <= 1
    assert sum(any(item.bounds.max() <= 0.1 for item in simulate_analyses(0.1, rng)) for _ in range(100)) <= 1


def test_limits_give_inconclusive():
    report = bp.calibrate_sampler(NORMAL_MEAN, NormalMeanSampler(), seed=1, max_seconds=1e-9)
    assert (report.verdict, report.replicates) == ("inconclusive", 1)
    assert "time ran out" in report.reason


def test_derived_values_are_computed_and_omitted_ones_are_listed():
    spec = NORMAL_MEAN.to_dict()
    spec["variables"] |= {"square": {"is": "mu ** 2"}, "next": {"dist": "Normal(mu=mu, sigma=1)"}}
    scenario = bp.Scenario.from_dict(spec)
    report = bp.calibrate_sampler(scenario, NormalMeanSampler(), seed=1, replicates=2)
    assert ("square" in report.quantities, report.not_compared) == (True, ("next",))
    with pytest.raises(bp.BayespplError, match="lack next"):
        bp.calibrate_sampler(scenario.asking("next"), NormalMeanSampler())
    with pytest.raises(bp.BayespplError, match="lack mu, which the log likelihood reads"):
        bp.calibrate_sampler(scenario, lambda scenario, draws, seed: {"next": np.ones((1, draws))})


def test_executor_has_no_effect_on_the_result():
    options = {"seed": 1, "replicates": 6, "chains": 2, "draws": 20}
    with ThreadPoolExecutor(2) as executor:
        report = bp.calibrate_sampler(NORMAL_MEAN, executor=executor, **options)
    assert report.to_dict() == bp.calibrate_sampler(NORMAL_MEAN, **options).to_dict()


def test_dask_executor():
    distributed = pytest.importorskip("distributed")
    options = {"sampler": NormalMeanSampler(), "seed": 1, "replicates": 20}
    with distributed.Client(processes=False, n_workers=1, dashboard_address=None) as client:
        report = bp.calibrate_sampler(NORMAL_MEAN, executor=client.get_executor(), **options)
    assert report.to_dict() == bp.calibrate_sampler(NORMAL_MEAN, **options).to_dict()


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"variables": {"x": {"dist": "Flat()"}}}, "x is improper"),
        (
            {"variables": {"x": {"states": ["a", "b"]}}, "factors": [{"scope": "x", "weights": {"a": 1, "b": 2}}]},
            "factors",
        ),
        ({"variables": {"x": {"p": {"a": 0.5, "b": 0.5}}}, "observe": {"x": {"target": {"a": 1, "b": 0}}}}, "target"),
        ({"variables": {"x": STANDARD_NORMAL}, "observe": {"x": 1}}, "nothing to calibrate"),
        (NORMAL_MEAN.to_dict() | {"data": [{"y": 1, "n": 2}], "row_counts": "n"}, "row_counts"),
        (
            {"variables": {"x": STANDARD_NORMAL, "y": {"dist": "Poisson(mu=x - 50)"}}, "observe": {"y": 1}},
            "y is undefined",
        ),
    ],
)
def test_refuses_what_cannot_be_simulated(spec, expected):
    scenario = bp.Scenario.from_dict(spec)
    with pytest.raises(bp.BayespplError, match=expected):
        bp.calibrate_sampler(scenario, NormalMeanSampler())


@pytest.mark.parametrize(
    "options",
    [{"replicates": 0}, {"draws": 3}, {"tolerance": 0}, {"sampler": "nuts"}, {"executor": 2}, {"index_base": 0}],
)
def test_invalid_argument(options):
    with pytest.raises(bp.BayespplError, match=next(iter(options))):
        bp.calibrate_sampler(NORMAL_MEAN, **options)


def test_command(cli, tmp_path):
    result = cli("calibrate", "office", "--seed", "1", "--tolerance", "0.4", "--plot", str(tmp_path / "ranks.png"))
    assert result.status == 0
    assert "Verdict: agree" in result.out
    assert (tmp_path / "ranks.png").stat().st_size
    result = cli("calibrate", "office", "--seed", "1", "--replicates", "3", "--json")
    assert (result.status, json.loads(result.out)["replicates"]) == (3, 3)
