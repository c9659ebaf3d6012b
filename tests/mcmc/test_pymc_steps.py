"""PyMC's step methods: alone, and alternating with BlockGibbs when marginalization exceeds `max_cells`."""

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.mcmc.chains import start_chains
from tests.mcmc.specs import parse_scenario


def test_default_steps_match_posterior_and_resume():
    chains = start_chains(bp.example("office"), "pymc", chains=2, seed=1)
    person = np.concatenate([chains.draw_samples(1500)["person"] for _ in range(2)], axis=1)
    assert chains.description == "PyMC's BinaryGibbsMetropolis"
    assert (person == 0).mean() == pytest.approx(2 / 3, abs=0.03)
    assert chains.last_divergence_mask is None
    assert not np.array_equal(person[0], person[1])
    assert not np.array_equal(person[:, :1500], person[:, 1500:])


def test_pymc_nuts_diverges_on_centered_eight_schools():
    chains = start_chains(bp.example("eight_schools"), "pymc", chains=1, seed=1)
    tau = chains.draw_samples(1000)["tau"]
    assert chains.description == "PyMC's NUTS"
    assert chains.divergence_count > 0
    assert (tau < 0.2).mean() < 0.01, "the exact probability is 0.04"


def test_infeasible_initial_point_raises():
    scenario = parse_scenario("""
variables: {a: {p: {x: 0.9, y: 0.1}}, b: {given: a, is: {x: u, y: v}}}
observe: {b: v}
""")
    with pytest.raises(bp.BayespplError, match="use the default sampler"):
        start_chains(scenario, "pymc")


def test_metropolis_proposal_outside_support_is_rejected():
    scenario = parse_scenario("""
variables: {k: {dist: "Binomial(n=2, p=0.5)"}, b: {given: k, states: [x, y], p: {0: {x: 0.1}, else: {x: 0.7}}}}
observe: {b: x}
""")
    draws = start_chains(scenario, "pymc", chains=1, seed=1).draw_samples(8000)["k"]
    assert (draws == 0).mean() == pytest.approx(0.025 / 0.55, abs=0.02)


def test_small_max_cells_alternates_gibbs_with_nuts():
    scenario = parse_scenario("""
variables:
  r: {dist: "Beta(alpha=1, beta=1)"}
  a: {states: [y, n], p: {y: r}}
  b: {given: a, p: {y: {y: 0.9, n: 0.1}, n: {y: 0.2, n: 0.8}}}
  c: {given: b, p: {y: {y: 0.9, n: 0.1}, n: {y: 0.1, n: 0.9}}}
observe: {c: y}
""")
    chains = start_chains(scenario, chains=1, seed=1, max_cells=2)
    assert "BlockGibbs" in chains.description
    # P(c=y | a) is 0.82 or 0.26, so the density of r is proportional to 0.26 + 0.56 r.
    assert chains.draw_samples(3000)["r"].mean() == pytest.approx((0.13 + 0.56 / 3) / 0.54, abs=0.03)


def test_nuts_statistics_when_another_step_method_follows():
    variables = {"rate": {"dist": "Gamma(alpha=2, beta=1)"}, "count": {"dist": "Poisson(mu=rate)"}}
    scenario = bp.Scenario.from_dict({"variables": variables, "observe": {"count": {"above": 1}}})
    draws = bp.sample(scenario, draws=5, chains=1, seed=1, sampler="pymc")
    assert draws.sample_stats["energy"].shape == draws.posterior["count"].shape == (1, 5)
