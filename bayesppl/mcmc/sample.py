"""Sampling of a scenario's PyMC model into an ArviZ DataTree."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np
import xarray

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.mcmc.chains import Chains, start_chains
from bayesppl.mcmc.data_tree import (
    build_data_groups,
    build_draw_groups,
    build_log_likelihood,
    build_posterior_predictive,
)
from bayesppl.mcmc.dataset import Arrays, check_result_size, get_coords_by_key
from bayesppl.mcmc.model_tree import build_model_tree, check_model_result_size
from bayesppl.mcmc.names import pymc_name
from bayesppl.mcmc.options import MAX_CHAINS
from bayesppl.mcmc.pointwise.groups import find_observation_groups, get_observed_values
from bayesppl.mcmc.summary import MAX_R_HAT, find_unconverged_quantities
from bayesppl.spec.argument_checks import check_progress_argument
from bayesppl.spec.ir.evidence import PointEvidence
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.arguments import require_integer

logger = logging.getLogger("bayesppl")

# Draws are generated in chunks of increasing size. Progress is reported, and Ctrl-C is handled, between chunks.
INITIAL_CHUNK_DRAWS = 50
MAX_CHUNK_VALUES = 20_000_000


def sample(
    scenario: Scenario,
    draws: int = 1000,
    chains: int = 4,
    seed: int | None = None,
    sampler: str = "block",
    max_cells: int | None = None,
    prior: bool = False,
    executor: Executor | None = None,
    progress: Callable[[int, int], None] | None = None,
    log_likelihood: bool = False,
    posterior_predictive: bool = False,
) -> xarray.DataTree:
    """Sample the PyMC model of a scenario. After a KeyboardInterrupt, the completed draws are returned.

    Divergences and poor mixing are reported as warnings of the logger `bayesppl`.

    Args:
        scenario: The scenario, with its evidence and interventions; or a `pm.Model`, which is sampled as it is.
        draws: Number of draws per chain, after warmup.
        chains: Number of chains.
        seed: The same seed gives the same draws on any executor and any number of cores.
        sampler: "block" for blocked Gibbs sampling and NUTS, or "pymc" for PyMC's default step methods.
        max_cells: Maximum number of entries in a table that the sampler builds; None for the default.
        prior: Whether to ignore the observations. The group is then `prior` instead of `posterior`.
        executor: Runs the chains. PyMC's step methods ignore it.
        progress: Called as `progress(completed, total)`, with draw counts summed over the chains.
        log_likelihood: Whether to add the pointwise log likelihood, which `az.loo` needs.
        posterior_predictive: Whether to add replicates of the observed values.

    Returns:
        ArviZ data with axes (chain, draw, ...), as from `pm.sample`. A categorical value is a state index.
        A value is NaN where its parameters are invalid.

    Raises:
        BayespplError: If an argument is invalid, every variable is fixed, the result would exceed 8 GB,
            or no feasible initial point is found.
        ImpossibleEvidenceError: If the sampler establishes that the evidence has probability zero.
    """
    require_integer("draws", draws, 1)
    require_integer("chains", chains, 1, MAX_CHAINS)
    check_progress_argument(progress)
    if (model := scenario.source_model if isinstance(scenario, Scenario) else scenario) is not None:
        if prior:
            raise BayespplError("prior: applies only to a spec; for a PyMC model, call pm.sample_prior_predictive")
        check_model_result_size(model, draws * chains)
        runner = start_chains(model, sampler, chains, seed, max_cells, executor)
        values, _, statistics = _collect_draws(runner, draws, progress)
        _warn_about_mixing(None, runner, values, statistics)
        return build_model_tree(runner, values, statistics, log_likelihood, posterior_predictive, seed)
    _check_result_size(scenario, draws * chains, prior, bool(log_likelihood) + bool(posterior_predictive))
    if prior and (log_likelihood or posterior_predictive):
        raise BayespplError("prior: ignores the observations, so omit log_likelihood and posterior_predictive")
    observation_groups = find_observation_groups(scenario) if log_likelihood or posterior_predictive else []
    runner = start_chains(scenario, sampler, chains, seed, max_cells, executor, prior)
    values, auxiliary_values, statistics = _collect_draws(runner, draws, progress)
    _warn_about_mixing(scenario, runner, values, statistics)
    groups = build_draw_groups(scenario, runner, values, auxiliary_values, statistics, prior)
    groups |= build_data_groups(scenario, prior)
    if log_likelihood:
        groups["log_likelihood"] = build_log_likelihood(scenario, observation_groups, values)
    if posterior_predictive:
        groups["posterior_predictive"] = build_posterior_predictive(scenario, observation_groups, values, seed)
    return xarray.DataTree.from_dict(groups)


def _collect_draws(runner: Chains, draw_count: int, progress: Callable[[int, int], None] | None) -> list[Arrays]:
    """Return the draws of the spec's variables, those of the auxiliary variables, and the sampler's statistics."""
    values_per_step = runner.values_per_draw * runner.chain_count  # An upper bound, until a chunk is drawn.
    chunks: list[tuple[Arrays, Arrays, Arrays]] = []
    completed = 0
    try:
        while completed < draw_count:
            target_draws = max(INITIAL_CHUNK_DRAWS, min(2 * completed, draw_count // 5))
            chunk_draws = min(draw_count - completed, max(1, MAX_CHUNK_VALUES // values_per_step), target_draws)
            chunks.append((runner.draw_samples(chunk_draws), runner.last_auxiliary_draws, runner.last_statistics))
            completed += chunk_draws
            values_per_step = 1 + sum(array[:, 0].size for arrays in chunks[-1] for array in arrays.values())
            if progress:
                progress(completed * runner.chain_count, draw_count * runner.chain_count)
    except KeyboardInterrupt:
        if not completed:
            raise
        logger.warning(f"interrupted; keeping {completed:,} of {draw_count:,} draws in each chain")
    return [
        {key: np.concatenate([part[key] for part in parts], axis=1)[:, :completed] for key in parts[0]}
        for parts in zip(*chunks, strict=True)
    ]


def _warn_about_mixing(scenario: Scenario | None, runner: Chains, values: Arrays, statistics: Arrays) -> None:
    if "diverging" in statistics and (is_divergent := statistics["diverging"]).any():
        logger.warning(
            f"{is_divergent.sum():,} of {is_divergent.size:,} draws diverged; "
            "the chains may have missed a region of high curvature"
        )
    if not runner.is_independent and (labels := find_unconverged_quantities(scenario, values)):
        logger.warning(
            f"the chains differ on {format_name_list(labels)} (R-hat above {MAX_R_HAT}); ask for more --draws"
        )
    if runner.uses_pymc_steps:  # Its chains share their initial point, so R-hat cannot show that all are stuck.
        free_names = {rv.name for rv in runner.model.free_RVs}
        free_keys = (key for key in values if pymc_name(key) in free_names)
        if keys := [key for key in free_keys if (values[key] == values[key][0, 0]).all(axis=(0, 1)).any()]:
            logger.warning(
                f"PyMC's step methods never changed a value of {format_name_list(keys)}; "
                "unless the evidence determines it, the chains are stuck"
            )


def _check_result_size(scenario: Scenario, total_draws: int, prior: bool, pointwise_group_count: int) -> None:
    fixed = set(scenario.interventions)
    if not prior:
        fixed.update(name for name, evidence in scenario.evidence.items() if isinstance(evidence, PointEvidence))
        fixed.update(name for name, observed in scenario.observations.items() if not np.isnan(observed.values).any())
    value_count = sum(
        math.prod(map(len, coords.values())) for key, coords in get_coords_by_key(scenario).items() if key not in fixed
    )
    if value_count and pointwise_group_count:
        value_count += pointwise_group_count * sum(array.size for array in get_observed_values(scenario).values())
    check_result_size(total_draws, value_count)
