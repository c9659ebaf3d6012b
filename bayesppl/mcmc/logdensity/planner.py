"""The choice of which variables to marginalize and which to start in non-centered form."""

from contextlib import suppress

from bayesppl.mcmc.libraries import pm  # isort: split

from pytensor.tensor import TensorVariable

from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.logdensity.autoregression import find_random_inputs
from bayesppl.mcmc.logdensity.density import MarginalDensity
from bayesppl.mcmc.logdensity.reparameterization import is_location_scale
from bayesppl.mcmc.model.compiled_model import CompiledModel
from bayesppl.mcmc.model.markov_chain import MarkovChainRV
from bayesppl.mcmc.tracing.thresholds import MIN_THRESHOLD_STATES

# If marginalizing all finite variables exceeds the limits, counts with more states become part of the position.
MAX_ALWAYS_MARGINALIZED_STATES = 16


def build_marginal_density(
    compiled_model: CompiledModel, variables: list[TensorVariable], max_cells: int | None, has_data_inputs: bool = False
) -> MarginalDensity:
    """Trace the first configuration that fits the size limits.

    The first marginalizes every finite variable and non-centers every location-scale variable. Later ones, in turn,
    center the variables with finite parents, enumerate change points in full, keep wide counts in the position, and
    then all counts.

    Args:
        compiled_model: The PyMC model and the supports of its finite variables.
        variables: The free variables to include, in topological order.
        max_cells: The limit on the size of one table, or None.
        has_data_inputs: Whether the observed values are inputs of the density, and not constants.

    Raises:
        UnsupportedGraphError: If no configuration can be traced.
    """
    model, supports = compiled_model.model, compiled_model.supports
    finite = {variable: supports[variable] for variable in variables if variable in supports}
    location_scale = {variable for variable in variables if is_location_scale(model, variable)}
    without_finite_parent = {
        variable for variable in location_scale if find_random_inputs(variable.owner.inputs, model).isdisjoint(finite)
    }
    small_or_categorical = {
        variable: support
        for variable, support in finite.items()
        if len(support) <= MAX_ALWAYS_MARGINALIZED_STATES or _is_categorical(variable)
    }
    # The arguments `marginalized`, `noncentered` and `use_thresholds` of MarginalDensity.
    configurations = [(finite, location_scale, True)]
    if len(without_finite_parent) < len(location_scale):
        configurations.append((finite, without_finite_parent, True))
    if any(not variable.ndim and len(support) >= MIN_THRESHOLD_STATES for variable, support in finite.items()):
        configurations.append((finite, without_finite_parent, False))
    if len(small_or_categorical) < len(finite):
        configurations.append((small_or_categorical, without_finite_parent, False))
    categorical = {variable: support for variable, support in finite.items() if _is_categorical(variable)}
    if len(categorical) < len(small_or_categorical):
        configurations.append((categorical, without_finite_parent, False))
    for configuration in configurations[:-1]:
        with suppress(UnsupportedGraphError):
            return MarginalDensity(model, variables, *configuration, max_cells, has_data_inputs)
    return MarginalDensity(model, variables, *configurations[-1], max_cells, has_data_inputs)


def _is_categorical(variable: TensorVariable) -> bool:
    return isinstance(variable.owner.op, pm.Categorical | MarkovChainRV)
