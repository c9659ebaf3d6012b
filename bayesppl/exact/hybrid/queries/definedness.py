"""Queries on barren elements, which have no evidence at or below them, whose parameters may be invalid.

Such an element is undefined wherever its parameters, or those of a barren ancestor, are invalid. Its marginal is
conditional on being defined, so it comes from a model of its own, which no other query uses.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import numpy as np

from bayesppl.errors import BayespplError, NoExactAnswerError, format_name_list
from bayesppl.exact.hybrid.engine.decomposition import group_element_indices
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.model.nodes import ElementIndices, ElementKey, LoweredModel
from bayesppl.exact.hybrid.model.pruning import find_possibly_undefined
from bayesppl.exact.hybrid.model.read_guards import guard_unread_variables
from bayesppl.exact.hybrid.queries.dispatcher import QueryDispatcher
from bayesppl.exact.hybrid.queries.lazy_marginal import LazyMarginal, Moments

# The relative rounding error of a log normalizer.
_ROUNDING_ERROR = 1e-14


def _get_missing_moments() -> Moments:
    return None, None


def _raise_undefined_error(elements: Sequence[ElementKey]) -> NoReturn:
    names = format_name_list(dict.fromkeys(get_spec_name(name) for name, _ in elements))
    raise BayespplError(f"the parameters of {names} are invalid on the whole posterior; check their expressions")


class DefinednessRouter:
    """Selects the dispatcher in which the queried elements are defined.

    Args:
        model: The lowered model.
        queried: The elements that are expected to be queried.

    Attributes:
        base: The dispatcher of the evidence, and of every element that is always defined.
    """

    def __init__(self, model: LoweredModel, queried: ElementIndices) -> None:
        intervals = IntervalAnalysis(model)
        self._masks = find_possibly_undefined(model, intervals)
        defined = {name: indices for name, indices in queried.items() if name not in self._masks}
        self.base = QueryDispatcher(model, defined, intervals)
        self._dispatchers: dict[tuple[ElementKey, ...], QueryDispatcher] = {}
        self._shared_dispatchers: dict[str, QueryDispatcher | None] = {}
        self._used_dispatchers: dict[QueryDispatcher, None] = {}

    @property
    def error(self) -> float:
        """The estimated error of any probability computed so far."""
        return self.base.error + max((dispatcher.error for dispatcher in self._used_dispatchers), default=0.0)

    @property
    def dispatchers(self) -> list[QueryDispatcher]:
        """The dispatchers that have answered a query."""
        return [self.base, *self._used_dispatchers]

    def is_always_defined(self, name: str) -> bool:
        """Return True if every element of `name` is provably defined on the whole posterior."""
        return name not in self._masks

    def _select_possibly_undefined(self, elements: Sequence[ElementKey]) -> tuple[ElementKey, ...]:
        return tuple(
            sorted((name, index) for name, index in elements if name in self._masks and self._masks[name][index])
        )

    def _build_dispatcher(self, indices: ElementIndices) -> QueryDispatcher:
        return QueryDispatcher(guard_unread_variables(self.base.model.require_defined(indices), self._masks), indices)

    def _find_shared_dispatcher(self, name: str) -> QueryDispatcher | None:
        """Return one dispatcher for all elements of `name`, if they are undefined with negligible probability."""
        if name not in self._shared_dispatchers:
            self._shared_dispatchers[name] = None
            try:
                dispatcher = self._build_dispatcher({name: np.flatnonzero(self._masks[name])})
                if not self._compute_excluded_mass(dispatcher):
                    self._shared_dispatchers[name] = dispatcher
            except NoExactAnswerError:  # A single element can still be tractable.
                pass
        return self._shared_dispatchers[name]

    def select_dispatcher(self, elements: Sequence[ElementKey]) -> QueryDispatcher:
        """Return the dispatcher of the posterior given that all `elements` are defined."""
        if not (key := self._select_possibly_undefined(elements)):
            return self.base
        if key not in self._dispatchers:
            name = key[0][0]
            is_shareable = len(key) == 1 and np.count_nonzero(self._masks[name]) > 1
            shared = self._find_shared_dispatcher(name) if is_shareable else None
            self._dispatchers[key] = shared or self._build_dispatcher(group_element_indices(key))
            self._used_dispatchers[self._dispatchers[key]] = None
        return self._dispatchers[key]

    def require_dispatcher(self, elements: Sequence[ElementKey]) -> QueryDispatcher:
        """Like `select_dispatcher`, but raise BayespplError if `elements` are never all defined."""
        dispatcher = self.select_dispatcher(elements)
        if not dispatcher.log_normalizer > -math.inf:
            _raise_undefined_error(self._select_possibly_undefined(elements))
        return dispatcher

    def _compute_excluded_mass(self, dispatcher: QueryDispatcher) -> float:
        """Return the posterior mass that `dispatcher` excludes, or 0 if that is within the error of the normalizers."""
        mass = -math.expm1(min(dispatcher.log_normalizer - self.base.log_normalizer, 0.0))
        rounding_error = _ROUNDING_ERROR * (1 + abs(self.base.log_normalizer))
        return mass if mass > rounding_error + dispatcher.error + self.base.error else 0.0

    def compute_undefined_probability(self, name: str, element_index: int) -> float:
        """Return the posterior probability that the element is undefined."""
        dispatcher = self.select_dispatcher([(name, element_index)])
        return 0.0 if dispatcher is self.base else self._compute_excluded_mass(dispatcher)

    def is_never_defined(self, name: str, element_index: int) -> bool:
        """Return whether the element is undefined on the whole posterior."""
        return not self.select_dispatcher([(name, element_index)]).log_normalizer > -math.inf

    def get_marginal(self, name: str, element_index: int) -> LazyMarginal:
        """Return the marginal of a numeric element, given that it is defined."""
        element = name, element_index
        if not self._select_possibly_undefined([element]):
            return self.base.get_marginal(*element)
        with np.errstate(all="ignore"):
            probability = self.compute_undefined_probability(*element)
        if self.is_never_defined(*element):
            is_integer = self.base.model.nodes[name].is_integer
            return LazyMarginal(_get_missing_moments, partial(_raise_undefined_error, [element]), is_integer, 1.0)
        marginal = self.select_dispatcher([element]).get_marginal(*element)
        marginal.undefined_probability = probability
        return marginal
