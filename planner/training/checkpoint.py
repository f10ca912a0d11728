"""A trainer's checkpoint: what has changed, and a fingerprint of what has not."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from planner.errors import PlanError
from planner.files import archive
from planner.files.names import key_difference, some_names
from planner.files.trees import decode_index, encode_index
from planner.parts import part_of
from planner.sharding.hosts import from_each_device, spans_processes, to_host
from planner.sharding.placement import Axes
from planner.training.arrays import placed_like
from planner.training.base import Base
from planner.training.batches import Position
from planner.training.gradients import Pending
from planner.training.optimizer import Optimizer
from planner.training.optimizer_state import OptimizerState, Record
from planner.training.regions import Parts, overlay
from planner.training.snapshot import Snapshot
from planner.trees import leaf_paths

CHECKPOINT = archive.Format("trainer", version=1, writer="trainer.save")

_SAME = "Make the Trainer as the one that saved it was made."


class Checkpoint(NamedTuple):
    snapshot: Snapshot
    selection: Parts
    position: Position


def write_checkpoint(
    folder: archive.Folder, checkpoint: Checkpoint, base: Base, optimizer: Optimizer
) -> None:
    now, paths, arrays = checkpoint.snapshot, base.paths, archive.Tensors()

    def add_all(prefix: str, named: Mapping[str, Any]) -> dict[str, str]:
        return {name: arrays.add(f"{prefix}/{name}", array) for name, array in named.items()}

    def describe(k: int, leaf: Any) -> dict[str, Any]:
        records = now.optimizer.records.get(k, ())
        trained = [
            {
                "part": encode_index(record.region),
                "values": arrays.add(f"params/{paths[k]}", part_of(to_host(leaf), record.region)),
                "moments": add_all(f"moments/{paths[k]}", record.moments),
                "cohorts": record.labels.tolist(),
            }
            for record in records
        ]
        fingerprint = base.fingerprint(k, leaf, [record.region for record in records], now)
        return {"type": _type_of(leaf), "fingerprint": fingerprint, "trained": trained}

    contents = {
        "steps": now.steps,
        "draws": now.draws,
        "position": dataclasses.asdict(checkpoint.position),
        "selection": {paths[k]: encode_index(region) for k, region in checkpoint.selection},
        "params": {paths[k]: describe(k, leaf) for k, leaf in enumerate(now.leaves)},
        "optimizer": {
            "stages": optimizer.rule(checkpoint.selection).stages,
            "cohorts": [add_all(f"cohorts/{c}", x) for c, x in enumerate(now.optimizer.clocks)],
            "run": add_all("run", now.optimizer.run),
        },
        "gradients": {
            paths[k]: {
                "part": encode_index(pending.region),
                "mean": arrays.add(f"gradients/{paths[k]}", pending.mean),
                "weight": pending.seen.tolist(),
            }
            for k, pending in now.gradients.items()
        },
        "carried": {name: arrays.add(name, array) for name, array in _carried(now).items()},
    }
    _write_once(now, lambda: archive.write(folder, CHECKPOINT, contents, arrays))
    base.keep_from_now()


def _write_once(now: Snapshot, write: Callable[[], None]) -> None:
    """Of the processes that share a trainer the first writes, and the others wait for it."""
    mesh = next((leaf.sharding.mesh for leaf in now.leaves if spans_processes(leaf)), None)
    if mesh is None:
        return write()
    writer, has_failed = mesh.devices.flat[0].process_index, True
    from_each_device(mesh, 0)  # None is still reading the checkpoint that this one replaces.
    try:
        if jax.process_index() == writer:
            write()
        has_failed = False
    finally:
        failures = from_each_device(mesh, has_failed)
    if failures.any():
        raise PlanError(
            f"trainer.save failed in process {writer}, which writes for all; its error says why. "
            "An earlier save is still whole."
        )
    return None


def read_checkpoint(
    folder: archive.Folder, now: Snapshot, base: Base, optimizer: Optimizer
) -> Checkpoint:
    """`now` with the checkpoint laid over it. Raises unless they are of one model."""
    saved = archive.Archive(folder, CHECKPOINT)
    with saved.reading():
        checkpoint = _Reader(saved, now, base).checkpoint(optimizer)
    base.keep_from_now()
    return checkpoint


class _Reader:
    def __init__(self, saved: archive.Archive, now: Snapshot, base: Base) -> None:
        self._saved, self._contents, self._now, self._base = saved, saved.contents, now, base
        self._positions = {path: k for k, path in enumerate(base.paths)}

    def checkpoint(self, optimizer: Optimizer) -> Checkpoint:
        contents = self._contents
        self._check_names("params", self._positions, contents["params"])
        selection = tuple(
            (k, decode_index(contents["selection"][path]))
            for path, k in self._positions.items()
            if path in contents["selection"]
        )
        leaves, (state, key) = self._leaves(), self._state_and_key()
        gradients = {
            self._positions[path]: Pending(
                decode_index(entry["part"]),
                self._beside(path, entry["mean"]),
                np.array(entry["weight"], float),
            )
            for path, entry in contents["gradients"].items()
        }
        moments = self._optimizer_state(optimizer, selection)
        counts = int(contents["steps"]), int(contents["draws"])
        snapshot = Snapshot(leaves, state, key, moments, gradients, *counts)
        return Checkpoint(snapshot, selection, Position(**contents["position"]))

    def _leaves(self) -> list[Any]:
        leaves, different = list(self._now.leaves), []
        for path, k in self._positions.items():
            entry, leaf = self._contents["params"][path], leaves[k]
            self._check_type(f"params/{path}", entry["type"], _type_of(leaf))
            layers = [
                (decode_index(record["part"]), self._saved.arrays[record["values"]])
                for record in entry["trained"]
            ]
            start = self._base.rewound(k, self._now)
            regions = [region for region, _ in layers]
            if self._base.fingerprint(k, start, regions, self._now) != entry["fingerprint"]:
                different.append(path)
            elif layers or start is not leaf:
                leaves[k] = placed_like(overlay(np.array(to_host(start)), layers), leaf)
        if different:
            raise PlanError(
                f"{self._saved.path} was trained on a different base: the frozen values of "
                f"{some_names(different)} do not match its fingerprint. Restore it into a new "
                "Trainer with the params that its run started from."
            )
        return leaves

    def _state_and_key(self) -> tuple[Any, Any]:
        current, names = _carried(self._now), self._contents["carried"]
        self._check_names("state and key", current, names)
        arrays = [jax.device_put(self._saved.arrays[names[name]]) for name in current]
        for (name, old), new in zip(current.items(), arrays, strict=True):
            if name != "key":  # Its kind may differ; and the loss may have widened a dtype.
                self._check_type(name, f"shape {new.shape}", f"shape {old.shape}")
        state, key = jax.tree.structure((self._now.state, self._now.key)).unflatten(arrays)
        return state, key

    def _optimizer_state(self, optimizer: Optimizer, selection: Parts) -> OptimizerState:
        saved = self._contents["optimizer"]
        records = {
            k: tuple(self._record(path, record, optimizer.split_over) for record in trained)
            for path, k in self._positions.items()
            if (trained := self._contents["params"][path]["trained"])
        }
        rule = optimizer.rule(selection)
        if difference := key_difference(rule.stages, saved["stages"]):
            raise rule.refusal(f"did not write {self._saved.path}, which {difference}. {_SAME}")
        if records:
            newest = optimizer.rule(tuple((k, records[k][-1].region) for k in records))
            for k, types in newest.moment_types().items():
                path, moments = self._base.paths[k], records[k][-1].moments
                self._check_names(f"optimizer state for {path!r}", types, moments)
                for name, moment in moments.items():
                    self._check_type(f"{name} of {path!r}", _type_of(moment), _type_of(types[name]))
        clocks = [self._scalars(clock) for clock in saved["cohorts"]]
        return OptimizerState(records, clocks, self._scalars(saved["run"]))

    def _record(self, path: str, entry: Mapping[str, Any], split_over: Axes) -> Record:
        moments = {
            name: self._beside(path, stored, split_over)
            for name, stored in entry["moments"].items()
        }
        return Record(decode_index(entry["part"]), moments, np.array(entry["cohorts"], int))

    def _beside(self, path: str, stored: str, split_over: Axes = ()) -> Any:
        leaf = self._now.leaves[self._positions[path]]
        return placed_like(self._saved.arrays[stored], leaf, split_over)

    def _scalars(self, names: Mapping[str, str]) -> dict[str, Any]:
        return {name: jax.device_put(self._saved.arrays[stored]) for name, stored in names.items()}

    def _check_names(self, what: str, expected: Any, found: Any) -> None:
        if difference := key_difference(expected, found):
            raise PlanError(f"In its {what}, {self._saved.path} {difference}. {_SAME}")

    def _check_type(self, name: str, saved: str, current: str) -> None:
        if saved != current:
            raise PlanError(
                f"{name} has {saved} in {self._saved.path}, but {current} here. {_SAME}"
            )


def _carried(now: Snapshot) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for path, leaf in zip(leaf_paths(now.state), jax.tree.leaves(now.state), strict=True):
        name = f"state/{path}".removesuffix("/")
        named[f"{name}#{len(named)}" if name in named else name] = leaf
    return named if now.key is None else named | {"key": now.key}


def _type_of(array: Any) -> str:
    return f"shape {tuple(array.shape)} and dtype {array.dtype}"
