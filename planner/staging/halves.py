"""A loss as two functions: its frozen prefix, and the rest."""

import functools
import math
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from ir import primitives
from ir.dead_code import remove_dead_code
from ir.graph import Graph, Value
from ir.sources import user_line
from planner.adapters.finding import Adapters, holds_model
from planner.api import LossFunction, Options
from planner.budget import fit_budget
from planner.derivatives import Derivatives
from planner.emit import run_graph, run_op
from planner.errors import PlanError
from planner.files.names import some_names
from planner.layer_graph import LayerGraph
from planner.layer_names import EXPLICIT_SCOPE
from planner.parts import Index
from planner.passes import stage as stage_pass
from planner.passes.differentiate import differentiate
from planner.passes.prune import prune
from planner.pipeline import Program, make_program
from planner.plan import Plan
from planner.report.table import format_bytes
from planner.selection import select
from planner.sharding.hosts import to_host
from planner.sizes import parse_budget
from planner.staging.cheapest import after, cheapest_cut, work
from planner.staging.matching import find_twins
from planner.staging.rows import Rows
from planner.switches import read_switches
from planner.target import target_for
from planner.trace import Model, trace
from planner.trees import call_types, leaf_paths

# The axis table cannot tell a batch of one from an axis that broadcasts.
_FEWEST_EXAMPLES = 2


def stage(
    loss_fn: LossFunction,
    params: Any,
    *args: Any,
    trainable: Any = None,
    has_aux: bool = False,
    state: Any = None,
    key: Any = None,
    memory_budget: int | str | None = None,
) -> "Staged":
    """Splits `loss_fn` where it stops depending on frozen weights and one example alone.

    `args` are one batch, with examples along the first axis of every array. `state` and `key`, if
    given, reach `loss_fn` as keywords, as in a `Trainer`. Only shapes are read.
    """
    if holds_model(params):
        adapter, reading = Adapters().open(params)
        if adapter.state or adapter.is_live or len(jax.tree.leaves(params)) != len(reading.arrays):
            raise PlanError(
                "stage takes a tree of parameters, but this model has state, tied weights or "
                "leaves that are no arrays. Use Trainer.fit, which stages any model."
            )
    keywords = {name: x for name, x in (("state", state), ("key", key)) if x is not None}
    options = Options(trainable, has_aux or state is not None, parse_budget(memory_budget))
    return Staged(loss_fn, params, args, keywords, options)


class Staged:
    """`rest(params, prefix(params, *args), *args)` is `loss_fn(params, *args)`.

    `features` has the shape and dtype of each array that is stored for one example. If there are
    none, `reason` says why, and the two functions still work.
    """

    def __init__(
        self,
        loss_fn: LossFunction,
        params: Any,
        args: tuple[Any, ...],
        keywords: Mapping[str, Any],
        options: Options,
        reads_steady_state: bool = False,
    ) -> None:
        """With `reads_steady_state`, the prefix may read state that the loss leaves alone."""
        if not callable(loss_fn):
            raise PlanError(f"loss_fn is a {type(loss_fn).__name__}. Give a function.")
        trainable = options.trainable
        if isinstance(loss_fn, LayerGraph):
            loss_fn = loss_fn.snapshot()
            trainable = loss_fn.trainable(params) if trainable is None else trainable
        self._loss_fn, self._options = loss_fn, options
        self._reads_steady_state = reads_steady_state
        self._choices, self._switches = select(trainable, params), read_switches(None)
        self.batch_size = max(_example_count(args), _FEWEST_EXAMPLES)
        self._params, self._args = _shapes(params), _shapes(args, self.batch_size)
        self._stored: list[Value] = []
        self.features: tuple[jax.ShapeDtypeStruct, ...] = ()
        self.unstaged_sizes: set[int] = set()  # of batches for which `rest` ran the whole loss
        self.reason = self._find_cut(dict(keywords))
        self.steady: list[Any] = []  # the leaves of the state that the prefix may read
        self.read_state(keywords.get("state"))
        self._target = target_for(jax.tree.leaves((params, args, self.steady)))

    @property
    def bytes_per_example(self) -> int:
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in self.features)

    def read_state(self, state: Any) -> None:
        if self.features:
            self.steady = list(compress(jax.tree.leaves(state), self._is_steady(self._model)))

    def prefix(self, params: Any, *args: Any) -> tuple[NDArray[Any], ...]:
        """The features of any number of examples, which lie along the first axis of each array.

        They hold for as long as these examples and the frozen parameters stay as they are.
        """
        count, leaves = _example_count(args), jax.tree.leaves((params, args))
        if any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in leaves):
            raise PlanError(
                "prefix needs arrays with values, and compiles its own program. Call it outside "
                "any jit, vmap or grad, and pass the features in."
            )
        features = tuple(np.empty((count, *each.shape), each.dtype) for each in self.features)
        args = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asarray(x), args)
        for start in range(0, count if features else 0, self.batch_size):
            # Copies of the last example fill a short batch, so that one program serves.
            rows = np.minimum(np.arange(start, start + self.batch_size), count - 1)
            batch = jax.tree.map(lambda array, rows=rows: array[rows], args)
            (_, results), _ = self._prefix_plan(params, *batch, *self.steady)
            for array, result in zip(features, results, strict=True):
                array[start : start + self.batch_size] = to_host(result)[: count - start]
        return features

    def rest(self, params: Any, features: Sequence[Any], *args: Any, **keywords: Any) -> Any:
        """A loss function like any other, to be planned for the same trainable parameters."""
        count = _example_count(args)
        expected = [((count, *each.shape), each.dtype) for each in self.features]
        if (found := [(x.shape, x.dtype) for x in call_types((), (features,))]) != expected:
            raise PlanError(
                f"features has the shapes and dtypes {found}, but these {count} examples need "
                f"{expected}. Give what prefix returned, cut to the same rows as the batch."
            )
        call = (keywords, *args)
        if (cut := self._cut_for(params, call, count) if features else None) is None:
            return self._loss_fn(params, *args, **keywords)
        model, graph, stored = cut
        axes = (self._rows.axes[value] for value in self._stored)
        given = map(_as_in_graph, features, stored, axes)
        leaves = (*jax.tree.leaves((params, call)), *given)
        return model.output_tree.unflatten(_run_in_layers(after(graph, stored), leaves))

    def __repr__(self) -> str:
        if not self.features:
            return f"Nothing is cached: {self.reason}."
        graph, producer = self._rows.graph, self._rows.linker.producer
        layers = list(dict.fromkeys(producer[value].origin.layer for value in self._stored))
        types = ", ".join(f"{each.dtype}{list(each.shape)}" for each in self.features)
        share = 1 - work(after(graph, self._stored).ops) / work(graph.ops)
        return (
            f"Cached: the frozen prefix up to {some_names(layers)}, {share:.0%} of the forward "
            f"work, as {types}: {format_bytes(self.bytes_per_example)} an example."
        )

    def _find_cut(self, keywords: dict[str, Any]) -> str:
        """Returns why there is none, if so."""
        if "stage" in self._switches.disabled:
            return "PLANNER_NO_PRUNE or PLANNER_DISABLE turns the pass 'stage' off"
        self._model = model = self._trace(self._params, (keywords, *self._args))
        if model.uses_references:
            return "the loss uses a jax.Ref, whose contents can change"
        if any(value.is_on_mesh for value in model.graph.inputs):
            return "the arrays are sharded explicitly"
        self._rows = rows = self._rows_of(model)
        stored = cheapest_cut(rows)
        if not stored:
            return _why_trivial(rows)
        if not _can_differentiate(after(rows.graph, stored), list(self._selected(model))):
            return "the loss cannot be differentiated in pieces"
        self._stored = stored
        self.features = tuple(jax.ShapeDtypeStruct(self._row_shape(v), v.dtype) for v in stored)
        return ""

    def _trace(self, params: Any, call: tuple[Any, ...]) -> Model:
        def loss(params: Any, keywords: dict[str, Any], *args: Any) -> Any:
            return self._loss_fn(params, *args, **keywords)

        return trace(loss, params, call, self._options.has_aux)

    def _selected(self, model: Model) -> dict[Value, Index | None]:
        pairs = zip(model.paths, self._choices, strict=True)
        return {v: part if isinstance(part, Index) else None for v, part in pairs if part}

    def _is_steady(self, model: Model) -> list[bool]:
        """For each leaf of the state. The new state follows the loss among the outputs."""
        _, (keywords, *_) = model.call_tree.unflatten(model.graph.inputs)
        pairs = zip(jax.tree.leaves(keywords.get("state")), model.graph.outputs[1:], strict=False)
        return [self._reads_steady_state and old is new for old, new in pairs]

    def _rows_of(self, model: Model) -> Rows:
        selected = self._selected(model)
        _, (keywords, *args) = model.call_tree.unflatten(model.graph.inputs)
        changing = {value: f"the trainable {model.paths[value]!r}" for value in selected}
        for name, tree in keywords.items():
            cause = "the random key" if name == "key" else f"the {name}"
            changing.update(dict.fromkeys(jax.tree.leaves(tree), cause))
        for value in compress(jax.tree.leaves(keywords.get("state")), self._is_steady(model)):
            del changing[value]
        data = jax.tree.leaves(args)
        return stage_pass.stage(model.graph, selected, changing, data, self._switches)

    def _cut_for(
        self, params: Any, call: tuple[Any, ...], count: int
    ) -> tuple[Model, Graph, list[Value]] | None:
        model = self._model
        if jax.tree.structure((params, call)) != model.call_tree:
            raise PlanError(
                "rest was called with another tree of params, arguments or keywords than was "
                "staged. Call it as rest(params, features, *args), or stage the loss for this call."
            )
        if call_types(params, call) == [value.aval for value in model.graph.inputs]:
            return model, self._rows.graph, self._stored
        model = self._trace(params, call)
        if not model.uses_references:
            graph = self._rows_of(model).graph
            if twins := find_twins(self._rows, self._stored, graph, count):
                return model, graph, twins
        self.unstaged_sizes.add(count)
        return None

    def _row_shape(self, value: Value) -> list[int]:
        shape = list(value.shape)
        block = shape.pop(self._rows.axes[value]) // self.batch_size
        return shape if block == 1 else [block, *shape]

    def _by_example(self, array: Any, value: Value) -> Any:
        array = jnp.moveaxis(array, self._rows.axes[value], 0)
        return array.reshape(self.batch_size, *self._row_shape(value))

    @functools.cached_property
    def _prefix_plan(self) -> Plan:
        """The prefix is the aux output of a constant loss, so it goes through every other pass."""
        graph = self._rows.graph
        params, (keywords, *args) = self._model.call_tree.unflatten(graph.inputs)
        # Dead code stays if it has effects, and those belong to the rest.
        ops = tuple(op for op in graph.ops if not op.has_effects)
        steady = list(
            compress(jax.tree.leaves(keywords.get("state")), self._is_steady(self._model))
        )
        inputs = tuple(jax.tree.leaves((params, args, steady)))
        shapes = (self._params, *self._args, *_shapes([value.aval for value in steady]))
        graph = remove_dead_code(Graph(inputs, ops, tuple(self._stored)))

        def prefix(*call: Any) -> Any:
            results = run_graph(graph, {}, *jax.tree.leaves(call))
            return np.float32(0), list(map(self._by_example, results, self._stored))

        def plan_for(params: Any, args: tuple[Any, ...]) -> Program:
            model = trace(prefix, params, args, has_aux=True)
            return make_program(model, {}, self._switches, self._target)

        def to_plan(program: Program) -> Plan:
            return Plan(program, shapes, plan_for)

        program, budget = plan_for(shapes[0], shapes[1:]), self._options.memory_budget
        return to_plan(program) if budget is None else fit_budget(budget, program, to_plan)


def _example_count(args: tuple[Any, ...]) -> int:
    shapes = [aval.shape for aval in call_types((), args)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        found = [f"args/{p} has shape {s}" for p, s in zip(leaf_paths(args), shapes, strict=True)]
        raise PlanError(
            "To be staged, every array of a batch must have the same number of examples along its "
            f"first axis, and at least one, but {', '.join(found[:8]) or 'there is no array'}. "
            "Give a key as key=, and close over anything else that is not for each example."
        )
    return int(shapes[0][0])


def _shapes(tree: Any, count: int | None = None) -> Any:
    """`tree` without its data and, given `count`, for that many examples."""
    shapes = (
        jax.ShapeDtypeStruct(
            aval.shape if count is None else (count, *aval.shape[1:]),
            aval.dtype,
            weak_type=aval.weak_type,
            sharding=aval.sharding if Value(aval).is_on_mesh else None,
        )
        for aval in call_types(tree, ())
    )
    return jax.tree.structure(tree).unflatten(shapes)


def _as_in_graph(feature: Any, value: Value, axis: int) -> Any:
    others = (size for k, size in enumerate(value.shape) if k != axis)
    return jnp.moveaxis(jnp.reshape(feature, (value.shape[axis], *others)), 0, axis)


def _run_in_layers(graph: Graph, arrays: Sequence[Any]) -> list[Any]:
    """Runs each op in a scope, so that a plan of the rest has the loss's own layer names."""
    env = dict(zip(graph.inputs, arrays, strict=True))
    env.update({constant: constant.data for constant in graph.constants()})
    for op in graph.ops:
        with jax.named_scope(EXPLICIT_SCOPE + op.origin.layer):
            results = run_op(op, {}, [env[value] for value in op.inputs])
        env.update(zip(op.outputs, results, strict=True))
    return [env[value] for value in graph.outputs]


def _can_differentiate(graph: Graph, selected: Sequence[Value]) -> bool:
    """A custom rule that closes over a value of the trace works only in the user's own function."""
    if not any(op.name in primitives.CUSTOM_RULES for op in graph.walk()):
        return True
    derivatives = Derivatives()
    try:
        differentiate(graph, selected, derivatives, prune(graph, selected, derivatives), None)
    except (jax.errors.UnexpectedTracerError, PlanError):
        return False
    return True


def _why_trivial(rows: Rows) -> str:
    if not rows.ends:
        return "the frozen work on each example is too little to be worth storing"
    # Labels and masks meet the model too, but the largest value is the one on its main path.
    op = max(rows.ends, key=lambda op: max(v.size for v in op.inputs if v in rows.axes))
    return (
        f"the frozen prefix ends in {op.origin.layer!r}, at {rows.ends[op]}, and too little work "
        f"comes before its {op.name}, at {user_line(op) or 'an unknown line'}, to be worth storing"
    )
