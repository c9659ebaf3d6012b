"""PyMC distributions for the spec's variables. Family-specific facts come from `FAMILIES` and the graphs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.graph.evaluator import GraphEvaluator
from bayesppl.mcmc.libraries import pm, pt
from bayesppl.mcmc.model import truncation  # noqa: F401
from bayesppl.mcmc.model.cpds import build_state_probabilities, split_by_cpd
from bayesppl.mcmc.model.expressions import ExpressionCompiler
from bayesppl.mcmc.model.family_graphs import Bounds, FamilyGraph, build_family_graph
from bayesppl.mcmc.model.log_tails import LOG_TAILS
from bayesppl.spec.ir.expressions import Constant, Expression, NumericValue, iter_references
from bayesppl.spec.ir.families import FAMILIES
from bayesppl.spec.ir.variables import Distribution, ParametricCPD, Variable


class DistributionFactory(NamedTuple):
    """A PyMC distribution class and its arguments. `switch` holds the callbacks of a `pm.CustomDist`."""

    distribution_class: type[pm.Distribution]
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    switch: SwitchDistribution | None = None

    def create_variable(self, name: str, **options: object) -> pt.TensorVariable:
        """Register a random variable in the current model."""
        return self.distribution_class(name, *self.args, **self.kwargs, **options)

    def create_unnamed_variable(self, **options: object) -> pt.TensorVariable:
        return self.distribution_class.dist(*self.args, **self.kwargs, **options)

    def build_log_density(self, value: pt.TensorVariable) -> pt.TensorVariable:
        return pm.logp(self.create_unnamed_variable(), value, warn_rvs=False)

    def reshape_batch(self, shape: tuple[int, ...], ranks: Mapping[str, int]) -> Self:
        """Unflatten the element axis of each argument that has one. `ranks` has the non-scalar keyword arguments."""

        def reshape_argument(argument: object, rank: int) -> object:
            if not isinstance(argument, pt.TensorVariable) or argument.ndim <= rank:
                return argument
            core_shape = [size or argument.shape[axis] for axis, size in enumerate(argument.type.shape) if axis]
            batch_shape = (1,) * len(shape) if argument.type.shape[0] == 1 else shape
            return argument.reshape((*batch_shape, *core_shape))

        kwargs = {name: reshape_argument(argument, ranks.get(name, 0)) for name, argument in self.kwargs.items()}
        if switch := self.switch and replace(self.switch, shape=shape):
            kwargs |= {"dist": switch.build_variable, "logp": switch.build_log_density}
        args = tuple(reshape_argument(argument, 0) for argument in self.args)
        return self._replace(args=args, kwargs=kwargs, switch=switch)


class Parameterization(NamedTuple):
    """A family, with one of its sets of parameter names in sorted order."""

    family_name: str
    parameter_names: tuple[str, ...]

    @classmethod
    def from_distribution(cls, distribution: Distribution) -> Self:
        return cls(distribution.family, tuple(sorted(distribution.parameters)))

    def get_argument(self, parameter_name: str, distribution: Distribution) -> Expression:
        """Return the argument of `distribution`, or a valid placeholder if it has another parameterization."""
        if self.from_distribution(distribution) == self:
            return distribution.parameters[parameter_name]
        return Constant(Fraction(FAMILIES[self.family_name].parameters[parameter_name].example))

    def bind_arguments(self, arguments: Sequence[pt.TensorVariable], max_count: int | None = None) -> FamilyGraph:
        """Bind float64 `arguments`, in the order of `parameter_names`."""
        return build_family_graph(self.family_name, dict(zip(self.parameter_names, arguments, strict=True)), max_count)


_POINT_MASS = Parameterization("DiracDelta", ("c",))


@dataclass(frozen=True)
class SwitchDistribution:
    """The `pm.CustomDist` callbacks of a variable that no single PyMC class represents.

    The distribution's parameters are an index into `parameterizations`, followed by the arguments of each of them.
    `shape` is the static element shape, which PyMC's symbolic `size` does not provide. `max_count` bounds the values
    of the branches whose tails are sums.
    """

    parameterizations: tuple[Parameterization, ...]
    shape: tuple[int, ...]
    max_count: int | None

    def build_variable(self, selector: pt.TensorVariable, *arguments_and_size: pt.TensorVariable) -> pt.TensorVariable:
        *arguments, size = arguments_and_size
        branches, size = self._bind_branches(arguments), self.shape or size
        return _select_branch(selector, [branch.build_variable(size) for branch in branches])

    def build_log_density(
        self, value: pt.TensorVariable, selector: pt.TensorVariable, *arguments: pt.TensorVariable
    ) -> pt.TensorVariable:
        return _select_branch(selector, [branch.build_log_density(value) for branch in self._bind_branches(arguments)])

    def build_log_mass(
        self, bounds: Bounds, selector: pt.TensorVariable, *arguments: pt.TensorVariable
    ) -> pt.TensorVariable:
        """Return the log probability of the closed interval `bounds`."""
        return _select_branch(selector, [branch.build_log_mass(*bounds) for branch in self._bind_branches(arguments)])

    def build_bounds(self, selector: pt.TensorVariable, *arguments: pt.TensorVariable) -> Bounds:
        """Return the bounds of the selected branch's support. A side on which any branch is unbounded is None."""
        sides = zip(*(branch.build_bounds() for branch in self._bind_branches(arguments)), strict=True)
        low, high = (None if any(x is None for x in side) else _select_branch(selector, side) for side in sides)
        return low, high

    def build_point_mass(
        self, selector: pt.TensorVariable, *arguments: pt.TensorVariable
    ) -> tuple[pt.TensorVariable, pt.TensorVariable] | None:
        """Return whether the selected branch is a point mass, and its location. None if no branch is one."""
        locations = [branch.arguments.get(str(branch.family.point_mass)) for branch in self._bind_branches(arguments)]
        index = next((index for index, location in enumerate(locations) if location is not None), None)
        return None if index is None else (pt.eq(selector, index), locations[index])

    def _bind_branches(self, arguments: Sequence[pt.TensorVariable]) -> Iterator[FamilyGraph]:
        remaining = iter(arguments)
        for parameterization in self.parameterizations:
            branch_arguments = [next(remaining) for _ in parameterization.parameter_names]
            yield parameterization.bind_arguments(branch_arguments, self.max_count)


def _find_constant_maximum(bound: Expression, compiler: ExpressionCompiler) -> float:
    is_variable = isinstance(bound, NumericValue) and bound.reference.kind in ("variable", "previous")
    if is_variable and (support := compiler.scenario.variables[next(iter_references(bound)).name].support):
        return support[-1]
    try:
        return float(np.max(GraphEvaluator([compiler.compile_expression(bound)], ()).evaluate_outputs({})[0]))
    except UnsupportedGraphError:  # The bound is random.
        return math.inf


def _find_max_count(rows: Sequence[tuple[Distribution, ExpressionCompiler]]) -> int | None:
    """Return a constant upper bound on the counts among `rows` whose tails are sums, if there is one."""
    maxima = [
        min(_find_constant_maximum(bound, compiler) for bound in row.bound_expressions[1])
        for row, compiler in rows
        if (family := FAMILIES[row.family]).is_discrete
        and isinstance(family.support[1], str)
        and (family.base_name or family.name) not in LOG_TAILS
    ]
    return int(max(maxima)) if maxima and max(maxima) < math.inf else None


def _select_branch(selector: pt.TensorVariable, branches: Sequence[pt.TensorVariable]) -> pt.TensorVariable:
    result = branches[0]
    for index, branch in enumerate(branches[1:], start=1):
        result = pt.switch(pt.eq(selector, index), branch, result)
    return result


def build_distribution_factory(
    variable: Variable,
    compiler: ExpressionCompiler,
    is_zero: pt.TensorVariable | None = None,
    allows_native: bool = True,
) -> DistributionFactory:
    """Return the distribution of the compiler's elements of `variable`, given their parents.

    Where `is_zero` is nonzero, a point mass at zero replaces it. Without `allows_native`, the result has a `switch`.
    """
    if variable.states:
        return DistributionFactory(pm.Categorical, (), {"p": build_state_probabilities(variable, compiler)})
    segments = [(cpd, segment) for cpd, segment in split_by_cpd(variable, compiler) if isinstance(cpd, ParametricCPD)]
    distributions = (distribution for cpd, _ in segments for distribution in cpd.rows)
    extra_branches = [] if is_zero is None else [_POINT_MASS]
    parameterizations = tuple(dict.fromkeys([*map(Parameterization.from_distribution, distributions), *extra_branches]))

    def compile_argument(get_expression: Callable[[Distribution], Expression]) -> pt.TensorVariable:
        """Compile the expression of the CPD row that the parents select."""
        parts = [(part, part.compile_selection([*map(get_expression, cpd.rows)], cpd.given)) for cpd, part in segments]
        if len(parts) == 1:
            return parts[0][1]
        return pt.concatenate([part.broadcast_to_elements(value) for part, value in parts])

    def get_branch_index(distribution: Distribution) -> Constant:
        return Constant(Fraction(parameterizations.index(Parameterization.from_distribution(distribution))))

    arguments = [
        compile_argument(partial(parameterization.get_argument, name))
        for parameterization in parameterizations
        for name in parameterization.parameter_names
    ]
    if (
        allows_native
        and len(parameterizations) == 1
        and (graph := parameterizations[0].bind_arguments(arguments)).is_native
    ):
        return DistributionFactory(getattr(pm, graph.family.name), (), graph.keywords)
    selector = compile_argument(get_branch_index)
    if is_zero is not None:
        index = parameterizations.index(_POINT_MASS)
        position = sum(len(branch.parameter_names) for branch in parameterizations[:index])
        selector, arguments[position] = pt.switch(is_zero, index, selector), pt.switch(is_zero, 0, arguments[position])
    max_count = _find_max_count([(row, part) for cpd, part in segments for row in cpd.rows])
    switch, family = (
        SwitchDistribution(parameterizations, compiler.shape, max_count),
        FAMILIES[parameterizations[0].family_name],
    )
    kwargs = {
        "dist": switch.build_variable,
        "logp": switch.build_log_density,
        "dtype": "int64" if family.is_discrete else "float64",
        "class_name": family.template_name if len(parameterizations) == 1 else "Switch",
    }
    return DistributionFactory(pm.CustomDist, (selector, *arguments), kwargs, switch)
