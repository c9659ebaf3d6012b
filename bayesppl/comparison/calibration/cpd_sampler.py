"""Random draws from one CPD, independently of PyMC and of the samplers."""

from collections.abc import Callable, Mapping
from functools import partial, reduce

import numpy as np
from scipy.special import softmax

from bayesppl.comparison.array_types import FloatArray, IntArray
from bayesppl.comparison.multivariate_logp import MULTIVARIATE_LOG_DENSITIES
from bayesppl.comparison.spec_logp import CPDEvaluator
from bayesppl.exact.hybrid.distributions.base import BatchDistribution
from bayesppl.exact.hybrid.model.evaluator import ARRAY_OPERATIONS
from bayesppl.spec.ir.expressions import ArrayLeaf, Leaf, Reference, StateLookup
from bayesppl.spec.ir.variables import DeterministicCPD, MultivariateCPD, ParametricCPD
from bayesppl.spec.ir.zero_scale import split_zero_scale

TINY = np.finfo(float).tiny
ROW_SUM_TOLERANCE = 1e-6
_OPERATORS_WITH_POLES = ("/", "**", "log", "log1p")


def _apply_partial_operation(name: str, *operands: np.ndarray) -> np.ndarray:
    """Return NaN at a pole and where an operand is NaN. `where` reads only its condition and the selected branch."""
    result = ARRAY_OPERATIONS[name](*operands)
    is_undefined = reduce(np.logical_or, map(np.isnan, operands[:1] if name == "where" else operands))
    return np.where(is_undefined | (np.isinf(result) & (name in _OPERATORS_WITH_POLES)), np.nan, result)


class CPDSampler(CPDEvaluator):
    """A CPDEvaluator that also draws values. Its inputs may be undefined (NaN), and the draw is then undefined too."""

    operations: Mapping[str, Callable[..., np.ndarray]] = {
        name: partial(_apply_partial_operation, name) for name in ARRAY_OPERATIONS
    }

    def compute_derived_values(self) -> FloatArray:
        assert isinstance(self._cpd, DeterministicCPD)
        values = super().compute_derived_values()
        if not self._variable.states:
            return values
        return np.where(np.isnan(self._evaluate_expression(self._cpd.expression)), np.nan, values)

    def draw_values(self, is_observed: np.ndarray, rng: np.random.Generator) -> FloatArray:
        """Draw values with the axes of `is_observed`, (1, element), and NaN where the parameters are invalid.

        A scale of zero is a point mass, except where `is_observed`.
        """
        cpd, shape = self._cpd, is_observed.shape
        if isinstance(cpd, DeterministicCPD):
            values = self.compute_derived_values()
        elif isinstance(cpd, MultivariateCPD):
            values = self._draw_vectors(cpd, rng).reshape(shape)
        elif isinstance(cpd, ParametricCPD):
            values = self._evaluate_rows(cpd, partial(_draw_valid_variates, shape=shape, rng=rng))
            if split := split_zero_scale(cpd):
                is_point_mass = (self._evaluate_expression(split.scale) == 0) & ~is_observed
                values = np.where(is_point_mass, self._evaluate_expression(split.location), values)
        else:
            values = self._draw_states(shape, rng)
        is_undefined = reduce(np.logical_or, map(self._find_undefined_inputs, cpd.given), np.zeros(shape, bool))
        return np.where(is_undefined, np.nan, values)

    def _draw_states(self, shape: tuple[int, ...], rng: np.random.Generator) -> FloatArray:
        states = range(len(self._variable.states))
        cumulative = np.cumsum([self._compute_state_probabilities(np.full(shape, state)) for state in states], axis=0)
        draws = (cumulative <= rng.random(shape) * cumulative[-1]).sum(axis=0)
        return np.where(np.abs(cumulative[-1] - 1) <= ROW_SUM_TOLERANCE, draws, np.nan)

    def _draw_vectors(self, cpd: MultivariateCPD, rng: np.random.Generator) -> FloatArray:
        parameters, size = self._evaluate_vector_parameters(cpd), self._variable.shape[-1]
        shape = (1, len(self._element_indices), size)
        vectors = _VECTOR_SAMPLERS[cpd.family](shape, rng, **parameters)
        is_valid = MULTIVARIATE_LOG_DENSITIES[cpd.family](vectors, **parameters) > -np.inf
        return np.where(is_valid[..., None], vectors, np.nan)

    def _find_undefined_inputs(self, reference: Reference) -> np.ndarray:
        return np.zeros((), bool) if reference.kind == "column" else np.isnan(self._get_values(reference))

    def _evaluate_leaf(self, leaf: Leaf | ArrayLeaf) -> FloatArray:
        values = super()._evaluate_leaf(leaf)
        if isinstance(leaf, StateLookup):
            return np.where(self._find_undefined_inputs(leaf.reference), np.nan, values)
        return values

    def _get_state_indices(self, reference: Reference) -> IntArray:
        return np.clip(super()._get_state_indices(reference), 0, len(reference.states) - 1)


def _draw_valid_variates(
    distribution: BatchDistribution, shape: tuple[int, ...], rng: np.random.Generator
) -> FloatArray:
    distribution = distribution.map_parameters(partial(np.broadcast_to, shape=shape))
    is_valid = distribution.is_valid.astype(bool) & ~np.isnan(distribution.loc + distribution.scale)
    values = np.full(shape, np.nan)
    if is_valid.any():
        values[is_valid] = distribution.select_members(is_valid).draw_variates((int(is_valid.sum()),), rng)
    return values


def draw_dirichlet(shape: tuple[int, ...], rng: np.random.Generator, a: FloatArray) -> FloatArray:
    """Draw along the last axis. Gamma variates are drawn as logarithms, since they underflow for small `a`."""
    a = np.where(a > 0, a, 1.0)
    log_gammas = np.log(rng.standard_gamma(a + 1, shape)) - rng.standard_exponential(shape) / a
    return np.maximum(softmax(log_gammas, axis=-1), TINY)


def _draw_normal(
    shape: tuple[int, ...], rng: np.random.Generator, mu: FloatArray, **matrices: FloatArray
) -> FloatArray:
    ((name, matrix),) = matrices.items()
    if name != "chol":
        eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(matrix))
        matrix = eigenvectors * (eigenvalues ** (-0.5 if name == "tau" else 0.5))[..., None, :]
    return mu + np.matvec(matrix, rng.standard_normal(shape))


def _draw_multinomial(shape: tuple[int, ...], rng: np.random.Generator, n: FloatArray, p: FloatArray) -> FloatArray:
    weights = np.clip(np.nan_to_num(p), TINY, 1.0)
    totals = np.clip(np.nan_to_num(n), 0, 2.0**53).astype(np.int64)
    return rng.multinomial(totals, weights / weights.sum(axis=-1, keepdims=True), shape[:-1]).astype(float)


# Each returns an array of `shape`, which is arbitrary where the parameters are invalid.
_VECTOR_SAMPLERS: Mapping[str, Callable[..., FloatArray]] = {
    "MvNormal": _draw_normal,
    "Dirichlet": draw_dirichlet,
    "Multinomial": _draw_multinomial,
}
