import io
from functools import cache
from itertools import combinations

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.text import Text

import bayesppl as bp
from bayesppl.render.plots.graph_layout import LayoutNode, compute_layered_layout, compute_route
from tests.render.edge_cases import (
    MATH,
    RICH,
    build_large_scenario,
    build_special_character_scenario,
    load_edge_case,
    sample_marginals,
)

pytestmark = pytest.mark.filterwarnings("error")

SCENARIOS = {
    "office": lambda: bp.example("office"),
    "coin": lambda: bp.example("coin"),
    "alarm": lambda: load_edge_case("alarm").observe({"BP": "LOW", "HRBP": "HIGH", "CVP": "HIGH", "PAP": "LOW"}),
    "eight_schools": lambda: bp.example("eight_schools"),
    "special_characters": build_special_character_scenario,
    "large": build_large_scenario,
}


@cache
def build_explanation(name):
    return bp.explain(SCENARIOS[name]())


def collect_drawn_texts(figure):
    """Return each drawn text with its bounding box. Tick labels outside the axis limits are not drawn."""
    texts = {}

    class Recorder(RendererAgg):
        def draw_text(self, gc, x, y, s, prop, angle, ismath=False, mtext=None):
            assert not ismath
            texts[id(mtext)] = mtext

    FigureCanvasAgg(figure).draw()
    renderer = Recorder(*figure.bbox.size, figure.dpi)
    figure.set_layout_engine("none")
    figure.draw(renderer)
    return [(text.get_text(), text.get_window_extent(renderer)) for text in texts.values() if isinstance(text, Text)]


def check_text_layout(figure):
    """Assert that no text is clipped or overlaps another, and return the drawn strings."""
    texts = collect_drawn_texts(figure)
    assert len(texts) > 3
    for text, box in texts:
        assert figure.bbox.contains(*box.p0) and figure.bbox.contains(*box.p1), f"{text!r} is cut off"
    for (first, one), (second, other) in combinations(texts, 2):
        assert not one.padded(-1).overlaps(other.padded(-1)), f"{first!r} overlaps {second!r}"
    return [text for text, _ in texts]


@pytest.mark.parametrize("kind", ["tree", "bars", "network", "influence"])
@pytest.mark.parametrize("name", SCENARIOS)
def test_no_text_overlaps_or_is_cut_off(name, kind):
    figure = build_explanation(name).plot(kind)
    check_text_layout(figure)
    assert max(figure.get_size_inches()) < 20


def test_office_tree():
    texts = check_text_layout(build_explanation("office").plot())
    assert {"3/4", "2/5", "3/10", "3/20", "9/20", "2/3 = 0.6667", "1/3 = 0.3333", "sweater=other"} <= set(texts)
    assert texts.count("ruled out") == 2


def test_tree_without_evidence_starts_from_parents():
    texts = check_text_layout(bp.example("frequencies").asking(["B"]).plot("tree"))
    assert {"A=yes", "B=no", "1/10", "3/10", "1/5", "2/5"} <= set(texts)


def test_bar_lengths_match_probabilities():
    (axes,) = bp.solve(bp.example("office")).plot().axes
    assert [bar.get_width() for bar in axes.patches] == pytest.approx([3 / 4, 1 / 4, 2 / 3, 1 / 3])
    assert [bool(bar.get_hatch()) for bar in axes.patches] == [True, True, False, False]


def test_names_are_literal_under_any_rcparams():
    with matplotlib.rc_context({"text.parse_math": True, "axes.formatter.use_mathtext": True}):
        texts = check_text_layout(build_explanation("special_characters").plot("bars"))
    assert {MATH, RICH, "\\$"} <= set(texts)
    assert all(text.isprintable() for text in texts)


def test_large_network_shows_query_neighborhood():
    texts = check_text_layout(build_large_scenario().asking(["effect 250"]).plot())
    assert {"effect 250", "cause", "(57 others)"} <= set(texts)
    assert any("24 of 301 variables" in text for text in texts)


def test_network_plot_without_exact_answer(monkeypatch):
    chain = {"x0": {"dist": "Cauchy(alpha=0, beta=1)"}}
    chain |= {f"x{k}": {"dist": f"Cauchy(alpha=x{k - 1}, beta=1)"} for k in range(1, 7)}
    monkeypatch.setattr("bayesppl.exact.hybrid.planner.search.MAX_CUBATURE_TIME_COST", 0)
    texts = check_text_layout(bp.Scenario.from_dict({"variables": chain, "observe": {"x6": 2}}).plot())
    assert {*chain, "The network, which has no exact answer."} <= set(texts)


def test_no_arrow_runs_through_a_box():
    parents = {name: variable.parents for name, variable in load_edge_case("alarm").variables.items()}
    layout = compute_layered_layout(parents, 2)
    boxes = [LayoutNode(name, layer) for name, layer in layout.layer.items()]
    for one, other in combinations(boxes, 2):
        assert one.layer != other.layer or abs(layout.x[one] - layout.x[other]) > 2 - 1e-9
    for child, parent_names in parents.items():
        for parent in parent_names:
            assert layout.layer[parent] < layout.layer[child]
            for slot in compute_route(layout.layer, parent, child)[1:-1]:
                assert all(abs(layout.x[slot] - layout.x[box]) > 1 for box in boxes if box.layer == slot.layer)


@pytest.mark.parametrize(
    ("scenario", "path"),
    [(build_special_character_scenario, f"{MATH}.p._hidden"), (lambda: bp.example("coin_beta"), "bias.dist.alpha")],
    ids=["states", "numeric"],
)
def test_sweep_plot(scenario, path):
    figure = bp.sweep(scenario(), path, np.linspace(0.1, 0.9, 5)).plot()
    check_text_layout(figure)
    for axes in figure.axes:
        curves = [line for line in axes.lines if len(line.get_xdata()) == 5]
        assert len({str(line._unscaled_dash_pattern) for line in curves}) == len(curves) > 0


@pytest.mark.parametrize(
    ("scenario", "kinds"),
    [
        (build_special_character_scenario, ["comparison", "running"]),
        (lambda: bp.example("coin_beta"), ["comparison", "densities"]),
    ],
    ids=["states", "numeric"],
)
def test_report_plots(scenario, kinds):
    report = bp.compare(scenario(), sample_marginals(scenario()))
    for kind in kinds:
        assert any(f"Verdict: {report.verdict}" in text for text in check_text_layout(report.plot(kind)))


def test_disagreement_is_marked_by_shape_and_in_words():
    report = bp.compare(bp.example("office"), {"person": np.random.default_rng(0).integers(2, size=(2, 4000))})
    figure = report.plot()
    assert "disagrees" in check_text_layout(figure)
    assert "X" in {line.get_marker() for line in figure.axes[1].lines}
    with pytest.raises(bp.BayespplError, match="no numeric variable"):
        report.plot("densities")


def test_unknown_plot_kind_error():
    with pytest.raises(bp.BayespplError, match="did you mean 'tree'.*network"):
        build_explanation("office").plot("three")


def test_jupyter_png_representation():
    from PIL import Image

    assert Image.open(io.BytesIO(build_explanation("office").plot()._repr_png_())).format == "PNG"


def test_branch_probability_near_1():
    texts = check_text_layout(build_explanation("coin").plot("tree"))
    assert "1 - 9.3e-302" in texts and "1" not in texts
