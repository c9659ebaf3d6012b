"""The evidence, interventions and requested quantities of a scenario, validated against its network."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.spec.ir.data import Observations
from bayesppl.spec.ir.evidence import Evidence, PointEvidence, RepeatedEvidence, SetEvidence, TargetEvidence
from bayesppl.spec.ir.plates import ROW_PLATE, list_element_labels
from bayesppl.spec.ir.variables import ConditionalDistribution, Variable
from bayesppl.spec.network import Network
from bayesppl.spec.parser.evidence import read_array_evidence, read_evidence, read_value
from bayesppl.spec.parser.locations import RawMapping, SourceLocation
from bayesppl.spec.parser.multivariate import check_multivariate_observations
from bayesppl.spec.parser.values import copy_raw_value, read_mapping, read_name
from bayesppl.spec.quantities import format_quantity_key, resolve_quantity


class PointMassObservation(NamedTuple):
    """An element of the variable `name` that is observed at `value`, which is one of its atoms."""

    name: str
    element_index: int
    value: float


class Query:
    """An immutable query. `evidence_by_key` is keyed by variable name, or by element key such as `weather[3]`.

    Under the name of a plated variable, it holds the Observations that `observe` lists for all elements.
    """

    impossible_atoms: frozenset[PointMassObservation] = frozenset()

    def __init__(
        self,
        network: Network,
        evidence_by_key: dict[str, Evidence | Observations],
        interventions: dict[str, float],
        ask: tuple[str, ...],
    ) -> None:
        self.network, self.evidence_by_key, self.interventions, self.ask = network, evidence_by_key, interventions, ask

    def with_evidence(self, raw: object, location: SourceLocation) -> Query:
        """Apply an `observe` mapping. None clears one entry or, as `raw`, all entries."""
        evidence_by_key = {} if raw is None else dict(self.evidence_by_key)
        cache = self.network.evidence_cache
        entries = _read_entries(raw, location)
        for item in entries.items():
            if type(item[1]) is str and item in cache:
                evidence_by_key[item[0]] = cache[item]
                continue
            with location.locate_key(entries, item[0]) as key_location:
                key, evidence = self._read_entry(*item, evidence_by_key, key_location)
            if evidence is None:
                evidence_by_key.pop(key, None)
                continue
            evidence_by_key[key] = evidence
            if (
                isinstance(evidence, PointEvidence)
                and type(item[1]) is str
                and key == item[0]
                and resolve_quantity(self.network, key).variable.states
            ):
                cache[item] = evidence
        query = Query(self.network, evidence_by_key, self.interventions, self.ask)
        if self.network.observations:
            with location:
                query._check_plated_evidence()
        return query._check_interventions(location)

    def _check_plated_evidence(self) -> None:
        """Validate what `observe` says about multivariate variables and about aggregated rows."""
        data = self.network.data
        for key in self.evidence_by_key:
            variable, element_index, _, _ = resolve_quantity(self.network, key)
            if variable.plate == ROW_PLATE and data and data.row_counts is not None:
                counts = data.row_counts if element_index is None else data.row_counts[element_index]
                if (counts > 1).any():
                    raise BayespplError(f"{key} stands for several rows under `row_counts`; give its value in `data`")
        for name, observations in self.observations.items():
            if (variable := self.network.variables[name]).event_plate and observations is not self.network.observations[
                name
            ]:
                check_multivariate_observations(
                    variable, observations, data.numbers if data else {}, partial(_format_vector_key, variable)
                )

    def _read_entry(
        self, raw_key: object, raw: object, existing_evidence: Mapping[str, object], location: SourceLocation
    ) -> tuple[str, Evidence | Observations | None]:
        quantity = resolve_quantity(self.network, raw_key)
        name, key = quantity.variable.name, format_quantity_key(quantity)
        if raw is None:
            return key, None
        if quantity.is_table:
            raise BayespplError(f"{key} is a table, which cannot be observed; write it under `p` to fix it")
        if name in self.network.decisions:
            raise BayespplError(f"{name} is a decision, which cannot be observed; set it with `do`")
        if quantity.variable.plate and quantity.element_index is None:
            return key, read_array_evidence(quantity.variable, copy_raw_value(raw))
        evidence = read_evidence(quantity.variable, copy_raw_value(raw), location)
        if quantity.variable.plate and isinstance(evidence, RepeatedEvidence | TargetEvidence):
            raise BayespplError(f"{key} is an element, so it cannot be `repeated` or a `target`; add rows to `data`")
        if isinstance(evidence, RepeatedEvidence) and sum(evidence.counts) > 1 and self.network.is_derived(name):
            raise BayespplError(
                f"{name} cannot be `repeated`: it is derived, so it has the same value in every repeat. To draw its "
                "inputs again each time, give them and it `per: row`, and put the repeats in `data`"
            )
        if isinstance(evidence, RepeatedEvidence) and name in self.network.child_by_parent:
            raise BayespplError(
                f"{name} cannot be `repeated`, since {self.network.child_by_parent[name]} depends on it; "
                "give both `per: row` and put the repeats in `data`"
            )
        if isinstance(evidence, RepeatedEvidence) and name in self.network.factor_variables:
            raise BayespplError(f"{name} is in a factor, so it cannot be `repeated`; repeat a child of it instead")
        if isinstance(evidence, TargetEvidence):
            for other_key, other_evidence in existing_evidence.items():
                if isinstance(other_evidence, TargetEvidence) and other_key != key:
                    raise BayespplError(f"both {other_key} and {name} have a `target`; keep one, or use `likelihood`")
        return key, evidence

    def with_interventions(self, raw: object, location: SourceLocation) -> Query:
        """Apply a `do` mapping. None clears one entry or, as `raw`, all entries."""
        interventions = {} if raw is None else dict(self.interventions)
        entries = _read_entries(raw, location)
        for key, value in entries.items():
            with location.locate_key(entries, key):
                variable, element_index, is_table, _ = resolve_quantity(self.network, key)
                if is_table or element_index is not None:
                    raise BayespplError(f"`do` applies to an entire variable; write {variable.name} instead of {key}")
                if variable.event_plate and value is not None:
                    raise BayespplError(f"`do` sets one value, but {key} is a vector; define it with `is` and `per`")
                if value is None:
                    interventions.pop(variable.name, None)
                elif variable.name in self.network.factor_variables:
                    raise BayespplError(
                        f"{variable.name} is in a factor, which has no direction for `do` to cut; observe it instead"
                    )
                else:
                    interventions[variable.name] = read_value(variable, copy_raw_value(value))
        return Query(self.network, self.evidence_by_key, interventions, self.ask)._check_interventions(location)

    def _check_interventions(self, location: SourceLocation) -> Query:
        """Return self, or raise an error if the evidence on an intervened variable is not implied by its value."""
        for name, value in self.interventions.items():
            evidence = self.evidence_by_key.get(name)
            is_consistent = (
                isinstance(evidence, Observations)
                or evidence in (None, PointEvidence(value))
                or (isinstance(evidence, SetEvidence) and value in evidence.values)
            )
            if not is_consistent or (name in self.network.observations and not _is_unobserved(self.observations[name])):
                raise location.make_error(
                    f"{name} is set by `do` but observed otherwise; clear one of the two, as with --observe {name}="
                )
        return self

    def with_ask(self, raw: object, location: SourceLocation) -> Query:
        """Replace the requested query keys."""
        names = [] if raw is None else copy_raw_value(raw)
        with location:
            keys = [read_name(name) for name in (names if isinstance(names, list) else [names])]
            ask = dict.fromkeys(format_quantity_key(resolve_quantity(self.network, key)) for key in keys)
        return Query(self.network, self.evidence_by_key, self.interventions, tuple(ask))

    def replace_records(
        self,
        evidence: Mapping[str, Evidence] | None,
        cpds: Mapping[str, ConditionalDistribution] | None,
        observations: Mapping[str, Observations] | None,
    ) -> Query:
        """Substitute IR records without validation; see `Scenario.replace_records`."""
        network, evidence_by_key = self.network, self.evidence_by_key
        if evidence is not None:
            evidence_by_key = {
                key: record
                for key, record in evidence_by_key.items()
                if key not in network.variables or key in network.observations
            } | dict(evidence)
        if observations:
            evidence_by_key = {
                key: record
                for key, record in evidence_by_key.items()
                if resolve_quantity(network, key).variable.name not in observations
            }
            network = replace(network, observations={**network.observations, **observations})
        if cpds:
            new_variables = {name: replace(network.variables[name], cpd=cpd) for name, cpd in cpds.items()}
            network = replace(
                network,
                source=network.source.with_definitions(new_variables),
                variables={**network.variables, **new_variables},
            )
        return Query(network, evidence_by_key, self.interventions, self.ask)

    @cached_property
    def evidence(self) -> Mapping[str, Evidence]:
        """The evidence on scalar variables without an intervention."""
        if not (self.interventions or self.network.observations):
            return cast("Mapping[str, Evidence]", self.evidence_by_key)
        variables = self.network.variables
        return {
            name: evidence
            for name, evidence in self.evidence_by_key.items()
            if name in variables and name not in self.interventions and not isinstance(evidence, Observations)
        }

    @cached_property
    def observations(self) -> Mapping[str, Observations]:
        """The observations from the data, overridden by evidence on individual elements."""
        overrides: dict[str, tuple[np.ndarray, dict[int, Evidence]]] = {}
        arrays = {key: entry for key, entry in self.evidence_by_key.items() if isinstance(entry, Observations)}
        defaults = {**self.network.observations, **arrays}
        for key, evidence in self.evidence_by_key.items():
            variable, element_index, _, _ = resolve_quantity(self.network, key)
            if element_index is not None and not isinstance(evidence, Observations):
                if variable.name not in overrides:
                    original = defaults[variable.name]
                    overrides[variable.name] = original.values.copy(), dict(original.partial)
                values, partial = overrides[variable.name]
                values[element_index] = evidence.value if isinstance(evidence, PointEvidence) else np.nan
                partial[element_index] = evidence
                if isinstance(evidence, PointEvidence):
                    del partial[element_index]
        return {**defaults, **{name: Observations(*fields) for name, fields in overrides.items()}}

    @cached_property
    def query_keys(self) -> tuple[str, ...]:
        """`ask` or, if it is empty, every variable that is neither fully observed nor intervened on."""
        if self.ask:
            return self.ask
        fixed_names = {name for name, evidence in self.evidence_by_key.items() if type(evidence) is PointEvidence}
        fixed_names.update(self.interventions)
        if self.network.observations:
            fixed_names.update(
                name for name, observations in self.observations.items() if not np.isnan(observations.values).any()
            )
        return tuple([name for name in self.network.variables if name not in fixed_names])


def _format_vector_key(variable: Variable, index: int) -> str:
    return f"{variable.name}[{list_element_labels(variable.plates)[index]}]" if variable.plates else "its value"


def _read_entries(raw: object, location: SourceLocation) -> RawMapping:
    if isinstance(raw, dict):
        return raw
    with location:
        return read_mapping(
            dict(raw.items()) if hasattr(raw, "items") else {} if raw is None else raw, "{sweater: red}"
        )


def _is_unobserved(observations: Observations) -> bool:
    return not observations.partial and bool(np.isnan(observations.values).all())
