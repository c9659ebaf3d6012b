"""The functions of the quadrature axes at whose roots an integrand can jump or have a narrow peak.

They come from the operators in each factor's expressions, from the bounds of its support and of its parameters, and
from the parameter values at which the likelihood of an observed value peaks.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import filterfalse

import numpy as np

from bayesppl.errors import build_no_exact_answer_error
from bayesppl.exact.hybrid.distributions.families import build_distribution
from bayesppl.exact.hybrid.distributions.maximization import maximize_unimodal
from bayesppl.exact.hybrid.model.affine import is_affine
from bayesppl.exact.hybrid.model.critical_expressions import (
    CriticalExpression,
    build_difference,
    iterate_critical_expressions,
    split_root_factors,
)
from bayesppl.exact.hybrid.model.evaluator import ARRAY_OPERATIONS
from bayesppl.exact.hybrid.model.inlining import NAME_SEPARATOR, ONE
from bayesppl.exact.hybrid.model.interval_arithmetic import INTERVAL_OPERATIONS, Enclosure, build_hull
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.model.nodes import ElementKey, Factor, FactorKind, LoweredModel
from bayesppl.exact.hybrid.model.patterns import depends_on, extract_comparison, split_branches
from bayesppl.spec.ir.expressions import (
    Constant,
    Expression,
    Leaf,
    NumericValue,
    Operation,
    Reference,
    StateLookup,
    evaluate_expression,
    iter_references,
)
from bayesppl.spec.ir.families import FAMILIES
from bayesppl.spec.ir.variables import DeterministicCPD, Distribution, ExpressionCPD, ParametricCPD, iter_expressions
from bayesppl.spec.ir.zero_scale import get_location_and_scale

# A function with at most this many terms is searched on every line, and intersected with the others.
MAX_FEW_TERMS = 8
_MAX_TERMS = 2**23
_RELATIVE_STEPS = 2.0 ** -np.arange(0, 40, 2)[:, None]


@dataclass(frozen=True, eq=False)
class CriticalFunction:
    """A critical expression, with one term for each distinct combination of its inputs that are not axes.

    In all methods, `points` holds an array or an enclosure for each axis, and `terms` broadcasts with them.

    Attributes:
        critical: The expression and those that enclose it.
        axes: The axis that each remaining reference reads.
        constants: The value of each other reference, with axes (term,).
        term_count: The number of terms.
    """

    critical: CriticalExpression
    axes: Mapping[Reference, int]
    constants: Mapping[Reference, np.ndarray]
    term_count: int

    @property
    def is_jump(self) -> bool:
        return not self.critical.enclosing

    @property
    def is_smooth(self) -> bool:
        """Whether the function marks a peak or a kink, and not a jump or a point within a compared value."""
        enclosing = self.critical.enclosing
        return bool(enclosing) and not any(isinstance(e, Operation) and e.operator.is_boolean for e in enclosing)

    def find_axes(self, *expressions: Expression) -> set[int]:
        """Return the axes that `expressions` read."""
        return {self.axes[ref] for item in expressions for ref in iter_references(item) if ref in self.axes}

    def _evaluate_leaf(self, points: Sequence[np.ndarray], terms: np.ndarray, leaf: Leaf) -> np.ndarray:
        if isinstance(leaf, Constant):
            return np.asarray(float(leaf.value))
        if leaf.reference in self.axes:
            return points[self.axes[leaf.reference]]
        values = self.constants[leaf.reference][terms]
        return np.array(leaf.numbers, dtype=float)[values.astype(np.intp)] if isinstance(leaf, StateLookup) else values

    def evaluate_terms(self, expression: Expression, points: Sequence[np.ndarray], terms: np.ndarray) -> np.ndarray:
        """Return the value of `expression`, which is the root expression or an enclosing one."""
        return evaluate_expression(expression, partial(self._evaluate_leaf, points, terms), ARRAY_OPERATIONS)

    def bound_terms(self, points: Sequence[Enclosure], terms: np.ndarray) -> Enclosure:
        """Return an enclosure of the root expression."""

        def bound_leaf(leaf: Leaf) -> Enclosure:
            if not isinstance(leaf, Constant) and leaf.reference in self.axes:
                return points[self.axes[leaf.reference]]
            return build_hull(self._evaluate_leaf((), terms, leaf))

        return evaluate_expression(self.critical.root_expression, bound_leaf, INTERVAL_OPERATIONS)


def _is_linear_comparison(factor: Factor) -> bool:
    """Return whether `factor` is a queried half-space, which its pushforward integrates exactly."""
    cpd = factor.lowered_cpd.cpd
    if factor.kind is not FactorKind.PREDICTION or not isinstance(cpd, DeterministicCPD):
        return False
    difference = extract_comparison(cpd.expression) if factor.node.is_categorical else None
    return difference is not None and is_affine(difference, factor.lowered_cpd.variables)


def has_critical_operators(factor: Factor) -> bool:
    """Return whether the expressions of `factor` have a critical subexpression in any of its variables."""
    lowered_cpd = factor.lowered_cpd
    if _is_linear_comparison(factor):
        return False
    expressions = (*lowered_cpd.selectors, *iter_expressions(lowered_cpd.cpd))
    return any(any(iterate_critical_expressions(item, lowered_cpd.variables)) for item in expressions)


def collect_critical_functions(
    model: LoweredModel,
    factors: Sequence[Factor],
    axes: Sequence[ElementKey],
    supports: Sequence[Enclosure],
    reference_point: np.ndarray,
) -> list[CriticalFunction]:
    """Return the critical functions of `factors` that can change sign.

    Args:
        model: The lowered model, with the supports of its counts.
        factors: The factors of the integrand, and the predictions.
        axes: The element of each axis.
        supports: The support of each axis.
        reference_point: Typical values of the axes, at which the peak of a likelihood is located.
    """
    functions: dict[object, CriticalFunction] = {}
    for factor in filterfalse(_is_linear_comparison, factors):
        for inputs in _group_by_axes(model, factor, axes):
            for critical in dict.fromkeys(inputs.iterate_critical_expressions(reference_point)):
                for function in inputs.build_functions(critical, supports):
                    arrays = tuple(array.tobytes() for array in function.constants.values())
                    functions[function.critical, tuple(function.axes.items()), arrays] = function
    return list(functions.values())


def _group_by_axes(model: LoweredModel, factor: Factor, axes: Sequence[ElementKey]) -> Iterator[_FactorInputs]:
    """Partition the elements of `factor` by the axis that each reference reads."""
    references = [ref for ref in factor.input_indices if any(ref.name == name for name, _ in axes)]
    references = [ref for ref in references if not model.nodes[ref.name].is_table]
    if not references or not len(factor.element_indices):
        return
    # With axes (reference, element): the axis that is read, or -1.
    read_axes = np.full((len(references), len(factor.element_indices)), -1)
    codes = np.zeros(len(factor.element_indices), dtype=np.intp)
    for reference, row in zip(references, read_axes, strict=True):
        for axis, (name, index) in enumerate(axes):
            if name == reference.name:
                row += (axis + 1) * (factor.input_indices[reference] == index)
        if np.ptp(row):
            codes = np.unique(codes * (len(axes) + 1) + row + 1, return_inverse=True)[1]
    for code in range(codes.max() + 1):
        positions = np.flatnonzero(codes == code)
        pattern = zip(references, read_axes[:, positions[0]].tolist(), strict=True)
        if axis_by_reference := {reference: axis for reference, axis in pattern if axis >= 0}:
            yield _FactorInputs(model, factor, positions, axis_by_reference)


class _FactorInputs:
    """The inputs of the elements at `positions` in a factor, all of which read the same `axes`."""

    def __init__(self, model: LoweredModel, factor: Factor, positions: np.ndarray, axes: dict[Reference, int]) -> None:
        self._model, self._factor, self._positions, self._axes = model, factor, positions, axes
        # With axes (element,) or (combination of latent states, element). NaN for a latent value.
        self._values = {Reference(name, (), "column"): column[positions] for name, column in factor.columns.items()}
        for reference, indices in factor.input_indices.items():
            if reference not in axes and not model.nodes[reference.name].is_table:
                all_indices = np.broadcast_to(indices, len(factor.element_indices))
                self._values[reference] = model.nodes[reference.name].known_values[all_indices[positions]]
        self._latent = [ref for ref, values in self._values.items() if ref.kind != "column" and np.isnan(values).any()]
        self._is_mixture = any(model.nodes[ref.name].is_integer for ref in self._latent)

    def _add_column(self, values: np.ndarray) -> NumericValue:
        reference = Reference(f"{NAME_SEPARATOR}critical{len(self._values)}", (), "column")
        self._values[reference] = values
        return NumericValue(reference)

    def _list_observed_values(self) -> list[Expression]:
        """Return the factor's value, or the values that delimit its evidence."""
        factor = self._factor
        if factor.kind is FactorKind.DENSITY:
            return [NumericValue(factor.self_reference)]
        if factor.weights is not None:
            return [Constant(Fraction(value)) for value in factor.weights[0]]
        bounds = (bound[self._positions] for bound in factor.bounds or ())
        return [self._add_column(np.where(np.isinf(item), np.nan, item)) for item in bounds if np.isfinite(item).any()]

    def iterate_critical_expressions(self, reference_point: np.ndarray) -> Iterator[CriticalExpression]:
        factor, cpd = self._factor, self._factor.lowered_cpd.cpd
        expressions = (*factor.lowered_cpd.selectors, *iter_expressions(cpd))
        structural = [item for root in expressions for item in iterate_critical_expressions(root, self._axes)]
        yield from structural
        is_small = len(self._positions) <= MAX_FEW_TERMS
        checks_validity = factor.kind is FactorKind.VALIDITY or (is_small and factor.kind is not FactorKind.PREDICTION)
        if isinstance(cpd, ExpressionCPD) and checks_validity:
            yield from (CriticalExpression(cell) for row in cpd.rows for cell in row)
        if isinstance(cpd, DeterministicCPD):
            yield from (CriticalExpression(build_difference(cpd.expression, x)) for x in self._list_observed_values())
            if factor.kind is FactorKind.VALIDITY:  # The roots of operands delimit the domain.
                yield from (CriticalExpression(item.root_expression) for item in structural)
        if not isinstance(cpd, ParametricCPD):
            return
        values = self._list_observed_values()
        for row in cpd.rows:
            family = FAMILIES[row.family]
            for _, expression, constraint in family.iter_conditions(row.parameters) if checks_validity else ():
                bounds = filter(math.isfinite, (constraint.lower, constraint.upper))
                yield from (CriticalExpression(build_difference(expression, Constant(Fraction(x)))) for x in bounds)
            limits = (bound for bound in family.support if not isinstance(bound, str) and math.isfinite(bound))
            edges = [
                *(Constant(Fraction(limit)) for limit in limits),
                *row.bound_expressions[0],
                *row.bound_expressions[1],
            ]
            for value in values:
                for edge in edges if is_small or self._is_mixture else ():
                    yield CriticalExpression(build_difference(value, edge))
                # Outside a mixture, the peak of a log-concave density shows at any distance.
                if self._is_mixture or row.family != "Normal" or (structural and is_small):
                    yield from self._iterate_peaks(row, value, reference_point)

    def _iterate_peaks(self, row: Distribution, value: Expression, point: np.ndarray) -> Iterator[CriticalExpression]:
        """Yield the distance of each parameter from that at which the density of `value` is largest."""
        if (parameters := get_location_and_scale(row)) is not None:
            location, scale = parameters
            is_plain_prior = (
                depends_on(value, self._axes) and not self._is_mixture and not depends_on(location, self._axes)
            )
            if not is_plain_prior:
                yield _build_peak(
                    build_difference(location, Operation("log", (value,)) if row.family == "LogNormal" else value),
                    scale,
                )
            return
        keys = [key for key in row.parameters if depends_on(row.parameters[key], self._axes)]
        if not self._is_mixture or not (keys or depends_on(value, self._axes)):
            return
        expressions = {**row.parameters, "": value}
        for key in keys + [""] * depends_on(value, self._axes):
            if not any(FAMILIES[row.family].select_bounds({key: key})):
                yield from self._locate_peak(row.family, expressions, key, point)

    def _locate_peak(
        self, family: str, expressions: Mapping[str, Expression], key: str, point: np.ndarray
    ) -> Iterator[CriticalExpression]:
        """Maximize the density over the parameter `key`, or over the value, whose key is empty."""
        constants = self._expand_states(tuple(expressions.values()))
        shape = np.broadcast_shapes((1, len(self._positions)), *map(np.shape, constants.values()))
        flat = {ref: np.broadcast_to(array, shape).ravel() for ref, array in constants.items()}
        function, terms = CriticalFunction(CriticalExpression(ONE), self._axes, flat, 0), np.arange(math.prod(shape))
        columns = [
            function.evaluate_terms(item, list(point), terms) + np.zeros(len(terms)) for item in expressions.values()
        ]
        distinct, inverse = np.unique(np.nan_to_num(columns, nan=1.0), axis=1, return_inverse=True)

        def compute_log_density(argument: np.ndarray) -> np.ndarray:
            arguments = {**dict(zip(expressions, distinct, strict=True)), key: argument}
            value = arguments.pop("")
            return build_distribution(family, arguments).compute_log_density(value)

        constraint = FAMILIES[family].parameters[key].constraint if key else None
        bounds = (constraint.lower, constraint.upper) if constraint else FAMILIES[family].support_bounds
        peaks, maxima = maximize_unimodal(compute_log_density, *bounds)
        steps = np.abs(peaks) * _RELATIVE_STEPS
        is_outside = np.fmax(*map(compute_log_density, (peaks - steps, peaks + steps))) < maxima - 0.5
        widths = np.where(is_outside, steps, np.inf).min(axis=0)
        # A peak that is as wide as its distance from zero is resolved by any rule.
        peaks = np.where(widths < np.abs(peaks) / 8, peaks, np.nan)
        for peak, width in zip(peaks[inverse].reshape(shape), widths[inverse].reshape(shape), strict=True):
            if not np.isnan(peak).all():
                yield _build_peak(build_difference(expressions[key], self._add_column(peak)), self._add_column(width))

    def _expand_states(self, expressions: Sequence[Expression]) -> dict[Reference, np.ndarray]:
        """Return the inputs of `expressions` with axes (combination of latent integer values, element)."""
        references = dict.fromkeys(ref for item in expressions for ref in iter_references(item) if ref in self._values)
        constants = {reference: self._values[reference][None] for reference in references}
        discrete = [ref for ref in references if ref in self._latent and self._model.nodes[ref.name].is_integer]
        domains = [self._model.get_domain(reference.name) for reference in discrete]
        if math.prod(map(len, domains)) * len(self._positions) > _MAX_TERMS:
            raise build_no_exact_answer_error(
                f"{get_spec_name(self._factor.node.name)} has more than {_MAX_TERMS:,} breakpoints to locate"
            )
        for reference, states in zip(discrete, np.meshgrid(*domains, indexing="ij"), strict=True):
            constants[reference] = np.where(np.isnan(constants[reference]), states.reshape(-1, 1), constants[reference])
        return constants

    def build_functions(
        self, critical: CriticalExpression, supports: Sequence[Enclosure]
    ) -> Iterator[CriticalFunction]:
        """Yield `critical` for each branch and factor that can change sign, with its distinct terms."""
        if not depends_on(critical.root_expression, self._axes):
            return
        # An eliminated continuous variable has no value, and smooths every expression that reads it.
        eliminated = [reference for reference in self._latent if not self._model.nodes[reference.name].is_integer]
        enclosing = tuple(item for item in critical.enclosing if not depends_on(item, eliminated))
        if critical.enclosing and not enclosing:
            return
        branches = split_branches(critical.root_expression, self._axes) or [((), critical.root_expression)]
        for root in dict.fromkeys(item for _, branch in branches for item in split_root_factors(branch)):
            if not depends_on(root, self._axes):
                continue
            constants = self._expand_states((root, *enclosing))
            table = np.reshape(np.broadcast_arrays(*constants.values()), (len(constants), -1)) if constants else None
            distinct = np.zeros((0, 1)) if table is None else _select_distinct_columns(table)
            function = CriticalFunction(
                CriticalExpression(root, enclosing), self._axes, dict(zip(constants, distinct, strict=True)), 0
            )
            low, high = function.bound_terms(supports, np.arange(distinct.shape[1]))
            if (can_cross := np.broadcast_to((low < 0) & (high > 0), distinct.shape[1])).any():
                selected = {reference: values[can_cross] for reference, values in function.constants.items()}
                yield CriticalFunction(function.critical, self._axes, selected, int(can_cross.sum()))


def _select_distinct_columns(table: np.ndarray) -> np.ndarray:
    """Return the distinct columns of `table` (input, term) that have no NaN."""
    table = table[:, ~np.isnan(table).any(axis=0)]
    table = table[:, np.lexsort(table)]
    return table[:, np.diff(table, axis=1, prepend=np.nan).any(axis=0)]


def _build_peak(distance: Expression, width: Expression) -> CriticalExpression:
    square = Operation("**", (Operation("/", (distance, width)), Constant(Fraction(2))))
    return CriticalExpression(distance, (Operation("/", (ONE, Operation("+", (ONE, square)))),))
