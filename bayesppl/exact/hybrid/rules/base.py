"""The protocol between the planner, the engine and an elimination rule.

A rule sums or integrates out a set of latent variables, given a batch of values for the conditioned ones. The planner
calls its class methods to decide which variables it receives, then instantiates it once per plan. The engine calls
`eliminate_variables` on that instance once per batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from bayesppl.errors import build_no_exact_answer_error
from bayesppl.exact.hybrid.distributions.base import Component, Numeric
from bayesppl.exact.hybrid.model.evaluator import Assignment
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.nodes import (
    ElementIndices,
    ElementKey,
    Factor,
    FactorKind,
    LoweredModel,
    Node,
    find_indices,
)
from bayesppl.spec.ir.expressions import Reference

# For each factor, its references to eliminated variables.
type FactorInputs = Mapping[Factor, Sequence[Reference]]
# Maps a parametric factor and a position among its elements to the family name and the exact parameters there.
type RationalParameterEvaluator = Callable[[Factor, int], tuple[str, Mapping[str, Fraction]]]


class ParameterUpdate(NamedTuple):
    """A posterior in the family of its prior. Both arrays have axes (element, parameter); for a table, (row, state)."""

    name: str
    family_name: str
    parameter_names: tuple[str, ...]
    prior: np.ndarray
    posterior: np.ndarray


class ElementSelection(NamedTuple):
    """Sorted elements of one variable: eliminated ones, cells of a shared table, or elements of `prediction`."""

    name: str
    element_indices: np.ndarray
    prediction: Factor | None


class Cost(NamedTuple):
    """The cost of an elimination for one batch member, in array cells: those processed and those allocated."""

    time: int
    memory: int


@dataclass(frozen=True, eq=False)
class EliminationProblem:
    """The part of a plan that is assigned to one rule.

    Attributes:
        model: The lowered model.
        element_indices: The sorted elements to eliminate, by variable.
        factors: Every factor that reads one of these elements, including predictions. None of them reads an element
            that another rule eliminates.
        conditioned_names: The variables whose values vary across a batch.
        row_counts: By plate, the number of identical rows that each row represents. Only a rule with
            `supports_row_counts` has variables in such a plate.
        tolerance: The error of the log normalizer that a numerical rule should reach.
    """

    model: LoweredModel
    element_indices: ElementIndices
    factors: FactorInputs
    conditioned_names: Collection[str]
    row_counts: Mapping[str, np.ndarray]
    tolerance: float = 0.0

    @cached_property
    def density_factors(self) -> FactorInputs:
        """The factors of the integrand: all except predictions."""
        return {factor: inputs for factor, inputs in self.factors.items() if factor.kind is not FactorKind.PREDICTION}


class EliminationResult(ABC):
    """The integral over the eliminated variables, and their conditional posterior, for each batch member.

    Attributes:
        log_normalizer: The log of the integral of the product of `density_factors`, with axes (batch,).
        error: The estimated absolute error of `log_normalizer`, a scalar or with axes (batch,). It is zero for a
            closed form, and contributes to the posterior's `error`.
    """

    log_normalizer: np.ndarray
    error: Numeric = 0.0

    @abstractmethod
    def get_marginal(self, name: str, element_indices: np.ndarray) -> Component:
        """Return the conditional posterior of eliminated elements.

        Args:
            name: An eliminated variable.
            element_indices: Sorted indices of its eliminated elements. For a shared table, indices of its cells.

        Returns:
            Weights and distributions that broadcast to (component, batch, element). An integer variable has one
            point mass per value of its domain, in order.
        """

    @abstractmethod
    def compute_predictive(self, factor: Factor) -> Iterable[Component]:
        """Return the conditional posterior predictive mixture of all elements of a prediction `factor`.

        The axes are those of `get_marginal`. The number and the families of the distributions must not vary by batch.
        """

    def sum_covariances(self, selections: Sequence[ElementSelection], weights: np.ndarray) -> np.ndarray:
        """Return weighted sums over the batch of the conditional covariances of the selected elements.

        Only entries for two different elements that depend on one of the rule's `independent_groups` are read. For a
        NaN entry, the caller plans again with one of the two elements conditioned.

        Args:
            selections: The elements, which are concatenated.
            weights: Weights with axes (sum, batch). A member whose first weight is zero may have undefined moments.

        Returns:
            An array with axes (sum, element, element).
        """
        size = sum(len(selection.element_indices) for selection in selections)
        return np.full((len(weights), size, size), np.nan)

    def iterate_updates(self) -> Iterable[ParameterUpdate]:
        """Return the hyperparameter updates of batch member 0, which `explain` displays."""
        return ()


class EliminationRule(ABC):
    """A method of summing or integrating out latent variables.

    Args:
        problem: The variables and factors that the planner assigned to this rule.

    Attributes:
        priority: Of the rules that match a variable, the planner starts with the highest priority. It also tries the
            next rule, and keeps the cheapest plan.
        supports_row_counts: Whether the rule applies `EliminationProblem.row_counts`.
        is_numerical: Whether the rule treats each element separately and adaptively. Its marginals are then tables
            of point masses: consecutive integers, or equal steps of a smooth, increasing map.
        is_fallback: Whether the planner uses the rule only if no plan without it fits adaptive quadrature.
    """

    priority: ClassVar[int]
    supports_row_counts: ClassVar[bool] = False
    is_numerical: ClassVar[bool] = False
    is_fallback: ClassVar[bool] = False

    def __init__(self, problem: EliminationProblem) -> None:
        self.problem = problem

    @classmethod
    @abstractmethod
    def match_variable(cls, node: Node) -> bool:
        """Return whether the rule could eliminate `node`, judging by its declaration alone."""

    @classmethod
    def select_variables(
        cls, model: LoweredModel, factors: Sequence[Factor], names: Collection[str]
    ) -> Collection[str]:
        """Return those of the matched latent `names` for which the planner should try the rule, given all `factors`."""
        return names

    @classmethod
    @abstractmethod
    def match_factors(cls, model: LoweredModel, intervals: IntervalAnalysis, factors: FactorInputs) -> list[Factor]:
        """Select the factors whose form the rule supports.

        For any other factor, the planner conditions on inputs, or passes them to the next rule.

        Args:
            model: The lowered model.
            intervals: Bounds on the model's expressions.
            factors: The factors to test, each independently, with the references that this rule would eliminate. All
                other inputs have a value during elimination.

        Returns:
            The supported factors.
        """

    @classmethod
    def select_enumerated_inputs(
        cls, model: LoweredModel, factor: Factor, inputs: Sequence[Reference]
    ) -> Sequence[Reference]:
        """Return the integer `inputs` of a matched factor that the planner should enumerate instead."""
        return ()

    @classmethod
    @abstractmethod
    def describe_method(cls, node: Node) -> str:
        """Return the phrase that precedes the variable's name in `Posterior.method`, such as "sum over"."""

    def select_conditioned_elements(self) -> Sequence[ElementKey]:
        """Return eliminated elements that the planner must condition on, for a reason that no single factor shows.

        The planner then instantiates the rule again, until the result is empty.
        """
        return ()

    @abstractmethod
    def estimate_cost(self) -> Cost:
        """Return the cost of `eliminate_variables` per batch member.

        Raises:
            NoExactAnswerError: If the problem exceeds a limit of the rule. The planner then discards the plan.
        """

    @abstractmethod
    def eliminate_variables(self, assignment: Assignment, compute_marginals: bool) -> EliminationResult:
        """Sum or integrate out the problem's variables.

        Args:
            assignment: A batch of values for the conditioned elements.
            compute_marginals: If False, the caller reads only `log_normalizer` and `error` from the result.

        Returns:
            The integral and the conditional posterior for each batch member.
        """

    def draw_variables(
        self, assignment: Assignment, members: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Draw the problem's variables jointly from their conditional posterior.

        Args:
            assignment: A batch of values for the conditioned elements, each of positive posterior density.
            members: The batch member on which each draw is conditioned, with axes (draw,). The draws are independent.
            rng: The source of randomness.

        Returns:
            By variable, the values of `problem.element_indices`, with axes (draw, element).

        Raises:
            NoExactAnswerError: If the rule does not implement this method.
        """
        raise build_no_exact_answer_error(f"{type(self).__name__} cannot draw the variables that it eliminates")

    @cached_property
    def independent_groups(self) -> dict[str, np.ndarray]:
        """By variable, a group number for each eliminated element. Groups are independent given a batch member.

        By default they are the connected components of the factor graph.
        """
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        element_indices = self.problem.element_indices
        offsets = np.cumsum([0, *map(len, element_indices.values())])
        first_vertices, vertex_count, edges = dict(zip(element_indices, offsets, strict=False)), int(offsets[-1]), []
        for factor, inputs in self.problem.density_factors.items():
            factor_vertices = vertex_count + np.arange(len(factor.element_indices))
            vertex_count += len(factor_vertices)
            for reference in inputs:
                positions = find_indices(element_indices[reference.name], factor.input_indices[reference])
                positions = np.broadcast_to(positions, factor_vertices.shape)
                edges.append(np.stack([factor_vertices, first_vertices[reference.name] + positions])[:, positions >= 0])
        pairs = np.hstack(edges)
        graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (vertex_count, vertex_count))
        groups = connected_components(graph, directed=False)[1]
        return dict(zip(element_indices, np.split(groups, offsets[1:]), strict=False))

    def find_map_states(self, assignment: Assignment) -> tuple[float, dict[str, np.ndarray]] | None:
        """Return the log probability of the most probable joint state, and its state indices by variable.

        `assignment` has a batch size of 1. The result is None if the rule cannot maximize over its variables.
        """
        return None

    def supports_fractions(self, name: str) -> bool:
        """Return whether `compute_rational_normalizer` covers the continuous variable `name`."""
        return False

    def compute_rational_normalizer(
        self, assignment: Assignment, evaluate_parameters: RationalParameterEvaluator
    ) -> Fraction:
        """Return the exact integral, divided by the product of `likelihood_factors` with all variables at 1/2."""
        raise NotImplementedError(f"{type(self).__name__} has no rational normalizer")

    @cached_property
    def likelihood_factors(self) -> Sequence[Factor]:
        """The factors that the caller of `compute_rational_normalizer` evaluates itself."""
        return ()
