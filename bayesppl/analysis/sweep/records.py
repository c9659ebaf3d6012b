"""The records that `sweep` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesppl.analysis.json_conversion import convert_to_json
from bayesppl.errors import BayespplError, format_unknown_name_error
from bayesppl.utils.display import Displayable

if TYPE_CHECKING:
    from pandas import DataFrame

    from bayesppl.spec.scenario import Scenario


@dataclass(frozen=True)
class ModeChange:
    """As the parameter rises through `value`, the most probable state of `variable` goes from `before` to `after`.

    Both states have `probability` there. `value` lies between `low` and `high`, and is None if the parameter
    cannot take the values between them.
    """

    variable: str
    value: float | None
    before: str
    after: str
    probability: float | None
    low: float
    high: float


@dataclass(frozen=True, repr=False, eq=False)
class Sweep(Displayable):
    """The posterior over a grid of parameter values: `sweep[name][state]` has one probability for each of `values`.

    A variable in `numeric` has the keys "mean", "sd", "2.5%" and "97.5%" instead of states. `gaps` maps each
    value with no answer, whose entries are NaN, to the reason. `current` is the parameter's value in the
    scenario.
    """

    scenario: Scenario
    path: str
    current: float
    values: np.ndarray
    answers: Mapping[str, Mapping[str, np.ndarray]]
    numeric: frozenset[str]
    log_evidence: np.ndarray
    changes: tuple[ModeChange, ...]
    gaps: Mapping[float, str]

    def __getitem__(self, name: str) -> Mapping[str, np.ndarray]:
        if name not in self.answers:
            raise BayespplError(
                format_unknown_name_error("the sweep did not follow", name, self.answers, "Ask for it. Followed")
            )
        return self.answers[name]

    def rank_variables(self) -> list[str]:
        """Return the names, first those whose most probable state changes, then by decreasing variation."""
        changing = {change.variable for change in self.changes}
        return sorted(self.answers, key=lambda name: (name not in changing, -round(self._compute_variation(name), 9)))

    def to_frame(self) -> DataFrame:
        """A row for each value, with columns such as "person=Alex", "bias mean" and "log_evidence"."""
        import pandas as pd

        columns = {
            f"{name} {cell}" if name in self.numeric else f"{name}={cell}": numbers
            for name, answer in self.answers.items()
            for cell, numbers in answer.items()
        }
        return pd.DataFrame(columns | {"log_evidence": self.log_evidence}, pd.Index(self.values, name=self.path))

    def to_dict(self) -> dict[str, Any]:
        """Return JSON data, with None for NaN and for the log of zero."""
        return convert_to_json({
            "path": self.path,
            "current": self.current,
            "values": self.values,
            "posterior": self.answers,
            "log_evidence": self.log_evidence,
            "changes": self.changes,
            "gaps": [{"value": value, "reason": reason} for value, reason in self.gaps.items()],
        })  # fmt: skip

    def _compute_variation(self, name: str) -> float:
        """Return the largest range of a probability, or that of the interval's midpoint relative to its full extent."""
        cells = np.array(list(self.answers[name].values()))
        cells = cells[:, ~np.isnan(cells).all(axis=0)]
        if name not in self.numeric:
            return float(np.ptp(cells, axis=1).max())
        return float(np.ptp(cells[2:].mean(axis=0)) / (np.ptp(cells[2:]) or 1))
