"""Groups a traced graph's ops into named layers that form a DAG."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import takewhile

from ir import primitives
from ir.graph import Const, Graph, Op, Value

EXPLICIT_SCOPE = "layer="  # a `LayerGraph` marks its layers' scopes with this
_EINSUM_SCOPE = re.compile(r"[\w.,\s]*(->[\w.\s]*|,[\w.\s]+)")


def name_from_scopes(scopes: Sequence[str]) -> str:
    for scope in scopes:
        if scope.startswith(EXPLICIT_SCOPE):
            return scope.removeprefix(EXPLICIT_SCOPE)
    return "/".join(scope for scope in scopes if not _names_no_layer(scope))


def _names_no_layer(scope: str) -> bool:
    """`jnp.einsum` opens a scope named after its subscripts, and Equinox one after a class."""
    return scope.startswith("eqx.") or bool(_EINSUM_SCOPE.fullmatch(scope))


def name_layers(graph: Graph, paths: Mapping[Value, str]) -> Graph:
    """Names each op that no scope named: after the weights it reads, else the layer it follows."""
    layers = _Layers()
    owners = _owners(paths)
    layer_of: dict[Value, str] = {}
    names: dict[Op, str] = {}
    for op in graph.ops:
        before = {layer_of[value] for value in op.inputs if value in layer_of}
        weights = list(dict.fromkeys(owners[value] for value in op.inputs if value in owners))
        if op.origin.layer:
            wanted = op.origin.layer
        elif not before and (not weights or _only_prepares_weight(op, owners)):
            # Preparing an input or a weight belongs to the layer that uses it.
            owners.update({value: weights[0] for value in op.outputs if weights})
            continue
        elif weights:
            wanted = _common_parent(weights) or weights[0]
        else:
            wanted = layers.follower(before, op.name)
        names[op] = layers.join(wanted, before)
        layer_of.update(dict.fromkeys(op.outputs, names[op]))

    first_reader: dict[Value, str] = {}
    for op in reversed(graph.ops):
        if op not in names:
            readers = [first_reader[value] for value in op.outputs if value in first_reader]
            names[op] = min(readers, key=layers.rank.__getitem__) if readers else layers.last()
        for value in op.inputs:
            pair = first_reader.get(value, names[op]), names[op]
            first_reader[value] = min(pair, key=layers.rank.__getitem__)
    ops = [
        op.rewired(op.inputs, op.outputs, op.origin._replace(layer=names[op])) for op in graph.ops
    ]
    return Graph(graph.inputs, tuple(ops), graph.outputs)


def _owners(paths: Mapping[Value, str]) -> dict[Value, str]:
    """A weight's layer is its parent in the tree, unless that holds several matrices."""
    parents = {value: path.rpartition("/")[0] for value, path in paths.items()}
    matrices = Counter(parent for value, parent in parents.items() if len(value.shape) > 1)
    return {
        value: parent if parent and matrices[parent] <= 1 else paths[value] or "params"
        for value, parent in parents.items()
    }


def _only_prepares_weight(op: Op, owners: Mapping[Value, str]) -> bool:
    operands = [value for value in op.inputs if value.shape or not isinstance(value, Const)]
    is_one_weight = len({owners.get(value) for value in operands}) == 1
    return is_one_weight and op.name in primitives.CHEAP and op.name not in primitives.REDUCTIONS


def _common_parent(paths: Sequence[str]) -> str:
    levels = zip(*(path.split("/") for path in paths), strict=False)
    return "/".join(keys[0] for keys in takewhile(lambda keys: len(set(keys)) == 1, levels))


class _Layers:
    """Layers in order of creation. One reads only earlier ones, so there is no cycle."""

    def __init__(self) -> None:
        self.rank: dict[str, int] = {}
        self._ancestors: dict[str, int] = {}  # a bit for each rank, the layer's own too
        self._latest: dict[str, str] = {}
        self._uses: Counter[str] = Counter()

    def last(self) -> str:
        return next(reversed(self.rank)) if self.rank else self.join("loss", set())

    def follower(self, before: set[str], op_name: str) -> str:
        """An op continues the latest layer that it reads, unless it joins separate branches."""
        latest = max(before, key=self.rank.__getitem__)
        if all(self._ancestors[latest] >> self.rank[layer] & 1 for layer in before):
            return latest
        parent = _common_parent(sorted(before))
        wanted = f"{parent}/{op_name}".removeprefix("/")
        self._latest.pop(wanted, None)
        return wanted

    def join(self, wanted: str, before: set[str]) -> str:
        """The layer of that name, or a new use of it (`name#2`) if joining would close a cycle."""
        layer = self._latest.get(wanted)
        if wanted in before and self.rank[wanted] == max(map(self.rank.__getitem__, before)):
            layer = wanted
        if layer is None or any(self.rank[other] > self.rank[layer] for other in before):
            layer = wanted
            while layer in self.rank:
                self._uses[wanted] += 1
                layer = f"{wanted}#{self._uses[wanted] + 1}"
            self._latest[wanted] = layer
            self._ancestors[layer] = 1 << len(self.rank)
            self.rank[layer] = len(self.rank)
        for other in before:
            self._ancestors[layer] |= self._ancestors[other]
        return layer
