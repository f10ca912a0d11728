"""Proves that dead rows add nothing to a loop's results, and collects what the proof assumes.

A fact says that a value is zero wherever exactly these of its axes are at dead rows. Wherever
positions are summed or read whole, the dead ones must be zero by such facts.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from ir import axes, primitives
from ir.constants import uniform_value
from ir.graph import Graph, Op, Phase, Value
from planner.passes.compact.isolated import Isolated
from planner.passes.compact.positions import Layout, Place, Track
from planner.passes.compact.softmaxes import Softmax


class Weight(NamedTuple):
    value: Value
    place: Place


class Gate(NamedTuple):
    """Assumes that a row is live wherever none of these weights is zero."""

    weights: frozenset[Weight]
    is_local: bool = True  # a row's zero rests on the weights at that row alone


class Span(NamedTuple):
    """Assumes that these positions are live in every example."""

    start: int
    stop: int


class Picks(NamedTuple):
    """Assumes that the rows which these indices name, on an axis of this size, are live."""

    value: Value
    place: Place
    size: int


Assumption = Gate | Span | Picks
Assumptions = frozenset[Assumption]
# Axes, or the numbers of an op's tracks. The empty one is two live rows of different examples.
Pattern = frozenset[int]
Facts = Mapping[Pattern, Assumptions]

_FOREIGN: Pattern = frozenset()
_NOTHING: Assumptions = frozenset()


class Rows(Protocol):
    """Where the rows run through a body."""

    body: Isolated
    tracks: dict[Op, list[Track]]

    def layout(self, value: Value) -> Layout: ...
    def wanted(self, op: Op, operand: int) -> Layout: ...
    def is_long(self, value: Value, axis: int) -> bool: ...
    def is_cut_scan(self, op: Op) -> bool: ...
    def runs_packed(self, op: Op) -> bool: ...


class ReadsDeadRowsError(Exception):
    """The proof fails at `op`, or at an input that the loop returns if that is None."""

    def __init__(self, op: Op | None) -> None:
        self.op = op


class Zeros:
    """The exponentials of `softmaxes` are taken for zero at a live row's dead keys."""

    def __init__(self, rows: Rows, softmaxes: Sequence[Softmax]) -> None:
        self._rows = rows
        self._hidden = {softmax.result for softmax in softmaxes}
        self._scores = {softmax.scores for softmax in softmaxes}
        self._nan_makers = _nan_makers(rows.body.graph)
        self.facts: dict[Value, Facts] = {}
        self.assumed: set[Assumption] = set()
        self._follow(rows.body.graph)
        for value in rows.body.graph.outputs:
            self._read(value, (), rows.body.producer.get(value))

    @property
    def weights(self) -> set[Weight]:
        gates = (each for each in self.assumed if isinstance(each, Gate))
        return {weight for gate in gates for weight in gate.weights}

    def _follow(self, graph: Graph) -> None:
        for op in graph.ops:
            wanted = [self._rows.wanted(op, k) for k in range(len(op.inputs))]
            facts = [self._read(v, layout, op) for v, layout in zip(op.inputs, wanted, strict=True)]
            if self._rows.is_cut_scan(op):
                self._follow_scan(op, facts)
            elif tracks := self._rows.tracks.get(op):
                self._follow_op(op, tracks, facts)

    def _require(self, assumptions: Assumptions | None, op: Op | None) -> None:
        if assumptions is None:
            raise ReadsDeadRowsError(op)
        self.assumed |= assumptions

    def _read(self, value: Value, wanted: Layout, reader: Op | None) -> Facts:
        """What is known of a value in the layout that its reader wants."""
        held, facts = self._rows.layout(value), self.facts.get(value, {})
        if not held and not wanted:
            return {}
        if uniform_value(value, self._rows.body.producer) == 0:
            return dict.fromkeys([_FOREIGN, *_patterns(place.axis for place in wanted)], _NOTHING)
        if held == wanted:
            return facts
        dropped = {place.axis for place in held if place not in wanted}
        for pattern in _patterns(place.axis for place in held):
            if pattern & dropped:
                self._require(facts.get(pattern), reader)
        is_weight = self._rows.body.sources.is_weight(value) and not held and len(wanted) == 1
        if is_weight and not self._is_features(reader):
            gate = Gate(frozenset([Weight(value, wanted[0])]))
            return {frozenset([wanted[0].axis]): frozenset([gate])}
        return {}

    def _is_features(self, reader: Op | None) -> bool:
        """Data that is multiplied by a matrix of the model's is no weight, whatever its shape."""
        if reader is None or reader.name not in primitives.PRODUCTS:
            return False
        return not all(value in self._rows.body.batch_axis for value in reader.inputs)

    def _follow_op(self, op: Op, tracks: Sequence[Track], operands: Sequence[Facts]) -> None:
        if len(tracks) > 2:
            raise ReadsDeadRowsError(op)
        patterns = _patterns(range(len(tracks)))
        patterns += [_FOREIGN] if len(tracks) == 2 and self._rows.runs_packed(op) else []
        terms = {pattern: self._term(op, tracks, operands, pattern) for pattern in patterns}
        if op.outputs[0] in self._hidden:
            last = len(op.outputs[0].shape) - 1
            (keys,) = (
                k for k, t in enumerate(tracks) if t.outputs[0] and t.outputs[0].axis == last
            )
            terms.update({p: _NOTHING for p in patterns if p in (_FOREIGN, {keys})})
        if op.name == "reduce_max" and op.inputs[0] in self._scores:
            return  # Dead keys are below the maximum, which is checked when the step runs.
        for result, value in enumerate(op.outputs):
            self._find_facts(op, value, [track.outputs[result] for track in tracks], terms)

    def _find_facts(
        self,
        op: Op,
        value: Value,
        places: Sequence[Place | None],
        terms: Mapping[Pattern, Assumptions | None],
    ) -> None:
        kept = {
            k: place.axis for k, place in enumerate(places) if place in self._rows.layout(value)
        }
        short = {k for k, p in enumerate(places) if p and not self._rows.is_long(value, p.axis)}
        for place in filter(None, (places[k] for k in short)):
            self.assumed.add(Span(place.offset, place.offset + value.shape[place.axis]))
        found: dict[Pattern, list[Assumptions | None]] = {}
        for pattern, assumptions in terms.items():
            if pattern & short:
                continue
            if pattern & kept.keys() or (pattern == _FOREIGN and len(kept) == 2):
                axes_at_dead_rows = frozenset(kept[k] for k in pattern if k in kept)
                found.setdefault(axes_at_dead_rows, []).append(assumptions)
            else:
                self._require(assumptions, op)
        facts = {pattern: _all_of(each) for pattern, each in found.items()}
        if value not in self._scores:  # Those are rewritten at unused rows.
            self.facts[value] = {p: each for p, each in facts.items() if each is not None}

    def _term(
        self, op: Op, tracks: Sequence[Track], operands: Sequence[Facts], pattern: Pattern
    ) -> Assumptions | None:
        """What makes the op's result zero where the tracks in `pattern` are at dead rows."""

        def is_zero(operand: int) -> Assumptions | None:
            value = op.inputs[operand]
            if uniform_value(value, self._rows.body.producer) == 0:
                return _NOTHING
            if pattern == _FOREIGN:
                is_pair = all(track.inputs[operand] for track in tracks)
                return operands[operand].get(_FOREIGN) if is_pair else None
            places = [place for k in pattern if (place := tracks[k].inputs[operand])]
            for axis, offset in places:
                if not self._rows.is_long(value, axis):
                    return frozenset([Span(offset, offset + value.shape[axis])])
            return operands[operand].get(frozenset(p.axis for p in places)) if places else None

        indexed = [tracks[k].inputs[0] for k in pattern if tracks[k].is_moved]
        if indexed and indexed[0] and op.name in ("gather", "scatter-add"):
            picks = Picks(op.inputs[1], indexed[0], op.inputs[0].shape[indexed[0].axis])
            return _all_of([frozenset([picks]), _NOTHING if op.name == "gather" else is_zero(0)])
        if op in self._nan_makers:
            return None
        seeds = {operand for _, operand in self._rows.body.links[op].seeds}
        options = (_all_of(is_zero(k) for k in group if k not in seeds) for group in _groups(op))
        found = [each for each in options if each is not None]
        return _any_of(found if len(tracks) == 1 else list(map(_through_pairs, found)))

    def _follow_scan(self, op: Op, operands: Sequence[Facts]) -> None:
        (body,) = op.regions
        consts, carries = op.params["consts"], op.params["carries"]
        for k, (value, facts) in enumerate(zip(body.inputs, operands, strict=True)):
            self.facts[value] = _shifted(facts, -(k >= consts + carries))
        is_stable = False
        while not is_stable:
            self._follow(body)
            is_stable = True
            for operand, result in op.carried:
                carry = body.inputs[operand]
                before = self.facts[carry]
                after = self._read(body.outputs[result], self._rows.layout(carry), op)
                self.facts[carry] = {p: before[p] | after[p] for p in before if p in after}
                self.facts[op.outputs[result]] = self.facts[carry]
                is_stable &= self.facts[carry] == before
        for value, inner in zip(op.outputs[carries:], body.outputs[carries:], strict=True):
            self.facts[value] = _shifted(self.facts.get(inner, {}), 1)


def _patterns(members: Iterable[int]) -> list[Pattern]:
    members = list(members)
    subsets = (itertools.combinations(members, size + 1) for size in range(len(members)))
    return list(map(frozenset, itertools.chain(*subsets)))


def _shifted(facts: Facts, by: int) -> Facts:
    return {frozenset(axis + by for axis in pattern): each for pattern, each in facts.items()}


def _all_of(parts: Iterable[Assumptions | None]) -> Assumptions | None:
    total = _NOTHING
    for part in parts:
        if part is None:
            return None
        total |= part
    return total


def _through_pairs(assumptions: Assumptions) -> Assumptions:
    return frozenset(a._replace(is_local=False) if isinstance(a, Gate) else a for a in assumptions)


def _any_of(options: Sequence[Assumptions]) -> Assumptions | None:
    """A product is zero where either factor is, so two gates on one row make one."""
    alone = (assumption for each in options if len(each) == 1 for assumption in each)
    gates = [each for each in alone if isinstance(each, Gate) and each.is_local]
    if gates and len(gates) == len(options):
        return frozenset([Gate(frozenset().union(*(gate.weights for gate in gates)))])
    return min(options, key=len, default=None)


def _groups(op: Op) -> Sequence[Sequence[int]]:
    """As in the axis table, with the ops that only this proof needs."""
    if op.name == "div" and not op.outputs[0].is_inexact:
        return []
    if op.name == "gather":
        fill = op.params["fill_value"]  # None stands for NaN
        return [(0,)] if op.outputs[0].is_inexact and (not fill or fill != fill) else []
    if op.name in ("concatenate", "stack"):
        return [range(len(op.inputs))]
    if op.name == "and":
        return [(0,), (1,)]
    is_power = op.name == "integer_pow" and op.params["y"] > 0
    keeps_zeros = is_power or op.name in ("abs", "split", "square", "tile", "unstack")
    return [(0,)] if keeps_zeros else axes.zero_groups(op)


def _nan_makers(graph: Graph) -> set[Op]:
    """The ops whose `0 / 0` or `0 * inf` in a dead row is not zero to whoever reads the result.

    The model may look for NaNs entry by entry, as `nanmean` does, or return a quotient by row.
    """
    tested: set[Value] = set()
    returned = set(graph.outputs)
    makers = set()
    for op in reversed(list(graph.walk())):
        is_tested, is_returned = (not each.isdisjoint(op.outputs) for each in (tested, returned))
        is_test = op.name == "is_finite" or (op.name in ("eq", "ne") and len({*op.inputs}) == 1)
        is_relay = op.name in primitives.ELEMENTWISE or op.name in primitives.MOVES
        tested.update(op.inputs if is_test or (is_relay and is_tested) else ())
        returned.update(op.inputs if is_relay and is_returned else ())
        is_seen = is_tested or (is_returned and op.name == "div")
        if (
            is_seen
            and op.name in ("div", "gather", "mul")
            and op.origin.phase is not Phase.BACKWARD
        ):
            makers.add(op)
    return makers
