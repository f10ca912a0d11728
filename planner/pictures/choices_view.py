"""The cost of each choice of trainable set, as a table and a plot."""

from collections.abc import Mapping

from planner.pictures.bars import bar_chart, swatch
from planner.pictures.markup import BLUE, GREY, ORANGE, SMALL, Html, figure, table, tag
from planner.report.choice_costs import HEADER, ChoiceCost, choice_rows
from planner.report.table import format_bytes, format_flops

_PARTS = {"weights": GREY, "gradients and Adam's state": ORANGE, "working memory, estimated": BLUE}


def draw_choices(costs: Mapping[str, ChoiceCost]) -> Html:
    operations = [[(cost.flops, BLUE)] for cost in costs.values()]
    memory = [
        list(zip((c.weight_bytes, c.state_bytes, c.peak_bytes), _PARTS.values(), strict=True))
        for c in costs.values()
    ]
    key = (tag("span", " ", swatch(colour), f" {part} ") for part, colour in _PARTS.items())
    return figure(
        table(HEADER, choice_rows(costs)),
        tag(
            "div",
            bar_chart(
                list(costs),
                ("operations a step", operations, format_flops),
                ("memory", memory, format_bytes),
                width=220,
            ),
            style="margin:16px 0 8px 0",
        ),
        tag("div", "Memory, from the left:", *key, style=SMALL),
    )
