"""Annealed plans, state pruning and the scaled passes, compared with enumeration and closed forms."""

import math

import numpy as np
import pytest
from scipy.special import logsumexp

from bayesppl.exact.contraction import cutset, numba_backend, sum_product
from bayesppl.exact.contraction.plan import build_plan
from bayesppl.exact.contraction.state_pruning import find_domains
from bayesppl.exact.contraction.sum_product import Contraction, FactorValues
from bayesppl.ordering import annealing
from bayesppl.ordering.elimination import find_elimination_order


def build_grid_scopes(side):
    vertices = range(side * side)
    return [(k, k + 1) for k in vertices if (k + 1) % side] + [(k, k + side) for k in vertices[:-side]]


def build_random_product(seed, log_scale):
    """Return scopes, sizes and tables with maximum 1, whose logarithms spread over about `log_scale`."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 5, 9).tolist()
    scopes = [rng.permutation(8)[: rng.integers(4)].tolist() for _ in range(24)]
    shapes = [[sizes[variable] for variable in scope] for scope in scopes]
    tables = [np.asarray(np.exp(-log_scale * rng.random(shape)) * (rng.random(shape) > 0.05)) for shape in shapes]
    return scopes, sizes, tables


def assert_matches_enumeration(actual, scopes, sizes, tables):
    states = np.indices(sizes)
    with np.errstate(divide="ignore"):
        log_joint = sum(
            (np.log(table)[tuple(states[scope])] for scope, table in zip(scopes, tables, strict=True)), np.zeros(sizes)
        )
    log_total = logsumexp(log_joint)
    assert actual[0] == pytest.approx(log_total, rel=1e-12)
    joint = np.exp(log_joint - log_total) if log_total > -math.inf else np.zeros(sizes)
    expected = np.concatenate([np.einsum(joint, range(len(sizes)), scope) for scope in scopes], axis=None)
    assert actual[1] == pytest.approx(expected, rel=1e-9, abs=1e-100)
    is_impossible = np.concatenate(
        [~np.einsum(log_joint > -np.inf, range(len(sizes)), scope) for scope in scopes], None
    )
    assert not actual[1][is_impossible].any()


@pytest.mark.parametrize("budget_fraction", [1, 0.7])
@pytest.mark.parametrize("seed", range(6))
def test_annealed_plan_matches_enumeration(backend, monkeypatch, seed, budget_fraction):
    monkeypatch.setattr(cutset, "MIN_ANNEALED_COST", 0)
    monkeypatch.setattr(cutset, "MAX_ANNEALING_MOVES", 20_000)
    monkeypatch.setattr(cutset, "MAX_CUTSET_ANNEALING_MOVES", 5_000)
    monkeypatch.setattr(annealing, "FLOPS_PER_MOVE", 1e-3)
    scopes, sizes, tables = build_random_product(seed, 3)
    max_bytes = int(budget_fraction * Contraction(scopes, sizes).plan.peak_bytes)
    contraction = Contraction(scopes, sizes, max_bytes if budget_fraction < 1 else cutset.DEFAULT_MAX_BYTES)
    assert contraction.plan.peak_bytes <= max_bytes
    actual = contraction.compute_marginals(FactorValues(np.concatenate(tables, None), {}), np.arange(len(scopes)))
    assert_matches_enumeration(actual, scopes, sizes, tables)


def test_annealing_improves_on_min_fill_and_is_deterministic():
    scopes, sizes = build_grid_scopes(20), [2] * 400
    greedy = build_plan(scopes, sizes, find_elimination_order(scopes, sizes, max_operations=0).order)
    plan = Contraction(scopes, sizes).plan
    assert max(plan.tensor_sizes) <= 2**21  # The treewidth is 20.
    assert 2 * sum(plan.tensor_sizes) < sum(greedy.tensor_sizes)
    assert plan.steps == Contraction(scopes, sizes).plan.steps


@pytest.mark.parametrize("log_scale", [1, 100, 300, 700])
@pytest.mark.parametrize("seed", range(10))
def test_scaled_passes_match_enumeration(monkeypatch, seed, log_scale):
    """The larger scales underflow in linear space, and the largest can exceed the range of the scaled passes."""
    for name in ("MIN_DENSE_STEP_FLOPS", "MIN_DENSE_MATRIX_FLOPS"):
        monkeypatch.setattr(numba_backend, name, 0)
    monkeypatch.setattr(numba_backend, "MIN_DENSE_DIMENSION", 1 + seed % 2)
    monkeypatch.setattr(sum_product, "MIN_SCALED_FLOPS", 0)
    monkeypatch.setattr(sum_product, "MIN_DENSE_FLOPS_PER_ENTRY", 0)
    scopes, sizes, tables = build_random_product(seed, log_scale)
    contraction, values = Contraction(scopes, sizes), np.concatenate(tables, None)
    actual = contraction.compute_marginals(FactorValues(values, {}), np.arange(len(scopes)), use_numba=True)
    assert_matches_enumeration(actual, scopes, sizes, tables)
    if log_scale <= 100:
        subset = contraction.compiled_plan.compute_scaled_marginals(values, np.arange(3))
        assert subset[1] == pytest.approx(actual[1][: len(subset[1])], abs=1e-100)


def test_scaled_passes_detect_lost_dominant_state():
    """State 1 underflows in the product of the first four factors, and the last five make it dominant."""
    values = np.array([1, 1e-100] * 4 + [1e-100, 1] * 5)
    with pytest.raises(FloatingPointError):
        Contraction([[0]] * 9, [2]).compiled_plan.compute_scaled_marginals(values, np.arange(1))


def test_state_pruning_propagates_along_chain():
    scopes = [(k, k + 1) for k in range(50)] + [(50,)]
    supports = dict.fromkeys(range(50), np.eye(3, dtype=bool).tobytes()) | {50: bytes([1, 0, 1])}
    assert find_domains(scopes, [3] * 52, supports) == dict.fromkeys(range(51), (0, 2))
