"""Values, ops and graphs. All are immutable, and compare by identity."""

import enum
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


@functools.lru_cache(maxsize=4096)
def _with_shape(aval: Any, shape: Shape) -> Any:
    return aval.update(shape=shape)


class Value:
    """An array in a graph. `aval` is JAX's type, with weak type, sharding and varying axes."""

    __slots__ = ("aval", "dtype", "nbytes", "shape", "size")

    def __init__(self, aval: Any) -> None:
        self.aval = aval
        # Tokens have neither shape nor dtype.
        self.shape: Shape = getattr(aval, "shape", ())
        self.dtype: Any = getattr(aval, "dtype", np.dtype(bool))
        self.size: int = math.prod(self.shape)
        self.nbytes: int = self.size * self.dtype.itemsize

    @property
    def is_inexact(self) -> bool:
        return _is_inexact(self.dtype)

    @property
    def is_low_precision(self) -> bool:
        return self.dtype.itemsize < 4 and self.is_inexact

    @property
    def is_on_mesh(self) -> bool:
        """Whether its type names mesh axes, as under explicit sharding or in `shard_map`."""
        mesh = self.aval.sharding.mesh
        return bool(mesh.explicit_axes or mesh.manual_axes)

    def resized(self, shape: Sequence[int]) -> "Value":
        """A new value of the same type and rank."""
        shape = tuple(shape)
        return Value(self.aval if shape == self.shape else _with_shape(self.aval, shape))


class Const(Value):
    """A value known at planning. Any op in any region may read one."""

    __slots__ = ("data",)

    def __init__(self, aval: Any, data: Any) -> None:
        super().__init__(aval)
        self.data = data


class Phase(enum.StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    RECOMPUTE = "recompute"  # forward work done again, so that its result need not be kept


class Origin(NamedTuple):
    """Where an op came from. Every op that a pass makes takes it from the op it replaces."""

    layer: str = ""
    phase: Phase = Phase.FORWARD
    source: Any = None  # JAX's SourceInfo
    context: Any = None  # JAX's settings for the equation
    calls: tuple[Any, ...] = ()  # the SourceInfo of each call or loop around it, innermost first


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """One JAX primitive.

    `scan`, `while`, `cond` and `remat2` own regions. A region's inputs stand for the op's last
    operands, one for one, and its outputs for the op's results. A `while` has its test as a
    second region. In a loop, `params["consts"]` operands come first and `params["carries"]` next.
    """

    primitive: Any
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    params: Mapping[str, Any] = field(default_factory=dict)
    origin: Origin = Origin()  # noqa: RUF009 (immutable)
    regions: tuple["Graph", ...] = ()
    has_effects: bool = False
    name: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.primitive.name)

    @property
    def carried(self) -> list[tuple[int, int]]:
        """The (operand, result) positions of a loop's carries."""
        if not self.regions or "carries" not in self.params:
            return []
        return [(self.params["consts"] + k, k) for k in range(self.params["carries"])]

    def rewired(self, inputs: Iterable[Value], outputs: Iterable[Value], origin: Origin) -> "Op":
        return Op(
            self.primitive,
            tuple(inputs),
            tuple(outputs),
            self.params,
            origin,
            self.regions,
            self.has_effects,
        )

    def with_regions(self, regions: Iterable["Graph"]) -> "Op":
        regions = tuple(regions)
        return self if regions == self.regions else replace(self, regions=regions)


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Graph:
    """Ops in the order that they run. A graph reads only its inputs and constants."""

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]

    def walk(self) -> Iterator[Op]:
        """Every op, those in regions too."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def producers(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    def consumers(self) -> dict[Value, list[Op]]:
        readers: dict[Value, list[Op]] = {}
        for op in self.ops:
            for value in dict.fromkeys(op.inputs):
                readers.setdefault(value, []).append(op)
        return readers

    def constants(self) -> list[Const]:
        read = [*self.outputs]
        for op in self.walk():
            read += op.inputs
            for region in op.regions:
                read += region.outputs
        return [value for value in dict.fromkeys(read) if isinstance(value, Const)]
