"""The optimizer's state for everything that has ever trained, frozen since or not."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from ir.graph import Shape
from planner.parts import part_of
from planner.sharding.placement import Axes
from planner.training.arrays import placed_like
from planner.training.optimizer import Named, Optimizer, Rule, Trained
from planner.training.regions import Parts, Region, compact, gather, overlay, region_shape
from planner.training.state_layout import Scope

_NO_RECORD = -1


@dataclass(frozen=True, eq=False)
class Record:
    """The moments of one region of a leaf. `labels` broadcasts to each element's cohort."""

    region: Region
    moments: Named
    labels: NDArray[Any]


@dataclass(frozen=True)
class OptimizerState:
    """A cohort is the elements that have taken the same updates. They share one of `clocks`.

    Where a leaf's records overlap, the later one holds. Each of the `active` parts is its leaf's
    last record, and together they have the first `active_clocks` clocks to themselves.
    """

    records: Mapping[int, tuple[Record, ...]] = field(default_factory=dict)
    clocks: Sequence[Named] = ()
    run: Named = field(default_factory=dict)
    active: Parts = ()
    active_clocks: int = 0

    def activated(
        self, optimizer: Optimizer, parts: Parts, leaves: Sequence[Any], paths: Sequence[str]
    ) -> "OptimizerState":
        """The same state, arranged for updating `parts`, with a fresh start for what is new."""
        if parts == self.active:
            return self
        rule = optimizer.rule(parts)
        newest = tuple((k, self.records[k][-1].region) for k in sorted(self.records))
        if newest and newest != parts:
            rule.refuse_change()
        fresh = tuple(k for k, region in parts if not self.covers(k, region, leaves[k].shape))
        clock_names, run_names = rule.names(Scope.COHORT), rule.names(Scope.RUN)
        start = Trained({}, {}, [{}], {})
        if fresh or any({*clock_names} - {*c} for c in self.clocks) or {*run_names} - {*self.run}:
            start = rule.initial({k: leaves[k] for k, _ in parts}, fresh)
        records, types = dict(self.records), rule.moment_types()
        for k, region in parts:
            new = Record(region, start.moments.get(k, types[k]), np.array(len(self.clocks)))
            records[k] = _with_record(records.get(k, ()), new, leaves[k], rule, paths[k])
            if not clock_names:
                records[k] = (*records[k][:-1], replace(records[k][-1], labels=new.labels))
        clocks = [start.clocks[0] | clock for clock in (*self.clocks, {})]
        return _renumbered(records, clocks, start.run | self.run, parts)

    def covers(self, leaf: int, region: Region, shape: Shape) -> bool:
        """Whether every element of the region has trained before."""
        records = self.records.get(leaf, ())
        if any(record.region in (None, region) for record in records):
            return True
        return bool(records) and _NO_RECORD not in part_of(_holders(records, shape), region)

    def with_hyperparams(self, rule: Rule, values: Mapping[str, float]) -> "OptimizerState":
        types = {slot.name: x for slot, x in zip(rule.slots, rule.slot_types, strict=True)}
        run = dict(self.run)
        for name, value in values.items():
            # A schedule would overwrite the value at the next step.
            slots = [
                slot
                for slot in rule.names(Scope.RUN)
                if f"/{slot}".endswith(f"/hyperparams/{name}")
                and not any(f"{slot[: -len(name) - 1]}_states/{name}/" in other for other in types)
            ]
            if not slots:
                raise rule.refusal(
                    f"holds no number named {name!r}. Make it with optax.inject_hyperparams, and "
                    "give it a number there, not a schedule."
                )
            run |= {slot: jnp.full(types[slot].shape, value, types[slot].dtype) for slot in slots}
        return replace(self, run=run)

    def labels(self) -> dict[int, NDArray[Any]]:
        return {k: self.records[k][-1].labels for k, _ in self.active}

    def take(self, rule: Rule, leaves: Sequence[Any]) -> Trained:
        """What an update of the active parts reads."""
        names = rule.names(Scope.COHORT)
        return Trained(
            {k: leaves[k] for k, _ in self.active},
            {k: self.records[k][-1].moments for k, _ in self.active},
            [{name: clock[name] for name in names} for clock in self.clocks[: self.active_clocks]],
            {name: self.run[name] for name in rule.names(Scope.RUN)},
        )

    def put(self, trained: Trained) -> "OptimizerState":
        records, clocks = dict(self.records), list(self.clocks)
        for k, moments in trained.moments.items():
            *earlier, last = records[k]
            records[k] = (*earlier, Record(last.region, moments, last.labels))
        for cohort, clock in enumerate(trained.clocks):
            clocks[cohort] = clocks[cohort] | clock
        return replace(self, records=records, clocks=clocks, run=self.run | trained.run)

    def mapped(self, function: Callable[[Any], Any]) -> "OptimizerState":
        """With `function` applied to each of its arrays."""
        records = {
            k: tuple(replace(each, moments=jax.tree.map(function, each.moments)) for each in held)
            for k, held in self.records.items()
        }
        clocks, run = jax.tree.map(function, (list(self.clocks), self.run))
        return replace(self, records=records, clocks=clocks, run=run)

    def as_tree(self, paths: Sequence[str]) -> Named:
        """Its arrays, in containers of the caller's own."""
        return {
            "leaves": {
                paths[k]: [dict(record.moments) for record in records]
                for k, records in self.records.items()
            },
            "cohorts": list(map(dict, self.clocks)),
            "run": dict(self.run),
        }


def _holders(records: Sequence[Record], shape: Shape) -> NDArray[Any]:
    """For each element of the leaf, the number of the record that holds its state."""
    numbers = [(record.region, number) for number, record in enumerate(records)]
    return overlay(np.full(shape, _NO_RECORD, np.min_scalar_type(-len(records))), numbers)


def _with_record(
    records: tuple[Record, ...], new: Record, leaf: Any, rule: Rule, path: str
) -> tuple[Record, ...]:
    """`records`, ending in one for the region of `new`, which gives what no record holds."""
    if not records or records[-1].region == new.region:
        return records or (new,)
    holders = part_of(_holders(records, leaf.shape), new.region)
    sources = [record for number, record in enumerate(records) if number in holders]
    if len(sources) == 1 and sources[0].region == new.region:
        new = sources[0]
    elif sources:
        layers = [new, *sources] if _NO_RECORD in holders else sources
        if not _is_by_element([new, *sources], leaf.shape):
            raise rule.refusal(
                f"keeps state for {path!r} that is not one value for each element, so it cannot "
                "follow a change of the leaf's trained part. Keep the part, or use Adam or SGD."
            )
        new = _merged(layers, new.region, leaf, rule.split_over)
    holders = _holders([*records, new], leaf.shape)
    return (*(record for number, record in enumerate(records) if number in holders), new)


def _is_by_element(records: Sequence[Record], shape: Shape) -> bool:
    return all(
        {name: moment.shape for name, moment in record.moments.items()}
        == dict.fromkeys(records[0].moments, region_shape(record.region, shape))
        for record in records
    )


def _merged(layers: Sequence[Record], region: Region, leaf: Any, split_over: Axes) -> Record:
    moments = {
        name: placed_like(
            gather([(layer.region, layer.moments[name]) for layer in layers], region, leaf.shape),
            leaf,
            split_over,
        )
        for name in layers[0].moments
    }
    labels = [(layer.region, layer.labels.astype(np.int32)) for layer in layers]
    return Record(region, moments, compact(gather(labels, region, leaf.shape)))


def _renumbered(
    records: dict[int, tuple[Record, ...]], clocks: Sequence[Named], run: Named, parts: Parts
) -> OptimizerState:
    """Splits each cohort into its active and its resting elements, and puts the active first."""
    numbers: dict[tuple[bool, int], int] = {}

    def relabel(record: Record, is_active: bool) -> Record:
        labels = [
            numbers.setdefault((is_active, label), len(numbers))
            for label in record.labels.ravel().tolist()
        ]
        return replace(record, labels=np.array(labels).reshape(record.labels.shape))

    active = {k: (relabel(records[k][-1], True),) for k, _ in parts}
    active_clocks = len(numbers)
    for k in sorted(records):
        resting = records[k][:-1] if k in active else records[k]
        records[k] = (*(relabel(record, False) for record in resting), *active.get(k, ()))
    return OptimizerState(records, [clocks[old] for _, old in numbers], run, parts, active_clocks)
