"""Sets choices of what to train side by side, from shapes alone."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax

from planner.api import LossFunction, Options, make_plan, plan_call
from planner.errors import PlanError
from planner.lora.adapt import add_lora, merge_lora
from planner.pictures.choices_view import draw_choices
from planner.pictures.markup import save_page
from planner.pipeline import Program
from planner.plan import Plan
from planner.report.choice_costs import ChoiceCost, choice_cost, format_choices
from planner.report.choices import LoraChoice, usual_choices
from planner.switches import PASS_NAMES

# It takes long to plan, and changes neither figure much, as padded rows count as live.
_LEFT_OUT = frozenset({"compact"})
_ALL_BUT_PRUNE = frozenset(PASS_NAMES) - {"prune"}


class Comparison(dict[str, ChoiceCost]):
    """Each choice's cost by name. It prints as a table, and a notebook adds a plot."""

    def __repr__(self) -> str:
        return format_choices(self)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        return draw_choices(self)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the table and the plot as one file."""
        save_page(path, "What each choice costs", draw_choices(self))


def compare(
    loss_fn: LossFunction,
    params: Any,
    *args: Any,
    choices: Mapping[str, Any] | None = None,
    has_aux: bool = False,
) -> Comparison:
    """What a step costs for each of `choices`: a name with a `trainable=` or a `LoraChoice`.

    Without `choices` it tries the usual ones. Only shapes are read, and nothing is compiled.
    """
    if choices is not None and not (isinstance(choices, Mapping) and choices):
        raise PlanError(
            f"choices is {choices!r}. Give a dict of names and selections, such as "
            "{'top': ['blocks/5', 'head'], 'LoRA': planner.LoraChoice('*/query')}."
        )
    warned: set[str] = set()

    def program_for(choice: Any) -> Program:
        options = Options(trainable=choice, has_aux=has_aux, left_out=_LEFT_OUT)
        if not isinstance(choice, LoraChoice):
            return plan_call(loss_fn, params, args, options, warned).runner.program
        traced = replace(options, trainable=choice.targets, left_out=_ALL_BUT_PRUNE)
        return _with_adapters(plan_call(loss_fn, params, args, traced, warned), choice, warned)

    last = {}
    if choices is None:
        program = program_for(None)
        choices, last = usual_choices(program), {"everything": choice_cost(program, None)}
    costs = Comparison()
    for name, choice in choices.items():
        try:
            costs[str(name)] = choice_cost(program_for(choice), choice)
        except PlanError as error:
            raise PlanError(f"For the choice {name!r}: {error}") from None
    costs.update(last)
    return costs


def _with_adapters(plan: Plan, choice: LoraChoice, warned: set[str]) -> Program:
    """Adapts what `plan` trains. As a flat dict of shapes, any framework's model can take that."""
    model, trained = plan.runner.program.model, plan.runner.program.trained
    paths, leaves = list(model.paths.values()), jax.tree.leaves(plan.shapes)
    if any(part is not None for part in trained.values()):
        raise PlanError("A LoraChoice's targets give a part of a weight. Name whole weights.")
    targets = [model.paths[value] for value in trained]
    weights = dict(zip(paths, leaves, strict=False))
    adapted = add_lora(weights, targets, rank=choice.rank, layout=choice.layout)

    def loss(adapted: Any, *data: Any) -> Any:
        value, *aux = model.function(*map(merge_lora(adapted).get, paths), *data)
        return value, aux

    options = Options(has_aux=True, left_out=_LEFT_OUT)
    return make_plan(loss, adapted, tuple(leaves[len(paths) :]), options, warned).runner.program
