"""A planned step, as users call and inspect it."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ir.printer import format_graph
from planner.check import check_against_jax
from planner.errors import PlanError
from planner.files.archive import Folder
from planner.files.plan_file import save_plan
from planner.parts import as_part, part_of
from planner.pictures.markup import save_page
from planner.pictures.plan_view import draw_plan
from planner.pipeline import Program
from planner.report.layers import Layers
from planner.report.summary import Report
from planner.report.table import format_text
from planner.runner import Runner
from planner.trees import call_names, call_types

_REPLAN = "Compile a plan for this call, or use planner.value_and_grad, which plans for each."


class Plan:
    """`plan(params, *args)` gives `(loss, grads)`, or `((loss, aux), grads)` with `has_aux`."""

    def __init__(
        self,
        program: Program,
        shapes: tuple[Any, ...],
        replan: Callable[[Any, tuple[Any, ...]], Program],
    ) -> None:
        """`shapes` is `(params, *args)` without data; `replan` plans the job for other types."""
        self.runner = Runner(program)
        # In words: what a trainer that holds this plan has cached, and does about batch norm.
        self.cache = self.statistics = ""
        self._program, self.shapes, self._replan = program, shapes, replan
        self._has_unwanted = "prune" in program.switches.disabled
        self._jitted = jax.jit(self._planned_step)
        self._keywords = {"captured": self.runner.captured} if self.runner.captured else {}
        self._step = functools.partial(self._jitted, **self._keywords)

    def __call__(self, params: Any, *args: Any) -> Any:
        # The signature is checked while `jit` traces, so a repeated call pays nothing for it.
        try:
            results = self._step(params, *args)
        except (TypeError, OverflowError):
            call_types(params, args)
            raise
        return results[0] if self._has_unwanted else results

    def _planned_step(self, params: Any, *args: Any, captured: Sequence[Any] = ()) -> Any:
        runner = self.runner
        avals = self._check_signature(params, args)
        if avals != [value.aval for value in self._program.model.graph.inputs]:
            # A weak type or a sharding differs, and either can change what the loss computes.
            runner = Runner(self._replan(params, args))
            captured = runner.captured
        results = runner.run(captured, params, args)
        return results if self._has_unwanted else results[0]

    def _check_signature(self, params: Any, args: tuple[Any, ...]) -> list[Any]:
        model = self._program.model
        if jax.tree.structure((params, args)) != model.call_tree:
            raise PlanError(f"{self._tree_difference(params, args)} {_REPLAN}")
        avals = call_types(params, args)
        for name, planned, aval in zip(model.input_names, model.graph.inputs, avals, strict=True):
            if (planned.shape, planned.dtype) != (aval.shape, aval.dtype):
                raise PlanError(
                    f"{name} has shape {aval.shape} and dtype {aval.dtype}, but the plan was made "
                    f"for shape {planned.shape} and dtype {planned.dtype}. {_REPLAN}"
                )
        return avals

    def _tree_difference(self, params: Any, args: tuple[Any, ...]) -> str:
        if len(args) != len(self.shapes) - 1:
            count = len(self.shapes) - 1
            return f"The plan takes {count} arguments after params, but the call has {len(args)}."
        model, names = self._program.model, call_names(params, args)
        missing = sorted(set(model.input_names) - set(names))
        extra = sorted(set(names) - set(model.input_names))
        parts = [f"lacks {', '.join(missing[:5])}"] if missing else []
        parts += [f"adds {', '.join(extra[:5])}"] if extra else []
        found = (
            f"is {str(jax.tree.structure((params, args)))[:300]}, not {str(model.call_tree)[:300]}"
        )
        return f"The call's tree differs from the plan's: it {' and '.join(parts) or found}."

    def trainable(self, params: Any) -> Any:
        """`params` in the shape of `grads`, for `optimizer.init` and `optimizer.update`."""
        leaves, structure = jax.tree.flatten(params)
        if structure != self._program.model.call_tree.children()[0]:
            raise PlanError(f"{self._tree_difference(params, self.shapes[1:])} {_REPLAN}")
        trained = self._program.trained
        return structure.unflatten(
            as_part(part_of(leaf, trained[value]), trained[value]) if value in trained else None
            for value, leaf in zip(self._program.model.paths, leaves, strict=True)
        )

    def save(self, folder: Folder, params: Any) -> None:
        """Writes the program and `params` for `planner.load`, which needs no source code."""
        self._check_signature(params, self.shapes[1:])
        save_plan(folder, self, params)

    def check(self, params: Any, *args: Any) -> dict[str, float]:
        """Compares with plain `jax.grad`, and raises naming the worst leaf if they differ.

        Returns the largest error of each gradient, relative to its largest entry.
        """
        return check_against_jax(self._program, self(params, *args), params, args)

    def why(self, name: str) -> str:
        """Why a parameter has a gradient, or a layer backward work, or not."""
        return self.report.why(name)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self._jitted.lower(*self.shapes, **self._keywords).compile()

    @functools.cached_property
    def graph(self) -> Layers:
        return Layers(self._program)

    @functools.cached_property
    def program(self) -> str:
        return format_graph(self._program.graph, self._program.model.input_names)

    @functools.cached_property
    def report(self) -> Report:
        def compile_other(program: Program) -> jax.stages.Compiled:
            return Plan(program, self.shapes, self._replan).compiled

        return Report(self._program, self.graph, lambda: self.compiled, compile_other)

    @property
    def notes(self) -> list[str]:
        return [note for note in (self.statistics, self.cache) if note]

    def __repr__(self) -> str:
        return "\n".join([format_text(self.report), *self.notes])

    def _repr_html_(self) -> str:
        return draw_plan(self.report, *self.notes)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes what a notebook shows of the plan as one file."""
        save_page(path, "A planned step", draw_plan(self.report, *self.notes))
