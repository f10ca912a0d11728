"""Plans the backward pass of a partly frozen JAX model ahead of time."""

from planner.api import compile, grad, value_and_grad
from planner.errors import GradientMismatchError, PlanError, PlanWarning
from planner.files.loaded_plan import LoadedPlan, load
from planner.layer_graph import LayerGraph
from planner.parts import Slice
from planner.plan import Plan
from planner.staging.halves import Staged, stage
from planner.training.trainer import NonFiniteError, Trainer
from planner.updates import apply_updates

__all__ = [
    "GradientMismatchError",
    "LayerGraph",
    "LoadedPlan",
    "NonFiniteError",
    "Plan",
    "PlanError",
    "PlanWarning",
    "Slice",
    "Staged",
    "Trainer",
    "apply_updates",
    "compile",
    "grad",
    "load",
    "stage",
    "value_and_grad",
]
