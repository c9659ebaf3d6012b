"""Adaptation of a hand-written `pm.Model` to the samplers."""

from collections.abc import Mapping

from bayesppl.errors import BayespplError
from bayesppl.mcmc.libraries import pm, suppress_library_warnings
from bayesppl.mcmc.model.compiled_model import CompiledModel


def freeze_model(model: pm.Model) -> pm.Model:
    """Return a copy of the top-level model, with constant data and dimension lengths, and so static shapes."""
    from pymc.model.transform.optimization import freeze_dims_and_data

    if not model.basic_RVs:
        raise BayespplError("model: has no random variables; define them within `with model:`")
    with suppress_library_warnings():
        return freeze_dims_and_data(model.root)


def wrap_model(model: pm.Model, pymc_names: Mapping[str, str] | None = None) -> CompiledModel:
    """Describe `model` to the samplers.

    Args:
        model: The user's model. It must be frozen if `pymc_names` is given.
        pymc_names: The variables to record, by key. By default, every free and deterministic one by its name.
    """
    from bayesppl.mcmc.gibbs.extraction.factor_graph import find_finite_supports

    if pymc_names is None:
        model = freeze_model(model)
        pymc_names = {variable.name: variable.name for variable in (*model.free_RVs, *model.deterministics)}
    values = {key: model[name] for key, name in pymc_names.items()}
    with suppress_library_warnings():
        supports = find_finite_supports(model) if model.discrete_value_vars else {}
    return CompiledModel(model=model, values=values, sampled_keys=list(values), supports=supports, is_hand_written=True)


def has_traceable_transforms(model: pm.Model) -> bool:
    """Return whether each free variable has a static shape, and a transform that NUTS can reparameterize."""
    transforms = pm.distributions.transforms
    required_transforms = {pm.Dirichlet: transforms.simplex, pm.Beta: transforms.logodds}
    for variable in model.free_RVs:
        transform, value = model.rvs_to_transforms[variable], model.rvs_to_values[variable]
        required = [item for family, item in required_transforms.items() if isinstance(variable.owner.op, family)]
        if None in variable.type.shape or (required and type(transform) is not type(required[0])):
            return False
        keeps_shape = isinstance(transform, transforms.Ordered) or getattr(transform, "ndim_supp", 0) == 0
        if not (required or keeps_shape or value.type.shape == variable.type.shape):
            return False
    return True
