"""Shared plot style, and constructors for figures with a title and a legend."""

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from bayesppl.render.plots.text_metrics import (
    FONT_SIZE,
    SMALL_FONT_SIZE,
    TITLE_FONT_SIZE,
    get_font_families,
    measure_inches,
    split_to_width,
    wrap_to_width,
)
from bayesppl.render.views.scenario import format_conditions

if TYPE_CHECKING:
    from bayesppl.spec.scenario import Scenario

TEXT_COLOR, GREY, LIGHT_GREY, PALE_GREY = "#1c2430", "#6b7480", "#c9ced6", "#eef1f5"
BLUE, LIGHT_BLUE, RED = "#2a6fb0", "#d3e3f3", "#c2410c"
MARGIN = 0.2
LINE_HEIGHT = 0.19
ROW_HEIGHT = 0.33
DPI = 144


class NotebookFigure(Figure):
    """A Figure that Jupyter displays without pyplot, which would retain every figure and may open windows."""

    def _repr_png_(self) -> bytes:
        return encode_png(self, dpi=100)


def encode_png(figure: Figure, dpi: float = DPI) -> bytes:
    """Encode `figure` as a 256-color PNG, which is much smaller than a true-color one."""
    raw_buffer, png_buffer = io.BytesIO(), io.BytesIO()
    figure.savefig(raw_buffer, format="tiff", dpi=dpi)
    image = Image.open(raw_buffer).convert("RGB")
    image.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(png_buffer, "png")
    return png_buffer.getvalue()


def get_style() -> dict[str, Any]:
    return {
        "font.family": get_font_families(),
        "font.size": FONT_SIZE,
        "text.parse_math": False,
        "text.usetex": False,
        "text.color": TEXT_COLOR,
        "figure.facecolor": "white",
        "axes.facecolor": "white",
        "axes.edgecolor": GREY,
        "axes.labelcolor": TEXT_COLOR,
        "axes.labelsize": SMALL_FONT_SIZE + 0.5,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": FONT_SIZE,
        "axes.titleweight": "bold",
        "axes.titlelocation": "left",
        "axes.formatter.use_mathtext": False,
        "axes.formatter.useoffset": False,
        "axes.grid": False,
        "xtick.color": GREY,
        "ytick.color": GREY,
        "xtick.labelcolor": TEXT_COLOR,
        "ytick.labelcolor": TEXT_COLOR,
        "xtick.labelsize": SMALL_FONT_SIZE,
        "ytick.labelsize": SMALL_FONT_SIZE,
    }


def create_figure(
    scenario: Scenario, caption: str, width: float, height: float, legend: Sequence[tuple[Any, str]] = ()
) -> tuple[NotebookFigure, float]:
    """Return a figure with `height` inches free below its title and legend, and that area's fraction of the figure."""
    text_width = width - 2 * MARGIN
    title = wrap_to_width(scenario.title, text_width, TITLE_FONT_SIZE, bold=True) if scenario.title else []
    captions = [
        line
        for text in (format_conditions(scenario), caption)
        if text
        for line in wrap_to_width(text, text_width, FONT_SIZE)
    ]
    legend_row_count = math.ceil(len(legend) / _count_legend_columns(legend, text_width))
    figure_height = (
        height + MARGIN + 0.27 * len(title) + LINE_HEIGHT * len(captions) + 0.22 * legend_row_count + 0.1 * bool(legend)
    )
    figure = NotebookFigure(figsize=(width, figure_height), dpi=DPI)
    top = figure_height - MARGIN
    for line in title:
        figure.text(MARGIN / width, top / figure_height, line, size=TITLE_FONT_SIZE, weight="bold", va="top")
        top -= 0.27
    for line in captions:
        figure.text(MARGIN / width, top / figure_height, line, color=GREY if title else TEXT_COLOR, va="top")
        top -= LINE_HEIGHT
    if legend:
        figure.legend(
            *zip(*legend, strict=True),
            loc="upper left",
            bbox_to_anchor=(MARGIN / width, (top - 0.06) / figure_height),
            ncols=_count_legend_columns(legend, text_width),
            frameon=False,
            borderpad=0,
            borderaxespad=0,
            fontsize=SMALL_FONT_SIZE + 0.5,
        )
    return figure, height / figure_height


def create_panels(
    scenario: Scenario,
    caption: str,
    heights: Sequence[float],
    legend: Sequence[tuple[Any, str]] = (),
    max_columns: int = 3,
) -> tuple[NotebookFigure, list[Axes], float]:
    """Return a figure, one Axes for each of `heights` (inches), and the width of a panel including its labels."""
    columns = min(max_columns, 2 if len(heights) in (2, 4) else len(heights))
    rows = [max(heights[start : start + columns]) for start in range(0, len(heights), columns)]
    width = (7.0, 8.6, 10.5)[columns - 1]
    figure, area_fraction = create_figure(scenario, caption, width, sum(rows) + 0.8 * len(rows) + 0.2, legend)
    set_constrained_layout(figure, area_fraction)
    grid = figure.add_gridspec(len(rows), columns, height_ratios=rows)
    return figure, [figure.add_subplot(grid[index]) for index in range(len(heights))], width / columns - 0.3


def set_constrained_layout(figure: NotebookFigure, area_fraction: float) -> None:
    figure.set_layout_engine("constrained", rect=(0.008, 0.005, 0.982, area_fraction - 0.01), w_pad=0.12, h_pad=0.08)


def create_diagram(scenario: Scenario, caption: str, width: float, height: float) -> tuple[NotebookFigure, Axes]:
    """Return a figure and borderless Axes measured in inches, with y increasing downward."""
    figure_width = max(width + 2 * MARGIN, 6.0)
    figure, area_fraction = create_figure(scenario, caption, figure_width, height + 2 * MARGIN)
    axes = figure.add_axes((0, 0, 1, area_fraction))
    axes.set(xlim=((width - figure_width) / 2, (width + figure_width) / 2), ylim=(height + MARGIN, -MARGIN))
    axes.set_axis_off()
    return figure, axes


def label_rows(axes: Axes, labels: Sequence[str], inches: float) -> None:
    """Label the rows 0, 1, ... from the top. Each row must be ROW_HEIGHT inches high."""
    axes.set_yticks(
        range(len(labels)), [split_to_width(label, inches, SMALL_FONT_SIZE) for label in labels], linespacing=1
    )
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def _count_legend_columns(legend: Sequence[tuple[Any, str]], inches: float) -> int:
    widths = sorted((measure_inches(label, SMALL_FONT_SIZE + 0.5) + 0.6 for _, label in legend), reverse=True)
    return max((count for count in range(1, len(legend) + 1) if sum(widths[:count]) <= inches + 0.25), default=1)
