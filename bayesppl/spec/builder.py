"""Construction of a Scenario from IR records.

Each record becomes a variable declaration whose expressions are syntax trees, so records and text share one
validation path, and `to_dict`, `set` and `with_data` work on either.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction

import numpy as np

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.spec.argument_checks import check_argument
from bayesppl.spec.ir.expressions import Constant, NumericValue, Operation, Reference
from bayesppl.spec.ir.variables import (
    ConditionalDistribution,
    DecisionCPD,
    DeterministicCPD,
    DirichletCPD,
    ExpressionCPD,
    MultivariateCPD,
    NoisyOrCPD,
    ParametricCPD,
    TabularCPD,
    UndirectedCPD,
    UnfittedCPD,
    UtilityCPD,
    Variable,
)
from bayesppl.spec.parser.constant_folding import get_cardinalities
from bayesppl.spec.parser.cpt_arrays import TableEntry
from bayesppl.spec.parser.cpt_nesting import nest_rows
from bayesppl.spec.parser.expressions import ParsedExpression
from bayesppl.spec.parser.factors import FactorEntry
from bayesppl.spec.parser.ir_arrays import ArrayCollector
from bayesppl.spec.parser.ir_syntax import build_syntax_tree
from bayesppl.spec.parser.locations import LocatedDict, SourceLocation
from bayesppl.spec.parser.numbers import read_number, serialize_number
from bayesppl.spec.parser.values import check_distinct
from bayesppl.spec.scenario import Scenario


def build_scenario(
    variables: Iterable[Variable | TableEntry],
    *,
    factors: Sequence[FactorEntry] = (),
    title: str = "",
    description: str = "",
    origin: str = "",
    lines: Mapping[str, int] | None = None,
) -> Scenario:
    """Build a Scenario from IR records, with the validation that a spec gets.

    References are resolved by name, and table axes are matched by state name. The attributes that the parser infers
    (`Variable.is_integer`, `Variable.support`, `Reference.kind` of a column) are recomputed, and a CPD over finite
    inputs is tabulated. Plates and constant arrays are collected from the records, and need no data table. Attach rows
    and evidence with `with_data`, `with_cases` and `observe`, which takes an array for a plated variable.

    Args:
        variables: The records, in any order. A TableEntry is validated in bulk, which is faster for large tables;
            its parents must have named states.
        factors: The undirected factors. A variable that only they define has an UndirectedCPD.
        title: The scenario's title.
        description: The scenario's description.
        origin: The file name for error messages.
        lines: The source line of each Variable, by name, for error messages.

    Returns:
        The scenario that the equivalent spec defines.

    Raises:
        BayespplError: A record is malformed, or the equivalent spec is invalid.
    """
    records = list(variables)
    for record in records:
        is_record = isinstance(record, Variable | TableEntry)
        check_argument("an item of variables", record, is_record, "give a Variable or a TableEntry")
    entries = [record for record in records if isinstance(record, TableEntry)]
    if len(entries) == len(records) and not factors:
        return Scenario.from_tables(entries, title, origin, description)
    with SourceLocation(origin):
        check_distinct([record.name for record in records])
        arrays = ArrayCollector([record for record in records if isinstance(record, Variable)])
    definitions = LocatedDict()
    for record in records:
        line = record.line if isinstance(record, TableEntry) else (lines or {}).get(record.name, 0)
        with SourceLocation(origin, line, record.name):
            definitions[record.name] = record if isinstance(record, TableEntry) else _build_declaration(record, arrays)
        definitions.lines[record.name] = line
    spec = {"title": title, "description": description, "variables": definitions, "factors": list(factors)}
    return Scenario.from_dict(spec | arrays.build_declarations().to_spec_fields(), origin)


def _build_declaration(variable: Variable, arrays: ArrayCollector) -> dict[str, object]:
    """Return the spec fields of `variable`."""
    cpd = variable.cpd
    if isinstance(cpd, DecisionCPD):
        return {"decision": list(variable.states), "given": list(cpd.information) or None}
    if isinstance(cpd, UtilityCPD):
        if not cpd.table_cells:
            return {"utility": _build_deterministic_tree(cpd, arrays, is_boolean=False)}
        cells = _nest_by_parents(list(map(serialize_number, cpd.table_cells)), cpd.table_parents)
        return {"given": [parent.name for parent in cpd.table_parents] or None, "utility": cells}
    clause = _build_clause(variable.cpd, variable.states, arrays)
    fields: dict[str, object] = {"states": list(variable.states)} if variable.states else {}
    # A noisy-OR lists its parents under `causes`.
    if variable.cpd.given and not isinstance(variable.cpd, NoisyOrCPD):
        fields["given"] = [_format_parent(parent, arrays) for parent in variable.cpd.given]
    fields |= clause
    if plate_names := [plate.name for plate in variable.plates]:
        fields["per"] = plate_names if plate_names[1:] else plate_names[0]
    if variable.event_plate is not None:
        fields["components"] = variable.event_plate.name
    if variable.initial_cpd is not None:
        fields["first"] = _build_initial_clause(variable, variable.initial_cpd, arrays)
    return fields


def _format_parent(parent: Reference, arrays: ArrayCollector) -> str:
    is_implied = parent.index is None or parent.index.is_implied
    return str(parent) if is_implied else build_syntax_tree(NumericValue(parent), arrays).text


def _build_initial_clause(variable: Variable, initial_cpd: ConditionalDistribution, arrays: ArrayCollector) -> object:
    if isinstance(initial_cpd, UnfittedCPD):
        raise BayespplError("initial_cpd cannot be an UnfittedCPD; give row 0 its probabilities")
    expected_names = [parent.name for parent in variable.cpd.given if parent.kind != "previous"]
    actual_names = [str(parent) for parent in initial_cpd.given]
    if actual_names and actual_names != expected_names and not isinstance(initial_cpd, NoisyOrCPD):
        raise BayespplError(
            f"initial_cpd.given is ({format_name_list(actual_names)}); it must be empty, or equal cpd.given "
            f"without the previous-row parents ({format_name_list(expected_names)})"
        )
    clause = _build_clause(initial_cpd, variable.states, arrays)
    # The bare form of `first` is unambiguous even if a state is named "p".
    return clause.get("p", clause)


def _build_clause(cpd: ConditionalDistribution, states: tuple[str, ...], arrays: ArrayCollector) -> dict[str, object]:
    """Return the CPD key of a spec with its value, or an empty dict for a variable that cases or factors define."""
    match cpd:
        case UnfittedCPD() | UndirectedCPD():
            return {}
        case TabularCPD():
            return {"counts": _nest_cells(cpd.weights, cpd.given, states)}
        case DirichletCPD():
            return {"dirichlet": _nest_cells(cpd.prior + cpd.counts, cpd.given, states)}
        case ExpressionCPD():
            rows = [_label_cells([build_syntax_tree(cell, arrays) for cell in row], states) for row in cpd.rows]
            return {"p": _nest_by_parents(rows, cpd.given)}
        case ParametricCPD():
            return {"dist": _nest_by_parents([build_syntax_tree(row, arrays) for row in cpd.rows], cpd.given)}
        case MultivariateCPD():
            return {"dist": build_syntax_tree(cpd, arrays)}
        case DeterministicCPD():
            return {"is": _build_deterministic_tree(cpd, arrays, is_boolean=bool(states))}
        case NoisyOrCPD():
            return {"noisy_or": _build_noisy_or_fields(cpd, arrays)}
    raise BayespplError(f"cpd is of type {type(cpd).__name__}; give a CPD record such as TabularCPD")


def _build_noisy_or_fields(cpd: NoisyOrCPD, arrays: ArrayCollector) -> dict[str, object]:
    cause_names = [_format_parent(cause, arrays) for cause in cpd.given]
    check_distinct(cause_names)
    if len(cpd.strengths) != len(cause_names):
        raise BayespplError(f"needs one strength per cause ({len(cause_names)}), but has {len(cpd.strengths)}")
    leak, *strengths = (serialize_number(read_number(value)) for value in (cpd.leak, *cpd.strengths))
    return {"causes": dict(zip(cause_names, strengths, strict=True)), "leak": leak}


def _build_deterministic_tree(cpd: DeterministicCPD, arrays: ArrayCollector, is_boolean: bool) -> ParsedExpression:
    """The root of the tree determines whether the variable has the states yes and no, so cast it if it disagrees."""
    tree = build_syntax_tree(cpd.expression, arrays)
    if tree.is_boolean == is_boolean:
        return tree
    operator_name, operand = ("!=", Fraction(0)) if is_boolean else ("*", Fraction(1))
    return build_syntax_tree(Operation(operator_name, (cpd.expression, Constant(operand))), arrays)


def _label_cells(cells: Sequence[object], states: tuple[str, ...]) -> dict[str, object]:
    if len(cells) != len(states):
        raise BayespplError(f"a row needs one cell per state ({len(states)}), but has {len(cells)}")
    return dict(zip(states, cells, strict=True))


def _nest_cells(cells: np.ndarray, given: Sequence[Reference], states: tuple[str, ...]) -> object:
    """Nest an array with axes (*parent states, state) by state name."""
    expected_shape = (*get_cardinalities(given), len(states))
    if cells.shape != expected_shape or not cells.size:
        raise BayespplError(f"its table has the shape {cells.shape}, but its parents and states need {expected_shape}")
    return _nest_by_parents([_label_cells(row, states) for row in cells.reshape(-1, len(states)).tolist()], given)


def _nest_by_parents(rows: Sequence[object], given: Sequence[Reference]) -> object:
    for parent in given:
        if not parent.states:
            raise BayespplError(f"the reference to {parent} in `given` has no states; list them")
        check_distinct(parent.states)
    expected_count = math.prod(get_cardinalities(given))
    if len(rows) != expected_count:
        raise BayespplError(f"needs one row per combination of parent states ({expected_count}), but has {len(rows)}")
    return nest_rows(rows, [parent.states for parent in given])
