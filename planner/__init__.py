"""Plans the backward pass of a partly frozen JAX model ahead of time."""

from planner.api import compile, grad, value_and_grad
from planner.comparison import Comparison, compare
from planner.errors import GradientMismatchError, PlanError, PlanWarning
from planner.files.loaded_plan import LoadedPlan, load
from planner.layer_graph import LayerGraph
from planner.lora.adapt import add_lora, merge_lora
from planner.lora.peft import export_lora
from planner.lora.weight import LoraWeight
from planner.parts import Slice
from planner.plan import Plan
from planner.report.choices import LoraChoice
from planner.staging.halves import Staged, stage
from planner.training.trainer import NonFiniteError, Trainer
from planner.updates import apply_updates

__all__ = [
    "Comparison",
    "GradientMismatchError",
    "LayerGraph",
    "LoadedPlan",
    "LoraChoice",
    "LoraWeight",
    "NonFiniteError",
    "Plan",
    "PlanError",
    "PlanWarning",
    "Slice",
    "Staged",
    "Trainer",
    "add_lora",
    "apply_updates",
    "compare",
    "compile",
    "export_lora",
    "grad",
    "load",
    "merge_lora",
    "stage",
    "value_and_grad",
]
