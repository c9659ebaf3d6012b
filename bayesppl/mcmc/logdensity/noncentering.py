"""Partial non-centering: the whitening of a normal prior together with pseudo-observations of each element.

A pseudo-observation is a normal approximation of an element's likelihood. Without one, the element equals location +
scale * z, which suits weak data. With a precise one it is nearly independent of the scale, which suits strong data. So
neither end of the scale's range has a funnel. The pseudo-observations affect only the efficiency, since any values give
a bijection. See Kleppe (2019), "Dynamically rescaled Hamiltonian Monte Carlo for Bayesian hierarchical models".
"""

from typing import NamedTuple

import numpy as np

from bayesppl.mcmc.libraries import pt  # isort: split

from pytensor.tensor import TensorVariable


class PseudoObservations(NamedTuple):
    """The inputs of the program that belong to one variable. Each has the variable's shape.

    Attributes:
        root_precision: The reciprocal of each pseudo-observation's standard deviation.
        mean: The pseudo-observed values.
        perturbation: Added to the value that the likelihood reads, but not the prior. It is zero while sampling, and
            the derivative with respect to it is the gradient of the log likelihood alone.
    """

    root_precision: TensorVariable
    mean: TensorVariable
    perturbation: TensorVariable


class SequencePrior(NamedTuple):
    """`log_density` with `substitutions` is the log prior of `source`, which is a random variable or a Potential."""

    source: TensorVariable
    log_density: TensorVariable
    substitutions: dict[TensorVariable, TensorVariable]


class Whitening(NamedTuple):
    """An affine map from unconstrained values to `latent`, given the parents.

    Attributes:
        inputs: The pseudo-observations.
        latent: The variable's value before PyMC's transform is inverted.
        log_jacobian: The log Jacobian determinant, in any number of terms.
        inverse: The unconstrained values as a function of `latent`.
        data_weight: For independent elements, the pseudo-observation's share of the precision. None for a sequence.
        prior: For a sequence, how to evaluate its prior accurately.
    """

    inputs: PseudoObservations
    latent: TensorVariable
    log_jacobian: TensorVariable
    inverse: TensorVariable
    data_weight: TensorVariable | None = None
    prior: SequencePrior | None = None


def create_pseudo_observations(shape: tuple[int, ...]) -> PseudoObservations:
    return PseudoObservations(*(pt.tensor(dtype="float64", shape=shape) for _ in PseudoObservations._fields))


def whiten_elements(
    unconstrained: TensorVariable, location: TensorVariable, scale: TensorVariable
) -> tuple[Whitening, TensorVariable]:
    """Whiten elements that are independent given `location` and `scale`. Also return their z-scores."""
    inputs = create_pseudo_observations(unconstrained.type.shape)
    ratio = inputs.root_precision * scale
    shrinkage = np.float64(1) / pt.sqrt(1 + ratio * ratio)
    shift = shrinkage * ratio * (inputs.root_precision * (inputs.mean - location))
    # In this form, the tape cancels the location and the scale in the prior's density.
    z_scores = shrinkage * (unconstrained + shift)
    latent = location + scale * z_scores
    inverse = (latent - location) / scale / shrinkage - shift
    return Whitening(inputs, latent, pt.log(scale) + pt.log(shrinkage), inverse, 1 - shrinkage**2), z_scores
