"""Writes HTML in which text stays text, and saves it as a page.

Styles are inline and colours translucent. So a picture follows a light or a dark page, changes
nothing else on it, and survives a notebook that removes scripts and style sheets.
"""

import html
import itertools
import os
from collections.abc import Iterable
from pathlib import Path

from planner.errors import PlanError
from planner.report.table import printable

ORANGE, BLUE, GREY = "217,110,20", "50,130,220", "128,128,128"
SMALL = "font-size:12px;opacity:0.8"

_PAGE = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"/>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'"/>
<meta name="viewport" content="width=device-width, initial-scale=1"/>
<meta name="color-scheme" content="light dark"/>
{title}
<style>table {{ border-collapse: collapse }} td, th {{ padding: 2px 10px }}
thead, tfoot {{ background: #8882 }} body {{ margin: 24px }}</style>
</head><body>{body}</body></html>
"""


class Html(str):
    """Markup. Any other string is text, and is escaped."""


def tag(name: str, /, *children: str, **attributes: object) -> Html:
    pairs = (
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(str(value))}"'
        for key, value in attributes.items()
    )
    inner = (child if isinstance(child, Html) else _escaped(child) for child in children)
    return Html(f"<{name}{''.join(pairs)}>{''.join(inner)}</{name}>")


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def paint(colour: str, opacity: float = 1) -> str:
    return f"rgba({colour},{opacity})"


def figure(*children: str) -> Html:
    """The outermost element. Its classes keep a notebook from reading `$x$` as a formula."""
    style = "font-family:system-ui,Arial,sans-serif;font-size:13px;line-height:1.35;text-align:left"
    return tag("div", *children, class_="planner tex2jax_ignore mathjax_ignore", style=style)


def heading(text: str) -> Html:
    return tag("div", text, style="font-weight:600;font-size:14px;margin:14px 0 6px 0")


def side_by_side(*children: str, gap: int) -> Html:
    """They wrap where the page is narrow."""
    cells = (tag("div", child, style=f"margin-right:{gap}px") for child in children)
    return tag("div", *cells, style="display:flex;flex-wrap:wrap;align-items:flex-start")


def table(header: Iterable[str], body: Iterable[Iterable[str]], *totals: Iterable[str]) -> Html:
    def row(cells: Iterable[str], kind: str) -> Html:
        sides = itertools.chain(["text-align:left"], itertools.repeat("text-align:right"))
        return tag("tr", *(tag(kind, cell, style=next(sides)) for cell in cells))

    return tag(
        "table",
        tag("thead", row(header, "th")),
        tag("tbody", *(row(cells, "td") for cells in body)),
        tag("tfoot", *(row(cells, "th") for cells in totals)),
        style="margin:6px 0",
    )


def save_page(path: str | os.PathLike[str], title: str, body: Html) -> None:
    if not isinstance(path, str | os.PathLike):
        raise PlanError(f"save_html takes a file's path, not a {type(path).__name__}.")
    try:
        Path(path).write_text(_PAGE.format(title=tag("title", title), body=body), encoding="utf-8")
    except OSError as error:
        raise PlanError(f"The page cannot be written: {error}. Name a file in a folder.") from None
