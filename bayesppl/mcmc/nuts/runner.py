"""Calls of the compiled chain kernel, for one chain or for several in threads."""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesppl.mcmc.logdensity.program import FloatArray, LogDensityProgram
from bayesppl.mcmc.logdensity.vector_math import KERNEL_OPTIONS
from bayesppl.mcmc.nuts.kernel import chain
from bayesppl.mcmc.nuts.mass_matrix import ModeApproximation
from bayesppl.mcmc.nuts.state import ChainSettings, ChainTrace, ModeParameters, allocate_chain_workspace, allocate_trace
from bayesppl.utils.executors import get_core_count
from bayesppl.utils.jit import compile_kernel
from bayesppl.utils.progress import check_deadline

type StopFlag = NDArray[np.bool_]

MAX_TREE_DEPTH = 10
# Chains start only in modes whose log mass is within this distance of the largest.
MAX_INITIAL_LOG_MASS_GAP = 4.0
_POLL_SECONDS = 0.1


class ChainState(NamedTuple):
    """The state from which a chain continues."""

    position: FloatArray
    rng: np.random.Generator


def initialize_chains(modes: Sequence[ModeApproximation], rngs: Sequence[np.random.Generator]) -> Iterator[ChainState]:
    """Start one chain for each of `rngs`, in different modes, so that R-hat detects a failure to mix between them."""
    max_log_mass = max(mode.log_mass for mode in modes)
    major_modes = [mode for mode in modes if mode.log_mass > max_log_mass - MAX_INITIAL_LOG_MASS_GAP]
    for chain_index, rng in enumerate(rngs):
        positions = major_modes[chain_index % len(major_modes)].positions
        yield ChainState(positions[rng.integers(len(positions))], rng)


def run_chain(
    program: LogDensityProgram,
    modes: ModeParameters,
    state: ChainState,
    draw_count: int,
    target_acceptance_rate: float = 0.0,
    max_tree_depth: int = MAX_TREE_DEPTH,
    thinning: int = 1,
    max_step_count: int = sys.maxsize,
    stop_flag: StopFlag | None = None,
) -> tuple[ChainTrace, ChainState]:
    """Continue a chain from `state`, without modifying any argument.

    Args:
        program: The log density.
        modes: The metric and step size of each mode.
        state: The initial position and generator.
        draw_count: The number of draws to record.
        target_acceptance_rate: If positive, step sizes adapt to it and the trace holds the warmup statistics.
        max_tree_depth: The maximum number of trajectory doublings.
        thinning: The number of transitions for each draw.
        max_step_count: The number of integration steps after which the trace ends early.
        stop_flag: Shape (1,). Another thread sets it to interrupt the chain.

    Returns:
        The draws and the final state.

    Raises:
        InterruptedError: If `stop_flag` was set.
    """
    position, rng = state.position.copy(), np.random.default_rng(0)
    rng.bit_generator.state = state.rng.bit_generator.state  # Several times faster than `deepcopy`.
    stop_flag = np.zeros(1, dtype=bool) if stop_flag is None else stop_flag
    settings = ChainSettings(target_acceptance_rate, thinning, max_step_count, stop_flag)
    workspace = allocate_chain_workspace(program, len(position), len(modes.step_sizes), max_tree_depth)
    trace = allocate_trace(program, len(position), draw_count, is_warmup=target_acceptance_rate > 0)
    kernel = compile_kernel(chain.fill_trace, chain.HELPERS, **KERNEL_OPTIONS)
    modes = modes._replace(step_sizes=modes.step_sizes.copy())
    draw_count = kernel(program, workspace, modes, settings, rng, position, trace)
    if stop_flag[0]:
        raise InterruptedError
    return trace.select_draws(slice(draw_count)), ChainState(position, rng)


def run_in_threads[T](function: Callable[..., T], argument_tuples: Sequence[tuple[object, ...]]) -> list[T]:
    """Return `function(*arguments, stop_flag=...)` for each tuple. Ctrl-C or a deadline stops all threads at once."""
    stop_flag = np.zeros(1, dtype=bool)

    def call_function(arguments: tuple[object, ...]) -> T:
        with np.errstate(all="ignore"):
            return function(*arguments, stop_flag=stop_flag)

    with ThreadPoolExecutor(min(len(argument_tuples), get_core_count())) as pool:
        try:
            futures = [pool.submit(call_function, arguments) for arguments in argument_tuples]
            for future in futures:
                while wait([future], _POLL_SECONDS).not_done:
                    check_deadline()
                future.result()
            check_deadline()
            return [future.result() for future in futures]
        finally:
            stop_flag[0] = True
