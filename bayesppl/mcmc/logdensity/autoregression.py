"""Detection and partial non-centering of first-order normal autoregressions, such as random walks.

Given the pseudo-observations, the sequence is a Gaussian Markov chain. Cyclic reduction whitens it in linear time and
logarithmic depth: each level integrates out every second element, without subtracting variances.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesppl.mcmc.libraries import pm, pt  # isort: split

from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor import TensorVariable

from bayesppl.mcmc.graph import dispatch
from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.graph.logp import build_symbolic_logp
from bayesppl.mcmc.logdensity.noncentering import SequencePrior, Whitening, create_pseudo_observations
from bayesppl.mcmc.tracing.batch import DrawBatch

MIN_SEQUENCE_LENGTH = 8
# The value of the other variables while the structure is probed. It is a valid scale, probability and correlation.
PROBE_VALUE = 0.37
# Each probe with random NaN elements reveals a dependence on a third element with probability 1/8.
NAN_PROBE_COUNT = 160


class _MarkovChain(NamedTuple):
    """x[t] is Normal(offset + slope * x[t - 1], variance), times exp(shift * x[t] - precision * x[t]^2 / 2)."""

    offset: TensorVariable
    slope: TensorVariable
    variance: TensorVariable
    precision: TensorVariable
    shift: TensorVariable


class _Level(NamedTuple):
    """One step of cyclic reduction on `length` elements.

    Given its left neighbor, an even element's innovation has the mean `drift - damping * left`. Its deviation from that
    is Normal(gain * innovation of the right neighbor in the reduced chain, std). `retention` is 1 - gain * odd.slope.
    """

    length: int
    even: _MarkovChain
    odd: _MarkovChain
    drift: TensorVariable
    damping: TensorVariable
    gain: TensorVariable
    retention: TensorVariable
    std: TensorVariable

    def get_neighbors(self, odd_values: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
        """Return the entries of `odd_values` to the left and right of each even element, with zeros at the ends."""
        padded, count = pt.concatenate([np.zeros(1), odd_values, np.zeros(1)]), (self.length + 1) // 2
        return padded[:count], padded[1 : count + 1]

    def interleave_values(self, even_values: TensorVariable, odd_values: TensorVariable) -> TensorVariable:
        indices = np.arange(self.length)
        return pt.concatenate([even_values, odd_values])[indices // 2 + indices % 2 * ((self.length + 1) // 2)]


def whiten_autoregression(
    model: pm.Model, variable: TensorVariable, unconstrained: TensorVariable, predecessors: Collection[TensorVariable]
) -> Whitening | None:
    """Whiten `variable` if its prior is a normal autoregression whose parameters depend only on `predecessors`."""
    shape, op = variable.type.shape, variable.owner.op
    if len(shape) != 1 or shape[0] < MIN_SEQUENCE_LENGTH or model.rvs_to_transforms[variable] is not None:
        return None
    if isinstance(op, pm.Flat):
        candidates = [(variable, potential, potential) for potential in model.potentials]
    elif isinstance(op, pm.distributions.timeseries.RandomWalkRV):
        value = variable.type()
        candidates = [(value, build_symbolic_logp(variable, value), variable)]
    else:
        return None
    for value, log_prior, source in candidates:
        ancestors = list(_walk_to_random_variables(log_prior, model))
        parents = {ancestor for ancestor in ancestors if ancestor in model.free_RVs} - {value}
        z_scores = [
            base
            for ancestor in ancestors
            if (base := _match_square(ancestor)) is not None and value in _walk_to_random_variables(base, model)
        ]
        if not (z_scores and parents.issubset(predecessors) and all(_is_affine(z, value, model) for z in z_scores)):
            continue
        innovations = pt.concatenate([z_score.ravel() for z_score in z_scores])
        try:
            batch = _create_probes(model, value, parents)
            order, shapes = _find_order(batch[innovations], batch[value]), [batch[z].shape[1:] for z in z_scores]
        except UnsupportedGraphError:
            continue
        if order is not None:
            whitening, accurate_innovations = whiten_sequence(innovations[order], value, unconstrained)
            substitutions, start = {value: whitening.latent}, 0
            for z_score, shape in zip(z_scores, shapes, strict=True):
                steps = np.argsort(order)[start : (start := start + math.prod(shape))]
                substitutions[z_score] = accurate_innovations[steps.reshape(shape)]
            return whitening._replace(prior=SequencePrior(source, log_prior, substitutions))
    return None


def _walk_to_random_variables(output: TensorVariable, model: pm.Model) -> Iterator[TensorVariable]:
    return walk([output], lambda x: x.owner.inputs if x.owner and x not in model.rvs_to_values else None)


def find_random_inputs(tensors: Iterable[TensorVariable], model: pm.Model) -> set[TensorVariable]:
    """Return the random variables that `tensors` are, or depend on directly."""
    return {x for tensor in tensors for x in _walk_to_random_variables(tensor, model) if x in model.rvs_to_values}


def _match_square(tensor: TensorVariable) -> TensorVariable | None:
    """Return the base if `tensor` is a square."""
    op_name = dispatch.get_scalar_op_name(tensor.owner.op) if tensor.owner else ""
    if op_name == "Pow":
        exponent = pt.get_underlying_scalar_constant_value(tensor.owner.inputs[1], raise_not_constant=False)
        return tensor.owner.inputs[0] if isinstance(exponent, np.ndarray | np.generic) and exponent == 2 else None
    return tensor.owner.inputs[0] if op_name == "Sqr" else None


def _is_affine(output: TensorVariable, value: TensorVariable, model: pm.Model) -> bool:
    """Return whether the graph of `output` is affine in `value`, and selects its elements by constants alone."""
    dependents, random = {value}, set(model.free_RVs)
    for node in toposort([output], [value, *model.basic_RVs]):
        function = dispatch.build_node_function(node.op, node)
        if isinstance(function, dispatch.ShapeFunction):
            continue
        random.update(() if random.isdisjoint(node.inputs) else node.outputs)
        if not (operands := [index for index, operand in enumerate(node.inputs) if operand in dependents]):
            continue
        dependents.update(node.outputs)
        match function, dispatch.get_scalar_op_name(node.op):
            case (dispatch.JoinFunction() | dispatch.StackFunction(), _) | (_, "Add" | "Sub" | "Neg" | "Identity"):
                is_affine = True
            case dispatch.ElementwiseFunction(), "Mul":
                is_affine = len(operands) == 1
            case _, "TrueDiv":
                is_affine = operands == [0]
            case _, "Switch":
                is_affine = 0 not in operands and node.inputs[0] not in random
            case dispatch.LayoutFunction() | dispatch.IdentityFunction() | dispatch.IndexFunction(), _:
                is_affine = operands == [0] and random.isdisjoint(node.inputs[1:])
            case _:
                is_affine = isinstance(node.op, pt.basic.Split) and operands == [0]
        if not is_affine:
            return False
    return True


def _create_probes(model: pm.Model, value: TensorVariable, parents: set[TensorVariable]) -> DrawBatch:
    """Return draws in which `value` is 0; 1 at even and at odd indices; those indices; and then NaN at random."""
    steps = np.arange(value.type.shape[0])
    masks = np.array([steps % 2 == 0, steps % 2 == 1], dtype=float)
    nan_probes = np.where(np.random.default_rng(0).random((NAN_PROBE_COUNT, len(steps))) < 0.5, np.nan, 0)
    probes = np.array([np.zeros(len(steps)), *masks, *(masks * steps), *nan_probes])
    values = {parent: np.broadcast_to(PROBE_VALUE, (len(probes), *parent.type.shape)) for parent in parents}
    return DrawBatch(model, values | {value: probes}, len(probes))


def _find_order(innovations: NDArray, probes: NDArray) -> NDArray[np.intp] | None:
    """Return, for each t, the index of the innovation that depends on x[t] and at most x[t - 1], or None.

    The arguments have axes (probe, element).
    """
    differences = innovations[1:5] - innovations[0]
    slopes = differences[:2]  # Axes (parity, innovation).
    indices = np.where(slopes != 0, np.round(differences[2:] / np.where(slopes != 0, slopes, 1)), -1).max(axis=0)
    order = np.argsort(indices)
    if not np.array_equal(indices[order], np.arange(probes.shape[1])):
        return None
    may_be_nan = np.isnan(probes)
    may_be_nan[:, 1:] |= np.isnan(probes[:, :-1])
    return None if (np.isnan(innovations[:, order]) & ~may_be_nan).any() else order


def whiten_sequence(
    innovations: TensorVariable, value: TensorVariable, unconstrained: TensorVariable
) -> tuple[Whitening, TensorVariable]:
    """Also return `innovations` without differences of the values, which are rounding errors if the scale is small."""
    (length,) = value.type.shape
    is_odd, inputs = np.arange(length) % 2 == 1, create_pseudo_observations((length,))
    intercept, even, odd = (
        graph_replace(innovations, {value: pt.constant(mask.astype(float))})
        for mask in (np.zeros(length), ~is_odd, is_odd)
    )
    scale = np.float64(1) / (pt.switch(is_odd, odd, even) - intercept)
    slope, precision = (intercept - pt.switch(is_odd, even, odd)) * scale, inputs.root_precision**2
    chain = _MarkovChain(-intercept * scale, slope, scale * scale, precision, precision * inputs.mean)
    levels = []
    while length:
        level, chain = _eliminate_even_elements(chain, length)
        levels.append(level)
        length //= 2

    def select_elements(tensor: TensorVariable, depth: int, parity: int) -> TensorVariable:
        return tensor[2**depth * (1 + parity) - 1 :: 2 ** (depth + 1)]

    latent = residuals = inverse = pt.constant(np.zeros(0))
    for depth, level in reversed(list(enumerate(levels))):
        left, right_residuals = level.get_neighbors(latent)[0], level.get_neighbors(residuals)[1]
        noise = level.std * select_elements(unconstrained, depth, 0)
        even_residuals = level.drift - level.damping * left + level.gain * right_residuals + noise
        latent = level.interleave_values(level.even.offset + level.even.slope * left + even_residuals, latent)
        residuals = level.interleave_values(even_residuals, level.retention * right_residuals - level.odd.slope * noise)
    for depth, level in reversed(list(enumerate(levels))):
        left, right = level.get_neighbors(select_elements(latent, depth, 1))
        mean = level.even.offset + level.drift + (level.even.slope - level.damping) * left
        mean += level.gain * (right - level.odd.offset - level.odd.slope * mean)
        inverse = level.interleave_values((select_elements(latent, depth, 0) - mean) / level.std, inverse)
    log_jacobian = pt.log(pt.concatenate([level.std for level in levels]))
    return Whitening(inputs, latent, log_jacobian, inverse), residuals / scale


def _eliminate_even_elements(chain: _MarkovChain, length: int) -> tuple[_Level, _MarkovChain]:
    """Return the even elements' distribution given the odd ones, and the marginal chain of the odd ones."""
    count = (length + 1) // 2
    even, odd = (_MarkovChain(*(field[parity:length:2] for field in chain)) for parity in (0, 1))
    if length % 2:  # An independent dummy follows the last element.
        odd = _MarkovChain(
            *(pt.concatenate([field, np.full(1, x)]) for field, x in zip(odd, np.eye(5)[2], strict=True))
        )
    shrinkage = np.float64(1) / (1 + even.precision * even.variance)
    offset = (even.offset + even.variance * even.shift) * shrinkage
    slope, variance = even.slope * shrinkage, even.variance * shrinkage
    covariance = odd.slope * variance
    odd_variance = odd.variance + odd.slope * covariance
    gain, retention = covariance / odd_variance, odd.variance / odd_variance
    pull = even.shift - even.precision * even.offset
    drift, damping = variance * pull, variance * even.precision * even.slope
    level = _Level(length, even, odd, drift, damping, gain, retention, pt.sqrt(variance * retention))

    def shift_left(tensor: TensorVariable) -> TensorVariable:
        return pt.concatenate([tensor[1:count], np.zeros(1)])

    return level, _MarkovChain(
        odd.offset + odd.slope * offset,
        odd.slope * slope,
        odd_variance,
        odd.precision + shift_left(slope * even.slope * even.precision),
        odd.shift + shift_left(slope * pull),
    )
