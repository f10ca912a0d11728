"""Markdown tables that also read well in a terminal."""

from collections.abc import Sequence


def table(header: Sequence[str], lines: Sequence[Sequence[str]], *, text_columns: int = 1) -> str:
    """The first `text_columns` are aligned left, and the rest, which hold figures, right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *lines, strict=True)]

    def render(cells: Sequence[str]) -> str:
        padded = (
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        return f"| {' | '.join(padded)} |"

    rule = [
        "-" * width if index < text_columns else "-" * (width - 1) + ":"
        for index, width in enumerate(widths)
    ]
    return "\n".join(map(render, [header, rule, *lines]))


def figure(value: float | None, unit: float = 1.0) -> str:
    """Three significant digits at least, and no exponent; a dash for what was not measured."""
    if value is None:
        return "-"
    value /= unit
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.{2 if value >= 1 else 3}f}"


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"
