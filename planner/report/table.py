"""A report as a table of text."""

import itertools
from collections.abc import Sequence

from planner.report.layers import Layers, Role
from planner.report.summary import Report

Row = tuple[str, ...]
HEADER = ("layer", "role", "forward", "backward", "kept")
_MOST_OBSTACLES_SHOWN = 8


def format_bytes(count: float) -> str:
    return _with_unit(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def format_flops(count: float) -> str:
    return _with_unit(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"))


def _with_unit(count: float, step: int, units: tuple[str, ...]) -> str:
    power = max((k for k in range(len(units)) if count >= step**k), default=0)
    return f"{count / step**power:.{1 if power else 0}f} {units[power]}"


def _figures(forward: int, backward: int, kept: int) -> Row:
    return format_flops(forward), format_flops(backward), format_bytes(kept)


def _total(title: str, layers: Layers) -> Row:
    forward = sum(layer.forward_flops for layer in layers.values())
    backward = sum(layer.backward_flops for layer in layers.values())
    kept = sum(layer.kept_bytes for layer in layers.values())
    return title, "", *_figures(forward, backward, kept)


def layer_rows(report: Report) -> tuple[list[Row], list[Row]]:
    body: list[Row] = []
    for layer in map(report.layers.__getitem__, report.flow.order):
        figures = _figures(layer.forward_flops, layer.backward_flops, layer.kept_bytes)
        shown = (figures[0], "-", "-") if layer.role is Role.SKIPPED else figures
        body.append((layer.name, layer.role, *shown))
    return body, [_total("total", report.layers), _total("unpruned", report.unpruned_layers)]


def notes(report: Report) -> list[str]:
    notes = [f"{len(report.skipped)} of {len(report.layers)} layers have no backward work."]
    if not report.is_pruned:
        notes.append("Pruning is off: frozen weights' gradients are computed, then dropped.")
    if report.tile_counts:
        counts = ", ".join(map(str, report.tile_counts[:8])) + ", ..." * (
            len(report.tile_counts) > 8
        )
        notes.append(f"Runs in tiles ({counts}): only one tile's share of what is kept is alive.")
    if report.skips_rows:
        notes.append("Skips padding or ignored labels at run time; the figures count them as live.")
    if report.device_count > 1:
        sent, unpruned = map(format_bytes, (report.bytes_sent, report.unpruned_bytes_sent))
        notes.append(
            f"On {report.device_count} devices, each sends {sent} a step; unpruned, {unpruned}."
        )
    return notes


def printable(text: str) -> str:
    """With control characters spelled out, since they could reorder or hide the text around."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )


def aligned(*sections: Sequence[Row], text_columns: int) -> list[str]:
    """The lines of a table, with a rule between sections. Figures stand to the right."""
    cleaned = [[tuple(map(printable, row)) for row in section] for section in sections]
    widths = [max(map(len, column)) for column in zip(*itertools.chain(*cleaned), strict=True)]

    def line(row: Row) -> str:
        cells = enumerate(zip(row, widths, strict=True))
        return "  ".join(c.ljust(w) if k < text_columns else c.rjust(w) for k, (c, w) in cells)

    rule = tuple("-" * width for width in widths)
    return [line(row) for section in cleaned for row in (rule, *section)][1:]


def format_text(report: Report) -> str:
    lines = [*aligned([HEADER], *layer_rows(report), text_columns=2), *notes(report)]
    lines += map(str, report.obstacles[:_MOST_OBSTACLES_SHOWN])
    if (more := len(report.obstacles) - _MOST_OBSTACLES_SHOWN) > 0:
        lines.append(f"report.obstacles has {more} more.")
    return "\n".join(lines)
