"""Scenarios and reference draws for the comparison tests, generated without the product's samplers."""

import numpy as np

import bayesppl as bp


def build_independent_scenario(**marginals):
    """Return a scenario of independent variables with the states a, b, c, ... and the given probabilities."""
    return bp.Scenario.from_dict(
        {"variables": {name: {"p": dict(zip("abcdefgh", p, strict=False))} for name, p in marginals.items()}}
    )


def sample_categorical(rng, p, draws=50_000, chains=4):
    return rng.choice(len(p), (chains, draws), p=p)


def sample_sticky_chains(rng, p, stay_probability, draws, chains=4):
    """Return chains in which a step keeps the state with `stay_probability`, and is otherwise an independent draw."""
    source_indices = np.where(rng.random((chains, draws)) < stay_probability, 0, np.arange(draws))
    return np.take_along_axis(
        sample_categorical(rng, p, draws, chains), np.maximum.accumulate(source_indices, axis=1), axis=1
    )


def sample_sprinkler(rng, draws=50_000, chains=4, wet=True):
    """Sample the sprinkler network by rejection, conditional on wet grass if `wet`. State 0 is yes."""
    size = 2 * draws * chains + 100
    cloudy = rng.random(size) < 0.5
    sprinkler = rng.random(size) < np.where(cloudy, 0.1, 0.5)
    rain = rng.random(size) < np.where(cloudy, 0.8, 0.2)
    is_accepted = (rng.random(size) < 1 - 0.1 ** (sprinkler * 1.0 + rain)) | (not wet)
    values = {"cloudy": cloudy, "sprinkler": sprinkler, "rain": rain}
    return {name: 1 - samples[is_accepted][: draws * chains].reshape(chains, draws) for name, samples in values.items()}


def get_outcome(report):
    return report.verdict, *(cause.kind for cause in report.causes[:1])
