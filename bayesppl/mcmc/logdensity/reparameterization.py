"""Maps from unconstrained values to continuous variables.

A non-centered element equals location + scale * unconstrained value; the module `noncentering` generalizes that.

A concentration `a` near 0 gives the logarithm of a value an exponential tail of scale 1 / a beside a mode of scale 1,
and no step size suits both. A double exponential map, as in tanh-sinh quadrature, compresses that tail to scale 1.
"""

from collections.abc import Collection
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesppl.mcmc.libraries import pm, pt  # isort: split

from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable

from bayesppl.mcmc.logdensity.autoregression import find_random_inputs, whiten_autoregression
from bayesppl.mcmc.logdensity.noncentering import Whitening, whiten_elements
from bayesppl.mcmc.logdensity.scaled_normals import ScaledNormal, whiten_scaled_normal
from bayesppl.mcmc.model.expressions import make_float_constant
from bayesppl.mcmc.model.transforms import ElementwiseInterval

# The families whose last two parameters are a location and a scale.
LOCATION_SCALE_FAMILIES = (pm.Normal, pm.LogNormal, pm.StudentT, pm.Cauchy, pm.Laplace, pm.Logistic)
# A smaller concentration may put appreciable mass within rounding error of a bound.
MIN_REGULAR_CONCENTRATION = 0.5
# The double exponential map is close to the identity within this distance of 0.
TAIL_OFFSET = 3.0


class Reparameterization(NamedTuple):
    """A continuous variable as a function of an unconstrained tensor and of the variable's parents.

    Attributes:
        unconstrained: The placeholder for the unconstrained values.
        shape: Its shape.
        value: The value of the variable.
        log_jacobian: The log Jacobian determinant of the map.
        reference: For a density that is inaccurate at `value`: a point at which to evaluate it instead, and the log
            of the density at `value` relative to that point.
        is_bimodal: Which unconstrained values may have a mode on each side of 0.
        whitening: The map of a partially non-centered variable.
    """

    unconstrained: TensorVariable
    shape: tuple[int, ...]
    value: TensorVariable
    log_jacobian: TensorVariable
    reference: tuple[TensorVariable, TensorVariable] | None = None
    is_bimodal: NDArray[np.bool_] | bool = False
    whitening: Whitening | None = None


def is_location_scale(model: pm.Model, variable: TensorVariable) -> bool:
    """Return whether `variable` has a location-scale family and that family's default transform."""
    op = variable.owner.op
    default_transform = pm.distributions.transforms.log if isinstance(op, pm.LogNormal) else None
    return isinstance(op, LOCATION_SCALE_FAMILIES) and model.rvs_to_transforms[variable] is default_transform


def build_reparameterization(
    model: pm.Model, variable: TensorVariable, is_noncentered: bool, predecessors: Collection[TensorVariable]
) -> Reparameterization:
    """Compose a location-scale map, if one applies, with PyMC's transform of `variable`.

    Args:
        model: The PyMC model.
        variable: A continuous free variable.
        is_noncentered: Whether to non-center this location-scale variable: partially, if it has a latent parent.
        predecessors: The continuous variables that have values before this one.
    """
    transform, shape, inputs = model.rvs_to_transforms[variable], variable.type.shape, variable.owner.inputs
    op = variable.owner.op
    if isinstance(op, pm.Dirichlet):
        if isinstance(inputs[-1], pt.TensorConstant) and _may_concentrate_at_bound(inputs[-1]) and shape[-1] > 1:
            return _build_stick_breaking(np.broadcast_to(inputs[-1].data, shape))
        shape = (*shape[:-1], shape[-1] - 1)
    value = unconstrained = pt.tensor(dtype="float64", shape=shape)
    log_jacobian = pt.zeros((), dtype="float64")
    if not is_noncentered:
        whitening = whiten_autoregression(model, variable, unconstrained, predecessors)
    elif not find_random_inputs(inputs, model).isdisjoint(model.free_RVs):
        whitening, _ = whiten_elements(unconstrained, *inputs[-2:])
    else:
        whitening, (location, scale) = None, inputs[-2:]
        value, log_jacobian = location + scale * unconstrained, pt.broadcast_to(pt.log(scale), shape)
    if whitening is not None:
        return _compose_whitening(whitening, unconstrained, transform)
    has_lower_tail = isinstance(op, pm.Beta | pm.Gamma | pm.Weibull) and _may_concentrate_at_bound(inputs[-2])
    has_upper_tail = (isinstance(op, pm.Beta) and _may_concentrate_at_bound(inputs[-1])) or (
        isinstance(op, pm.InverseGamma) and _may_concentrate_at_bound(inputs[-2])
    )
    reference = None
    if has_lower_tail or has_upper_tail:
        value, log_jacobian = _stretch_tails(unconstrained, has_lower_tail, has_upper_tail)
        if isinstance(op, pm.Beta):
            reference = make_float_constant(np.full(shape, 0.5)), _build_beta_log_ratio(variable, transform, value)
    if transform is not None:
        log_jacobian = log_jacobian + transform.log_jac_det(value, *inputs)
        value = transform.backward(value, *inputs)
    return Reparameterization(unconstrained, shape, value, log_jacobian, reference, has_lower_tail and has_upper_tail)


def reparameterize_scaled_normal(variable: TensorVariable, match: ScaledNormal) -> Reparameterization:
    """Whiten a variable that the model non-centers by hand."""
    unconstrained = pt.tensor(dtype="float64", shape=variable.type.shape)
    whitening, value, change = whiten_scaled_normal(variable, match, unconstrained)
    reference = value, pt.zeros(())
    return Reparameterization(
        unconstrained, variable.type.shape, value + change, whitening.log_jacobian, reference, whitening=whitening
    )


def _compose_whitening(
    whitening: Whitening, unconstrained: TensorVariable, transform: Transform | None
) -> Reparameterization:
    """Evaluate the prior at the unperturbed value. `transform` is the logarithm or None."""
    value, reference = whitening.latent + whitening.inputs.perturbation, whitening.latent
    log_jacobian = whitening.log_jacobian
    if transform is not None:
        value, reference, log_jacobian = pt.exp(value), pt.exp(reference), log_jacobian + reference
    return Reparameterization(
        unconstrained, unconstrained.type.shape, value, log_jacobian, (reference, pt.zeros(())), whitening=whitening
    )


def _stretch_tails(
    unconstrained: TensorVariable, has_lower_tail: NDArray[np.bool_] | bool, has_upper_tail: NDArray[np.bool_] | bool
) -> tuple[TensorVariable, TensorVariable]:
    """Return an increasing function that grows exponentially in the given tails, and the log of its derivative."""
    lower = make_float_constant(has_lower_tail) * pt.exp(-unconstrained - TAIL_OFFSET)
    upper = make_float_constant(has_upper_tail) * pt.exp(unconstrained - TAIL_OFFSET)
    return unconstrained - lower + upper, pt.log1p(lower + upper)


def _build_stick_breaking(concentration: NDArray[np.float64]) -> Reparameterization:
    """Map stretched logits to a sparse Dirichlet, in log space. Its stick fractions are independent Betas."""
    remainders = np.cumsum(concentration[..., :0:-1], axis=-1)[..., ::-1]
    has_lower_tail, has_upper_tail = (
        array < MIN_REGULAR_CONCENTRATION for array in (concentration[..., :-1], remainders)
    )
    unconstrained = pt.tensor(dtype="float64", shape=remainders.shape)
    logits, log_derivatives = _stretch_tails(unconstrained, has_lower_tail, has_upper_tail)
    log_fractions, log_complements = -pt.softplus(-logits), -pt.softplus(logits)
    log_lengths = list(accumulate(log_complements[..., k : k + 1] for k in range(remainders.shape[-1])))
    padding = make_float_constant(np.zeros((*remainders.shape[:-1], 1)))
    log_values = pt.concatenate([log_fractions, padding], axis=-1) + pt.concatenate([padding, *log_lengths], axis=-1)
    log_jacobian = log_derivatives + log_values[..., :-1] + log_complements
    return Reparameterization(
        unconstrained, remainders.shape, pt.exp(log_values), log_jacobian, is_bimodal=has_lower_tail & has_upper_tail
    )


def _may_concentrate_at_bound(concentration: TensorVariable) -> bool:
    """Return whether `concentration` may be less than MIN_REGULAR_CONCENTRATION."""
    while concentration.owner and isinstance(concentration.owner.op, pt.elemwise.DimShuffle):
        concentration = concentration.owner.inputs[0]
    is_constant = isinstance(concentration, pt.TensorConstant)
    return not (is_constant and np.all(concentration.data >= MIN_REGULAR_CONCENTRATION))


def _build_beta_log_ratio(variable: TensorVariable, transform: Transform, logit: TensorVariable) -> TensorVariable:
    """Return logp(value) - logp(1/2) as a function of `logit`, which stays accurate where the value rounds to 1."""
    lower, upper = (transform.low, transform.high) if isinstance(transform, ElementwiseInterval) else (0.0, 1.0)
    width, log_ratio = make_float_constant(upper - lower), 0.0
    for concentration, margin, signed_logit in zip(
        variable.owner.inputs[-2:], (lower, 1 - upper), (logit, -logit), strict=True
    ):
        # The log distance from the value to 0, or to 1. `margin` is the distance from the interval's bound.
        has_no_margin = np.asarray(margin == 0)
        safe_margin = make_float_constant(np.where(has_no_margin, 1.0, margin))
        with_margin = pt.log(safe_margin + width * pt.sigmoid(signed_logit))
        log_distance = pt.switch(has_no_margin, pt.log(width) - pt.softplus(-signed_logit), with_margin)
        log_ratio += (concentration - 1) * (log_distance + np.log(2))
    return log_ratio
