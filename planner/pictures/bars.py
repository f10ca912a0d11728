"""Bar charts."""

from collections.abc import Callable, Sequence

from planner.pictures.markup import Html, paint, tag

# A bar's parts from left to right, each a length and a colour.
Bar = Sequence[tuple[float, str]]
# A title, a bar for each row, and how to write a bar's total.
Series = tuple[str, Sequence[Bar], Callable[[float], str]]

_FIGURE_WIDTH = 96


def bar_chart(labels: Sequence[str], *series: Series, width: int) -> Html:
    """A row for each label. Each series has its own scale, on which the longest bar is `width`."""
    label_width = min(7 * max(9, *map(len, labels)) + 16, 200)

    def row(label: str, cells: Sequence[Html]) -> Html:
        return tag(
            "div",
            tag("div", label, style=f"width:{label_width}px;overflow-wrap:anywhere"),
            *(tag("div", cell, style=f"width:{width + _FIGURE_WIDTH}px") for cell in cells),
            style="display:flex;align-items:center;margin:3px 0;width:max-content",
        )

    titles = [tag("span", title, style="opacity:0.8") for title, _, _ in series]
    columns = [_bars(bars, write, width) for _, bars, write in series]
    return tag("div", row("", titles), *map(row, labels, zip(*columns, strict=True)))


def swatch(colour: str, width: float = 12) -> Html:
    shape = f"display:inline-block;vertical-align:middle;height:12px;width:{width:.1f}px"
    return tag("span", style=f"{shape};background-color:{paint(colour, 0.85)}")


def _bars(bars: Sequence[Bar], write: Callable[[float], str], width: int) -> list[Html]:
    totals = [sum(length for length, _ in bar) for bar in bars]
    scale = width / max(*totals, 1)
    return [
        tag(
            "span",
            *(swatch(colour, max(scale * length, 1)) for length, colour in bar if length),
            tag("span", f" {write(total)} ", style="font-size:12px"),
            style="white-space:nowrap",
        )
        for bar, total in zip(bars, totals, strict=True)
    ]
