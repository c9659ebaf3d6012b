"""Chains on new data, from a log density that has the data as inputs."""

import pytest
from scipy import stats

import bayesppl as bp
from bayesppl.mcmc.chain_factory import ChainFactory
from bayesppl.mcmc.logdensity.density import MarginalDensity

NORMAL_SPEC = {
    "data": [{"y": 0.0}, {"y": 1.0}, {"y": None}],
    "variables": {
        "mu": {"dist": "Normal(mu=0, sigma=1)"},
        "y": {"per": "row", "dist": "Normal(mu=mu, sigma=1)"},
        "shifted": {"per": "row", "dist": "Normal(mu=y, sigma=0.1)"},
    },
}
COIN_SPEC = {
    "variables": {"bias": {"dist": "Beta(alpha=2, beta=2)"}, "flip": {"p": {"heads": "bias", "tails": "1 - bias"}}},
    "observe": {"flip": {"repeated": {"heads": 10}}},
}
COUNT_SPEC = {
    "variables": {"rate": {"dist": "Gamma(alpha=2, beta=1)"}, "count": {"dist": "Poisson(mu=rate)"}},
    "observe": {"count": 0},
}


@pytest.mark.parametrize(
    ("spec", "evidence", "name", "expected"),
    [
        (NORMAL_SPEC, {"y[0]": 5, "y[1]": 4}, "mu", stats.norm(3, 3**-0.5)),
        (NORMAL_SPEC, {"y[0]": 5, "y[1]": 4}, "shifted", stats.norm(5, 0.1)),
        (COIN_SPEC, {"flip": {"repeated": {"heads": 3, "tails": 7}}}, "bias", stats.beta(5, 9)),
        (COUNT_SPEC, {"count": 6}, "rate", stats.gamma(8, scale=0.5)),
    ],
)
def test_new_data_need_no_new_trace(spec, evidence, name, expected, monkeypatch):
    template = bp.Scenario.from_dict(spec)
    factory = ChainFactory(template, "block", 2, None)
    monkeypatch.delattr(MarginalDensity, "_trace_model")
    draws = factory.start_chains(template.observe(evidence), 1).draw_samples(2000)[name].reshape(4000, -1)[:, 0]
    assert stats.kstest(draws, expected.cdf).statistic < 0.06


def test_evidence_on_a_derived_variable_builds_a_new_model():
    variables = {"x": {"dist": "Normal(mu=0, sigma=1)"}, "positive": {"is": "x > 0"}}
    template = bp.Scenario.from_dict({"variables": variables, "observe": {"positive": "yes"}})
    chains = ChainFactory(template, "block", 2, None).start_chains(template.observe({"positive": "no"}), 1)
    assert (chains.draw_samples(50)["x"] <= 0).all()
