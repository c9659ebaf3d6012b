"""Tabulation of one log-probability term over the discrete elements on which it depends."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from math import prod
from typing import NamedTuple

import numpy as np
from pytensor.tensor.variable import TensorVariable

from bayesppl.mcmc.gibbs.extraction.dependencies import EMPTY_SLOT, propagate_dependencies
from bayesppl.mcmc.gibbs.extraction.inputs import GraphInputs, Point, Site, align_batch_axis
from bayesppl.mcmc.gibbs.extraction.summands import build_constraint_terms, split_summands
from bayesppl.mcmc.graph.dispatch import is_soft_check
from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.graph.evaluator import GraphEvaluator
from bayesppl.mcmc.graph.indexing import BatchedArray, get_ndim

type Scope = tuple[int, ...]

MAX_EVALUATION_SIZE = 2**24
# A tensor of any length is accepted if each element is evaluated in at most this many states.
SMALL_BATCH_SIZE = 256
MAX_BATCH_NDIM = 24


class TermTables(NamedTuple):
    """One table per scope. `compute_log_values(point)` returns them flattened in C order and concatenated."""

    scopes: list[Scope]
    compute_log_values: Callable[[Point], np.ndarray]


def tabulate_jointly(evaluator: GraphEvaluator, inputs: GraphInputs) -> TermTables:
    """Tabulate the total of a term whose sites are all scalars, as one table with an axis per site."""
    sites = inputs.find_sites(evaluator)
    shape = tuple(len(site.support) for site in sites.values())
    (term,) = evaluator.outputs
    ndim = get_ndim(term)
    _check_batch_size(
        shape, np.size(evaluator.evaluate_outputs(inputs.build_reference_values(evaluator))[0]) if ndim else 1
    )
    states = {
        variable: align_batch_axis(np.array(site.support, site.dtype), axis, len(sites))
        for axis, (variable, site) in enumerate(sites.items())
    }
    evaluate = inputs.bind_states(evaluator, states)

    def compute_log_values(point: Point) -> np.ndarray:
        total = np.sum(evaluate(point)[0], axis=tuple(range(-ndim, 0)), dtype=float)
        return (total if total.shape == shape else np.broadcast_to(total, shape)).ravel()

    return TermTables([tuple(site.offset for site in sites.values())], compute_log_values)


def _check_batch_size(batch_shape: tuple[int, ...], term_size: int) -> None:
    size = prod(batch_shape) * term_size
    if len(batch_shape) > MAX_BATCH_NDIM or size > max(MAX_EVALUATION_SIZE, SMALL_BATCH_SIZE * term_size):
        raise UnsupportedGraphError(f"its table is too large: {size:,} evaluations over {len(batch_shape)} axes")


def tabulate_summands(evaluator: GraphEvaluator, inputs: GraphInputs) -> TermTables:
    """Tabulate the total of any term, by splitting it into summands and tabulating those elementwise."""
    discrete = evaluator.find_dependents(inputs.find_sites(evaluator))
    values = evaluator.evaluate_all(inputs.build_reference_values(evaluator))
    return tabulate_elementwise(split_summands(evaluator.outputs[0], values, discrete), inputs)


def tabulate_elementwise(summands: Sequence[TensorVariable], inputs: GraphInputs) -> TermTables:
    """Tabulate the total of `summands`, with one table per distinct dependency set of their elements.

    Graph coloring assigns one batch axis to discrete elements that never occur in the same scope,
    so the cost is linear in the length of the summands.
    """
    guards = _build_guards(GraphEvaluator(summands, inputs), inputs)
    evaluator = GraphEvaluator([*summands, *guards], inputs)
    sites, values = inputs.find_sites(evaluator), evaluator.evaluate_all(inputs.build_reference_values(evaluator))
    sources = {variable: site.dependencies for variable, site in sites.items()}
    dynamic = evaluator.find_dependents(inputs.find_dynamic_inputs(evaluator))
    dependencies = propagate_dependencies(evaluator, values, sources, dynamic)
    # A summand that depends on no site is retained only if it is constant: a value of -inf means impossible evidence.
    retained = [summand for summand in summands if summand in dependencies or summand not in dynamic]
    guards = [guard for guard in guards if guard in dependencies]
    shapes = [np.shape(values[summand]) for summand in retained]
    scopes = [
        _list_scopes(dependencies.get(tensor, np.full((1, *np.shape(values[tensor])), EMPTY_SLOT)))
        for tensor in retained + guards
    ]
    sizes = {element: len(site.support) for site in sites.values() for element in site.elements}
    colors = _color_elements({scope for tensor_scopes in scopes for scope in tensor_scopes}, sizes)
    batch_shape = _compute_batch_shape(colors, sizes)
    _check_batch_size(batch_shape, max(map(len, scopes), default=1))
    states = {variable: _enumerate_site_states(site, colors, batch_shape) for variable, site in sites.items()}
    evaluate = inputs.bind_states(GraphEvaluator(retained + guards, inputs), states)
    summand_scopes = scopes[: len(retained)]
    offsets, total_size = _compute_table_offsets([scope for group in summand_scopes for scope in group], sizes)
    scatters = [_build_scatter_indices(group, offsets, sizes, colors, batch_shape) for group in summand_scopes]

    def compute_log_values(point: Point) -> np.ndarray:
        results, total = evaluate(point), np.zeros(total_size)
        if any(np.any(guard) for guard in results[len(retained) :]):
            raise UnsupportedGraphError("a nested parameter check fails in some states")
        for result, shape, (source_indices, target_indices) in zip(results, shapes, scatters, strict=False):
            contributions = np.broadcast_to(result, batch_shape + shape).ravel()[source_indices]
            total += np.bincount(target_indices, contributions, total_size)
        return total

    return TermTables(list(offsets), compute_log_values)


def _build_guards(evaluator: GraphEvaluator, inputs: GraphInputs) -> list[TensorVariable]:
    """Return log-indicators of the parameter checks nested in the summands.

    A failure in one element sets the whole checked tensor to -inf, so the tables are valid only if none fails.
    """
    discrete = evaluator.find_dependents(inputs.find_sites(evaluator))
    checks = [node for _, node in evaluator.steps if is_soft_check(node.op)]
    conditions = [condition for node in checks for condition in node.inputs[1:] if condition in discrete]
    return build_constraint_terms(conditions)


def _list_scopes(slots: np.ndarray) -> list[Scope]:
    """Convert a dependency array, with axes (slot, *shape), to one sorted scope per element."""
    rows = np.sort(slots.reshape(len(slots), -1), axis=0).T.tolist()
    return [tuple(row[row.count(EMPTY_SLOT) :]) for row in rows]


def _color_elements(scopes: set[Scope], sizes: Mapping[int, int]) -> dict[int, int]:
    """Color the elements greedily in index order, so that those in a common scope have distinct colors."""
    lower_neighbors: dict[int, set[int]] = {}
    for scope in scopes:
        for position in range(1, len(scope)):
            lower_neighbors.setdefault(scope[position], set()).update(scope[:position])
    colors = dict.fromkeys(sizes, 0)
    for element in sorted(lower_neighbors):
        used_colors = {colors[neighbor] for neighbor in lower_neighbors[element]}
        colors[element] = next(color for color in count() if color not in used_colors)
    return colors


def _compute_batch_shape(colors: Mapping[int, int], sizes: Mapping[int, int]) -> tuple[int, ...]:
    lengths = [1] * (max(colors.values(), default=0) + 1)
    for element, color in colors.items():
        lengths[color] = max(lengths[color], sizes[element])
    return tuple(lengths)


def _enumerate_site_states(site: Site, colors: Mapping[int, int], batch_shape: tuple[int, ...]) -> np.ndarray:
    """Return values with axes (*batch, *site.shape), in which each element varies along the axis of its color."""
    site_colors = np.reshape([colors[element] for element in site.elements], site.shape)
    states = np.zeros((1,) * len(batch_shape) + site.shape, np.int64)
    for color in np.unique(site_colors).tolist():
        indices = np.minimum(np.arange(batch_shape[color]), len(site.support) - 1)
        aligned = BatchedArray(align_batch_axis(indices, color, len(batch_shape)), 0).expand_core_dims(len(site.shape))
        states = states + aligned * (site_colors == color)
    return (states + site.support[0]).astype(site.dtype)


def _compute_table_offsets(scopes: list[Scope], sizes: Mapping[int, int]) -> tuple[dict[Scope, int], int]:
    """Return the offset of each distinct scope's table, and the total size."""
    offsets, total_size = {}, 0
    for scope in dict.fromkeys(scopes):
        offsets[scope] = total_size
        total_size += prod([sizes[element] for element in scope])
    return offsets, total_size


def _build_scatter_indices(
    scopes: list[Scope],
    table_offsets: Mapping[Scope, int],
    sizes: Mapping[int, int],
    colors: Mapping[int, int],
    batch_shape: tuple[int, ...],
) -> tuple[np.ndarray, np.ndarray]:
    """Return flat indices into a batched summand, and the indices of the table entries to which they are added."""
    groups: dict[tuple[tuple[int, int], ...], list[int]] = {}
    for position, scope in enumerate(scopes):
        groups.setdefault(tuple([(colors[element], sizes[element]) for element in scope]), []).append(position)
    sources, targets = [np.zeros(0, int)], [np.zeros(0, int)]
    for axes, positions in groups.items():
        offsets = np.zeros(1, int)
        for color, size in axes:
            offsets = np.add.outer(offsets, np.arange(size) * prod(batch_shape[color + 1 :]) * len(scopes)).ravel()
        sources.append(np.add.outer(positions, offsets).ravel())
        starts = [table_offsets[scopes[position]] for position in positions]
        targets.append(np.add.outer(starts, range(len(offsets))).ravel())
    return np.concatenate(sources), np.concatenate(targets)
