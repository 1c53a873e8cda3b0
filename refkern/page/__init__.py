"""A report as one offline HTML page."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Hashable
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from refkern.io.atomic import open_atomic
from refkern.io.paths import parse_path, validate_output_file
from refkern.page.heat_maps import build_heat_maps
from refkern.page.plots import Plot, build_log_plot
from refkern.reporting.charts import Chart
from refkern.reporting.findings import SEVERITIES, Finding
from refkern.reporting.formatting import pluralize
from refkern.reporting.report import Report
from refkern.text import escape_control_characters

MAX_BYTES = 1_900_000
# Characters of a name, and findings of each severity. A page gets the first pair with which it fits.
_DETAIL_LEVELS = [(240, 400), (120, 200), (80, 100), (40, 25), (16, 5)]


def write_page(report: Report, path: str | Path) -> None:
    """Write the report of `run`, `check`, `diff` or `tune` as a page that needs no other file."""
    validate_output_file(parse_path(path, "path"), "HTML")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"clip": _clip, "digest": _compute_digest, "pluralize": pluralize}
    template, rows = environment.from_string(_read_asset("page.html")), _build_rows(report)
    render = partial(
        template.render,
        style=_read_asset("page.css"),
        script=_read_asset("page.js"),
        command=type(report).__name__.removesuffix("Report").lower(),
        headline_text=report.format_headline(),
        severity="warning" if report.is_inconclusive else report.findings[0].severity if report.findings else "note",
        coverage=report.coverage,
        body=[paragraph for paragraph in report.format_body() if paragraph],
        rows=rows,
        columns={key for row in rows for key in row},
        errors=build_log_plot([row.get("error_ratio") for row in rows], bound=1),
        magnitudes=build_log_plot([row.get("magnitude") for row in rows]),
        charts=[(chart, _build_chart_plot(chart)) for chart in report.get_charts() if chart.points],
        heat_maps=cache(lambda index: build_heat_maps(report.findings[index].get_mismatch_mask())),
    )
    for name_length, count in _DETAIL_LEVELS:
        selected = _select_findings(report.findings, count)
        page = render(
            name_length=name_length,
            findings=selected,
            groups=_group_findings(selected),
            omitted_count=len(report.findings) - len(selected),
        ).encode()
        if len(page) <= MAX_BYTES:
            break
    with open_atomic(Path(path)) as file:
        file.write(page)


def _build_rows(report: Report) -> list[dict[str, Any]]:
    """The layers without their missing values, each with the first finding about it."""
    columns_by_node: dict[tuple[int, str, str], dict[str, Any]] = {}
    for index, finding in enumerate(report.findings):
        for node, error_ratio in finding.get_faulty_nodes().items():
            columns = {"finding": index, "kind": finding.kind, "severity": finding.severity}
            if error_ratio is not None:  # A divergent op has no matched tensor.
                columns["error_ratio"] = error_ratio
            columns_by_node.setdefault((node.index, node.op, node.name), columns)
    rows = [{key: value for key, value in layer.items() if value is not None} for layer in report.get_layer_rows()]
    for row in rows:
        row |= columns_by_node.get((row["index"], row["op"], row["name"]), {})
        if row.get("verdict") == "wrong":
            row["severity"] = "error"
        elif row.get("verdict") == "unchecked":  # A ratio of 0 would pass for an exact result.
            row.pop("error_ratio", None)
    return rows


def _build_chart_plot(chart: Chart) -> Plot | None:
    scale = 100 if chart.is_percentage else 1
    return build_log_plot([scale * point.value for point in chart.points], chart.limit and scale * chart.limit)


def _select_findings(findings: list[Finding], count: int) -> dict[int, Finding]:
    groups = ([item for item in enumerate(findings) if item[1].severity == severity] for severity in SEVERITIES)
    return dict(item for group in groups for item in group[:count])


def _group_findings(findings: dict[int, Finding]) -> list[list[int]]:
    """The indices of findings that differ only in which op of one type they are about, most important first."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, finding in findings.items():
        key = (type(finding), finding.severity, finding.attribution, finding.nodes[0].op) if finding.nodes else index
        groups[key].append(index)
    return list(groups.values())


def _clip(text: str, length: int) -> str:
    """Elide the middle, since names tend to differ at their ends."""
    text = escape_control_characters(text if len(text) <= 2 * length else text[:length] + text[-length:])
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-(length // 2) :]}"


def _read_asset(name: str) -> str:
    return (files(__name__) / name).read_text("utf-8")


def _compute_digest(source: str) -> str:
    """How a Content-Security-Policy names the one script or style that may apply."""
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
