"""Estimated events, constraints, rare states, tails and faults of the exact side."""

import numpy as np
import pytest
from scipy import special, stats

import bayesppl as bp
from bayesppl.comparison import target
from bayesppl.comparison.statistics import reference_sample
from bayesppl.comparison.statistics.decision_rule import compute_log_likelihood_ratios
from bayesppl.comparison.statistics.features import find_bins
from tests.comparison import fault_models
from tests.comparison.samplers import build_independent_scenario, get_outcome, sample_categorical

SHAPE, SMALL_SHAPE = (4, 50_000), (4, 2000)
STANDARD_NORMAL = {"dist": "Normal(mu=0, sigma=1)"}


def build_scenario(variables, **spec):
    return bp.Scenario.from_dict({"variables": variables, **spec})


def format_unwrapped(report):
    return " ".join(repr(report).split())


def test_bins_match_searchsorted(rng):
    cuts, values = np.sort(rng.normal(size=31)), np.append(rng.normal(size=3000), [np.nan, np.inf, -np.inf])
    values[:31] = cuts
    assert np.array_equal(find_bins(cuts, values), np.searchsorted(cuts, values))


def test_likelihood_ratios_match_scipy():
    two_sample = stats.chi2_contingency([[30, 970], [200, 3800]], correction=False, lambda_=0).statistic
    one_sample = stats.power_divergence([30, 970], [50, 950], lambda_=0).statistic
    arguments = np.full(2, 0.05), np.zeros(2), np.full(2, 0.03), np.full(2, 1000.0), np.array([4000, np.inf])
    assert 2 * compute_log_likelihood_ratios(*arguments) == pytest.approx([two_sample, one_sample])


def test_worst_pair_matches_bivariate_normal(rng):
    model = fault_models.sample_correlated
    draws = model.sample(rng, (4, 10_000), correlation=0.5)
    report = bp.compare(model.build_scenario(), draws)
    pair, cut = report.worst_pair, special.ndtri(0.15)
    assert (report.verdict, report.causes[0].names, pair.names) == ("disagree", ("x", "y"), ("x", "y"))
    assert pair.exact[:2, :2].sum() == pytest.approx(0.25 + np.arcsin(0.6) / (2 * np.pi), abs=0.007)
    assert pair.sampled[0, 0] == ((draws["x"] <= cut) & (draws["y"] <= cut)).mean()
    assert "Compared: x, y; jointly in 1 pair, 2 factors. Not compared: no variable." in format_unwrapped(report)


def test_reference_error_enters_standard_error(rng):
    model = fault_models.sample_correlated
    report = bp.compare(model.build_scenario(), model.sample(rng, SMALL_SHAPE))
    event = next(event for event in report.events if event.is_estimated)
    variance = event.sampled * (1 - event.sampled) * (1 / event.ess + 1 / report.reference_draws)
    assert event.error == pytest.approx(variance**0.5)


def test_small_reference_sample_is_reported_and_still_rejects(rng, monkeypatch):
    monkeypatch.setattr(reference_sample, "MAX_VALUE_COUNT", 100_000)
    model = fault_models.sample_product
    report = bp.compare(model.build_scenario(), model.sample(rng, SHAPE))
    assert report.reason.startswith("Every closed-form event") and "exact draws were affordable" in report.notes[0]
    assert bp.compare(model.build_scenario(), model.sample(rng, SMALL_SHAPE, sign=-1)).verdict == "disagree"


def test_missing_derived_quantities_are_computed(rng):
    draws = fault_models.sample_ab_test.sample(rng, SMALL_SHAPE)
    report = bp.compare(bp.example("ab_test"), draws)
    assert (report.computed, report.not_compared) == (("lift", "b_wins"), ())
    assert report.sampled["b_wins"]["yes"] == (draws["b"] > draws["a"]).mean()


def test_violation_of_one_row_among_many(rng):
    """The posterior of an upper bound with a uniform prior on (0, 2), given 1,000 values up to 1, is near Pareto."""
    values = np.append(rng.random(999), 1.0)[rng.permutation(1000)]
    variables = {
        "top": {"dist": "Uniform(lower=0, upper=2)"},
        "y": {"per": "row", "dist": "Uniform(lower=0, upper=top)"},
    }
    scenario, top = (
        build_scenario(variables, data=[{"y": y} for y in values.tolist()]),
        1 + rng.pareto(999, SMALL_SHAPE),
    )
    assert bp.compare(scenario, {"top": top}).verdict == "inconclusive"
    top[1, 7] = 0.9999
    assert get_outcome(bp.compare(scenario, {"top": top})) == ("disagree", "impossible")


def test_missing_asked_element_raises(rng):
    scenario = bp.example("umbrella")
    with pytest.raises(bp.BayespplError, match=r"lack weather\[1\], .*not in the scenario: wether\[1\]"):
        bp.compare(scenario, {"weather[0]": ["rain", "dry"], "wether[1]": ["rain", "dry"]})


def test_asked_rare_state_is_shown_within_factor_of_two(rng):
    p = [0.9998, 0.0002]
    scenario, draws = build_independent_scenario(x=p, y=[0.5, 0.5]), sample_categorical(rng, p, 30_000)
    assert bp.compare(scenario, {"x": draws}).verdict == "agree"
    report = bp.compare(scenario.asking("x"), {"x": draws})
    assert report.verdict == "inconclusive" and "x=b is asked for" in report.reason
    report = bp.check(scenario.asking("x"), seed=1)
    assert report.verdict == "agree" and report.draws * p[1] > 35
    assert 0.5 < report.sampled["x"]["b"] / p[1] < 2


def test_check_samples_until_rare_bias_is_significant():
    model = fault_models.sample_rare_states

    def sample_with_bias(draws, seed):
        return model.sample(np.random.default_rng(seed), (4, draws), p=(0.5005, 0.4944, 0.005, 0.0001))

    assert bp.check(model.build_scenario(), sample_with_bias, seed=1).verdict == "disagree"


def test_outlier_under_quadrature(rng):
    model = fault_models.sample_regression
    draws = model.sample(rng, SMALL_SHAPE)
    draws["slope"][2, 5] = 1e9
    assert get_outcome(bp.compare(model.build_scenario(), draws)) == ("disagree", "tail")


def test_missed_tail_that_dominates_sd_is_reported(rng):
    variables = {
        "z": {"p": {"near": 1 - 1e-8, "far": 1e-8}},
        "x": {"given": "z", "dist": {"near": "Normal(mu=0, sigma=1)", "far": "Normal(mu=0, sigma=100000)"}},
    }
    report = bp.compare(build_scenario(variables), {"x": rng.normal(size=SHAPE)})
    assert report.notes[0].startswith("The draws miss a far tail that dominates the sd of x: it is 10.05 exactly")


def test_exact_solver_that_misses_the_mode_is_blamed(rng, monkeypatch):
    scenario = build_scenario({"x": {"dist": "Normal(mu=8, sigma=1)"}})
    wrong_posterior = bp.solve(scenario.set("x.dist.mu", 0))
    wrong_posterior.scenario = scenario
    monkeypatch.setattr(target, "compute_posterior", lambda _: wrong_posterior)
    report = bp.compare(scenario, {"x": rng.normal(8, 1, SMALL_SHAPE)})
    assert (report.verdict, [cause.kind for cause in report.causes]) == ("disagree", ["exact"])


def test_sampler_stuck_in_negligible_spike_is_blamed(rng):
    variables = {
        "z": {"p": {"wide": 1 - 1e-6, "spike": 1e-6}},
        "x": {"given": "z", "dist": {"wide": "Normal(mu=0, sigma=1)", "spike": "Normal(mu=9, sigma=0.000000001)"}},
    }
    draws = {"z": np.full(SMALL_SHAPE, "spike"), "x": rng.normal(9, 1e-9, SMALL_SHAPE)}
    assert get_outcome(bp.compare(build_scenario(variables), draws)) == ("disagree", "frozen")


def test_undefined_draws_are_compared_with_their_probability(rng):
    variables = {
        "s": {"dist": "Normal(mu=1, sigma=1)"},
        "y": {"dist": "Normal(mu=0, sigma=s)"},
        "coin": {"states": ["a", "b"], "p": {"a": "s"}},
    }
    s = rng.normal(1, 1, SHAPE)
    y = np.where(s > 0, s * rng.normal(size=SHAPE), np.nan)
    draws = {"s": s, "y": y, "coin": np.where((s > 0) & (s < 1), rng.random(SHAPE) > s, np.nan)}
    report = bp.compare(build_scenario(variables), draws)
    assert report.verdict == "agree"
    assert report.sampled["y"]["sd"] == pytest.approx(np.nanstd(y))
    assert report.sampled["coin"]["b"] == pytest.approx(np.nanmean(draws["coin"]))
    assert bp.compare(build_scenario(variables), draws | {"y": np.nan_to_num(y)}).verdict == "disagree"
