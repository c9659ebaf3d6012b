"""The statistics that the chain kernel records, against SciPy."""

import numpy as np
import pytest
from scipy import stats

from bayesppl.mcmc.libraries import suppress_library_warnings
from bayesppl.mcmc.logdensity.planner import build_marginal_density
from bayesppl.mcmc.model.builder import build_model
from bayesppl.mcmc.nuts.mass_matrix import ModeApproximation, stack_modes
from bayesppl.mcmc.nuts.runner import ChainState, run_chain
from bayesppl.spec.scenario import Scenario


@pytest.mark.parametrize("state_count", [2, 3])
def test_cached_logdensities_and_gradients_match_positions(state_count):
    # With this many rows of nearly equiprobable states, the product of the normalizers would overflow.
    y, shifts = np.random.default_rng(2).normal(size=1_500), np.arange(state_count) / 10
    components = {f"s{k}": f"Normal(mu=m + {shift}, sigma=exp(s))" for k, shift in enumerate(shifts)}
    variables = {
        **{name: {"dist": "Normal(mu=0, sigma=1)"} for name in ("m", "s")},
        "z": {"per": "row", "counts": dict.fromkeys(components, 1)},
        "y": {"per": "row", "given": "z", "dist": components},
    }
    scenario = Scenario.from_dict({"variables": variables, "data": [{"y": value} for value in y.tolist()]})
    with suppress_library_warnings():
        compiled_model = build_model(scenario)
        program = build_marginal_density(compiled_model, compiled_model.model.free_RVs, None).program

    def compute_expected(position):
        m, s = position
        likelihoods = stats.norm.pdf(y[:, None], m + shifts, np.exp(s)).mean(axis=1)
        return np.log(likelihoods).sum() + stats.norm.logpdf(position).sum()

    modes = stack_modes([ModeApproximation(np.zeros((1, 2)), np.full(2, 0.02), step_size=0.8)], 2)
    state = ChainState(np.zeros(2), np.random.default_rng(1))
    trace, _ = run_chain(program, modes, state, 20, target_acceptance_rate=0.8)
    assert len(np.unique(trace.logdensities)) > 10
    assert trace.logdensities == pytest.approx([compute_expected(position) for position in trace.positions], rel=1e-10)
    expected_gradients = [
        [(compute_expected(position + step) - compute_expected(position - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
        for position in trace.positions
    ]
    assert trace.gradients == pytest.approx(np.array(expected_gradients), abs=1e-4)
