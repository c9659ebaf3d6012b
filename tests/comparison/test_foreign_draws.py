"""Weighted draws, and draws as other programs store them."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import special

import bayesppl as bp
from bayesppl.mcmc.libraries import import_arviz
from tests.comparison import fault_models
from tests.comparison.samplers import build_independent_scenario, get_outcome, sample_categorical, sample_sprinkler

SHAPE, SMALL_SHAPE = (4, 50_000), (4, 1000)


def build_scalar_scenario(dist, **variables):
    return bp.Scenario.from_dict({"variables": {"x": {"dist": dist}, **variables}})


def print_and_parse(values, specifier="%.6g"):
    return np.array([float(specifier % value) for value in values.ravel().tolist()]).reshape(values.shape)


def test_log_weights_in_every_form(rng, tmp_path):
    scenario, draws = (
        fault_models.sample_importance.build_scenario(),
        fault_models.sample_importance.sample(rng, SMALL_SHAPE),
    )
    draws["log_weight"][0, 3] = -np.inf
    chain, draw = np.indices(SMALL_SHAPE).reshape(2, -1)
    frame = pd.DataFrame({"chain": chain, "draw": draw} | {name: values.ravel() for name, values in draws.items()})
    frame = frame.sample(frac=1, random_state=0)
    frame.to_csv(tmp_path / "draws.csv", index=False)
    reports = [
        bp.compare(scenario, {"x": draws["x"]}, log_weights=draws["log_weight"] + 1000),
        bp.compare(scenario, draws),
        bp.compare(scenario, tmp_path / "draws.csv"),
        bp.compare(scenario, frame.drop(columns="log_weight"), log_weights=frame["log_weight"]),
        bp.compare(scenario, xr.Dataset({name: (("draw", "chain"), values.T) for name, values in draws.items()})),
    ]
    weights = np.exp(draws["log_weight"])
    for report in reports:
        assert (get_outcome(report), report.notes) == (("inconclusive",), ())
        assert report.weights.effective_size == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
        assert report.sampled["x"]["mean"] == pytest.approx(reports[0].sampled["x"]["mean"])
    assert reports[0].sampled["x"]["mean"] == pytest.approx(np.average(draws["x"], weights=weights), abs=0.03)
    assert "Pareto k" in " ".join(repr(reports[0]).split())


def test_likelihood_weighting_agrees(sprinkler, rng):
    draws = sample_sprinkler(rng, 80_000, wet=False)
    with np.errstate(divide="ignore"):
        log_weights = np.log(1 - 0.1 ** (2.0 - draws["sprinkler"] - draws["rain"]))
    report = bp.compare(sprinkler, draws, log_weights=log_weights)
    assert (report.verdict, report.weights.pareto_k) == ("agree", None)


def test_heavy_tailed_weights_give_no_verdict(rng):
    """Under an exponential proposal of rate 10, the weights of Exponential(1) are Pareto with k = 0.9."""
    x = rng.exponential(0.1, SHAPE)
    report = bp.compare(build_scalar_scenario("Exponential(lam=1)"), {"x": x}, log_weights=9 * x)
    assert get_outcome(report) == ("inconclusive", "weights")
    assert report.weights.pareto_k == pytest.approx(0.9, abs=0.15)


@pytest.mark.parametrize(
    ("log_weights", "message"),
    [
        ([0, 1], "has 2 values"),
        ([0, np.nan, 0], "value 1 is nan"),
        ([-np.inf] * 3, "every log weight"),
        ("a", "numbers"),
    ],
)
def test_invalid_log_weights_raise(log_weights, message):
    with pytest.raises(bp.BayespplError, match=message):
        bp.compare(build_independent_scenario(x=[0.5, 0.5]), {"x": [0, 1, 1]}, log_weights=log_weights)


@pytest.mark.parametrize(
    ("settings", "marker"),
    [
        ("#     num_warmup = 30\n#     save_warmup = true\n", "# Adaptation terminated\n# Step size = 1\n"),
        ("#     num_warmup = 59\n#     save_warmup = 1\n#     thin = 2\n", ""),
        ("# warmup=30\n# save_warmup=1\n", ""),
    ],
)
def test_stan_warmup_rows_are_dropped(rng, tmp_path, settings, marker):
    rows = [f"-1,{value!r}\n" for value in [50.0] * 30 + rng.normal(size=200).tolist()]
    (tmp_path / "out.csv").write_text(f"{settings}lp__,x\n{''.join(rows[:30])}{marker}{''.join(rows[30:])}# Elapsed\n")
    report = bp.compare(build_scalar_scenario("Normal(mu=0, sigma=1)"), tmp_path / "out.csv")
    assert (report.verdict, report.draws, report.notes[0]) == (
        "inconclusive",
        200,
        "30 saved warm-up rows were dropped.",
    )


@pytest.mark.parametrize(
    ("dist", "method", "parameters", "specifier"),
    [
        ("Beta(alpha=20.5, beta=0.5)", "beta", (20.5, 0.5), "%.6g"),
        ("Beta(alpha=0.5, beta=20.5)", "beta", (0.5, 20.5), "%.6f"),
        ("Normal(mu=-20000.3, sigma=1)", "normal", (-20000.3, 1), "%.6g"),
        ("Poisson(mu=5000000)", "poisson", (5e6,), "%.6g"),
    ],
)
def test_printed_values_agree(rng, dist, method, parameters, specifier):
    x = print_and_parse(getattr(rng, method)(*parameters, SHAPE), specifier)
    report = bp.compare(build_scalar_scenario(dist), {"x": x})
    assert report.verdict == "agree" and report.notes[0].startswith("Compared as rounded to 6")


def test_derived_values_of_printed_inputs_agree(rng):
    scenario, x = build_scalar_scenario("Beta(alpha=20.5, beta=0.5)", y={"is": "1 - x"}), rng.beta(20.5, 0.5, SHAPE)
    assert bp.compare(scenario, {"x": print_and_parse(x)}).verdict == "agree"
    assert bp.compare(scenario, {"x": print_and_parse(x), "y": print_and_parse(1 - x)}).verdict == "agree"


def test_values_printed_too_coarsely_do_not_agree(rng):
    scenario = build_scalar_scenario("Normal(mu=123456, sigma=0.01)")
    assert bp.compare(scenario, {"x": np.full(SHAPE, 123456.0)}).verdict == "inconclusive"


def test_comparison_as_zero_and_one_is_true_at_one(rng):
    scenario, x = (
        build_scalar_scenario("Normal(mu=1, sigma=1)", positive={"is": "x > 0"}),
        rng.normal(1, 1, SMALL_SHAPE),
    )
    for values, options in [((x > 0) * 1, {}), ((x > 0) * 1.0, {"index_base": 1}), ((x <= 0) * 1, {"index_base": 0})]:
        report = bp.compare(scenario, {"x": x, "positive": values}, **options)
        assert (report.verdict, report.sampled["positive"]["yes"]) == ("inconclusive", (x > 0).mean())
    assert get_outcome(bp.compare(scenario, {"x": x, "positive": (x <= 0) * 1}))[0] == "disagree"


def test_arviz_extract(rng):
    arviz, scenario = import_arviz(), build_independent_scenario(x=[0.3, 0.7], y=[0.5, 0.5])
    draws = {"x": sample_categorical(rng, [0.3, 0.7], 500), "y": sample_categorical(rng, [0.5, 0.5], 500)}
    data = arviz.from_dict({"posterior": draws})
    assert bp.compare(scenario, arviz.extract(data)).events == bp.compare(scenario, draws).events
    assert bp.compare(scenario, arviz.extract(data, var_names="x")).compared == ("x",)
    subset = arviz.extract(data, num_samples=300, random_seed=1)
    report = bp.compare(scenario, subset)
    assert (report.draws, report.chains, report.sampled["x"]["b"]) == (300, 4, pytest.approx(float(subset["x"].mean())))


@pytest.mark.parametrize("cell", ["NA", "NaN", ""])
def test_missing_chain_cell_raises(tmp_path, cell):
    (tmp_path / "draws.csv").write_text(f"chain,draw,x\n1,1,a\n2,1,b\n{cell},2,a\n")
    with pytest.raises(bp.BayespplError, match="draws.csv:4.*every row must have a value for chain"):
        bp.compare(build_independent_scenario(x=[0.5, 0.5]), tmp_path / "draws.csv")


def test_chains_with_one_seed_count_once(rng):
    draws = {"x": np.repeat(sample_categorical(rng, [0.5, 0.5], 5000, 1), 40, axis=0)}
    report = bp.compare(build_independent_scenario(x=[0.5, 0.5]), draws)
    assert (report.verdict, report.draws, report.chains) == ("inconclusive", 5000, 1)


@pytest.mark.parametrize("subtracts_last_cell", [False, True])
def test_sparse_simplex_agrees_however_its_smallest_cells_round(rng, subtracts_last_cell):
    spec = {"variables": {"c": {"states": list("abc"), "dirichlet": 0.005}}, "observe": {"c": {"repeated": {"a": 7}}}}
    concentration, shape = np.array([7.005, 0.005, 0.005]), (4, 10_000, 3)
    log_gammas = np.log(rng.gamma(concentration + 1, size=shape)) + np.log(rng.random(shape)) / concentration
    table = special.softmax(log_gammas, axis=-1)
    if subtracts_last_cell:
        table[..., 2] = np.maximum(1 - table[..., 0] - table[..., 1], 0)
    report = bp.compare(bp.Scenario.from_dict(spec), {"c.p": table}, tolerance=0.03)
    assert report.verdict == "agree", report.reason
