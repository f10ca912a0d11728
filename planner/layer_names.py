"""Groups a traced graph's ops into named layers that form a DAG."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from itertools import takewhile

from ir import primitives
from ir.graph import Const, Graph, Op, Value
from planner.trees import with_ancestors

MODEL_STATE = "(model)"  # the key under which a trainer passes a model's own state, by path
EXPLICIT_SCOPE = "layer="  # a `LayerGraph` marks its layers' scopes with this
_RANDOM_STREAM = re.compile(r"/rngs(/[^/]+)?$")  # where an NNX layer keeps its key and counter
# Qwix's LoRA factors lie beside their weight, and its quantised values inside it.
_PIECE_OF_WEIGHT = re.compile(r"(_lora_[ab]|/array/(qvalue|scale|zero_point))$")
_LAST_KEY = re.compile(r"\.(weight|bias)$|/?[^/]*$(?<!\.weight)(?<!\.bias)")  # PyTorch's too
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
    # torchax opens a scope for each operator, and none for a module.
    has_layer_scopes = not any("aten::" in op.origin.layer for op in graph.ops)
    layer_of: dict[Value, str] = {}
    names: dict[Op, str] = {}
    numbers: set[Value] = set()  # made from constant scalars alone
    for op in graph.ops:
        before = {layer_of[value] for value in op.inputs if value in layer_of}
        weights = list(dict.fromkeys(owners[value] for value in op.inputs if value in owners))
        if op.origin.layer and has_layer_scopes:
            wanted = op.origin.layer
        elif not before and (not weights or _only_prepares_weight(op, owners, numbers)):
            # Preparing an input or a weight belongs to the layer that uses it.
            owners.update({value: weights[0] for value in op.outputs if weights})
            if all(_is_number(value, numbers) for value in op.inputs):
                numbers.update(value for value in op.outputs if value.size == 1)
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
            # New state, such as a dropout counter's, has no reader.
            readers = readers or [owners[v] for v in op.inputs if owners.get(v) in layers.rank]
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
    known = {node for path in paths.values() for node in with_ancestors(path)}
    weights = {value: _whole_weight(path, known) for value, path in paths.items()}
    parents = {path: _RANDOM_STREAM.sub("", _LAST_KEY.sub("", path)) for path in weights.values()}
    # The bias of an attention projection has an axis for heads.
    matrices = {path for v, path in weights.items() if len(v.shape) > 1 + path.endswith("/bias")}
    counts = Counter(parents[path] for path in matrices)
    return {
        value: parents[path] if parents[path] and counts[parents[path]] <= 1 else path or "params"
        for value, path in weights.items()
    }


def _whole_weight(path: str, known: Set[str]) -> str:
    """A weight, the factors of its adapter and its quantised values are one weight."""
    parent = path.rpartition("/")[0]
    if {f"{parent}/base", f"{parent}/lora_a"} <= known:
        return parent
    return whole if (whole := _PIECE_OF_WEIGHT.sub("", path)) in known else path


def _only_prepares_weight(op: Op, owners: Mapping[Value, str], numbers: Set[Value]) -> bool:
    operands = [value for value in op.inputs if not _is_number(value, numbers)]
    is_one_weight = len({owners.get(value) for value in operands}) == 1
    is_cheap = op.name in primitives.CHEAP or op.name.startswith("random_")
    is_light = is_cheap and op.name not in primitives.REDUCTIONS
    is_matrix_product = op.name == "dot_general" and len(op.outputs[0].shape) > 1
    return is_one_weight and (is_light or is_matrix_product)


def _is_number(value: Value, numbers: Set[Value]) -> bool:
    return value in numbers or (isinstance(value, Const) and not value.shape)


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
