"""Measures, truncates and wraps text in plots, and escapes characters that no installed font has."""

import math
from functools import cache

from matplotlib import font_manager
from matplotlib.textpath import text_to_path

from bayesppl.render.blocks import escape_unprintable, truncate_middle
from bayesppl.render.terminal import wrap_text

FONT_SIZE, SMALL_FONT_SIZE, TITLE_FONT_SIZE = 10, 8.5, 13

# DejaVu Sans comes with Matplotlib. The others have the scripts that it lacks, and are used where installed.
FONTS = (
    "DejaVu Sans", "Noto Sans CJK JP", "Noto Sans CJK SC", "Microsoft YaHei", "Yu Gothic", "Malgun Gothic",
    "Hiragino Sans", "Arial Unicode MS", "WenQuanYi Zen Hei",
)  # fmt: skip


def truncate_to_width(text: str, inches: float, size: float = FONT_SIZE, bold: bool = False) -> str:
    """Remove the middle of `text` until it is at most `inches` wide."""
    full_text = _escape_missing_glyphs(truncate_middle(text))
    truncated = full_text
    while len(truncated) > 3 and (width := measure_inches(truncated, size, bold)) > inches:
        truncated = truncate_middle(
            full_text, max(3, min(len(truncated) - 1, math.ceil(len(truncated) * inches / width)))
        )
    return truncated


def split_to_width(text: str, inches: float, size: float = FONT_SIZE, bold: bool = False) -> str:
    """Split `text` over two lines if it is wider than `inches`: at a space if that fits, otherwise at `.` or `_`."""
    lines = [text]
    for separators in (" ", " ._"):
        breaks = [index + 1 for index, character in enumerate(text[:-1]) if character in separators]
        if breaks and any(
            measure_inches(_escape_missing_glyphs(truncate_middle(line)), size, bold) > inches for line in lines
        ):
            middle = min(breaks, key=lambda index: abs(2 * index - len(text)))
            lines = [text[:middle].strip(), text[middle:].strip()]
    return "\n".join(truncate_to_width(line, inches, size, bold) for line in lines)


def wrap_to_width(text: str, inches: float, size: float, bold: bool = False) -> list[str]:
    text = _escape_missing_glyphs(truncate_middle(text, 240))
    columns = 2 * len(text)
    while (widest := max(measure_inches(line, size, bold) for line in wrap_text(text, columns))) > inches:
        columns = min(columns - 1, math.ceil(columns * inches / widest))
    return wrap_text(text, columns)


def measure_inches(text: str, size: float = FONT_SIZE, bold: bool = False) -> float:
    font = font_manager.FontProperties(family=get_font_families(), size=size, weight="bold" if bold else "normal")
    # Hinting makes small text a little wider than its outlines.
    return 1.03 * text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / 72


@cache
def get_font_families() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return [family for family in FONTS if family in installed]


def _escape_missing_glyphs(text: str) -> str:
    r"""Escape characters that no font has, as in `\u96e8`; replacement boxes would be indistinguishable."""
    text = escape_unprintable(text)
    if text.isascii():
        return text
    return "".join(
        character if ord(character) in _get_supported_code_points() else character.encode("unicode_escape").decode()
        for character in text
    )


@cache
def _get_supported_code_points() -> frozenset[int]:
    """Return the code points available in both normal and bold weight."""

    def collect_code_points(weight: str) -> set[int]:
        paths = (
            font_manager.findfont(font_manager.FontProperties(family=[name], weight=weight))
            for name in get_font_families()
        )
        return {code for path in paths for code in font_manager.get_font(path).get_charmap()}

    return frozenset(collect_code_points("normal") & collect_code_points("bold"))
