"""Pattern matching of priors and likelihood factors against the registered conjugate pairs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bayesppl.exact.hybrid.distributions.conjugacy import (
    CONJUGATE_PAIRS,
    ConjugateLikelihood,
    ConjugatePair,
    ConjugatePrior,
    PriorCandidate,
)
from bayesppl.exact.hybrid.distributions.families import get_family
from bayesppl.exact.hybrid.model import patterns
from bayesppl.exact.hybrid.model.evaluator import FactorEvaluator
from bayesppl.exact.hybrid.model.inlining import ONE
from bayesppl.exact.hybrid.model.nodes import Factor, FactorKind, LoweredModel, Node, has_aliased_inputs
from bayesppl.spec.ir.expressions import Expression, NumericValue, Operation, Reference
from bayesppl.spec.ir.variables import DirichletCPD, Distribution, ExpressionCPD, ParametricCPD

type _Priors = Mapping[Reference, type[ConjugatePrior]]


def get_conjugate_family(node: Node) -> type[ConjugatePrior] | None:
    """Return the conjugate prior family that contains every row of `node`, or None."""
    priors: set[type[ConjugatePrior] | None] = set()
    for lowered_cpd in node.cpds:
        if not isinstance(lowered_cpd.cpd, ParametricCPD):
            return None
        for row in lowered_cpd.cpd.rows:
            family = get_family(row.family)
            priors.add(family.match_conjugate_prior(row.parameters) if issubclass(family, PriorCandidate) else None)
    return priors.pop() if len(priors) == 1 else None


def require_conjugate_family(node: Node) -> type[ConjugatePrior]:
    """Return the conjugate prior family of a node that is known to have one."""
    family = get_conjugate_family(node)
    assert family is not None
    return family


@dataclass(frozen=True, eq=False)
class LikelihoodBranch:
    """One branch of a likelihood factor, in which each conjugate variable has fixed exponents.

    Attributes:
        row: The CPD row to which the branch applies.
        guards: The outcomes of `where` conditions that select the branch.
        powers: The exponents of each conjugate variable in the parameter or in `probability`.
        distribution: The branch's distribution, or None for a cell of a probability table.
        state: The state of that cell.
        probability: The expression in that cell.
    """

    row: int
    guards: patterns.Guards
    powers: patterns.Powers
    distribution: Distribution | None = None
    state: int = 0
    probability: Expression = ONE

    def compute_mask(self, evaluator: FactorEvaluator) -> np.ndarray:
        """Return where the branch applies, with axes that broadcast to (batch, element)."""
        mask = evaluator.row_index == self.row
        for condition, outcome in self.guards:
            mask = mask & ((evaluator.evaluate_expression(condition) != 0) == outcome)
        return mask


def is_prior_factor(factor: Factor, references: patterns.References) -> bool:
    """Return whether `factor` is the density of one of `references`."""
    return factor.kind is FactorKind.DENSITY and factor.self_reference in references


def match_likelihood(
    model: LoweredModel, factor: Factor, references: patterns.References
) -> list[LikelihoodBranch] | None:
    """Split `factor` into branches that are conjugate in `references`.

    Returns None if it is not conjugate, and no branches for a prior or for a Dirichlet table.
    """
    cpd = factor.lowered_cpd.cpd
    if is_prior_factor(factor, references):
        return [] if len(references) == 1 else None
    if factor.kind is FactorKind.VALIDITY or factor.weights is not None:
        return None
    if factor.kind is FactorKind.PREDICTION and has_aliased_inputs(factor, references):
        return None
    if isinstance(cpd, DirichletCPD):
        return [] if list(references) == [Reference(factor.lowered_cpd.table_name)] else None
    if any(patterns.depends_on(selector, references) for selector in factor.lowered_cpd.selectors):
        return None
    priors = {reference: require_conjugate_family(model.nodes[reference.name]) for reference in references}
    if isinstance(cpd, ExpressionCPD) and all(prior.is_probability for prior in priors.values()):
        matches = list(_match_table_cells(cpd, references))
    elif isinstance(cpd, ParametricCPD):
        matches = [match for index, row in enumerate(cpd.rows) for match in _match_row(factor, index, row, priors)]
    else:
        return None
    branches = [match for match in matches if match is not None]
    return branches if len(branches) == len(matches) else None


def _match_table_cells(cpd: ExpressionCPD, references: patterns.References) -> Iterator[LikelihoodBranch | None]:
    for row, cells in enumerate(cpd.rows):
        for state, cell in enumerate(cells):
            branches = patterns.split_branches(cell, references)
            if branches is None:
                yield None
            for guards, probability in branches or ():
                powers = patterns.extract_powers(probability, references)
                if powers is not None and all(min(exponents) >= 0 for exponents in powers.values()):
                    yield LikelihoodBranch(row, guards, powers, state=state, probability=probability)
                else:
                    yield None


def _match_row(
    factor: Factor, row: int, distribution: Distribution, priors: _Priors
) -> Iterator[LikelihoodBranch | None]:
    keys = [key for key, expression in distribution.parameters.items() if patterns.depends_on(expression, priors)]
    if not keys:
        yield LikelihoodBranch(row, (), {}, distribution)
        return
    key, family = keys[0], distribution.family
    branches = patterns.split_branches(distribution.parameters[key], priors)
    if len(keys) > 1 or branches is None or not _supports_factor_kind(factor, family):
        yield None
        return
    for guards, parameter in branches:
        powers = patterns.extract_powers(parameter, priors)
        if powers is not None and (not powers or _is_conjugate_pair(family, key, parameter, powers, priors)):
            yield LikelihoodBranch(
                row, guards, powers, Distribution(family, {**distribution.parameters, key: parameter})
            )
        else:
            yield None


def _supports_factor_kind(factor: Factor, family_name: str) -> bool:
    family = get_family(family_name)
    if not issubclass(family, ConjugateLikelihood):
        return False
    if factor.kind is not FactorKind.DENSITY and factor.lowered_cpd.zero_scale is not None:
        return False
    if factor.kind is FactorKind.PREDICTION:
        return family.has_predictive and factor.bounds is None
    return factor.bounds is None or (family.has_survival_statistics and bool(np.isposinf(factor.bounds[1]).all()))


def _is_conjugate_pair(family: str, key: str, parameter: Expression, powers: patterns.Powers, priors: _Priors) -> bool:
    (reference, exponents), *others = powers.items()
    power = CONJUGATE_PAIRS.get(ConjugatePair(priors[reference].name, family, key))
    if power is None or others:
        return False
    if priors[reference].is_probability:
        return parameter in (NumericValue(reference), Operation("-", (ONE, NumericValue(reference))))
    return exponents == (power, 0)
