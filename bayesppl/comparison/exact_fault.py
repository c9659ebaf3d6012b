"""Detection of a fault of the exact solver: draws in a region that it omits although the model favors that region."""

import math
from collections.abc import Sequence

import numpy as np

from bayesppl.comparison.array_types import BoolArray
from bayesppl.comparison.draws.layout import Draws
from bayesppl.comparison.report import Cause
from bayesppl.comparison.spec_logp import compute_spec_logp
from bayesppl.comparison.statistics.quantities import Quantity
from bayesppl.comparison.statistics.reference_sample import SEED_ENTROPY
from bayesppl.comparison.target import ComparisonTarget
from bayesppl.errors import NoExactAnswerError

MAX_EXACT_MASS = 0.0025
MIN_SAMPLED_MASS = 0.1
MIN_POINTS = 16

# A chain that is stuck in a narrow spike also has a higher density, but the spike's approximate mass is negligible.
MIN_LOG_MASS_RATIO = math.log(0.01)

REMEDY = "This is a fault in bayesppl, not in the sampler: do not use the exact answer, and please report the spec."


def detect_exact_fault(target: ComparisonTarget, draws: Draws) -> list[Cause]:
    """Compare the spec's log density at those of `draws` that the exact posterior excludes, and at exact draws.

    Args:
        target: The comparison target. Its draws must determine every variable, or nothing is detected.
        draws: A few hundred evenly spaced draws.
    """
    model, quantities = target.model, target.events.quantities
    scenario = model.scenario
    if model.complete_names != model.layout.keys() or scenario.incomplete_cases is not None:
        return []
    if any(quantity.undefined_probability for quantity in quantities):
        return []
    draws = model.complete_draws(draws, model.layout)
    masks = [_find_excluded_draws(quantity, draws[quantity.element]) for quantity in quantities]
    index = int(np.argmax([mask.sum() for mask in masks]))
    if masks[index].sum() < max(MIN_SAMPLED_MASS * len(draws), MIN_POINTS):
        return []
    try:
        exact_draws = target.sampler.sample_draws(len(draws), np.random.default_rng(SEED_ENTROPY))
    except NoExactAnswerError:
        return []
    samples = draws.select_draws(np.flatnonzero(masks[index])), model.complete_draws(exact_draws, model.layout)
    sampled_logp, exact_logp = (float(np.median(compute_spec_logp(scenario, sample.arrays))) for sample in samples)
    sampled_volume, exact_volume = (_estimate_log_volume(target, quantities, sample) for sample in samples)
    log_ratio = sampled_logp - exact_logp
    if not (log_ratio > 0 and log_ratio + sampled_volume - exact_volume > MIN_LOG_MASS_RATIO):
        return []
    key = quantities[index].key
    text = (
        f"The exact side is at fault: {masks[index].mean():.0%} of the draws of {key} lie where the exact answer has "
        f"next to no mass, yet the model's own log density is higher there, by {log_ratio:.3g}."
    )
    return [Cause("exact", (key,), text, REMEDY)]


def _find_excluded_draws(quantity: Quantity, values: np.ndarray) -> BoolArray:
    """Return a mask of the draws in the least probable codes, whose total is at most `MAX_EXACT_MASS`."""
    probabilities = quantity.code_probabilities
    order = np.argsort(probabilities)
    codes = (
        np.fmin(values, len(probabilities) - 1).astype(np.intp)
        if quantity.states
        else np.searchsorted(quantity.cuts, values)
    )
    return np.isin(codes, order[probabilities[order].cumsum() <= MAX_EXACT_MASS])


def _estimate_log_volume(target: ComparisonTarget, quantities: Sequence[Quantity], draws: Draws) -> float:
    """Return the sum of the log interquartile ranges of the continuous stochastic quantities."""
    derived_names = {*target.model.computed_names, *(factor.variable.name for factor in target.model.relations)}
    ranges = [
        np.diff(np.quantile(draws[quantity.element], [0.25, 0.75]))[0]
        for quantity in quantities
        if target.model.layout[quantity.element.name].is_continuous and quantity.element.name not in derived_names
    ]
    return float(np.log(np.maximum(ranges, 1e-300)).sum())
