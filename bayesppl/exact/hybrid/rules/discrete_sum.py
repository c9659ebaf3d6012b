"""Summation over integer and categorical variables."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from bayesppl.exact.hybrid.distributions.base import Component, PointMass
from bayesppl.exact.hybrid.model.evaluator import Assignment
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.nodes import (
    Factor,
    FactorKind,
    LoweredModel,
    Node,
    find_indices,
    group_connected_factors,
)
from bayesppl.exact.hybrid.rules.base import Cost, EliminationProblem, EliminationResult, EliminationRule, FactorInputs
from bayesppl.exact.hybrid.rules.chain_sum import ChainSum
from bayesppl.exact.hybrid.rules.sum_blocks import IndependentSum, SumBlock, UnrolledSum, build_grid_evaluator
from bayesppl.spec.ir.expressions import Reference

MAX_CHAIN_STATES = 256
# A factor with a larger table has its largest input enumerated, which bounds the memory of one batch member.
_MAX_FACTOR_CELLS = 2**22


class DiscreteSumRule(EliminationRule):
    """Sums out integer variables: independent rows as a batch, sequences by a scan, the rest by a junction tree."""

    priority = 10
    supports_row_counts = True

    @classmethod
    def match_variable(cls, node: Node) -> bool:
        return node.is_integer

    @classmethod
    def match_factors(cls, model: LoweredModel, intervals: IntervalAnalysis, factors: FactorInputs) -> list[Factor]:
        return list(factors)

    @classmethod
    def select_enumerated_inputs(
        cls, model: LoweredModel, factor: Factor, inputs: Sequence[Reference]
    ) -> Sequence[Reference]:
        scalars = [reference for reference in inputs if model.nodes[reference.name].plate is None]
        by_size = sorted(inputs, key=lambda reference: len(model.get_domain(reference.name)))
        if factor.kind is FactorKind.PREDICTION:  # Only single-variable marginals are available for a prediction.
            return sorted(by_size, key=lambda reference: reference not in scalars)[:-1]
        if len(scalars) < len(inputs):  # A scalar input would couple all rows of the plate.
            return scalars
        element_count = len(factor.element_indices)
        cell_count = element_count * math.prod(len(model.get_domain(reference.name)) for reference in inputs)
        return by_size[-1:] if cell_count > _MAX_FACTOR_CELLS * (1 if element_count > 1 else 4) else []

    @classmethod
    def describe_method(cls, node: Node) -> str:
        return "sum over"

    @cached_property
    def blocks(self) -> list[SumBlock]:
        """The sets of variables that share no factor, each with its summation algorithm."""
        model, element_indices = self.problem.model, self.problem.element_indices
        factors = self.problem.density_factors
        blocks: list[SumBlock] = []
        unstructured: dict[Factor, Sequence[Reference]] = {}
        names = {factor: [reference.name for reference in inputs] for factor, inputs in factors.items()}
        for members in group_connected_factors(names):
            component = {factor: factors[factor] for factor in members}
            references = {reference for inputs in component.values() for reference in inputs}
            plate, *other_plates = {model.nodes[reference.name].plate for reference in references}
            sizes = {reference.name: len(model.get_domain(reference.name)) for reference in references}
            if other_plates or plate is None or _reads_single_elements(component):
                unstructured |= component
            elif all(reference.kind == "variable" for reference in references):
                blocks.append(IndependentSum(model, element_indices, component, self.problem.row_counts.get(plate)))
            elif len(sizes) == 1 or math.prod(sizes.values()) <= MAX_CHAIN_STATES:
                blocks.append(ChainSum(model, element_indices, component))
            else:
                unstructured |= component
        if unstructured:
            blocks.append(UnrolledSum(model, element_indices, unstructured))
        return blocks

    def estimate_cost(self) -> Cost:
        return Cost(sum(block.cost.time for block in self.blocks), sum(block.cost.memory for block in self.blocks))

    def eliminate_variables(self, assignment: Assignment, compute_marginals: bool) -> DiscretePosterior:
        log_normalizer, marginals = np.zeros(assignment.batch_size), {}
        for block in self.blocks:
            log_sum, block_marginals = block.compute_sum(assignment, compute_marginals)
            log_normalizer += log_sum
            marginals.update(block_marginals)
        return DiscretePosterior(self.problem, assignment, log_normalizer, marginals)

    def draw_variables(
        self, assignment: Assignment, members: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        return {
            name: states + float(self.problem.model.get_domain(name).start)
            for block in self.blocks
            for name, states in block.draw_states(assignment, members, rng).items()
        }

    def find_map_states(self, assignment: Assignment) -> tuple[float, dict[str, np.ndarray]] | None:
        model, element_indices = self.problem.model, self.problem.element_indices
        plates = {model.nodes[name].plate for name in element_indices}
        if len(plates) > 1 or None in plates or _reads_single_elements(self.problem.factors):
            return None
        log_probability, states = 0.0, {}
        for block in self.blocks:  # Independent rows are a chain with constant transition weights.
            log_path_probability, paths = ChainSum(model, element_indices, block.factors).find_viterbi_path(assignment)
            log_probability += log_path_probability
            states.update(paths)
        return log_probability, states


def _reads_single_elements(factors: FactorInputs) -> bool:
    return any(reference.kind == "element" for inputs in factors.values() for reference in inputs)


class DiscretePosterior(EliminationResult):
    """The posterior of summed variables. `marginals[name]` has axes (state, batch, element)."""

    def __init__(
        self,
        problem: EliminationProblem,
        assignment: Assignment,
        log_normalizer: np.ndarray,
        marginals: Mapping[str, np.ndarray],
    ) -> None:
        self._problem, self._assignment, self._marginals = problem, assignment, marginals
        self.log_normalizer = log_normalizer

    def get_marginal(self, name: str, element_indices: np.ndarray) -> Component:
        probabilities, domain = self._marginals[name], self._problem.model.get_domain(name)
        if len(element_indices) < probabilities.shape[-1]:
            probabilities = probabilities[..., find_indices(self._problem.element_indices[name], element_indices)]
        return probabilities, PointMass(loc=np.arange(domain.start, domain.stop, dtype=float)[:, None, None])

    def compute_predictive(self, factor: Factor) -> Iterator[Component]:
        (parent,), element_indices = self._problem.factors[factor], self._problem.element_indices
        marginal = self._marginals[parent.name]
        positions = find_indices(element_indices[parent.name], factor.input_indices[parent])
        # An element whose parent has a value is the same for every state, so equal weights leave it unchanged.
        probabilities = np.where(positions >= 0, marginal[..., positions], 1 / len(marginal))
        evaluator = build_grid_evaluator(factor, [parent], element_indices, self._assignment)
        for weight, distribution in evaluator.iterate_distributions():
            yield weight * probabilities, distribution
