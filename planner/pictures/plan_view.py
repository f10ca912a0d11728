"""A plan at a glance: its layers, with what it costs beside them."""

import linecache
from collections.abc import Sequence

from planner.pictures.bars import bar_chart
from planner.pictures.layer_graph import draw_layers, legend
from planner.pictures.markup import (
    BLUE,
    GREY,
    SMALL,
    Html,
    figure,
    heading,
    side_by_side,
    table,
    tag,
)
from planner.report.contributions import Cost
from planner.report.obstacles import Obstacle
from planner.report.summary import Report
from planner.report.table import HEADER, format_bytes, format_flops, layer_rows, notes

_PANEL_WIDTH = 480


def draw_plan(report: Report, *remarks: str) -> Html:
    """`remarks` are sentences to show with the report's own."""
    unpruned, *steps, planned = report.passes
    panel = [heading("A step"), _chart([unpruned, planned])]
    if steps:
        panel += [heading("After each pass that changed it"), _chart([unpruned, *steps])]
    caveat = "Memory is estimated here; report.temp_bytes is XLA's own count."
    if report.device_count > 1:
        caveat += " From the pass shard on, the estimate is for one shard of the batch."
    sentences = filter(None, (*notes(report), *remarks, caveat))
    panel += [tag("div", each, style=f"{SMALL};margin-top:6px") for each in sentences]
    if report.obstacles:
        panel += [heading("Where a pass stopped"), *map(_obstacle, report.obstacles)]
    body, totals = layer_rows(report)
    return figure(
        legend(),
        side_by_side(
            tag("div", heading("Layers"), draw_layers(report)),
            tag("div", *panel, style=f"max-width:{_PANEL_WIDTH}px"),
            gap=36,
        ),
        tag(
            "details",
            tag("summary", "Every layer, as a table", style="cursor:pointer;display:list-item"),
            table(HEADER, body, *totals),
            style="margin-top:12px",
        ),
    )


def _chart(costs: Sequence[Cost]) -> Html:
    colours = [GREY if cost.name == "unpruned" else BLUE for cost in costs]
    pairs = list(zip(costs, colours, strict=True))
    return bar_chart(
        [cost.name for cost in costs],
        ("operations", [[(cost.flops, colour)] for cost, colour in pairs], format_flops),
        ("working memory", [[(cost.peak_bytes, colour)] for cost, colour in pairs], format_bytes),
        width=104,
    )


def _obstacle(obstacle: Obstacle) -> Html:
    line = obstacle.line
    code = linecache.getline(line.file, line.number).strip() if line else ""
    return tag(
        "div",
        str(obstacle),
        tag("div", code, style="font-family:monospace;font-size:12px;margin:2px 0 0 16px"),
        style="margin-bottom:8px;overflow-wrap:anywhere",
    )
