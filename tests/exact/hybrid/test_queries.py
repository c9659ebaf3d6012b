"""Joint tables, marginal MAP, conjugate updates and argument errors of the hybrid posterior."""

from fractions import Fraction

import pytest

import bayesppl as bp
from tests.exact.hybrid.specs import declare_per_row, solve_spec

FLIP = {"states": ["heads", "tails"], "p": {"heads": "bias"}}
# Two flips of one coin with a Beta(2, 1) bias. By the Polya urn, P(heads, heads) = 2/3 * 3/4.
TWO_FLIPS = {"bias": "Beta(alpha=2, beta=1)", "first": FLIP, "second": FLIP}
GROUPED_RATES = {"rate": {"per": "g", "dist": "Gamma(alpha=3, beta=2)"}, "y": declare_per_row("Poisson(mu=rate)")}
GROUPED_COUNTS = {"g": list("aba"), "y": [1, 5, 6]}


@pytest.mark.parametrize("fractions", [False, True])
def test_joint_and_map_match_polya_urn(fractions):
    posterior = solve_spec(TWO_FLIPS, fractions=fractions)
    expected = [Fraction(1, 2), Fraction(1, 6), Fraction(1, 6), Fraction(1, 6)]
    actual = list(posterior.joint("first", "second").values())
    assert actual == (expected if fractions else pytest.approx(expected))
    maximum = posterior.most_probable(["first", "second"])
    assert maximum == {"first": "heads", "second": "heads"}
    assert maximum.probability == (Fraction(1, 2) if fractions else pytest.approx(0.5))


def test_map_refuses_large_table_with_continuous_parent():
    variables = {"bias": "Beta(alpha=2, beta=1)", "flip": {"per": "row", **FLIP}}
    posterior = solve_spec(variables, {"flip": ["heads"] + [None] * 17}, ask=["bias"])
    with pytest.raises(bp.NoExactAnswerError, match="flip have more than 65,536 combinations"):
        posterior.most_probable(["flip"])


def test_conjugate_updates_by_group():
    prior = {"alpha": 3, "beta": 2}
    assert solve_spec(GROUPED_RATES, GROUPED_COUNTS).updates == (
        ("rate[a]", "Gamma", prior, {"alpha": 10, "beta": 4}),
        ("rate[b]", "Gamma", prior, {"alpha": 8, "beta": 3}),
    )


def test_conjugate_updates_of_shared_table():
    posterior = solve_spec({"z": {"per": "row", "states": ["a", "b", "c"], "dirichlet": 1}}, {"z": list("aab")})
    assert posterior.updates == (("z.p", "Dirichlet", {"a": 1, "b": 1, "c": 1}, {"a": 3, "b": 2, "c": 1}),)
    assert posterior.method == "closed form: conjugate Dirichlet for z.p"


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda posterior: posterior["rate"]["c"], "rate has no element"),
        (lambda posterior: posterior["rate"]["a"].quantile(1.5), "q must lie between 0 and 1, not 1.5"),
        (lambda posterior: posterior["rate"]["a"].cdf("high"), "x must be a number"),
        (lambda posterior: posterior.most_probable(["rate"]), "rate has no finite support"),
    ],
)
def test_invalid_query_error_message(query, message):
    with pytest.raises(bp.BayespplError, match=message):
        query(solve_spec(GROUPED_RATES, GROUPED_COUNTS))
