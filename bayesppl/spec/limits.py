"""Input size limits, which bound the time and memory of parsing."""

import math
from collections.abc import Iterable

from bayesppl.errors import BayespplError

MAX_CELLS = 20_000_000
MAX_PARENTS = 30
MAX_UTILITY_CELLS = 10_000
MAX_NESTING_DEPTH = 100
MAX_ALIASED_VALUES = 5_000_000
MAX_EXPRESSION_LENGTH = 10_000
MAX_NUMBER_LENGTH = 1_000
MAX_REPEAT_COUNT = 10**15
MAX_COMPONENTS = 300
MAX_EXPANDED_ROWS = 5_000_000
# An integer variable with a larger support has no state list, so it cannot be in `given`.
MAX_SUPPORT_SIZE = 100_000


def check_table_size(sizes: Iterable[int]) -> None:
    """Reject a table of shape `sizes` (*parent states, state) that exceeds a limit, before it is allocated."""
    axes = list(sizes)
    remedy = "use noisy_or, or split the parents among intermediate variables"
    if len(axes) - 1 > MAX_PARENTS:
        raise BayespplError(f"has {len(axes) - 1:,} parents, over a table's limit of {MAX_PARENTS}; {remedy}")
    if math.prod(axes) > MAX_CELLS:
        raise BayespplError(f"its table has {math.prod(axes):,} cells, over the limit of {MAX_CELLS:,}; {remedy}")
