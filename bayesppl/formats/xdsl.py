"""Reader and writer for XDSL, the format of GeNIe and SMILE. Variables and states are named by their ids."""

import logging
import re
from collections.abc import Sequence
from html import escape
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from bayesppl.formats.genie_equations import add_expressions, parse_equation
from bayesppl.formats.linear_gaussian import build_constant, extract_utility_weights
from bayesppl.formats.network_builder import MAX_VARIABLES, NetworkBuilder
from bayesppl.formats.network_exporter import ORIGINAL_NAME_ATTRIBUTE, NetworkExporter, format_table_rows
from bayesppl.formats.noisy_max import compute_noisy_max_table
from bayesppl.formats.xml_tree import Element, parse_xml
from bayesppl.spec.ir.expressions import Expression, NumericValue, Operation, Reference
from bayesppl.spec.ir.variables import DeterministicCPD, NoisyOrCPD, ParametricCPD, UtilityCPD, Variable
from bayesppl.spec.limits import MAX_CELLS
from bayesppl.spec.parser.cpt_rows import ROW_SUM_TOLERANCE
from bayesppl.spec.parser.locations import SourceLocation
from bayesppl.spec.parser.numbers import read_probability
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.file_io import PathLike, read_bytes

# pgmpy and pyAgrum cannot read <noisymax>, so a noisy-OR with at most this many causes is written as a table.
MAX_TABULATED_CAUSES = 12
# The latest pyAgrum version known to write table rows in reversed parent order.
MAX_PYAGRUM_VERSION = (3, 3)

_TABLE_TAGS = ("cpt", "deterministic", "noisymax", "utility")
_IDENTIFIER_PATTERN = re.compile(r"[^\W\d_]\w*")
_PYAGRUM_VERSION_PATTERN = re.compile(r"aGrUM ([0-9]{1,4})\.([0-9]{1,4})")

logger = logging.getLogger("bayesppl")


def read_network(path: PathLike) -> Scenario:
    """Read an XDSL file."""
    return parse_network(read_bytes(path), str(path))


def parse_network(content: bytes, origin: str) -> Scenario:
    """Parse an XDSL document. `origin` names the source in error messages."""
    builder = NetworkBuilder(origin)
    root = parse_xml(content, "smile", builder)
    if dynamic_elements := root.find_children("dynamic"):
        message = "a dynamic network cannot be read; unroll it in GeNIe and save that"
        raise builder.make_error(dynamic_elements[0].line, message)
    nodes = root.get_unique_child("nodes", builder).children
    name_by_id: dict[str, str] = {}
    for node in nodes:
        _declare_node(builder, node, name_by_id)
    genie = next(
        (genie for extensions in root.find_children("extensions") for genie in extensions.find_children("genie")), None
    )
    is_reversed = genie is not None and _detect_pyagrum_order(builder, genie, nodes)
    for node in nodes:
        parents = [name_by_id.get(parent_id, parent_id) for parent_id in _get_parent_ids(node)]
        name = name_by_id[node.attributes["id"]]
        _NODE_READERS[node.tag](
            builder, node, name, parents[::-1] if is_reversed and node.tag in _TABLE_TAGS else parents
        )
    display_name = genie.attributes.get("name") if genie else ""
    return builder.build_scenario(display_name or root.attributes.get("id", ""))


def _get_parent_ids(node: Element) -> list[str]:
    return [
        parent_id
        for element in node.find_children("parents")
        for parent_id in element.text.split(maxsplit=MAX_VARIABLES)
    ]


def _detect_pyagrum_order(builder: NetworkBuilder, genie: Element, nodes: list[Element]) -> bool:
    """Return whether the first parent varies fastest, as in pyAgrum's files. In GeNIe's, the last parent does."""
    version = _PYAGRUM_VERSION_PATTERN.match(genie.attributes.get("app", ""))
    if version is None or all(len(_get_parent_ids(node)) < 2 for node in nodes):
        return False
    if (int(version[1]), int(version[2])) > MAX_PYAGRUM_VERSION:
        raise builder.make_error(
            genie.line,
            f"{version[0]} wrote it, and its rows may be in GeNIe's order or in that of earlier pyAgrum; "
            "save it from pyAgrum as BIF",
        )
    logger.warning("%s: %s wrote it, so its rows are read in pyAgrum's order, not GeNIe's", builder.origin, version[0])
    return True


def _get_id(builder: NetworkBuilder, element: Element) -> str:
    if not element.attributes.get("id"):
        raise builder.make_error(element.line, f"<{element.tag}> has no id; give it one")
    return element.attributes["id"]


def _declare_node(builder: NetworkBuilder, node: Element, name_by_id: dict[str, str]) -> None:
    node_id = _get_id(builder, node)
    if node.tag not in _NODE_READERS:
        problem = f"{node_id} is of the type <{node.tag}>, which cannot be read"
        raise builder.make_error(node.line, f"{problem}; change it to a general chance node in GeNIe")
    original_names = (
        element.text
        for element in node.find_children("property")
        if element.attributes.get("id") == ORIGINAL_NAME_ATTRIBUTE
    )
    name = name_by_id.setdefault(node_id, next(original_names, node_id))
    states = tuple(_get_id(builder, state) for state in node.find_children("state"))
    if node.tag == "decision":
        builder.declare_decision(name, states, node.line)
    elif node.tag in ("utility", "mau"):
        builder.declare_utility(name, node.line)
    else:
        builder.declare_variable(name, () if node.tag == "equation" else states, node.line, node.tag == "equation")


def _read_cpt_node(builder: NetworkBuilder, node: Element, name: str, parents: list[str]) -> None:
    element = node.get_unique_child("probabilities", builder, name)
    builder.add_flat_table(name, parents, element.text, element.line)


def _read_deterministic_node(builder: NetworkBuilder, node: Element, name: str, parents: list[str]) -> None:
    element = node.get_unique_child("resultingstates", builder, name)
    builder.add_deterministic_table(name, parents, element.text.split(maxsplit=MAX_CELLS), element.line)


def _read_decision_node(builder: NetworkBuilder, node: Element, name: str, parents: list[str]) -> None:
    builder.add_decision(name, parents, node.line)


def _read_utility_node(builder: NetworkBuilder, node: Element, name: str, parents: list[str]) -> None:
    element = node.get_unique_child("utilities", builder, name)
    builder.add_utility(name, parents, element.text, element.line)


def _read_multi_attribute_node(builder: NetworkBuilder, node: Element, name: str, parents: list[str]) -> None:
    """Read a utility that is a weighted sum or an expression of other utilities."""
    builder.begin_definition(name, parents, node.line)
    for parent in parents:
        if parent not in builder.utilities:
            problem = f"{name} combines utilities, so its parent {parent} must be one"
            raise builder.make_error(node.line, f"{problem}; move the dependence into the utility tables")
    if node.find_children("expression"):
        cpd = _parse_node_equation(
            builder, node, name, parents, node.get_unique_child("expression", builder, name).text
        )
        if not isinstance(cpd, DeterministicCPD):
            raise builder.make_error(node.line, f"{name} is a utility, so it cannot be random; remove the generator")
        builder.add_cpd(name, UtilityCPD(cpd.expression))
        return
    text = node.get_unique_child("weights", builder, name).text if parents else ""
    weights = builder.parse_numbers(name, text, len(parents), node.line, "<weights>").tolist()
    with SourceLocation(builder.origin, node.line, name):
        terms: list[Expression] = [
            Operation("*", (build_constant(weight), NumericValue(Reference(parent))))
            for weight, parent in zip(weights, parents, strict=True)
        ]
    builder.add_cpd(name, UtilityCPD(add_expressions(terms or [build_constant(0)])))


def _read_equation_node(builder: NetworkBuilder, node: Element, name: str, parents: list[str]) -> None:
    builder.begin_definition(name, parents, node.line)
    node_id, _, text = node.get_unique_child("definition", builder, name).text.partition("=")
    if node_id.strip() != node.attributes["id"]:
        raise builder.make_error(node.line, f"{name}: its equation must begin with `{node.attributes['id']}=`")
    builder.add_cpd(name, _parse_node_equation(builder, node, name, parents, text))


def _parse_node_equation(
    builder: NetworkBuilder, node: Element, name: str, parents: list[str], text: str
) -> DeterministicCPD | ParametricCPD:
    with SourceLocation(builder.origin, node.line, name):
        return parse_equation(text, dict(zip(_get_parent_ids(node), builder.make_references(parents), strict=True)))


def _read_noisy_max_node(builder: NetworkBuilder, node: Element, name: str, parents: list[str]) -> None:
    axes = builder.begin_definition(name, parents, node.line)
    builder.check_discrete_parents(name, parents, node.line)
    effects, leak = _read_noisy_max_parameters(builder, node, name, [len(states) for states in axes])
    is_noisy_or = bool(parents) and all(effect.shape == (2, 2) and effect[1, 0] == 0 for effect in effects)
    if is_noisy_or:
        strengths = tuple(read_probability(float(effect[0, 0])) for effect in effects)
        builder.add_cpd(name, NoisyOrCPD(builder.make_references(parents), strengths, read_probability(float(leak[0]))))
    else:
        builder.reserve_table(name, axes, node.line)
        builder.add_table(name, parents, compute_noisy_max_table(effects, leak), node.line)


def _read_noisy_max_parameters(
    builder: NetworkBuilder, node: Element, name: str, cardinalities: list[int]
) -> tuple[list[NDArray[np.float64]], NDArray[np.float64]]:
    """Return each parent's effect with axes (parent state, state), and the leak with axes (state,)."""
    *parent_cardinalities, state_count = cardinalities
    element = node.get_unique_child("parameters", builder, name)
    cell_count = (sum(parent_cardinalities) + 1) * state_count
    rows = builder.parse_numbers(name, element.text, cell_count, element.line, "<parameters>").reshape(-1, state_count)
    if not ((rows >= 0) & (rows <= 1)).all() or np.abs(rows.sum(axis=1) - 1).max() > float(ROW_SUM_TOLERANCE):
        problem = f"{name}: <parameters> must be rows of {state_count} probabilities that each add up to 1"
        raise builder.make_error(element.line, f"{problem}; correct them")
    rows /= rows.sum(axis=1, keepdims=True)
    # Without <strengths>, the rows follow the order of each parent's states.
    strengths_text = " ".join(strengths.text for strengths in node.find_children("strengths")) or " ".join(
        str(state) for cardinality in parent_cardinalities for state in range(cardinality)
    )
    state_indices = builder.parse_numbers(name, strengths_text, len(rows) - 1, node.line, "<strengths>")
    effects = []
    for cardinality, end in zip(parent_cardinalities, accumulate(parent_cardinalities), strict=True):
        # A parent's k-th parameter row applies to its state permutation[k].
        permutation = state_indices[end - cardinality : end]
        if not np.array_equal(np.sort(permutation), np.arange(cardinality)):
            problem = f"{name}: <strengths> must number each parent's states once, from 0"
            raise builder.make_error(node.line, f"{problem}; correct them")
        effects.append(rows[end - cardinality : end][np.argsort(permutation)])
    return effects, rows[-1]


_NODE_READERS = {
    "cpt": _read_cpt_node,
    "deterministic": _read_deterministic_node,
    "noisymax": _read_noisy_max_node,
    "equation": _read_equation_node,
    "decision": _read_decision_node,
    "utility": _read_utility_node,
    "mau": _read_multi_attribute_node,
}


def serialize_network(exporter: NetworkExporter) -> dict[str, str]:
    """Return the XDSL text, keyed by the destination path."""
    exporter.check_names()
    node_ids = exporter.assign_node_ids(_IDENTIFIER_PATTERN.fullmatch)
    title = exporter.export_title()
    network_id = title if _IDENTIFIER_PATTERN.fullmatch(title) else "Network"
    lines = [
        '<?xml version="1.0" encoding="UTF-8"?>',
        f'<smile version="1.0" id="{network_id}">',
        "  <nodes>",
    ]
    for variable in exporter.variables:
        lines += _format_node(exporter, variable, node_ids)
    lines += [
        "  </nodes>",
        "  <extensions>",
        f'    <genie version="1.0" app="bayesppl" name="{escape(title)}">',
    ]
    for name, (x, y) in exporter.compute_layout().items():
        lines += [
            f'      <node id="{node_ids[name]}">',
            f"        <name>{escape(name)}</name>",
            '        <interior color="e5f6f7" />',
            '        <outline color="000080" />',
            '        <font color="000000" name="Arial" size="8" />',
            f"        <position>{x} {y} {x + 100} {y + 40}</position>",
            "      </node>",
        ]
    return exporter.make_output([*lines, "    </genie>", "  </extensions>", "</smile>"])


def _format_node(exporter: NetworkExporter, variable: Variable, node_ids: dict[str, str]) -> list[str]:
    cpd, node_id = variable.cpd, node_ids[variable.name]
    parents: Sequence[str] = variable.parents
    if isinstance(cpd, NoisyOrCPD) and len(cpd.strengths) > MAX_TABULATED_CAUSES:
        tag = "noisymax"
        rows = [f"{float(probability)!r} {float(1 - probability)!r}" for probability in (*cpd.strengths, cpd.leak)]
        contents = {"strengths": " ".join(["0 1"] * len(cpd.strengths)), "parameters": " 0 1 ".join(rows)}
    elif weights := extract_utility_weights(variable, exporter.scenario.network.utilities):
        tag, contents = "mau", {"weights": " ".join(repr(weights[parent]) for parent in parents)}
    else:
        parents, table = exporter.export_node(variable)
        tag, table_tag = ("cpt", "probabilities") if variable.states else ("utility", "utilities")
        tag, contents = ("decision", {}) if table is None else (tag, {table_tag: " ".join(format_table_rows(table))})
    if parents:
        contents = {"parents": " ".join(node_ids[parent] for parent in parents), **contents}
    children = [f'<state id="{escape(state)}" />' for state in variable.states]
    children += [f"<{child_tag}>{text}</{child_tag}>" for child_tag, text in contents.items()]
    if node_id != variable.name:
        children.append(f'<property id="{ORIGINAL_NAME_ATTRIBUTE}">{escape(variable.name)}</property>')
    return [f'    <{tag} id="{node_id}">', *(f"      {child}" for child in children), f"    </{tag}>"]
