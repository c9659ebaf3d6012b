import math
from decimal import Decimal, localcontext

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.exact.discrete import DiscreteUpdater
from tests.exact import builders


def test_marginal_after_intermediate_underflow(backend):
    """After the first 1,000 flips the odds are 9 ** 1000 to 1, which is outside the floating-point range."""
    evidence = {f"flip{k}": "heads" if k < 1000 else "tails" for k in range(2001)}
    posterior = bp.solve(builders.build_coin_flips(2002, 0.9, 0.1).observe(evidence))
    assert posterior["coin"]["fair"] == pytest.approx(0.1, abs=1e-10)
    assert posterior["flip2001"]["heads"] == pytest.approx(0.18, abs=1e-10)
    assert posterior.log_evidence == pytest.approx(1000 * math.log(0.09) + math.log(0.5))


def test_only_possible_state_underflows(backend):
    evidence = {f"flip{k}": "heads" for k in range(1500)} | {"flip1500": "tails"}
    posterior = bp.solve(builders.build_coin_flips(1501, 1.0, 0.1).observe(evidence))
    assert posterior["coin"] == {"fair": 0.0, "biased": 1.0}
    assert posterior.most_probable() == {"coin": "biased"}
    assert posterior.log_evidence == pytest.approx(1500 * math.log(0.1) + math.log(0.45))


def test_billion_repeats(backend):
    heads, tails = 500_005_000, 499_995_000
    scenario = builders.build_coin_flips(1, biased=0.50002).observe(
        {"flip0": {"repeated": {"heads": heads, "tails": tails}}}
    )
    with localcontext(prec=50):
        odds = (heads * Decimal("1.00004").ln() + tails * Decimal("0.99996").ln()).exp()
    assert bp.solve(scenario)["coin"]["fair"] == pytest.approx(float(1 / (1 + odds)), abs=1e-6)


def test_underflowing_repeats_keep_state_possible(backend):
    scenario = builders.build_coin_flips(1, biased=0.1).observe(
        {"flip0": {"repeated": {"heads": 10**9}}, "coin": "biased"}
    )
    posterior = bp.solve(scenario)
    assert posterior.log_evidence == pytest.approx(10**9 * math.log(0.1) + math.log(0.5))
    assert posterior["flip0"]["heads"] == pytest.approx(0.1, abs=1e-6)


def test_likelihoods_at_float_range_limits(backend):
    scenario = builders.build_coin_flips(2, 1.0, 0.0)
    weights = {"flip0": {"heads": "1e300", "tails": "3e-300"}, "flip1": {"heads": "1e-300", "tails": "1e300"}}
    posterior = bp.solve(scenario.observe({name: {"likelihood": likelihood} for name, likelihood in weights.items()}))
    assert (posterior["coin"]["fair"], posterior.log_evidence) == pytest.approx((0.25, math.log(2)))


def test_predict_distinguishes_underflow_from_zero(backend):
    columns = {f"flip{k}": np.array([0, 0, -1, 0]) for k in range(400)}
    columns |= {"flip400": np.array([1, 1, 0, -1]), "coin": np.array([-1, 0, -1, 1])}
    probabilities, log_evidence = DiscreteUpdater(builders.build_coin_flips(401, 1.0, 0.1)).predict_codes(
        columns, ["coin"]
    )
    log_likelihood = 400 * math.log(0.1)
    assert list(probabilities[:, 0]) == pytest.approx([0, math.nan, 1 / 1.1, 0], nan_ok=True)
    assert list(log_evidence) == pytest.approx(
        [log_likelihood + math.log(0.45), -math.inf, math.log(0.55), log_likelihood + math.log(0.5)]
    )
