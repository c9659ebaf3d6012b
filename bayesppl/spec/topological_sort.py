"""Stable topological sort with cycle reporting."""

from collections.abc import Callable, Mapping, Sequence

from bayesppl.errors import MAX_LISTED_NAMES
from bayesppl.spec.parser.locations import SourceLocation


def sort_topologically(
    parents: Mapping[str, Sequence[str]], get_location: Callable[[str], SourceLocation]
) -> list[str]:
    """Sort by iterative depth-first search, keeping the order of `parents` wherever the edges allow.

    Args:
        parents: The parent names of each variable.
        get_location: Returns the source location of a variable, for the error message.

    Returns:
        The names, each after its parents.

    Raises:
        BayespplError: The graph has a cycle.
    """
    ordered: dict[str, None] = {}
    for start, start_parents in parents.items():
        path = {start: iter(start_parents)}
        while path:
            name = next(reversed(path))
            for parent in path[name]:
                if parent in path:
                    raise _make_cycle_error([*path][[*path].index(parent) :], get_location(name))
                if parent not in ordered:
                    path[parent] = iter(parents[parent])
                    break
            else:
                ordered[path.popitem()[0]] = None
    return list(ordered)


def _make_cycle_error(names: list[str], location: SourceLocation) -> Exception:
    listed_names = names if len(names) <= MAX_LISTED_NAMES else [*names[:3], "...", *names[-3:]]
    cycle = " -> ".join([names[0], *reversed(listed_names)])
    return location.make_error(
        f"a variable cannot depend on itself, as it does in the cycle {cycle}; "
        "remove one of these edges from `given` or from an expression"
    )
