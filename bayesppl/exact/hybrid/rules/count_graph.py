"""The factor graph of integer elements in which each sum of several elements is a tree of partial sums."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

import numpy as np

from bayesppl.exact.hybrid.model.evaluator import Assignment, FactorEvaluator
from bayesppl.exact.hybrid.model.inlining import NAME_SEPARATOR, build_sum
from bayesppl.exact.hybrid.model.nodes import ElementKey, Factor, FactorKind, slice_factor
from bayesppl.exact.hybrid.model.patterns import References, depends_on
from bayesppl.exact.hybrid.rules.base import EliminationProblem
from bayesppl.exact.hybrid.rules.count_tree import MapFactor, SumFactor, TreeFactor
from bayesppl.spec.ir.expressions import Constant, Expression, NumericValue, Operation, Reference, iter_references

_MAX_TERM_SPAN = 2**22
_ADDITIVE_OPERATORS = ("+", "-", "neg")


def has_sum_of_inputs(expression: Expression, inputs: References) -> bool:
    """Return whether `expression` adds or subtracts two operands that both read `inputs`."""
    if not isinstance(expression, Operation):
        return False
    if expression.name in ("+", "-") and all(depends_on(operand, inputs) for operand in expression.operands):
        return True
    return any(has_sum_of_inputs(operand, inputs) for operand in expression.operands)


@dataclass(eq=False)
class ScalarFactor:
    """One element of a factor, with its sums replaced by references.

    Attributes:
        factor: The rewritten factor.
        variables: The graph variable that each eliminated input or sum denotes.
    """

    factor: Factor
    variables: dict[Reference, int]

    @property
    def scope(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.variables.values())))


class CountGraph:
    """The variables and factors of an elimination problem, unrolled by element.

    Attributes:
        domains: The values of each variable. The eliminated elements come first, and then terms and partial sums.
        variable_ids: The variable of each eliminated element.
        constraints: The factors that define the terms and the partial sums.
        scalar_factors: The elements of each of the problem's factors.
    """

    def __init__(self, problem: EliminationProblem) -> None:
        self._model = problem.model
        elements = [(name, index) for name, indices in problem.element_indices.items() for index in indices.tolist()]
        self.variable_ids: dict[ElementKey, int] = {element: index for index, element in enumerate(elements)}
        self.domains = [self._model.get_domain(name) for name, _ in elements]
        self.constraints: list[TreeFactor] = []
        self._term_ids: dict[tuple[int, bytes], int] = {}
        self._pending_sums: list[tuple[frozenset[int], dict[Reference, int], Reference]] = []
        self.scalar_factors = {
            factor: [
                self._rewrite_factor(slice_factor(self._model, factor, np.array([position])))
                for position in range(len(factor.element_indices))
            ]
            for factor in problem.factors
        }
        # A sum reuses the sums of its subsets, so that nested sums form one tree.
        sum_ids: dict[frozenset[int], int] = {}
        for terms, variables, reference in sorted(self._pending_sums, key=lambda item: len(item[0])):
            if terms not in sum_ids:
                sum_ids[terms] = self._add_sum(terms, sum_ids)
            variables[reference] = sum_ids[terms]

    def get_shape(self, scope: tuple[int, ...]) -> tuple[int, ...]:
        """Return the number of states of each variable in `scope`."""
        return tuple(len(self.domains[variable]) for variable in scope)

    def build_evaluator(self, scalar: ScalarFactor, scope: tuple[int, ...], assignment: Assignment) -> FactorEvaluator:
        """Return an evaluator with one leading axis for each variable in `scope`, which includes that of `scalar`."""
        grids = {
            reference: self._get_values(variable).reshape(-1, *[1] * (len(scope) - scope.index(variable) + 1))
            for reference, variable in scalar.variables.items()
        }
        return FactorEvaluator(scalar.factor, assignment, grids)

    def _get_values(self, variable: int) -> np.ndarray:
        return np.arange(self.domains[variable].start, self.domains[variable].stop, dtype=float)

    def _rewrite_factor(self, factor: Factor) -> ScalarFactor:
        inputs = {
            reference: variable
            for reference, indices in factor.input_indices.items()
            if (variable := self.variable_ids.get((reference.name, int(indices[0])))) is not None
        }
        variables: dict[Reference, int] = {}
        lowered_cpd = factor.lowered_cpd.map_expressions(partial(self._replace_sums, factor, inputs, variables))
        remaining = (*lowered_cpd.variables, *[factor.self_reference] * (factor.kind is FactorKind.DENSITY))
        variables |= {reference: inputs[reference] for reference in remaining if reference in inputs}
        return ScalarFactor(replace(factor, lowered_cpd=lowered_cpd), variables)

    def _replace_sums(
        self, factor: Factor, inputs: Mapping[Reference, int], variables: dict[Reference, int], expression: Expression
    ) -> Expression:
        """Replace the integer terms of each sum that read one input each, by a reference that enters `variables`."""
        if not isinstance(expression, Operation) or not has_sum_of_inputs(expression, inputs):
            return expression
        replace_sums = partial(self._replace_sums, factor, inputs, variables)
        if expression.name not in _ADDITIVE_OPERATORS:
            return Operation(expression.name, tuple(map(replace_sums, expression.operands)))
        term_values: dict[int, np.ndarray] = {}
        others: list[Expression] = []
        for multiplier, term in _iterate_terms(expression, 1):
            if (tabulated := self._tabulate_term(factor, inputs, term)) is None:
                others.append(Operation("*", (Constant(Fraction(multiplier)), replace_sums(term))))
            else:
                term_values[tabulated[0]] = term_values.get(tabulated[0], 0) + multiplier * tabulated[1]
        others += [Constant(Fraction(int(values[0]))) for values in term_values.values() if not np.ptp(values)]
        if terms := frozenset(self._add_term(*item) for item in term_values.items() if np.ptp(item[1])):
            reference = Reference(f"{NAME_SEPARATOR}sum{len(self._pending_sums)}")
            self._pending_sums.append((terms, variables, reference))
            others.append(NumericValue(reference))
        return build_sum(others)

    def _tabulate_term(
        self, factor: Factor, inputs: Mapping[Reference, int], term: Expression
    ) -> tuple[int, np.ndarray] | None:
        """Return the only variable that `term` reads and the term's value in each state, if all are integers."""
        references = {reference for reference in iter_references(term) if reference.kind != "column"}
        if len(references) != 1 or (reference := references.pop()) not in inputs:
            return None
        grid = self._get_values(inputs[reference])
        values = FactorEvaluator(factor, Assignment(self._model), {reference: grid}).evaluate_expression(term).ravel()
        is_integer = (np.abs(values) < 2.0**40).all() and (values == values.round()).all()
        return (inputs[reference], values.astype(np.int64)) if is_integer and np.ptp(values) < _MAX_TERM_SPAN else None

    def _add_term(self, variable: int, values: np.ndarray) -> int:
        if np.array_equal(values, self._get_values(variable)):
            return variable
        if (key := (variable, values.tobytes())) not in self._term_ids:
            scope = variable, self._term_ids.setdefault(key, len(self.domains))
            self.domains.append(range(values.min(), values.max() + 1))
            self.constraints.append(MapFactor(scope, self.get_shape(scope), values - values.min()))
        return self._term_ids[key]

    def _add_sum(self, terms: frozenset[int], sum_ids: Mapping[frozenset[int], int]) -> int:
        operands = []
        for subset in reversed(list(sum_ids)):
            if subset <= terms:
                operands.append(sum_ids[subset])
                terms -= subset
        operands = sorted([*operands, *terms], key=lambda variable: (len(self.domains[variable]), variable))
        for position in range(0, 2 * len(operands) - 2, 2):
            scope = (*operands[position : position + 2], len(self.domains))
            left, right = self.domains[scope[0]], self.domains[scope[1]]
            self.domains.append(range(left.start + right.start, left.stop + right.stop - 1))
            self.constraints.append(SumFactor(scope, self.get_shape(scope)))
            operands.append(scope[2])
        return operands[-1]


def _iterate_terms(expression: Expression, multiplier: int) -> Iterator[tuple[int, Expression]]:
    """Yield the terms of `multiplier` times `expression`, each with an integer coefficient."""
    match expression:
        case Operation("+" | "-" | "neg" as name, operands):
            for position, operand in enumerate(operands, 1):
                is_negated = name != "+" and position == len(operands)
                yield from _iterate_terms(operand, -multiplier if is_negated else multiplier)
        case Operation("*", (Constant(value), operand) | (operand, Constant(value))) if value.denominator == 1:
            yield from _iterate_terms(operand, multiplier * int(value))
        case _:
            yield multiplier, expression
