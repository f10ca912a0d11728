"""Every JAX import that is not public, and every difference between JAX versions."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax._src import config, core, named_sharding, source_info_util
from jax._src.state.types import AbstractRef

# On the CPU, `optimization_barrier` is gone before XLA fuses.
DROPS_BARRIERS_EARLY = jax.__version_info__ < (0, 11)

# The settings that a trace depends on (x64, matmul precision, mesh, named axes), hashable.
trace_settings: Callable[[], Any] = config.trace_context


def abstract_value(leaf: Any) -> Any:
    """The type that `jax.jit` gives an array, a number or a `jax.ShapeDtypeStruct`."""
    return core.shaped_abstractify(leaf)


def is_reference(aval: Any) -> bool:
    return isinstance(aval, AbstractRef)


def is_unspecified(sharding: Any) -> bool:
    return isinstance(sharding, named_sharding.UnspecifiedValue)


def varying_axes(aval: Any) -> frozenset[str]:
    """The axes of a `shard_map` along which a value may differ."""
    return frozenset(aval.mat.varying)


def varying_like(aval: Any, other: Any) -> Any:
    """`aval`, varying along the axes that `other` does."""
    sharding = aval.sharding.update(mesh=other.sharding.mesh)
    return aval.update(sharding=sharding, manual_axis_type=other.mat)


def is_unreduced(aval: Any) -> bool:
    """Whether its type is that of a sum still to be made over devices, or of its cotangent."""
    return any(each.unreduced or each.reduced for each in (aval.mat, aval.sharding.spec))


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants. Before JAX 0.11 only a closed jaxpr has any."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    consts, carries, _ = params["ft_in"].unpack()
    return len(consts), len(carries)


def scope_names(source: Any) -> list[str]:
    """The `jax.named_scope`s around an equation, outermost first."""
    stack = source.name_stack.stack
    return [entry.name for entry in stack if isinstance(entry, source_info_util.Scope)]


def is_leaked(data: Any) -> bool:
    """Whether it is a tracer of a trace that has ended."""
    return isinstance(data, core.Tracer) and not data._trace.is_valid()


def trace_ender() -> Callable[[], None]:
    """A function that marks the running trace as ended, which JAX does not always do."""
    return functools.partial(core.Trace.invalidate, core.trace_ctx.trace)


def watch_trace_size(callback: Callable[[int], None]) -> None:
    """Has the running trace report its number of equations each time that it records one."""

    class Watched(list[Any]):
        def append(self, equation: Any) -> None:
            callback(len(self) + 1)
            super().append(equation)

    trace: Any = core.trace_ctx.trace
    trace.frame.tracing_eqns = Watched(trace.frame.tracing_eqns)


def is_jax_softmax(call_jaxpr: Any) -> bool:
    """Whether a custom rule is the one that JAX gives `jax.nn.softmax`, by default from 0.12."""
    name, _, place = open_jaxpr(call_jaxpr)[0].debug_info.func_src_info.partition(" at ")
    return bool(name == "_softmax" and place.startswith(os.path.dirname(core.__file__)))
