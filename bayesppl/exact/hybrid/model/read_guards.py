"""Valid parameters for a barren variable wherever no query reads it.

`where(n > 0, severity, 0)` is defined at n = 0 even if the parameters of `severity` are invalid there.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import reduce
from graphlib import TopologicalSorter

import numpy as np

from bayesppl.exact.hybrid.model.inlining import ONE, ZERO
from bayesppl.exact.hybrid.model.nodes import LoweredCPD, LoweredModel, Node
from bayesppl.exact.hybrid.model.patterns import depends_on
from bayesppl.spec.ir.expressions import Constant, Expression, Operation, Reference, iter_references
from bayesppl.spec.ir.families import FAMILIES
from bayesppl.spec.ir.variables import DeterministicCPD, Distribution, ExpressionCPD, ParametricCPD


def guard_unread_variables(model: LoweredModel, barren_masks: Mapping[str, np.ndarray]) -> LoweredModel:
    """Return `model` with example parameters for the ancestors of its defined elements, where they are not read.

    Args:
        model: The model, with `defined_elements`.
        barren_masks: The barren elements of each variable that may be undefined.
    """
    nodes, required = dict(model.nodes), dict.fromkeys(model.defined_elements)
    for name, node in reversed(list(model.nodes.items())):
        readers = [nodes[other] for other in required if _reads_variable(nodes[other], name)]
        if not readers or name in required:
            continue
        required[name] = None
        if name in barren_masks and barren_masks[name].all() and len(node.cpds) == 1:
            condition = _join_conditions([_build_read_condition(reader, node) for reader in readers])
            inputs = [reference.name for reference in iter_references(condition) if reference.kind != "column"]
            if condition != ONE and name not in _collect_ancestors(nodes, inputs):
                nodes[name] = replace(node, cpds=(_guard_parameters(node.cpds[0], condition),))
    return replace(model, nodes=_sort_nodes(nodes)) if any(nodes[k] is not model.nodes[k] for k in nodes) else model


def _reads_variable(node: Node, name: str) -> bool:
    return any(reference.name == name for lowered_cpd in node.cpds for reference in lowered_cpd.variables)


def _list_parents(node: Node) -> list[str]:
    return [ref.name for lowered_cpd in node.cpds for ref in lowered_cpd.variables if ref.kind != "previous"]


def _collect_ancestors(nodes: Mapping[str, Node], names: list[str]) -> set[str]:
    ancestors, stack = set(names), list(names)
    while stack:
        parents = set(_list_parents(nodes[stack.pop()])) - ancestors
        ancestors |= parents
        stack += parents
    return ancestors


def _sort_nodes(nodes: Mapping[str, Node]) -> dict[str, Node]:
    sorter = TopologicalSorter({name: _list_parents(node) for name, node in nodes.items()})
    return {name: nodes[name] for name in sorter.static_order()}


def _join_conditions(conditions: list[Expression]) -> Expression:
    if ONE in conditions:
        return ONE
    return reduce(lambda left, right: Operation("or", (left, right)), [x for x in conditions if x != ZERO] or [ZERO])


def _build_read_condition(reader: Node, node: Node) -> Expression:
    """Return the condition under which each element of `reader` reads the same element of `node`; else ONE."""
    reference, lowered_cpd = Reference(node.name), reader.cpds[0]
    is_elementwise = all(item == reference for item in lowered_cpd.variables if item.name == node.name)
    if len(reader.cpds) > 1 or reader.plate != node.plate or not is_elementwise:
        return ONE
    conditions = [_build_expression_condition(selector, reference) for selector in lowered_cpd.selectors]
    for states, expressions in zip(np.ndindex(lowered_cpd.selector_sizes), _iterate_rows(lowered_cpd), strict=False):
        condition = _join_conditions([_build_expression_condition(item, reference) for item in expressions])
        for selector, state in zip(lowered_cpd.selectors, states, strict=True) if condition != ZERO else ():
            condition = Operation("and", (Operation("==", (selector, Constant(Fraction(state)))), condition))
        conditions.append(condition)
    return _join_conditions(conditions)


def _iterate_rows(lowered_cpd: LoweredCPD) -> Iterator[tuple[Expression, ...]]:
    cpd = lowered_cpd.cpd
    if isinstance(cpd, DeterministicCPD):
        yield (cpd.expression,)
    elif isinstance(cpd, ExpressionCPD):
        yield from cpd.rows
    elif isinstance(cpd, ParametricCPD):
        yield from (tuple(row.parameters.values()) for row in cpd.rows)


def _build_expression_condition(expression: Expression, reference: Reference) -> Expression:
    if not isinstance(expression, Operation) or not depends_on(expression, [reference]):
        return ONE if depends_on(expression, [reference]) else ZERO
    conditions = [_build_expression_condition(operand, reference) for operand in expression.operands]
    if expression.name == "where" and conditions[0] == ZERO and conditions[1] != conditions[2]:
        return Operation("where", (expression.operands[0], *conditions[1:]))
    return _join_conditions(conditions)


def _guard_parameters(lowered_cpd: LoweredCPD, condition: Expression) -> LoweredCPD:
    def guard_row(row: Distribution) -> Distribution:
        declared = FAMILIES[row.family].parameters
        if all(isinstance(value, Constant) for value in row.parameters.values()):
            return row
        parameters = {
            key: Operation("where", (condition, value, Constant(Fraction(declared[key].example))))
            for key, value in row.parameters.items()
        }
        return replace(row, parameters=parameters)

    cpd = lowered_cpd.cpd
    if isinstance(cpd, ParametricCPD):
        return replace(lowered_cpd, cpd=replace(cpd, rows=tuple(map(guard_row, cpd.rows))))
    return lowered_cpd
