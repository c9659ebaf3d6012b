"""Parsing of the top-level keys of a spec."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bayesppl.spec.network import NetworkSource, read_network_source
from bayesppl.spec.parser.locations import RawMapping, SourceLocation
from bayesppl.spec.parser.plates import ArrayDeclarations, read_constants, read_plates
from bayesppl.spec.parser.values import copy_raw_value, read_keywords, read_name
from bayesppl.spec.scenario_state import QUERY_UPDATERS, ScenarioState, build_state

SPEC_KEYS = (
    "title",
    "description",
    "variables",
    "factors",
    "observe",
    "do",
    "ask",
    "expect",
    "cases",
    "data",
    "row_counts",
    "plates",
    "constants",
    "$schema",
)


class ParsedSpec(NamedTuple):
    """The fields of a Scenario. `claims` is the raw value of `expect` with its location, or None without that key."""

    state: ScenarioState
    title: str
    description: str
    claims: tuple[object, SourceLocation] | None


def read_spec(spec: Mapping[str, object], origin: str) -> ParsedSpec:
    """Parse and validate `spec`. `origin` is its file name, for error messages and relative paths."""
    root_location = SourceLocation(origin)
    fields = read_keywords(spec, SPEC_KEYS, root_location, "{variables: {...}, observe: {...}}")
    locations = {key: root_location.locate_key(fields, key, key) for key in SPEC_KEYS}
    if "variables" not in fields:
        raise root_location.make_error(
            "a spec needs `variables`, as in variables: {coin: {p: {heads: 0.5, tails: 0.5}}}"
        )
    source = _read_source(fields, locations, origin)
    updates = tuple((key, copy_raw_value(fields[key]), locations[key]) for key in QUERY_UPDATERS if key in fields)
    title, description = (_read_optional_text(fields.get(key), locations[key]) for key in ("title", "description"))
    claims = (fields["expect"], locations["expect"]) if "expect" in fields else None
    return ParsedSpec(build_state(source, updates), title, description, claims)


def _read_source(fields: RawMapping, locations: Mapping[str, SourceLocation], origin: str) -> NetworkSource:
    source = read_network_source(copy_raw_value(fields["variables"]), locations["variables"])
    plates = read_plates(copy_raw_value(fields.get("plates")), locations["plates"])
    constants = read_constants(copy_raw_value(fields.get("constants")), plates, locations["constants"])
    for name in constants.keys() & source.definitions.keys():
        raise locations["constants"].make_error(f"{name} is both a constant and a variable; rename one")
    with locations["row_counts"]:
        count_column = read_name(fields["row_counts"], "a column of `data`") if "row_counts" in fields else None
    source = replace(source, arrays=ArrayDeclarations(plates, constants), row_count_column=count_column)
    if "factors" in fields:
        source = source.with_factors(copy_raw_value(fields["factors"]), locations["factors"])
    for key, attach_rows in (("data", NetworkSource.with_data), ("cases", NetworkSource.with_cases)):
        if key in fields:
            rows = fields[key]
            row_source = Path(origin).parent / rows if isinstance(rows, str | os.PathLike) else rows
            source = attach_rows(source, row_source, locations[key])
    return source


def _read_optional_text(raw: object, location: SourceLocation) -> str:
    with location:
        return "" if raw in (None, "") else read_name(raw, "text").strip()
