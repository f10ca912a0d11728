"""The IR on its own: reading jaxprs, the verifier, the printer, dead code and views."""

import ast
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ir
import planner
from ir.dead_code import remove_dead_code
from ir.graph import Const, Graph, Value
from ir.jaxpr import from_function
from ir.printer import format_graph
from ir.verify import MalformedGraphError, verify
from ir.views import gradient_view, layer_view, reachable
from planner.emit import run_graph
from tests.helpers import assert_trees_close
from tests.models import mlp_plan

X = jnp.arange(3.0)


def graph_of(function, count=1):
    return from_function(function, [X] * count)


def names(graph):
    return [op.name for op in graph.walk()]


def two_sums(a, b):
    return lax.scan(lambda c, x: ((c[0] + x[0], c[1] * x[1]), x[1]), (0.0, 1.0), (a, b))


CONTROL_FLOW = {
    "scan": two_sums,
    "while": lambda a, b: lax.while_loop(lambda x: x[1] < a[2] + 9, lambda x: x + b, a),
    "cond": lambda a, b: lax.cond(a[1] > 0, lambda: a + 1, lambda: b),
    "remat2": jax.checkpoint(lambda a, b: jnp.sin(a) * b),
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_control_flow_is_read_as_regions_and_runs_again(name):
    function = CONTROL_FLOW[name]
    graph = graph_of(function, 2)
    verify(graph)
    assert [op.name for op in graph.ops if op.regions] == [name]
    assert_trees_close(run_graph(graph, {}, X, 2 * X), jax.tree.leaves(function(X, 2 * X)))


def test_calls_are_inlined_but_custom_rules_stay_whole():
    graph = graph_of(jax.jit(lambda x: jax.jit(lax.sin)(jax.nn.relu(x))))
    assert names(graph) == ["custom_jvp_call", "sin"]


def test_equal_constants_share_one_copy_that_the_user_cannot_change():
    table = np.arange(3, dtype=np.float32)
    (first,), (second,) = (graph_of(lambda x: x * table).constants() for _ in range(2))
    table += 1
    (third,) = graph_of(lambda x: x * table).constants()
    assert first.data is second.data
    assert (first.data.tolist(), third.data.tolist()) == ([0, 1, 2], [1, 2, 3])


def with_op(graph, **changes):
    return replace(graph, ops=(replace(graph.ops[0], **changes), *graph.ops[1:]))


def with_body(graph, **changes):
    return with_op(graph, regions=(replace(graph.ops[0].regions[0], **changes),))


BREAKAGES = {
    "reads a value before it is defined": lambda g: replace(g, ops=g.ops[::-1]),
    "defines a value that already exists": lambda g: replace(g, ops=g.ops * 2),
    "the input list defines": lambda g: replace(g, inputs=(*g.inputs, Const(g.inputs[0].aval, X))),
    "the output list reads": lambda g: replace(g, outputs=(Value(g.outputs[0].aval),)),
    "operands that its region does not take": lambda g: with_op(g, inputs=g.ops[0].inputs[1:]),
    "results that its region does not give": lambda g: with_body(g, outputs=()),
    "the output list reads a value before": lambda g: with_body(g, outputs=g.inputs[:1]),
}


@pytest.mark.parametrize("message", BREAKAGES)
def test_the_verifier_names_what_is_broken(message):
    graph = graph_of(lambda a, b: lax.sin(two_sums(a, b)[0][0]), 2)
    verify(graph)
    with pytest.raises(MalformedGraphError, match=message):
        verify(BREAKAGES[message](graph))


def test_the_verifier_sees_a_carry_that_changes_type():
    graph = graph_of(lambda a: lax.scan(lambda c, _: (c + 1, None), a, length=2)[0] + 1)
    body, short = graph.ops[0].regions[0], graph.inputs[0].resized((2,))
    loop = replace(graph.ops[0], inputs=(short,))
    loop = loop.with_regions([Graph((short.resized((2,)),), (), (Const(body.outputs[0].aval, X),))])
    with pytest.raises(MalformedGraphError, match="carry"):
        verify(Graph((short,), (loop,), loop.outputs))


def test_a_pass_that_breaks_the_program_is_named(monkeypatch):
    monkeypatch.setattr("planner.pipeline.narrow", lambda g, *_: replace(g, ops=g.ops[::-1]))
    with pytest.raises(planner.PlanError, match="The pass 'narrow' broke the program"):
        mlp_plan()


def test_the_printer_shows_types_parameters_constants_layers_and_regions():
    def function(x):
        with jax.named_scope("first"):
            x = lax.integer_pow(x, 3) * np.ones(3, np.float32)
        return lax.scan(lambda c, x: (c + 2.5, x), 0.0, x)

    lines = format_graph(graph_of(function), ["x"]).splitlines()
    assert lines[:2] == ["program(%x: float32[3]):", "  # forward: first"]
    assert lines[2].endswith(": float32[3] = integer_pow[y=3](%x)")
    assert any("constant<float32[3]>" in line for line in lines)
    assert any("scan[length=3" in line for line in lines)
    assert any(line.startswith("      ") and line.endswith(", 2.5)") for line in lines)
    assert lines[-1].startswith("  return ")


def test_the_printer_takes_keys_and_tracers():
    key, texts = jax.random.key(0), []

    @jax.jit
    def outer(scale):
        texts.append(format_graph(graph_of(lambda x: x * scale + jax.random.normal(key))))

    outer(2.0)
    assert "constant<key<fry>[]>" in texts[0]
    assert "constant<float32[]>" in texts[0]


def test_dead_code_goes_but_effects_stay():
    def function(x):
        lax.cos(x)
        jax.debug.callback(print, lax.exp(x))
        return lax.sin(x)

    assert names(remove_dead_code(graph_of(function))) == ["exp", "debug_callback", "sin"]


def test_a_loop_loses_the_carries_operands_and_results_that_nothing_needs():
    graph = remove_dead_code(graph_of(lambda a, b: two_sums(a, b)[0][0], 2))
    verify(graph)
    assert "mul" not in names(graph)
    assert graph.inputs[1] not in graph.consumers()
    assert run_graph(graph, {}, X, X) == [3]


def test_a_carry_that_feeds_a_needed_one_stays():
    def function(x):
        return lax.scan(lambda c, _: ((c[1], c[2], c[2] * 2), None), (x, x, x), length=4)[0][0]

    graph = remove_dead_code(graph_of(function))
    assert_trees_close(run_graph(graph, {}, X), [4 * X])


def test_the_gradient_view_finds_a_loops_fixed_point():
    def function(a, b):
        return lax.scan(lambda c, _: ((c[1], c[2], c[2] * 2), None), (b, b, a), length=4)[0]

    graph = graph_of(function, 2)
    from_a, from_b = (reachable(gradient_view(graph), [value]) for value in graph.inputs)
    assert [value in from_a for value in graph.outputs] == [True, True, True]
    assert [value in from_b for value in graph.outputs] == [True, False, False]


def test_the_layer_view_has_an_edge_where_one_layer_reads_another():
    def function(x):
        a = jax.named_scope("a")(lambda: lax.sin(lax.sin(x)))()
        b = jax.named_scope("b")(lax.cos)(x)
        return jax.named_scope("c")(lax.add)(a, b)

    assert sorted(layer_view(graph_of(function)).edges) == [("a", "c"), ("b", "c")]


def importers_of(prefix):
    root, found = Path(ir.__file__).parents[1], set()
    for path in (*root.glob("ir/**/*.py"), *root.glob("planner/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                if any(f"{parent}{alias.name}.".startswith(f"{prefix}.") for alias in node.names):
                    found.add(path.relative_to(root).as_posix())
    return found


def test_the_ir_never_imports_the_planner():
    assert {path.split("/")[0] for path in importers_of("planner")} == {"planner"}


def test_one_module_holds_every_private_import_of_jax():
    assert importers_of("jax._src") == {"ir/compat.py"}
