"""Draws the edges of a layer graph."""

import math
from collections.abc import Sequence

from planner.pictures.layout import Point
from planner.pictures.markup import GREY, ORANGE, Html, paint, tag

_HEAD_LENGTH = 8


def canvas(size: Point, *arrows: Html, style: str) -> Html:
    width, height = map(math.ceil, size)
    return tag("svg", *arrows, width=width, height=height, aria_hidden="true", style=style)


def arrow(route: Sequence[Point], carries_gradient: bool) -> Html:
    """A gradient's edge is thick, and points back. Any other is thin, and points forward."""
    colour = paint(ORANGE if carries_gradient else GREY)
    path = f"M{_points(route[:1])} C{_points(route[1:])}"
    line = tag(
        "path", d=path, fill="none", stroke=colour, stroke_width=2 if carries_gradient else 1
    )
    (x, y), *others = route if carries_gradient else route[::-1]
    far = next((p for p in others if math.dist(p, (x, y)) > _HEAD_LENGTH), others[-1])
    angle = math.atan2(far[1] - y, far[0] - x)
    corners = [
        (x + _HEAD_LENGTH * math.cos(angle + turn), y + _HEAD_LENGTH * math.sin(angle + turn))
        for turn in (-0.5, 0.5)
    ]
    head = tag("polygon", points=_points([(x, y), *corners]), fill=colour)
    return tag("g", line, head, class_="gradient" if carries_gradient else "forward")


def _points(points: Sequence[Point]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
