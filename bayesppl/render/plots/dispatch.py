"""Maps a record and a plot kind to the function that draws it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from matplotlib import rc_context

from bayesppl.analysis.bayes_factor import BayesFactor
from bayesppl.analysis.explain.builder import explain
from bayesppl.analysis.explain.records import Derivation, Explanation
from bayesppl.analysis.sweep.records import Sweep
from bayesppl.api.solve import solve
from bayesppl.comparison.calibration.report import CalibrationReport
from bayesppl.comparison.report import Report
from bayesppl.errors import BayespplError, NoExactAnswerError, format_unknown_name_error
from bayesppl.render.plots.bars import plot_bars
from bayesppl.render.plots.canvas import NotebookFigure, get_style
from bayesppl.render.plots.comparison import plot_comparison
from bayesppl.render.plots.densities import plot_densities
from bayesppl.render.plots.influence import plot_influence
from bayesppl.render.plots.network import MAX_VARIABLES, plot_network
from bayesppl.render.plots.pair import plot_worst_pair
from bayesppl.render.plots.ranks import plot_ranks
from bayesppl.render.plots.running import plot_running_estimates
from bayesppl.render.plots.sweep import plot_sweep
from bayesppl.render.plots.tree import plot_tree
from bayesppl.spec.scenario import Scenario


def plot_record(record: Any, kind: str | None = None) -> NotebookFigure:
    plots = _get_plot_functions(record)
    if kind is not None and kind not in plots:
        raise BayespplError(format_unknown_name_error("there is no plot", kind, plots, "The plots of this record"))
    with rc_context(get_style()):
        return plots[kind or next(iter(plots))](record)


def _get_plot_functions(record: Any) -> dict[str, Callable[[Any], NotebookFigure]]:
    """Return the record's plot functions by kind, with the default first."""
    if isinstance(record, Derivation):
        raise BayespplError(f"the working for {record.name} has no plot of its own; plot the explanation that holds it")
    if isinstance(record, BayesFactor):
        raise BayespplError("a Bayes factor has no plot; plot the posterior of either scenario")
    if isinstance(record, CalibrationReport):
        return {"ranks": plot_ranks}
    if isinstance(record, Sweep):
        return {"sweep": plot_sweep}
    shared: dict[str, Callable[[Any], NotebookFigure]] = {
        "bars": lambda source: plot_bars(_get_prior_and_posterior(source)),
        "network": _plot_record_network,
        "tree": lambda source: plot_tree(_get_explanation(source)),
        "influence": lambda source: plot_influence(_get_explanation(source)),
    }
    if isinstance(record, Report):
        if not record.events:
            raise BayespplError("plot: the time ran out before any draws were compared; allow more with max_seconds")
        return {
            "comparison": plot_comparison,
            "pair": plot_worst_pair,
            "densities": plot_densities,
            "running": plot_running_estimates,
        } | shared
    default = "network" if isinstance(record, Scenario) else "bars"
    if isinstance(record, Explanation) and record.workings:
        derivation = next(iter(record.workings.values()))
        default = "bars" if derivation.is_numeric or derivation.prior is None else "tree"
    return {default: shared[default]} | shared


def _get_scenario(record: Any) -> Scenario:
    return record if isinstance(record, Scenario) else record.scenario


def _get_explanation(record: Any) -> Explanation:
    return record if isinstance(record, Explanation) and record.workings else explain(_get_scenario(record), most=1)


def _get_prior_and_posterior(record: Any) -> Explanation:
    """Return an Explanation with the prior and the posterior but no derivations."""
    return record if isinstance(record, Explanation) else explain(_get_scenario(record), most=0)


def _plot_record_network(record: Any) -> NotebookFigure:
    scenario = _get_scenario(record)
    posterior = None
    if not scenario.open_decisions:
        with suppress(NoExactAnswerError):
            posterior = solve(record) if isinstance(record, Scenario) else getattr(record, "posterior", record)
    keys = scenario.ask or scenario.query_keys[:1] or tuple(scenario.variables)[:1]
    if len(scenario.variables) > MAX_VARIABLES and posterior and not scenario.ask:
        keys = _get_prior_and_posterior(record).ranked_keys[:1]
    return plot_network(scenario, posterior, [scenario.resolve_quantity(key).variable.name for key in keys])
