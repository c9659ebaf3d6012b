"""Target evidence follows Jeffrey's rule."""

from fractions import Fraction

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import bayesppl as bp
from bayesppl.preprocess.pipeline import preprocess_scenario
from tests.exact.builders import build_coin_flips
from tests.reference import networks, queries


@settings(max_examples=50)
@given(networks(min_states=2), st.data())
def test_jeffreys_rule(network, data):
    observe, do = data.draw(queries(network))
    name = data.draw(st.sampled_from(list(network.states)))
    observe.pop(name, None)
    assume(name not in do and network.compute_evidence_probability(observe, do))
    support = [state for state, probability in network.compute_marginal(name, observe, do).items() if probability]
    counts = {state: data.draw(st.integers(state == support[0], 3)) for state in support}
    target = {state: Fraction(count, sum(counts.values())) for state, count in counts.items()}
    target_evidence = {name: {"target": {state: str(target.get(state, 0)) for state in network.states[name]}}}
    scenario = bp.Scenario.from_dict(network.to_spec(observe=observe | target_evidence, do=do))
    exact, approximate = bp.solve(scenario, fractions=True), bp.Updater(scenario).update()
    assert exact.evidence_probability == network.compute_evidence_probability(observe, do)
    assert approximate.evidence_probability == pytest.approx(network.compute_evidence_probability(observe, do))
    for other, states in network.states.items():
        conditionals = {state: network.compute_marginal(other, observe | {name: state}, do) for state in target}
        expected = {
            other_state: sum(weight * conditionals[state][other_state] for state, weight in target.items())
            for other_state in states
        }
        assert exact[other] == expected
        assert approximate[other] == pytest.approx(expected)


def test_target_holds_after_update():
    updater = bp.Updater(build_coin_flips(1, biased=0.9).observe({"coin": {"target": {"fair": 0.3}}}))
    assert updater.update({"flip0": "tails"})["coin"]["fair"] == pytest.approx(0.3)
    assert updater.update({"coin": None})["coin"]["fair"] == pytest.approx(0.5)


def test_target_on_underflowed_state():
    scenario = build_coin_flips(1, biased=0.1).observe({"flip0": {"repeated": {"heads": 5000}}})
    posterior = bp.solve(scenario.observe({"coin": {"target": {"fair": 0.25}}}))
    assert posterior["coin"]["fair"] == pytest.approx(0.25, abs=1e-10)
    assert posterior.log_evidence == pytest.approx(bp.solve(scenario).log_evidence)


@pytest.mark.parametrize("fractions", [False, True])
def test_target_on_impossible_state(fractions):
    scenario = build_coin_flips(1, fair=1.0).observe({"flip0": "tails", "coin": {"target": {"fair": 0.25}}})
    with pytest.raises(bp.ImpossibleEvidenceError, match="flip0=tails, coin=fair.*can give fair only 0"):
        bp.solve(scenario, fractions)


def test_target_with_continuous_parent():
    variables = {
        "bias": {"dist": "Beta(alpha=1, beta=1)"},
        "flip": {"states": ["heads", "tails"], "p": {"heads": "bias"}},
    }
    scenario = bp.Scenario.from_dict({"variables": variables, "observe": {"flip": {"target": {"heads": 0.8}}}})
    assert bp.solve(scenario)["bias"].mean == pytest.approx(0.8 * 2 / 3 + 0.2 / 3)


def test_preprocess_returns_plain_scenario_unchanged():
    scenario = bp.example("office")
    assert preprocess_scenario(scenario) is scenario
