"""The declarations of the multivariate families, with PyMC's names and keywords."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from bayesppl.spec.ir.constraints import NONNEGATIVE_INTEGER, POSITIVE, REAL, UNIT_INTERVAL, Constraint

# The largest deviation from 1 of the sum of a probability vector.
SIMPLEX_TOLERANCE = 1e-8


class ArrayParameter(NamedTuple):
    """A parameter of a multivariate family.

    Attributes:
        name: PyMC's keyword.
        rank: 0 for a scalar, 1 for one entry per component, 2 for a square matrix.
        constraint: The valid values of each entry.
        structure: A further constraint on the whole array.
    """

    name: str
    rank: int
    constraint: Constraint = REAL
    structure: Literal["simplex", "positive definite", "cholesky"] | None = None


@dataclass(frozen=True)
class MultivariateFamily:
    """A family of distributions over vectors.

    Attributes:
        name: The name in a spec, which is also the name of the PyMC class.
        signatures: The parameters of each accepted parameterization.
        example: A valid call.
        support_bounds: Inclusive bounds on each component.
        is_discrete: Whether the components are integers.
        total: The sum of the components, as a number or the name of a parameter; None if it is free.
    """

    name: str
    signatures: tuple[tuple[ArrayParameter, ...], ...]
    example: str
    support_bounds: tuple[float, float] = (-math.inf, math.inf)
    is_discrete: bool = False
    total: float | str | None = None

    @property
    def parameters(self) -> Mapping[str, ArrayParameter]:
        """The parameters of all signatures, by name."""
        return {parameter.name: parameter for signature in self.signatures for parameter in signature}


_MEAN = ArrayParameter("mu", 1)

MULTIVARIATE_FAMILIES: Mapping[str, MultivariateFamily] = {
    family.name: family
    for family in (
        MultivariateFamily(
            "MvNormal",
            (
                (_MEAN, ArrayParameter("cov", 2, structure="positive definite")),
                (_MEAN, ArrayParameter("tau", 2, structure="positive definite")),
                (_MEAN, ArrayParameter("chol", 2, structure="cholesky")),
            ),
            "MvNormal(mu=[0, 0], cov=[[1, 0.5], [0.5, 1]])",
        ),
        MultivariateFamily(
            "Dirichlet", ((ArrayParameter("a", 1, POSITIVE),),), "Dirichlet(a=[1, 1, 1])", (0, 1), total=1
        ),
        MultivariateFamily(
            "Multinomial",
            ((ArrayParameter("n", 0, NONNEGATIVE_INTEGER), ArrayParameter("p", 1, UNIT_INTERVAL, "simplex")),),
            "Multinomial(n=10, p=[0.2, 0.3, 0.5])",
            (0, math.inf),
            is_discrete=True,
            total="n",
        ),
    )
}
