"""Conversion of IR expressions and distributions to syntax trees, without tokenizing any text.

The parser resolves and validates such a tree like one from a spec, and the tree's text is its serialized form.
"""

import ast
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from bayesppl.errors import BayespplError, format_unknown_name_error
from bayesppl.spec.ir.expressions import Constant, Dot, Expression, NumericValue, Operation, Reference, StateLookup, Sum
from bayesppl.spec.ir.external import ExternalFunction
from bayesppl.spec.ir.families import TRUNCATION_KEYS
from bayesppl.spec.ir.multivariate import MULTIVARIATE_FAMILIES
from bayesppl.spec.ir.operators import OPERATORS
from bayesppl.spec.ir.plates import ConstantArray, Index, Plate
from bayesppl.spec.ir.variables import Distribution, MultivariateCPD
from bayesppl.spec.parser.expressions import (
    TOKEN_PATTERN,
    Identifier,
    ParsedExpression,
    StringLiteral,
    TerminalTable,
    check_expression_depth,
    check_expression_length,
)
from bayesppl.spec.parser.ir_arrays import ArrayCollector
from bayesppl.spec.parser.numbers import parse_state_values, read_number, serialize_number
from bayesppl.spec.parser.values import check_distinct

_MAX_LISTED_NUMBERS = 16


def build_syntax_tree(
    record: Expression | Distribution | MultivariateCPD, arrays: ArrayCollector | None = None
) -> ParsedExpression:
    """Return the syntax tree of `record`, and add its plates and arrays to `arrays`.

    A record that the expression language cannot represent is an error.
    """
    builder = _SyntaxBuilder(arrays or ArrayCollector(()))
    if isinstance(record, MultivariateCPD):
        root = builder.build_multivariate(record)
    else:
        root = builder.build_distribution(record) if isinstance(record, Distribution) else builder.build_node(record, 0)
    text = builder.table.format_node(root)
    check_expression_length(len(text))
    return ParsedExpression(text, root, builder.table, is_from_records=True)


class _SyntaxBuilder:
    def __init__(self, arrays: ArrayCollector) -> None:
        self.table, self._arrays = TerminalTable(), arrays

    def build_distribution(self, distribution: Distribution) -> ast.expr:
        nodes = {name: self.build_node(argument, 0) for name, argument in distribution.parameters.items()}
        bounds = {key.removeprefix("truncation_"): nodes.pop(key) for key in TRUNCATION_KEYS if key in nodes}
        keywords: dict[str, ast.expr] = {}
        for name, node in nodes.items():  # The elements of a list parameter, such as "cutpoints[0]", are in order.
            key, bracket, _ = name.partition("[")
            keywords[key] = ast.List([*getattr(keywords.get(key), "elts", ()), node]) if bracket else node
        call = self._build_call(
            distribution.family.removeprefix("Truncated[").partition("[")[0].rstrip("]"), [], keywords
        )
        return self._build_call("Truncated", [call], bounds) if bounds else call

    def _build_call(self, name: str, operands: list[ast.expr], keywords: Mapping[str, ast.expr]) -> ast.expr:
        nodes = [ast.keyword(self._build_name(key).id, node) for key, node in keywords.items()]
        return ast.Call(self._build_name(name), operands, nodes)

    def build_multivariate(self, cpd: MultivariateCPD) -> ast.expr:
        declarations = MULTIVARIATE_FAMILIES[cpd.family].parameters if cpd.family in MULTIVARIATE_FAMILIES else {}
        keywords = [
            ast.keyword(
                self._build_name(name).id,
                self._build_array(entries, declarations[name].rank if name in declarations else 1),
            )
            for name, entries in cpd.parameters.items()
        ]
        return ast.Call(self._build_name(cpd.family), [], keywords)

    def _build_array(self, entries: Sequence[Expression], rank: int) -> ast.expr:
        """Return nested lists or, for many numbers, the name of a constant, which keeps the text short."""
        if not rank:
            return self.build_node(entries[0], 0)
        size = len(entries) if rank == 1 else math.isqrt(len(entries))
        numbers = [float(entry.value) for entry in entries if isinstance(entry, Constant)]
        if len(numbers) == len(entries) == size**rank > _MAX_LISTED_NUMBERS:
            plate = Plate(f"size {size}", range(size))
            self._arrays.add_plate(plate)
            array = ConstantArray((plate.name,) * rank, np.reshape(numbers, (size,) * rank))
            return self._build_name(self._arrays.add_constant(array))
        stride = size ** (rank - 1)
        return ast.List([self._build_array(entries[k : k + stride], rank - 1) for k in range(0, len(entries), stride)])

    def build_node(self, expression: Expression, depth: int) -> ast.expr:
        check_expression_depth(depth)
        # The terminal count bounds the text length from below, and stops the exponential expansion of shared subtrees.
        check_expression_length(len(self.table.terminals))
        match expression:
            case Constant(value):
                return self._build_number(read_number(value))
            case NumericValue(reference):
                return self._build_reference(reference)
            case StateLookup(reference, numbers):
                return self._build_lookup(reference, [read_number(number) for number in numbers])
            case ConstantArray((), values):
                return self._build_number(read_number(float(values)))
            case ConstantArray():
                return self._build_name(self._arrays.add_constant(expression))
            case Sum(operand, plate):
                return self._build_reduction("sum", [operand], plate, depth)
            case Dot(left, right, plate):
                return self._build_reduction("dot", [left, right], plate, depth)
            case Operation(name, operands):
                return self._build_operation(name, [self.build_node(operand, depth + 1) for operand in operands])
        raise BayespplError(
            f"an expression contains a value of type {type(expression).__name__}; "
            "use Constant, ConstantArray, NumericValue, StateLookup, Operation, Sum or Dot"
        )

    def _build_reduction(self, name: str, operands: list[Expression], plate: Plate, depth: int) -> ast.expr:
        self._arrays.add_plate(plate)
        arguments = [self.build_node(operand, depth + 1) for operand in operands]
        return ast.Call(self._build_name(name), [*arguments, self._build_name(plate.name)])

    def _build_operation(self, name: str, operands: list[ast.expr]) -> ast.expr:
        if isinstance(name, ExternalFunction):
            return ast.Call(self._build_name(name), operands)
        if name not in OPERATORS:
            raise BayespplError(format_unknown_name_error("there is no operator", name, OPERATORS, "The operators"))
        operator = OPERATORS[name]
        if len(operands) != operator.arity:
            raise BayespplError(f"operator {name!r} needs {operator.arity} operand(s), but has {len(operands)}")
        match operator.ast_type and operator.ast_type():
            case ast.unaryop() as node:
                return ast.UnaryOp(node, operands[0])
            case ast.operator() as node:
                return ast.BinOp(operands[0], node, operands[1])
            case ast.cmpop() as node:
                return ast.Compare(operands[0], [node], operands[1:])
            case ast.boolop() as node:
                return ast.BoolOp(node, operands)
        return ast.Call(self._build_name(name), operands)

    def _build_number(self, number: Fraction) -> ast.expr:
        """Literals are non-negative decimals, so a sign or a denominator becomes an operation."""
        if number < 0:
            return self._build_operation("neg", [self._build_number(-number)])
        literal = serialize_number(number)
        if isinstance(literal, str) and number.denominator != 1:
            parts = [self._build_number(Fraction(part)) for part in number.as_integer_ratio()]
            return self._build_operation("/", parts)
        return ast.Name(self.table.add_terminal(Constant(number), str(literal)))

    def _build_name(self, name: str) -> ast.Name:
        token = TOKEN_PATTERN.fullmatch(name)
        if not name or "`" in name:
            raise BayespplError(f"the name {name!r} is empty or contains a backtick, so no expression can refer to it")
        return ast.Name(
            self.table.add_terminal(Identifier(name), name if token and token["name"] == name else f"`{name}`")
        )

    def _build_reference(self, reference: Reference) -> ast.expr:
        name = self._build_name(reference.name)
        if reference.index is not None and not reference.index.is_implied:
            subscripts = [self._build_subscript(*item) for item in self._arrays.unravel_index(reference)]
            return ast.Subscript(name, ast.Tuple(subscripts) if subscripts[1:] else subscripts[0])
        return ast.Call(self._build_name("previous"), [name]) if reference.kind == "previous" else name

    def _build_subscript(self, axis: Plate, position: Index) -> ast.expr:
        """Return a label if the position is constant, a plate name if it is the identity, else a constant's name."""
        if not position.plates:
            label = axis.labels[int(position.values)] if axis.labels else int(position.values)
            return self._build_string(label) if isinstance(label, str) else self._build_number(Fraction(label))
        if position.plates == (axis.name,) and np.array_equal(position.values, np.arange(axis.size)):
            return self._build_name(axis.name)
        return self._build_name(self._arrays.add_constant(position))

    def _build_string(self, text: str) -> ast.expr:
        quote = "'" if '"' in text else '"'
        if quote in text:
            raise BayespplError(f"the label {text!r} contains both kinds of quotes, so no expression can refer to it")
        return ast.Name(self.table.add_terminal(StringLiteral(text), f"{quote}{text}{quote}"))

    def _build_indicator(self, reference: Reference, state: str) -> ast.expr:
        return self._build_operation("==", [self._build_reference(reference), self._build_string(state)])

    def _build_lookup(self, reference: Reference, numbers: Sequence[Fraction]) -> ast.expr:
        """Return the bare reference if `numbers` are the values of its states, else a weighted sum of indicators."""
        check_distinct(reference.states)
        if not numbers or len(numbers) != len(reference.states):
            raise BayespplError(
                f"a StateLookup needs one number per state of {reference} ({len(reference.states)}), "
                f"but has {len(numbers)}"
            )
        if reference.kind != "column" and tuple(numbers) == parse_state_values(reference.states):
            return self._build_reference(reference)
        weighted_states = [(state, number) for state, number in zip(reference.states, numbers, strict=True) if number]
        terms = []
        for state, number in weighted_states or [(reference.states[0], numbers[0])]:
            indicator = self._build_indicator(reference, state)
            terms.append(
                indicator if number == 1 else self._build_operation("*", [self._build_number(number), indicator])
            )
        return self._build_balanced_sum(terms)

    def _build_balanced_sum(self, terms: Sequence[ast.expr]) -> ast.expr:
        if len(terms) == 1:
            return terms[0]
        middle = (len(terms) + 1) // 2
        return self._build_operation("+", [self._build_balanced_sum(half) for half in (terms[:middle], terms[middle:])])
