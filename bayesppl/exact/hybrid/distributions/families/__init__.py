"""The parametric families, one class each, grouped into modules by support."""

import numpy as np

from bayesppl.exact.hybrid.distributions.base import BatchDistribution
from bayesppl.exact.hybrid.distributions.families import bounded, discrete, positive, real  # noqa: F401
from bayesppl.exact.hybrid.distributions.families.compound import Truncated, get_truncated_class
from bayesppl.exact.hybrid.distributions.families.singular import DiracDelta
from bayesppl.exact.hybrid.distributions.parametric import FAMILY_CLASSES, Parameters, ParametricFamily


def get_family(name: str) -> type[ParametricFamily | Truncated | DiracDelta]:
    """Return the class of the family that `FAMILIES` calls `name`."""
    template_name, _, argument = name.removesuffix("]").partition("[")
    if template_name == "Truncated":
        return get_truncated_class(argument)
    return DiracDelta if name == DiracDelta.__name__ else FAMILY_CLASSES[template_name]


def build_distribution(family: str, parameters: Parameters) -> BatchDistribution:
    """Build a batch of distributions.

    Args:
        family: The family's name in a spec, which is also PyMC's.
        parameters: Arrays that broadcast together, by the keywords of one declared parameterization.

    Returns:
        The distributions. Those with invalid parameters have density zero.
    """
    return get_family(family).from_parameters(parameters)


def build_dirichlet_marginal(concentration: np.ndarray, remainder: np.ndarray) -> ParametricFamily:
    """Return the distribution of one cell of a Dirichlet row, whose other concentrations sum to `remainder`."""
    return bounded.Beta.from_hyperparameters(concentration, remainder)
