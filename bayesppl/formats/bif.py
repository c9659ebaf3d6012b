"""Reader and writer for the Bayesian Interchange Format (BIF) of JavaBayes, bnlearn, pgmpy and aGrUM.

If necessary, a preprocessing pass removes comments and properties and encodes each quoted name as one token. A
regex
then matches each block. Tables in the standard layout are parsed in bulk, others statement by statement.
"""

import math
import re
from itertools import product

import numpy as np
from numpy.typing import NDArray

from bayesppl.errors import format_name_list, format_unknown_name_error
from bayesppl.formats.network_builder import (
    MAX_VARIABLES,
    LineCounter,
    NetworkBuilder,
    TableAxes,
    format_excerpt,
    parse_floats,
)
from bayesppl.formats.network_exporter import NetworkExporter, format_table_rows
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.file_io import PathLike, read_text

# Prefix of a hex-encoded quoted name. A lone surrogate cannot occur in decoded UTF-8.
_ENCODED_NAME_PREFIX = "\ud800"
_BARE_NAME_PATTERN = re.compile(r'[^\s,;|(){}\[\]"]+')
# Matches comments, quoted names and properties. A property without a semicolon ends before the next statement.
_PREPROCESSOR_PATTERN = re.compile(
    r"""//[^\r\n]* | /\*.*?(?:\*/|\Z) | "[^"\n]*"
    | p(?<![^\s{;]p)roperty[ \t]++(?![,;|(){}\n])
      (?:[^;"\r\n]++ | "[^"]*" | [\r\n]\s*+(?![(}]|table\b|default\b|type\b))*+ ;?""",
    re.VERBOSE | re.DOTALL,
)
_BLOCK_PATTERN = re.compile(
    r"""\s*+(?=(\S))(?:
      probability \s*+ \( ([^)]*+) \) \s*+ \{ ([^}]*+) \}
    | variable \s ([^{]*+) \{ \s*+ type \s++ discrete \s*+ \[ \s*+ ([0-9]{1,9}) \s*+ \] \s*+ \{ ([^}]*+) \} [\s;]*+ \}
    | network \b ([^{]*+) \{ [\s;]*+ \}
    ) ;?""",
    re.VERBOSE,
)
_STATEMENT_PATTERN = re.compile(r"[^\s;][^;]*")
_STATEMENT_PREFIX_PATTERN = re.compile(r"\(([^()]*)\)|(table|default)\b")
_BLOCK_TEMPLATES = {
    "network": "network NAME { }",
    "variable": "variable NAME { type discrete [ 2 ] { a, b }; }",
    "probability": "probability ( NAME | PARENT ) { (a) 0.1, 0.9; (b) 0.5, 0.5; }",
}


def read_network(path: PathLike) -> Scenario:
    """Read a BIF file."""
    return parse_network(read_text(path), str(path))


def parse_network(text: str, origin: str) -> Scenario:
    """Parse BIF text. `origin` names the source in error messages."""
    builder = NetworkBuilder(origin)
    if "/" in text or '"' in text or "property" in text:
        text = builder.replace_comments(_PREPROCESSOR_PATTERN, _preprocess_match, text)
    title: str | None = None
    probability_blocks: list[tuple[str, str, int]] = []
    offset, line_counter = 0, LineCounter(text)
    while block := _BLOCK_PATTERN.match(text, offset):
        offset, line = block.end(), line_counter.advance_to(block.start(1))
        _, header, body, name_text, state_count, states_text, title_text = block.groups()
        if header is not None:
            if len(probability_blocks) == MAX_VARIABLES:
                raise builder.make_limit_error("tables", MAX_VARIABLES, line)
            probability_blocks.append((header, body, line))
        elif name_text is not None:
            _declare_variable(builder, name_text, int(state_count), states_text, line)
        elif title is None:
            title = _parse_name(title_text)
        else:
            raise builder.make_error(line, "a second network starts here; keep one network in a file")
    if remainder := text[offset:].lstrip():
        raise builder.make_error(line_counter.advance_to(len(text) - len(remainder)), _format_syntax_error(remainder))
    _add_tables(builder, probability_blocks)
    return builder.build_scenario(title or "")


def _preprocess_match(match: re.Match[str]) -> str:
    """Encode a quoted name as one token, or replace a comment or property by whitespace with the same line count."""
    text = match[0]
    if text[0] == '"':
        name = text[1:-1]
        return f" {name if _BARE_NAME_PATTERN.fullmatch(name) else _ENCODED_NAME_PREFIX + name.encode().hex()} "
    if text.startswith("/*") and not text[2:].endswith("*/"):
        return "/*"
    return "\n" * text.count("\n") or " "


def _format_syntax_error(remainder: str) -> str:
    if remainder.startswith("/*"):
        return "a comment is never closed; end it with */"
    excerpt = _format_decoded_excerpt(remainder)
    for keyword, template in _BLOCK_TEMPLATES.items():
        if remainder.startswith(keyword):
            return f"the block {excerpt} is truncated or malformed; write it as `{template}`"
    return f"expected network, variable or probability, but found {excerpt}; is it a BIF file?"


def _format_decoded_excerpt(text: str) -> str:
    """Quote preprocessed text for an error message, with encoded names restored."""
    pattern = f" ?({_ENCODED_NAME_PREFIX}[0-9a-f]*) ?"
    return format_excerpt(re.sub(pattern, lambda match: f'"{_decode_token(match[1])}"', text, count=20))


def _parse_name(text: str) -> str:
    if _ENCODED_NAME_PREFIX not in text:
        return text.strip()
    return " ".join(map(_decode_token, text.split()))


def _decode_token(token: str) -> str:
    return bytes.fromhex(token[1:]).decode() if token[0] == _ENCODED_NAME_PREFIX else token


def _parse_name_list(text: str, expected_count: int) -> tuple[str, ...]:
    """Split on commas and whitespace, or on commas alone if that gives `expected_count` names."""
    tokens = text.replace(",", " ").split(maxsplit=expected_count)
    if len(tokens) != expected_count and text.count(",") == expected_count - 1:
        return tuple(map(_parse_name, text.split(",")))
    return tuple(map(_parse_name, tokens)) if _ENCODED_NAME_PREFIX in text else tuple(tokens)


def _declare_variable(builder: NetworkBuilder, name_text: str, state_count: int, states_text: str, line: int) -> None:
    name = _parse_name(name_text)
    builder.check_state_count(name, state_count, line)
    states = _parse_name_list(states_text, state_count)
    if '"' in name_text or '"' in states_text:
        raise builder.make_error(line, f"{name}: a quote is never closed; close it on the same line")
    if len(states) != state_count:
        actual_count = "more" if len(states) > state_count else str(len(states))
        problem = f"{name} declares {state_count} states but lists {actual_count}"
        raise builder.make_error(line, f"{problem}; correct the count or the list")
    builder.declare_variable(name, states, line)


def _parse_scope(builder: NetworkBuilder, header: str, line: int) -> list[str]:
    """Return the child variable of a probability block, followed by its parents."""
    header = header.replace("|", ",", 1)
    names = [name for name_text in header.split(",", MAX_VARIABLES) if (name := _parse_name(name_text))]
    if not all(map(builder.states.__contains__, names)):
        names = list(map(_parse_name, header.replace(",", " ").split(maxsplit=MAX_VARIABLES)))
    if not names:
        raise builder.make_error(line, f"a table names no variable; write it as `{_BLOCK_TEMPLATES['probability']}`")
    return names


def _add_tables(builder: NetworkBuilder, probability_blocks: list[tuple[str, str, int]]) -> None:
    # Unrolled dynamic networks and pedigrees repeat identical tables, so each distinct body is parsed once.
    table_cache: dict[tuple[object, ...], NDArray[np.float64]] = {}
    for header, body, line in probability_blocks:
        name, *parents = _parse_scope(builder, header, line)
        axes = builder.begin_definition(name, parents, line)
        shape = builder.reserve_table(name, axes, line)
        cache_key = (body, *axes)
        weights = table_cache.get(cache_key)
        if weights is None:
            weights = _parse_table_in_bulk(body, axes, shape)
            if weights is None:
                weights = _StatementParser(builder, name, parents, axes).parse_table(body, line)
            table_cache[cache_key] = weights
        builder.add_table(name, parents, weights, line)


def _parse_table_in_bulk(body: str, axes: TableAxes, shape: tuple[int, ...]) -> NDArray[np.float64] | None:
    """Fast path for a valid table with each row listed once and labeled like `(a, b)`. Returns None otherwise."""
    row_count, state_count = math.prod(shape[:-1]), shape[-1]
    segments = body.replace(")", "(").split("(", 2 * row_count + 1)
    try:
        if len(shape) == 1 and body.lstrip().startswith("table "):
            text = body.lstrip()[len("table ") :]
        elif len(segments) == 2 * row_count + 1 and not segments[0].strip():
            row_by_label = dict(zip(segments[1::2], segments[2::2], strict=True))
            text = " ".join([row_by_label.pop(label) for label in map(", ".join, product(*axes[:-1]))])
        else:
            return None
        if text.count(";") != row_count or "_" in text:
            return None
        stride = state_count + 1  # Each row has a terminating semicolon.
        tokens = text.replace(",", " ").replace(";", " ; ").split(maxsplit=row_count * stride)
        if len(tokens) != row_count * stride or tokens[state_count::stride].count(";") != row_count:
            return None
        del tokens[state_count::stride]
        return parse_floats(tokens).reshape(shape)
    except KeyError, ValueError:
        return None


class _StatementParser:
    """General parser for a probability block. It accepts rows, `table` and `default`, and reports errors by line."""

    def __init__(self, builder: NetworkBuilder, name: str, parents: list[str], axes: TableAxes) -> None:
        self.builder, self.name, self.parents = builder, name, parents
        self.parent_state_indices = [{state: index for index, state in enumerate(states)} for states in axes[:-1]]
        self.weights = np.empty(tuple(map(len, axes)))
        self.is_row_defined = np.zeros(self.weights.shape[:-1], dtype=bool)
        self.default_row: NDArray[np.float64] | None = None

    def parse_table(self, body: str, first_line: int) -> NDArray[np.float64]:
        """Return the table, with axes (*parent states, state)."""
        line_counter = LineCounter(body, first_line)
        for statement in _STATEMENT_PATTERN.finditer(body):
            self._parse_statement(statement[0], line_counter.advance_to(statement.start()))
        if self.default_row is not None:
            np.copyto(self.weights, self.default_row, where=~self.is_row_defined[..., None])
        elif not self.is_row_defined.all():
            raise self.builder.make_error(first_line, self._format_missing_rows_error())
        return self.weights

    def _parse_statement(self, statement: str, line: int) -> None:
        prefix = _STATEMENT_PREFIX_PATTERN.match(statement)
        if prefix is None:
            problem = f"expected a row in brackets, table or default, but found {_format_decoded_excerpt(statement)}"
            raise self.builder.make_error(line, f"{self.name}: {problem}; correct or remove it")
        labels_text, keyword = prefix.groups()
        numbers_text = statement[prefix.end() :].replace(",", " ")
        shape = self.weights.shape
        if keyword == "table":
            self._mark_defined((), "its table", line)
            cells = self.builder.parse_numbers(self.name, numbers_text, self.weights.size, line)
            # In a `table` statement the child's state varies slowest.
            self.weights[...] = cells.reshape(shape[-1], -1).T.reshape(shape)
        elif keyword == "default":
            if self.default_row is not None:
                raise self.builder.make_error(line, f"{self.name}: the default row is given twice; remove one")
            self.default_row = self.builder.parse_numbers(self.name, numbers_text, shape[-1], line, "the default row")
        else:
            labels = _parse_name_list(labels_text, len(self.parents))
            row_index, description = self._find_row_index(labels, line), f"the row ({', '.join(labels)})"
            self._mark_defined(row_index, description, line)
            self.weights[row_index] = self.builder.parse_numbers(self.name, numbers_text, shape[-1], line, description)

    def _mark_defined(self, row_index: tuple[int, ...], description: str, line: int) -> None:
        if self.is_row_defined[row_index].any():
            raise self.builder.make_error(line, f"{self.name}: {description} is given twice; remove one")
        self.is_row_defined[row_index] = True

    def _find_row_index(self, labels: tuple[str, ...], line: int) -> tuple[int, ...]:
        if len(labels) != len(self.parents):
            parents = format_name_list(self.parents) or "none"
            problem = f"the row ({', '.join(labels)[:60]}) does not match the parents ({parents})"
            raise self.builder.make_error(line, f"{self.name}: {problem}; name one state of each parent")
        for parent, label, indices in zip(self.parents, labels, self.parent_state_indices, strict=True):
            if label not in indices:
                problem = format_unknown_name_error(f"{self.name}: {parent} has no state", label, indices, "Its states")
                raise self.builder.make_error(line, problem)
        return tuple(indices[label] for label, indices in zip(labels, self.parent_state_indices, strict=True))

    def _format_missing_rows_error(self) -> str:
        if not self.parents:
            return f"{self.name}: its block has no numbers; add a line such as `table 0.5, 0.5;`"
        row_index = np.unravel_index(self.is_row_defined.argmin(), self.is_row_defined.shape)
        first_missing_row = ", ".join(
            f"{parent}={self.builder.states[parent][index]}"
            for parent, index in zip(self.parents, row_index, strict=True)
        )
        row_count = self.is_row_defined.size
        missing_count = row_count - np.count_nonzero(self.is_row_defined)
        return (
            f"{self.name}: rows are missing ({missing_count:,} of {row_count:,}), "
            f"such as that for {first_missing_row}; add them, or a `default` row"
        )


def serialize_network(exporter: NetworkExporter) -> dict[str, str]:
    """Return the BIF text, keyed by the destination path."""
    tables = {variable.name: exporter.export_table(variable) for variable in exporter.variables}
    exporter.check_names(forbidden_characters='"')
    title = exporter.export_title(forbidden_characters='"')
    lines = [f"network {_quote_name(title)} {{", "}"]
    quoted_states = {variable.name: list(map(_quote_name, variable.states)) for variable in exporter.variables}
    for name, states in quoted_states.items():
        lines += [
            f"variable {_quote_name(name)} {{",
            f"  type discrete [ {len(states)} ] {{ {', '.join(states)} }};",
            "}",
        ]
    for variable in exporter.variables:
        name, rows = _quote_name(variable.name), format_table_rows(tables[variable.name], ", ")
        if variable.parents:
            labels = map(", ".join, product(*(quoted_states[parent] for parent in variable.parents)))
            lines.append(f"probability ( {name} | {', '.join(map(_quote_name, variable.parents))} ) {{")
            lines += [f"  ({label}) {row};" for label, row in zip(labels, rows, strict=True)]
        else:
            lines += [f"probability ( {name} ) {{", f"  table {rows[0]};"]
        lines.append("}")
    return exporter.make_output(lines)


def _quote_name(name: str) -> str:
    """Quote `name` unless it is a single token that starts no comment or property."""
    return name if _BARE_NAME_PATTERN.fullmatch(name) and not _PREPROCESSOR_PATTERN.search(f"{name} x") else f'"{name}"'
