"""Constraining transforms for supports that PyMC cannot infer: censored values, mixed families and recurrences."""

from collections.abc import Sequence

import numpy as np

from bayesppl.mcmc.libraries import pm, pt
from bayesppl.mcmc.model.distributions import DistributionFactory
from bayesppl.mcmc.model.expressions import make_float_constant
from bayesppl.spec.ir.variables import ParametricCPD, Variable


class ElementwiseInterval(pm.distributions.transforms.Interval):
    """An interval transform in which each element of the bounds may be finite or infinite.

    The arithmetic uses finite placeholders for infinite bounds, which would otherwise produce NaN values or gradients.
    `forward` maps a value outside the interval to 0, so that every initial point is feasible.

    Where the selected branch of `switch` is a point mass, every unconstrained value maps to its location, and the
    Jacobian term is a standard normal log density: a pseudo-prior (Carlin and Chib, 1995) that integrates to 1.

    Args:
        low: Constant lower bounds.
        high: Constant upper bounds.
        factory: The distribution. If it has a `switch`, the support of its selected branch tightens the bounds.
    """

    def __init__(self, low: np.ndarray, high: np.ndarray, factory: DistributionFactory) -> None:
        self.low, self.high, self._switch = low, high, factory.switch
        support = self._switch.build_bounds(*factory.args) if self._switch else (None, None)
        self._is_infinite = [np.isinf(bound) & (side is None) for bound, side in zip((low, high), support, strict=True)]
        super().__init__(bounds_fn=self._get_bounds)

    @property
    def is_identity(self) -> bool:
        """Whether no element is bounded or can be a point mass."""
        branches = self._switch.parameterizations if self._switch else ()
        return bool(np.all(self._is_infinite)) and not any(branch.family_name == "DiracDelta" for branch in branches)

    def _get_bounds(self, *inputs: pt.TensorVariable) -> tuple[pt.TensorVariable, pt.TensorVariable]:
        low, high = make_float_constant(self.low), make_float_constant(self.high)
        start, end = self._switch.build_bounds(*_select_parameters(inputs)) if self._switch else (None, None)
        return low if start is None else pt.maximum(low, start), high if end is None else pt.minimum(high, end)

    def _get_finite_bounds(self, *inputs: pt.TensorVariable) -> list[pt.TensorVariable]:
        pairs = zip(self._is_infinite, self._get_bounds(*inputs), strict=True)
        return [pt.switch(is_infinite, 0.0, bound) if is_infinite.any() else bound for is_infinite, bound in pairs]

    def _get_point_mass(self, *inputs: pt.TensorVariable) -> tuple[pt.TensorVariable, pt.TensorVariable] | None:
        return self._switch.build_point_mass(*_select_parameters(inputs)) if self._switch else None

    def _select_by_bounds(
        self,
        two_sided: pt.TensorVariable,
        lower_only: pt.TensorVariable,
        upper_only: pt.TensorVariable,
        unbounded: pt.TensorVariable,
    ) -> pt.TensorVariable:
        cases = np.asarray(2 * self._is_infinite[0] + self._is_infinite[1])
        branches = (two_sided, lower_only, upper_only, unbounded)
        first_case, *other_cases = np.unique(cases).tolist()
        result = branches[first_case]
        for case in other_cases:
            result = pt.switch(cases == case, branches[case], result)
        return result

    def forward(self, value: pt.TensorVariable, *inputs: pt.TensorVariable) -> pt.TensorVariable:
        (low, high), (start, end) = self._get_finite_bounds(*inputs), self._get_bounds(*inputs)
        log_lower_gap, log_upper_gap = pt.log(value - low), pt.log(high - value)
        unconstrained = self._select_by_bounds(log_lower_gap - log_upper_gap, log_lower_gap, log_upper_gap, value)
        return pt.switch((value > start) & (value < end), unconstrained, 0.0)

    def backward(self, value: pt.TensorVariable, *inputs: pt.TensorVariable) -> pt.TensorVariable:
        (low, high), fraction = self._get_finite_bounds(*inputs), pt.sigmoid(value)
        gap = pt.exp(self._select_by_bounds(value * 0, value, value, value * 0))
        result = self._select_by_bounds(fraction * high + (1 - fraction) * low, low + gap, high - gap, value)
        return result if (point_mass := self._get_point_mass(*inputs)) is None else pt.switch(*point_mass, result)

    def log_jac_det(self, value: pt.TensorVariable, *inputs: pt.TensorVariable) -> pt.TensorVariable:
        low, high = self._get_finite_bounds(*inputs)
        log_width = pt.switch(high > low, pt.log(pt.switch(high > low, high - low, 1.0)), -np.inf)
        result = self._select_by_bounds(log_width - 2 * pt.softplus(-value) - value, value, value, pt.zeros_like(value))
        if (point_mass := self._get_point_mass(*inputs)) is None:
            return result
        return pt.switch(point_mass[0], -(value * value + np.log(2 * np.pi)) / 2, result)


def _select_parameters(inputs: Sequence[pt.TensorVariable]) -> list[pt.TensorVariable]:
    """Return the distribution's parameters among the inputs of a `pm.CustomDist`: its size, they, and generators."""
    return [variable for variable in inputs[1:] if isinstance(variable, pt.TensorVariable)]


def build_interval_transform(
    variable: Variable, low: np.ndarray, high: np.ndarray, factory: DistributionFactory
) -> ElementwiseInterval | None:
    """Return the transform onto the intersection of [low, high] with the support, or None if that is unbounded.

    `low` and `high` are scalars, or have one entry per element.
    """
    cpds = [cpd for cpd in (variable.initial_cpd, variable.cpd) if isinstance(cpd, ParametricCPD)]
    lower_bounds, upper_bounds = zip(*(row.support_bounds for cpd in cpds for row in cpd.rows), strict=True)
    transform = ElementwiseInterval(np.maximum(low, min(lower_bounds)), np.minimum(high, max(upper_bounds)), factory)
    return None if transform.is_identity else transform
