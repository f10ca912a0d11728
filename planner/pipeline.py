"""The order of the passes, from a traced model to the program that XLA compiles."""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import jax

from ir.builder import Builder
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Phase, Value
from ir.printer import format_graph
from ir.verify import MalformedGraphError, verify
from planner.derivatives import Derivatives
from planner.errors import PlanError
from planner.parts import Index
from planner.passes.compact import Compaction, weighs_rows
from planner.passes.differentiate import Joint, differentiate
from planner.passes.fence import fence
from planner.passes.inline import inline_calls
from planner.passes.lower import lower
from planner.passes.lower.matrices import as_matrices
from planner.passes.lower.pins import pin
from planner.passes.lower.threefry import unroll_threefry
from planner.passes.narrow import narrow
from planner.passes.prune import Activity, prune
from planner.passes.recompute import checkpoint_scans, recompute
from planner.passes.reorder import reorder
from planner.passes.share import share
from planner.passes.simplify import simplify, simplify_indexing
from planner.passes.split import split
from planner.passes.tile import BatchLoops
from planner.passes.tile_regions import tile_regions
from planner.passes.unflatten import unflatten
from planner.sharding.explicit import on_automatic_axes, output_types
from planner.sharding.launch import Launch
from planner.sharding.routes import Route, route_on_mesh
from planner.sharding.scan_casts import cast_outside_scans
from planner.switches import Switches
from planner.target import Target
from planner.trace import Model, as_one_op

# Parameters, each with its part, or None for all of it.
Selection = Mapping[Value, Index | None]


@dataclass(frozen=True)
class Program:
    """`graph` gives the model's outputs, a gradient for each of `trained`, then unwanted ones.

    Only an unpruned program has unwanted gradients. They are outputs so that XLA computes them.
    """

    model: Model
    selected: Selection
    trained: Selection
    graph: Graph
    untiled: Graph  # the same work on the whole batch, in which layers are easier to count
    activity: Activity
    joint: Joint
    switches: Switches
    target: Target
    history: tuple[tuple[str, Graph], ...]  # each pass that ran, with its result
    launch: Launch | None  # how `graph` runs on a mesh, where it may be one shard's piece


@contextlib.contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Passes make a great many objects; searching them for cycles takes a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_cycle_collection()
def make_program(model: Model, selected: Selection, switches: Switches, target: Target) -> Program:
    if not model.uses_references:
        try:
            program = _without_explicit_axes(model, selected, switches, target)
            return program or _make_program(model, selected, switches, target)
        except jax.errors.UnexpectedTracerError:
            pass
    return _make_program(as_one_op(model), selected, switches, target)


def with_forward(model: Model, selected: Selection, graph: Graph) -> tuple[Model, Selection]:
    """The same job for another spelling of the forward graph, which may have inputs of its own."""
    twins = dict(zip(model.graph.inputs, graph.inputs, strict=True))
    paths = {twins[value]: path for value, path in model.paths.items()}
    return replace(model, graph=graph, paths=paths), {twins[v]: selected[v] for v in selected}


def _without_explicit_axes(
    model: Model, selected: Selection, switches: Switches, target: Target
) -> Program | None:
    """Plans on automatic axes, where every pass can run, and gives the results their types."""
    if not _may_shard(switches) or not (graph := on_automatic_axes(model.graph, target.placement)):
        return None
    with jax.sharding.use_abstract_mesh(graph.inputs[0].aval.sharding.mesh):
        program = _make_program(*with_forward(model, selected, graph), switches, target)
    if program.launch is None:
        return None
    originals = dict(zip(graph.inputs, model.graph.inputs, strict=True))
    trained = {originals[value]: index for value, index in program.trained.items()}
    launch = replace(program.launch, output_types=output_types(model.graph, trained))
    return replace(program, model=model, selected=selected, trained=trained, launch=launch)


def _may_shard(switches: Switches) -> bool:
    return switches.disabled.isdisjoint({"prune", "shard"})


def _make_program(model: Model, selected: Selection, switches: Switches, target: Target) -> Program:
    passes = _Passes(switches.disabled, _Recorder(model, switches))
    graph = traced = passes.record("trace", remove_dead_code(model.graph))
    # Under explicit sharding an op's parameters name layouts, which a rewrite would not keep.
    is_rewritable = not any(value.is_on_mesh for value in graph.inputs)
    if is_rewritable:
        graph = passes.prepare(graph, model.data, selected, target)
    elif _may_shard(switches) and target.placement and target.placement.is_manual:
        graph = cast_outside_scans(graph)

    derivatives = Derivatives()
    activity = prune(graph, list(selected), derivatives)
    if unreached := [value for value in selected if not activity.needs_cotangent(value)]:
        # A rewrite may find a gradient to be zero, but which ones are None must not depend on that.
        as_written = prune(traced, list(selected), derivatives)
        if any(map(as_written.needs_cotangent, unreached)):
            graph, activity = traced, as_written
    sources, everything = list(selected), None
    if "prune" in switches.disabled:
        sources = [value for value in graph.inputs if value.is_inexact]
        everything = prune(graph, sources, derivatives)
    joint = differentiate(graph, sources, derivatives, activity, everything)
    trained = {v: selected[v] for v in joint.reached if activity.needs_cotangent(v)}
    graph = _with_outputs(joint, trained, keep_unwanted=everything is not None)
    graph = passes.record("differentiate" if everything else "prune", inline_calls(graph))

    route = route_on_mesh(graph, model, trained, target, passes) if _may_shard(switches) else None
    if route is None and is_rewritable:
        untiled = passes.improve(graph, target)
        route = Route(passes.finish(passes.loop(untiled, model.data, target), target), untiled)
    graph, untiled, launch = route or Route(passes.record("fence", fence(graph, target)), graph)
    history = tuple(passes.recorder.history)
    return Program(
        model, selected, trained, graph, untiled, activity, joint, switches, target, history, launch
    )


@dataclass(frozen=True)
class _Passes:
    """The passes of one device, in order. The graph is differentiated after `prepare`."""

    disabled: frozenset[str]
    recorder: "_Recorder"

    def prepare(
        self, graph: Graph, data: Sequence[Value], selected: Selection, target: Target
    ) -> Graph:
        parts = {v: index.box(v.shape) for v, index in selected.items() if index is not None}
        graph = self._run("simplify", lambda graph: unflatten(simplify_indexing(graph)), graph)
        graph = self._run("split", split, graph, parts)
        graph = self._run("reorder", reorder, graph, Phase.FORWARD, target)
        packs_rows = self.disabled.isdisjoint({"tile", "compact"}) and weighs_rows(graph, data)
        graph = self._run("share", share, graph, target, packs_rows)
        return self._run("recompute", checkpoint_scans, graph, target)

    def improve(self, graph: Graph, target: Target) -> Graph:
        graph = self._run("simplify", lambda graph: unflatten(simplify(graph)), graph)
        graph = self._run("narrow", narrow, graph)
        graph = self._run("reorder", reorder, graph, Phase.BACKWARD, target)
        graph = self._run("lower", lower, graph, target)
        return self._run("recompute", recompute, graph, target)

    def loop(self, graph: Graph, data: Sequence[Value], target: Target) -> Graph:
        if "tile" in self.disabled:
            return graph
        batch = BatchLoops(graph, data, target)
        rows = None if "compact" in self.disabled else Compaction(batch, data, target)
        graph, blocks = batch.tile(packs_rows=bool(rows and rows.packs_rows))
        graph = self.record("tile", graph)
        if rows:
            graph = self.record("compact", rows.write(graph, blocks))
        return self._run("tile", tile_regions, graph, target)

    def finish(self, graph: Graph, target: Target) -> Graph:
        graph = self._run("lower", pin, graph, target)
        graph = self.record("fence", fence(graph, target))
        return self._run("lower", lambda g: unroll_threefry(as_matrices(g, target), target), graph)

    def record(self, name: str, graph: Graph) -> Graph:
        return self.recorder(name, graph)

    def without(self, name: str) -> "_Passes":
        return replace(self, disabled=self.disabled | {name})

    def _run(
        self, name: str, transform: Callable[..., Graph], graph: Graph, *options: object
    ) -> Graph:
        return graph if name in self.disabled else self.record(name, transform(graph, *options))


def _with_outputs(joint: Joint, trained: Selection, keep_unwanted: bool) -> Graph:
    """A part's gradient is cut from the whole one here; `narrow` then computes only the part."""
    count = len(joint.graph.outputs) - len(joint.reached)
    builder = Builder()
    outputs = builder.inline(joint.graph, joint.graph.inputs)
    gradients = dict(zip(joint.reached, outputs[count:], strict=True))
    wanted = []
    for value, index in trained.items():
        if index is None:
            wanted.append(gradients.pop(value))
        else:
            maker = builder.producer.get(gradients[value], builder.ops[-1])
            builder.origin = maker.origin._replace(phase=Phase.BACKWARD)
            wanted.append(_cut_part(builder, gradients[value], index))
    unwanted = gradients.values() if keep_unwanted else ()
    return builder.finish(joint.graph.inputs, [*outputs[:count], *wanted, *unwanted])


def _cut_part(builder: Builder, gradient: Value, index: Index) -> Value:
    dropped = [axis for axis, key in enumerate(index) if isinstance(key, int)]
    for axis, key in enumerate(index):
        positions = range(gradient.shape[axis])[key] if isinstance(key, slice) else key
        gradient = builder.take(gradient, axis, [key] if axis in dropped else positions)
    return builder.reshape(gradient, [n for k, n in enumerate(gradient.shape) if k not in dropped])


class _Recorder:
    """Verifies each pass's result, and writes it out under `PLANNER_DUMP`."""

    def __init__(self, model: Model, switches: Switches) -> None:
        self._input_names = model.input_names
        self._folder = switches.dump_folder
        self.history: list[tuple[str, Graph]] = []
        self._plan_number: int | None = None

    def __call__(self, name: str, graph: Graph) -> Graph:
        try:
            verify(graph)
            self._dump(name, graph)
        except MalformedGraphError as error:
            raise PlanError(
                f"The pass {name!r} broke the program: {error}. This is a fault in the planner; "
                "PLANNER_NO_PRUNE=1 plans without the passes."
            ) from error
        except OSError as error:
            raise PlanError(
                f"PLANNER_DUMP must name a folder that can be written: {error}"
            ) from None
        self.history.append((name, graph))
        return graph

    def _dump(self, name: str, graph: Graph) -> None:
        if (folder := self._folder) is None:
            return
        folder.mkdir(parents=True, exist_ok=True)
        if self._plan_number is None:  # Earlier plans' files stay.
            free = (k for k in itertools.count() if not (folder / f"plan{k}-00-trace.txt").exists())
            self._plan_number = next(free)
        path = folder / f"plan{self._plan_number}-{len(self.history):02}-{name}.txt"
        path.write_text(format_graph(graph, self._input_names) + "\n", encoding="utf-8")
