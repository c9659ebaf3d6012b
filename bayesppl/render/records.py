"""The renderer behind `Displayable`: dispatches on the record type."""

import shutil
from typing import TYPE_CHECKING

from bayesppl.analysis.bayes_factor import BayesFactor
from bayesppl.analysis.explain.records import Derivation, Explanation
from bayesppl.analysis.sweep.records import Sweep
from bayesppl.comparison.calibration.report import CalibrationReport
from bayesppl.comparison.report import Report
from bayesppl.exact.posterior import Posterior
from bayesppl.render.blocks import Block
from bayesppl.render.html import render_notebook_html
from bayesppl.render.terminal import render_blocks
from bayesppl.render.views.bayes_factor import build_bayes_factor_blocks
from bayesppl.render.views.calibration import build_calibration_blocks
from bayesppl.render.views.derivation import build_derivation_blocks
from bayesppl.render.views.explanation import build_explanation_blocks
from bayesppl.render.views.posterior import build_posterior_blocks
from bayesppl.render.views.report import build_report_blocks
from bayesppl.render.views.scenario import MAX_VARIABLES, build_scenario_blocks
from bayesppl.render.views.sweep import build_sweep_blocks
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.display import Displayable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_WIDTH = 100


def render_text(record: Displayable) -> str:
    return render_blocks(_build_blocks(record), min(shutil.get_terminal_size().columns, MAX_WIDTH))


def render_html(record: Displayable) -> str:
    return render_notebook_html(_build_blocks(record))


def render_plot(record: Displayable, kind: str | None) -> Figure:
    from bayesppl.render.plots.dispatch import plot_record

    return plot_record(record, kind)


def _build_blocks(record: Displayable) -> list[Block]:
    if isinstance(record, Posterior):
        return build_posterior_blocks(record, MAX_VARIABLES)
    if isinstance(record, Report):
        return build_report_blocks(record)
    if isinstance(record, CalibrationReport):
        return build_calibration_blocks(record)
    if isinstance(record, Explanation):
        return build_explanation_blocks(record)
    if isinstance(record, Derivation):
        return build_derivation_blocks(record)
    if isinstance(record, BayesFactor):
        return build_bayes_factor_blocks(record)
    if isinstance(record, Sweep):
        return build_sweep_blocks(record)
    assert isinstance(record, Scenario)
    return build_scenario_blocks(record)
