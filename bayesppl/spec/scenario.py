"""The Scenario: a Bayesian network together with a query."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.spec import parameter_paths, prior_paths, quantities, serializer
from bayesppl.spec.claims import Claim, read_claims, serialize_claims
from bayesppl.spec.import_record import ImportRecord
from bayesppl.spec.ir.data import Cases, Data, Observations
from bayesppl.spec.ir.evidence import Evidence
from bayesppl.spec.ir.factors import TableFactor
from bayesppl.spec.ir.families import FAMILIES
from bayesppl.spec.ir.variables import ConditionalDistribution, Variable
from bayesppl.spec.network import Network, NetworkSource
from bayesppl.spec.parser.cpt_arrays import TableEntry, build_tabular_variables
from bayesppl.spec.parser.evidence import format_evidence
from bayesppl.spec.parser.locations import UNKNOWN_LOCATION, SourceLocation
from bayesppl.spec.parser.values import check_distinct, copy_raw_value, find_name, read_mapping, read_name
from bayesppl.spec.query import PointMassObservation, Query
from bayesppl.spec.scenario_state import ScenarioState, UnboundScenario, build_state, rebuild_state, update_state
from bayesppl.spec.spec_reader import read_spec
from bayesppl.utils.display import Displayable


@dataclass(frozen=True, eq=False, repr=False)
class Scenario(Displayable):
    """An immutable model with evidence, interventions and requested quantities.

    Create one with `bayesppl.load`, `bayesppl.example` or `Scenario.from_dict`. Update methods return a new
    Scenario.

    Attributes:
        title: The title for reports.
        description: Free text for reports.
        origin: The source file name, or "" if there is none.
        imported: What `from_pymc` records about the import, or None.
    """

    _state: ScenarioState
    title: str = ""
    description: str = ""
    origin: str = ""
    _raw_claims: Mapping[object, object] = field(default_factory=dict)
    imported: ImportRecord | None = None

    def __post_init__(self) -> None:
        if not isinstance(self._state, ScenarioState):
            raise BayespplError(
                "Scenario: cannot be constructed directly; use bp.load(path) or bp.Scenario.from_dict(spec)"
            )

    @classmethod
    def from_dict(cls, spec: Mapping[str, object], origin: str = "") -> Scenario:
        """Parse and validate a spec.

        Args:
            spec: A mapping with the structure of a spec file.
            origin: The source file name, for error messages and for resolving relative `data` and `cases` paths.

        Returns:
            The scenario.

        Raises:
            BayespplError: The spec is invalid.
        """
        parsed = read_spec(spec, origin)
        scenario = cls(parsed.state, parsed.title, parsed.description, origin)
        return scenario._add_claims(*parsed.claims) if parsed.claims else scenario

    @classmethod
    def from_tables(
        cls, tables: Iterable[TableEntry], title: str = "", origin: str = "", description: str = ""
    ) -> Scenario:
        """Build a discrete Bayesian network from arrays.

        Args:
            tables: One entry per variable, in any order.
            title: The scenario's title.
            origin: The source file name, for error messages.
            description: The scenario's description.

        Returns:
            The scenario, without evidence.

        Raises:
            BayespplError: A name, shape or row is invalid, or the graph has a cycle.
        """
        entries = list(tables)
        with SourceLocation(origin) as location:
            if not entries:
                raise BayespplError("there are no variables; is it a network file?")
            check_distinct([entry.name for entry in entries])
        definitions = {variable.name: variable for variable in build_tabular_variables(entries, {}, origin)}
        source = NetworkSource(location, definitions, lines={entry.name: entry.line for entry in entries})
        return cls(build_state(source, ()), title, description, origin)

    @property
    def _query(self) -> Query:
        if isinstance(self._state, UnboundScenario):
            raise self._state.source.find_missing_rows_error() or AssertionError(
                "an unbound scenario must lack data or cases"
            )
        return self._state

    @property
    def requires_rows(self) -> bool:
        """Whether `with_data` or `with_cases` must be called before the scenario can be used."""
        return isinstance(self._state, UnboundScenario)

    @property
    def network(self) -> Network:
        """The network, which scenarios derived by `observe`, `do` and `asking` share by identity."""
        return self._query.network

    @property
    def variables(self) -> Mapping[str, Variable]:
        """The variables by name, in topological order."""
        return self._query.network.variables

    @property
    def factors(self) -> Sequence[TableFactor]:
        """The undirected factors that multiply the joint distribution. A Bayesian network has none."""
        return self._query.network.factors

    @property
    def open_decisions(self) -> list[str]:
        """The names of the decision variables that `do` has not set."""
        return [name for name in self.network.decisions if name not in self.interventions]

    @property
    def evidence(self) -> Mapping[str, Evidence]:
        """The evidence on scalar variables, by name."""
        return self._query.evidence

    @property
    def observations(self) -> Mapping[str, Observations]:
        """The evidence on plated variables, by name."""
        return self._query.observations

    @property
    def interventions(self) -> Mapping[str, float]:
        """The state index or number that `do` assigns, by variable name."""
        return self._query.interventions

    @property
    def ask(self) -> tuple[str, ...]:
        """The explicitly requested query keys."""
        return self._query.ask

    @property
    def claims(self) -> Sequence[Claim]:
        """The claimed answers, which `check` and `compare` test."""
        return read_claims(self.network, self._raw_claims, SourceLocation(self.origin, 0, "expect"))

    @property
    def query_keys(self) -> tuple[str, ...]:
        """The keys to report: `ask` or, if it is empty, every variable that is not fixed."""
        keys = self._query.query_keys
        if self.imported is None or self.ask:
            return keys
        return tuple([key for key in keys if key not in self.imported.auxiliary_names])

    @property
    def source_model(self) -> object | None:
        """The `pm.Model` that this scenario was imported from, or None if there is none or it has been edited."""
        return self.imported and self.imported.model

    def check_translatable(self, action: str) -> None:
        """Raise BayespplError if a part is PyMC code, which rules out `action`, such as "be saved"."""
        if self.imported and (names := self.imported.opaque_names):
            raise BayespplError(
                f"the scenario cannot {action}: no spec can express {format_name_list(names)}; "
                "keep the PyMC model, and make any change there"
            )

    @property
    def data(self) -> Data | None:
        """The covariate columns, or None without `data`."""
        return self.network.data

    @property
    def cases(self) -> Cases | None:
        """The decoded cases, or None without `cases`."""
        return self.network.cases

    @property
    def incomplete_cases(self) -> Cases | None:
        """The cases that missing values exclude from the counts of the Dirichlet tables, if any."""
        return self.network.incomplete_cases

    @property
    def improper_names(self) -> list[str]:
        """The variables with an improper prior, such as `Flat()`, that no intervention replaces."""
        return [
            name
            for name, variable in self.variables.items()
            if name not in self.interventions
            and not all(FAMILIES[row.family].is_proper for row in variable.distributions)
        ]

    @property
    def impossible_atoms(self) -> frozenset[PointMassObservation]:
        """The observations at a point mass that inference has found to be ruled out. Any update clears them."""
        return self._query.impossible_atoms

    def exclude_atoms(self, observations: Iterable[PointMassObservation]) -> Scenario:
        """Return the scenario whose `impossible_atoms` are `observations`, without validation."""
        query = Query(self.network, self._query.evidence_by_key, self._query.interventions, self.ask)
        query.impossible_atoms = frozenset(observations)
        return replace(self, _state=query)

    @property
    def is_discrete(self) -> bool:
        """Whether every variable is a scalar with a fixed table or a noisy-OR."""
        return self.network.is_discrete

    def make_open_decision_error(self) -> BayespplError:
        """Return the error that asks for `do` on the open decisions, of which there must be at least one."""
        names = self.open_decisions
        problem = (
            f"the decision {names[0]} is open; set it"
            if len(names) == 1
            else f"the decisions {format_name_list(names)} are open; set them, or all but one for `solve`,"
        )
        example = f"--do {names[0]}={self.variables[names[0]].states[0]}"
        return SourceLocation(self.origin).make_error(f"{problem} with `do`, as in {example}")

    def check_decisions(self) -> None:
        """Raise BayespplError if `do` leaves a decision open, since the scenario then has no single distribution."""
        if self.open_decisions:
            raise self.make_open_decision_error()

    def resolve_quantity(self, key: str) -> quantities.Quantity:
        """Return the variable, element, table or cell that a query key refers to."""
        return quantities.resolve_quantity(self.network, key)

    def list_cell_names(self, name: str) -> list[str]:
        """Return the query key of each table cell of the variable `name`, in C order."""
        return quantities.list_cell_names(self.variables[name])

    def get_element_labels(self, name: str) -> Sequence[int] | Sequence[str]:
        """Return the label of each element of the variable `name`, in C order; empty for a scalar."""
        return self.variables[find_name(name, self.variables)].element_labels

    def format_evidence(self, name: str) -> str:
        """Format the evidence or intervention on a variable or element, as in `sweater=red`."""
        return f"{name}={format_evidence(serializer.serialize_entry(self._query, name))}"

    def observe(self, evidence: Mapping[str, object] | None) -> Scenario:
        """Add evidence, replacing any on the same variable.

        Args:
            evidence: Evidence in spec syntax, by variable or element. A value of None clears that entry, and None
                clears all entries.

        Returns:
            A new scenario.

        Raises:
            BayespplError: A name or value is invalid, or conflicts with an intervention.
        """
        return self._update_query("observe", evidence)

    def do(self, values: Mapping[str, object] | None) -> Scenario:
        """Intervene on variables: remove their incoming edges and fix their values.

        Args:
            values: A state or number by variable. A value of None clears that entry, and None clears all entries.

        Returns:
            A new scenario.

        Raises:
            BayespplError: A name or value is invalid, or conflicts with the evidence.
        """
        return self._update_query("do", values)

    def asking(self, names: Iterable[str] | str | None) -> Scenario:
        """Select the quantities to report.

        Args:
            names: One or more query keys, or None for every variable that is not fixed.

        Returns:
            A new scenario.

        Raises:
            BayespplError: A key is unknown.
        """
        return self._update_query("ask", names)

    def expecting(self, claims: Mapping[str, object] | None) -> Scenario:
        """Add claimed answers, replacing any under the same key.

        Args:
            claims: Claims in the syntax of `expect`, or frozen SciPy distributions, by query key. A value of None
                clears that entry, and None clears all entries.

        Returns:
            A new scenario.

        Raises:
            BayespplError: A key is unknown, or a claim does not suit its quantity.
        """
        return replace(self, _raw_claims={}) if claims is None else self._add_claims(claims, UNKNOWN_LOCATION)

    def _add_claims(self, raw: object, location: SourceLocation) -> Scenario:
        with location:
            entries = read_mapping(copy_raw_value(raw), "{person: {Alex: 2/3}}")
        if not self.requires_rows:
            read_claims(self.network, entries, location)
        merged = {**self._raw_claims, **entries}
        return replace(self, _raw_claims={key: claim for key, claim in merged.items() if claim is not None})

    def with_data(self, rows: object) -> Scenario:
        """Replace the `data` rows.

        Args:
            rows: A DataFrame, a list of dicts or a file path.

        Returns:
            A new scenario.

        Raises:
            BayespplError: The rows are invalid, or no variable has `per`.
        """
        return self._rebuild_network(self._source.with_data(rows, SourceLocation(self.origin)))

    def with_cases(self, rows: object) -> Scenario:
        """Replace the `cases`.

        Args:
            rows: A DataFrame, a list of dicts or a file path.

        Returns:
            A new scenario.

        Raises:
            BayespplError: The rows are invalid, or the scenario has no table to learn.
        """
        return self._rebuild_network(self._source.with_cases(rows, SourceLocation(self.origin)))

    def set(self, path: str, value: object) -> Scenario:
        """Replace one number, a table row or a whole prior, with the same effect as editing the spec.

        Args:
            path: A parameter path such as `sweater.p.Alex.red`, `sweater.p.Alex` or `bias.dist`.
            value: A number in any notation that a spec accepts, a distribution such as "Beta(alpha=2, beta=2)", or a
                mapping as under `p`.

        Returns:
            A new scenario.

        Raises:
            BayespplError: `path` does not refer to exactly one such value, or the edited spec is invalid.
        """
        query, path = self._query, read_name(path, "a path")
        if edit := prior_paths.replace_prior(self.network, path, copy_raw_value(value)):
            return self._rebuild_network(self._source.with_definitions({edit.name: edit}), self.network)
        name, accessor = parameter_paths.resolve_path(query, path)
        updated = accessor.with_value(read_name(value, "a number"))
        if name is None:
            return self.observe(updated)
        return self._rebuild_network(self._source.with_definitions({name: updated}), self.network)

    def get(self, path: str) -> Fraction:
        """Read one number of the spec.

        Args:
            path: A parameter path, as for `set`.

        Returns:
            The exact value.

        Raises:
            BayespplError: `path` does not refer to exactly one number.
        """
        number = parameter_paths.resolve_path(self._query, read_name(path, "a path"))[1].value
        if number is None:
            raise BayespplError(f"{path} is an expression, not a number")
        return number

    def replace_records(
        self,
        evidence: Mapping[str, Evidence] | None = None,
        cpds: Mapping[str, ConditionalDistribution] | None = None,
        observations: Mapping[str, Observations] | None = None,
    ) -> Scenario:
        """Substitute IR records without validation.

        Args:
            evidence: Replaces all evidence on scalar variables.
            cpds: Replaces the CPDs of the named variables.
            observations: Replaces the observations of the named variables, including evidence on their elements.

        Returns:
            A new scenario.
        """
        return self._replace_state(self._query.replace_records(evidence, cpds, observations))

    def to_dict(self) -> dict[str, Any]:
        """Return the spec as JSON-compatible values, with `data` and `cases` inline."""
        self.check_translatable("be saved")
        spec = {
            "title": self.title,
            "description": self.description,
            **serializer.serialize_definitions(self.network),
            **serializer.serialize_query(self._query),
            "expect": serializer.to_json_value(serialize_claims(self._raw_claims)),
            **serializer.serialize_rows(self.network),
        }
        return {key: value for key, value in spec.items() if value}

    @property
    def _source(self) -> NetworkSource:
        return self._state.source if isinstance(self._state, UnboundScenario) else self.network.source

    def _update_query(self, key: str, raw: object) -> Scenario:
        state = update_state(self._state, key, raw)
        imported = self.imported if key == "ask" or not self.imported else self.imported._replace(model=None)
        return Scenario(state, self.title, self.description, self.origin, self._raw_claims, imported)

    def _replace_state(self, state: ScenarioState) -> Scenario:
        return replace(self, _state=state, imported=self.imported and self.imported._replace(model=None))

    def _rebuild_network(self, source: NetworkSource, previous: Network | None = None) -> Scenario:
        return self._replace_state(rebuild_state(self._state, source, previous))
