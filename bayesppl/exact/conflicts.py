"""Minimal conflicting subsets of evidence, by QuickXplain (Junker, 2004)."""

from collections.abc import Callable

type ConflictTest = Callable[[list[str]], bool]


def find_minimal_conflict(names: list[str], is_conflict: ConflictTest) -> list[str]:
    """Reduce a conflicting set of evidence to an irreducible one.

    Args:
        names: Evidence keys that jointly have probability zero.
        is_conflict: Returns whether a subset of `names` has probability zero.

    Returns:
        A conflicting subset of `names`, in their order, that has no conflicting proper subset.
    """
    return _run_quickxplain([], names, is_conflict)


def _run_quickxplain(background: list[str], candidates: list[str], is_conflict: ConflictTest) -> list[str]:
    """Return a minimal subset of `candidates` that forms a conflict together with `background`."""
    if len(candidates) <= 1:
        return candidates
    middle = len(candidates) // 2
    head, tail = candidates[:middle], candidates[middle:]
    tail_conflict = [] if is_conflict(background + head) else _run_quickxplain(background + head, tail, is_conflict)
    if tail_conflict and is_conflict(background + tail_conflict):
        return tail_conflict
    return _run_quickxplain(background + tail_conflict, head, is_conflict) + tail_conflict
