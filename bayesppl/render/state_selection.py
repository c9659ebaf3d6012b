"""Selects the most probable states for display, and merges the others."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from bayesppl.render.blocks import format_count


def select_top_ranked(states: Iterable[str], rank: Callable[[str], Any], max_count: int) -> list[str]:
    """Return the `max_count` states of highest `rank`, in their original order."""
    ordered = list(states)
    selected = set(sorted(ordered, key=rank, reverse=True)[:max_count])
    return [state for state in ordered if state in selected]


def select_top_states(marginal: Mapping[str, Any], max_count: int) -> list[str]:
    """Return the most probable states, leaving one of `max_count` rows for the others if any remain."""
    return select_top_ranked(marginal, marginal.__getitem__, max_count if len(marginal) <= max_count else max_count - 1)


def merge_other_states(marginal: Mapping[str, Any], states: Sequence[str]) -> dict[str, Any]:
    others = [p for state, p in marginal.items() if state not in states]
    merged_entry = {f"({format_count(len(others), 'other')})": sum(others)} if others else {}
    return {state: marginal[state] for state in states} | merged_entry
