"""Draws a plan's layers. A layer opens to say why it has its role, and a block to show its own."""

import unicodedata
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import networkx as nx

from planner.pictures.arrows import arrow, canvas
from planner.pictures.folding import Box, Twins, fold, shared_folder
from planner.pictures.layout import Edge, Point, lay_out
from planner.pictures.markup import BLUE, GREY, ORANGE, SMALL, Html, paint, tag
from planner.report.layers import Role
from planner.report.summary import Report
from planner.report.table import format_bytes, format_flops, printable

# A sign, a border and a colour, so that each of the three tells the roles apart.
_LOOKS = {
    Role.TRAINABLE: ("\N{BLACK CIRCLE}", "2px solid", ORANGE),
    Role.FROZEN: ("\N{WHITE CIRCLE}", "1px solid", BLUE),
    Role.SKIPPED: ("\N{EN DASH}", "1px dashed", GREY),
}
_KEPT = "\N{BLACK DIAMOND}"
_OPENS = "\N{BLACK RIGHT-POINTING SMALL TRIANGLE}"
_LONGEST_ON_A_LINE = 18
_LINE_HEIGHT = 16
_WIDEST_BOX = 340
_CARD_WIDTH, _CARD_HEIGHT = 320, 180
_MOST_KEPT_SHOWN = 6
_MOST_EDGES_A_BOX = 3


class _Font(NamedTuple):
    style: str
    width: float  # of a character, in pixels


class _Line(NamedTuple):
    text: str
    font: _Font


_NAME = _Font("font-family:monospace;font-size:13px;font-weight:bold", 7.9)
_PATH = _Font("font-family:monospace;font-size:11px", 6.7)
_NOTE = _Font("font-size:11px", 5.8)
_STOP = _Line("backward stops here", _Font("font-size:11px;font-weight:bold", 6.8))


def draw_layers(report: Report) -> Html:
    places = [(name,) for name in report.flow.order]
    return _Drawing(report).level(places, depth=0) if places else tag("div", "The loss has none.")


def legend() -> Html:
    def line(is_gradient: bool) -> Html:
        route = [(2.0, 6.0), (10.0, 6.0), (18.0, 6.0), (26.0, 6.0)]
        return canvas((28, 12), arrow(route, is_gradient), style="vertical-align:middle")

    meanings = {Role.FROZEN: "frozen, passes gradients", Role.SKIPPED: "skipped"}
    entries = [
        tag("span", f"{sign} {meanings.get(role, role)}", style=f"{_frame(role)};padding:1px 6px")
        for role, (sign, _, _) in _LOOKS.items()
    ]
    entries += [
        tag("span", f"{_KEPT} kept for the backward pass"),
        tag("span", line(True), " gradient"),
        tag("span", line(False), " forward only"),
    ]
    spaced = "display:inline-block;margin:4px 12px 4px 0"
    return tag("div", *(tag("span", each, " ", style=spaced) for each in entries), style=SMALL)


def _frame(role: Role) -> str:
    _, border, colour = _LOOKS[role]
    fill = paint(colour, 0 if role is Role.SKIPPED else 0.14)
    return f"border:{border} {paint(colour)};border-radius:5px;background-color:{fill}"


def _size(lines: Sequence[_Line]) -> Point:
    """The browser's fonts are unknown here. It cuts off what turns out too long."""
    widest = max(
        font.width * sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in printable(text))
        for text, font in lines
    )
    return min(10 * (widest // 10) + 30, _WIDEST_BOX), _LINE_HEIGHT * len(lines) + 10


class _Drawing:
    def __init__(self, report: Report) -> None:
        self._report, self._layers, self._flow = report, report.layers, report.flow
        self._view = report.layers.to_networkx()

    def level(self, places: Sequence[Twins], depth: int) -> Html:
        boxes = fold(places, self._kind)
        prefix = shared_folder([twins[0] for twins in places])
        texts = [self._lines(box, box.label.removeprefix(prefix)) for box in boxes]
        sizes = tuple(map(_size, texts))
        edges, is_reduced = self._edges(boxes, {twins[0] for twins in places})
        layout = lay_out(sizes, tuple(edges))
        width, height = layout.size
        arrows = (arrow(layout.routes[edge], carries) for edge, carries in edges.items())
        parts = [
            canvas(layout.size, *arrows, style="position:absolute;left:0;top:0;max-width:none")
        ]
        for box, lines, size, (x, y) in zip(boxes, texts, sizes, layout.corners, strict=True):
            if len(box.places) > 1:
                content = self._inside(box, min(y, max(height - 3 * _CARD_HEIGHT, 0)), depth)
            else:
                top = max(min(y, height - _CARD_HEIGHT), 0)
                content = self._card(box.layers, (x + size[0] + 10, top))
            # One is open at a time. A card and a block do not close each other.
            group = f"planner-{'block' if len(box.places) > 1 else 'layer'}-{depth}"
            parts.append(tag("details", self._face(box, lines, size, (x, y)), content, name=group))
        style = f"position:relative;padding-left:{width:.0f}px;min-height:{height:.0f}px"
        note = "Edges that a longer path implies are left out." * is_reduced
        folder = f"All in {prefix}" if prefix and not depth else ""
        above, below = (tag("div", text, style=SMALL) for text in (folder, note))
        return tag("div", above, tag("div", *parts, style=style), below)

    def _kind(self, name: str) -> Hashable:
        return self._layers[name].role, name in self._flow.stops

    def _role(self, box: Box) -> Role:
        roles = {self._layers[twins[0]].role for twins in box.places}
        return next(role for role in Role if role in roles)

    def _edges(self, boxes: Sequence[Box], shown: set[str]) -> tuple[dict[Edge, bool], bool]:
        """Each edge between two boxes, with whether a gradient goes back along it."""
        box_of = {name: k for k, box in enumerate(boxes) for name in box.layers if name in shown}
        edges: dict[Edge, bool] = {}
        for first, second in self._view.edges(box_of):
            if box_of.get(second, box_of[first]) != box_of[first]:
                edge = box_of[first], box_of[second]
                edges[edge] = edges.get(edge, False) or (first, second) in self._flow.edges
        if len(edges) <= _MOST_EDGES_A_BOX * len(boxes):
            return edges, False
        needed = nx.transitive_reduction(nx.DiGraph(list(edges)))
        return {edge: carries for edge, carries in edges.items() if needed.has_edge(*edge)}, True

    def _lines(self, box: Box, label: str) -> list[_Line]:
        role = self._role(box)
        # A long path takes two lines, which keeps parallel branches narrow.
        parent, slash, own = label.rpartition("/")
        if len(label) <= _LONGEST_ON_A_LINE or len(box.places) > 1 or not own:
            parent, slash, own = "", "", label
        count = f" \N{MULTIPLICATION SIGN}{box.repeats}" * (box.repeats > 1)
        lines = [_Line(parent + slash, _PATH), _Line(f"{_LOOKS[role][0]} {own}{count}", _NAME)]
        kept = sum(self._layers[name].kept_bytes for name in box.layers)
        amount = f"{_KEPT} {format_bytes(kept)}" * bool(kept)
        if len(box.places) > 1:
            counts = Counter(self._layers[twins[0]].role for twins in box.places)
            roles = ", ".join(f"{counts[each]} {each}" for each in Role if each in counts)
            lines += [_Line(f"{_OPENS} {roles}", _NOTE), _Line(amount, _NOTE)]
        else:
            lines.append(_Line(f"{role} {amount}".rstrip(), _NOTE))
        if not self._flow.stops.isdisjoint(box.layers):
            lines.append(_STOP)
        return [line for line in lines if line.text]

    def _face(self, box: Box, lines: Sequence[_Line], size: Point, corner: Point) -> Html:
        role, is_block = self._role(box), len(box.places) > 1
        style = (
            f"position:absolute;left:{corner[0]:.0f}px;top:{corner[1]:.0f}px;width:{size[0]:.0f}px;"
            f"height:{size[1]:.0f}px;box-sizing:border-box;padding:3px 4px;display:block;"
            f"line-height:{_LINE_HEIGHT}px;text-align:center;cursor:pointer;{_frame(role)}"
        )
        if _STOP in lines:
            style += f";border-top:5px solid {paint(_LOOKS[role][2])};padding-top:1px"
        if is_block or box.repeats > 1:
            style += f";box-shadow:3px 3px 0 {paint(_LOOKS[role][2], 0.4)}"
        why = (
            f"{box.label}: {len(box.layers)} layers. Click to open."
            if is_block
            else self._report.why(box.layers[0])
        )
        cut = "display:block;overflow:hidden;text-overflow:ellipsis;white-space:nowrap"
        rows = (tag("span", line.text, " ", style=f"{cut};{line.font.style}") for line in lines)
        return tag("summary", *rows, title=why, class_=f"planner-{role}", style=style)

    def _inside(self, box: Box, top: float, depth: int) -> Html:
        count = len(box.places[0])
        note = f": the first of {count}, with figures summed over all" * (count > 1)
        return tag(
            "div",
            tag("div", f"Inside {box.label}{note}", style=f"{SMALL};margin-bottom:6px"),
            self.level(box.places, depth + 1),
            style=f"margin:{top:.0f}px 0 0 16px;padding-left:16px;"
            f"border-left:1px solid {paint(GREY, 0.5)}",
        )

    def _card(self, names: Sequence[str], corner: Point) -> Html:
        layers = [self._layers[name] for name in names]
        forward = format_flops(sum(layer.forward_flops for layer in layers))
        backward = format_flops(sum(layer.backward_flops for layer in layers))
        scope = f"It and the {len(names) - 1} like it take" if len(names) > 1 else "It takes"
        kept = sorted(layers[0].kept, key=lambda value: -value.nbytes)
        lines = [
            f"{_KEPT} {value.type}, {format_bytes(value.nbytes)}: {value.op} in {value.layer}"
            for value in kept[:_MOST_KEPT_SHOWN]
        ]
        lines += [f"and {len(kept) - len(lines)} smaller"] * (len(kept) > len(lines))
        return tag(
            "div",
            tag("div", self._report.why(names[0])),
            tag("div", f"{scope} {forward} forward, {backward} backward.", style="margin:6px 0"),
            tag("div", "Kept for its backward work:" if kept else "Nothing is kept for it alone."),
            *(tag("div", line, style="font-size:12px") for line in lines),
            class_="planner-why",
            style=f"position:absolute;left:{corner[0]:.0f}px;top:{corner[1]:.0f}px;z-index:2;"
            f"width:{_CARD_WIDTH}px;padding:10px;border-radius:6px;overflow-wrap:anywhere;"
            f"color:#f4f4f5;background-color:#27303c;border:1px solid {paint(GREY)}",
        )
