"""Expression trees, and a traversal that takes its arithmetic from the caller."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple, cast

from bayesppl.spec.ir.external import ExternalFunction, get_implementation
from bayesppl.spec.ir.operators import OPERATORS, Operator
from bayesppl.spec.ir.plates import ConstantArray, Index, Plate


class Reference(NamedTuple):
    """An input of a variable.

    Attributes:
        name: The name of a variable or a data column, or "row".
        states: Labels along this reference's axis of a table. An integer variable with finite support has its
            values, in increasing order. Empty for any other numeric input.
        kind: A variable, its element in the previous row, a data column, or the row index. Only a lowered
            model has "element": a variable that is read neither at the same element nor by group; and "total":
            the sum of a node's elements, whose `index` gives the reading element that each belongs to.
        index: The element, or for a column the row, that each element of the reader reads. None if the input is a
            scalar, or has the reader's plates and is read at the same element.
    """

    name: str
    states: tuple[str, ...] = ()
    kind: Literal["variable", "previous", "column", "row", "element", "total"] = "variable"
    index: Index | None = None  # type: ignore[assignment]

    def __str__(self) -> str:
        if self.index is not None and self.index.text:
            return f"{self.name}[{self.index.text}]"
        return f"previous {self.name}" if self.kind == "previous" else self.name


@dataclass(frozen=True)
class Constant:
    """An exact rational constant."""

    value: Fraction


@dataclass(frozen=True)
class NumericValue:
    """The value of a numeric variable, of a numeric column, or of the row index."""

    reference: Reference


@dataclass(frozen=True)
class StateLookup:
    """`numbers[k]`, where k is the state index of a categorical variable or column.

    It represents both an indicator such as `X == "red"` and the numeric value of states that are numbers.
    """

    reference: Reference
    numbers: tuple[Fraction, ...]


@dataclass(frozen=True)
class Operation:
    """The operator `OPERATORS[name]`, or the ExternalFunction `name`, applied to exactly `arity` operands."""

    name: str
    operands: tuple[Expression, ...]

    @property
    def operator(self) -> Operator:
        """The declaration of the operator."""
        return self.name.operator if isinstance(self.name, ExternalFunction) else OPERATORS[self.name]


@dataclass(frozen=True)
class Sum:
    """The sum of `operand` over the positions of `plate`, which hides an outer plate of the same name."""

    operand: Expression
    plate: Plate


@dataclass(frozen=True)
class Dot:
    """The sum of `left * right` over the positions of `plate`."""

    left: Expression
    right: Expression
    plate: Plate

    @property
    def operand(self) -> Expression:
        """The summand."""
        return Operation("*", (self.left, self.right))


Reduction = Sum | Dot
Leaf = Constant | NumericValue | StateLookup
# A lowered expression has none of these. The evaluator of a reduction evaluates its operand with one more axis.
ArrayLeaf = ConstantArray | Reduction
Expression = Leaf | ArrayLeaf | Operation


def evaluate_expression[T](
    expression: Expression, evaluate_leaf: Callable[[Leaf], T], operations: Mapping[str, Callable[..., T]]
) -> T:
    """Evaluate an expression bottom-up in the caller's value domain.

    Args:
        expression: The root of the tree.
        evaluate_leaf: Returns the value of a leaf, including any ArrayLeaf that the expression has.
        operations: The implementation of each operator, keyed by `Operator.name`.

    Returns:
        The value of the root.
    """
    if isinstance(expression, Operation):
        name = expression.name
        return (operations.get(name) or get_implementation(operations, name))(
            *(evaluate_expression(operand, evaluate_leaf, operations) for operand in expression.operands)
        )
    return evaluate_leaf(cast("Leaf", expression))


def iter_leaves(expression: Expression) -> Iterator[Leaf | ArrayLeaf]:
    """Yield each leaf from left to right. A reduction is followed by the leaves of its operand."""
    stack = [expression]
    while stack:
        node = stack.pop()
        if isinstance(node, Operation):
            stack.extend(reversed(node.operands))
            continue
        yield node
        if isinstance(node, Reduction):
            stack.append(node.operand)


def iter_references(expression: Expression) -> Iterator[Reference]:
    """Yield the reference of each leaf that has one, from left to right, including duplicates."""
    return (leaf.reference for leaf in iter_leaves(expression) if isinstance(leaf, (NumericValue, StateLookup)))


def iter_external_functions(expression: Expression) -> Iterator[ExternalFunction]:
    """Yield each ExternalFunction that a lowered `expression` calls, including duplicates."""
    stack = [expression]
    while stack:
        if isinstance(node := stack.pop(), Operation):
            stack.extend(node.operands)
            if isinstance(node.name, ExternalFunction):
                yield node.name


def has_external_function(expression: Expression) -> bool:
    """Return whether a lowered `expression` calls an ExternalFunction, about whose values nothing is known."""
    return any(iter_external_functions(expression))


def has_array_leaves(expression: Expression) -> bool:
    """Return whether `expression` contains a constant array or a reduction."""
    return any(isinstance(leaf, ArrayLeaf) for leaf in iter_leaves(expression))
