"""Multivariate variables as PyMC variables. A variable's value is flat: its vectors, one after another."""

import numpy as np

from bayesppl.mcmc.libraries import pm, pt
from bayesppl.mcmc.model.compiled_model import CompiledModel, VariableSource
from bayesppl.mcmc.model.cpds import get_value_dtype
from bayesppl.mcmc.model.distributions import DistributionFactory
from bayesppl.mcmc.model.expressions import ExpressionCompiler, make_float_constant
from bayesppl.mcmc.names import make_auxiliary_name, pymc_name
from bayesppl.spec.ir.expressions import Constant
from bayesppl.spec.ir.multivariate import MULTIVARIATE_FAMILIES
from bayesppl.spec.ir.variables import MultivariateCPD, Variable

# The flat indices of some elements, and their values with the same axes.
type _Part = tuple[np.ndarray, pt.TensorVariable]


def add_multivariate_variable(
    compiled: CompiledModel,
    variable: Variable,
    compiler: ExpressionCompiler,
    observed: np.ndarray,
    is_latent: bool,
    undefined_flag: pt.TensorVariable | None,
) -> None:
    """Add one PyMC variable each for the observed, the unobserved and the partly observed vectors.

    Args:
        compiled: The model under construction.
        variable: A variable with a MultivariateCPD.
        compiler: The context of all its vectors.
        observed: The value of each element, with NaN for an unobserved one.
        is_latent: Whether another variable depends on it, so that its unobserved vectors need MCMC updates.
        undefined_flag: The vectors that get placeholder parameters, or None if the variable needs no guard. With a
            flag, the caller gives the variable its name in the model.
    """
    name, vectors = variable.name, observed.reshape(-1, *variable.event_shape)
    elements, missing_counts = np.arange(variable.size).reshape(vectors.shape), np.isnan(vectors).sum(axis=1)
    is_observed, is_missing = missing_counts == 0, missing_counts == vectors.shape[1]
    parts: list[_Part] = []
    for kind, mask in (("observed", is_observed), ("unobserved", is_missing), ("partial", ~is_observed & ~is_missing)):
        if not mask.any():
            continue
        rows = np.flatnonzero(mask) if variable.plates else 0
        factory = build_multivariate_factory(
            variable, compiler.select_elements(np.asarray(rows)) if variable.plates else compiler
        )
        indices, values, part_name = elements[rows], vectors[rows], make_auxiliary_name(name, kind)
        is_chain = kind == "unobserved" and variable.is_integer and is_latent
        if kind == "unobserved" and undefined_flag is not None:
            flag = undefined_flag[rows] if variable.plates else undefined_flag
            factory, part_name = _substitute_placeholders(variable, factory, flag), make_auxiliary_name(name, "guarded")
        is_unsplit = mask.all() and kind != "partial" and not is_chain and undefined_flag is None
        if is_unsplit and (compiled.is_exported or not variable.plates):
            _add_unsplit_variable(compiled, variable, compiler, factory, observed if kind == "observed" else None)
        elif kind == "observed":
            values = values.astype(get_value_dtype(variable))
            factory.create_variable(pymc_name(name) if mask.all() else part_name, observed=values)
            parts.append((indices, pt.constant(values)))
        elif kind == "partial":
            is_free = np.isnan(values)
            free = pm.Flat(part_name, shape=int(is_free.sum()))
            compiled.sources[free] = VariableSource(name, indices[is_free])
            joined = _join_parts([(indices[is_free], free), (indices[~is_free], make_float_constant(values[~is_free]))])
            pm.Potential(make_auxiliary_name(name, "law"), factory.build_log_density(joined.reshape(indices.shape)))
            parts.append((indices, joined))
        elif is_chain:
            parts += _add_binomial_chain(compiled, variable, factory, indices)
        else:
            rv = factory.create_variable(part_name, shape=indices.shape)
            compiled.sources[rv] = VariableSource(name, indices)
            parts.append((indices, rv))
    if is_observed.all():
        compiled.values[name] = pt.constant(observed.astype(get_value_dtype(variable)))
        return
    compiled.sampled_keys.append(name)
    if undefined_flag is not None:
        compiled.values[name] = _join_parts(parts)
    elif parts:
        compiled.values[name] = compiled.add_deterministic(compiler.scenario, variable, _join_parts(parts))


def _substitute_placeholders(
    variable: Variable, factory: DistributionFactory, flag: pt.TensorVariable
) -> DistributionFactory:
    """Return `factory` with valid parameters for the vectors in `flag`, which has axes (vector,) or none."""
    assert isinstance(variable.cpd, MultivariateCPD)
    size, declarations = variable.shape[-1], MULTIVARIATE_FAMILIES[variable.cpd.family].parameters
    arguments = {}
    for name, argument in factory.kwargs.items():
        tensor, rank = pt.as_tensor(argument), declarations[name].rank
        if isinstance(tensor, pt.TensorConstant):
            arguments[name] = tensor
        elif not rank:  # A valid count is kept, since PyMC's step methods cannot change it together with the vector.
            arguments[name] = pt.maximum(tensor, 0)
        else:
            placeholder = make_float_constant(
                np.eye(size) if rank == 2 else np.full(size, 1 / size if name == "p" else 1)
            )
            tensor = pt.clip(tensor, 0, 1) if name == "p" else tensor
            arguments[name] = pt.switch(pt.shape_padright(flag, rank), placeholder, tensor)
    return DistributionFactory(factory.distribution_class, (), arguments)


def _add_unsplit_variable(
    compiled: CompiledModel,
    variable: Variable,
    compiler: ExpressionCompiler,
    factory: DistributionFactory,
    observed: np.ndarray | None,
) -> None:
    """Add one PyMC variable with all the axes of `variable`. `observed` holds every element, or is None."""
    assert isinstance(variable.cpd, MultivariateCPD)
    if len(variable.plates) > 1:
        ranks = {key: item.rank for key, item in MULTIVARIATE_FAMILIES[variable.cpd.family].parameters.items()}
        factory = factory.reshape_batch(variable.shape[:-1], ranks)
    values = None if observed is None else observed.reshape(variable.shape).astype(get_value_dtype(variable))
    dims = compiled.register_plates(compiler.scenario, variable)
    rv = factory.create_variable(pymc_name(variable.name), shape=variable.shape, dims=dims, observed=values)
    if observed is None:
        compiled.values[variable.name] = rv.reshape((variable.size,)) if variable.plates else rv
        compiled.sources[rv] = VariableSource(variable.name)


def _join_parts(parts: list[_Part]) -> pt.TensorVariable:
    """Return the values of `parts` as a vector, in the order of their indices."""
    tensors = [tensor.reshape((indices.size,)) for indices, tensor in parts]
    order = np.argsort(np.concatenate([indices.ravel() for indices, _ in parts]))
    return tensors[0] if len(parts) == 1 else pt.concatenate(tensors)[order]


def build_multivariate_factory(variable: Variable, compiler: ExpressionCompiler) -> DistributionFactory:
    """Return the distribution of the compiler's vectors. A parameter has a leading axis only if it varies by vector."""
    assert isinstance(variable.cpd, MultivariateCPD)
    declarations, arguments = MULTIVARIATE_FAMILIES[variable.cpd.family].parameters, {}
    for name, entries in variable.cpd.parameters.items():
        shape = variable.event_shape * declarations[name].rank
        numbers = [float(entry.value) for entry in entries if isinstance(entry, Constant)]
        if len(numbers) == len(entries):
            tensor = make_float_constant(np.reshape(numbers, shape))
        else:
            tensor = compiler.stack_results([compiler.compile_expression(entry) for entry in entries])
            tensor = tensor.reshape((*compiler.shape, *shape) if tensor.ndim > 1 else shape)
        arguments[name] = tensor.astype("int64") if declarations[name].constraint.is_integer else tensor
    return DistributionFactory(getattr(pm, variable.cpd.family), (), arguments)


def _add_binomial_chain(
    compiled: CompiledModel, variable: Variable, factory: DistributionFactory, indices: np.ndarray
) -> list[_Part]:
    """Add Multinomial vectors as Binomial conditionals, since single-site updates cannot move counts of fixed sum."""
    remainder, probabilities = pt.as_tensor(factory.kwargs["n"]), pt.as_tensor(factory.kwargs["p"])
    is_valid = pt.isclose(probabilities.sum(axis=-1), 1) & (probabilities[..., -1] >= 0)
    parts: list[_Part] = []
    for component in range(indices.shape[-1] - 1):
        probability, elements = probabilities[..., component], indices[..., component]
        fraction = pt.switch(pt.eq(probability, 0), 0.0, probability / probabilities[..., component:].sum(axis=-1))
        name = make_auxiliary_name(variable.name, f"component{component}")
        count = pm.Binomial(name, n=remainder, p=pt.switch(is_valid, fraction, 2.0), shape=elements.shape)
        compiled.sources[count] = VariableSource(variable.name, elements)
        if variable.support:
            compiled.supports[count] = variable.support
        parts.append((elements, count))
        remainder = remainder - count
    return [*parts, (indices[..., -1], remainder)]
