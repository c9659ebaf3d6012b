"""The stopping rule for sums over unbounded counts.

The omitted terms are at most the count's prior tail mass times an upper bound on the likelihood. Where other latent
variables make that bound too loose to close, the tail is bounded relative to the last terms of the sum instead.
"""

import math
from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from bayesppl.exact.hybrid.distributions.families import build_distribution
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.model.factor_bounds import BoundLookup, FactorBounder
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.nodes import Factor, FactorKind
from bayesppl.exact.hybrid.planner.search import MAX_COMBINATIONS
from bayesppl.exact.hybrid.quadrature.grid import QuadratureGrid
from bayesppl.spec.ir.variables import ParametricCPD

# The fraction of a count's second moment that may be omitted: without quadrature, and with it.
_TOLERANCE, _QUADRATURE_TOLERANCE = 1e-13, 1e-10
# The support is extended to close the absolute bound if the sum then has at most this many array cells.
_MAX_CLOSING_CELLS = 4_000_000
_MIN_PROBABILITY = 1e-290
_MEDIAN, _EXTREME_LEVELS = np.array([0.5]), np.array([1e-9, 1 - 1e-9])
# An unbounded parameter is taken at this magnitude, far beyond any count that can be summed.
_MAX_PARAMETER = 1e8


def is_tail_impossible(density: CollapsedDensity, name: str, intervals: IntervalAnalysis) -> bool:
    """Return True if some factor is provably zero wherever the count `name` is beyond its truncated support."""
    model = density.plan.model

    def get_bounds(other: str) -> tuple[float, float]:
        is_count = other == name and model.nodes[name].size == 1
        return (model.get_domain(name).stop, math.inf) if is_count else intervals.bound_variable(other)

    bounders = (FactorBounder(model, factor, get_bounds) for factor in density.plan.factors)
    return any(np.isneginf(bounder.bound_log_likelihood()).any() for bounder in bounders)


class CountTail:
    """The values of the count `name` beyond its truncated support in `density`, whose posterior is on `grid`."""

    def __init__(self, density: CollapsedDensity, name: str, intervals: IntervalAnalysis, grid: QuadratureGrid) -> None:
        self._density, self._name, self._intervals, self._grid = density, name, intervals, grid.prune_points()
        self._plan, self._model, self._domain = density.plan, density.plan.model, density.plan.model.get_domain(name)
        self._point_count = len(grid.points)
        self._log_tolerance = math.log(_QUADRATURE_TOLERANCE if self._plan.axes else _TOLERANCE)
        self._likelihoods = [
            factor
            for factor in self._plan.factors
            if factor.kind is FactorKind.MASS or (factor.kind is FactorKind.DENSITY and not factor.node.is_latent)
        ]

    def find_required_size(self, log_normalizer: float) -> int:
        """Return the support size to try next, which is the current one if its tail is negligible."""
        size = len(self._domain)
        if self._is_bounded(size, log_normalizer):
            return size
        larger_size = min(4 * size, MAX_COMBINATIONS)
        if not self._is_relatively_bounded():
            return 4 * size
        cells_per_value = self._density.deduplicated.plan.time_cost * self._point_count / size
        while larger_size * cells_per_value <= _MAX_CLOSING_CELLS and larger_size < MAX_COMBINATIONS:
            if self._is_bounded(larger_size, log_normalizer):
                return larger_size
            larger_size *= 4
        return size

    def _get_bounds(self, overrides: Mapping[str, tuple[float, float]], name: str) -> tuple[float, float]:
        return overrides.get(name) or self._intervals.bound_variable(name)

    def _list_priors(self, name: str) -> list[Factor]:
        return [item for item in self._plan.factors if item.node.name == name and item.kind is FactorKind.DENSITY]

    def _bound_log_prior_tail(self, start: int, get_bounds: BoundLookup) -> float:
        """Bound the log prior probability that some element is at least `start`."""
        bounders = (FactorBounder(self._model, factor, get_bounds) for factor in self._list_priors(self._name))
        log_masses = [bounder.bound_log_mass(np.asarray(float(start)), np.asarray(np.inf)) for bounder in bounders]
        return float(np.logaddexp.reduce(np.concatenate(log_masses)))

    def _is_bounded(self, size: int, log_normalizer: float) -> bool:
        """Return whether the prior tail mass beyond `size` values, times the largest likelihood, is negligible."""
        start = self._domain.start + size
        log_tail = self._bound_log_prior_tail(start, self._intervals.bound_variable)
        max_log_likelihood = log_normalizer + self._log_tolerance - 2 * math.log(size) - log_tail
        if max_log_likelihood > 0 and all(item.node.is_integer and item.weights is None for item in self._likelihoods):
            return True
        is_scalar = self._model.nodes[self._name].size == 1
        if log_tail > -1 and not is_scalar:
            return False
        get_bounds = partial(self._get_bounds, {self._name: (start, math.inf)} if is_scalar else {})
        bounders = (FactorBounder(self._model, factor, get_bounds) for factor in self._likelihoods)
        return bool(sum(bounder.bound_log_likelihood().sum() for bounder in bounders) <= max_log_likelihood)

    @cached_property
    def _descendants(self) -> list[str]:
        """The count, and the wholly latent variables below it, in topological order."""
        names = {self._name: None}
        for factor in self._plan.factors:
            is_latent = factor.kind is FactorKind.DENSITY and factor.node.is_latent
            if is_latent and any(reference.name in names for reference in factor.lowered_cpd.variables):
                names[factor.node.name] = None
        return list(names)

    @cached_property
    def _children(self) -> list[Factor]:
        """The likelihood factors that read one of `_descendants`."""
        return [item for item in self._likelihoods if any(ref.name in self._descendants for ref in item.input_indices)]

    def _bound_child_likelihood(self, overrides: Mapping[str, tuple[float, float]]) -> np.ndarray:
        """Bound the log likelihood of the evidence below each element of the count, with axes (element,)."""
        node, overrides = self._model.nodes[self._name], dict(overrides)
        for name in self._descendants[1:] if self._children else ():
            overrides.pop(name, None)
            if len(quantiles := self._list_quantiles(name, overrides, _EXTREME_LEVELS)):
                overrides[name] = quantiles.min(), quantiles.max()
        total = np.zeros(node.size)
        for factor in self._children:
            bounds = FactorBounder(self._model, factor, partial(self._get_bounds, overrides)).bound_log_likelihood()
            reference = next(item for item in factor.input_indices if item.name in self._descendants)
            if self._model.nodes[reference.name].plate == node.plate:
                total += np.bincount(np.broadcast_to(factor.input_indices[reference], len(bounds)), bounds, node.size)
            else:
                total += bounds.sum()
        return total[self._plan.latent[self._name]]

    def _is_relatively_bounded(self) -> bool:
        """Return whether the upper half of the support is negligible, even times any later rise of the likelihood."""
        log_fraction, domain = math.log(self._compute_upper_fraction() + _MIN_PROBABILITY), self._domain
        if log_fraction > self._log_tolerance:
            return False
        # The bound of an external function is the same everywhere, which hides any rise.
        if any(child.lowered_cpd.functions for child in self._children):
            return False
        point = self._grid.points[self._grid.weights.argmax()].tolist()
        modal_values = {name: (value, value) for (name, _), value in zip(self._plan.axes, point, strict=True)}
        upper_half, tail = (domain.start + len(domain) // 2, domain.stop), (domain.stop, math.inf)
        reads_axes = bool(modal_values and self._children)
        for overrides in [{}, modal_values][: 1 + reads_axes]:
            log_before, log_after = (
                self._bound_child_likelihood({**overrides, self._name: x}) for x in (upper_half, tail)
            )
            if (log_fraction + log_after - log_before > self._log_tolerance).any():
                return False
        return not self._has_discrete_ancestor() or self._is_prior_covered(log_after)

    def _compute_upper_fraction(self) -> float:
        """Return the largest fraction of an element's second moment that lies in the upper half of the support."""
        plan, name, grid, fractions = self._plan, self._name, self._grid, []
        for element_indices in (indices[name] for indices in (plan.eliminated, plan.conditioned) if name in indices):
            ((probabilities, points),) = self._density.compute_conditional_mixture(grid.points, name, element_indices)
            offsets = points.loc - self._domain.start
            terms = probabilities * (1 + offsets) ** 2 * grid.weights[:, None]
            fractions.append(terms.sum(axis=(0, 1), where=offsets >= len(self._domain) // 2) / terms.sum(axis=(0, 1)))
        return float(np.concatenate(fractions).max())

    def _has_discrete_ancestor(self) -> bool:
        """Return whether the prior is a discrete mixture, one component of which can lie wholly beyond the support."""
        names = {self._name}
        for factor in reversed(self._plan.factors):
            if factor.node.name in names:
                names.update(ref.name for ref in factor.input_indices if ref.name in self._plan.latent)
        return any(self._model.nodes[name].is_integer for name in names - {self._name})

    def _is_prior_covered(self, log_tail_likelihood: np.ndarray) -> bool:
        """Return whether the support covers every component of the prior, or the evidence excludes the rest."""
        log_ratios = log_tail_likelihood - self._bound_child_likelihood({})
        if (log_ratios < self._log_tolerance).all():
            return True
        typical: dict[str, tuple[float, float]] = {}
        for name in self._plan.latent:
            if name in self._model.truncated_supports:
                domain = self._model.get_domain(name)
                typical[name] = domain.start, domain.start + len(domain) // 2
            elif not self._model.nodes[name].is_integer and len(
                medians := self._list_quantiles(name, typical, _MEDIAN)
            ):
                typical[name] = medians.min(), medians.max()
        return self._bound_log_prior_tail(self._domain.stop, partial(self._get_bounds, typical)) < self._log_tolerance

    def _list_quantiles(self, name: str, ranges: Mapping[str, tuple[float, float]], levels: np.ndarray) -> np.ndarray:
        """Return prior quantiles of `name` in each row, at the corners of the `ranges` of its parameters."""
        quantiles = [np.zeros(0)]
        for factor in self._list_priors(name):
            bounder, cpd = FactorBounder(self._model, factor, partial(self._get_bounds, ranges)), factor.lowered_cpd.cpd
            for row in cpd.rows if isinstance(cpd, ParametricCPD) else ():
                ends = (
                    np.unique(np.clip([np.min(low), np.max(high)], -_MAX_PARAMETER, _MAX_PARAMETER))
                    for low, high in map(bounder.bound_expression, row.parameters.values())
                )
                corners = dict(zip(row.parameters, map(np.ravel, np.meshgrid(*ends)), strict=True))
                quantiles.append(np.ravel(build_distribution(row.family, corners).compute_quantile(levels[:, None])))
        values = np.concatenate(quantiles)
        return values[np.isfinite(values)]
