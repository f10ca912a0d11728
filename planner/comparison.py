"""Sets choices of what to train side by side, from shapes alone."""

import os
from collections.abc import Mapping
from typing import Any

from planner.api import LossFunction, Options, make_plan
from planner.errors import PlanError
from planner.lora.adapt import add_lora, merge_lora
from planner.pictures.choices_view import draw_choices
from planner.pictures.markup import save_page
from planner.pipeline import Program
from planner.report.choice_costs import ChoiceCost, choice_cost, format_choices
from planner.report.choices import LoraChoice, usual_choices

# It takes long to plan, and changes neither figure much, as padded rows count as live.
_LEFT_OUT = frozenset({"compact"})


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

    def merging(adapted: Any, *args: Any) -> Any:
        return loss_fn(merge_lora(adapted), *args)

    def program_for(choice: Any) -> Program:
        loss, weights = loss_fn, params
        if isinstance(choice, LoraChoice):
            weights = add_lora(params, choice.targets, rank=choice.rank, layout=choice.layout)
            loss, choice = merging, None
        options = Options(trainable=choice, has_aux=has_aux, left_out=_LEFT_OUT)
        return make_plan(loss, weights, args, options, warned).runner.program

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
