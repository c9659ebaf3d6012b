"""The ArviZ DataTree of the draws of a hand-written model, with that model's dimensions and coordinates."""

import math

import numpy as np
import xarray

from bayesppl.errors import BayespplError
from bayesppl.mcmc.chains import Chains
from bayesppl.mcmc.dataset import Arrays, check_result_size, widen_integers
from bayesppl.mcmc.libraries import pm, suppress_library_warnings


def check_model_result_size(model: pm.Model, total_draws: int) -> None:
    """Raise BayespplError if `model` has nothing to sample, or its draws would be too large."""
    if not model.free_RVs:
        raise BayespplError("model: has no unobserved random variable, so there is nothing to sample")
    check_result_size(total_draws, sum(math.prod(size or 1 for size in rv.type.shape) for rv in model.unobserved_RVs))


def build_model_tree(
    runner: Chains,
    values: Arrays,
    statistics: Arrays,
    log_likelihood: bool,
    posterior_predictive: bool,
    seed: int | None,
) -> xarray.DataTree:
    """Return the groups that `pm.sample` returns, and the requested pointwise groups, which PyMC computes."""
    from arviz_base import from_dict
    from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations

    model = runner.model
    if (log_likelihood or posterior_predictive) and not model.observed_RVs:
        raise BayespplError("model: has no observed variable, so omit log_likelihood and posterior_predictive")
    statistics = {"diverging": np.zeros(next(iter(values.values())).shape[:2], dtype=bool), **statistics}
    with suppress_library_warnings():
        groups = {
            "posterior": {name: x if x.dtype == bool else widen_integers(x) for name, x in values.items()},
            "sample_stats": statistics,
            "observed_data": find_observations(model),
            "constant_data": find_constants(model),
        }
        coords, dims = coords_and_dims_for_inferencedata(model)
        tree = from_dict({name: group for name, group in groups.items() if group}, coords=coords, dims=dims)
        tree["posterior"].attrs.update(
            inference_library="pymc", sampler=runner.description, divergences=int(statistics["diverging"].sum())
        )
        if log_likelihood:
            pm.compute_log_likelihood(tree, model=model, progressbar=False)
        if posterior_predictive:
            pm.sample_posterior_predictive(tree, model, random_seed=seed, progressbar=False, extend_inferencedata=True)
    return tree
