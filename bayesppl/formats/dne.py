"""Reader for DNE, the text format of Netica. Variables and states are named by their identifiers."""

import math
import re
from bisect import bisect_right
from collections.abc import Mapping
from itertools import pairwise

from bayesppl.errors import format_name_list
from bayesppl.formats.block_syntax import Statement, parse_statements, split_list, unquote_string
from bayesppl.formats.network_builder import MAX_STATES, MAX_VARIABLES, NetworkBuilder, format_excerpt, is_number
from bayesppl.spec import limits
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.file_io import PathLike, read_text

_NETWORK_PATTERN = re.compile(r"bnet\s++(\w++)")
_NODE_PATTERN = re.compile(r"(?:define\s++)?node\b\s*+(.*)", re.DOTALL)
_ATTRIBUTE_PATTERN = re.compile(r"(\w++)\s*+=\s*+")
_BLOCK_HEADER_PATTERN = re.compile(r"\w++(?:\s++\w++)?")
_STATE_INDEX_PATTERN = re.compile(r"#([0-9]{1,9})")
_IMPOSSIBLE_CELL = "@imposs"
_PUNCTUATION_TO_SPACES = str.maketrans("(),", "   ")

# The value of each attribute of a block, by name.
type _Attributes = Mapping[str, Statement]


def read_network(path: PathLike) -> Scenario:
    """Read a DNE file."""
    return parse_network(read_text(path), str(path))


def parse_network(text: str, origin: str) -> Scenario:
    """Parse DNE text. `origin` names the source in error messages."""
    builder = NetworkBuilder(origin)
    statements = parse_statements(text, builder)
    header = _NETWORK_PATTERN.fullmatch(statements[0].text) if statements else None
    if header is None:
        actual, line = (format_excerpt(statements[0].text), statements[0].line) if statements else ("nothing", 1)
        raise builder.make_error(line, f"expected `bnet NAME {{`, but found {actual}; is it a Netica DNE file?")
    if len(statements) > 1:
        raise builder.make_error(statements[1].line, "text follows the network; keep one `bnet` in a file")
    nodes = []
    for block in statements[0].children:
        if match := _NODE_PATTERN.fullmatch(block.text):
            if not (match[1].isidentifier() and block.text.startswith("node")):
                problem = f"{format_excerpt(block.text)} is not `node NAME`, and node classes cannot be read"
                raise builder.make_error(block.line, f"{problem}; save the network again from Netica")
            attributes = _read_attributes(builder, block)
            if _get_keyword(attributes, "kind", "NATURE") != "CONSTANT":
                nodes.append(_Node(builder, match[1], attributes, block.line))
    for node in nodes:
        node.add_definition()
    if observed_names := [node.name for node in nodes if "evidence" in node.attributes]:
        builder.add_warning(f"the findings saved on {format_name_list(observed_names)} are ignored; use `observe`")
    title = _read_attributes(builder, statements[0]).get("title")
    return builder.build_scenario(unquote_string(title.text) if title else header[1])


def _read_attributes(builder: NetworkBuilder, block: Statement) -> _Attributes:
    attributes: dict[str, Statement] = {}
    for statement in block.children:
        if match := _ATTRIBUTE_PATTERN.match(statement.text):
            if match[1] in attributes:
                raise builder.make_error(statement.line, f"`{match[1]}` is given twice; remove one")
            value = statement.text[match.end() :]
            if "=" in value.partition('"')[0] or (statement.children and not value.isidentifier()):
                raise builder.make_error(statement.line, f"`{match[1]}` is not terminated; end it with a semicolon")
            attributes[match[1]] = Statement(value, statement.line)
        elif not _BLOCK_HEADER_PATTERN.fullmatch(statement.text):
            problem = f"expected `name = value;` or a block, but found {format_excerpt(statement.text)}"
            raise builder.make_error(statement.line, f"{problem}; correct or remove it")
    return attributes


def _get_keyword(attributes: _Attributes, key: str, default: str) -> str:
    return attributes[key].text.upper() if key in attributes else default


class _Node:
    """One node, which is declared on construction. `add_definition` needs all nodes to be declared."""

    def __init__(self, builder: NetworkBuilder, name: str, attributes: _Attributes, line: int) -> None:
        self.builder, self.name, self.attributes, self.line = builder, name, attributes, line
        self._kind = _get_keyword(attributes, "kind", "NATURE")
        self._is_discretized = _get_keyword(attributes, "discrete", "TRUE") == "FALSE"
        if self._kind not in ("NATURE", "DECISION", "UTILITY"):
            problem = f"{name} is of the kind {format_excerpt(self._kind)}, which cannot be read"
            raise builder.make_error(line, f"{problem}; make it a nature, decision or utility node")
        if re.search("[1-9]", _get_keyword(attributes, "delays", "")):
            raise builder.make_error(line, f"{name} has a time delay link; expand the time in Netica and save that")
        if self._kind == "UTILITY":
            builder.declare_utility(name, line)
        elif self._kind == "DECISION":
            builder.declare_decision(name, self._list_states(), line)
        else:
            builder.declare_variable(name, self._list_states(), line)

    def add_definition(self) -> None:
        builder, name, parents = self.builder, self.name, self._get_list("parents", MAX_VARIABLES)
        table = self.attributes.get("probs") or self.attributes.get("functable")
        if self._kind == "DECISION":
            builder.add_decision(name, parents, self.line)
        elif table is None and "equation" in self.attributes:
            problem = f"{name} has only an equation, which cannot be read"
            raise builder.make_error(self.line, f"{problem}; apply Equation to Table in Netica and save that")
        elif table is None:
            builder.add_default_table(name, parents, self.line)
        elif self._kind == "UTILITY":
            builder.add_utility(name, parents, table.text.translate(_PUNCTUATION_TO_SPACES), table.line)
        elif "probs" in self.attributes:
            builder.add_flat_table(name, parents, self._expand_probabilities(table), table.line)
        else:
            tokens = table.text.translate(_PUNCTUATION_TO_SPACES).split(maxsplit=limits.MAX_CELLS)
            levels = self._read_levels()
            states = {token: self._find_state(token, levels) for token in set(tokens)}
            builder.add_deterministic_table(name, parents, [states[token] for token in tokens], table.line)

    def _get_list(self, key: str, max_count: int = MAX_STATES + 2) -> list[str]:
        text = self.attributes[key].text if key in self.attributes else ""
        return split_list(text.removeprefix("(").removesuffix(")"), max_count)

    def _read_levels(self) -> list[float]:
        levels = self._get_list("levels")
        return self.builder.parse_numbers(self.name, " ".join(levels), len(levels), self.line, "`levels`").tolist()

    def _list_states(self) -> tuple[str, ...]:
        """Return the state names or, failing those, their titles, their levels or their indices."""
        if states := self._get_list("states"):
            return tuple(states)
        labels, titles = self._get_list("levels"), self._get_list("statetitles")
        if self._is_discretized:
            if not labels:
                problem = f"{self.name} is continuous and has no `levels`"
                raise self.builder.make_error(self.line, f"{problem}; discretize it in Netica")
            labels = [low if low == high else f"{low} to {high}" for low, high in pairwise(map(str.lower, labels))]
        elif not labels:
            count_text = _get_keyword(self.attributes, "numstates", str(len(titles)))
            state_count = int(count_text) if re.fullmatch("[0-9]{1,9}", count_text) else 0
            self.builder.check_state_count(self.name, state_count, self.line)
            labels = list(map(str, range(state_count)))
        titles += [""] * (len(labels) - len(titles))
        return tuple([title or label for title, label in zip(titles, labels, strict=False)])

    def _expand_probabilities(self, table: Statement) -> str:
        """Return the cells of `probs` as plain numbers. `#k` is a row in which state k is certain."""
        text, state_count = table.text.translate(_PUNCTUATION_TO_SPACES), len(self.builder.states[self.name])
        if text.count("#") * state_count > limits.MAX_CELLS:
            raise self.builder.make_limit_error("cells", limits.MAX_CELLS, table.line)
        if _IMPOSSIBLE_CELL in text:
            self.builder.add_warning(f"{self.name}: rows marked as impossible are read as uniform")
            text = text.replace(_IMPOSSIBLE_CELL, repr(1 / state_count))

        def format_certain_row(match: re.Match[str]) -> str:
            if (state := int(match[1])) >= state_count:
                raise self.builder.make_error(table.line, f"{self.name} has no state {match[0]}; numbering starts at 0")
            return " 0" * state + " 1 " + "0 " * (state_count - state - 1)

        return _STATE_INDEX_PATTERN.sub(format_certain_row, text)

    def _find_state(self, token: str, levels: list[float]) -> str:
        """Return the state that a `functable` entry selects by name, index or value, or `token` if there is none."""
        states, index = self.builder.states[self.name], -1
        if match := _STATE_INDEX_PATTERN.fullmatch(token):
            index = int(match[1])
        elif is_number(token) and not math.isnan(value := float(token)):
            if value in levels and (not self._is_discretized or levels.count(value) > 1):
                index = levels.index(value)
            elif self._is_discretized and levels and levels == sorted(levels):
                index = bisect_right(levels, value) - 1 - (value == levels[-1])
        return states[index] if 0 <= index < len(states) else token
