"""Numba kernels that sample a block exactly: bucket elimination, followed by backward sampling.

`plans` builds the arrays that the kernels interpret. Indices are cast to `np.uint64` in the inner loops,
which removes Numba's check for negative indices.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesppl.mcmc.gibbs.rng import derive_key, draw_uniform
from bayesppl.utils.jit import compile_kernel

# Column indices of the BlockPlan arrays. Each FIRST_*, END_* pair is a half-open range of rows in another array.
# BlockPlan.blocks
FIRST_STEP, END_STEP, FIRST_NOISY_OR, END_NOISY_OR = range(4)
# BlockPlan.steps
VARIABLE, SIZE, FIRST_INPUT, END_INPUT, FIRST_DIGIT, DIGIT_COUNT, FIRST_CARRY = range(7)
MESSAGE_SIZE, MESSAGE_TABLE, MESSAGE_OFFSET, CDF_OFFSET = range(7, 11)
# BlockPlan.inputs
TABLE, OFFSET, STRIDE, FIRST_OUTER_AXIS, FIRST_INNER_AXIS, END_AXIS = range(6)
# BlockPlan.noisy_ors
DENSE_TABLE, DENSE_OFFSET, DENSE_SIZE, EFFECT_TABLE, EFFECT_OFFSET, EFFECT_SIZE = range(6)
FIRST_OUTER_MEMBER, FIRST_INNER_MEMBER, END_MEMBER = range(6, 9)
# BlockPlan.members. INHIBITION_OFFSET is IS_EFFECT for the effect variable.
MEMBER_VARIABLE, MEMBER_SIZE, INHIBITION_OFFSET = range(3)
IS_EFFECT = -1

# Status codes of `eliminate_block`.
SUCCESS, ZERO_PROBABILITY, UNDERFLOW_RISK = range(3)
# A block switches to log space if a nonzero product of weights can be smaller than this.
MIN_LINEAR_WEIGHT = 1e-280


class BlockPlan(NamedTuple):
    """Bucket elimination for a sequence of blocks, as int64 arrays with the columns declared above.

    "Inner" variables belong to the block; "outer" variables are conditioned on.

    Attributes:
        blocks: One row per block.
        steps: One row per eliminated variable. A step sums it out of the product of its inputs, giving a message.
        inputs: One row per input table: a factor, a tabulated noisy-or, or an earlier message.
        axes: Rows (variable, stride) for the other variables of each input, outer ones first.
        digits: Rows (size, variable) of the mixed-radix counter over a message's entries, least significant first.
        carries: For each digit and input, the change in the input's offset when that digit is incremented.
        noisy_ors: One row per noisy-or and block, which is tabulated over its inner variables.
        members: One row per variable of each entry of `noisy_ors`, outer ones first.
    """

    blocks: np.ndarray
    steps: np.ndarray
    inputs: np.ndarray
    axes: np.ndarray
    digits: np.ndarray
    carries: np.ndarray
    noisy_ors: np.ndarray
    members: np.ndarray

    @property
    def cost(self) -> int:
        """Approximate multiplication count of one pass over all blocks. Unlike a timing, it is deterministic."""
        steps = self.steps
        input_counts = steps[:, END_INPUT] - steps[:, FIRST_INPUT]
        step_costs = (steps[:, MESSAGE_SIZE] + 1) * ((steps[:, SIZE] + 1) * (input_counts + 1) + 2)
        noisy_or_cost = len(self.members) + 6 * self.noisy_ors[:, DENSE_SIZE].sum()
        return int(step_costs.sum() + 20 * len(steps) + 2 * len(self.axes) + noisy_or_cost)


class Workspace(NamedTuple):
    """Preallocated one-dimensional buffers that the kernels write to.

    Attributes:
        weights: The model's tables, followed by the messages of the current block.
        log_weights: The same layout in log space.
        min_weights: For each table, a lower bound on its nonzero weights.
        cumulative: Cumulative weights over the states of the current variable.
        offsets: For each input of the current step, the offset of its current entry.
        strides: For each input of the current step, the stride of the eliminated variable.
        counters: Digit values of the mixed-radix counter.
        proposal: The state proposed by the independence move.
    """

    weights: np.ndarray
    log_weights: np.ndarray
    min_weights: np.ndarray
    cumulative: np.ndarray
    offsets: np.ndarray
    strides: np.ndarray
    counters: np.ndarray
    proposal: np.ndarray


def get_kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Return the compiled form of `function`, which may call HELPERS and must not allocate."""
    # Disabling the Numba runtime removes reference counting from calls that pass arrays.
    return compile_kernel(function, HELPERS, _nrt=False, error_model="numpy", forceinline=True)


def exponentiate_tables(
    offsets: np.ndarray, rescaled_count: int, log_weights: np.ndarray, weights: np.ndarray, min_weights: np.ndarray
) -> None:
    """Rescale the first `rescaled_count` tables to a maximum of 1, then fill `weights` and `min_weights`."""
    for table in range(len(offsets) - 1):
        maximum = -np.inf
        for entry in range(offsets[table], offsets[table + 1]):
            maximum = max(maximum, log_weights[entry])
        shift, min_weight = maximum if table < rescaled_count and maximum > -np.inf else 0.0, 1.0
        for entry in range(offsets[table], offsets[table + 1]):
            log_weights[entry] -= shift
            weights[entry] = np.exp(log_weights[entry]) if log_weights[entry] else 1.0
            if log_weights[entry] > -np.inf:
                min_weight = min(min_weight, weights[entry])
        min_weights[table] = min_weight


def tabulate_noisy_ors(plan: BlockPlan, block: int, state: np.ndarray, workspace: Workspace, use_log: bool) -> None:
    """Tabulate each noisy-or of `block` over its inner variables, given the outer variables in `state`."""
    noisy_ors, members, weights = plan.noisy_ors, plan.members, workspace.weights
    for index in range(plan.blocks[block, FIRST_NOISY_OR], plan.blocks[block, END_NOISY_OR]):
        outer_inhibition, effect, min_weight = 1.0, 0, 1.0
        for member in range(noisy_ors[index, FIRST_OUTER_MEMBER], noisy_ors[index, FIRST_INNER_MEMBER]):
            value = state[members[member, MEMBER_VARIABLE]]
            if members[member, INHIBITION_OFFSET] == IS_EFFECT:
                effect = value
            else:
                outer_inhibition *= weights[members[member, INHIBITION_OFFSET] + value]
        for entry in range(noisy_ors[index, DENSE_SIZE]):
            inhibition, quotient = outer_inhibition, entry
            for member in range(noisy_ors[index, END_MEMBER] - 1, noisy_ors[index, FIRST_INNER_MEMBER] - 1, -1):
                value = quotient
                if member > noisy_ors[index, FIRST_INNER_MEMBER]:
                    quotient, value = divmod(quotient, members[member, MEMBER_SIZE])
                if members[member, INHIBITION_OFFSET] == IS_EFFECT:
                    effect = value
                else:
                    inhibition *= weights[members[member, INHIBITION_OFFSET] + value]
            active = noisy_ors[index, EFFECT_OFFSET] + effect
            inhibited = active + noisy_ors[index, EFFECT_SIZE]
            weight = (1 - inhibition) * weights[active] + inhibition * weights[inhibited]
            weights[noisy_ors[index, DENSE_OFFSET] + entry] = weight
            min_weight = min(min_weight, weight) if weight > 0 else min_weight
            if use_log:
                workspace.log_weights[noisy_ors[index, DENSE_OFFSET] + entry] = np.logaddexp(
                    np.log1p(-inhibition) + workspace.log_weights[active],
                    np.log(inhibition) + workspace.log_weights[inhibited],
                )
        # If a weight in the effect's table has underflowed, a bound of zero forces log space.
        has_underflow = not workspace.min_weights[noisy_ors[index, EFFECT_TABLE]]
        workspace.min_weights[noisy_ors[index, DENSE_TABLE]] = 0.0 if has_underflow else min_weight


def set_input_offsets(plan: BlockPlan, step: int, end_column: int, state: np.ndarray, workspace: Workspace) -> float:
    """Index each input of `step` by `state` along its outer axes (`end_column` FIRST_INNER_AXIS) or all (END_AXIS).

    Returns:
        A lower bound on the nonzero products of the inputs.
    """
    inputs, axes, min_product = plan.inputs, plan.axes, 1.0
    first_input = plan.steps[step, FIRST_INPUT]
    for index in range(first_input, plan.steps[step, END_INPUT]):
        offset = inputs[index, OFFSET]
        for axis in range(inputs[index, FIRST_OUTER_AXIS], inputs[index, end_column]):
            offset += state[np.uint64(axes[axis, 0])] * axes[axis, 1]
        workspace.offsets[np.uint64(index - first_input)] = offset
        workspace.strides[np.uint64(index - first_input)] = inputs[index, STRIDE]
        min_product *= workspace.min_weights[np.uint64(inputs[index, TABLE])]
    return min_product


def accumulate_weights(workspace: Workspace, input_count: int, size: int) -> float:
    """Write the cumulative weights of the `size` states to `workspace.cumulative`, and return their total."""
    total = 0.0
    for value in range(size):
        weight = 1.0
        for index in range(input_count):
            weight *= workspace.weights[np.uint64(workspace.offsets[index] + value * workspace.strides[index])]
        total += weight
        workspace.cumulative[value] = total
    return total


def accumulate_log_weights(workspace: Workspace, input_count: int, size: int) -> float:
    """Like `accumulate_weights`, with the weights divided by their maximum. Return the log of the unscaled total."""
    maximum, total = -np.inf, 0.0
    for value in range(size):
        log_weight = 0.0
        for index in range(input_count):
            log_weight += workspace.log_weights[np.uint64(workspace.offsets[index] + value * workspace.strides[index])]
        workspace.cumulative[value] = log_weight
        maximum = max(maximum, log_weight)
    for value in range(size):
        total += np.exp(workspace.cumulative[value] - maximum) if workspace.cumulative[value] > -np.inf else 0.0
        workspace.cumulative[value] = total
    return maximum + np.log(total)


def compute_message(plan: BlockPlan, step: int, workspace: Workspace, use_log: bool, cdfs: np.ndarray) -> bool:
    """Sum out the variable of `step`, and return whether the message has a nonzero entry.

    A non-scalar message is rescaled to a maximum of 1. A nonempty `cdfs` receives the variable's conditional CDFs.
    """
    steps, cumulative, counters = plan.steps, workspace.cumulative, workspace.counters
    size, input_count = steps[step, SIZE], steps[step, END_INPUT] - steps[step, FIRST_INPUT]
    message_size, message_offset = steps[step, MESSAGE_SIZE], steps[step, MESSAGE_OFFSET]
    message = workspace.log_weights if use_log else workspace.weights
    maximum, min_weight = -np.inf, np.inf
    for digit in range(steps[step, DIGIT_COUNT]):
        counters[digit] = 0
    for entry in range(message_size):
        if use_log:
            total = accumulate_log_weights(workspace, input_count, size)
        else:
            total = accumulate_weights(workspace, input_count, size)
        message[np.uint64(message_offset + entry)] = total
        maximum = max(maximum, total)
        min_weight = min(min_weight, total) if total > 0 else min_weight
        if len(cdfs):
            for value in range(size - 1):
                cdfs[steps[step, CDF_OFFSET] + entry * (size - 1) + value] = cumulative[value] / cumulative[size - 1]
        if entry + 1 < message_size:
            digit = 0
            while counters[np.uint64(digit)] + 1 == plan.digits[np.uint64(steps[step, FIRST_DIGIT] + digit), 0]:
                counters[np.uint64(digit)] = 0
                digit += 1
            counters[np.uint64(digit)] += 1
            first_carry = steps[step, FIRST_CARRY] + digit * input_count
            for index in range(input_count):
                workspace.offsets[index] += plan.carries[np.uint64(first_carry + index)]
    if maximum == (-np.inf if use_log else 0.0):
        return False
    if message_size > 1:
        scale = 1 / maximum
        for entry in range(message_offset, message_offset + message_size):
            unscaled = message[np.uint64(entry)]
            message[np.uint64(entry)] = unscaled - maximum if use_log else unscaled * scale
        workspace.min_weights[steps[step, MESSAGE_TABLE]] = min_weight * scale
    return True


def eliminate_block(
    plan: BlockPlan, block: int, state: np.ndarray, workspace: Workspace, use_log: bool, cdfs: np.ndarray
) -> int:
    """Compute all messages of `block` in linear or log space, and return a status code."""
    tabulate_noisy_ors(plan, block, state, workspace, use_log)
    for step in range(plan.blocks[block, FIRST_STEP], plan.blocks[block, END_STEP]):
        if set_input_offsets(plan, step, FIRST_INNER_AXIS, state, workspace) < MIN_LINEAR_WEIGHT and not use_log:
            return UNDERFLOW_RISK
        if not compute_message(plan, step, workspace, use_log, cdfs):
            return ZERO_PROBABILITY
    return SUCCESS


def compute_block_messages(
    plan: BlockPlan, block: int, state: np.ndarray, workspace: Workspace, cdfs: np.ndarray
) -> tuple[bool, bool]:
    """Eliminate `block` in linear space, and again in log space if a product can underflow.

    Returns:
        Whether the block has a state with positive probability, and whether log space was used.
    """
    for attempt in range(2):
        status = eliminate_block(plan, block, state, workspace, attempt == 1, cdfs)
        if status != UNDERFLOW_RISK:
            break
    return status == SUCCESS, attempt == 1


def sample_block(
    plan: BlockPlan, block: int, state: np.ndarray, workspace: Workspace, use_log: bool, key: np.uint64
) -> None:
    """Sample `block` in reverse elimination order. Must directly follow `compute_block_messages`."""
    steps, last_step = plan.steps, plan.blocks[block, END_STEP] - 1
    for step in range(last_step, plan.blocks[block, FIRST_STEP] - 1, -1):
        size, input_count = steps[step, SIZE], steps[step, END_INPUT] - steps[step, FIRST_INPUT]
        if step < last_step:  # `workspace.cumulative` still holds the weights of the last step.
            set_input_offsets(plan, step, END_AXIS, state, workspace)
            if use_log:
                accumulate_log_weights(workspace, input_count, size)
            else:
                accumulate_weights(workspace, input_count, size)
        threshold, value = draw_uniform(key, step) * workspace.cumulative[size - 1], 0
        for candidate in range(size - 1):
            value += threshold >= workspace.cumulative[candidate]
        state[steps[step, VARIABLE]] = value


def scan_blocks(
    plan: BlockPlan, state: np.ndarray, workspace: Workspace, key: np.uint64, resample: bool, with_log_weight: bool
) -> float:
    """Eliminate each block in order and, if `resample`, sample it into `state`.

    Returns:
        -inf if a block has no state with positive probability. Otherwise 0 or, if `with_log_weight`, the sum of the
        blocks' log normalizers. That sum is the log importance weight of `state`, and requires single-variable blocks.
    """
    log_weight = 0.0
    for block in range(len(plan.blocks)):
        is_feasible, use_log = compute_block_messages(plan, block, state, workspace, workspace.cumulative[:0])
        if not is_feasible:
            return -np.inf
        if with_log_weight:
            offset = plan.steps[plan.blocks[block, FIRST_STEP], MESSAGE_OFFSET]
            log_weight += workspace.log_weights[offset] if use_log else np.log(workspace.weights[offset])
        if resample:
            sample_block(plan, block, state, workspace, use_log, key)
    return log_weight


def run_sweeps(
    gibbs_plan: BlockPlan,
    proposal_plan: BlockPlan,
    proposal_period: int,
    state: np.ndarray,
    workspace: Workspace,
    key: np.uint64,
    first_sweep: int,
    out: np.ndarray,
) -> int:
    """Run systematic-scan Gibbs sweeps on `state`, and record each result in `out`, with axes (variable, sweep).

    Every `proposal_period` sweeps (never if 0), an independence Metropolis-Hastings move precedes the sweep.

    Returns:
        The number of accepted proposals, or -1 if a block has no state with positive probability.
    """
    accepted_count, proposal = 0, workspace.proposal
    for sweep in range(out.shape[1]):
        sweep_key = derive_key(key, first_sweep + sweep)
        if proposal_period and (first_sweep + sweep) % proposal_period == 0:
            for variable in range(len(state)):
                proposal[variable] = state[variable]
            proposal_log_weight = scan_blocks(proposal_plan, proposal, workspace, derive_key(sweep_key, 1), True, True)
            if proposal_log_weight > -np.inf:
                current_log_weight = scan_blocks(proposal_plan, state, workspace, sweep_key, False, True)
                if np.log(draw_uniform(sweep_key, 2)) < proposal_log_weight - current_log_weight:
                    accepted_count += 1
                    for variable in range(len(state)):
                        state[variable] = proposal[variable]
        if scan_blocks(gibbs_plan, state, workspace, derive_key(sweep_key, 0), True, False) == -np.inf:
            return -1
        for variable in range(len(state)):
            out[variable, sweep] = state[variable]
    return accepted_count


def decode_states(
    states: np.ndarray, value_offsets: np.ndarray, values: np.ndarray, out: np.ndarray, first_draw: int
) -> None:
    """Map the state indices in `states` to values in `out[:, first_draw:]`. Both have axes (variable, draw)."""
    for variable in range(len(out)):
        lookup, source, destination = values[value_offsets[variable] :], states[variable], out[variable, first_draw:]
        for draw in range(states.shape[1]):
            destination[draw] = lookup[np.uint64(source[draw])]


HELPERS = (
    *(derive_key, draw_uniform, tabulate_noisy_ors, set_input_offsets, accumulate_weights, accumulate_log_weights),
    *(compute_message, eliminate_block, compute_block_messages, sample_block, scan_blocks),
)
