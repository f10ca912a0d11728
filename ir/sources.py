"""Finds the line of the user's code that made an op."""

import os
import site
import sysconfig
from typing import NamedTuple

import jax

from ir.graph import Op


def _folders(*paths: str) -> tuple[str, ...]:
    return tuple(os.path.join(path, "") for path in paths)


_IR = os.path.dirname(__file__)
_PLANNER = os.path.join(os.path.dirname(_IR), "planner")
_TRACER = os.path.join(_PLANNER, "trace.py")
_MACHINERY = _folders(os.path.dirname(jax.__file__), _IR, _PLANNER)
_INSTALLED = _folders(
    sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
)


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        """Without the folder, since reports are passed on. A notebook's cell has no file at all."""
        name = f"{os.path.basename(self.file)}:" if os.path.exists(self.file) else "line "
        return f"{name}{self.number} ({self.function})"


def user_line(op: Op) -> Line | None:
    """The innermost line outside installed packages, or else the innermost outside JAX."""
    lines = []
    for source in (op.origin.source, *op.origin.calls):
        for frame in source.traceback.frames if source and source.traceback else ():
            if frame.file_name == _TRACER:  # What lies beyond asked for the plan.
                break
            if not frame.file_name.startswith((*_MACHINERY, "<frozen ")):
                lines.append(Line(frame.file_name, frame.line_num, frame.function_name))
    own = (line for line in lines if not line.file.startswith(_INSTALLED))
    return next(own, lines[0] if lines else None)
