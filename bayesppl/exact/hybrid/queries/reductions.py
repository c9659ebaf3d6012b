"""Marginals of derived quantities that sum over many elements, at a cost that is nearly linear in their number.

Given the conditioned variables, a sum of linear Gaussian terms is Normal, and a sum of independent integer terms is
the convolution of their distributions.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesppl.errors import NoExactAnswerError, build_no_exact_answer_error
from bayesppl.exact.hybrid.distributions.base import Component, Numeric, PointMass
from bayesppl.exact.hybrid.distributions.families.discrete import Poisson
from bayesppl.exact.hybrid.distributions.families.real import Normal
from bayesppl.exact.hybrid.engine.batch import EliminatedBatch, broadcast_component, find_prediction
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity, MixtureComponent
from bayesppl.exact.hybrid.engine.decomposition import InferenceContext, QueryDecomposition, group_element_indices
from bayesppl.exact.hybrid.model.affine import AffineForm, extract_affine
from bayesppl.exact.hybrid.model.evaluator import ARRAY_OPERATIONS, FactorEvaluator
from bayesppl.exact.hybrid.model.nodes import Factor, FactorKind, build_factor
from bayesppl.exact.hybrid.model.patterns import extract_comparison
from bayesppl.exact.hybrid.model.pruning import prune_model
from bayesppl.exact.hybrid.rules.convolution import MAX_SHIFTED_LENGTH, convolve_by_fft, convolve_by_shifts
from bayesppl.exact.hybrid.rules.discrete_sum import DiscreteSumRule
from bayesppl.exact.hybrid.rules.linear_gaussian import LinearGaussianRule
from bayesppl.exact.hybrid.rules.sum_blocks import IndependentSum
from bayesppl.spec.ir.expressions import (
    Constant,
    Expression,
    Leaf,
    NumericValue,
    Operation,
    Reference,
    evaluate_expression,
    iter_references,
)
from bayesppl.spec.ir.variables import DeterministicCPD, Distribution, ParametricCPD

MAX_WINDOW_SIZE = 2**16
# The mass outside the window of a convolution is at most this, by Bernstein's inequality.
_WINDOW_TAIL_MASS = 1e-16
_NEGLIGIBLE_PROBABILITY = 1e-22
# The unknown inputs of Poisson rates become axes, or are enumerated.
_MAX_RATE_INPUTS = 8
_TOTAL = Reference("total", kind="total")


class _WindowResizedError(Exception):
    """A batch needs a larger window than the earlier batches had."""


class _Summand(NamedTuple):
    """The prediction of a node of terms, and the element of the derived quantity that each term belongs to."""

    reference: Reference
    factor: Factor
    owners: np.ndarray


class _PoissonTerms(NamedTuple):
    """A total over Poisson elements. Given `inputs`, the unobserved ones in `factor` add up to a Poisson count."""

    reference: Reference
    factor: Factor
    rows: Sequence[Distribution]
    inputs: dict[str, np.ndarray]
    known_total: float


def _find_poisson_terms(context: InferenceContext, name: str, references: Sequence[Reference]) -> _PoissonTerms | None:
    """Match a scalar that reads one total, of distinct Poisson elements on which no evidence depends."""
    model = context.model
    if len(references) != 1 or model.nodes[name].size != 1:
        return None
    terms = model.nodes[references[0].name]
    term = terms.cpds[0].cpd
    if not (isinstance(term, DeterministicCPD) and isinstance(term.expression, NumericValue)):
        return None
    if (source := term.expression.reference).kind == "column":
        return None
    node, indices = model.nodes[source.name], model.get_parent_indices(terms, source, terms.all_indices)
    unknown = np.unique(indices[node.unknown_mask[indices]])
    if len(node.cpds) != 1 or node.evidence or len(np.unique(indices)) != terms.size or not len(unknown):
        return None
    cpd, latent_masks = node.cpds[0].cpd, prune_model(model, context.intervals, {}, {}).latent_masks
    is_poisson = isinstance(cpd, ParametricCPD) and all(row.family == Poisson.name for row in cpd.rows)
    if not is_poisson or node.name in latent_masks or not context.intervals.is_always_valid(node.cpds[0]):
        return None
    assert isinstance(cpd, ParametricCPD)
    factor = build_factor(model, FactorKind.PREDICTION, node, node.cpds[0], unknown)
    inputs = group_element_indices(
        [
            (reference.name, index)
            for reference, input_indices in factor.input_indices.items()
            for index in np.unique(input_indices[model.nodes[reference.name].unknown_mask[input_indices]]).tolist()
        ]
    )
    if sum(map(len, inputs.values())) > _MAX_RATE_INPUTS:
        return None
    return _PoissonTerms(references[0], factor, cpd.rows, dict(inputs), float(np.nansum(node.known_values[indices])))


def _split_outer_function(expression: Expression) -> tuple[Expression, Expression]:
    """Return h and the smallest L such that `expression` is h(L), and h reads no total other than L, as `_TOTAL`."""
    if isinstance(expression, Operation):
        splits = {
            position: _split_outer_function(operand)
            for position, operand in enumerate(expression.operands)
            if any(item.kind == "total" for item in iter_references(operand))
        }
        if len(inner_expressions := {inner for _, inner in splits.values()}) == 1:
            operands = (splits[k][0] if k in splits else operand for k, operand in enumerate(expression.operands))
            return Operation(expression.name, tuple(operands)), inner_expressions.pop()
    return NumericValue(_TOTAL), expression


class ReductionDensity(CollapsedDensity):
    """The density of all terms of the derived quantity `name`, whose batches also give that quantity's distribution.

    Raises:
        NoExactAnswerError: If the terms are neither linear Gaussian nor conditionally independent integers.
    """

    def __init__(self, context: InferenceContext, name: str) -> None:
        model, self.name = context.model, name
        self._outer, self._inner = _split_outer_function(model.reductions[name])
        references = dict.fromkeys(item for item in iter_references(self._inner) if item.kind == "total")
        targets = {reference.name: model.nodes[reference.name].all_indices for reference in references}
        self._poisson_terms = _find_poisson_terms(context, name, list(references))
        conditioned: dict[str, np.ndarray] = {}
        if terms := self._poisson_terms:
            targets, conditioned = {terms.factor.node.name: terms.factor.element_indices}, terms.inputs
        density = QueryDecomposition(context, targets, conditioned).plan_jointly(list(targets))
        super().__init__(density.plan, density.deduplicated.plan)
        self._summands = [
            _Summand(reference, factor, reference.index.values)
            for reference in references
            if reference.index is not None and (factor := find_prediction(self.plan, reference.name, 0))
        ]
        self._window_size: int | None = None
        if terms and not all(name in self.plan.conditioned for name in terms.inputs):
            raise self._build_refusal("the rates of its terms cannot be conditioned on")
        steps = {self.plan.get_factor_step(summand.factor) for summand in self._summands} - {None}
        self._gaussian_rule = self.plan.find_step(LinearGaussianRule) if steps else None
        if not terms and steps != {self._gaussian_rule}:
            self._gaussian_rule = None
            self._check_independence()
        self._compute_coefficients(0)
        if self._gaussian_rule:
            self._linearize_outer(0)

    def _build_refusal(self, cause: str) -> NoExactAnswerError:
        return build_no_exact_answer_error(f"{self.name} sums over many elements, and {cause}")

    def _check_independence(self) -> None:
        """Require that each term is a function of discrete values, and that no two read one eliminated row."""
        plan, rule = self.plan, self.plan.find_step(DiscreteSumRule)
        rows_by_block: dict[object, list[np.ndarray]] = {}
        for _, factor, owners in self._summands:
            inputs = [item for item in factor.input_indices if item.name in plan.latent]
            if not (factor.node.is_integer and all(plan.model.nodes[item.name].is_integer for item in inputs)):
                raise self._build_refusal("its terms are neither linear in Normal variables nor functions of counts")
            for item in plan.eliminated_inputs[factor]:
                block = next(
                    (block for block in (rule.blocks if rule else ()) if item.name in block.cardinalities), None
                )
                if block is None:
                    raise self._build_refusal(f"{item.name} is not summed out element by element")
                # Only the rows of an IndependentSum are independent, so any other block counts as a single row.
                rows = factor.input_indices[item] if isinstance(block, IndependentSum) else 0
                rows_by_block.setdefault(block, []).append(np.stack(np.broadcast_arrays(owners, rows)))
        for pairs in map(np.hstack, rows_by_block.values()):
            if np.unique(pairs, axis=1).shape != pairs.shape:
                raise self._build_refusal("its terms are not conditionally independent")

    def _evaluate_constant(self, leaf: Leaf, element_index: int) -> float:
        return float(
            leaf.value if isinstance(leaf, Constant) else self.plan.model.columns[leaf.reference.name][element_index]
        )

    def _extract_form(self, expression: Expression | None, element_index: int) -> AffineForm:
        def convert_leaf(leaf: Leaf) -> AffineForm:
            if not isinstance(leaf, Constant) and leaf.reference.kind == "total":
                return {leaf.reference: 1.0, None: 0.0}
            return {None: self._evaluate_constant(leaf, element_index)}

        if expression is None or (form := extract_affine(expression, convert_leaf)) is None:
            raise self._build_refusal("it is not linear in its sums")
        return form

    def _compute_coefficients(self, element_index: int) -> AffineForm:
        form = self._extract_form(self._inner, element_index)
        if not self._gaussian_rule and any(np.any(np.mod(form[item.reference], 1)) for item in self._summands):
            raise self._build_refusal("it combines sums of counts with weights that are not integers")
        return form

    def _linearize_outer(self, element_index: int) -> AffineForm:
        is_comparison = self.plan.model.nodes[self.name].is_categorical
        return self._extract_form(extract_comparison(self._outer) if is_comparison else self._outer, element_index)

    @cached_property
    def conditional(self) -> CollapsedDensity:
        """This density, since a reduced one would lack the derived quantity."""
        return self

    def get_peer_elements(self, name: str, element_index: int) -> np.ndarray:
        return np.array([element_index]) if name == self.name else super().get_peer_elements(name, element_index)

    def compute_conditional_mixture(
        self, points: np.ndarray, name: str, element_indices: np.ndarray
    ) -> list[MixtureComponent]:
        # The batches of one mixture need equally many components, so all use the largest window that any needs.
        self._window_size = 0
        try:
            while True:
                with suppress(_WindowResizedError):
                    return super().compute_conditional_mixture(points, name, element_indices)
        finally:
            self._window_size = None

    def _run_plan(self, points: np.ndarray, combinations: np.ndarray, compute_marginals: bool) -> EliminatedBatch:
        batch = super()._run_plan(points, combinations, compute_marginals)
        batch.derived_marginals[self.name] = self._predict_normal if self._gaussian_rule else self._predict_count
        return batch

    def _predict_normal(self, batch: EliminatedBatch, element_index: int) -> list[Component]:
        assert self._gaussian_rule is not None
        inner, outer = self._compute_coefficients(element_index), self._linearize_outer(element_index)
        weights = {item.factor: (item.owners == element_index) * inner[item.reference] for item in self._summands}
        mean, variance = self._gaussian_rule.compute_sum_moments(batch.assignment, weights)
        mean = (outer[None] + outer[_TOTAL] * (inner[None] + mean))[:, None]
        scale = (np.abs(outer[_TOTAL]) * np.sqrt(variance))[:, None]
        normal, zero = Normal((), mean, scale), np.zeros(())
        if not self.plan.model.nodes[self.name].is_categorical:
            return [(scale > 0, normal), (scale == 0, PointMass(loc=mean))]
        certain_state = self._evaluate_outer((mean - outer[None]) / outer[_TOTAL], element_index)
        log_tails = normal.compute_log_sf(zero), normal.compute_log_cdf(zero)
        return [
            (np.where(scale > 0, np.exp(log_tail), certain_state == state), PointMass(loc=state))
            for state, log_tail in enumerate(log_tails)
        ]

    def _evaluate_outer(self, total: np.ndarray, element_index: int) -> np.ndarray:
        def evaluate_leaf(leaf: Leaf) -> np.ndarray:
            return total if leaf == NumericValue(_TOTAL) else np.asarray(self._evaluate_constant(leaf, element_index))

        return evaluate_expression(self._outer, evaluate_leaf, ARRAY_OPERATIONS)

    def _predict_count(self, batch: EliminatedBatch, element_index: int) -> list[Component]:
        form, batch_size = self._compute_coefficients(element_index), batch.assignment.batch_size
        offset, tables = np.zeros(batch_size) + form[None], []
        if terms := self._poisson_terms:
            evaluator, size = FactorEvaluator(terms.factor, batch.assignment), len(terms.factor.element_indices)
            rates = evaluator.evaluate_by_row([row.parameters["mu"] for row in terms.rows])
            total_rate = np.broadcast_to(rates, (batch_size, size)).sum(axis=1)
            return self._tabulate_poisson(
                total_rate, form[terms.reference], offset + form[terms.reference] * terms.known_total
            )
        for reference, factor, owners in self._summands:
            if not len(indices := np.flatnonzero(owners == element_index)):
                continue
            (component,) = batch.compute_components(factor.node.name, indices)
            weights, points = broadcast_component(component, batch_size, len(indices))
            weights = np.asarray(weights)
            is_used = (weights > _NEGLIGIBLE_PROBABILITY).any(axis=(1, 2))
            is_used[0] |= not is_used.any()
            values = np.asarray(points.loc)
            values = (values if values.strides[1] else values[:, :1])[is_used] * form[reference]
            shifts = values - values.min(axis=0)
            if not shifts.max() < MAX_WINDOW_SIZE:
                raise self._build_refusal(f"its terms span more than {MAX_WINDOW_SIZE:,} values")
            offset = offset + values.min(axis=0).sum(axis=-1)
            tables.append(_tabulate_terms(np.fmax(weights[is_used], 0), shifts.astype(np.intp)))
        mean, radius, maximum = _bound_total(tables, batch_size)
        window_size = self._reserve_window(min(maximum + 1, 2 * radius + 4))
        start = np.clip(np.round(mean) - window_size // 2, 0, max(maximum + 1 - window_size, 0))
        totals = offset + start + (np.arange(window_size)[:, None] - start) % window_size
        return self._build_point_masses(convolve_terms(tables, batch_size, window_size), totals, element_index)

    def _tabulate_poisson(self, rates: np.ndarray, weight: Numeric, offset: np.ndarray) -> list[Component]:
        """Return the quantity given the total `offset + weight * Poisson(rates)`. The arrays have axes (batch,)."""
        window_size = self._reserve_window(2 * _compute_radius(float(rates.max()), 1) + 4)
        counts = np.maximum(np.round(rates) - window_size // 2, 0) + np.arange(window_size)[:, None]
        probabilities = np.exp(Poisson.evaluate_log_density({"mu": rates}, counts))
        return self._build_point_masses(probabilities.T, offset + weight * counts, 0)

    def _reserve_window(self, min_size: float) -> int:
        """Return the number of values to tabulate, which is the same for all batches of a mixture."""
        if not min_size <= MAX_WINDOW_SIZE:
            raise self._build_refusal(f"it spans more than {MAX_WINDOW_SIZE:,} values")
        required_size = int(min_size)
        if (previous_size := self._window_size) is not None and required_size > previous_size:
            self._window_size = required_size * 3 // 2 if previous_size else required_size
            if previous_size:
                raise _WindowResizedError
        return self._window_size or required_size

    def _build_point_masses(self, probabilities: np.ndarray, totals: np.ndarray, element_index: int) -> list[Component]:
        """Return the quantity at `totals` (value, batch), which have `probabilities` (batch, value)."""
        values = self._evaluate_outer(totals[..., None], element_index)
        return [(probabilities.T[..., None], PointMass(loc=np.where(probabilities.T[..., None] > 0, values, 0.0)))]


def _compute_radius(variance: float, max_term: int) -> float:
    """Return Bernstein's bound on the deviation of a sum of independent terms from its mean."""
    log_odds = math.log(2 / _WINDOW_TAIL_MASS)
    linear_term = log_odds * max_term / 3
    return linear_term + math.sqrt(linear_term**2 + 2 * log_odds * max(variance, 0.0))


def _bound_total(tables: Sequence[np.ndarray], batch_size: int) -> tuple[np.ndarray, float, int]:
    """Return the mean (batch,) of the sum of independent terms, a bound on its deviation, and its maximum."""
    mean, variance = np.zeros((2, batch_size))
    for table in tables:
        values = np.arange(table.shape[-1], dtype=float)
        mean += (table @ values).sum(axis=0)
        variance += (table @ values**2 - (table @ values) ** 2).sum(axis=0)
    radius = _compute_radius(variance.max(), max((table.shape[-1] - 1 for table in tables), default=0))
    return mean, radius, sum(len(table) * (table.shape[-1] - 1) for table in tables)


def _tabulate_terms(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Convert point masses with axes (component, batch, term) to probabilities with axes (term, batch, value)."""
    table = np.zeros((*weights.shape[:0:-1], values.max() + 1))
    terms, members = np.indices(table.shape[:2], sparse=True)
    for weight, value in zip(weights, values, strict=True):
        table[terms, members, value.T] += weight.T
    return table


def convolve_terms(tables: Sequence[np.ndarray], batch_size: int, size: int) -> np.ndarray:
    """Return the distribution of a sum of independent terms modulo `size`, with axes (batch, value).

    Each of `tables` has axes (term, batch, value). Equal terms are combined by binary exponentiation.
    """
    result = _convolve_pair(np.ones((batch_size, 1)), np.ones((batch_size, 1)), size)
    for table in tables:
        indices_by_content: dict[bytes, list[int]] = {}
        for index, term in enumerate(table):
            indices_by_content.setdefault(term.tobytes(), []).append(index)
        first_indices, counts = np.array([(group[0], len(group)) for group in indices_by_content.values()]).T
        power = np.ones((batch_size, 1))
        for bit in reversed(range(int(counts.max()).bit_length())):
            power = _convolve_pair(power, power, size)
            if len(selected := first_indices[counts >> bit & 1 == 1]):
                power = _convolve_pair(power, _convolve_all(table[selected], size), size)
        result = _convolve_pair(result, power, size)
    return np.pad(result, ((0, 0), (0, size - result.shape[-1])))


def _convolve_all(terms: np.ndarray, size: int) -> np.ndarray:
    while len(terms) > 1:
        if len(terms) % 2:
            terms = np.concatenate([terms, np.broadcast_to(np.arange(terms.shape[-1]) == 0, terms[:1].shape)])
        terms = _convolve_pair(terms[::2], terms[1::2], size)
    return terms[0]


def _convolve_pair(left: np.ndarray, right: np.ndarray, size: int) -> np.ndarray:
    """Convolve along the last axis, modulo `size`. An FFT's result is zero below its rounding error."""
    length = left.shape[-1] + right.shape[-1] - 1
    if right.shape[-1] <= MAX_SHIFTED_LENGTH:
        result = convolve_by_shifts(left, right)
    else:
        result = convolve_by_fft(left, right)
        result *= result > 4 * np.finfo(float).eps * result.max(axis=-1, keepdims=True)
    for start in range(size, length, size):
        result[..., : min(size, length - start)] += result[..., start : start + size]
    return result[..., :size]
