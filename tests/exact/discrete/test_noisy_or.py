from fractions import Fraction
from itertools import product
from math import log, prod

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import bayesppl as bp
from bayesppl.exact.discrete import factors, marginal_map
from tests.exact.builders import build_diagnosis_network
from tests.reference import ReferenceNetwork, queries

PROBABILITIES = st.sampled_from([Fraction(1, 2), Fraction(0), Fraction(1), Fraction(1, 10), Fraction(4, 5)])


def build_tabular_reference(priors, symptoms, leak):
    parents = {f"d{k}": [] for k in range(len(priors))}
    rows = {f"d{k}": {(): {"yes": prior, "no": 1 - prior}} for k, prior in enumerate(priors)}
    for k, strengths in enumerate(symptoms):
        parents[f"f{k}"], rows[f"f{k}"] = [f"d{disease}" for disease in strengths], {}
        for states in product(["yes", "no"], repeat=len(strengths)):
            absent = (1 - leak) * prod(
                1 - strength for strength, state in zip(strengths.values(), states, strict=True) if state == "yes"
            )
            rows[f"f{k}"][states] = {"yes": 1 - absent, "no": absent}
    return ReferenceNetwork({name: ["yes", "no"] for name in parents}, parents, rows)


@pytest.mark.parametrize("max_tabulated_causes", [0, factors.MAX_TABULATED_CAUSES])
@settings(max_examples=40)
@given(
    st.lists(st.dictionaries(st.integers(0, 2), PROBABILITIES, min_size=1), min_size=1, max_size=2),
    PROBABILITIES,
    st.data(),
)
def test_noisy_or_matches_tabular_cpd(max_tabulated_causes, symptoms, leak, data):
    priors = [Fraction(1, 10), Fraction(1, 2), Fraction(2, 3)]
    network = build_tabular_reference(priors, symptoms, leak)
    observe, do = data.draw(queries(network))
    assume(network.compute_evidence_probability(observe, do))
    scenario = build_diagnosis_network(priors, symptoms, str(leak)).observe(observe).do(do)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(factors, "MAX_TABULATED_CAUSES", max_tabulated_causes)
        exact, floats = bp.solve(scenario, fractions=True), bp.solve(scenario)
        assert exact.evidence_probability == network.compute_evidence_probability(observe, do)
        assert floats.log_evidence == pytest.approx(log(exact.evidence_probability))
        for name in network.states:
            assert exact[name] == network.compute_marginal(name, observe, do)
            assert floats[name] == pytest.approx(exact[name])
        best = max(network.compute_joint(scenario.query_keys, observe, do).values())
        assert exact.most_probable().probability == best
        assert floats.most_probable().probability == pytest.approx(best)


def test_marginals_with_200_causes(backend):
    priors, strengths = np.linspace(0.001, 0.02, 200).round(6), np.linspace(0.9, 0.1, 200).round(6)
    scenario = build_diagnosis_network(priors, [dict(enumerate(strengths))])
    absent = 0.99 * np.prod(1 - priors * strengths)
    absent_given = absent * (1 - strengths) / (1 - priors * strengths)
    posterior = bp.solve(scenario.observe({"f0": "yes"}))
    assert posterior.evidence_probability == pytest.approx(1 - absent)
    assert [posterior[f"d{k}"]["yes"] for k in range(200)] == pytest.approx(priors * (1 - absent_given) / (1 - absent))
    repeated_probability = 1 - 2 * absent + 0.99**2 * np.prod(1 - priors + priors * (1 - strengths) ** 2)
    assert bp.solve(scenario.observe({"f0": {"repeated": {"yes": 2}}})).evidence_probability == pytest.approx(
        repeated_probability
    )
    assert set(bp.solve(scenario.observe({"f0": "no"})).most_probable().values()) == {"no"}


def test_map_with_200_causes():
    """A second active cause costs a factor of at least 50 and gains at most 10, so the MAP has exactly one."""
    priors, strengths = np.linspace(0.001, 0.019, 200).round(6), np.linspace(0.9, 0.1, 200).round(6)
    posterior = bp.solve(build_diagnosis_network(priors, [dict(enumerate(strengths))], leak="0").observe({"f0": "yes"}))
    single_cause_probabilities = np.prod(1 - priors) * priors / (1 - priors) * strengths
    best = posterior.most_probable()
    assert [name for name, state in best.items() if state == "yes"] == [f"d{single_cause_probabilities.argmax()}"]
    assert best.probability == pytest.approx(single_cause_probabilities.max() / posterior.evidence_probability)


def test_exhausted_map_search_raises(monkeypatch):
    monkeypatch.setattr(marginal_map, "MAX_SEARCH_FLOPS", 10**7)
    posterior = bp.solve(build_diagnosis_network([0.4] * 60, [dict.fromkeys(range(60), 0.1)]).observe({"f0": "yes"}))
    with pytest.raises(bp.NoExactAnswerError, match="did not prove"):
        posterior.most_probable()


def test_sensitivity_to_strengths_and_leak():
    def solve_with_parameters(first, second, leak):
        scenario = build_diagnosis_network([0.1, 0.3], [{0: first, 1: second}], str(leak)).observe({"f0": "yes"})
        return bp.solve(scenario, fractions=True)

    point, step = np.array([Fraction(4, 5), Fraction(1, 2), Fraction(1, 20)]), Fraction(1, 10**12)
    perturbations = step * np.eye(3, dtype=int)
    finite_differences = [
        (solve_with_parameters(*point + perturbation)["d0"]["yes"] - solve_with_parameters(*point)["d0"]["yes"]) / step
        for perturbation in perturbations
    ]
    assert list(solve_with_parameters(*point).sensitivity("d0", "yes")["f0"]) == pytest.approx(
        list(map(float, finite_differences))
    )


def build_dense_diagnosis_network(diseases, symptoms, causes):
    rng = np.random.default_rng(0)
    cause_indices = [rng.choice(diseases, causes, replace=False).tolist() for _ in range(symptoms)]
    return build_diagnosis_network(
        [0.1] * diseases, [dict.fromkeys(indices, 0.5) for indices in cause_indices]
    ), cause_indices


def test_absent_and_unobserved_symptoms_stay_tractable():
    scenario, cause_indices = build_dense_diagnosis_network(60, 80, 8)
    posterior = bp.solve(scenario.observe({f"f{k}": "no" for k in range(70)}))
    odds = 0.5 ** np.bincount(np.ravel(cause_indices[:70]), minlength=60) / 9
    disease_probabilities = odds / (1 + odds)
    assert [posterior[f"d{k}"]["yes"] for k in range(60)] == pytest.approx(disease_probabilities)
    assert posterior["f75"]["no"] == pytest.approx(0.99 * np.prod(1 - disease_probabilities[cause_indices[75]] / 2))


def test_unobserved_symptoms_use_separate_circuits():
    scenario, cause_indices = build_dense_diagnosis_network(100, 120, 8)
    posterior = bp.solve(scenario.observe({"f0": "no"}))
    for k, causes in enumerate(cause_indices[1:], 1):
        disease_probabilities = np.where(np.isin(causes, cause_indices[0]), 1 / 19, 1 / 10)
        assert posterior[f"f{k}"]["no"] == pytest.approx(0.99 * np.prod(1 - disease_probabilities / 2))


def test_many_present_symptoms_raise():
    with pytest.raises(bp.NoExactAnswerError, match="sample"):
        bp.solve(build_dense_diagnosis_network(200, 500, 10)[0].observe({f"f{k}": "yes" for k in range(500)}))
