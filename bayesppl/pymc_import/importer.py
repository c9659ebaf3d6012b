"""Translates the variables of a `pm.Model` into IR records and evidence.

Each variable takes the first method that works: translation; its family, with external functions as parameters; or a
log-density factor, with a surrogate prior if the variable is free.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable

from bayesppl.errors import BayespplError, build_no_exact_answer_error
from bayesppl.pymc_import.distributions import (
    MULTIVARIATE_PARAMETERS,
    build_categorical,
    build_distribution,
    build_multivariate,
)
from bayesppl.pymc_import.model_graph import ModelGraph
from bayesppl.pymc_import.scalar_ops import ZERO, UntranslatableError
from bayesppl.pymc_import.sequences import SEQUENCE_OPS, build_sequence
from bayesppl.pymc_import.static_values import get_op_name
from bayesppl.pymc_import.supports import build_surrogate_prior, compute_bounds, has_custom_transform
from bayesppl.spec.builder import build_scenario
from bayesppl.spec.import_record import ImportRecord
from bayesppl.spec.ir.expressions import Expression, Operation, Reference, Sum, has_array_leaves
from bayesppl.spec.ir.families import LOG_DENSITY
from bayesppl.spec.ir.plates import ROW_PLATE, Index, Plate
from bayesppl.spec.ir.variables import DeterministicCPD, Distribution, ParametricCPD, TabularCPD, Variable
from bayesppl.spec.parser.declarations import BOOLEAN_STATES
from bayesppl.spec.scenario import Scenario

# Separates a variable's name from the suffix of an auxiliary one, here and in the models of `to_pymc`.
SEPARATOR = "~"


class Method(IntEnum):
    """How a variable is imported."""

    TRANSLATION = 0
    EXTERNAL_PARAMETERS = 1
    FACTOR = 2


@dataclass
class ImportedVariable:
    """The IR of one PyMC variable, Deterministic or Potential.

    Attributes:
        tensor: The PyMC variable.
        name: Its name in the scenario.
        records: Its IR variables, in topological order.
        evidence: The evidence on them, in spec syntax.
        checked_record: The record whose log density, or value if it is deterministic, must equal PyMC's. None if
            PyMC's own graph defines it.
        is_hidden: Whether results omit the record named `name`.
    """

    tensor: TensorVariable
    name: str
    records: list[Variable] = field(default_factory=list)
    evidence: dict[str, object] = field(default_factory=dict)
    checked_record: Variable | None = None
    is_hidden: bool = False

    def add_record(self, record: Variable, evidence: object = None) -> Variable:
        """Append and return `record`."""
        self.records.append(record)
        if evidence is not None:
            self.evidence[record.name] = evidence
        return record


class ModelImporter:
    """Collects the IR records of one model.

    Args:
        model: A model with frozen data and dimensions.
        unescape_name: Maps a PyMC name to its name in the scenario.

    Attributes:
        graph: The converter of tensors.
        variables: The result of the last `build_scenario`, in topological order.
        omissions: The reason, by name, for each Deterministic that the scenario lacks.
    """

    def __init__(self, model: pm.Model, unescape_name: Callable[[str], str]) -> None:
        self.model, self._unescape_name = model, unescape_name
        tensors = [*model.basic_RVs, *model.deterministics, *model.potentials]
        order = {node: position for position, node in enumerate(toposort(tensors))}
        self._tensors = sorted(tensors, key=lambda tensor: order.get(tensor.owner, -1))
        self._methods: Counter[TensorVariable] = Counter()
        self.graph = ModelGraph(model)
        self.variables: list[ImportedVariable] = []
        self.omissions: dict[str, str] = {}

    def reject_method(self, variable: ImportedVariable) -> None:
        """Make the next `build_scenario` import `variable` by the next method."""
        self._methods[variable.tensor] += 1

    def build_scenario(self) -> Scenario:
        """Return the scenario with the model's joint density, except for the validity of barren variables."""
        while True:
            self.graph, self.variables = ModelGraph(self.model), []
            for tensor in self._tensors:
                self._import_tensor(tensor)
            if not isinstance(result := self._try_assembly(len(self.variables)), BayespplError):
                return self.assemble_scenario(result)
            counts = range(1, len(self.variables))
            index = bisect_left(counts, True, key=lambda count: isinstance(self._try_assembly(count), BayespplError))
            if self._methods[self.variables[index].tensor] >= Method.FACTOR:
                raise result
            self.reject_method(self.variables[index])

    def assemble_scenario(self, network: Scenario | None = None) -> Scenario:
        """Return the scenario of `variables`. `network` is that scenario without evidence, if it has been built."""
        evidence = {name: value for item in self.variables for name, value in item.evidence.items()}
        return (network or self._build_network(len(self.variables))).observe(evidence)

    def build_record(self) -> ImportRecord:
        """Return the link from the scenario to the model."""
        visible = [item for item in self.variables if not item.is_hidden]
        names = {record.name for item in self.variables for record in item.records}
        return ImportRecord(
            self.model,
            {item.name: item.tensor.name for item in visible if item.tensor not in self.graph.data},
            frozenset(names.difference(item.name for item in visible)),
            tuple(self.graph.opaque_names),
        )

    def _build_network(self, count: int) -> Scenario:
        records = [record for item in self.variables[:count] for record in item.records]
        scenario = build_scenario(records, title=self.model.name)
        if sequence := next((record for record in records if record.initial_cpd), None):
            return scenario.with_data([{sequence.name: ""}] * sequence.size)  # The table defines the plate of rows.
        return scenario

    def _try_assembly(self, count: int) -> Scenario | BayespplError:
        """Build the first `count` variables. The parser rejects an expression that is too large, for example."""
        try:
            return self._build_network(count)
        except BayespplError as error:
            return error

    def _find_row_count(self) -> int:
        return next((record.size for record in self.graph.records.values() if record.initial_cpd), 0)

    def _import_tensor(self, tensor: TensorVariable) -> None:
        graph, method = self.graph, self._methods[tensor]
        graph.owner_name, graph.allows_translation = tensor.name, method == Method.TRANSLATION
        variable = ImportedVariable(tensor, self._unescape_name(tensor.name), is_hidden=SEPARATOR in tensor.name)
        try:
            if not math.prod(graph.evaluator.compute_shape(tensor)) or self._is_implied_by_transform(tensor):
                return
            if tensor in self.model.rvs_to_values:
                variable = self._import_random_variable(variable, method)
            elif tensor in self.model.potentials:
                self._import_potential(variable)
            else:
                self._import_deterministic(variable, method)
        except UntranslatableError as error:
            if tensor not in self.model.deterministics:
                raise build_no_exact_answer_error(f"{tensor.name} uses {error}") from None
            self.omissions[tensor.name] = str(error)
        else:
            self.variables.append(variable)

    def _is_implied_by_transform(self, tensor: TensorVariable) -> bool:
        """Return whether `tensor` is interval evidence from `to_pymc`, which also gives its variable those bounds."""
        name, _, suffix = tensor.name.partition(SEPARATOR)
        parents = self.graph.find_parents(tensor.owner.inputs) if suffix == "seen" else []
        restricted = {item.tensor for item in self.variables if item.evidence and item.checked_record}
        return bool(parents) and all(
            parent in restricted and parent.dtype == "float64" and parent.name.partition(SEPARATOR)[0] == name
            for parent in parents
        )

    def _build_axes(self, name: str, shape: Sequence[int]) -> tuple[Plate, ...]:
        """Return one plate per axis. Axes of equal size without a dimension share a plate, so rules can align them."""
        dims = self.model.named_vars_to_dims.get(name) or (None,) * len(shape)
        plates: list[Plate] = []
        for dim, size in zip(dims, shape, strict=True):
            labels = tuple(map(str, self.model.coords.get(dim) or ()))
            is_labeled = len(set(labels)) == size and all(labels) and labels != tuple(map(str, range(size)))
            plate_name = str(dim) if is_labeled else f"size_{size}"
            while plate_name in (*self.model.named_vars, ROW_PLATE, *(plate.name for plate in plates)):
                plate_name += "_"
            plates.append(Plate(plate_name, labels if is_labeled else range(size)))
        return tuple(plates)

    def _get_axes(self, tensor: TensorVariable) -> tuple[Plate, ...]:
        return self._build_axes(tensor.name, self.graph.evaluator.compute_shape(tensor))

    def _get_states(self, tensor: TensorVariable) -> tuple[str, ...]:
        """Return the state names that `to_pymc` stores as coordinates, if there are any."""
        return tuple(map(str, self.model.coords.get(f"{tensor.name.partition(SEPARATOR)[0]}{SEPARATOR}state") or ()))

    def _import_deterministic(self, variable: ImportedVariable, method: int) -> None:
        tensor, graph, axes = variable.tensor, self.graph, self._get_axes(variable.tensor)
        if method >= Method.FACTOR:
            raise UntranslatableError("a graph that the exact solver cannot represent")
        if not (states := self._get_states(tensor)):
            variable.checked_record = variable.add_record(_build_derived(graph, variable.name, tensor, axes))
            return
        record = build_categorical(graph, variable.name, pt.eq(tensor[..., None], np.arange(len(states))), axes, states)
        if states == BOOLEAN_STATES and not isinstance(record.cpd, TabularCPD):
            is_true = Operation("==", (graph.build_expression(tensor, axes), ZERO))
            record = Variable(variable.name, states, DeterministicCPD(is_true), axes)
        graph.records[tensor] = variable.add_record(record)

    def _import_potential(self, variable: ImportedVariable) -> None:
        axes = self._get_axes(variable.tensor)
        log_density = self.graph.build_expression(variable.tensor, axes)
        variable.checked_record, variable.is_hidden = self._add_factor(variable, log_density, axes), True

    def _add_factor(self, variable: ImportedVariable, log_density: Expression, axes: tuple[Plate, ...]) -> Variable:
        self.graph.opaque_names[variable.tensor.name] = None
        cpd = ParametricCPD((), (Distribution(LOG_DENSITY.name, {"logp": log_density}),))
        record = Variable(f"{variable.name}{SEPARATOR}factor", (), cpd, axes)
        return variable.add_record(record, np.zeros(record.shape).tolist())

    def _import_random_variable(self, variable: ImportedVariable, method: int) -> ImportedVariable:
        cause = "a distribution whose translation differs from PyMC's"
        if method < Method.FACTOR:
            try:
                self._translate_variable(variable)
                return variable
            except UntranslatableError as error:
                cause = str(error)
        self.graph.records.pop(variable.tensor, None)
        variable = ImportedVariable(variable.tensor, variable.name, is_hidden=SEPARATOR in variable.tensor.name)
        self._import_as_factor(variable, cause)
        return variable

    def _translate_variable(self, variable: ImportedVariable) -> None:
        rv, graph, axes = variable.tensor, self.graph, self._get_axes(variable.tensor)
        op_name, transform = get_op_name(rv.owner), self.model.rvs_to_transforms[rv]
        bounds = None
        if has_custom_transform(rv, transform) and (bounds := compute_bounds(rv, transform, graph.evaluator)) is None:
            raise UntranslatableError(f"the transform {type(transform).__name__}")
        if op_name == "CensoredRV":
            self._translate_censored(variable, axes)
        elif op_name == "ZeroSumNormalRV" and rv not in graph.data and transform and bounds is None:
            self._translate_zero_sum(variable)
        else:
            record = variable.checked_record = self._build_record(variable, variable.name, rv, axes)
            evidence = None if bounds is None else _format_intervals(bounds[0], bounds[1], record)
            if rv in graph.data:
                values = np.broadcast_to(graph.data[rv], record.shape)
                if record.states and not np.isin(values, range(len(record.states))).all():
                    raise UntranslatableError("an observed value that is no category")
                evidence = np.asarray(np.array(record.states)[values.astype(int)] if record.states else values).tolist()
            graph.records[rv] = variable.add_record(record, evidence)

    def _build_record(
        self, variable: ImportedVariable, name: str, rv: TensorVariable, axes: tuple[Plate, ...]
    ) -> Variable:
        node, op_name, graph = rv.owner, get_op_name(rv.owner), self.graph
        if op_name == "CategoricalRV":
            return build_categorical(graph, name, node.op.dist_params(node)[0], axes, self._get_states(variable.tensor))
        if op_name in MULTIVARIATE_PARAMETERS:
            return build_multivariate(graph, name, rv, axes)
        if op_name in SEQUENCE_OPS and rv.ndim and self._find_row_count() in (0, axes[-1].size):
            return build_sequence(graph, name, rv, self._get_states(variable.tensor))
        if op_name not in ("MixtureRV", "_HurdleRV") or node.op.ndim_supp:
            return Variable(name, (), ParametricCPD((), (build_distribution(graph, rv, axes),)), axes)
        # A mixture gets a latent component variable, which the exact side sums out again.
        weights, *components = node.op.dist_params(node)
        selector = variable.add_record(build_categorical(graph, f"{name}{SEPARATOR}component", weights, axes))
        if len(components) == 1:
            rows = [build_distribution(graph, components[0], axes, state) for state in range(len(selector.states))]
        else:
            rows = [build_distribution(graph, component, axes) for component in components]
        return Variable(name, (), ParametricCPD((Reference(selector.name, selector.states),), tuple(rows)), axes)

    def _translate_censored(self, variable: ImportedVariable, axes: tuple[Plate, ...]) -> None:
        """Add the uncensored variable. An observation at a bound is interval evidence on it."""
        rv, graph = variable.tensor, self.graph
        base, *limits = rv.owner.inputs
        if base.owner.op.ndim_supp or get_op_name(base.owner) == "CategoricalRV":
            raise UntranslatableError("a censored categorical or multivariate distribution")
        record = self._build_record(variable, f"{variable.name}{SEPARATOR}uncensored", base, axes)
        if rv not in graph.data:
            value = graph.create_input(record.shape)
            graph.records[value] = variable.add_record(record)
            graph.records[rv] = variable.add_record(_build_derived(graph, variable.name, pt.clip(value, *limits), axes))
            return
        if any(map(graph.evaluator.is_random, limits)):
            raise UntranslatableError("Censored with random bounds")
        values, low, high = np.broadcast_arrays(graph.data[rv], *map(graph.evaluator.compute_value, limits))
        if ((values < low) | (values > high)).any():
            raise UntranslatableError("an observed value beyond the bounds of Censored")
        intervals = np.where(values == low, -np.inf, values), np.where(values == high, np.inf, values)
        variable.checked_record = variable.add_record(record, _format_intervals(*intervals, record))

    def _translate_zero_sum(self, variable: ImportedVariable) -> None:
        """PyMC's transform is an isometry, so the unconstrained values are independent Normals."""
        rv = variable.tensor
        value, value_axes = self._create_unconstrained_input(rv)
        parameters = {"mu": ZERO, "sigma": self.graph.build_expression(rv.owner.inputs[2], value_axes)}
        variable.checked_record = self._add_unconstrained(variable, value, Distribution("Normal", parameters))

    def _create_unconstrained_input(self, rv: TensorVariable) -> tuple[TensorVariable, tuple[Plate, ...]]:
        shape = self.graph.evaluator.compute_shape(self.model.rvs_to_transforms[rv].forward(rv, *rv.owner.inputs))
        return self.graph.create_input(shape), self._build_axes("", shape)

    def _add_unconstrained(self, variable: ImportedVariable, value: TensorVariable, prior: Distribution) -> Variable:
        """Add and return the unconstrained variable `value`, and define `variable` as its transform."""
        rv, graph = variable.tensor, self.graph
        name, axes = f"{variable.name}{SEPARATOR}unconstrained", self._build_axes("", value.type.shape)
        graph.records[value] = variable.add_record(Variable(name, (), ParametricCPD((), (prior,)), axes))
        constrained = self.model.rvs_to_transforms[rv].backward(value, *rv.owner.inputs)
        graph.allows_translation = self._methods[rv] <= Method.FACTOR
        graph.records[rv] = variable.add_record(_build_derived(graph, variable.name, constrained, self._get_axes(rv)))
        return graph.records[value]

    def _import_as_factor(self, variable: ImportedVariable, cause: str) -> None:
        """Add PyMC's log-probability as a factor, divided by the surrogate prior of a free variable."""
        rv, graph, axes = variable.tensor, self.graph, self._get_axes(variable.tensor)
        transform, op_name = self.model.rvs_to_transforms[rv], get_op_name(rv.owner)
        if rv in graph.data:
            logp, variable.is_hidden = graph.build_logp(rv).sum(), True
        elif op_name in ("BernoulliRV", "CategoricalRV"):
            count = 2 if op_name == "BernoulliRV" else graph.evaluator.compute_shape(rv.owner.inputs[-1])[-1]
            uniform = pt.constant(np.full(count, 1 / count))
            record = build_categorical(graph, variable.name, uniform, axes, self._get_states(rv))
            graph.records[rv] = variable.add_record(record)
            logp = (graph.build_logp(rv) + np.log(count)).sum()
        elif not rv.dtype.startswith("float"):
            raise UntranslatableError(f"{cause}, which has no translation, and its integer support is unknown")
        elif (bounds := compute_bounds(rv, transform, graph.evaluator)) is not None and all(
            np.unique(side).size == 1 for side in bounds
        ):
            prior, log_prior = build_surrogate_prior(graph.get_placeholder(rv), bounds.min(), bounds.max())
            graph.records[rv] = variable.add_record(Variable(variable.name, (), ParametricCPD((), (prior,)), axes))
            logp = graph.build_logp(rv).sum() - log_prior
        else:
            value, _ = self._create_unconstrained_input(rv)
            prior, log_prior = build_surrogate_prior(value, -math.inf, math.inf)
            self._add_unconstrained(variable, value, prior)
            logp = graph.build_logp(rv, transform.backward(value, *rv.owner.inputs)).sum()
            logp += transform.log_jac_det(value, *rv.owner.inputs).sum() - log_prior
        self._add_factor(variable, graph.build_external_call(logp, Index((), np.asarray(0)), cause), ())


def _build_derived(graph: ModelGraph, name: str, tensor: TensorVariable, axes: tuple[Plate, ...]) -> Variable:
    """Return a numeric deterministic variable."""
    expression = graph.build_expression(tensor, axes)
    is_finite = not any(parent.dtype.startswith("float") for parent in graph.find_parents([tensor]))
    if is_finite and not axes and not has_array_leaves(expression):
        # The parser would give it states, whose indices its draws are not. A sum of one term prevents that.
        expression = Sum(expression, Plate("size_1_summed", range(1)))
    return Variable(name, (), DeterministicCPD(expression), axes)


def _format_intervals(low: np.ndarray, high: np.ndarray, record: Variable) -> object:
    """Return the evidence that each element of `record` lies in its interval, or None if its support implies that."""
    supports = [row.support_bounds for row in record.distributions] or [(-math.inf, math.inf)]
    start, end = min(bounds[0] for bounds in supports), max(bounds[1] for bounds in supports)

    def format_interval(lower: float, upper: float) -> float | Mapping[str, float] | None:
        if lower == upper:
            return float(lower)
        sides = (("at_least", lower, lower > start), ("at_most", upper, upper < end))
        return {key: float(bound) for key, bound, is_binding in sides if is_binding} or None

    cells = np.asarray(np.frompyfunc(format_interval, 2, 1)(low, high), object)
    return cells.tolist() if any(cell is not None for cell in cells.flat) else None
