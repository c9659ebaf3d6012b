"""The C-like syntax that DSC and DNE share: comments, quoted strings, `statement;` and `header { ... }`."""

import re
from dataclasses import dataclass, field

from bayesppl.formats.network_builder import MAX_SYNTAX_ELEMENTS, LineCounter, NetworkBuilder, format_excerpt
from bayesppl.spec import limits

STRING = r'"(?:[^"\\]++|\\.)*+"'
# Matches a string or a comment. An unclosed one extends to the end, which keeps the scan linear.
_COMMENT_PATTERN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|//[^\r\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_STATEMENT_PATTERN = re.compile(rf'\s*+((?:[^;{{}}"]++|{STRING})*+)([;{{}}]|\Z)', re.DOTALL)
_ITEM_PATTERN = re.compile(rf'((?:[^,"]++|{STRING})*+),', re.DOTALL)


@dataclass(slots=True)
class Statement:
    """The text before a semicolon or a brace. The header of a block has the block's statements as `children`."""

    text: str
    line: int
    children: list[Statement] = field(default_factory=list)


def parse_statements(text: str, builder: NetworkBuilder) -> list[Statement]:
    """Return the top-level statements of `text`, without comments and empty statements."""
    text = builder.replace_comments(_COMMENT_PATTERN, _remove_comment, text)
    stack, offset, line_counter = [Statement("", 0)], 0, LineCounter(text)
    for _ in range(MAX_SYNTAX_ELEMENTS):
        match = _STATEMENT_PATTERN.match(text, offset)
        if match is None:
            line = line_counter.advance_to(len(text) - len(text[offset:].lstrip()))
            raise builder.make_error(line, "a quote in this statement is never closed; close it")
        statement, terminator = Statement(match[1].rstrip(), line_counter.advance_to(match.start(1))), match[2]
        offset = match.end()
        if statement.text or terminator == "{":
            stack[-1].children.append(statement)
        if terminator == "{":
            stack.append(statement)
            if len(stack) > limits.MAX_NESTING_DEPTH:
                raise builder.make_limit_error("levels of nested braces", limits.MAX_NESTING_DEPTH, statement.line)
        elif terminator == "}":
            if len(stack) == 1:
                raise builder.make_error(statement.line, "this } closes no block; check the braces")
            stack.pop()
        elif not terminator:
            if len(stack) > 1:
                problem = f"the block {format_excerpt(stack[-1].text)} is never closed"
                raise builder.make_error(stack[-1].line, f"{problem}; is the file truncated?")
            return stack[0].children
    raise builder.make_limit_error("statements", MAX_SYNTAX_ELEMENTS, 0)


def _remove_comment(match: re.Match[str]) -> str:
    return match[0] if match[0].startswith('"') else "\n" * match[0].count("\n") or " "


def unquote_string(text: str) -> str:
    """Strip `text`. If it is a quoted string, also remove its quotes, escapes and line continuations."""
    text = text.strip()
    if not re.fullmatch(STRING, text, re.DOTALL):
        return text
    return re.sub(r'\\(?:[\r\n]\s*|(["\\]))', r"\1", text[1:-1])


def split_list(text: str, max_count: int) -> list[str]:
    """Return the first `max_count` comma-separated items, unquoted. An empty item counts, unless it is the last."""
    text, offset, items = text.strip().removesuffix(",") + ",", 0, list[str]()
    while text != "," and len(items) < max_count and (match := _ITEM_PATTERN.match(text, offset)):
        items.append(unquote_string(match[1]))
        offset = match.end()
    return items
