"""Serialization of definitions, queries, cases and data to JSON-compatible spec values."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from bayesppl.spec.ir.data import Cases, Data, Observations
from bayesppl.spec.ir.evidence import IntervalEvidence, PointEvidence
from bayesppl.spec.ir.variables import TabularCPD, Variable
from bayesppl.spec.network import Network
from bayesppl.spec.parser.cases import COUNT_COLUMN
from bayesppl.spec.parser.cpt_nesting import nest_rows
from bayesppl.spec.parser.declarations import VariableDeclaration
from bayesppl.spec.parser.evidence import serialize_evidence, serialize_value
from bayesppl.spec.parser.factors import FactorDeclaration
from bayesppl.spec.parser.numbers import serialize_number
from bayesppl.spec.parser.symbol_table import make_reference
from bayesppl.spec.quantities import resolve_quantity
from bayesppl.spec.query import Query
from bayesppl.tabular.text import convert_to_text


def to_json_value(raw: object) -> Any:
    """Return a JSON-compatible deep copy of `raw`. Keys and unsupported scalars become text."""
    if isinstance(raw, dict):
        return {convert_to_text(key): to_json_value(value) for key, value in raw.items()}
    if isinstance(raw, list):
        return [to_json_value(item) for item in raw]
    return raw if type(raw) in (str, int, float, type(None)) else convert_to_text(raw)


def serialize_definitions(network: Network) -> dict[str, object]:
    """Return the spec fields `plates`, `constants`, `variables` and `factors`."""
    source = network.source
    return {
        **source.arrays.to_spec_fields(),
        "variables": {name: serialize_definition(definition) for name, definition in source.definitions.items()},
        "factors": [serialize_factor(factor, network.variables) for factor in source.factors],
    }


def serialize_definition(definition: VariableDeclaration | Variable) -> dict[str, object]:
    """Return the spec fields of one variable."""
    if isinstance(definition, VariableDeclaration):
        return to_json_value(definition.fields)
    assert isinstance(definition.cpd, TabularCPD)
    return serialize_table(definition.states, definition.cpd, allow_deterministic=True)


def serialize_factor(factor: FactorDeclaration, variables: Mapping[str, Variable]) -> dict[str, object]:
    """Return the spec fields of one factor."""
    weights = factor.fields["weights"]
    if isinstance(weights, np.ndarray):
        cells = list(map(serialize_number, weights.ravel().tolist()))
        weights = nest_rows(cells, [variables[name].states for name in factor.scope])
    return to_json_value({**factor.fields, "weights": weights})


def serialize_table(states: Sequence[str], table: TabularCPD, allow_deterministic: bool) -> dict[str, object]:
    """Return `states`, `given` and `p`. With `allow_deterministic`, one-hot rows are written under `is` instead."""
    has_decimal_rows = table.weights.dtype != object and abs(table.weights.sum(axis=-1) - 1).max() < 1e-3
    cells = (table.weights if has_decimal_rows else table.fractions).reshape(-1, len(states))
    is_deterministic = allow_deterministic and bool(table.given) and np.count_nonzero(cells) == len(cells)
    rows = (
        [states[index] for index in cells.argmax(axis=1)]
        if is_deterministic
        else [_serialize_row(states, row) for row in cells.tolist()]
    )
    names = [str(parent) for parent in table.given]
    given = {"given": names[0] if len(names) == 1 else names} if names else {}
    return {
        "states": list(states),
        **given,
        "is" if is_deterministic else "p": nest_rows(rows, [parent.states for parent in table.given]),
    }


def _serialize_row(states: Sequence[str], cells: list[Fraction | float]) -> dict[str, object]:
    # Keep a single zero: a single omitted state would receive the remainder of a rounded row.
    omit_zeros = cells.count(0) > 1
    return {state: serialize_number(cell) for state, cell in zip(states, cells, strict=True) if cell or not omit_zeros}


def serialize_query(query: Query) -> dict[str, object]:
    """Return the spec fields `observe`, `do` and `ask`."""
    return {
        "observe": {
            key: serialize_evidence(resolve_quantity(query.network, key).variable, evidence)
            for key, evidence in query.evidence_by_key.items()
        },
        "do": {name: serialize_entry(query, name) for name in query.interventions},
        "ask": list(query.ask),
    }


def serialize_entry(query: Query, key: str) -> object:
    """Return the intervention or, if there is none, the evidence on the variable or element `key`."""
    variable, element_index, _, _ = resolve_quantity(query.network, key)
    if key in query.interventions:
        return serialize_value(variable, query.interventions[key])
    if element_index is None or key in query.evidence_by_key:
        return serialize_evidence(variable, query.evidence_by_key[key])
    observations = query.observations[variable.name]
    return serialize_evidence(
        variable, observations.partial.get(element_index) or PointEvidence(observations.values[element_index])
    )


def serialize_rows(network: Network) -> dict[str, object]:
    """Return the spec fields `row_counts`, `data` and `cases`. A field that does not apply has a false value."""
    source, data, cases = network.source, network.data, network.cases
    return {
        "row_counts": data and data.row_counts is not None and source.row_count_column,
        "data": data and serialize_data(network, data),
        "cases": cases and source.has_learned_tables and serialize_cases(network, cases),
    }


def _transpose_columns(columns: Mapping[str, Sequence[object]], row_count: int) -> list[dict[str, object]]:
    return [{name: cells[row] for name, cells in columns.items() if cells[row] is not None} for row in range(row_count)]


def serialize_cases(network: Network, cases: Cases) -> list[dict[str, object]]:
    """Return one mapping per case, omitting missing values."""
    columns: dict[str, list[object]] = {}
    for name, codes in cases.columns.items():
        labels = (*make_reference(network.variables[name]).states, None)
        columns[name] = [labels[code] for code in codes.tolist()]
    if (cases.counts != 1).any():
        columns[COUNT_COLUMN] = [serialize_number(count) for count in cases.counts.tolist()]
    return _transpose_columns(columns, len(cases.counts))


def serialize_data(network: Network, data: Data) -> list[dict[str, object]]:
    """Return one mapping per data row, omitting missing values."""
    columns: dict[str, list[object]] = {
        name: list(map(serialize_number, cells.tolist())) for name, cells in data.numbers.items()
    }
    columns |= {name: [levels.labels[code] for code in levels.codes.tolist()] for name, levels in data.levels.items()}
    if data.row_counts is not None:
        columns[str(network.source.row_count_column)] = list(map(serialize_number, data.row_counts.tolist()))
    for name, observations in network.observations.items():
        for column, element_indices in data.observed_elements[name].items():
            cells = _serialize_observations(network.variables[name], observations)
            columns[column] = [cells[element_index] for element_index in element_indices.tolist()]
    records = _transpose_columns(columns, data.row_count)
    return records if any(records) else [{next(iter(columns or network.observations)): ""} for _ in records]


def _serialize_observations(variable: Variable, observations: Observations) -> list[object]:
    cells: list[object] = [
        None if math.isnan(value) else serialize_value(variable, value) for value in observations.values.tolist()
    ]
    for element_index, bound in observations.partial.items():
        assert isinstance(bound, IntervalEvidence)
        limits = ((">=", bound.low), ("<=", bound.high))
        cells[element_index] = " ".join(
            f"{sign}{serialize_number(limit)}" for sign, limit in limits if math.isfinite(limit)
        )
    return cells
