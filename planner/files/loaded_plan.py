"""A plan read from a file. It runs JAX's exported program, and needs none of the model's code."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import numpy as np

from planner.errors import PlanError
from planner.files.archive import Archive, Folder
from planner.files.names import key_difference
from planner.files.plan_file import PLAN, write_plan
from planner.files.tensors import bits_to_key, is_key, key_to_bits
from planner.files.trees import decode_index, decode_tree
from planner.parts import as_part, part_of
from planner.trees import call_names, call_types, path_of

_FIXED = "A loaded plan has fixed shapes: match them, or save another where the source is."


def load(folder: Folder) -> tuple["LoadedPlan", Any]:
    """The plan and the parameters that `plan.save` wrote. No code in the files is run."""
    saved = Archive(folder, PLAN)
    with saved.reading():
        weights = [_as_leaf(saved.arrays[name]) for name in saved.contents["weights"]]
        return LoadedPlan(saved), decode_tree(saved.contents["params"], weights)


@dataclass(frozen=True)
class LoadedReport:
    skipped: list[str]
    flops: int
    _compiled: Callable[[], Any] = field(repr=False)

    @property
    def temp_bytes(self) -> int:
        return int(self._compiled().memory_analysis().temp_size_in_bytes)


class LoadedPlan:
    """Called like the plan that was saved. Leaves are matched by path, whatever holds them."""

    def __init__(self, saved: Archive) -> None:
        self._facts = facts = saved.contents["plan"]
        self._source = saved.path
        self._captured = [_as_leaf(saved.arrays[name]) for name in saved.contents["captured"]]
        self._inputs = facts["inputs"]
        params, *args = decode_tree(facts["call"], range(len(self._inputs)))
        numbers = jax.tree.leaves((params, args))
        self._numbers = dict(zip(call_names(params, tuple(args)), numbers, strict=True))
        self._parameter_count = len(jax.tree.leaves(params))
        self._trained = {number: decode_index(index) for number, index in facts["trained"]}
        self._writes: dict[int, int] = dict(facts.get("writes", ()))
        self._jitted = jax.jit(self._step)
        self.program: str = facts["program"]
        report = facts["report"]
        self.report = LoadedReport(report["skipped"], report["flops"], lambda: self.compiled)
        self._serialized: bytes | PlanError
        try:  # The weights are worth having without it.
            self._serialized = saved.program()
        except PlanError as error:
            self._serialized = error

    def __call__(self, params: Any, *args: Any) -> Any:
        try:
            results, _, changes = self._jitted(self._captured, params, args)
        except (TypeError, OverflowError):
            call_types(params, args)
            raise
        except (ValueError, RuntimeError) as error:  # The exported module is first read here.
            raise self._refusal(error) from error
        if changes:
            _advance(params, changes)
        return results

    def trainable(self, params: Any) -> Any:
        """`params` in the shape of `grads`, for `optimizer.init` and `optimizer.update`."""
        leaves, structure = jax.tree.flatten(params)
        return structure.unflatten(
            as_part(part_of(leaf, self._trained[n]), self._trained[n])
            if n in self._trained
            else None
            for n, leaf in zip(self._match(params, None), leaves, strict=True)
        )

    def save(self, folder: Folder, params: Any) -> None:
        """Writes the same program with these parameters."""
        self._match(params, None)
        write_plan(folder, self._facts, self._program_bytes(), self._captured, params)

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        types = [_struct(description) for description in self._inputs]
        params, *args = decode_tree(self._facts["call"], types)
        try:
            return self._jitted.lower(self._captured, params, tuple(args)).compile()
        except (ValueError, RuntimeError) as error:
            raise self._refusal(error) from error

    def why(self, name: str) -> NoReturn:
        raise _needs_source("why")

    def check(self, params: Any, *args: Any) -> NoReturn:
        raise _needs_source("check")

    def __repr__(self) -> str:
        return str(self._facts["report"]["table"])

    def _step(self, captured: Sequence[Any], params: Any, args: tuple[Any, ...]) -> Any:
        numbers = self._match(params, args)
        given = dict(zip(numbers, jax.tree.leaves((params, args)), strict=True))
        arrays = [*captured, *(given[number] for number in sorted(given))]
        program = self._program_bytes()
        try:
            results = jax.export.deserialize(bytearray(program)).call(*map(key_to_bits, arrays))
        except Exception as error:  # JAX has no one class for a program that it will not run.
            raise self._refusal(error) from error
        kinds = [description["key"] for description in self._facts["outputs"]]
        outputs = list(map(bits_to_key, results, kinds))
        value = decode_tree(self._facts["value"], outputs)
        changes = {k: outputs[self._writes[n]] for k, n in enumerate(numbers) if n in self._writes}
        gradients = dict(zip(self._trained, results[len(kinds) :], strict=False))
        entries = [as_part(gradients.get(n), self._trained.get(n)) for n in numbers]
        grads = jax.tree.structure(params).unflatten(entries[: self._parameter_count])
        # An unpruned program's unwanted gradients stay outputs, so that they are computed.
        return (value, grads), results[len(kinds) + len(gradients) :], changes

    def _match(self, params: Any, args: tuple[Any, ...] | None) -> list[int]:
        """Each leaf's number in the saved call. Without `args`, only the parameters'."""
        names = call_names(params, args or ())
        count = self._parameter_count if args is None else len(self._inputs)
        expected = [name for name, number in self._numbers.items() if number < count]
        if difference := key_difference(expected, names):
            raise PlanError(f"The call's tree differs from the plan's: it {difference}. {_FIXED}")
        numbers = [self._numbers[name] for name in names]
        for name, number, aval in zip(names, numbers, call_types(params, args or ()), strict=True):
            shape, dtype = tuple(self._inputs[number]["shape"]), self._inputs[number]["dtype"]
            if (aval.shape, str(aval.dtype)) != (shape, dtype):
                raise PlanError(
                    f"{name} has shape {aval.shape} and dtype {aval.dtype}, but the plan was made "
                    f"for shape {shape} and dtype {dtype}. {_FIXED}"
                )
        return numbers

    def _program_bytes(self) -> bytes:
        if isinstance(self._serialized, PlanError):
            raise self._refusal(self._serialized)
        return self._serialized

    def _refusal(self, error: Exception) -> PlanError:
        version, platforms = self._facts["jax_version"], " or ".join(self._facts["platforms"])
        return PlanError(
            f"JAX {jax.__version__} on {jax.default_backend()} cannot run the program of "
            f"{self._source}: {str(error)[:400]} It was exported by JAX {version} for {platforms}, "
            f"and jax=={version} runs it there. The weights and the selection have loaded whole."
        )


def _advance(params: Any, changes: Mapping[int, Any]) -> None:
    """Stores a model's new state in place, as the plan that was saved did."""
    keyed = jax.tree.leaves_with_path(params)
    for position, array in changes.items():
        *above, last = (k.idx if hasattr(k, "idx") else k.key for k in keyed[position][0])
        holder = functools.reduce(operator.getitem, above, params)
        if not isinstance(holder, dict | list):
            raise PlanError(
                f"This plan advances params/{path_of(keyed[position][0])} in place. Keep params "
                "in the dicts and lists that planner.load gave."
            )
        holder[last] = array


def _as_leaf(array: Any) -> Any:
    """A type that JAX would narrow, as it does float64 by default, stays with NumPy."""
    is_narrowed = not is_key(array) and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype
    return array if is_narrowed else jax.device_put(array)


def _struct(description: dict[str, Any]) -> jax.ShapeDtypeStruct:
    kind = description["key"]
    dtype = jax.random.key(0, impl=kind).dtype if kind else np.dtype(description["dtype"])
    return jax.ShapeDtypeStruct(description["shape"], dtype)


def _needs_source(method: str) -> PlanError:
    return PlanError(
        f"plan.{method} needs the model's source, which a loaded plan lacks. Call it before "
        "saving; print(plan) still shows the layers."
    )
