"""Event counts against NumPy, effective sample sizes against ArviZ, and error rates on simulated chains."""

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.comparison import sequential_test
from bayesppl.comparison.draws.layout import Draws
from bayesppl.comparison.sequential_test import SequentialTest
from bayesppl.comparison.statistics.batch_means import FrequencyEstimates
from bayesppl.comparison.statistics.decision_rule import compute_equivalence_bounds, run_event_tests
from bayesppl.mcmc.libraries import import_arviz
from tests.comparison import error_rates
from tests.comparison.known_chains import ChainSimulator, VariableSpec
from tests.comparison.samplers import build_independent_scenario, sample_categorical, sample_sticky_chains


def test_batch_counts_with_uneven_chunks_and_merges(rng, monkeypatch):
    monkeypatch.setattr(sequential_test, "MAX_BLOCK_BYTES", 5000)
    marginals = {"x": [0.3, 0.7], "y": [0.2, 0.3, 0.1, 0.1, 0.3]}
    test = SequentialTest(error_rates.build_full_target(build_independent_scenario(**marginals)), 0.01, 3, 4000)
    x, y = (sample_categorical(rng, p, 40_003, 3) for p in marginals.values())
    for chunk in np.split(np.arange(40_003), [1, 8, 1000, 1001, 17_777]):
        test.add_draws(Draws.from_chains({"x": x[:, chunk], "y": y[:, chunk]}), starts_new_chains=False)
    indicators = [x == 0, x == 1, *(y == state for state in range(5)), *(5 * x + y == cell for cell in range(10))]
    batch_starts = np.arange(0, 40_003, test.batch_means.batch_size)
    assert 90 <= len(batch_starts) <= 190
    for event_index, indicator in enumerate(indicators):
        expected = np.add.reduceat(indicator * 1, batch_starts, axis=1)
        assert np.array_equal(test.batch_means.get_batch_counts(event_index), expected)
    frequency = test.run_interim_analysis().estimates.frequency
    assert frequency == pytest.approx([indicator.mean() for indicator in indicators])


@pytest.mark.parametrize("stay_probability", [0, 0.9, 0.99, 0.999, 0.9999])
@pytest.mark.parametrize("chain_count", [1, 4])
def test_batch_means_ess_matches_arviz(rng, stay_probability, chain_count):
    x = sample_sticky_chains(rng, [0.4, 0.6], stay_probability, 40_000, chain_count)
    target = error_rates.build_full_target(build_independent_scenario(x=[0.4, 0.6]))
    test = SequentialTest(target, 0.01, chain_count, x.size)
    test.add_draws(Draws.from_chains({"x": x}), starts_new_chains=True)
    means = x.reshape(chain_count, 400 // chain_count, -1).mean(axis=2)
    expected_batches = min(float(import_arviz().ess(means, method="mean")), 400)
    expected_draws = min(x.size, x.var() * expected_batches / means.var(ddof=1))
    estimates = test.batch_means.compute_estimates()
    assert estimates.effective_batches[1] == pytest.approx(expected_batches, rel=1e-6)
    assert estimates.effective_draws[1] == pytest.approx(expected_draws, rel=1e-6)


def test_report_ess_and_rhat_match_arviz(rng):
    x, arviz = sample_sticky_chains(rng, [0.4, 0.6], 0.9, 3000), import_arviz()
    diagnostics = bp.compare(build_independent_scenario(x=[0.4, 0.6]), {"x": x}).mixing["x"]
    assert diagnostics == pytest.approx((float(arviz.ess(x * 1.0)), float(arviz.rhat(x * 1.0)), 12_000))


def test_equivalence_bound_solves_defining_equation(rng):
    exact, difference, variance_scale = rng.random(500) ** 3, rng.random(500) * 0.1, 10 ** rng.uniform(-6, -1, 500)
    bounds = compute_equivalence_bounds(exact, difference, variance_scale)
    least_favorable = np.minimum(0.5, np.minimum(exact, 1 - exact) + bounds)
    assert difference + np.sqrt(variance_scale * least_favorable * (1 - least_favorable)) == pytest.approx(bounds)


def test_exact_error_offsets_difference_and_widens_bound():
    estimates = FrequencyEstimates(10**7, np.array([0.503]), np.array([1e7]), np.array([400.0]))
    without_error, with_error = (
        run_event_tests(np.array([0.5]), exact_error, np.array([1]), estimates, 1, 1) for exact_error in (0, 0.003)
    )
    assert without_error.is_significant[0] and not with_error.is_significant[0]
    assert with_error.equivalence_bounds[0] == pytest.approx(without_error.equivalence_bounds[0] + 0.003)


@pytest.mark.parametrize(
    ("stay_probability", "antithetic_probability", "expected_repeat_rate"),
    [(0, 0, 0.38), (0.9, 0, 0.938), (0, 1, 6 / 35)],
)
def test_simulator_marginal_and_repeat_rate(rng, stay_probability, antithetic_probability, expected_repeat_rate):
    variable = VariableSpec(np.array([[0.2, 0.3, 0.5]]), -1, stay_probability, antithetic_probability)
    simulator = ChainSimulator([variable])
    x = simulator.draw_samples(simulator.initialize_states(4), 200_000, rng)["v0"]
    assert np.bincount(x.ravel()) / x.size == pytest.approx([0.2, 0.3, 0.5], abs=0.01)
    assert (x[:, 1:] == x[:, :-1]).mean() == pytest.approx(expected_repeat_rate, abs=0.003)


@pytest.mark.parametrize("family", error_rates.FAMILIES)
def test_error_rates_in_small_study(family):
    unbiased = error_rates.run_study(error_rates.run_unbiased_trials, family, 120, seed=5)
    biased_count = 10 if family in error_rates.NUMERIC_VARIABLES else 60
    biased = error_rates.run_study(error_rates.run_biased_trials, family, biased_count, seed=5)
    assert (unbiased["runs"], unbiased["false_positive"], biased["runs"], biased["agree"]) == (120, 0, biased_count, 0)
    assert unbiased["analyses"] >= 480
    if family in ("independent", "antithetic", "rare"):
        assert (unbiased["stuck"], biased["disagree"]) == (0, 60)
