"""An op whose work is a Python function, traced wherever the op is run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ir.builder import Builder
from ir.graph import Op, Value


@dataclass(frozen=True)
class Call:
    """Stands where a primitive would. The op's parameters reach `function` as keywords."""

    name: str
    function: Callable[..., Any]
    multiple_results: bool = False

    def get_bind_params(self, params: Mapping[str, Any]) -> Mapping[str, Any]:
        return params

    def bind(self, *operands: Any, **params: Any) -> Any:
        return self.function(*operands, **params)

    def add(
        self, builder: Builder, operands: Sequence[Value], result: Value, **params: Any
    ) -> Value:
        return builder.keep(Op(self, tuple(operands), (result,), params, builder.origin))[0]
