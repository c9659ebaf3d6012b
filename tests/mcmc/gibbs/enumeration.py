"""Reference distributions by exhaustive enumeration, and a goodness-of-fit test against them."""

from itertools import product

import numpy as np
from scipy.special import softmax
from scipy.stats import chi2

from bayesppl.mcmc.libraries import pytensor


def enumerate_log_probabilities(model, supports, **fixed_values):
    """Return all joint states of `supports` (name -> (values, shape)), flattened, and PyMC's logp of each."""
    with pytensor.config.change_flags(cxx=""):
        logp = model.compile_logp(mode="FAST_COMPILE")
    axes = [values for values, shape in supports.values() for _ in range(int(np.prod(shape)))]
    offsets = np.cumsum([int(np.prod(shape)) for _, shape in supports.values()])[:-1]
    states, log_probabilities = np.array(list(product(*axes))), []
    for state in states:
        parts = zip(supports.items(), np.split(state, offsets), strict=True)
        point = {name: part.reshape(shape) for (name, (_, shape)), part in parts}
        with np.errstate(all="ignore"):
            log_probabilities.append(logp(point | fixed_values))
    return states, np.array(log_probabilities)


def evaluate_factors(states, factors, noisy_ors=(), dynamic_values=None):
    """Return the log product of the factors at each row of `states`, which holds state indices."""
    total = np.zeros(len(states))
    for scope, log_values, is_dynamic in factors:
        total += (dynamic_values[log_values] if is_dynamic else log_values)[tuple(states[:, scope].T)]
    for causes, log_inhibitions, effect, log_values in noisy_ors:
        inhibition = np.exp(sum(table[states[:, cause]] for cause, table in zip(causes, log_inhibitions, strict=True)))
        active, inhibited = np.exp(log_values[:, 0 if effect is None else states[:, effect]])
        with np.errstate(divide="ignore"):
            total += np.log((1 - inhibition) * active + inhibition * inhibited)
    return total


def assert_matches_distribution(draws, states, log_probabilities):
    """Assert that independent `draws`, with axes (draw, element), lie in the support and pass a chi-square test."""
    indices = {tuple(state): index for index, state in enumerate(np.asarray(states).tolist())}
    visited, counts = np.unique(draws, axis=0, return_counts=True)
    observed, expected = np.zeros(len(indices)), softmax(log_probabilities) * len(draws)
    observed[[indices[tuple(state)] for state in visited.tolist()]] = counts
    assert not observed[np.asarray(log_probabilities) == -np.inf].any()
    is_rare = expected < 10
    observed = np.append(observed[~is_rare], observed[is_rare].sum())
    expected = np.append(expected[~is_rare], expected[is_rare].sum())
    statistic = ((observed - expected) ** 2 / np.maximum(expected, 3)).sum()
    assert chi2.sf(statistic, len(expected)) > 1e-6
