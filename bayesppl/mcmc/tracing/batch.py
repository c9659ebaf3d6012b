"""Evaluation of a model on a batch of draws: deterministic values, log-probabilities and ancestral sampling."""

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from bayesppl.errors import BayespplError, ImpossibleEvidenceError
from bayesppl.mcmc.tracing.arrays import BatchAxis, TracedArray
from bayesppl.mcmc.tracing.random_draws import sample_distribution
from bayesppl.mcmc.tracing.tracer import Tracer

if TYPE_CHECKING:
    from pymc import Model
    from pytensor.graph.basic import Apply
    from pytensor.tensor import TensorVariable

# Callers split draws into batches of about this many elements, which bounds the size of intermediate arrays.
MAX_BATCH_ELEMENTS = 2_000_000


class DrawBatch:
    """The values of a model's variables in a batch of draws. `batch[variable]` has axes (draw, *variable).

    Args:
        model: The PyMC model. Its observed variables take the values of their data.
        values: The values of other variables, with axes (draw, *variable).
        draw_count: The length of the draw axis.
    """

    def __init__(self, model: Model, values: Mapping[TensorVariable, NDArray], draw_count: int) -> None:
        self._model, self.values, self.draw_count = model, dict(values), draw_count
        self._axes = (BatchAxis("draws", self.draw_count, np.zeros((), dtype=np.int64)),)
        self._tracer = Tracer({variable: TracedArray(array, self._axes) for variable, array in values.items()})
        for observed in self._model.observed_RVs:
            self._tracer.values[observed] = self._tracer.evaluate_variable(self._model.rvs_to_values[observed])

    def __getitem__(self, variable: TensorVariable) -> NDArray:
        return self._broadcast_draws(self._tracer.evaluate_variable(variable))

    def set_value(self, variable: TensorVariable, array: NDArray) -> None:
        """Assign `array`, with axes (draw, *variable), to `variable`."""
        self.values[variable] = array
        self._tracer.values[variable] = TracedArray(array, self._axes)

    def set_constant(self, variable: TensorVariable, array: NDArray) -> None:
        """Assign `array`, which has no draw axis, to an input `variable` of the graphs."""
        self._tracer.values[variable] = TracedArray(array)

    def replace_values(self, values: Mapping[TensorVariable, NDArray]) -> DrawBatch:
        """Return a new batch, in which `values` are added or replaced."""
        return DrawBatch(self._model, {**self.values, **values}, self.draw_count)

    def evaluate_log_density(self, logp: TensorVariable) -> NDArray[np.float64]:
        """Return a scalar or vector `logp` with axes (draw, element), and -inf where a parameter is invalid."""
        self._tracer.conditions.clear()
        values = self[logp].reshape(self.draw_count, -1)
        for condition in self._tracer.conditions:
            is_valid = _flatten_core(condition)
            row_count = values.shape[1] if condition.core_shape[:1] == values.shape[1:] else 1
            values = np.where(is_valid.reshape(len(is_valid), row_count, -1).all(axis=2), values, -np.inf)
        return values

    def compute_log_probability(self) -> NDArray[np.float64]:
        """Return the joint log-probability of each draw, without Jacobians. Invalid parameters give -inf."""
        tracer, total = self._tracer, np.zeros(self.draw_count)
        for variable in self._model.basic_RVs:
            total += _flatten_core(tracer.compute_logp(variable, tracer.evaluate_variable(variable))).sum(axis=1)
        for potential in self._model.potentials:
            total += _flatten_core(tracer.evaluate_variable(potential)).sum(axis=1)
        return np.where(self._consume_conditions() & ~np.isnan(total), total, -np.inf)

    def sample_variable(self, variable: TensorVariable, rng: np.random.Generator) -> None:
        """Sample `variable` given its parents. Counts beyond the range of int64 are floats.

        Raises:
            BayespplError: If the parameters are invalid. The model builder guards those of univariate distributions.
        """
        self._tracer.values.pop(variable, None)
        self._tracer.sample_node = partial(self._sample_node, rng)
        try:
            values = self[variable]
        except ValueError as error:
            raise BayespplError(f"{variable.name}: cannot be drawn ({error}); narrow its parents' priors") from None
        self.set_value(variable, values)
        if getattr(variable.owner.op, "ndim_supp", 0):
            self._tracer.compute_logp(variable, self._tracer.values[variable])
            if not self._consume_conditions().all():
                raise BayespplError(
                    f"{variable.name}: has invalid parameters in some draws; narrow its parents' priors"
                )

    def _consume_conditions(self) -> NDArray[np.bool_]:
        """Return which draws pass the parameter checks collected since the last call."""
        is_valid = np.ones(self.draw_count, dtype=bool)
        for condition in self._tracer.conditions:
            is_valid &= _flatten_core(condition).all(axis=1)
        self._tracer.conditions.clear()
        return is_valid

    def _broadcast_draws(self, array: TracedArray) -> NDArray:
        return np.broadcast_to(array.data, (self.draw_count, *array.core_shape))

    def _sample_node(self, rng: np.random.Generator, node: Apply, operands: list[TracedArray]) -> TracedArray:
        _, size, *parameters = operands
        if size is None:
            parameter_shapes = [
                parameter.core_shape[: parameter.core_ndim - event_ndim]
                for parameter, event_ndim in zip(parameters, node.op.ndims_params, strict=True)
            ]
            shape = np.broadcast_shapes(*parameter_shapes)
        else:
            shape = tuple(size.data.tolist())
        draws = sample_distribution(node, rng, [*map(self._broadcast_draws, parameters)], (self.draw_count, *shape))
        return TracedArray(draws, self._axes)


def _flatten_core(array: TracedArray) -> NDArray:
    """Reshape to (draw, element). The draw axis has length 1 if `array` is the same in all draws."""
    return array.data.reshape(len(array.data) if array.batch_axes else 1, math.prod(array.core_shape))


def get_state_dtype(state_count: int) -> np.dtype:
    """Return the smallest signed integer type that can index `state_count` states."""
    return np.min_scalar_type(-state_count)


def count_draw_elements(model: Model) -> int:
    """Return the number of elements in one draw of `model`, including observed and deterministic variables."""
    shapes = (variable.type.shape for variable in model.named_vars.values())
    return max(1, sum(math.prod(length or 1 for length in shape) for shape in shapes))


def make_impossible_evidence_error() -> ImpossibleEvidenceError:
    """Return the error for a model whose log-probability is -inf at every point."""
    return ImpossibleEvidenceError("the evidence is impossible: it has probability zero; check what is observed")
