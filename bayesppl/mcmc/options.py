"""Validation of the sampling options that `sample`, `check` and BlockGibbs share."""

from bayesppl.errors import BayespplError, format_unknown_name_error
from bayesppl.utils.arguments import require_integer

SAMPLERS = ("block", "pymc")
MAX_CHAINS = 1_000


def require_sampler(sampler: object) -> None:
    """Raise BayespplError unless `sampler` is in SAMPLERS."""
    if not isinstance(sampler, str) or sampler not in SAMPLERS:
        raise BayespplError(format_unknown_name_error("sampler: there is no sampler", sampler, SAMPLERS, "Samplers"))


def require_max_cells(max_cells: object) -> None:
    """Raise BayespplError unless `max_cells` is None or a positive integer."""
    if max_cells is not None:
        require_integer("max_cells", max_cells, 1)
