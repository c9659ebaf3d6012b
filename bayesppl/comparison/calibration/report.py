"""The result of `calibrate_sampler`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from bayesppl.comparison.calibration.quantities import LOG_LIKELIHOOD, LOG_PRIOR
from bayesppl.comparison.calibration.ranks import FALSE_AGREEMENT_RATE, FALSE_ALARM_RATE
from bayesppl.comparison.report import Verdict
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.display import Displayable


class QuantityCalibration(NamedTuple):
    """The ranks of one test quantity, and its interval with the most significant error in coverage.

    Attributes:
        histogram: The number of true values in each of 20 intervals of equal posterior probability, lowest first.
        interval: The lower and the upper quantile level of the interval.
        coverage: The fraction of the replicates in which it contains the true value.
        within: An upper confidence bound on the error in coverage of all the quantity's intervals.
        ess: The harmonic mean of the effective sample sizes; None if the draws are constant in every replicate.
        disagrees: Whether the error is significant.
    """

    histogram: tuple[int, ...]
    interval: tuple[float, float]
    coverage: float
    within: float
    ess: float | None
    disagrees: bool

    @property
    def nominal(self) -> float:
        """The posterior probability of `interval`."""
        return round(self.interval[1] - self.interval[0], 10)

    def format_interval(self) -> str:
        """Return "central 90%" or "lowest 25%"."""
        return f"{'central' if self.interval[0] else 'lowest'} {self.nominal:.0%}"


def format_disagreement(key: str, quantity: QuantityCalibration) -> str:
    """Return the sentences that state how the draws of the quantity `key` are miscalibrated."""
    is_excess = quantity.coverage > quantity.nominal
    fault = ("too narrow", "too wide")[is_excess] if quantity.interval[0] else ("too low", "too high")[is_excess]
    description = f"the {key}" if key in (LOG_LIKELIHOOD, LOG_PRIOR) else key
    hint = " A sampler that ignores data has this fault." if (key, fault) == (LOG_LIKELIHOOD, "too low") else ""
    return (
        f"The draws of {description} are {fault}: the true value lies in their {quantity.format_interval()} "
        f"in {quantity.coverage:.1%} of the replicates.{hint}"
    )


@dataclass(frozen=True, eq=False, repr=False)
class CalibrationReport(Displayable):
    """The verdict of `calibrate_sampler`, with its supporting statistics.

    Attributes:
        verdict: "agree", "disagree" or "inconclusive".
        reason: What the verdict asserts.
        tolerance: The requested equivalence margin, as an absolute difference in coverage probability.
        within: The smallest tolerance at which every interval passes the equivalence test.
        replicates: The number of simulated data sets.
        draws: The draws per chain that the last replicate requested.
        quantities: The result of each test quantity by key, worst first.
        not_compared: The unobserved variables that have elements that the draws do not determine.
        divergences: The number of divergent transitions, or None if the sampler records none.
        notes: Remarks on the draws and on the scope of the test.
        sampler: The sampler's name.
        seed: The seed that reproduces this run.
        seconds: The elapsed time.
        scenario: The scenario that was simulated.
        false_alarm_rate: The bound on the probability of "disagree" for a correct sampler.
        false_agreement_rate: The bound on the probability of "agree" if an error in coverage exceeds `tolerance`.
    """

    verdict: Verdict
    reason: str
    tolerance: float
    within: float
    replicates: int
    draws: int
    quantities: Mapping[str, QuantityCalibration]
    not_compared: tuple[str, ...]
    divergences: int | None
    notes: tuple[str, ...]
    sampler: str
    seed: int
    seconds: float
    scenario: Scenario
    false_alarm_rate: float = FALSE_ALARM_RATE
    false_agreement_rate: float = FALSE_AGREEMENT_RATE

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `calibrate --json` prints."""
        scalar_names = "verdict", "reason", "tolerance", "within", "false_alarm_rate", "false_agreement_rate"
        run_names = "replicates", "draws", "sampler", "seed", "divergences"
        return {name: getattr(self, name) for name in (*scalar_names, *run_names)} | {
            "quantities": {
                key: item._asdict() | {"histogram": list(item.histogram), "interval": list(item.interval)}
                for key, item in self.quantities.items()
            },
            "not_compared": list(self.not_compared),
            "notes": list(self.notes),
        }
