"""Second parser pass: from a VariableDeclaration to a validated Variable."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import reduce
from typing import cast

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.spec.ir.expressions import Constant, Expression, Operation, Reference
from bayesppl.spec.ir.families import FAMILIES
from bayesppl.spec.ir.variables import (
    ConditionalDistribution,
    DecisionCPD,
    DeterministicCPD,
    DirichletCPD,
    ExpressionCPD,
    NoisyOrCPD,
    ParametricCPD,
    TabularCPD,
    UndirectedCPD,
    UtilityCPD,
    Variable,
    collect_inputs,
)
from bayesppl.spec.limits import check_table_size
from bayesppl.spec.parser import cpt_rows
from bayesppl.spec.parser.cases import CaseReader
from bayesppl.spec.parser.constant_folding import (
    can_fold,
    enumerate_assignments,
    evaluate_assignment,
    fold_constant,
    get_cardinalities,
)
from bayesppl.spec.parser.cpt_marginal import solve_missing_row
from bayesppl.spec.parser.cpt_nesting import RowReader, get_row_location, read_nested_rows, require_all_rows
from bayesppl.spec.parser.declarations import (
    BOOLEAN_STATES,
    CPDClause,
    VariableDeclaration,
    is_expression_text,
    parse_expression,
)
from bayesppl.spec.parser.deterministic import is_integer_valued, tabulate_deterministic_cpd
from bayesppl.spec.parser.distributions import compute_finite_support, read_distribution, unify_rows
from bayesppl.spec.parser.locations import SourceLocation
from bayesppl.spec.parser.multivariate import build_multivariate_variable, is_multivariate
from bayesppl.spec.parser.numbers import read_number, read_probability
from bayesppl.spec.parser.symbol_table import SymbolTable
from bayesppl.spec.parser.utilities import build_utility_cpd, check_utility_size
from bayesppl.spec.parser.values import find_state, read_name

# A list for a row of numbers, and a tuple for a row with a non-constant cell.
type _TableRow = list[Fraction] | tuple[Expression, ...]


def build_variable(declaration: VariableDeclaration, symbols: SymbolTable, cases: CaseReader | None) -> Variable:
    """Build the variable of `declaration`. `symbols` must already contain its parents."""
    with declaration.location:
        if is_multivariate(declaration):
            return build_multivariate_variable(declaration, symbols)
        if "components" in declaration.fields:
            raise BayespplError("has `components`, which need a multivariate `dist` such as MvNormal; or use `per`")
        states = declaration.states or _infer_unlisted_states(declaration, cases)
        plates = symbols.scope.plates
        parser = _CPDParser(declaration, Reference(declaration.name, states), symbols, cases)
        cpd = parser.parse_clause(declaration.cpd)
        initial_cpd = parser.parse_clause(declaration.initial_cpd) if declaration.initial_cpd else None
        if isinstance(cpd, DeterministicCPD) and "utility" in declaration.fields:
            return Variable(declaration.name, (), cpd if isinstance(cpd, UtilityCPD) else UtilityCPD(cpd.expression))
        if isinstance(cpd, DeterministicCPD) and not initial_cpd and (states or not plates):
            states, cpd = tabulate_deterministic_cpd(cpd, states)
        if states:
            return Variable(declaration.name, states, cpd, plates, initial_cpd)
        cpds = [cpd, initial_cpd] if initial_cpd else [cpd]
        is_integer = all(_is_integer_cpd(member, declaration.name, symbols) for member in cpds)
        parametric_cpds = [member for member in cpds if isinstance(member, ParametricCPD)]
        support = (
            compute_finite_support([row for member in parametric_cpds for row in member.rows])
            if parametric_cpds == cpds
            else None
        )
        return Variable(declaration.name, states, cpd, plates, initial_cpd, is_integer, support)


def _infer_unlisted_states(declaration: VariableDeclaration, cases: CaseReader | None) -> tuple[str, ...]:
    if declaration.cpd.kind in ("dist", "expression", "utility"):
        return ()
    if cases is not None and declaration.cpd.kind in ("learned", "dirichlet"):
        return cases.infer_states(declaration.name)
    example = "{red: 0.4, other: 0.6}"
    for parent in reversed(declaration.cpd.given):
        example = f"{{a state of {parent.name}: {example}}}"
    raise declaration.cpd.location.make_error(f"its rows name no states; list them in `states`, or write {example}")


def _is_integer_cpd(cpd: ConditionalDistribution, name: str, symbols: SymbolTable) -> bool:
    if isinstance(cpd, DeterministicCPD):
        return is_integer_valued(
            cpd.expression,
            lambda input_name: input_name == name or getattr(symbols.variables.get(input_name), "is_integer", False),
        )
    return isinstance(cpd, ParametricCPD) and FAMILIES[cpd.rows[0].family].is_discrete


@dataclass(frozen=True)
class _CPDParser:
    """Parses the CPD clauses of the variable `child`."""

    declaration: VariableDeclaration
    child: Reference
    symbols: SymbolTable
    cases: CaseReader | None

    def parse_clause(self, clause: CPDClause) -> ConditionalDistribution:
        with self.declaration.location.locate_key(self.declaration.fields, "given"):
            given = tuple(self.symbols.resolve_parent(name) for name in clause.given)
        with clause.location:
            if clause.kind == "noisy_or":
                return self._parse_noisy_or(clause, given)
            if clause.kind == "undirected":
                return UndirectedCPD.from_weights((), np.ones(len(self.child.states)))
            if clause.kind == "decision":
                cpd = DecisionCPD.from_weights((), np.ones(len(self.child.states)))
                return replace(cpd, information=tuple([parent.name for parent in given]))
            if clause.kind == "utility":
                return self._parse_utility(clause, given)
            check_table_size((*get_cardinalities(given), len(self.child.states) or 1))
            if clause.kind == "expression":
                return self._parse_deterministic(clause)
            if (clause.kind == "dist") == bool(self.child.states):
                raise BayespplError("must have the same type as the later rows: both categorical, or both numeric")
            if clause.kind == "dist":
                rows = self._read_rows(
                    clause, given, lambda raw, _: read_distribution(parse_expression(raw), self.symbols)
                )
                return ParametricCPD(given, unify_rows(require_all_rows(rows, given, clause.location)))
            if clause.kind == "dirichlet":
                return self._parse_dirichlet(clause, given)
            return self._estimate_table(given) if clause.kind == "learned" else self._parse_table(clause, given)

    def _read_rows[Row](
        self, clause: CPDClause, given: Sequence[Reference], read_row: RowReader[Row]
    ) -> list[Row | None]:
        return read_nested_rows(clause.raw, clause.kind, given, read_row, clause.location, clause.is_initial)

    def _assemble_table(self, rows: Sequence[Sequence[Fraction]], given: tuple[Reference, ...]) -> TabularCPD:
        """Build a table from rows in C order, converting each distinct row object once, since `else` repeats rows."""
        distinct_rows = {id(row): row for row in rows}
        if len(distinct_rows) == len(rows):
            return TabularCPD.from_weights(
                given, np.array(rows, dtype=object).reshape(get_cardinalities((*given, self.child)))
            )
        distinct_table = TabularCPD.from_weights((), np.array(list(distinct_rows.values()), dtype=object))
        index_by_id = {key: index for index, key in enumerate(distinct_rows)}
        row_indices = np.fromiter(map(index_by_id.__getitem__, map(id, rows)), int).reshape(get_cardinalities(given))
        values = distinct_table.values[row_indices]
        values.flags.writeable = False
        return TabularCPD(given, values, distinct_table.weights[row_indices])

    def _parse_deterministic(self, clause: CPDClause) -> DeterministicCPD:
        parsed = parse_expression(clause.raw)
        if self.child.states != (BOOLEAN_STATES if parsed.is_boolean else ()):
            raise BayespplError(f"{parsed.text!r} does not match the variable's type; give one of its states, or a row")
        return DeterministicCPD(fold_constant(parsed.bind_names(self.symbols)))

    def _parse_utility(self, clause: CPDClause, given: tuple[Reference, ...]) -> UtilityCPD:
        for parent in given:
            if not self.symbols.variables[parent.name].states:
                raise BayespplError(f"{parent} is numeric; omit `given`, and write the utility as an expression")
        check_utility_size(given)
        cells = self._read_rows(clause, given, lambda raw, _: read_number(raw))
        return build_utility_cpd(given, require_all_rows(cells, given, clause.location))

    def _estimate_table(self, given: tuple[Reference, ...]) -> ConditionalDistribution:
        if self.cases is None or self.declaration.plate_names:
            raise BayespplError("has no table; give it `p`, `counts`, `is`, `dist` or `dirichlet`")
        return self.cases.estimate_cpd(self.child, given)

    def _parse_dirichlet(self, clause: CPDClause, given: tuple[Reference, ...]) -> DirichletCPD:
        if clause.is_initial:
            raise BayespplError("cannot be a `dirichlet` table; give row 0 its probabilities")
        rows = self._read_rows(
            clause, given, lambda raw, location: cpt_rows.read_pseudo_counts(raw, self.child, location)
        )
        prior = self._assemble_table(require_all_rows(rows, given, clause.location), given).weights.astype(float)
        return DirichletCPD(given, prior, np.zeros_like(prior))

    def _parse_noisy_or(self, clause: CPDClause, given: tuple[Reference, ...]) -> NoisyOrCPD:
        causes, strengths = clause.raw["causes"], []
        for key, cause in zip(causes, given, strict=True):
            with clause.location.locate_key(causes, key, f"{self.child.name}, cause {cause}"):
                cause_declaration = self.symbols.declarations.get(cause.name)
                has_explicit_order = (
                    not cause_declaration
                    or "states" in cause_declaration.fields
                    or cause_declaration.cpd.kind == "expression"
                )
                if len(cause.states) != 2 or cause.kind == "column" or not has_explicit_order:
                    raise BayespplError("a cause needs two `states`, the first meaning present, as in [yes, no]")
                strengths.append(read_probability(causes[key]))
        with clause.location.locate_key(clause.raw, "leak", f"{self.child.name}, leak"):
            return NoisyOrCPD(given, tuple(strengths), read_probability(clause.raw.get("leak", 0)))

    def _parse_table(self, clause: CPDClause, given: tuple[Reference, ...]) -> TabularCPD | ExpressionCPD:
        row_readers: dict[str, RowReader[_TableRow]] = {
            "p": self._read_probability_row,
            "counts": self._read_count_row,
            "is": self._read_one_hot_row,
        }
        rows = self._read_rows(clause, given, row_readers[clause.kind])
        numeric_rows = [row for row in rows if not isinstance(row, tuple)]
        has_expressions = len(numeric_rows) < len(rows)
        if "marginal" in self.declaration.fields:
            return self._assemble_table(self._apply_marginal(numeric_rows, given, has_expressions), given)
        if not has_expressions:
            return self._assemble_table(require_all_rows(numeric_rows, given, clause.location), given)
        cpd = ExpressionCPD(
            given, tuple(map(_convert_row_to_expressions, require_all_rows(rows, given, clause.location)))
        )
        return self._tabulate_expressions(cpd, clause.location) if can_fold(cpd) else cpd

    def _apply_marginal(
        self, rows: list[list[Fraction] | None], given: tuple[Reference, ...], has_expressions: bool
    ) -> list[list[Fraction]]:
        fields = self.declaration.fields
        with self.declaration.location.locate_key(fields, "marginal", f"{self.child.name}, marginal") as location:
            if has_expressions:
                raise BayespplError("needs constant cells in the other rows; specify the missing row")
            marginal = cpt_rows.read_probabilities(fields["marginal"], self.child, location)
            parents = [self.symbols.variables[parent.name] if parent.kind == "variable" else None for parent in given]
            return solve_missing_row(rows, marginal, self.child, given, parents)

    def _read_count_row(self, raw: object, location: SourceLocation) -> _TableRow:
        return cpt_rows.read_counts(raw, self.child, location)

    def _read_one_hot_row(self, raw: object, location: SourceLocation) -> _TableRow:
        state = find_state(self.child, read_name(raw, "a state"))
        # Integers are exact too, and convert to float much faster than Fractions in a large table.
        return cast("list[Fraction]", [int(index == state) for index in range(len(self.child.states))])

    def _read_probability_row(self, raw: object, location: SourceLocation) -> _TableRow:
        """Read a row of `p`. A single omitted cell is 1 minus the others."""
        row = cpt_rows.read_cells(raw, self.child, self._read_cell, location)
        numbers = [cell for cell in row if cell is None or type(cell) is Fraction]
        if len(numbers) == len(row):
            return cpt_rows.complete_probabilities(numbers, self.child.states)
        if len(row) == 1:
            raise BayespplError("names one state only; list them all in `states`")
        numbers = [cell if isinstance(cell, Fraction) else None for cell in row]
        if min(filter(None, numbers), default=0) < 0 or sum(filter(None, numbers)) > 1:
            raise BayespplError(cpt_rows.describe_invalid_row(numbers, self.child.states))
        expressions = [Constant(cell) if isinstance(cell, Fraction) else cell for cell in row]
        omitted_cell: Expression = Constant(Fraction(row.count(None) == 1))
        if row.count(None) == 1:
            omitted_cell = reduce(
                lambda left, cell: Operation("-", (left, cell)), filter(None, expressions), omitted_cell
            )
        return tuple(cell or omitted_cell for cell in expressions)

    def _read_cell(self, raw: object) -> Fraction | Expression:
        if not is_expression_text(raw):
            return read_number(raw)
        expression = fold_constant(parse_expression(raw).bind_names(self.symbols))
        return expression.value if isinstance(expression, Constant) else expression

    def _tabulate_expressions(self, cpd: ExpressionCPD, location: SourceLocation) -> TabularCPD:
        """Evaluate the cells at every joint state of the inputs, which must all be finite."""
        inputs = collect_inputs(cpd)
        check_table_size(get_cardinalities((*inputs, self.child)))
        assignments = enumerate_assignments(inputs)
        rows = []
        for index, assignment in enumerate(assignments):
            with get_row_location(location, inputs, index):
                cells = cpd.rows[index * len(cpd.rows) // len(assignments)]
                rows.append(
                    cpt_rows.complete_probabilities(
                        [evaluate_assignment(cell, assignment) for cell in cells], self.child.states
                    )
                )
        return self._assemble_table(rows, inputs)


def _convert_row_to_expressions(row: _TableRow) -> tuple[Expression, ...]:
    return row if isinstance(row, tuple) else tuple(map(Constant, cpt_rows.normalize_row(row)))
