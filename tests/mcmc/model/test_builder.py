"""The PyMC model's log-probability against the spec's, and its compatibility with PyMC's model tools."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import bayesppl as bp
from bayesppl.mcmc.chains import Chains, NullSampler
from bayesppl.mcmc.libraries import pm, pytensor, suppress_library_warnings
from bayesppl.mcmc.model.builder import build_model
from bayesppl.mcmc.names import spec_name
from tests.mcmc.specs import SPECS, parse_scenario
from tests.reference import networks, queries

PYTHON_MODE = pytensor.compile.mode.Mode("py", None)
SPECIAL_NAMES = [
    *("chain", "draw", "self", "a/b", "x:", "a::b", "a_b__"),
    *("v_dim_0", "<b>", "50%25", "é, ü", "x~seen", "a\\"),
]


def compute_log_probability(scenario, points):
    return Chains(scenario, build_model(scenario), NullSampler(), 1).compute_log_probability(points)


def sample_prior(model, draws):
    with suppress_library_warnings():
        return pm.sample_prior_predictive(draws, model=model, random_seed=1, compile_kwargs={"mode": PYTHON_MODE}).prior


@settings(max_examples=60)
@given(st.data())
def test_log_probability_matches_enumeration(data):
    network = data.draw(networks())
    observe, do = data.draw(queries(network))
    scenario = bp.Scenario.from_dict(network.to_spec(observe=observe, do=do))
    fixed = do | {name: state for name, state in observe.items() if isinstance(state, str)}
    assignments = [
        (assignment, weight)
        for assignment, weight in network.enumerate_assignments(observe, do)
        if fixed.items() <= assignment.items()
    ]
    points = {
        name: [states.index(assignment[name]) for assignment, _ in assignments]
        for name, states in network.states.items()
    }
    assert np.exp(compute_log_probability(scenario, points)) == pytest.approx(
        [float(weight) for _, weight in assignments], rel=1e-9
    )


@settings(max_examples=8)
@given(networks(), st.data())
def test_compiled_logp_matches_enumeration(network, data):
    assignment, weight = data.draw(st.sampled_from(list(network.enumerate_assignments())))
    model = bp.to_pymc(bp.Scenario.from_dict(network.to_spec()))
    point = {name: network.states[name].index(state) for name, state in assignment.items()}
    with suppress_library_warnings():
        assert math.exp(model.compile_logp(mode=PYTHON_MODE)(point)) == pytest.approx(float(weight))


def test_wide_noisy_or_is_one_variable():
    causes = {f"c{k}": {"states": ["y", "n"], "p": {"y": 0.5}} for k in range(200)}
    effect = {"states": ["y", "n"], "noisy_or": {"causes": dict.fromkeys(causes, 0.01), "leak": 0.1}}
    scenario = bp.Scenario.from_dict({"variables": causes | {"e": effect}, "observe": {"e": "y"}})
    assert len(bp.to_pymc(scenario).basic_RVs) == 201
    actual = compute_log_probability(scenario, {name: [int(k >= 30)] for k, name in enumerate(causes)})
    assert actual == pytest.approx(200 * math.log(0.5) + math.log(1 - 0.9 * 0.99**30))


def test_incomplete_cases_marginalize_missing_values():
    a, b = np.array([0.3, 0.7]), np.array([[0.8, 0.2], [0.4, 0.6]])
    tables = stats.beta.logpdf(0.3, 4, 1) + stats.beta.logpdf(0.8, 5, 2) + stats.beta.logpdf(0.4, 2, 2)
    cases = 2 * math.log(0.3 * 0.2 + 0.7 * 0.6) + math.log(0.7)
    actual = compute_log_probability(parse_scenario(SPECS["incomplete cases"]), {"a.p": [a], "b.p": [b], "a": [1]})
    assert actual == pytest.approx(tables + cases + math.log(0.7 * 0.4))


def test_partially_observed_sequence_log_probability():
    y = np.array([0.2, 0.4, -0.3, 1.1, 2.0])
    expected = stats.invgamma.logpdf(0.7, 3, scale=2) + stats.norm.logpdf(y[0], 0, 2)
    expected += stats.norm.logpdf(y[1:], 0.8 * y[:-1], 0.7).sum()
    assert compute_log_probability(parse_scenario(SPECS["random walk"]), {"step": [0.7], "y": [y]}) == pytest.approx(
        expected
    )


def test_coupled_chains_log_probability():
    points = {"q": [0.6], "a": [[0, 0, 1]], "b": [[0, 1, 1]]}
    expected = 1 / 0.7 * (0.4 * 0.7) * (0.6 * 0.3) * (0.9 * 0.8)
    assert compute_log_probability(parse_scenario(SPECS["coupled chains"]), points) == pytest.approx(math.log(expected))


def test_plate_variables_are_vectors():
    scenario = parse_scenario(SPECS["mixture"]).with_data([{"y": row % 7} for row in range(5000)])
    assert {rv.name: rv.type.shape for rv in bp.to_pymc(scenario).basic_RVs} == {
        **{"z.p": (2,), "m": (), "s": ()},
        **{"z": (5000,), "y": (5000,)},
    }


def test_long_chain_avoids_recursion_limit():
    rows = {"a": {"a": 0.9, "b": 0.1}, "b": {"a": 0.2, "b": 0.8}}
    variables = {"v0": {"p": rows["a"]}} | {f"v{k}": {"given": f"v{k - 1}", "p": rows} for k in range(1, 1200)}
    actual = compute_log_probability(bp.Scenario.from_dict({"variables": variables}), dict.fromkeys(variables, [0]))
    assert actual == pytest.approx(1200 * math.log(0.9))


def test_model_supports_do_observe_and_graphviz():
    model = bp.to_pymc(bp.example("office").observe(None))
    assert model.coords["sweater~state"] == ("red", "other")
    assert float((sample_prior(model, 2000)["sweater"] == 0).mean()) == pytest.approx(0.45, abs=0.04)
    intervened = sample_prior(pm.do(model, {"person": np.int64(1)}), 2000)
    assert float((intervened["sweater"] == 0).mean()) == pytest.approx(0.6, abs=0.04)
    observed_logp = pm.observe(model, {"sweater": np.int64(0)}).compile_logp(mode=PYTHON_MODE)
    assert math.exp(observed_logp({"person": 0})) == pytest.approx(Fraction(3, 10))
    with suppress_library_warnings(), pytensor.config.change_flags(cxx="", mode=PYTHON_MODE):
        assert "person -> sweater" in pm.model_to_graphviz(model).source


def test_markov_chain_prior_after_model_copy():
    weather = sample_prior(bp.to_pymc(bp.example("umbrella")).copy(), 1500)["weather"].values[0]
    assert (weather[:, 0] == weather[:, 1]).mean() == pytest.approx(0.7, abs=0.04)


def test_mixed_family_prior_predictive():
    prior = sample_prior(bp.to_pymc(parse_scenario(SPECS["mixed families"])), 1000)
    assert prior["x"].values[prior["z"].values == 2].mean() == pytest.approx(3, abs=0.4)


def test_special_names_round_trip_through_arviz():
    variables = {name: {"p": {"a/b": 0.25, "<5": 0.75}} for name in SPECIAL_NAMES}
    model = bp.to_pymc(bp.Scenario.from_dict({"variables": variables}))
    assert sorted(map(spec_name, sample_prior(model, 2).data_vars)) == sorted(SPECIAL_NAMES)
