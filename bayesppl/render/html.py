"""Renders blocks as HTML. The styles inherit the page's colors, so they suit light and dark notebooks."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import zip_longest

from bayesppl.render.blocks import Block, Emphasis, Heading, TextTable, escape_unprintable, truncate_middle

STYLE = """
.bayesppl p, .bayesppl h3 { margin: .7em 0; max-width: 48em; overflow-wrap: anywhere; }
.bayesppl .scrolls { overflow-x: auto; }
.bayesppl table { border-collapse: collapse; margin: .7em 0; table-layout: auto; }
.bayesppl th, .bayesppl td { padding: .2em .7em; vertical-align: middle; }
.bayesppl thead th { border-bottom: 1px solid; vertical-align: bottom; }
.bayesppl .total td { border-top: 1px solid; font-weight: 600; }
.bayesppl table .l { text-align: left; overflow-wrap: break-word; max-width: 24em; }
.bayesppl table .r { text-align: right; font-variant-numeric: tabular-nums; }
.bayesppl td.r { white-space: nowrap; }
.bayesppl .bar { display: block; width: 9em; height: .7em; background: #8883; }
.bayesppl .bar span { display: block; height: 100%; background: #2a6fb0; print-color-adjust: exact; }
"""

# Jupyter hands `$...$` and `\(...\)` to MathJax, except inside these classes.
CSS_CLASSES = "bayesppl tex2jax_ignore mathjax_ignore"


def render_notebook_html(blocks: Iterable[Block]) -> str:
    return f'<style>{STYLE}</style><div class="{CSS_CLASSES}">{render_blocks(blocks)}</div>'


def render_blocks(blocks: Iterable[Block]) -> str:
    return "\n".join(_render_block(block) for block in blocks if block)


def _render_block(block: Block) -> str:
    if isinstance(block, TextTable):
        return _render_table(block)
    if isinstance(block, Heading):
        return f"<h3>{_escape_text(truncate_middle(block.text))}</h3>"
    if isinstance(block, Emphasis):
        return f"<p><strong>{_escape_text(block.text)}</strong></p>"
    return f"<p>{_escape_text(block)}</p>"


def _render_table(table: TextTable) -> str:
    head = _render_cells("th", table.header, table.align) + ("<th></th>" if table.bars else "")
    rows = []
    for index, (row, fraction) in enumerate(zip_longest(table.rows, table.bars)):
        opening = '<tr class="total">' if table.has_total_row and index == len(table.rows) - 1 else "<tr>"
        bar = f"<td>{_render_bar(fraction)}</td>" if table.bars else ""
        rows.append(f"{opening}{_render_cells('td', row, table.align)}{bar}</tr>")
    body = "\n".join(rows)
    return f'<div class="scrolls"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _render_cells(tag: str, cells: Sequence[str], align: str) -> str:
    return "".join(
        f'<{tag} class="{side}">{_escape_text(truncate_middle(cell))}</{tag}>'
        for cell, side in zip(cells, align, strict=True)
    )


def _render_bar(fraction: float | None) -> str:
    return "" if fraction is None else f'<span class="bar"><span style="width:{fraction:.1%}"></span></span>'


def _escape_text(text: str) -> str:
    return escape(escape_unprintable(text))
