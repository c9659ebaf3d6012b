"""The records that `explain` returns. Their field names are the keys of `explain --json`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bayesppl.analysis.explain.binning import is_single_value
from bayesppl.analysis.json_conversion import convert_to_json
from bayesppl.analysis.probability_value import ProbabilityValue
from bayesppl.errors import BayespplError, format_unknown_name_error
from bayesppl.utils.display import Displayable

if TYPE_CHECKING:
    from bayesppl.exact.posterior import Posterior
    from bayesppl.spec.scenario import Scenario

StateProbabilities = Mapping[str, ProbabilityValue]


@dataclass(frozen=True)
class Belief:
    """A marginal distribution.

    For a numeric quantity, `states` holds bins, and the moments are set where they exist.
    """

    states: StateProbabilities
    mean: float | None = None
    sd: float | None = None


@dataclass(frozen=True)
class UpdateStep:
    """The marginal after one more evidence item.

    `evidence` is the joint probability of this item and those before it.
    """

    finding: str
    belief: Belief
    evidence: ProbabilityValue
    is_event: bool
    otherwise: str


@dataclass(frozen=True)
class Influence:
    """The marginal without one evidence item, and the change that adding the item causes.

    `change` is NaN if the mean does not exist without the item.
    """

    finding: str
    without: Belief
    change: float


@dataclass(frozen=True)
class Sensitivity:
    """`slope` is the derivative of the posterior probability by the cell at `path`, under proportional co-variation."""

    path: str
    value: float
    slope: float

    @property
    def effect(self) -> float:
        """The derivative by the log odds of the cell."""
        return self.slope * self.value * (1 - self.value)


@dataclass(frozen=True)
class TotalProbabilityTerm:
    """One joint state of the summed variables, with its probability and the marginal conditional on it."""

    states: tuple[str, ...]
    weight: ProbabilityValue
    conditional: StateProbabilities


@dataclass(frozen=True)
class TotalProbability:
    """A marginal as a sum over the joint states of the variables in `over`."""

    over: tuple[str, ...]
    terms: tuple[TotalProbabilityTerm, ...]


@dataclass(frozen=True)
class NaturalFrequencies:
    """Of `total` cases, `cases[state]` are in a state, and `showing[state]` of those match the evidence."""

    total: int
    cases: Mapping[str, int]
    showing: Mapping[str, int]
    is_rounded: bool


@dataclass(frozen=True, repr=False)
class Derivation(Displayable):
    """Bayes' rule for one quantity: prior × likelihood = product, and product / evidence = posterior.

    `prior` is None and `likelihood` is empty if only the posterior has an exact answer. `influences` (largest
    first) and `sensitivities` refer to the probability of the state `followed`, or to a numeric quantity's mean.
    """

    name: str
    is_numeric: bool
    prior: Belief | None
    likelihood: StateProbabilities
    product: StateProbabilities
    evidence: ProbabilityValue
    posterior: Belief
    followed: str
    frequencies: NaturalFrequencies | None
    average: TotalProbability | None
    steps: tuple[UpdateStep, ...]
    influences: tuple[Influence, ...]
    sensitivities: tuple[Sensitivity, ...]

    def format_label(self, state: str) -> str:
        """Return a label such as `person=Alex`, `bias up to 0.5` or `bias from 0.5 to 0.6`."""
        if not self.is_numeric or is_single_value(state):
            return f"{self.name}={state}"
        return f"{self.name} {state}" if state[0].isalpha() else f"{self.name} from {state}"


@dataclass(frozen=True, repr=False, eq=False)
class Explanation(Displayable):
    """The derivation of a scenario's posterior.

    Attributes:
        prior: The marginals without evidence; None if they have no exact answer.
        findings: Labels of the evidence items.
        workings: The derivation of each selected variable.
        ranked_keys: All scalar keys, by decreasing distance between prior and posterior.
        updates: The conjugate updates.
    """

    scenario: Scenario
    prior: Posterior | None
    posterior: Posterior
    evidence: ProbabilityValue
    findings: tuple[str, ...]
    workings: Mapping[str, Derivation]
    ranked_keys: tuple[str, ...]
    updates: tuple[Any, ...]

    def __getitem__(self, name: str) -> Derivation:
        if name not in self.workings:
            raise BayespplError(
                format_unknown_name_error("there is no working for", name, self.workings, "Ask for it. Explained")
            )
        return self.workings[name]

    def to_dict(self) -> dict[str, Any]:
        """Return JSON data. A ProbabilityValue becomes its `value`, its `log` and, if known, its `exact` fraction."""
        return convert_to_json({
            "posterior": self.posterior.to_dict(),
            "log_evidence": self.evidence.log,
            "findings": self.findings,
            "workings": self.workings,
            "updates": self.updates,
        })  # fmt: skip
