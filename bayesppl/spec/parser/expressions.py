"""Expression parsing. Python's parser supplies the grammar, and the operator declarations are the allow-list."""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

from bayesppl.errors import BayespplError, format_unknown_name_error
from bayesppl.spec.ir.expressions import Constant, Expression, Operation
from bayesppl.spec.ir.external import ExternalFunction
from bayesppl.spec.ir.operators import OPERATORS
from bayesppl.spec.limits import MAX_EXPRESSION_LENGTH, MAX_NESTING_DEPTH
from bayesppl.spec.parser.numbers import DECIMAL_PATTERN, read_number

_OPERATOR_NAME_BY_AST_TYPE: dict[type[ast.AST], str] = {
    operator.ast_type: name for name, operator in OPERATORS.items() if operator.ast_type
}
_FUNCTION_ARITIES = {name: operator.arity for name, operator in OPERATORS.items() if not operator.ast_type}
_FUNCTION_ARITIES["previous"] = 1
# The number of operands of each reduction. Any further argument names a plate.
REDUCTION_ARITIES = {"sum": 1, "mean": 1, "dot": 2}
_FUNCTION_ARITIES |= REDUCTION_ARITIES
# The negation operator has the name "neg" but the symbol of subtraction.
_SYMBOLS = [name for name in _OPERATOR_NAME_BY_AST_TYPE.values() if name != "neg"]
_SYMBOL_PATTERN = "|".join(
    rf"{symbol}\b" if symbol.isalpha() else re.escape(symbol) for symbol in sorted(_SYMBOLS, key=len, reverse=True)
)
TOKEN_PATTERN = re.compile(
    rf"""\s*(?: (?P<number>{DECIMAL_PATTERN}%?) | (?P<symbol>{_SYMBOL_PATTERN}|[(),=\[\]])
    | (?P<name>[^\W\d]\w*) | `(?P<quoted_name>[^`]+)` | "(?P<string>[^"]*)" | '(?P<single_quoted_string>[^']*)' )""",
    re.VERBOSE,
)
_SYNTAX_HINT = f"use the operators {' '.join(_SYMBOLS)} and the functions {', '.join(_FUNCTION_ARITIES)}"
_SUBSCRIPT_HINT = (
    'a subscript is a label or a name, as in effect[north] or effect["north east"]; '
    "for the previous row, write previous(NAME)"
)


@dataclass(frozen=True)
class Identifier:
    """An unresolved name; with `previous`, its element in the previous row; with `subscripts`, the selected element."""

    name: str
    previous: bool = False
    subscripts: tuple[Terminal, ...] = ()

    def __str__(self) -> str:
        if self.subscripts:
            return f"{self.name}[{self.subscript_text}]"
        return f"previous {self.name}" if self.previous else self.name

    @property
    def subscript_text(self) -> str:
        """The subscripts in spec syntax, without the brackets."""
        return ", ".join(str(item.value if isinstance(item, Constant) else item) for item in self.subscripts)

    def iter_subscript_names(self) -> Iterator[Identifier]:
        """Yield the identifiers among the subscripts, at any depth. Each may turn out to be a label."""
        for subscript in self.subscripts:
            if isinstance(subscript, Identifier):
                yield subscript
                yield from subscript.iter_subscript_names()


@dataclass(frozen=True)
class StringLiteral:
    """A quoted state name."""

    text: str

    def __str__(self) -> str:
        return f'"{self.text}"'


Terminal = Identifier | StringLiteral | Constant


class NameResolver(Protocol):
    """Translates the terminals of a parsed expression to IR."""

    def resolve_value(self, terminal: Terminal) -> Expression:
        """Return the numeric value of `terminal`."""

    def resolve_equality(self, left: Terminal, right: Terminal) -> Expression:
        """Return the indicator of `left == right`, which compares categorical operands by state name."""

    def resolve_reduction(self, call: ReductionCall) -> Expression:
        """Return the value of a call of `sum`, `mean` or `dot`."""


@dataclass(frozen=True)
class ReductionCall:
    """A call of one of REDUCTION_ARITIES.

    Attributes:
        name: The function.
        plate_names: The plates that the call names.
        identifiers: The names in its operands, outside any nested reduction.
        bind_operands: Translates the operands to IR, given the resolver for the scope within the sum.
    """

    name: str
    plate_names: tuple[str, ...]
    identifiers: Sequence[Identifier]
    bind_operands: Callable[[NameResolver], tuple[Expression, ...]]


class TerminalTable:
    """The terminals of one expression. The Python syntax tree has a placeholder name (`_0`, `_1`, ...) for each.

    Placeholders let a Python keyword such as `lambda` be an identifier, and keep the literal 0.1 exact.
    """

    def __init__(self) -> None:
        self.terminals: dict[str, Terminal] = {}
        self._source_texts: dict[str, str] = {}

    def add_terminal(self, terminal: Terminal, source_text: str) -> str:
        """Register a terminal and return its placeholder."""
        placeholder = f"_{len(self.terminals)}"
        self.terminals[placeholder], self._source_texts[placeholder] = terminal, source_text
        return placeholder

    def format_node(self, node: ast.AST) -> str:
        """Return the spec text of a syntax node."""
        return re.sub(r"_[0-9]+", lambda placeholder: self._source_texts[placeholder[0]], ast.unparse(node))


def check_expression_length(length: int) -> None:
    """Raise BayespplError if `length`, in characters, exceeds MAX_EXPRESSION_LENGTH."""
    if length > MAX_EXPRESSION_LENGTH:
        raise BayespplError(f"an expression is over the limit of {MAX_EXPRESSION_LENGTH:,} characters; split it")


def check_expression_depth(depth: int) -> None:
    """Raise BayespplError if `depth`, in nested operations, exceeds MAX_NESTING_DEPTH."""
    if depth > MAX_NESTING_DEPTH:
        raise BayespplError(
            f"an expression nests over the limit of {MAX_NESTING_DEPTH} operations; split it into derived quantities"
        )


@dataclass(frozen=True, eq=False, repr=False)
class ParsedExpression:
    """The syntax tree of an expression or a distribution call, before name resolution."""

    text: str
    root: ast.expr
    _table: TerminalTable
    is_from_records: bool = False

    @classmethod
    def from_text(cls, text: str) -> ParsedExpression:
        """Tokenize and parse `text`, without evaluating any of it."""
        check_expression_length(len(text))
        text, table = text.strip(), TerminalTable()
        tokens, position = [], 0
        while position < len(text):
            match = TOKEN_PATTERN.match(text, position)
            if match is None:
                character = text[position:].lstrip()[0]
                raise _make_syntax_error(text, f"cannot contain {character!r}; {_SYNTAX_HINT}")
            kind, position = str(match.lastgroup), match.end()
            token = match[kind]
            tokens.append(
                token if kind == "symbol" else table.add_terminal(_make_terminal(kind, token), match[0].strip())
            )
        try:
            return cls(text, ast.parse(" ".join(tokens), mode="eval").body, table)
        except SyntaxError, RecursionError, MemoryError:
            raise _make_syntax_error(text, "is not a complete expression; check its brackets and operators") from None

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return repr(self.text)

    @property
    def is_boolean(self) -> bool:
        """Whether the root is a comparison or a logical operation."""
        match self.root:
            case ast.Compare(_, [node, *_]) | ast.BoolOp(node) | ast.UnaryOp(node) | ast.BinOp(_, node):
                name = _OPERATOR_NAME_BY_AST_TYPE.get(type(node), "")
            case ast.Call(function):
                name = self._get_name(function)
            case _:
                return False
        return name in OPERATORS and OPERATORS[name].is_boolean

    @property
    def is_distribution_call(self) -> bool:
        """Whether the root calls something other than a declared function."""
        if not isinstance(self.root, ast.Call):
            return False
        name = self._get_name(self.root.func)
        return name not in _FUNCTION_ARITIES and not isinstance(name, ExternalFunction)

    def get_node_text(self, node: ast.AST) -> str:
        """Return the spec text of a subtree."""
        return self._table.format_node(node)

    def get_identifier(self) -> Identifier:
        """Return the root, which must be a name with optional subscripts."""
        if not isinstance(terminal := self._match_terminal(self.root), Identifier):
            raise _make_syntax_error(self.text, "is not a variable or one element of a variable")
        return terminal

    def collect_identifiers(self, *roots: ast.AST, skip_reductions: bool = False) -> list[Identifier]:
        """Return the identifiers below `roots`, by default the root, from left to right, including duplicates."""
        identifiers: list[Identifier] = []
        stack: list[ast.AST] = [*reversed(roots)] or [self.root]
        while stack:
            node = stack.pop()
            if skip_reductions and isinstance(node, ast.Call) and self._get_name(node.func) in REDUCTION_ARITIES:
                continue
            if (terminal := self._match_terminal(node)) is None:
                children = [*node.args, *node.keywords] if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
                stack.extend(reversed(list(children)))
            elif isinstance(terminal, Identifier):
                identifiers.append(terminal)
        return identifiers

    def unpack_call(self) -> tuple[str, dict[str, ast.expr], int]:
        """Return the callee's name, the keyword arguments and the number of positional arguments of the root."""
        if not isinstance(self.root, ast.Call):
            raise _make_syntax_error(self.text, "is not a distribution; write one such as Normal(mu=0, sigma=1)")
        keywords = {self._get_name(keyword.arg): keyword.value for keyword in self.root.keywords}
        if len(keywords) < len(self.root.keywords):
            raise _make_syntax_error(self.text, "has a duplicate parameter; remove one")
        return self._get_name(self.root.func), keywords, len(self.root.args)

    def bind_names(self, resolver: NameResolver, node: ast.AST | None = None, depth: int = 0) -> Expression:
        """Translate `node`, by default the root, to IR. `depth` is the number of enclosing operations."""
        node = node or self.root
        check_expression_depth(depth)
        if (terminal := self._match_terminal(node)) is not None:
            return resolver.resolve_value(terminal)

        def bind_operands(*children: ast.AST) -> tuple[Expression, ...]:
            return tuple([self.bind_names(resolver, child, depth + max(1, len(children) - 1)) for child in children])

        match node:
            case ast.UnaryOp(ast.UAdd(), operand):
                return bind_operands(operand)[0]
            case ast.UnaryOp(operator, operand):
                return Operation(_OPERATOR_NAME_BY_AST_TYPE[type(operator)], bind_operands(operand))
            case ast.BinOp(left, arithmetic, right) if type(arithmetic) in _OPERATOR_NAME_BY_AST_TYPE:
                return Operation(_OPERATOR_NAME_BY_AST_TYPE[type(arithmetic)], bind_operands(left, right))
            case ast.BoolOp(connective, values):
                return _fold_left(_OPERATOR_NAME_BY_AST_TYPE[type(connective)], bind_operands(*values))
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as comparison], [right]) if (
                left_terminal := self._match_terminal(left)
            ) and (right_terminal := self._match_terminal(right)):
                equality = resolver.resolve_equality(left_terminal, right_terminal)
                return equality if isinstance(comparison, ast.Eq) else Operation("not", (equality,))
            case ast.Compare(left, comparisons, comparators) if len(comparisons) <= 2:
                operands = bind_operands(left, *comparators)
                pairs = tuple(
                    Operation(_OPERATOR_NAME_BY_AST_TYPE[type(comparison)], operands[index : index + 2])
                    for index, comparison in enumerate(comparisons)
                )
                return self._check_tree_size(_fold_left("and", pairs)) if len(pairs) > 1 else pairs[0]
            case ast.List():
                raise _make_syntax_error(
                    self.text, "has a list, which is valid only as a whole vector or matrix parameter"
                )
            case ast.Call(function) if self._get_name(function) in REDUCTION_ARITIES:
                return resolver.resolve_reduction(self._read_reduction(node, depth + 1))
            case ast.Call():
                return Operation(self._get_name(node.func), bind_operands(*self._get_arguments(node)))
        raise _make_syntax_error(self.text, f"contains unsupported syntax; {_SYNTAX_HINT}")

    def _read_reduction(self, call: ast.Call, depth: int) -> ReductionCall:
        name = self._get_name(call.func)
        operands, plates = call.args[: REDUCTION_ARITIES[name]], call.args[REDUCTION_ARITIES[name] :]
        if call.keywords or len(operands) < REDUCTION_ARITIES[name]:
            problem = f"must call {name} with {REDUCTION_ARITIES[name]} positional argument(s), then optional plates"
            raise _make_syntax_error(self.text, problem)
        return ReductionCall(
            name,
            tuple(map(self._get_name, plates)),
            self.collect_identifiers(*operands, skip_reductions=True),
            lambda resolver: tuple(self.bind_names(resolver, operand, depth) for operand in operands),
        )

    def _get_name(self, node: ast.AST | str | None) -> str:
        terminal = self._table.terminals.get(node.id if isinstance(node, ast.Name) else str(node))
        if not isinstance(terminal, Identifier):
            raise _make_syntax_error(self.text, f"is missing a name or an operator; {_SYNTAX_HINT}")
        return terminal.name

    def _match_terminal(self, node: ast.AST) -> Terminal | None:
        if isinstance(node, ast.Name):
            return self._table.terminals[node.id]
        if isinstance(node, ast.Call) and self._get_name(node.func) == "previous":
            return Identifier(self._get_name(self._get_arguments(node)[0]), previous=True)
        if isinstance(node, ast.Subscript):
            items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            subscripts = tuple(filter(None, map(self._match_terminal, items)))
            if not isinstance(node.value, ast.Name) or not subscripts or len(subscripts) < len(items):
                raise _make_syntax_error(self.text, f"has an unsupported subscript; {_SUBSCRIPT_HINT}")
            return Identifier(self._get_name(node.value), subscripts=subscripts)
        return None

    def _get_arguments(self, call: ast.Call) -> list[ast.expr]:
        name = self._get_name(call.func)
        if isinstance(name, ExternalFunction):
            return call.args
        if name not in _FUNCTION_ARITIES:
            raise BayespplError(
                format_unknown_name_error("there is no function", name, _FUNCTION_ARITIES, "The functions")
            )
        if call.keywords or len(call.args) != _FUNCTION_ARITIES[name]:
            problem = f"must call {name} with exactly {_FUNCTION_ARITIES[name]} positional argument(s)"
            raise _make_syntax_error(self.text, problem)
        return call.args

    def _check_tree_size(self, expression: Expression) -> Expression:
        """Bound the node count: `a < x < b` duplicates x, so nested chains grow the tree exponentially."""
        stack = [expression]
        for _ in range(MAX_EXPRESSION_LENGTH):
            if not stack:
                return expression
            stack.extend(getattr(stack.pop(), "operands", ()))
        raise _make_syntax_error(self.text, "nests too many comparisons; split it into derived quantities")


def _make_syntax_error(text: str, problem: str) -> BayespplError:
    return BayespplError(f"{text[:80]!r} {problem}")


def _make_terminal(token_kind: str, token: str) -> Terminal:
    if token_kind == "number":
        return Constant(read_number(token))
    return Identifier(token) if token_kind in ("name", "quoted_name") else StringLiteral(token)


def _fold_left(operator_name: str, operands: tuple[Expression, ...]) -> Expression:
    return reduce(lambda left, right: Operation(operator_name, (left, right)), operands)
