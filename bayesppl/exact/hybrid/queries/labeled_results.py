"""Mappings from element labels or table cell names to lazily computed results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from bayesppl.errors import MAX_LISTED_NAMES, BayespplError, format_unknown_name_error
from bayesppl.exact.posterior import StateProbabilities
from bayesppl.spec.ir.variables import Variable

# A row number, or the name of a group or a table cell.
type Label = int | str


class LabeledResults[Result](Mapping[Label, Result]):
    """A read-only mapping that calls `compute_result` with the position of a label on each lookup."""

    def __init__(self, name: str, labels: Sequence[Label], compute_result: Callable[[int], Result]) -> None:
        self._name, self._labels, self.get_by_position = name, labels, compute_result

    @cached_property
    def _positions(self) -> Mapping[Label, int]:
        return {label: position for position, label in enumerate(self._labels)}

    def __getitem__(self, label: Label) -> Result:
        if label not in self:
            raise UnknownLabelError(
                format_unknown_name_error(f"{self._name} has no element", label, map(str, self._labels), "It has")
            )
        return self.get_by_position(int(label) if isinstance(self._labels, range) else self._positions[str(label)])

    def __contains__(self, label: object) -> bool:
        """Match group labels by their text, so that 7 and "7" are the same key."""
        return label in self._labels if isinstance(self._labels, range) else str(label) in self._positions

    def __iter__(self) -> Iterator[Label]:
        return iter(self._labels)

    def __len__(self) -> int:
        return len(self._labels)

    def __repr__(self) -> str:
        entries = ", ".join(f"{label!r}: {self[label]!r}" for label in self._labels[:MAX_LISTED_NAMES])
        return f"{{{entries}{', ...' * (len(self) > MAX_LISTED_NAMES)}}}"


class UnknownLabelError(BayespplError, KeyError):
    """A label that the mapping does not contain. Unlike a plain KeyError, its message is not quoted."""

    __str__ = BayespplError.__str__


class LabeledStateProbabilities(LabeledResults[StateProbabilities]):
    """State probabilities by element label. `array` holds all of them, with axes (element, state)."""

    def __init__(
        self,
        variable: Variable,
        labels: Sequence[Label],
        array: np.ndarray,
        compute_undefined_probability: Callable[[int], float],
    ) -> None:
        super().__init__(variable.name, labels, self._get_row)
        self._states, self.array = variable.states, array
        self._compute_undefined_probability = compute_undefined_probability

    def _get_row(self, position: int) -> StateProbabilities:
        probabilities = StateProbabilities(zip(self._states, self.array[position].tolist(), strict=True))
        probabilities.undefined_probability = self._compute_undefined_probability(position)
        return probabilities
