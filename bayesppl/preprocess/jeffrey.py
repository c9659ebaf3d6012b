"""Jeffrey's rule as virtual evidence: a state's weight is its target divided by its posterior without the target.

The weights have expectation 1 under that posterior, so the probability of the evidence is unchanged.
"""

import math
from fractions import Fraction

from bayesppl.errors import ImpossibleEvidenceError, NoExactAnswerError
from bayesppl.exact.posterior import Posterior
from bayesppl.exact.solver import compute_posterior
from bayesppl.spec.ir.evidence import LikelihoodEvidence, PointEvidence, TargetEvidence
from bayesppl.spec.scenario import Scenario

# A smaller posterior probability may have lost precision or underflowed to zero.
MIN_RELIABLE_PROBABILITY = 1e-80


def convert_target_evidence(scenario: Scenario, fractions: bool = False) -> Scenario:
    """Replace TargetEvidence with the equivalent LikelihoodEvidence, in rational arithmetic if `fractions`."""
    evidence = scenario.evidence
    for name, record in evidence.items():
        if type(record) is TargetEvidence:
            return scenario.replace_records(
                evidence={**evidence, name: _compute_likelihood(scenario, name, record, fractions)}
            )
    return scenario


def _compute_likelihood(scenario: Scenario, name: str, target: TargetEvidence, fractions: bool) -> LikelihoodEvidence:
    try:
        baseline = compute_posterior(scenario.observe({name: None}).asking([name]), fractions)
    except NoExactAnswerError as error:
        if fractions:
            raise
        raise NoExactAnswerError(
            f"{name}: a `target` needs the exact posterior of {name}, even for sampling; write a `likelihood` "
            f"instead. There is no exact posterior because {error}"
        ) from None
    weights = []
    for state, (target_probability, probability) in enumerate(
        zip(target.probabilities, baseline[name].values(), strict=True)
    ):
        if target_probability and probability < MIN_RELIABLE_PROBABILITY and not (fractions and probability):
            weights.append(target_probability / _compute_small_probability(baseline, name, state))
        else:
            weights.append(
                target_probability
                and (
                    target_probability / probability
                    if fractions
                    else Fraction(repr(float(target_probability / probability)))
                )
            )
    return LikelihoodEvidence(tuple(weights), target)


def _compute_small_probability(baseline: Posterior, name: str, state: int) -> Fraction:
    """Compute the posterior probability of `state` from a difference of log evidences, which cannot underflow."""
    scenario = baseline.scenario
    try:
        conditioned = compute_posterior(
            scenario.replace_records(evidence={**scenario.evidence, name: PointEvidence(state)})
        )
    except ImpossibleEvidenceError as error:
        message = f"{error}. The `target` of {name} can give {scenario.variables[name].states[state]} only 0"
        raise ImpossibleEvidenceError(message, error.conflict) from None
    exponent, log2_mantissa = divmod((conditioned.log_normalizer - baseline.log_normalizer) / math.log(2), 1)
    if exponent < -(10**7):
        raise NoExactAnswerError(
            f"{name}: the other evidence gives {scenario.variables[name].states[state]} a probability below "
            f"1e-3000000, which is too small for a `target`; give that state a target of 0"
        )
    return Fraction(2**log2_mantissa) * Fraction(2) ** int(exponent)
