"""A plan that takes models, and advances their state in place as their frameworks do."""

from collections.abc import Callable
from typing import Any

from planner.adapters.base import Adapter
from planner.adapters.calls import Call
from planner.adapters.finding import Adapters
from planner.check import check_against_jax
from planner.errors import PlanError
from planner.files.archive import Folder
from planner.files.plan_file import save_plan
from planner.plan import Plan


class ModelPlan(Plan):
    """Its program is that of `plain_loss`, for one form of each model."""

    def __init__(
        self,
        *plain: Any,
        known: Adapters,
        adapters: tuple[Adapter | None, ...],
        has_aux: bool,
        plan_again: Callable[[Call], "ModelPlan"],
    ) -> None:
        super().__init__(*plain)
        self._known, self._has_aux, self._plan_again = known, has_aux, plan_again
        self._adapters = adapters
        self._others: dict[Any, ModelPlan] = {}

    def __call__(self, params: Any, *args: Any) -> Any:
        call = Call.of(self._known, params, args)
        return self._for(call).run(call)

    def run(self, call: Call) -> Any:
        (loss, (aux, changes)), grads = super().__call__(*call.trees)
        call.write(changes)
        return (loss, aux) if self._has_aux else loss, call.adapter.from_plain(grads)

    def trainable(self, params: Any) -> Any:
        call = self._with_planned_args(params)
        return call.adapter.from_plain(Plan.trainable(self._for(call), call.trees[0]))

    def check(self, params: Any, *args: Any) -> dict[str, float]:
        call = Call.of(self._known, params, args)
        plan, (tree, *others) = self._for(call), call.trees
        return check_against_jax(plan._program, Plan.__call__(plan, *call.trees), tree, (*others,))

    def save(self, folder: Folder, params: Any) -> None:
        call = self._with_planned_args(params)
        plan = self._for(call)
        plan._check_signature(call.trees[0], plan.shapes[1:])
        outputs = plan._program.model.output_tree
        loss, (aux, changes) = outputs.unflatten(range(outputs.num_leaves))
        for i in filter(None, (i for i, _ in changes)):
            raise PlanError(
                f"This plan cannot be saved: it advances the state of args/{i - 1}, an object that "
                "a file does not carry. Make that a part of the model, or pass a key."
            )
        writes = {k: output for (_, k), output in changes.items()}
        save_plan(folder, plan, call.trees[0], (loss, aux) if self._has_aux else loss, writes)

    def _with_planned_args(self, params: Any) -> Call:
        call = Call.of(self._known, params, ())
        return Call((call.adapter, *self._adapters[1:]), (), (*call.trees, *self.shapes[1:]))

    def _for(self, call: Call) -> "ModelPlan":
        """The plan for this call. A change of mode or of flags needs one of its own."""
        if call.adapters == self._adapters:
            return self
        if call.adapters not in self._others:
            self._check_signature(call.trees[0], call.trees[1:])
            plan = self._plan_again(call)
            if plan.runner.captures_tracers:
                return plan
            self._others[call.adapters] = plan
        return self._others[call.adapters]
