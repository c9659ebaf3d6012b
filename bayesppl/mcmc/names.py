"""Reversible escaping of the spec's names into names that are valid in PyMC, ArviZ, netCDF and Graphviz.

Most names are unchanged. In the others, each problematic character is percent-encoded, as in a URL.
"""

import re
from urllib.parse import unquote

# Separates a variable's name from the suffix of an auxiliary one, as in `sweater~seen`. It is escaped in spec names.
AUXILIARY_SEPARATOR = "~"

# A sampler backend returns its statistics together with the draws, under PyMC's names with this prefix.
STATISTIC_PREFIX = AUXILIARY_SEPARATOR

# The attribute or column that holds the format version of saved draws.
FORMAT_KEY = "bayesppl_format"
FORMAT_VERSION = 2

RESERVED_NAMES = ("chain", "draw", "self", "output_subset", FORMAT_KEY, ".", "..")

_UNSAFE_CHARACTER = re.compile(
    r"""
      [/:\\~\x00-\x1f\x7f]       # paths in netCDF, submodels in PyMC, ports and escapes in Graphviz
    | %(?=[0-9A-Fa-f]{2})        # ambiguous with an escape sequence
    | (?<=_)_\Z                  # PyMC's suffix for a transformed variable
    | _(?=dim_\d+\Z)             # ArviZ's default dimension name
    | \A<(?=.*>\Z)               # an HTML label in Graphviz
    """,
    re.VERBOSE | re.DOTALL,
)


def _percent_encode(character: str) -> str:
    return f"%{ord(character):02X}"


def pymc_name(name: str) -> str:
    """Escape a name from a spec.

    Args:
        name: The name of a variable or Dirichlet table.

    Returns:
        Its name in the PyMC model and in ArviZ data.
    """
    if name in RESERVED_NAMES:
        return _percent_encode(name[0]) + name[1:]
    return _UNSAFE_CHARACTER.sub(lambda match: _percent_encode(match.group()), name)


def spec_name(name: str) -> str:
    """Invert `pymc_name`.

    Args:
        name: A name in the PyMC model or in ArviZ data.

    Returns:
        The name in the spec.
    """
    return unquote(name)


def make_auxiliary_name(name: str, suffix: str) -> str:
    """Return the PyMC name of an auxiliary variable or dimension that belongs to the variable `name`."""
    return f"{pymc_name(name)}{AUXILIARY_SEPARATOR}{suffix}"


def make_table_key(name: str) -> str:
    """Return the spec's key for the Dirichlet table of the variable `name`."""
    return f"{name}.p"
