"""Every declared family, in every parameterization, against PyMC's log-probability and numerical integration."""

from fractions import Fraction
from itertools import permutations

import numpy as np
import pytest
from scipy import integrate

import bayesppl as bp
from bayesppl.exact.hybrid.distributions.base import LOG_DENSITY_FLOOR
from bayesppl.exact.hybrid.distributions.conjugacy import CONJUGATE_PAIRS
from bayesppl.exact.hybrid.distributions.families import build_distribution, get_family
from bayesppl.exact.hybrid.distributions.truncated import TruncatedDistribution
from bayesppl.mcmc.libraries import pm, pytensor
from bayesppl.spec.ir.families import FAMILIES
from tests.families import FAMILY_TABLE, PARAMETERIZATIONS, TEST_VALUES, build_pymc_variable, format_call

FAMILIES_WITHOUT_MEAN = {"Cauchy", "HalfCauchy"}


@pytest.fixture(autouse=True)
def ignore_float_warnings():
    with np.errstate(all="ignore"):
        yield


def build_example(name, keys=None, **overrides):
    values = FAMILY_TABLE[name].parameters | overrides
    return build_distribution(name, {key: np.array(values[key]) for key in keys or FAMILIES[name].parameterizations[0]})


def integrate_raw_moments(distribution, low, high, has_point_mass):
    """Return the integrals of 1, x and x^2 against the density over [low, high]."""
    if distribution.is_integer:
        x = np.arange(max(low, -10), min(high, 500) + 1)
        return [np.exp(distribution.compute_log_density(x)) @ x**k for k in range(3)]
    low, high = max(low, distribution.compute_quantile(0.0)), min(high, distribution.compute_quantile(1.0))
    point_probability = np.exp(distribution.compute_log_density(np.array(0.0))) if has_point_mass and low == 0 else 0
    cusp = float(np.clip(distribution.get_cusp(), low, high))
    median = cusp if low < cusp < high else float(np.clip(distribution.compute_quantile(0.5), low, high))
    result = integrate.tanhsinh(
        lambda x, k: np.exp(distribution.compute_log_density(x)) * x**k,
        [[low], [median]],
        [[median], [high]],
        args=(np.arange(3),),
    )
    return result.integral.sum(axis=0) + np.array([point_probability, 0, 0])


def test_table_covers_all_families():
    templates = {FAMILIES[name].template_name for name in FAMILY_TABLE}
    assert templates | {"DiracDelta", "Flat", "HalfFlat"} == FAMILIES.keys()


@pytest.mark.parametrize("name", FAMILY_TABLE)
def test_class_matches_declaration(name):
    declaration, distribution, parameters = FAMILIES[name], build_example(name), FAMILY_TABLE[name].parameters
    assert parameters.keys() == declaration.parameters.keys()
    assert distribution.is_integer == declaration.is_discrete
    (low, high), (lower_bounds, upper_bounds) = declaration.support_bounds, declaration.select_bounds(parameters)
    assert distribution.get_support() == pytest.approx((max([low, *lower_bounds]), min([high, *upper_bounds])))


@pytest.mark.parametrize(("name", "keys"), PARAMETERIZATIONS)
def test_log_density_matches_pymc(name, keys):
    values = TEST_VALUES[FAMILIES[name].is_discrete]
    expected = pm.logp(build_pymc_variable(name, keys), values).eval(mode=pytensor.compile.Mode("py", None))
    actual = build_example(name, keys).compute_log_density(values)
    is_compared = ~((expected < -20) & (name == "SkewNormal"))  # PyMC's density cancels there.
    actual = np.where(actual < LOG_DENSITY_FLOOR, -np.inf, actual)
    assert actual[is_compared] == pytest.approx(expected[is_compared], rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("name", FAMILY_TABLE)
def test_tails_and_moments_match_scipy(name):
    distribution, expected = build_example(name), FAMILY_TABLE[name].reference
    values = np.concatenate([*TEST_VALUES.values(), [-np.inf, np.inf]])
    expected_cdf = expected.cdf(np.floor(values) if distribution.is_integer else values)
    assert distribution.compute_cdf(values) == pytest.approx(expected_cdf, abs=1e-10)
    assert np.exp(distribution.compute_log_sf(values)) == pytest.approx(1 - expected_cdf, abs=1e-10)
    if hasattr(expected, "stats") and name not in FAMILIES_WITHOUT_MEAN:
        assert distribution.compute_moments() == pytest.approx(expected.stats())


@pytest.mark.parametrize("name", FAMILY_TABLE)
@pytest.mark.parametrize("levels", [(0, 1), (0, 0.6), (0.7, 1), (0.1, 0.9)])
def test_interval_mass_and_moments_match_integration(name, levels):
    base = build_example(name)
    low, high = (np.array(base.compute_quantile(q) if 0 < q < 1 else (q - 0.5) * np.inf) for q in levels)
    mass, first, second = integrate_raw_moments(base, low, high, FAMILIES[name].point_mass is not None)
    distribution = base if levels == (0, 1) else TruncatedDistribution(base, low, high)
    assert np.exp(base.compute_log_mass(low, high)) == pytest.approx(mass, abs=1e-7)
    if name in FAMILIES_WITHOUT_MEAN and np.isinf(distribution.get_support()).any():
        assert not np.isfinite(distribution.compute_moments()).any()
    else:
        expected = (first / mass, second / mass - (first / mass) ** 2)
        assert distribution.compute_moments() == pytest.approx(expected, abs=1e-7)
    quantile = distribution.compute_quantile(0.3)
    if base.is_integer or quantile == FAMILIES[name].point_mass:
        assert distribution.compute_cdf(quantile - 1) < 0.3 <= distribution.compute_cdf(quantile)
    else:
        assert distribution.compute_cdf(quantile) == pytest.approx(0.3)


@pytest.mark.parametrize(
    "name",
    ["Bernoulli", "Binomial", "BetaBinomial", "Geometric", "DiscreteUniform", "HyperGeometric", "ZeroInflatedBinomial"],
)
def test_rational_mass_matches_log_density(name):
    parameters = {key: Fraction(str(FAMILY_TABLE[name].parameters[key])) for key in FAMILIES[name].parameterizations[0]}
    values = range(-3, 10)
    masses = [get_family(name).compute_rational_mass(Fraction(value), **parameters) for value in values]
    assert list(map(float, masses)) == pytest.approx(np.exp(build_example(name).compute_log_density(np.array(values))))


def build_conjugate_likelihood(pair, value):
    """Return the likelihood family with its conjugate parameter at the registered power of `value`."""
    keys = next(keys for keys in FAMILIES[pair.likelihood].parameterizations if pair.parameter in keys)
    return build_example(pair.likelihood, keys, **{pair.parameter: value ** CONJUGATE_PAIRS[pair]})


@pytest.mark.parametrize("pair", CONJUGATE_PAIRS, ids="-".join)
def test_conjugate_update_matches_bayes_rule(pair):
    prior_family, hyperparameters = get_family(pair.prior), np.array([3.5, 2.5])
    prior, observation = prior_family.from_hyperparameters(*hyperparameters), np.array(1.0)
    reference = build_conjugate_likelihood(pair, prior_family.reference_value)
    statistics = np.array(reference.compute_statistics(observation), dtype=float)

    def compute_log_likelihood(value):
        return build_conjugate_likelihood(pair, value).compute_log_density(observation)

    def compute_joint_density(value):
        return np.exp(prior.compute_log_density(value) + compute_log_likelihood(value))

    evidence = integrate.tanhsinh(compute_joint_density, *prior.get_support()).integral
    values = np.array([0.2, 0.5, 0.9])
    posterior = prior_family.from_hyperparameters(*(hyperparameters + statistics))
    assert np.exp(posterior.compute_log_density(values)) == pytest.approx(compute_joint_density(values) / evidence)
    log_ratio, expansion_point = prior_family.integrate_kernel(hyperparameters, statistics)
    assert np.exp(log_ratio + compute_log_likelihood(expansion_point)) == pytest.approx(evidence)
    if reference.has_predictive:
        predictive = reference.build_predictive(*hyperparameters)
        assert np.exp(predictive.compute_log_density(observation)) == pytest.approx(evidence)


@pytest.mark.parametrize("name", FAMILY_TABLE)
def test_truncated_likelihood_solves(name):
    example, keys = FAMILY_TABLE[name], FAMILIES[name].parameterizations[0]
    call = format_call(name, {key: example.parameters[key] for key in keys})
    value, upper = (float(build_example(name).compute_quantile(level)) for level in (0.4, 0.8))
    variables = {"untruncated": {"dist": call}, "truncated": {"dist": f"Truncated({call}, upper={upper})"}}
    scenario = bp.Scenario.from_dict({"variables": variables})
    untruncated, truncated = (
        bp.solve(scenario.observe({key: value}).asking(other)) for key, other in permutations(variables)
    )
    mass = example.reference.cdf(np.array(upper))
    assert untruncated.log_evidence - truncated.log_evidence == pytest.approx(np.log(mass), abs=1e-9)
    assert untruncated["truncated"].cdf(value) == pytest.approx(example.reference.cdf(np.array(value)) / mass)
