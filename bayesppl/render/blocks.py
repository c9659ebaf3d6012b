"""Layout-independent document blocks, which `terminal` and `html` render.

Every string in a block is plain text; the renderers escape it.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Heading(NamedTuple):
    text: str


class Emphasis(NamedTuple):
    """A paragraph that is emphasized where the output format allows."""

    text: str


class TextTable(NamedTuple):
    """A table of strings.

    Attributes:
        align: One letter per column: `l` for text, which may wrap, and `r` for numbers, which do not.
        bars: For each row, a bar length from 0 to 1, or None.
        has_total_row: Whether a rule separates the last row.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str
    bars: Sequence[float | None] = ()
    has_total_row: bool = False


# A string is a paragraph.
Block = str | Emphasis | Heading | TextTable

MAX_NAME_LENGTH = 200


def escape_unprintable(text: object) -> str:
    r"""Return `text` on one line, with control and other unprintable characters escaped, as in `\x1b`."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode() for character in text
    )


def truncate_middle(text: str, max_length: int = MAX_NAME_LENGTH) -> str:
    """Shorten `text` to `max_length` by removing its middle, since similar names tend to differ at one end."""
    if len(text) <= max_length:
        return text
    tail_length = (max_length - 1) // 2
    return f"{text[: max_length - 1 - tail_length]}…{text[len(text) - tail_length :]}"


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
