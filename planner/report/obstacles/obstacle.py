"""An op that stopped a pass, and the words for it."""

from collections.abc import Iterable
from dataclasses import dataclass

from ir import axes
from ir.graph import Op, Phase
from ir.sources import Line, user_line

# An op, with the end of a sentence that says why the pass cannot go through it.
Finding = tuple[Op, str]


@dataclass(frozen=True)
class Obstacle:
    pass_name: str
    op: str
    line: Line | None
    layers: tuple[str, ...]  # that run this line
    reason: str

    def __str__(self) -> str:
        more = f" and {len(self.layers) - 1} more" * (len(self.layers) > 1)
        return (
            f"{self.pass_name} is stopped by {self.op} at {self.line or 'an unknown line'}, "
            f"in {self.layers[0]!r}{more}: {self.reason}."
        )


def by_line(pass_name: str, findings: Iterable[Finding]) -> list[Obstacle]:
    """One obstacle for each line of the model, named by its first op."""
    groups: dict[Line | str, list[Finding]] = {}
    for op, reason in findings:
        groups.setdefault(user_line(op) or op.name, []).append((op, reason))
    obstacles = []
    for (op, reason), *others in groups.values():
        name = op.name + " (backward)" * (op.origin.phase is Phase.BACKWARD)
        layers = dict.fromkeys(each.origin.layer for each, _ in ((op, reason), *others))
        obstacles.append(Obstacle(pass_name, name, user_line(op), tuple(layers), reason))
    return obstacles


def why_whole(op: Op, otherwise: str) -> str:
    """Why an op cannot be cut along an axis; `otherwise` if its own arithmetic is the cause."""
    if op.has_effects or "callback" in op.name:
        return "it calls the host, which must happen once"
    if op.regions:
        return f"a {op.name} runs whole"
    if not axes.has_entry(op):
        return "it has no entry in the axis table, so it runs whole"
    return otherwise
