"""The memory layout of a factor graph's tables."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from bayesppl.mcmc.gibbs import kernels
from bayesppl.mcmc.gibbs.factors import LogFactor, NoisyOrFactor, build_incidence_lists
from bayesppl.mcmc.gibbs.kernels import BlockPlan, Workspace


class FactorLayout:
    """Tables concatenated into one array: dense factors, then noisy-or effect tables, then inhibition tables.

    Attributes:
        sizes: State count of each variable.
        scopes: Scopes of the dense factors, then of the noisy-ors.
        incidence: For each variable, the indices of the scopes that contain it.
        variables: The variables that occur in a scope and have more than one state.
        offsets: Start of each table in `log_values`, followed by the total size.
        first_inhibition_tables: For each noisy-or, the table index of its first cause.
        log_values: The concatenated tables. Entries at `dynamic_entries` are placeholders; see `build_log_values`.
    """

    def __init__(
        self, sizes: Sequence[int], factors: Sequence[LogFactor], noisy_ors: Sequence[NoisyOrFactor] = ()
    ) -> None:
        self.sizes, self.factors, self.noisy_ors = sizes, factors, noisy_ors
        self.scopes = [factor.scope for factor in factors] + [noisy_or.scope for noisy_or in noisy_ors]
        self.incidence = build_incidence_lists(self.scopes, len(sizes))
        self.variables = [variable for variable, size in enumerate(sizes) if size > 1 and self.incidence[variable]]
        tables = [factor.log_values for factor in factors] + [noisy_or.log_values for noisy_or in noisy_ors]
        tables += [table for noisy_or in noisy_ors for table in noisy_or.log_inhibitions]
        self.offsets = np.cumsum([0] + [table.size for table in tables])
        cause_counts = (len(noisy_or.causes) for noisy_or in noisy_ors)
        self.first_inhibition_tables = list(accumulate(cause_counts, initial=len(self.scopes)))
        self.log_values = np.concatenate([np.zeros(0), *tables], axis=None)
        is_dynamic = [factor.is_dynamic for factor in factors] + [False] * (len(tables) - len(factors))
        self.dynamic_entries = np.flatnonzero(np.repeat(is_dynamic, np.diff(self.offsets)))
        self._dynamic_sources = self.log_values[self.dynamic_entries].astype(np.intp)

    def build_log_values(self, dynamic_values: np.ndarray) -> np.ndarray:
        """Return a copy of `log_values` with the dynamic entries gathered from `dynamic_values`."""
        log_values = self.log_values.copy()
        log_values[self.dynamic_entries] = dynamic_values[self._dynamic_sources]
        return log_values

    def allocate_workspace(self, *plans: BlockPlan) -> Workspace:
        """Allocate uninitialized buffers that are large enough for each of `plans`."""
        steps = np.concatenate([plan.steps for plan in plans])
        message_ends = steps[:, kernels.MESSAGE_OFFSET] + steps[:, kernels.MESSAGE_SIZE]
        entry_count = int(message_ends.max(initial=self.offsets[-1]))
        table_count = int(steps[:, kernels.MESSAGE_TABLE].max(initial=len(self.offsets))) + 1
        input_count = int((steps[:, kernels.END_INPUT] - steps[:, kernels.FIRST_INPUT]).max(initial=0))
        return Workspace(
            weights=np.empty(entry_count),
            log_weights=np.empty(entry_count),
            min_weights=np.empty(table_count),
            cumulative=np.empty(steps[:, kernels.SIZE].max(initial=1)),
            offsets=np.empty(input_count, np.int64),
            strides=np.empty(input_count, np.int64),
            counters=np.empty(steps[:, kernels.DIGIT_COUNT].max(initial=0), np.int64),
            proposal=np.empty(len(self.sizes), np.int32),
        )

    def load_tables(self, log_values: np.ndarray, workspace: Workspace) -> Workspace:
        """Copy `log_values` into `workspace`, compute the linear weights, and return `workspace`."""
        workspace.log_weights[: len(log_values)] = log_values
        kernels.get_kernel(kernels.exponentiate_tables)(
            self.offsets, len(self.scopes), workspace.log_weights, workspace.weights, workspace.min_weights
        )
        return workspace


def compute_strides(scope: Sequence[int], sizes: Sequence[int], item_size: int = 1) -> dict[int, int]:
    """Return each variable's stride in a C-ordered table over `scope` with `item_size` values per entry."""
    strides, stride = {}, item_size
    for variable in reversed(scope):
        strides[variable] = stride
        stride *= sizes[variable]
    return strides
