"""Bayes factors, against closed-form marginal likelihoods."""

import json
import math

import pytest
from scipy import integrate, stats

import bayesppl as bp
from bayesppl.cli.main import run_command
from tests.exact.hybrid.specs import build_scenario, declare_per_row

COIN = build_scenario({"bias": "Beta(alpha=1, beta=1)", "heads": "Binomial(n=10, p=bias)"}, observe={"heads": 9})
FLAT_MEAN = build_scenario({"mean": "Flat()", "y": "Normal(mu=mean)"}, observe={"y": 1})


def build_rows(dist, values):
    return build_scenario({"y": declare_per_row(dist)}, {"y": values})


def test_point_null_by_intervention():
    factor = bp.compute_bayes_factor(COIN, COIN.do({"bias": 0.5}))
    assert float(factor) == pytest.approx(1024 / 110)
    assert (factor.log, factor.error) == (pytest.approx(math.log(1024 / 110)), 0)
    assert "9.309 times as probable under first" in " ".join(repr(factor).split())


def test_error_bounds_the_quadrature():
    factor = bp.compute_bayes_factor(COIN.set("bias", "Uniform(lower=0.5, upper=0.95)"), COIN)
    expected = 11 * integrate.quad(lambda p: stats.binom.pmf(9, 10, p) / 0.45, 0.5, 0.95)[0]
    assert abs(factor.log - math.log(expected)) <= factor.error < 1e-8


def test_state_order_and_unobserved_rows_do_not_matter():
    def build_flips(table, flips):
        return build_scenario({"flip": {"per": "row", "p": table}}, {"flip": flips})

    first, second = build_flips({"h": 0.8, "t": 0.2}, ["h", "t", None]), build_flips({"t": 0.5, "h": 0.5}, ["h", "t"])
    assert float(bp.compute_bayes_factor(first, second)) == pytest.approx(0.16 / 0.25)


def test_factor_beyond_the_float_range():
    factor = bp.compute_bayes_factor(*(build_rows(f"Normal(mu={mu}, sigma=1)", [0.0, 0.0]) for mu in (0, 40)))
    assert (float(factor), factor.log) == (math.inf, pytest.approx(1600))
    assert "e+694" in repr(factor)


def test_impossible_observations():
    possible, impossible = COIN, COIN.do({"bias": 0})
    assert float(bp.compute_bayes_factor(impossible, possible)) == 0
    assert "impossible under second" in repr(bp.compute_bayes_factor(possible, impossible))
    with pytest.raises(bp.ImpossibleEvidenceError):
        bp.compute_bayes_factor(impossible, impossible)


def test_markov_network_is_normalized():
    def build_network(table):
        spec = {
            "variables": {"a": {"states": ["x", "y"]}},
            "factors": [{"scope": ["a"], "weights": dict(zip("xy", table, strict=True))}],
        }
        return bp.Scenario.from_dict(spec).observe({"a": "x"})

    assert float(bp.compute_bayes_factor(build_network([30, 10]), build_network([1, 1]))) == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (COIN, COIN.observe({"heads": 8}), "the first scenario has heads=9, and the second heads=8"),
        (COIN, COIN.observe({"heads": {"at_least": 9}}), "observations differ"),
        (COIN, COIN.observe({"bias": 0.3}), "only the second scenario observes bias"),
        (COIN, COIN.do({"heads": 9}), "only the first scenario observes heads"),
        (COIN.observe(None), COIN.observe(None), "nothing is observed"),
        (build_rows("Poisson(mu=2)", [1, 2]), build_rows("Poisson(mu=2)", [1, 3]), r"y\[1\]=2"),
        (build_rows("Poisson(mu=2)", [1, ">2"]), build_rows("Poisson(mu=2)", [1, ">3"]), "observations differ"),
        (build_rows("Poisson(mu=2)", [1, 2]), build_rows("Normal(mu=2)", [1, 2]), "continuous in one scenario"),
        (*[bp.example("office").observe({"sweater": {"target": {"red": 0.8, "other": 0.2}}})] * 2, "`target`"),
        (FLAT_MEAN, FLAT_MEAN.set("mean", "Normal()"), "the first scenario has an improper prior"),
        (FLAT_MEAN.set("mean", "Normal()"), FLAT_MEAN, "the second scenario has an improper prior"),
        (COIN, "coin.yaml", "second: is of type str"),
    ],
)
def test_refusals(first, second, message):
    with pytest.raises(bp.BayespplError, match=message):
        bp.compute_bayes_factor(first, second)


def test_different_cases_are_refused():
    scenario = build_scenario({"exam": {"states": ["pass", "fail"], "dirichlet": 1}}, observe={"exam": "pass"})
    passed, failed = (scenario.with_cases([{"exam": state}]) for state in ("pass", "fail"))
    assert float(bp.compute_bayes_factor(passed, passed.set("exam.dirichlet", 2))) == pytest.approx(10 / 9)
    with pytest.raises(bp.BayespplError, match="different `cases`"):
        bp.compute_bayes_factor(passed, failed)


def test_command(tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("free.yaml", "fair.yaml")]
    bp.save(COIN, paths[0])
    bp.save(COIN.do({"bias": 0.5}), paths[1])
    options = ["--observe", "heads=10", "--set", "bias.dist=Beta(alpha=2, beta=1)", "--json"]
    assert run_command(["bayes-factor", *paths, *options]) == 0
    assert json.loads(capsys.readouterr().out)["bayes_factor"] == pytest.approx(1024 / 6)
    assert run_command(["bayes-factor", paths[0], "office"]) == 2
    assert "observations differ" in capsys.readouterr().err
