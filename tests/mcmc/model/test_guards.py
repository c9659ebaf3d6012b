"""A variable with no evidence at or below it leaves its ancestors unchanged, and is NaN where it is undefined."""

import numpy as np
import pytest
from scipy import stats

import bayesppl as bp
from bayesppl.mcmc.chains import start_chains
from bayesppl.mcmc.libraries import pm, pytensor, suppress_library_warnings
from tests.mcmc.specs import SPECS, parse_scenario

PYTHON_MODE = pytensor.compile.mode.Mode("py", None)
DOSE = 'dose: {dist: "DiscreteUniform(lower=1, upper=6)"}'
UNIFORM = 'u: {dist: "Uniform(lower=0, upper=1)"}'
COMPOUND = 'n: {dist: "Poisson(mu=1)"}, total: {dist: "Normal(mu=100 * n, sigma=20 * sqrt(n))"}'


def sample_spec(text, draw_count=2_500, **options):
    return start_chains(parse_scenario(text), seed=1, **options).draw_samples(draw_count)


@pytest.mark.parametrize(
    ("definition", "undefined_doses"),
    [
        ('dist: "Bernoulli(p=0.25 * dose)"', [5, 6]),
        ('dist: "Binomial(n=4 - dose, p=0.5)"', [5, 6]),
        ('dist: "DiscreteUniform(lower=3, upper=dose)"', [1, 2]),
        ('dist: "Uniform(lower=2.5, upper=dose)"', [1, 2]),
        ('dist: "Truncated(Poisson(mu=dose - 2.5), lower=1)"', [1, 2]),
        ('dist: "TruncatedNormal(mu=0, sigma=dose - 2.5, lower=3)"', [1, 2]),
        ('dist: "Triangular(lower=2.5, c=2.75, upper=dose)"', [1, 2]),
        ('dist: "Beta(mu=0.5, sigma=0.11 * dose)"', [5, 6]),
        ('dist: "Normal(mu=log(dose - 2), sigma=1)"', [1, 2]),
        ("states: [a, b], p: {a: 0.2 * dose + u / 10}", [5, 6]),
        ("is: u / (dose - 3)", [3]),
        ("is: (dose - 3 + u) ** 0.5", [1, 2]),
        ('is: "where(dose > 3, log(dose - 3 + u), 0)"', []),
    ],
)
def test_barren_child_is_undefined_exactly_where_invalid(definition, undefined_doses):
    draws = sample_spec(f"variables: {{{DOSE}, {UNIFORM}, child: {{{definition}}}}}")
    assert np.bincount(draws["dose"].ravel())[1:] / 10_000 == pytest.approx(np.full(6, 1 / 6), abs=0.015)
    assert np.array_equal(np.isnan(draws["child"]), np.isin(draws["dose"], undefined_doses))


def test_descendants_are_undefined_where_they_read_undefined_value():
    draws = sample_spec(f"""
variables:
  {DOSE}
  response: {{dist: "Bernoulli(p=0.25 * dose)"}}
  label: {{given: response, p: {{0: {{u: 0.2, v: 0.8}}, 1: {{u: 0.6, v: 0.4}}}}}}
  {UNIFORM}
  safe: {{is: "where(dose + u < 5, response, 0)"}}
""")
    assert np.array_equal(np.isnan(draws["label"]), draws["dose"] > 4)
    assert not np.isnan(draws["safe"]).any()


def test_pymc_log_probability_sums_to_prior_of_parent():
    model = bp.to_pymc(parse_scenario(f'variables: {{{DOSE}, response: {{dist: "Bernoulli(p=0.25 * dose)"}}}}'))
    with suppress_library_warnings():
        logp = model.compile_logp(mode=PYTHON_MODE)
        prior = pm.sample_prior_predictive(60, model=model, random_seed=1, compile_kwargs={"mode": PYTHON_MODE}).prior
    masses = [sum(np.exp(logp({"dose": dose, "response~guarded": k})) for k in (0, 1)) for dose in range(1, 7)]
    assert masses == pytest.approx([1 / 6] * 6)
    assert np.array_equal(np.isnan(prior["response"]), prior["dose"] > 4)


def test_pymc_gradient_is_finite_outside_domain():
    model = bp.to_pymc(parse_scenario('variables: {x: {dist: "Normal()"}, y: {dist: "Normal(mu=sqrt(x), sigma=x)"}}'))
    with suppress_library_warnings():
        assert model.compile_dlogp(mode=PYTHON_MODE)({"x": -2.0, "y~guarded": 0.5}) == pytest.approx([2, -0.5])


@pytest.mark.parametrize(
    "likelihood",
    [
        'y: {per: row, dist: "Poisson(mu=a + b * x)"}',
        'rate: {per: row, is: a + b * x}, y: {per: row, dist: "Poisson(mu=rate)"}',
        'n: {per: row, dist: "Poisson(mu=a + b * x)"}, y: {per: row, dist: "Binomial(n=n, p=1)"}',
    ],
)
def test_prediction_row_leaves_slope_unchanged(likelihood):
    draws = sample_spec(f"""
data: [{{x: 0, y: 6}}, {{x: 1, y: 5}}, {{x: 30}}, {{x: 2, y: 5}}, {{x: 3, y: 4}}]
variables: {{a: {{dist: "Normal(mu=5, sigma=3)"}}, b: {{dist: "Normal()"}}, {likelihood}}}
""")
    a, b = np.meshgrid(np.linspace(0, 15, 301), np.linspace(-4, 4, 321))
    weights = stats.norm.pdf(a, 5, 3) * stats.norm.pdf(b)
    for x, y in enumerate([6, 5, 5, 4]):
        weights *= stats.poisson.pmf(y, np.maximum(a + b * x, 0))
    assert draws["b"].mean() == pytest.approx(np.average(b, weights=weights), abs=0.06)
    assert np.array_equal(np.isnan(draws["y"][..., 2]), draws["a"] + 30 * draws["b"] < 0)


def test_forecast_rows_of_sequence_leave_parent_unchanged():
    draws = sample_spec("""
data: [{x: 0, z: a}, {x: 0, z: a}, {x: 1}, {x: 0}]
variables:
  q: {dist: "Uniform(lower=0, upper=1)"}
  z: {per: row, states: [a, b], given: previous z, first: {a: 0.5}, p: {a: {a: 0.5 + x * q}, b: {a: 0.1}}}
""")
    assert draws["q"].mean() == pytest.approx(0.5, abs=0.02)
    assert np.array_equal(np.isnan(draws["z"]), (draws["q"] > 0.5)[..., None] & [False, False, True, True])


def test_zero_scale_is_point_mass():
    draws = sample_spec(f"variables: {{{COMPOUND}}}")
    assert draws["n"].mean() == pytest.approx(1, abs=0.04)
    assert np.array_equal(draws["total"] == 0, draws["n"] == 0)


@pytest.mark.parametrize(
    ("evidence", "compute_likelihood"),
    [
        ("y: 40", lambda n: stats.norm.pdf(40, 100 * n, np.sqrt(400 * n + 900))),
        ("total: {below: 90}", lambda n: stats.norm.cdf(90, 100 * n, 20 * np.sqrt(n) + 1e-9)),
    ],
)
def test_zero_scale_is_point_mass_above_evidence(evidence, compute_likelihood):
    child = 'y: {dist: "Normal(mu=total, sigma=30)"}'
    draws = sample_spec(f"{{variables: {{{COMPOUND}, {child}}}, observe: {{{evidence}}}}}")
    weights = stats.poisson.pmf(np.arange(10), 1) * compute_likelihood(np.arange(10))
    assert (draws["n"] == 0).mean() == pytest.approx(weights[0] / weights.sum(), abs=0.04)


def test_prior_beyond_range_of_integers_is_drawn():
    draws = sample_spec("""
variables:
  beta: {dist: "Gamma(alpha=0.01, beta=1)"}
  theta: {dist: "Gamma(alpha=2, beta=beta)"}
  x: {dist: "Poisson(mu=theta)"}
  k: {dist: "Binomial(n=x, p=0.25)"}
""")
    is_large = draws["theta"] > 1e20
    assert is_large.mean() == pytest.approx(stats.betaprime.sf(1e20, 2, 0.01), abs=0.02)
    assert draws["k"][is_large] == pytest.approx(draws["theta"][is_large] / 4, rel=1e-6)


@pytest.mark.parametrize("name", ["mixture", "groups", "hidden chain", "mixed families", "random walk"])
def test_valid_parameters_get_no_guard(name):
    assert not [key for key in bp.to_pymc(parse_scenario(SPECS[name])).named_vars if key.endswith("~guarded")]


@pytest.mark.parametrize(
    ("distribution", "value"),
    [
        ("Gamma(alpha=0.5 + n, beta=3)", 0),
        ("Gamma(mu=1 + n, sigma=2)", 0),
        ("Beta(alpha=2 + n, beta=0.5)", 1),
        ("Normal(mu=5 + 100 * n, sigma=sqrt(n))", 5),
    ],
)
def test_observation_with_infinite_density_raises(distribution, value):
    spec = f'variables: {{n: {{dist: "Poisson(mu=1)"}}, y: {{dist: "{distribution}"}}}}\nobserve: {{y: %s}}'
    bp.to_pymc(parse_scenario(spec % 0.5))
    with pytest.raises(bp.BayespplError, match=f"y={value} has an infinite density"):
        bp.sample(parse_scenario(spec % value))


def test_pole_of_unselected_row_is_accepted():
    bp.to_pymc(
        parse_scenario("""
data: [{k: a, y: 1}, {k: b, y: 0}]
variables: {y: {per: row, given: k, dist: {a: "Gamma(alpha=0.5, beta=1)", b: "Exponential(lam=1)"}}}
""")
    )


@pytest.mark.parametrize(
    ("boundary", "interior", "value", "likelihood"),
    [
        ("NegativeBinomial(p=1, n=2)", "NegativeBinomial(p=0.5, n=2)", 0, 0.25),
        ("NegativeBinomial(mu=0, alpha=2)", "NegativeBinomial(mu=2, alpha=2)", 0, 0.25),
        ("Poisson(mu=0)", "Poisson(mu=1)", 0, np.exp(-1)),
        ("Geometric(p=1)", "Geometric(p=0.25)", 1, 0.25),
        ("Binomial(n=2, p=1)", "Binomial(n=2, p=0.5)", 2, 0.25),
        ("Binomial(n=0, p=0)", "Binomial(n=2, p=0.5)", 0, 0.25),
    ],
)
@pytest.mark.parametrize("is_observed", [True, False])
def test_boundary_parameter_gives_point_mass(boundary, interior, value, likelihood, is_observed):
    draws = sample_spec(f"""
variables:
  z: {{p: {{a: 0.5, b: 0.5}}}}
  y: {{given: z, dist: {{a: "{boundary}", b: "{interior}"}}}}
{f"observe: {{y: {value}}}" if is_observed else ""}
""")
    states = draws["z"] if is_observed else draws["z"][draws["y"] == value]
    assert (states == 0).mean() == pytest.approx(1 / (1 + likelihood), abs=0.02)


def test_decimal_comparison_is_exact():
    draws = sample_spec('variables: {n: {dist: "Poisson(mu=3)"}, low: {is: n * 0.1 <= 0.3}}')
    assert np.array_equal(draws["low"] == 0, draws["n"] <= 3)


@pytest.mark.parametrize(
    ("distribution", "undefined_doses"),
    [
        ("Dirichlet(a=[dose - 2, 1])", [1, 2]),
        ("Multinomial(n=4 - dose, p=[0.5, 0.5])", [5, 6]),
        ("Multinomial(n=3, p=[0.25 * dose, 1 - 0.25 * dose])", [5, 6]),
        ("Multinomial(n=3, p=[0.25 * dose, 0.5])", [1, 3, 4, 5, 6]),
        ("MvNormal(mu=[log(dose - 2), u], cov=[[1, 0], [0, 1]])", [1, 2]),
        ("MvNormal(mu=0, cov=[[1, 0], [0, dose - 2]])", [1, 2]),
        ("MvNormal(mu=0, cov=[[4, dose, 0], [dose, 5, 0], [0, 0, 1]])", [5, 6]),
        ("MvNormal(mu=0, tau=[[4, dose], [dose, 5]])", [5, 6]),
        ("MvNormal(mu=0, chol=[[1, 0], [u, dose - 3]])", [3]),
    ],
)
def test_barren_vector_is_undefined_exactly_where_invalid(distribution, undefined_doses):
    scenario = parse_scenario(
        f'variables: {{{DOSE}, {UNIFORM}, x: {{dist: "{distribution}"}}, '
        f'y: {{dist: "Dirichlet(a=[1 + abs(x[0]), 1])"}}}}'
    )
    draws = start_chains(scenario, seed=1).draw_samples(50)
    expected = np.isin(draws["dose"], undefined_doses)[..., None]
    assert (np.isnan(draws["x"]) == expected).all()
    assert (np.isnan(draws["y"]) == expected).all()
    model = bp.to_pymc(scenario)
    with suppress_library_warnings():
        compute_logp, point = model.compile_logp(mode=PYTHON_MODE), model.initial_point()
    points = [point | {"x~component0": np.array(count)} for count in range(4)] if "Multi" in distribution else [point]
    for dose in range(1, 7):
        assert any(np.isfinite(compute_logp(candidate | {"dose": np.array(dose)})) for candidate in points)


def test_only_unobserved_vectors_are_guarded():
    draws = sample_spec(f"""
data: [{{a: 0.5, b: 0.5, limit: 1}}, {{a: null, b: null, limit: 4}}]
variables:
  {DOSE}
  x: {{per: row, components: [a, b], dist: "Dirichlet(a=[dose - limit, 1])"}}
""")
    # The observed vector has the density a / 2^(a - 1), with a = dose - 1.
    expected = np.arange(6) / 2.0 ** np.arange(6)
    assert np.bincount(draws["dose"].ravel())[1:] / 10_000 == pytest.approx(expected / expected.sum(), abs=0.02)
    assert np.array_equal(np.isnan(draws["x"]).sum(axis=-1), 2 * (draws["dose"] <= 4))


def test_valid_vectors_need_no_guard():
    scenario = parse_scenario("""
variables:
  theta: {dist: "Dirichlet(a=[1, 2, 3])"}
  counts: {dist: "Multinomial(n=5, p=theta)"}
  scale: {dist: "HalfNormal(sigma=1)"}
  x: {dist: "MvNormal(mu=0, cov=[[scale, 0], [0, 1]])"}
""")
    assert {rv.name for rv in bp.to_pymc(scenario).free_RVs} == {"theta", "counts", "scale", "x"}


def test_pymc_sample_leaves_the_ancestors_of_guarded_variables_unchanged():
    scenario = parse_scenario("""
variables:
  a: {dist: "Normal(mu=0, sigma=1)"}
  b: {dist: "Normal(mu=0, sigma=1)"}
  scalar: {dist: "Normal(mu=sqrt(a) / 10, sigma=1)"}
  vector: {dist: "MvNormal(mu=[sqrt(b) / 10, 0], cov=[[1, 0], [0, 1]])"}
""")
    with bp.to_pymc(scenario), suppress_library_warnings():
        draws = pm.sample(600, tune=300, chains=1, random_seed=1, progressbar=False).posterior
    for parent, child in (("a", "scalar"), ("b", "vector")):
        is_negative = draws[parent] < 0
        assert float(is_negative.mean()) == pytest.approx(0.5, abs=0.1)
        assert (draws[child].isnull() == is_negative).all()
