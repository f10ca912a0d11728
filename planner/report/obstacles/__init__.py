"""Where a pass could not go on. This is worked out from the graphs when it is asked for."""

from planner.pipeline import Program
from planner.report.contributions import shards
from planner.report.obstacles.batch import tile_findings
from planner.report.obstacles.obstacle import Obstacle, by_line
from planner.report.obstacles.prefix import stage_findings
from planner.report.obstacles.rows import compact_findings
from planner.report.obstacles.slices import narrow_findings

__all__ = ["Obstacle", "find_obstacles"]


def find_obstacles(program: Program) -> list[Obstacle]:
    results, found = dict(program.history), []
    if "narrow" in results:
        found += by_line("narrow", narrow_findings(results["narrow"]))
    if "tile" in results and (program.target.can_tile or shards(program) > 1):
        step = program.untiled, program.untiled.inputs[len(program.model.paths) :], program.target
        stops_tile = tile_findings(*step)
        found += by_line("tile", stops_tile)
        if "compact" in results:
            found += by_line("compact", compact_findings(*step, stops_tile))
    is_on_mesh = any(value.is_on_mesh for value in program.model.graph.inputs)
    if "stage" not in program.switches.disabled and not is_on_mesh:
        found += by_line("stage", stage_findings(program))
    return found
