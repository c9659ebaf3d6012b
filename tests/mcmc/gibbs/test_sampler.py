"""BlockSampler on explicit factors, against enumeration."""

from itertools import product

import numpy as np
import pytest
from scipy.special import expit, softmax

from bayesppl.errors import BayespplError
from bayesppl.mcmc.gibbs import kernels
from bayesppl.mcmc.gibbs.blocks import choose_blocks, compute_couplings
from bayesppl.mcmc.gibbs.factors import EmptySupportError, LogFactor, NoisyOrFactor
from bayesppl.mcmc.gibbs.layout import FactorLayout
from bayesppl.mcmc.gibbs.plans import plan_blocks, plan_independence_proposal
from bayesppl.mcmc.gibbs.rng import draw_rng_key
from bayesppl.mcmc.gibbs.sampler import BlockSampler
from bayesppl.mcmc.gibbs.sweeps import SweepSchedule, find_initial_state
from bayesppl.mcmc.gibbs.tuning import BlockTuner
from tests.mcmc.gibbs.enumeration import assert_matches_distribution, evaluate_factors

UNLIMITED = 2**20


def compute_log(weights):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(weights, float))


EQUALITY, INEQUALITY = compute_log(np.eye(2)), compute_log(1 - np.eye(2))


def generate_network(rng, variable_count=6):
    """Return sizes, CPTs with zeros plus two satisfiable likelihood factors, and one noisy-or."""
    sizes, factors, feasible_state = rng.integers(2, 4, variable_count).tolist(), [], []
    for variable in range(variable_count):
        scope = (*sorted(rng.permutation(variable)[:2].tolist()), variable)
        table = rng.random([sizes[v] for v in scope]) * (rng.random([sizes[v] for v in scope]) > 0.3)
        table[..., 0] += ~table.any(axis=-1)
        table /= table.sum(axis=-1, keepdims=True)
        feasible_state.append(int(table[tuple(feasible_state[v] for v in scope[:-1])].argmax()))
        factors.append(LogFactor(scope, compute_log(table)))
    for _ in range(2):
        scope = tuple(sorted(rng.permutation(variable_count)[:2].tolist()))
        table = rng.random([sizes[v] for v in scope]) * (rng.random([sizes[v] for v in scope]) > 0.2)
        table[feasible_state[scope[0]], feasible_state[scope[1]]] = 0.5
        factors.append(LogFactor(scope, compute_log(table)))
    effect, *causes = rng.permutation(variable_count)[:4].tolist()
    log_inhibitions = tuple(compute_log(rng.permutation([1, *rng.random(sizes[v] - 1)])) for v in causes)
    noisy_or = NoisyOrFactor(tuple(causes), log_inhibitions, effect, compute_log(rng.random((2, sizes[effect]))))
    return sizes, factors, [noisy_or]


def list_grid_edges(side):
    horizontal = [(v, v + 1) for v in range(side**2) if (v + 1) % side]
    return horizontal + [(v, v + side) for v in range(side**2 - side)]


def enumerate_states(sizes, factors, noisy_ors=()):
    states = np.array(list(product(*map(range, sizes))))
    return states, evaluate_factors(states, factors, noisy_ors)


def select_blocks(layout, max_message_size):
    return choose_blocks(compute_couplings(layout, layout.log_values), layout.sizes, max_message_size)


def run_sampler(sizes, factors, noisy_ors=(), max_cells=UNLIMITED, draw_count=4000, thinning=1):
    sampler = BlockSampler([range(size) for size in sizes], factors, noisy_ors, max_cells)
    log_values, rng = sampler.layout.log_values, np.random.default_rng(0)
    sampler.initialize_tuner(log_values)
    tuning = sampler.tune_blocks(log_values)
    schedule, state = sampler.get_schedule(tuning), sampler.create_initial_state(tuning, log_values, rng)
    workspace = schedule and schedule.create_workspace(sampler.layout, log_values)
    out = np.empty((len(sizes), draw_count * thinning), np.int64)
    sampler.generate_draws(schedule, workspace, state, draw_rng_key(rng), 0, out)
    return sampler, out[:, ::thinning].T


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("max_message_size", [1, 3, 9, UNLIMITED])
def test_sweep_leaves_posterior_invariant(seed, max_message_size):
    rng = np.random.default_rng(seed)
    network = generate_network(rng)
    states, log_probabilities = enumerate_states(*network)
    layout = FactorLayout(*network)
    gibbs_plan = plan_blocks(layout, select_blocks(layout, max_message_size))
    schedule = SweepSchedule(gibbs_plan, plan_independence_proposal(layout), proposal_period=seed % 2)
    workspace, out = schedule.create_workspace(layout, layout.log_values), np.empty((len(layout.sizes), 1), np.int32)
    before = states[rng.choice(len(states), 3000, p=softmax(log_probabilities))].astype(np.int32)
    after, key = before.copy(), draw_rng_key(rng)
    for sweep, state in enumerate(after):
        schedule.run_sweeps(state, workspace, key, sweep, out)
    assert gibbs_plan.steps[:, kernels.MESSAGE_SIZE].max() <= max_message_size
    assert (after != before).any(axis=1).mean() > 0.05, "the identity kernel is also invariant"
    assert_matches_distribution(after, states, log_probabilities)


@pytest.mark.parametrize("seed", range(20, 28))
@pytest.mark.parametrize(("max_cells", "thinning"), [(1, 60), (4, 20), (UNLIMITED, 1)])
def test_draws_match_posterior(seed, max_cells, thinning):
    network = generate_network(np.random.default_rng(seed))
    sampler, draws = run_sampler(*network, max_cells, thinning=thinning)
    assert sampler.is_single_block or max_cells < UNLIMITED
    assert_matches_distribution(draws, *enumerate_states(*network))


@pytest.mark.parametrize("max_cells", [2, UNLIMITED])
def test_conflicting_evidence_below_float_range(max_cells):
    factors = [LogFactor((0,), np.array([0, -5000.0])), LogFactor((2,), np.array([-5001.0, 0]))]
    factors += [LogFactor((0, 1), EQUALITY), LogFactor((1, 2), EQUALITY)]
    _, draws = run_sampler([2, 2, 2], factors, max_cells=max_cells)
    assert (draws == draws[:, :1]).all()
    assert draws.mean() == pytest.approx(expit(1), abs=0.03)


def test_product_of_many_messages_does_not_underflow():
    leaves = range(1, 801)
    factors = [LogFactor((0, leaf), EQUALITY) for leaf in leaves]
    factors += [LogFactor((leaf,), compute_log([0.01, 1] if leaf % 2 else [1, 0.01])) for leaf in leaves]
    _, draws = run_sampler([2] * 801, [*factors, LogFactor((0,), compute_log([0.3, 0.7]))])
    assert draws[:, 0].mean() == pytest.approx(0.7, abs=0.03)


def test_variables_with_many_states():
    rng = np.random.default_rng(0)
    table = rng.random((9, 37)) * (rng.random((9, 37)) > 0.3)
    network = [9, 37], [LogFactor((0, 1), compute_log(table))]
    assert_matches_distribution(run_sampler(*network, draw_count=30_000)[1], *enumerate_states(*network))


def test_unsatisfiable_cycle_raises():
    factors = [LogFactor(scope, INEQUALITY) for scope in [(0, 1), (1, 2), (0, 2)]]
    with pytest.raises(EmptySupportError):
        run_sampler([2, 2, 2], factors)
    with pytest.raises(BayespplError, match="no state with positive probability"):
        run_sampler([2, 2, 2], factors, max_cells=1)


def test_initial_states_are_feasible_and_dispersed():
    # Only two of the 2**40 states of this cycle are feasible.
    factors = [LogFactor((v, v + 1), EQUALITY) for v in range(39)] + [LogFactor((0, 39), EQUALITY)]
    layout, rng = FactorLayout([2] * 40, factors), np.random.default_rng(0)
    schedule = BlockTuner(layout, layout.log_values, max_cells=2).get_schedule(max_message_size=2, proposal_period=0)
    states = np.array([find_initial_state(layout, layout.log_values, schedule, rng) for _ in range(8)])
    assert (states == states[:, :1]).all()
    assert set(states[:, 0]) == {0, 1}


def test_each_deterministic_cycle_lies_in_one_block():
    side, weak = 8, compute_log([[1.2, 1], [1, 1.2]])
    cycles = [{v, v + 1, v + side, v + side + 1} for v in (9, 13, 41, 45)]
    edges = list_grid_edges(side)
    factors = [LogFactor(edge, EQUALITY if any(set(edge) <= cycle for cycle in cycles) else weak) for edge in edges]
    blocks = select_blocks(FactorLayout([2] * side**2, factors), max_message_size=4)
    assert set().union(*blocks) == set(range(side**2))
    assert all(any(cycle <= set(block) for block in blocks) for cycle in cycles)


def test_sweep_cost_is_linear_in_model_size():
    def compute_cost_per_variable(side):
        factors = [LogFactor(edge, compute_log([[2, 1], [1, 2]])) for edge in list_grid_edges(side)]
        layout = FactorLayout([2] * side**2, factors)
        return plan_blocks(layout, select_blocks(layout, max_message_size=8)).cost / side**2

    assert compute_cost_per_variable(32) < 1.2 * compute_cost_per_variable(16)
