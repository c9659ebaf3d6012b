"""Bayes' rule as natural frequencies: integer counts in a hypothetical population."""

import math

from bayesppl.analysis.explain.records import NaturalFrequencies, StateProbabilities
from bayesppl.analysis.probability_value import ProbabilityValue

MAX_EXACT_CASES = 10**5
MAX_CASES = 10**9
# With this many cases matching the evidence, rounded counts give the posterior to about two digits.
MIN_MATCHING_CASES = 200


def compute_natural_frequencies(
    prior: StateProbabilities, product: StateProbabilities, evidence: ProbabilityValue
) -> NaturalFrequencies | None:
    """Use the smallest population that makes every count an integer, otherwise a power of ten.

    Returns None if the evidence is too rare for a population of MAX_CASES.
    """
    values = [*prior.values(), *product.values()]
    if any(math.isnan(value.log) for value in values):
        return None
    denominators = [value.exact.denominator for value in values if value.exact is not None]
    total = math.lcm(*denominators)
    is_rounded = len(denominators) < len(values) or total > MAX_EXACT_CASES
    if is_rounded:
        if float(evidence) * MAX_CASES < MIN_MATCHING_CASES:
            return None
        total = 10 ** math.ceil(math.log10(MIN_MATCHING_CASES / float(evidence)))
    return NaturalFrequencies(
        total,
        {state: round(total * float(value)) for state, value in prior.items()},
        {state: round(total * float(value)) for state, value in product.items()},
        is_rounded,
    )
