"""Conversion between scenarios and pgmpy or pyAgrum networks. Both packages are optional and imported on demand."""

import math
import warnings
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.formats.linear_gaussian import INTERCEPT, build_constant, build_normal
from bayesppl.formats.network_builder import NetworkBuilder
from bayesppl.formats.network_exporter import NetworkExporter
from bayesppl.spec.ir.variables import ParametricCPD
from bayesppl.spec.parser.locations import SourceLocation
from bayesppl.spec.scenario import Scenario
from bayesppl.tabular.text import convert_to_text

if TYPE_CHECKING:
    from pgmpy.factors.continuous import LinearGaussianCPD
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.models import DiscreteBayesianNetwork, LinearGaussianBayesianNetwork
    from pyagrum import BayesNet, Tensor

# Type aliases are evaluated lazily, so `inspect.signature` works on the public functions without these packages.
type PgmpyNetwork = DiscreteBayesianNetwork | LinearGaussianBayesianNetwork
type PyagrumNetwork = BayesNet


def _import_optional_module(module_name: str) -> ModuleType:
    package = module_name.partition(".")[0]
    try:
        with warnings.catch_warnings(action="ignore"):
            return import_module(module_name)
    except ImportError as error:
        raise BayespplError(
            f"{package} cannot be imported ({error}); install it with `pip install {package}`"
        ) from None


def _check_class(value: object, class_names: tuple[str, ...], builder: NetworkBuilder) -> None:
    """Check the type of `value` by class name, which needs no import. The error names the first two classes."""
    if not any(base.__name__ in class_names for base in type(value).__mro__):
        raise builder.make_error(0, f"needs a {' or a '.join(class_names[:2])}, but was given a {type(value).__name__}")


def from_pgmpy(model: PgmpyNetwork) -> Scenario:
    """Convert a pgmpy network to a scenario.

    Args:
        model: A `DiscreteBayesianNetwork` or a `LinearGaussianBayesianNetwork`, with a CPD for every node.

    Returns:
        The equivalent scenario. Node names and states are converted to strings.

    Raises:
        BayespplError: If `model` has another type, or a CPD is missing, invalid or inconsistent with the graph.
    """
    builder = NetworkBuilder("from_pgmpy")
    _check_class(model, ("DiscreteBayesianNetwork", "LinearGaussianBayesianNetwork", "BayesianNetwork"), builder)
    cpds = {cpd.variable: cpd for cpd in model.get_cpds()}
    for node in model.nodes:
        if node not in cpds:
            raise builder.make_error(0, f"{node} has no CPD; give it one with add_cpds")
        _check_class(cpds[node], ("TabularCPD", "LinearGaussianCPD"), builder)
        is_continuous = hasattr(cpds[node], "beta")
        states = () if is_continuous else tuple(map(convert_to_text, cpds[node].state_names[node]))
        builder.declare_variable(convert_to_text(node), states, 0, is_continuous)
    for node in model.nodes:
        cpd, graph_parents = cpds[node], list(model.predecessors(node))
        if set(cpd.variables[1:]) != set(graph_parents):
            raise builder.make_error(
                0,
                f"{node}: its CPD has the parents [{format_name_list(cpd.variables[1:])}] "
                f"but the graph has [{format_name_list(graph_parents)}]; make them agree",
            )
        add_cpd = _add_linear_gaussian_cpd if hasattr(cpd, "beta") else _add_tabular_cpd
        add_cpd(builder, cpd)
    return builder.build_scenario(convert_to_text(model.name))


def _add_tabular_cpd(builder: NetworkBuilder, cpd: TabularCPD) -> None:
    name, *parents = map(convert_to_text, cpd.variables)
    axes = builder.begin_definition(name, parents, 0)
    builder.reserve_table(name, axes, 0)
    weights = np.moveaxis(np.asarray(cpd.values, dtype=np.float64), 0, -1)
    # Each CPD stores its own list of a parent's states, possibly in a different order than the parent's CPD.
    for axis, parent in enumerate(cpd.variables[1:]):
        cpd_states = [convert_to_text(state) for state in cpd.state_names[parent]]
        if sorted(cpd_states) != sorted(axes[axis]):
            raise builder.make_error(
                0,
                f"{name}: its CPD gives {parent} the states [{format_name_list(cpd_states)}], "
                f"but {parent} has [{format_name_list(axes[axis])}]; pass the same state_names to both",
            )
        state_indices = {state: index for index, state in enumerate(cpd_states)}
        weights = weights.take([state_indices[state] for state in axes[axis]], axis=axis)
    builder.add_table(name, parents, weights, 0)


def _add_linear_gaussian_cpd(builder: NetworkBuilder, cpd: LinearGaussianCPD) -> None:
    name = convert_to_text(cpd.variable)
    mean = dict(zip([INTERCEPT, *map(convert_to_text, cpd.evidence)], map(float, cpd.beta), strict=True))
    with SourceLocation(builder.origin, 0, name):
        builder.add_cpd(name, ParametricCPD((), (build_normal(mean, build_constant(float(cpd.std))),)))


def to_pgmpy(scenario: Scenario) -> PgmpyNetwork:
    """Convert a scenario to a pgmpy network. Omitted parts, such as evidence, are logged as a warning.

    Args:
        scenario: A scenario whose variables are all discrete or all linear Gaussian.

    Returns:
        A `DiscreteBayesianNetwork` or a `LinearGaussianBayesianNetwork`.

    Raises:
        BayespplError: If pgmpy is not installed or cannot represent a variable.
    """
    exporter = NetworkExporter(scenario, "to_pgmpy", "a pgmpy network")
    models = _import_optional_module("pgmpy.models")
    if any(variable.states for variable in exporter.variables):
        model, cpds = models.DiscreteBayesianNetwork(), _build_tabular_cpds(exporter)
    else:
        model, cpds = models.LinearGaussianBayesianNetwork(), _build_linear_gaussian_cpds(exporter)
    model.name = exporter.export_title(default="")
    model.add_nodes_from(scenario.variables)
    # In topological order, pgmpy's cycle check takes constant time per edge.
    model.add_edges_from([(parent, variable.name) for variable in exporter.variables for parent in variable.parents])
    model.add_cpds(*cpds)
    exporter.log_warnings()
    return model


def _build_tabular_cpds(exporter: NetworkExporter) -> list[TabularCPD]:
    cpd_class = _import_optional_module("pgmpy.factors.discrete").TabularCPD
    variables, cpds = exporter.scenario.variables, []
    for variable in exporter.variables:
        table = exporter.export_table(variable)
        *parent_cardinalities, state_count = table.shape
        cpds.append(
            cpd_class(
                variable.name,
                state_count,
                values=table.reshape(-1, state_count).T.copy(),
                evidence=list(variable.parents) or None,
                evidence_card=parent_cardinalities or None,
                state_names={name: list(variables[name].states) for name in (variable.name, *variable.parents)},
            )
        )
    return cpds


def _build_linear_gaussian_cpds(exporter: NetworkExporter) -> list[LinearGaussianCPD]:
    cpd_class = _import_optional_module("pgmpy.factors.continuous").LinearGaussianCPD
    cpds = []
    for variable in exporter.variables:
        ((mean, variance),) = exporter.export_linear_gaussians(variable)
        if variance == 0:
            raise exporter.make_unsupported_error(f"{variable.name}, which is a derived quantity")
        beta = [mean.get(name, 0.0) for name in (INTERCEPT, *variable.parents)]
        cpds.append(cpd_class(variable.name, beta, math.sqrt(variance), list(variable.parents)))
    return cpds


def from_pyagrum(network: PyagrumNetwork) -> Scenario:
    """Convert a pyAgrum network to a scenario.

    Args:
        network: A `BayesNet` with variables of any type.

    Returns:
        The equivalent scenario. The labels of each variable become its states.

    Raises:
        BayespplError: If `network` has another type, or a table is invalid or too large.
    """
    builder = NetworkBuilder("from_pyagrum")
    _check_class(network, ("BayesNet",), builder)
    nodes = sorted(network.nodes())
    for node in nodes:
        builder.declare_variable(network.variable(node).name(), tuple(network.variable(node).labels()), 0)
    for node in nodes:
        tensor = network.cpt(node)
        # The array axes of a tensor are in the reverse order of its names.
        *parents, name = reversed(tensor.names)
        shape = builder.reserve_table(name, builder.begin_definition(name, parents, 0), 0)
        builder.add_table(name, parents, _materialize_tensor(tensor).reshape(shape), 0)
    return builder.build_scenario(network.propertyWithDefault("name", ""))


def _materialize_tensor(tensor: Tensor) -> NDArray[np.float64]:
    """Copy through a dense tensor: `toarray` returns uninitialized memory for lazy aggregators such as OR."""
    dense_tensor = type(tensor)()
    for variable in tensor.variablesSequence():
        dense_tensor.add(variable)
    dense_tensor.fillWith(tensor)
    return np.array(dense_tensor.toarray(), dtype=np.float64)


def to_pyagrum(scenario: Scenario) -> PyagrumNetwork:
    """Convert a scenario to a pyAgrum network. Omitted parts, such as evidence, are logged as a warning.

    Args:
        scenario: A scenario whose variables are all discrete.

    Returns:
        A `BayesNet` of `LabelizedVariable` nodes.

    Raises:
        BayespplError: If pyAgrum is not installed or cannot represent a variable or a name.
    """
    exporter = NetworkExporter(scenario, "to_pyagrum", "a pyAgrum network")
    pyagrum = _import_optional_module("pyagrum")
    tables = [exporter.export_table(variable) for variable in exporter.variables]
    exporter.check_names()
    network = pyagrum.BayesNet(exporter.export_title())
    for variable, table in zip(exporter.variables, tables, strict=True):
        node = network.add(pyagrum.LabelizedVariable(variable.name, variable.name, list(variable.states)))
        for parent in reversed(variable.parents):
            network.addArc(network.idFromName(parent), node)
        network.cpt(node).fillWith(table.ravel().tolist())
    exporter.log_warnings()
    return network
