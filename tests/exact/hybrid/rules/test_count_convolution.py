"""Sums of counts, against enumeration and closed forms."""

import math

import numpy as np
import pytest
from scipy import special, stats

import bayesppl as bp
from tests.exact.hybrid.specs import declare_derived, declare_per_row, solve_spec
from tests.exact.hybrid.test_draws import PRIOR_COUNT, assert_same_joint, draw_spec

DIE = "DiscreteUniform(lower=1, upper=6)"


def declare_dice(count, dist=DIE):
    return {f"d{index}": dist for index in range(count)}


def format_sum(indices):
    return " + ".join(f"d{index}" for index in indices)


def compute_convolution_power(probabilities, count):
    return np.polynomial.polynomial.polypow(probabilities, count, maxpower=count)


def test_noisy_sum_of_dice():
    variables = declare_dice(20) | {"y": f"Normal(mu={format_sum(range(20))}, sigma=1.5)"}
    posterior = solve_spec(variables, observe={"y": 90.3}, ask=["d7"])
    others = compute_convolution_power([0, *[1 / 6] * 6], 19)
    weights = np.array([others @ stats.norm(np.arange(len(others)) + face, 1.5).pdf(90.3) / 6 for face in range(1, 7)])
    assert "convolution" in posterior.method
    assert posterior.log_evidence == pytest.approx(math.log(weights.sum()))
    assert posterior["d7"].mean == pytest.approx(weights @ np.arange(1, 7) / weights.sum())


@pytest.mark.parametrize(
    "formulas",
    [
        ["d0 + d1 + d2 + d3 + d4 + d5 + d6", "d0 + d1 + d2"],
        ["2 * (d0 - d1) + d2 * d2 - (d3 + d3) + (d4 > 2) + d5 - 0.5 * d6"],
        ["d0 + d1 + d2 + d3 + d4", "d3 + d4 + d5 + d6", "d0 - d6"],
        ["(d0 + d1 + d2 + d3) * (d4 + d5 + d6) / 10"],
        ["d0 * d1 + d2 + d3 + d4 + d5 + d6 + d6 - 2 * d6"],
    ],
    ids=["nested", "weighted", "cyclic", "product", "cancelling"],
)
def test_forms_of_sums_match_enumeration(formulas):
    likelihoods = {f"y{index}": f"Normal(mu={formula}, sigma=2)" for index, formula in enumerate(formulas)}
    variables = declare_dice(7) | likelihoods | {"total": declare_derived(format_sum(range(7)))}
    posterior = solve_spec(variables, observe=dict.fromkeys(likelihoods, 9), ask=["d0", "d6", "total"])
    values = dict(zip(declare_dice(7), np.indices([6] * 7).reshape(7, -1) + 1, strict=True))
    weights = math.prod(stats.norm(eval(formula, dict(values)), 2).pdf(9) for formula in formulas)
    assert "convolution" in posterior.method
    assert posterior.log_evidence == pytest.approx(math.log(weights.mean()))
    for name, column in ("d0", values["d0"]), ("d6", values["d6"]), ("total", sum(values.values())):
        assert posterior[name].mean == pytest.approx(np.average(column, weights=weights))


def test_shared_discrete_parent():
    variables = {"k": "Bernoulli(p=0.3)"} | declare_dice(15, "Binomial(n=5, p=0.4 + 0.2 * k)")
    posterior = solve_spec(variables | {"s": declare_derived(format_sum(range(15)))}, observe={"s": 39}, ask=["k"])
    weights = stats.binom(75, [0.4, 0.6]).pmf(39) * [0.7, 0.3]
    assert posterior["k"].mean == pytest.approx(weights[1] / weights.sum())


def test_shared_continuous_parent():
    variables = {"p": "Beta(alpha=2, beta=3)"} | declare_dice(12, "Binomial(n=5, p=p)")
    posterior = solve_spec(variables | {"s": declare_derived(format_sum(range(12)))}, observe={"s": 39}, ask=["p"])
    assert posterior["p"].mean == pytest.approx(41 / 65)
    assert posterior.log_evidence == pytest.approx(stats.betabinom(60, 2, 3).logpmf(39))


def test_sum_over_plate_below_float_range():
    variables = {"d": {"per": "die", "dist": DIE}, "s": declare_derived("sum(d)")}
    posterior = solve_spec(variables, plates={"die": 500}, observe={"s": 2999}, ask=["d"])
    assert posterior.log_evidence == pytest.approx(math.log(500) - 500 * math.log(6))
    assert next(iter(posterior["d"].values())).mean == pytest.approx(6 - 1 / 500)


@pytest.mark.parametrize("upper", [3_000, 100_000], ids=["direct", "fft"])
def test_wide_sum_is_triangular(upper):
    variables = declare_dice(2, f"DiscreteUniform(lower=0, upper={upper})") | {"s": declare_derived("d0 + d1")}
    marginal = solve_spec(variables, ask=["s"])["s"]
    assert marginal.mean == pytest.approx(upper)
    assert marginal.cdf(upper // 2) == pytest.approx(special.comb(upper // 2 + 2, 2) / (upper + 1) ** 2)


def test_wide_poisson_split_is_binomial():
    variables = {"a": "Poisson(mu=9000)", "b": "Poisson(mu=6000)", "s": declare_derived("a + b")}
    posterior = solve_spec(variables, observe={"s": 15_100}, ask=["a"])
    assert posterior.log_evidence == pytest.approx(stats.poisson(15_000).logpmf(15_100))
    assert posterior["a"].sd == pytest.approx(stats.binom(15_100, 0.6).std())


def test_oversized_mixture_is_refused():
    variables = declare_dice(2, "DiscreteUniform(lower=0, upper=10000)") | {"s": declare_derived("d0 * d1")}
    with pytest.raises(bp.NoExactAnswerError, match="mixture of 100,020,001 components"):
        solve_spec(variables, ask=["s"])


def test_impossible_sum():
    variables = declare_dice(12, "Bernoulli(p=0.5)") | {"s": declare_derived(format_sum(range(12)))}
    with pytest.raises(bp.ImpossibleEvidenceError):
        solve_spec(variables | {"y": "Uniform(lower=s, upper=s + 0.5)"}, observe={"y": 7.7})


def test_population_sequence_matches_forward_filter():
    variables = {
        "born": declare_per_row("Poisson(mu=30)"),
        "kept": {"per": "row", "first": "Poisson(mu=20)", "dist": "Binomial(n=previous(n), p=0.6)"},
        "n": {"per": "row", "is": "kept + born"},
        "y": declare_per_row("Binomial(n=n, p=0.3)"),
    }
    counts, states = [14, 22, 17, 25], np.arange(250)
    posterior = solve_spec(variables, {"y": counts}, ask=["n"])
    kept = stats.poisson(20).pmf(states)
    for count in counts:
        filtered = np.convolve(kept, stats.poisson(30).pmf(states))[:250] * stats.binom(states, 0.3).pmf(count)
        kept = stats.binom(states, 0.6).pmf(states[:, None]) @ filtered
    assert posterior.log_evidence == pytest.approx(math.log(filtered.sum()))
    assert list(posterior["n"].values())[-1].mean == pytest.approx(np.average(states, weights=filtered))


def test_draws_match_rejection():
    formula = "d0 - 2 * d1 + (d2 > 3) + " + format_sum(range(3, 10))
    variables = declare_dice(10) | {"kept": f"Binomial(n={format_sum(range(3, 10))}, p=0.5)"}
    variables |= {"y": f"Normal(mu={formula}, sigma=3)", "z": "Normal(mu=kept, sigma=3)"}
    rng = np.random.default_rng(0)
    prior = {name: rng.integers(1, 7, PRIOR_COUNT) for name in declare_dice(10)}
    prior["kept"] = rng.binomial(sum(prior[f"d{index}"] for index in range(3, 10)), 0.5)
    likelihood = stats.norm(eval(formula, dict(prior)), 3).pdf(25) * stats.norm(prior["kept"], 3).pdf(11)
    assert_same_joint(draw_spec(variables, observe={"y": 25, "z": 11}), prior, likelihood)
