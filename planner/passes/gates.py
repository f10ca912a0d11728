"""Finds the values that can switch rows off at run time: loss weights and attention masks."""

import enum
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from ir import axes, primitives
from ir.constants import uniform_value
from ir.cuts import cut_axes
from ir.graph import Graph, Op, Phase, Value
from planner.passes.masks import AS_GOOD_AS_INFINITE

_LEAST_FILL = -1e4  # a larger number in place of a score is not meant to hide it


class Source(enum.Flag):
    """What a value depends on. One that is not `MODEL` is cheap to get before the step runs."""

    DATA = enum.auto()
    MODEL = enum.auto()  # weights, random bits or any costly op


class Mask(NamedTuple):
    value: Value
    shown_if: bool | None  # None for a bias, which shows a score unless it is as good as -inf


class Softmax(NamedTuple):
    """`exp(scores - shift)`, where masks put `fill` or less in place of hidden scores."""

    exp: Value
    shift: Value
    scores: Value
    masks: tuple[Mask, ...]
    fill: float


def find_sources(graph: Graph, inputs: Sequence[Source]) -> dict[Value, Source]:
    sources = dict(zip(graph.inputs, inputs, strict=True))
    for op in graph.ops:
        is_light = op.name in primitives.CHEAP and op.name != "threefry2x32"
        found = Source(0) if is_light else Source.MODEL
        for value in op.inputs:
            found |= sources.get(value, Source(0))
        sources.update(dict.fromkeys(op.outputs, found))
    return sources


def first_copies(graph: Graph) -> dict[Value, Value]:
    """For each result, the first one that is computed in the same way from the same values."""
    first: dict[Value, Value] = {}
    seen: dict[Hashable, Op] = {}
    for op in graph.ops:
        twin = op
        if op.name in primitives.CHEAP | primitives.PRODUCTS and op.name != "reduce":
            inputs = tuple(first.get(value, value) for value in op.inputs)
            twin = seen.setdefault((op.primitive, repr(op.params), inputs), op)
        first.update(zip(op.outputs, twin.outputs, strict=True))
    return first


def row_axis(weight: Value) -> int:
    return max(axis for axis, size in enumerate(weight.shape) if size > 1)


class Gates:
    def __init__(self, graph: Graph, sources: Mapping[Value, Source]) -> None:
        self._sources = sources
        self.producer = graph.producers()
        self._consumers = graph.consumers()
        self.first = first_copies(graph)
        forward = [op for op in graph.ops if op.origin.phase is Phase.FORWARD]
        weights = (weight for op in forward for weight in self._weights(op))
        self.weights = list(dict.fromkeys(self.first.get(value, value) for value in weights))
        # A user's checkpoint may spell a softmax otherwise the second time.
        exps = (
            op for op in graph.ops if op.name == "exp" and op.origin.phase is not Phase.BACKWARD
        )
        found = (self._softmax(op) for op in exps if self.first[op.outputs[0]] is op.outputs[0])
        self.softmaxes = [softmax for softmax in found if softmax]

    def source(self, value: Value) -> Source:
        return self._sources.get(value, Source(0))

    @property
    def depend_on_data(self) -> bool:
        masks = (mask.value for softmax in self.softmaxes for mask in softmax.masks)
        return bool(self.weights) or any(map(self.source, masks))

    def _weights(self, op: Op) -> list[Value]:
        """Numbers from the data, one for each row, that the op multiplies activations by."""
        if op.name == "select_n":
            is_gate = len(op.inputs) == 3 and uniform_value(op.inputs[1], self.producer) == 0
            candidates = op.inputs[:1] if is_gate else ()
        else:
            candidates = op.inputs if op.name in ("mul", "dot_general") else ()
        if not candidates or Source.MODEL not in self.source(op.outputs[0]):
            return []
        roots = []
        for value in candidates:
            while (maker := self.producer.get(value)) and maker.name in _KEEPS_ZEROS:
                value = maker.inputs[0]
            rank = sum(size > 1 for size in value.shape) if value.size else 0
            is_features = op.name == "dot_general" and value.is_inexact
            if self.source(value) == Source.DATA and 1 <= rank <= 2 and not is_features:
                roots.append(value)
        return roots

    def _softmax(self, exp: Op) -> Softmax | None:
        shifting = self.producer.get(exp.inputs[0])
        if shifting is None or shifting.name != "sub" or not exp.outputs[0].size:
            return None
        scores, shift = shifting.inputs
        if not scores.shape or shift.shape != (*scores.shape[:-1], 1):
            return None
        masks, fill = self._masks(scores)
        if not masks or not self._is_summed_whole(exp.outputs[0]):
            return None
        return Softmax(exp.outputs[0], shift, scores, masks, fill)

    def _is_summed_whole(self, weights: Value) -> bool:
        """Whether a row's last keys are never read without its first, so reads show live rows."""
        pending = [(weights, len(weights.shape) - 1)]
        seen = set(pending)
        while pending:
            value, axis = pending.pop()
            for op in self._consumers.get(value, ()):
                if op.origin.phase is not self.producer[weights].origin.phase:
                    continue
                position = op.inputs.index(value)
                link = next((k for k in axes.links(op) if k.inputs[position] == axis), None)
                if link is None:
                    return False
                found = set(cut_axes(op, link)[-1:] if link.outputs[0] != axes.SUM else ()) - seen
                pending += found
                seen |= found
        return True

    def _masks(self, scores: Value) -> tuple[tuple[Mask, ...], float]:
        masks: list[Mask] = []
        highest_fill = AS_GOOD_AS_INFINITE
        while op := self.producer.get(scores):
            if op.name == "convert_element_type" and not op.outputs[0].is_low_precision:
                scores = op.inputs[0]
                continue
            if (found := self._mask(op)) is None:
                break
            mask, scores, fill = found
            # A bias added later could lift a moderate fill.
            if fill > AS_GOOD_AS_INFINITE and any(outer.shown_if is None for outer in masks):
                break
            masks.append(mask)
            highest_fill = max(highest_fill, fill)
        return tuple(masks), highest_fill

    def _mask(self, op: Op) -> tuple[Mask, Value, float] | None:
        """The mask that an op applies, the scores before it, and what it leaves in their place."""

        def is_early(value: Value) -> bool:
            return bool(value.shape) and Source.MODEL not in self.source(value)

        if op.name == "select_n" and len(op.inputs) == 3 and op.inputs[0].dtype == bool:
            for shown_if in (True, False):
                fill = uniform_value(op.inputs[2 - shown_if], self.producer)
                if isinstance(fill, float) and fill <= _LEAST_FILL and is_early(op.inputs[0]):
                    return Mask(op.inputs[0], shown_if), op.inputs[1 + shown_if], fill
        if op.name == "add":
            for scores, bias in (op.inputs, op.inputs[::-1]):
                if is_early(bias) and scores.shape == op.outputs[0].shape and not is_early(scores):
                    return Mask(bias, None), scores, AS_GOOD_AS_INFINITE
        return None


_KEEPS_ZEROS = (primitives.VIEWS | {"convert_element_type"}) - {"iota"}
