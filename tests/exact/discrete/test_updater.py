import gc
import json
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.exact.contraction import cutset
from bayesppl.exact.discrete import DiscreteUpdater
from tests import bnlearn
from tests.exact import builders


@pytest.fixture
def order_searches(monkeypatch):
    """A list that receives one entry for each elimination order search."""
    searches, find_order = [], cutset.find_elimination_order
    monkeypatch.setattr(
        cutset, "find_elimination_order", lambda *arguments: searches.append(1) or find_order(*arguments)
    )
    return searches


def test_new_evidence_reuses_plan(order_searches):
    scenario = builders.build_grid(4)
    updater = bp.Updater(scenario)
    for evidence in (
        "a",
        {"one_of": ["b"]},
        {"likelihood": {"a": 1, "b": 2}},
        {"target": {"a": 0.3}},
        {"repeated": ["a"]},
    ):
        updater.update({"v15": evidence})
    for name in scenario.variables:
        bp.solve(scenario.observe({name: "a"}).asking(["v2"]))
        bp.solve(scenario.do({name: "a"}))
    assert len(order_searches) == 1


def test_repeated_partial_queries_use_general_plan(order_searches):
    scenario = builders.build_grid(4).asking(["v1"])
    for name in scenario.variables:
        bp.solve(scenario.observe({name: "a"}))
    assert len(order_searches) == 2


def test_update_replaces_evidence_without_mutation():
    updater = bp.Updater(bp.example("office"))
    red, other = updater.update({}), updater.update({"sweater": "other"})
    assert updater.update({"sweater": None})["person"]["Alex"] == pytest.approx(3 / 4)
    red["person"]["Alex"] = 0
    assert (red["person"]["Alex"], other["person"]["Alex"]) == pytest.approx((2 / 3, 9 / 11))
    assert red.joint("person", "sweater")["Alex", "red"] == pytest.approx(2 / 3)


def test_updater_is_thread_safe():
    scenario = builders.build_grid(11)
    updater, queries = bp.Updater(scenario), [{name: "a"} for name in scenario.variables]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(updater.update, queries)) == list(map(updater.update, queries))


def test_planner_is_collected_with_network():
    scenario = builders.build_grid(3)
    bp.solve(scenario)
    planner = weakref.ref(DiscreteUpdater(scenario).planner)
    del scenario
    gc.collect()
    assert planner() is None


def test_posterior_mapping_frame_and_pickle():
    posterior = pickle.loads(pickle.dumps(bp.solve(bp.example("office"), fractions=True)))
    assert list(posterior) == ["person"] and "sweater" not in posterior and posterior.get("nobody") is None
    assert posterior["sweater"] == {"red": 1, "other": 0}
    assert posterior.to_frame().to_dict("list") == {
        "variable": ["person", "person"],
        "state": ["Alex", "Brenda"],
        "probability": [Fraction(2, 3), Fraction(1, 3)],
    }
    assert posterior.most_probable() == {"person": "Alex"}


def test_fraction_serializes_beyond_digit_limit():
    scenario = builders.build_coin_flips(1).observe({"flip0": {"repeated": {"heads": 3000}}})
    numerator, denominator = json.loads(json.dumps(bp.solve(scenario, True).to_dict()))["coin"]["fair"].split("/")
    assert numerator.isdigit() and len(denominator) > 4300


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda posterior: posterior["persn"], "did you mean 'person'"),
        (lambda posterior: posterior.joint("person", "person"), "different variables"),
        (lambda posterior: posterior.joint(), "different variables"),
        (lambda posterior: posterior.joint_tables([("person", "person")]), "different variables"),
        (lambda posterior: posterior.most_probable(["persn"]), "did you mean 'person'"),
        (lambda posterior: posterior.sensitivity("person", "Alx"), "did you mean 'Alex'"),
    ],
)
def test_invalid_queries_raise(query, message):
    with pytest.raises(bp.BayespplError, match=message):
        query(bp.solve(bp.example("office")))


@pytest.mark.parametrize("name", ["alarm", "insurance", "hailfinder", "andes"])
def test_real_networks_against_pyagrum(backend, name):
    import pyagrum as gum

    scenario = bnlearn.load_network(name)
    (evidence,) = bnlearn.sample_leaf_evidence(scenario, np.random.default_rng(1))
    engine = gum.LazyPropagation(bp.to_pyagrum(scenario))
    engine.setEvidence(evidence)
    posterior = bp.solve(scenario.observe(evidence))
    assert posterior.log_evidence == pytest.approx(np.log(engine.evidenceProbability()), abs=1e-10)
    for variable, marginal in posterior.items():
        assert list(marginal.values()) == pytest.approx(engine.posterior(variable).toarray(), abs=1e-10)


@pytest.mark.parametrize(("name", "rows"), [("alarm", 5000), ("water", 6)])
def test_batched_predict_matches_update(name, rows):
    scenario, rng = bnlearn.load_network(name), np.random.default_rng(2)
    *others, query_name = scenario.variables
    frame = bnlearn.sample_with_missing_values(scenario, others, rows, 0.3, rng)
    updater = bp.Updater(scenario)
    output = updater.predict(frame, ask=[query_name]).to_numpy()
    for row in {0, rows - 1, *rng.integers(rows, size=30).tolist()}:
        posterior = updater.update(frame.iloc[row].dropna().to_dict())
        assert list(output[row]) == pytest.approx([*posterior[query_name].values(), posterior.log_evidence], abs=1e-12)


def test_query_names_are_case_insensitive():
    posterior = bp.solve(bp.example("office"))
    assert posterior["PERSON"] == posterior["person"]
    assert posterior.most_probable("Person") == {"person": "Alex"}
    assert posterior.joint("Person", "SWEATER") == posterior.joint("person", "sweater")
    gradient = posterior.sensitivity("Person", "alex")["person"]
    assert gradient.tolist() == posterior.sensitivity("person", "Alex")["person"].tolist()
