import base64
import html
import json
import os
import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.render.report_page import render_report_page
from tests.bnlearn import sample_forward
from tests.comparison.samplers import build_independent_scenario
from tests.render.edge_cases import (
    MATH,
    SCRIPT,
    TITLE,
    build_special_character_scenario,
    load_edge_case,
    sample_marginals,
)

# The page may run no script, so a second page holds it in frames of two widths and measures it.
HARNESS = """<meta charset="utf-8">
<iframe width="1000" srcdoc="{page}"></iframe><iframe width="400" srcdoc="{page}"></iframe>
<script>
onload = () => {{
  const found = [...document.querySelectorAll("iframe")].map(({{contentDocument: page, contentWindow: view}}) => ({{
    title: page.title,
    text: page.body.innerText,
    scripts: page.scripts.length,
    pictures: [...page.images].map(image => image.naturalWidth > 0 && image.alt.length > 0),
    fetched: view.performance.getEntriesByType("resource").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    sizes: [...page.querySelectorAll("p, td, pre")].map(each => parseFloat(view.getComputedStyle(each).fontSize)),
  }}));
  document.body.textContent = JSON.stringify(found);
}};
</script>"""


def measure_in_chromium(page, directory):
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    harness = directory / "harness.html"
    harness.write_text(HARNESS.format(page=html.escape(page.read_text(encoding="utf-8"))), encoding="utf-8")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
        f"--user-data-dir={directory / 'profile'}",
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    dom = subprocess.run(
        [chromium, *flags, "--dump-dom", harness.as_uri()],
        capture_output=True,
        encoding="utf-8",
        timeout=120,
        check=True,
    ).stdout
    views = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    for view in views:
        assert (view["scripts"], view["fetched"], view["overflow"]) == (0, 0, 0)
        assert len(view["pictures"]) >= 4 and all(view["pictures"])
        assert min(view["sizes"]) >= 13
    return views[0]


def extract_spec(page, directory):
    name, content = re.search(r'download="(.*?)" href="data:.*?,(.*?)"', page.read_text(encoding="utf-8")).groups()
    (directory / name).write_bytes(base64.b64decode(content))
    return directory / name


def test_markup_in_names_and_titles_stays_text(tmp_path):
    scenario, page = build_special_character_scenario(), tmp_path / "report.html"
    report = bp.compare(scenario, sample_marginals(scenario))
    bp.save_report(report, page)
    view = measure_in_chromium(page, tmp_path)
    title = TITLE.replace("\x1b", "\\x1b")
    assert view["title"] == f"{report.verdict}: {title}"
    for text in (title, f"</p>{SCRIPT}", f"{MATH}={SCRIPT}", "R-hat", f"bayesppl {bp.__version__}"):
        assert text in view["text"]


def test_large_network_page_size_and_event_order(tmp_path):
    scenario, page = load_edge_case("munin"), tmp_path / "report.html"
    draws = {
        name: draws.reshape(2, -1) for name, draws in sample_forward(scenario, 2000, np.random.default_rng(0)).items()
    }
    wrong = "R_LNLT1_APB_DENERV"
    draws[wrong] = np.random.default_rng(1).integers(2, size=(2, 1000))
    bp.save_report(bp.compare(scenario, draws, index_base=0), page)
    assert page.stat().st_size < 2_000_000
    assert len(bp.load(extract_spec(page, tmp_path)).variables) == 1041
    text = measure_in_chromium(page, tmp_path)["text"]
    assert "Disagree" in text[:200] and wrong in text[:1500]
    assert len(text.splitlines()) < 400


def test_page_command_reproduces_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = cli("check", "office", "--set", "sweater.p.Alex.red=0.1", "--tolerance", 0.03, "--json", "--html", "r.html")
    page = tmp_path / "r.html"
    extract_spec(page, tmp_path)
    command = re.search(r"<pre>bayesppl (.*?)</pre>", page.read_text(encoding="utf-8"))[1]
    assert json.loads(cli(*shlex.split(command), "--json").out) == json.loads(first.out)


def test_page_shows_worst_pair():
    flips = np.random.default_rng(1).integers(2, size=(2, 4, 1000))
    scenario = build_independent_scenario(x=[0.5, 0.5], y=[0.5, 0.5], z=[0.5, 0.5])
    report = bp.compare(scenario, {"x": flips[0], "y": flips[1], "z": flips[1]})
    exact_axes, sampled_axes = report.plot("pair").axes
    assert report.worst_pair.names == ("y", "z")
    assert [text.get_text() for text in exact_axes.texts] == ["0.250"] * 4
    assert [text.get_text() for text in sampled_axes.texts][1:3] == ["0.000"] * 2
    assert "the worst pair, exact beside sampled" in render_report_page(report)
