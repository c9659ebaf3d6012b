"""The traced log density and its gradient, against PyMC, SciPy, enumeration and finite differences."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from bayesppl.mcmc.libraries import pytensor, suppress_library_warnings
from bayesppl.mcmc.logdensity import elimination, kernels
from bayesppl.mcmc.logdensity.planner import build_marginal_density
from bayesppl.mcmc.logdensity.program import allocate_density_workspace
from bayesppl.mcmc.model.builder import build_model
from bayesppl.mcmc.nuts.initialization import search_feasible_position
from bayesppl.mcmc.tracing.batch import DrawBatch
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.jit import compile_kernel
from tests.mcmc.specs import PARAMETERIZATIONS, SPECS, parse_scenario


@pytest.fixture(autouse=True)
def suppress_warnings():
    with suppress_library_warnings():
        yield


def trace_scenario(scenario):
    """Return the density of all free variables, and a feasible position."""
    compiled_model = build_model(scenario)
    density = build_marginal_density(compiled_model, compiled_model.model.free_RVs, None)
    return density, search_feasible_position(density.program, density.position_size, np.random.default_rng(1))


def compute_logdensity(density, position):
    return kernels.evaluate_logdensity(density.program, allocate_density_workspace(density.program), position)


def prepare_kernel(kernel, density, position):
    """Return the compiled `kernel`, and a workspace in which `position` has been evaluated."""
    workspace = allocate_density_workspace(density.program)
    kernels.evaluate_logdensity(density.program, workspace, position)
    return compile_kernel(kernel, kernels.HELPERS, **kernels.KERNEL_OPTIONS), workspace


def enumerate_states(density, position):
    """Return the model's values at `position` in every joint discrete state, and the log density of each."""
    supports = [
        range(len(support))
        for variable, support in density.marginalized.items()
        for _ in range(density.indices[variable].size)
    ]
    states = np.array(list(product(*supports)), dtype=np.int64)
    batch = density.constrain_draws(np.tile(position, (len(states), 1)), states)
    log_jacobians = sum(
        batch[mapping.log_jacobian].reshape(len(states), -1).sum(axis=1)
        for mapping in density.reparameterizations.values()
    )
    return batch, batch.compute_log_probability() + log_jacobians


def assert_gradient_matches_finite_differences(density, position):
    gradient = np.zeros(density.program.continuous_size)
    kernels.evaluate_logdensity(density.program, allocate_density_workspace(density.program), position, gradient)
    expected = [
        (compute_logdensity(density, position + step) - compute_logdensity(density, position - step)) / 2e-6
        for step in 1e-6 * np.eye(len(position))[: len(gradient)]
    ]
    assert gradient == pytest.approx(expected, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("name", SPECS)
def test_marginal_density_matches_enumerated_pymc_logp(name):
    density, position = trace_scenario(parse_scenario(SPECS[name]))
    batch, logdensities = enumerate_states(density, position)
    assert compute_logdensity(density, position) == pytest.approx(special.logsumexp(logdensities), rel=1e-10)
    assert_gradient_matches_finite_differences(density, position)

    model, map_index, point = density.model, logdensities.argmax(), {}
    for variable in model.free_RVs:
        transform = model.rvs_to_transforms[variable]
        transformed = transform.forward(variable, *variable.owner.inputs) if transform else variable
        point[model.rvs_to_values[variable]] = batch[transformed][map_index]
    python_mode = pytensor.compile.mode.Mode("py", None)
    pymc_logp = pytensor.function(list(point), model.logp(jacobian=False), mode=python_mode, accept_inplace=True)
    assert batch.compute_log_probability()[map_index] == pytest.approx(pymc_logp(*point.values()), rel=1e-7)


def test_discrete_states_follow_joint_conditional():
    density, position = trace_scenario(parse_scenario(SPECS["hidden chain"]))
    expected = special.softmax(enumerate_states(density, position)[1])
    sample_states, workspace = prepare_kernel(elimination.sample_discrete_states, density, position)
    draws, rng = np.zeros((50_000, 4), dtype=np.int32), np.random.default_rng(2)
    for states in draws:
        sample_states(density.program, workspace, rng, states)
    frequencies = np.bincount(np.ravel_multi_index(tuple(draws.T), (2,) * 4), minlength=16) / len(draws)
    assert frequencies == pytest.approx(expected, abs=0.008)
    assert not frequencies[expected == 0].any()


@pytest.mark.parametrize(
    ("template", "values", "scipy_spec"), PARAMETERIZATIONS, ids=[template for template, _, _ in PARAMETERIZATIONS]
)
def test_family_density_and_draws_match_scipy(template, values, scipy_spec):
    reference = getattr(stats, scipy_spec[0])(*scipy_spec[1:])
    model = build_model(Scenario.from_dict({"variables": {"x": {"dist": template.format(*values)}}})).model
    batch = DrawBatch(model, {}, 20_000)
    batch.sample_variable(model["x"], np.random.default_rng(3))
    draws, quantiles = batch[model["x"]], reference.ppf([0.1, 0.5, 0.9])
    assert (draws[:, None] <= quantiles).mean(axis=0) == pytest.approx(reference.cdf(quantiles), abs=0.015)
    expected = reference.logpmf(draws) if draws.dtype.kind == "i" else reference.logpdf(draws)
    assert batch.compute_log_probability() == pytest.approx(expected)

    # With random parameters, the density is recorded on the tape instead of being folded to a constant.
    distribution = template.format(*(f"{value} + shift ** 2 / 1000" for value in values))
    spec = {"variables": {"shift": {"dist": "Uniform(lower=0, upper=1)"}, "x": {"dist": distribution}}}
    for observe in ({}, {"x": float(reference.ppf(0.6))}):
        density, position = trace_scenario(Scenario.from_dict(spec | {"observe": observe}))
        expected = special.logsumexp(enumerate_states(density, position)[1])
        assert compute_logdensity(density, position) == pytest.approx(expected)
        assert_gradient_matches_finite_differences(density, position)


@pytest.mark.parametrize(("state_count", "sigma"), [(2, 1.0), (2, 0.01), (3, 5.0), (4, 0.02)])
def test_long_hidden_chain_matches_forward_algorithm(state_count, sigma):
    """The chain spans several blocks. It never returns to a state, whose weight can fall below the range of floats."""
    rng, states = np.random.default_rng(5), [f"s{index}" for index in range(state_count)]
    transitions = np.triu(rng.uniform(0.1, 1, (state_count, state_count)))
    transitions /= transitions.sum(axis=1, keepdims=True)
    y = np.concatenate([rng.normal(state_count - 1, sigma, 200), rng.normal(0, sigma, 600)])
    table = {
        state: dict(zip(states, row.tolist(), strict=True)) for state, row in zip(states, transitions, strict=True)
    }
    emissions = {state: f"Normal(mu={index} + shift, sigma={sigma})" for index, state in enumerate(states)}
    variables = {
        "shift": {"dist": "Normal()"},
        "z": {"per": "row", "states": states, "given": "previous z", "first": table["s0"], "p": table},
        "y": {"per": "row", "given": "z", "dist": emissions},
    }
    density, _ = trace_scenario(Scenario.from_dict({"variables": variables, "data": pd.DataFrame({"y": y})}))
    log_transitions, position = np.log(transitions), np.array([0.01])
    message = np.where(np.arange(state_count) == 0, 0.0, -np.inf)
    for log_likelihoods in stats.norm.logpdf(y[:, None], np.arange(state_count) + position, sigma):
        message = special.logsumexp(message[:, None] + log_transitions, axis=0) + log_likelihoods
    expected = special.logsumexp(message) + stats.norm.logpdf(position[0])
    assert compute_logdensity(density, position) == pytest.approx(expected, rel=1e-11)
    assert_gradient_matches_finite_differences(density, position)


def test_change_point_cost_is_linear_in_rows():
    def compute_cost(row_count):
        variables = {
            "change": {"dist": f"DiscreteUniform(lower=0, upper={row_count})"},
            "late": {"dist": "Exponential(lam=1)"},
            "y": {"per": "row", "dist": "Poisson(mu=where(row < change, 4, late))"},
        }
        rows = [{"y": count} for count in np.random.default_rng(4).poisson(5, row_count).tolist()]
        density, _ = trace_scenario(Scenario.from_dict({"variables": variables, "data": rows}))
        return density.program.cost

    assert compute_cost(10_000) < 11 * compute_cost(1_000)
