"""Expected values are closed forms: the office puzzle, and conjugate updates."""

import json
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

import bayesppl as bp

DRAW_SHAPE = (4, 40_000)
COIN = {
    "variables": {"bias": {"dist": "Beta(alpha=2, beta=3)"}, "heads": {"dist": "Binomial(n=10, p=bias)"}},
    "observe": {"heads": 7},
}
RATE = {
    "variables": {"rate": {"dist": "Gamma(alpha=2, beta=4)"}, "y": {"per": "row", "dist": "Poisson(mu=rate)"}},
    "data": [{"y": 3}, {"y": 1}, {"y": 2}, {}],
}
LOCATION = {
    "variables": {"mu": {"dist": "Normal(mu=0, sigma=1)"}, "y": {"dist": "Normal(mu=mu, sigma=2)"}},
    "observe": {"y": 5},
}


def draw_states(probability):
    return np.where(np.random.default_rng(0).random(DRAW_SHAPE) < probability, 0, 1)


def compare_office(claim, sampled_probability=2 / 3):
    draws = {"person": draw_states(sampled_probability)}
    return bp.compare(bp.example("office"), draws, index_base=0, expected={"person": {"Alex": claim}})


def compare_numeric(spec, name, distribution, claim):
    draws = {name: distribution.rvs(DRAW_SHAPE, random_state=0)}
    return bp.compare(bp.Scenario.from_dict(spec | {"ask": [name]}), draws, expected={name: claim})


@pytest.mark.parametrize("claim", ["2/3", Fraction(2, 3), 2 / 3, 0.67, "0.667", "67%", "66.7%", 0.7, "6.67e-1"])
def test_correct_probability(claim):
    report = compare_office(claim)
    assert (report.verdict, report.odd_one_out) == ("agree", None)
    assert report.claims[0].sampled == pytest.approx(2 / 3, abs=0.005)


@pytest.mark.parametrize("claim", [0.6672, 0.66, "0.70", "66%", "667/1000", 1, 0.6666])
def test_wrong_probability(claim):
    report = compare_office(claim)
    assert (report.verdict, report.odd_one_out) == ("disagree", "claim")


@pytest.mark.parametrize(
    ("claim", "sampled_probability", "expected"), [("2/3", 0.75, "draws"), ("3/4", 0.75, "exact"), ("1/2", 0.75, "all")]
)
def test_odd_one_out(claim, sampled_probability, expected):
    report = compare_office(claim, sampled_probability)
    assert (report.verdict, report.odd_one_out) == ("disagree", expected)


@pytest.mark.parametrize(
    ("claim", "expected"),
    [
        ("3/4", "evidence left out"),
        ("2/5", "the conditional reversed"),
        ("3/10", "the likelihood not normalized"),
        ("1/7", None),
    ],
)
def test_bayes_rule_mistakes(claim, expected):
    mistake = compare_office(claim).claims[0].mistake
    assert (mistake and mistake.partition(":")[0]) == expected


def test_base_rate_neglect_and_omitted_evidence():
    test = {"given": "ill", "p": {"yes": {"positive": 0.9}, "no": {"positive": 0.05}}, "states": ["positive", "no"]}
    variables = {"ill": {"p": {"yes": 0.01, "no": 0.99}}, "first": test, "second": test}
    scenario = bp.Scenario.from_dict({"variables": variables, "observe": {"first": "positive", "second": "positive"}})
    for claim, expected in [("324/325", "the prior ignored"), ("2/13", "the answer without first=positive")]:
        report = bp.compare(scenario, {"ill": draw_states(36 / 47)}, index_base=0, expected={"ill": claim})
        assert expected in report.claims[0].mistake


@pytest.mark.parametrize(
    "claim",
    [
        "Beta(alpha=9, beta=6)",
        stats.beta(9, 6),
        {"mean": 0.6, "sd": "0.122", "variance": "3/200", "median": round(stats.beta(9, 6).median(), 4)},
        {">0.5": round(stats.beta(9, 6).sf(0.5), 3), "<=0.3": stats.beta(9, 6).cdf(0.3)},
    ],
)
def test_correct_numeric_claims(claim):
    assert compare_numeric(COIN, "bias", stats.beta(9, 6), claim).verdict == "agree"


@pytest.mark.parametrize(
    ("spec", "name", "distribution", "claim", "expected"),
    [
        (COIN, "bias", stats.beta(9, 6), "Beta(alpha=8, beta=4)", "the prior ignored"),
        (COIN, "bias", stats.beta(9, 6), {"mean": 0.7}, "the prior ignored"),
        (COIN, "bias", stats.beta(9, 6), stats.beta(2, 3), "evidence left out"),
        (COIN, "bias", stats.beta(9, 6), "Beta(alpha=9.001, beta=6)", None),
        (RATE, "rate", stats.gamma(8, scale=1 / 7), stats.gamma(8, scale=7), "rate taken for scale"),
        (RATE, "rate", stats.gamma(8, scale=1 / 7), "Gamma(alpha=8, beta=3.25)", "rate taken for scale"),
        (LOCATION, "mu", stats.norm(1, 0.8**0.5), stats.norm(1, 0.8), "variance taken for sd"),
    ],
)
def test_wrong_numeric_claims(spec, name, distribution, claim, expected):
    report = compare_numeric(spec, name, distribution, claim)
    assert (report.verdict, report.odd_one_out) == ("disagree", "claim")
    assert (report.claims[0].mistake and report.claims[0].mistake.partition(":")[0]) == expected


def test_continuous_claim_for_count_is_wrong():
    spec, poisson = {"variables": {"n": {"dist": "Poisson(mu=10000)"}}}, stats.poisson(10_000)
    assert compare_numeric(spec, "n", poisson, poisson).claims[0].is_correct
    assert compare_numeric(spec, "n", poisson, {10_000: poisson.pmf(10_000)}).claims[0].is_correct
    assert not compare_numeric(spec, "n", poisson, stats.norm(10_000, 100)).claims[0].is_correct


def test_claim_of_nonexistent_mean():
    report = compare_numeric(
        {"variables": {"x": {"dist": "Cauchy(alpha=0, beta=1)"}}}, "x", stats.cauchy(), {"mean": 0}
    )
    assert "the mean of x does not exist" in report.reason


def test_spec_claims_survive_saving_and_editing(tmp_path):
    claims = {"weather": {"0": {"rain": "621/703"}}, "weather[1]": {"rain": "0.8830"}}
    scenario = bp.Scenario.from_dict(bp.example("umbrella").to_dict() | {"expect": claims})
    bp.save(scenario.asking(None), tmp_path / "claims.yaml")
    assert [(claim.key, claim.text) for claim in bp.load(tmp_path / "claims.yaml").claims] == [
        ("weather[0]", "621/703"),
        ("weather[1]", "0.8830"),
    ]


def test_expect_option(cli):
    result = cli("check", "office", "--seed", 1, "--expect", "person={Alex: 3/4}", "--expect", "person=Brenda=1/3")
    assert result.status == 1
    assert "The claim is the odd one out" in result.out and "evidence left out" in result.out
    result = json.loads(
        cli("check", "coin_beta", "--seed", 1, "--expect", "bias=Beta(alpha=601, beta=401)", "--json").out
    )
    assert (result["verdict"], result["claims"][0]["is_correct"]) == ("agree", True)


@pytest.mark.parametrize(
    ("example", "text", "message"),
    [
        ("office", "person={Alx: 2/3}", "did you mean 'Alex'"),
        ("office", "person=2/3", "needs a claim such as {Alex: 2/3}"),
        ("office", "person={Alex: 3/2}", "not a probability"),
        ("office", "person", "needs the form NAME=CLAIM"),
        ("coin_beta", "bias={mena: 0.6}", "did you mean 'mean'"),
        ("coin_beta", "bias={0.6: 0.1}", "bias is continuous"),
        ("coin_beta", "bias=Beta(alpha=-1, beta=2)", "alpha must be positive"),
        ("umbrella", "weather=0.5", "weather[0]"),
    ],
)
def test_invalid_claim(cli, example, text, message):
    result = cli("check", example, "--expect", text)
    assert result.status == 2
    assert message in result.err


@pytest.mark.parametrize(
    ("spec", "key", "expected"),
    [
        (COIN, "bias", "Beta(alpha=9, beta=6)"),
        (RATE, "rate", "Gamma(alpha=8, beta=7)"),
        (RATE, "y[3]", "NegativeBinomial(p=0.875, n=8)"),
        (LOCATION, "mu", f"Normal(mu=1, sigma={0.8**0.5:.12g})"),
        (COIN | {"observe": {"heads": {"at_least": 7}}}, "bias", None),
    ],
)
def test_closed_form(spec, key, expected):
    assert bp.solve(bp.Scenario.from_dict(spec))[key].closed_form == expected


def test_solve_prints_closed_form(cli):
    assert "Beta(alpha=601, beta=401)" in cli("solve", "coin_beta").out
