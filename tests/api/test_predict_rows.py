"""Prediction at new covariates, against closed forms and against solving with the rows appended."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesppl as bp
from bayesppl.cli.main import run_command
from bayesppl.exact.hybrid import prediction
from bayesppl.exact.hybrid.engine.integrator import QuadraturePosterior
from tests.exact.hybrid.specs import build_scenario, declare_derived, declare_per_row

X, Y = np.array([0.0, 1, 2, 3]), np.array([0.1, 1.3, 1.9, 3.2])
PRIORS = {"a": "Normal(mu=0, sigma=2)", "b": "Normal(mu=0, sigma=2)"}
LINE = build_scenario(PRIORS | {"y": declare_per_row("Normal(mu=a + b * x, sigma=0.5)")}, {"x": X, "y": Y}, ask=["b"])


def predict_line(x, center=0.0):
    design, new_design = (np.column_stack([np.ones(len(values)), values - center]) for values in (X, np.asarray(x)))
    covariance = np.linalg.inv(np.eye(2) / 4 + design.T @ design / 0.25)
    variances = 0.25 + np.einsum("ij,jk,ik->i", new_design, covariance, new_design)
    return stats.norm(new_design @ covariance @ design.T @ Y / 0.25, np.sqrt(variances))


def solve_with_row(scenario, row):
    """Return the posterior with `row` appended to the data, and the index of that row."""
    rows = [*scenario.to_dict()["data"], row]
    return bp.solve(scenario.with_data(rows)), len(rows) - 1


@pytest.mark.parametrize("row_count", [0, 1, 100])
def test_closed_form(row_count):
    frame = pd.DataFrame({"x": np.linspace(-5, 9, row_count), "y": 7.0}, index=np.arange(row_count) + 10)
    result, expected = bp.solve(LINE).predict_rows(frame, quantiles=[0.05]), predict_line(frame["x"])
    assert list(result) == ["x", "y", "y.mean", "y.sd", "y.q0.05"]
    assert result.index.equals(frame.index)
    actual = result.to_numpy()[:, 2:].transpose()
    assert actual == pytest.approx(np.stack([expected.mean(), expected.std(), expected.ppf(0.05)]))


def test_many_rows_need_few_marginals_and_no_fit(monkeypatch):
    variables = PRIORS | {"y": declare_per_row("Bernoulli(p=logistic(a + b * x))")}
    posterior = bp.solve(build_scenario(variables, {"x": X, "y": [0, 1, 0, 1]}))
    marginals, summarize_marginal = [], prediction._summarize_marginal
    monkeypatch.setattr(prediction, "_summarize_marginal", lambda m: marginals.append(m) or summarize_marginal(m))
    monkeypatch.setattr(QuadraturePosterior, "_compute_normalizer", lambda _: pytest.fail("fitted again"))
    x = np.random.default_rng(0).uniform(-1, 4, 5_000)
    result = posterior.predict_rows(pd.DataFrame({"x": x}))
    assert len(marginals) < 100
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.linspace(-12, 12, 301)] * 2))
    probabilities = special.expit(a + b * X[:, None])
    weights = np.exp(-(a**2 + b**2) / 8) * probabilities[[1, 3]].prod(axis=0) * (1 - probabilities[[0, 2]]).prod(axis=0)
    expected = special.expit(a + b * x[::100, None]) @ weights / weights.sum()
    assert result["y.mean"][::100].to_numpy() == pytest.approx(expected, abs=1e-6)
    assert result["y.sd"][::100].to_numpy() == pytest.approx(np.sqrt(expected * (1 - expected)), abs=1e-6)


@pytest.mark.parametrize(
    "response",
    [
        declare_per_row("Poisson(mu=exp(b * x))"),
        declare_per_row("StudentT(nu=2, mu=b * x, sigma=1)"),
        {"per": "row", "is": "b * x > 1"},
        {"per": "row", "p": {"low": "logistic(b * x)", "high": "1 - logistic(b * x)"}},
    ],
    ids=["count", "infinite variance", "comparison", "states"],
)
def test_bulk_matches_single_rows(response):
    variables = {"b": "Logistic(mu=0, s=1)", "y": declare_per_row("Normal(mu=b * x, sigma=1)"), "new": response}
    scenario = build_scenario(variables, {"x": X, "y": Y}, ask=["b"])
    result = bp.solve(scenario).predict_rows(pd.DataFrame({"x": np.linspace(0.2, 3, 60)}), ask="new")
    for x, *actual in result.to_numpy()[[0, 17, 59]].tolist():
        posterior, index = solve_with_row(scenario, {"x": x})
        marginal = posterior[f"new[{index}]"]
        expected = list(marginal.values()) if isinstance(marginal, dict) else [marginal.mean, marginal.sd or np.nan]
        assert actual == pytest.approx(expected, rel=1e-6, abs=1e-8, nan_ok=True)


@pytest.mark.parametrize("is_inline", [False, True])
def test_mean_of_a_covariate_stays_that_of_the_data(is_inline):
    mean = "a + b * (x - mean(x))" if is_inline else "a + b * (x - center)"
    variables = PRIORS | {"center": declare_derived("mean(x)"), "y": declare_per_row(f"Normal(mu={mean}, sigma=0.5)")}
    result = bp.solve(build_scenario(variables, {"x": X, "y": Y})).predict_rows([{"x": 50}, {"x": 60}])
    assert result["y.mean"].to_numpy() == pytest.approx(predict_line([50, 60], X.mean()).mean())


def test_known_and_new_groups(caplog):
    variables = {
        "effect": {"per": "site", "dist": "Normal(mu=0, sigma=1)"},
        "y": declare_per_row("Normal(mu=effect, sigma=1)"),
    }
    posterior = bp.solve(build_scenario(variables, {"site": ["north", "south"], "y": [2.0, -4.0]}))
    result = posterior.predict_rows([{"site": site} for site in ("South", "east", "north")])
    assert result["y.mean"].tolist() == pytest.approx([-2, 0, 1])
    assert (result["y.sd"] ** 2).tolist() == pytest.approx([1.5, 2, 1.5])
    assert "no site 'east'" in caplog.text


def test_row_counts_and_censored_data():
    variables = {"rate": "Gamma(alpha=2, beta=1)", "y": declare_per_row("Exponential(lam=rate * x)")}
    scenario = build_scenario(variables, {"x": [1, 2], "y": [1.5, ">2"], "n": [4, 1]}, row_counts="n")
    assert bp.solve(scenario).predict_rows([{"x": 4}])["y.mean"][0] == pytest.approx((1 + 6 + 4) / (6 - 1) / 4)


def test_rows_continue_a_sequence():
    result = bp.solve(bp.example("umbrella")).predict_rows(pd.DataFrame(index=range(3)))
    assert result["weather=rain"].tolist() == pytest.approx(0.5 + (621 / 703 - 0.5) * 0.4 ** np.arange(1, 4))
    with pytest.raises(bp.BayespplError, match="form a sequence"):
        bp.Updater(bp.example("umbrella")).predict([{"umbrella": "yes"}])


@pytest.mark.parametrize("uses_executor", [False, True])
def test_predict_mixes_covariates_and_evidence(uses_executor):
    rows = [{"x": 5}, {"x": 5, "y": 5.5}, {"x": 5, "y": 30}, {"x": 6, "y": ">7"}, {"x": 6, "a": 0.5}, {"x": 5}]
    with ThreadPoolExecutor(1) as executor:
        result = bp.Updater(LINE).predict(rows, executor=executor if uses_executor else None)
    assert list(result) == ["x", "y.mean", "y.sd", "log_evidence"]
    for row, (_, *actual) in zip(rows, result.to_numpy().tolist(), strict=True):
        cells = {name: value for name, value in row.items() if name != "a"}
        posterior, index = solve_with_row(LINE.observe({"a": row.get("a")}), cells)
        assert actual == pytest.approx(
            [posterior[f"y[{index}]"].mean, posterior[f"y[{index}]"].sd, posterior.log_evidence]
        )


def test_each_row_updates_the_parameters_on_its_own():
    result = bp.Updater(LINE).predict([{"x": 5, "y": 0}, {"x": 5}], ask=["b"])
    expected = [solve_with_row(LINE, {"x": 5, "y": 0})[0]["b"].mean, bp.solve(LINE)["b"].mean]
    assert result["b.mean"].tolist() == pytest.approx(expected)


def test_command(tmp_path, capsys):
    bp.save(LINE, tmp_path / "line.yaml")
    (tmp_path / "rows.csv").write_text("id,x\n007,5\n008,6\n")
    arguments = [str(tmp_path / name) for name in ("line.yaml", "rows.csv")]
    assert run_command(["predict", *arguments, "--output", str(tmp_path / "out.csv")]) == 0
    assert "Covariates from: x" in capsys.readouterr().err
    assert pd.read_csv(tmp_path / "out.csv")["y.sd"].tolist() == pytest.approx(predict_line([5, 6]).std())


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"y": 1}], {}, "needs the columns x"),
        ([{"x": 1}, {"x": None}], {}, r"\[1\], column x: a covariate cannot be missing"),
        ([{"x": "far"}], {}, "is not a number"),
        ([{"x": 1}], {"ask": "a"}, "ask must name `per: row` variables"),
        ([{"x": 1}], {"quantiles": [95]}, "between 0 and 1"),
    ],
)
def test_invalid_input(rows, options, message):
    with pytest.raises(bp.BayespplError, match=message):
        bp.solve(LINE).predict_rows(rows, **options)


def test_scenario_without_rows():
    with pytest.raises(bp.BayespplError, match="no variable has `per: row`"):
        bp.solve(bp.example("office")).predict_rows([{"sweater": "red"}])


def test_bulk_under_cubature():
    rng = np.random.default_rng(1)
    x, names = rng.normal(size=(330, 3)), ["x0", "x1", "x2"]
    variables = dict.fromkeys(["a", "b0", "b1", "b2"], "Normal(mu=0, sigma=1)")
    variables["y"] = declare_per_row("Bernoulli(p=logistic(a + b0 * x0 + b1 * x1 + b2 * x2))")
    y = (rng.random(30) < special.expit(x[:30, 0])).astype(int)
    posterior = bp.solve(build_scenario(variables, dict(zip(names, x[:30].T, strict=True)) | {"y": y}, ask=["a"]))
    assert "cubature" in posterior.method
    result = posterior.predict_rows(pd.DataFrame(x[30:], columns=names))
    # Importance sampling from the prior.
    design, coefficients = np.column_stack([np.ones(330), x]), rng.normal(size=(4, 400_000))
    weights = special.expit((2 * y - 1)[:, None] * (design[:30] @ coefficients)).prod(axis=0)
    expected = special.expit(design[30::20] @ coefficients) @ weights / weights.sum()
    assert result["y.mean"][::20].to_numpy() == pytest.approx(expected, abs=0.006)
