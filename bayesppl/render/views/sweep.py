"""Builds the blocks of a Sweep."""

import math
from fractions import Fraction

import numpy as np

from bayesppl.analysis.sweep.records import ModeChange, Sweep
from bayesppl.render.blocks import Block, TextTable, format_count
from bayesppl.render.number_format import format_number, format_number_at_scale, format_probabilities
from bayesppl.render.state_selection import select_top_ranked
from bayesppl.render.views.scenario import build_header_blocks

MAX_ROWS = 21
SUBSAMPLED_ROW_COUNT = 11
MAX_COLUMNS = 4
MAX_VARIABLES = 3
MAX_CHANGES = 12


def build_sweep_blocks(sweep: Sweep, every_row: bool = False) -> list[Block]:
    count, names = len(sweep.values), sweep.rank_variables()
    rows = (
        np.linspace(0, count - 1, count if every_row or count <= MAX_ROWS else SUBSAMPLED_ROW_COUNT)
        .round()
        .astype(int)
        .tolist()
    )
    listed_names = names[:MAX_VARIABLES]
    omissions = [
        *([format_count(count - len(rows), "more value")] if count > len(rows) else []),
        *(
            [format_count(len(names) - len(listed_names), "variable that moves less", "variables that move less")]
            if len(names) > len(listed_names)
            else []
        ),
    ]
    return [
        *build_header_blocks(sweep.scenario),
        f"{sweep.path} varies from {format_parameter_value(sweep.values.min())} "
        f"to {format_parameter_value(sweep.values.max())}. "
        f"In the scenario it is {format_parameter_value(sweep.current)}.",
        *_build_change_blocks(sweep),
        *(block for name in listed_names for block in _build_table(sweep, name, rows)),
        *(f"No answer at {format_parameter_value(value)}: {reason}" for value, reason in list(sweep.gaps.items())[:2]),
        f"No answer at {format_count(len(sweep.gaps) - 2, 'more value')}." if len(sweep.gaps) > 2 else "",
        f"--json and to_frame() give {' and '.join(omissions)}." if omissions else "",
    ]


def format_parameter_value(value: float) -> str:
    """Return `0.2`, or `0.333333 (1/3)` for a simple fraction that six digits do not represent."""
    text = format_number(value, 6)
    fraction = Fraction(value).limit_denominator(10_000)
    is_simple = float(text) != value and math.isclose(fraction, value, rel_tol=1e-12)
    return f"{text} ({fraction})" if is_simple and not math.isclose(float(text), value, rel_tol=1e-12) else text


def select_sweep_states(sweep: Sweep, name: str, max_count: int) -> list[str]:
    """Return the `max_count` states with the highest maximum probability."""
    return select_top_ranked(sweep[name], lambda state: np.nanmax(sweep[name][state]), max_count)


def _build_change_blocks(sweep: Sweep) -> list[Block]:
    if not sweep.changes:
        has_states = len(sweep.answers) > len(sweep.numeric)
        return ["The most probable state is the same throughout." if has_states else ""]
    if len(sweep.changes) == 1:
        change = sweep.changes[0]
        location = (
            f"between {_format_change_location(change)}"
            if change.value is None
            else f"at {_format_change_location(change)}"
        )
        return [
            f"The most probable state of {change.variable} changes from {change.before} to {change.after} {location}."
        ]
    rows = [
        [mode_change.variable, mode_change.before, mode_change.after, _format_change_location(mode_change)]
        for mode_change in sweep.changes[:MAX_CHANGES]
    ]
    hidden = len(sweep.changes) - len(rows)
    return [
        "The most probable state changes:",
        TextTable(["variable", "from", "to", "at"], rows, "lllr"),
        f"{format_count(hidden, 'more change')} not shown." if hidden else "",
    ]


def _format_change_location(change: ModeChange) -> str:
    if change.value is None:
        return f"{format_parameter_value(change.low)} and {format_parameter_value(change.high)}"
    return format_parameter_value(change.value)


def _build_table(sweep: Sweep, name: str, rows: list[int]) -> list[Block]:
    curves = sweep[name]
    cells = list(curves) if name in sweep.numeric else select_sweep_states(sweep, name, MAX_COLUMNS)
    spacing = np.ptp(sweep.values) / len(sweep.values)
    lines = []
    for row in rows:
        numbers = {cell: float(column[row]) for cell, column in curves.items()}
        texts = _format_summary_row(numbers) if name in sweep.numeric else format_probabilities(numbers.values())
        by_cell = dict(zip(numbers, texts, strict=True))
        lines.append([format_number_at_scale(sweep.values[row], spacing), *(by_cell[cell] for cell in cells)])
    header = [sweep.path, *cells]
    is_pair = len(curves) == 2
    bars = [None if math.isnan(p := curves[cells[0]][row]) else p for row in rows] if is_pair else []
    caption = f"The posterior of {name}, with bars for {cells[0]}:" if is_pair else f"The posterior of {name}:"
    return [caption, TextTable(header, lines, "r" * len(header), bars)]


def _format_summary_row(numbers: dict[str, float]) -> list[str]:
    return [
        format_number(value) if cell == "sd" else format_number_at_scale(value, numbers["sd"])
        for cell, value in numbers.items()
    ]
