"""Truncated distributions. `pm.Truncated` lacks some families, underflows in far tails, and draws in a scan."""

from functools import cached_property, lru_cache

import numpy as np

from bayesppl.mcmc.libraries import pt  # isort: split

from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import _support_point, support_point
from pymc.logprob.abstract import _logprob
from pytensor.tensor.random.op import RandomVariable

from bayesppl.mcmc.graph.evaluator import GraphEvaluator
from bayesppl.mcmc.model.family_graphs import Bounds, FamilyGraph, build_family_graph, build_interval_indicator
from bayesppl.mcmc.model.log_tails import Tensor
from bayesppl.spec.ir.families import FAMILIES, TRUNCATION_KEYS

# Rejection sampling stops when a round accepts less than this share, since bisection then costs less.
_MIN_ACCEPTANCE_RATE = 0.01
_MAX_COUNT = 2**53
_SIGN_BIT = np.int64(-(2**63))


def _intersect_bounds(first: Bounds, second: Bounds) -> Bounds:
    low, high = (
        a if b is None else b if a is None else tighten(a, b)
        for a, b, tighten in zip(first, second, (pt.maximum, pt.minimum), strict=True)
    )
    return low, high


class TruncatedGraph(FamilyGraph):
    """A base family, conditioned on an interval."""

    family_names, is_native = ("Truncated",), False

    @cached_property
    def base(self) -> FamilyGraph:
        """The distribution before truncation."""
        arguments = {key: value for key, value in self.arguments.items() if key not in TRUNCATION_KEYS}
        return build_family_graph(self.family.base_name, arguments, self.max_count)

    @cached_property
    def interval(self) -> Bounds:
        """The truncation bounds, rounded inward for a count."""
        low, high = map(self.arguments.get, TRUNCATION_KEYS)
        if self.family.is_discrete:
            return None if low is None else pt.ceil(low), None if high is None else pt.floor(high)
        return low, high

    @cached_property
    def _log_normalizer(self) -> Tensor:
        return self.base.build_log_mass(*self.interval)

    def build_variable(self, size: Tensor | tuple[int, ...] | None) -> Tensor:
        op = TruncatedRV(self.family.name, tuple(self.arguments), self.max_count)
        return op(*self.arguments.values(), size=size)

    def build_log_density(self, value: Tensor) -> Tensor:
        is_inside = build_interval_indicator(value, *self.interval)
        log_density = pt.switch(is_inside, self.base.build_log_density(value) - self._log_normalizer, -np.inf)
        return check_parameters(log_density, self._log_normalizer > -np.inf, msg="P(lower <= x <= upper) > 0")

    def build_log_mass(self, low: Tensor | None, high: Tensor | None) -> Tensor:
        return self.base.build_log_mass(*_intersect_bounds((low, high), self.interval)) - self._log_normalizer


class TruncatedRV(RandomVariable):
    """The random Op of a `TruncatedGraph`, whose parameters are the arguments named by `parameter_names`."""

    __props__ = (*RandomVariable.__props__, "family_name", "parameter_names", "max_count")
    _print_name = ("Truncated", "\\operatorname{Truncated}")

    def __init__(
        self, family_name: str, parameter_names: tuple[str, ...], max_count: int | None, **properties: object
    ) -> None:
        self.family_name, self.parameter_names, self.max_count = family_name, parameter_names, max_count
        signature = ",".join(["()"] * len(parameter_names)) + "->()"
        dtype = "int64" if FAMILIES[family_name].is_discrete else "float64"
        super().__init__(**{"name": "truncated", "signature": signature, "dtype": dtype} | properties)

    def bind_parameters(self, parameters: tuple[Tensor, ...]) -> TruncatedGraph:
        """Return the distribution with these `parameters`."""
        arguments = dict(zip(self.parameter_names, parameters, strict=True))
        return TruncatedGraph(FAMILIES[self.family_name], arguments, self.max_count)

    def rng_fn(self, rng: np.random.Generator, *parameters_and_size: np.ndarray) -> np.ndarray:
        *parameters, size = parameters_and_size
        shape = np.broadcast_shapes(*map(np.shape, parameters)) if size is None else tuple(size)
        table = np.array([np.broadcast_to(parameter, shape).ravel() for parameter in parameters], dtype=np.float64)
        with np.errstate(all="ignore"):
            return _build_sampler(self).draw_values(rng, table).reshape(shape).astype(self.dtype)


@_logprob.register(TruncatedRV)
def _build_logp(op: TruncatedRV, values: tuple[Tensor], *inputs: Tensor, **_: object) -> Tensor:
    return op.bind_parameters(inputs[2:]).build_log_density(values[0])


@_support_point.register(TruncatedRV)
def _build_support_point(op: TruncatedRV, variable: Tensor, *inputs: Tensor) -> Tensor:
    graph = op.bind_parameters(inputs[2:])
    low, high = _intersect_bounds(graph.interval, graph.build_bounds())
    point = support_point(graph.base.build_variable(None)) if graph.base.is_native else pt.constant(0.0)
    point = point if low is None else pt.maximum(point, low)
    return pt.full(variable.shape, point if high is None else pt.minimum(point, high), dtype=variable.dtype)


class _TruncatedSampler:
    """Draws by rejection from the base family where that is efficient, and otherwise by bisection of the CDF."""

    def __init__(self, op: TruncatedRV) -> None:
        self._inputs, self._value = tuple(pt.dvector() for _ in op.parameter_names), pt.dvector()
        graph, leaves = op.bind_parameters(self._inputs), {self._value, *self._inputs}
        self._is_discrete, node = graph.family.is_discrete, graph.base.build_variable(None).owner
        low, high = _intersect_bounds(graph.interval, graph.build_bounds())
        limit = _MAX_COUNT if self._is_discrete else np.finfo(np.float64).max
        bounds = [pt.constant(-limit) if low is None else low, pt.constant(limit) if high is None else high]
        self._base_op = node.op if isinstance(node.op, RandomVariable) else None
        self._setup = GraphEvaluator([*bounds, *(node.op.dist_params(node) if self._base_op else ())], leaves)
        self._log_cdf = GraphEvaluator([graph.build_log_mass(None, self._value)], leaves)

    def draw_values(self, rng: np.random.Generator, table: np.ndarray) -> np.ndarray:
        """Return one draw for each column of `table`, which has axes (parameter, element)."""
        count = table.shape[1]
        outputs = self._setup.evaluate_outputs(dict(zip(self._inputs, table, strict=True)))
        low, high, *base_parameters = (np.broadcast_to(output, count) for output in outputs)
        draws, pending = np.empty(count), np.arange(count)
        while self._base_op is not None and len(pending):
            draws[pending] = self._base_op.rng_fn(rng, *(array[pending] for array in base_parameters), (len(pending),))
            is_accepted = (draws[pending] >= low[pending]) & (draws[pending] <= high[pending])
            pending = pending[~is_accepted]
            if is_accepted.mean() < _MIN_ACCEPTANCE_RATE:
                break
        if len(pending):
            draws[pending] = self._invert_cdf(rng.random(len(pending)), table[:, pending], low[pending], high[pending])
        return draws

    def _invert_cdf(self, levels: np.ndarray, table: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Bisect on the ranks of the values: integers are their own, and floats are ranked by their bit patterns."""

        def reflect_negatives(bits: np.ndarray) -> np.ndarray:
            return np.where(bits < 0, _SIGN_BIT - bits, bits)

        def decode_ranks(ranks: np.ndarray) -> np.ndarray:
            return ranks.astype(np.float64) if self._is_discrete else reflect_negatives(ranks).view(np.float64)

        first, last = (
            bound.astype(np.int64) if self._is_discrete else reflect_negatives(bound.astype(np.float64).view(np.int64))
            for bound in (low, high)
        )
        inputs = {**dict(zip(self._inputs, table, strict=True)), self._value: decode_ranks(first)}
        compute_log_cdf, start = self._log_cdf.bind_inputs(inputs, [self._value]), first
        while (is_open := first < last).any():
            middle = (first >> 1) + (last >> 1) + (first & last & 1)
            if self._is_discrete:  # Galloping finds a count near its lower bound in a few steps.
                middle = np.minimum(middle, 2 * first - start + 2)
            values = decode_ranks(middle)
            log_cdf = compute_log_cdf({self._value: values})[0]
            is_reached = np.where(np.isnan(log_cdf), values > 0, log_cdf >= np.log(levels))  # NaN marks an overflow.
            first, last = (
                np.where(is_open & ~is_reached, middle + 1, first),
                np.where(is_open & is_reached, middle, last),
            )
        return decode_ranks(first)


_build_sampler = lru_cache(maxsize=256)(_TruncatedSampler)
