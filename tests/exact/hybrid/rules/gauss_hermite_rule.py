"""An example rule, which `test_registry.py` copies into the rules package: one integral for each group effect."""

import numpy as np
from scipy.special import logsumexp, roots_hermitenorm

from bayesppl.exact.hybrid.distributions.base import PointMass
from bayesppl.exact.hybrid.model.evaluator import FactorEvaluator, sum_by_index
from bayesppl.exact.hybrid.model.nodes import FactorKind
from bayesppl.exact.hybrid.rules.base import Cost, EliminationResult, EliminationRule

NODE_COUNT = 60
# The rule reports this fixed error, so that a test can trace it to the posterior.
REPORTED_ERROR = 2e-6


class GaussHermiteRule(EliminationRule):
    """Gauss-Hermite quadrature for a single unobserved group effect of about unit scale."""

    priority = 5

    @classmethod
    def match_variable(cls, node):
        return node.plate not in (None, "row") and not node.is_integer and not node.is_table

    @classmethod
    def match_factors(cls, model, intervals, factors):
        return [factor for factor, inputs in factors.items() if len(inputs) == 1 and factor.kind is FactorKind.DENSITY]

    @classmethod
    def describe_method(cls, node):
        return "Gauss-Hermite for"

    def estimate_cost(self):
        cell_count = NODE_COUNT * sum(len(factor.element_indices) for factor in self.problem.factors)
        return Cost(cell_count, cell_count)

    def eliminate_variables(self, assignment, compute_marginals):
        (group_indices,) = self.problem.element_indices.values()
        nodes, weights = (array[:, None, None] for array in roots_hermitenorm(NODE_COUNT))
        log_terms = np.log(weights) + nodes**2 / 2 + np.zeros((assignment.batch_size, len(group_indices)))
        for factor, (reference,) in self.problem.factors.items():
            log_factor = FactorEvaluator(factor, assignment, {reference: nodes}).compute_log_factor()
            log_terms += sum_by_index(log_factor, factor.input_indices[reference], len(group_indices))
        return GaussHermiteResult(nodes, log_terms)


class GaussHermiteResult(EliminationResult):
    error = REPORTED_ERROR

    def __init__(self, nodes, log_terms):
        log_integrals = logsumexp(log_terms, axis=0)
        self.log_normalizer = log_integrals.sum(axis=-1)
        self._nodes, self._probabilities = nodes, np.exp(log_terms - log_integrals)

    def get_marginal(self, name, element_indices):
        return self._probabilities[..., element_indices], PointMass(loc=self._nodes)

    def compute_predictive(self, factor):
        raise AssertionError("match_factors accepts no prediction factor")
