from itertools import permutations
from math import prod

from hypothesis import given
from hypothesis import strategies as st

from bayesppl.ordering.elimination import find_elimination_order
from bayesppl.ordering.min_fill import INTRACTABLE_SIZE
from bayesppl.ordering.treewidth import exceeds_treewidth


@st.composite
def graphs(draw):
    sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=12))
    variables = st.integers(0, len(sizes) - 1)
    return draw(st.lists(st.lists(variables, unique=True, max_size=3), max_size=25)), sizes


def compute_table_sizes(order, scopes, sizes):
    """Return the size of the clique table at each step of eliminating in `order`."""
    scopes, table_sizes = [set(scope) for scope in scopes], []
    for variable in order:
        clique = {variable}.union(*(scope for scope in scopes if variable in scope))
        scopes = [scope for scope in scopes if variable not in scope] + [clique - {variable}]
        table_sizes.append(prod(sizes[member] for member in clique))
    return table_sizes


def build_grid(side):
    vertices = range(side * side)
    return [(k, k + 1) for k in vertices if (k + 1) % side] + [(k, k + side) for k in vertices[:-side]], [2] * len(
        vertices
    )


@given(graphs(), st.sets(st.integers(0, 11)))
def test_reported_cost_matches_order(graph, last):
    scopes, sizes = graph
    last = {variable for variable in last if variable < len(sizes)}
    order, total_size, max_table_size = find_elimination_order(scopes, sizes, last)
    table_sizes = compute_table_sizes(order, scopes, sizes)
    assert sorted(order) == list(range(len(sizes)))
    assert set(order[len(order) - len(last) :]) == last
    assert (total_size, max_table_size) == (sum(table_sizes), max(table_sizes))


def test_cycle_order_minimizes_largest_table():
    sizes = [2, 9, 3, 8, 2, 7]
    scopes = [(k, (k + 1) % 6) for k in range(6)]
    best = min(max(compute_table_sizes(order, scopes, sizes)) for order in permutations(range(6)))
    assert find_elimination_order(scopes, sizes).max_table_size == best


def test_trees_have_width_one():
    for parent in (lambda k: k - 1, lambda k: (k - 1) // 3, lambda k: 0):
        assert find_elimination_order([(parent(k), k) for k in range(1, 20_000)], [3] * 20_000).max_table_size == 9


def test_wheel_graph_has_width_three():
    size = 5000
    scopes = [(size, k, (k + 1) % size) for k in range(size)]
    assert find_elimination_order(scopes, [2] * (size + 1)).max_table_size == 16


def test_restarts_are_deterministic():
    assert find_elimination_order(*build_grid(14)) == find_elimination_order(*build_grid(14))


def test_intractable_graph_returns_complete_order():
    order, total_size, _ = find_elimination_order([range(80)], [2] * 90)
    assert total_size > INTRACTABLE_SIZE
    assert sorted(order) == list(range(90))


@given(graphs())
def test_treewidth_bound_never_exceeds_order_width(graph):
    scopes, sizes = graph
    neighbors = {v: {v}.union(*(scope for scope in scopes if v in scope)) for v in range(len(sizes))}
    assert not exceeds_treewidth(
        neighbors, find_elimination_order(scopes, [2] * len(sizes)).max_table_size.bit_length() - 2
    )


def test_treewidth_bound_rejects_chains_with_shared_causes():
    causes, chains = 80, 80
    links = [(k % causes, causes + k, causes + k + 1) for k in range(causes * chains) if (k + 1) % causes]
    order, _, max_table_size = find_elimination_order(links, [2] * (causes * (chains + 1)))
    assert max_table_size == INTRACTABLE_SIZE
    assert sorted(order) == list(range(causes * (chains + 1)))
