"""Reader and writer for Hugin's NET language, as used by Hugin, SamIam, bnlearn, GeNIe, pgmpy and aGrUM."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple, NoReturn

from bayesppl.formats.linear_gaussian import (
    INTERCEPT,
    AffineForm,
    LinearGaussian,
    build_affine_expression,
    build_constant,
    build_normal,
)
from bayesppl.formats.network_builder import (
    MAX_STATES,
    MAX_SYNTAX_ELEMENTS,
    MAX_VARIABLES,
    LineCounter,
    NetworkBuilder,
    format_excerpt,
)
from bayesppl.formats.network_exporter import ORIGINAL_NAME_ATTRIBUTE, NetworkExporter, format_table_rows
from bayesppl.spec.ir.expressions import Operation
from bayesppl.spec.ir.variables import DecisionCPD, DeterministicCPD, ParametricCPD, UtilityCPD, Variable
from bayesppl.spec.parser.locations import SourceLocation
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.file_io import PathLike, read_text

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_NUMBER = r"(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?"
# Matches a string (group 1) or a comment. An unclosed string extends to the end, which keeps the scan linear.
_COMMENT_PATTERN = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|%[^\r\n]*', re.DOTALL)
_CLASS_PATTERN = re.compile(r"\s*+class\s++(\w++)\s*+\{")
_BLOCK_HEADER_PATTERN = re.compile(
    r"""\s*+(?=(\S))(?:
      net
    | potential \s*+ \( (?P<scope>[^(){}]*+) \)
    | (?:(?P<kind>discrete|continuous)\s++)? (?P<node_type>node|decision|utility|function) \s (?P<id>[^{};=]++)
    ) \s*+ \{""",
    re.VERBOSE,
)
_ATTRIBUTE_PATTERN = re.compile(rf'\s*+([^\s=;{{}}"]++)\s*+=((?:[^;"{{}}]++|{_STRING})*+);', re.DOTALL)
_CLOSING_BRACE_PATTERN = re.compile(r"\s*+\}")
_WHITESPACE_PATTERN = re.compile(r"\s*+")
_LIST_ITEM_PATTERN = re.compile(rf'{_STRING}|[^\s(),"]+', re.DOTALL)
_NORMAL_PATTERN = re.compile(rf"[\s()]*+normal\s*+\(([^(),]*+),\s*+\+?({_NUMBER})\s*+\)", re.IGNORECASE)
_AFFINE_TERM_PATTERN = re.compile(
    rf"\s*+(?P<operator>[-+]?)\s*+(?P<sign>[-+]?)"
    rf"(?:(?P<coefficient>{_NUMBER})(?:\s*+\*\s*+(?P<scaled_id>\w++))?|(?P<bare_id>\w++))\s*+"
)
_BRACKETS_TO_SPACES = str.maketrans("()", "  ")
_IDENTIFIER_PATTERN = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_KEYWORDS = {"class", "continuous", "decision", "discrete", "function", "instance", "net", "node", "normal"}
_KEYWORDS |= {"potential", "temporal", "utility"}
_USED_ATTRIBUTES = ("data", "model_data", "name", "state_values", "states", "subtype", ORIGINAL_NAME_ATTRIBUTE)


class _Attribute(NamedTuple):
    value: str
    line: int


type _Attributes = dict[str, _Attribute]


def read_network(path: PathLike) -> Scenario:
    """Read a NET file."""
    return parse_network(read_text(path), str(path))


def parse_network(text: str, origin: str) -> Scenario:
    """Parse NET text. `origin` names the source in error messages."""
    builder = NetworkBuilder(origin)
    parser = _BlockParser(builder.replace_comments(_COMMENT_PATTERN, r"\1", text) if "%" in text else text, builder)
    title, potentials = "", []
    name_by_id: dict[str, str] = {}
    for header, attributes, line in parser.iter_blocks():
        if header["scope"] is not None:
            potentials.append((header["scope"], attributes, line))
        elif header["node_type"]:
            _declare_node(builder, header, attributes, line, name_by_id)
        else:
            title = _parse_string(attributes, "name", title)
    for scope, attributes, line in potentials:
        _add_potential(builder, scope, attributes, line, name_by_id)
    return builder.build_scenario(title or parser.class_name)


class _BlockParser:
    """Parses the top-level blocks of a file, or the blocks of its single class."""

    def __init__(self, text: str, builder: NetworkBuilder) -> None:
        self.text, self.builder, self.line_counter = text, builder, LineCounter(text)
        self.match_count = 0
        class_header = _CLASS_PATTERN.match(text)
        self.class_name, self.offset = (class_header[1], class_header.end()) if class_header else ("", 0)

    def iter_blocks(self) -> Iterator[tuple[re.Match[str], _Attributes, int]]:
        """Yield the header, the attributes in `_USED_ATTRIBUTES` and the line number of each block."""
        while True:
            if self.class_name:
                self._parse_attributes()
            if not (header := self._consume_pattern(_BLOCK_HEADER_PATTERN)):
                break
            line, attributes = self.line_counter.advance_to(header.start(1)), self._parse_attributes()
            self._expect_closing_brace()
            yield header, attributes, line
        if self.class_name and not self.text.startswith(("instance", "temporal"), self._skip_whitespace()):
            self._expect_closing_brace()
        if self._skip_whitespace() < len(self.text):
            self._raise_syntax_error("net, node or potential", "remove it, or save one flat network with no instances")

    def _consume_pattern(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.offset):
            self.offset, self.match_count = match.end(), self.match_count + 1
            if self.match_count > MAX_SYNTAX_ELEMENTS:
                line = self.line_counter.advance_to(self.offset)
                raise self.builder.make_limit_error("attributes and braces", MAX_SYNTAX_ELEMENTS, line)
        return match

    def _skip_whitespace(self) -> int:
        self._consume_pattern(_WHITESPACE_PATTERN)
        return self.offset

    def _parse_attributes(self) -> _Attributes:
        attributes: _Attributes = {}
        while match := self._consume_pattern(_ATTRIBUTE_PATTERN):
            key, value = match.groups()
            if key in _USED_ATTRIBUTES:
                line = self.line_counter.advance_to(match.start(1))
                if key in attributes:
                    raise self.builder.make_error(line, f"`{key}` is given twice; remove one")
                if key != "model_data" and "=" in re.sub(_STRING, "", value, flags=re.DOTALL):
                    raise self.builder.make_error(line, f"`{key}` is not terminated; end it with a semicolon")
                attributes[key] = _Attribute(value, line)
        return attributes

    def _expect_closing_brace(self) -> None:
        if not self._consume_pattern(_CLOSING_BRACE_PATTERN):
            self._raise_syntax_error("`name = value;` or }", "check the quotes, semicolons and braces")

    def _raise_syntax_error(self, expected: str, remedy: str) -> NoReturn:
        offset = self._skip_whitespace()
        actual = format_excerpt(self.text[offset : offset + 40]) if offset < len(self.text) else "the end of the file"
        line = self.line_counter.advance_to(offset)
        raise self.builder.make_error(line, f"expected {expected}, but found {actual}; {remedy}")


def _unquote_string(token: str) -> str:
    return re.sub(r'\\(["\\])', r"\1", token[1:-1]) if re.fullmatch(_STRING, token, re.DOTALL) else token


def _parse_string(attributes: _Attributes, key: str, default: str) -> str:
    return _unquote_string(attributes[key].value.strip()) if key in attributes else default


def _parse_list(attributes: _Attributes, key: str) -> list[str]:
    matches = _LIST_ITEM_PATTERN.finditer(attributes[key].value if key in attributes else "")
    return [_unquote_string(match[0]) for match in islice(matches, MAX_STATES + 2)]


def _declare_node(
    builder: NetworkBuilder, header: re.Match[str], attributes: _Attributes, line: int, name_by_id: dict[str, str]
) -> None:
    node_id = header["id"].strip()
    name = name_by_id.setdefault(node_id, _parse_string(attributes, ORIGINAL_NAME_ATTRIBUTE, node_id))
    match header["node_type"]:
        case "node":
            is_continuous = header["kind"] == "continuous"
            builder.declare_variable(name, () if is_continuous else _parse_states(attributes), line, is_continuous)
        case "decision":
            builder.declare_decision(name, _parse_states(attributes), line)
        case "utility":
            builder.declare_utility(name, line)
        case _:
            raise builder.make_error(line, f"{node_id} is a function node, which cannot be read; remove it")


def _parse_states(attributes: _Attributes) -> tuple[str, ...]:
    """Return the state labels or, if they are all empty, the labels that Hugin derives from the node's subtype."""
    labels, values = _parse_list(attributes, "states"), _parse_list(attributes, "state_values")
    if any(labels):
        return tuple(labels)
    derived_labels = {
        "boolean": ["false", "true"],
        "number": values,
        "interval": [f"{lower} - {upper}" for lower, upper in pairwise(values)],
    }.get(_parse_string(attributes, "subtype", "label"), [])
    return tuple(derived_labels if not labels or len(derived_labels) == len(labels) else map(str, range(len(labels))))


def _add_potential(
    builder: NetworkBuilder, scope: str, attributes: _Attributes, line: int, name_by_id: dict[str, str]
) -> None:
    child_text, _, parents_text = scope.partition("|")
    if len(child_text.split(maxsplit=1)) != 1:
        raise builder.make_error(line, "a potential must name one node before its bar, as in `potential (A | B C)`")
    node_ids = (child_text.strip(), *parents_text.split(maxsplit=MAX_VARIABLES))
    name, *parents = (name_by_id.get(node_id, node_id) for node_id in node_ids)
    is_continuous = not builder.get_states(name, line) and name not in builder.utilities
    data = attributes.get("data")
    if name in builder.decisions:  # Its data, if any, is a policy.
        builder.add_decision(name, parents, line)
    elif data is None:
        has_expression = bool(_parse_list(attributes, "model_data"))
        if has_expression or is_continuous:
            problem = "only an expression, which cannot be read" if has_expression else "no data"
            raise builder.make_error(line, f"{name}: its potential has {problem}; save the network with its tables")
        builder.add_default_table(name, parents, line)
    elif is_continuous:
        _add_gaussian_potential(builder, name, parents, data, name_by_id)
    elif name in builder.utilities:
        builder.add_utility(name, parents, data.value.translate(_BRACKETS_TO_SPACES), data.line)
    else:
        builder.add_flat_table(name, parents, data.value.translate(_BRACKETS_TO_SPACES), data.line, normalize=True)


def _add_gaussian_potential(
    builder: NetworkBuilder, name: str, parents: list[str], data: _Attribute, name_by_id: dict[str, str]
) -> None:
    """Parse a conditional linear Gaussian: one `normal (MEAN, VARIANCE)` per discrete parent configuration."""
    builder.begin_definition(name, parents, data.line)
    discrete_parents = builder.make_references([parent for parent in parents if builder.states[parent]])
    continuous_parents = {parent for parent in parents if not builder.states[parent]}
    row_count = math.prod(builder.reserve_table(name, [parent.states for parent in discrete_parents], data.line))
    gaussians, offset, line_counter = [], 0, LineCounter(data.value, data.line)
    while match := _NORMAL_PATTERN.match(data.value, offset):
        offset, line = match.end(), line_counter.advance_to(match.start(1))
        mean, variance = _parse_affine_form(match[1], continuous_parents, name_by_id), float(match[2])
        if mean is None:
            problem = f"{name}: the mean {format_excerpt(match[1])} is not linear in its continuous parents"
            raise builder.make_error(line, f"{problem}; write it like `3 - 0.5 * PARENT`, and list them after the bar")
        if variance == 0 and discrete_parents:
            problem = f"{name}: a variance of 0 is not supported for a node with discrete parents"
            raise builder.make_error(line, f"{problem}; make it positive")
        gaussians.append(LinearGaussian(mean, variance))
    if len(gaussians) != row_count or data.value[offset:].replace(")", "").strip():
        problem = f"{name}: its data must be {row_count:,} times `normal (MEAN, VARIANCE)`"
        remedy = "give one for each combination of its discrete parents"
        raise builder.make_error(line_counter.advance_to(offset), f"{problem}; {remedy}")
    with SourceLocation(builder.origin, data.line, name):
        if gaussians[0].variance == 0:
            builder.add_cpd(name, DeterministicCPD(build_affine_expression(gaussians[0].mean)))
        else:
            rows = [build_normal(mean, Operation("sqrt", (build_constant(variance),))) for mean, variance in gaussians]
            builder.add_cpd(name, ParametricCPD(discrete_parents, tuple(rows)))


def _parse_affine_form(text: str, parents: set[str], name_by_id: dict[str, str]) -> AffineForm | None:
    """Parse a mean such as `3 - 0.5 * D`. Returns None unless it is affine in `parents`."""
    form: AffineForm = {}
    offset = 0
    while offset < len(text):
        term = _AFFINE_TERM_PATTERN.match(text, offset)
        if term is None or (offset and not term["operator"]):
            return None
        node_id = term["scaled_id"] or term["bare_id"]
        if node_id and name_by_id.get(node_id) not in parents:
            return None
        coefficient = float(term["coefficient"] or 1) * (-1) ** (term["operator"] + term["sign"]).count("-")
        name, offset = name_by_id[node_id] if node_id else INTERCEPT, term.end()
        form[name] = form.get(name, 0.0) + coefficient
    return form or None


def serialize_network(exporter: NetworkExporter) -> dict[str, str]:
    """Return the NET text, keyed by the destination path."""
    forbidden_characters = '"\\'  # Some readers do not support escape sequences.
    exporter.check_names(forbidden_characters)
    node_ids = exporter.assign_node_ids(lambda name: _IDENTIFIER_PATTERN.fullmatch(name) and name not in _KEYWORDS)
    lines = ["net", "{", f'  name = "{exporter.export_title(forbidden_characters)}";', "  node_size = (100 40);", "}"]
    layout = exporter.compute_layout()
    max_y = max(y for _, y in layout.values())
    for variable, (x, y) in zip(exporter.variables, layout.values(), strict=True):
        lines += _format_node(variable, node_ids[variable.name], x, max_y - y)
    for variable in exporter.variables:
        parents, data = _format_potential(exporter, variable, node_ids)
        scope = node_ids[variable.name] + (f" | {' '.join(node_ids[parent] for parent in parents)}" if parents else "")
        lines += [f"potential ({scope})", "{", *([f"  data = {data};"] if data else []), "}"]
    return exporter.make_output(lines)


def _format_node(variable: Variable, node_id: str, x: int, y: int) -> list[str]:
    if variable.states:
        keyword = "decision" if isinstance(variable.cpd, DecisionCPD) else "node"
        lines = [f"{keyword} {node_id}", "{", '  states = ("' + '" "'.join(variable.states) + '");']
    else:
        lines = [f"{'utility' if isinstance(variable.cpd, UtilityCPD) else 'continuous node'} {node_id}", "{"]
    lines += [f'  label = "{variable.name}";', f"  position = ({x} {y});"]
    if node_id != variable.name:
        lines.append(f'  {ORIGINAL_NAME_ATTRIBUTE} = "{variable.name}";')
    return [*lines, "}"]


def _format_potential(
    exporter: NetworkExporter, variable: Variable, node_ids: dict[str, str]
) -> tuple[Sequence[str], str]:
    """Return the parents of a node and the value of its `data`, which is empty for a decision."""
    if variable.states or isinstance(variable.cpd, UtilityCPD):
        parents, table = exporter.export_node(variable)
        if table is None:
            return parents, ""
        return parents, _nest_rows([f"({row})" for row in format_table_rows(table)], list(table.shape[:-1]))
    rows = [
        f"normal ({_format_affine_form(mean, node_ids)}, {_format_float(variance)})"
        for mean, variance in exporter.export_linear_gaussians(variable)
    ]
    return variable.parents, _nest_rows(rows, [len(parent.states) for parent in variable.cpd.given])


def _format_affine_form(form: AffineForm, node_ids: dict[str, str]) -> str:
    text = _format_float(form.get(INTERCEPT, 0.0))
    for name, coefficient in form.items():
        if name != INTERCEPT:
            multiplier = "" if abs(coefficient) == 1 else f"{_format_float(abs(coefficient))} * "
            text += f" {'-' if coefficient < 0 else '+'} {multiplier}{node_ids[name]}"
    return text.removeprefix("0 + ")


def _format_float(value: float) -> str:
    return repr(float(value)).removesuffix(".0")


def _nest_rows(rows: list[str], parent_cardinalities: list[int]) -> str:
    """Wrap rows in C order in one level of parentheses per parent."""
    for size in reversed(parent_cardinalities):
        rows = ["(" + "\n    ".join(rows[start : start + size]) + ")" for start in range(0, len(rows), size)]
    return rows[0]
