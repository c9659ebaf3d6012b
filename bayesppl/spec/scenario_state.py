"""The state of a Scenario: a validated Query or, while its rows are missing, a spec with deferred query updates."""

from dataclasses import dataclass

from bayesppl.spec.network import Network, NetworkSource, build_network, sort_definitions
from bayesppl.spec.parser.locations import UNKNOWN_LOCATION, SourceLocation
from bayesppl.spec.parser.values import copy_raw_value
from bayesppl.spec.query import Query
from bayesppl.spec.serializer import serialize_query

QUERY_UPDATERS = {"do": Query.with_interventions, "observe": Query.with_evidence, "ask": Query.with_ask}

# A key of QUERY_UPDATERS, its raw value, and the value's location.
type QueryUpdate = tuple[str, object, SourceLocation]


@dataclass(frozen=True)
class UnboundScenario:
    """A spec that still needs `with_data` or `with_cases`, with its deferred query updates."""

    source: NetworkSource
    updates: tuple[QueryUpdate, ...]


ScenarioState = Query | UnboundScenario


def build_state(
    source: NetworkSource, updates: tuple[QueryUpdate, ...], previous: Network | None = None
) -> ScenarioState:
    """Build the network and apply `updates` in order, or defer both if `source` lacks its rows."""
    if source.find_missing_rows_error():
        sort_definitions(source)  # Report a cycle before any rows are supplied.
        return UnboundScenario(source, updates)
    query = Query(build_network(source, previous), {}, {}, ())
    for key, raw, location in updates:
        query = QUERY_UPDATERS[key](query, raw, location)
    return query


def update_state(state: ScenarioState, key: str, raw: object) -> ScenarioState:
    """Apply or defer one update. `key` is a key of `QUERY_UPDATERS`."""
    if isinstance(state, UnboundScenario):
        return UnboundScenario(state.source, (*state.updates, (key, copy_raw_value(raw), UNKNOWN_LOCATION)))
    return QUERY_UPDATERS[key](state, raw, UNKNOWN_LOCATION)


def rebuild_state(state: ScenarioState, source: NetworkSource, previous: Network | None = None) -> ScenarioState:
    """Apply the query of `state` to the network of `source`, and validate it again."""
    if isinstance(state, UnboundScenario):
        return build_state(source, state.updates, previous)
    updates = tuple((key, raw, UNKNOWN_LOCATION) for key, raw in serialize_query(state).items())
    return build_state(source, updates, previous)
