"""What the page holds, as far as that shows without a browser."""

import math
import re

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import refkern
from refkern.cli import commands
from refkern.page import write_page
from refkern.page.heat_maps import build_heat_maps
from refkern.page.plots import build_log_plot
from tests.page.reports import SampleReport, make_finding, make_report_of_wrong_ops, make_row
from tests.support import FAILURES
from tests.support.faults import capture_with_fault, scale_one_channel


@pytest.fixture
def render_page(tmp_path):
    def render_page(report):
        write_page(report, tmp_path / "report.html")
        return (tmp_path / "report.html").read_text("utf-8")

    return render_page


def test_run_writes_the_verdict_first_and_no_plot_without_data(tmp_path):
    case, target = FAILURES / "where_as_mul", tmp_path / "report.html"
    result = CliRunner().invoke(commands, ["run", f"{case}/bad.onnx", f"{case}/input.npz", "--html", str(target)])
    page = target.read_text("utf-8")
    assert result.exit_code == 1
    assert f'<body>\n<h1 class="error">{result.stdout.splitlines()[0]}</h1>' in page
    assert "<img" in page and 'id="magnitudes"' in page and 'id="errors"' not in page


def test_check_shows_the_bad_channel_and_both_plots(render_page):
    model = refkern.load(FAILURES / "bn_training_mode" / "healthy.tflite")
    inputs = dict(np.load(FAILURES / "bn_training_mode" / "input.npz"))
    page = render_page(
        refkern.check(model, inputs, against=capture_with_fault(model, inputs, scale_one_channel, node_index=3))
    )
    assert "Along axis 3, only at" in page
    assert page.count('data-row="3" class="error"') == page.count('class="error"><title>') == 2


def test_diff_plots_faulty_op_above_the_bound(render_page):
    case = FAILURES / "bn_training_mode"
    page = render_page(refkern.diff(case / "healthy.tflite", case / "bad_old_converter.tflite", [f"{case}/input.npz"]))
    errors = page.partition('id="errors"')[2].partition("</svg>")[0]
    faulty, bound = (re.search(p, errors)[1] for p in (r'cy="([\d.]+)"[^>]*"error"', r'"bound".* y1="([\d.]+)"'))
    assert float(faulty) < float(bound) and "<img" in page
    assert "Attribution: converter" in page and "Verified 1 of 1 output<" in page


@pytest.mark.parametrize(
    "name", ["layer", "&" * 5000, "\U000e0001\ud800層" * 1000], ids=["short", "escaped", "unprintable"]
)
def test_2000_wrong_ops_fit_in_2_mb(render_page, name):
    page = render_page(make_report_of_wrong_ops(name, op=name))
    assert len(page.encode()) < 2_000_000
    assert page.count('<tr class="error">') == 2000
    assert f"leaves out {2000 - page.count('<details id'):,} more findings" in page
    assert "The input was generated." in page


def test_an_unchecked_op_is_not_plotted_as_exact(render_page):
    assert "<svg" not in render_page(
        SampleReport([], [make_row(0, verdict="unchecked", error_ratio=0.0, magnitude=None)])
    )


@pytest.mark.parametrize(
    ("shape", "image_count"), [((), 1), ((1, 1), 1), ((5,), 1), ((1, 70, 1), 1), ((2,) * 6, 5), ((0, 3), 0)]
)
def test_a_mask_of_any_rank_is_drawn(render_page, shape, image_count):
    assert (
        render_page(SampleReport([make_finding(make_row(0), mask=np.ones(shape, bool)[()])], [])).count("<img")
        == image_count
    )


def test_a_border_shows_in_the_image_plane():
    plane = np.pad(np.zeros((5, 7), bool), 1, constant_values=True)
    maps = build_heat_maps(np.broadcast_to(plane, (1, 3, 7, 9)))
    assert [(view.row_axis, view.column_axis) for view in maps.views] == [(1, 2), (2, 3)]
    np.testing.assert_array_equal(maps.views[1].fractions, plane)


def test_the_last_lanes_and_a_lone_element_survive_the_reduction():
    mask = np.zeros((1, 100, 100, 1003), bool)
    mask[..., 1000:] = mask[0, 0, 0, 5] = True
    maps = build_heat_maps(mask)
    fractions = maps.views[1].fractions
    assert (
        fractions.shape == (64, 64) and fractions[:, -1].all() and np.argwhere(fractions[:, :-1]).tolist() == [[0, 0]]
    )
    assert maps.wrong_indices == {3: "5, 1000–1002"}


def test_the_scale_is_logarithmic_with_lines_for_what_has_no_logarithm():
    plot = build_log_plot([0.01, 1, 100, 0, math.nan, math.inf, None], bound=1)
    line = {label: y for y, label in plot.ticks}
    assert [y for _, y in plot.points.values()] == [line[k] for k in ("0.01", "1", "100", "0", "NaN, inf", "NaN, inf")]
    assert line["0.01"] - line["1"] == line["1"] - line["100"] > 0
    assert plot.bound == line["1"]


@pytest.mark.parametrize("values", [[0], [math.nan], [1, 1], [5e-324, 1.7e308]])
def test_any_range_stays_inside_the_plot(values):
    plot = build_log_plot(values)
    heights = [y for y, _ in plot.ticks]
    assert all(0 < x < 100 and min(heights) <= y <= max(heights) for x, y in plot.points.values())
    assert len(plot.points) == len(values) and len(heights) < 10


def test_diff_marks_every_layer_of_a_recurring_fault(render_page):
    def build_model(alpha):
        layers = " ".join(f"a{i} = Sin(t{i}) t{i + 1} = LeakyRelu<alpha={alpha}>(a{i})" for i in range(3))
        header = '<ir_version: 10, opset_import: ["": 21]> g (float[4, 16] t0) => (float[4, 16] t3)'
        return onnx.parser.parse_model(f"{header} {{{layers}}}")

    plot = (
        render_page(refkern.diff(build_model(0.2), build_model(0.3))).partition('id="errors"')[2].partition("</svg>")[0]
    )
    assert re.findall(r'class="error"><title>op (\d)', plot) == ["1", "3", "5"]
