"""Builds the blocks of a summary of draws."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from bayesppl.render.blocks import Block, TextTable, format_count
from bayesppl.render.number_format import format_number

if TYPE_CHECKING:
    from pandas import DataFrame

COLUMN_WIDTH = 9


def build_summary_blocks(frame: DataFrame, run: Mapping[str, Any], width: int) -> list[Block]:
    """Tabulate `frame`, the result of `summarize`. If `width` is too small, some columns are dropped."""
    size = f"{format_count(run['chains'], 'chain')} of {format_count(run['draws'], 'draw')}"
    description = (
        f"{size} from the {'prior' if run['prior'] else 'posterior'}, with seed {run['seed']}: {run['sampler']}."
    )
    if not len(frame):
        return [description, "Everything that is asked for is fixed."]
    for optional_columns in (["mcse_sd"], ["mcse_mean", "ess_tail"]):
        if max(map(len, frame.index)) + COLUMN_WIDTH * len(frame.columns) > width:
            frame = frame.drop(columns=optional_columns, errors="ignore")
    header = [str(column) for column in frame.columns]
    rows = [
        [str(label), *map(_format_cell, header, cells, strict=True)] for label, *cells in frame.itertuples(name=None)
    ]
    return [description, TextTable(["", *header], rows, "l" + "r" * len(header))]


def _format_cell(column: str, cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if math.isnan(cell):
        return ""
    if column == "r_hat" and math.isfinite(cell):
        return f"{cell:.3f}"
    return f"{cell:.0f}" if column.startswith("ess") and math.isfinite(cell) else format_number(cell)
