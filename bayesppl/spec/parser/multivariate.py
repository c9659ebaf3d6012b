"""Parsing of multivariate distributions, and validation of the evidence on them."""

import ast
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import combinations, product

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.spec.ir.data import Observations
from bayesppl.spec.ir.expressions import (
    Constant,
    Expression,
    Operation,
    Reduction,
    Reference,
    StateLookup,
    evaluate_expression,
    iter_leaves,
)
from bayesppl.spec.ir.multivariate import MULTIVARIATE_FAMILIES, SIMPLEX_TOLERANCE, ArrayParameter, MultivariateFamily
from bayesppl.spec.ir.plates import ConstantArray, Plate, compute_coordinates
from bayesppl.spec.ir.variables import MultivariateCPD, Variable
from bayesppl.spec.limits import MAX_COMPONENTS, MAX_SUPPORT_SIZE
from bayesppl.spec.parser.constant_folding import OPERATIONS, fold_constant
from bayesppl.spec.parser.cpt_nesting import read_nested_rows, require_all_rows
from bayesppl.spec.parser.declarations import VariableDeclaration, parse_expression
from bayesppl.spec.parser.expressions import ParsedExpression
from bayesppl.spec.parser.numbers import format_number
from bayesppl.spec.parser.plates import read_plate_labels
from bayesppl.spec.parser.symbol_table import SymbolTable

_FAMILY_BY_LOWERCASE_NAME = {name.lower(): family for name, family in MULTIVARIATE_FAMILIES.items()}
_OBSERVED_TOTAL_TOLERANCE = 1e-6


def find_multivariate_family(call: ParsedExpression) -> MultivariateFamily | None:
    """Return the multivariate family that `call` names, if any."""
    return _FAMILY_BY_LOWERCASE_NAME.get(call.unpack_call()[0].lower()) if call.is_distribution_call else None


def is_multivariate(declaration: VariableDeclaration) -> bool:
    """Return whether a row of the variable's `dist` names a multivariate family."""
    rows = declaration.cpd.iter_rows() if declaration.cpd.kind == "dist" else ()
    return any(find_multivariate_family(parse_expression(row)) for row, _ in rows)


def build_multivariate_variable(declaration: VariableDeclaration, symbols: SymbolTable) -> Variable:
    """Build a variable for which `is_multivariate` holds. Its rows are merged into one, by `where` on the parents."""
    clause = declaration.cpd
    if declaration.initial_cpd:
        raise BayespplError("a multivariate variable cannot be a sequence; define one sequence per component")
    with declaration.location.locate_key(declaration.fields, "given"):
        given = tuple(map(symbols.resolve_parent, clause.given))
    with clause.location:
        event_plate = _infer_event_plate(declaration, parse_expression(next(clause.iter_rows())[0]), symbols)
        symbols = replace(symbols, event_plate=event_plate)
        rows = read_nested_rows(
            clause.raw,
            "dist",
            given,
            lambda raw, _: _read_call(parse_expression(raw), event_plate, symbols),
            clause.location,
            False,
        )
        cpd = _merge_rows(require_all_rows(rows, given, clause.location), given)
    family, support = MULTIVARIATE_FAMILIES[cpd.family], None
    if isinstance(family.total, str) and isinstance(total := cpd.parameters[family.total][0], Constant):
        support = range(int(total.value) + 1) if total.value < MAX_SUPPORT_SIZE else None
    return Variable(declaration.name, (), cpd, symbols.scope.plates, None, family.is_discrete, support, event_plate)


def _match_signature(call: ParsedExpression) -> tuple[MultivariateFamily, dict[ArrayParameter, ast.expr]]:
    if (family := find_multivariate_family(call)) is None:
        raise BayespplError("its rows mix multivariate and univariate distributions; use one family")
    _, keywords, positional_count = call.unpack_call()
    for signature in () if positional_count else family.signatures:
        if keywords.keys() == {parameter.name for parameter in signature}:
            return family, {parameter: keywords[parameter.name] for parameter in signature}
    usage = " or ".join(
        f"{family.name}({', '.join(f'{item.name}=...' for item in signature)})" for signature in family.signatures
    )
    raise BayespplError(f"{call.text[:80]!r} matches no parameterization of {family.name}; write {usage}")


def _infer_event_plate(declaration: VariableDeclaration, call: ParsedExpression, symbols: SymbolTable) -> Plate:
    """Return the plate in `components`; else that of an array parameter; else one as long as a list parameter."""
    family, nodes = _match_signature(call)
    arrays, own_name = [node for parameter, node in nodes.items() if parameter.rank], f"{declaration.name}_component"
    if (raw := declaration.fields.get("components")) is not None:
        with declaration.location.locate_key(declaration.fields, "components", f"{declaration.name}, components"):
            is_name = isinstance(raw, str) and not raw.isdecimal()
            plates = [symbols.data.get_plate(raw) if is_name else Plate(own_name, read_plate_labels(raw))]
    else:
        plates = [
            plate
            for node in arrays
            for identifier in (
                [] if isinstance(node, ast.List) else call.collect_identifiers(node, skip_reductions=True)
            )
            for plate in symbols.list_plates(identifier)
            if symbols.scope.find_position(plate) is None
        ] + [Plate(own_name, range(len(node.elts))) for node in arrays if isinstance(node, ast.List)]
    if not plates:
        raise BayespplError(f"its size is unknown; list its `components`, or give a list, as in {family.example}")
    if plates[0] in symbols.scope.plates:
        raise BayespplError(f"{plates[0].name} is the plate of its components, so it cannot also be in `per`")
    if not 2 <= plates[0].size <= MAX_COMPONENTS:
        raise BayespplError(f"needs from 2 to {MAX_COMPONENTS:,} components, but has {plates[0].size:,}")
    return plates[0]


def _read_call(call: ParsedExpression, event_plate: Plate, symbols: SymbolTable) -> MultivariateCPD:
    family, nodes = _match_signature(call)
    parameters, size = {}, event_plate.size
    for parameter, root in nodes.items():
        entries = []
        for position in product(range(size), repeat=parameter.rank):
            node = root
            while position and isinstance(node, ast.List):
                if len(node.elts) != size:
                    raise BayespplError(
                        f"a list in {parameter.name} has {len(node.elts)} entries, but needs {size}, one per component"
                    )
                node, position = node.elts[position[0]], position[1:]
            if position and node is not root:
                raise BayespplError(
                    f"{parameter.name} is a matrix, so it needs a list of lists, as in {family.example}"
                )
            entries.append(fold_constant(call.bind_names(replace(symbols, component=position), node)))
        parameters[parameter.name] = _check_entries(parameter, entries, size)
    return MultivariateCPD(family.name, parameters)


def _check_entries(parameter: ArrayParameter, entries: list[Expression], size: int) -> tuple[Expression, ...]:
    """Check every condition that is constant, and return the entries; a symmetric matrix mirrors its lower triangle."""
    name, numbers = parameter.name, [entry.value for entry in entries if isinstance(entry, Constant)]
    for number in numbers:
        if number not in parameter.constraint:
            raise BayespplError(
                f"each entry of {name} must be {parameter.constraint.description}, not {format_number(number)}"
            )
    is_constant = len(numbers) == len(entries)
    if parameter.structure == "simplex" and is_constant and abs(float(sum(numbers)) - 1) > SIMPLEX_TOLERANCE:
        raise BayespplError(
            f"the entries of {name} add up to {float(sum(numbers)):.9g}, not 1; use fractions such as 1/3"
        )
    if parameter.rank < 2:
        return tuple(entries)
    if not is_constant and len(set(entries)) == 1:
        raise BayespplError(f"{name} must be a matrix: a list of lists, or a variable or constant with two plates")
    for row, column in combinations(range(size), 2):
        upper, lower = entries[row * size + column], entries[column * size + row]
        if parameter.structure == "cholesky" and isinstance(upper, Constant) and upper.value:
            raise BayespplError(f"{name} must be lower triangular, but its entry [{row}, {column}] is not 0")
        if parameter.structure == "positive definite" and _are_different(upper, lower):
            raise BayespplError(
                f"{name} must be symmetric, but its entries [{row}, {column}] and [{column}, {row}] differ"
            )
        entries[row * size + column] = Constant(Fraction(0)) if parameter.structure == "cholesky" else lower
    if any(isinstance(entry, Constant) and entry.value <= 0 for entry in entries[:: size + 1]):
        raise BayespplError(f"the diagonal of {name} must be positive")
    if parameter.structure == "positive definite" and is_constant:
        try:
            np.linalg.cholesky(np.array(numbers, dtype=float).reshape(size, size))
        except np.linalg.LinAlgError:
            raise BayespplError(f"{name} must be a positive definite matrix, as in [[1, 0.5], [0.5, 1]]") from None
    return tuple(entries)


def _are_different(first: Expression, second: Expression) -> bool:
    """Compare two expressions at a random point, so that `r * a * b` equals `b * a * r`. Sums are not compared."""
    if first == second or any(isinstance(leaf, Reduction) for item in (first, second) for leaf in iter_leaves(item)):
        return False
    point: defaultdict[object, float] = defaultdict(random.Random(0).random)
    left, right = (
        evaluate_expression(
            item, lambda leaf: float(leaf.value) if isinstance(leaf, Constant) else point[leaf], OPERATIONS
        )
        for item in (first, second)
    )
    return abs(float(left) - float(right)) > 1e-9 * abs(float(left) + float(right))


def _merge_rows(rows: Sequence[MultivariateCPD], given: Sequence[Reference]) -> MultivariateCPD:
    if not given:
        return rows[0]
    if len({(row.family, *row.parameters) for row in rows}) > 1:
        raise BayespplError("the rows of a multivariate variable need the same family and the same parameter names")
    state_count = len(given[0].states)
    stride = len(rows) // state_count
    branches = [_merge_rows(rows[state * stride : (state + 1) * stride], given[1:]) for state in range(state_count)]

    def select_entry(entries: Sequence[Expression], start: int = 0) -> Expression:
        if all(entry == entries[0] for entry in entries):
            return entries[0]
        middle = len(entries) // 2
        is_below = StateLookup(given[0], tuple(Fraction(state < start + middle) for state in range(state_count)))
        return Operation(
            "where", (is_below, select_entry(entries[:middle], start), select_entry(entries[middle:], start + middle))
        )

    parameters = {
        name: tuple(map(select_entry, zip(*(branch.parameters[name] for branch in branches), strict=True)))
        for name in rows[0].parameters
    }
    return MultivariateCPD(rows[0].family, parameters)


def check_multivariate_observations(
    variable: Variable, observations: Observations, columns: Mapping[str, np.ndarray], format_row: Callable[[int], str]
) -> None:
    """Reject censored components, and vectors with a fixed sum that are incomplete or have another sum.

    Args:
        variable: A multivariate variable.
        observations: The evidence on its elements.
        columns: The numeric columns of the data.
        format_row: Returns the location of a vector, given its index over `variable.plates`.

    Raises:
        BayespplError: An observation is invalid.
    """
    assert isinstance(variable.cpd, MultivariateCPD)
    family, vectors = MULTIVARIATE_FAMILIES[variable.cpd.family], observations.values.reshape(-1, *variable.event_shape)
    counts, sums = (~np.isnan(vectors)).sum(axis=1), vectors.sum(axis=1)

    def make_error(row: int | np.integer, problem: str) -> BayespplError:
        return BayespplError(f"{format_row(int(row))}: {variable.name} is {family.name}, so {problem}")

    for element_index in observations.partial:
        raise make_error(element_index // vectors.shape[1], "its components can be observed only as numbers")
    if family.total is None:
        return
    for row in np.flatnonzero(counts % vectors.shape[1]):
        raise make_error(row, "it needs all of its components or none; fill in the others")
    totals = _evaluate_total(variable, family.total, columns) + np.zeros(len(vectors))
    for row in np.flatnonzero(np.abs(sums - totals) > _OBSERVED_TOTAL_TOLERANCE):
        raise make_error(row, f"its components must add up to {totals[row]:.9g}, not {sums[row]:.9g}")
    for row in np.flatnonzero((vectors < 0 if family.is_discrete else vectors <= 0).any(axis=1)):
        raise make_error(row, f"its components must be {'non-negative' if family.is_discrete else 'positive'}")


def _evaluate_total(variable: Variable, total: float | str, columns: Mapping[str, np.ndarray]) -> np.ndarray | float:
    """Return the sum of each vector if it is a constant or a column, else NaN."""
    assert isinstance(variable.cpd, MultivariateCPD)
    if not isinstance(total, str):
        return total
    (expression,) = variable.cpd.parameters[total]
    if isinstance(expression, Constant):
        return float(expression.value)
    if isinstance(expression, ConstantArray):
        return expression.get_values(
            compute_coordinates(variable.plates, np.arange(variable.size // variable.shape[-1]))
        )
    reference = getattr(expression, "reference", None)
    return columns.get(reference.name, np.nan) if reference and reference[1:] == ((), "column", None) else np.nan
