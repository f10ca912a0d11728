"""A model written out as a DAG of named layers."""

import copy
import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import networkx as nx
from jax.ad_checkpoint import checkpoint_name

from planner.errors import PlanError, did_you_mean
from planner.layer_names import EXPLICIT_SCOPE
from planner.trace import refuse_if_too_large


@dataclass(frozen=True, eq=False)
class Node:
    """An input or a layer's result, for later layers to read."""

    name: str
    graph: "LayerGraph" = field(repr=False)


@dataclass(frozen=True)
class _Layer:
    function: Callable[..., Any]
    inputs: tuple[str, ...]
    owner: str | None  # the layer under whose name its weights are in `params`


class LayerGraph:
    """`planner.compile(graph, graph.params, *inputs)` plans it like any loss function."""

    def __init__(self) -> None:
        self.revision = 0  # counts changes, so that a cached plan is never stale
        self._inputs: list[str] = []
        self._layers: dict[str, _Layer] = {}
        self._weights: dict[str, Any] = {}
        self._owners: dict[int, str] = {}
        self._frozen: set[str] = set()
        self._output: Any = None

    @property
    def params(self) -> dict[str, Any]:
        """Weights by layer name. Shared weights stand once, under their first layer's."""
        return dict(self._weights)

    def input(self, name: str) -> Node:
        """Inputs are passed after `params`, in the order that they were declared."""
        self._claim(name)
        self._inputs.append(name)
        return Node(name, self)

    def layer(
        self,
        name: str,
        function: Callable[..., Any],
        *inputs: Node | str,
        weights: Any = None,
        frozen: bool = False,
    ) -> Node:
        """Adds `function(weights, *inputs)`, or `function(*inputs)` if it has no weights.

        An input may be the name of a layer that is added later. To share another layer's weights,
        pass that layer, or the very object that it was given, as `weights`. A layer that is given a
        frozen layer is frozen too.
        """
        self._claim(name)
        if not callable(function):
            raise PlanError(f"Layer {name!r} needs a function, not a {type(function).__name__}.")
        names = tuple(self._name_of(node, f"An input of layer {name!r}") for node in inputs)
        owner = self._store(name, weights)
        self._layers[name] = _Layer(function, names, owner)
        if frozen or (isinstance(weights, Node | str) and owner in self._frozen):
            self._frozen.add(name)
        return Node(name, self)

    def output(self, loss: Node | str, *, aux: Any = None) -> None:
        """`aux` is a pytree of layers whose results are returned too, under `has_aux=True`."""
        name_of = functools.partial(self._name_of, place="An output")
        self._output = name_of(loss) if aux is None else (name_of(loss), jax.tree.map(name_of, aux))
        self.revision += 1

    def freeze(self, name: Node | str) -> None:
        """Layers that share its weights freeze with it."""
        self._frozen |= self._sharing_with(name)
        self.revision += 1

    def unfreeze(self, name: Node | str) -> None:
        self._frozen -= self._sharing_with(name)
        self.revision += 1

    def selection(self) -> dict[str, bool]:
        """Which entries of `params` train."""
        for name, layer in self._layers.items():
            if layer.owner and (name in self._frozen) != (layer.owner in self._frozen):
                raise PlanError(
                    f"Layers {layer.owner!r} and {name!r} share their weights, but only one is "
                    "frozen. Freeze both or neither, or give one a copy of the weights."
                )
        return {name: name not in self._frozen for name in self._weights}

    def trainable(self, params: Any) -> dict[str, bool]:
        """The frozen flags as a selection of `params`."""
        self._check_params(params)
        flags = self.selection()
        return {name: flags.get(name, True) for name in params}

    def _check_params(self, params: Any) -> None:
        given = params if isinstance(params, Mapping) else {}
        if missing := [name for name in self._weights if name not in given]:
            raise PlanError(f"params has no weights for layer {missing[0]!r}. Pass graph.params.")

    def wiring(self) -> Hashable:
        """Changes with what the graph computes, but unlike `revision` not as layers freeze."""
        outputs, tree = jax.tree.flatten(self._output)
        return len(self._inputs), len(self._layers), tuple(outputs), tree

    def snapshot(self) -> "LayerGraph":
        """A copy that later changes do not reach."""
        twin = LayerGraph()
        vars(twin).update({key: copy.copy(value) for key, value in vars(self).items()})
        return twin

    def __call__(self, params: Any, *inputs: Any) -> Any:
        order = self._order()
        if len(inputs) != len(self._inputs):
            raise PlanError(
                f"The graph's inputs are {self._inputs}, but it was given {len(inputs)}."
            )
        self._check_params(params)
        results = dict(zip(self._inputs, inputs, strict=True))
        for name in order:
            layer = self._layers[name]
            weights = [params[layer.owner]] if layer.owner else []
            arguments = [*weights, *(results[source] for source in layer.inputs)]
            with jax.named_scope(EXPLICIT_SCOPE + name):
                results[name] = _with_an_op(layer.function(*arguments), arguments, name)
        return jax.tree.map(results.__getitem__, self._output)

    def _order(self) -> list[str]:
        if self._output is None:
            raise PlanError("The graph has no output. Call graph.output(loss_layer) first.")
        position = {name: k for k, name in enumerate((*self._inputs, *self._layers))}
        edges = [(source, name) for name, layer in self._layers.items() for source in layer.inputs]
        for source, reader in (
            *edges,
            *((name, "output") for name in jax.tree.leaves(self._output)),
        ):
            if source not in position:
                raise PlanError(
                    f"{reader!r} reads {source!r}, which is no input or layer"
                    f"{did_you_mean(source, position)}"
                )
        view: nx.DiGraph[str] = nx.DiGraph(edges)
        view.add_nodes_from(position)
        try:
            order = list(nx.lexicographical_topological_sort(view, key=position.__getitem__))
        except nx.NetworkXUnfeasible:
            cycle = [edge[0] for edge in nx.find_cycle(view)]
            raise PlanError(
                f"The layers form a cycle: {' -> '.join([*cycle, cycle[0]])}. "
                "Write a recurrence as one layer that uses lax.scan."
            ) from None
        return [name for name in order if name in self._layers]

    def _claim(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise PlanError(f"A name must be a string that is not empty, not {name!r}.")
        if name in self._layers or name in self._inputs:
            raise PlanError(
                f"The name {name!r} is already in use. Each layer and input needs its own."
            )
        refuse_if_too_large(len(self._layers) + 1)
        self.revision += 1

    def _name_of(self, node: Any, place: str) -> str:
        if isinstance(node, str):
            return node
        if isinstance(node, Node) and node.graph is self:
            return node.name
        kind = "a node of another graph" if isinstance(node, Node) else f"a {type(node).__name__}"
        raise PlanError(f"{place} is {kind}. Use a result of this graph's input() or layer().")

    def _find(self, node: Node | str) -> str:
        name = self._name_of(node, "The layer")
        if name not in self._layers:
            raise PlanError(f"The graph has no layer {name!r}{did_you_mean(name, self._layers)}")
        return name

    def _store(self, name: str, weights: Any) -> str | None:
        if weights is None:
            return None
        if isinstance(weights, Node | str):
            owner = self._layers[self._find(weights)].owner
            if owner is None:
                raise PlanError(f"Layer {name!r} shares the weights of a layer that has none.")
            return owner
        # Python gives equal numbers and empty tuples one identity, which is no sign of sharing.
        has_identity = any(hasattr(leaf, "shape") for leaf in jax.tree.leaves(weights))
        owner = self._owners.setdefault(id(weights), name) if has_identity else name
        self._weights.setdefault(owner, weights)
        return owner

    def _sharing_with(self, node: Node | str) -> set[str]:
        name = self._find(node)
        owner = self._layers[name].owner
        return {name} | {
            other for other, layer in self._layers.items() if owner and layer.owner == owner
        }


def _with_an_op(result: Any, arguments: list[Any], name: str) -> Any:
    """A layer that gives a constant or an argument still needs an op, to be in the graph."""
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result)):
        checkpoint_name(0, name)  # The constant itself stays, since a reader may need it as one.
    given = {id(leaf) for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.core.Tracer)}
    if not any(id(leaf) in given for leaf in jax.tree.leaves(result)):
        return result
    return jax.tree.map(lambda x: checkpoint_name(x, name) if id(x) in given else x, result)
