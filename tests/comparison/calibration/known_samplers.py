"""Cheap samplers with known faults, for models whose posteriors have closed forms."""

from dataclasses import dataclass

import numpy as np
from scipy import signal, special

import bayesppl as bp
from bayesppl.comparison.calibration.ranks import ANALYSIS_SCHEDULE, BIN_COUNT, analyze_coverage

ROW_COUNT = 3
NORMAL_MEAN = bp.Scenario.from_dict(
    {
        "data": [{"y": 0.0}] * ROW_COUNT,
        "variables": {"mu": {"dist": "Normal(mu=0, sigma=1)"}, "y": {"per": "row", "dist": "Normal(mu=mu, sigma=1)"}},
    }
)
DIAGNOSIS = bp.Scenario.from_dict(
    {
        "variables": {
            "ill": {"p": {"yes": 0.3, "no": 0.7}},
            "test": {"given": "ill", "p": {"yes": {"pos": 0.9, "neg": 0.1}, "no": {"pos": 0.1, "neg": 0.9}}},
        },
        "observe": {"test": "pos"},
    }
)


def simulate_analyses(error, rng):
    """Yield the interim analyses of ranks whose lower half has the probability 0.5 + `error`."""
    probabilities = np.repeat([1 + 2 * error, 1 - 2 * error], BIN_COUNT // 2) / BIN_COUNT
    for histogram in rng.multinomial(np.diff((0, *ANALYSIS_SCHEDULE)), probabilities).cumsum(axis=0):
        yield analyze_coverage(histogram[None], np.zeros(1))


def draw_normal_chain(draws, seed, autocorrelation):
    """Return a stationary AR(1) chain with standard normal marginals, with axes (1, draw)."""
    innovations = np.random.default_rng(seed).standard_normal((1, draws))
    innovations[:, 1:] *= np.sqrt(1 - autocorrelation**2)
    return signal.lfilter([1], [1, -autocorrelation], innovations)


@dataclass(frozen=True)
class NormalMeanSampler:
    """Samples NORMAL_MEAN. `bias` is in posterior standard deviations."""

    bias: float = 0.0
    variance_ratio: float = 1.0
    autocorrelation: float = 0.0
    ignores_data: bool = False

    def __call__(self, scenario, draws, seed):
        values = scenario.observations["y"].values[: 0 if self.ignores_data else None]
        precision = 1 + len(values)
        scores = self.bias + np.sqrt(self.variance_ratio) * draw_normal_chain(draws, seed, self.autocorrelation)
        return {"mu": values.sum() / precision + scores / np.sqrt(precision)}


@dataclass(frozen=True)
class DiagnosisSampler:
    """Samples DIAGNOSIS, where most draws are tied with the true value."""

    autocorrelation: float = 0.0
    ignores_data: bool = False

    def __call__(self, scenario, draws, seed):
        probability = 0.3 if self.ignores_data else (27 / 34, 3 / 66)[scenario.evidence["test"].value]
        return {
            "ill": np.where(
                special.ndtr(draw_normal_chain(draws, seed, self.autocorrelation)) < probability, "yes", "no"
            )
        }
