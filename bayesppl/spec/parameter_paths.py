"""Dotted parameter paths such as `sweater.p.Alex.red`, which read or replace one number of a spec."""

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial, reduce
from operator import getitem
from typing import Any

from bayesppl.errors import BayespplError, format_name_list, format_unknown_name_error
from bayesppl.spec.ir.expressions import Reference
from bayesppl.spec.ir.variables import MultivariateCPD, ParametricCPD, TabularCPD, Variable
from bayesppl.spec.network import Network
from bayesppl.spec.parser import cpt_rows
from bayesppl.spec.parser.cpt_nesting import ELSE_INDEX, index_keys_by_state, is_broadcast_row
from bayesppl.spec.parser.declarations import CPDClause, VariableDeclaration, parse_declaration, parse_expression
from bayesppl.spec.parser.distributions import get_parameter_texts
from bayesppl.spec.parser.expressions import ParsedExpression
from bayesppl.spec.parser.locations import UNKNOWN_LOCATION, RawMapping
from bayesppl.spec.parser.multivariate import find_multivariate_family
from bayesppl.spec.parser.numbers import parse_number, read_number, read_probability, serialize_number
from bayesppl.spec.quantities import get_table_axes, match_cell_indices, resolve_quantity, split_prefixes
from bayesppl.spec.query import Query
from bayesppl.spec.serializer import serialize_entry, serialize_table, to_json_value

_KINDS_WITHOUT_PROBABILITIES = ("decision", "undirected", "utility")


@dataclass(frozen=True)
class ParameterAccessor:
    """A functional lens on one number.

    Attributes:
        value: The current number, or None if the path refers to an expression.
        with_value: Returns a copy of the enclosing structure with a new number.
    """

    value: Fraction | None
    with_value: Callable[[Any], Any]

    def map_result(self, transform: Callable[[Any], Any]) -> ParameterAccessor:
        """Return an accessor that applies `transform` to the updated structure."""
        return ParameterAccessor(self.value, lambda value: transform(self.with_value(value)))

    def nest_under(self, mapping: RawMapping, key: object) -> ParameterAccessor:
        """Return an accessor that stores the updated structure under `key` in a copy of `mapping`."""
        return self.map_result(lambda new_value: {**mapping, key: new_value})


def _get_unique_accessor(accessors: Sequence[ParameterAccessor], path: str, hint: str) -> ParameterAccessor:
    """Return the only accessor. If there is none, the error message ends with `hint`."""
    if len(accessors) > 1:
        raise BayespplError(f"{path} is ambiguous, since names contain dots; edit the spec instead")
    if not accessors:
        raise BayespplError(f"{path} does not refer to a number; {hint}")
    return accessors[0]


def resolve_path(query: Query, path: str) -> tuple[str | None, ParameterAccessor]:
    """Return the variable whose definition contains the number at `path` (None for evidence), and its accessor."""
    head, _, rest = path.partition(".")
    if head != "observe" or head in query.network.variables:
        return _resolve_definition_path(query.network, path)
    accessors = [
        accessor.nest_under({}, key)
        for key, suffix in split_prefixes(rest, query.evidence_by_key)
        for accessor in _find_evidence_accessors(
            resolve_quantity(query.network, key).variable, serialize_entry(query, key), suffix
        )
    ]
    return None, _get_unique_accessor(
        accessors, path, "write one like observe.flip.repeated.heads, for existing evidence"
    )


def _resolve_definition_path(network: Network, path: str) -> tuple[str, ParameterAccessor]:
    """Return the variable name in `path`, and an accessor whose `with_value` returns its new definition."""
    prefixes = list(split_prefixes(path, network.variables))
    if not prefixes:
        raise BayespplError(
            format_unknown_name_error("there is no variable", path.split(".")[0], network.variables, "The variables")
        )
    matches = [
        (name, accessor)
        for name, suffix in prefixes
        for accessor in _find_variable_accessors(network, network.variables[name], suffix)
    ]
    accessor = _get_unique_accessor(
        [accessor for _, accessor in matches], path, _suggest_path(network, prefixes[-1][0])
    )
    return matches[0][0], accessor


def _suggest_path(network: Network, name: str) -> str:
    variable, definition = network.variables[name], network.source.declarations.get(name)
    kind = definition.cpd.kind if definition else "p"
    if kind == "noisy_or":
        return f"write {name}.noisy_or.leak or {name}.noisy_or.causes.{variable.cpd.given[0]}"
    if isinstance(variable.cpd, MultivariateCPD):
        return (
            f"write a parameter and the position in its list, as in {name}.dist.{next(iter(variable.cpd.parameters))}.0"
        )
    if kind == "expression" and not variable.states:
        return f"{name} is derived; change its inputs"
    if kind in _KINDS_WITHOUT_PROBABILITIES:
        return f"{name} has no probabilities; edit the spec instead"
    axes = [(str(parent), parent.states) for parent in variable.cpd.given]
    cpd = variable.cpd
    axes.append(
        ("a parameter", tuple(cpd.rows[0].parameters)) if isinstance(cpd, ParametricCPD) else (name, variable.states)
    )
    key = kind if kind in ("counts", "dirichlet", "dist") else "p"
    choices = "; ".join(f"{label}: {format_name_list(states)}" for label, states in axes)
    return f"write one like {'.'.join((name, key, *(states[0] for _, states in axes)))} ({choices})"


def _find_variable_accessors(network: Network, variable: Variable, path: str) -> Iterator[ParameterAccessor]:
    definition = network.source.declarations.get(variable.name)
    key, _, suffix = path.partition(".")
    if definition is None:
        yield from _find_table_accessors(variable, suffix) if key == "p" else ()
        return
    if definition.cpd.kind in _KINDS_WITHOUT_PROBABILITIES:
        return
    reparse = partial(parse_declaration, variable.name, variable_names=network.variables, location=definition.location)
    accessors = list(_find_declaration_accessors(definition, variable, key, suffix))
    if not accessors and key == "p" and isinstance(variable.cpd, TabularCPD):
        # The table is learned or defined by another key: serialize it under `p`, and edit that definition.
        retained_fields = {
            field: definition.fields[field] for field in ("per", "first", "description") if field in definition.fields
        }
        definition = reparse(
            serialize_table(variable.states, variable.cpd, allow_deterministic=False) | retained_fields
        )
        accessors = list(_find_declaration_accessors(definition, variable, key, suffix))
    # Declare inferred states explicitly, so that inserting a row cannot reorder them.
    fields = {"states": list(variable.states)} if variable.states and key not in ("is", "noisy_or") else {}
    yield from (accessor.nest_under(fields | definition.fields, key).map_result(reparse) for accessor in accessors)


def _find_table_accessors(variable: Variable, path: str) -> Iterator[ParameterAccessor]:
    table = variable.cpd
    assert isinstance(table, TabularCPD)

    def replace_cell(cell: tuple[int, ...], row: list[Fraction], value: object) -> Variable:
        weights = table.weights.copy()
        new_row = _rescale_row(row, cell[-1], read_probability(value))
        if not all(parse_number(float(number)) == number for number in new_row):
            weights = weights.astype(object)
        weights[cell[:-1]] = new_row
        return replace(variable, cpd=TabularCPD.from_weights(table.given, weights))

    for cell in match_cell_indices(path, get_table_axes(variable)):
        row = cpt_rows.normalize_row([read_number(weight) for weight in table.weights[cell[:-1]].tolist()])
        yield ParameterAccessor(row[cell[-1]], partial(replace_cell, cell, row))


def _rescale_row(row: Sequence[Fraction], index: int, value: Fraction) -> list[Fraction]:
    """Set `row[index]` to `value`, and rescale the other cells proportionally so that the row sums to 1."""
    other_mass = sum(row) - row[index]
    if not other_mass and value != 1 and len(row) != 2:
        raise BayespplError("the other cells of its row are all 0, so they cannot be rescaled; edit the row")
    return [
        value if position == index else (1 - value) * (cell / other_mass if other_mass else 1)
        for position, cell in enumerate(row)
    ]


def _find_declaration_accessors(
    definition: VariableDeclaration, variable: Variable, key: str, path: str
) -> Iterator[ParameterAccessor]:
    child, raw = Reference(variable.name, variable.states), definition.fields.get(key)
    if raw is None:
        return
    if key == "marginal":
        yield from find_row_accessors("p", child, raw, path)
    elif key == "noisy_or":
        yield from find_value_accessors({"leak": 0, **to_json_value(definition.cpd.raw)}, path)
    elif key == "first" and (initial_clause := definition.initial_cpd) and variable.initial_cpd:
        accessors = _find_clause_accessors(initial_clause, child, variable.initial_cpd.given, path)
        yield from (
            accessors
            if initial_clause.raw is raw
            else (accessor.nest_under({}, initial_clause.kind) for accessor in accessors)
        )
    elif key == definition.cpd.kind:
        yield from _find_clause_accessors(definition.cpd, child, variable.cpd.given, path)
    elif key == "is" and not path:
        yield from find_value_accessors(raw, path)


def _find_clause_accessors(
    clause: CPDClause, child: Reference, inputs: Sequence[Reference], path: str
) -> Iterator[ParameterAccessor]:
    given = inputs[: len(clause.given)]
    find_in_row = partial(find_row_accessors, clause.kind, child)
    if clause.is_initial and is_broadcast_row(clause.raw, clause.kind, True):
        given = ()
    yield from find_nested_accessors(clause.raw, clause.kind, given, path, find_in_row, False)


def find_nested_accessors(
    raw: Any,
    kind: str,
    given: Sequence[Reference],
    path: str,
    find_in_row: Callable[[object, str], Iterator[ParameterAccessor]],
    is_under_else: bool,
) -> Iterator[ParameterAccessor]:
    """Follow the parent states in `path` through nested rows, and yield what `find_in_row` finds for its remainder."""
    if not given or is_broadcast_row(raw, kind, is_under_else):
        yield from find_in_row(raw, path)
        if not given:
            return
        raw = {"else": raw}
    parent = given[0]
    keys = index_keys_by_state(raw, parent, UNKNOWN_LOCATION)
    indices = {"else": ELSE_INDEX} | {state: index for index, state in enumerate(parent.states)}
    for state, suffix in split_prefixes(path, indices):
        source = indices[state] if indices[state] in keys else ELSE_INDEX
        if source in keys:
            subtree = raw[keys[source]]
            if source != indices[state] and given[1:] and is_broadcast_row(subtree, kind, True):
                subtree = {"else": subtree}
            for accessor in find_nested_accessors(
                subtree, kind, given[1:], suffix, find_in_row, indices[state] == ELSE_INDEX
            ):
                yield accessor.nest_under(raw, keys.get(indices[state], state))


def _find_entry_accessors(call: ParsedExpression, path: str) -> Iterator[ParameterAccessor]:
    """Yield the accessor of `mu.0` or `cov.0.1` in a multivariate call. A symmetric matrix stays symmetric."""

    def split_lists(node: ast.expr) -> object:
        return dict(enumerate(map(split_lists, node.elts))) if isinstance(node, ast.List) else call.get_node_text(node)

    def join_lists(entries: object) -> str:
        return f"[{', '.join(map(join_lists, entries.values()))}]" if isinstance(entries, dict) else str(entries)

    family, (_, keywords, _) = find_multivariate_family(call), call.unpack_call()
    name, *suffix = path.split(".")
    if family is None or name not in keywords or not all(part.isdecimal() for part in suffix):
        return
    positions = [int(part) for part in suffix]

    def format_call(value: object) -> str:
        arguments: RawMapping = {key: split_lists(node) for key, node in keywords.items()}
        is_symmetric = family.parameters[name].structure == "positive definite"
        for *keys, last_key in ([name, *positions], [name, *positions[:: -1 if is_symmetric else 1]]):
            reduce(getitem, keys, arguments)[last_key] = value
        return f"{family.name}({', '.join(f'{key}={join_lists(entries)}' for key, entries in arguments.items())})"

    entry = split_lists(keywords[name])
    for position in positions:
        entry = entry.get(position) if isinstance(entry, dict) else None
    if isinstance(entry, str):
        yield ParameterAccessor(parse_number(entry), format_call)


def find_row_accessors(kind: str, child: Reference, raw: Any, path: str) -> Iterator[ParameterAccessor]:
    """Yield the accessors that `path` matches within one raw row of the CPD key `kind`."""
    if kind == "dist" and find_multivariate_family(parse_expression(raw)):
        yield from _find_entry_accessors(parse_expression(raw), path)
    elif kind == "dist":
        texts, format_call = get_parameter_texts(parse_expression(raw))
        for accessor in find_value_accessors(texts.get("", texts), path):
            yield accessor.map_result(lambda new: format_call(new if isinstance(new, dict) else {"": new}))
    elif kind in ("p", "counts", "dirichlet"):
        if not isinstance(raw, dict):
            yield from find_value_accessors(raw, path)
            raw = dict.fromkeys(child.states, raw)
        keys = index_keys_by_state(raw, child, UNKNOWN_LOCATION)
        if path in child.states:
            index = child.states.index(path)
            yield (
                _make_probability_accessor(raw, keys, child, index)
                if kind == "p"
                else _make_cell_accessor(raw, keys, child, index)
            )
        elif path == "else" and ELSE_INDEX in keys:
            yield from find_value_accessors(raw, str(keys[ELSE_INDEX]))


def _make_cell_accessor(row: RawMapping, keys: dict[int, object], child: Reference, index: int) -> ParameterAccessor:
    current_value = row.get(keys.get(index, keys.get(ELSE_INDEX)), 0)
    return ParameterAccessor(parse_number(current_value), lambda value: value).nest_under(
        row, keys.get(index, child.states[index])
    )


def _make_probability_accessor(
    row: RawMapping, keys: dict[int, object], child: Reference, index: int
) -> ParameterAccessor:
    has_implicit_remainder = index in keys and ELSE_INDEX not in keys and len(keys) == len(child.states) - 1
    if has_implicit_remainder or any(parse_number(cell) is None for cell in row.values()):
        return _make_cell_accessor(row, keys, child, index)
    probabilities = cpt_rows.read_probabilities(row, child, UNKNOWN_LOCATION)

    def replace_cell(value: object) -> dict[str, object]:
        return dict(
            zip(
                child.states,
                map(serialize_number, _rescale_row(probabilities, index, read_probability(value))),
                strict=True,
            )
        )

    return ParameterAccessor(probabilities[index], replace_cell)


def _find_evidence_accessors(variable: Variable, raw: object, path: str) -> Iterator[ParameterAccessor]:
    """Yield the accessors that `path` matches within serialized evidence."""
    kind, _, suffix = path.partition(".")
    if variable.states and isinstance(raw, dict) and kind in set(raw) & {"target", "repeated"}:
        child = Reference(variable.name, variable.states)
        accessors = find_row_accessors("p" if kind == "target" else "counts", child, raw[kind], suffix)
        return (accessor.nest_under(raw, kind) for accessor in accessors)
    return find_value_accessors(raw, path)


def find_value_accessors(raw: object, path: str) -> Iterator[ParameterAccessor]:
    """Yield the accessors that `path` matches as a sequence of keys in nested mappings."""
    if isinstance(raw, dict):
        keys = {str(key): key for key in raw}
        for prefix, suffix in split_prefixes(path, keys):
            yield from (
                accessor.nest_under(raw, keys[prefix]) for accessor in find_value_accessors(raw[keys[prefix]], suffix)
            )
    elif not path and not isinstance(raw, list):
        yield ParameterAccessor(parse_number(raw), lambda value: value)
