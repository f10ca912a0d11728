"""A report as a table, in text and in HTML."""

import html

from planner.report.layers import Layers, Role
from planner.report.summary import Report

_Row = tuple[str, ...]
_HEADER = ("layer", "role", "forward", "backward", "kept")
_TEXT_COLUMNS = 2


def format_bytes(count: float) -> str:
    return _with_unit(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def format_flops(count: float) -> str:
    return _with_unit(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"))


def _with_unit(count: float, step: int, units: tuple[str, ...]) -> str:
    power = max((k for k in range(len(units)) if count >= step**k), default=0)
    return f"{count / step**power:.{1 if power else 0}f} {units[power]}"


def _figures(forward: int, backward: int, kept: int) -> _Row:
    return format_flops(forward), format_flops(backward), format_bytes(kept)


def _total(title: str, layers: Layers) -> _Row:
    forward = sum(layer.forward_flops for layer in layers.values())
    backward = sum(layer.backward_flops for layer in layers.values())
    kept = sum(layer.kept_bytes for layer in layers.values())
    return title, "", *_figures(forward, backward, kept)


def _rows(report: Report) -> tuple[list[_Row], list[_Row]]:
    body: list[_Row] = []
    for layer in report.layers.values():
        figures = _figures(layer.forward_flops, layer.backward_flops, layer.kept_bytes)
        shown = (figures[0], "-", "-") if layer.role is Role.SKIPPED else figures
        body.append((layer.name, layer.role, *shown))
    return body, [_total("total", report.layers), _total("unpruned", report.unpruned_layers)]


def _notes(report: Report) -> list[str]:
    notes = [f"{len(report.skipped)} of {len(report.layers)} layers have no backward work."]
    if not report.is_pruned:
        notes.append("Pruning is off: frozen weights' gradients are computed, then dropped.")
    if report.tile_counts:
        counts = ", ".join(map(str, report.tile_counts[:8])) + ", ..." * (
            len(report.tile_counts) > 8
        )
        notes.append(f"Runs in tiles ({counts}): only one tile's share of what is kept is alive.")
    return notes


def format_text(report: Report) -> str:
    body, totals = _rows(report)
    widths = [max(map(len, column)) for column in zip(_HEADER, *body, *totals, strict=True)]

    def line(row: _Row) -> str:
        cells = enumerate(zip(row, widths, strict=True))
        return "  ".join(c.ljust(w) if k < _TEXT_COLUMNS else c.rjust(w) for k, (c, w) in cells)

    rule = line(tuple("-" * width for width in widths))
    lines = [line(_HEADER), rule, *map(line, body), rule, *map(line, totals), *_notes(report)]
    return "\n".join(lines)


def format_html(report: Report) -> str:
    def section(rows: list[_Row], tag: str) -> str:
        def cell(k: int, text: str) -> str:
            side = "left" if k < _TEXT_COLUMNS else "right"
            return f'<{tag} style="text-align:{side}">{html.escape(text)}</{tag}>'

        return "".join(f"<tr>{''.join(map(cell, range(len(r)), r))}</tr>" for r in rows)

    body, totals = _rows(report)
    return (
        f"<table><thead>{section([_HEADER], 'th')}</thead><tbody>{section(body, 'td')}</tbody>"
        f"<tfoot>{section(totals, 'th')}</tfoot></table>"
        f"<p>{html.escape(' '.join(_notes(report)))}</p>"
    )
