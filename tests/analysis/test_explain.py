"""The expected numbers are worked by hand in the comments, or come from enumeration."""

import json
import math
from fractions import Fraction as F

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import stats

import bayesppl as bp
from tests.reference import networks, queries


def get_fractions(column):
    return [amount.exact for amount in column.values()]


def get_floats(column):
    return [float(amount) for amount in column.values()]


def get_bayes_table(derivation):
    return [
        get_fractions(entry)
        for entry in (derivation.prior.states, derivation.likelihood, derivation.product, derivation.posterior.states)
    ]


def test_office():
    derivation = bp.explain(bp.example("office"))["person"]
    assert get_bayes_table(derivation) == [
        [F(3, 4), F(1, 4)],
        [F(2, 5), F(3, 5)],
        [F(3, 10), F(3, 20)],
        [F(2, 3), F(1, 3)],
    ]
    assert derivation.evidence.exact == F(9, 20)
    counts = derivation.frequencies
    assert (counts.total, counts.is_rounded) == (20, False)
    assert (counts.cases, counts.showing) == ({"Alex": 15, "Brenda": 5}, {"Alex": 6, "Brenda": 3})


def test_office_sensitivity():
    # P(Alex | red) = ra / (ra + b(1-a)), with a = 3/4, r = 2/5, b = 3/5, over an evidence of 9/20.
    derivation = bp.explain(bp.example("office"))["person"]
    assert derivation.followed == "Alex"
    assert {cell.path: cell.slope for cell in derivation.sensitivities} == pytest.approx(
        {"person.p.Alex": 32 / 27, "sweater.p.Alex.red": 5 / 9, "sweater.p.Brenda.red": -10 / 27}
    )


def test_suitors():
    # Tony 0.3 × 0.2, Jake 0.5 × 0.2. Intelligence comes up with 0.4; personality with 0.2, whoever writes.
    derivation = bp.explain(bp.example("suitors"))["suitor"]
    assert get_bayes_table(derivation) == [
        [F(1, 2)] * 2,
        [F(3, 50), F(1, 10)],
        [F(3, 100), F(1, 20)],
        [F(3, 8), F(5, 8)],
    ]
    assert [(step.finding, step.evidence.exact, get_fractions(step.belief.states)) for step in derivation.steps] == [
        ("trait=intelligence", F(2, 5), [F(3, 8), F(5, 8)]),
        ("trait=personality", F(2, 25), [F(3, 8), F(5, 8)]),
    ]
    assert [(entry.finding, entry.change) for entry in derivation.influences] == [
        ("trait=intelligence", -1 / 8),
        ("trait=personality", 0),
    ]


def test_rain():
    # 0.6 × 0.68 = 0.408 of the 0.48 cloudy mornings, which leaves 0.072 = 0.4 × 0.18 for dry days.
    derivation = bp.explain(bp.example("rain"))["weather"]
    assert get_bayes_table(derivation) == [
        [F("0.6"), F("0.4")],
        [F("0.68"), F("0.18")],
        [F("0.408"), F("0.072")],
        [F("0.85"), F("0.15")],
    ]
    assert derivation.evidence.exact == F("0.48")
    assert not derivation.sensitivities  # Each of them would hold the dry row fixed, and `marginal` does not.


def test_frequencies():
    scenario = bp.example("frequencies")
    a_given_b = bp.explain(scenario.observe({"B": "yes"}))["A"]
    assert get_bayes_table(a_given_b) == [
        [F(2, 5), F(3, 5)],
        [F(1, 4), F(1, 3)],
        [F(1, 10), F(1, 5)],
        [F(1, 3), F(2, 3)],
    ]
    b_given_a = bp.explain(scenario.observe({"A": "yes"}))["B"]
    assert get_bayes_table(b_given_a) == [
        [F(3, 10), F(7, 10)],
        [F(1, 3), F(3, 7)],
        [F(1, 10), F(3, 10)],
        [F(1, 4), F(3, 4)],
    ]
    terms = bp.explain(scenario.asking(["B"]))["B"].average.terms
    assert [(term.weight.exact, term.conditional["yes"].exact) for term in terms] == [
        (F(2, 5), F(1, 4)),
        (F(3, 5), F(1, 3)),
    ]


def test_coin():
    explanation = bp.explain(bp.example("coin"))
    log_likelihoods = [600 * math.log(p) + 400 * math.log(1 - p) for p in (0.4, 0.5, 0.6)]
    weights = [math.exp(log - log_likelihoods[2]) for log in log_likelihoods]
    bias, flip = explanation["bias"], explanation["flip"]
    assert get_floats(bias.prior.states) == pytest.approx([1 / 3] * 3)
    assert [entry.log for entry in bias.likelihood.values()] == pytest.approx(log_likelihoods, rel=1e-12)
    assert bias.evidence.log == pytest.approx(log_likelihoods[2] + math.log(sum(weights) / 3), rel=1e-12)
    assert get_floats(bias.posterior.states) == pytest.approx([w / sum(weights) for w in weights], rel=1e-9, abs=0)
    assert get_floats(flip.prior.states) == pytest.approx([0.5, 0.5])
    assert get_floats(flip.posterior.states) == pytest.approx([0.6, 0.4])
    assert [float(term.conditional["heads"]) for term in flip.average.terms] == pytest.approx([0.4, 0.5, 0.6])


def test_posterior_below_float_range():
    scenario = bp.example("coin").observe({"flip": {"repeated": {"heads": 60_000, "tails": 40_000}}})
    bias = bp.explain(scenario)["bias"]
    assert bias.posterior.states["0.4"].log == pytest.approx(20_000 * math.log(0.4 / 0.6))


def test_target_evidence_uses_jeffreys_rule():
    scenario = bp.example("office").observe({"sweater": {"target": {"red": 0.8, "other": 0.2}}})
    derivation = bp.explain(scenario)["person"]
    assert get_fractions(derivation.posterior.states) == [F(23, 33), F(10, 33)]
    assert [(term.weight.exact, term.conditional["Alex"].exact) for term in derivation.average.terms] == [
        (F(4, 5), F(2, 3)),
        (F(1, 5), F(9, 11)),
    ]
    assert derivation.frequencies is None
    assert not derivation.sensitivities


@settings(max_examples=60)
@given(st.data())
def test_every_number_matches_enumeration(data):
    network = data.draw(networks(max_variables=4))
    observe, do = data.draw(queries(network))
    assume(network.compute_evidence_probability(observe, do) > 0)
    name = data.draw(st.sampled_from(list(network.states)))
    explanation = bp.explain(bp.Scenario.from_dict(network.to_spec(observe=observe, do=do, ask=[name])))
    derivation = explanation[name]
    prior, posterior = network.compute_marginal(name, {}, do), network.compute_marginal(name, observe, do)
    assert derivation.evidence.exact == network.compute_evidence_probability(observe, do)
    assert get_fractions(derivation.prior.states) == list(prior.values())
    assert get_fractions(derivation.posterior.states) == list(posterior.values())
    for state, p in prior.items():
        joint = sum(weight for world, weight in network.enumerate_assignments(observe, do) if world[name] == state)
        assert derivation.product[state].exact == joint
        assert derivation.likelihood[state].exact == (joint / p if p else None)
    if derivation.average:
        terms = derivation.average.terms
        assert [sum(t.weight.exact * t.conditional[s].exact for t in terms) for s in prior] == list(posterior.values())
    assert name in repr(explanation)
    json.dumps(explanation.to_dict(), allow_nan=False)


def test_conjugate_update_and_binned_bayes_rule():
    explanation = bp.explain(bp.example("coin_beta"))
    (update,) = explanation.updates
    assert (dict(update.prior), dict(update.posterior)) == ({"alpha": 1, "beta": 1}, {"alpha": 601, "beta": 401})
    derivation = explanation["bias"]
    assert float(derivation.prior.states["0.59 to 0.6"]) == pytest.approx(0.01)
    after = stats.beta(601, 401)
    assert float(derivation.posterior.states["0.59 to 0.6"]) == pytest.approx(after.cdf(0.6) - after.cdf(0.59))


def test_each_data_row_is_one_step():
    # Day 0 alone: 0.9 / (0.9 + 0.2). With day 1 too: 621/703 (Russell and Norvig).
    derivation = bp.explain(bp.example("umbrella").asking(["weather[0]"]))["weather[0]"]
    assert float(derivation.prior.states["rain"]) == pytest.approx(0.5)
    assert [step.finding for step in derivation.steps] == ["umbrella[0]=yes", "umbrella[1]=yes"]
    assert [float(step.belief.states["rain"]) for step in derivation.steps] == pytest.approx([9 / 11, 621 / 703])


def test_many_rows_come_in_batches():
    # With unit variances the mean after n readings is their sum over n + 1.
    scenario = bp.Scenario.from_dict({
        "data": [{"y": k} for k in range(20)],
        "variables": {"mu": {"dist": "Normal(mu=0, sigma=1)"}, "y": {"per": "row", "dist": "Normal(mu=mu, sigma=1)"}},
        "ask": ["mu"],
    })  # fmt: skip
    steps = bp.explain(scenario)["mu"].steps
    assert [step.finding for step in steps] == ["rows 0 to 4", "rows 5 to 9", "rows 10 to 14", "rows 15 to 19"]
    assert [step.belief.mean for step in steps] == pytest.approx([sum(range(n)) / (n + 1) for n in (5, 10, 15, 20)])


def test_default_variable_has_largest_prior_shift():
    scenario = bp.example("sprinkler").observe(None).observe({"rain": "yes"}).asking(None)
    # Cloudy goes from 0.5 to 0.8, wet from 0.6471 to 0.9162 and the sprinkler from 0.3 to 0.18.
    assert bp.explain(scenario).ranked_keys == ("cloudy", "wet", "sprinkler")
    assert list(bp.explain(scenario).workings) == ["cloudy"]


def test_explain_without_queries_raises():
    with pytest.raises(bp.BayespplError, match="nothing to explain"):
        bp.explain(bp.example("office").asking(None).observe({"person": "Alex"}))


def test_prior_mass_in_far_tail():
    variables = {"mu": {"dist": "Normal(mu=0, sigma=1)"}, "y": {"dist": "Normal(mu=mu, sigma=0.1)"}}
    explanation = bp.explain(bp.Scenario.from_dict({"variables": variables, "observe": {"y": 12}}))
    mass = float(explanation["mu"].prior.states["11.85 to 11.9"])
    assert mass == pytest.approx(stats.norm.sf(11.85) - stats.norm.sf(11.9), rel=1e-9, abs=0)
    assert "≈ 1" in repr(explanation)


@pytest.mark.parametrize("flips", [10**3, 10**6, 10**12])
def test_no_slope_is_rounding_error(flips):
    # The bias is as good as known, so the next flip follows its cell one for one.
    scenario = bp.example("coin").observe({"flip": {"repeated": {"heads": flips // 5 * 3, "tails": flips // 5 * 2}}})
    slopes = [cell.slope for cell in bp.explain(scenario)["flip"].sensitivities if cell.path.startswith("flip.p.0.6")]
    assert slopes == ([] if flips == 10**12 else [pytest.approx(1, rel=1e-3)])


def test_default_variable_is_evidence_ancestor():
    scenario = bp.Scenario.from_dict({
        "variables": {
            "cause": {"p": {"a": 0.5, "b": 0.5}},
            "seen": {"given": "cause", "p": {"a": {"yes": 0.6, "no": 0.4}, "b": {"yes": 0.4, "no": 0.6}}},
            "effect": {"given": "seen", "p": {"yes": {"up": 0.9, "down": 0.1}, "no": {"up": 0.1, "down": 0.9}}},
            "apart": {"p": {"x": 0.5, "y": 0.5}},
        },
        "observe": {"seen": "yes"},
    })  # fmt: skip
    explanation = bp.explain(scenario)
    assert (explanation.ranked_keys[0], list(explanation.workings)) == ("effect", ["cause"])
    assert "Bayes' rule for cause" in repr(explanation["cause"])


def test_bounded_counts_use_fractions():
    scenario = bp.Scenario.from_dict({
        "variables": {"n": {"dist": "DiscreteUniform(lower=1, upper=3)"}, "heads": {"dist": "Binomial(n=n, p=0.5)"}},
        "observe": {"heads": 2},
    })  # fmt: skip
    assert bp.explain(scenario).evidence.exact == (F(1, 4) + F(3, 8)) / 3
