"""Log densities of the multivariate families, for comparison with the PyMC model's."""

from collections.abc import Callable, Mapping

import numpy as np
from scipy.special import gammaln, xlogy

from bayesppl.comparison.array_types import FloatArray
from bayesppl.spec.ir.multivariate import SIMPLEX_TOLERANCE


def _compute_normal_logp(values: FloatArray, mu: FloatArray, **matrices: FloatArray) -> FloatArray:
    ((name, matrix),) = matrices.items()
    is_valid = np.isfinite(matrix).all(axis=(-2, -1))
    if name == "chol":
        matrix = matrix @ matrix.mT
    eigenvalues, eigenvectors = np.linalg.eigh(np.nan_to_num(matrix))
    variances = 1 / eigenvalues if name == "tau" else eigenvalues
    projections = np.vecmat(values - mu, eigenvectors)
    logp = -(projections**2 / variances + np.log(2 * np.pi * variances)).sum(axis=-1) / 2
    return np.where(is_valid & (eigenvalues[..., 0] > 0), logp, -np.inf)


def _compute_dirichlet_logp(values: FloatArray, a: FloatArray) -> FloatArray:
    logp = gammaln(a.sum(axis=-1)) + (xlogy(a - 1, values) - gammaln(a)).sum(axis=-1)
    return np.where((a > 0).all(axis=-1) & (values >= 0).all(axis=-1), logp, -np.inf)


def _compute_multinomial_logp(values: FloatArray, n: FloatArray, p: FloatArray) -> FloatArray:
    logp = gammaln(n + 1) + (xlogy(values, p) - gammaln(values + 1)).sum(axis=-1)
    is_valid = (np.abs(p.sum(axis=-1) - 1) <= SIMPLEX_TOLERANCE) & (p >= 0).all(axis=-1)
    return np.where(is_valid & (values.sum(axis=-1) == n) & (values >= 0).all(axis=-1), logp, -np.inf)


# Each takes vectors with axes (..., component) and parameters with axes (..., *parameter shape), and reduces them.
MULTIVARIATE_LOG_DENSITIES: Mapping[str, Callable[..., FloatArray]] = {
    "MvNormal": _compute_normal_logp,
    "Dirichlet": _compute_dirichlet_logp,
    "Multinomial": _compute_multinomial_logp,
}
