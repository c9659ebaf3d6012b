"""Simulated annealing of a binary contraction tree by local rotations (Kalachev, Panteleev and Yung, 2021).

Nodes are numbered with the leaves first, and the last node is the root. A rotation rewrites ((kept, moved), sibling)
as ((kept, sibling), moved). Only the inner node's tensor changes, so a move takes time proportional to the ranks.
"""

from collections.abc import Sequence
from itertools import count

import numpy as np
from numpy import ndarray

from bayesppl.ordering.min_fill import INTRACTABLE_SIZE
from bayesppl.utils.jit import compile_kernel
from bayesppl.utils.progress import check_deadline

MAX_RANK = INTRACTABLE_SIZE.bit_length()
# The cost of a tree is in multiplications by BLAS. Storing, transposing and reloading an entry costs this many.
FLOPS_PER_ENTRY = 32
# The search stops when it has taken about half as long as the evaluation of its best tree would.
FLOPS_PER_MOVE = 600
# A tree that costs more than this after a tenth of the moves is unlikely to become feasible.
ABANDONED_COST = 1e13
INITIAL_SWEEP_COUNT = 100
MIN_INVERSE_TEMPERATURE, MAX_INVERSE_TEMPERATURE = 3, 30


def anneal_tree(
    children: Sequence[Sequence[int]],
    scopes: Sequence[Sequence[int]],
    sizes: Sequence[int],
    run_count: int,
    max_moves: int,
) -> list[list[int]]:
    """Search for a cheaper tree over the same leaves, in runs of growing length. The result is deterministic.

    Args:
        children: The two operands of each inner node.
        scopes: Variable indices of each node's tensor. Each variable is in at least two leaves, or in none.
        sizes: Cardinality of each variable.
        run_count: Number of evaluations over which the search is amortized.
        max_moves: Limit on the attempted rotations of all runs.

    Returns:
        The operands of each inner node of the cheapest tree found. A node's index can be below those of its operands.
    """
    ranks = np.array([len(scope) for scope in scopes], np.int64)
    axes = np.zeros((len(scopes), MAX_RANK), np.uint32)
    axes[np.arange(MAX_RANK) < ranks[:, None]] = [axis for scope in scopes for axis in scope]
    best_tree, float_sizes = (np.array(children, np.int64), axes, ranks), np.array(sizes, np.float64)
    kernel = compile_kernel(run_sweeps, error_model="numpy")
    best_cost, move_count = kernel(*best_tree, float_sizes, np.empty(0), 0, 0), 0
    for run in count():
        check_deadline()
        sweep_count = INITIAL_SWEEP_COUNT << run // 2
        move_count += sweep_count * len(children)
        if move_count > min(max_moves, run_count * best_cost / FLOPS_PER_MOVE):
            break
        if move_count > max_moves / 10 and best_cost > ABANDONED_COST:
            break
        tree = (best_tree[0].copy(), best_tree[1].copy(), best_tree[2].copy())
        schedule = np.geomspace(MIN_INVERSE_TEMPERATURE, MAX_INVERSE_TEMPERATURE, sweep_count)
        cost = kernel(*tree, float_sizes, schedule, run % 2, run)
        if cost < best_cost:
            best_tree, best_cost = tree, cost
    return best_tree[0].tolist()


def run_sweeps(
    children: ndarray,
    axes: ndarray,
    ranks: ndarray,
    sizes: ndarray,
    inverse_temperatures: ndarray,
    neighbor_weight: int,
    seed: int,
) -> float:
    """Attempt one rotation at each node for each inverse temperature, in place, and return the tree's cost.

    A move's energy is the log of the cost ratio of its two steps. With a `neighbor_weight` of 1, both costs include
    the four adjacent tensors, which lets small tensors move freely along large ones. That finds better trees for
    sparse irregular graphs, and worse ones for dense graphs.
    """
    leaf_count = len(ranks) - len(children)
    entry_counts, flop_counts = np.ones(len(ranks)), np.ones(len(ranks))
    for node in range(len(ranks)):
        for position in range(ranks[node]):
            entry_counts[node] *= sizes[axes[node, position]]
    # An axis is in a set if its stamp equals the current move's, so the sets are never cleared.
    in_moved, in_output, in_kept = np.zeros((3, len(sizes)), np.int64)
    new_axes = np.zeros(2 * MAX_RANK, np.uint32)
    stamp = 0
    for node in range(leaf_count, len(ranks)):
        left, right = children[node - leaf_count, 0], children[node - leaf_count, 1]
        stamp += 1
        for position in range(ranks[left]):
            in_kept[axes[left, position]] = stamp
        flop_counts[node] = entry_counts[left]
        for position in range(ranks[right]):
            if in_kept[axes[right, position]] != stamp:
                flop_counts[node] *= sizes[axes[right, position]]
    state = np.uint64(seed)  # Of a linear congruential generator with Knuth's MMIX constants.
    for inverse_temperature in inverse_temperatures:
        for node in range(len(ranks) - 1, leaf_count - 1, -1):
            state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            bits = np.int64(state >> np.uint64(32))
            side, inner_side = bits >> 31, (bits >> 30) & 1
            if children[node - leaf_count, side] < leaf_count:
                side = 1 - side
            inner, sibling = children[node - leaf_count, side], children[node - leaf_count, 1 - side]
            if inner < leaf_count:
                continue
            moved, kept = children[inner - leaf_count, inner_side], children[inner - leaf_count, 1 - inner_side]
            stamp += 1
            for position in range(ranks[moved]):
                in_moved[axes[moved, position]] = stamp
            for position in range(ranks[node]):
                in_output[axes[node, position]] = stamp
            rank, entry_count, inner_flops, outer_flops = 0, 1.0, 1.0, entry_counts[moved]
            for operand in (kept, sibling):
                for position in range(ranks[operand]):
                    axis = axes[operand, position]
                    if in_kept[axis] != stamp:
                        in_kept[axis] = stamp
                        inner_flops *= sizes[axis]
                        if in_moved[axis] == stamp or in_output[axis] == stamp:
                            new_axes[rank] = axis
                            rank += 1
                            entry_count *= sizes[axis]
                            if in_moved[axis] != stamp:
                                outer_flops *= sizes[axis]
            neighbor_entries = neighbor_weight * (
                entry_counts[node] + entry_counts[sibling] + entry_counts[moved] + entry_counts[kept]
            )
            old_cost = (
                flop_counts[node] + flop_counts[inner] + FLOPS_PER_ENTRY * (entry_counts[inner] + neighbor_entries)
            )
            new_cost = outer_flops + inner_flops + FLOPS_PER_ENTRY * (entry_count + neighbor_entries)
            uniform = (bits & 0x3FFFFFFF) / 2**30
            if rank > MAX_RANK or (new_cost > old_cost and (old_cost / new_cost) ** inverse_temperature < uniform):
                continue
            children[node - leaf_count, 1 - side], children[inner - leaf_count, inner_side] = moved, sibling
            for position in range(rank):
                axes[inner, position] = new_axes[position]
            ranks[inner], entry_counts[inner] = rank, entry_count
            flop_counts[inner], flop_counts[node] = inner_flops, outer_flops
    return flop_counts[leaf_count:].sum() + FLOPS_PER_ENTRY * entry_counts[leaf_count:].sum()
