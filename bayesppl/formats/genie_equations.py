"""Translation of the equations in XDSL files to IR. Python's parser supplies the grammar, and nothing is run."""

import ast
import re
from collections.abc import Mapping

from bayesppl.errors import BayespplError
from bayesppl.formats.linear_gaussian import build_constant
from bayesppl.formats.network_builder import format_excerpt
from bayesppl.spec.ir.expressions import Expression, NumericValue, Operation, Reference
from bayesppl.spec.ir.variables import DeterministicCPD, Distribution, ParametricCPD
from bayesppl.spec.parser.expressions import check_expression_depth, check_expression_length
from bayesppl.spec.parser.numbers import DECIMAL_PATTERN

_TOKEN_PATTERN = re.compile(rf"\s*+(?:({DECIMAL_PATTERN}|[^\W\d]\w*+)|(<=|>=|<>|[-+*/^(),<>=]))")
_PYTHON_SYMBOLS = {"^": "**", "=": "==", "<>": "!="}
_OPERATORS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
}
# The operator of each function, by lowercase name and argument count.
_FUNCTIONS = {
    **{(name, 1): name for name in ("abs", "cos", "exp", "sin", "sqrt", "tanh")},
    **{("ln", 1): "log", ("pow", 2): "**", ("min", 2): "min", ("max", 2): "max", ("if", 3): "where"},
}
# The family and the parameter names of each random number generator, by lowercase name.
_GENERATORS = {
    "bernoulli": ("Bernoulli", ("p",)),
    "beta": ("Beta", ("alpha", "beta")),
    "binomial": ("Binomial", ("n", "p")),
    "lognormal": ("LogNormal", ("mu", "sigma")),
    "normal": ("Normal", ("mu", "sigma")),
    "poisson": ("Poisson", ("mu",)),
    "uniform": ("Uniform", ("lower", "upper")),
}
_RANDOM_TERM_HINT = "write one generator alone, or a sum whose random terms are multiples of Normal(MEAN, SD)"

# A mean, and the scales of the independent standard Normal terms that are added to it.
type _GaussianSum = tuple[Expression, list[Expression]]


def parse_equation(text: str, parents: Mapping[str, Reference]) -> DeterministicCPD | ParametricCPD:
    """Translate the right-hand side of an equation.

    Args:
        text: The expression, in GeNIe's syntax.
        parents: The node's parents by id.

    Raises:
        BayespplError: If `text` is malformed, or uses a construct that has no translation.
    """
    return _EquationParser(text, parents).build_cpd()


class _EquationParser:
    """Holds the syntax tree, in which each name and number is a placeholder `_k` for its token."""

    def __init__(self, text: str, parents: Mapping[str, Reference]) -> None:
        check_expression_length(len(text))
        self._text, self._parents, self._tokens = text.strip(), parents, list[str]()
        self._source, offset = "", 0
        while offset < len(self._text):
            if (match := _TOKEN_PATTERN.match(self._text, offset)) is None:
                raise self._make_error(f"contains {self._text[offset:].lstrip()[0]!r}, which cannot be read")
            offset = match.end()
            self._source += f" _{len(self._tokens)} " if match[1] else f" {_PYTHON_SYMBOLS.get(match[2], match[2])} "
            self._tokens += [match[1]] if match[1] else []
        self._source = self._source.strip()
        try:
            self._root = ast.parse(self._source, mode="eval").body
        except SyntaxError, RecursionError, MemoryError:
            raise self._make_error("is not a complete expression; check its brackets and operators") from None

    def build_cpd(self) -> DeterministicCPD | ParametricCPD:
        name, arguments = self._unpack_call(self._root)
        if name == "choose" and arguments and isinstance(arguments[0], ast.Name):
            parent = self._parents.get(self._get_token(arguments[0]))
            rows = [self._translate_distribution(argument) for argument in arguments[1:]]
            distributions = tuple([row for row in rows if isinstance(row, Distribution)])
            if parent is None or not len(distributions) == len(rows) == len(parent.states) > 0:
                raise self._make_error("must call Choose with a discrete parent and a distribution for each state")
            return ParametricCPD((parent,), distributions)
        result = self._translate_distribution(self._root)
        return ParametricCPD((), (result,)) if isinstance(result, Distribution) else DeterministicCPD(result)

    def _translate_distribution(self, node: ast.expr) -> Distribution | Expression:
        name, arguments = self._unpack_call(node)
        if name in _GENERATORS:
            return self._translate_generator(name, arguments, 0)
        mean, scales = self._translate_sum(node, 0)
        if not scales:
            return mean
        variance = add_expressions([Operation("**", (scale, build_constant(2))) for scale in scales])
        sigma = Operation("abs", (scales[0],)) if len(scales) == 1 else Operation("sqrt", (variance,))
        return Distribution("Normal", {"mu": mean, "sigma": sigma})

    def _translate_generator(self, name: str, arguments: list[ast.expr], depth: int) -> Distribution:
        family, parameter_names = _GENERATORS[name]
        if len(arguments) != len(parameter_names):
            raise self._make_error(f"must call {family} with {len(parameter_names)} argument(s)")
        values = [self._translate_value(argument, depth + 1) for argument in arguments]
        return Distribution(family, dict(zip(parameter_names, values, strict=True)))

    def _translate_value(self, node: ast.expr, depth: int) -> Expression:
        value, scales = self._translate_sum(node, depth)
        if scales:
            raise self._make_error(f"has a random term inside a function or a product; {_RANDOM_TERM_HINT}")
        return value

    def _translate_sum(self, node: ast.expr, depth: int) -> _GaussianSum:
        check_expression_depth(depth)
        self._check_precedence(node)
        match node:
            case ast.Name():
                return self._translate_token(self._get_token(node)), []
            case ast.UnaryOp(sign, operand):
                mean, scales = self._translate_sum(operand, depth + 1)
                return Operation("neg", (mean,)) if isinstance(sign, ast.USub) else mean, scales
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() as operator, right):
                operands = self._translate_sum(left, depth + 1), self._translate_sum(right, depth + 1)
                return self._combine_sums(_OPERATORS[type(operator)], *operands)
            case ast.BinOp(left, power, right):
                return self._apply_operator(_OPERATORS[type(power)], [left, right], depth), []
            case ast.Compare(left, [comparison], [right]):
                return self._apply_operator(_OPERATORS[type(comparison)], [left, right], depth), []
        name, arguments = self._unpack_call(node)
        if name == "normal":
            parameters = self._translate_generator(name, arguments, depth).parameters
            return parameters["mu"], [parameters["sigma"]]
        if name in _GENERATORS:
            raise self._make_error(f"has {_GENERATORS[name][0]} inside an expression; {_RANDOM_TERM_HINT}")
        if (name, len(arguments)) in _FUNCTIONS:
            return self._apply_operator(_FUNCTIONS[name, len(arguments)], arguments, depth), []
        construct = f"{name.title()} with {len(arguments)} argument(s)" if name else "syntax"
        raise self._make_error(f"uses {construct} that cannot be read; discretize the network in GeNIe and save that")

    def _apply_operator(self, name: str, operands: list[ast.expr], depth: int) -> Expression:
        return Operation(name, tuple([self._translate_value(operand, depth + 1) for operand in operands]))

    def _combine_sums(self, operator: str, left: _GaussianSum, right: _GaussianSum) -> _GaussianSum:
        mean = Operation(operator, (left[0], right[0]))
        if operator in "+-":
            return mean, left[1] + right[1]
        if not right[1]:
            return mean, [Operation(operator, (scale, right[0])) for scale in left[1]]
        if operator == "*" and not left[1]:
            return mean, [Operation(operator, (left[0], scale)) for scale in right[1]]
        raise self._make_error(f"multiplies two random terms, or divides by one; {_RANDOM_TERM_HINT}")

    def _check_precedence(self, node: ast.expr) -> None:
        """Reject `-a^b` and `a^b^c`, on whose meaning expression languages differ."""
        match node:
            case ast.UnaryOp(_, ast.BinOp(_, ast.Pow()) as power):
                start = node.col_offset
            case ast.BinOp(base, ast.Pow(), ast.BinOp(_, ast.Pow()) as power):
                start = base.end_col_offset or 0
            case _:
                return
        if "(" not in self._source[start : power.col_offset]:
            raise self._make_error("has a sign or a power next to ^; add brackets to show which applies first")

    def _translate_token(self, token: str) -> Expression:
        if token[0] in "0123456789.":
            return build_constant(float(token))
        if token not in self._parents:
            raise self._make_error(f"reads {token}, which is not a parent; list it in <parents>")
        if self._parents[token].states:
            raise self._make_error(f"reads the discrete node {token}; write it as Choose({token}, FIRST, SECOND, ...)")
        return NumericValue(self._parents[token])

    def _unpack_call(self, node: ast.expr) -> tuple[str, list[ast.expr]]:
        """Return the lowercase function name and the arguments, or an empty name if `node` is no plain call."""
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not node.keywords:
            return self._get_token(node.func).lower(), node.args
        return "", []

    def _get_token(self, node: ast.Name) -> str:
        return self._tokens[int(node.id[1:])]

    def _make_error(self, problem: str) -> BayespplError:
        return BayespplError(f"the equation {format_excerpt(self._text)} {problem}")


def add_expressions(terms: list[Expression]) -> Expression:
    """Return the sum of at least one term, as a balanced tree."""
    middle = len(terms) // 2
    return Operation("+", (add_expressions(terms[:middle]), add_expressions(terms[middle:]))) if middle else terms[0]
