"""Independent joint draws of all variables of a lowered model."""

from collections.abc import Iterator, Sequence

import numpy as np

from bayesppl.exact.contraction.sampling import get_state_dtype
from bayesppl.exact.hybrid.engine.decomposition import InferenceContext, QueryDecomposition
from bayesppl.exact.hybrid.engine.draws import draw_latent_elements
from bayesppl.exact.hybrid.model.evaluator import Assignment, FactorEvaluator
from bayesppl.exact.hybrid.model.inlining import get_stick_node_name
from bayesppl.exact.hybrid.model.lowering import compute_pseudo_counts, get_table_node_name
from bayesppl.exact.hybrid.model.nodes import FactorKind, Node, build_factor
from bayesppl.exact.hybrid.queries.ancestral import draw_factor_elements, schedule_factors
from bayesppl.spec.ir.variables import DirichletCPD, ParametricCPD, Variable
from bayesppl.spec.quantities import Quantity

# Below this, 1 minus a stick fraction has fewer than three significant digits.
_MIN_RESOLVED_COMPLEMENT = 1e-13
# Draws are generated in chunks of about this many values, which bounds the temporary memory.
_CHUNK_CELL_COUNT = 2**23


class JointSampler:
    """Draws the ancestors of the evidence from their collapsed densities, then the other elements given them."""

    def __init__(self, context: InferenceContext) -> None:
        self._context, self._model = context, context.model
        self._densities = [
            density for density in QueryDecomposition(context, {}).get_densities() if density.plan.latent
        ]
        masks = {name: node.unknown_mask.copy() for name, node in self._model.nodes.items()}
        self._unknown_indices = {name: np.flatnonzero(mask) for name, mask in masks.items() if mask.any()}
        for density in self._densities:
            for name, indices in density.plan.latent.items():
                masks[name][indices] = False
        self._factors = list(schedule_factors(self._model, masks))

    def draw_quantities(self, quantities: Sequence[Quantity], count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Return `count` joint draws of each whole variable or table in `quantities`, with axes (draw, ...)."""
        chunks: list[list[np.ndarray]] = [[] for _ in quantities]
        for assignment in self._iterate_assignments(count, rng):
            for arrays, quantity in zip(chunks, quantities, strict=True):
                variable = quantity.variable
                arrays.append(
                    _draw_table(variable, assignment, rng)
                    if quantity.is_table
                    else _get_draws(variable, assignment, rng)
                )
        return [np.concatenate(chunks.pop(0)) for _ in quantities]

    def _iterate_assignments(self, count: int, rng: np.random.Generator) -> Iterator[Assignment]:
        """Yield `count` draws of all unknown elements, in chunks."""
        points = [self._context.get_quadrature(density).draw_points(count, rng) for density in self._densities]
        chunk_size = max(1, _CHUNK_CELL_COUNT // (1 + sum(map(len, self._unknown_indices.values()))))
        for start in range(0, count, chunk_size):
            size = min(chunk_size, count - start)
            layers = {
                name: ((indices, np.full((size, len(indices)), np.nan)),)
                for name, indices in self._unknown_indices.items()
            }
            assignment = Assignment(self._model, size, layers)
            for density, density_points in zip(self._densities, points, strict=True):
                for name, indices, values in draw_latent_elements(density, density_points[start : start + size], rng):
                    _store_values(assignment, name, indices, values)
            for factor in self._factors:
                values = draw_factor_elements(factor, assignment, rng)
                _store_values(assignment, factor.node.name, factor.element_indices, values)
            yield assignment


def _store_values(assignment: Assignment, name: str, element_indices: np.ndarray, values: np.ndarray) -> None:
    ((layer_indices, layer_values),) = assignment.layers[name]
    is_entire_array = len(element_indices) == len(layer_indices)
    layer_values[:, slice(None) if is_entire_array else layer_indices.searchsorted(element_indices)] = values


def _get_draws(variable: Variable, assignment: Assignment, rng: np.random.Generator) -> np.ndarray:
    """Return the values of all elements of `variable`. They stay floats if one is undefined or too large."""
    node = assignment.model.nodes[variable.name]
    values = np.broadcast_to(assignment.get_values(node.name, node.all_indices), (assignment.batch_size, node.size))
    if (sticks := assignment.model.nodes.get(get_stick_node_name(node.name))) is not None and sticks.is_table:
        values = _resolve_sticks(sticks, assignment, rng).reshape(values.shape)
    if node.is_integer and (np.abs(values) < 2.0**63).all():
        values = values.astype(get_state_dtype(len(variable.states)) if variable.states else np.int64)
    return values if variable.plate else values[:, 0]


def _resolve_sticks(node: Node, assignment: Assignment, rng: np.random.Generator) -> np.ndarray:
    """Convert the stick fractions `node` to tables (draw, row, state), and draw the complements lost to rounding.

    The likelihood is constant below `_MIN_RESOLVED_COMPLEMENT`, so a complement there follows the prior's power law.
    """
    exponents = np.empty((assignment.batch_size, node.size))
    for lowered_cpd, indices in node.split_by_cpd(node.all_indices):
        assert isinstance(cpd := lowered_cpd.cpd, ParametricCPD)
        factor = build_factor(assignment.model, FactorKind.DENSITY, node, lowered_cpd, indices)
        parameters = [row.parameters["beta"] for row in cpd.rows]
        exponents[:, indices] = FactorEvaluator(factor, assignment).evaluate_by_row(parameters)
    shape = assignment.batch_size, -1, node.table_shape[-1] - 1
    fractions, exponents = assignment.get_values(node.name, node.all_indices).reshape(shape), exponents.reshape(shape)
    small_complements = _MIN_RESOLVED_COMPLEMENT * np.exp(-rng.standard_exponential(fractions.shape) / exponents)
    complements = np.where(1 - fractions < _MIN_RESOLVED_COMPLEMENT, small_complements, 1 - fractions)
    ones = np.ones((*fractions.shape[:2], 1))
    return np.concatenate([ones, np.cumprod(complements, axis=-1)], axis=-1) * np.concatenate(
        [fractions, ones], axis=-1
    )


def _draw_table(variable: Variable, assignment: Assignment, rng: np.random.Generator) -> np.ndarray:
    """Return the Dirichlet table of `variable`, with axes (draw, *parent states, state)."""
    assert isinstance(variable.cpd, DirichletCPD)
    model, shape, state_count = assignment.model, variable.cpd.prior.shape, len(variable.states)
    if (table := model.nodes.get(get_table_node_name(variable.name))) is not None:
        return _resolve_sticks(table, assignment, rng).reshape(-1, *shape)
    # The table has at most one use, and was integrated out. The cell that this use selects gains one count.
    concentrations = np.tile(
        compute_pseudo_counts(variable.cpd).reshape(-1, state_count), (assignment.batch_size, 1, 1)
    )
    node = model.nodes[variable.name]
    for lowered_cpd in node.cpds:
        evaluator = FactorEvaluator(
            build_factor(model, FactorKind.DENSITY, node, lowered_cpd, node.all_indices), assignment
        )
        states = assignment.get_values(node.name, node.all_indices).astype(np.intp)
        concentrations[np.arange(assignment.batch_size)[:, None], evaluator.row_index, states] += 1
    # Gamma variates in log space. With stick breaking, a fraction that rounds to 1 would zero all later cells.
    exponentials = rng.standard_exponential(concentrations.shape)
    log_weights = np.log(rng.standard_gamma(concentrations + 1)) - exponentials / concentrations
    weights = np.exp(log_weights - log_weights.max(axis=-1, keepdims=True))
    return (weights / weights.sum(axis=-1, keepdims=True)).reshape(-1, *shape)
