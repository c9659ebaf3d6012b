"""Display hooks for result records: text at the prompt, HTML in Jupyter, and plots.

Records live in layers below `render`, so the package registers the renderer with `late_binding`.
"""

from typing import TYPE_CHECKING, Protocol, cast

from bayesppl.utils.late_binding import load_module

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Renderer(Protocol):
    """Converts a record to each of its representations."""

    def render_text(self, record: Displayable) -> str: ...

    def render_html(self, record: Displayable) -> str: ...

    def render_plot(self, record: Displayable, kind: str | None) -> Figure: ...


def _load_renderer() -> Renderer:
    return cast("Renderer", load_module("renderer"))


class Displayable:
    """Mixin that delegates `repr`, Jupyter's HTML and `plot` to the renderer. Dataclasses need `repr=False`."""

    __slots__ = ()

    def __repr__(self) -> str:
        return _load_renderer().render_text(self)

    def _repr_html_(self) -> str:
        return _load_renderer().render_html(self)

    def plot(self, kind: str | None = None) -> Figure:
        """Plot the record.

        Args:
            kind: "bars" (prior beside posterior), "network", "tree" or "influence"; for a Report also "comparison",
                "densities" or "running"; for a Sweep only "sweep"; for a calibration only "ranks". None selects the
                record's default.

        Returns:
            A Matplotlib figure.

        Raises:
            BayespplError: If the record has no plot of that kind.
        """
        return _load_renderer().render_plot(self, kind)
