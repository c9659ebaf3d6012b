"""Renders blocks as plain text within a width. It uses no escape codes, so the output also suits logs."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from unicodedata import category, east_asian_width

from bayesppl.render.blocks import Block, Emphasis, Heading, TextTable, escape_unprintable, truncate_middle

GAP = "  "
RULE = "─"
EIGHTHS = " ▏▎▍▌▋▊▉█"
MAX_BAR_WIDTH = 20
MIN_BAR_WIDTH = 8
MIN_TEXT_WIDTH = 6


def render_blocks(blocks: Iterable[Block], width: int = 80) -> str:
    """Render `blocks` with blank lines between them. A newline within a paragraph is escaped."""
    return "\n\n".join("\n".join(_render_block(block, width)) for block in blocks if block)


def wrap_text(text: str, width: int) -> list[str]:
    """Wrap to at most `width` columns, at spaces where possible."""
    text = escape_unprintable(text)
    lines: list[str] = []
    start = 0
    while start < len(text):
        end = _find_line_end(text, start, width)
        space = text.rfind(" ", start + 1, end + 1) if end < len(text) else -1
        lines.append(text[start : end if space < 0 else space].rstrip())
        start = end if space < 0 else space + 1
    return lines or [""]


def measure_columns(text: str) -> int:
    """Return the display width of `text`: two columns for 雨, none for a combining accent."""
    return len(text) if text.isascii() else sum(map(_measure_character, text))


def render_table(table: TextTable, width: int = 80) -> list[str]:
    """Render `table`. If `width` is too small, bars are dropped first, and then the widest text columns wrap."""
    header = [escape_unprintable(truncate_middle(cell)) for cell in table.header]
    rows = [[escape_unprintable(truncate_middle(cell)) for cell in row] for row in table.rows]
    widths = [max(map(measure_columns, column)) for column in zip(header, *rows, strict=True)]
    available_width = width - len(GAP) * (len(widths) - 1)
    bar_width = min(MAX_BAR_WIDTH, available_width - sum(widths) - len(GAP))
    _shrink_columns(widths, table.align, header, rows, available_width)

    rule = GAP.join(RULE * column_width for column_width in widths)
    lines = [*_render_row(header, widths, table.align, from_bottom=True), rule]
    for index, (row, fraction) in enumerate(zip_longest(rows, table.bars)):
        if table.has_total_row and index == len(rows) - 1:
            lines.append(rule)
        first, *others = _render_row(row, widths, table.align)
        if fraction is not None and bar_width >= MIN_BAR_WIDTH:
            first += GAP + _render_bar(fraction, bar_width)
        lines += [first, *others]
    return [line.rstrip() for line in lines]


def _render_block(block: Block, width: int) -> list[str]:
    if isinstance(block, TextTable):
        return render_table(block, width)
    if isinstance(block, Heading):
        lines = wrap_text(truncate_middle(block.text), width)
        return [*lines, "═" * max(map(measure_columns, lines))]
    return wrap_text(block.text if isinstance(block, Emphasis) else block, width)


def _shrink_columns(
    widths: list[int], align: str, header: list[str], rows: list[list[str]], available_width: int
) -> None:
    """Reduce `widths` in place to fit `available_width`, widest column first.

    In a numeric column only the header wraps.
    """
    if sum(widths) <= available_width:
        return
    min_widths = [
        MIN_TEXT_WIDTH
        if side == "l"
        else max(
            *(min(len(word), 11) for word in header[index].split() or [""]),
            *(measure_columns(row[index]) for row in rows),
            2,
        )
        for index, side in enumerate(align)
    ]
    while sum(widths) > available_width and (
        shrinkable := [k for k, column_width in enumerate(widths) if column_width > min_widths[k]]
    ):
        widths[max(shrinkable, key=widths.__getitem__)] -= 1


def _render_row(row: Sequence[str], widths: list[int], align: str, from_bottom: bool = False) -> Iterator[str]:
    wrapped_cells = [
        [cell] if measure_columns(cell) <= column_width else wrap_text(cell, column_width)
        for cell, column_width in zip(row, widths, strict=True)
    ]
    if from_bottom:
        line_count = max(map(len, wrapped_cells))
        wrapped_cells = [[""] * (line_count - len(parts)) + parts for parts in wrapped_cells]
    for parts in zip_longest(*wrapped_cells, fillvalue=""):
        yield GAP.join(map(_pad_cell, parts, widths, align, strict=True))


def _pad_cell(text: str, width: int, side: str) -> str:
    padding = " " * (width - measure_columns(text))
    return text + padding if side == "l" else padding + text


def _render_bar(fraction: float, width: int) -> str:
    full_blocks, eighths = divmod(round(min(max(fraction, 0), 1) * width * 8), 8)
    return EIGHTHS[-1] * full_blocks + EIGHTHS[eighths]


def _find_line_end(text: str, start: int, width: int) -> int:
    """Return the end index of a line that begins at `start`. It holds at least one character."""
    used = 0
    for end in range(start, len(text)):
        used += _measure_character(text[end])
        if used > width and end > start:
            return end
    return len(text)


def _measure_character(character: str) -> int:
    if category(character) in ("Mn", "Me"):
        return 0
    return 2 if east_asian_width(character) in "WF" else 1
