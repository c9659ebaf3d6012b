from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from bayesppl.render.blocks import Heading, TextTable
from bayesppl.render.terminal import render_blocks

NAMES = st.text("ab 雨é\u0301\x1b\n\u202e[$<", max_size=120)


def test_table_alignment_with_wide_characters():
    table = TextTable(
        ["state", "p"], [["雨", "0.25"], ["e\u0301", "0.75"], ["sum", "1"]], "lr", [0.25, 0.75], has_total_row=True
    )
    assert render_blocks([Heading("雨?"), "", table]).splitlines() == [
        "雨?",
        "═══",
        "",
        "state     p",
        "─────  ────",
        "雨     0.25  █████",
        "e\u0301      0.75  ███████████████",
        "─────  ────",
        "sum       1",
    ]


def test_escape_codes_are_escaped():
    assert render_blocks(["\x1b[31m[bold]red\r\n\u202e"]) == "\\x1b[31m[bold]red\\r\\n\\u202e"


def test_text_wraps_but_numbers_do_not():
    text = render_blocks([TextTable(["name", "p"], [["x" * 50, "1 - 3.0e-20"]], "lr", [1.0])], 40)
    assert text.count("x") == 50
    assert "1 - 3.0e-20" in text


@given(st.lists(st.tuples(NAMES, NAMES), max_size=3), NAMES, st.integers(40, 100))
def test_lines_fit_width_without_control_characters(rows, title, width):
    table = TextTable(
        ["a", title, "p"], [[*row, "0.5"] for row in rows], "lrr" if not rows else "llr", [0.5] * len(rows)
    )
    for line in render_blocks([Heading(title), title, table], width).split("\n"):
        assert line.isprintable()
        assert cell_len(line) <= width
