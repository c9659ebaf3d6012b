"""Extraction of the coefficients of an expression that is affine in some of its variables."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

from bayesppl.exact.hybrid.distributions.base import Numeric
from bayesppl.exact.hybrid.model.evaluator import ARRAY_OPERATIONS
from bayesppl.spec.ir.expressions import Constant, Expression, Leaf, Operation, Reference
from bayesppl.spec.ir.external import EXTERNAL_KEY, get_implementation

# The coefficient of each variable, and the constant term under the key None.
type AffineForm = dict[Reference | None, Numeric]

# With these implementations, `extract_affine` tracks which variables occur and computes nothing.
_NULL_OPERATIONS: Mapping[str, Callable[..., Numeric]] = dict.fromkeys(
    (*ARRAY_OPERATIONS, EXTERNAL_KEY), lambda *_: 0.0
)


def scale_affine(form: AffineForm, factor: Numeric) -> AffineForm:
    """Return `form` times `factor`."""
    return {key: coefficient * factor for key, coefficient in form.items()}


def combine_affine(function: Callable[..., Numeric], left: AffineForm, right: AffineForm) -> AffineForm:
    """Apply the linear `function` to corresponding coefficients. A missing coefficient is zero."""
    return {key: function(left.get(key, 0.0), right.get(key, 0.0)) for key in left | right}


def extract_affine(
    expression: Expression,
    convert_leaf: Callable[[Leaf], AffineForm],
    operations: Mapping[str, Callable[..., Numeric]] = ARRAY_OPERATIONS,
) -> AffineForm | None:
    """Evaluate `expression` over affine forms.

    Args:
        expression: The expression to decompose.
        convert_leaf: Returns the affine form of a leaf, which always includes the constant term.
        operations: The implementation of each operator on coefficients.

    Returns:
        The affine form, or None if a nonlinear operation is applied to a variable.
    """
    if isinstance(expression, Leaf):
        return convert_leaf(expression)
    assert isinstance(expression, Operation)
    forms = []
    for operand in expression.operands:
        if (form := extract_affine(operand, convert_leaf, operations)) is None:
            return None
        forms.append(form)
    operation, is_constant = get_implementation(operations, expression.name), [len(form) == 1 for form in forms]
    if all(is_constant):
        return {None: operation(*(form[None] for form in forms))}
    match expression.name, is_constant:
        case "+" | "-", _:
            return combine_affine(operation, *forms)
        case "neg", _:
            return scale_affine(forms[0], -1.0)
        case "*", [True, False]:
            return scale_affine(forms[1], forms[0][None])
        case "*" | "/", [False, True]:
            return {key: operation(coefficient, forms[1][None]) for key, coefficient in forms[0].items()}
        case "where", [True, _, _]:
            return combine_affine(partial(operation, forms[0][None]), *forms[1:])
    return None


def is_affine(expression: Expression, references: Collection[Reference]) -> bool:
    """Return whether `expression` is affine in `references` for all values of its other inputs."""

    def convert_leaf(leaf: Leaf) -> AffineForm:
        if isinstance(leaf, Constant) or leaf.reference not in references:
            return {None: 0.0}
        return {leaf.reference: 1.0, None: 0.0}

    return extract_affine(expression, convert_leaf, _NULL_OPERATIONS) is not None
