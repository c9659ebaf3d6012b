"""Reader and writer for XMLBIF 0.3, as used by Weka, JavaBayes, AIspace, pgmpy and aGrUM. Version 0.2 is also read."""

import math
import re
from html import escape

from bayesppl.formats.network_builder import NetworkBuilder
from bayesppl.formats.network_exporter import NetworkExporter, format_table_rows
from bayesppl.formats.xml_tree import Element, parse_xml
from bayesppl.spec.ir.variables import DecisionCPD, UtilityCPD
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.file_io import PathLike, read_bytes

_UPPERCASE_DECLARATION_PATTERN = re.compile(rb"\A(?:\xef\xbb\xbf)?<\?XML[^>]*+")
_NODE_TYPES: dict[type, str] = {DecisionCPD: "decision", UtilityCPD: "utility"}


def read_network(path: PathLike) -> Scenario:
    """Read an XMLBIF file."""
    return parse_network(read_bytes(path), str(path))


def parse_network(content: bytes, origin: str) -> Scenario:
    """Parse an XMLBIF document. `origin` names the source in error messages."""
    builder = NetworkBuilder(origin)
    # JavaBayes wrote the declaration of version 0.2 in upper case, which is not well-formed XML.
    content = _UPPERCASE_DECLARATION_PATTERN.sub(lambda match: match[0].lower(), content, count=1)
    network = parse_xml(content, "bif", builder).get_unique_child("network", builder)
    for variable in network.find_children("variable"):
        name = variable.get_unique_child("name", builder).text
        states = tuple(state.text for state in variable.find_children("outcome") or variable.find_children("value"))
        match variable.attributes.get("type", "").lower():
            case "decision":
                builder.declare_decision(name, states, variable.line)
            case "utility":
                builder.declare_utility(name, variable.line)
            case _:
                builder.declare_variable(name, states, variable.line)
    for definition in network.children:
        if definition.tag in ("definition", "probability"):
            _add_definition(builder, definition)
    name_elements = network.find_children("name")
    return builder.build_scenario(name_elements[0].text if name_elements else "")


def _add_definition(builder: NetworkBuilder, definition: Element) -> None:
    name, line = definition.get_unique_child("for", builder).text, definition.line
    parents = [given.text for given in definition.find_children("given")]
    if name in builder.decisions:  # Its table, if any, is a policy.
        builder.add_decision(name, parents, line)
        return
    if definition.find_children("entry") or definition.find_children("default"):
        raise builder.make_error(line, f"{name}: <ENTRY> and <DEFAULT> cannot be read; list every row in <TABLE>")
    text = definition.get_unique_child("table", builder, name).text
    if name in builder.utilities:
        builder.add_utility(name, parents, text, line)
    elif definition.tag == "definition":
        builder.add_flat_table(name, parents, text, line)
    else:  # In the <PROBABILITY> of version 0.2 the child's state varies slowest.
        shape = builder.begin_table(name, parents, line)
        cells = builder.parse_numbers(name, text, math.prod(shape), line)
        builder.add_table(name, parents, cells.reshape(shape[-1], -1).T.reshape(shape), line)


def serialize_network(exporter: NetworkExporter) -> dict[str, str]:
    """Return the XMLBIF text, keyed by the destination path."""
    exporter.check_names()
    lines = ['<?xml version="1.0" encoding="UTF-8"?>', '<BIF VERSION="0.3">', "<NETWORK>"]
    lines.append(_format_element("NAME", exporter.export_title()))
    for variable in exporter.variables:
        node_type = _NODE_TYPES.get(type(variable.cpd), "nature")
        lines += [f'  <VARIABLE TYPE="{node_type}">', "  " + _format_element("NAME", variable.name)]
        # pyAgrum requires one outcome for a utility.
        lines += ["  " + _format_element("OUTCOME", state) for state in variable.states or ("0",)]
        lines.append("  </VARIABLE>")
    for variable in exporter.variables:
        parents, table = exporter.export_node(variable)
        lines += ["  <DEFINITION>", "  " + _format_element("FOR", variable.name)]
        lines += ["  " + _format_element("GIVEN", parent) for parent in parents]
        if table is not None:
            lines += ["    <TABLE>", *(f"      {row}" for row in format_table_rows(table)), "    </TABLE>"]
        lines.append("  </DEFINITION>")
    return exporter.make_output([*lines, "</NETWORK>", "</BIF>"])


def _format_element(tag: str, text: str) -> str:
    return f"  <{tag}>{escape(text, quote=False)}</{tag}>"
