"""What `fit` shows as it runs, and the history that it returns."""

import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


class History:
    def __init__(self) -> None:
        self._steps: list[dict[str, Any]] = []

    def record(self, loss: Any, aux: Any) -> None:
        if self._steps:  # One step late, so that it does not wait for the device.
            self._steps[-1] = {name: np.asarray(x)[()] for name, x in self._steps[-1].items()}
        entries = aux.items() if isinstance(aux, Mapping) else ()
        scalars = {
            "aux/loss" if name == "loss" else name: value
            for name, value in entries
            if getattr(value, "shape", None) == () and isinstance(value.dtype, np.dtype)
        }
        self._steps.append({"loss": loss, **scalars})

    def arrays(self) -> dict[str, NDArray[Any]]:
        """A step that lacks a name has NaN for it."""
        names = dict.fromkeys(["loss", *(name for step in self._steps for name in step)])
        return {
            name: np.array([np.asarray(step.get(name, np.nan)) for step in self._steps])
            for name in names
        }


def progress_bar(total: int | None, done: int, is_shown: bool | None, job: str, unit: str) -> Any:
    """Unless told, it shows in a terminal or a notebook, and keeps out of logs."""
    if is_shown is None:
        is_shown = _is_in_notebook() or getattr(sys.stderr, "isatty", bool)()
    with warnings.catch_warnings():
        # Without widgets a notebook gets the text bar, which needs no apology.
        warnings.filterwarnings("ignore", "IProgress not found")
        from tqdm.auto import tqdm
    return tqdm(total=total, initial=done, unit=unit, desc=job, disable=not is_shown)


def _is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")
