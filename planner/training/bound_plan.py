"""A trainer's plan, for a trainer of a framework's model."""

from typing import Any

from planner.api import Step
from planner.files.archive import Folder
from planner.plan import Plan


class BoundPlan(Plan):
    """Its own program takes the trainer's weights and state, so a model goes to `twin`.

    That plans the same loss, selection and batch-norm modes.
    """

    def __init__(self, *plain: Any, twin: Step, arg_shapes: tuple[Any, ...]) -> None:
        super().__init__(*plain)
        self._twin, self._arg_shapes = twin, arg_shapes

    def __call__(self, params: Any, *args: Any) -> Any:
        return self._twin(params, *args)

    def trainable(self, params: Any) -> Any:
        return self._for(params).trainable(params)

    def check(self, params: Any, *args: Any) -> dict[str, float]:
        return self._twin.plan(params, *args).check(params, *args)

    def save(self, folder: Folder, params: Any) -> None:
        self._for(params).save(folder, params)

    def _for(self, params: Any) -> Plan:
        return self._twin.plan(params, *self._arg_shapes)
