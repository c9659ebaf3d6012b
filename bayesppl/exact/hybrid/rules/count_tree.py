"""Belief propagation on a forest of integer variables, whose factors are tables, sums and maps.

A variable is a number, and its states are 0 to `size - 1`. Messages are logarithms with axes (batch, state), where the
batch axis may have length 1.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate

import numpy as np

from bayesppl.exact.contraction.sampling import draw_from_columns
from bayesppl.exact.hybrid.model.evaluator import compute_log_sum_exp
from bayesppl.exact.hybrid.rules.convolution import Rounding, convolve_log_weights

# The message from each variable in a factor's scope, by position. That of the recipient is not read.
type Incoming = Sequence[np.ndarray]


class TreeFactor(ABC):
    """A non-negative function of the variables in `scope`, whose numbers of states are `shape`."""

    def __init__(self, scope: Sequence[int], shape: Sequence[int]) -> None:
        self.scope, self.shape = tuple(scope), tuple(shape)

    @abstractmethod
    def compute_message(self, target: int, incoming: Incoming, rounding: Rounding) -> np.ndarray:
        """Return the message to the variable at the position `target`."""

    @abstractmethod
    def draw_states(
        self, given: int, states: np.ndarray, incoming: Incoming, members: np.ndarray, rng: np.random.Generator
    ) -> dict[int, np.ndarray]:
        """Return states (draw,) by position, given the `states` at the position `given`."""


def _select_rows(array: np.ndarray, members: np.ndarray) -> np.ndarray:
    return array[members] if len(array) > 1 else array


def draw_from_log_weights(
    compute_log_weights: Callable[[np.ndarray], np.ndarray], size: int, columns: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw one of `size` states for each of `columns`, given a function from columns to log weights (column, state)."""
    distinct, inverse = np.unique(columns, return_inverse=True)

    def compute_weights(indices: np.ndarray) -> np.ndarray:
        log_weights = np.broadcast_to(compute_log_weights(distinct[indices]), (len(indices), size))
        return np.exp(log_weights - log_weights.max(axis=1, keepdims=True)).T

    return draw_from_columns(compute_weights, (size, len(distinct)), inverse, rng)


class TableFactor(TreeFactor):
    """A dense factor. `log_table` broadcasts to (batch, *shape)."""

    def __init__(self, scope: Sequence[int], shape: Sequence[int], log_table: np.ndarray) -> None:
        super().__init__(scope, shape)
        self.log_table = log_table

    def compute_log_joint(self, incoming: Incoming, excluded: int | None = None) -> np.ndarray:
        """Return the log table plus the messages at all positions but `excluded`, with axes (batch, *shape)."""
        log_joint = self.log_table
        for position, message in enumerate(incoming):
            if position != excluded:
                other_axes = tuple(1 + k for k in range(len(incoming)) if k != position)
                log_joint = log_joint + np.expand_dims(message, other_axes)
        return np.broadcast_to(log_joint, (len(log_joint), *self.shape))

    def _arrange_by_state(self, position: int, incoming: Incoming) -> np.ndarray:
        """Return the log joint with axes (batch, state at `position`, joint state of the others)."""
        log_joint = np.moveaxis(self.compute_log_joint(incoming, position), 1 + position, 1)
        return log_joint.reshape(*log_joint.shape[:2], -1)

    def compute_message(self, target: int, incoming: Incoming, rounding: Rounding) -> np.ndarray:
        log_joint = self._arrange_by_state(target, incoming)
        return log_joint[..., 0] if len(self.scope) == 1 else compute_log_sum_exp(log_joint)

    def draw_states(
        self, given: int, states: np.ndarray, incoming: Incoming, members: np.ndarray, rng: np.random.Generator
    ) -> dict[int, np.ndarray]:
        if not (others := [position for position in range(len(self.scope)) if position != given]):
            return {}
        log_joint = self._arrange_by_state(given, incoming)
        rows, columns = (
            log_joint.reshape(-1, log_joint.shape[-1]),
            members % len(log_joint) * self.shape[given] + states,
        )
        drawn = draw_from_log_weights(partial(rows.take, axis=0), rows.shape[1], columns, rng)
        return dict(zip(others, np.unravel_index(drawn, [self.shape[position] for position in others]), strict=True))


class SumFactor(TreeFactor):
    """The indicator that the state of the third variable is the sum of the states of the first two."""

    def compute_message(self, target: int, incoming: Incoming, rounding: Rounding) -> np.ndarray:
        if target == 2:
            return convolve_log_weights(incoming[0], incoming[1], rounding)
        other = incoming[1 - target]
        return convolve_log_weights(incoming[2], other[:, ::-1], rounding)[:, other.shape[1] - 1 : self.shape[2]]

    def draw_states(
        self, given: int, states: np.ndarray, incoming: Incoming, members: np.ndarray, rng: np.random.Generator
    ) -> dict[int, np.ndarray]:
        # The state of one term is drawn, and determines the remaining state.
        free = int(np.argmin(self.shape[:2])) if given == 2 else 1 - given
        determined, sign = 3 - given - free, -1 if given == 2 else 1
        batch_size = max(len(incoming[free]), len(incoming[determined]))

        def compute_log_weights(columns: np.ndarray) -> np.ndarray:
            rows, given_states = np.divmod(columns, self.shape[given])
            indices = given_states[:, None] + sign * np.arange(self.shape[free])
            clipped = indices.clip(0, self.shape[determined] - 1)
            log_weights = incoming[determined][rows[:, None] % len(incoming[determined]), clipped]
            return np.where(indices == clipped, log_weights + _select_rows(incoming[free], rows), -np.inf)

        columns = members % batch_size * self.shape[given] + states
        drawn = draw_from_log_weights(compute_log_weights, self.shape[free], columns, rng)
        return {free: drawn, determined: states + sign * drawn}


class MapFactor(TreeFactor):
    """The indicator that the state of the second variable is `images` at the state of the first."""

    def __init__(self, scope: Sequence[int], shape: Sequence[int], images: np.ndarray) -> None:
        super().__init__(scope, shape)
        self._images = images

    def compute_message(self, target: int, incoming: Incoming, rounding: Rounding) -> np.ndarray:
        if target == 0:
            return incoming[1][:, self._images]
        message = np.full((len(incoming[0]), self.shape[1]), -np.inf)
        np.logaddexp.at(message.T, self._images, incoming[0].T)
        return message

    def draw_states(
        self, given: int, states: np.ndarray, incoming: Incoming, members: np.ndarray, rng: np.random.Generator
    ) -> dict[int, np.ndarray]:
        if given == 0:
            return {1: self._images[states]}

        def compute_log_weights(columns: np.ndarray) -> np.ndarray:
            rows, images = np.divmod(columns, self.shape[1])
            return np.where(self._images == images[:, None], incoming[0][rows], -np.inf)

        columns = members % len(incoming[0]) * self.shape[1] + states
        return {0: draw_from_log_weights(compute_log_weights, self.shape[0], columns, rng)}


def list_neighbors(variable_count: int, scopes: Sequence[Sequence[int]]) -> list[list[tuple[int, int]]]:
    """Return, for each variable, the pairs of (index into `scopes`, position in that scope) at which it occurs."""
    neighbors: list[list[tuple[int, int]]] = [[] for _ in range(variable_count)]
    for index, scope in enumerate(scopes):
        for position, variable in enumerate(scope):
            neighbors[variable].append((index, position))
    return neighbors


def count_cycle_edges(variable_count: int, scopes: Sequence[Sequence[int]]) -> Mapping[int, int]:
    """Return the degree of each variable in the 2-core of the factor graph, which is empty for a forest."""
    adjacent = [
        {variable_count + index for index, _ in pairs} for pairs in list_neighbors(variable_count, scopes)
    ] + list(map(set, scopes))
    leaves = [vertex for vertex, others in enumerate(adjacent) if len(others) == 1]
    for leaf in leaves:
        while adjacent[leaf]:
            adjacent[other := adjacent[leaf].pop()].remove(leaf)
            leaves += [other] * (len(adjacent[other]) == 1)
    return {variable: len(others) for variable, others in enumerate(adjacent[:variable_count]) if others}


class BeliefPropagation:
    """The sum-product algorithm on an acyclic factor graph. Construction passes the messages toward the roots.

    Attributes:
        log_normalizer: The log of the sum over all states, with axes (batch,).
    """

    def __init__(self, sizes: Sequence[int], factors: Sequence[TreeFactor], rounding: Rounding) -> None:
        self._sizes, self._factors, self._rounding = sizes, factors, rounding
        self._neighbors = list_neighbors(len(sizes), [factor.scope for factor in factors])
        self._to_variables: dict[tuple[int, int], np.ndarray] = {}
        self._to_factors = [[np.zeros((1, size)) for size in factor.shape] for factor in factors]
        # Each variable with the edge to its parent factor, or None for a root, in breadth-first order.
        self._parent_edges: dict[int, tuple[int, int] | None] = {}
        for root in range(len(sizes)):
            if root not in self._parent_edges:
                self._add_tree(root)
        self._root_beliefs: dict[int, np.ndarray] = {}
        for variable, parent_edge in reversed(self._parent_edges.items()):
            messages = [np.zeros((1, sizes[variable]))]
            for index, position in self._list_child_edges(variable):
                messages.append(self._send_message(index, position))
            if parent_edge is None:
                self._root_beliefs[variable] = reduce(np.add, messages)
            else:
                self._to_factors[parent_edge[0]][parent_edge[1]] = reduce(np.add, messages)
        self._log_totals = {root: compute_log_sum_exp(belief) for root, belief in self._root_beliefs.items()}
        self.log_normalizer: np.ndarray = reduce(np.add, self._log_totals.values())

    def _add_tree(self, root: int) -> None:
        self._parent_edges[root], queue = None, [root]
        for variable in queue:
            for index, parent_position in self._list_child_edges(variable):
                for position, child in enumerate(self._factors[index].scope):
                    if position != parent_position:
                        self._parent_edges[child] = index, position
                        queue.append(child)

    def _list_child_edges(self, variable: int) -> list[tuple[int, int]]:
        return [edge for edge in self._neighbors[variable] if edge != self._parent_edges[variable]]

    def _send_message(self, index: int, position: int) -> np.ndarray:
        message = self._factors[index].compute_message(position, self._to_factors[index], self._rounding)
        self._to_variables[index, position] = message
        return message

    def propagate_to_leaves(self) -> np.ndarray:
        """Pass the remaining messages. Return the largest error of a belief's log total, with axes (batch,)."""
        error, log_total = np.zeros(1), np.zeros(1)
        for variable, parent_edge in self._parent_edges.items():
            edges = self._list_child_edges(variable)
            zero = np.zeros((1, self._sizes[variable]))
            messages = [self._to_variables[edge] for edge in edges]
            prefixes = list(accumulate(messages, initial=self._send_message(*parent_edge) if parent_edge else zero))
            suffixes = list(accumulate(reversed(messages), initial=zero))[-2::-1]
            for (index, position), prefix, suffix in zip(edges, prefixes, suffixes, strict=False):
                self._to_factors[index][position] = prefix + suffix
            log_total = self._log_totals.get(variable, log_total)
            error = np.fmax(error, np.abs(compute_log_sum_exp(prefixes[-1]) - log_total))
        return error

    def compute_marginal(self, variable: int) -> np.ndarray:
        """Return probabilities with axes (batch, state). Requires `propagate_to_leaves`."""
        messages = (self._to_variables[edge] for edge in self._neighbors[variable])
        return _normalize_log_weights(sum(messages, np.zeros((1, self._sizes[variable]))))

    def compute_table_marginal(self, index: int) -> np.ndarray:
        """Return the probabilities (batch, *shape) of the scope of a TableFactor. Requires `propagate_to_leaves`."""
        factor = self._factors[index]
        assert isinstance(factor, TableFactor)
        log_joint = factor.compute_log_joint(self._to_factors[index])
        return _normalize_log_weights(log_joint.reshape(-1, math.prod(factor.shape))).reshape(log_joint.shape)

    def draw_states(self, members: np.ndarray, rng: np.random.Generator) -> dict[int, np.ndarray]:
        """Return the states (draw,) of each variable, in one joint draw for each of the batch `members`."""
        states = {
            root: draw_from_log_weights(partial(belief.take, axis=0), belief.shape[1], members % len(belief), rng)
            for root, belief in self._root_beliefs.items()
        }
        for variable in self._parent_edges:
            for index, given in self._list_child_edges(variable):
                factor = self._factors[index]
                drawn = factor.draw_states(given, states[variable], self._to_factors[index], members, rng)
                states |= {factor.scope[position]: values for position, values in drawn.items()}
        return states


def _normalize_log_weights(log_weights: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.exp(log_weights - compute_log_sum_exp(log_weights)[:, None]))
