"""The result of a comparison: `Report` and its record types."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from bayesppl.comparison.array_types import BoolArray, FloatArray, IntArray
from bayesppl.comparison.draws.weights import WeightDiagnostics
from bayesppl.errors import BayespplError
from bayesppl.exact.posterior import Posterior
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.display import Displayable

type Verdict = Literal["agree", "disagree", "inconclusive"]
type CauseKind = Literal[
    "model", "evidence", "impossible", "permuted", "frozen", "unvisited", "chains", "joint", "bias", "slow",
    "exact", "tail", "rare", "weights",
]  # fmt: skip
type OddOneOut = Literal["claim", "exact", "draws", "all"]
type EventKind = Literal["state", "joint", "below", "interval", "density"]

MAX_JSON_EVENTS = 100


class Event(NamedTuple):
    """The test result for one event.

    Attributes:
        kind: "state" for one variable in one state, "below" for `names[0] <= cut`, "interval" for another set of
            values of one variable, "joint" for a cell of several variables, and "density" for a range of a log density.
        names: The posterior keys of the quantities involved.
        states: One state for each name; empty unless all are categorical.
        cut: The threshold of a "below" event, else None.
        description: The label of an event that `states` or `cut` does not describe, else "".
        exact: The exact probability, or its estimate from exact draws.
        sampled: The frequency in the draws.
        error: The Monte Carlo standard error of `sampled - exact`.
        within: The smallest tolerance at which the event passes the equivalence test.
        ess: The effective sample size of the event's indicator.
        disagrees: Whether the event fails the difference test, the stuck-chain test or the support check.
        is_estimated: Whether `exact` is estimated from exact draws.
    """

    kind: EventKind
    names: tuple[str, ...]
    states: tuple[str, ...]
    cut: float | None
    description: str
    exact: float
    sampled: float
    error: float
    within: float
    ess: float
    disagrees: bool
    is_estimated: bool

    @property
    def label(self) -> str:
        """The event as text, such as `rain=yes, wet=no` or `bias <= 0.6`."""
        return self.description or format_event_label(self.names, self.states, self.cut)


def format_event_label(names: tuple[str, ...], states: tuple[str, ...], cut: float | None = None) -> str:
    if cut is not None:
        return f"{names[0]} <= {cut:.6g}"
    return ", ".join(f"{name}={state}" for name, state in zip(names, states, strict=True))


class Cause(NamedTuple):
    """A probable cause of a verdict other than "agree": its kind, variables, description and suggested fix."""

    kind: CauseKind
    names: tuple[str, ...]
    text: str
    remedy: str


class ClaimResult(NamedTuple):
    """One claim beside the exact answer and the draws.

    Attributes:
        key: The claimed quantity.
        claim: The number or distribution as written.
        statistic: What the three numbers measure. For a distribution, the CDF where it differs most.
        claimed: Its value according to the claim.
        exact: Its exact value; None for a moment that does not exist.
        sampled: Its value in the draws; None if they lack the quantity.
        is_distribution: Whether a whole distribution is claimed.
        is_correct: Whether the claim matches the exact answer.
        mistake: A common mistake that produces a wrong claim, if one does.
    """

    key: str
    claim: str
    statistic: str
    claimed: float
    exact: float | None
    sampled: float | None
    is_distribution: bool
    is_correct: bool
    mistake: str | None

    def format_claimed(self) -> str:
        """Return the claimed number, with the distribution that implies it if there is one."""
        return f"{self.claimed:.7g} as under {self.claim}" if self.is_distribution else self.claim


class MixingDiagnostics(NamedTuple):
    """ArviZ's ESS and R-hat of one quantity over the first `draws` draws. Both are None for constant chains."""

    ess: float | None
    rhat: float | None
    draws: int


class RunningEstimate(NamedTuple):
    """`estimates[k]` is the frequency of `event` in the first `draws[k]` draws."""

    event: Event
    draws: IntArray
    estimates: FloatArray


class PairTable(NamedTuple):
    """The joint distribution of two quantities. The arrays have one axis for each, with the cells in `labels`."""

    names: tuple[str, ...]
    labels: tuple[Sequence[str], ...]
    exact: FloatArray
    sampled: FloatArray
    disagrees: BoolArray


class InterimSummary(NamedTuple):
    """The draw count and the largest equivalence bound at one interim analysis."""

    draws: int
    within: float


@dataclass(frozen=True)
class SamplerRun:
    """Metadata of the sampling that `check` performed.

    Attributes:
        sampler: "block", "pymc", or the name of the user's function.
        description: The sampling method, as shown in the report.
        independent: Whether the draws are independent by construction.
        seed: The seed that reproduces the run.
        max_cells: The `max_cells` argument of `check`.
        seconds: The time spent sampling and counting events.
        timed_out: Whether `max_seconds` expired while the verdict was "inconclusive".
        logp_point_count: The number of points at which the model's and the spec's log-probabilities were compared.
        phase_seconds: The time spent in each phase, such as "solving", "warming up" and "sampling".
    """

    sampler: str
    description: str
    independent: bool
    seed: int
    max_cells: int | None
    seconds: float
    timed_out: bool
    logp_point_count: int
    phase_seconds: Mapping[str, float]


@dataclass(frozen=True, eq=False, repr=False)
class Report(Displayable):
    """The verdict of `check` or `compare`, with its supporting statistics.

    Attributes:
        verdict: "agree", "disagree" or "inconclusive".
        reason: A one-sentence explanation of the verdict.
        causes: Probable causes, most likely first; empty for "agree".
        tolerance: The requested equivalence margin, as an absolute difference in probability.
        within: The smallest tolerance at which every event passes the equivalence test.
        draws: The total number of draws.
        chains: The total number of chains.
        draws_needed: For "inconclusive", the estimated total draw count that reaches `tolerance`, if there is one.
        events: All tested events, worst first.
        sampled: Estimates of the queried variables that the draws contain, shaped like `posterior.to_dict()`.
        compared: The keys of the compared quantities.
        computed: The compared derived variables that were computed from the draws.
        not_compared: The names of the unobserved variables that were not compared.
        unvisited: States of positive probability that occur in no draw, most probable first.
        notes: Remarks on how the draws were read and on incomplete coverage.
        mixing: Diagnostics of the slowest-mixing quantities, lowest ESS first.
        divergences: The number of divergent transitions, or None if the sampler records none.
        weights: The effective size and Pareto k of importance weights, or None for unweighted draws.
        reference_draws: The number of exact or trusted draws from which probabilities were estimated.
        worst_pair: The pair of quantities with the worst joint event, or None if no pair was compared.
        interim_analyses: One summary for each interim analysis.
        running: Running estimates of the worst events.
        thinned: A few thousand draws of each numeric quantity, for density plots.
        run: Sampling metadata for `check`; None for `compare`.
        scenario: The scenario as passed by the caller.
        posterior: The exact posterior of the queried variables; None if the time ran out while solving.
        claims: The result of each claim in `expect` or `expected`.
        odd_one_out: Which of claim, exact answer and draws differs from the others; None if none does or nothing
            is claimed.
        reference_label: "reference" if `posterior` and each event's `exact` are estimates from trusted draws.
    """

    verdict: Verdict
    reason: str
    causes: tuple[Cause, ...]
    tolerance: float
    within: float
    draws: int
    chains: int
    draws_needed: int | None
    events: tuple[Event, ...]
    sampled: Mapping[str, Any]
    compared: tuple[str, ...]
    computed: tuple[str, ...]
    not_compared: tuple[str, ...]
    unvisited: tuple[Event, ...]
    notes: tuple[str, ...]
    mixing: Mapping[str, MixingDiagnostics]
    divergences: int | None
    weights: WeightDiagnostics | None
    reference_draws: int
    worst_pair: PairTable | None
    interim_analyses: tuple[InterimSummary, ...]
    running: tuple[RunningEstimate, ...]
    thinned: Mapping[str, FloatArray]
    run: SamplerRun | None
    scenario: Scenario
    posterior: Posterior | None
    claims: tuple[ClaimResult, ...] = ()
    odd_one_out: OddOneOut | None = None
    reference_label: Literal["exact", "reference"] = "exact"

    @property
    def seed(self) -> int | None:
        """The seed with which `check` reproduces this run; None for `compare`."""
        return None if self.run is None else self.run.seed

    def get_posterior(self) -> Posterior:
        """Return `posterior`, or raise BayespplError if the time ran out before it was computed."""
        if self.posterior is None:
            raise BayespplError("the time ran out before the scenario was solved; allow more with max_seconds")
        return self.posterior

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `check --json` prints."""
        posterior = self.posterior
        return {
            "verdict": self.verdict,
            "reason": self.reason,
            "causes": [cause._asdict() | {"names": list(cause.names)} for cause in self.causes],
            "claims": [claim._asdict() for claim in self.claims],
            "odd_one_out": self.odd_one_out,
            "posterior": None if posterior is None else posterior.to_dict(),
            "log_evidence": None if posterior is None else _encode_float(posterior.log_evidence),
            "sampled": dict(self.sampled),
            "method": None if posterior is None else posterior.method,
            "exact_error": None if posterior is None else float(posterior.error),
            "tolerance": self.tolerance,
            "within": self.within,
            "draws": self.draws,
            "chains": self.chains,
            "draws_needed": self.draws_needed,
            "sampler": None if self.run is None else self.run.sampler,
            "independent": None if self.run is None else self.run.independent,
            "seed": self.seed,
            **({"phase_seconds": dict(self.run.phase_seconds)} if self.run and self.run.timed_out else {}),
            "divergences": self.divergences,
            "weights": None if self.weights is None else self.weights._asdict(),
            "reference_draws": self.reference_draws,
            "event_count": len(self.events),
            "worst_events": [_encode_event(event) for event in self.events[:MAX_JSON_EVENTS]],
            "compared": list(self.compared),
            "computed": list(self.computed),
            "not_compared": list(self.not_compared),
            "unvisited": [event.label for event in self.unvisited],
            "mixing": {
                name: {"ess": _encode_float(ess), "rhat": _encode_float(rhat), "draws": draws}
                for name, (ess, rhat, draws) in self.mixing.items()
            },
            "notes": list(self.notes),
        }


def round_up_bound(bound: float) -> float:
    """Round an upper bound up for display, so that the displayed value is still a bound.

    Args:
        bound: A non-negative number.

    Returns:
        `bound` rounded up to two significant digits.
    """
    unit = 10.0 ** (math.floor(math.log10(bound)) - 1) if bound > 0 else 1.0
    return float(f"{math.ceil(bound / unit - 1e-9) * unit:.2g}")


def _encode_event(event: Event) -> dict[str, object]:
    fields = ("exact", "sampled", "error", "within", "ess", "disagrees", "is_estimated")
    return {"event": event.label} | {field: getattr(event, field) for field in fields}


def _encode_float(value: float | None) -> float | None:
    """Return None for infinity and NaN, which JSON cannot represent."""
    return float(value) if value is not None and math.isfinite(value) else None
