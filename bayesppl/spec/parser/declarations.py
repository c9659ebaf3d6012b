"""First parser pass: the CPD kind, states and dependencies of a definition, without resolving any name."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from bayesppl.errors import BayespplError
from bayesppl.spec.ir.plates import ROW_PLATE
from bayesppl.spec.parser.cpt_nesting import is_else, iter_raw_rows
from bayesppl.spec.parser.expressions import Identifier, ParsedExpression
from bayesppl.spec.parser.locations import LocatedDict, SourceLocation
from bayesppl.spec.parser.numbers import parse_number
from bayesppl.spec.parser.values import (
    check_distinct,
    describe_value,
    read_keywords,
    read_mapping,
    read_name,
    read_names,
)
from bayesppl.tabular.text import match_state

CPD_KEYS = ("p", "counts", "is", "noisy_or", "dirichlet", "dist")
INFLUENCE_DIAGRAM_KEYS = ("decision", "utility")
VARIABLE_KEYS = (
    "states",
    "given",
    *CPD_KEYS,
    *INFLUENCE_DIAGRAM_KEYS,
    "marginal",
    "per",
    "components",
    "first",
    "description",
)
BOOLEAN_STATES = ("yes", "no")


@dataclass(frozen=True)
class CPDClause:
    """An unparsed CPD.

    `kind` is one of CPD_KEYS or INFLUENCE_DIAGRAM_KEYS, "expression" for a deterministic variable, "undirected" for
    one that only factors define, or "learned".
    """

    kind: str
    raw: Any
    given: tuple[Identifier, ...]
    location: SourceLocation
    is_initial: bool = False

    def iter_rows(self) -> Iterator[tuple[object, SourceLocation]]:
        return iter_raw_rows(self.raw, self.kind, len(self.given), self.location, self.is_initial)


@dataclass(frozen=True)
class VariableDeclaration:
    """A definition after the first pass. `states` is empty for a numeric variable, or if no row names a state."""

    name: str
    fields: LocatedDict
    location: SourceLocation
    cpd: CPDClause
    initial_cpd: CPDClause | None
    states: tuple[str, ...]
    plate_names: tuple[str, ...]
    dependencies: tuple[Identifier, ...]


def parse_declaration(
    name: str, definition: object, variable_names: Collection[str], location: SourceLocation
) -> VariableDeclaration:
    """Check the keys of `definition`, and extract what is needed to sort the variables topologically."""
    fields = read_keywords(
        {} if definition is None else definition, VARIABLE_KEYS, location, "{p: {yes: 0.4, no: 0.6}}"
    )
    with location.locate_key(fields, "states"):
        declared_states = _read_declared_states(fields.get("states"))
    with location.locate_key(fields, "given"):
        given = read_given(fields.get("given", []), variable_names)
    with location.locate_key(fields, "per"):
        raw_plates = fields.get("per", [])
        plate_names = read_names(
            raw_plates if isinstance(raw_plates, list) else read_name(raw_plates, "`row` or a column")
        )
    cpd = _parse_clause(fields, given, declared_states, variable_names, location)
    with cpd.location:
        states = _infer_states(cpd, declared_states)
        if states and "utility" in fields:
            raise BayespplError("a utility must be a number, not a condition; write it like where(CONDITION, 10, 0)")
    initial_cpd = _parse_initial_clause(
        fields, cpd, states, variable_names, location.locate_key(fields, "first", f"{name}, first")
    )
    dependencies = dict.fromkeys(
        dependency
        for clause in (cpd, initial_cpd)
        if clause
        for identifier in _iter_dependencies(clause)
        for dependency in (identifier, *(item for item in identifier.iter_subscript_names() if item.name != name))
    )
    if any(identifier.previous for identifier in dependencies) != (initial_cpd is not None) or (
        initial_cpd and plate_names != (ROW_PLATE,)
    ):
        raise location.make_error("a sequence needs all of `per: row`, a `previous` parent, and `first` for row 0")
    return VariableDeclaration(name, fields, location, cpd, initial_cpd, states, plate_names, tuple(dependencies))


def _read_declared_states(raw: object) -> tuple[str, ...]:
    if raw is not None and not (isinstance(raw, list) and raw):
        raise BayespplError(f"`states` needs a list such as [red, other], but has {describe_value(raw or None)}")
    return read_names(raw or [])


def read_given(raw: object, variable_names: Collection[str]) -> tuple[Identifier, ...]:
    """Parse one parent name or a list of distinct ones."""
    given = tuple(_parse_parent(name, variable_names) for name in read_names(raw))
    check_distinct([str(parent) for parent in given])
    return given


def _parse_parent(text: str, variable_names: Collection[str]) -> Identifier:
    """Match `text` to a variable name case-insensitively. An unmatched name may later resolve to a column."""
    if text in variable_names:
        return Identifier(text)
    if text.endswith("]") and text.partition("[")[0].strip("`") in variable_names:
        return ParsedExpression.from_text(text).get_identifier()
    previous = text.lower().startswith("previous ")
    name, names = text[len("previous ") :].strip() if previous else text, tuple(variable_names)
    index = match_state(name, names)
    return Identifier(name if index is None else names[index], previous)


def _parse_clause(
    fields: LocatedDict,
    given: tuple[Identifier, ...],
    states: tuple[str, ...],
    variable_names: Collection[str],
    location: SourceLocation,
) -> CPDClause:
    kinds = [key for key in (*CPD_KEYS, *INFLUENCE_DIAGRAM_KEYS) if key in fields]
    if len(kinds) > 1:
        raise location.make_error(f"has both `{kinds[0]}` and `{kinds[1]}`; keep one")
    kind = kinds[0] if kinds else "learned"
    raw, clause_location = fields.get(kind), location.locate_key(fields, kind)
    if "marginal" in fields and kind not in ("p", "counts", "is"):
        raise location.make_error("`marginal` determines one row of `p`; give the other rows under `p`")
    if kind in INFLUENCE_DIAGRAM_KEYS and (
        extra_key := next((key for key in ("states", "per") if key in fields), None)
    ):
        raise location.make_error(f"has both `{kind}` and `{extra_key}`; remove `{extra_key}`")
    if kind == "utility" and not given:
        kind = "expression"
    if kind == "noisy_or":
        raw = read_keywords(raw, ("causes", "leak"), clause_location, "{causes: {flu: 0.8}, leak: 0.01}")
        with clause_location:
            causes = read_given(list(read_mapping(raw.get("causes"), "causes: {flu: 0.8}")), variable_names)
        if given and set(given) != set(causes):
            raise clause_location.make_error("`given` differs from the causes; omit `given`")
        given = causes
    if kind == "is" and not isinstance(raw, dict) and match_state(raw, states) is None:
        if given:
            raise clause_location.make_error(
                "with `given`, `is` needs a state for each row; for an expression, omit `given`"
            )
        kind = "expression"
    return CPDClause(kind, raw, given, clause_location)


def _infer_states(cpd: CPDClause, declared_states: tuple[str, ...]) -> tuple[str, ...]:
    if cpd.kind == "decision":
        if not (isinstance(cpd.raw, list) and cpd.raw):
            raise BayespplError(
                f"`decision` needs its options, such as [drill, wait], but has {describe_value(cpd.raw or None)}"
            )
        return read_names(cpd.raw)
    if cpd.kind in ("dist", "expression", "utility"):
        states = BOOLEAN_STATES if cpd.kind == "expression" and parse_expression(cpd.raw).is_boolean else ()
        if declared_states and declared_states != states:
            implied_states = "[yes, no]" if states else "none, since it is numeric"
            raise BayespplError(f"{describe_value(cpd.raw)} determines the states ({implied_states}); omit `states`")
        return states
    if cpd.kind == "noisy_or" and len(declared_states) != 2:
        raise BayespplError("noisy_or needs two `states`, the first meaning present, as in `states: [yes, no]`")
    if declared_states or cpd.kind == "learned":
        return declared_states
    row_states: dict[str, None] = {}
    for row, location in cpd.iter_rows():
        with location:
            keys = [row] if cpd.kind == "is" else row if isinstance(row, dict) else []
            row_states.update(dict.fromkeys(read_name(key, "a state") for key in keys if not is_else(key)))
    return tuple(row_states)


def _parse_initial_clause(
    fields: LocatedDict,
    cpd: CPDClause,
    states: tuple[str, ...],
    variable_names: Collection[str],
    location: SourceLocation,
) -> CPDClause | None:
    raw = fields.get("first")
    if raw is None:
        return None
    given = tuple(parent for parent in cpd.given if not parent.previous)
    if isinstance(raw, dict) and len(raw) == 1 and not set(raw) & set(states) and set(raw) <= set(CPD_KEYS):
        clause_fields = read_keywords(raw, CPD_KEYS, location, "")
        clause = _parse_clause(clause_fields, given if "noisy_or" not in raw else (), states, variable_names, location)
        return CPDClause(clause.kind, clause.raw, clause.given, location, is_initial=True)
    if states and isinstance(raw, dict):
        kind = "p"
    elif states and match_state(raw, states) is not None:
        kind = "is"
    else:
        with location:
            kind = "dist" if isinstance(raw, dict) or parse_expression(raw).is_distribution_call else "expression"
    return CPDClause(kind, raw, () if kind == "expression" else given, location, is_initial=True)


def parse_expression(raw: object) -> ParsedExpression:
    """Return the syntax tree of `raw`, which is text, a number, or already a syntax tree."""
    if isinstance(raw, ParsedExpression):
        return raw
    return ParsedExpression.from_text(read_name(raw, "a number, an expression or a distribution"))


def _iter_dependencies(clause: CPDClause) -> Iterator[Identifier]:
    yield from clause.given
    if clause.kind not in ("p", "dist", "expression"):
        return
    for row, location in clause.iter_rows():
        with location:
            if clause.kind != "p":
                yield from parse_expression(row).collect_identifiers()
            elif isinstance(row, dict):
                for cell in row.values():
                    if is_expression_text(cell):
                        yield from parse_expression(cell).collect_identifiers()


def is_expression_text(cell: object) -> bool:
    """Return whether `cell` is an expression, as opposed to a number or a malformed one such as `0,4` or `nan`."""
    if not isinstance(cell, str) or parse_number(cell) is not None:
        return isinstance(cell, ParsedExpression)
    return bool(cell.strip("0123456789,.% ")) and cell.lower().strip("+-.") not in ("nan", "inf")
