"""Reader and writer for the UAI inference competition format and its evidence file.

Variables and states are identified by zero-based indices.
"""

import math
import os
import re
from itertools import islice

import numpy as np

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.formats.network_builder import (
    MAX_STATES,
    MAX_SYNTAX_ELEMENTS,
    LineCounter,
    NetworkBuilder,
    format_excerpt,
    has_unit_rows,
)
from bayesppl.formats.network_exporter import NetworkExporter, format_table_rows
from bayesppl.spec import limits
from bayesppl.spec.ir.evidence import PointEvidence
from bayesppl.spec.ir.variables import UndirectedCPD
from bayesppl.spec.parser.factors import FactorEntry
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.file_io import PathLike, read_text

# A comment starts with `#`, or with a `c` token at the start of a line.
_COMMENT_PATTERN = re.compile(r"(?:#|c(?<![^\r\n]c)(?!\S))[^\r\n]*")
_TOKEN_PATTERN = re.compile(r"\S+")
# A scope with two or more parents, as pyAgrum formats it. In pyAgrum's tables the first parent varies fastest.
_PYAGRUM_SCOPE_PATTERN = re.compile(r"^[0-9]++(?: [0-9]++){3,}+   # \S", re.MULTILINE)


class _Tokenizer:
    """Reads whitespace-separated tokens. `line` is the line number of the last token from `read_token`."""

    def __init__(self, text: str, builder: NetworkBuilder) -> None:
        self.text = builder.replace_comments(_COMMENT_PATTERN, "", text) if "#" in text or "c" in text else text
        self.builder, self.line = builder, 1
        self._line_counter, self._offset = LineCounter(self.text), 0

    def read_token(self) -> str:
        """Return the next token, or an empty string at the end of the text."""
        match = _TOKEN_PATTERN.search(self.text, self._offset)
        if match is None:
            return ""
        self._offset, self.line = match.end(), self._line_counter.advance_to(match.start())
        return match[0]

    def read_integer(self, description: str, upper_bound: int = 10**18) -> int:
        """Read an integer in [0, upper_bound). `description` names it in error messages."""
        token = self.read_token()
        if not token:
            raise self.make_error(f"the file ends where {description} should be; is it truncated?")
        if not (token.isascii() and token.isdigit() and len(token) < 19):
            problem = f"expected {description}, a non-negative integer, but found {format_excerpt(token)}"
            raise self.make_error(f"{problem}; check the counts before it")
        if int(token) >= upper_bound:
            raise self.make_error(f"{description} is {token}, but must be below {upper_bound}; numbering starts at 0")
        return int(token)

    def read_span(self, token_count: int) -> str:
        """Return the text of the next `token_count` tokens, or of all remaining tokens if there are fewer."""
        match = re.compile(rf"(?:\s++\S++){{0,{token_count}}}+").match(self.text, self._offset)
        assert match is not None
        self._offset = match.end()
        return match[0]

    def expect_end(self) -> None:
        if token := self.read_token():
            problem = f"expected the end of the file, but found {format_excerpt(token)}"
            raise self.make_error(f"{problem}; check the counts before it")

    def make_error(self, message: str) -> BayespplError:
        return self.builder.make_error(self.line, message)


def _list_evidence_paths(path: PathLike) -> list[str]:
    """Return the candidate evidence paths for `NAME.uai`, starting with the conventional `NAME.uai.evid`."""
    network_path = re.sub(r"(?i)\.gz\Z", "", os.fspath(path))
    stems = (network_path, os.path.splitext(network_path)[0])
    return [f"{stem}{extension}" for extension in (".evid", ".evid.gz") for stem in stems]


def read_network(path: PathLike) -> Scenario:
    """Read a UAI file, and apply the evidence file next to it if there is one."""
    scenario = parse_network(read_text(path), str(path))
    evidence_by_path = {
        evidence_path: parse_evidence(read_text(evidence_path), evidence_path, scenario)
        for evidence_path in _list_evidence_paths(path)
        if os.path.exists(evidence_path)
    }
    evidence = next(iter(evidence_by_path.values()), {})
    if any(other_evidence != evidence for other_evidence in evidence_by_path.values()):
        raise BayespplError(f"{path}: its evidence files differ ({format_name_list(evidence_by_path)}); keep only one")
    return scenario.observe(evidence) if evidence else scenario


def parse_network(text: str, origin: str) -> Scenario:
    """Parse a UAI `BAYES` or `MARKOV` network. `origin` names the source in error messages."""
    builder = NetworkBuilder(origin)
    tokenizer = _Tokenizer(text, builder)
    is_directed = _read_network_type(tokenizer, text) == "BAYES"
    variable_count = _declare_variables(tokenizer, builder)
    table_count = tokenizer.read_integer("the number of tables")
    if table_count > MAX_SYNTAX_ELEMENTS:
        raise builder.make_limit_error("tables", MAX_SYNTAX_ELEMENTS, tokenizer.line)
    headers = [_read_scope(tokenizer, variable_count, index, is_directed) for index in range(table_count)]
    tables = [_read_table(tokenizer, *header) for header in headers]
    tokenizer.expect_end()
    unnormalized = next((table for table in tables if not has_unit_rows(table.weights)), None) if is_directed else None
    if unnormalized and all(has_unit_rows(weights.reshape(weights.shape[-1], -1).T) for _, weights, _ in tables):
        raise builder.make_error(
            unnormalized.line,
            "its rows add up to 1 only if the variable's own state varies slowest, as pgmpy writes UAI; "
            "save it from pgmpy as BIF, or replace BAYES by MARKOV if the tables are factors in the standard order",
        )
    if is_directed and (unnormalized is None or len(tables) < variable_count):
        for (*parents, name), weights, line in tables:
            builder.add_table(name, parents, weights, line)
        return builder.build_scenario("")
    for table in tables:
        builder.add_factor(*table)
    scope_names = {name for table in tables for name in table.scope}
    for name, states in builder.states.items():
        if name not in scope_names:
            builder.add_factor([name], np.ones(len(states)), 0)
    if unnormalized is not None:
        problem = f"a row of variable {unnormalized.scope[-1]} (line {unnormalized.line}) does not add up to 1"
        builder.add_warning(f"{problem}, so the tables are read as the factors of a Markov network")
    return builder.build_scenario("")


def _read_network_type(tokenizer: _Tokenizer, text: str) -> str:
    token = tokenizer.read_token()
    network_type = token.upper()
    if network_type not in ("BAYES", "MARKOV"):
        excerpt = format_excerpt(token) if token else "nothing"
        raise tokenizer.make_error(f"expected BAYES or MARKOV, but found {excerpt}; is it a UAI file?")
    if network_type == "BAYES" and "   # " in text and (scope := _PYAGRUM_SCOPE_PATTERN.search(text)):
        raise tokenizer.builder.make_error(
            LineCounter(text).advance_to(scope.start()),
            "is formatted as pyAgrum writes UAI, with a nonstandard row order; "
            "save it from pyAgrum as BIF, or remove the comments if the last parent does vary fastest",
        )
    return network_type


def _declare_variables(tokenizer: _Tokenizer, builder: NetworkBuilder) -> int:
    """Read the cardinalities and return the number of variables."""
    variable_count, total_state_count = tokenizer.read_integer("the number of variables"), 0
    for index in range(variable_count):
        state_count = tokenizer.read_integer(f"the number of states of variable {index}")
        builder.check_state_count(f"variable {index}", state_count, tokenizer.line)
        total_state_count += state_count
        if total_state_count > min(max(len(tokenizer.text), MAX_STATES), limits.MAX_CELLS):
            raise tokenizer.make_error("declares more states than its tables can have cells; is the file truncated?")
        builder.declare_variable(str(index), tuple(map(str, range(state_count))), tokenizer.line)
    return variable_count


def _read_scope(
    tokenizer: _Tokenizer, variable_count: int, index: int, is_directed: bool
) -> tuple[str, list[str], tuple[int, ...]]:
    """Return the label for messages, the variables and the shape of the table at `index`."""
    builder = tokenizer.builder
    scope_size = tokenizer.read_integer("the number of variables in a scope", variable_count + 1)
    if is_directed and scope_size == 0:
        raise tokenizer.make_error("a scope is empty; list the parents, then the variable")
    scope = [str(tokenizer.read_integer("a variable in a scope", variable_count)) for _ in range(scope_size)]
    if is_directed:
        builder.begin_definition(scope[-1], scope[:-1], tokenizer.line)
    label = f"variable {scope[-1]}" if is_directed else f"factor {index}"
    return label, scope, builder.reserve_table(label, [builder.states[name] for name in scope], tokenizer.line)


def _read_table(tokenizer: _Tokenizer, label: str, scope: list[str], shape: tuple[int, ...]) -> FactorEntry:
    cell_count = tokenizer.read_integer(f"the size of the table of {label}")
    if cell_count != math.prod(shape):
        raise tokenizer.make_error(
            f"the table of {label} declares {cell_count:,} cells where its scope has {math.prod(shape):,}; "
            "tables must come in the order of their scopes"
        )
    weights = tokenizer.builder.parse_numbers(label, tokenizer.read_span(cell_count), cell_count, tokenizer.line)
    return FactorEntry(scope, weights.reshape(shape), tokenizer.line)


def parse_evidence(text: str, origin: str, scenario: Scenario) -> dict[str, str]:
    """Parse an evidence file for `scenario`, and return the observed state of each variable by name."""
    tokenizer = _Tokenizer(text, NetworkBuilder(origin))
    variables = scenario.variables
    token_count = sum(1 for _ in islice(_TOKEN_PATTERN.finditer(tokenizer.text), 2 * len(variables) + 3))
    if token_count == 0:
        return {}
    observed_count = tokenizer.read_integer("the number of observed variables")
    if token_count != 2 * observed_count + 1:
        if observed_count != 1 or token_count % 2:
            raise tokenizer.make_error(
                f"the count {observed_count} does not match the numbers that follow; "
                "write the number of observed variables, then a variable and a state for each, for one sample only"
            )
        # Before 2014, the format started with the number of samples.
        observed_count = tokenizer.read_integer("the number of observed variables")
    evidence: dict[str, str] = {}
    for _ in range(observed_count):
        name = str(tokenizer.read_integer("an observed variable", len(variables)))
        state = str(tokenizer.read_integer(f"the state of variable {name}", len(variables[name].states)))
        if evidence.setdefault(name, state) != state:
            raise tokenizer.make_error(f"variable {name} is observed in two states; keep one")
    tokenizer.expect_end()
    return evidence


def serialize_network(exporter: NetworkExporter) -> dict[str, str]:
    """Return the UAI text and that of any evidence files, keyed by path."""
    variables = exporter.variables
    indices = [str(index) for index in range(len(variables))]
    if set(indices) == exporter.scenario.variables.keys():  # The names are indices already, so preserve them.
        variables = [exporter.scenario.variables[index] for index in indices]
    index_by_name = {variable.name: index for variable, index in zip(variables, indices, strict=True)}
    renames = [
        f"{index}={variable.name}"
        for variable, index in zip(variables, indices, strict=True)
        if variable.name != index or variable.states != tuple(map(str, range(len(variable.states))))
    ]
    if renames:
        exporter.add_warning(
            f"UAI cannot represent names, so variables and states are numbered in order: {format_name_list(renames)}"
        )
    tables = [
        ((*variable.parents, variable.name), exporter.export_table(variable))
        for variable in variables
        if not isinstance(variable.cpd, UndirectedCPD)
    ]
    tables += [(factor.scope, np.atleast_1d(factor.values)) for factor in exporter.scenario.factors]
    lines = [
        "MARKOV" if exporter.scenario.factors else "BAYES",
        str(len(variables)),
        " ".join(str(len(variable.states)) for variable in variables),
        str(len(tables)),
        *(" ".join([str(len(scope)), *(index_by_name[name] for name in scope)]) for scope, _ in tables),
    ]
    for _, table in tables:
        lines += ["", str(table.size), *format_table_rows(table)]
    return exporter.make_output(lines) | _serialize_evidence(exporter, index_by_name)


def _serialize_evidence(exporter: NetworkExporter, index_by_name: dict[str, str]) -> dict[str, str]:
    observed_states = {
        name: int(evidence.value)
        for name, evidence in exporter.scenario.evidence.items()
        if isinstance(evidence, PointEvidence)
    }
    exporter.omitted_evidence = [name for name in exporter.scenario.evidence if name not in observed_states]
    pairs = [f"{index_by_name[name]} {state}" for name, state in observed_states.items()]
    text = " ".join([str(len(pairs)), *pairs]) + "\n"
    candidate_paths = _list_evidence_paths(exporter.destination)
    # Existing evidence files are overwritten, because stale evidence would be loaded with the new network.
    existing_paths = [path for path in candidate_paths if os.path.exists(path)]
    if existing_paths and not pairs:
        exporter.add_warning(
            f"the scenario has no point evidence, so {format_name_list(existing_paths)} now lists none"
        )
    return dict.fromkeys(existing_paths or (candidate_paths[:1] if pairs else []), text)
