"""Public entry points to PyMC. They preprocess the scenario, and refuse to sample an improper distribution."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from inspect import signature
from typing import Concatenate, cast

import numpy as np
import xarray

from bayesppl.api.pymc_models import ScenarioLike
from bayesppl.errors import BayespplError, NoExactAnswerError, format_name_list
from bayesppl.mcmc import diagnostics
from bayesppl.mcmc import sample as sampling
from bayesppl.mcmc.model import builder
from bayesppl.mcmc.names import pymc_name
from bayesppl.preprocess.pipeline import preprocess_scenario
from bayesppl.spec.argument_checks import check_scenario_argument, is_pymc_model
from bayesppl.spec.point_masses import list_point_mass_observations
from bayesppl.spec.scenario import Scenario

# A chain on an improper posterior drifts to such magnitudes, or is a random walk, whose ESS is about 2 at any length.
_MAX_MAGNITUDE = 1e30
_MIN_ESS_PER_CHAIN = 8
_MIN_RELATIVE_ESS = 0.08


def _check_proper_target(scenario: Scenario, prior: bool) -> None:
    """Raise BayespplError if the target is improper, since chains on it would drift without any error."""
    from bayesppl.exact.hybrid.solver import check_proper_posterior

    if prior:
        raise BayespplError(
            f"the prior of {scenario.improper_names[0]} is improper, so it cannot be sampled; give it a proper prior"
        )
    check_proper_posterior(scenario)


def _is_drifting(draws: np.ndarray) -> bool:
    """Return whether some element of `draws`, with axes (chain, draw, ...), drifts or follows a random walk."""
    chain_count, draw_count = draws.shape[:2]
    values = np.moveaxis(draws.reshape(chain_count, draw_count, -1), -1, 0)
    if not (np.abs(values) < _MAX_MAGNITUDE).all():
        return True
    if draw_count < diagnostics.MIN_DRAWS:
        return False
    with np.errstate(all="ignore"):
        ess = diagnostics.compute_ess(diagnostics.normalize_ranks(diagnostics.split_chains(values)))
    return bool((ess < chain_count * min(_MIN_ESS_PER_CHAIN, _MIN_RELATIVE_ESS * draw_count)).any())


def _check_stationarity(scenario: Scenario, draws: xarray.DataTree) -> None:
    """Raise BayespplError if a variable with a flat prior drifts, unless the exact solver finds a finite mass."""
    from bayesppl.exact.hybrid.solver import solve_hybrid

    arrays = {name: draws["posterior"].get(pymc_name(name)) for name in scenario.improper_names}
    if names := [name for name, array in arrays.items() if array is not None and _is_drifting(np.asarray(array))]:
        try:
            solve_hybrid(scenario, evaluates_queries=False)
        except NoExactAnswerError:
            raise BayespplError(
                f"the posterior may be improper under the flat prior of {format_name_list(names)}: the chains drift "
                "without converging, as under collinear predictors or separated outcomes. Give a proper prior or, if "
                "the posterior is known to be proper, ask for more draws"
            ) from None


def _exclude_impossible_atoms(scenario: Scenario) -> Scenario:
    """Find the point masses that the evidence rules out. If that is intractable, the model requires all of them."""
    if list_point_mass_observations(scenario):
        from bayesppl.exact.hybrid.queries.impossible_atoms import exclude_impossible_atoms

        with suppress(NoExactAnswerError):
            return exclude_impossible_atoms(scenario)
    return scenario


def _wrap_with_preprocessing[**Options, Result](
    function: Callable[Concatenate[Scenario, Options], Result],
) -> Callable[Concatenate[ScenarioLike, Options], Result]:
    is_sampler = function is sampling.sample

    @wraps(function)
    def call_with_preprocessing(scenario: ScenarioLike, *arguments: Options.args, **options: Options.kwargs) -> Result:
        scenario = cast("Scenario", scenario)
        if is_sampler and is_pymc_model(scenario):  # Sampling needs no translation.
            return function(scenario, *arguments, **options)
        check_scenario_argument(scenario)
        scenario = preprocess_scenario(scenario)
        prior = bool(signature(function).bind(scenario, *arguments, **options).arguments.get("prior"))
        if not prior:
            scenario = _exclude_impossible_atoms(scenario)
        if is_sampler and scenario.improper_names:
            _check_proper_target(scenario, prior)
        result = function(scenario, *arguments, **options)
        if isinstance(result, xarray.DataTree) and scenario.improper_names:
            _check_stationarity(scenario, result)
        return result

    call_with_preprocessing.__module__ = __name__  # Pickle must resolve the name to the wrapper, not to `function`.
    return call_with_preprocessing


to_pymc = _wrap_with_preprocessing(builder.to_pymc)
sample = _wrap_with_preprocessing(sampling.sample)
