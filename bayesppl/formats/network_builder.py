"""Shared back end of the network readers: validates declarations and CPDs, and builds the Scenario from IR records."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from bayesppl.errors import BayespplError, format_name_list, format_unknown_name_error
from bayesppl.spec import limits
from bayesppl.spec.builder import build_scenario
from bayesppl.spec.ir.expressions import Reference
from bayesppl.spec.ir.variables import ConditionalDistribution, DecisionCPD, TabularCPD, UndirectedCPD, Variable
from bayesppl.spec.parser.cpt_arrays import FLOAT_ROW_SUM_TOLERANCE, TableEntry
from bayesppl.spec.parser.factors import MAX_WEIGHT, FactorEntry
from bayesppl.spec.parser.locations import SourceLocation
from bayesppl.spec.parser.numbers import read_number
from bayesppl.spec.parser.utilities import build_utility_cpd, check_utility_size
from bayesppl.spec.scenario import Scenario

# The title that bnlearn, pgmpy and bayesppl write where a format requires one.
PLACEHOLDER_TITLE = "unknown"
MAX_VARIABLES = 200_000
MAX_STATES = 100_000
# Comments and quoted strings, NET attributes, or XML elements in one file.
MAX_SYNTAX_ELEMENTS = 1_000_000

# The state names along each axis of a conditional probability table (CPT): the parents, then the child.
type TableAxes = list[tuple[str, ...]]

logger = logging.getLogger("bayesppl")


def parse_floats(tokens: Sequence[str]) -> NDArray[np.float64]:
    """Convert tokens to floats. Raises ValueError for an invalid token."""
    return np.fromiter(map(float, tokens), np.float64, len(tokens))


def is_number(token: str) -> bool:
    """Return whether `parse_numbers` accepts `token`."""
    try:
        float(token)
    except ValueError:
        return False
    return "_" not in token  # float("0_1") is 1.


def has_unit_rows(weights: NDArray[np.float64]) -> bool:
    """Return whether every row along the last axis adds up to 1, within the tolerance for rounding."""
    with np.errstate(all="ignore"):
        return bool(abs(weights.sum(axis=-1) - 1).max() <= FLOAT_ROW_SUM_TOLERANCE)


def format_excerpt(text: str) -> str:
    """Quote the first line of `text`, truncated to 40 characters, for an error message."""
    return repr(text.lstrip()[:40].partition("\n")[0].rstrip())


def _format_first_line(line: int) -> str:
    return f", first at line {line}" if line else ""


class LineCounter:
    """Converts nondecreasing character offsets in a text to line numbers, in linear total time."""

    def __init__(self, text: str, first_line: int = 1) -> None:
        self._text, self._offset, self._line = text, 0, first_line

    def advance_to(self, offset: int) -> int:
        """Return the line number at `offset`."""
        self._line += self._text.count("\n", self._offset, offset)
        self._offset = offset
        return self._line


class NetworkBuilder:
    """Collects the variable declarations of one network, then their CPDs.

    Every `line` parameter is the source line for error messages, or 0 if there is none.

    Args:
        origin: The name of the source in error messages.

    Attributes:
        states: The states of each declared variable. A continuous variable or a utility has none.
        decisions: The names of the declared decisions.
        utilities: The names of the declared utilities.
    """

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.decisions: set[str] = set()
        self.utilities: set[str] = set()
        self._warnings: list[str] = []
        self._default_names: list[str] = []
        self._normalized_names: list[str] = []
        self.states: dict[str, tuple[str, ...]] = {}
        self._definitions: dict[str, TableEntry | Variable] = {}
        self._declaration_lines: dict[str, int] = {}
        self._definition_lines: dict[str, int] = {}
        self._factors: list[FactorEntry] = []
        self._cell_count = 0

    def make_error(self, line: int, message: str) -> BayespplError:
        return SourceLocation(self.origin, line).make_error(message)

    def make_limit_error(self, description: str, limit: int, line: int) -> BayespplError:
        return self.make_error(line, f"has more than the limit of {limit:,} {description}; is it the right file?")

    def add_warning(self, message: str) -> None:
        """Queue a message, which is logged once the scenario is valid."""
        self._warnings.append(message)

    def replace_comments(
        self, pattern: re.Pattern[str], replacement: str | Callable[[re.Match[str]], str], text: str
    ) -> str:
        """Apply `pattern.sub` to comments and quoted strings, with at most `MAX_SYNTAX_ELEMENTS` matches."""
        text, match_count = pattern.subn(replacement, text, MAX_SYNTAX_ELEMENTS + 1)
        if match_count > MAX_SYNTAX_ELEMENTS:
            raise self.make_limit_error("comments and quoted strings", MAX_SYNTAX_ELEMENTS, 0)
        return text

    def check_state_count(self, name: str, state_count: int, line: int) -> None:
        if state_count > MAX_STATES:
            raise self.make_error(line, f"{name} has more than the limit of {MAX_STATES:,} states; merge some")

    def declare_variable(self, name: str, states: tuple[str, ...], line: int, is_continuous: bool = False) -> None:
        """Register a variable. A continuous variable has no states."""
        if len(self.states) == MAX_VARIABLES:
            raise self.make_limit_error("variables", MAX_VARIABLES, line)
        self.check_state_count(name, len(states), line)
        if not name or "" in states:
            raise self.make_error(line, f"{f'a state of {name}' if name else 'a variable'} has no name; give it one")
        if name in self.states:
            first_line = _format_first_line(self._declaration_lines[name])
            raise self.make_error(line, f"{name} is declared twice{first_line}; remove or rename one")
        if not states and not is_continuous:
            raise self.make_error(line, f"{name} has no states; list them")
        if len(set(states)) < len(states):
            duplicate = next(state for state, next_state in pairwise(sorted(states)) if state == next_state)
            raise self.make_error(line, f"{name} has the state {duplicate!r} twice; rename one")
        self.states[name] = states
        self._declaration_lines[name] = line

    def declare_decision(self, name: str, options: tuple[str, ...], line: int) -> None:
        """Register a decision. It needs `add_decision` only if it has information links."""
        self.declare_variable(name, options, line)
        self.decisions.add(name)
        self.add_cpd(name, DecisionCPD.from_weights((), np.ones(len(options))))

    def declare_utility(self, name: str, line: int) -> None:
        """Register a utility."""
        self.declare_variable(name, (), line, is_continuous=True)
        self.utilities.add(name)

    def get_states(self, name: str, line: int) -> tuple[str, ...]:
        """Return the states of a variable, or raise an error if it is not declared."""
        if name not in self.states:
            problem = format_unknown_name_error("there is no variable", name, self.states, "Declared variables")
            raise self.make_error(line, problem)
        return self.states[name]

    def make_references(self, names: Sequence[str]) -> tuple[Reference, ...]:
        return tuple(Reference(name, self.states[name]) for name in names)

    def begin_definition(self, name: str, parents: Sequence[str], line: int) -> TableAxes:
        """Check that a variable is defined only once and has distinct, declared parents. Returns its table axes."""
        if name in self._definition_lines:
            first_line = _format_first_line(self._definition_lines[name])
            raise self.make_error(line, f"{name}: its table is defined twice{first_line}; remove one")
        self._definition_lines[name] = line
        if len(parents) > 1 and len(set(parents)) < len(parents):
            raise self.make_error(line, f"{name}: a parent is listed twice; list each once")
        try:
            return [self.states[axis_name] for axis_name in (*parents, name)]
        except KeyError:
            return [self.get_states(axis_name, line) for axis_name in (*parents, name)]

    def begin_table(self, name: str, parents: Sequence[str], line: int) -> tuple[int, ...]:
        """Begin the definition of a variable or utility by a table over discrete parents, and return its shape."""
        axes = self.begin_definition(name, parents, line)
        self.check_discrete_parents(name, parents, line)
        return self.reserve_table(name, axes[:-1] if name in self.utilities else axes, line)

    def check_discrete_parents(self, name: str, parents: Sequence[str], line: int) -> None:
        for parent in parents:
            if not self.states[parent]:
                problem = f"its parent {parent} cannot be {'a utility' if parent in self.utilities else 'continuous'}"
                raise self.make_error(line, f"{name} has a table, so {problem}; remove that link")

    def reserve_table(self, name: str, axes: TableAxes, line: int) -> tuple[int, ...]:
        """Count a table against the size limits before it is allocated. Returns its shape."""
        shape = tuple(map(len, axes))
        if len(shape) > limits.MAX_PARENTS + 1:
            problem = f"{name} has more than a table's limit of {limits.MAX_PARENTS} parents"
            raise self.make_error(line, f"{problem}; give it fewer")
        cell_count = math.prod(shape)
        self._cell_count += cell_count
        if self._cell_count > limits.MAX_CELLS:
            raise self.make_error(
                line,
                f"{name}: with its {cell_count:,} cells, the tables exceed the limit of {limits.MAX_CELLS:,}; "
                "give it fewer parents or states",
            )
        return shape

    def parse_numbers(
        self, name: str, text: str, count: int, line: int, description: str = "its table"
    ) -> NDArray[np.float64]:
        """Parse exactly `count` whitespace-separated numbers. `description` names `text` in error messages."""
        tokens = text.split(maxsplit=count)
        try:
            if len(tokens) == count and "_" not in text:
                return parse_floats(tokens)
        except ValueError:
            pass
        invalid_token = next((token for token in tokens[:count] if not is_number(token)), None)
        if invalid_token is not None:
            problem = f"{name}: {format_excerpt(invalid_token)} in {description} is not a number"
            raise self.make_error(line, f"{problem}; write it like 0.25")
        actual_count = f"more than {count:,}" if len(tokens) > count else f"{len(tokens):,}"
        raise self.make_error(
            line,
            f"{name}: {description} has {actual_count} numbers where {count:,} are needed; "
            "check the states and parents, and write decimals with a point",
        )

    def add_table(self, name: str, parents: Sequence[str], weights: NDArray[np.float64], line: int) -> None:
        """Define a variable by a CPT with axes (*parent states, state)."""
        self._definitions[name] = TableEntry(name, self.states[name], tuple(parents), weights, line)

    def add_flat_table(self, name: str, parents: Sequence[str], text: str, line: int, normalize: bool = False) -> None:
        """Define a variable by a CPT written as a list of numbers in C order: the child's state varies fastest.

        With `normalize`, a row may have any positive sum.
        """
        shape = self.begin_table(name, parents, line)
        weights = self.parse_numbers(name, text, math.prod(shape), line).reshape(shape)
        is_valid = normalize and 0 <= weights.min() <= weights.max() < MAX_WEIGHT and weights.any(axis=-1).all()
        if is_valid and not has_unit_rows(weights):
            self._normalized_names.append(name)
            self.add_cpd(name, TabularCPD.from_weights(self.make_references(parents), weights))
        else:
            self.add_table(name, parents, weights, line)

    def add_deterministic_table(self, name: str, parents: Sequence[str], states: Sequence[str], line: int) -> None:
        """Define a variable by its state for each combination of its parents' states, in C order."""
        shape = self.begin_table(name, parents, line)
        row_count = math.prod(shape[:-1])
        if len(states) != row_count:
            problem = f"{name} does not list the {row_count:,} resulting states that are needed"
            raise self.make_error(line, f"{problem}; list one for each combination of its parents' states")
        state_indices = {state: index for index, state in enumerate(self.states[name])}
        if unknown_state := next((state for state in states if state not in state_indices), None):
            problem = format_unknown_name_error(f"{name} has no state", unknown_state, state_indices, "Its states")
            raise self.make_error(line, problem)
        weights = np.zeros((row_count, shape[-1]))
        weights[np.arange(row_count), [state_indices[state] for state in states]] = 1
        self.add_table(name, parents, weights.reshape(shape), line)

    def add_default_table(self, name: str, parents: Sequence[str], line: int) -> None:
        """Define a node whose table was never filled in, as editors do: uniform, or 0 for a utility."""
        self._default_names.append(name)
        if name in self.utilities:
            self.add_utility(name, parents, None, line)
        else:
            shape = self.begin_table(name, parents, line)
            self.add_table(name, parents, np.full(shape, 1 / shape[-1]), line)

    def add_decision(self, name: str, parents: Sequence[str], line: int) -> None:
        """Record the variables that are known when a declared decision is made."""
        self.begin_definition(name, parents, line)
        cpd = DecisionCPD.from_weights((), np.ones(len(self.states[name])))
        self.add_cpd(name, replace(cpd, information=tuple(parents)))

    def add_utility(self, name: str, parents: Sequence[str], text: str | None, line: int) -> None:
        """Define a declared utility by a list of numbers in C order, or as 0 everywhere if `text` is None."""
        cell_count, references = math.prod(self.begin_table(name, parents, line)), self.make_references(parents)
        with SourceLocation(self.origin, line, name):
            check_utility_size(references)
        cells = [0] * cell_count if text is None else self.parse_numbers(name, text, cell_count, line).tolist()
        with SourceLocation(self.origin, line, name):
            self.add_cpd(name, build_utility_cpd(references, list(map(read_number, cells))))

    def add_cpd(self, name: str, cpd: ConditionalDistribution) -> None:
        """Define a variable by a non-tabular CPD."""
        self._definitions[name] = Variable(name, self.states[name], cpd)

    def add_factor(self, scope: Sequence[str], weights: NDArray[np.float64], line: int) -> None:
        """Add an undirected factor with axes (*scope states). Its variables then need no other definition."""
        self._factors.append(FactorEntry(scope, weights, line))
        for name in scope:
            if name not in self._definitions:
                self.add_cpd(name, UndirectedCPD.from_weights((), np.ones(len(self.states[name]))))

    def build_scenario(self, title: str) -> Scenario:
        """Check that every declared variable is defined, and return the validated scenario."""
        if not self.states:
            raise self.make_error(0, "declares no variables; is it the right file?")
        if len(self._definitions) < len(self.states):
            name = next(name for name in self.states if name not in self._definitions)
            raise self.make_error(self._declaration_lines[name], f"{name} has no table; add one")
        scenario = build_scenario(
            [self._definitions[name] for name in self.states],
            factors=self._factors,
            title="" if title == PLACEHOLDER_TITLE else title,
            origin=self.origin,
            lines=self._definition_lines,
        )
        if names := format_name_list(self._default_names):
            self.add_warning(f"the tables of {names} are empty, and are read as uniform, or as 0 for a utility")
        if names := format_name_list(self._normalized_names):
            self.add_warning(f"rows of {names} do not add up to 1, and are normalized as in Hugin")
        for message in self._warnings:
            logger.warning("%s: %s", self.origin, message)
        return scenario
