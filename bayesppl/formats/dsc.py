"""Reader for DSC, the format of Microsoft's belief network tools, as bnlearn writes it."""

import re

import numpy as np

from bayesppl.errors import format_name_list
from bayesppl.formats.block_syntax import STRING, Statement, parse_statements, split_list, unquote_string
from bayesppl.formats.network_builder import MAX_STATES, MAX_VARIABLES, NetworkBuilder, format_excerpt
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.file_io import PathLike, read_text

_TITLE_PATTERN = re.compile(rf"(?:belief\s++)?network\b\s*+({STRING})?\s*+", re.DOTALL)
_NODE_PATTERN = re.compile(r"node\s++(.+)", re.DOTALL)
_PROBABILITY_PATTERN = re.compile(r"probability\s*+\((.*)\)", re.DOTALL)
_TYPE_PATTERN = re.compile(r"type\s*+[:=]\s*+discrete\s*+\[\s*+([0-9]{1,9})\s*+\]\s*+=?")
_ROW_PATTERN = re.compile(r"(?:\(([^()]*+)\)|(default))\s*+[:=]")
_INDEX_PATTERN = re.compile(r"[0-9]{1,9}")


def read_network(path: PathLike) -> Scenario:
    """Read a DSC file."""
    return parse_network(read_text(path), str(path))


def parse_network(text: str, origin: str) -> Scenario:
    """Parse DSC text. `origin` names the source in error messages."""
    builder = NetworkBuilder(origin)
    statements, title, tables = parse_statements(text, builder), "", []
    # The title has no terminator, so it begins the text of the first block.
    if statements and (match := _TITLE_PATTERN.match(statements[0].text)):
        title, statements[0].text = unquote_string(match[1] or ""), statements[0].text[match.end() :]
        statements[0].line += match[0].count("\n")
    for statement in statements:
        if match := _NODE_PATTERN.fullmatch(statement.text):
            _declare_node(builder, unquote_string(match[1]), statement)
        elif match := _PROBABILITY_PATTERN.fullmatch(statement.text):
            tables.append((split_list(match[1].replace("|", ",", 1), MAX_VARIABLES) or [""], statement))
        elif statement.text not in ("", "properties"):
            problem = f"expected node or probability, but found {format_excerpt(statement.text)}"
            raise builder.make_error(statement.line, f"{problem}; is it a DSC file?")
    for (name, *parents), statement in tables:
        _add_table(builder, name, parents, statement)
    return builder.build_scenario(title)


def _declare_node(builder: NetworkBuilder, name: str, node: Statement) -> None:
    types = [(match, child) for child in node.children if (match := _TYPE_PATTERN.fullmatch(child.text))]
    if len(types) != 1 or len(types[0][1].children) != 1:
        raise builder.make_error(node.line, f'{name}: needs one line such as `type : discrete [ 2 ] = {{ "a", "b" }};`')
    ((match, statement),) = types
    builder.check_state_count(name, int(match[1]), statement.line)
    states = split_list(statement.children[0].text, MAX_STATES + 1)
    if len(states) != int(match[1]):
        problem = f"{name} declares {match[1]} states but lists {len(states)}"
        raise builder.make_error(statement.line, f"{problem}; correct the count or the list")
    builder.declare_variable(name, tuple(states), node.line)


def _add_table(builder: NetworkBuilder, name: str, parents: list[str], block: Statement) -> None:
    shape = builder.reserve_table(name, builder.begin_definition(name, parents, block.line), block.line)
    rows: dict[tuple[int, ...] | None, np.ndarray] = {}  # The default row has the key None.
    for statement in block.children:
        label = _ROW_PATTERN.match(statement.text)
        if (label is None and parents) or statement.children:
            problem = f"{name}: expected a row such as `(0, 1) : 0.2, 0.8;`, but found {format_excerpt(statement.text)}"
            raise builder.make_error(statement.line, f"{problem}; only full tables can be read")
        key = (
            ()
            if label is None
            else None
            if label[2]
            else _parse_indices(builder, name, label[1], shape, statement.line)
        )
        if key in rows:
            raise builder.make_error(statement.line, f"{name}: this row is given twice; remove one")
        numbers = statement.text[label.end() if label else 0 :].replace(",", " ")
        rows[key] = builder.parse_numbers(name, numbers, shape[-1], statement.line, "this row")
    weights, is_defined = np.empty(shape), np.full(shape[:-1], None in rows)
    weights[...] = rows.pop(None, 0.0)
    for key, row in rows.items():
        weights[key] = row
        is_defined[key] = True
    if not is_defined.all():
        missing_row = format_name_list(map(str, np.unravel_index(is_defined.argmin(), is_defined.shape)))
        raise builder.make_error(block.line, f"{name}: the row ({missing_row}) is missing; add it, or a `default` row")
    builder.add_table(name, parents, weights, block.line)


def _parse_indices(builder: NetworkBuilder, name: str, text: str, shape: tuple[int, ...], line: int) -> tuple[int, ...]:
    tokens = text.replace(",", " ").split(maxsplit=len(shape))
    if len(tokens) != len(shape) - 1 or not all(
        _INDEX_PATTERN.fullmatch(token) and int(token) < size for token, size in zip(tokens, shape, strict=False)
    ):
        problem = f"{name}: the row label {format_excerpt(text)} does not match the parents"
        raise builder.make_error(line, f"{problem}; give one state index for each, counting from 0")
    return tuple(map(int, tokens))
