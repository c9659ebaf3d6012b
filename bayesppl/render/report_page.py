"""Renders a Report as one self-contained HTML page, with no scripts and no external resources."""

import base64
import gzip
import platform
from html import escape
from importlib.metadata import version
from pathlib import Path

from bayesppl import __version__
from bayesppl.comparison.report import Report
from bayesppl.errors import BayespplError
from bayesppl.formats.spec_yaml import format_spec
from bayesppl.render.blocks import Block, TextTable, escape_unprintable, format_count, truncate_middle
from bayesppl.render.html import CSS_CLASSES, STYLE, render_blocks
from bayesppl.render.plots.canvas import encode_png
from bayesppl.render.views.posterior import build_marginal_blocks, format_evidence_summary
from bayesppl.render.views.report import build_detail_blocks
from bayesppl.render.views.scenario import format_conditions
from bayesppl.spec.argument_checks import check_argument, check_path_argument
from bayesppl.utils.file_io import PathLike, write_atomically

MAX_EVENTS = 15
MAX_MARGINALS = 12
MAX_SPEC_LINES = 80
MAX_LINE_LENGTH = 240
MAX_SPEC_BYTES = 600_000
PACKAGES = ("pymc", "pytensor", "arviz", "numpy", "scipy", "numba")
VERDICT_SYMBOLS = {"agree": "✓", "disagree": "✗", "inconclusive": "?"}
PLOT_ALT_TEXTS = {
    "comparison": "Exact against sampled, with error bars, for the worst events",
    "pair": "The joint distribution of the worst pair, exact beside sampled",
    "densities": "The exact density over a histogram of the draws",
    "running": "The running estimate inside its expected band",
    "bars": "The prior beside the posterior",
    "network": "The network, with the posterior of each variable",
}

PAGE_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: white; margin: 0; }
main { max-width: 56rem; margin: 0 auto; padding: 1.5rem 1rem 4rem; }
h1 { font-size: 1.7rem; line-height: 1.25; margin: .5rem 0; overflow-wrap: anywhere; }
h2 { font-size: 1.2rem; margin: 2.5rem 0 .5rem; padding-bottom: .25rem; border-bottom: 1px solid #c9ced6; }
table { font-size: .9rem; }
tbody tr:nth-child(even) { background: #f6f8fa; }
.verdict { margin: 1.25rem 0; padding: .6rem 1.1rem; border-left: .4rem solid; border-radius: .3rem; }
.verdict strong { font-size: 1.4rem; text-transform: capitalize; }
.verdict p { color: #1c2430; margin: .3rem 0; }
.agree { color: #1d6b41; background: #e9f6ee; }
.disagree { color: #a8330a; background: #fdeee7; }
.inconclusive { color: #75570a; background: #fcf5de; }
img { display: block; max-width: 100%; height: auto; margin: 1.5rem 0; }
pre { background: #f6f8fa; padding: .75rem 1rem; font-size: .85rem; white-space: pre-wrap; overflow-wrap: anywhere; }
"""

PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{verdict}: {title}</title>
<style>{style}</style>
</head>
<body>
<main class="{classes}">
<h1>{title}</h1>
<div class="verdict {verdict}"><strong>{mark} {verdict}</strong>{reason}</div>
{story}
{sections}
</main>
</body>
</html>
"""


def save_report(report: Report, path: PathLike) -> None:
    """Write `report` as one self-contained HTML page.

    Args:
        report: The result of `check` or `compare`.
        path: Output file, which is replaced atomically.

    Raises:
        BayespplError: If `report` is not a Report, or `path` cannot be written.
    """
    check_argument("report", report, isinstance(report, Report), "make a Report with bp.check or bp.compare")
    check_path_argument(path)
    page = render_report_page(report)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")


def render_report_page(report: Report) -> str:
    scenario = report.scenario
    sections = {
        "What the draws show": render_blocks(build_detail_blocks(report, MAX_EVENTS)),
        f"{report.reference_label.title()} against sampled": _render_images(
            report, "comparison", "pair", "densities", "running"
        ),
        "ArviZ's diagnostics": render_blocks(_build_diagnostic_blocks(report)),
        f"The {report.reference_label} answer": render_blocks(_build_posterior_blocks(report))
        + (_render_images(report, "bars", "network") if report.reference_label == "exact" else ""),
        "To repeat this run": _render_reproduction_section(report),
    }
    return PAGE.format(
        title=escape(
            escape_unprintable(truncate_middle(scenario.title or Path(scenario.origin).name or "A check of draws"))
        ),
        style=STYLE + PAGE_STYLE,
        classes=CSS_CLASSES,
        story=render_blocks(
            [truncate_middle(" ".join(scenario.description.split()), 2000), format_conditions(scenario)]
        ),
        verdict=report.verdict,
        mark=VERDICT_SYMBOLS[report.verdict],
        reason=render_blocks([report.reason]),
        sections="\n".join(f"<h2>{heading}</h2>\n{body}" for heading, body in sections.items()),
    )


def _render_images(report: Report, *kinds: str) -> str:
    return "\n".join(_render_image(report, kind) for kind in kinds)


def _render_image(report: Report, kind: str) -> str:
    try:
        figure = report.plot(kind)
    except BayespplError:  # Not every report has every plot.
        return ""
    width = round(figure.get_figwidth() * 96)
    return (
        f'<img alt="{PLOT_ALT_TEXTS[kind]}" width="{width}" src="{_encode_data_url("image/png", encode_png(figure))}">'
    )


def _build_posterior_blocks(report: Report) -> list[Block]:
    """List the marginals if there are few; otherwise the plots show those that change most."""
    if report.posterior is None:
        return [report.reason]
    is_short = len(report.get_posterior()) <= MAX_MARGINALS
    return (
        build_marginal_blocks(report.get_posterior(), MAX_MARGINALS)
        if is_short
        else [format_evidence_summary(report.get_posterior())]
    )


def _build_diagnostic_blocks(report: Report) -> list[Block]:
    rows = [
        [
            name,
            "never moved" if diagnostics.ess is None else f"{diagnostics.ess:,.0f}",
            "-" if diagnostics.rhat is None else f"{diagnostics.rhat:.3f}",
            f"{diagnostics.draws:,}",
        ]
        for name, diagnostics in list(report.mixing.items())[:MAX_EVENTS]
    ]
    return [
        "The effective sample size and R-hat, the slowest first. They cannot show a bias that all chains share, "
        "which is what the exact answer is for.",
        TextTable(["quantity", "ESS", "R-hat", "from draws"], rows, "lrrr")
        if rows
        else "Too few draws vary to give any.",
        "" if report.divergences is None else f"NUTS had {format_count(report.divergences, 'divergence')}.",
    ]


def _render_reproduction_section(report: Report) -> str:
    text = format_spec(report.scenario)
    lines = text.splitlines()
    is_long = len(lines) > MAX_SPEC_LINES or any(len(line) > MAX_LINE_LENGTH for line in lines)
    name, content = (
        ("scenario.yaml.gz", gzip.compress(text.encode(), mtime=0)) if is_long else ("scenario.yaml", text.encode())
    )
    if len(content) <= MAX_SPEC_BYTES:
        link = f'<a download="{name}" href="{_encode_data_url("application/octet-stream", content)}">{name}</a>'
        instructions = f"<p>Save {link}, which holds the evidence and any data too, and run:</p>"
    else:
        name, instructions = (
            "FILE",
            "<p>The scenario is too large to be kept in this page. With its file and evidence, run:</p>",
        )
    spec_excerpt = "\n".join(
        escape(escape_unprintable(truncate_middle(line, MAX_LINE_LENGTH))) for line in lines[:MAX_SPEC_LINES]
    )
    versions = [
        ("bayesppl", __version__),
        ("Python", platform.python_version()),
        *((package, version(package)) for package in PACKAGES),
    ]
    return (
        f"{instructions}<pre>{escape(escape_unprintable(_format_command(report, name)))}</pre>"
        + render_blocks([f"Versions: {', '.join(map(' '.join, versions))}."])
        + f"<p>{'The start of the spec' if is_long else 'The spec'}:</p><pre>{spec_excerpt}</pre>"
    )


def _format_command(report: Report, name: str) -> str:
    run, tolerance = report.run, f"--tolerance {report.tolerance}"
    if report.reference_label != "exact":
        tolerance += " --reference TRUSTED_DRAWS"
    if run is None:
        return f"bayesppl check {name} --draws-from DRAWS {tolerance}"
    if run.sampler not in ("block", "pymc"):
        return f'bp.check(bp.load("{name}"), sampler={run.sampler}, seed={run.seed}, tolerance={report.tolerance})'
    max_cells_option = "" if run.max_cells is None else f" --max-cells {run.max_cells}"
    sampler_options = f"--seed {run.seed} --sampler {run.sampler} --chains {report.chains}"
    return f"bayesppl check {name} {sampler_options} {tolerance}{max_cells_option}"


def _encode_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
