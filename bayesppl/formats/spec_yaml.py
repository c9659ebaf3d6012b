"""YAML and JSON input and YAML output for specs. All scalars are read as strings, including `yes`, `010` and `1:30`."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import yaml

from bayesppl.errors import BayespplError
from bayesppl.spec.limits import MAX_ALIASED_VALUES, MAX_NESTING_DEPTH
from bayesppl.spec.parser.locations import LocatedDict, SourceLocation
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.file_io import PathLike, read_text

type YamlValue = str | list[YamlValue] | LocatedDict | None
# PyYAML's stubs do not describe the attributes of its event classes precisely enough to check.
type YamlEvent = Any

_QUOTING_HINT = (
    "put a name or an expression in quotes if it contains a comma, a colon or a bracket, or starts with a symbol"
)
_NESTING_ERROR = f"nests deeper than the limit of {MAX_NESTING_DEPTH} levels; is it a spec?"
# JSON escapes a code point above U+FFFF as a surrogate pair, which YAML rejects. The first branch skips `\\`.
_SURROGATE_PAIR_PATTERN = re.compile(r"\\\\|\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_MERGE_KEY = object()


def read_spec(path: PathLike) -> Scenario:
    """Read a YAML or JSON spec."""
    return Scenario.from_dict(parse_yaml(read_text(path), str(path)), str(path))


def parse_yaml(text: str, origin: str = "") -> Any:
    """Parse one YAML document without implicit typing or tags.

    Args:
        text: The document.
        origin: The name of the source in error messages. A `.json` extension enables `null` and surrogate pairs.

    Returns:
        Nested lists and `LocatedDict` mappings, with strings as scalars and None for empty values.

    Raises:
        BayespplError: If the syntax is invalid, a key is duplicated, or a nesting or alias limit is exceeded.
    """
    builder = _DocumentBuilder(origin)
    if builder.is_json:
        text = _SURROGATE_PAIR_PATTERN.sub(_decode_surrogate_pair, text)
    try:
        for event in yaml.parse(text.encode(errors="replace"), yaml.CBaseLoader):
            builder.handle_event(event)
    except yaml.MarkedYAMLError as error:
        if "nesting" in str(error.problem):  # LibYAML's lookahead can reach its own nesting limit first.
            raise SourceLocation(origin).make_error(_NESTING_ERROR) from None
        mark = error.context_mark if "expected ':'" in str(error.problem) else error.problem_mark
        line_index = mark.line if mark else 0
        line_text = "".join(text.split("\n")[line_index : line_index + 1])
        problem = f"is not valid YAML near {line_text.strip()[:60]!r} ({error.problem})"
        remedy = _suggest_syntax_fix(text, line_text)
        raise SourceLocation(origin, line_index + 1).make_error(f"{problem}; {remedy}") from None
    except yaml.YAMLError:
        raise SourceLocation(origin).make_error("contains control characters; save it as plain UTF-8 text") from None
    return builder.document


def _suggest_syntax_fix(text: str, line_text: str) -> str:
    if "\t" in line_text:
        return "indent with spaces, not tabs"
    if line_text.startswith("```"):
        return "remove the Markdown code fences"
    if re.search(r"(^ *|:)\xa0", text, re.MULTILINE):
        return "the file contains no-break spaces (U+00A0), as pasted text often does; replace them with plain ones"
    return f"check the indentation, and {_QUOTING_HINT}"


def _decode_surrogate_pair(match: re.Match[str]) -> str:
    return bytes.fromhex(match[1] + match[2]).decode("utf-16-be") if match[1] else match[0]


class _AnchoredNode(NamedTuple):
    value: YamlValue
    node_count: int
    depth: int


@dataclass(slots=True)
class _StackFrame:
    """A mapping or sequence under construction. `node_count` and `depth` are measured with aliases expanded."""

    container: list[YamlValue] | LocatedDict
    anchor: str | None
    is_flow_style: bool
    pending_key: object = None
    key_end_offset: int = -1
    node_count: int = 1
    depth: int = 1


class _DocumentBuilder:
    """Builds values from parser events with an explicit stack, and enforces the limits without expanding aliases."""

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.document: YamlValue = None
        self.stack: list[_StackFrame] = []
        self.anchors: dict[str, _AnchoredNode] = {}
        self.aliased_node_count = 0
        self.is_json = origin.lower().removesuffix(".gz").endswith(".json")

    def handle_event(self, event: YamlEvent) -> None:
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            problem = f"a spec takes no YAML tags, such as {event.tag}"
            raise self._make_error(event, f"{problem}; remove it, or quote the text")
        event_type = type(event)
        if event_type is yaml.ScalarEvent:
            is_null = not event.style and (event.value in ("", "~") or (self.is_json and event.value == "null"))
            self._add_node(event, event.anchor, None if is_null else event.value, 1, 0)
        elif event_type is yaml.MappingStartEvent or event_type is yaml.SequenceStartEvent:
            self._check_depth(event, 1)
            is_mapping = event_type is yaml.MappingStartEvent
            self.stack.append(_StackFrame(LocatedDict() if is_mapping else [], event.anchor, event.flow_style))
        elif event_type is yaml.MappingEndEvent or event_type is yaml.SequenceEndEvent:
            frame = self.stack.pop()
            self._add_node(event, frame.anchor, frame.container, frame.node_count, frame.depth)
        elif event_type is yaml.AliasEvent:
            self._add_node(event, None, *self._resolve_alias(event))

    def _make_error(self, event: YamlEvent, problem: str) -> BayespplError:
        return SourceLocation(self.origin, event.start_mark.line + 1).make_error(problem)

    def _check_depth(self, event: YamlEvent, depth: int) -> None:
        if len(self.stack) + depth > MAX_NESTING_DEPTH:
            raise self._make_error(event, _NESTING_ERROR)

    def _resolve_alias(self, event: YamlEvent) -> _AnchoredNode:
        if event.anchor not in self.anchors:
            raise self._make_error(event, f"*{event.anchor} refers to no earlier &{event.anchor}; {_QUOTING_HINT}")
        node = self.anchors[event.anchor]
        self.aliased_node_count += node.node_count
        if self.aliased_node_count > MAX_ALIASED_VALUES:
            problem = f"aliases expand to more than the limit of {MAX_ALIASED_VALUES:,} values"
            raise self._make_error(event, f"{problem}; use fewer")
        self._check_depth(event, node.depth)
        return node

    def _add_node(self, event: YamlEvent, anchor: str | None, value: YamlValue, node_count: int, depth: int) -> None:
        if anchor:
            self.anchors[anchor] = _AnchoredNode(value, node_count, depth)
        if not self.stack:
            if self.document is not None and value is not None:
                raise self._make_error(event, "contains a second document after `---`; keep one scenario in a file")
            self.document = self.document if value is None else value
            return
        frame = self.stack[-1]
        frame.node_count += node_count
        frame.depth = max(frame.depth, depth + 1)
        if isinstance(frame.container, list):
            frame.container.append(value)
        elif frame.pending_key is None:
            self._add_key(event, frame, frame.container, value)
        else:
            self._add_value(event, frame, frame.container, value)

    def _add_key(self, event: YamlEvent, frame: _StackFrame, mapping: LocatedDict, key: YamlValue) -> None:
        if not isinstance(key, str):
            raise self._make_error(event, f"a key must be a name; {_QUOTING_HINT}")
        if key in mapping.lines:
            raise self._make_error(event, f"{key!r} is given twice, here and on line {mapping.lines[key]}; remove one")
        frame.pending_key = _MERGE_KEY if key == "<<" and not getattr(event, "style", None) else key
        frame.key_end_offset = event.end_mark.index
        mapping.lines[key] = event.start_mark.line + 1

    def _add_value(self, event: YamlEvent, frame: _StackFrame, mapping: LocatedDict, value: YamlValue) -> None:
        key, frame.pending_key = frame.pending_key, None
        if key is _MERGE_KEY:
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise self._make_error(event, "`<<` needs a mapping to merge")
                mapping.update({name: item for name, item in source.items() if name not in mapping})
        elif value is None and frame.is_flow_style and event.start_mark.index == frame.key_end_offset:
            raise self._make_error(event, _format_missing_value_error(str(key)))
        else:
            mapping[key] = value


def _format_missing_value_error(key: str) -> str:
    """Diagnose a key without a value in a flow mapping, which usually results from an unquoted comma."""
    if key.rstrip("%").isdecimal():
        remedy = "write decimals with a point, as in 0.4, and thousands without a comma"
        return f"{key!r} stands alone after a comma; {remedy}"
    if ":" in key:
        return f"{key!r} has no value; put a space after the colon"
    return f"{key!r} has no value. Inside braces YAML splits an expression at its commas: put it in quotes"


class _SpecDumper(yaml.CSafeDumper):
    """Emits no aliases, and quotes only the scalars that `parse_yaml` would not read as the same string."""

    yaml_implicit_resolvers: dict[str | None, list[tuple[str, re.Pattern[str]]]] = {}

    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_number(dumper: _SpecDumper, value: object) -> yaml.ScalarNode:
    return dumper.represent_str(str(value))


_SpecDumper.add_implicit_resolver("!quoted", re.compile(r"^(<<|~|)$"), ["<", "~", ""])
_SpecDumper.add_representer(int, _represent_number)
_SpecDumper.add_representer(float, _represent_number)


def format_spec(scenario: Scenario) -> str:
    """Serialize a scenario as YAML.

    Args:
        scenario: The scenario to serialize.

    Returns:
        A spec that loads as an equivalent scenario.
    """
    return yaml.dump(
        scenario.to_dict(),
        Dumper=_SpecDumper,
        default_flow_style=None,
        sort_keys=False,
        allow_unicode=True,
        width=110,
    )
