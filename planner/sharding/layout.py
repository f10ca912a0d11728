"""Reads a placement as parallelism: which mesh axes split the batch, and which the weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from ir.graph import Graph, Value
from planner.sharding.erase import CONSTRAINT
from planner.sharding.placement import Axes, Spec, axes_in, count_shards, spec_of


class Layout:
    """The inputs of the erased `graph` lie on `mesh` as `specs` say, and end with `data`."""

    def __init__(
        self, graph: Graph, data: Sequence[Value], mesh: Any, specs: Sequence[Spec]
    ) -> None:
        self.mesh, self._inputs, self._data = mesh, graph.inputs, data
        given = dict(zip(graph.inputs, specs, strict=True))
        given |= {c: spec_of(getattr(c.data, "sharding", None)) for c in graph.constants()}
        self._specs: Mapping[Value, Spec] = {v: spec for v, spec in given.items() if any(spec)}
        self._weights = {v: spec for v, spec in self._specs.items() if v not in data}
        splits = [[entry for entry in self._specs.get(v, ()) if entry] for v in data]
        entries = {entry for split in splits for entry in split}
        self.batch_axes: Axes = min(entries, default=())
        self.shards = count_shards(mesh, self.batch_axes)
        # What `partition` leaves to XLA, as in tensor parallelism.
        self.has_other_axes = not axes_in(self._weights.values()) <= {*self.batch_axes}
        asked = (spec_of(op.params["to"]) for op in graph.walk() if op.primitive is CONSTRAINT)
        # A loss that lays out its own values over further axes knows better.
        is_asked_more = not axes_in(asked) <= axes_in(self._specs.values())
        is_even = all(
            value.shape[axis] % self.shards == 0
            for value, axis in zip(graph.inputs, self.input_axes(), strict=True)
            if axis is not None
        )
        self.can_partition = len(entries) <= 1 and is_even and not is_asked_more

    def input_axes(self) -> list[int | None]:
        """The axis of each input that runs over the shards. Weights are gathered, so have none."""
        specs = (self._specs.get(v, ()) if v in self._data else () for v in self._inputs)
        return [next((k for k, entry in enumerate(spec) if entry), None) for spec in specs]

    def gathered_weights(self) -> list[Value]:
        """Those that are split over an axis of the batch, as in fully sharded data parallelism."""
        return [v for v, spec in self._weights.items() if axes_in([spec]) & {*self.batch_axes}]

    def spec(self, value: Value) -> Spec:
        return self._specs.get(value, ())

    def spec_in_shard(self, weight: Value) -> Spec:
        return tuple(
            tuple(name for name in entry if name not in self.batch_axes)
            for entry in self.spec(weight)
        )

    def uneven_batch(self) -> tuple[Axes, list[Value]]:
        """Idle mesh axes, and the arrays of a batch that is whole as they do not divide it."""
        busy = axes_in(self._specs.values())
        idle = tuple(
            name for name, size in self.mesh.shape.items() if size > 1 and name not in busy
        )
        rows = max(self._data, key=lambda value: value.size).shape[:1] if self._data else ()
        if self.batch_axes or rows in ((), (1,)) or rows[0] % count_shards(self.mesh, idle) == 0:
            return (), []
        return idle, [value for value in self._data if value.shape[:1] == rows]
