"""Contraction of arbitrary factors, compared with `numpy.einsum`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayesppl.exact.contraction.factor_graph import FactorGraph
from bayesppl.exact.contraction.sum_product import Contraction, FactorValues
from bayesppl.exact.discrete.evidence_batch import find_unique_rows


@st.composite
def factor_products(draw):
    """Generate factor products whose steps fall on both sides of MIN_VECTOR_WIDTH and CHUNK_SIZE."""
    sizes = draw(st.lists(st.sampled_from([2, 9, 1, 3, 7]), min_size=1, max_size=5))
    scope = st.lists(st.integers(0, len(sizes) - 1), unique=True, max_size=4)
    scopes, rng = draw(st.lists(scope, min_size=1, max_size=6)), np.random.default_rng(draw(st.integers(0, 99)))
    shapes = [(draw(st.sampled_from([1, 3])), *[sizes[variable] for variable in scope]) for scope in scopes]
    return scopes, sizes, [rng.random(shape) * (rng.random(shape) > 0.2) for shape in shapes]


def contract_with_einsum(scopes, sizes, tables, case):
    operands = [
        operand for table, scope in zip(tables, scopes, strict=True) for operand in (table[case % len(table)], scope)
    ]
    joint = np.einsum(*operands, np.ones(sizes), range(len(sizes)), range(len(sizes)))
    total = joint.sum()
    marginals = [np.einsum(joint, range(len(sizes)), scope) / (total or 1) for scope in scopes]
    return np.log(total) if total else -np.inf, marginals


@settings(max_examples=50)
@given(factor_products(), st.sampled_from([0, -2000]))
def test_factor_graph_batch_matches_einsum(product, shift):
    scopes, sizes, tables = product
    with np.errstate(divide="ignore"):
        inputs = [np.log(table) + shift for table in tables] if shift else tables
    log_totals, marginals = FactorGraph(scopes, sizes).compute_marginals(
        inputs, range(len(scopes)), log_space=bool(shift)
    )
    for case, actual_log_total in enumerate(log_totals):
        log_total, expected_marginals = contract_with_einsum(*product, case)
        assert actual_log_total == pytest.approx(log_total + shift * len(tables))
        assert all(
            np.allclose(actual[case], expected) for actual, expected in zip(marginals, expected_marginals, strict=True)
        )


@settings(max_examples=50)
@given(factor_products(), st.sampled_from([1, 1e-250]))
def test_contraction_matches_einsum_in_linear_and_log_space(backend, product, scale):
    scopes, sizes, tables = product
    factor_values = FactorValues(scale * np.concatenate([table[0] for table in tables], axis=None), {})
    actual_log_total, marginals = Contraction(scopes, sizes).compute_marginals(factor_values, np.arange(len(scopes)))
    log_total, expected_marginals = contract_with_einsum(*product, 0)
    assert actual_log_total == pytest.approx(log_total + len(scopes) * np.log(scale))
    assert np.allclose(marginals, np.concatenate(expected_marginals, axis=None))


@pytest.mark.parametrize("column_count", [3, 100])
def test_unique_rows_with_keys_beyond_64_bits(column_count):
    rng = np.random.default_rng(0)
    rows = np.repeat(rng.integers(-1, 3, (column_count, 40)), 5, axis=1)
    rows[-1] = rng.integers(-1, 3, 200)
    codes, inverse = find_unique_rows(list(rows), [3] * column_count, 200)
    assert (codes[:, inverse] == rows).all()
    assert codes.shape == np.unique(rows, axis=1).shape
