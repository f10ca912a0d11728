"""Plans for a machine of the test's choosing, and looks at the values that a plan makes."""

from unittest import mock

from planner.target import Target
from tests.helpers import ops


def machine(**fields):
    """A context in which plans are made for a `Target` with these fields, by its own score."""
    return mock.patch("planner.api.target_for", lambda *_: Target(**fields))


def values_made(plan, phase=None, name=None):
    return [value for op in ops(plan, name, phase=phase) for value in op.outputs]


def shapes_made(plan, phase=None, name=None):
    return {value.shape for value in values_made(plan, phase, name)}
