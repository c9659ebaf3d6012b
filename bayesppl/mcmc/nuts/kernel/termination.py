"""The generalized U-turn criterion, on sums of whitened momenta."""

from bayesppl.mcmc.logdensity.program import FloatArray
from bayesppl.mcmc.logdensity.vector_math import register_reduction
from bayesppl.mcmc.nuts.state import FIRST_MOMENTUM, PRECEDING_SUM, PREVIOUS_MOMENTUM


@register_reduction
def is_turning(
    total: FloatArray, subtracted: FloatArray, added: FloatArray, first_momentum: FloatArray, last_momentum: FloatArray
) -> bool:
    """Return whether the segment whose momenta sum to `total - subtracted + added` makes a U-turn at either end."""
    first_projection, last_projection = 0.0, 0.0
    for k in range(len(total)):
        momentum_sum = total[k] - subtracted[k] + added[k]
        first_projection += momentum_sum * first_momentum[k]
        last_projection += momentum_sum * last_momentum[k]
    return first_projection <= 0 or last_projection <= 0


def is_subtree_turning(
    checkpoints: FloatArray,
    stack_size: int,
    has_inner_nodes: bool,
    momentum_sum: FloatArray,
    zeros: FloatArray,
    last_momentum: FloatArray,
) -> bool:
    """Test the subtree that starts at `checkpoints[stack_size - 1]` and ends at the current leaf.

    If it has more than two leaves, each half is also tested together with the adjacent leaf of the other half,
    because a trajectory that completes a full period shows no U-turn at its ends.
    """
    left = checkpoints[stack_size - 1]
    if is_turning(momentum_sum, left[PRECEDING_SUM], zeros, left[FIRST_MOMENTUM], last_momentum):
        return True
    if not has_inner_nodes:
        return False
    right = checkpoints[stack_size]
    right_first, left_last = right[FIRST_MOMENTUM], right[PREVIOUS_MOMENTUM]
    if is_turning(right[PRECEDING_SUM], left[PRECEDING_SUM], right_first, left[FIRST_MOMENTUM], right_first):
        return True
    return is_turning(momentum_sum, right[PRECEDING_SUM], left_last, left_last, last_momentum)


HELPERS = (is_subtree_turning,)
