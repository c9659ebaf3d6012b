"""Parsing and serialization of evidence."""

import math
import sys
from collections import Counter
from collections.abc import Mapping

import numpy as np

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.spec.ir.data import Observations
from bayesppl.spec.ir.evidence import (
    Evidence,
    IntervalEvidence,
    LikelihoodEvidence,
    PointEvidence,
    RepeatedEvidence,
    SetEvidence,
    TargetEvidence,
)
from bayesppl.spec.ir.expressions import Reference
from bayesppl.spec.ir.variables import DeterministicCPD, Variable
from bayesppl.spec.limits import MAX_REPEAT_COUNT
from bayesppl.spec.parser.cpt_rows import read_all_cells, read_probabilities
from bayesppl.spec.parser.locations import UNKNOWN_LOCATION, SourceLocation
from bayesppl.spec.parser.numbers import parse_number, read_number, read_weight, serialize_number
from bayesppl.spec.parser.plates import flatten_nested_lists
from bayesppl.spec.parser.values import find_state, read_keywords, read_name
from bayesppl.tabular.text import MISSING_VALUE_TOKENS

_BOUND_KEYS = ("above", "at_least", "below", "at_most")
_EVIDENCE_KEYS = ("one_of", "likelihood", "target", "repeated", *_BOUND_KEYS)


def read_evidence(variable: Variable, raw: object, location: SourceLocation = UNKNOWN_LOCATION) -> Evidence | None:
    """Parse the value of one `observe` entry. Return None for `repeated` with no observations."""
    if isinstance(raw, list):
        value_list = format_name_list(raw)
        raise BayespplError(
            f"a list of values for {variable.name} is ambiguous; write {{one_of: [{value_list}]}} if it is one "
            f"of them, or {{repeated: [{value_list}]}} for repeated observations"
        )
    if not isinstance(raw, dict):
        return PointEvidence(_read_observed_value(variable, raw))
    location = location._replace(context=variable.name)
    fields = read_keywords(raw, _EVIDENCE_KEYS, location, "{one_of: [a, b]}")
    with location:
        if fields and set(fields) <= set(_BOUND_KEYS):
            return read_interval(variable, fields)
        if len(fields) != 1:
            raise BayespplError(
                f"needs exactly one form of evidence out of {', '.join(_EVIDENCE_KEYS[:4])} and a range"
            )
        ((kind, body),) = fields.items()
        if kind == "repeated":
            return _read_repeated_evidence(variable, body)
        return (
            _read_set_evidence(variable, body)
            if kind == "one_of"
            else _read_soft_evidence(variable, kind, body, location)
        )


def read_array_evidence(variable: Variable, raw: object) -> Observations:
    """Parse nested lists with the evidence on each element of a plated variable; a missing value is unobserved."""
    name, labels = variable.name, variable.element_labels
    if not isinstance(raw, list):
        raise BayespplError(
            f"{name} has `per`; give its values in `data` or as a list, or name one element, as in {name}[{labels[0]}]"
        )
    try:
        cells = flatten_nested_lists(raw, variable.axes)
    except BayespplError as error:
        raise BayespplError(f"{name} {error}") from None
    values, partial = np.full(len(cells), np.nan), dict[int, Evidence]()
    for element_index, cell in enumerate(cells):
        is_token = isinstance(cell, str) and cell in MISSING_VALUE_TOKENS
        if cell is None or cell != cell or (is_token and cell not in variable.states):
            continue
        evidence = read_evidence(variable, cell)
        if isinstance(evidence, PointEvidence):
            values[element_index] = evidence.value
        elif isinstance(evidence, SetEvidence | LikelihoodEvidence | IntervalEvidence):
            partial[element_index] = evidence
        else:
            raise BayespplError(
                f"{name}[{labels[element_index]}] is an element, so it cannot be `repeated` or a `target`"
            )
    return Observations(values, partial)


def read_value(variable: Variable, raw: object) -> float:
    """Return a state index for a categorical variable, and a number otherwise."""
    if variable.states:
        return find_state(variable, raw if isinstance(raw, bool) else read_name(raw, f"a state of {variable.name}"))
    try:
        number = read_number(int(raw) if isinstance(raw, bool) else raw)
    except BayespplError as error:
        raise BayespplError(f"{variable.name} {error}") from None
    _check_integer(variable, float(number))
    return int(number) if variable.is_integer else float(number)


def _check_integer(variable: Variable, value: float) -> None:
    if variable.is_integer and value % 1:
        raise BayespplError(f"{variable.name} is a count, so it cannot be {value:g}; give an integer")


def check_observable(variable: Variable, value: float) -> None:
    """Raise BayespplError if `variable` cannot take point evidence at `value`."""
    _check_integer(variable, value)
    if isinstance(variable.cpd, DeterministicCPD) and not (variable.states or variable.is_integer):
        raise BayespplError(
            f"{variable.name} is derived and continuous, so it cannot be observed at a point; observe a range, "
            "as in {above: 2.9, below: 3.1}, or a noisy measurement of it"
        )


def _read_observed_value(variable: Variable, raw: object) -> float:
    value = read_value(variable, raw)
    check_observable(variable, value)
    return value


def _read_set_evidence(variable: Variable, raw: object) -> SetEvidence:
    if not (variable.states or variable.is_integer):
        raise BayespplError("`one_of` is for states and counts; give a range, as in {above: 3, at_most: 7}")
    if not (isinstance(raw, list) and raw):
        raise BayespplError("`one_of` needs a list with at least one value, as in [a, b]")
    return SetEvidence(tuple(sorted({read_value(variable, item) for item in raw})))


def _read_soft_evidence(
    variable: Variable, kind: str, raw: object, location: SourceLocation
) -> LikelihoodEvidence | TargetEvidence:
    if not variable.states:
        raise BayespplError(f"`{kind}` is for a variable with named states; observe a noisy measurement instead")
    reference = Reference(variable.name, variable.states)
    if kind == "target":
        return TargetEvidence(tuple(read_probabilities(raw, reference, location)))
    weights = read_all_cells(raw, reference, read_weight, location)
    if not any(weights):
        raise BayespplError("a likelihood of 0 for every state is impossible; make one weight positive")
    return LikelihoodEvidence(tuple(weights))


def _read_repeated_evidence(variable: Variable, raw: object) -> RepeatedEvidence | None:
    if not isinstance(raw, list | dict):
        raise BayespplError("`repeated` needs a list, as in [a, b, a], or counts, as in {a: 600, b: 400}")
    counts: Counter[float] = Counter()
    for value, raw_count in raw.items() if isinstance(raw, dict) else ((item, 1) for item in raw):
        count = read_weight(raw_count)
        if count.denominator != 1 or count > MAX_REPEAT_COUNT:
            raise BayespplError(
                f"{value}: a count of repeats must be an integer up to {MAX_REPEAT_COUNT:.0e}, not {raw_count}"
            )
        counts[_read_observed_value(variable, value)] += int(count)
    positive_counts = +counts
    return RepeatedEvidence(tuple(positive_counts), tuple(positive_counts.values())) if positive_counts else None


def _step_from_point_mass(point_mass: float, direction: int) -> float:
    return math.nextafter(point_mass, direction * math.inf) if point_mass else direction * sys.float_info.min


def _serialize_bound(variable: Variable, bound: float, direction: int) -> tuple[str, object]:
    strict_key, inclusive_key = _BOUND_KEYS[:2] if direction > 0 else _BOUND_KEYS[2:]
    for point_mass in variable.atoms:
        if bound == _step_from_point_mass(point_mass, direction):
            return strict_key, serialize_number(point_mass)
    return inclusive_key, serialize_number(bound)


def read_interval(variable: Variable, bounds: Mapping[str, object]) -> IntervalEvidence | SetEvidence:
    """Parse bounds keyed by `above`, `at_least`, `below` or `at_most`. Numeric states give a SetEvidence."""
    if {"above", "at_least"} <= set(bounds) or {"below", "at_most"} <= set(bounds):
        raise BayespplError("a range has at most one lower and one upper bound; remove one")
    limits = {key: read_number(raw) for key, raw in bounds.items()}
    low, high = (
        limits.get("above", limits.get("at_least", -math.inf)),
        limits.get("below", limits.get("at_most", math.inf)),
    )
    excluded = (limits.get("above"), limits.get("below"))
    if variable.states:
        numbers = {
            index: number for index, state in enumerate(variable.states) if (number := parse_number(state)) is not None
        }
        if len(numbers) < len(variable.states):
            raise BayespplError("a range needs states that are numbers; list the states with `one_of`")
        if indices := tuple(
            index for index, value in numbers.items() if low <= value <= high and value not in excluded
        ):
            return SetEvidence(indices)
    elif variable.is_integer:
        low = low if math.isinf(low) else math.ceil(low) + (math.ceil(low) in excluded)
        high = high if math.isinf(high) else math.floor(high) - (math.floor(high) in excluded)
        if low <= high:
            return IntervalEvidence(float(low), float(high))
    elif low < high:
        # The bounds are inclusive, so one that excludes a point mass moves to the adjacent float.
        start, end = (
            _step_from_point_mass(float(bound), direction)
            if is_strict and float(bound) in variable.atoms
            else float(bound)
            for bound, is_strict, direction in ((low, "above" in limits, 1), (high, "below" in limits, -1))
        )
        return IntervalEvidence(start, end)
    raise BayespplError("this range is empty, or a single point of a continuous variable; widen it")


def serialize_value(variable: Variable, value: float) -> str | int | float:
    """Return the state name or the number that a spec uses for `value`."""
    return variable.states[int(value)] if variable.states else serialize_number(value)


def serialize_evidence(variable: Variable, evidence: Evidence | Observations) -> object:
    """Return the raw value that `read_evidence` parses to `evidence`."""
    match evidence:
        case Observations(numbers, partial):
            entries = np.full(len(numbers), None)
            for element_index in np.flatnonzero(~np.isnan(numbers)).tolist():
                entries[element_index] = serialize_value(variable, float(numbers[element_index]))
            for element_index, element_evidence in partial.items():
                entries[element_index] = serialize_evidence(variable, element_evidence)
            return entries.reshape(variable.shape).tolist()
        case PointEvidence(value):
            return serialize_value(variable, value)
        case SetEvidence(values):
            return {"one_of": [serialize_value(variable, value) for value in values]}
        case RepeatedEvidence(values, counts):
            return {
                "repeated": {str(serialize_value(variable, v)): count for v, count in zip(values, counts, strict=True)}
            }
        case IntervalEvidence(low, high):
            sides = ((low, 1), (high, -1))
            return dict(_serialize_bound(variable, bound, sign) for bound, sign in sides if math.isfinite(bound))
        case LikelihoodEvidence(_, TargetEvidence() as target):
            return serialize_evidence(variable, target)
        case LikelihoodEvidence(cells) | TargetEvidence(cells):
            kind = "likelihood" if isinstance(evidence, LikelihoodEvidence) else "target"
            return {kind: dict(zip(variable.states, map(serialize_number, cells), strict=True))}


def format_evidence(raw: object) -> str:
    """Format serialized evidence in the syntax of `--observe X=...`."""
    if isinstance(raw, dict):
        return f"{{{format_name_list(f'{key}: {format_evidence(value)}' for key, value in raw.items())}}}"
    return f"[{format_name_list(raw)}]" if isinstance(raw, list) else str(raw)
