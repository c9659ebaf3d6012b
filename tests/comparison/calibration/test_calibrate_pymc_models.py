"""Calibration of hand-written PyMC models."""

import numpy as np
import pytest
from scipy import stats

import bayesppl as bp
from bayesppl.mcmc import chain_factory, chains
from bayesppl.mcmc.libraries import pm


def build_mixture():
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 1)
        pm.NormalMixture("y", w=[0.5, 0.5], mu=mu + np.array([-0.1, 0.1]), sigma=0.5, observed=np.zeros(3))
    return model


def test_original_model_is_sampled_on_the_simulated_data(monkeypatch):
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 1)
        y = pm.Normal("y", mu, 1, observed=pm.Data("values", np.zeros((2, 2))))
        pm.Deterministic("residual", y[0, 1] - mu)
    for module in (chain_factory, chains):
        monkeypatch.delattr(module, "build_model")
    scenario = bp.from_pymc(model)
    simulated = scenario.observe({"y": [[1, 2], [3, 4]]})
    draws = chain_factory.ChainFactory(scenario, "block", 2, None).start_chains(simulated, 1).draw_samples(1000)
    assert stats.kstest(draws["mu"].ravel(), stats.norm(2, 5**-0.5).cdf).statistic < 0.06
    np.testing.assert_allclose(draws["residual"], 2 - draws["mu"])
    assert not scenario.source_model.rvs_to_values[scenario.source_model["y"]].eval().any()


def test_mixture_indicator_is_summed_out():
    report = bp.calibrate_sampler(build_mixture(), seed=1, replicates=2, chains=1)
    assert (set(report.quantities), report.not_compared) == ({"mu", "log likelihood", "log prior"}, ())

    def draw_prior(scenario, draws, seed):
        return {"mu": np.random.default_rng(seed).standard_normal((1, draws))}

    assert "log likelihood are too low" in bp.calibrate_sampler(build_mixture(), draw_prior, seed=1).reason


def test_refuses_a_potential_and_censoring():
    with build_mixture() as model:
        pm.Potential("penalty", -(model["mu"] ** 4))
    with pytest.raises(bp.BayespplError, match="penalty can be evaluated only"):
        bp.calibrate_sampler(model)
    with build_mixture() as model:
        pm.Censored("z", pm.Normal.dist(model["mu"]), lower=None, upper=1, observed=[0.0, 0.5])
    with pytest.raises(bp.BayespplError, match="censors or constrains z"):
        bp.calibrate_sampler(model)
