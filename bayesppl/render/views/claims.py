"""Builds the blocks that set claim, exact answer and draws side by side."""

from collections.abc import Sequence

from bayesppl.comparison.report import ClaimResult
from bayesppl.render.blocks import Block, TextTable, format_count
from bayesppl.render.number_format import format_number

MAX_CLAIMS = 24


def build_claim_blocks(results: Sequence[ClaimResult]) -> list[Block]:
    """Tabulate the claims, wrong ones first, and name the mistakes that would explain them."""
    if not results:
        return []
    listed = sorted(results, key=lambda result: result.is_correct)[:MAX_CLAIMS]
    rows = [
        [
            result.statistic.removeprefix("the "),
            format_number(result.claimed, 6) if result.is_distribution else result.claim,
            format_number(result.exact, 6),
            "-" if result.sampled is None else format_number(result.sampled),
            "right" if result.is_correct else "wrong",
        ]
        for result in listed
    ]
    distribution_notes = [
        f"{result.key} is claimed to be {result.claim}; its row is where the CDFs differ most."
        for result in listed
        if result.is_distribution
    ]
    mistakes = {result.key: result.mistake for result in listed if result.mistake}
    return [
        TextTable(["quantity", "claim", "exact", "sampled", "claim is"], rows, "lrrrl"),
        f"{format_count(len(results) - len(listed), 'more claim')} not shown." if len(results) > len(listed) else "",
        " ".join(distribution_notes),
        *(f"Likely mistake on {key}, {mistake}." for key, mistake in mistakes.items()),
    ]
