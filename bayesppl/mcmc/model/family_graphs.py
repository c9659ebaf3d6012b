"""The graphs that define a distribution: its random variable, log density, interval masses and support.

Most families take the first two from PyMC. The subclasses cover those that PyMC builds from scans or mixtures, which
the tracer cannot differentiate, and those whose PyMC density is inexact.
"""

import math
from collections.abc import Mapping
from functools import cached_property, reduce
from typing import ClassVar

import numpy as np

from bayesppl.mcmc.libraries import pm, pt  # isort: split

from pymc.distributions.dist_math import check_parameters

from bayesppl.errors import BayespplError
from bayesppl.mcmc.model.expressions import make_float_constant
from bayesppl.mcmc.model.log_tails import (
    LOG_TAILS,
    Tensor,
    add_log_values,
    build_log_normal_cdf,
    build_log_scaled_normal_tail,
    build_von_mises_log_mass,
    subtract_log_values,
)
from bayesppl.spec.ir.families import FAMILIES, Family

# Inclusive bounds; None where there is none.
type Bounds = tuple[Tensor | None, Tensor | None]

GRAPH_CLASSES: dict[str, type[FamilyGraph]] = {}


def build_family_graph(family_name: str, arguments: Mapping[str, Tensor], max_count: int | None = None) -> FamilyGraph:
    """Bind float64 `arguments` to a family. `max_count` is a constant upper bound on the values, if one is known."""
    family = FAMILIES[family_name]
    return GRAPH_CLASSES.get(family.template_name, FamilyGraph)(family, arguments, max_count)


def build_interval_indicator(value: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    """Return whether low <= value <= high."""
    return pt.and_(np.True_ if low is None else value >= low, np.True_ if high is None else value <= high)


def _build_log_sum(log_terms: Tensor) -> Tensor:
    maximum = log_terms.max(axis=0)
    return maximum + pt.log(pt.exp(log_terms - pt.switch(maximum > -np.inf, maximum, 0.0)).sum(axis=0))


class FamilyGraph:
    """A distribution that PyMC implements. A subclass is registered for the families in its `family_names`.

    Attributes:
        is_native: Whether the PyMC class of the same name is used as it is.
    """

    family_names: ClassVar[tuple[str, ...]] = ()
    is_native: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        GRAPH_CLASSES.update(dict.fromkeys(cls.family_names, cls))

    def __init__(self, family: Family, arguments: Mapping[str, Tensor], max_count: int | None) -> None:
        self.family, self.arguments, self.max_count = family, arguments, max_count

    @cached_property
    def keywords(self) -> dict[str, Tensor]:
        """`arguments`, with the integer-valued ones cast."""
        return {
            name: argument.astype("int64") if self.family.parameters[name].constraint.is_integer else argument
            for name, argument in self.arguments.items()
        }

    @cached_property
    def op_parameters(self) -> list[Tensor]:
        """The parameters of PyMC's random Op, which are the same for all parameterizations."""
        node = FamilyGraph.build_variable(self, None).owner
        return [parameter.astype("float64") for parameter in node.op.dist_params(node)]

    def build_variable(self, size: Tensor | tuple[int, ...] | None) -> Tensor:
        """Return an unnamed random variable."""
        return getattr(pm, self.family.name).dist(**self.keywords, size=size)

    def build_log_density(self, value: Tensor) -> Tensor:
        return pm.logp(self.build_variable(None), value, warn_rvs=False)

    def build_bounds(self) -> Bounds:
        """Return the bounds of the support."""
        sides = zip(self.family.support_bounds, self.family.select_bounds(self.arguments), strict=True)
        low, high = ([make_float_constant(limit)] * math.isfinite(limit) + bounds for limit, bounds in sides)
        return reduce(pt.maximum, low) if low else None, reduce(pt.minimum, high) if high else None

    def build_log_mass(self, low: Tensor | None, high: Tensor | None) -> Tensor:
        """Return log P(low <= X <= high). The bounds of a count are integers, and at least one bound is given."""
        if self.family.is_discrete and self.family.name not in LOG_TAILS and self.build_bounds()[1] is not None:
            return self._sum_log_mass(low, high)
        if low is None:
            return self._build_log_tail(high, False)
        log_above_low = self._build_log_tail(low - int(self.family.is_discrete), True)
        if high is None:
            return log_above_low
        log_below_low, log_below_high = (
            self._build_log_tail(x, False) for x in (low - int(self.family.is_discrete), high)
        )
        is_upper = log_above_low < log_below_high  # The smaller tail avoids cancellation.
        log_excess = pt.switch(is_upper, self._build_log_tail(high, True), log_below_low)
        return subtract_log_values(pt.switch(is_upper, log_above_low, log_below_high), log_excess)

    def _build_log_tail(self, x: Tensor, is_upper: bool) -> Tensor:
        """Return log P(X > x) or log P(X <= x). Outside the support, a placeholder keeps NaN out of the gradient."""
        (start, end), false = self.build_bounds(), pt.constant(np.False_)
        is_below = false if start is None else x < start if self.family.is_discrete else x <= start
        is_above = false if end is None else x >= end
        if start is not None:
            interior = start if self.family.is_discrete else start + 1 if end is None else (start + end) / 2
            x = pt.switch(is_below | is_above, interior, x)
        if self.family.name in LOG_TAILS:
            log_tail = LOG_TAILS[self.family.name](x, is_upper, *self.op_parameters)
        else:
            log_tail = (pm.logccdf if is_upper else pm.logcdf)(self.build_variable(None), x, warn_rvs=False)
        log_below, log_above = (0.0, -np.inf) if is_upper else (-np.inf, 0.0)
        return pt.switch(is_below, log_below, pt.switch(is_above, log_above, log_tail))

    def _sum_log_mass(self, low: Tensor | None, high: Tensor | None) -> Tensor:
        if self.max_count is None:
            raise BayespplError(
                f"the PyMC model normalizes a truncated {self.family.template_name} by summation, which needs a "
                "fixed upper bound on its values; give `upper` a number"
            )
        ndim = max(tensor.ndim for tensor in (low, high, *self.arguments.values()) if tensor is not None)
        counts = pt.constant(np.arange(self.max_count + 1).reshape(-1, *[1] * ndim))
        is_inside = (counts >= (0 if low is None else low)) & (counts <= (self.max_count if high is None else high))
        return _build_log_sum(pt.switch(is_inside, self.build_log_density(counts), -np.inf))


class VonMisesGraph(FamilyGraph):
    """PyMC's distribution, with interval masses by quadrature."""

    family_names = ("VonMises",)

    def build_log_mass(self, low: Tensor | None, high: Tensor | None) -> Tensor:
        start, end = self.build_bounds()
        low, high = start if low is None else pt.maximum(low, start), end if high is None else pt.minimum(high, end)
        return build_von_mises_log_mass(low, pt.maximum(low, high), *self.op_parameters)


class SkewNormalGraph(FamilyGraph):
    """PyMC's density is log(1 + erf(...)), which is -inf in the thin tail."""

    family_names, is_native = ("SkewNormal",), False

    def build_log_density(self, value: Tensor) -> Tensor:
        mu, sigma, alpha = self.op_parameters
        z = (value - mu) / sigma
        log_density = np.log(2 / np.pi) / 2 - pt.log(sigma) - z * z / 2 + build_log_normal_cdf(alpha * z)
        return check_parameters(log_density, self.arguments.get("tau", sigma) > 0, msg="sigma > 0")


class ExGaussianGraph(FamilyGraph):
    """PyMC's density is a normal approximation where nu < sigma / 20."""

    family_names, is_native = ("ExGaussian",), False

    def build_log_density(self, value: Tensor) -> Tensor:
        mu, sigma, nu = self.op_parameters
        z = (value - mu) / sigma
        log_density = build_log_scaled_normal_tail(z, sigma / nu - z) - pt.log(nu)
        return check_parameters(log_density, sigma > 0, nu > 0, msg="sigma > 0, nu > 0")


class TriangularGraph(FamilyGraph):
    """PyMC's density is NaN at a mode that is also the upper bound."""

    family_names, is_native = ("Triangular",), False

    def build_log_density(self, value: Tensor) -> Tensor:
        lower, mode, upper = self.op_parameters
        is_rising, is_inside = (value < mode) | pt.eq(mode, upper), (value >= lower) & (value <= upper)
        relative_density = pt.switch(is_rising, value - lower, upper - value) / pt.switch(
            is_rising, mode - lower, upper - mode
        )
        log_density = pt.switch(
            is_inside, pt.log(2 * pt.switch(is_inside, relative_density, 1.0) / (upper - lower)), -np.inf
        )
        return check_parameters(log_density, lower <= mode, mode <= upper, lower < upper, msg="lower <= c <= upper")


class DiracDeltaGraph(FamilyGraph):
    """A point mass among the rows of a continuous variable."""

    family_names, is_native = ("DiracDelta",), False

    def build_variable(self, size: Tensor | tuple[int, ...] | None) -> Tensor:
        return pm.Uniform.dist(size=size) * 0 + self.arguments["c"]

    def build_log_density(self, value: Tensor) -> Tensor:
        return pt.switch(pt.eq(value, self.arguments["c"]), make_float_constant(0), -np.inf)

    def build_log_mass(self, low: Tensor | None, high: Tensor | None) -> Tensor:
        return pt.switch(build_interval_indicator(self.arguments["c"], low, high), make_float_constant(0), -np.inf)


class OrderedGraph(FamilyGraph):
    """The interval between cutpoints in which a latent variable falls. PyMC's probabilities cancel in the tails."""

    family_names, is_native = ("OrderedLogistic", "OrderedProbit"), False

    @cached_property
    def _cutpoints(self) -> list[Tensor]:
        return [self.arguments[name] for name in self.family.list_element_names()]

    @cached_property
    def _latent(self) -> FamilyGraph:
        name, scale_key = ("Normal", "sigma") if "sigma" in self.arguments else ("Logistic", "s")
        scale = self.arguments.get("sigma", make_float_constant(1))
        return build_family_graph(name, {"mu": self.arguments["eta"], scale_key: scale})

    def build_variable(self, size: Tensor | tuple[int, ...] | None) -> Tensor:
        latent = self._latent.build_variable(size)
        return reduce(pt.add, [(latent > cutpoint).astype("int64") for cutpoint in self._cutpoints])

    def _select_cutpoint(self, index: Tensor) -> Tensor:
        selected = self._cutpoints[0]
        for k, cutpoint in enumerate(self._cutpoints[1:], start=1):
            selected = pt.switch(index >= k, cutpoint, selected)
        return selected

    def build_log_mass(self, low: Tensor | None, high: Tensor | None) -> Tensor:
        last = len(self._cutpoints)
        low, high = pt.constant(0) if low is None else low, pt.constant(last) if high is None else high
        mu, scale = self._latent.op_parameters
        start, end = ((self._select_cutpoint(index) - mu) / scale for index in (low - 1, high))
        # By symmetry, an interval above the center has the mass of its mirror image, whose CDFs do not cancel.
        is_mirrored = (low > 0) & ((high >= last) | (start + end > 0))
        has_near, has_far = (low > 0) | (high < last), (low > 0) & (high < last)
        log_near, log_far = (
            LOG_TAILS[self._latent.family.name](z, False, 0.0, 1.0)
            for z in (pt.switch(is_mirrored, -start, end), pt.switch(is_mirrored, -end, start))
        )
        log_mass = subtract_log_values(pt.switch(has_near, log_near, 0.0), pt.switch(has_far, log_far, -np.inf))
        return pt.switch((low <= high) & (high >= 0) & (low <= last), log_mass, -np.inf)

    def build_log_density(self, value: Tensor) -> Tensor:
        are_sorted = [first <= second for first, second in zip(self._cutpoints, self._cutpoints[1:], strict=False)]
        conditions = [self._latent.op_parameters[1] > 0, *are_sorted]
        return check_parameters(self.build_log_mass(value, value), *conditions, msg="sigma > 0, sorted cutpoints")


class ZeroModifiedGraph(FamilyGraph):
    """Zero with probability 1 - psi, and otherwise a base family. A hurdle count truncates that base at 1."""

    family_names = tuple(name for name, family in FAMILIES.items() if family.base_name)
    is_native = False

    @cached_property
    def _base(self) -> FamilyGraph:
        name, arguments = self.family.base_name, {key: value for key, value in self.arguments.items() if key != "psi"}
        if self.family.is_discrete and self.family.name.startswith("Hurdle"):
            name, arguments = f"Truncated[{name}]", arguments | {"truncation_lower": make_float_constant(1)}
        return build_family_graph(name, arguments, self.max_count)

    def build_variable(self, size: Tensor | tuple[int, ...] | None) -> Tensor:
        return pt.switch(pm.Uniform.dist(size=size) < self.arguments["psi"], self._base.build_variable(size), 0)

    def _mix_zero(self, has_zero: Tensor, log_base: Tensor) -> Tensor:
        psi = self.arguments["psi"]
        return add_log_values(pt.switch(has_zero, pt.log1p(-psi), -np.inf), pt.log(psi) + log_base)

    def build_log_density(self, value: Tensor) -> Tensor:
        is_zero, psi = pt.eq(value, 0), self.arguments["psi"]
        if self.family.is_discrete:
            log_base = self._base.build_log_density(value)
        else:
            log_base = pt.switch(is_zero, -np.inf, self._base.build_log_density(pt.switch(is_zero, 1.0, value)))
        return check_parameters(self._mix_zero(is_zero, log_base), psi >= 0, psi <= 1, msg="0 <= psi <= 1")

    def build_log_mass(self, low: Tensor | None, high: Tensor | None) -> Tensor:
        has_zero = build_interval_indicator(make_float_constant(0), low, high)
        return self._mix_zero(has_zero, self._base.build_log_mass(low, high))
