"""Variables with no evidence at or below them: they change no other answer, and report where they are undefined."""

import json
import math

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import stats

import bayesppl as bp
from bayesppl.cli.commands.solve import command
from bayesppl.spec.ir.families import FAMILIES
from tests.exact.hybrid.specs import build_scenario, declare_derived, declare_per_row, solve_spec

# Models with a latent `v`, one for each elimination method: variables and data.
MODELS = {
    "conjugate": ({"v": "Gamma(alpha=2, beta=1)", "y": declare_per_row("Poisson(mu=v * x)")}, [1, 3, 2]),
    "Gaussian": ({"v": "Normal()", "y": declare_per_row("Normal(mu=v, sigma=x)")}, [0.3, -0.5, 0.1]),
    "quadrature": ({"v": "Normal()", "y": declare_per_row("Poisson(mu=4 + v * x)")}, [4, 3, 5]),
    "bounded count": (
        {"v": "DiscreteUniform(lower=-2, upper=3)", "y": declare_per_row("Poisson(mu=7 + v * x)")},
        [7, 6, 8],
    ),
    "unbounded count": ({"v": "Poisson(mu=2)", "y": declare_per_row("Normal(mu=v, sigma=x)")}, [1.5, 2.5, 0.5]),
}
X = [1, 2, 3]
DOSE = {"dose": "DiscreteUniform(lower=1, upper=6)", "response": "Bernoulli(p=0.25 * dose)"}
CLAIMS = {"n": "Poisson(mu=1)", "total": "Normal(mu=100 * n, sigma=20 * sqrt(n))"}


def summarize_posterior(posterior):
    return [posterior.log_evidence, posterior["v"].mean, posterior["v"].sd, posterior["v"].cdf(1)]


@pytest.mark.parametrize("model", MODELS)
def test_unobserved_child_changes_no_other_answer(model):
    variables, y = MODELS[model]
    expected = summarize_posterior(solve_spec(variables, {"x": X, "y": y}))
    for name, family in FAMILIES.items():
        signature = family.signatures[0]
        for varied in signature:
            arguments = ", ".join(f"{p.name}={'v - 1' if p is varied else float(p.example)}" for p in signature)
            arguments = arguments.replace("cutpoints=0.0", "cutpoints=[0, 1]")
            if not varied.constraint.is_integer and name != "DiracDelta":  # Its location must be a number.
                children = {"child": f"{name}({arguments})", "grandchild": "Poisson(mu=log(child))"}
                actual = summarize_posterior(solve_spec(variables | children, {"x": X, "y": y}, ask=["v"]))
                assert actual == pytest.approx(expected, abs=1e-12), children
                break


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("x", [-30, 0, 30])
def test_empty_row_changes_no_other_answer(model, x):
    variables, y = MODELS[model]
    expected = summarize_posterior(solve_spec(variables, {"x": X, "y": y}))
    posterior = solve_spec(variables, {"x": [*X, x, 1], "y": [*y, None, None]})
    assert summarize_posterior(posterior) == pytest.approx(expected, abs=1e-9)
    alone = solve_spec(variables, {"x": [*X, 1], "y": [*y, None]})["y"][3]
    assert (posterior["y"][4].mean, posterior["y"][4].sd) == pytest.approx((alone.mean, alone.sd), abs=1e-7)


def test_prediction_row_reports_undefined_mass():
    variables = {"a": "Normal(mu=5, sigma=3)", "b": "Normal()", "y": declare_per_row("Poisson(mu=a + b * x)")}
    posterior = solve_spec(variables, {"x": [0, 1, 2, 3, 30], "y": [6, 5, 5, 4, None]})
    a, b = np.meshgrid(np.linspace(0, 16, 700), np.linspace(-5, 5, 1500))
    log_weights = sum(stats.poisson.logpmf(y, a + b * x) for x, y in enumerate([6, 5, 5, 4]))
    weights = np.nan_to_num(np.exp(log_weights - (a - 5) ** 2 / 18 - b**2 / 2))
    rate = a + 30 * b
    assert posterior["b"].mean == pytest.approx(np.average(b, weights=weights), abs=1e-4)
    assert posterior["y"][4].undefined_probability == pytest.approx(np.average(rate < 0, weights=weights), abs=1e-3)
    assert posterior["y"][4].mean == pytest.approx(np.average(rate, weights=weights * (rate >= 0)), rel=1e-3)


def test_undefined_probability_in_python_terminal_and_json(tmp_path):
    scenario = build_scenario(DOSE | {"high": declare_derived("response > 0")})
    posterior = bp.solve(scenario)
    assert (posterior["dose"].mean, posterior["dose"].undefined_probability) == pytest.approx((3.5, 0))
    assert (posterior["response"].mean, posterior["response"].undefined_probability) == pytest.approx((0.625, 1 / 3))
    assert (posterior["high"]["yes"], posterior["high"].undefined_probability) == pytest.approx((0.625, 1 / 3))
    assert bp.solve(scenario, fractions=True)["high"]["yes"] == 0.625
    bp.save(scenario, path := tmp_path / "dose.yaml")
    assert "response is undefined with probability 0.333" in CliRunner().invoke(command, [str(path)]).output
    result = json.loads(CliRunner().invoke(command, [str(path), "--json"]).output)
    assert result["undefined_probability"] == pytest.approx({"response": 1 / 3, "high": 1 / 3})


def test_variable_that_is_never_defined():
    posterior = solve_spec({"s": "HalfNormal()", "y": "Poisson(mu=-1 - s)"})
    assert (posterior["y"].mean, posterior["y"].undefined_probability) == (None, 1)
    assert posterior["s"].mean == pytest.approx(math.sqrt(2 / math.pi))
    assert "y is undefined with probability 1" in str(posterior)
    with pytest.raises(bp.BayespplError, match="parameters of y are invalid on the whole posterior"):
        posterior["y"].cdf(0)


def test_derived_value_outside_its_domain_is_undefined():
    root = solve_spec({"x": "Normal(mu=1)", "root": declare_derived("sqrt(x)")})["root"]
    assert root.undefined_probability == pytest.approx(stats.norm.cdf(-1))
    assert root.mean == pytest.approx(stats.norm.expect(np.sqrt, loc=1, lb=0, conditional=True))
    large = solve_spec(
        {"x": "Normal()", "root": declare_derived("sqrt(x)"), "large": declare_derived("root > 1")}, ask=["large"]
    )["large"]
    assert (large["yes"], large.undefined_probability) == pytest.approx((2 * stats.norm.sf(1), 0.5))
    reciprocal = solve_spec({"n": "Poisson(mu=2)", "reciprocal": declare_derived("1 / n")})["reciprocal"]
    assert reciprocal.undefined_probability == pytest.approx(math.exp(-2))


def test_undefined_value_propagates_only_where_it_is_read():
    variables = {"n": "Poisson(mu=1)", "severity": "Gamma(alpha=n, beta=0.01)"}
    children = {"guarded": "Normal(mu=where(n > 0, severity / 100, 0))", "unguarded": "Normal(mu=severity / 100)"}
    posterior = solve_spec(variables | children)
    assert (posterior["guarded"].mean, posterior["guarded"].undefined_probability) == pytest.approx((1, 0))
    assert posterior["unguarded"].undefined_probability == pytest.approx(math.exp(-1))


def test_zero_scale_is_point_mass():
    n = np.arange(1, 60)

    def compute_cdf(x):
        return math.exp(-1) * (x >= 0) + stats.poisson.pmf(n, 1) @ stats.norm.cdf(x, 100 * n, 20 * np.sqrt(n))

    total = solve_spec(CLAIMS)["total"]
    assert (total.mean, total.undefined_probability, total.cdf(0)) == pytest.approx((100, 0, compute_cdf(0)))
    children = solve_spec(CLAIMS | {"taxed": declare_derived("1.1 * total"), "paid": declare_derived("total > 0")})
    assert (children["taxed"].mean, children["paid"]["no"]) == pytest.approx((110, compute_cdf(0)))
    censored = solve_spec(CLAIMS, observe={"total": {"at_most": 70}}, ask=["n"])
    assert censored.log_evidence == pytest.approx(math.log(compute_cdf(70)))
    assert solve_spec({"n": "Poisson(mu=1)", "y": "Laplace(mu=3, b=n)"})["y"].sd == pytest.approx(2)


@pytest.mark.parametrize(
    "variables",
    [
        {
            "z": {"p": {"a": 0.5, "b": 0.5}},
            "total": {"given": "z", "dist": {"a": "Gamma(alpha=0.5, beta=3)", "b": "Exponential()"}},
        },
        {"shape": "Uniform(lower=0.5, upper=2)", "total": "Weibull(alpha=shape, beta=1)"},
        {"rate": "Exponential()", "total": "Gamma(alpha=0.5, beta=rate)"},
        {"total": "Beta(alpha=0.5, beta=0.5)"},
        CLAIMS,
    ],
)
def test_observation_at_infinite_density_is_an_error(variables):
    with pytest.raises(bp.BayespplError, match="total=0 has an infinite density"):
        solve_spec(variables, observe={"total": 0})
