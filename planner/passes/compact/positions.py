"""Follows the axis of positions through a loop's body.

An axis may cover only some positions, as after `logits[:, :-1]`, so each has an offset. Any answer
here is safe: `zeros` checks every place where the axis ends or changes.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ir import axes, primitives
from ir.axes import SUM
from ir.graph import Graph, Op, Value
from planner.passes.compact.isolated import Isolated
from planner.passes.compact.softmaxes import Softmax
from planner.passes.narrow_rows import row_axis
from planner.passes.placements import placement_of

# An axis over less than this share of the positions, such as one token, is an example's own.
_SHORT_SHARE = 1 / 4


class Place(NamedTuple):
    axis: int
    offset: int  # the position of its first entry


Layout = tuple[Place, ...]  # of one value: none, one for rows, or two for pairs of rows


class Track(NamedTuple):
    """The axes of an op that run along the positions. A result with none is reduced over them."""

    inputs: tuple[Place | None, ...]
    outputs: tuple[Place | None, ...]
    is_moved: bool = False  # by a slice, a pad, a concatenation or indices


class Positions:
    def __init__(self, body: Isolated, softmaxes: Sequence[Softmax]) -> None:
        self.body = body
        self.tracks: dict[Op, list[Track]] = {}
        self._scores = {softmax.scores for softmax in softmaxes}
        self._readers: dict[Value, list[Op]] = {}
        self._twins: dict[Value, list[tuple[Value, int]]] = {}  # across a scan's boundary
        self._offsets: dict[tuple[Value, int], int] = {}
        self._layouts: dict[Value, Layout] = {}
        for op in body.graph.walk():
            for value in dict.fromkeys(op.inputs):
                self._readers.setdefault(value, []).append(op)
            if self.is_cut_scan(op):
                self._join(op)
        keys = [(softmax.scores, len(softmax.scores.shape) - 1) for softmax in softmaxes]
        self._shortest = 0.0
        # With no attention to go by, the first mask or tokens that the model reads show the axis.
        for seeds in [keys] if keys else ([seed] for seed in self._weight_axes()):
            if not self.tracks:
                self._spread_from([seed for seed in seeds if self._may_follow(*seed)])
        self._settle(body.graph)
        self._follow_readers(body.graph)
        spans = [
            (place.offset, place.offset + value.shape[place.axis])
            for op, tracks in self.tracks.items()
            for track in tracks
            for value, place in zip(op.inputs + op.outputs, _places(track), strict=True)
            if place
        ]
        self.first = min((start for start, _ in spans), default=0)
        self.length = max((stop for _, stop in spans), default=0) - self.first

    def is_cut_scan(self, op: Op) -> bool:
        return bool(op.regions and op in self.body.links and self.body.links[op].extent)

    def is_long(self, value: Value, axis: int) -> bool:
        return value.shape[axis] > max(self._shortest, 1)

    def layout(self, value: Value) -> Layout:
        """The axes along which a value is known only at live rows."""
        return self._layouts.get(value, ())

    def wanted(self, op: Op, operand: int) -> Layout:
        """The layout in which an op reads an operand."""
        if self.is_cut_scan(op):
            is_stacked = operand >= op.params["consts"] + op.params["carries"]
            return _lifted(self.layout(op.regions[0].inputs[operand]), is_stacked)
        places = [track.inputs[operand] for track in self.tracks.get(op, ())]
        return tuple(sorted(p for p in places if p and self.is_long(op.inputs[operand], p.axis)))

    def runs_packed(self, op: Op) -> bool:
        """Whether it can run on packed rows. If not, it runs on each example's own copy of them."""
        tracks, link = self.tracks.get(op), self.body.links[op]
        if not tracks or any(track.is_moved for track in tracks):
            return False
        if any(track.outputs[0] for track in tracks) == (link.outputs[0] == SUM):
            return False
        if op.name in primitives.ELEMENTWISE or op.name == "broadcast_in_dim":
            return True
        return all(
            (axis is not None) == any(track.inputs[k] for track in tracks)
            for k, axis in enumerate(link.inputs)
        )

    def _weight_axes(self) -> list[tuple[Value, int]]:
        weights = filter(self.body.sources.is_weight, self.body.graph.inputs)
        found = [(value, axis) for value in weights for axis in range(len(value.shape))]
        return sorted(found, key=lambda seed: seed[0].is_inexact)

    def _spread_from(self, seeds: Sequence[tuple[Value, int]]) -> None:
        self._shortest = max((v.shape[axis] for v, axis in seeds), default=0) * _SHORT_SHARE
        for value, axis in sorted(seeds, key=lambda seed: -seed[0].shape[seed[1]]):
            self._spread(value, Place(axis, 0))

    def _may_follow(self, value: Value, axis: int) -> bool:
        return self.body.batch_axis.get(value, axis) != axis and value.shape[axis] > 1

    def _join(self, scan: Op) -> None:
        (body,) = scan.regions
        consts, carries = scan.params["consts"], scan.params["carries"]
        pairs = [
            *((v, body.inputs[k], k >= consts + carries) for k, v in enumerate(scan.inputs)),
            *((v, body.outputs[k], k >= carries) for k, v in enumerate(scan.outputs)),
            *((body.inputs[before], body.outputs[after], False) for before, after in scan.carried),
        ]
        for outer, inner, is_stacked in pairs:
            self._twins.setdefault(outer, []).append((inner, -is_stacked))
            self._twins.setdefault(inner, []).append((outer, is_stacked))

    def _spread(self, start: Value, place: Place) -> None:
        """Never passes from the model's values to the data, which may be read at two offsets."""
        is_early = self.body.sources.is_early
        pending = deque([(start, place)])
        while pending:
            value, place = pending.popleft()
            if (value, place.axis) in self._offsets or place.axis < 0:
                continue
            if not self._may_follow(value, place.axis) or not self.is_long(value, place.axis):
                continue
            self._offsets[value, place.axis] = place.offset
            found = [
                (v, Place(place.axis + k, place.offset)) for v, k in self._twins.get(value, ())
            ]
            maker = None if is_early(value) else self.body.producer.get(value)
            for op in (maker, *self._readers.get(value, ())):
                if op and (track := self._track(op, value, place)):
                    if not is_early(op.outputs[0]):
                        self.tracks.setdefault(op, []).append(track)
                    pairs = zip(op.inputs + op.outputs, _places(track), strict=True)
                    found += [(v, p) for v, p in pairs if p]
            pending += [(v, p) for v, p in found if is_early(value) or not is_early(v)]

    def _track(self, op: Op, value: Value, place: Place) -> Track | None:
        """The op's track through this axis, unless it has none or has it already."""
        if op.regions or not self.body.links[op].extent:
            return None
        values = op.inputs + op.outputs
        index = values.index(value)
        known = (_places(track)[index] for track in self.tracks.get(op, ()))
        if any(other and other.axis == place.axis for other in known):
            return None
        for link in axes.links(op):
            linked = link.inputs + link.outputs
            if linked[index] != place.axis:
                continue
            places = [None if k in (None, SUM) else Place(k, place.offset) for k in linked]
            pairs = [(v, p.axis) for v, p in zip(values, places, strict=True) if p]
            if any(v.shape[k] != link.extent or self.body.batch_axis.get(v) == k for v, k in pairs):
                return None
            return Track(tuple(places[: len(op.inputs)]), tuple(places[len(op.inputs) :]))
        is_last = place.axis == len(value.shape) - 1 and value in self._scores
        if is_last and op.name == "reduce_max" and tuple(op.params["axes"]) == (place.axis,):
            return Track((place,), (None,))
        if row_axis(op) == place.axis and self.body.sources.is_early(op.inputs[1]):
            if op.name == "gather" and index == 0:
                return Track((place, None), (None,), is_moved=True)
            if op.name == "scatter-add" and index in (0, 3):
                return Track((place, None, None), (place,), is_moved=True)
        return self._moved(op, index, place)

    def _moved(self, op: Op, index: int, place: Place) -> Track | None:
        if (placement := placement_of(op, self.body.producer)) is None:
            return None
        shifts = [offsets[place.axis] for _, offsets in placement.pieces]
        start = place.offset - (shifts[index] if index < len(shifts) else 0)
        inputs: list[Place | None] = [Place(place.axis, start + shift) for shift in shifts]
        inputs += [None] * (len(op.inputs) - len(inputs))
        return Track(tuple(inputs), (Place(place.axis, start),), is_moved=True)

    def _settle(self, graph: Graph) -> None:
        for op in graph.ops:
            if not self.is_cut_scan(op):
                self._set_layouts(op)
                continue
            (body,) = op.regions
            for value in body.inputs:
                offsets = (self._offsets.get((value, k)) for k in range(len(value.shape)))
                places = (Place(k, start) for k, start in enumerate(offsets) if start is not None)
                self._layouts[value] = () if self.body.sources.is_early(value) else tuple(places)
            self._settle(body)
            for value, inner in zip(op.outputs, body.outputs, strict=True):
                self._layouts[value] = _lifted(self.layout(inner), True)
            for operand, result in op.carried:
                self._layouts[op.outputs[result]] = self.layout(body.inputs[operand])

    def _set_layouts(self, op: Op) -> None:
        for k, value in enumerate(op.outputs):
            places = (track.outputs[k] for track in self.tracks.get(op, ()))
            if value in self.body.batch_axis:
                long = (place for place in places if place and self.is_long(value, place.axis))
                self._layouts[value] = tuple(sorted(long))

    def _follow_readers(self, graph: Graph) -> None:
        """A large value from the data is made in packed rows if all its readers agree on those."""
        for op in reversed(graph.ops):
            if self.is_cut_scan(op):
                self._follow_readers(op.regions[0])
                for value in op.regions[0].inputs[: op.params["consts"]]:
                    self._layouts[value] = self.layout(value) or self._agreed(value, op.regions[0])
            elif len(op.outputs) == 1 and (layout := self._agreed(op.outputs[0], graph)):
                tracks = [t for place in layout if (t := self._track(op, op.outputs[0], place))]
                if len(tracks) == len(layout):
                    self.tracks[op] = tracks
                    if self.runs_packed(op):
                        self._set_layouts(op)
                    else:
                        del self.tracks[op]

    def _agreed(self, value: Value, graph: Graph) -> Layout:
        sources = self.body.sources
        if not sources.is_early(value) or sources.is_weight(value) or value in graph.outputs:
            return ()
        layouts = {
            self.wanted(op, k) if self.is_cut_scan(op) or self.runs_packed(op) else ()
            for op in self._readers.get(value, ())
            for k, operand in enumerate(op.inputs)
            if operand is value
        }
        return layouts.pop() if len(layouts) == 1 and value in self.body.batch_axis else ()


def _places(track: Track) -> tuple[Place | None, ...]:
    return track.inputs + track.outputs


def _lifted(layout: Layout, is_stacked: bool) -> Layout:
    return tuple(Place(place.axis + is_stacked, place.offset) for place in layout)
