"""The traced log density, its gradient and the forward draws of every family, against the exact side and SciPy."""

import numpy as np
import pytest
from scipy import stats

import bayesppl as bp
from bayesppl.exact.hybrid.distributions.families import build_distribution
from bayesppl.mcmc.libraries import suppress_library_warnings
from bayesppl.mcmc.logdensity import kernels
from bayesppl.mcmc.logdensity.program import allocate_density_workspace
from bayesppl.mcmc.model.builder import build_model
from bayesppl.mcmc.tracing.batch import DrawBatch
from bayesppl.spec.ir.families import FAMILIES
from tests.exact.hybrid.distributions.test_far_tails import FAR_INTERVALS
from tests.families import FAMILY_TABLE, PARAMETERIZATIONS, format_call
from tests.mcmc.logdensity.test_density import compute_logdensity, trace_scenario


@pytest.fixture(autouse=True)
def suppress_warnings():
    with suppress_library_warnings():
        yield


def format_truncated_call(name, arguments):
    bounds = {key.removeprefix("truncation_"): value for key, value in arguments.items() if "truncation" in key}
    call = format_call(name, {key: value for key, value in arguments.items() if "truncation" not in key})
    return f"Truncated({call}, {', '.join(f'{key}={value}' for key, value in bounds.items())})" if bounds else call


def build_exact(name, parameters):
    family = f"Truncated[{name}]" if any("truncation" in key for key in parameters) else name
    return build_distribution(family, {key: np.array(float(value)) for key, value in parameters.items()})


def assert_traced_density_matches(name, parameters, is_far=False):
    """Perturb each real parameter at its own rate by a latent `u`, and observe a central quantile."""
    family, value = FAMILIES[f"Truncated[{name}]"], float(build_exact(name, parameters).compute_quantile(0.45))
    is_fixed = {
        key: family.parameters[key].constraint.is_integer or ("truncation" in key and (family.is_discrete or is_far))
        for key in parameters
    }
    rates = {key: 0 if is_fixed[key] else (index + 1) ** 2 / 100 for index, key in enumerate(parameters)}
    arguments = {key: f"{x} * (1 + {rates[key]} * u)" if rates[key] else x for key, x in parameters.items()}
    variables = {"u": {"dist": "Normal()"}, "y": {"dist": format_truncated_call(name, arguments)}}
    density, _ = trace_scenario(bp.Scenario.from_dict({"variables": variables, "observe": {"y": value}}))

    def compute_expected(u):
        distribution = build_exact(name, {key: x * (1 + rates[key] * u) for key, x in parameters.items()})
        return stats.norm.logpdf(u) + distribution.compute_log_density(np.array(value))

    position, gradient = np.zeros(1), np.zeros(1)
    assert compute_logdensity(density, position) == pytest.approx(compute_expected(0), abs=1e-7)
    kernels.evaluate_logdensity(density.program, allocate_density_workspace(density.program), position, gradient)
    expected_gradient = (compute_expected(1e-5) - compute_expected(-1e-5)) / 2e-5
    assert gradient[0] == pytest.approx(expected_gradient, rel=1e-4 if is_far else 1e-6, abs=1e-3 if is_far else 1e-6)


def truncate_example(name):
    parameters = {key: FAMILY_TABLE[name].parameters[key] for key in FAMILIES[name].parameterizations[0]}
    low, high = (float(build_exact(name, parameters).compute_quantile(level)) for level in (0.35, 0.9))
    return parameters | {"truncation_lower": low, "truncation_upper": high}


@pytest.mark.parametrize(("name", "keys"), PARAMETERIZATIONS)
def test_traced_density_and_gradient(name, keys):
    assert_traced_density_matches(name, {key: FAMILY_TABLE[name].parameters[key] for key in keys})


@pytest.mark.parametrize("name", FAMILY_TABLE)
def test_truncated_density_and_gradient(name):
    assert_traced_density_matches(name, truncate_example(name))


@pytest.mark.parametrize(
    ("name", "parameters", "low", "high"),
    [
        (name, parameters, *interval)
        for name, parameters, _, intervals in FAR_INTERVALS
        for interval in intervals[:2]
        if interval[1] != 1 and name not in ("BetaBinomial", "HyperGeometric")  # Those sum thousands of terms.
    ],
)
def test_truncation_in_far_tail(name, parameters, low, high):
    bounds = {key: x for key, x in (("truncation_lower", low), ("truncation_upper", high)) if np.isfinite(x)}
    assert_traced_density_matches(name, parameters | bounds, is_far=True)


@pytest.mark.parametrize("name", FAMILY_TABLE)
def test_truncated_draws_match_scipy(name):
    parameters, cdf = truncate_example(name), FAMILY_TABLE[name].reference.cdf
    model = build_model(
        bp.Scenario.from_dict({"variables": {"x": {"dist": format_truncated_call(name, parameters)}}})
    ).model
    batch = DrawBatch(model, {}, 2_000)
    batch.sample_variable(model["x"], np.random.default_rng(1))
    draws, low, high = batch[model["x"]], parameters["truncation_lower"], parameters["truncation_upper"]
    assert low <= draws.min() and draws.max() <= high
    points, mass_below = np.quantile(draws, [0.2, 0.5, 0.8], method="lower"), cdf(np.array(low - 1e-9))
    mass_below = cdf(np.array(low - 1)) if FAMILIES[name].is_discrete else mass_below
    expected = (cdf(points) - mass_below) / (cdf(np.array(high)) - mass_below)
    assert (draws[:, None] <= points).mean(axis=0) == pytest.approx(expected, abs=0.045)
