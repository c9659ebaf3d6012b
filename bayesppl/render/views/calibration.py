"""Blocks for the result of a calibration."""

from itertools import islice

from bayesppl.comparison.calibration.report import CalibrationReport
from bayesppl.comparison.report import round_up_bound
from bayesppl.errors import format_name_list
from bayesppl.render.blocks import Block, Emphasis, TextTable, format_count

MAX_QUANTITIES = 12


def format_run(report: CalibrationReport) -> str:
    """Return the sampler, the number of replicates and the seed."""
    return f"Sampler {report.sampler}, {format_count(report.replicates, 'replicate')}, seed {report.seed}."


def build_calibration_blocks(report: CalibrationReport) -> list[Block]:
    """Return the verdict, the worst interval of each of the worst quantities, and the error rates."""
    rows = [
        (
            key,
            quantity.format_interval(),
            f"{quantity.coverage:.1%}",
            f"±{round_up_bound(quantity.within):g}",
            "-" if quantity.ess is None else f"{quantity.ess:,.0f}",
            "disagrees" * quantity.disagrees,
        )
        for key, quantity in islice(report.quantities.items(), MAX_QUANTITIES)
    ]
    blocks: list[Block] = [
        Emphasis(f"Verdict: {report.verdict}. {report.reason}"),
        format_run(report),
        TextTable(("quantity", "worst interval", "coverage", "within", "ESS", ""), rows, "llrrrl"),
    ]
    if len(rows) < len(report.quantities):
        blocks.append(f"These are the worst {len(rows)} of {len(report.quantities):,} quantities.")
    if report.not_compared:
        blocks.append(f"Not in the draws, so not tested: {format_name_list(report.not_compared)}.")
    if report.divergences:
        blocks.append(f"The sampler had {format_count(report.divergences, 'divergence')} over all replicates.")
    return [
        *blocks,
        *report.notes,
        f'A correct sampler gets "disagree" in at most {report.false_alarm_rate:.0%} of runs. An error that is '
        "confined to rare data sets, or that averages out over them, can pass.",
    ]
