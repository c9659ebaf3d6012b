"""The Euclidean metric of a mode: a diagonal mass matrix with a low-rank correction."""

from bayesppl.mcmc.logdensity.program import FloatArray
from bayesppl.mcmc.logdensity.vector_math import add_multiple, compute_dot_product
from bayesppl.mcmc.nuts.state import ModeParameters


def apply_low_rank_scaling(modes: ModeParameters, mode: int, vector: FloatArray, inverse: bool) -> None:
    """Scale `vector` in place along each eigenvector of `mode` by its low-rank scale, or by the reciprocal."""
    for rank in range(modes.ranks[mode]):
        eigenvector, scale = modes.eigenvectors[mode, rank], modes.low_rank_scales[mode, rank]
        coefficient = compute_dot_product(eigenvector, vector) * ((1 / scale if inverse else scale) - 1)
        add_multiple(vector[: len(eigenvector)], coefficient, eigenvector)


def whiten_position(modes: ModeParameters, mode: int, position: FloatArray, whitened: FloatArray) -> None:
    """Fill `whitened` with `position` in the coordinates in which `mode` is approximately standard normal."""
    for k in range(len(position)):
        whitened[k] = (position[k] - modes.centers[mode, k]) / modes.inverse_mass_sqrt[mode, k]
    apply_low_rank_scaling(modes, mode, whitened, True)


def whiten_gradient(modes: ModeParameters, mode: int, gradient: FloatArray, whitened: FloatArray) -> None:
    """Fill `whitened` with the gradient with respect to the whitened position."""
    for k in range(len(gradient)):
        whitened[k] = gradient[k] * modes.inverse_mass_sqrt[mode, k]
    apply_low_rank_scaling(modes, mode, whitened, False)


def compute_kinetic_energy(whitened_momentum: FloatArray) -> float:
    return 0.5 * compute_dot_product(whitened_momentum, whitened_momentum)


HELPERS = (apply_low_rank_scaling, whiten_position, whiten_gradient, compute_kinetic_energy)
