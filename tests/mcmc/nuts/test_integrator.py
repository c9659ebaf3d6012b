"""The integrator, the U-turn criterion and the transitions alone, against closed-form flows and distributions."""

import numpy as np
import pytest
from scipy import stats

from bayesppl.mcmc.logdensity.program import allocate_density_workspace
from bayesppl.mcmc.nuts.kernel.integrators import take_leapfrog_step
from bayesppl.mcmc.nuts.kernel.metrics import whiten_gradient
from bayesppl.mcmc.nuts.kernel.termination import is_turning
from bayesppl.mcmc.nuts.mass_matrix import ModeApproximation, stack_modes
from bayesppl.mcmc.nuts.runner import ChainState, run_chain
from bayesppl.mcmc.nuts.state import FORCE, GRADIENT, MOMENTUM, POSITION, STEP_SIZE
from bayesppl.spec.scenario import Scenario
from tests.mcmc.logdensity.test_density import suppress_warnings, trace_scenario  # noqa: F401

METRIC = ModeApproximation(
    np.zeros((1, 2)), np.array([0.7, 1.3]), 1.0, low_rank_scales=np.array([0.4]), eigenvectors=np.array([[0.6, 0.8]])
)
INITIAL_POINT = np.array([0.3, -0.8, 1.1, 0.5])  # The position, then the momentum.


@pytest.fixture
def program():
    variables = {"a": {"dist": "Normal()"}, "b": {"dist": "Normal()"}, "y": {"dist": "Normal(mu=a * b, sigma=1)"}}
    return trace_scenario(Scenario.from_dict({"variables": variables, "observe": {"y": 1}}))[0].program


def compute_energy(point):
    return (point @ point + (1 - point[0] * point[1]) ** 2) / 2


def integrate_point(program, point, step_size, step_count):
    modes, state, (a, b) = stack_modes([METRIC], 2), np.zeros((5, 2)), point[:2]
    state[POSITION], state[MOMENTUM] = point[:2], point[2:]
    state[GRADIENT] = (1 - a * b) * np.array([b, a]) - point[:2]
    whiten_gradient(modes, 0, state[GRADIENT], state[FORCE])
    for _ in range(step_count):
        take_leapfrog_step(program, allocate_density_workspace(program), modes, 0, step_size, state)
    return np.concatenate([state[POSITION], state[MOMENTUM]])


def test_leapfrog_is_reversible(program):
    end, flip = integrate_point(program, INITIAL_POINT, 0.2, 15), np.array([1, 1, -1, -1])
    assert np.abs(end - INITIAL_POINT).max() > 0.5
    assert integrate_point(program, end, -0.2, 15) == pytest.approx(INITIAL_POINT, abs=1e-12)
    assert integrate_point(program, end * flip, 0.2, 15) * flip == pytest.approx(INITIAL_POINT, abs=1e-12)


def test_leapfrog_preserves_volume(program):
    jacobian = [
        integrate_point(program, INITIAL_POINT + step, 0.3, 5) - integrate_point(program, INITIAL_POINT - step, 0.3, 5)
        for step in 1e-6 * np.eye(4)
    ]
    assert np.linalg.det(np.array(jacobian) / 2e-6) == pytest.approx(1, abs=1e-7)


def test_energy_error_is_second_order(program):
    coarse, fine = (
        compute_energy(integrate_point(program, INITIAL_POINT, 1 / count, count)) - compute_energy(INITIAL_POINT)
        for count in (20, 40)
    )
    assert abs(coarse) < 0.01
    assert coarse / fine == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize("duration", [0.5, 2.0, 3.0, 3.3, 4.5, 6.0])
def test_circular_orbit_turns_after_half_period(duration):
    times = np.linspace(0, duration, 500)
    momenta, zeros = np.column_stack([np.cos(times), np.sin(times)]), np.zeros(2)
    assert is_turning(momenta.sum(axis=0), zeros, zeros, momenta[0], momenta[-1]) == (duration > np.pi)


@pytest.mark.parametrize("step_size", [0.07, 0.3])
def test_trajectory_length_follows_half_period(step_size):
    program = trace_standard_normal(30)
    modes, rng = (
        stack_modes([ModeApproximation(np.zeros((1, 30)), np.ones(30), step_size)], 30),
        np.random.default_rng(1),
    )
    trace, _ = run_chain(program, modes, ChainState(rng.normal(size=30), rng), 300)
    durations = trace.num_integration_steps * trace.statistics[:, STEP_SIZE]
    assert np.pi < np.median(durations) < 2 * np.pi
    assert durations.max() < 2.5 * np.pi


def trace_standard_normal(size):
    variables = {f"x{k}": {"dist": "Normal()"} for k in range(size)}
    return trace_scenario(Scenario.from_dict({"variables": variables}))[0].program


@pytest.mark.parametrize("step_size", [0.3, 1.4])
def test_step_rotates_standard_normal_exactly(step_size):
    program, state = trace_standard_normal(2), np.zeros((5, 2))
    position, momentum = INITIAL_POINT[:2], INITIAL_POINT[2:]
    state[POSITION], state[MOMENTUM], state[FORCE] = position, momentum, -position
    modes = stack_modes([ModeApproximation(np.zeros((1, 2)), np.ones(2), step_size)], 2)
    take_leapfrog_step(program, allocate_density_workspace(program), modes, 0, step_size, state)
    assert state[POSITION] == pytest.approx(np.cos(step_size) * position + np.sin(step_size) * momentum, abs=1e-14)
    assert state[MOMENTUM] == pytest.approx(np.cos(step_size) * momentum - np.sin(step_size) * position, abs=1e-14)


@pytest.mark.parametrize("integration_time", [0.0, 2.0], ids=["nuts", "hmc"])
@pytest.mark.parametrize("scale", [0.3, 1.0])
def test_transitions_preserve_skewed_distribution_under_wrong_metric(integration_time, scale):
    program = trace_scenario(Scenario.from_dict({"variables": {"x": {"dist": "Gamma(alpha=2, beta=1)"}}}))[0].program
    mode = ModeApproximation(np.zeros((1, 1)), np.array([scale]), 1.2, integration_time=integration_time)
    trace, _ = run_chain(program, stack_modes([mode], 1), ChainState(np.zeros(1), np.random.default_rng(1)), 200_000)
    assert stats.kstest(np.exp(trace.positions[:, 0]), stats.gamma(2).cdf).statistic < 0.008
    assert ((trace.num_integration_steps == 2).mean() > 0.5) == (integration_time > 0)
