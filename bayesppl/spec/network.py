"""The evidence-independent part of a scenario: its variables, data and cases."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from bayesppl.spec import row_counts
from bayesppl.spec.ir.data import Cases, Data, Observations
from bayesppl.spec.ir.evidence import Evidence
from bayesppl.spec.ir.expressions import Reference
from bayesppl.spec.ir.factors import TableFactor
from bayesppl.spec.ir.plates import ROW_PLATE
from bayesppl.spec.ir.rounding import PrecisionTable
from bayesppl.spec.ir.variables import DecisionCPD, DeterministicCPD, NoisyOrCPD, TabularCPD, UtilityCPD, Variable
from bayesppl.spec.limits import MAX_CELLS, check_table_size
from bayesppl.spec.parser.cases import COUNT_COLUMN, CaseReader
from bayesppl.spec.parser.cpt_arrays import TableEntry, build_tabular_variables
from bayesppl.spec.parser.data import DataReader
from bayesppl.spec.parser.declarations import VariableDeclaration, parse_declaration
from bayesppl.spec.parser.definitions import build_variable
from bayesppl.spec.parser.factors import FactorDeclaration, build_factors, read_factor_declarations
from bayesppl.spec.parser.locations import SourceLocation
from bayesppl.spec.parser.multivariate import check_multivariate_observations
from bayesppl.spec.parser.plate_scope import PlateScope
from bayesppl.spec.parser.plates import ArrayDeclarations
from bayesppl.spec.parser.symbol_table import SymbolTable
from bayesppl.spec.parser.values import read_mapping, read_name
from bayesppl.spec.topological_sort import sort_topologically
from bayesppl.tabular.reader import read_rows
from bayesppl.tabular.row_batch import RowBatch

_COUNT_HEADINGS = ("count", "counts", "freq", "frequency")

logger = logging.getLogger("bayesppl")


@dataclass(frozen=True, eq=False)
class NetworkSource:
    """The input of `build_network`. A definition is a VariableDeclaration, or a Variable with a validated table."""

    location: SourceLocation
    definitions: Mapping[str, VariableDeclaration | Variable]
    data: RowBatch | None = None
    cases: RowBatch | None = None
    lines: Mapping[str, int] = field(default_factory=dict)
    arrays: ArrayDeclarations = field(default_factory=ArrayDeclarations)
    factors: tuple[FactorDeclaration, ...] = ()
    row_count_column: str | None = None

    @cached_property
    def declarations(self) -> dict[str, VariableDeclaration]:
        return {
            name: definition
            for name, definition in self.definitions.items()
            if isinstance(definition, VariableDeclaration)
        }

    @property
    def has_learned_tables(self) -> bool:
        return any(
            declaration.cpd.kind in ("learned", "dirichlet") and not declaration.plate_names
            for declaration in self.declarations.values()
        )

    def with_definitions(self, definitions: Mapping[str, VariableDeclaration | Variable]) -> NetworkSource:
        return replace(self, definitions={**self.definitions, **definitions})

    def with_factors(self, raw: object, location: SourceLocation) -> NetworkSource:
        """Attach the `factors` list. A variable in a scope that has only `states` is then undirected, not learned."""
        factors = read_factor_declarations(raw, self.definitions, location)
        scope_names = {name for factor in factors for name in factor.scope}
        undirected = {}
        for name, declaration in self.declarations.items():
            if name in scope_names and declaration.cpd.kind == "learned":
                if declaration.cpd.given or not declaration.states:
                    raise declaration.location.make_error(
                        "is in a factor and has no table; give it `states` without `given`, or a table"
                    )
                undirected[name] = replace(declaration, cpd=replace(declaration.cpd, kind="undirected"))
        return replace(self.with_definitions(undirected), factors=factors)

    def with_data(self, row_source: object, location: SourceLocation) -> NetworkSource:
        declarations = self.declarations.values()
        if not any(declaration.plate_names for declaration in declarations):
            raise location.make_error(
                "no variable has `per`, so none would read the data; add `per: row`, or use `cases`"
            )
        referenced_names = [
            *(dependency.name for declaration in declarations for dependency in declaration.dependencies),
            *(name for declaration in declarations for name in declaration.plate_names),
            *(label for declaration in declarations for label in self._list_column_labels(declaration)),
            *filter(None, [self.row_count_column]),
        ]
        expected_columns = dict.fromkeys(
            [
                *self.definitions,
                *(name for name in referenced_names if name != "row" and name not in self.arrays.constants),
            ]
        )
        has_sequence = any(declaration.initial_cpd for declaration in declarations)
        rows = read_rows(
            row_source, expected_columns, keep_empty=has_sequence, origin=_format_rows_origin(location, "data")
        )
        if not len(rows):
            raise location.make_error("the data has no rows; add one")
        for column in () if self.row_count_column else rows.column_names:
            if column.lower() in _COUNT_HEADINGS and column not in expected_columns:
                remedy = f"if each row stands for that many rows, add `row_counts: {column}`"
                logger.warning("%s: the column %r is not used; %s", rows.origin, column, remedy)
        return replace(self, data=rows)

    def _list_column_labels(self, declaration: VariableDeclaration) -> list[str]:
        """Return the labels of a variable's components or of its last plate, each of which may head a column."""
        raw = declaration.fields.get("components", declaration.plate_names[1:] and declaration.plate_names[-1])
        labels = self.arrays.plates[raw].labels if isinstance(raw, str) and raw in self.arrays.plates else raw
        return [label for label in labels if isinstance(label, str)] if isinstance(labels, list | tuple) else []

    def with_cases(self, row_source: object, location: SourceLocation) -> NetworkSource:
        if not self.has_learned_tables:
            raise location.make_error(
                "every table is specified, so the cases would have no effect; in the spec, remove `p` from the "
                "variables to be learned, or give them `dirichlet`"
            )
        return replace(
            self,
            cases=read_rows(
                row_source, [*self.definitions, COUNT_COLUMN], origin=_format_rows_origin(location, "cases")
            ),
        )

    def find_missing_rows_error(self) -> Exception | None:
        """Return the error to raise if the network still needs `data` or `cases`, else None."""
        for declaration in self.declarations.values():
            if self.data is None and not self.arrays.plates.keys() >= set(declaration.plate_names):
                return declaration.location.make_error(
                    "has `per`, but there is no data; add `data:`, --data or with_data(), or list the plate in `plates`"
                )
            needs_cases = declaration.cpd.kind == "learned" or (
                declaration.cpd.kind == "dirichlet" and not declaration.states
            )
            if needs_cases and self.cases is None:
                missing_part = (
                    "table; give it `p`, `counts`, `is` or `dist`"
                    if declaration.cpd.kind == "learned"
                    else "`states`; list them"
                )
                return declaration.location.make_error(
                    f"has no {missing_part}, or learn from `cases:`, --cases or with_cases()"
                )
        return None


def _format_rows_origin(location: SourceLocation, key: str) -> str:
    return f"{location.origin}:{location.line}: {key}" if location.origin and location.line else key


def read_network_source(raw: object, location: SourceLocation) -> NetworkSource:
    """Run the first parser pass on the `variables` mapping of a spec."""
    with location:
        raw_definitions = read_mapping(raw or None, "variables: {coin: {p: {heads: 0.5, tails: 0.5}}}")
    keys: dict[str, object] = {}
    for key in raw_definitions:
        with location.locate_key(raw_definitions, key) as key_location:
            if keys.setdefault(read_name(key), key) is not key:
                raise key_location.make_error(f"{key} is defined twice; remove one")
    declarations = {
        name: parse_declaration(name, raw_definitions[key], keys, location.locate_key(raw_definitions, key, name))
        for name, key in keys.items()
        if not isinstance(raw_definitions[key], TableEntry)
    }
    entries = {name: raw_definitions[key] for name, key in keys.items() if name not in declarations}
    other_references = (
        {name: Reference(name, declaration.states) for name, declaration in declarations.items()} if entries else {}
    )
    tabular_variables = dict(
        zip(entries, build_tabular_variables(list(entries.values()), other_references, location.origin), strict=True)
    )
    lines = {name: entries[name].line if name in entries else declarations[name].location.line for name in keys}
    return NetworkSource(
        location, {name: declarations.get(name) or tabular_variables[name] for name in keys}, lines=lines
    )


@dataclass(frozen=True, eq=False)
class Network:
    """Validated variables in topological order, with their decoded data and cases. Hashed by identity."""

    source: NetworkSource
    variables: Mapping[str, Variable]
    data: Data | None = None
    observations: Mapping[str, Observations] = field(default_factory=dict)
    cases: Cases | None = None
    incomplete_cases: Cases | None = None
    factors: tuple[TableFactor, ...] = ()

    @cached_property
    def is_discrete(self) -> bool:
        """Whether every variable is a scalar with a fixed table or a noisy-OR."""
        return all(map(_has_fixed_table, self.variables.values()))

    @cached_property
    def precisions(self) -> PrecisionTable:
        """How the value of each variable and data column is represented as a float."""
        return PrecisionTable(self.variables, self.data.numbers if self.data else {})

    @cached_property
    def decisions(self) -> tuple[str, ...]:
        """The names of the decision variables."""
        return tuple([name for name, variable in self.variables.items() if isinstance(variable.cpd, DecisionCPD)])

    @cached_property
    def utilities(self) -> tuple[str, ...]:
        """The names of the utility variables, in topological order."""
        return tuple([name for name, variable in self.variables.items() if isinstance(variable.cpd, UtilityCPD)])

    @cached_property
    def factor_variables(self) -> frozenset[str]:
        """The names of the variables in the scope of any factor."""
        return frozenset([name for factor in self.factors for name in factor.scope])

    @cached_property
    def evidence_cache(self) -> dict[tuple[str, str], Evidence]:
        """Parsed point evidence by `(name, state)`, which avoids reparsing in a loop of updates."""
        return {}

    @cached_property
    def child_by_parent(self) -> dict[str, str]:
        """One child of each variable that has any."""
        return {parent: variable.name for variable in self.variables.values() for parent in variable.parents}

    def is_derived(self, name: str) -> bool:
        """Return whether the variable `name` is defined by `is`, even if its expression has been tabulated."""
        definition = self.source.definitions[name]
        if isinstance(definition, Variable):
            return isinstance(definition.cpd, DeterministicCPD)
        return definition.cpd.kind == "expression"


def _has_fixed_table(variable: Variable) -> bool:
    cpd = variable.cpd
    return isinstance(cpd, TabularCPD | NoisyOrCPD) and not isinstance(cpd, DecisionCPD) and not variable.plate


def sort_definitions(source: NetworkSource) -> list[str]:
    """Return the variable names in topological order, ignoring previous-row dependencies."""
    definitions = source.definitions
    parents = {
        name: [
            dependency.name
            for dependency in definition.dependencies
            if not dependency.previous and dependency.name in definitions
        ]
        if isinstance(definition, VariableDeclaration)
        else [parent.name for parent in definition.cpd.given]
        for name, definition in definitions.items()
    }
    return sort_topologically(
        parents, lambda name: SourceLocation(source.location.origin, source.lines.get(name, 0), name)
    )


def build_network(source: NetworkSource, previous: Network | None = None) -> Network:
    """Run the second parser pass. `previous` is a network with the same rows whose unaffected variables are reused."""
    data = DataReader(source.data, source.arrays.plates)
    cases = None if source.cases is None else CaseReader(source.cases, COUNT_COLUMN in source.definitions)
    variables: dict[str, Variable] = {}
    order = sort_definitions(source)
    _check_total_size(source)
    for name in order:
        definition = source.definitions[name]
        if isinstance(definition, Variable):
            variables[name] = definition
        elif previous and _can_reuse_variable(definition, variables, previous):
            variables[name] = previous.variables[name]
        else:
            with definition.location:
                scope = PlateScope.from_plates(data, tuple(map(data.get_plate, definition.plate_names)))
            symbols = SymbolTable(scope, variables, source.declarations, source.arrays.constants)
            variables[name] = build_variable(definition, symbols, cases)
    network = Network(source, variables, factors=_build_network_factors(source, variables))
    if cases is not None:
        all_cases = cases.build_cases(variables.values())
        dirichlet_variables, incomplete_cases = cases.update_dirichlet_counts(variables, all_cases)
        network = replace(
            network, variables=variables | dirichlet_variables, cases=all_cases, incomplete_cases=incomplete_cases
        )
    if source.data is None and not any(variable.plate for variable in variables.values()):
        return network
    covariates = None if source.data is None else data.read_covariates(variables.values())
    observations = {
        name: data.read_observations(variable, covariates) for name, variable in variables.items() if variable.plate
    }
    for name, variable in variables.items():
        if variable.event_plate and covariates and covariates.observed_elements[name]:
            elements = next(iter(covariates.observed_elements[name].values())) // variable.event_plate.size
            locate_row = partial(_format_first_row, data.rows, elements)
            check_multivariate_observations(variable, observations[name], covariates.numbers, locate_row)
    network = replace(network, data=covariates, observations=observations)
    return _apply_row_counts(network, source.row_count_column) if source.row_count_column else network


def _format_first_row(rows: RowBatch, values: np.ndarray, value: int) -> str:
    return rows.format_location(int((values == value).argmax()))


def _apply_row_counts(network: Network, column: str) -> Network:
    """Return the network with the counts in `column` as weights or, if it needs that, with its rows written out."""
    source = network.source
    if source.data is None or network.data is None or column in source.definitions:
        raise source.location._replace(line=0, context="row_counts").make_error(
            f"{column} must be a column of `data`, and not a variable"
        )
    counts = row_counts.read_row_counts(source.data, column)
    if cause := row_counts.find_expansion_cause(network.variables, network.observations, counts):
        rows = row_counts.expand_rows(source.data, counts, cause)
        return replace(build_network(replace(source, data=rows, row_count_column=None)), source=source)
    observations = {
        name: row_counts.drop_uncounted_observations(evidence, counts)
        for name, evidence in network.observations.items()
        if network.variables[name].plate == ROW_PLATE
    }
    data = replace(network.data, row_counts=counts)
    return replace(network, data=data, observations={**network.observations, **observations})


def _build_network_factors(source: NetworkSource, variables: Mapping[str, Variable]) -> tuple[TableFactor, ...]:
    if not source.factors:
        return ()
    for name, variable in variables.items():
        declaration = source.declarations.get(name)
        if not _has_fixed_table(variable) or (declaration and declaration.cpd.kind == "learned"):
            raise SourceLocation(source.location.origin, source.lines.get(name, 0), name).make_error(
                "cannot be combined with `factors`; every variable then needs `states` and no `per`, and may have "
                "a fixed table or a `noisy_or`"
            )
    return build_factors(source.factors, variables)


def _check_total_size(source: NetworkSource) -> None:
    """Check the total cell count before allocation, since `else` lets a short spec define many large tables."""
    cell_count = 0
    for declaration in source.declarations.values():
        if declaration.cpd.kind not in ("noisy_or", "decision"):
            scope = [source.definitions.get(parent.name) for parent in declaration.cpd.given] + [declaration]
            sizes = [len(member.states) or 1 for member in scope if member]
            with declaration.location:
                check_table_size(sizes)
            cell_count += math.prod(sizes)
        if cell_count > MAX_CELLS:
            raise declaration.location.make_error(
                f"the tables up to this one are over the limit of {MAX_CELLS:,} cells; use fewer parents"
            )


def _can_reuse_variable(definition: VariableDeclaration, variables: Mapping[str, Variable], previous: Network) -> bool:
    if definition.plate_names or any(dependency.subscripts for dependency in definition.dependencies):
        return False  # Building it tells the DataReader which columns are in use.
    is_same_definition = previous.source.definitions[definition.name] is definition and not definition.initial_cpd
    return is_same_definition and all(
        variables.get(dependency.name) is previous.variables.get(dependency.name)
        for dependency in definition.dependencies
    )
